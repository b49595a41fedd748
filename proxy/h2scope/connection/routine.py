"""Which endings, resets, GOAWAYs, closes and other events are routine. Nothing else decides that."""

from h2scope import events
from h2scope.events import EndKind, Sender, Side
from h2scope.state.endings import is_at_deadline
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire import codes

CLIENT_CANCELS = (codes.CANCEL, codes.NO_ERROR)
_AFTER_AN_END = (codes.NO_ERROR, codes.CANCEL, codes.STREAM_CLOSED)


def is_routine(event: events.Event) -> bool:
    if isinstance(event, events.Call | events.RstStream | events.Goaway | events.ConnectionClose):
        return event.routine
    if isinstance(event, events.Lease):
        return event.action in ("granted", "revoked")
    if isinstance(event, events.Watch):
        return not event.compact_revision
    return isinstance(event, events.ConnectionOpen | events.Probe)


def ending_is_routine(link: Link, stream: Stream, how: EndKind, by: Sender, status: int) -> bool:
    if status == codes.OK or how == "unseen":
        return True
    if by == "client":
        return status == codes.CANCELLED or (status == codes.DEADLINE_EXCEEDED and stream.response.messages > 0)
    # The server noticing that the client has left or hung up its half of a long stream.
    hung_up = status == codes.CANCELLED and how == "trailers" and stream.long_lived and stream.request.ended
    return by == "upstream" and (hung_up or (link.closed_by == "client" and how != "goaway"))


def late_reset_is_routine(code: int) -> bool:
    return code in _AFTER_AN_END


def explain_reset(
    link: Link, stream_id: int, stream: Stream | None, after_end: bool, by: Sender, code: int, now: float
) -> tuple[bool, str | None]:
    """Whether a peer's RST_STREAM is routine, and why if the wire shows it."""
    if stream is None:
        return late_reset_is_routine(code) and 0 < stream_id <= link.last_stream_id, "the stream was not open"
    if after_end:
        if code == codes.STREAM_CLOSED and (stream.request if by == "upstream" else stream.response).overran:
            return False, "DATA came after END_STREAM"
        if stream.ending is not None and stream.ending.how != "trailers":
            return True, "the call had already ended"
        return late_reset_is_routine(code), "after trailers"
    if by == "client" and code in CLIENT_CANCELS:
        if is_at_deadline(stream.timeout, now - stream.opened_at) and not stream.response.messages:
            return False, "the deadline passed with no answer"
        return True, "the client cancelled"
    if link.closed_by == "client":
        return True, "the client had closed the connection"
    return False, None


def goaway_is_routine(side: Side, code: int, debug: str, refused: int, idle: bool) -> bool:
    if code == codes.NO_ERROR:
        return refused == 0
    # Some libraries say INTERNAL_ERROR when they retire an idle connection, or their channel is closed.
    return code == codes.INTERNAL_ERROR and (side == "client" or "idle" in debug) and idle


def close_is_routine(link: Link, streams_cut: int) -> bool:
    client, upstream = link.client, link.upstream
    if any(peer.tls is not None and (peer.tls.error or peer.tls.alert_value) for peer in (client, upstream)):
        return False
    if link.closed_by == "client":
        return True
    refused_unheard = client.bytes > 0 and upstream.bytes == 0
    return link.closed_by == "upstream" and link.closed_how == "fin" and not streams_cut and not refused_unheard
