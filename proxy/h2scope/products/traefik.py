"""Traefik. It sends no header of its own, and its SETTINGS are those of any server built on Go's net/http.

Only its default certificate gives it away, and no call gets past that. So its settings are never more than candidates.
"""

from collections.abc import Callable, Mapping

from h2scope.catalogue import Product
from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.calls.goaways import dismisses
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.reaching import BACKEND_DOWN, NOT_GRPC
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import Sign, ends
from h2scope.diagnosis.tls import CERT_UNTRUSTED
from h2scope.events import Certificate
from h2scope.state.observations import Failed
from h2scope.wire import codes

_GO_ORDER = [codes.MAX_FRAME_SIZE, codes.MAX_CONCURRENT_STREAMS, codes.MAX_HEADER_LIST_SIZE]
_UNLIMITED = 2**32 - 1


def _opens_like_go(settings: Mapping[int, int]) -> bool:
    """etcd's TLS port is net/http too, but has no limit on streams."""
    return list(settings)[:3] == _GO_ORDER and settings[codes.MAX_CONCURRENT_STREAMS] != _UNLIMITED


def _answers(*statuses: int, also: Callable[[Failed], object] = bool) -> Sign[Failed]:
    def is_suspect(call: Failed) -> object:
        may_be = call.link.product == "Traefik" or "Traefik" in call.link.makers.suspects
        return may_be and call.grpc and not call.ending.rule and also(call)

    return ends("http", by="upstream", http=statuses, also=is_suspect)


def _is_sending(call: Failed) -> bool:
    return not call.request.ended


def _may_be_dialing(call: Failed) -> bool:
    return call.link.listener.successes.latest < call.opened_at


_IN_HTTP = "{sender} answered {method} with {ending} instead of gRPC"
_GO = ["its SETTINGS are those of Go's net/http, which Traefik and many servers use"]
_NO_PROXY = rival(NOT_GRPC, "it is no proxy, but a web server without gRPC", "`h2scope probe` says what the port is")
_HTTP1 = rival("traefik-no-h2c", "Traefik passes the call on in HTTP/1",
    "give the service a URL with h2c:// (Kubernetes: `scheme: h2c`, or the serversscheme annotation)")  # fmt: skip

# fmt: off
PRODUCT = Product("Traefik", header="traefik", resembles=_opens_like_go, rank=90,
    rows=[
        setting("traefik-read-timeout", "respondingTimeouts.readTimeout", "age", "60s",
            "Set transport.respondingTimeouts.readTimeout to 0 on Traefik's entry point. It counts the age of a stream "
            "whose request is open, however busy the stream is.", confirmed=True,
            ends=[ends("rst_stream", code="INTERNAL_ERROR", also=_is_sending),
                ends("http", http=[499, 500, 502, 504], also=_is_sending)]),
        setting("traefik-write-timeout", "respondingTimeouts.writeTimeout", "age", "off",
            "Set transport.respondingTimeouts.writeTimeout to 0 on Traefik's entry point. It counts a stream's age, "
            "however busy the stream is.", ends=[ends("rst_stream", code="INTERNAL_ERROR")], confirmed=True),
        setting("traefik-idle-timeout", "respondingTimeouts.idleTimeout", "connection-idle", "180s",
            "Raise transport.respondingTimeouts.idleTimeout on Traefik's entry point. It closes only a connection with "
            "no open call, so keep the client's retries on.", ends=[ends("goaway")]),
        setting("traefik-response-header-timeout", "forwardingTimeouts.responseHeaderTimeout", "response", "off",
            "Raise forwardingTimeouts.responseHeaderTimeout in Traefik's serversTransport, or find what makes the "
            "server slow.", ends=[ends("http", http=[504], also=lambda call: call.request.ended)], confirmed=True),
        setting("traefik-dial-timeout", "forwardingTimeouts.dialTimeout", "response", "30s",
            "Traefik cannot connect to the server. Check the service's address, and that the two share a network. "
            "Raising forwardingTimeouts.dialTimeout rarely helps.", parent=BACKEND_DOWN,
            ends=[ends("http", http=[504], also=_may_be_dialing)], confirmed=True),
        setting("traefik-ping-timeout", "forwardingTimeouts.pingTimeout", "ping-answer", "15s",
            "Traefik sends the server a PING after readIdleTimeout, if that is set, and drops the connection if no "
            "answer comes. Keep readIdleTimeout above the server's floor for PINGs, or raise pingTimeout.",
            ends=[ends("rst_stream", code="INTERNAL_ERROR")]),
        setting("traefik-keep-alive-max-requests", "keepAliveMaxRequests", "calls", "off",
            "Refused calls never ran, so keep the client's retries on. To make it rarer, raise "
            "transport.keepAliveMaxRequests on Traefik's entry point.", ends=[ends("goaway")], severity="info"),
        setting("traefik-keep-alive-max-time", "keepAliveMaxTime", "connection-age", "off",
            "Raise transport.keepAliveMaxTime on Traefik's entry point. Open calls go on, and new ones need a new "
            "connection.", ends=[ends("goaway")]),
        setting("traefik-grace-timeout", "lifeCycle.graceTimeOut", "other", "10s",
            "When Traefik stops, it cuts the streams that are still open after transport.lifeCycle.graceTimeOut. Raise "
            "it, and have clients resume their streams.", ends=[ends("cut", after_goaway="")]),
        setting("traefik-max-concurrent-streams", "http2.maxConcurrentStreams", "streams", "250",
            "Raise http2.maxConcurrentStreams on Traefik's entry point, or spread long streams over more connections.",
            ends=[ends("rst_stream", code="REFUSED_STREAM")]),
        setting("traefik-max-header-bytes", "http.maxHeaderBytes", "request-headers", "1MiB",
            "Shrink the metadata (often a token), or raise http.maxHeaderBytes on Traefik's entry point.",
            ends=[ends(http=[431]), dismisses("PROTOCOL_ERROR"), dismisses("COMPRESSION_ERROR")], confirmed=True),
        setting("traefik-max-request-body", "buffering.maxRequestBodyBytes", "request-message request-total", "off",
            "Raise maxRequestBodyBytes in Traefik's buffering middleware. Better, take that middleware off gRPC "
            "routes: it holds streams back.", ends=[ends("http", http=[413])], confirmed=True),
        setting("traefik-max-response-body", "buffering.maxResponseBodyBytes", "response-message", "off",
            "Raise maxResponseBodyBytes in Traefik's buffering middleware, or take that middleware off gRPC routes.",
            ends=[ends("http", http=[500])], confirmed=True),
        setting("traefik-circuit-breaker", "circuitBreaker middleware", "other", "off",
            "Traefik answers 503 for a while once the expression of its circuitBreaker middleware has matched. Find "
            "the errors or the delays that tripped it, or loosen the expression.", ends=[ends("http", http=[503])]),
        setting("traefik-health-check", "healthCheck", "other", "off",
            "Traefik answers 503 `no available server` while the service has no server, or none that passes its "
            "healthCheck. A gRPC server needs `mode: grpc` there.", ends=[ends("http", http=[503])], confirmed=True),
        setting("traefik-underscore-headers", "http.underscoreHeadersStrategy", "other", "keep",
            "Use hyphens in the names of metadata, or set http.underscoreHeadersStrategy to keep on Traefik's entry "
            "point.", ends=[ends("http", http=[400], also=lambda call: b"_" in b"".join(call.header_names))]),
        Cause("traefik-default-certificate", CERT_UNTRUSTED,
            "Dial a name that Traefik has a certificate for; an IP address sends no name. Or give it one for this "
            "name, in tls.certificates, by a certResolver or in the route's TLS secret. Do not trust this one: Traefik "
            "makes it up anew when it starts.", confirmed=True,
            when=Sign(Certificate, lambda shown: shown.subject == "CN=TRAEFIK DEFAULT CERT",
                looks="the certificate `TRAEFIK DEFAULT CERT`"),
            means="it is the one that Traefik shows when it has none for the name asked for"),
        # It is only suspected, so these keep its name for their candidates.
        Cause("no-route-for-call", NOT_GRPC,
            "If the upstream is a proxy, give it a route for this authority and path, and have it speak HTTP/2 to the "
            "server. Otherwise check the port.", when=_answers(404), summary=_IN_HTTP, key="404", confirmed=True,
            evidence=[*_GO, "the client asked for {authority}"], confidence="possible", rivals=[
                rival("no-route-for-call", "no router of Traefik's matches",
                    "compare the routers' rules, entry points and tls with the call's authority and path"),
                _HTTP1, _NO_PROXY]),
        Cause("forwarding-fails", NOT_GRPC,
            "If the upstream is a proxy, have it speak HTTP/2 to the server, and check that it trusts the server's "
            "certificate. Its log has the reason.", when=_answers(500, also=lambda call: not call.content_type),
            summary=_IN_HTTP, evidence=_GO, key="500", confidence="possible", confirmed=True, rivals=[
                _HTTP1,
                rival("forwarding-fails", "Traefik's TLS handshake with the server fails",
                    "check rootCAs and serverName in the serversTransport"),
                rival("traefik-max-response-body", "the response is over the limit of Traefik's buffering middleware",
                    "see whether only large responses fail, and look up maxResponseBodyBytes"),
                _NO_PROXY]),
        Cause("tls-options-differ", NOT_GRPC, "Make the TLS server name equal to the call's authority.",
            when=_answers(421), summary=_IN_HTTP, evidence=_GO, key="421", confidence="possible", rivals=[
                rival("tls-options-differ", "Traefik has other TLS options for the server name than for the authority",
                    "compare the tls.options of the routers for the two names"), _NO_PROXY]),
        Cause("middleware-limits-calls", failing.SHEDDING,
            "Call less often and keep fewer calls open, or raise the upstream's limit. Every open stream counts.",
            when=_answers(429), summary=_IN_HTTP, evidence=_GO, key="429", severity="warning", confidence="possible",
            confirmed=True, rivals=[
                rival("traefik-rate-limit", "it is Traefik's rateLimit middleware",
                    "see whether slower calls pass, and look up its average and burst"),
                rival("traefik-in-flight-requests", "it is Traefik's inFlightReq middleware",
                    "see whether calls pass while fewer are open, and look up its amount"),
                rival("middleware-limits-calls", "it is another product's limit", "find out what listens there")]),
        Cause("middleware-denies-calls", NOT_GRPC,
            "The call was turned down before it reached gRPC. Check the upstream's access rules, and the client's "
            "credentials.", when=_answers(401, 403), summary=_IN_HTTP, evidence=_GO, key="{ending.http_status}",
            confidence="possible", confirmed=True, rivals=[
                rival("traefik-ip-allow-list", "Traefik's ipAllowList middleware lacks this address, which gives 403",
                    "compare its sourceRange with the address of h2scope"),
                rival("traefik-auth", "Traefik's basicAuth, digestAuth or forwardAuth middleware refuses the call",
                    "send the credentials that it wants, or take it off this router"),
                rival("middleware-denies-calls", "it is another product's rule", "find out what listens there")]),
    ],
    hints={
        "h2-backend": "Traefik: h2c:// in the service's URL",
        "max-streams": "Traefik: http2.maxConcurrentStreams",
        "reload-grace": "Traefik: lifeCycle.graceTimeOut",
        "total-timeout": "Traefik: respondingTimeouts.readTimeout",
    })
