"""The recent events and the counts of them all, for the page, the report and readers of the event stream."""

import heapq
from bisect import bisect_left
from collections import deque
from datetime import datetime
from itertools import islice

import trio

from h2scope import events
from h2scope.connection.routine import is_routine
from h2scope.outputs.census import Census
from h2scope.outputs.facets import facets_of, kind_of
from h2scope.state.scope import Scope

# An event's number, counted from 1 without gaps, and its JSON.
Entry = tuple[int, bytes]

ENTRY_OVERHEAD = 128
ROUTINE_SHARE = 0.25
MOST_KINDS = 512
FIRST_OF_A_KIND = 25
_NUMBER_BYTES = 8


def _pack(number: int, line: bytes = b"") -> bytes:
    """An entry is kept as one object, which sorts by its number.

    A tuple and a number would be made among the small objects of a storm, and keep their memory from other uses.
    """
    return number.to_bytes(_NUMBER_BYTES, "big") + line


def _number_of(packed: bytes) -> int:
    return int.from_bytes(packed[:_NUMBER_BYTES], "big")


def _size_of(packed: bytes) -> int:
    return len(packed) - _NUMBER_BYTES + ENTRY_OVERHEAD


class _Shelf:
    def __init__(self) -> None:
        self.entries: deque[bytes] = deque()
        self.size = 0


class _Pool:
    """A shelf for each kind of event. The fullest ones make room, so a flood pushes out only its own kind."""

    def __init__(self, budget: int, firsts: int) -> None:
        self.shelves: dict[object, _Shelf] = {}
        self.highest_forgotten = 0
        self._firsts = firsts
        self._free = budget
        self._batch = min(budget // 32, 1 << 15)

    def add(self, entry: bytes, *kinds: object) -> None:
        """Each of `kinds` is broader than the one before, and stands in for it once there are too many."""
        for tier, kind in enumerate(kinds, 1):
            if kind in self.shelves or len(self.shelves) < tier * MOST_KINDS:
                break
        shelf = self.shelves.get(kind) or self.shelves.setdefault(kind, _Shelf())
        size = _size_of(entry)
        shelf.entries.append(entry)
        shelf.size += size
        self._free -= size
        if self._free < 0:
            self._make_room()

    def _make_room(self) -> None:
        """Cuts the fullest shelves down to one level. Each keeps how its kind began, and its latest."""
        shelves = sorted(self.shelves.values(), key=lambda shelf: -shelf.size)
        left, level = self._free - self._batch, 0
        for count, shelf in enumerate(shelves, 1):
            left += shelf.size
            level = left // count
            if count == len(shelves) or level >= shelves[count].size:
                break
        for shelf in shelves[:count]:
            entries = shelf.entries
            while shelf.size > level and entries and self._free < self._batch:
                place = min(self._firsts, len(entries) // 2)
                entry = entries[place]
                del entries[place]
                shelf.size -= _size_of(entry)
                self._free += _size_of(entry)
                self.highest_forgotten = max(self.highest_forgotten, _number_of(entry))


class Archive:
    """Numbered events in at most `budget` bytes. Routine events have a share of their own and never take more."""

    def __init__(self, budget: int, favours_recent: bool = False) -> None:
        self.last = 0
        self.census = Census(favours_recent)
        # Of the events that never got here: how many routine ones a flood had, and the latest to tell of any loss.
        self.folded = 0
        self._lost_at = 0
        self._routine = _Pool(int(budget * ROUTINE_SHARE), 0)
        self._notable = _Pool(int(budget * (1 - ROUTINE_SHARE)), FIRST_OF_A_KIND)

    def keep(self, event: events.Event, at: float = 0.0, run: str = "") -> None:
        """`at` is its Unix time, and `run` tells its proxy's runs apart."""
        self.last += 1
        facets, entry = facets_of(event), _pack(self.last, events.encode(event))
        self.census.add(self.last, event, facets, at, run)
        if is_routine(event):
            self._routine.add(entry, type(event))
            return
        self._notable.add(entry, kind_of(event, facets), hash((type(event), facets.sender, facets.codes)), type(event))
        if isinstance(event, events.Limit) and event.folded > 0:
            self.folded, self._lost_at = self.folded + event.folded, self.last
        elif isinstance(event, events.LogDropped):
            self._lost_at = self.last

    @property
    def held(self) -> int:
        return sum(len(entries) for entries in self._shelves())

    @property
    def whole_after(self) -> int:
        """No event is missing after the one with this number."""
        return max(self._lost_at, self._routine.highest_forgotten, self._notable.highest_forgotten)

    def after(self, number: int, most: int) -> list[Entry]:
        """The next events that are still held, in order. A gap in their numbers is what was forgotten."""
        start = _pack(min(max(number, 0), self.last) + 1)
        rests = [
            islice(entries, bisect_left(entries, start), None)
            for entries in self._shelves()
            if entries and entries[-1] >= start
        ]
        return [(_number_of(entry), entry[_NUMBER_BYTES:]) for entry in islice(heapq.merge(*rests), most)]

    def get(self, number: int) -> events.Event | None:
        found = self.after(number - 1, 1)
        return events.decode(found[0][1]) if found and found[0][0] == number else None

    def _shelves(self) -> list[deque[bytes]]:
        return [shelf.entries for pool in (self._routine, self._notable) for shelf in pool.shelves.values()]


class History(Archive):
    """A running proxy's archive. A reader keeps only its own place in it, so a slow one costs nothing."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.limits.history, favours_recent=True)
        self._readers = trio.lowlevel.ParkingLot()

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.Load):  # they would push other events out, and /api/top knows more
            return
        self.keep(event, datetime.fromisoformat(event.time).timestamp() if event.time else 0.0)
        if self._readers:
            self._readers.unpark_all()

    async def wait_past(self, number: int) -> None:
        while self.last <= number:
            await self._readers.park()
