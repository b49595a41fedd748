"""The fallback: failures that nothing more specific explains are gathered, and compared with what succeeds."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.calls.separators import by_contrast
from h2scope.diagnosis.calls.services import served_only_at_times, what_is_served
from h2scope.diagnosis.cause import Cause, Outcome, ProbeWish, Resolved, Verdict
from h2scope.diagnosis.contrast import Comparison, Separator, Traits, contrast
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.judge import judge_port
from h2scope.diagnosis.occurrences import Occurred, extended
from h2scope.diagnosis.outages import RESTART_TAKES
from h2scope.diagnosis.signs import ends
from h2scope.diagnosis.tls import PLAINTEXT_TO_TLS
from h2scope.events import Severity
from h2scope.state.observations import AboutCall, Concluded, Failed, Observation, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration, format_size
from h2scope.wire import codes

# Bad at first sight. The rest come with restarts, elections and expiring tokens, and matter only if they go on.
_GRAVE = (codes.RESOURCE_EXHAUSTED, codes.INTERNAL, codes.STATUS_NAMES.index("DATA_LOSS"))
_PASSING = (codes.UNAVAILABLE, codes.UNKNOWN, codes.DEADLINE_EXCEEDED, codes.UNSEEN)
_REPEATED = 3
_MOST_LISTED = 6
_COMPARED = 32
# Beyond that many failures, they are compared again only this often.
_COMPARED_EVERY = 0.5
# Answers that applications give in the normal course of things.
_ORDINARY = ends(
    "trailers",
    by="upstream",
    status=[
        "CANCELLED",
        "INVALID_ARGUMENT",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
    ],
)


@dataclass
class _Spell:
    """Failures of one sort in close succession. `causes` are the rows that describe the latest equally well."""

    since: float
    latest: Failed
    causes: list[Cause]
    count: int = 0
    failures: deque[Traits] = field(default_factory=lambda: deque(maxlen=_COMPARED))
    comparison: Comparison = field(default_factory=Comparison)
    compared_at: float = 0.0
    told: Verdict | None = None
    occurred: list[Occurred] = field(default_factory=list)
    # The limits on open calls that a failure has ruled out, by coming alone.
    ruled_out: set[str] = field(default_factory=set)

    def in_common(self) -> list[str]:
        if self.count < 2:
            return []
        ages = [one.age for one in self.failures if not math.isnan(one.age)]
        some = f"the latest {len(ages)} that were compared had " * (self.count > len(self.failures))
        traits = [f"{some}ages {format_duration(min(ages))} to {format_duration(max(ages))}"] if ages else []
        if len(self._all("connection")) == 1 and self.latest.link.crowd > 1:
            traits.append("all on one connection")
        elif len(clients := self._all("client")) == 1:
            traits.append(f"all from {min(clients)}")
        sizes = {int(one.readings.get("response-total", 0)) for one in self.failures}
        if len(sizes) == 1 and len(ages) == len(self.failures):
            size = min(sizes)
            traits.append(
                f"all after exactly {format_size(size)} of response" if size else "all before any response data"
            )
        if headers := frozenset.intersection(*(one.headers for one in self.failures)) - self.comparison.usual_headers:
            names = b", ".join(name[:40] for name in sorted(headers)[:_MOST_LISTED])
            traits.append(f"all with the metadata {names.decode('ascii', 'replace')}")
        methods, successes = self._all("method"), self.latest.link.listener.successes
        working = {route for route, at in successes.by_route.items() if at >= self.since}
        if working & methods:
            others = "other calls of it succeed"
        else:
            others = "other methods succeed" if working else "no call succeeded in that time"
        return [
            f"{self.count} in {format_duration(self.latest.at - self.since)}: {'; '.join(traits)}",
            f"failing: {', '.join(one or 'unknown methods' for one in sorted(methods)[:_MOST_LISTED])}; {others}",
        ]

    def _all(self, label: str) -> set[str]:
        return {one.labels[label] for one in self.failures}


class FailingCalls(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._spells: Recent[_Spell] = Recent(desk.limits.findings)

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        causes = self.desk.rows.closest(failing.FAILING_CALLS, call)
        cause, listener = causes[0], call.link.listener.name
        is_ordinary = _ORDINARY(call) or call.ending.status == codes.OK
        if (cause is failing.FAILING_CALLS and is_ordinary) or (cause is failing.DEADLINE and call.long_lived):
            return []
        key = (listener, failure_key(call, cause), call.ending.rule is None)
        spell = self._spells.get(key)
        if spell is None or call.at - spell.latest.at > failing.SAME_SPELL:
            spell = _Spell(call.at, call, causes)
        self._spells.set(key, spell)
        spell.latest, spell.causes, spell.count = call, causes, spell.count + 1 + self.desk.spared
        spell.occurred = extended(spell.occurred, [Occurred(call.at, call.link.id, call.id)])
        spell.ruled_out.update(name for name, n in (("streams", call.siblings), ("open-calls", call.crowd)) if n == 1)
        spell.failures.append(self.desk.samples.traits(call))
        if spell.count <= _COMPARED or call.at - spell.compared_at >= _COMPARED_EVERY:
            self._compare(spell)
        outcomes = list(self._tell(spell, self._weigh(spell), 1))
        if spell.count == 1 and call.ending.rule is None and cause in (failing.UNIMPLEMENTED, failing.UNSERVED):
            outcomes.append(ProbeWish(listener, f"{call.method} is not served; what is?"))
        return outcomes

    @sees(Tick, Concluded, Probed)
    def weigh_again(self, seen: Observation) -> Iterator[Outcome]:
        """Successes and probes that came after a failure are evidence about it too."""
        for spell in self._spells.values():
            call, told = spell.latest, spell.told
            listener = self.desk.listeners[call.link.listener.name]
            has_news = listener.successes.latest > spell.compared_at or seen.place.listener == listener.name
            if told is None or call.ending.rule or seen.at - call.at > failing.SAME_SPELL or not has_news:
                continue
            if self.findings.is_open(told.kind, listener.name, told.key):
                spell.latest = structs.replace(call, link=structs.replace(call.link, listener=listener))
                self._compare(spell)
                verdict = self._weigh(spell)
                if (verdict.cause, verdict.summary, verdict.candidates) != (told.cause, told.summary, told.candidates):
                    yield from self._tell(spell, replace(verdict, is_news=True, **call.place._asdict()), 0)

    def _compare(self, spell: _Spell) -> None:
        call, spell.compared_at = spell.latest, self.desk.now
        if call.ending.rule is None:
            comparison = contrast(spell.failures, self.desk.samples.successes(call.link.listener.name, self.desk.now))
            left = [one for one in comparison.separators if one.name not in spell.ruled_out]
            comparison = comparison._replace(separators=left)
            spell.comparison = comparison if comparison.alternate else self._with_other_listeners(spell, comparison)

    def _with_other_listeners(self, spell: _Spell, comparison: Comparison) -> Comparison:
        own, route = spell.latest.link.listener, spell.latest.route
        working = [
            other.upstream
            for other in self.desk.listeners.values()
            if other.upstream != own.upstream and other.successes.by_route.get(route, 0.0) > spell.since
        ]
        if not working or own.successes.by_route.get(route, 0.0) > spell.since:
            return comparison
        member = Separator("member", f"it fails only here, and succeeds at {', '.join(working[:_MOST_LISTED])}")
        return Comparison([member], False, spell.count >= _REPEATED, len(working))

    def _tell(self, spell: _Spell, verdict: Verdict, count: int) -> Iterator[Outcome]:
        before, spell.told = spell.told, verdict
        if before is not None and (before.kind, before.key) != (verdict.kind, verdict.key):
            yield replace(verdict, count=spell.count, occurred=spell.occurred)
            why = f"more evidence has come, and the same calls are now told as {verdict.kind.name}"
            yield Resolved(before.kind, spell.latest.link.listener.name, before.key, why)
        else:
            yield replace(verdict, count=count, revises=before is not None, occurred=spell.occurred[-1:])

    def _weigh(self, spell: _Spell) -> Verdict:
        call, cause, comparison = spell.latest, spell.causes[0], spell.comparison
        facts, rule = self.desk.probes.get(call.link.listener.name), call.ending.rule
        evidence, severity = [*spell.in_common(), *call.lines()], _severity(spell, call, cause)
        verdict = cause.seen(_summary(call, cause), evidence, key=failure_key(call, cause), severity=severity)
        verdict = replace(verdict, confidence="possible" if cause.rivals and not rule else "certain")
        if rule is not None:
            return verdict
        if len(spell.causes) > 1:
            rivals = [one.as_rival(one.meaning_of(call) or one.name.replace("-", " ")) for one in spell.causes]
            return replace(verdict, candidates=rivals)
        if cause is failing.UNIMPLEMENTED and call.route in call.link.listener.successes.by_route:
            if comparison.is_clear and comparison.separators:
                return by_contrast(self.desk, verdict, call, comparison)
            return served_only_at_times(verdict)
        if cause is failing.UNIMPLEMENTED and call.route != codes.UNKNOWN_METHOD:
            return what_is_served(verdict, call, facts)
        if cause is failing.UNSERVED and facts is not None and not call.link.listener.upstream_tls:
            port = judge_port(facts, False, "the client", call.link.server)
            if port is not None and port.kind is PLAINTEXT_TO_TLS:
                return replace(port, evidence=[*port.evidence, *evidence])
        if not (call.grpc or call.is_served):
            verdict = replace(verdict, disproof=partial(_is_served_now, call.route))
        if cause.is_fallback and cause is not failing.UNSERVED:
            return by_contrast(self.desk, verdict, call, comparison)
        apart = [one.words for one in comparison.separators if comparison.is_clear]
        return replace(verdict, evidence=[*apart, *evidence])


def failure_key(call: Failed, cause: Cause) -> str:
    return cause.name if cause is failing.DEADLINE else f"{call.ending.by} {call.ending} {cause.name}"


def _is_served_now(route: str, call: AboutCall) -> str | None:
    return f"{route} has since been served" if call.route == route and call.is_served else None


def _summary(call: Failed, cause: Cause) -> str:
    if cause is failing.DEADLINE:
        deed = "finish" if call.response.bytes else "answer"
        deadline = format_duration(call.timeout)
        return f"{call.link.server} did not {deed} {call.method} within the client's deadline of {deadline}"
    summary = f"{call.sender} ended {call.method} with {call.ending}" + (call.message and f' "{call.message[:120]}"')
    if cause is failing.RESET and call.ending.rule is None:
        return f"{summary}; the cause is open"
    return f"{summary}: {cause.meaning_of(call)}" if cause.means and call.ending.rule is None else summary


def _severity(spell: _Spell, call: Failed, cause: Cause) -> Severity:
    ending = call.ending
    if cause is failing.RESET and ending.by == "client" and call.long_lived and ending.rule is None:
        return "info"  # how a hop in front passes on the exit of a client that had a watch open
    if cause.severity and (ending.by != "client" or cause is not failing.RESET):
        return cause.severity
    if ending.by == "proxy" or (ending.how == "trailers" and ending.status in _GRAVE and not cause.passes):
        return "warning"
    is_login = failing.LOGIN in (cause, cause.parent)
    # A client that logs in again does so at once.
    is_stuck = is_login and call.link.listener.successes.by_route.get(call.route, 0.0) < spell.since
    if ending.status == codes.UNKNOWN and spell.comparison.alternate and spell.count >= _REPEATED:
        return "warning"  # the server is up in between, so this is no restart
    is_passing = ending.status in _PASSING or is_login or cause.passes
    may_pass = is_passing and call.at - spell.since < (1 if is_stuck else RESTART_TAKES)
    return "warning" if spell.count >= _REPEATED and not may_pass else "info"
