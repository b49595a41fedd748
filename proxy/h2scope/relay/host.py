"""Whether trio, which hosts the pump, has anything to do."""

import select
from time import monotonic
from typing import Any

import trio


class Host:
    """A turn of trio's costs as much as several calls do, even when it finds nothing. Asking first is far cheaper.

    Trio's epoll and its queue of tasks are private. They are only looked at, and without them trio gets every turn.
    """

    def __init__(self) -> None:
        task: Any = trio.lowlevel.current_task()
        self._sockets: Any = None
        self._timer_due = 0.0
        try:
            self._tasks, epoll = task._runner.runq, task._runner.io_manager._epoll
        except AttributeError:
            return
        self._sockets = select.poll()
        self._sockets.register(epoll, select.POLLIN)

    def is_at_rest(self) -> bool:
        """To be asked after each turn of trio's, since its tasks may have set timers."""
        statistics = trio.lowlevel.current_statistics()
        self._timer_due = monotonic() + statistics.seconds_to_next_deadline
        return statistics.tasks_runnable == 0

    def wants_turn(self) -> bool:
        """For a task, a timer or a socket. Signals and calls from other threads come through a socket."""
        return self._sockets is None or bool(self._tasks or monotonic() >= self._timer_due or self._sockets.poll(0))
