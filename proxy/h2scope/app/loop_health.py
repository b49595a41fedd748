"""Measures how long the event loop keeps traffic waiting."""

import time

import trio

from h2scope.outputs.tally import Tally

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


async def watch_loop(tally: Tally) -> None:
    trio.lowlevel.add_instrument(_Turns(tally))
    while True:
        for _ in range(round(1 / _TICK)):
            due = trio.current_time() + _TICK
            await trio.sleep_until(due)
            tally.add_lag(max(0.0, trio.current_time() - due))
        tally.pauses.append(0.0)
