"""Which endings, resets, GOAWAYs, closes and other events are routine. Nothing else decides that."""

from h2scope import events
from h2scope.events import EndKind, Sender, Side
from h2scope.state.endings import is_at_deadline
from h2scope.state.link import Link, Peer
from h2scope.state.stream import Stream
from h2scope.wire import codes

CLIENT_CANCELS = (codes.CANCEL, codes.NO_ERROR)
_LONG_WAIT = 0.5
_AFTER_AN_END = (codes.NO_ERROR, codes.CANCEL, codes.STREAM_CLOSED)


def is_routine(event: events.Event) -> bool:
    if isinstance(event, (events.Call, events.RstStream, events.Goaway, events.ConnectionClose)):
        return event.routine
    if isinstance(event, events.Lease):
        return event.action in ("granted", "revoked")
    if isinstance(event, events.Watch):
        return not event.compact_revision
    return isinstance(event, (events.ConnectionOpen, events.Probe, events.Load))


def ending_is_routine(link: Link, stream: Stream, how: EndKind, by: Sender, status: int) -> bool:
    if status == codes.OK or how == "unseen":
        return True
    if status == codes.UNSEEN and how == "trailers" and stream.message == "":
        return True
    if by == "client":
        return status == codes.CANCELLED or (status == codes.DEADLINE_EXCEEDED and stream.response.messages > 0)
    # The server noticing that the client has left or hung up its half of a long stream.
    hung_up = status == codes.CANCELLED and how == "trailers" and stream.long_lived and stream.request.ended
    return by == "upstream" and (hung_up or (link.closed_by == "client" and how != "goaway"))


def may_be_at_deadline(stream: Stream, now: float) -> bool:
    """A capture could not read whether it has one, and a call that takes a moment has waited long for nothing."""
    if stream.doubts is None or not stream.doubts.deadline_unseen or stream.response.bytes:
        return False
    # Of another service's methods nothing is known, but most streams get their headers at once.
    is_short = not stream.long_lived if stream.route.system else stream.request.ended and not stream.response.started
    return is_short and now - stream.opened_at >= _LONG_WAIT


def late_reset_is_routine(code: int) -> bool:
    return code in _AFTER_AN_END


def explain_reset(
    link: Link, stream_id: int, stream: Stream | None, after_end: bool, by: Sender, code: int, now: float
) -> tuple[bool, str | None]:
    """Whether a peer's RST_STREAM is routine, and why if the wire shows it."""
    if stream is None and 0 < link.unfollowed_from <= stream_id <= link.last_stream_id:
        return code == codes.NO_ERROR or (by == "client" and code == codes.CANCEL), "its call was not followed"
    if stream is None and link.has_gaps:
        return late_reset_is_routine(code), "the capture did not see its call"
    if stream is None:
        return late_reset_is_routine(code) and 0 < stream_id <= link.last_stream_id, "the stream was not open"
    if after_end:
        if code == codes.STREAM_CLOSED and (stream.request if by == "upstream" else stream.response).overran:
            return False, "DATA came after END_STREAM"
        if stream.ending is not None and stream.ending.how == "unseen" and link.has_gaps:
            return code == codes.NO_ERROR or by == "client", "the capture cannot show how its call ended"
        if stream.ending is not None and stream.ending.how != "trailers":
            return True, "the call had already ended"
        return late_reset_is_routine(code), "after trailers"
    if by == "client" and code in CLIENT_CANCELS:
        if is_at_deadline(stream.timeout, now - stream.opened_at) and not stream.response.messages:
            return False, "the deadline passed with no answer"
        if may_be_at_deadline(stream, now):
            return False, "the client gave up with no answer"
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
    if _tls_failed(link, client, upstream) or _tls_failed(link, upstream, client):
        return False
    if link.closed_by == "client":
        return True
    refused_unheard = client.bytes > 0 and upstream.bytes == 0 and not link.joined_late
    return link.closed_by == "upstream" and link.closed_how == "fin" and not streams_cut and not refused_unheard


def _tls_failed(link: Link, peer: Peer, other: Peer) -> bool:
    if peer.speaks == "tls" and other.speaks in ("h2", "http1"):
        return True
    tls = peer.tls
    if tls is None or not (tls.error or tls.alert_value):
        return False
    # OpenSSL answers a close that lacks close_notify with an alert, however well the session went.
    return not (tls.mode == "terminated" and peer.bytes > 0 and link.closed_by == other.side)
