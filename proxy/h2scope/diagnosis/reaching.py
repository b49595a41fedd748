"""The causes of not reaching a server. Connections that fail as they open show them, and so does a probe."""

from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.openings import suspects

# fmt: off
UPSTREAM_DOWN = Kind("upstream-down", "error",
    "The upstream cannot be reached, or a proxy cannot reach the server behind it. This is `info` for the 8 s that a "
    "restart takes (`--restart-time`), an `error` if it lasts, and a `warning` if it keeps coming back. For a member "
    "of a cluster whose other members serve, it has the severity of `member-down`.",
    "Check that the address is right, that the server runs, and that no firewall is in the way. Many servers listen "
    "only on 127.0.0.1 unless they are told otherwise ({listen-address}), which `ss -ltn` on their machine shows.")
NO_SUCH_NAME = Cause("name-unresolved", UPSTREAM_DOWN,
    "Check the name in --upstream, and DNS on this machine. It is resolved again for each connection.")
SIDECAR_DOWN = Cause("sidecar-down", UPSTREAM_DOWN,
    "Check that the sidecar runs and is ready. These connections were redirected to it, so they say nothing about the "
    "server. If this happens as the pod starts or stops, have the sidecar start before the application and outlive it.")
CLOSES_MUTELY = Cause("closes-without-a-byte", UPSTREAM_DOWN,
    "If this address is a TCP load balancer or a sidecar, check the health of the server behind it. Otherwise read "
    "the server's log: it may be stopping, or at a limit on connections.", confidence="possible",
    rivals=[suspects.RESTARTING, suspects.DEAD_BACKEND, suspects.TOO_MANY])
BACKEND_DOWN = Cause("backend-down", UPSTREAM_DOWN,
    "Repair the server behind this proxy, or the address that the proxy has for it. The proxy's error log says which "
    "it tried, or names another cause ({gateway-errors}).", confidence="possible", rivals=[
        rival("backend-down", "the server behind the proxy is down, or not at that address", "probe its own port"),
        rival("backend-tls-mismatch", "the two disagree about TLS or HTTP/2", "probe the server's own port"),
        rival("load-shedding", "the call is over one of the proxy's limits", "read the proxy's error log")])

SILENT_CLIENT = Kind("silent-client", "info",
    "A client connected and sent nothing for 3 s. It is a `warning` if a gRPC client's first bytes came that late.",
    "gRPC clients speak first, and at once. If a mesh is in front, it may be waiting to guess the protocol: mark the "
    "port opaque ({opaque-port}) or set its appProtocol. A port check or a pool that dials ahead is harmless.")

PROXY_PROTOCOL = Kind("proxy-protocol", "error",
    "One side sends a PROXY protocol header that the other does not expect, or requires one that the other omits.",
    "Stop the load balancer in front sending the header: its option is commonly called send-proxy or proxy_protocol. "
    "{no-proxy-header}")
NO_PROXY_HEADER = Cause("proxy-header-missing", PROXY_PROTOCOL,
    "Reach this port through the load balancer that adds the header, or stop requiring it ({accept-proxy}).",
    key="missing")

NOT_GRPC = Kind("not-grpc", "error",
    "The HTTP/2 preface was answered in HTTP/1, or a call was answered with an HTTP status and no gRPC status.",
    "Check the port ({grpc-port}) and the scheme. If a web server is meant to be in front, enable HTTP/2 and gRPC "
    "on it ({enable-grpc}).")
HTTP1_CLIENT = Cause("http1-client", NOT_GRPC,
    "This port serves only HTTP/2. If that was a health check, make it a gRPC or TCP one.", severity="info",
    key="client")

NOT_INSPECTED = Kind("not-inspected", "info",
    "Traffic passes through unread, so an empty log does not mean that all is well.",
    "To see inside, let h2scope end TLS: --listen-cert and --listen-key for the clients, and --upstream https://… "
    "with --cacert (and --cert, --key) for the server.", refinable=True, is_real=True)
UNKNOWN_PROTOCOL = Cause("unknown-protocol", NOT_INSPECTED,
    "Check that this is the port you meant. h2scope reads HTTP/2 and HTTP/1.")

PROXY_MISCONFIGURED = Kind("proxy-misconfigured", "error",
    "The cause is in h2scope's own options or limits.",
    "Correct h2scope's options; `h2scope probe` on the upstream says how it must be reached.", needs="a proxy")
NEEDS_UPSTREAM_TLS = Cause("upstream-needs-tls", PROXY_MISCONFIGURED,
    "Give h2scope --upstream https://… with --cacert, and --cert and --key if the server wants them.", key="needs-tls")
NO_UPSTREAM_TLS = Cause("upstream-has-no-tls", PROXY_MISCONFIGURED,
    "Give h2scope --upstream without https://, and drop --cacert, --cert and --server-name.", key="no-tls")
LOOP = Cause("proxy-loop", PROXY_MISCONFIGURED,
    "Set --upstream to the server's own address, or move the listener to another port. Until then, h2scope resets "
    "every client of this listener.", key="loop")
OUT_OF_DESCRIPTORS = Cause("out-of-descriptors", PROXY_MISCONFIGURED,
    "Raise h2scope's limit on open files (ulimit -n, LimitNOFILE); each connection takes two.", key="resources")
