"""HAProxy. It sends no header of its own."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import timeouts
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("HAProxy", header="haproxy", rank=21, leads=["send-proxy", "select-h2"],
    settings=lambda own: own.get(codes.MAX_CONCURRENT_STREAMS) == 100 and codes.ENABLE_CONNECT_PROTOCOL in own
        and codes.NO_RFC7540_PRIORITIES not in own,
    rows=[
        Cause("haproxy-timeout-server", timeouts.STREAM_TIMEOUT,
            "Raise `timeout server` in HAProxy, or send messages more often than that. PINGs do not count.",
            when=ends(product="HAProxy")),
    ],
    hints={
        "accept-proxy": "HAProxy: accept-proxy",
        "enable-grpc": "HAProxy: proto h2",
        "h2-backend": "HAProxy: proto h2 on the server line",
        "header-buffer": "HAProxy: tune.bufsize",
        "hop-timers": "HAProxy: timeout server",
        "max-streams": "HAProxy: tune.h2.max-concurrent-streams",
        "offer-h2": "HAProxy: `alpn h2` on the server line",
        "pass-tls-through": "HAProxy: no `ssl` on the server line",
        "read-timeout": "HAProxy: timeout server",
        "reload-grace": "HAProxy: hard-stop-after",
        "select-h2": "HAProxy: `alpn h2` on the bind line",
        "send-proxy": "HAProxy: remove send-proxy",
        "tcp-idle-timeout": "HAProxy: timeout client and timeout server",
    })
