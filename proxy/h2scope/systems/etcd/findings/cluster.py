"""What the answers that pass by say about the cluster: its elections, its members' views, its cancelled watches."""

from collections.abc import Iterator
from itertools import combinations

from h2scope.diagnosis.cause import Cause, Kind, Outcome, Resolved, Verdict
from h2scope.diagnosis.detector import Detector, sees
from h2scope.diagnosis.signs import Sign, said
from h2scope.state.units import format_duration
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings.quorum import MOST_LINES
from h2scope.systems.etcd.observations import Roster, SeenMember, TermChanged, WatchCancelled
from h2scope.systems.etcd.state import hex_id

CHURN_ELECTIONS = 3
CHURN_SECONDS = 300.0
# Longer than a member needs to hear of an election and apply its first entry.
CATCH_UP_SECONDS = 5.0
FRESH_SECONDS = 60.0


def _watch_evidence(seen: WatchCancelled) -> list[str]:
    watch = "a new watch" if seen.watch_id < 0 else f"watch {seen.watch_id}"
    on_key = f" on {seen.key!r}" if seen.key is not None else ""
    began = f"it began at revision {seen.start_revision}, and " if seen.start_revision else ""
    gone = [f"{began}the history before revision {seen.compact_revision} is gone"] if seen.compact_revision else []
    return [f"{watch}{on_key} of stream {seen.place.stream} was cancelled: {seen.reason}", *gone]


# fmt: off
LEADER_CHURN = Kind("leader-churn", "warning",
    "etcd held three elections in five minutes. One orderly change of leader is at most `info`.",
    "Each election stops writes for a moment and gives every lease its whole TTL again. Unless members are being "
    "restarted on purpose, look for slow disks (etcd_disk_wal_fsync_duration_seconds), starved CPU, and loss or delay "
    "between the peers; --election-timeout should be at least ten times their round trip.")
SPLIT_VIEW = Kind("split-view", "error",
    "etcd's members disagree about the term, the leader or the cluster. The running proxy sees it when a member still "
    "answers in an old term 5 s after another showed a new one, so give each member a listener.",
    "The member that is behind has not followed the last election, so it is cut off from its peers or stuck. It can "
    "serve stale serializable reads, keep watches quiet, and renew leases that the real leader lets expire. Send its "
    "clients elsewhere, then check its peer connections and whether its log output is blocked.", lasts=60.0, count=0)
TWO_CLUSTERS = Cause("two-clusters", SPLIT_VIEW,
    "These are separate clusters with separate data. Usually a member was started afresh instead of joining, or an "
    "address now belongs to another cluster. Stop sending clients to both, and back up each before changing either.",
    confidence="certain", count=0)
WATCH_CANCELLED = Kind("watch-cancelled", "warning",
    "etcd cancelled or refused a watch inside a stream that stays open, most often because its revision was compacted.",
    "The stream stays open and no gRPC error is raised, so a client that ignores `canceled` waits for ever. Mend what "
    "etcd names, and create the watch again.",
    when=Sign(WatchCancelled, lambda seen: not seen.compact_revision and seen.watch_id >= 0),
    summary="etcd cancelled a watch: {reason}.", evidence=_watch_evidence, confidence="certain")
ROWS = [
    Cause("watch-compacted", WATCH_CANCELLED,
        "The changes in between are gone. The client must read the keys again and watch from that read's revision. "
        "Progress notifications keep a quiet watch's revision fresh for the next reconnect; a longer compaction "
        "interval gives slow clients more time.",
        when=Sign(WatchCancelled, lambda seen: seen.compact_revision), evidence=_watch_evidence, confidence="certain",
        summary="etcd cancelled a watch because the revisions that it needed were compacted.", key="compacted"),
    Cause("watch-refused", WATCH_CANCELLED, when=Sign(WatchCancelled, lambda seen: seen.watch_id < 0),
        summary="etcd refused a watch: {reason}.", evidence=_watch_evidence, confidence="certain"),
    Cause("leader-changed", LEADER_CHURN,
        "One change of leader is normal, and a call that failed with `leader changed` can be retried.",
        when=said(errors.LEADER_CHANGED, errors.LEADER_FAILED), severity="info", confidence="certain", key="calls",
        summary="a call failed because etcd's leader changed",
        evidence=lambda call: [f"{call.method} ended with `{call.message}`"]),
]
# fmt: on


class Terms(Detector):
    @sees(TermChanged)
    def churn(self, seen: TermChanged) -> Iterator[Verdict]:
        start, name = seen.at - CHURN_SECONDS, hex_id(seen.cluster.id)
        changes = [change for change in seen.cluster.term_changes if change.at >= start]
        # After a long quiet, the terms that were skipped could be from any time.
        elections = sum(change.term - change.previous if change.since >= start else 1 for change in changes)
        if elections >= CHURN_ELECTIONS:
            span = format_duration(seen.at - (changes[0].since if changes[0].since >= start else changes[0].at))
            terms = ", ".join(str(term) for term in (changes[0].previous, *(change.term for change in changes)))
            evidence = [f"the term of cluster {name} went {terms}; each step of one is an election"]
            summary = f"etcd held {elections} elections within {span}."
            yield LEADER_CHURN.seen(summary, evidence, "certain", key=name, listener=seen.listener, verbatim=True)

    @sees(Roster)
    def split_view(self, roster: Roster) -> Iterator[Outcome]:
        by_listener: dict[str, dict[int, SeenMember]] = {}
        for member in (member for member in roster.members if roster.at - member.seen_at < FRESH_SECONDS):
            by_listener.setdefault(member.listener, {})[member.cluster.id] = member
            if member.term >= member.cluster.term:
                yield Resolved(SPLIT_VIEW, member.listener, hex_id(member.id))
            elif member.seen_at - member.cluster.term_at > CATCH_UP_SECONDS:
                yield _behind(member, roster)
        for listener, members in by_listener.items():
            # One cluster after another is a replacement. Only answers that alternate show two at once.
            if pair := next((pair for pair in combinations(members.values(), 2) if _alternate(*pair)), None):
                evidence = [f"member {hex_id(m.id)} answered for cluster {hex_id(m.cluster.id)}" for m in pair]
                summary, rule = "two different etcd clusters answer at one address", pair[0].rule or pair[1].rule
                yield TWO_CLUSTERS.seen(summary, evidence, key="clusters", listener=listener, rule=rule)


def _alternate(one: SeenMember, other: SeenMember) -> bool:
    return one.seen_at > other.first_seen_at and other.seen_at > one.first_seen_at


def _behind(member: SeenMember, roster: Roster) -> Verdict:
    cluster = member.cluster
    lag = format_duration(member.seen_at - cluster.term_at)
    evidence = [f"it answered in term {member.term}, {lag} after another member first showed term {cluster.term}"]
    for other in [other for other in roster.members if other.cluster.id == cluster.id][:MOST_LINES]:
        leader = f", leader {cluster.name_of(other.leader)}" if other.leader and other.status_term == other.term else ""
        evidence.append(
            f"{other.name} on listener {other.listener}: term {other.term}, revision {other.revision}{leader}"
        )
    summary = f"member {member.name} is still in term {member.term}; the cluster is in {cluster.term}"
    rule = member.rule or cluster.term_rule
    return SPLIT_VIEW.seen(summary, evidence, key=hex_id(member.id), listener=member.listener, rule=rule)
