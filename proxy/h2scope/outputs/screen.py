"""Chooses what a terminal shows of a running proxy, so that it stays readable at any volume."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from h2scope import events
from h2scope.connection.routine import is_routine
from h2scope.diagnosis.store import weight
from h2scope.outputs.folds import Repeats, RoutineLines
from h2scope.outputs.phrases import Phrase, phrase_of
from h2scope.outputs.terminal import Terminal

# These are rare, or are paced by whatever makes them, and each has words of its own.
_NEVER_FOLDED = (events.Ready, events.Stopped, events.Finding, events.Rules, events.Certificates, events.Leader)
_MOST_RECALLED = 3


class Printout(NamedTuple):
    text: bytes
    # How many events are lost if it cannot be written.
    events: int


@dataclass
class _OnScreen:
    finding: events.Finding
    row: int


class Screen:
    def __init__(self, terminal: Terminal, height: int, quiet: bool, timestamp: Callable[[float], str]) -> None:
        self._terminal = terminal
        self._height = max(10, height)
        self._quiet = quiet
        self._timestamp = timestamp
        self._repeats = Repeats()
        self._routine = RoutineLines()
        self._open: dict[str, _OnScreen] = {}
        self._has_trouble = False
        self._rows = 0

    def format(self, event: events.Event) -> bytes:
        return self._print(self._terminal.render(event), 1).text

    def take(self, event: events.Event, now: float) -> list[Printout]:
        if isinstance(event, events.Load):  # `h2scope top` shows it better
            return []
        if is_routine(event):
            if self._quiet or self._routine.absorb(event, phrase_of(event), now, hushed=self._has_trouble):
                return []
        elif not isinstance(event, _NEVER_FOLDED) and self._repeats.absorb(event, phrase_of(event), now):
            return []
        if isinstance(event, events.Finding):
            self._note(event)
        before = self.counts(now, at_once=True) if isinstance(event, events.Stopped) else []
        return [*before, Printout(self.format(event), 1)]

    def counts(self, now: float, at_once: bool = False) -> list[Printout]:
        """The lines of the repeats that are due."""
        due, time = [*self._routine.due(now, at_once), *self._repeats.due(now, at_once)], self._timestamp(now)
        return [
            self._print(self._terminal.line(time, f"{count.number} more", count.listener, count.phrase), count.number)
            for count in due
        ]

    def reminders(self, now: float, findings: Iterable[events.Finding]) -> list[Printout]:
        """A line for each of the gravest open findings that has left the top of the screen.

        `findings` are the store's, which forgets one without an event when it has too many.
        """
        kept = {finding.id for finding in findings}
        self._open = {name: shown for name, shown in self._open.items() if name in kept}
        self._has_trouble = any(shown.finding.severity != "info" for shown in self._open.values())
        lines = []
        for shown in sorted(self._open.values(), key=lambda own: weight(own.finding), reverse=True)[:_MOST_RECALLED]:
            if self._rows - shown.row >= self._height:
                finding, shown.row = shown.finding, self._rows
                phrase = Phrase("finding", finding.severity, f"still open: {finding.summary}", "", finding.kind)
                lines.append(self._print(self._terminal.line(self._timestamp(now), "", finding.listener, phrase), 0))
        return lines

    def _note(self, finding: events.Finding) -> None:
        self._open.pop(finding.id, None)
        if finding.state == "open":
            self._open[finding.id] = _OnScreen(finding, self._rows)
            self._has_trouble |= finding.severity != "info"

    def _print(self, text: str, count: int) -> Printout:
        self._rows += self._terminal.rows_of(text)
        return Printout((text + "\n").encode("utf-8", "backslashreplace"), count)
