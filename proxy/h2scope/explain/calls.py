"""Every logged call, in a temporary database: a log can hold far more of them than memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import starmap

import msgspec
from msgspec.structs import replace

from h2scope.config.errors import ConfigError
from h2scope.explain.wording import short
from h2scope.state.endings import Ending

MOST_NAMES = 20_000
NEIGHBOURS = 8
LARGEST_COUNT = (1 << 62) - 1
# Of more quick successes than this, a share is enough to suggest how two clocks differ.
_QUICK_CALLS_BY_SHAPE = 50_000
# Many rows in one INSERT take half the time. Older SQLites allow 999 values.
_VALUES_A_STATEMENT = 980


class LoggedEnding(Ending, frozen=True):
    # The upstream, or a rule, had just sent GOAWAY on its connection.
    after_goaway: bool = False


class SeenCall(msgspec.Struct, frozen=True, order=True, gc=False):
    """One call from one vantage. `vantage`, `method` and `outcome` are indexes."""

    vantage: int
    method: int
    # 1 if it ended well. SQLite takes an int several times faster than a bool.
    ok: int
    start: float
    duration: float
    request_bytes: int
    response_bytes: int
    outcome: int
    conn: int
    stream: int
    silence: float
    # 1 if it ended with the client having spoken last.
    waiting: int

    @property
    def end(self) -> float:
        return self.start + self.duration


_COLUMNS = SeenCall.__struct_fields__
_WIDTH = len(_COLUMNS)
_ROW = f"({','.join('?' * _WIDTH)})"


class CallTable:
    def __init__(self) -> None:
        self.methods: list[str] = []
        self.outcomes: list[LoggedEnding] = []
        self._method_ids: dict[str, int] = {}
        self._outcome_ids: dict[LoggedEnding, int] = {}
        self._by_shape = ""
        self._pending: list[object] = []
        # An empty name is SQLite's private database, which spills from memory to a file that nobody else can open.
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(
            f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-32768; CREATE TABLE calls ({', '.join(_COLUMNS)});BEGIN"
        )

    def close(self) -> None:
        self._database.close()

    def method_id(self, method: str) -> int:
        found = self._method_ids.get(method)
        if found is None:
            name = short(method) if len(self.methods) < MOST_NAMES else "other"
            found = self._method_ids.setdefault(name, len(self.methods))
            if found == len(self.methods):
                self.methods.append(name)
        return found

    def outcome_id(self, outcome: LoggedEnding) -> int:
        found = self._outcome_ids.get(outcome)
        if found is None:
            outcome = replace(outcome, rule=outcome.rule and short(outcome.rule))
            if len(self.outcomes) >= MOST_NAMES:
                outcome = replace(outcome, code=None, http_status=0, rule=outcome.rule and "?")
            found = self._outcome_ids.setdefault(outcome, len(self.outcomes))
            if found == len(self.outcomes):
                self.outcomes.append(outcome)
        return found

    def add(self, row: tuple[object, ...]) -> None:
        """The fields of a `SeenCall`, in order."""
        self._pending += row
        if len(self._pending) >= _VALUES_A_STATEMENT:
            self._flush()

    def index(self) -> None:
        """Once, after the last `add` and before any search."""
        self._flush()
        (count,) = self._database.execute("SELECT coalesce(max(rowid), 0) FROM calls").fetchone()
        self._by_shape = f"(ok = 0 OR duration > 0.25 OR rowid % {count // _QUICK_CALLS_BY_SHAPE + 1} = 0)"
        with _needing_room():
            self._database.execute("CREATE INDEX by_start ON calls (vantage, method, ok, start)")
            self._database.execute(
                f"CREATE INDEX by_shape ON calls (method, request_bytes, ok, duration) WHERE {self._by_shape}"
            )

    def starting_near(self, vantage: int, method: int, start: float, within: float) -> list[SeenCall]:
        """The nearest few on either side: of those that ended well, and apart from them of the rest."""
        where = "vantage = ? AND method = ?"
        return list(self._nearest(where, (vantage, method), "start", start, within, NEIGHBOURS))

    def alike(self, call: SeenCall, within: float) -> list[SeenCall]:
        """From other vantages and at any time, the calls that asked as much and lasted about as long."""
        where, values = f"{self._by_shape} AND method = ? AND request_bytes = ?", (call.method, call.request_bytes)
        found = self._nearest(where, values, "duration", call.duration, within, 2 * NEIGHBOURS)
        return [other for other in found if other.vantage != call.vantage]

    def named(self, names: Iterable[tuple[int, int | None, int | None]]) -> Iterator[SeenCall]:
        """By vantage, connection and stream. Without a stream, the connection's failed calls. Only once."""
        rows = [(vantage, conn, -1 if stream is None else stream) for vantage, conn, stream in names]
        with _needing_room():
            self._database.execute("CREATE TABLE named (v, c, s, PRIMARY KEY (v, c, s)) WITHOUT ROWID")
            self._database.executemany(
                "INSERT OR IGNORE INTO named VALUES (?, ?, ?)",
                [row for row in rows if all(abs(value or 0) <= LARGEST_COUNT for value in row)],
            )
        is_named = "SELECT 1 FROM named WHERE v = vantage AND c = conn AND (s = stream OR (s = -1 AND NOT ok))"
        return starmap(SeenCall, self._database.execute(f"SELECT * FROM calls WHERE EXISTS ({is_named})"))

    def _nearest(
        self, where: str, values: tuple[int, int], column: str, middle: float, within: float, most: int
    ) -> Iterator[SeenCall]:
        for ok in (0, 1):
            for bounds, order, limit in ((">= ? AND {0} <= ?", "ASC", within), ("< ? AND {0} >= ?", "DESC", -within)):
                query = f"SELECT * FROM calls WHERE {where} AND ok = ? AND {column} {bounds.format(column)}"
                rows = self._database.execute(
                    f"{query} ORDER BY {column} {order} LIMIT {most}", (*values, ok, middle, middle + limit)
                )
                yield from starmap(SeenCall, rows)

    def _flush(self) -> None:
        values, self._pending = self._pending, []
        if values:
            with _needing_room():
                self._database.execute(f"INSERT INTO calls VALUES {','.join([_ROW] * (len(values) // _WIDTH))}", values)


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ConfigError(f"no room for a temporary file ({error}); point TMPDIR at a folder with space") from None
