"""nginx, and the Kubernetes controller ingress-nginx, whose names for its settings are given beside nginx's own."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import answers, failing, sizes, violations
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.reaching import BACKEND_DOWN, NOT_GRPC
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.state.observations import Failed
from h2scope.state.timers import AT_ONCE
from h2scope.wire import codes

_OPENING = [codes.MAX_CONCURRENT_STREAMS, codes.INITIAL_WINDOW_SIZE, codes.MAX_FRAME_SIZE]
_BROKEN_OFF = ends("rst_stream", code="INTERNAL_ERROR")
_NO_ANSWER = ends("http", http=[504], also=lambda call: call.grpc)
_LATELY = 60.0
_LOG = "nginx's error log then has"


def _is_sound(call: Failed) -> bool:
    """Nothing in the request's headers would explain a refusal."""
    return call.request.header_bytes < sizes.LARGE_HEADERS and all(flaw.is_minor for flaw in call.flaws)


def _may_be_dialling(call: Failed) -> bool:
    return call.link.listener.successes.latest < call.opened_at


def _is_own_page(call: Failed) -> bool:
    return call.content_type.startswith("text/html")


def _follows_success(call: Failed) -> object:
    worked_at = call.link.listener.successes.latest
    return call.link.upstream.software and worked_at and call.at - worked_at < _LATELY


def _over_certificate(call: Failed, is_given: bool) -> bool:
    """nginx finishes the handshake whatever the certificate, and then sends its codes 495 and 496 as 400."""
    listener, tls = call.link.listener, call.link.client.tls
    if tls is not None and tls.decrypted:
        # A capture shows the client's certificate only in a full handshake, which has the server's too.
        fits = tls.certificate is not None and (tls.client_certificate is not None) == is_given
    else:
        fits = listener.upstream_tls and listener.has_client_cert == is_given
    return fits and not listener.successes.latest and _is_own_page(call) and _is_sound(call)


# fmt: off
_TIMERS = [
    setting("nginx-grpc-read-timeout", "grpc_read_timeout", "response", "60s",
        "Raise grpc_read_timeout in nginx, and client_body_timeout too if the request stays open (in ingress-nginx: "
        "proxy-read-timeout, which reaches gRPC since 1.11, and client-body-timeout). Or send messages more often than "
        "that. PINGs do not count.",
        ends=[_BROKEN_OFF, _NO_ANSWER], check=f"{_LOG} `upstream timed out` while reading", confirmed=True),
    setting("nginx-client-body-timeout", "client_body_timeout", "request", "60s",
        "Raise client_body_timeout in nginx, and grpc_read_timeout too if the response is quiet (in ingress-nginx: "
        "client-body-timeout, and since 1.11 proxy-read-timeout). Or send messages more often than that. PINGs do not "
        "count.",
        ends=[ends("rst_stream", code="PROTOCOL_ERROR"), ends("http", http=[408])], confirmed=True),
    setting("nginx-grpc-connect-timeout", "grpc_connect_timeout", "response", "60s",
        "nginx gets no answer when it dials the server. Check the address in grpc_pass and any firewall between the "
        "two. grpc_connect_timeout (in ingress-nginx since 1.11: proxy-connect-timeout, 5s) only sets how long it "
        "tries.",
        ends=[ends("http", http=[504], also=lambda call: call.grpc and _may_be_dialling(call))],
        check=f"{_LOG} `upstream timed out` while connecting", confirmed=True),
    setting("nginx-proxy-read-timeout", "proxy_read_timeout", "response", "60s",
        "Raise proxy_read_timeout in nginx (in ingress-nginx: proxy-read-timeout) above the longest wait for an "
        "answer. {long-wait}", ends=[ends("http", http=[504], also=lambda call: not call.grpc)],
        check=f"{_LOG} `upstream timed out` while reading", confirmed=True),
    setting("nginx-proxy-connect-timeout", "proxy_connect_timeout", "response", "60s",
        "nginx gets no answer when it dials the server. Check the address in proxy_pass and any firewall between the "
        "two.", ends=[ends("http", http=[504], also=lambda call: not call.grpc and not call.long_lived
        and _may_be_dialling(call))], check=f"{_LOG} `upstream timed out` while connecting"),
    setting("nginx-grpc-send-timeout", "grpc_send_timeout", "request", "60s",
        "The server has stopped reading this request. Have it read on, or raise grpc_send_timeout in nginx (in "
        "ingress-nginx since 1.11: proxy-send-timeout).",
        ends=[ends("http", http=[504], also=answers.request_is_blocked)]),
    setting("nginx-send-timeout", "send_timeout", "response", "60s",
        "The client has stopped reading this response. Have it read on, or raise send_timeout in nginx.",
        ends=[ends("rst_stream", code="PROTOCOL_ERROR", also=answers.response_is_blocked)]),
    setting("nginx-keepalive-time", "keepalive_time", "connection-age calls", "1h",
        "Refused calls never ran, so keep the client's retries on. To make it rarer, raise keepalive_time in nginx.",
        ends=[ends("goaway", also=lambda call: call.at - call.link.opened_at >= 1)], confirmed=True),
    setting("nginx-keepalive-timeout", "keepalive_timeout", "connection-idle", "75s",
        "nginx retires a connection that has no calls, and clients dial again. To make it rarer, raise "
        "keepalive_timeout (in ingress-nginx: keep-alive).", ends=[ends("goaway")]),
    setting("nginx-client-header-timeout", "client_header_timeout", "other", "60s",
        "nginx closes a new connection that makes no call for this long. Dial when there is a call to make, or raise "
        "client_header_timeout (in ingress-nginx: client-header-timeout)."),
    setting("nginx-worker-shutdown-timeout", "worker_shutdown_timeout", "other", "off",
        "After a reload, nginx cuts the streams that are still open when this has passed. Raise "
        "worker_shutdown_timeout (in ingress-nginx: worker-shutdown-timeout, 240s), or reload less often."),
    setting("nginx-stream-proxy-timeout", "proxy_timeout", "other", "10m",
        "In a `stream` block, nginx closes a connection that carries no byte for this long. Raise proxy_timeout (in "
        "ingress-nginx: proxy-stream-timeout), or set the client's keepalive time below it."),
    setting("nginx-fail-timeout", "fail_timeout", "other", "10s",
        "After max_fails (1) failures, nginx leaves a server of an `upstream` block out for this long. With none left "
        "it answers 502, and logs `no live upstreams`. Repair the servers, or raise max_fails."),
]
_LIMIT_REQ = setting("nginx-limit-req", "limit_req", "rate", "off",
    "Raise the rate of limit_req in nginx, or give it a `burst` (in ingress-nginx: limit-rps).",
    ends=[ends("http", http=[503, 429])], check=f"{_LOG} `limiting requests`", confirmed=True)
_LIMIT_CONN = setting("nginx-limit-conn", "limit_conn", "open-calls", "off",
    "Raise limit_conn in nginx (in ingress-nginx: limit-connections). In HTTP/2 it counts every open call.",
    ends=[ends("http", http=[503, 429])], check=f"{_LOG} `limiting connections`", confirmed=True)
_BUFFER = setting("nginx-grpc-buffer-size", "grpc_buffer_size", "response-headers", "4KiB",
    "Shorten the server's error text or metadata, or raise grpc_buffer_size in nginx (in ingress-nginx: "
    "grpc-buffer-size-kb).",
    ends=[ends("http", http=[502])], check=f"{_LOG} `upstream sent too big header` or `too large http2 frame`",
    confirmed=True)
_LIMITS = [
    setting("nginx-client-max-body-size", "client_max_body_size", "request-total", "1MiB",
        "Set client_max_body_size to 0 for gRPC in nginx (in ingress-nginx: proxy-body-size). It counts all the "
        "messages of a stream together.", ends=[_BROKEN_OFF, ends("http", http=[413])], confirmed=True),
    setting("nginx-request-too-large", "client_max_body_size", "request-message", "1MiB",
        "Raise client_max_body_size in nginx, or set it to 0 (in ingress-nginx: proxy-body-size). It counts all the "
        "messages of a stream together.", ends=[_BROKEN_OFF, ends("http", http=[413])], confirmed=True),
    setting("nginx-large-client-header-buffers", "large_client_header_buffers", "request-headers", "8KiB",
        "Shrink the metadata (often a token), or raise large_client_header_buffers in nginx (in ingress-nginx: "
        "large-client-header-buffers). One header must fit in one buffer, and all of them in all four. Before 1.19.7 "
        "the settings were http2_max_field_size and http2_max_header_size.",
        ends=[ends("http", http=[400, 414, 431]), ends("cut", after_goaway="")],
        confirmed=True),
    setting("nginx-keepalive-requests", "keepalive_requests", "calls", "1000",
        "Refused calls never ran, so keep the client's retries on. To make it rarer, raise keepalive_requests in nginx "
        "(in ingress-nginx: keep-alive-requests; before 1.19.7: http2_max_requests).", ends=[ends("goaway")],
        confirmed=True),
    setting("nginx-max-concurrent-streams", "http2_max_concurrent_streams", "streams", "128",
        "Raise http2_max_concurrent_streams in nginx (in ingress-nginx: http2-max-concurrent-streams), or spread long "
        "streams over more connections.", ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("nginx-max-headers", "max_headers", "other", "1000",
        "Since 1.29.8, nginx answers 400 to a request with more headers than this. Send fewer, or raise max_headers."),
    setting("nginx-body-preread-size", "http2_body_preread_size", "other", "64KiB",
        "If it is below the default, nginx refuses calls that come before the client has acknowledged its SETTINGS. "
        "Keep the client's retries on, or go back to the default."),
    setting("nginx-max-conns", "max_conns", "other", "off",
        "When every server of an `upstream` block has this many calls open, nginx answers 502, and logs `no live "
        "upstreams`. Raise max_conns on the server lines."),
    setting("nginx-worker-connections", "worker_connections", "connections", "512",
        "Raise worker_connections and worker_rlimit_nofile in nginx (in ingress-nginx: max-worker-connections, "
        "16384). Each open call takes a connection to the server as well.", ends=[ends("http", http=[500])],
        check=f"{_LOG} `worker_connections are not enough`"),
    _LIMIT_REQ, _LIMIT_CONN, _BUFFER,
]
_LIMITED = [
    rival(_LIMIT_REQ, "calls come faster than limit_req allows", _LIMIT_REQ.check),
    rival(_LIMIT_CONN, "more calls are open than limit_conn allows", _LIMIT_CONN.check)]
_RAISE_LIMIT = (
    "Raise limit_req or limit_conn in nginx, whichever its error log names (in ingress-nginx: limit-rps or "
    "limit-connections). limit_conn counts every open call, and all of h2scope's clients have one address.")
_ANSWERS: list[Row] = [
    # For a dead server nginx says 502. ingress-nginx says 503 when it has no endpoint, and hides the `server` header.
    Also(answers.IS_A_LIMIT, ends(http=[503], product="nginx", also=_follows_success)),
    # Otherwise a gateway error gets this far only when other calls succeed in between.
    Cause("nginx-limits-calls", failing.FAILING_CALLS, _RAISE_LIMIT, when=answers.answered(503, product="nginx"),
        means="nginx answers so when a limit is reached", severity="warning", confirmed=True, rivals=[*_LIMITED,
            rival(BACKEND_DOWN, "this route has no ready server, which ingress-nginx answers so",
                "list the endpoints of its Service")]),
    Cause("nginx-too-many-requests", failing.SHEDDING, _RAISE_LIMIT, when=answers.answered(429, product="nginx"),
        summary=answers.in_place_of_grpc, confidence="possible", key="429", confirmed=True, rivals=[*_LIMITED,
            rival(failing.SHEDDING, "the server behind nginx gave this answer", "nginx's error log then has nothing")]),
    Cause("nginx-bad-gateway-for-some", failing.FAILING_CALLS,
        "nginx's error log says why. If a header or a frame was too large, shorten the server's error text or "
        "metadata, or raise grpc_buffer_size. Otherwise repair the server that the log names.",
        when=answers.answered(502, product="nginx"), confirmed=True, rivals=[
            rival(_BUFFER, "these responses have more headers than grpc_buffer_size holds", _BUFFER.check),
            rival(BACKEND_DOWN, "one of the servers behind nginx is down, or drops connections",
                f"{_LOG} `connect() failed`, `prematurely closed` or `no live upstreams`")]),
    Cause("nginx-internal-error", failing.FAILING_CALLS,
        "Read nginx's error log. If it is short of connections or files, raise worker_connections and "
        "worker_rlimit_nofile.", when=answers.answered(500, product="nginx", also=_is_own_page),
        summary=answers.in_place_of_grpc, confidence="possible", key="500", confirmed=True, rivals=[
            rival("nginx-worker-connections", "nginx has no connection left for the server",
                f"{_LOG} `worker_connections are not enough` or `Too many open files`"),
            rival("nginx-auth-request", "the service that auth_request asks has failed",
                f"{_LOG} `auth request unexpected status`"),
            rival("nginx-internal-error", "a rewrite loops, or a variable in grpc_pass is wrong",
                f"{_LOG} `redirection cycle` or `invalid URL prefix`")]),
    Cause("nginx-no-location", NOT_GRPC,
        "Give nginx a location with grpc_pass that matches /package.Service/, in the server block for the name that "
        "the client dials. In ingress-nginx, check the Ingress's host and path, and set backend-protocol to GRPC.",
        when=answers.answered(404, 405, product="nginx", also=_is_own_page), summary=answers.in_place_of_grpc,
        confidence="possible", key="{ending.http_status}", confirmed=True, rivals=[
            rival("nginx-no-location", "no location with grpc_pass matches the call",
                "nginx's access log then has no $upstream_addr"),
            rival(answers.HTTP1_TO_BACKEND, "nginx passed the call to a web server", "look for proxy_pass")]),
    Cause("nginx-wants-client-certificate", NOT_GRPC,
        "Give the client a certificate from the CA in nginx's ssl_client_certificate (h2scope takes --cert and --key), "
        "or turn ssl_verify_client off (in ingress-nginx: auth-tls-verify-client).",
        summary=answers.in_place_of_grpc, key="400",
        when=ends("http", http=[400], product="nginx", also=lambda call: _over_certificate(call, False)),
        confidence="possible", confirmed=True, rivals=[
            rival("nginx-wants-client-certificate", "nginx requires a client certificate, and none was sent",
                "the page then says `No required SSL certificate was sent`"),
            rival("bad-request", "nginx objects to the request", "its error log at the level `info` says why")]),
    Cause("nginx-refuses-client-certificate", NOT_GRPC,
        "Check that the client's certificate (h2scope's is in --cert) is current and from the CA in nginx's "
        "ssl_client_certificate, and that ssl_verify_depth covers its chain (in ingress-nginx: auth-tls-secret and "
        "auth-tls-verify-depth).",
        when=ends("http", http=[400], product="nginx", also=lambda call: _over_certificate(call, True)),
        summary=answers.in_place_of_grpc, key="400", confidence="possible", confirmed=True, rivals=[
            rival("nginx-refuses-client-certificate", "nginx cannot verify the client certificate",
                "the page then says `The SSL certificate error`"),
            rival("bad-request", "nginx objects to the request", "its error log at the level `info` says why")]),
    Cause("nginx-misdirected", NOT_GRPC,
        "With ssl_verify_client, nginx wants the same name in TLS and in the call. Make the client's authority equal "
        "to h2scope's --server-name.", when=answers.answered(421, product="nginx"), summary=answers.in_place_of_grpc,
        key="421"),
    Cause("nginx-drops-request", violations.PROTOCOL_VIOLATION,
        "Look for `return 444` in nginx, often in the default server, and dial a name that has a server block of its "
        "own. Otherwise nginx's error log at the level `info` says what it objects to.",
        when=ends("rst_stream", by="upstream", code="PROTOCOL_ERROR", product="nginx",
            also=lambda call: call.age < AT_ONCE and not call.ending.answered and _is_sound(call)),
        summary="{sender} reset {method} at once, though its headers are in order", confidence="possible",
        key="dropped", confirmed=True, rivals=[
            rival("nginx-drops-request", "`return 444` drops the call", "nginx's access log then has the status 444"),
            rival("violation-alleged", "nginx objects to the call's frames", "read its error log at the level `info`")
        ]),
    Cause("nginx-drops-underscores", failing.LOGIN,
        "nginx drops metadata whose name has an underscore, and this call has some. If the login is in it, use "
        "hyphens, or set `underscores_in_headers on` (in ingress-nginx: enable-underscores-in-headers).",
        when=ends(product="nginx", also=lambda call: any(b"_" in name for name in call.header_names)),
        severity="warning", confirmed=True, rivals=[
            rival("nginx-drops-underscores", "nginx dropped the metadata with the login",
                "make the call without nginx"),
            rival(failing.LOGIN, "the login itself is wrong", "read the server's log")]),
    Cause("nginx-drops-dots", failing.LOGIN,
        "nginx drops metadata whose name has a dot, and this call has some. If the login is in it, use hyphens, or set "
        "`ignore_invalid_headers off` (in ingress-nginx: ignore-invalid-headers).",
        severity="warning", confirmed=True,
        when=ends(product="nginx", also=lambda call: any(b"." in name for name in call.header_names)
            and not any(b"_" in name for name in call.header_names)), rivals=[
            rival("nginx-drops-dots", "nginx dropped the metadata with the login", "make the call without nginx"),
            rival(failing.LOGIN, "the login itself is wrong", "read the server's log")]),
]
PRODUCT = Product("nginx", header="nginx", rank=20, rows=[*_TIMERS, *_LIMITS, *_ANSWERS],
    settings=lambda own: list(own) == _OPENING and own[codes.MAX_FRAME_SIZE] == 16_777_215,
    hints={
        "accept-proxy": "nginx: proxy_protocol on the listen line",
        "access-rules": "nginx: allow, deny, auth_basic and auth_request, or allowlist-source-range (earlier "
            "whitelist-source-range) in ingress-nginx",
        "backend-tls": "nginx: grpcs:// or grpc:// in grpc_pass, and grpc_ssl_certificate if the server wants one; "
            "ingress-nginx: backend-protocol GRPCS or GRPC",
        "buffering": "nginx: proxy_buffering off",
        "calls-per-connection": "nginx: keepalive_requests or keepalive_time",
        "connection-limit": "nginx: worker_connections",
        "drop-rule": "nginx: return 444",
        "enable-grpc": "nginx: http2 and grpc_pass",
        "gateway-errors": "nginx: for 502, grpc:// or grpcs:// in grpc_pass, and grpc_buffer_size; for 503, limit_req "
            "and limit_conn",
        "h2-backend": "nginx: grpc_pass instead of proxy_pass; ingress-nginx: backend-protocol GRPC",
        "header-buffer": "nginx: large_client_header_buffers",
        "hop-timers": "nginx: grpc_read_timeout and client_body_timeout",
        "idle-timeout": "nginx: grpc_read_timeout and client_body_timeout",
        "max-request": "nginx: client_max_body_size",
        "max-streams": "nginx: http2_max_concurrent_streams",
        "pass-grpc": "nginx: grpc_pass",
        "redirect": "nginx: return, rewrite, or a location that ends in a slash; ingress-nginx: ssl-redirect",
        "reload-grace": "nginx: worker_shutdown_timeout",
        "select-h2": "nginx: http2",
    })
