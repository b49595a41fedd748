"""Faults on a direction's raw bytes. They need no protocol, so they also work on opaque and encrypted connections."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from h2scope.connection.edit.holds import NEVER, Holds, Lasting

_FULL_BYTES = 1 << 20
_FULL_CHUNKS = 10_000
# Between tiny writes, so that they reach the receiver apart.
_PIECE_GAP = 0.001


@dataclass
class Latency(Lasting):
    seconds: Callable[[], float]


@dataclass
class Cut(Lasting):
    bytes_left: int
    how: Literal["fin", "reset"]


class Shaper:
    def __init__(self) -> None:
        self.holds = Holds()
        self.latency: Latency | None = None
        self.cut: Cut | None = None
        self.deadline = NEVER
        self._queue: deque[tuple[float, bytes]] = deque()
        self.queued = 0
        self._next_piece_at = 0.0
        self._pushed = 0
        # What to do once this many bytes have been released.
        self._marks: deque[tuple[int, Callable[[float], None]]] = deque()

    def push(self, data: bytes, now: float) -> None:
        self._queue.append((now + self.latency.seconds() if self.latency else now, data))
        self.queued += len(data)
        self._pushed += len(data)

    def once_passed(self, action: Callable[[float], None]) -> None:
        self._marks.append((self._pushed, action))

    def tell_passed(self, now: float) -> None:
        while self._marks and self._marks[0][0] <= self._pushed - self.queued:
            self._marks.popleft()[1](now)

    def release(self, now: float) -> list[bytes]:
        self.holds.refresh(now)
        if self.latency and not self.latency.in_force:
            self.latency = None
            self._queue = deque((now, data) for _, data in self._queue)
        if self.cut and not self.cut.in_force and self.cut.bytes_left:
            self.cut = None
        released = []
        self.deadline = NEVER
        while self._queue and (count := self._may_go(now)):
            due, data = self._queue.popleft()
            if count < len(data):
                self._queue.appendleft((due, data[count:]))
            released.append(data[:count])
            self.queued -= count
        return released

    def holding(self) -> bool:
        return bool(self._queue)

    def silent(self) -> bool:
        return bool(self.holds.pauses)

    def full(self) -> bool:
        return self.queued >= _FULL_BYTES or max(len(self._queue), len(self._marks)) >= _FULL_CHUNKS

    def spent(self) -> bool:
        return not (self._queue or self.latency or self.cut or self.holds.any())

    def _may_go(self, now: float) -> int:
        """How much of the first chunk goes now, taking it from every allowance. If none does, set the deadline."""
        due, data = self._queue[0]
        holds, count = self.holds, len(data)
        if holds.pauses:
            due = max(due, holds.paused_until())
        if holds.pieces:
            due, count = max(due, self._next_piece_at), min(count, holds.pieces.size)
        if self.cut:
            count = min(count, self.cut.bytes_left)
        if due > now:
            self.deadline = due
            return 0
        if holds.throttle and count:
            allowed = holds.throttle.allowance(count, now)
            if not allowed:
                self.deadline = holds.throttle.ready_at(count)
            count = allowed
            holds.throttle.spend(count)
        if count:
            self._next_piece_at = now + _PIECE_GAP
        if self.cut:
            self.cut.bytes_left -= count
        return count
