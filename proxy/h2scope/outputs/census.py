"""Counts of every event, whether or not the archive still holds it: over time, and for each connection."""

import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from h2scope import events
from h2scope.outputs.facets import FAILED_CALL, Facets

MOST_SERIES = 256
MOST_OPEN = 20_000
MOST_CLOSED = 4096
_CELLS_IN_ALL = 16_384
_FEWEST_CELLS, _MOST_CELLS = 64, 512
_FINEST = 2**-10
_LONGEST_NAME = 160
_KINDS_A_CONNECTION = 8

# The times of its first and last events, and how many there were.
Cell = tuple[float, float, int]


class Series:
    """When events of one kind happened. As they grow many, neighbours share a cell."""

    def __init__(self, number: int, favours_recent: bool) -> None:
        self.number = number
        # Three numbers to a cell. As objects, they would outlive each storm in the middle of its memory.
        self._flat = array("d")
        # The number of the latest event that changed it.
        self.changed = 0
        self._favours_recent = favours_recent
        self._grain = _FINEST

    @property
    def cells(self) -> list[Cell]:
        flat = self._flat
        return [(flat[at], flat[at + 1], int(flat[at + 2])) for at in range(0, len(flat), 3)]

    def add(self, at: float, room: int) -> None:
        flat = self._flat
        if flat and flat[-2] <= at < flat[-3] + self._grain:
            flat[-2] = at
            flat[-1] += 1
            return
        flat.extend((at, at, 1))
        if len(flat) // 3 > room:
            self._merge(at)
            while len(self._flat) // 3 > room * 3 // 4:
                self._grain *= 2
                self._merge(at)

    def _merge(self, now: float) -> None:
        merged: list[Cell] = []
        limit = -math.inf
        for cell in sorted(self.cells):
            first, last, count = cell
            if last < limit:
                merged[-1] = (merged[-1][0], max(merged[-1][1], last), merged[-1][2] + count)
            else:
                merged.append(cell)
                limit = first + self._grain * (1 + max(0.0, now - last) * self._favours_recent)
        self._flat = array("d", [number for cell in merged for number in cell])


@dataclass(slots=True)
class ConnectionTally:
    listener: str | None
    # The times of its first and last events.
    first: float
    last: float
    # No earlier tally of it can have been forgotten.
    is_exact: bool
    client: str | None = None
    closed: bool = False
    # It was first seen by a capture, when it was already in use.
    began_earlier: bool = False
    # Some failure of it was no rule's doing; and some was.
    failed: bool = False
    injected: bool = False
    failed_calls: Cell | None = None
    # How many of those are in each series, for the first few series.
    by_series: dict[int, int] | None = None
    changed: int = 0


# A proxy, which of its runs, and the connection's number in that run.
ConnectionKey = tuple[str, str, int]


class Census:
    def __init__(self, favours_recent: bool) -> None:
        # By proxy and listener. When there are too many, a new kind loses its listener, method and codes.
        self.series: dict[tuple[str, str | None, Facets], Series] = {}
        self.is_lumped = False
        self.open: OrderedDict[ConnectionKey, ConnectionTally] = OrderedDict()
        # Only those that had a failure.
        self.closed: OrderedDict[ConnectionKey, ConnectionTally] = OrderedDict()
        self._favours_recent = favours_recent
        self._room = _MOST_CELLS
        # Of the connections that were forgotten while they were open.
        self.highest_forgotten = 0
        self.failed_calls = 0
        self.failed_closes = 0

    def add(self, number: int, event: events.Event, facets: Facets, at: float, run: str) -> None:
        series_number = -1
        if facets.sort:
            series = self.series.get((event.proxy, event.listener, facets)) or self._new_series(event, facets)
            series.add(at, self._room)
            series.changed, series_number = number, series.number
            if facets.sort == FAILED_CALL:
                self.failed_calls += 1
            elif facets.sort == "close" and facets.is_failure:
                self.failed_closes += 1
        if event.conn is not None and (facets.is_failure or type(event) in _OF_A_CONNECTION):
            self._tally(number, (event.proxy, run, event.conn), event, facets, at, series_number)

    def _new_series(self, event: events.Event, facets: Facets) -> Series:
        key = (event.proxy, event.listener and event.listener[:_LONGEST_NAME], facets)
        if key not in self.series and len(self.series) >= MOST_SERIES:
            self.is_lumped = True
            proxy = event.proxy if len(self.series) < 2 * MOST_SERIES else next(iter(self.series))[0]
            key = (proxy, None, facets._replace(method=None, codes=()))
        if key not in self.series:
            self.series[key] = Series(len(self.series), self._favours_recent)
            self._room = max(_FEWEST_CELLS, min(_MOST_CELLS, _CELLS_IN_ALL // len(self.series)))
        return self.series[key]

    def _tally(
        self, number: int, key: ConnectionKey, event: events.Event, facets: Facets, at: float, series: int
    ) -> None:
        tally = self.open.get(key) or self.closed.get(key)
        if tally is None:
            is_exact = isinstance(event, events.ConnectionOpen) or key[2] > self.highest_forgotten
            tally = self.open[key] = ConnectionTally(
                event.listener and event.listener[:_LONGEST_NAME], at, at, is_exact
            )
            if len(self.open) > MOST_OPEN:
                self.highest_forgotten = max(self.highest_forgotten, self.open.popitem(last=False)[0][2])
        tally.last, tally.changed = max(tally.last, at), number
        if facets.is_failure:
            tally.failed |= not facets.injected
            tally.injected |= facets.injected
        if facets.sort == FAILED_CALL:
            first, last, count = tally.failed_calls or (at, at, 0)
            tally.failed_calls = (min(first, at), max(last, at), count + 1)
            counts = tally.by_series = tally.by_series or {}
            if series in counts or len(counts) < _KINDS_A_CONNECTION:
                counts[series] = counts.get(series, 0) + 1
        elif isinstance(event, events.InspectionLost):
            tally.began_earlier |= at == tally.first
        elif isinstance(event, events.ConnectionOpen | events.ConnectionClose):
            tally.client = event.client[:_LONGEST_NAME]
            tally.began_earlier |= event.joined_late
            tally.closed = isinstance(event, events.ConnectionClose)
            if tally.closed and key in self.open:
                self._close(key, self.open.pop(key))

    def _close(self, key: ConnectionKey, tally: ConnectionTally) -> None:
        if tally.failed or tally.injected or tally.began_earlier:
            self.closed[key] = tally
            if len(self.closed) > MOST_CLOSED:
                self.closed.popitem(last=False)


_OF_A_CONNECTION = {events.ConnectionOpen, events.ConnectionClose, events.InspectionLost}
