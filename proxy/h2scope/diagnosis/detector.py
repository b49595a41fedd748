"""Detectors, for reasoning that needs memory; and the desk at which they work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from h2scope.diagnosis import pinning
from h2scope.diagnosis.cause import Cause, Outcome, Setting, Verdict
from h2scope.diagnosis.facts import PROBE_AGENT, ProbeFacts
from h2scope.diagnosis.measures import readings_of
from h2scope.diagnosis.rows import Rows
from h2scope.diagnosis.samples import Samples
from h2scope.diagnosis.store import FindingStore
from h2scope.state.observations import AboutCall, Ended, Failed, Makers, SeenLink, SeenListener
from h2scope.state.scope import Scope
from h2scope.wire import codes

# None passes the question on. A sequence, even an empty one, settles it.
Answer = Sequence[Outcome] | None
Hook = Callable[[Any], Iterable[Outcome] | None]
Method = TypeVar("Method", bound=Callable[..., object])
SomeDetector = TypeVar("SomeDetector", bound="Detector")


def _role(role: str, *subjects: type) -> Callable[[Method], Method]:
    def mark(method: Method) -> Method:
        setattr(method, role, subjects)
        return method

    return mark


# The method is asked in turn with the rows that stand alone, and the first answer wins.
explains = partial(_role, "explains")
# The method is shown every such observation, once it has been explained.
sees = partial(_role, "sees")


class Patience(NamedTuple):
    """For how many seconds a server may be down: on its own, and while other members of its cluster serve."""

    restart: float = 8.0
    member_down: float = 120.0


class Detector:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.findings = desk.findings

    def hooks(self, role: str, subject: type) -> Iterator[Hook]:
        for name, method in vars(type(self)).items():
            if issubclass(subject, getattr(method, role, ())):
                yield getattr(self, name)


def _is_probes(call: Ended) -> bool:
    """A connection has the user agent of its latest call, and a hop can put a probe among its clients' calls."""
    link = call.link
    is_own = call.id == link.last_stream_id or call.ending.status == codes.UNIMPLEMENTED
    return is_own and link.client.software == PROBE_AGENT


class Desk:
    """All that a detector may consult besides its observation. None of it is live state."""

    def __init__(self, scope: Scope, rows: Rows, may_probe: bool, patience: Patience | None = None) -> None:
        self.rows = rows
        self.may_probe = may_probe
        self.patience = patience or Patience()
        self.limits = scope.limits
        self.findings = FindingStore(scope, rows)
        self.samples = Samples(rows)
        # Each as it was last observed.
        self.listeners: dict[str, SeenListener] = {}
        # The latest probe of each.
        self.probes: dict[str | None, ProbeFacts] = {}
        self.proxy_variables = scope.proxy_variables
        self.now = 0.0
        # So many failures like the one in hand came just before it, and were counted without being asked about.
        self.spared = 0
        self._scope = scope
        self._detectors: dict[type, Detector] = {}
        self._hooks: dict[tuple[str, type], list[Hook]] = {}
        self._alone = [row for row in rows.causes if row.summary and not row.is_fallback]
        for row in rows.all:
            if isinstance(row, type):
                self.detector(row)

    def detector(self, kind: type[SomeDetector]) -> SomeDetector:
        if kind not in self._detectors:
            self._detectors[kind] = kind(self)
        return cast("SomeDetector", self._detectors[kind])

    def unix_time(self) -> float:
        return self.now + self._scope.clock_offset

    def ask(self, subject: object) -> Answer:
        """The first explanation of an observation, or of a question that a detector has made of one.

        Every other row that fits a failed call is its rival, unless it is certain.
        """
        answer = next(self.answers("explains", subject), None)
        if not (answer and isinstance(subject, Failed) and isinstance(lead := answer[0], Verdict)):
            return answer
        if lead.confidence == "certain" or lead.cause.is_fallback:
            return answer
        others = [
            row.tell(subject) for row in self._alone if row.kind is not lead.kind and self.rows.shows(row, subject)
        ]
        if not others:
            return answer
        own = lead.candidates or [lead.cause.as_rival(lead.summary)]
        return [replace(lead, candidates=[*own, *(one.cause.as_rival(one.summary) for one in others)]), *answer[1:]]

    def note_probe(self, listener: str | None, facts: ProbeFacts) -> None:
        self.probes[listener] = facts
        system = next((own.name for own in self.rows.products if type(facts.survey) is getattr(own, "survey", 0)), "")
        is_known = facts.survey is not None and facts.survey.identity is not None
        self.findings.lineup.note_upstream(listener, facts.target, Makers(hop=facts.product), system * is_known)

    def settings(self, link: SeenLink, subject: object, measures: Collection[str]) -> list[Setting]:
        """Those of the products that were found upstream, which could have done this."""
        return pinning.fitting(self.rows, self.findings.lineup.upstream(link.listener.name), subject, measures)

    def pin(self, verdict: Verdict, link: SeenLink, subject: object, bounds: pinning.Bounds) -> Verdict:
        """Names the setting behind a verdict about a timer or a limit, if there is a row for it."""
        if link.rule or (isinstance(subject, Ended) and subject.ending.rule):
            return verdict
        if verdict.cause.in_client:
            own = pinning.fitting(self.rows, self.findings.lineup.client(link.id), subject, bounds, in_client=True)
            return pinning.pinned(self.rows, verdict, own, bounds, are_found=True)
        found = self.settings(link, subject, bounds)
        # What ends up as a proxy's own reset or HTTP error was not the doing of the server behind it.
        settings = [own for own in found if self.rows.owners[own] in (link.product, link.makers.double)] or found
        suspects = set(link.makers.suspects) - self.findings.lineup.ruled_out(link.listener.name)
        suspected = [] if settings else pinning.fitting(self.rows, suspects, subject, bounds)
        double = self.findings.lineup.double(link.listener.name)
        are_found = bool(settings) and all(self.rows.owners[own] != double for own in settings)
        return pinning.pinned(self.rows, verdict, settings or suspected, bounds, are_found)

    def verdicts(self, subject: object) -> list[Verdict]:
        return [outcome for outcome in self.ask(subject) or () if isinstance(outcome, Verdict)]

    def answers(self, role: str, subject: object) -> Iterator[list[Outcome]]:
        """A bug in one hook costs only its own answer."""
        if isinstance(subject, Ended) and _is_probes(subject):
            return
        key = (role, type(subject))
        if key not in self._hooks:
            self._hooks[key] = list(self._find_hooks(*key))
        for hook in self._hooks[key]:
            try:
                if (outcomes := hook(subject)) is not None:
                    yield list(outcomes)
            except Exception as error:
                self._scope.internal_error(getattr(hook, "__qualname__", "a row"), error, self.now)

    def _find_hooks(self, role: str, subject: type) -> Iterator[Hook]:
        for row in self.rows.all:
            if isinstance(row, type):
                yield from self._detectors[row].hooks(role, subject)
            elif role == "explains" and isinstance(row, Cause) and row.when and row.summary:
                yield from [partial(self._try_row, row)] if issubclass(subject, row.when.sees) else []

    def _has_passed(self, link: SeenLink, readings: Mapping[str, float]) -> bool:
        """A call that went as far has succeeded, which rules a limit out."""
        name = link.listener.name
        return any(self.samples.furthest(name, measure, self.now) >= value for measure, value in readings.items())

    def _try_row(self, cause: Cause, subject: object) -> Answer:
        if not self.rows.shows(cause, subject):
            return None
        verdict, link = cause.tell(subject), getattr(subject, "link", None)
        if cause.measures and link is not None:
            known = readings_of(subject) if isinstance(subject, AboutCall) else getattr(subject, "readings", {})
            readings = {name: known[name] for name in cause.measures if name in known}
            # Each client has limits of its own.
            if verdict.confidence != "certain" and not cause.in_client and self._has_passed(link, readings):
                return None
            bounds = pinning.around(dict.fromkeys(cause.measures, -1.0) | readings)
            verdict = self.pin(verdict, link, subject, bounds)
        return [verdict]
