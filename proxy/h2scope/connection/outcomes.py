"""What an ending means to the client."""

from h2scope.connection.routine import CLIENT_CANCELS, ending_is_routine, may_be_at_deadline
from h2scope.events import EndKind, Sender
from h2scope.state.endings import Ending, is_at_deadline
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire import codes
from h2scope.wire.clients import Library

# Too slow, too large or too many.
_NEVER_AN_ANSWER = (408, 413, 414, 429, 431)
_ABOUT_THE_LOGIN = (401, 403)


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
    status, message = _status(link, library, stream, how, by, code or 0, now)
    routine, rule = ending_is_routine(link, stream, how, by, status), rule or stream.rule or link.rule
    answered, message = stream.response.started, stream.message or message
    return Ending(how, by, status, code, stream.http_status, routine, rule, answered, message, now)


def _is_an_answer(stream: Stream) -> bool:
    """Of plain HTTP. From an API that works, a 4xx mostly is one, such as that a key does not exist."""
    status = stream.http_status
    is_refusal = status in _NEVER_AN_ANSWER or (status in _ABOUT_THE_LOGIN and bool(stream.message))
    may_be_served = stream.route.is_served or stream.method == codes.UNKNOWN_METHOD
    return status < 400 or (status < 500 and may_be_served and not is_refusal)


def _status(
    link: Link, library: Library, stream: Stream, how: EndKind, by: Sender, code: int, now: float
) -> tuple[int, str]:
    if how == "trailers":
        return stream.status, ""
    if how == "http":
        if not stream.grpc and _is_an_answer(stream):
            return codes.OK, ""
        content = f" ({stream.content_type})" if stream.content_type else ""
        return codes.status_of_http(stream.http_status), f"HTTP status {stream.http_status}{content}"
    if how == "end_stream":
        return library.no_trailers_status, "the response ended without a gRPC status"
    if how == "goaway":
        return codes.UNAVAILABLE, f"refused by GOAWAY {codes.error_name(code)}"
    if how == "unseen" and link.has_gaps:
        return codes.UNSEEN, "the capture does not show its end"
    if how == "unseen":
        return codes.UNKNOWN, "the proxy stopped seeing this call"
    if by == "client" and (how == "cut" or code in CLIENT_CANCELS):
        if is_at_deadline(stream.timeout, now - stream.opened_at):
            return codes.DEADLINE_EXCEEDED, "the client gave up at its deadline"
        if how == "rst_stream" and may_be_at_deadline(stream, now):
            return codes.UNSEEN, "the client gave up, perhaps at its deadline"
        return codes.CANCELLED, "the client closed the connection" if how == "cut" else "cancelled by the client"
    if how == "cut":
        return codes.UNAVAILABLE, f"the {by} closed the connection"
    return library.status_after_reset(code), f"RST_STREAM {codes.error_name(code)}"
