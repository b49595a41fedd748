"""How long one kind of call usually takes at one server."""

from h2scope.state.load import BUCKETS, Timing

# Below this nobody is woken, however much faster the call used to be.
SHORTEST_SLOW = 0.05
_TIMES_THE_MEDIAN, _TIMES_THE_TAIL = 5, 3
_LEAST_CALLS, _LEAST_AGE = 5, 2.0
_HALF_LIFE = 600.0


class Habit:
    def __init__(self, now: float) -> None:
        self._calls = [0.0] * BUCKETS
        self._seconds = [0.0] * BUCKETS
        self._bytes = 0.0
        self._count = 0
        # It moves forward as old calls lose weight.
        self._since = now

    def add(self, timing: Timing, now: float) -> None:
        share = 1.0
        if now - self._since > 2 * _HALF_LIFE:
            self._since, share = now - _HALF_LIFE, 0.5
        self._calls = [old * share + new for old, new in zip(self._calls, timing.calls, strict=True)]
        self._seconds = [old * share + new for old, new in zip(self._seconds, timing.seconds, strict=True)]
        self._bytes = self._bytes * share + timing.bytes
        self._count += sum(timing.calls)

    def is_known(self, now: float) -> bool:
        return self._count >= _LEAST_CALLS and now - self._since >= _LEAST_AGE

    @property
    def usual(self) -> float:
        return self._quantile(0.5)

    @property
    def usual_size(self) -> float:
        return self._bytes / sum(self._calls)

    @property
    def slow_from(self) -> float:
        return max(SHORTEST_SLOW, self.usual * _TIMES_THE_MEDIAN, self._quantile(0.9) * _TIMES_THE_TAIL)

    def busy_share(self, least: float, now: float) -> float:
        """For what share of the time a call that took at least so long was under way."""
        buckets = zip(self._calls, self._seconds, strict=True)
        return sum(seconds for calls, seconds in buckets if seconds >= calls * least) / (now - self._since)

    def _quantile(self, share: float) -> float:
        left = sum(self._calls) * share
        for calls, seconds in zip(self._calls, self._seconds, strict=True):
            left -= calls
            if calls and left <= 0:
                return seconds / calls
        return 0.0
