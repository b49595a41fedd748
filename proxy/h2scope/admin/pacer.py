"""Keeps the admin port's work from crowding out the traffic, with which it shares an event loop."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TypeVar

import trio

T = TypeVar("T")

SLICE_SECONDS = 0.0007
SLICE_BYTES = 1 << 16
REST_PER_WORK = 4
LONGEST_REST = 0.02


class Pacer:
    """All requests take turns, and each turn is followed by a rest: together they get a fifth of the time at most."""

    def __init__(self) -> None:
        self._turn = trio.StrictFIFOLock()
        self._rested_at = 0.0

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turn:
            if self._rested_at > trio.current_time():
                await trio.sleep_until(self._rested_at)
            began = perf_counter()
            try:
                return work()
            finally:
                self._rested_at = trio.current_time() + min((perf_counter() - began) * REST_PER_WORK, LONGEST_REST)


def take_slice(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """As many pieces as fit in one turn, and whether they were the last."""
    taken = bytearray()
    stop_at = perf_counter() + SLICE_SECONDS
    for piece in pieces:
        taken += piece
        if len(taken) >= SLICE_BYTES or perf_counter() >= stop_at:
            return bytes(taken), False
    return bytes(taken), True
