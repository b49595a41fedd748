"""What the faults on one connection act through: its gates, its editor, and their own timers."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Literal

from h2scope.connection.edit.editor import Editor
from h2scope.connection.edit.holds import NEVER, Pause
from h2scope.connection.edit.items import Step
from h2scope.connection.gate import Gate
from h2scope.connection.http1 import Http1Session
from h2scope.connection.interpreter import Interpreter
from h2scope.events import Side
from h2scope.state.link import Link


class Controls:
    def __init__(
        self, interpreter: Interpreter, link: Link, gates: dict[Side, Gate], clock: Callable[[], float]
    ) -> None:
        self.scope = interpreter.scope
        self._classify = interpreter.classify
        self.link = link
        self.gates = gates
        self.clock = clock
        self.editor: Editor | None = None
        self.http1: Http1Session | None = None
        self.closing: Literal["fin", "reset"] | None = None
        self.has_acted = False
        self.prepended = b""
        self._timers: list[tuple[float, int, Pause | None, Callable[[], None]]] = []
        self._timer_order = count()

    def is_open(self, stream_id: int) -> bool:
        """Whether a fault can still reach the call. Its ending may be on the way to the client."""
        return stream_id in self.link.streams and not (self.editor and self.editor.down.receipts.has_ended(stream_id))

    def run(self, steps: list[Step]) -> None:
        """Outside any lane: the steps up to the first pause now, and the rest after it."""
        for index, step in enumerate(steps):
            if step.pause is not None and step.pause.holds(self.clock()):
                self.later(step.pause.until, partial(self.run, steps[index + 1 :]), step.pause)
                return
            if step.action is not None:
                step.action()

    def later(self, when: float, action: Callable[[], None], pause: Pause | None = None) -> None:
        heapq.heappush(self._timers, (when, next(self._timer_order), pause, action))

    def run_timers(self, rules_changed: bool) -> None:
        now = self.clock()
        if rules_changed:
            self._timers = sorted(
                (now if pause and not pause.holds(now) else when, order, pause, action)
                for when, order, pause, action in self._timers
            )
        while self._timers and self._timers[0][0] <= now and self.closing is None:
            heapq.heappop(self._timers)[3]()

    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def close(self, how: Literal["fin", "reset"]) -> None:
        def shut() -> None:
            self.closing = self.closing or how
            for gate in self.gates.values():
                gate.shut()

        # A GOAWAY that waits for the upstream's first SETTINGS has to get out first.
        self.editor.down.when_open(shut) if self.editor and self.editor.down.waiting else shut()

    def note_prepended(self) -> None:
        """Detectors are to see the opening as the upstream did."""
        link = self.link
        if self.prepended and link.client.speaks:
            opening = self._classify(self.prepended + link.client.opening)
            if opening is not None and opening.prefixes:
                link.prefixes = opening.prefixes

    def dispose(self) -> None:
        self._timers = []
        self.http1 = None
