"""The causes of failed calls that are known by a status or a text. `spells` raises them, and products refine them."""

import re

from h2scope.diagnosis.cause import Also, Cause, Kind, rival
from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.diagnosis.signs import ends, said
from h2scope.state.observations import Failed
from h2scope.wire import codes

SAME_SPELL = 60.0
_NO_TIME = 0.002
_OUT_OF_TIME = re.compile(r"deadline|timed? ?out", re.IGNORECASE)
_ABOUT_ENCODING = re.compile(r"compress|encoding|codec", re.IGNORECASE)
_SECOND_PROXY = "run a second h2scope behind the hop, and `h2scope explain` on both logs"


def _missed_deadline(call: Failed) -> object:
    """An error that the server gives for a reason of its own is that error, however late it comes."""
    ending = call.ending
    is_about_time = ending.status in (codes.DEADLINE_EXCEEDED, codes.CANCELLED) or _OUT_OF_TIME.search(call.message)
    return call.at_deadline and (ending.by == "client" or is_about_time)


def _is_unexplained(call: Failed) -> bool:
    return not _missed_deadline(call) and call.ending.status != codes.UNSEEN


def _lacks_codec(call: Failed) -> object:
    encoding = call.request.encoding
    is_unlisted = call.accepts and encoding not in call.accepts.replace(" ", "").split(",")
    return encoding not in ("", "identity") and (is_unlisted or _ABOUT_ENCODING.search(call.message))


def _is_unserved(call: Failed) -> bool:
    return not (call.grpc or call.is_served) and 400 <= call.ending.http_status < 500


def _wanted(call: Failed, content_type: str) -> bool:
    return not call.grpc and call.link.client.content_type.startswith(content_type)


# fmt: off
FAILING_CALLS = Kind("failing-calls", "warning",
    "Calls fail in a way that no other kind explains. The finding says what the answer means, or what separates the "
    "failures from the calls that succeed. Ordinary answers, such as NOT_FOUND, raise nothing unless a rule gave them. "
    "Nor does an HTTP 4xx from an API that has worked. A rule's failure, a reset, INTERNAL, RESOURCE_EXHAUSTED and "
    "DATA_LOSS are a `warning` at once. The rest are `info` until the third. UNAVAILABLE, UNKNOWN, a missed deadline "
    "and a refused login must also go on for 8 s; the login only for 1 s if that method never succeeds meanwhile.",
    "Read the sender's log at these times. The upstream is only the next hop: if it is a proxy, the answer may be its "
    "own.", follows=SERVER_TROUBLE, lasts=2 * SAME_SPELL, refinable=True, is_fallback=True, rivals=[
        rival("failing-calls", "the server or its application gave this answer", "read its log at these times"),
        rival("hop-fault", "a proxy on the way made it up", _SECOND_PROXY)])
DEADLINE = Cause("deadline-missed", FAILING_CALLS,
    "Find out what was slow: the request reached the upstream, and no answer came back in time. `h2scope probe` checks "
    "the server. If the work takes that long, raise the deadline.", when=ends(also=_missed_deadline), is_fallback=True,
    rivals=[
        rival("deadline-missed", "the work takes longer than the deadline", "make one call with a longer deadline"),
        rival("server-queue", "the call waited behind others, or for a lock", "make the call while nothing else runs"),
        rival("upstream-hung", "the server does no work at all", "`h2scope probe` on the upstream tells")])
RESET = Cause("unexplained-reset", FAILING_CALLS,
    "A code alone names no cause: proxies reset streams when their backend fails, and may change the code on the way. "
    "Read the sender's log. A second h2scope behind the hop, and `h2scope explain` on both logs, say who made the "
    "reset.", when=ends("rst_stream", also=_is_unexplained), severity="warning",
    refinable=True, is_fallback=True, rivals=[
        rival("unexplained-reset", "the sender, or the server behind it, failed", "read its log at these times"),
        rival("hop-fault", "a proxy on the way has a timer or a limit", _SECOND_PROXY)])
CALM = Cause("reset-calm", RESET, "This is a limit of the sender's, not bandwidth. {memory-cap}",
    when=ends(code="ENHANCE_YOUR_CALM"))
SOME_REFUSED = Cause("gateway-refuses-some", FAILING_CALLS,
    "The proxy and at least one server behind it are up. Its error log says why it turned these calls down.",
    when=ends("http", http=[502, 503], also=lambda call: call.grpc or call.link.product), is_fallback=True, rivals=[
        rival("backend-down", "one of several servers behind the proxy is down", "read the proxy's error log"),
        rival("load-shedding", "a limit on the rate or number of calls was reached", "make the calls one at a time")])
LOGIN = Cause("login-refused", FAILING_CALLS,
    "Have the client log in, and again when its token expires ({token-ttl}); check the user's roles. {lent-identity}",
    when=ends(status=["UNAUTHENTICATED", "PERMISSION_DENIED"]), refinable=True)
SHEDDING = Cause("load-shedding", FAILING_CALLS,
    "The server is shedding load. Have clients back off and try another server, or raise its limits ({rate-limit}).",
    when=said("rate limit exceeded", "too many requests", "HTTP status 429"), refinable=True)
UNIMPLEMENTED = Cause("no-such-method", FAILING_CALLS,
    "Check that the client and the server were built from the same .proto, and that this is the right port.",
    when=ends(status=["UNIMPLEMENTED"], also=lambda call: call.grpc and not _lacks_codec(call)), refinable=True)
UNSERVED = Cause("api-not-served", FAILING_CALLS,
    "Check that this is the right port and path, and that this API is turned on. `h2scope probe` says what the port "
    "serves.", when=ends("http", also=_is_unserved), means="no call to that path has worked here", refinable=True,
    is_fallback=True, rivals=[
        rival("api-not-served", "this port does not serve that API", "`h2scope probe` on the upstream says what it is"),
        rival("bad-request", "the API is there, and refuses these requests", "read the body of the answer with curl")])
ROWS = [
    Also(LOGIN, ends("http", http=[401, 403], also=lambda call: not call.grpc)),
    Cause("status-not-captured", FAILING_CALLS,
        "Read the error in the client's log. The same error had already passed unseen, before the capture or in a gap "
        "of it, and HTTP/2 only refers back to it. These calls need not all have one error. It will be in clear on a "
        "new connection, so make the same call with a command-line client while the capture runs.",
        when=ends("trailers", also=lambda call: call.ending.status == codes.UNSEEN)),
    Cause("deadline-not-captured", FAILING_CALLS, DEADLINE.advice, is_fallback=True,
        when=ends(by="client", also=lambda call: call.ending.status == codes.UNSEEN),
        means="no answer had come, and the capture cannot show whether that was its deadline", rivals=[
            *DEADLINE.rivals, rival("client-cancels", "the client had a reason of its own", "read the client's log")]),
    Cause("deadline-already-spent", FAILING_CALLS,
        "Set a new deadline for each call. The client probably shares one point in time among calls, in a stub, a "
        "context or an options object; or it gives the timeout in the wrong unit. The server is not at fault.",
        when=ends(also=lambda call: call.timeout < _NO_TIME and _missed_deadline(call)), severity="warning",
        means="the call arrived with no time left before its deadline"),
    Cause("codec-missing", FAILING_CALLS,
        "Turn compression off in the client, or give the server that codec ({add-codec}).", severity="warning",
        when=ends(status=["UNIMPLEMENTED", "INTERNAL"], also=_lacks_codec),
        means="the client compresses with {request.encoding}, and the server lacks that codec"),
    Cause("compressed-without-encoding", FAILING_CALLS,
        "Have the client name its codec in `grpc-encoding`, or turn compression off. If it does, a proxy drops that "
        "header.", means="a message is marked as compressed, but the call names no codec",
        when=ends(also=lambda call: call.request.flag == 1 and call.request.encoding in ("", "identity"))),
    Cause("body-is-not-framed", FAILING_CALLS,
        "Put gRPC's five bytes before each message: 0, and the length in four bytes. A gRPC library or grpcurl does "
        "so.",
        when=ends("trailers", "rst_stream", by="upstream", also=lambda call: call.request.flag > 1
        or (call.request.ended and call.request.message_left)), means="the request's body is not a whole gRPC message"),
    Cause("grpc-web-client", UNSERVED,
        "Put a gRPC-Web gateway in front of the server, or use a plain gRPC client.", severity="warning",
        when=ends(also=lambda call: _wanted(call, "application/grpc-web")),
        means="the client speaks gRPC-Web, which this port does not"),
    Cause("grpc-over-http1", UNSERVED,
        "gRPC needs HTTP/2 all the way. Make the proxy in front pass these calls on as gRPC, and not as HTTP/1.",
        when=ends(also=lambda call: _wanted(call, "application/grpc") and not _wanted(call, "application/grpc-web")),
        means="a gRPC call arrived in HTTP/1, so something in front has downgraded it", severity="warning"),
    Cause("not-a-grpc-request", FAILING_CALLS,
        "Use a gRPC client, or put a gateway for that protocol (REST, gRPC-Web or Connect) in front of the server.",
        when=ends("trailers", http=[415, 200], also=lambda call: not call.grpc), severity="warning",
        means="the request's content type is `{link.client.content_type}`, and this port serves only gRPC"),
]
