"""Load added up by client, by method and by key prefix, in bounded memory."""

from __future__ import annotations

from typing import Final

from h2scope.events import Load, LoadRow, LoadTable
from h2scope.state.callers import Caller

# A small call costs a server about as much as sending this many bytes.
CALL_WEIGHT: Final = 4096
OTHER_ROWS: Final = "(all others)"
NO_PREFIX: Final = "(no prefix)"
# The whole numbers of a row that grow with time.
SUMS: Final = ("calls", "calls_inferred", "errors", "bytes", "request_bytes", "response_bytes", "watches_opened")


class Counts:
    """The fields are described in `LoadRow`."""

    def __init__(self) -> None:
        self.calls = 0
        self.calls_inferred = 0
        self.errors = 0
        self.request_bytes = 0
        self.response_bytes = 0
        self.seconds = 0.0
        self.watches = 0
        self.watches_opened = 0
        self.address = ""
        self.estimate = False
        # In a table: the most that it can have lost before it got its row.
        self.unseen_weight = 0

    def add(self, more: Counts) -> None:
        self.calls += more.calls
        self.calls_inferred += more.calls_inferred
        self.errors += more.errors
        self.request_bytes += more.request_bytes
        self.response_bytes += more.response_bytes
        self.seconds += more.seconds
        self.watches += more.watches
        self.watches_opened += more.watches_opened
        self.address = more.address or self.address
        self.estimate = self.estimate or more.estimate

    def weight(self) -> int:
        """Time is left out, since the victims of a heavy client wait as long as it does."""
        calls = self.calls + max(self.watches, self.watches_opened)
        return calls * CALL_WEIGHT + self.request_bytes + self.response_bytes

    def as_row(self, key: object) -> LoadRow:
        row = LoadRow(
            name=str(key), calls=self.calls, errors=self.errors, bytes=self.request_bytes + self.response_bytes,
            request_bytes=self.request_bytes, response_bytes=self.response_bytes, time_s=round(self.seconds, 6),
            watches=self.watches, watches_opened=self.watches_opened, estimate=self.estimate,
            calls_inferred=self.calls_inferred,
        )  # fmt: skip
        if isinstance(key, Caller):
            row.subject, row.host, row.user_agent = key.subject or None, key.host, key.agent or None
            row.address = self.address or None
        return row


def counts_of(row: LoadRow) -> Counts:
    counts = Counts()
    counts.calls, counts.errors, counts.seconds = row.calls, row.errors, row.time_s
    counts.request_bytes, counts.response_bytes = row.request_bytes, row.response_bytes
    counts.watches, counts.watches_opened = row.watches, row.watches_opened
    counts.address, counts.estimate, counts.calls_inferred = row.address or "", row.estimate, row.calls_inferred
    return counts


def key_of(row: LoadRow) -> object:
    return row.name if row.host is None else Caller(row.subject or "", row.host, row.user_agent or "")


class Table:
    """When it is full, the lighter half of its rows goes into `other`. So a heavy row stays, and the sum is exact."""

    def __init__(self, most: int) -> None:
        self.rows: dict[object, Counts] = {}
        self.other: Counts | None = None
        self._most = most
        self._heaviest_dropped = 0

    def add(self, key: object, counts: Counts) -> None:
        row = self.rows.get(key)
        if row is None:
            if len(self.rows) >= self._most:
                self._make_room()
            row = self.rows[key] = Counts()
            row.estimate = self.other is not None
            row.unseen_weight = self._heaviest_dropped
        row.add(counts)

    def absorb(self, more: Table) -> None:
        for key, row in more.rows.items():
            self.add(key, row)
        if more.other is not None:
            for key, row in self.rows.items():
                row.estimate = row.estimate or key not in more.rows
            self._drop(more.other)

    def forget_watches(self) -> None:
        """Open watches are not added up over time, so this comes before a later table is absorbed."""
        for row in self.rows.values():
            row.watches = 0
        if self.other is not None:
            self.other.watches = 0

    def as_record(self, most: int) -> LoadTable:
        heaviest = sorted(self.rows.items(), key=lambda item: -item[1].weight())
        rest = [row for _, row in heaviest[most:]] + ([] if self.other is None else [self.other])
        other = Counts()
        for row in rest:
            other.add(row)
        other.estimate = False
        rows = [row.as_row(key) for key, row in heaviest[:most]]
        return LoadTable(rows=rows, other=other.as_row(OTHER_ROWS) if rest else None)

    def _make_room(self) -> None:
        # With what it may have lost, a steady newcomer outweighs the old rows in the end.
        lightest = sorted(self.rows.items(), key=lambda item: item[1].weight() + item[1].unseen_weight)
        for key, row in lightest[: (self._most + 1) // 2]:
            self._heaviest_dropped = max(self._heaviest_dropped, row.weight() + row.unseen_weight)
            self._drop(row)
            del self.rows[key]

    def _drop(self, counts: Counts) -> None:
        other = self.other = self.other or Counts()
        other.add(counts)


def table_of(record: LoadTable) -> Table:
    table = Table(len(record.rows) + 1)
    for row in record.rows:
        table.add(key_of(row), counts_of(row))
    table.other = None if record.other is None else counts_of(record.other)
    return table


class Ledger:
    """`prefixes` stays empty unless keys may be shown."""

    def __init__(self, most: int) -> None:
        self.clients = Table(most)
        self.methods = Table(most)
        self.prefixes = Table(most)

    def add(self, caller: Caller, method: str, prefix: str | None, counts: Counts) -> None:
        self.clients.add(caller, counts)
        self.methods.add(method, counts)
        if prefix is not None:
            self.prefixes.add(prefix or NO_PREFIX, counts)

    def absorb(self, more: Ledger) -> None:
        self.clients.absorb(more.clients)
        self.methods.absorb(more.methods)
        self.prefixes.absorb(more.prefixes)

    def forget_watches(self) -> None:
        for table in (self.clients, self.methods, self.prefixes):
            table.forget_watches()

    def table(self, by: str) -> Table:
        return self.clients if by == "client" else self.methods if by == "method" else self.prefixes


def ledger_of(load: Load) -> Ledger:
    ledger = Ledger(1)
    ledger.clients, ledger.methods = table_of(load.clients), table_of(load.methods)
    if load.prefixes is not None:
        ledger.prefixes = table_of(load.prefixes)
    return ledger
