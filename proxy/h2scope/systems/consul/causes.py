"""Consul's causes that need no memory."""

from h2scope.diagnosis import reaching, tls
from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.health import NO_LEADER
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.observations import AboutLink

SUBSCRIBE = "/subscribe.StateChangeSubscription/Subscribe"
_NO_CONNECTION = "all SubConns are in TransientFailure"
_CAPTURE = "a capture of the servers' RPC port, read by `h2scope explain`, tells"
_TLS_KEYS = "Since Consul 1.12 these keys are under tls.defaults, or under tls.internal_rpc for this port alone."
# fmt: off
RPC_PORT = Kind("consul-rpc-port", "error",
    "An ordinary client dialled Consul's server RPC port or a gossip port. From `h2scope probe` this is only `info`.",
    "Point gRPC clients at ports.grpc (8502) or ports.grpc_tls (8503, since 1.14), and HTTP clients at ports.http "
    "(8500). Only "
    "Consul agents use ports.server (8300) and ports.serf_lan (8301).")
TLS_BYTE = Kind("consul-tls-byte", "error",
    "A Consul agent announced TLS and then sent plaintext. See [the incident](incidents/consul-streaming.md).",
    "Upgrade the agent that dials to Consul 1.9.2 or later (upgrading only the servers does not help), or set "
    "verify_outgoing with a ca_file on it. Until then, use_streaming_backend = false avoids these connections.")
SNAPSHOT_TLS_BYTE = Cause("consul-snapshot-tls-byte", TLS_BYTE,
    f"Set verify_outgoing with a ca_file on the agent that dials, or take the snapshot on a server. {_TLS_KEYS}")
STREAMING_OFF = Kind("consul-streaming-off", "error",
    "A Consul agent asks for streaming from a server that does not serve it.",
    "Set rpc.enable_streaming = true on every server (Consul 1.9 or later), or use_streaming_backend = false on the "
    "agents.",
    when=ends("trailers", status=["UNIMPLEMENTED"], also=lambda call: call.method == SUBSCRIBE),
    summary="{sender} does not serve Consul's streaming, but the agent asks for it", confidence="certain")
AGENT_WITHOUT_TLS = Cause("consul-agent-without-tls", tls.PLAINTEXT_TO_TLS,
    "Set verify_outgoing, ca_file and a certificate on the agent (or auto_encrypt), or turn verify_incoming off on "
    f"the server. {_TLS_KEYS}", key="consul")
SERVER_WITHOUT_TLS = Cause("consul-server-without-tls", tls.TLS_TO_PLAINTEXT,
    f"Give the Consul server cert_file and key_file, or turn verify_outgoing off on the agent. {_TLS_KEYS}",
    key="consul")
TLS_ENDED = Cause("consul-tls-ended", reaching.PROXY_MISCONFIGURED,
    "Drop --listen-cert and --listen-key: TLS on Consul's RPC port can only pass through.", key="consul")
HTTP_PORT = Cause("consul-http-port", reaching.NOT_GRPC,
    "Point gRPC clients at Consul's ports.grpc (8502) or ports.grpc_tls (8503, since 1.14), not at its HTTP API.")
ROWS = [
    Cause("consul-no-leader", NO_LEADER,
        "Too few Consul servers are up or can reach each other on port 8300. Check `consul members` and `consul "
        "operator raft list-peers -stale`, and bring servers back before you consider an outage recovery.",
        when=ends("http", saying=["No cluster leader"]), confidence="certain", key="consul", lasts=60,
        summary="{sender} says that its Consul cluster has no leader"),
    Cause("consul-agent-cannot-stream", STREAMING_OFF, confidence="possible", key="agent",
        when=ends("http", saying=[_NO_CONNECTION, f"{_NO_CONNECTION}, latest connection error: connection closed"],
            also=lambda call: call.detail.get("blocking")),
        summary="{sender} cannot open its streaming connection to a Consul server; the cause is open",
        rivals=[rival(STREAMING_OFF, "streaming is off on the servers", _CAPTURE),
            rival(TLS_BYTE, "an agent older than 1.9.2 announces TLS and then sends plaintext", _CAPTURE)]),
    Cause("consul-xds-version", failing.UNIMPLEMENTED,
        "Envoy and Consul disagree on the xDS version. Use an Envoy that this Consul supports; v3 needs Consul 1.10 "
        "or later.", when=said("unknown service envoy."), severity="warning"),
    Cause("consul-rpc-unread", reaching.NOT_INSPECTED,
        "Nothing to do. On Consul's RPC port only plaintext gRPC (type bytes 08 and 09) is read.",
        when=Sign(AboutLink, lambda seen: seen.link.system == "Consul")),
]
