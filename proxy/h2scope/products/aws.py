"""AWS's application and network load balancers."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import answers
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.reaching import NOT_GRPC
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends

# fmt: off
PRODUCT = Product("awselb", header="awselb", rank=90,
    rows=[
        setting("alb-idle-timeout", "idle_timeout.timeout_seconds", "idle", "60s",
            "Raise the ALB's idle_timeout.timeout_seconds, or send messages more often than that. PINGs do not count.",
            ends=[ends("rst_stream"), ends("http", http=[408, 504])]),
        setting("alb-client-keep-alive", "client_keep_alive.seconds", "connection-age", "1h",
            "Raise the ALB's client_keep_alive.seconds, and keep the client's retries on.",
            ends=[ends("goaway", "cut", after_goaway="")]),
        setting("alb-header-size", "limit on request headers", "request-headers", "16KiB",
            "Shrink the metadata (often a token). An ALB takes 16KiB in one header and 64KiB in all.",
            ends=[ends("http", http=[400]), ends("rst_stream")]),
        setting("nlb-idle-timeout", "tcp.idle_timeout.seconds", "other", "350s",
            "An NLB forgets a quiet connection, and resets it at the next byte. Set the client's keepalive time below "
            "this, or raise it."),
        Cause("alb-protocol-version", NOT_GRPC,
            "The request does not fit the protocol version of the ALB's target group. Send gRPC to a target group "
            "whose protocol version is gRPC, and other requests elsewhere.", key="464",
            when=ends("http", http=[464], product="awselb"), summary=answers.in_place_of_grpc),
        Cause("alb-forwarded-too-often", NOT_GRPC,
            "An ALB accepts 30 addresses in X-Forwarded-For. Look for a loop among the proxies, or stop passing that "
            "header on.", when=ends("http", http=[463], product="awselb"), summary=answers.in_place_of_grpc, key="463"),
    ],
    hints={
        "access-rules": "AWS ALB: the WAF's web ACL, and the listener's rules",
        "backend-tls": "AWS ALB: the target group's protocol, HTTPS or HTTP",
        "h2-backend": "AWS ALB: the protocol version gRPC on the target group",
        "idle-timeout": "AWS ALB: idle_timeout",
        "tcp-idle-timeout": "AWS NLB: 350s",
    })
