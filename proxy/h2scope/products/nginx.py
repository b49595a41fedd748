"""nginx, with grpc_pass."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import failing, timeouts
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("nginx", header="nginx", rank=20, leads=["refusing-limit"],
    settings=lambda own: own.get(codes.MAX_FRAME_SIZE) == 16_777_215 and own.get(codes.INITIAL_WINDOW_SIZE) == 65_536,
    rows=[
        Cause("nginx-read-timeout", timeouts.STREAM_TIMEOUT,
            "Raise grpc_read_timeout (a quiet response) and client_body_timeout (a quiet, open request) in nginx; "
            "both are 60s by default. Or send messages more often than that. PINGs do not count.",
            when=ends(product="nginx")),
        Cause("nginx-drops-underscores", failing.LOGIN,
            "nginx drops metadata whose name has an underscore, and this call has some. Use hyphens, or set "
            "`underscores_in_headers on`.", severity="warning",
            when=ends(product="nginx", also=lambda call: any(b"_" in name for name in call.header_names))),
    ],
    hints={
        "accept-proxy": "nginx: proxy_protocol on the listen line",
        "calls-per-connection": "nginx: keepalive_requests",
        "enable-grpc": "nginx: http2 and grpc_pass",
        "h2-backend": "nginx: grpc_pass instead of proxy_pass",
        "header-buffer": "nginx: large_client_header_buffers",
        "hop-timers": "nginx: grpc_read_timeout and client_body_timeout",
        "max-request": "nginx: client_max_body_size",
        "max-streams": "nginx: http2_max_concurrent_streams",
        "pass-grpc": "nginx: grpc_pass",
        "read-timeout": "nginx: grpc_read_timeout",
        "refusing-limit": "nginx: http2_max_concurrent_streams",
        "reload-grace": "nginx: worker_shutdown_timeout",
        "select-h2": "nginx: http2",
        "send-proxy": "nginx: proxy_protocol off",
    })
