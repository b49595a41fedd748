"""The latest frame headers of a connection. No payload is kept."""

from typing import Final

RING_SIZE: Final = 64
FROM_CLIENT: Final = 0
FROM_UPSTREAM: Final = 1
PROXY_TO_UPSTREAM: Final = 2
PROXY_TO_CLIENT: Final = 3

# (stream, type, flags, length, origin, time)
FrameHeader = tuple[int, int, int, int, int, float]


class _Slot:
    __slots__ = ("at", "flags", "kind", "length", "origin", "stream")

    def __init__(self) -> None:
        self.stream = self.kind = self.flags = self.length = self.origin = 0
        self.at = 0.0


class FrameRing:
    """Its slots are reused, since every frame of every call is written here and hardly any is read."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._next = 0

    def add(self, stream: int, kind: int, flags: int, length: int, origin: int, now: float) -> None:
        if self._next == len(self._slots):
            self._slots.append(_Slot())
        slot = self._slots[self._next]
        self._next = (self._next + 1) & (RING_SIZE - 1)
        slot.stream = stream
        slot.kind = kind
        slot.flags = flags
        slot.length = length
        slot.origin = origin
        slot.at = now

    def headers(self, stream: int = -1) -> list[FrameHeader]:
        """Oldest first. With `stream`, only its own and the connection's."""
        slots = self._slots[self._next :] + self._slots[: self._next]
        slots = [slot for slot in slots if stream < 0 or slot.stream == stream or slot.stream == 0]
        return [(slot.stream, slot.kind, slot.flags, slot.length, slot.origin, slot.at) for slot in slots]
