"""Those who follow calls with `h2scope tail`."""

from collections.abc import Callable
from typing import Final

from h2scope.state.link import Link
from h2scope.state.stream import Stream

_MOST_BYTES: Final = 2 << 20


class Tap:
    """Holds the events of the calls that `wants` chooses, until its reader takes them. When it is full, it counts."""

    def __init__(self, wants: Callable[[Link, Stream, float], bool], needs_keys: bool) -> None:
        self.wants = wants
        self.needs_keys = needs_keys
        self._lines: list[bytes] = []
        self._bytes = 0
        self._missed = 0

    def has_room(self) -> bool:
        return self._bytes < _MOST_BYTES

    def put(self, line: bytes) -> None:
        self._lines.append(line)
        self._bytes += len(line)

    def miss(self) -> None:
        self._missed += 1

    def take(self) -> tuple[list[bytes], int]:
        """The events, and how many calls were missed after them."""
        taken = self._lines, self._missed
        self._lines, self._bytes, self._missed = [], 0, 0
        return taken
