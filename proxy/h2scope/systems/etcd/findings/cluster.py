"""What the answers that pass by say about the cluster: its members' views, its cancelled watches."""

from collections.abc import Iterator
from itertools import combinations

from h2scope.diagnosis.cause import Cause, Kind, Outcome, Resolved, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.signs import Sign
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration
from h2scope.systems.etcd.findings.quorum import MOST_LINES
from h2scope.systems.etcd.observations import Roster, SeenMember, WatchCancelled, watched
from h2scope.systems.etcd.state import hex_id

# Longer than a member needs to hear of an election and apply its first entry.
CATCH_UP_SECONDS = 5.0
FRESH_SECONDS = 60.0
# Many watches of one client can be at one revision, but those are all cancelled at about the same time.
_STUCK_TRIES, _STUCK_SECONDS = 3, 10.0


def _watch_evidence(seen: WatchCancelled) -> list[str]:
    watch = "a new watch" if seen.watch_id < 0 else f"watch {seen.watch_id}"
    on_key = watched(seen.key, seen.prefix)
    began = f"it began at revision {seen.start_revision}, and " if seen.start_revision else ""
    gone = [f"{began}the history before revision {seen.compact_revision} is gone"] if seen.compact_revision else []
    return [f"{watch}{on_key} of stream {seen.place.stream} was cancelled: {seen.reason}", *gone]


# fmt: off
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
    "etcd cancelled or refused a watch inside a stream that stays open, most often because its revision was compacted. "
    "That is `info`, unless the client keeps asking for the same revision.",
    "The stream stays open and no gRPC error is raised, so a client that ignores `canceled` waits for ever. Mend what "
    "etcd names, and create the watch again.",
    when=Sign(WatchCancelled, lambda seen: not seen.compact_revision and seen.watch_id >= 0),
    summary="etcd cancelled a watch: {reason}.", evidence=_watch_evidence, confidence="certain")
COMPACTED = Cause("watch-compacted", WATCH_CANCELLED,
    "The changes in between are gone. The client must read the keys again and watch from that read's revision, as "
    "Kubernetes does by itself. Progress notifications keep a quiet watch's revision fresh for the next reconnect; a "
    "longer compaction interval gives slow clients more time.", severity="info",
    when=Sign(WatchCancelled, lambda seen: seen.compact_revision), evidence=_watch_evidence, confidence="certain",
    summary="etcd cancelled a watch because the revisions that it needed were compacted.", key="compacted")
STUCK_WATCH = Cause("watch-stuck-at-compacted", WATCH_CANCELLED,
    "That revision will never come back, so this client gets no changes. It must read the keys again, and watch from "
    "that read's revision.", confidence="certain", key="stuck")
ROWS = [
    Cause("watch-refused", WATCH_CANCELLED, when=Sign(WatchCancelled, lambda seen: seen.watch_id < 0),
        summary="etcd refused a watch: {reason}.", evidence=_watch_evidence, confidence="certain"),
]
# fmt: on


class Relists(Detector):
    """A client that lists again comes back with a later revision."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # By client, keys and revision: when it was first asked for in vain, and how often.
        self._tries: Recent[tuple[float, int]] = Recent(desk.limits.findings)

    @sees(WatchCancelled)
    def cancelled(self, seen: WatchCancelled) -> Iterator[Verdict]:
        if not (seen.compact_revision and seen.start_revision):
            return
        key = (seen.asker, seen.start_revision)
        since, tries = self._tries.get(key) or (seen.at, 0)
        self._tries.set(key, (since, tries + 1))
        if tries + 1 >= _STUCK_TRIES and seen.at - since >= _STUCK_SECONDS:
            summary = f"a client keeps watching from revision {seen.start_revision}, which was compacted"
            line = f"it has asked {tries + 1} times in {format_duration(seen.at - since)}"
            yield STUCK_WATCH.seen(summary, [line, *_watch_evidence(seen)])


class Terms(Detector):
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
            if pair := next((pair for pair in combinations(members.values(), 2) if alternate(*pair)), None):
                evidence = [f"member {hex_id(m.id)} answered for cluster {hex_id(m.cluster.id)}" for m in pair]
                summary, rule = "two different etcd clusters answer at one address", pair[0].rule or pair[1].rule
                yield TWO_CLUSTERS.seen(summary, evidence, key="clusters", listener=listener, rule=rule)


def alternate(one: SeenMember, other: SeenMember) -> bool:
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
