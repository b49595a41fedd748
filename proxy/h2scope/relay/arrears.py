"""Small reads that have been forwarded, and that their connections have yet to be shown.

After each wait for a socket the processor's caches are cold, so a few frames cost more to inspect than their share of a
hundred. Where no fault can change them, they are therefore forwarded first and inspected together, in the order and
with the times of their arrival. Whatever else is to be done with a connection must `catch_up` first.
"""

from collections.abc import Callable
from typing import Final

from h2scope.connection.core import Connection
from h2scope.connection.scanner import effort_of_whole_frames
from h2scope.events import Side

_MOST_BYTES: Final = 16_384
# In ordinary frames. Catching up is not done in slices, so it must take no more than a turn or two.
_MOST_EFFORT: Final = 512


class Arrears:
    def __init__(self, on_error: Callable[[Connection, Exception], None]) -> None:
        self._on_error = on_error
        self._reads: list[tuple[Connection, Side, bytes, float]] = []
        self._bytes = 0
        self._effort = 0

    def admit(self, connection: Connection, side: Side, data: bytes, now: float) -> bool:
        """If it does, the caller forwards the read."""
        if not 0 < len(data) <= _MOST_BYTES - self._bytes or not connection.only_watches(side):
            return False
        # Only whole frames, so that the next read too begins with one, and its effort can be told.
        effort = effort_of_whole_frames(data)
        if not 0 < effort <= _MOST_EFFORT - self._effort:
            return False
        self._effort += effort
        self._reads.append((connection, side, data, now))
        self._bytes += len(data)
        return True

    def is_nearly_full(self) -> bool:
        return self._bytes > _MOST_BYTES * 7 // 8 or self._effort > _MOST_EFFORT * 7 // 8

    def catch_up(self) -> None:
        reads = self._reads
        if not reads:
            return
        self._reads, self._bytes, self._effort = [], 0, 0
        for connection, side, data, arrived_at in reads:
            try:
                connection.witness(side, data, arrived_at)
            except Exception as error:
                self._on_error(connection, error)
