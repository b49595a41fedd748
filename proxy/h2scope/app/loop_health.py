"""Measures how long the event loop keeps traffic waiting."""

import math
import time
from collections.abc import Callable

import trio

from h2scope.diagnosis.stalls import SHORTEST_STALL
from h2scope.outputs.tally import Tally
from h2scope.state.observations import Stalled
from h2scope.state.scope import Scope

_TICK = 0.1
# Pauses of this length that take up half of that time are starvation, and so is each that follows on a stall.
_SHORTEST_PAUSE = 0.35
_STARVED_WITHIN = 3.0


class _Turns(trio.abc.Instrument):
    """In CPU time, so that a busy machine is not taken for a pause of ours. The lag shows that."""

    def __init__(self, tally: Tally) -> None:
        self._pauses = tally.pauses
        self._began = time.thread_time()

    def before_io_wait(self, timeout: float) -> None:
        began, self._began = self._began, time.thread_time()
        if self._began - began > self._pauses[-1]:
            self._pauses[-1] = self._began - began


class Pulse:
    """Notices that the whole process has stood still. It beats on a timer, and before anything is examined."""

    def __init__(self, scope: Scope, clock: Callable[[], float] = time.monotonic) -> None:
        self._scope = scope
        self._clock = clock
        self._beat_at = clock()
        # When each of the latest short pauses began, and how long it was.
        self._pauses: list[tuple[float, float]] = []
        self._stalled_at = -math.inf

    def beat(self) -> None:
        since, now = self._beat_at, self._clock()
        self._beat_at = now
        if now - since < _SHORTEST_PAUSE:
            return
        self._pauses = [*(pause for pause in self._pauses if now - pause[0] < _STARVED_WITHIN), (since, now - since)]
        lost = sum(seconds for _, seconds in self._pauses)
        if now - since >= SHORTEST_STALL:
            lost = now - since
        elif lost >= _STARVED_WITHIN / 2 or since - self._stalled_at < SHORTEST_STALL:
            since = self._pauses[0][0]
        else:
            return
        self._pauses, self._stalled_at = [], now
        self._scope.notices.insert(0, Stalled(since, len(self._scope.links), lost, at=now))


async def watch_loop(tally: Tally, pulse: Pulse) -> None:
    trio.lowlevel.add_instrument(_Turns(tally))
    while True:
        for _ in range(round(1 / _TICK)):
            due = trio.current_time() + _TICK
            await trio.sleep_until(due)
            tally.add_lag(max(0.0, trio.current_time() - due))
            pulse.beat()
        tally.pauses.append(0.0)
