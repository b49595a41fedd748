"""Work on sockets that is not relaying: accepting, dialling, handshakes and closing.

An errand is a generator that yields what it waits for. Unlike a trio task, it does not run as soon as that has come:
it joins its line, so that a thousand handshakes that are ready together keep no established call waiting.
"""

import heapq
import math
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Final, TypeVar

from h2scope.relay.poller import READ
from h2scope.relay.turns import Turns, WorkLine

# What an errand is sent in place of a ready descriptor.
TIMED_OUT: Final = -1
SIGNALLED: Final = -2
_EXPIRIES_A_POLL: Final = 256


class Allowance:
    """How long a peer may still keep us waiting. Time spent in one of our own lines is not taken from it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Signal:
    def __init__(self) -> None:
        self.is_set = False
        self.waiters: dict[int, _Running] = {}


class Wait:
    """For the first of `fds` to be ready, for `signal`, or for the allowance to run out."""

    def __init__(
        self, allowance: Allowance, fds: tuple[int, ...] = (), interest: int = READ, signal: Signal | None = None
    ) -> None:
        self.allowance = allowance
        self.fds = fds
        self.interest = interest
        self.signal = signal


Result = TypeVar("Result")
Errand = Generator[Wait, int, Result]


class _Running:
    def __init__(self, errands: "Errands", number: int, steps: Generator[Wait, int, None], line: WorkLine) -> None:
        self.errands = errands
        self.number = number
        self.steps: Any = steps
        self.line = line
        self.wait: Wait | None = None
        self.since = 0.0
        self.deadline = math.inf
        self.answer: int | None = None

    def take_turn(self, now: float) -> None:
        self.errands.step(self)


class Errands:
    def __init__(self, poller: Any, turns: Turns, on_error: Callable[[Exception], None]) -> None:
        # How many wait for a signal, which only the pump's host can give.
        self.awaiting_host = 0
        self._poller = poller
        self._turns = turns
        self._on_error = on_error
        self._all: dict[int, _Running] = {}
        self._by_fd: dict[int, _Running] = {}
        # (when, number); an entry that no longer matches its errand's deadline is stale.
        self._timers: list[tuple[float, int]] = []
        self._started = 0

    def start(self, steps: Generator[Wait, int, None], line: WorkLine) -> int:
        """It takes its first step now, so that it can clean up when it is cancelled by the number that this returns."""
        self._started += 1
        running = self._all[self._started] = _Running(self, self._started, steps, line)
        self.step(running)
        return running.number

    def cancel(self, number: int) -> None:
        running = self._all.pop(number, None)
        if running is not None:
            self._stop_waiting(running)
            running.steps.close()

    def cancel_all(self) -> None:
        while self._all:
            for number in list(self._all):
                self.cancel(number)

    def set(self, signal: Signal) -> None:
        signal.is_set = True
        for running in list(signal.waiters.values()):
            self._resume(running, SIGNALLED, monotonic())

    def on_ready(self, fd: int, now: float) -> None:
        running = self._by_fd.get(fd)
        if running is not None:
            self._resume(running, fd, now)

    def deadline(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def expire(self, now: float) -> None:
        for _ in range(_EXPIRIES_A_POLL):
            if not self._timers or self._timers[0][0] > now:
                return
            when, number = heapq.heappop(self._timers)
            running = self._all.get(number)
            if running is not None and running.deadline == when:
                self._resume(running, TIMED_OUT, now)

    def step(self, running: _Running) -> None:
        if running.number not in self._all:
            return
        try:
            self._begin_waiting(running, running.steps.send(running.answer))
        except StopIteration:
            del self._all[running.number]
        except Exception as error:
            self._on_error(error)
            self.cancel(running.number)

    def _begin_waiting(self, running: _Running, wait: Wait) -> None:
        running.wait = wait
        running.since = monotonic()
        running.deadline = running.since + wait.allowance.seconds
        if wait.signal is not None:
            wait.signal.waiters[running.number] = running
            self.awaiting_host += 1
        for fd in wait.fds:
            self._poller.register(fd, wait.interest)
            self._by_fd[fd] = running
        if running.deadline < math.inf:
            heapq.heappush(self._timers, (running.deadline, running.number))
            if len(self._timers) > 4 * len(self._all) + 1024:
                self._timers = sorted([(own.deadline, number) for number, own in self._all.items()])

    def _resume(self, running: _Running, answer: int, now: float) -> None:
        if running.wait is not None:
            allowance = running.wait.allowance
            allowance.seconds = 0.0 if answer == TIMED_OUT else allowance.seconds - (now - running.since)
            self._stop_waiting(running)
            running.answer = answer
            self._turns.add(running.line, running.take_turn, now)

    def _stop_waiting(self, running: _Running) -> None:
        wait = running.wait
        if wait is None:
            return
        running.wait = None
        running.deadline = math.inf
        if wait.signal is not None:
            del wait.signal.waiters[running.number]
            self.awaiting_host -= 1
        for fd in wait.fds:
            if self._by_fd.pop(fd, None) is not None:
                self._poller.unregister(fd)
