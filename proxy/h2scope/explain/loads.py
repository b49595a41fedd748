"""The `load` events of each listener, added up as they are read."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from h2scope.events import Load, LoadRow, LoadTable
from h2scope.explain.calls import LARGEST_COUNT
from h2scope.explain.findings import seconds_or
from h2scope.explain.witnesses import Vantage
from h2scope.explain.wording import short
from h2scope.state.ledger import SUMS, Ledger, ledger_of
from h2scope.state.recent import Recent

MOST_ROWS, FEWEST_ROWS = 1000, 20
_ROWS_IN_ALL = 16_000
# A day has 1,440 for each listener.
_REMEMBERED = 100_000
_LONGEST_TIME = 1e15
_MOST_RUNS = 200

Span = tuple[float, float]


@dataclass
class Sum:
    """Of some intervals. It has no open watches, since those are not added up over time."""

    ledger: Ledger
    # By the number of a run, from the start of its first interval to the end of its last.
    spans: dict[int, Span] = field(default_factory=dict)

    def cover(self, run: int, since: float, until: float) -> None:
        first, last = self.spans.get(run, (since, until))
        self.spans[run] = min(first, since), max(last, until)
        if len(self.spans) > _MOST_RUNS:
            del self.spans[next(iter(self.spans))]


@dataclass
class Book:
    """An interval cannot be split, so those that pass an edge of the window are kept apart."""

    inside: Sum
    on_the_edge: Sum
    shows_prefixes: bool = False
    # The rows with open watches, of the last interval that ended in the window; and when that was.
    watching: Load | None = None
    watched_at: float = 0.0


class Loads:
    def __init__(self) -> None:
        self.books: dict[Vantage, Book] = {}
        # The runs that wrote any, in the window or not.
        self.runs: dict[Vantage, set[int]] = defaultdict(set)
        self._seen: Recent[bool] = Recent(_REMEMBERED)

    def add(self, load: Load, vantage: Vantage, at: float) -> None:
        witness, since = vantage.witness, min(seconds_or(load.since, at), at)
        run, parts = witness.runs[-1].number, (witness.window.part(since), witness.window.part(at))
        self.runs[vantage].add(run)
        if parts in (("before", "before"), ("after", "after")):
            return
        book = self.books.get(vantage) or self._open(vantage)
        book.shows_prefixes |= load.prefixes is not None
        load = replace(
            load,
            clients=_bounded(load.clients),
            methods=_bounded(load.methods),
            prefixes=load.prefixes and _bounded(load.prefixes),
        )
        if parts[1] == "inside" and at >= book.watched_at:
            book.watching, book.watched_at = _watches_of(load), at
        own = book.inside if parts == ("inside", "inside") else book.on_the_edge
        own.cover(run, since, at)
        # Copies of a log can overlap. A capture's events bear its file's name.
        identity = hash((not witness.is_capture and witness.name, vantage.listener, since, at))
        if not self._seen.get(identity):
            self._seen.set(identity, True)
            more = ledger_of(load)
            more.forget_watches()
            own.ledger.absorb(more)

    def _open(self, vantage: Vantage) -> Book:
        rows = max(FEWEST_ROWS, min(MOST_ROWS, _ROWS_IN_ALL // (len(self.books) + 1) ** 2))
        book = self.books[vantage] = Book(Sum(Ledger(rows)), Sum(Ledger(rows)))
        return book


def _watches_of(load: Load) -> Load:
    def watched(table: LoadTable) -> LoadTable:
        rows = [_only_watches(row) for row in table.rows[:MOST_ROWS] if row.watches]
        return LoadTable(rows=rows, other=_only_watches(table.other) if table.other and table.other.watches else None)

    prefixes = load.prefixes and watched(load.prefixes)
    return Load(since="", clients=watched(load.clients), methods=watched(load.methods), prefixes=prefixes)


def _only_watches(row: LoadRow) -> LoadRow:
    return replace(row, time_s=0.0, **dict.fromkeys(SUMS, 0))


def _bounded(table: LoadTable) -> LoadTable:
    return LoadTable(rows=list(map(_bounded_row, table.rows)), other=table.other and _bounded_row(table.other))


def _bounded_row(row: LoadRow) -> LoadRow:
    """A log can hold any number and any text."""
    texts = ("name", "subject", "host", "user_agent", "address")
    return replace(
        row,
        time_s=min(max(row.time_s, 0.0), _LONGEST_TIME),
        **{name: min(max(getattr(row, name), 0), LARGEST_COUNT) for name in (*SUMS, "watches")},
        **{name: getattr(row, name) and short(getattr(row, name)) for name in texts},
    )
