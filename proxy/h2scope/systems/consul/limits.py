"""Consul's timers and limits."""

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Also
from h2scope.diagnosis.settings import setting
from h2scope.diagnosis.signs import Sign, ends
from h2scope.state.observations import Failed, SeenLink
from h2scope.systems.consul.errors import consul_said

_ONE_ADDRESS = "All of h2scope's clients have its address, so Consul counts them as one."
_CLOSED = "a new connection is closed without a byte"


def _is_bare(call: Failed) -> bool:
    """Older agents give no reason for this limit. On /v1/agent/health the same status is a check's warning."""
    return call.system == "Consul" and not (call.response.bytes or call.link.product or "/agent/health" in call.route)


# fmt: off
ROWS = [
    setting("consul-kv-max-value-size", "limits.kv_max_value_size", "request-message", "512KiB",
        "Store less under one key, or raise limits.kv_max_value_size on the agents. Large values slow Raft down.",
        says=[consul_said("kv_max_value_size", "Value exceeds …byte limit", "Value for key …is too large")],
        confidence="certain", confirmed=True),
    setting("consul-txn-max-req-len", "limits.txn_max_req_len", "request-message", "512KiB",
        "Split the transaction, or raise limits.txn_max_req_len on the agents. Values count in their base64 form.",
        says=[consul_said("txn_max_req_len")], confidence="certain", confirmed=True),
    setting("consul-http-max-conns", "limits.http_max_conns_per_client", "connections", "200",
        "Raise limits.http_max_conns_per_client, or have the client hold fewer connections: each blocking query takes "
        f"one. {_ONE_ADDRESS}", says=[consul_said("Your IP is issuing too many concurrent connections")],
        ends=[Sign(SeenLink, lambda link: link.system != "Consul", looks=_CLOSED)], confirmed=True),
    setting("consul-rpc-max-conns", "limits.rpc_max_conns_per_client", "connections", "100",
        f"Raise limits.rpc_max_conns_per_client on the servers. {_ONE_ADDRESS}",
        ends=[Sign(SeenLink, lambda link: link.system == "Consul", looks=_CLOSED)]),
    setting("consul-rpc-rate", "limits.rpc_rate", "rate", "no limit",
        "Have clients back off or use `cached` reads, or raise limits.rpc_rate and limits.rpc_max_burst on this agent.",
        says=[consul_said("RPC rate limit exceeded"), ends("http", http=[429], also=_is_bare)], confirmed=True),
    setting("consul-request-limits", "limits.request_limits", "rate", "off",
        "Have clients back off, or raise read_rate or write_rate in the servers' limits.request_limits.",
        says=[consul_said("rate limit exceeded, try", "rate limit exceeded for operation")]),
    setting("consul-csr-rate", "connect.ca_config.csr_max_per_second", "rate", "50",
        "Agents retry by themselves. If certificates come too slowly, raise csr_max_per_second or csr_max_concurrent.",
        says=[consul_said("Rate limit reached, try again later")], severity="info"),
    Also(failing.SHEDDING, consul_said("rate limit exceeded")),
    # These show as errors that have rows of their own, or not at all.
    setting("consul-rpc-client-timeout", "limits.rpc_client_timeout", "other", "60s",
        "A call that a server does not answer in this time fails with `i/o deadline reached`. Blocking queries get "
        "their wait instead."),
    setting("consul-rpc-hold-timeout", "performance.rpc_hold_timeout", "other", "7s",
        "A call waits this long for a leader before it fails with `No cluster leader`."),
    setting("consul-max-query-time", "max_query_time", "other", "600s",
        "A blocking query is answered after this time at the latest, or after default_query_time (300s) if it gives no "
        "wait, plus up to a sixteenth. Every timeout on the way must be longer."),
    setting("consul-https-handshake-timeout", "limits.https_handshake_timeout", "other", "5s",
        "The HTTPS port closes a connection that has not finished its handshake in this time."),
    setting("consul-rpc-handshake-timeout", "limits.rpc_handshake_timeout", "other", "5s",
        "The RPC port closes a connection that has not sent its type byte and finished TLS in this time."),
    setting("consul-http-timeouts", "http_config.read_timeout and write_timeout", "other", "15m",
        "Newer agents cut a request that lasts this long, and at first the default was 30s. Keep both above the "
        "longest blocking query."),
    setting("consul-http-idle-timeouts", "http_config.read_header_timeout and idle_timeout", "other", "10s and 120s",
        "Newer agents close a connection whose headers take this long, or that has no request for this long."),
    setting("consul-grpc-keepalive", "performance.grpc_keepalive_timeout", "other", "20s",
        "The gRPC port PINGs a client that was quiet for grpc_keepalive_interval (30s), and closes the connection if "
        "no answer comes in this time."),
    setting("consul-grpc-limits", "limits of the gRPC port", "other", "2048 streams, 50MiB, 15s",
        "The gRPC port takes this many calls on a connection, requests of this size, and PINGs this far apart. No "
        "setting changes them, so keep the client within them."),
    setting("consul-max-header-bytes", "http_config.max_header_bytes", "request-headers", "1MiB",
        "Send smaller headers, or raise http_config.max_header_bytes.", ends=[ends("http", http=[431])]),
    setting("consul-session-ttl-min", "session_ttl_min", "other", "10s", "A session with a shorter TTL is refused."),
]
