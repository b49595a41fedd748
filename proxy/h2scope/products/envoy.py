"""Envoy, which is also the proxy of Istio and of other meshes.

It turns its own HTTP errors into a gRPC status with the body as the message. Once a response has begun, all that it can
do is reset the stream.
"""

from collections.abc import Callable, Mapping
from typing import Any

from h2scope.catalogue import Product
from h2scope.diagnosis import symptoms
from h2scope.diagnosis.calls import failing, sizes, timeouts
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.reaching import BACKEND_DOWN
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.observations import Failed
from h2scope.wire import codes

_ORDER = [
    codes.HEADER_TABLE_SIZE,
    codes.ENABLE_CONNECT_PROTOCOL,
    codes.MAX_CONCURRENT_STREAMS,
    codes.INITIAL_WINDOW_SIZE,
]
_NO_ANSWER = "upstream connect error or disconnect/reset before headers"
_NO_ENDPOINT = "no healthy upstream"
_MOST_HEADERS = 100


def _opens_like_envoy(settings: Mapping[int, int]) -> bool:
    """It always sends these four, in this order, whatever their values."""
    return [key for key in settings if key <= codes.ENABLE_CONNECT_PROTOCOL][:4] == _ORDER


def _replies(*texts: str, also: Callable[[Failed], object] = bool) -> Sign[Failed]:
    """Words that a server might use too count only from Envoy, and as the whole message."""
    return ends(by="upstream", saying=texts, product="Envoy", also=lambda call: call.message in texts and also(call))


def _begins(*texts: str) -> Sign[Failed]:
    return ends(by="upstream", saying=texts, product="Envoy", also=lambda call: call.message.startswith(texts))


def _wordless(status: str) -> Sign[Failed]:
    """It could be the server's just as well."""
    return ends(
        "trailers",
        by="upstream",
        status=[status],
        product="Envoy",
        also=lambda call: not (call.message or call.response.bytes or call.ending.rule),
    )


def _resets(also: Callable[[Failed], object] = bool) -> list[Sign[Any]]:
    """Older releases send NO_ERROR."""
    return [ends("rst_stream", by="upstream", code=code, also=also) for code in ("INTERNAL_ERROR", "NO_ERROR")]


def _is_early(call: Failed) -> bool:
    """Envoy can enforce the client's own deadline, in the same words."""
    return not call.at_deadline


def _is_turned_away(call: Failed) -> bool:
    return not call.ending.answered and call.age < 1


def _has_many_headers(call: Failed) -> bool:
    """The limit on their number may have been raised, so the one on their size stays a candidate."""
    return _is_turned_away(call) and len(call.header_names) > _MOST_HEADERS


def _answered_probe(facts: ProbeFacts) -> bool:
    """The running proxy leaves this to the clients' calls, which are allowed the time that a restart takes."""
    message = facts.grpc.message if facts.grpc and facts.unavailable and not facts.by_proxy else ""
    return facts.product == "Envoy" and message.startswith((_NO_ANSWER, _NO_ENDPOINT))


_ITS_OWN = "that is Envoy's own answer, not the server's"
_ACCESS_LOG = "read %UPSTREAM_TRANSPORT_FAILURE_REASON% in Envoy's access log"
_FLAGS = "read %RESPONSE_CODE_DETAILS% in Envoy's access log"
_CLUSTER_TLS = "the cluster's transport_socket (Istio: the DestinationRule's tls)"
_CLUSTER_H2 = "http2_protocol_options on the cluster (Istio: a port named grpc, or appProtocol)"

# fmt: off
_TIMERS = [
    setting("envoy-route-timeout", "route timeout (or per-try timeout)", "age", "15s",
        "Set the route's `timeout` to 0s in Envoy, or raise it (Istio: the VirtualService's timeout). It runs from the "
        "end of the request, however busy the response is. Until the response begins, the retry_policy's "
        "per_try_timeout (Istio: retries.perTryTimeout) and per_try_idle_timeout give the same words.",
        says=[ends(saying=["upstream request timeout"], also=_is_early)],
        ends=_resets(lambda call: call.request.ended), confirmed=True,
        check="look up `timeout` and `retry_policy` in the route"),
    setting("envoy-stream-idle-timeout", "stream_idle_timeout", "idle", "5m",
        "Raise stream_idle_timeout in Envoy's connection manager or idle_timeout on the route (0s turns them off), or "
        "send messages more often than that ({heartbeat}). PINGs do not count.",
        says=[_replies("stream timeout")], ends=_resets(), confirmed=True),
    setting("envoy-max-stream-duration", "max_stream_duration", "age", "off",
        "Raise or remove max_stream_duration in Envoy: on the route, or in common_http_protocol_options of the "
        "connection manager or the cluster. It caps a call's age, however busy the call is. The route's "
        "grpc_timeout_header_max does the same to a call with a longer deadline.",
        says=[ends(saying=["downstream duration timeout", "upstream max stream duration reached"], also=_is_early)],
        ends=_resets(), confirmed=True),
    setting("envoy-request-timeout", "request_timeout", "age", "off",
        "Remove request_timeout from Envoy's connection manager. It caps the time to receive a whole request, which a "
        "client stream does not finish.",
        says=[_replies("request timeout", also=lambda call: not call.request.ended)], confirmed=True),
    setting("envoy-request-headers-timeout", "request_headers_timeout", "other", "off",
        "Raise request_headers_timeout in Envoy's connection manager, or find what delays the client's headers.",
        says=[_replies("request header timeout")]),
    setting("envoy-per-try-idle-timeout", "per_try_idle_timeout", "response", "off",
        "Raise or remove per_try_idle_timeout in the route's retry_policy in Envoy. It runs from the end of the "
        "request, and each part of the response starts it again.",
        ends=_resets(lambda call: call.request.ended), confirmed=True,
        check="look up `timeout` and `retry_policy` in the route"),
    setting("envoy-stream-flush-timeout", "stream_flush_timeout", "other", "that of stream_idle_timeout",
        "Envoy has the whole response, and the client grants no window for the rest of it. Have the client read on, or "
        "raise stream_flush_timeout in Envoy's connection manager."),
    setting("envoy-idle-timeout", "idle_timeout", "connection-idle", "1h",
        "Raise idle_timeout in Envoy's common_http_protocol_options. It closes only a connection with no open call, so "
        "keep the client's retries on.", ends=[ends("goaway")]),
    setting("envoy-max-connection-duration", "max_connection_duration", "connection-age", "off",
        "Raise max_connection_duration or drain_timeout in Envoy's connection manager. Open calls go on, and new ones "
        "need a new connection.", ends=[ends("goaway")]),
    setting("envoy-connection-keepalive", "connection_keepalive", "ping-answer", "off",
        "Raise the timeout of connection_keepalive in Envoy's http2_protocol_options, or find what keeps the client "
        "from answering PINGs.", ends=[ends("cut")]),
]
_LIMITS = [
    setting("envoy-circuit-breaker", "circuit_breakers", "open-calls", "1024",
        "Envoy refused the call itself, and the server never saw it. Raise max_requests, max_pending_requests or "
        "max_connections in the cluster's circuit_breakers (Istio: http2MaxRequests, http1MaxPendingRequests and "
        "maxConnections in the DestinationRule). Every open stream counts.",
        says=[said("reset reason: overflow")], parent=failing.SHEDDING, confirmed=True),
    setting("envoy-local-rate-limit", "local_ratelimit filter", "rate", "off",
        "Envoy refused the call itself. Raise the token_bucket of its local_ratelimit filter, or call less often.",
        says=[said("local_rate_limited")], confirmed=True),
    setting("envoy-adaptive-concurrency", "adaptive_concurrency filter", "open-calls", "off",
        "Envoy lowered its limit on open calls because the server's answers got slower. Find what slows the server, or "
        "raise min_concurrency in that filter.", says=[_replies("reached concurrency limit")], parent=failing.SHEDDING),
    setting("envoy-request-buffer", "request buffer", "request-message", "1MiB",
        "A filter in Envoy holds the whole request back. Raise the buffer filter's max_request_bytes or the listener's "
        "per_connection_buffer_limit_bytes, and turn buffering off for streams.",
        says=[_replies("Payload Too Large")], confirmed=True),
    setting("envoy-retry-buffer", "request_body_buffer_limit", "request-message", "1MiB",
        "Envoy could not keep the request for a retry. Find why the first try failed, and raise the route's "
        "request_body_buffer_limit (in older releases, per_request_buffer_limit_bytes) or turn its retries off.",
        says=[said("exceeded request buffer limit while retrying upstream")]),
    setting("envoy-max-headers-count", "max_headers_count", "other", "100",
        "Send fewer metadata entries, or raise max_headers_count in Envoy's common_http_protocol_options.",
        says=_resets(_has_many_headers), ends=_resets(_is_turned_away), parent=sizes.METADATA_TOO_LARGE,
        confirmed=True),
    setting("envoy-max-request-headers", "max_request_headers_kb", "request-headers", "60KiB",
        "Shrink the metadata (often a token), or raise max_request_headers_kb in Envoy's connection manager.",
        ends=[*_resets(_is_turned_away), ends(http=[431])], says=_resets(_has_many_headers), confirmed=True),
    setting("envoy-max-response-headers", "max_response_headers_kb", "response-headers", "60KiB",
        "Shorten the server's error text or trailers, or raise max_response_headers_kb in the cluster's "
        "common_http_protocol_options in Envoy.", ends=[said("reset reason: remote reset")], confirmed=True),
    setting("envoy-max-concurrent-streams", "max_concurrent_streams", "streams", "1024",
        "Raise max_concurrent_streams in the http2_protocol_options of Envoy's connection manager, or spread long "
        "streams over more connections.", ends=[ends("rst_stream", code="REFUSED_STREAM")]),
    setting("envoy-max-requests-per-connection", "max_requests_per_connection", "calls", "off",
        "Refused calls never ran, so keep the client's retries on. To make it rarer, raise max_requests_per_connection "
        "in Envoy's common_http_protocol_options.", ends=[ends("goaway")], severity="info"),
    setting("envoy-premature-resets", "overload.premature_reset_total_stream_count", "resets", "500",
        "Envoy closes a connection on which most calls are cancelled within a second, before any answer. Cancel less "
        "often, or raise this runtime key.", ends=[ends("cut")]),
    setting("envoy-connection-limit", "limit on connections", "connections", "off",
        "Share connections, or raise max_connections in Envoy's connection_limit filter, or "
        "max_active_downstream_connections in its overload_manager.", ends=[ends("cut")]),
    setting("envoy-max-outbound-frames", "max_outbound_frames", "other", "10000",
        "Envoy closes a connection on which this many frames wait to be sent. Find why the client does not read, or "
        "raise max_outbound_frames in Envoy's http2_protocol_options."),
]

_UNANSWERED = Cause("envoy-no-backend", failing.FAILING_CALLS,
    "Envoy got no answer from the server behind it. Its access log says why, and which address it tried.",
    when=said(_NO_ANSWER), means=_ITS_OWN, refinable=True)
_UNCONNECTED = Cause("envoy-connection-failure", _UNANSWERED,
    "Start the server behind Envoy, or correct the address and port in its cluster. If the server listens there, check "
    f"{_CLUSTER_TLS}: a failed handshake gives the same words.",
    when=said("connection failure"), means=f"{_ITS_OWN}; Envoy cannot connect to the server", refinable=True,
    confirmed=True, rivals=[
        rival("envoy-connection-failure", "nothing listens at the cluster's address", "`h2scope probe` on it tells"),
        rival("envoy-backend-tls", "the TLS handshake with the server fails", _ACCESS_LOG)])
_BACKEND_TLS = Cause("envoy-backend-tls", _UNCONNECTED,
    f"Compare {_CLUSTER_TLS} with what the server offers: `h2scope probe` on the server shows that.",
    when=said("TLS_error", "TLS error"), means=f"{_ITS_OWN}; its TLS handshake with the server fails",
    severity="warning", refinable=True)
_BACKENDS = [
    _UNANSWERED, _UNCONNECTED, _BACKEND_TLS,
    Cause("envoy-no-healthy-upstream", failing.FAILING_CALLS,
        "Look at /clusters on Envoy's admin port (Istio: `istioctl proxy-config endpoints`). Either discovery gave the "
        "cluster no endpoint, or its health_checks or outlier_detection took them all out.",
        when=said(_NO_ENDPOINT), means=f"{_ITS_OWN}; its cluster has no healthy endpoint", confirmed=True),
    Cause("envoy-connection-refused", _UNCONNECTED,
        "Start the server behind Envoy, or correct the address and port in its cluster.",
        when=said("connect error: 111", "connect error: Connection refused"), confirmed=True,
        means=f"{_ITS_OWN}; nothing listens at the address in its cluster"),
    Cause("envoy-backend-unreachable", _UNCONNECTED,
        "Check that the address in Envoy's cluster is current, and that network policies let Envoy through.",
        when=said("connect error: 113", "connect error: 101", "No route to host", "Network is unreachable"),
        means=f"{_ITS_OWN}; it has no route to the address in its cluster"),
    Cause("envoy-backend-untrusted", _BACKEND_TLS,
        f"Correct trusted_ca or match_typed_subject_alt_names in {_CLUSTER_TLS}, or renew the server's certificate.",
        when=said("CERTIFICATE_VERIFY_FAILED"), means=f"{_ITS_OWN}; it does not accept the server's certificate",
        confirmed=True),
    Cause("envoy-backend-has-no-tls", _BACKEND_TLS, f"Turn TLS off in {_CLUSTER_TLS}, or on in the server.",
        when=said("WRONG_VERSION_NUMBER"), means=f"{_ITS_OWN}; it speaks TLS to a server that does not",
        confirmed=True),
    Cause("envoy-certificate-refused", _BACKEND_TLS,
        f"Give Envoy a client certificate that the server trusts, in {_CLUSTER_TLS}.",
        when=said("ALERT_BAD_CERTIFICATE", "CERTIFICATE_REQUIRED", "ALERT_UNKNOWN_CA", "ALERT_CERTIFICATE_"),
        means=f"{_ITS_OWN}; the server wants a client certificate that Envoy does not have"),
    Cause("envoy-secret-missing", _BACKEND_TLS,
        "Check that the secret which Envoy's cluster names exists, and that the control plane delivers it.",
        when=said("Secret is not supplied by SDS"), means=f"{_ITS_OWN}; it has not been given its certificate"),
    Cause("envoy-connect-timeout", _UNANSWERED,
        "Check the address in Envoy's cluster, and for a firewall that drops packets. If the server is only slow to "
        "accept, raise the cluster's connect_timeout, by default 5s (Istio: connectTimeout, 10s).",
        when=said("reset reason: connection timeout"), means=f"{_ITS_OWN}; connecting to the server timed out",
        confirmed=True),
    Cause("envoy-connection-termination", _UNANSWERED,
        f"If every call fails, the server probably expects TLS: set {_CLUSTER_TLS}. Otherwise read the server's log.",
        when=said("reset reason: connection termination"), means=f"{_ITS_OWN}; the server closed Envoy's connection",
        confirmed=True, rivals=[
            rival("envoy-connection-termination", "the server crashed, restarted or closed an idle connection",
                "look at its uptime and its idle timeout"),
            rival("envoy-backend-tls", "the server expects TLS, and Envoy speaks plaintext",
                "`h2scope probe` on the server tells")]),
    Cause("envoy-protocol-error", _UNANSWERED,
        f"Set {_CLUSTER_H2}: without it Envoy speaks HTTP/1 to the server. If it is set, check that the cluster's port "
        "serves HTTP/2.", when=said("reset reason: protocol error"), severity="warning", confirmed=True,
        means=f"{_ITS_OWN}; it could not read what the server sent", rivals=[
            rival("envoy-protocol-error", "Envoy and the server speak different versions of HTTP",
                "compare the cluster's protocol with what `h2scope probe` says of the server"),
            rival("invalid-response", "the server's response has an invalid header", _FLAGS)]),
    Cause("envoy-remote-reset", _UNANSWERED,
        "Read the log of the server behind Envoy. If only calls with long errors fail, raise max_response_headers_kb "
        "in the cluster.", when=said("reset reason: remote reset"), severity="warning", confirmed=True,
        means=f"{_ITS_OWN}; its stream to the server was reset", rivals=[
            rival("envoy-remote-reset", "the server, or another proxy, reset the stream", "read its log at this time"),
            rival("envoy-max-response-headers", "the response's headers were too large for Envoy", _FLAGS)]),
    Cause("envoy-refused-stream", _UNANSWERED,
        "The call never ran. Add refused-stream to the route's retry_on in Envoy, and keep the cluster's "
        "max_concurrent_streams at or below the server's.", when=said("refused stream reset"),
        means=f"{_ITS_OWN}; the stream was refused, as by a server that is full or is draining"),
    Cause("envoy-local-reset", _UNANSWERED,
        "Envoy gave up its own stream to the server. Check the cluster's connection_keepalive and circuit_breakers, "
        f"and {_FLAGS}.", when=said("reset reason: local reset"), means=_ITS_OWN),
    Cause("envoy-tunnel-refused", _UNANSWERED, "Read the log of the proxy that Envoy tunnels through.",
        when=said("remote error with CONNECT request"), means=f"{_ITS_OWN}; its CONNECT request failed"),
    Cause("envoy-http1-half-close", _UNANSWERED, f"Set {_CLUSTER_H2}.", when=said("premature upstream half close"),
        means=f"{_ITS_OWN}; it speaks HTTP/1 to the server, which answered before the request was complete"),
    Cause("envoy-answers-probe", BACKEND_DOWN,
        "Probe the server's own port. If it answers, check the address, the protocol, the TLS and the circuit_breakers "
        "of Envoy's cluster.", when=Sign(ProbeFacts, _answered_probe), confirmed=True,
        summary=lambda facts: f"Envoy answered at {facts.target}, and the server behind it did not",
        evidence=lambda facts: [f"a gRPC call got {facts.grpc}"]),
    Cause("envoy-dns-failure", failing.FAILING_CALLS,
        "Check the name that the client dials, and the resolver of Envoy's dynamic forward proxy.",
        when=_begins("DNS resolution failure"), means=f"{_ITS_OWN}; it cannot resolve the server's name"),
]
_REFUSALS = [
    Cause("envoy-no-route", failing.UNIMPLEMENTED,
        "Give Envoy a virtual host for the client's authority, port included, and a route for this path (Istio: the "
        "hosts and matches of the VirtualService). If it has them, check the server's .proto.",
        when=_wordless("UNIMPLEMENTED"), means="Envoy answers so when it has no route for this path at {authority}",
        confirmed=True, severity="warning",
        rivals=[
            rival("envoy-no-route", "no virtual host or route of Envoy's matches", f"{_FLAGS}: route_not_found"),
            rival(failing.UNIMPLEMENTED, "the server lacks the method", "make the call without Envoy")]),
    Cause("envoy-no-cluster", failing.FAILING_CALLS,
        "Check that the cluster which Envoy's route names exists (Istio: the DestinationRule has that subset), and the "
        "limits of its ratelimit filter, if it has one.", when=_wordless("UNAVAILABLE"), confirmed=True, rivals=[
            rival("envoy-no-cluster", "the route names a cluster that Envoy does not have",
                f"{_FLAGS}: cluster_not_found"),
            rival("envoy-global-rate-limit", "Envoy's rate limit service refused the call",
                f"{_FLAGS}: request_rate_limited"),
            rival(failing.FAILING_CALLS, "the server gave this answer", "make the call without Envoy")]),
    Cause("envoy-rbac", failing.LOGIN,
        "Allow this client and method in Envoy's rbac filter (Istio: an AuthorizationPolicy; Consul: an intention).",
        when=said("RBAC: access denied"), means=f"{_ITS_OWN}; its access rules deny the call", severity="warning",
        confirmed=True),
    Cause("envoy-external-authorization", failing.LOGIN,
        "If Envoy has an ext_authz filter, read the log of its authorization service, and check that it answers within "
        "the filter's timeout. Otherwise check the client's rights on the server.",
        when=_wordless("PERMISSION_DENIED"), confirmed=True, rivals=[
            rival("envoy-external-authorization", "Envoy's authorization service said no, or did not answer",
                f"{_FLAGS}: ext_authz_denied or ext_authz_error"),
            rival(failing.LOGIN, "the server refused the call", "make the call without Envoy")]),
    Cause("envoy-jwt-refused", failing.LOGIN,
        "Send a current token as `authorization: Bearer …`, whose issuer, audience and key fit the provider in Envoy's "
        "jwt_authn filter (Istio: the RequestAuthentication).", means=f"{_ITS_OWN}; it checks tokens", confirmed=True,
        when=_begins("Jwt is ", "Jwt not yet valid", "Jwt issuer is not configured", "Jwt verification fails",
            "Jwt header ", "Jwt payload ", "Jwt signature ", "Audiences in Jwt", "Jwks doesn't have key")),
    Cause("envoy-basic-auth", failing.LOGIN,
        "Send `authorization: Basic …` for one of the users of Envoy's basic_auth filter, or turn that filter off for "
        "this route.", when=_begins("User authentication failed. "), means=f"{_ITS_OWN}; it checks passwords",
        confirmed=True),
    Cause("envoy-api-key", failing.LOGIN,
        "Send one of the credentials of Envoy's api_key_auth filter, in the header that its key_sources name.",
        when=_replies("Client authentication failed."), means=f"{_ITS_OWN}; it checks API keys", confirmed=True),
    Cause("envoy-external-processor", failing.FAILING_CALLS,
        "If Envoy has an ext_proc filter, check that its service is up and answers within message_timeout, by default "
        "200ms. Otherwise read the server's log.", when=_wordless("UNKNOWN"), confirmed=True, rivals=[
            rival("envoy-external-processor", "a filter of Envoy's failed, such as ext_proc", _FLAGS),
            rival(failing.FAILING_CALLS, "the server gave this answer", "make the call without Envoy")]),
    Cause("envoy-jwks-unavailable", failing.LOGIN,
        "The token may be good. Check that Envoy can reach the remote_jwks of its jwt_authn filter (Istio: jwksUri).",
        when=said("Jwks remote fetch is failed", "Jwks doesn't have any valid public key"), severity="warning",
        means=f"{_ITS_OWN}; it has no keys to check tokens with"),
    Cause("envoy-fault-filter", failing.FAILING_CALLS,
        "Remove the abort from Envoy's fault filter (Istio: the VirtualService's fault), unless this is a test.",
        when=said("fault filter abort"), means=f"{_ITS_OWN}; it is configured to fail calls", severity="warning",
        confirmed=True),
    Cause("envoy-overloaded", failing.FAILING_CALLS,
        "Give Envoy more memory, or raise the thresholds of its overload_manager.", severity="warning",
        when=said("envoy overloaded", f"{_NO_ANSWER}…overload manager reset"), means=f"{_ITS_OWN}; it is overloaded"),
    Cause("envoy-drops-calls", failing.FAILING_CALLS,
        "Clear drop_overloads in the endpoints of Envoy's cluster, or the runtime key upstream.maintenance_mode.",
        when=_replies("drop overload", "unconditional drop overload", "maintenance mode"), severity="warning",
        means=f"{_ITS_OWN}; it was told to drop calls to this cluster", confirmed=True),
    Cause("envoy-response-buffer", failing.FAILING_CALLS,
        "If a filter in Envoy holds responses back, raise the listener's per_connection_buffer_limit_bytes.",
        when=_replies("Internal Server Error"), rivals=[
            rival("envoy-response-buffer", "the response outgrew Envoy's buffer",
                f"{_FLAGS}: response_payload_too_large"),
            rival(failing.FAILING_CALLS, "the server gave this answer", "make the call without Envoy")]),
    Cause("envoy-rejects-underscores", failing.RESET,
        "This call has metadata whose name has an underscore. Use hyphens, or set headers_with_underscores_action to "
        "ALLOW in Envoy.", confirmed=True, when=ends(by="upstream", product="Envoy",
            also=lambda call: _is_turned_away(call) and any(b"_" in name for name in call.header_names)), rivals=[
            rival("envoy-rejects-underscores", "Envoy rejects names with an underscore", "make the call without it"),
            rival(failing.RESET, "Envoy had another reason, such as the size of the headers", _FLAGS)]),
]

PRODUCT = Product("Envoy", header="envoy", settings=_opens_like_envoy,
    rows=[*_TIMERS, *_LIMITS, *_BACKENDS, *_REFUSALS],
    hints={
        "backend-tls": f"Envoy: {_CLUSTER_TLS}",
        "calls-per-connection": "Envoy: max_requests_per_connection",
        "h2-backend": f"Envoy: {_CLUSTER_H2}",
        "header-buffer": "Envoy: max_request_headers_kb",
        "hop-timers": "Envoy: stream_idle_timeout, max_stream_duration and the route's timeout",
        "idle-timeout": "Envoy: stream_idle_timeout",
        "max-streams": "Envoy: max_concurrent_streams",
        "reload-grace": "Envoy: --drain-time-s, or terminationDrainDuration in Istio",
        "select-h2": "Envoy: alpn_protocols",
        "total-timeout": "Envoy: the route's timeout and max_stream_duration",
    },
    prints={"upstream request timeout": timeouts.STREAM_TIMEOUT,
    "reset reason: connection termination": symptoms.CLOSED})
