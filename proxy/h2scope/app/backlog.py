"""Events on their way to the outputs, and observations on their way to the detectors, in the order of their making."""

import math
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep

from h2scope.outputs.tally import Tally
from h2scope.relay.turns import TURN
from h2scope.state.observations import Observation
from h2scope.state.scope import Later, Notice, Scope

# Beyond this, a turn lasts until as much is done as has been added: the traffic waits, and the queue does not grow.
_MOST_WAITING = 20_000
# How long a sink's thread gets the interpreter to itself.
_SINKS_TURN = 0.001


class Backlog:
    """Usually empty. When a restart cuts thousands of calls at once, they are told of a turn at a time."""

    def __init__(
        self, scope: Scope, tally: Tally, handle: Callable[[Notice | Observation], None],
        sinks_are_behind: Callable[[float], bool],
    ) -> None:  # fmt: skip
        self.waiting: deque[Notice | Observation | Later] = deque()
        self._scope = scope
        self._tally = tally
        self._handle = handle
        self._sinks_are_behind = sinks_are_behind

    def take_turn(self) -> float:
        """Returns when it wants the next."""
        owed = self._take_in()
        if not self.waiting:
            return math.inf
        now = monotonic()
        if len(self.waiting) <= _MOST_WAITING:
            if self._sinks_are_behind(now):
                return now + _SINKS_TURN
            owed = 0
        elif self._sinks_are_behind(now):
            sleep(_SINKS_TURN)
        until = now + TURN
        while self.waiting and (owed > 0 or monotonic() < until):
            owed -= self._work_on_first()
            self._take_in()
        return now if self.waiting else math.inf

    def finish(self) -> None:
        """Blocks, but for no sink that is not healthy."""
        while (due := self.take_turn()) < math.inf:
            if due > monotonic():
                sleep(_SINKS_TURN)

    def _take_in(self) -> int:
        if not self._scope.notices:
            return 0
        added = self._counted()
        self.waiting += added
        return len(added)

    def _counted(self) -> list[Notice | Observation | Later]:
        """The metrics do not wait in the queue."""
        made = self._scope.take_queue()
        for notice in made:
            if isinstance(notice, Notice):
                self._tally.add(notice.event)
        return made

    def _work_on_first(self) -> int:
        """Returns how many notices it has handled."""
        first = self.waiting.popleft()
        if not isinstance(first, Later):
            self._handle(first)
            return 1
        try:
            next(first.steps)
            self.waiting.appendleft(first)
        except StopIteration:
            pass
        except Exception as error:
            self._scope.internal_error("connection", error, monotonic())
        self.waiting.extendleft(reversed(self._counted()))
        return 0
