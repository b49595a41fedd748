"""Detectors, for reasoning that needs memory; and the desk at which they work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from h2scope.diagnosis.cause import Cause, Outcome, Verdict
from h2scope.diagnosis.rows import Rows
from h2scope.diagnosis.store import FindingStore
from h2scope.state.observations import SeenListener
from h2scope.state.scope import Scope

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


class Detector:
    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        self.findings = desk.findings

    def hooks(self, role: str, subject: type) -> Iterator[Hook]:
        for name, method in vars(type(self)).items():
            if issubclass(subject, getattr(method, role, ())):
                yield getattr(self, name)


class Desk:
    """All that a detector may consult besides its observation. None of it is live state."""

    def __init__(self, scope: Scope, rows: Rows, may_probe: bool) -> None:
        self.rows = rows
        self.may_probe = may_probe
        self.limits = scope.limits
        self.findings = FindingStore(scope, rows)
        # Each as it was last observed.
        self.listeners: dict[str, SeenListener] = {}
        self.now = 0.0
        self._scope = scope
        self._detectors: dict[type, Detector] = {}
        self._hooks: dict[tuple[str, type], list[Hook]] = {}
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
        """The first explanation of an observation, or of a question that a detector has made of one."""
        return next(self.answers("explains", subject), None)

    def verdicts(self, subject: object) -> list[Verdict]:
        return [outcome for outcome in self.ask(subject) or () if isinstance(outcome, Verdict)]

    def answers(self, role: str, subject: object) -> Iterator[list[Outcome]]:
        """A bug in one hook costs only its own answer."""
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

    def _try_row(self, cause: Cause, subject: object) -> Answer:
        return [cause.tell(subject)] if self.rows.shows(cause, subject) else None
