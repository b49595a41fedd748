"""The latest frame headers of a connection. No payload is kept."""

from typing import Final

RING_SIZE: Final = 64
FROM_CLIENT: Final = 0
FROM_UPSTREAM: Final = 1
PROXY_TO_UPSTREAM: Final = 2
PROXY_TO_CLIENT: Final = 3

# (stream, type, flags, length, origin, time)
FrameHeader = tuple[int, int, int, int, int, float]
# Four bytes for the stream, three for the length and one for each of the rest. Of the time, that is its place.
_SLOT_BYTES: Final = 11


class FrameRing:
    """Every frame of every call is written here and hardly any is read, so it is one block of bytes, not objects."""

    def __init__(self) -> None:
        self._slots = bytearray(RING_SIZE * _SLOT_BYTES)
        # A ring of its own, since the frames of one read share their time.
        self._times = [0.0] * RING_SIZE
        self._latest_time = 0.0
        self._time_place = 0
        self._added = 0

    def add(self, stream: int, kind: int, flags: int, length: int, origin: int, now: float) -> None:
        place = self._added & (RING_SIZE - 1)
        self._added += 1
        if now != self._latest_time:
            self._time_place = (self._time_place + 1) & (RING_SIZE - 1)
            self._times[self._time_place] = self._latest_time = now
        slots, at = self._slots, place * _SLOT_BYTES
        # Compiled, these are plain stores, where `pack_into` would need an object for each number.
        slots[at] = stream >> 24 & 0xFF
        slots[at + 1] = stream >> 16 & 0xFF
        slots[at + 2] = stream >> 8 & 0xFF
        slots[at + 3] = stream & 0xFF
        slots[at + 4] = kind
        slots[at + 5] = flags
        slots[at + 6] = length >> 16 & 0xFF
        slots[at + 7] = length >> 8 & 0xFF
        slots[at + 8] = length & 0xFF
        slots[at + 9] = origin
        slots[at + 10] = self._time_place

    def headers(self, stream: int = -1) -> list[FrameHeader]:
        """Oldest first. With `stream`, only its own and the connection's."""
        found: list[FrameHeader] = []
        for number in range(max(0, self._added - RING_SIZE), self._added):
            place = number & (RING_SIZE - 1)
            slots, at = self._slots, place * _SLOT_BYTES
            its_stream = slots[at] << 24 | slots[at + 1] << 16 | slots[at + 2] << 8 | slots[at + 3]
            if stream < 0 or its_stream == stream or its_stream == 0:
                length = slots[at + 6] << 16 | slots[at + 7] << 8 | slots[at + 8]
                time = self._times[slots[at + 10]]
                found.append((its_stream, slots[at + 4], slots[at + 5], length, slots[at + 9], time))
        return found
