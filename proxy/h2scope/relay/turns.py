"""How work that comes in bulk shares the loop: each kind waits in a line of its own, and the lines take turns."""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Final

# One kind of work gets this long before the sockets are polled again. A job that has begun is not interrupted.
TURN: Final = 0.002


class WorkLine:
    def __init__(self, kind: str) -> None:
        self.kind = kind
        # Since when each job has waited. It is given the time when it runs.
        self.jobs: deque[tuple[float, Callable[[float], None]]] = deque()
        self.has_place = False


class Turns:
    def __init__(self) -> None:
        self.pending = False
        self._lines: deque[WorkLine] = deque()
        self._longest: dict[str, float] = {}

    def add(self, line: WorkLine, job: Callable[[float], None], now: float) -> None:
        line.jobs.append((now, job))
        if not line.has_place:
            line.has_place = self.pending = True
            self._lines.append(line)

    def serve(self, now: float) -> None:
        until = now + TURN
        while self._lines and now < until:
            line = self._lines.popleft()
            while line.jobs and now < until:
                since, job = line.jobs.popleft()
                if now - since > self._longest.get(line.kind, 0.0):
                    self._longest[line.kind] = now - since
                job(now)
                now = monotonic()
            line.has_place = bool(line.jobs)
            if line.has_place:
                self._lines.append(line)
        self.pending = bool(self._lines)

    def take_longest_waits(self) -> dict[str, float]:
        """By kind, since this was last asked."""
        longest, self._longest = self._longest, {}
        return longest
