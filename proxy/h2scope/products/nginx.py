"""nginx, with grpc_pass."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("nginx", header="nginx", rank=20,
    settings=lambda own: own.get(codes.MAX_FRAME_SIZE) == 16_777_215 and own.get(codes.INITIAL_WINDOW_SIZE) == 65_536,
    rows=[
        setting("nginx-grpc-read-timeout", "grpc_read_timeout", "response", "60s",
            "Raise grpc_read_timeout in nginx, and client_body_timeout too if the request stays open. Or send messages "
            "more often than that. PINGs do not count.",
            ends=[ends("rst_stream", code="INTERNAL_ERROR"), ends("http", http=[504])]),
        setting("nginx-client-body-timeout", "client_body_timeout", "request", "60s",
            "Raise client_body_timeout in nginx, and grpc_read_timeout too if the response is quiet. Or send messages "
            "more often than that. PINGs do not count.",
            ends=[ends("rst_stream", code="PROTOCOL_ERROR"), ends("http", http=[408])]),
        setting("nginx-client-max-body-size", "client_max_body_size", "request-total request-message", "1MiB",
            "Set client_max_body_size to 0 for gRPC in nginx: it counts all the messages of a stream together.",
            ends=[ends("rst_stream", code="INTERNAL_ERROR"), ends("http", http=[413])]),
        Cause("nginx-drops-underscores", failing.LOGIN,
            "nginx drops metadata whose name has an underscore, and this call has some. If the login is in it, use "
            "hyphens, or set `underscores_in_headers on`.", severity="warning",
            when=ends(product="nginx", also=lambda call: any(b"_" in name for name in call.header_names)), rivals=[
                rival("nginx-drops-underscores", "nginx dropped the metadata with the login",
                    "make the call without nginx"),
                rival(failing.LOGIN, "the login itself is wrong", "read the server's log")]),
    ],
    hints={
        "accept-proxy": "nginx: proxy_protocol on the listen line",
        "calls-per-connection": "nginx: keepalive_requests",
        "drop-rule": "nginx: return 444",
        "enable-grpc": "nginx: http2 and grpc_pass",
        "h2-backend": "nginx: grpc_pass instead of proxy_pass",
        "header-buffer": "nginx: large_client_header_buffers",
        "hop-timers": "nginx: grpc_read_timeout and client_body_timeout",
        "max-request": "nginx: client_max_body_size",
        "max-streams": "nginx: http2_max_concurrent_streams",
        "pass-grpc": "nginx: grpc_pass",
        "reload-grace": "nginx: worker_shutdown_timeout",
        "select-h2": "nginx: http2",
    })
