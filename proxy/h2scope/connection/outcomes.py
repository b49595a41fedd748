"""What an ending means to the client."""

from h2scope.connection.routine import CLIENT_CANCELS, ending_is_routine
from h2scope.events import EndKind, Sender
from h2scope.state.endings import Ending, is_at_deadline
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire import codes
from h2scope.wire.clients import Library

# Too slow or too large, which no API means as an answer.
_ABOUT_THE_REQUEST = (408, 413, 414, 431)


def ending_of(
    link: Link,
    library: Library,
    stream: Stream,
    how: EndKind,
    by: Sender,
    code: int | None,
    rule: str | None,
    now: float,
) -> Ending:
    status, message = _status(library, stream, how, by, code or 0, now)
    routine, rule = ending_is_routine(link, stream, how, by, status), rule or stream.rule or link.rule
    answered, message = stream.response.started, stream.message or message
    return Ending(how, by, status, code, stream.http_status, routine, rule, answered, message, now)


def is_refusal(stream: Stream) -> bool:
    """Whether a plain HTTP call's 4xx may be more than an ordinary answer, such as that a key does not exist."""
    is_telling = stream.message or stream.http_status in _ABOUT_THE_REQUEST or not stream.route.is_served
    return stream.http_status >= 400 and bool(is_telling)


def _status(library: Library, stream: Stream, how: EndKind, by: Sender, code: int, now: float) -> tuple[int, str]:
    if how == "trailers":
        return stream.status, ""
    if how == "http":
        if not stream.grpc and stream.http_status < 500 and stream.http_status != 429:
            return codes.OK, ""
        content = f" ({stream.content_type})" if stream.content_type else ""
        return codes.status_of_http(stream.http_status), f"HTTP status {stream.http_status}{content}"
    if how == "end_stream":
        return library.no_trailers_status, "the response ended without a gRPC status"
    if how == "goaway":
        return codes.UNAVAILABLE, f"refused by GOAWAY {codes.error_name(code)}"
    if how == "unseen":
        return codes.UNKNOWN, "the proxy stopped seeing this call"
    if by == "client" and (how == "cut" or code in CLIENT_CANCELS):
        if is_at_deadline(stream.timeout, now - stream.opened_at):
            return codes.DEADLINE_EXCEEDED, "the client gave up at its deadline"
        return codes.CANCELLED, "the client closed the connection" if how == "cut" else "cancelled by the client"
    if how == "cut":
        return codes.UNAVAILABLE, f"the {by} closed the connection"
    return library.status_after_reset(code), f"RST_STREAM {codes.error_name(code)}"
