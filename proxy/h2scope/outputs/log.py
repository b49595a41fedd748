"""The event log: the same events to every sink, and an account of what a sink could not take."""

import time
from collections.abc import Collection

from h2scope import events
from h2scope.connection.routine import is_routine
from h2scope.events import Event, Finding, LogDropped
from h2scope.outputs.screen import Printout, Screen
from h2scope.outputs.sink import FAILURE, GOAWAY, NEWS, RESET, ROUTINE, Sink
from h2scope.state.scope import Scope

_FAILURE_REPORT_INTERVAL = 10.0
# Those that traffic can cause in bulk. Findings, and what the proxy says of itself, outrank them all.
_RANKS: dict[type[Event], int] = {
    events.RstStream: RESET,
    **dict.fromkeys((events.Call, events.ConnectionClose, events.Fault, events.Lease, events.Watch), FAILURE),
    **dict.fromkeys((events.Limit, events.InspectionLost, events.PacketsLost), RESET),
}


def json_line(event: Event) -> bytes:
    return events.encode(event) + b"\n"


def _rank_of(event: Event) -> int:
    if isinstance(event, events.Goaway):
        return GOAWAY
    return ROUTINE if is_routine(event) else _RANKS.get(type(event), NEWS)


def _show(sink: Sink, printouts: list[Printout], rank: int = FAILURE) -> None:
    has_room = bool(printouts) and sink.make_room(rank)
    for text, count in printouts:
        sink.put(text, count, rank) if has_room else sink.refuse(rank, count)


class EventLog:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # A sink without a screen gets JSON.
        self._sinks: dict[Sink, Screen | None] = {}
        # For each failing sink: the losses that the others have been told of, and when.
        self._told_others: dict[Sink, tuple[int, float]] = {}
        self._deleted: dict[str, int] = {}

    def add(self, sink: Sink, screen: Screen | None = None) -> None:
        self._sinks[sink] = screen

    def dropped(self) -> dict[str, int]:
        return {sink.name: sink.dropped + self._deleted.get(sink.name, 0) for sink in self._sinks}

    def tell_of_deletion(self, name: str, lines: int, now: float) -> None:
        self._deleted[name] = self._deleted.get(name, 0) + lines
        why = "the log file was deleted, and has been made again"
        self._scope.emit(LogDropped(sink=name, count=lines, error=why), now)

    def write(self, event: Event, now: float) -> None:
        line, rank = None, _rank_of(event)
        for sink, screen in self._sinks.items():
            if sink.can_report() and sink.error is None:
                self._confess(sink, now)
            if screen is not None:
                # It is shown every event, room or not, so that it knows which findings are open.
                _show(sink, screen.take(event, now), rank)
            elif sink.make_room(rank):
                line = line or json_line(event)
                sink.put(line, 1, rank)
            else:
                sink.refuse(rank)

    def is_worth_waiting_for(self, now: float) -> bool:
        """Whether a healthy sink is behind, so that further events had better wait where they are."""
        return True in [sink.is_worth_waiting_for(now) for sink in self._sinks]

    def refresh_screens(self, now: float, findings: Collection[Finding]) -> None:
        """About once a second. A terminal that is stuck keeps its counts until it moves again."""
        for sink, screen in self._sinks.items():
            if screen is not None and sink.has_room():
                _show(sink, [*screen.counts(now), *screen.reminders(now, findings)])

    def report_losses(self, now: float) -> None:
        """About once a second, so that a loss is told even if no event follows it."""
        for sink in self._sinks:
            if sink.can_report():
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
            elif sink.has_unreported():
                self._confess(sink, now)
        self._wait(flushed, patience)
        for sink in self._sinks:
            sink.stop()

    def _confess(self, sink: Sink, now: float) -> None:
        lost = sink.unreported
        event = LogDropped(sink=sink.name, count=lost.events, routine=lost.routine)
        self._scope.stamp(event, now)
        sink.put(self._format(sink, event), events=0, reports=lost)

    def _tell_others(self, sink: Sink, lost: int, why: str, now: float) -> None:
        told, _ = self._told_others.get(sink, (0, 0.0))
        if lost <= told:
            return
        self._told_others[sink] = (lost, now)
        event = LogDropped(sink=sink.name, count=lost - told, error=why)
        self._scope.stamp(event, now)
        for other in self._sinks:
            if other is not sink and other.error is None and other.make_room(NEWS):
                other.put(self._format(other, event))

    def _format(self, sink: Sink, event: Event) -> bytes:
        screen = self._sinks[sink]
        return screen.format(event) if screen else json_line(event)

    def _wait(self, sinks: Collection[Sink], patience: float) -> None:
        deadline = time.monotonic() + patience
        while not all(sink.idle() for sink in sinks) and time.monotonic() < deadline:
            time.sleep(0.005)
