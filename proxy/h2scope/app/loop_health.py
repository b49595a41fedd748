"""Measures how long the event loop keeps traffic waiting."""

import time

import trio

from h2scope.diagnosis.stalls import SHORTEST_STALL
from h2scope.outputs.tally import Tally
from h2scope.state.observations import Stalled
from h2scope.state.scope import Scope

_TICK = 0.1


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

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._beat_at = time.monotonic()

    def beat(self) -> None:
        since, self._beat_at = self._beat_at, time.monotonic()
        if self._beat_at - since >= SHORTEST_STALL + _TICK:
            self._scope.notices.insert(0, Stalled(since, len(self._scope.links), at=self._beat_at))


async def watch_loop(tally: Tally, pulse: Pulse) -> None:
    trio.lowlevel.add_instrument(_Turns(tally))
    while True:
        for _ in range(round(1 / _TICK)):
            due = trio.current_time() + _TICK
            await trio.sleep_until(due)
            tally.add_lag(max(0.0, trio.current_time() - due))
            pulse.beat()
        tally.pauses.append(0.0)
