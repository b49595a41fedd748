"""The table of `h2scope top`: adding it up, and drawing it as text."""

import sys
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from h2scope.events import LoadRow
from h2scope.state.ledger import OTHER_ROWS, SUMS, Counts, Table, counts_of, key_of
from h2scope.state.units import format_duration, format_size
from h2scope.state.usage import UNINSPECTED
from h2scope.wire.text import printable

By = Literal["client", "method", "prefix"]
GROUPINGS: tuple[By, ...] = get_args(By)
ALL_ROWS = sys.maxsize
NO_PREFIXES = "No part of a key is shown without --key-depth. With --key-depth 2, keys are grouped as /registry/pods/."
_ESTIMATES = "~ marks an estimate: some of its load could not be counted apart, so its figures are lower bounds."
_BLIND = f"{UNINSPECTED} is traffic that h2scope cannot read, such as TLS that passes through. Only its bytes count."
_SHORTEST_NAME = 30


class Top(msgspec.Struct, kw_only=True):
    by: By
    # The time that it covers.
    since: str
    until: str
    rows: list[LoadRow]
    # All that has no row of its own, if there is any; and the sum of everything.
    other: LoadRow | None
    total: LoadRow
    proxy: str = ""
    notes: list[str] = []


def top_of(tables: Iterable[Table], by: By, since: str, until: str, most: int = ALL_ROWS) -> Top:
    whole, total = Table(ALL_ROWS), Counts()
    for table in tables:
        whole.absorb(table)
    for counts in (*whole.rows.values(), whole.other or Counts()):
        total.add(counts)
    total.estimate = False
    record = whole.as_record(most)
    notes = [_BLIND] * (UNINSPECTED in whole.rows)
    return Top(
        by=by,
        since=since,
        until=until,
        rows=record.rows,
        other=record.other,
        total=total.as_row("(total)"),
        notes=notes,
    )


def top_between(before: Top, after: Top) -> Top:
    """What was added from one reading of a running proxy to the next."""
    earlier, table = {key_of(row): row for row in before.rows}, Table(ALL_ROWS)
    rest = _less(after.total, before.total)
    for row in after.rows:
        added = _less(row, earlier.get(key_of(row)))
        if counts_of(added).weight():
            table.add(key_of(row), counts_of(added))
            rest = _less(replace(rest, watches=rest.watches - added.watches), added)
    table.other = counts_of(rest) if counts_of(rest).weight() else None
    return replace(top_of([table], after.by, before.until, after.until), proxy=after.proxy, notes=after.notes)


def top_lines(top: Top, width: int, most: int, rates: Mapping[object, tuple[float, float]] | None = None) -> list[str]:
    """`rates` are the calls and the bytes of a second now, by each row's key. The busiest then come first."""
    if rates is not None:
        top = replace(top, rows=sorted(top.rows, key=lambda row: -_busyness(rates.get(key_of(row)))))
    return [*table_lines(top, width, most, rates), *remarks_on(top, most)]


def remarks_on(top: Top, most: int) -> list[str]:
    return [*[_ESTIMATES] * any(row.estimate for row in top.rows[:most]), *map(printable, top.notes)]


def table_lines(
    top: Top, width: int, most: int, rates: Mapping[object, tuple[float, float]] | None = None
) -> list[str]:
    rows = top.rows
    rest = Counts()
    for row in [*rows[most:], *filter(None, [top.other])]:
        rest.add(counts_of(row))
    rest.estimate = False
    shown = [*rows[:most], *[rest.as_row(OTHER_ROWS)] * (len(rows) > most or top.other is not None)]
    titles = [*(["CALLS/S", "BYTES/S"] if rates is not None else []), "CALLS", "ERRORS", "SENT", "RECEIVED", "TIME"]
    table = [[*titles, "WATCHES", top.by.upper()]]
    for row in shown:
        now = None if rates is None else rates.get(key_of(row), (0.0, 0.0))
        pace = [] if now is None else ["", ""] if row.name == OTHER_ROWS else _rate_cells(*now)
        inferred = f" ({row.calls_inferred:,} inferred)" if row.calls_inferred and top.by == "method" else ""
        table.append([*pace, *_cells(row), ("~ " if row.estimate else "") + printable(row.name) + inferred])
    widths = [max(len(line[column]) for line in table) for column in range(len(titles) + 1)]
    room = max(_SHORTEST_NAME, width - sum(widths) - 2 * len(widths))
    return ["  ".join([*map(str.rjust, line, widths), _fitted(line[-1], room)]) for line in table]


def _less(row: LoadRow, earlier: LoadRow | None) -> LoadRow:
    """A row that was dropped and made again can have shrunk. Open watches are no sum over time, and stay."""
    if earlier is None:
        return row
    return replace(row, **{name: max(0, getattr(row, name) - getattr(earlier, name)) for name in (*SUMS, "time_s")})


def _busyness(rate: tuple[float, float] | None) -> int:
    counts = Counts()
    counts.calls, counts.response_bytes = (round(rate[0] * 100), round(rate[1] * 100)) if rate else (0, 0)
    return counts.weight()


def _rate_cells(calls: float, size: float) -> list[str]:
    return [f"{calls:,.0f}" if calls >= 10 or not calls else f"{calls:.1f}", format_size(round(size))]


def _cells(row: LoadRow) -> list[str]:
    sizes = [format_size(row.request_bytes), format_size(row.response_bytes)]
    return [f"{row.calls:,}", f"{row.errors:,}", *sizes, format_duration(row.time_s), f"{row.watches:,}"]


def _fitted(name: str, room: int) -> str:
    """Names differ at either end: in a subject or a user agent, in a service or a method."""
    return name if len(name) <= room else f"{name[: (room - 1) // 2]}…{name[-(room // 2) :]}"
