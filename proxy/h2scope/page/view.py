"""An archive as the page draws it. The live page and the report get the same records, and only draw them."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain, starmap

import msgspec

from h2scope import events
from h2scope.outputs.census import Cell, ConnectionKey, ConnectionTally
from h2scope.outputs.facets import Facets
from h2scope.outputs.history import Archive, Entry
from h2scope.page.marks import Mark, Viewpoint, mark_of


class Counted(msgspec.Struct, kw_only=True):
    """When all the events of one kind happened."""

    id: int
    place: Viewpoint
    sort: str
    failure: bool
    in_histogram: bool
    injected: bool
    sender: str | None
    method: str | None
    codes: tuple[str, ...]
    cells: list[Cell]


class Tallied(msgspec.Struct, kw_only=True):
    """What all the events of one connection add up to."""

    key: str
    conn: int
    place: Viewpoint
    client: str | None
    first: float
    last: float
    closed: bool
    began_earlier: bool
    failed: bool
    injected: bool
    failed_calls: Cell | None
    # How many of those each `Counted` has, by its id. It may leave some out.
    by_series: dict[int, int]
    is_exact: bool


class View:
    """Of one running proxy. A report has many, and overrides the first four methods."""

    def __init__(self, archive: Archive, is_capture: bool = False) -> None:
        self.archive = archive
        self._is_capture = is_capture

    def place(self, proxy: str, listener: str | None) -> Viewpoint:
        return Viewpoint(listener or proxy, proxy, self._is_capture)

    def key(self, proxy: str, run: str, conn: int) -> str:
        return str(conn)

    def skew(self, proxy: str) -> float:
        return 0.0

    def mark(self, entry: Entry) -> Mark:
        event = events.decode(entry[1])
        at, key = datetime.fromisoformat(event.time).timestamp(), str(event.conn) if event.conn else None
        return mark_of(entry[0], event, at, self.place(event.proxy, event.listener), key)

    def totals(self) -> dict[str, object]:
        archive = self.archive
        return {
            "last": archive.last,
            "held": archive.held,
            "tallied": len(archive.census.open) + len(archive.census.closed),
            "all_failed_calls": archive.census.failed_calls,
            "failed_connections": archive.census.failed_closes,
            "thinned": list(self._notes()),
            "whole_after": archive.whole_after,
            "tallies_all_open": not archive.census.highest_forgotten,
            "is_lumped": archive.census.is_lumped,
        }

    def _notes(self) -> Iterator[str]:
        archive = self.archive
        if thinned := archive.last - archive.held:
            yield (
                f"The timeline leaves out {thinned:,} of {archive.last:,} events. It keeps the first and the latest of "
                "each kind of failure. The histogram and the legend count all events."
            )
        if archive.folded:
            yield f"In a flood, {archive.folded:,} routine events were counted in the metrics and not logged."
        if archive.census.is_lumped:
            yield "There are too many kinds of event to count each apart, so a filtered count can be too low."

    def series(self, after: int = 0) -> Iterator[Counted]:
        """Those that an event after this number has changed, as they are now, however late they are read."""
        changed = [
            (series.number, *key, series.cells)
            for key, series in self.archive.census.series.items()
            if series.changed > after
        ]
        return starmap(self._counted, changed)

    def tallies(self, after: int = 0) -> Iterator[Tallied]:
        """Likewise, as far as their counts go."""
        census = self.archive.census
        changed = [
            (key, tally, tally.failed_calls, tally.by_series and tally.by_series.copy())
            for key, tally in chain(census.open.items(), census.closed.items())
            if tally.changed > after
        ]
        return starmap(self._tallied, changed)

    def _counted(self, number: int, proxy: str, listener: str | None, facets: Facets, cells: list[Cell]) -> Counted:
        skew = self.skew(proxy)
        return Counted(
            id=number,
            place=self.place(proxy, listener),
            sort=facets.sort,
            failure=facets.is_failure,
            in_histogram=facets.in_histogram,
            injected=facets.injected,
            sender=facets.sender,
            method=facets.method,
            codes=facets.codes,
            cells=[(first - skew, last - skew, count) for first, last, count in cells],
        )

    def _tallied(
        self, key: ConnectionKey, tally: ConnectionTally, calls: Cell | None, by_series: dict[int, int] | None
    ) -> Tallied:
        proxy, run, conn = key
        skew, place = self.skew(proxy), self.place(proxy, tally.listener)
        return Tallied(
            key=self.key(proxy, run, conn),
            conn=conn,
            place=place,
            client=tally.client,
            first=tally.first - skew,
            last=tally.last - skew,
            closed=tally.closed,
            began_earlier=tally.began_earlier and place.is_capture,
            failed=tally.failed,
            injected=tally.injected,
            failed_calls=calls and (calls[0] - skew, calls[1] - skew, calls[2]),
            by_series=by_series or {},
            is_exact=tally.is_exact,
        )
