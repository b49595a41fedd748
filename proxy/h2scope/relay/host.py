"""Whether trio, which hosts the pump, has anything to do."""

import select
from collections.abc import Callable
from time import monotonic
from typing import Any, Final, Self, cast

import trio

from h2scope.relay.pump import Pump

# While traffic flows, trio's own sockets and timers wait this long, as a scrape does.
_SLICE: Final = 0.01


class Host:
    """A turn of trio's costs as much as several calls do, even when it finds nothing. Asking first is far cheaper.

    Trio's epoll is private. It is only looked at, and without it trio gets every turn. This is one of trio's
    instruments, but a compiled class cannot inherit from that.
    """

    def __init__(self) -> None:
        # Trio's own count leaves out those that it means to run right after the current task.
        self._runnable: set[trio.lowlevel.Task] = set()
        self._timer_due = 0.0
        self._sockets: Any = None
        task: Any = trio.lowlevel.current_task()
        try:
            epoll = task._runner.io_manager._epoll
        except AttributeError:
            return
        self._sockets = select.poll()
        self._sockets.register(epoll, select.POLLIN)

    def __enter__(self) -> Self:
        trio.lowlevel.add_instrument(cast("trio.abc.Instrument", self))
        return self

    def __exit__(self, *error: object) -> None:
        trio.lowlevel.remove_instrument(cast("trio.abc.Instrument", self))

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self._runnable.add(task)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._runnable.discard(task)

    def is_at_rest(self) -> bool:
        """To be asked after each turn of trio's, since its tasks may have set timers."""
        if self._runnable:
            return False
        self._timer_due = monotonic() + trio.lowlevel.current_statistics().seconds_to_next_deadline
        return True

    def wants_turn(self) -> bool:
        """For a task, a timer or a socket. Signals and calls from other threads come through a socket."""
        return self._sockets is None or bool(self._runnable or monotonic() >= self._timer_due or self._sockets.poll(0))

    def give_way_to(self, pump: Pump, end_turn: Callable[[], None], tick: Callable[[], float]) -> bool:
        """Until trio is needed. False if the traffic has stopped."""
        while pump.run_slice(_SLICE):
            if pump.errands.awaiting_host or self.wants_turn():
                return True
            end_turn()
            tick()
        return False
