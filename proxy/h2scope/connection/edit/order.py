"""Keeps a direction's bytes in the order in which they came, for as long as no fault has fired on the connection.

The editor keeps a place for each frame that it takes. What comes later waits behind that place until the frame is
written. A place has the frame's bytes, so the editor can be taken away at any time and nothing is lost.
"""

from collections import deque
from dataclasses import dataclass

from h2scope.connection.edit.items import ITEM_OVERHEAD


@dataclass(slots=True)
class _Spot:
    data: bytes
    written: bool
    # Since when it has been in the way of something.
    blocks_since: float | None = None


class Order:
    def __init__(self) -> None:
        # An estimate of the memory that written bytes take while they wait.
        self.weight = 0
        self._places: deque[_Spot] = deque()
        # By the identity of their frames, since equal bytes can be two frames.
        self._kept: dict[int, list[_Spot]] = {}

    def keep_place(self, frame: bytes) -> None:
        place = _Spot(frame, False)
        self._places.append(place)
        self._kept.setdefault(id(frame), []).append(place)

    def write(self, data: bytes) -> bytes:
        """Returns what can go now."""
        places = self._places
        if not places:
            return data
        if kept := self._kept.get(id(data)):
            kept.pop(0).written = True
            if not kept:
                del self._kept[id(data)]
        else:
            places.append(_Spot(data, True))
        self.weight += len(data) + ITEM_OVERHEAD
        ready = []
        while places and places[0].written:
            ready.append(places.popleft().data)
            self.weight -= len(ready[-1]) + ITEM_OVERHEAD
        return b"".join(ready)

    def blocking(self, now: float) -> float:
        """The first place is in the way of something. Returns when that began."""
        first = self._places[0]
        if first.blocks_since is None:
            first.blocks_since = now
        return first.blocks_since

    def has_places(self) -> bool:
        return bool(self._places)

    def rest(self, with_unwritten: bool) -> bytes:
        return b"".join(place.data for place in self._places if place.written or with_unwritten)
