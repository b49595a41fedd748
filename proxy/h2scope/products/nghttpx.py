"""nghttp2's proxy."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import answers, failing
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.reaching import BACKEND_DOWN
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.state.timers import AT_ONCE
from h2scope.wire import codes

_BROKEN_OFF = ends("rst_stream", code="INTERNAL_ERROR")
# Fewer headers than these, or smaller ones, are under any limit that somebody would set.
_FEW_FIELDS, _SMALL_FIELDS = 16, 1000

# fmt: off
PRODUCT = Product("nghttpx", header="nghttpx",
    settings=lambda own: list(own)[:2] == [codes.MAX_CONCURRENT_STREAMS, codes.INITIAL_WINDOW_SIZE]
        and own.get(codes.ENABLE_CONNECT_PROTOCOL) == own.get(codes.NO_RFC7540_PRIORITIES) == 1,
    rows=[
        setting("nghttpx-stream-read-timeout", "--stream-read-timeout", "request", "off",
            "Set nghttpx's --stream-read-timeout (since 1.70: --frontend-stream-read-timeout) to 0, or have the client "
            "send messages more often than that.",
            ends=[ends("rst_stream")], confirmed=True),
        setting("nghttpx-backend-read-timeout", "--backend-read-timeout", "response", "1m",
            "Raise nghttpx's --backend-read-timeout, or have the server send messages more often than that.",
            ends=[_BROKEN_OFF, ends("http", http=[504])], confirmed=True),
        setting("nghttpx-stream-write-timeout", "--stream-write-timeout", "response", "1m",
            "The client has stopped reading this response. Have it read on, or raise nghttpx's --stream-write-timeout "
            "(since 1.70: --frontend-stream-write-timeout).",
            ends=[ends("rst_stream", code="INTERNAL_ERROR", also=answers.response_is_blocked)]),
        setting("nghttpx-frontend-read-timeout", "--frontend-http2-read-timeout", "connection-idle", "3m",
            "Raise nghttpx's --frontend-http2-read-timeout, or set the client's keepalive time below it. Since "
            "1.61 it is --frontend-http2-idle-timeout, which spares open calls.", ends=[ends("cut")]),
        setting("nghttpx-write-timeouts", "--frontend-write-timeout and --backend-write-timeout", "other", "30s",
            "nghttpx closes a connection whose peer takes no byte for this long. Find out why that peer is stuck."),
        setting("nghttpx-backend-connect-timeout", "--backend-connect-timeout", "other", "30s",
            "nghttpx gives up dialling the server. Check the address in --backend, and any firewall between the two."),
        setting("nghttpx-backend-stream-timeouts", "--backend-stream-read-timeout and --backend-stream-write-timeout",
            "other", "off and 1m", "Since 1.70, these end a call whose server sends nothing, or reads nothing, for "
            "this long. Raise them, or set them to 0."),
        setting("nghttpx-header-timeout", "--frontend-header-timeout", "other", "1m",
            "nghttpx closes a connection on which a request's headers take this long to arrive. Look for a stall in "
            "the client or the network."),
        setting("nghttpx-settings-timeouts", "--frontend-http2-setting-timeout and --backend-http2-settings-timeout",
            "other", "10s", "nghttpx ends a connection whose peer has not acknowledged its SETTINGS in this time. "
            "Find out why that peer is stuck."),
        setting("nghttpx-min-write-rate", "--frontend-min-write-rate", "other", "off",
            "nghttpx closes a connection whose client reads more slowly than this. Lower it, or set it to 0."),
        setting("nghttpx-request-header-buffer", "--request-header-field-buffer", "request-headers", "64KiB",
            "Shrink the metadata (often a token), or raise nghttpx's --request-header-field-buffer.", confirmed=True,
            ends=[ends("http", http=[431], also=lambda call: call.request.header_bytes > _SMALL_FIELDS)]),
        setting("nghttpx-max-request-header-fields", "--max-request-header-fields", "request-headers", "100",
            "Send fewer headers, or raise nghttpx's --max-request-header-fields.", confirmed=True,
            ends=[ends("http", http=[431], also=lambda call: len(call.header_names) > _FEW_FIELDS)]),
        setting("nghttpx-response-header-buffer", "--response-header-field-buffer", "response-headers", "64KiB",
            "Shorten the server's error text or metadata, or raise nghttpx's --response-header-field-buffer and "
            "--max-response-header-fields.", ends=[_BROKEN_OFF, ends("http", http=[502])], confirmed=True),
        setting("nghttpx-max-concurrent-streams", "--frontend-http2-max-concurrent-streams", "streams", "100",
            "Raise nghttpx's --frontend-http2-max-concurrent-streams, or spread long streams over more connections. "
            "A client that exceeds it after acknowledging it loses the connection, with PROTOCOL_ERROR.",
            ends=[ends("rst_stream", code="REFUSED_STREAM")]),
        setting("nghttpx-max-requests", "--frontend-max-requests", "calls", "off",
            "Refused calls never ran, so keep the client's retries on. To make it rarer, raise nghttpx's "
            "--frontend-max-requests.", ends=[ends("goaway")]),
        setting("nghttpx-frontend-connections", "--worker-frontend-connections", "connections", "off",
            "Raise nghttpx's --worker-frontend-connections, or have clients share connections.",
            ends=[answers.NEVER_ACCEPTED]),
        Cause("nghttpx-backend-fails", failing.RESET,
            "nghttpx's error log says why. If no call works, make `tls` in --backend match the server. If only some "
            "fail, raise --response-header-field-buffer.", confirmed=True,
            when=ends("rst_stream", by="upstream", code="INTERNAL_ERROR", product="nghttpx",
                also=lambda call: call.age < AT_ONCE and not call.ending.answered), rivals=[
                rival(answers.BACKEND_TLS, "the server expects TLS", "then no call works"),
                rival("nghttpx-response-header-buffer", "the answer has more headers than nghttpx accepts",
                    "make a call whose answer has few headers"),
                rival(BACKEND_DOWN, "the server reset the call, or closed its connection", "read the server's log")]),
    ],
    hints={
        "accept-proxy": "nghttpx: proxyproto in --frontend",
        "backend-tls": "nghttpx: `tls` in --backend, with --cacert and --client-cert-file",
        "gateway-errors": "nghttpx: proto=h2 and `tls` in --backend",
        "h2-backend": "nghttpx: proto=h2 in --backend",
        "header-buffer": "nghttpx: --request-header-field-buffer",
        "hop-timers": "nghttpx: --backend-read-timeout and --stream-read-timeout",
        "idle-timeout": "nghttpx: --backend-read-timeout and --stream-read-timeout",
        "max-metadata": "nghttpx: --request-header-field-buffer and --max-request-header-fields",
        "max-streams": "nghttpx: --frontend-http2-max-concurrent-streams",
        "redirect": "nghttpx: redirect-if-not-tls in --backend",
    })
