"""The event log: the same events to every sink, and an account of what a sink could not take."""

import time
from collections.abc import Collection

from h2scope import events
from h2scope.events import Event, Finding, LogDropped
from h2scope.outputs.screen import Printout, Screen
from h2scope.outputs.sink import Sink
from h2scope.state.scope import Scope

_FAILURE_REPORT_INTERVAL = 10.0


def json_line(event: Event) -> bytes:
    return events.encode(event) + b"\n"


def _show(sink: Sink, printouts: list[Printout]) -> None:
    has_room = sink.has_room()
    for text, count in printouts:
        sink.put(text, count) if has_room else sink.refuse(count)


class EventLog:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # A sink without a screen gets JSON.
        self._sinks: dict[Sink, Screen | None] = {}
        # For each failing sink: the losses that the others have been told of, and when.
        self._told_others: dict[Sink, tuple[int, float]] = {}

    def add(self, sink: Sink, screen: Screen | None = None) -> None:
        self._sinks[sink] = screen

    def dropped(self) -> dict[str, int]:
        return {sink.name: sink.dropped for sink in self._sinks}

    def write(self, event: Event, now: float) -> None:
        line = None
        for sink, screen in self._sinks.items():
            has_room = sink.has_room()
            if has_room and sink.unreported and sink.error is None:
                self._confess(sink, now)
            if screen is not None:
                # It is shown every event, room or not, so that it knows which findings are open.
                _show(sink, screen.take(event, now))
            elif has_room:
                line = line or json_line(event)
                sink.put(line)
            else:
                sink.refuse()

    def refresh_screens(self, now: float, findings: Collection[Finding]) -> None:
        """About once a second. A terminal that is stuck keeps its counts until it moves again."""
        for sink, screen in self._sinks.items():
            if screen is not None and sink.has_room():
                _show(sink, [*screen.counts(now), *screen.reminders(now, findings)])

    def report_losses(self, now: float) -> None:
        """About once a second, so that a loss is told even if no event follows it."""
        for sink in self._sinks:
            if sink.unreported and sink.has_room():
                self._confess(sink, now)
            _, told_at = self._told_others.get(sink, (0, -_FAILURE_REPORT_INTERVAL))
            if sink.error is not None and now - told_at >= _FAILURE_REPORT_INTERVAL:
                self._tell_others(sink, sink.dropped, sink.error, now)

    def close(self, now: float, patience: float) -> None:
        """Blocks while the sinks flush. What a stuck one still holds is lost, and the others are told."""
        for sink, screen in self._sinks.items():
            _show(sink, screen.counts(now, at_once=True) if screen else [])
        self.report_losses(now)
        self._wait(self._sinks, patience)
        flushed = [sink for sink in self._sinks if sink.idle()]
        for sink in self._sinks:
            if sink.error is not None:
                self._tell_others(sink, sink.dropped, sink.error, now)
            elif sink not in flushed:
                self._tell_others(sink, sink.dropped + sink.unwritten, "nobody is reading it", now)
            elif sink.unreported:
                self._confess(sink, now)
        self._wait(flushed, patience)
        for sink in self._sinks:
            sink.stop()

    def _confess(self, sink: Sink, now: float) -> None:
        event = LogDropped(sink=sink.name, count=sink.unreported)
        self._scope.stamp(event, now)
        sink.put(self._format(sink, event), events=0, reports=event.count)

    def _tell_others(self, sink: Sink, lost: int, why: str, now: float) -> None:
        told, _ = self._told_others.get(sink, (0, 0.0))
        if lost <= told:
            return
        self._told_others[sink] = (lost, now)
        event = LogDropped(sink=sink.name, count=lost - told, error=why)
        self._scope.stamp(event, now)
        for other in self._sinks:
            if other is not sink and other.error is None and other.has_room():
                other.put(self._format(other, event))

    def _format(self, sink: Sink, event: Event) -> bytes:
        screen = self._sinks[sink]
        return screen.format(event) if screen else json_line(event)

    def _wait(self, sinks: Collection[Sink], patience: float) -> None:
        deadline = time.monotonic() + patience
        while not all(sink.idle() for sink in sinks) and time.monotonic() < deadline:
            time.sleep(0.005)
