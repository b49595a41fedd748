"""Events on their way to the history, and observations on their way to the detectors."""

from collections import deque
from collections.abc import Callable
from time import monotonic

import trio

from h2scope.state.observations import Observation
from h2scope.state.scope import Notice

_TURN = 0.002
# Beyond this the traffic does wait, rather than the queue grow or anything go unexamined. A failed call is two.
_MOST_WAITING = 200_000


class Backlog:
    """Usually empty. When a restart cuts thousands of calls at once, they are examined a slice at a time."""

    def __init__(self, examine: Callable[[Notice | Observation], None]) -> None:
        self.waiting: deque[Notice | Observation] = deque()
        self._examine = examine
        self._left_over = trio.Event()

    def work(self, seconds: float = _TURN) -> None:
        until = monotonic() + seconds
        while self.waiting and (monotonic() < until or len(self.waiting) > _MOST_WAITING):
            self._examine(self.waiting.popleft())
        if self.waiting:
            self._left_over.set()

    async def left_over(self) -> None:
        await self._left_over.wait()
        self._left_over = trio.Event()
