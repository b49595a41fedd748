"""Tells an upstream that is restarting from one that is down."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from h2scope.diagnosis.cause import Outcome, ProbeWish, Resolved, Verdict
from h2scope.diagnosis.detector import Desk, Patience
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.events import Severity
from h2scope.state.observations import SeenListener
from h2scope.state.units import format_duration

RESTART_TAKES = Patience().restart
# Longer than gRPC's longest pause between attempts to connect.
_FORGOTTEN_AFTER = 150.0
_FLAPPING = 5


@dataclass
class _Outage:
    listener: str
    verdict: Verdict
    since: float
    last_at: float
    over: bool = False
    # How many there have been in short succession.
    number: int = 1


class Outages:
    """`upstream-down` for each listener: `info` at first, an error once it is seen to last, resolved when it works.

    `worked_at` gives when the listener last did what `verdict` says that it cannot.
    """

    def __init__(self, desk: Desk, key: str, worked_at: Callable[[SeenListener, Verdict], float]) -> None:
        self._desk = desk
        self._key = key
        self._worked_at = worked_at
        self._outages: dict[str, _Outage] = {}

    def failed(self, listener: str, verdict: Verdict, now: float) -> Verdict:
        outage = self._outages.get(listener)
        if outage is None or now - outage.last_at > _FORGOTTEN_AFTER:
            outage = self._outages[listener] = _Outage(listener, verdict, now, now)
        elif outage.over or self._recovered(outage):
            outage.since, outage.over, outage.number = now, False, outage.number + 1
        outage.verdict, outage.last_at = replace(verdict, occurred=()), now
        return replace(self._graded(outage, verdict.count), occurred=verdict.occurred)

    def sweep(self, now: float) -> Iterator[Outcome]:
        ask_after = self._desk.patience.restart
        for outage in list(self._outages.values()):
            if outage.over or now - outage.last_at > _FORGOTTEN_AFTER:
                continue
            if self._recovered(outage):
                yield self._end(outage)
            elif now - outage.since >= ask_after and now - outage.last_at >= 1 and outage.verdict.rule is None:
                yield ProbeWish(outage.listener, "is the upstream still down?")

    def probed(self, listener: str, still_down: bool, now: float) -> Iterator[Outcome]:
        outage = self._outages.get(listener)
        if outage is None or outage.over or outage.verdict.rule is not None or now - outage.last_at > _FORGOTTEN_AFTER:
            return
        if still_down:
            outage.last_at = now
            yield self._graded(outage, 0)
        else:
            yield self._end(outage)

    def _recovered(self, outage: _Outage) -> bool:
        return self._worked_at(self._desk.listeners[outage.listener], outage.verdict) > outage.last_at

    def _end(self, outage: _Outage) -> Resolved:
        outage.over = True
        return Resolved(UPSTREAM_DOWN, outage.listener, self._key)

    def _graded(self, outage: _Outage, count: int) -> Verdict:
        lasted = outage.last_at - outage.since
        allowed = self._desk.patience.restart
        severity: Severity
        if lasted >= allowed:
            severity, line = "error", f"it has lasted {format_duration(lasted)}"
        elif outage.number >= _FLAPPING:
            severity, line = "warning", f"it has failed and recovered {outage.number} times in short succession"
        else:
            severity, line = "info", f"a restart looks the same; it is an error if it lasts {format_duration(allowed)}"
            line += ", unless other members of its cluster serve" * any(
                other.system and other.name != outage.listener for other in self._desk.listeners.values()
            )
        verdict = outage.verdict
        evidence = [*verdict.evidence, line]
        return replace(
            verdict, evidence=evidence, severity=severity, key=self._key, count=count, listener=outage.listener
        )
