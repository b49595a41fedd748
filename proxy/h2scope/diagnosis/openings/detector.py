"""Puts each failed connection to the explanations, and has a probe run where one of them asks for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from h2scope.diagnosis.cause import Kind, Outcome, ProbeWish, Verdict
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed, ProbeFacts
from h2scope.diagnosis.occurrences import Occurred, extended
from h2scope.diagnosis.openings import passthrough, protocols, terminated, tunnels
from h2scope.diagnosis.openings.case import PROMPT, Case, never_opened
from h2scope.diagnosis.openings.spares import SpareDials
from h2scope.diagnosis.outages import Outages
from h2scope.diagnosis.reaching import (
    CLOSES_MUTELY,
    LOOP,
    NO_SUCH_NAME,
    OUT_OF_DESCRIPTORS,
    SIDECAR_DOWN,
    UPSTREAM_DOWN,
)
from h2scope.state.observations import (
    LEADS_BACK,
    AboutLink,
    Closed,
    Concluded,
    Failed,
    Observation,
    SeenLink,
    SeenListener,
    StillOpen,
    Succeeded,
    Tick,
)
from h2scope.state.recent import Recent

_EXPLANATIONS: list[Callable[[Case], Verdict | None]] = [
    tunnels.explain_connect,
    terminated.explain_client_leg,
    terminated.explain_double_tls,
    terminated.explain_upstream_leg,
    protocols.explain_proxy_header,
    lambda case: next(iter(case.desk.verdicts(case)), None),  # the systems' own
    passthrough.explain_passthrough,
    protocols.explain_wrong_answer,
    protocols.explain_mute_close,
]
# A probe's facts explain a new kind of failure only while fresh, and more of the same for longer.
_FRESH = 1.0
_REFRESHED_AFTER = 30.0
_STALE = 150.0
_LONGEST_WAIT = 10.0
_DNS_WORDS = ("name or service", "name resolution", "nodename", "no address associated", "resolv")

# What a failure looked like before any probe: the client's protocol, and the kind and key that it would then get.
_Symptom = tuple[str, Kind | None, str]


@dataclass
class _Held:
    link: SeenLink
    since: float
    count: int = 1
    occurred: list[Occurred] = field(default_factory=list)


@dataclass
class _Port:
    """What is known of one listener's upstream."""

    facts: ProbeFacts | None = None
    probed_at: float = -math.inf
    explained: set[_Symptom] = field(default_factory=set)
    held: dict[_Symptom, _Held] = field(default_factory=dict)
    answered_at: dict[str, float] = field(default_factory=dict)


class Openings(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._ports: dict[str, _Port] = defaultdict(_Port)
        self._outages = Outages(desk, "", self._worked_at)
        self._spares = SpareDials(desk.limits.findings)
        # Open connections that have been judged already, because the client lingers.
        self._judged: Recent[bool] = Recent(desk.limits.connections)

    @explains(Failed)
    def never_opened(self, call: Failed) -> Answer:
        return [] if never_opened(call.link) or tunnels.asked_in_vain(call.link) else None

    @explains(Closed)
    def closed(self, seen: Closed) -> Answer:
        link = seen.link
        if self._judged.get(link.id):
            return []
        if not link.connected and link.closed_how == "error" and link.closed_by != "client":
            self._ports[link.listener.name].facts = None  # it may come back with other settings
            return self._graded(link, _dial_failure(link), seen.at)
        self._note_answer(link)
        return self._examine(link, seen.at) or None

    @sees(StillOpen, Closed)
    def got_through(self, seen: AboutLink) -> Iterator[Outcome]:
        return self._spares.note(seen.link)

    @sees(Succeeded)
    def served(self, call: Succeeded) -> list[Outcome]:
        """A connection can be turned away before any round has seen the ones that work."""
        self._note_answer(call.link)
        return []

    @sees(StillOpen)
    def lingers(self, seen: StillOpen) -> list[Outcome]:
        link = seen.link
        if seen.at - link.upstream.first_byte_at < PROMPT:
            self._note_answer(link)
        if link.upstream.closed is None or self._judged.get(link.id):
            return []
        self._judged.set(link.id, True)
        return self._examine(link, seen.at)

    @sees(Tick, Concluded)
    def stop_waiting(self, seen: Observation) -> Iterator[Outcome]:
        patience = _LONGEST_WAIT if isinstance(seen, Tick) else 0
        for port in list(self._ports.values()):
            for symptom in [symptom for symptom, held in port.held.items() if seen.at - held.since >= patience]:
                yield from self._release(port, symptom, seen.at)
        yield from self._spares.release(seen.at, is_last=not patience)
        yield from self._outages.sweep(seen.at) if patience else ()

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Outcome]:
        if seen.wish.deep:
            return
        port, facts, now = self._ports[seen.wish.listener], seen.facts, seen.at
        port.facts, port.probed_at = facts, now
        yield from self._outages.probed(seen.wish.listener, not facts.connected or facts.closes_on_everything, now)
        for symptom in list(port.held):
            yield from self._release(port, symptom, now)
        if not facts.connected:
            port.facts = None

    def _examine(self, link: SeenLink, now: float) -> list[Outcome]:
        if link.rule is not None and link.closed_by == "proxy":
            return []
        port = self._ports[link.listener.name]
        case, verdict = self._explain(link, None, now)
        if not case.wants_probe or not self.desk.may_probe:
            return self._graded(link, verdict, now)
        symptom = (link.protocol, verdict.kind, verdict.key) if verdict else (link.protocol, None, "")
        wish = ProbeWish(link.listener.name, f"connection {link.id} failed as it opened")
        age = now - port.probed_at
        if port.facts is not None and age < (_STALE if symptom in port.explained else _FRESH):
            port.explained.add(symptom)
            _, verdict = self._explain(link, port.facts, now)
            outcomes = self._graded(link, verdict, now)
            doubtful = verdict is None or verdict.confidence == "possible"
            return [*outcomes, wish] if doubtful or age > _REFRESHED_AFTER else outcomes
        held = port.held.setdefault(symptom, _Held(link, now, 0))
        held.link, held.count = link, held.count + 1
        held.occurred = extended(held.occurred, [Occurred(now, link.id)])
        return [wish]

    def _release(self, port: _Port, symptom: _Symptom, now: float) -> Iterator[Outcome]:
        held = port.held.pop(symptom)
        _, verdict = self._explain(held.link, port.facts if now - port.probed_at < _STALE else None, now)
        port.explained.add(symptom)
        if verdict is not None:
            yield from self._graded(held.link, replace(verdict, count=held.count, occurred=held.occurred), now)

    def _explain(self, link: SeenLink, facts: ProbeFacts | None, now: float) -> tuple[Case, Verdict | None]:
        answered = {name for name, at in self._ports[link.listener.name].answered_at.items() if now - at < 86_400}
        case = Case(link, self.desk, facts, answered)
        return case, next(filter(None, (explain(case) for explain in _EXPLANATIONS)), None)

    def _graded(self, link: SeenLink, verdict: Verdict | None, now: float) -> list[Outcome]:
        if verdict is None:
            return []
        verdict = replace(verdict, listener=link.listener.name, conn=link.id, rule=link.rule)
        if verdict.kind is UPSTREAM_DOWN:
            return [self._outages.failed(link.listener.name, verdict, now)]
        return [*self._spares.weigh(link, verdict, now)]

    def _note_answer(self, link: SeenLink) -> None:
        if link.upstream.bytes and link.client.speaks in ("opaque", link.upstream.speaks):
            answered_at = self._ports[link.listener.name].answered_at
            at = link.upstream.last_byte_at if link.joined_late else link.upstream.first_byte_at
            answered_at[link.protocol] = max(at, answered_at.get(link.protocol, 0.0))

    def _worked_at(self, listener: SeenListener, verdict: Verdict) -> float:
        if verdict.cause is not CLOSES_MUTELY:
            return listener.last_connected_at
        return max(listener.successes.latest, *self._ports[listener.name].answered_at.values(), 0.0)


def _dial_failure(link: SeenLink) -> Verdict:
    error, server = link.error or "no reason given", link.server
    evidence = [f"connecting failed: {error}", link.client_line]
    if link.closed_by == "proxy" and error.endswith(LEADS_BACK):
        return LOOP.seen(f"the upstream {link.listener.upstream} is this proxy itself", evidence, "certain")
    if link.closed_by == "proxy":
        summary = "h2scope has run out of file descriptors or local ports, and cannot dial the upstream"
        return OUT_OF_DESCRIPTORS.seen(summary, evidence, "certain")
    if any(words in error.lower() for words in _DNS_WORDS):
        return NO_SUCH_NAME.seen(f"the name of {server} does not resolve", evidence, "certain")
    cause = SIDECAR_DOWN if link.listener.sidecar else UPSTREAM_DOWN
    return cause.seen(f"{server} accepts no connection", evidence, "certain")
