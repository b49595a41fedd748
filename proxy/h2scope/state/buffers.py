"""What all connections together keep in buffers, and who has to let go when that is too much."""

from collections.abc import Callable
from typing import Final

# Connections report in these steps, so that ordinary traffic hardly ever does.
GRAIN: Final = 16 * 1024


class Buffers:
    def __init__(self, most: int) -> None:
        # Bytes that were read from one socket and have yet to be written to another. They cannot be dropped.
        self.in_transit = 0
        # The connections that have had to let go, and may now have bytes to forward.
        self.relieved: list[int] = []
        self._most = most
        self._total = 0
        self._held: dict[int, int] = {}
        self._let_go: dict[int, Callable[[float], None]] = {}

    def size(self) -> int:
        return self._total + self.in_transit

    def is_tight(self) -> bool:
        """Whether so much is in transit that sockets are to be read in small pieces."""
        return self.in_transit > self._most // 4

    def note(self, link_id: int, held: int, let_go: Callable[[float], None]) -> None:
        """`let_go` must note a smaller figure."""
        self._total += held - self._held.pop(link_id, 0)
        if held:
            self._held[link_id] = held
            self._let_go[link_id] = let_go
        else:
            self._let_go.pop(link_id, None)

    def make_room(self, now: float) -> None:
        while self._held and self.size() > self._most:
            self._let_go[max(self._held, key=self._held.__getitem__)](now)
