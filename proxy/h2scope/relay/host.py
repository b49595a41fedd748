"""Whether trio, which hosts the pump, has anything to do."""

import select
from time import monotonic
from typing import Any, Self

import trio


class Host(trio.abc.Instrument):
    """A turn of trio's costs as much as several calls do, even when it finds nothing. Asking first is far cheaper.

    Trio's epoll is private. It is only looked at, and without it trio gets every turn.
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
        trio.lowlevel.add_instrument(self)
        return self

    def __exit__(self, *error: object) -> None:
        trio.lowlevel.remove_instrument(self)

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
