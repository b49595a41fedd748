"""HAProxy. It sends no header of its own."""

from h2scope.catalogue import Product
from h2scope.diagnosis.settings import setting
from h2scope.wire import codes

# fmt: off
PRODUCT = Product("HAProxy", header="haproxy", rank=21,
    settings=lambda own: list(own)[:1] == [codes.ENABLE_CONNECT_PROTOCOL] and own[codes.ENABLE_CONNECT_PROTOCOL] == 1,
    rows=[
        setting("haproxy-timeout-server", "timeout server", "idle response", "none",
            "Raise `timeout server` in HAProxy, or send messages more often than that. PINGs do not count."),
    ],
    hints={
        "accept-proxy": "HAProxy: accept-proxy",
        "enable-grpc": "HAProxy: proto h2",
        "h2-backend": "HAProxy: proto h2 on the server line",
        "header-buffer": "HAProxy: tune.bufsize",
        "hop-timers": "HAProxy: timeout server",
        "max-streams": "HAProxy: tune.h2.max-concurrent-streams",
        "reload-grace": "HAProxy: hard-stop-after",
        "select-h2": "HAProxy: `alpn h2` on the bind line",
        "tcp-idle-timeout": "HAProxy: timeout client and timeout server",
    })
