"""AWS's application and network load balancers."""

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import answers
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.reaching import NOT_GRPC
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import ends
from h2scope.wire import codes

# AWS documents only the first. It also words its error pages and resets a quiet stream as nginx does, so nginx's
# default SETTINGS cannot rule an ALB out. It speaks HTTP/2 only over TLS, and names itself only in its own answers.
_LIKE_NGINX = {codes.MAX_CONCURRENT_STREAMS: 128, codes.INITIAL_WINDOW_SIZE: 65_536, codes.MAX_FRAME_SIZE: 16_777_215}

# fmt: off
PRODUCT = Product("awselb", header="awselb", rank=90, doubles=lambda own: own == _LIKE_NGINX,
    rows=[
        setting("alb-idle-timeout", "idle_timeout.timeout_seconds", "idle", "60s",
            "Raise the ALB's idle_timeout.timeout_seconds, or send messages more often than that. PINGs do not count.",
            ends=[ends("rst_stream"), ends("http", http=[408, 504], product="awselb")]),
        setting("alb-connect-timeout", "timeout for dialling a target", "response", "10s",
            "The ALB gets no answer when it dials the target. Check the security groups and network ACLs between the "
            "two. No setting raises this time.", ends=[ends("http", http=[504], product="awselb")],
            check="the ALB's metric TargetConnectionErrorCount then rises"),
        setting("alb-deregistration-delay", "deregistration_delay.timeout_seconds", "other", "300s",
            "A call that is still open this long after its target was deregistered fails with HTTP 502. Raise it on "
            "the target group."),
        setting("alb-requests-per-connection", "limit on a connection's requests", "calls", "10000",
            "An ALB retires a connection after this many calls, and no setting raises that. Keep the client's retries "
            "on.", ends=[ends("goaway", "cut", after_goaway="")]),
        setting("alb-max-concurrent-streams", "limit on parallel requests", "streams", "128",
            "Spread long streams over more connections. No setting raises an ALB's limit.",
            ends=[ends("rst_stream", code="REFUSED_STREAM")]),
        setting("alb-response-header-size", "limit on response headers", "response-headers", "32KiB",
            "Shorten the server's error text or metadata. No setting raises an ALB's limit.",
            ends=[ends("http", http=[502], product="awselb")]),
        setting("alb-client-keep-alive", "client_keep_alive.seconds", "connection-age", "1h",
            "Raise the ALB's client_keep_alive.seconds, and keep the client's retries on.",
            ends=[ends("goaway", "cut", after_goaway="")]),
        setting("alb-header-size", "limit on request headers", "request-headers", "16KiB",
            "Shrink the metadata (often a token). An ALB takes 16KiB in one header and 64KiB in all. In HTTP/2 it may "
            "end the connection for a header of over 8KiB after compression.",
            ends=[ends("http", http=[400], product="awselb"), ends("cut", after_goaway="")]),
        setting("nlb-idle-timeout", "tcp.idle_timeout.seconds", "other", "350s",
            "An NLB forgets a quiet connection, and resets it at the next byte. Set the client's keepalive time below "
            "this, or raise it on the TCP listener."),
        Cause("alb-protocol-version", NOT_GRPC,
            "The request does not fit the protocol version of the ALB's target group. Send gRPC to a target group "
            "whose protocol version is gRPC, and other requests elsewhere.", key="464",
            when=ends("http", http=[464], product="awselb"), summary=answers.in_place_of_grpc),
        Cause("alb-forwarded-too-often", NOT_GRPC,
            "An ALB accepts 30 addresses in X-Forwarded-For. Look for a loop among the proxies, or stop passing that "
            "header on.", when=ends("http", http=[463], product="awselb"), summary=answers.in_place_of_grpc, key="463"),
        Cause("alb-identity-provider", NOT_GRPC,
            "The identity provider of the listener's login rule gave an error, whose reason is in the ALB's access "
            "log. Exempt gRPC's paths from that rule.", when=ends("http", http=[561], product="awselb"),
            summary=answers.in_place_of_grpc, key="561"),
    ],
    hints={
        "access-rules": "AWS ALB: the WAF's web ACL, and the listener's rules",
        "backend-tls": "AWS ALB: the target group's protocol, HTTPS or HTTP",
        "gateway-errors": "AWS ALB: for 503, a target group without targets; for 502, a target that closes connections "
            "before the ALB's idle timeout",
        "h2-backend": "AWS ALB: the protocol version gRPC on the target group",
        "idle-timeout": "AWS ALB: idle_timeout",
        "tcp-idle-timeout": "AWS NLB: 350s",
    })
