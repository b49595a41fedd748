"""Consul's error texts. The dialect keeps from an error's body only the phrases that rows name."""

from collections.abc import Sequence
from typing import Any

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.signs import Sign, ends, pattern_of, said
from h2scope.state.observations import Failed

# Answers that are no trouble, and that show that the API is there although they carry no header of Consul's.
ORDINARY = pattern_of(
    [
        '"OpIndex"',
        "unknown service ID",
        "Query not found",
        "entry not found",
        "Intention not found",
        "Peering not found",
    ]
)


def consul_said(*texts: str) -> Sign[Failed]:
    """Many of its phrases are common ones, so the call must be to one of its APIs."""
    return ends(saying=texts, also=lambda call: call.system == "Consul")


def _error(
    name: str, texts: Sequence[str], means: str, advice: str, parent: Cause = failing.FAILING_CALLS, **more: Any
) -> Cause:
    return Cause(f"consul-{name}", parent, advice, when=consul_said(*texts), means=means, **more)


_PROBE_RPC = "`h2scope probe` on a server's RPC port (8300) shows whether it is reachable and wants TLS"
_SERVER_LOG = "read the servers' logs at this time"
_UNKNOWN_TOKEN, _DENIED = "ACL not found", "Permission denied"
# fmt: off
CLUSTER = [
    _error("no-servers", ["No known Consul servers"], "this agent knows of no live server",
        "See whether `consul members` on it lists one. If not, check retry_join, the gossip port (8301, TCP and UDP), "
        "and that `encrypt` and `datacenter` match the servers'. If it lists them as failed and they now have new "
        f"addresses, run `consul join` on this agent: retry_join runs only at its start. {_PROBE_RPC}.",
        confirmed=True),
    _error("server-unreachable", ["rpc error getting client: failed to get conn"],
        "this agent knows a server, but cannot connect to it",
        f"Check the server's advertise_addr, any firewall, and both sides' TLS settings. {_PROBE_RPC}."),
    _error("rpc-cut", ["rpc error making call: EOF", "failed to decode response: EOF",
        "rpc error making call: stream closed", "rpc error making call: session shutdown",
        "rpc error getting client: failed to start stream"],
        "the agent's connection to a server ended under the call",
        f"Find out why the server hung up. {_PROBE_RPC}.", rivals=[
            rival("consul-rpc-cut", "the server restarted, or the network dropped the connection", _SERVER_LOG),
            rival("consul-agent-without-tls", "the server wants TLS, and the agent does not use it", _PROBE_RPC),
            rival("consul-rpc-max-conns", "the server is at limits.rpc_max_conns_per_client", _SERVER_LOG)]),
    _error("rpc-timed-out", ["rpc error making call: i/o deadline reached"],
        "a server did not answer the agent in time",
        "Look at the servers' load and at the network to them. If the work takes that long, raise "
        "limits.rpc_client_timeout (60s) on the agent."),
    _error("rpc-unknown", ["rpc: can't find method", "rpc: can't find service"],
        "the server does not have a call that this agent makes", "Upgrade the servers before the other agents.",
        severity="warning"),
    _error("leader-changed", ["leadership lost while committing log", "node is not the leader",
        "leadership transfer in progress", "Not ready to serve consistent reads"],
        "the leader changed while the call waited",
        "Retry; a write may have taken effect. If it repeats, look for slow disks or too little CPU on the servers, "
        "and raise performance.raft_multiplier."),
    _error("leader-unknown", ["Raft leader not found in server lookup mapping"],
        "Raft's leader is not among the servers that gossip knows",
        "Compare the addresses in `consul operator raft list-peers` with `consul members`, and check port 8301 between "
        "the servers."),
    _error("raft-busy", ["timed out enqueuing operation"], "the leader gets writes faster than it can commit them",
        "Write less, and check the servers' disks (consul.raft.commitTime).", severity="warning"),
    _error("no-datacenter", ["No path to datacenter"], "the servers know no datacenter of that name",
        "Compare the request's `dc`, and primary_datacenter (or the older acl_datacenter), with `consul catalog "
        "datacenters`. If the name is right, "
        "join the servers over the WAN (retry_join_wan, port 8302).", severity="warning", confirmed=True),
    _error("datacenter-down", ["Remote DC has no server currently reachable"],
        "the datacenter is known, but none of its servers is",
        "Check `consul members -wan`, and ports 8300 and 8302 or the mesh gateways between the datacenters."),
]
ACCESS = [
    Also(failing.LOGIN, consul_said(_UNKNOWN_TOKEN, _DENIED)),
    _error("token-unknown", [_UNKNOWN_TOKEN], "the servers know no such token",
        "Look for the token in `consul acl token list`. If it is not there, replace it: it has expired or been "
        "deleted, "
        "is from another cluster or from before a new bootstrap, or has not been replicated yet. If it is there as an "
        "AccessorID, send its SecretID. A request without a token uses the agent's acl.tokens.default.",
        failing.LOGIN, confirmed=True),
    _error("permission-denied", [_DENIED], "the token's policies do not allow this, or the call has no token",
        "Send a token (X-Consul-Token, or CONSUL_HTTP_TOKEN) whose policy has the rule for this key, service or node. "
        "`consul acl token read -self` shows its policies.", failing.LOGIN, confirmed=True),
    _error("no-token", [f"{_DENIED}: anonymous token",
        f"{_DENIED}: token with AccessorID '00000000-0000-0000-0000-000000000002'"], "the call carries no token",
        "Send one in X-Consul-Token (CONSUL_HTTP_TOKEN), or set acl.tokens.default on the agent.", failing.LOGIN),
    _error("acl-off", ["ACL support disabled"], "ACLs are off on this agent or its servers",
        "Set acl.enabled = true on every agent and restart them, or stop making ACL calls.", severity="warning",
        confirmed=True),
    _error("acl-bootstrapped", [f"{_DENIED}: ACL bootstrap no longer allowed", "ACL bootstrap no longer allowed"],
        "ACLs were bootstrapped before", "Use the management token from that time. If it is lost, follow Consul's "
        "procedure with the file acl-bootstrap-reset on the leader.", failing.LOGIN, confirmed=True),
    _error("acl-not-ready", ["The ACL system is currently in legacy mode"], "the ACL system is not ready",
        "Check that every server has acl.enabled and the same primary_datacenter, and wait for a leader."),
    _error("acl-not-bootstrapped", ["ACL system must be bootstrapped"], "ACLs are on, but were never bootstrapped",
        "If the cluster has only just started, retry. Otherwise run `consul acl bootstrap`.", failing.LOGIN),
    _error("endpoint-blocked", ["Endpoint is blocked by agent configuration"], "the agent blocks this path",
        "Take it out of http_config.block_endpoints, or ask another agent.", severity="warning", confirmed=True),
    _error("writes-restricted", ["Access is restricted"], "the agent takes no writes from this address",
        "Add the address that the agent sees, which may be a proxy's, to http_config.allow_write_http_from.",
        severity="warning", confirmed=True),
]
SESSIONS = [
    _error("session-gone", ["invalid session \"", "Session id '…' not found"],
        "the session has expired or was invalidated, and its locks were released",
        "Create a new session, and take the lock again. Renew at half the TTL or sooner. A session also ends when one "
        "of its checks fails, which by default is its node's serfHealth.", severity="warning", confirmed=True),
    _error("session-ttl", ["Invalid Session TTL"], "the TTL is malformed, or not between session_ttl_min and 24h",
        "Give a TTL with a unit, such as 15s, or lower session_ttl_min (10s) on the servers.", severity="warning",
        confirmed=True),
    _error("node-unregistered", ["Missing node registration"], "the catalog has no node of that name",
        "Use a name from `consul catalog nodes`. If the agent's own node is missing, check its acl.tokens.agent.",
        severity="warning", confirmed=True),
    _error("session-check", ["Missing check '…' registration", "Check '…' is in critical state"],
        "a check that the session depends on is missing or failing",
        "Register the check on that node and let it pass first, or leave it out of the session.", severity="warning",
        confirmed=True),
]
SERVICES = [
    _error("check-unknown", ["does not have associated TTL", "Unknown check \"", "Unknown check ID"],
        "this agent has no such check, or it is not a TTL check",
        "Call the agent that the service was registered with, not a balancer, and use the check's id (service:ID). "
        "Register again if the agent lost its data, or DeregisterCriticalServiceAfter removed the service.",
        confirmed=True),
    _error("service-unknown", ["Unknown service \"", "Ensure that the service ID is passed",
        "ServiceID \"…does not exist"], "this agent has no service with that id",
        "Use the service's id, not its name, and call the agent that it was registered with.", confirmed=True),
    _error("scripts-off", ["Scripts are disabled on this agent"], "the agent does not accept script checks",
        "Use an HTTP, TCP or TTL check, or define the check in the agent's files and set enable_local_script_checks. "
        "enable_script_checks would let every client of the API run commands.", severity="warning", confirmed=True),
    _error("bad-check", ["Invalid check"], "the check's definition is incomplete or contradictory",
        "Give a check either a TTL, or a target (HTTP, TCP, GRPC or Args) with an Interval.", severity="warning",
        confirmed=True),
    _error("bad-service", ["Missing service name", "Invalid service address", "Invalid Service Meta"],
        "the service's definition is not valid",
        "Give a Name, and an Address other than 0.0.0.0. Keys in Meta take only letters, digits, _ and -.",
        severity="warning", confirmed=True),
    _error("node-name-taken", ["is reserved by node"], "another node id holds that node name",
        "Give each agent its own node_name, and keep its data_dir or node_id across restarts.", severity="warning",
        confirmed=True),
    Cause("consul-service-unhealthy", failing.FAILING_CALLS,
        "The agent is working. `/v1/agent/checks` shows which of the service's checks fails.", severity="info",
        when=ends("http", http=[429, 503], also=lambda call: call.route == "/v1/agent/health" and not call.message),
        means="on this path, 429 says that a check warns and 503 that one is critical", confirmed=True),
]
REQUESTS = [
    _error("wrong-method", [f"method {verb} not allowed" for verb in ("GET", "POST", "PUT", "DELETE")],
        "this path takes another HTTP method", "Use the method in the answer's Allow header; most writes need PUT. "
        "Consul has insisted on it since 1.0, so upgrade an older client.", severity="warning", confirmed=True),
    _error("bad-body", ["Request decode failed", "Request decoding failed", "Failed to parse body"],
        "the body is not the JSON that this version of Consul takes",
        "Check the field names and types against this version's HTTP API, which differ from those of the agent's "
        "files. The answer's body names the field.", severity="warning", confirmed=True),
    _error("bad-query", ["Invalid wait time", "Invalid index", "Missing key name", "Cannot specify ?",
        "Failed to create boolean expression evaluator"], "the path or the query is not valid",
        "Correct the part that the error names. `wait` needs a unit, and `filter` must be URL-encoded.",
        severity="warning", confirmed=True),
    _error("enterprise-only", ["a Consul Enterprise feature", "Network segments are not supported"],
        "the client asks for a feature of Consul Enterprise",
        "Leave out the namespace, partition or segment (CONSUL_NAMESPACE, CONSUL_PARTITION).", severity="warning",
        confirmed=True),
    _error("prometheus-off", ["Prometheus is not enabled"], "the agent keeps no metrics for Prometheus",
        "Set telemetry.prometheus_retention_time to at least twice the scrape interval.", severity="warning",
        confirmed=True),
    # It stands alone, since its HTTP 413 is not about bytes.
    Cause("consul-txn-too-long", failing.FAILING_CALLS,
        "Split it. The limit is 64 operations, or 128 in newer versions, and no setting raises it.",
        when=consul_said("Transaction contains too many operations"), confidence="certain", key="txn",
        summary="{sender} refused a transaction because it has too many operations", confirmed=True),
    _error("event-too-large", ["user event exceeds"], "the event is too large for gossip",
        "Keep its name and payload well under 512 bytes, and put the data in a key.", severity="warning",
        confirmed=True),
    _error("bad-snapshot", ["failed to decompress snapshot", "failed to read snapshot file"],
        "what was sent is not a whole snapshot",
        "Check the file with `consul snapshot inspect`, and send it unchanged (curl: --data-binary).",
        severity="warning", confirmed=True),
]
MESH = [
    _error("connect-off", ["Connect must be enabled"], "the service mesh is off",
        "Set connect.enabled = true on the servers, and restart them.", severity="warning", confirmed=True),
    _error("ca-not-ready", ["CA is uninitialized and unable to sign certificates yet"],
        "the leader has not set up the mesh's CA",
        "If it lasts beyond an election, read the leader's log, and check connect.ca_provider and connect.ca_config."),
    _error("peering-off", ["peering must be enabled"], "cluster peering is off",
        "Set peering.enabled = true on the servers, and restart them.", severity="warning"),
    _error("protocol-mismatch", ["does not permit advanced routing or splitting", "uses inconsistent protocols"],
        "the services' protocols do not allow this configuration entry",
        "First set the same Protocol (http, http2 or grpc) for all of them, in service-defaults or proxy-defaults.",
        severity="warning", confirmed=True),
    _error("envoy-too-old", ["is too old and is not supported by Consul", "is too old of a point release"],
        "this Consul does not support that version of Envoy",
        "Upgrade Envoy or consul-dataplane to a version that this Consul lists as supported.", severity="error"),
    Cause("consul-xds-rebalancing", failing.FAILING_CALLS,
        "The server is shedding load, and the proxy should connect to another. If it keeps coming back, let it reach "
        "all the servers, and check that they are healthy in `consul operator autopilot state`.",
        when=said("too many xDS streams"), means="the server holds more than its share of the proxies", passes=True),
    Cause("consul-xds-drained", failing.FAILING_CALLS,
        "Nothing to do. When a server joins or returns, the others end some of their xDS streams, and those proxies "
        "connect again.", when=ends(saying=["server has too many xDS streams"], also=lambda call: call.response.bytes),
        means="the servers are spreading the proxies evenly", severity="info"),
    _error("xds-aborted", ["xDS stream terminated due to an irrecoverable error"],
        "the server can no longer follow this proxy's configuration",
        "Check that the proxy's ACL token and its service still exist. The server's log has the error."),
]
