"""The causes that a probe of Consul shows."""

from collections.abc import Iterator
from copy import copy

from h2scope.diagnosis import health, probing, reaching
from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.state.units import counted
from h2scope.systems.consul import causes
from h2scope.systems.consul.agent import ELECTION_SECONDS, LEADER_PATH, NO_SERVERS, Agent

# fmt: off
ENCRYPTED_GOSSIP = Cause("consul-encrypted-gossip", causes.RPC_PORT,
    "Only agents that hold the same `encrypt` key can use this port. If one cannot join, compare `consul keyring "
    "-list` on both; after its first start an agent takes its key from the keyring in its data directory. Other "
    "clients want ports.http (8500) or ports.grpc (8502).", key="gossip")
GRPC_OFF = Cause("consul-grpc-off", reaching.NOT_GRPC,
    "This agent's gRPC port is disabled. For gRPC clients such as Envoy, set ports.grpc (usually 8502) and restart "
    "the agent. HTTP clients need nothing.")
BAD_TOKEN = Cause("consul-token-refused", probing.LOGIN_REFUSED,
    "Give the token's SecretID, not its AccessorID, and check that it has not expired or been deleted. To read what "
    "the agent says of itself it needs agent:read, and for the members node:read.", confidence="certain")
LEADERLESS = Cause("consul-leaderless", health.NO_LEADER,
    "Run `consul members` and `consul operator raft list-peers -stale` on each server, and bring the missing ones "
    "back.", confidence="possible", key="consul", count=0, lasts=60,
    rivals=[
        rival("consul-leaderless", "too few servers are running for a quorum", "probe the HTTP API of each server"),
        rival("consul-cut-off", "the others have a leader, and this agent cannot reach them",
            "probe their RPC port (8300) from this agent's machine")])
TOO_FEW_SERVERS = Cause("consul-awaits-servers", health.NO_LEADER,
    "The first election is held only when bootstrap_expect servers have joined. Start the others, and check their "
    "retry_join; or correct bootstrap_expect if the cluster is meant to be smaller.", key="consul", count=0, lasts=60)
ALONE = Cause("consul-agent-alone", health.NO_LEADER,
    "`consul members` shows whom this agent knows, and its log says why a join failed.", confidence="possible",
    key="consul", count=0, lasts=60,
    rivals=[
        rival("consul-agent-alone", "it has not joined: retry_join is wrong, or the gossip port is closed to it",
            "probe a server's gossip port (8301) from this agent's machine"),
        rival("consul-gossip-mismatch", "its `encrypt` key or its datacenter differs from the servers'",
            "compare both settings with a server's"),
        rival("consul-leaderless", "the servers are down", "probe the HTTP API of each server")])
SERVERS_LOST = Cause("consul-servers-lost", health.NO_LEADER,
    "If the servers run at new addresses, run `consul join` on this agent, or restart it: retry_join runs only at an "
    "agent's start.", confidence="possible", key="consul", count=0, lasts=60,
    rivals=[
        rival("consul-servers-lost", "the servers were replaced, and this agent knows only their old addresses",
            "compare `consul members` here and on a server"),
        rival("consul-leaderless", "the servers are down, or cut off from this agent",
            "probe the HTTP API of each server")])
FAILED_MEMBERS = Kind("consul-members-failed", "warning",
    "A Consul agent tells a probe that members of its gossip pool have failed.",
    "Start those that should run. A failed server may still count toward the quorum; `consul operator raft list-peers` "
    "shows whether it does.", confidence="possible", count=0,
    rivals=[
        rival("member-stopped", "those agents have stopped without leaving", "check each on its own machine"),
        rival("gossip-blocked", "they run, but their gossip port cannot be reached",
            "check that 8301 is open for both TCP and UDP, in both directions")])
# fmt: on


def http_port(agent: Agent) -> Cause:
    """With the agent's own gRPC ports in the advice, where it has told them."""
    if (ports := agent.grpc_ports) is None:
        return causes.HTTP_PORT
    if not ports:
        return GRPC_OFF
    cause, named = copy(causes.HTTP_PORT), " or ".join(f"port {port} ({name})" for name, port in ports.items())
    cause.advice = f"Point gRPC clients at this agent's {named}, not at its HTTP API."
    return cause


def judge_agent(agent: Agent, target: str) -> Iterator[Verdict]:
    members = [f"probe: {agent.describe_members()}"] if agent.members else []
    expected = agent.own.debug_config.expected_servers if agent.own else 0
    if agent.leader == "" and agent.waited:
        said = f"`{NO_SERVERS}`" if agent.knows_no_server else "no leader"
        evidence = [f"probe: {LEADER_PATH} gave {said} for {ELECTION_SECONDS}s", *members]
        if agent.knows_no_server and any(member.tags.role == "consul" for member in agent.failed):
            yield SERVERS_LOST.seen(f"the Consul agent at {target} had joined, and has lost every server", evidence)
        elif agent.knows_no_server:
            yield ALONE.seen(f"the Consul agent at {target} knows no server", evidence)
        elif not agent.peers and 0 < agent.live_servers < expected and not (agent.own and agent.own.debug_config.acls):
            known = counted(agent.live_servers, "server")
            summary = f"the Consul server at {target} has bootstrap_expect = {expected}, but knows only {known}"
            yield TOO_FEW_SERVERS.seen(summary, evidence)
        else:
            yield LEADERLESS.seen(f"the Consul agent at {target} knows no leader", evidence)
    if agent.failed:
        summary = f"the Consul agent at {target} has lost touch with {counted(len(agent.failed), 'member')}"
        yield FAILED_MEMBERS.seen(summary, members)
