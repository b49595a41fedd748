"""Every logged call, in a temporary database: a log can hold far more of them than memory."""

import math
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, starmap
from typing import Literal

import msgspec
from msgspec.structs import replace

from h2scope.config.errors import ConfigError
from h2scope.events import Call
from h2scope.explain.wording import short
from h2scope.state.callers import Caller, caller_of
from h2scope.state.endings import Ending
from h2scope.state.ledger import NO_PREFIX
from h2scope.wire import codes
from h2scope.wire.codes import UNKNOWN_METHOD

MOST_NAMES = 20_000
NEIGHBOURS = 8
LARGEST_COUNT = (1 << 62) - 1
# Of more quick successes than this, a share is enough to suggest how two clocks differ.
_QUICK_CALLS_BY_SHAPE = 50_000
# Many rows in one INSERT take half the time. Older SQLites allow 999 values.
_VALUES_A_STATEMENT = 980
_LONGEST_ID = 64
_REMEMBERED_ADDRESSES = 4096
# Envoy notes its decision to trace a request in the version digit of the UUID.
_TRACED_UUID = re.compile(r"(?<=^[0-9a-f]{8}-[0-9a-f]{4}-)[9ab](?=[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}$)")

IdKind = Literal["request_id", "trace_id"]
REQUEST_ID: IdKind = "request_id"
# The narrower comes first.
ID_KINDS: tuple[IdKind, ...] = (REQUEST_ID, "trace_id")
_ID_KEYS = {"request_id": "request_key(request_id)", "trace_id": "trace_id"}


class LoggedEnding(Ending, frozen=True):
    # The upstream, or a rule, had just sent GOAWAY on its connection.
    after_goaway: bool = False
    # As in `Call`.
    joined_late: bool = False
    method_inferred: bool = False
    status_inferred: bool = False

    def __str__(self) -> str:
        return super().__str__() + " (inferred)" * self.status_inferred


class SeenCall(msgspec.Struct, frozen=True, order=True, gc=False):
    """One call from one vantage. `vantage`, `method`, `outcome`, `caller` and `prefix` are indexes."""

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
    caller: int
    # Empty if it had none.
    trace_id: str
    request_id: str
    prefix: int
    # 1 if it looks like a stream or a blocking query, whose duration says nothing of the server.
    lasts: int

    @property
    def end(self) -> float:
        return self.start + self.duration


def id_of(call: SeenCall, kind: IdKind) -> str:
    """In the form in which it is compared."""
    return _request_key(call.request_id) if kind == REQUEST_ID else call.trace_id


def _request_key(request_id: str) -> str:
    return _TRACED_UUID.sub("4", request_id) if request_id[14:15] in ("9", "a", "b") else request_id


def went_well(call: Call) -> bool:
    """As far as can be told: a capture may be unable to read the status of a call that was answered."""
    return call.status == "OK" or (call.status == codes.UNSEEN_STATUS and call.routine and call.ended == "trailers")


def kept_id(sent: str | None) -> str:
    if sent is None or len(sent) <= _LONGEST_ID:
        return sent or ""
    return f"{sent[: _LONGEST_ID - 9]}…{zlib.crc32(sent.encode()):08x}"


_COLUMNS = SeenCall.__struct_fields__
_WIDTH = len(_COLUMNS)
_ROW = f"({','.join('?' * _WIDTH)})"


class CallTable:
    def __init__(self) -> None:
        self.methods: list[str] = []
        self.outcomes: list[LoggedEnding] = []
        # The first stands for those that are unknown, or one too many.
        self.callers = [Caller("", "", "")]
        self._caller_ids = {self.callers[0]: 0}
        self._by_address: dict[tuple[str | None, str | None, str | None], int] = {}
        self.prefixes = [NO_PREFIX]
        self._prefix_ids: dict[str, int] = {}
        self._method_ids: dict[str, int] = {}
        self._outcome_ids: dict[LoggedEnding, int] = {}
        self._by_shape = ""
        # The vantages with a call that `is_blurred`.
        self.blurred: set[int] = set()
        self._pending: list[object] = []
        # An empty name is SQLite's private database, which spills from memory to a file that nobody else can open.
        self.database = sqlite3.connect("", isolation_level=None)
        self.database.create_function("request_key", 1, _request_key, deterministic=True)
        self.database.executescript(
            f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-32768; CREATE TABLE calls ({', '.join(_COLUMNS)});BEGIN"
        )

    def close(self) -> None:
        self.database.close()

    def is_late(self, call: SeenCall) -> bool:
        """Its start is only when a capture first saw it, and its sizes are lower bounds."""
        return self.outcomes[call.outcome].joined_late

    def is_blurred(self, call: SeenCall) -> bool:
        """A search by its method and its start may not find it."""
        return self.is_late(call) or self.methods[call.method] == UNKNOWN_METHOD

    def method_of(self, call: SeenCall) -> str:
        """In words."""
        method = self.methods[call.method]
        if method == UNKNOWN_METHOD:
            return "an unknown method"
        return method + " (inferred)" * self.outcomes[call.outcome].method_inferred

    def method_id(self, method: str) -> int:
        found = self._method_ids.get(method)
        if found is None:
            name = short(method) if len(self.methods) < MOST_NAMES else "other"
            found = self._method_ids.setdefault(name, len(self.methods))
            if found == len(self.methods):
                self.methods.append(name)
        return found

    def prefix_id(self, detail: dict[str, object]) -> int:
        """Without --key-depth, --log-keys counts by whole keys."""
        prefix = detail.get("prefix") or detail.get("key")
        if not prefix or not isinstance(prefix, str):
            return 0
        name = short(prefix)
        if name not in self._prefix_ids and len(self.prefixes) >= MOST_NAMES:
            name = "(too many to name)"
        if name not in self._prefix_ids:
            self._prefix_ids[name] = len(self.prefixes)
            self.prefixes.append(name)
        return self._prefix_ids[name]

    def caller_id(self, address: str | None, subject: str | None, agent: str | None) -> int:
        found = self._by_address.get((address, subject, agent))
        if found is None:
            caller = Caller(short(subject or ""), short(caller_of(address or "").host), short(agent or ""))
            found = self._caller_ids.get(caller, 0)
            if caller not in self._caller_ids and len(self.callers) < MOST_NAMES:
                found = self._caller_ids[caller] = len(self.callers)
                self.callers.append(caller)
            if len(self._by_address) >= _REMEMBERED_ADDRESSES:
                self._by_address.clear()
            if sum(len(part or "") for part in (address, subject, agent)) < 1000:
                self._by_address[address, subject, agent] = found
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
        if len(self._pending) + _WIDTH > _VALUES_A_STATEMENT:
            self.flush()

    def index(self) -> None:
        """Once, after the last `add` and before any search."""
        self.flush()
        (count,) = self.database.execute("SELECT coalesce(max(rowid), 0) FROM calls").fetchone()
        self._by_shape = f"(ok = 0 OR duration > 0.25 OR rowid % {count // _QUICK_CALLS_BY_SHAPE + 1} = 0)"
        with needing_room():
            self.database.execute("CREATE INDEX by_start ON calls (vantage, method, ok, start)")
            self.database.execute(
                f"CREATE INDEX by_shape ON calls (method, request_bytes, ok, duration) WHERE {self._by_shape}"
            )
            if self.blurred:
                self.database.execute("CREATE INDEX by_end ON calls (vantage, ok, start + duration) WHERE ok = 0")
            for kind, key in _ID_KEYS.items():
                self.database.execute(
                    f"CREATE INDEX by_{kind} ON calls ({key}, method, vantage, ok, start) WHERE {kind} != ''"
                )
                self.database.execute(f"CREATE INDEX with_{kind} ON calls (vantage, ok, start) WHERE {kind} != ''")

    def starting_near(self, vantage: int, method: int, start: float, within: float) -> list[SeenCall]:
        """The nearest few on either side: of those that ended well, and apart from them of the rest."""
        where = "vantage = ? AND method = ?"
        found = self._nearest("by_start", where, (vantage, method), "start", start, within, NEIGHBOURS)
        return [call for call in found if not self.is_late(call)]

    def failing_near(self, vantage: int, end: float, within: float) -> list[SeenCall]:
        """The nearest few of any method, by their ends. Only if some vantage is `blurred`."""
        where = "ok = 0 AND vantage = ?"
        return list(self._nearest("by_end", where, (vantage,), "start + duration", end, within, NEIGHBOURS))

    def with_id(
        self, kind: IdKind, call: SeenCall, vantage: int, start: float, within: float = math.inf
    ) -> list[SeenCall]:
        """Likewise, among those that have this call's method and id."""
        where = f"{kind} != '' AND {_ID_KEYS[kind]} = ? AND method = ? AND vantage = ?"
        values = (id_of(call, kind), call.method, vantage)
        return list(self._nearest(f"by_{kind}", where, values, "start", start, within, NEIGHBOURS))

    def vantages_with_id(self, kind: IdKind, key: str, method: int) -> frozenset[int]:
        """One search for each, since any number of calls can have the same id."""
        where = f"{kind} != '' AND {_ID_KEYS[kind]} = ? AND method = ? AND vantage > ?"
        query, found = f"SELECT vantage FROM calls INDEXED BY by_{kind} WHERE {where} ORDER BY vantage LIMIT 1", [-1]
        while row := self.database.execute(query, (key, method, found[-1])).fetchone():
            found.append(row[0])
        return frozenset(found[1:])

    def some_with_id(self, kind: IdKind, vantage: int, most: int) -> Iterator[SeenCall]:
        """An even sample of those that ended well, and another of the rest."""
        calls = f"calls INDEXED BY with_{kind} WHERE {kind} != '' AND vantage = ? AND ok = ?"
        for ok in (0, 1):
            (count,) = self.database.execute(f"SELECT count(*) FROM {calls}", (vantage, ok)).fetchone()
            rows = self.database.execute(f"SELECT rowid FROM {calls}", (vantage, ok))
            for row in list(islice(rows, 0, None, count // most + 1)):
                yield SeenCall(*self.database.execute("SELECT * FROM calls WHERE rowid = ?", row).fetchone())

    def alike(self, call: SeenCall, within: float) -> list[SeenCall]:
        """From other vantages and at any time, the calls that asked as much and lasted about as long."""
        where, values = f"{self._by_shape} AND method = ? AND request_bytes = ?", (call.method, call.request_bytes)
        found = self._nearest("by_shape", where, values, "duration", call.duration, within, 2 * NEIGHBOURS)
        return [other for other in found if other.vantage != call.vantage and not self.is_late(other)]

    def named(self, names: Iterable[tuple[int, int | None, int | None]]) -> Iterator[SeenCall]:
        """By vantage, connection and stream. Without a stream, the connection's failed calls."""
        self.flush()
        rows = [(vantage, conn, -1 if stream is None else stream) for vantage, conn, stream in names]
        with needing_room():
            self.database.execute("CREATE TABLE IF NOT EXISTS named (v, c, s, PRIMARY KEY (v, c, s)) WITHOUT ROWID")
            self.database.execute("DELETE FROM named")
            self.database.executemany(
                "INSERT OR IGNORE INTO named VALUES (?, ?, ?)",
                [row for row in rows if all(abs(value or 0) <= LARGEST_COUNT for value in row)],
            )
        is_named = "SELECT 1 FROM named WHERE v = vantage AND c = conn AND (s = stream OR (s = -1 AND NOT ok))"
        return starmap(SeenCall, self.database.execute(f"SELECT * FROM calls WHERE EXISTS ({is_named})"))

    def _nearest(
        self, index: str, where: str, values: tuple[object, ...], column: str, middle: float, within: float, most: int
    ) -> Iterator[SeenCall]:
        for ok in (0, 1):
            for bounds, order, limit in ((">= ? AND {0} <= ?", "ASC", within), ("< ? AND {0} >= ?", "DESC", -within)):
                query = f"SELECT * FROM calls INDEXED BY {index} WHERE {where} AND ok = ? AND {column} "
                query += f"{bounds.format(column)} ORDER BY {column} {order} LIMIT {most}"
                rows = self.database.execute(query, (*values, ok, middle, middle + limit))
                yield from starmap(SeenCall, rows)

    def flush(self) -> None:
        values, self._pending = self._pending, []
        if values:
            with needing_room():
                self.database.execute(f"INSERT INTO calls VALUES {','.join([_ROW] * (len(values) // _WIDTH))}", values)


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ConfigError(f"no room for a temporary file ({error}); point TMPDIR at a folder with space") from None
