"""Members that have not joined their cluster, and members whose listed URLs do not lead to them."""

from collections.abc import Iterator

from h2scope.diagnosis import health
from h2scope.diagnosis.cause import Cause, Verdict, rival
from h2scope.diagnosis.checklist import peer_url_stands_out, why_unreachable
from h2scope.diagnosis.facts import ListedMember, ProbeFacts
from h2scope.systems.etcd.findings import cluster, quorum
from h2scope.systems.etcd.state import hex_id
from h2scope.systems.etcd.survey import survey_of

# fmt: off
STARTED_AS_NEW = Cause("etcd-started-as-new", cluster.SPLIT_VIEW,
    "That member founded a cluster of its own instead of joining, and the others refuse its messages with `cluster ID "
    "mismatch`. It has never served a client. Stop it, wipe its data directory by moving it away, and start it with "
    "--initial-cluster-state existing. Leave the other members as they are.", confidence="certain", count=0)
FOUNDED_APART = Cause("etcd-founded-apart", cluster.SPLIT_VIEW,
    "A cluster's id is made from --initial-cluster and --initial-cluster-token, so give every member the same values. "
    "etcd reads them only while its data directory is empty. None of these has served a client yet, so move their "
    "directories away before you start them again.", confidence="certain", count=0)
NEVER_JOINED = Cause("etcd-never-joined", health.NO_LEADER,
    "The rest of the cluster may be healthy, so change nothing there. `h2scope probe --cluster` compares this member's "
    "cluster id with that of each of the others.", confidence="possible", count=0,
    rivals=[quorum.STARTED_AS_NEW,
        rival("members-not-started", "too few of the other members have been started", "check each on its own machine"),
        rival("peer-path-broken", "the network, a firewall or a peer certificate keeps it from the others",
            "probe their peer URLs from this member's machine")])
CLIENT_URL = Cause("etcd-client-url-unreachable", quorum.STALE_MEMBERS,
    "The member runs, so do not remove it. Clients that follow the member list dial this URL; it comes from that "
    "member's --advertise-client-urls.", confidence="possible", count=0,
    rivals=[
        rival("etcd-client-url-unreachable", "it advertises an address on which it does not serve clients",
            "compare its --advertise-client-urls with its --listen-client-urls"),
        rival("out-of-reach", "the address works, but not from this machine", "probe it from where the clients run")])
URL_OF_ANOTHER = Cause("etcd-client-url-of-another", quorum.STALE_MEMBERS,
    "The member runs, so do not remove it. Set its --advertise-client-urls to its own address, as clients reach it.",
    confidence="certain", count=0)
PEER_URL = Cause("etcd-peer-url-unreachable", quorum.STALE_MEMBERS,
    "The member runs, so do not remove it. If the URL is wrong, correct it with `etcdctl member update`; a flag does "
    "not change it once the member has joined.", confidence="possible", count=0,
    rivals=[
        rival("etcd-peer-url-unreachable", "it is listed at an address on which it does not serve its peers",
            "compare that URL with its --listen-peer-urls"),
        rival("out-of-reach", "the address works, but not from this machine",
            "probe it from another member's machine")])
# fmt: on


def judge_strays(facts: ProbeFacts) -> dict[int, Verdict]:
    """By the id of the member that is at fault. Two lists that name the same peers were meant to be one cluster."""
    own = survey_of(facts)
    found: dict[int, Verdict] = {}
    for member in own.members:
        if member.id == own.node or (probe := facts.peers.get(member.id)) is None:
            continue
        other = survey_of(probe)
        shared = [one for one in own.members if any(set(one.peer_urls) & set(two.peer_urls) for two in other.members)]
        if not (own.cluster_id and other.cluster_id) or own.cluster_id == other.cluster_id or len(shared) < 2:
            continue
        evidence = [f"{each.target} belongs to cluster {hex_id(survey_of(each).cluster_id)}" for each in (facts, probe)]
        if own.is_blank and other.is_blank:
            summary = "the members were started with different settings, and each is founding its own cluster"
            found.setdefault(own.node, FOUNDED_APART.seen(summary, evidence))
        elif (own.is_blank and other.has_formed) or (other.is_blank and own.has_formed):
            stray, at = (own.node, facts.target) if own.is_blank else (member.id, probe.target)
            evidence.append(f"{at} lists the same peers, but no member has ever announced itself in its cluster")
            summary = f"the etcd member at {at} has another cluster id than the cluster that it was meant to join"
            found.setdefault(stray, STARTED_AS_NEW.seen(summary, evidence, key=hex_id(stray)))
    return found


def judge_urls(facts: ProbeFacts, running: set[int]) -> Iterator[Verdict]:
    for member in survey_of(facts).members:
        client = facts.members.get(member.id)
        if member.id in running and client and (why := why_unreachable(client)):
            yield _unreachable(CLIENT_URL, member, "client", client, why)
        elif member.id in running and client and (node := survey_of(client).node) not in (0, member.id):
            summary = f"member {member.label} runs, but its client URL leads to another member from here"
            evidence = [f"{client.target} answers as member {hex_id(node)}"]
            yield URL_OF_ANOTHER.seen(summary, evidence, key=f"client {hex_id(member.id)}", severity="warning")
        elif member.id in running and peer_url_stands_out(facts, member):
            peer = facts.peers[member.id]
            yield _unreachable(PEER_URL, member, "peer", peer, why_unreachable(peer))


def _unreachable(cause: Cause, member: ListedMember, side: str, probe: ProbeFacts, why: str) -> Verdict:
    summary = f"member {member.label} runs, but its {side} URL is unreachable from here"
    return cause.seen(summary, [f"{probe.target}: {why}"], key=f"{side} {hex_id(member.id)}")
