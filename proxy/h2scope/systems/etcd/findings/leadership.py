"""etcd without a leader, in live traffic. `ServerHealth` follows the trouble from there, and sees it end."""

import math
from collections.abc import Iterator
from dataclasses import replace

from h2scope.diagnosis.cause import Cause, Outcome, ProbeWish
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.health import NO_LEADER, SHORTEST_WAIT, ServerHealth, Trouble
from h2scope.state.observations import Ended, Failed, Tick
from h2scope.state.units import format_duration
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import alarms, judge, quorum
from h2scope.systems.etcd.findings.membership import Membership
from h2scope.systems.etcd.survey import EtcdSurvey

ELECTION_SECONDS = 3.0

# fmt: off
ELECTING = Cause("etcd-election", judge.LEADERLESS,
    "An election takes a second or two, and clients retry. This becomes an error if it lasts.", severity="info",
    lasts=60)
# fmt: on


class Leadership(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._health, self._members = desk.detector(ServerHealth), desk.detector(Membership)
        self._health.disproved += [quorum.STALE_MEMBERS, alarms.ALARM]
        self._statuses_read_at = -math.inf

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        if call.message == errors.NO_LEADER:
            # etcd ends an open stream this way only after three election timeouts.
            lasting = call.ending.answered and call.age > ELECTION_SECONDS
            return self._leaderless(self._health.note_call(call), f"{call.method} ended with `{call.message}`", lasting)
        if call.detail.get("error_code") in (errors.V2_RAFT_INTERNAL, errors.V2_LEADER_ELECTION):
            seen = f"{call.method} got {call.ending} after {format_duration(call.age)}: {call.message}"
            return self._leaderless(self._health.note_call(call), seen, True, "cannot reach a quorum")
        return self._health.count_in(self._health.note_call(call)) if _timed_out(call) else None

    @sees(Ended)
    def suspect(self, call: Ended) -> Iterator[Outcome]:
        unhealthy = call.message.startswith("health false")
        if (unhealthy or _timed_out(call)) and not call.ending.rule:
            yield ProbeWish(
                call.link.listener.name, "/health failed" if unhealthy else "a call timed out in etcd", True
            )

    @sees(Tick)
    def read_statuses(self, tick: Tick) -> Iterator[Outcome]:
        since, self._statuses_read_at = self._statuses_read_at, tick.at
        for listener, member in self._members.roster.by_listener.items():
            if member.status_term and member.status_at > since and not member.leader:
                seen = f"Status of member {member.name} names no leader in term {member.term}"
                yield from self._leaderless(self._health.note(listener, member.rule, member.status_at), seen, False)

    @explains(ProbeFacts)
    def probed(self, facts: ProbeFacts) -> Answer:
        return judge.judge_etcd(facts, self._members.presences()) if isinstance(facts.survey, EtcdSurvey) else None

    def _leaderless(self, trouble: Trouble, seen: str, lasting: bool, state: str = "has no leader") -> list[Outcome]:
        trouble.admitted_at = trouble.admitted_at or trouble.latest
        outcomes, upstream = trouble.wish(f"etcd said that it {state}"), self.desk.listeners[trouble.listener].upstream
        summary = f"the etcd member behind {upstream} {state}"
        if lasting or trouble.rule or trouble.latest - trouble.admitted_at > ELECTION_SECONDS:
            if not (self.desk.may_probe or trouble.rule):
                stale = quorum.without_leader(self._members.seats(trouble.listener))
                outcomes += [replace(stale, listener=trouble.listener)] if stale else []
            return [*outcomes, trouble.conclude(judge.LEADERLESS.seen(summary, [seen]))]
        if trouble.verdict is not None and trouble.verdict.kind is NO_LEADER:
            return [*outcomes, replace(trouble.verdict, count=1)]
        return [*outcomes, trouble.conclude(ELECTING.seen(f"{summary} at the moment", [seen]))]


def _timed_out(call: Ended) -> bool:
    """A lock that is still taken at the caller's deadline ends with the same words."""
    ran_out = call.message.endswith(errors.DEADLINE) and not call.long_lived
    return call.age >= SHORTEST_WAIT and (ran_out or call.message.startswith(errors.TIMED_OUT))
