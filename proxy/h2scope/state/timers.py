"""Whether durations look like a timer's work. Diagnosis, `explain` and `rules from-log` all ask here."""

import math
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from h2scope.state.recent import Recent

# Anything quicker was a reaction to what came just before it.
AT_ONCE = 0.25
# From here on a duration is long enough to be compared with others.
SHORTEST_TIMER = 0.4
_REMEMBERED = 16
_MEMORY = 4 * 3600.0


def tolerance(seconds: float) -> float:
    return min(0.1 + seconds * 0.01, 1.5)


def is_round(seconds: float) -> bool:
    """A value that somebody might have configured. Timers fire late, hardly ever early."""
    if not math.isfinite(seconds):
        return False
    step = 0.5 if seconds < 2.75 else 1 if seconds < 12 else 5 if seconds < 125 else 10
    nearest = round(seconds / step) * step
    return nearest >= 1 and -0.03 <= seconds - nearest <= tolerance(seconds)


@dataclass(frozen=True)
class Timer:
    """`clock` read `seconds` on this many separate `occasions`, the latest included."""

    clock: str
    seconds: float
    occasions: int
    # All the clocks that fit as well, itself included.
    clocks: tuple[str, ...] = ()

    @property
    def is_confirmed(self) -> bool:
        """Two endings can agree by chance, but hardly on a round value."""
        return self.occasions >= (2 if is_round(self.seconds) else 3)


def timer_in(clock: str, readings: Sequence[float]) -> Timer | None:
    """The timer that all of these readings of one clock confirm."""
    timer = Timer(clock, median(readings), len(readings))
    agree = all(abs(reading - timer.seconds) <= tolerance(timer.seconds) for reading in readings)
    return timer if agree and timer.seconds >= SHORTEST_TIMER and timer.is_confirmed else None


class TimerSpotter:
    """Remembers what several clocks read at recent endings, and finds the one that keeps reading the same."""

    def __init__(self, size: int) -> None:
        self._seen: Recent[deque[tuple[float, Mapping[str, float]]]] = Recent(size)

    def forget(self, key: Hashable) -> None:
        self._seen.set(key, deque(maxlen=_REMEMBERED))

    def add(self, key: Hashable, readings: Mapping[str, float], now: float) -> Timer | None:
        """Of clocks that fit equally, the first wins. A single ending counts only if its reading is round."""
        seen = self._seen.set(key, self._seen.get(key) or deque(maxlen=_REMEMBERED))
        # Streams that opened together and ended together agree on everything, whatever ended them.
        earlier = [before for at, before in seen if SHORTEST_TIMER / 2 < now - at < _MEMORY]
        if not seen or now - seen[-1][0] > SHORTEST_TIMER / 2:
            seen.append((now, readings))
        timers = [
            Timer(clock, seconds, 1 + sum(abs(old.get(clock, -9) - seconds) <= tolerance(seconds) for old in earlier))
            for clock, seconds in readings.items()
            if SHORTEST_TIMER <= seconds < math.inf
        ]
        # Among many endings some agree by chance.
        fitting = [
            timer
            for timer in timers
            if timer.occasions > max(1, len(earlier) // 2) or (is_round(timer.seconds) and len(earlier) < 4)
        ]
        best = max(fitting, key=lambda timer: timer.occasions, default=None)
        return best and replace(best, clocks=tuple(one.clock for one in fitting if one.occasions == best.occasions))
