"""Linkerd, whose proxy is built on hyper.

It answers a gRPC call that it cannot deliver with a status of its own, and other requests with `l5d-proxy-error`. The
text is a chain, such as `logical service …: route …: service in fail-fast`. Clients outside the mesh get no text.
An error that it has no answer for, such as a timeout once the response has begun, becomes `unexpected error`.
"""

from collections.abc import Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.observations import Failed
from h2scope.wire import codes

_ITS_OWN = "that is Linkerd's own answer, not the server's"
_PROXY_LOG = "read the log of the linkerd-proxy container"
_ORDER = [codes.INITIAL_WINDOW_SIZE, codes.MAX_FRAME_SIZE, codes.MAX_HEADER_LIST_SIZE]


def _opens_like_linkerd(settings: Mapping[int, int]) -> bool:
    """hyper's order, with no limit on streams and a smaller window than hyper's own."""
    return list(settings) == _ORDER and settings[codes.INITIAL_WINDOW_SIZE] == 65_535


def _is_unexpected(call: Failed) -> bool:
    """Trailers lack the header that gives Linkerd away."""
    may_be = call.link.product == "Linkerd" or "Linkerd" in call.link.makers.suspects
    return may_be and call.message == "unexpected error"


def _says(*texts: str) -> Sign[Failed]:
    """For words that others use too."""
    return ends(by="upstream", saying=texts, product="Linkerd")


_UNEXPECTED = ends(status=["INTERNAL"], saying=["unexpected error"], also=_is_unexpected)

# fmt: off
PRODUCT = Product("Linkerd", header="linkerd", resembles=_opens_like_linkerd,
    rows=[
        setting("linkerd-request-timeout", "timeout.linkerd.io/request", "age", "off",
            "Raise or remove the annotation timeout.linkerd.io/request, or the route's timeouts.request. It caps a "
            "call's age, however busy the call is.", ends=[_UNEXPECTED],
            says=[said("response headers: request timeout: ")]),
        setting("linkerd-response-timeout", "timeout.linkerd.io/response", "age", "off",
            "Raise or remove the annotation timeout.linkerd.io/response. It caps the time until the response has "
            "ended.", ends=[_UNEXPECTED], says=[said("response headers: response stream timeout: ")]),
        setting("linkerd-idle-timeout", "timeout.linkerd.io/idle", "idle", "off",
            "Raise or remove the annotation timeout.linkerd.io/idle, or send messages more often than that "
            "({heartbeat}). PINGs do not count.", ends=[_UNEXPECTED]),
        setting("linkerd-retry-timeout", "retry.linkerd.io/timeout", "response", "off",
            "Raise or remove the annotation retry.linkerd.io/timeout, or find what makes the server slow.",
            says=[said("response headers: response header timeout: ")]),
        setting("linkerd-profile-timeout", "ServiceProfile timeout", "response", "off",
            "Raise the route's timeout in Linkerd's ServiceProfile, or find what makes the server slow.",
            says=[said("HTTP response timeout after ")]),
        setting("linkerd-rate-limit", "HTTPLocalRateLimitPolicy", "rate", "off",
            "Linkerd refused the call itself. Raise requestsPerSecond in the server's HTTPLocalRateLimitPolicy, or "
            "call less often.", says=[said("total rate limit exceeded: …rps", "per-identity rate limit exceeded: …rps",
                "override rate limit exceeded: …rps")]),
        setting("linkerd-detect-timeout", "protocol detection timeout", "other", "10s",
            "Linkerd waits this long for a client's first bytes, and then passes the connection on as plain TCP. Set "
            "the port's appProtocol, or list it in config.linkerd.io/opaque-ports."),
        setting("linkerd-shutdown-grace", "config.linkerd.io/shutdown-grace-period", "other", "2m",
            "When its pod stops, Linkerd cuts the streams that are still open after this time. Raise it together with "
            "the pod's own grace period, and have clients resume their streams.", ends=[ends("cut", after_goaway="")]),
        setting("linkerd-keepalive-timeout", "http2.keepAliveTimeout", "ping-answer", "3s",
            "Linkerd sends a PING every 10s. Find what keeps the client from answering it, or raise "
            "server.http2.keepAliveTimeout under proxy.inbound or proxy.outbound in Linkerd's Helm values.",
            ends=[ends("cut", after_goaway="")]),
        setting("linkerd-fail-fast", "fail-fast timeout", "other", "3s (1s inbound)",
            "Linkerd had no endpoint that was ready, and the server never saw the call. Check that the Service has "
            "ready pods on this port (`linkerd diagnostics endpoints`), and that failure-accrual has not taken them "
            "all out. A longer deadline does not help.", says=[said("service in fail-fast")]),
        setting("linkerd-connect-timeout", "connect timeout", "other", "1s (100ms inbound)",
            "Linkerd cannot connect to the server. Check that the pod is there and that no network policy drops the "
            "traffic. If it is only far away, raise config.linkerd.io/proxy-outbound-connect-timeout or "
            "proxy-inbound-connect-timeout.",
            says=[_says("connect timed out after ")]),
        Cause("linkerd-sheds-load", failing.FAILING_CALLS,
            "Check that the Service has ready pods on this port (`linkerd diagnostics endpoints`). If so, Linkerd's "
            "queue of 10,000 calls is full: find what slows the server.", severity="warning",
            when=ends(saying=["service unavailable"], also=lambda call: call.message.endswith("service unavailable")
                and (call.link.product == "Linkerd" or call.message.startswith("logical service "))),
            means=f"{_ITS_OWN}; it is shedding calls", rivals=[
                rival("linkerd-fail-fast", "Linkerd has no endpoint that is ready", f"{_PROXY_LOG} for failfast"),
                rival("linkerd-sheds-load", "its queue is full", "see whether calls pass while fewer are open")]),
        Cause("linkerd-connection-refused", failing.FAILING_CALLS,
            "Start the server, or have it listen on the pod's address and on the Service's target port.",
            when=_says("Connection refused (os error 111)"), means=f"{_ITS_OWN}; nothing listens at that address"),
        Cause("linkerd-connection-lost", failing.FAILING_CALLS, "Look at the uptime and the log of the server's pod.",
            when=_says("(os error 104)", "(os error 32)"),
            means=f"{_ITS_OWN}; its connection to the server broke"),
        Cause("linkerd-unauthorized", failing.LOGIN,
            "Allow this client's identity with an AuthorizationPolicy for the Server or its route. `linkerd viz authz` "
            "shows what is denied.", when=said("unauthorized request on route"),
            means=f"{_ITS_OWN}; its policy denies the call", severity="warning"),
        Cause("linkerd-wrong-identity", failing.FAILING_CALLS,
            "Correct the call's l5d-require-id header, or put the server into the mesh with that identity.",
            when=_says("required id "), means=f"{_ITS_OWN}; the server has another identity", severity="warning"),
        Cause("linkerd-no-route", failing.FAILING_CALLS,
            "Add a GRPCRoute or HTTPRoute that matches this method. Once a Server or a Service has any route, Linkerd "
            "refuses the calls that match none.", severity="warning", means=f"{_ITS_OWN}; no route matches the call",
            when=ends(saying=["no route"], also=lambda call: call.message.endswith("no route found for request")
                or (call.message.endswith("no route") and call.link.product == "Linkerd"))),
        Cause("linkerd-invalid-backend", failing.FAILING_CALLS,
            "Correct the route's backendRefs, and read the route's status.", severity="warning",
            when=_says("Service not found ", "EgressNetwork not found ", "invalid server policy: "),
            means=f"{_ITS_OWN}; a route or a policy names something that it cannot use"),
        Cause("linkerd-egress-denied", failing.LOGIN,
            "Attach a route for this destination to Linkerd's EgressNetwork, whose trafficPolicy is Deny.",
            when=_says("traffic not allowed"), severity="warning",
            means=f"{_ITS_OWN}; it does not let the call leave the cluster"),
        Cause("linkerd-gateway-refuses", failing.FAILING_CALLS,
            "Check the clusters' Link, and that the Service is exported once (`linkerd multicluster check`).",
            when=said("gateway loop detected", "bad gateway domain"), severity="warning",
            means=f"{_ITS_OWN}; its multicluster gateway cannot pass the call on"),
        Cause("linkerd-unexpected-error", failing.FAILING_CALLS,
            "If the upstream is Linkerd, read the log of the linkerd-proxy container at both ends: it has the error "
            "that it does not send.", when=_UNEXPECTED,
            means="Linkerd answers so for errors that it has no words for", rivals=[
                rival("linkerd-unexpected-error", "Linkerd met an error, such as a route that it cannot use",
                    f"{_PROXY_LOG} for `Unexpected error`"),
                rival("linkerd-idle-timeout", "the stream was silent for longer than timeout.linkerd.io/idle",
                    "look for that annotation on the Service and its routes"),
                rival("linkerd-request-timeout", "the response outlasted timeout.linkerd.io/request or /response",
                    "look for those annotations, and for the route's timeouts.request"),
                rival(failing.FAILING_CALLS, "the server gave this answer", "read its log at this time")]),
    ],
    hints={
        "hop-timers": "Linkerd: the timeout.linkerd.io annotations",
        "opaque-port": "Linkerd: config.linkerd.io/opaque-ports",
        "reload-grace": "Linkerd: config.linkerd.io/shutdown-grace-period",
    })
