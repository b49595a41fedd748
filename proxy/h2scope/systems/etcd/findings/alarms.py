"""etcd's alarms. One holds for the whole cluster, so calls and probes on any of its listeners add to one finding."""

from collections.abc import Iterator

from h2scope.diagnosis.cause import Cause, Kind, Outcome, ProbeWish, Resolved, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.signs import said
from h2scope.state.observations import Tick
from h2scope.systems.etcd import api
from h2scope.systems.etcd.findings.seating import Seating
from h2scope.systems.etcd.survey import survey_of

# Deletes and transactions that only read go on under NOSPACE.
_REFUSED_UNDER_ANY = (api.KV + "Put", api.LEASE + "LeaseGrant")
_QUIET = 3.0


def _summary(server: str, name: str) -> str:
    return f"the etcd cluster behind {server} has the alarm {name}, and refuses writes"


def _alarm(name: str, advice: str, *texts: str) -> Cause:
    return Cause(
        f"etcd-alarm-{name.lower()}", ALARM, advice, when=said(*texts, f"ALARM {name}"), confidence="certain",
        summary=lambda call: _summary(call.link.listener.upstream, name), confirmed=True,
    )  # fmt: skip


# fmt: off
ALARM = Kind("etcd-alarm", "error",
    "etcd has an alarm, as a refused call or a probe shows. An alarm holds for the whole cluster until it is disarmed, "
    "and etcd refuses writes meanwhile. There is one finding for the cluster, on the listener that saw it first.",
    "`etcdctl alarm list` shows it. Mend its cause, then `etcdctl alarm disarm`.", confidence="certain", count=0)
NOSPACE = _alarm("NOSPACE",
    "etcd's NOSPACE alarm is on. Compact, defragment each member, then `etcdctl alarm disarm`; raise "
    "--quota-backend-bytes if the data is needed. --auto-compaction-retention keeps old revisions from filling it "
    "again.", "etcdserver: mvcc: database space exceeded", "etcdserver: no space")
CORRUPT = _alarm("CORRUPT",
    "etcd's CORRUPT alarm is on. `etcdctl alarm list` names the member whose data differs. Replace that member before "
    "`etcdctl alarm disarm`.", "etcdserver: corrupt cluster")
# fmt: on


def judge_alarms(facts: ProbeFacts) -> list[Verdict]:
    if not (alarms := survey_of(facts).alarms):
        return []
    # CORRUPT sorts first, and must win: the advice for NOSPACE would disarm it too.
    name = min(alarms)[0]
    cause = {"NOSPACE": NOSPACE, "CORRUPT": CORRUPT}.get(name, ALARM)
    evidence = [f"probe: {f'member {by} raised' if by else 'Status lists'} {alarm}" for alarm, by in alarms]
    evidence += [f"probe: /metrics: {own.detail}" for own in survey_of(facts).gauges() if own.name == "space"]
    return [cause.seen(_summary(facts.target, name), evidence, "certain", count=0)]


class Disarming(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._fellows = self.findings.shared[ALARM] = desk.detector(Seating).fellows

    @sees(Tick)
    def look(self, tick: Tick) -> Iterator[Outcome]:
        for name in self.desk.listeners:
            if (alarm := self.findings.standing(ALARM, name)) is None:
                continue
            done = [self.desk.listeners[own].successes.by_route for own in self._fellows.get(name, [name])]
            if any(routes.get(route, 0.0) > alarm.seen_at for routes in done for route in _REFUSED_UNDER_ANY):
                yield Resolved(ALARM, name)
            elif tick.at - alarm.seen_at >= _QUIET:
                yield ProbeWish(name, "is the alarm still on?", deep=True)
