"""Elections that come too often. Those that a restart or `etcdctl move-leader` asked for do not count."""

import math
from collections.abc import Iterator
from itertools import chain

from h2scope.diagnosis.cause import Cause, Kind, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.diagnosis.signs import said
from h2scope.diagnosis.store import Reviewed
from h2scope.state.observations import Concluded, Observation, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import counted, format_duration
from h2scope.systems.etcd import api, errors
from h2scope.systems.etcd.observations import TermChanged
from h2scope.systems.etcd.state import RECENT_TERMS, TermChange, hex_id

CHURN_ELECTIONS = 3
CHURN_SECONDS = 300.0
# The reason for an election can show this much before or after it.
_NEAR = 3.0
# A split vote takes a second term.
_TERMS_A_REASON = 2
# A member that stops more often than this is no planned restart.
_PLANNED_STOPS = 2
_MOVE_LEADER = api.MAINTENANCE + "MoveLeader"

# fmt: off
LEADER_CHURN = Kind("leader-churn", "warning",
    "etcd held three elections in five minutes. Those that follow a MoveLeader call, a lost quorum, or one of the "
    "first two stops of a member that has a listener are not counted. One orderly change of leader is at most `info`.",
    "Each election stops writes for a moment and gives every lease its whole TTL again. Unless members are being "
    "restarted on purpose, look for slow disks (etcd_disk_wal_fsync_duration_seconds), starved CPU, and loss or delay "
    "between the peers; --election-timeout should be at least ten times their round trip.")
LEADER_CHANGED = Cause("leader-changed", LEADER_CHURN,
    "One change of leader is normal, and a call that failed with `leader changed` can be retried.",
    when=said(errors.LEADER_CHANGED, errors.LEADER_FAILED), severity="info", confidence="certain", key="calls",
    summary="a call failed because etcd's leader changed",
    evidence=lambda call: [f"{call.method} ended with `{call.message}`"])
# fmt: on


class Elections(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # By cluster, the latest change that has yet to be judged, and since when one has waited.
        self._waiting: dict[int, tuple[TermChanged, float]] = {}
        self._stops: dict[str, list[float]] = {}
        self._moves: set[float] = set()
        # The cluster, start and end of each time without a quorum, in which any number of terms can pass.
        self._outages: Recent[tuple[int, float, float]] = Recent(RECENT_TERMS)

    def note_outage(self, cluster: int, since: float, until: float) -> None:
        self._outages.set(since, (cluster, since, until))

    @sees(TermChanged)
    def changed(self, seen: TermChanged) -> None:
        _, since = self._waiting.get(seen.cluster.id, (seen, seen.at))
        self._waiting[seen.cluster.id] = seen, since

    @sees(Reviewed)
    def note_reasons(self, seen: Reviewed) -> None:
        for name, listener in self.desk.listeners.items():
            down = self.findings.standing(UPSTREAM_DOWN, name)
            if down and down.since not in self._stops.get(name, ()):
                stops = [at for at in self._stops.get(name, ()) if down.since - at <= CHURN_SECONDS]
                self._stops[name] = [*stops, down.since][:_PLANNED_STOPS]
            self._moves.add(listener.successes.by_route.get(_MOVE_LEADER, -math.inf))
        self._moves = set(sorted(self._moves)[-RECENT_TERMS:])

    @sees(Tick, Concluded)
    def judge(self, seen: Observation) -> Iterator[Verdict]:
        for cluster, (change, since) in list(self._waiting.items()):
            if seen.at - since >= _NEAR or isinstance(seen, Concluded):
                del self._waiting[cluster]
                yield from self._churn(change)

    def _churn(self, seen: TermChanged) -> Iterator[Verdict]:
        start, name = seen.at - CHURN_SECONDS, hex_id(seen.cluster.id)
        changes = [change for change in seen.cluster.term_changes if change.at >= start]
        elections = asked_for = 0
        for change in changes:
            # After a long quiet, the terms that were skipped could be from any time.
            terms = change.term - change.previous if change.since >= start else 1
            elections += terms
            asked_for += min(terms, self._accounted_for(seen.cluster.id, change))
        if elections - asked_for >= CHURN_ELECTIONS:
            span = format_duration(seen.at - (changes[0].since if changes[0].since >= start else changes[0].at))
            steps = ", ".join(str(term) for term in (changes[0].previous, *(change.term for change in changes)))
            evidence = [f"the term of cluster {name} went {steps}; each step of one is an election"]
            if asked_for:
                evidence.append(f"stopped members or MoveLeader calls account for {counted(asked_for, 'election')}")
            summary = f"etcd held {elections} elections within {span}."
            where = {"listener": seen.listener, "rule": seen.place.rule}
            yield LEADER_CHURN.seen(summary, evidence, "certain", key=name, verbatim=True, **where)

    def _accounted_for(self, cluster: int, change: TermChange) -> int:
        first, last = change.since - _NEAR, change.at + _NEAR
        if any(own == cluster and since <= last and until >= first for own, since, until in self._outages.values()):
            return change.term - change.previous
        return _TERMS_A_REASON * sum(first <= at <= last for at in chain(self._moves, *self._stops.values()))
