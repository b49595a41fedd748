"""HAProxy. It sends no header of its own, and in TCP mode nothing at all gives it away."""

from collections.abc import Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import answers, failing
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.reaching import BACKEND_DOWN
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# It leaves out those that are at the protocol's default.
_OPENING = [
    codes.ENABLE_CONNECT_PROTOCOL,
    codes.HEADER_TABLE_SIZE,
    codes.INITIAL_WINDOW_SIZE,
    codes.MAX_CONCURRENT_STREAMS,
    codes.MAX_FRAME_SIZE,
]
_STATE = "HAProxy's log then has the termination state"


def _is_haproxy(own: Mapping[int, int]) -> bool:
    is_in_order = list(own) == [name for name in _OPENING if name in own]
    return is_in_order and own.get(codes.ENABLE_CONNECT_PROTOCOL) == 1 and len(own) > 1


# fmt: off
_QUEUE = setting("haproxy-server-maxconn", "maxconn on the server line", "open-calls", "off",
    "Raise or remove `maxconn` on HAProxy's server line. It counts open calls, so long streams hold its slots, and "
    "other calls wait until `timeout queue` ends them.", ends=[ends("http", http=[503])], check=f"{_STATE} sQ",
    confirmed=True)
_RESPONSE_BUFFER = setting("haproxy-response-over-bufsize", "tune.bufsize", "response-headers", "16KiB",
    "Shorten the server's error text or metadata, or raise tune.bufsize in HAProxy.",
    ends=[ends("http", http=[502]), ends("rst_stream", code="REFUSED_STREAM")],
    check="make a call whose answer has few headers", confirmed=True)
_SETTINGS = [
    setting("haproxy-timeout-server", "timeout server", "idle response", "off",
        "Raise `timeout server` in HAProxy, and `timeout client` with it. Or send messages more often than that. PINGs "
        "do not count.", check=f"{_STATE} sH or sD", confirmed=True, ends=[ends("http", http=[504]),
            ends("end_stream", "rst_stream", also=lambda call: not answers.response_is_blocked(call))]),
    # Later versions than 2.6 reset the stream where it only ends it.
    setting("haproxy-timeout-client", "timeout client", "idle request", "off",
        "Raise `timeout client` in HAProxy. It ends a call whose client has stopped reading, or is quiet while its "
        "request is open. PINGs do not count.", check=f"{_STATE} cD", confirmed=True, ends=[
            ends("end_stream", "rst_stream", also=answers.response_is_blocked),
            ends("rst_stream", code="CANCEL", also=lambda call: not call.request.ended)]),
    setting("haproxy-timeout-http-request", "timeout http-request", "age request", "off",
        "Remove `option http-buffer-request` and `wait-for-body` for gRPC in HAProxy: they wait for the end of a "
        "request that may stay open. Otherwise raise `timeout http-request`.", ends=[ends("http", http=[408])],
        confirmed=True),
    setting("haproxy-idle-connection", "timeout client and timeout server", "connection-idle", "off",
        "Raise `timeout client` and `timeout server` in HAProxy, and `timeout tunnel` if it is set. In TCP mode a "
        "keepalive time below them also helps, since PINGs count there.", ends=[ends("cut")]),
    # These two end a call at a steady age, but so do the retries of a refused connection. So they are no timers here.
    setting("haproxy-timeout-connect", "timeout connect", "other", "off",
        "HAProxy answers 503 when its attempt to dial the server, and its `retries`, have each taken this long. Check "
        "the server's address, and any firewall between the two."),
    setting("haproxy-timeout-queue", "timeout queue", "other", "as timeout connect",
        "HAProxy answers 503 to a call that has waited this long for a slot. Raise `maxconn` on the server line."),
    setting("haproxy-timeout-http-keep-alive", "timeout http-keep-alive", "other",
        "as timeout http-request, or else timeout client",
        "HAProxy retires a connection that has no calls, and clients dial again. Raise it to make that rarer."),
    setting("haproxy-timeout-tunnel", "timeout tunnel", "other", "off",
        "In TCP mode it takes the place of `timeout client` and `timeout server`. Keep it above the client's keepalive "
        "time."),
    setting("haproxy-timeout-fin", "timeout client-fin and timeout server-fin", "other", "off",
        "They end a quiet connection that one side has half closed. Raise them if answers come that late."),
    setting("haproxy-timeout-client-hs", "timeout client-hs", "other", "as timeout client",
        "HAProxy closes a connection whose TLS handshake takes this long. Raise it for slow clients."),
    setting("haproxy-idle-ping", "idle-ping", "other", "off",
        "Since 3.2, HAProxy can PING a connection that has no calls, and closes it if no answer comes before the next "
        "PING is due. Raise idle-ping on the bind line."),
    setting("haproxy-rate-limit-sessions", "rate-limit sessions", "other", "off",
        "Beyond this many new connections a second, the others wait unanswered. Raise it, or have clients share "
        "connections."),
    setting("haproxy-hard-stop-after", "hard-stop-after", "other", "off",
        "After a reload, HAProxy cuts the streams that are still open when this has passed. Raise hard-stop-after, or "
        "reload less often."),
    setting("haproxy-maxconn", "maxconn", "connections", "from the limit on open files",
        "Raise `maxconn` in HAProxy's global section and in the frontend, or have clients share connections. Beyond "
        "it, new connections wait unanswered.", ends=[answers.NEVER_ACCEPTED], confirmed=True),
    setting("haproxy-bufsize", "tune.bufsize", "request-headers", "16KiB",
        "Shrink the metadata (often a token), or raise tune.bufsize in HAProxy. All of a request's headers must fit "
        "in it, less tune.maxrewrite.", confirmed=True,
        ends=[ends("http", http=[400, 431]), ends("rst_stream"), ends("goaway")]),
    setting("haproxy-maxhdr", "tune.http.maxhdr", "other", "101",
        "Send fewer headers, or raise tune.http.maxhdr in HAProxy.", confirmed=True,
        ends=[ends("rst_stream", code="REFUSED_STREAM"), ends("http", http=[400])]),
    setting("haproxy-max-concurrent-streams", "tune.h2.max-concurrent-streams", "streams", "100",
        "Raise tune.h2.max-concurrent-streams in HAProxy, or tune.h2.fe.max-concurrent-streams if that is set. Or "
        "spread long streams over more connections.", ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("haproxy-max-total-streams", "tune.h2.fe.max-total-streams", "other", "off",
        "HAProxy retires a connection after this many calls. Keep the client's retries on, or raise it."),
    setting("haproxy-glitches-threshold", "tune.h2.fe.glitches-threshold", "other", "off",
        "HAProxy ends a connection with ENHANCE_YOUR_CALM after this many oddities. Raise it for clients you trust."),
    _QUEUE, _RESPONSE_BUFFER,
]
_ANSWERS: list[Row] = [
    Also(answers.MAY_BE_TLS, ends(http=[503], product="HAProxy")),
    # A gateway error gets this far only when other calls succeed in between.
    Cause("haproxy-unavailable-for-some", failing.FAILING_CALLS,
        "Read the termination state in HAProxy's log. For sQ, raise `maxconn` on the server line: it counts open "
        "calls, and `timeout queue` ends those that wait. For SC, repair that server, or add a use_backend rule.",
        when=answers.answered(503, product="HAProxy"), confirmed=True, rivals=[
            rival(_QUEUE, "the calls waited for a slot under the server's maxconn", _QUEUE.check),
            rival(BACKEND_DOWN, "one server is down, or no backend matches these calls", f"{_STATE} SC or sC")]),
    Cause("haproxy-refuses-stream", failing.RESET,
        "HAProxy resets a call so when it cannot pass the request or the answer on. If no call works, give the server "
        "line `proto h2`, or `alpn h2` with `ssl`. If only some fail, raise tune.bufsize or tune.http.maxhdr.",
        when=ends("rst_stream", by="upstream", code="REFUSED_STREAM", product="HAProxy"), confirmed=True, rivals=[
            rival(answers.HTTP1_TO_BACKEND, "HAProxy speaks HTTP/1 to the server", "then no call works"),
            rival(_RESPONSE_BUFFER, "the answer's headers are over tune.bufsize", _RESPONSE_BUFFER.check),
            rival("haproxy-maxhdr", "the call has more headers than tune.http.maxhdr", "make it with less metadata"),
            rival(BACKEND_DOWN, "the server refused the call, or closed its connection", "read the server's log")]),
    Cause("haproxy-rejects", failing.RESET,
        "Look for an `http-request reject` rule in HAProxy that matches these calls, and for "
        "tune.h2.fe.glitches-threshold.", confirmed=True,
        when=ends("rst_stream", by="upstream", code="ENHANCE_YOUR_CALM", product="HAProxy"), rivals=[
            rival("haproxy-rejects", "a rule of HAProxy's rejects the call", f"{_STATE} PR"),
            rival(failing.CALM, "a flood guard was tripped, in HAProxy or in the server", "read both logs")]),
    Cause("haproxy-too-many-requests", failing.SHEDDING,
        "Raise the threshold of HAProxy's `http-request deny` rule, which usually reads a stick table, or have clients "
        "back off. All of h2scope's clients have one address.", when=answers.answered(429, product="HAProxy"),
        summary=answers.in_place_of_grpc, confidence="possible", key="429", confirmed=True, rivals=[
            rival("haproxy-too-many-requests", "a rule of HAProxy's limits the rate", f"{_STATE} PR"),
            rival(failing.SHEDDING, "the server behind HAProxy gave this answer", f"{_STATE} --")]),
    Cause("haproxy-internal-error", failing.FAILING_CALLS,
        "Read the termination state in HAProxy's log. For PT, an `http-request tarpit` rule matches these calls. For "
        "PR, a header could not be added: raise tune.maxrewrite.", when=answers.answered(500, product="HAProxy"),
        summary=answers.in_place_of_grpc, confidence="possible", key="500", confirmed=True, rivals=[
            rival("haproxy-tarpit", "a tarpit rule holds the call for `timeout tarpit`", f"{_STATE} PT"),
            rival("haproxy-internal-error", "a rule failed to rewrite the headers", f"{_STATE} PR"),
            rival(failing.FAILING_CALLS, "the server behind HAProxy gave this answer", f"{_STATE} --")]),
]
PRODUCT = Product("HAProxy", header="haproxy", rank=21, settings=_is_haproxy, rows=[*_SETTINGS, *_ANSWERS],
    # Before 2.4, or with its WebSocket support off, it sends only this, as any other server may.
    resembles=lambda own: own == {codes.MAX_CONCURRENT_STREAMS: 100},
    hints={
        "accept-proxy": "HAProxy: accept-proxy",
        "access-rules": "HAProxy: http-request deny and http-request auth",
        "backend-tls": "HAProxy: `ssl` with `alpn h2`, ca-file and crt on the server line",
        "calls-per-connection": "HAProxy: tune.h2.fe.max-total-streams",
        "connection-limit": "HAProxy: maxconn",
        "enable-grpc": "HAProxy: proto h2",
        "gateway-errors": "HAProxy: `proto h2`, `ssl` and `maxconn` on the server line",
        "h2-backend": "HAProxy: proto h2 on the server line",
        "header-buffer": "HAProxy: tune.bufsize",
        "hop-timers": "HAProxy: timeout server",
        "idle-timeout": "HAProxy: timeout server and timeout client",
        "max-streams": "HAProxy: tune.h2.max-concurrent-streams",
        "redirect": "HAProxy: http-request redirect",
        "reload-grace": "HAProxy: hard-stop-after",
        "select-h2": "HAProxy: `alpn h2` on the bind line",
        "tcp-idle-timeout": "HAProxy: timeout client and timeout server",
    })
