"""The recent events, for the page, the report and readers of the event stream."""

from bisect import bisect_left
from collections import defaultdict, deque
from itertools import islice

import trio

from h2scope import events
from h2scope.connection.routine import is_routine
from h2scope.state.scope import Scope

# An event's number, counted from 1 without gaps, and its JSON. Unlike a record, it costs the collector nothing.
Entry = tuple[int, bytes]

ENTRY_OVERHEAD = 128
ROUTINE_SHARE = 0.25


class _Shelf:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque()
        self.size = 0


class _Pool:
    """A shelf for each kind of event. The fullest one makes room, so a flood pushes out only its own kind."""

    def __init__(self, budget: int) -> None:
        self.shelves: dict[object, _Shelf] = defaultdict(_Shelf)
        self._free = budget
        self._batch = min(budget // 32, 1 << 15)

    def add(self, kind: object, entry: Entry) -> None:
        shelf = self.shelves[kind]
        size = len(entry[1]) + ENTRY_OVERHEAD
        shelf.entries.append(entry)
        shelf.size += size
        self._free -= size
        while self._free < 0:
            self._make_room()

    def _make_room(self) -> None:
        fullest = max(self.shelves.values(), key=lambda shelf: shelf.size)
        while fullest.entries and self._free < self._batch:
            size = len(fullest.entries.popleft()[1]) + ENTRY_OVERHEAD
            fullest.size -= size
            self._free += size


class Archive:
    """Numbered events in at most `budget` bytes. Routine events have a share of their own and never take more."""

    def __init__(self, budget: int) -> None:
        self.last = 0
        self._routine = _Pool(int(budget * ROUTINE_SHARE))
        self._notable = _Pool(int(budget * (1 - ROUTINE_SHARE)))

    def keep(self, event: events.Event) -> None:
        self.last += 1
        pool = self._routine if is_routine(event) else self._notable
        injected = getattr(event, "rule", None) is not None
        pool.add((type(event), injected), (self.last, events.encode(event)))

    @property
    def held(self) -> int:
        return sum(len(entries) for entries in self._shelves())

    def after(self, number: int, most: int) -> list[Entry]:
        """The next events that are still held, in order. A gap in their numbers is what was forgotten."""
        found: list[Entry] = []
        for entries in self._shelves():
            if entries and entries[-1][0] > number:
                start = bisect_left(entries, (number + 1,))
                found += islice(entries, start, start + most)
        found.sort()
        return found[:most]

    def get(self, number: int) -> events.Event | None:
        found = self.after(number - 1, 1)
        return events.decode(found[0][1]) if found and found[0][0] == number else None

    def _shelves(self) -> list[deque[Entry]]:
        return [shelf.entries for pool in (self._routine, self._notable) for shelf in pool.shelves.values()]


class History(Archive):
    """A running proxy's archive. A reader keeps only its own place in it, so a slow one costs nothing."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.limits.history)
        self._readers = trio.lowlevel.ParkingLot()

    def add(self, event: events.Event) -> None:
        self.keep(event)
        if self._readers:
            self._readers.unpark_all()

    async def wait_past(self, number: int) -> None:
        while self.last <= number:
            await self._readers.park()
