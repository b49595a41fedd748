"""Measures how long the event loop keeps traffic waiting."""

import math
import time
from collections.abc import Callable
from typing import Final, cast

import trio

from h2scope.diagnosis.stalls import SHORTEST_STALL
from h2scope.outputs.tally import Tally
from h2scope.relay.pump import Pump
from h2scope.state.load import QUICK
from h2scope.state.observations import Stalled
from h2scope.state.scope import Scope
from h2scope.state.usage import Usage

_TICKS_A_SECOND: Final = 10
_TICK: Final = 1 / _TICKS_A_SECOND
# Pauses of this length that take up half of that time are starvation, and so is each that follows on a stall.
_SHORTEST_PAUSE: Final = 0.35
_STARVED_WITHIN: Final = 3.0


class TurnTimer:
    """In CPU time, so that a busy machine is not taken for a pause of ours. The lag shows that."""

    def __init__(self, tally: Tally) -> None:
        self._pauses = tally.pauses
        self._began = time.thread_time()

    def follow_trio(self) -> None:
        trio.lowlevel.add_instrument(cast("trio.abc.Instrument", self))

    def before_io_wait(self, timeout: float) -> None:
        self.end_turn()

    def end_turn(self) -> None:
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


class LagTimer:
    """Measures how late it is run. The relay runs it by itself, since waking a trio task so often would show."""

    def __init__(
        self, tally: Tally, on_lag: Callable[[float], None] = lambda lag: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self._tally = tally
        self._on_lag = on_lag
        self._clock = clock
        self._due = clock() + _TICK
        self._ticks = 0

    def run(self) -> float:
        """It may be run at any time. Returns the seconds until it is due."""
        now = self._clock()
        if now >= self._due:
            lag, self._due = now - self._due, now + _TICK
            self._tally.add_lag(lag)
            self._on_lag(lag)
            self._ticks += 1
            if self._ticks % _TICKS_A_SECOND == 0:
                self._tally.pauses.append(0.0)
                self._tally.waits.append({})
        return self._due - now


def watch_relay(tally: Tally, pulse: Pulse, pump: Pump, usage: Usage, lag: float) -> None:
    pulse.beat()
    tally.pauses[-1], pump.longest_round = max(tally.pauses[-1], pump.longest_round), 0.0
    waits = pump.turns.take_longest_waits()
    if (longest := max([lag, *waits.values()])) >= QUICK:
        usage.note_pause(time.monotonic() - longest, time.monotonic())
    for kind, seconds in waits.items():
        tally.waits[-1][kind] = max(tally.waits[-1].get(kind, 0.0), seconds)
