"""The load of the times that no `load` event covers, counted from the calls and the closes that were logged."""

import math
from typing import NamedTuple

from h2scope.events import ConnectionClose
from h2scope.explain.calls import LARGEST_COUNT, CallTable, needing_room
from h2scope.state.callers import Caller, caller_of
from h2scope.state.ledger import Counts, Ledger
from h2scope.state.usage import UNINSPECTED

_BATCH = 500
# A stream that began before the gap passed some of its bytes outside it.
_CALLS = """
    WITH own AS (
        SELECT post, is_whole, conn, start, start + duration AS ended,
            {caller} AS caller, method, prefix, outcome, ok, lasts, duration, request_bytes, response_bytes,
            lasts AND start < since AS began_earlier
        FROM calls CROSS JOIN gaps ON place = vantage AND since < start + duration AND start + duration <= until
        {once_each}
    ), placed AS (
        SELECT *, (
            SELECT caller FROM counted
            WHERE counted.post = own.post AND counted.conn = own.conn AND opened <= ended AND ended <= closed + 1e-5
        ) AS closer FROM own
    )
    SELECT post, is_whole, closer, caller, method, prefix, outcome, ok, lasts, began_earlier,
        count(*), total(request_bytes), total(response_bytes), total(duration), min(start)
    FROM placed GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
"""
# Sorting the calls to find their repeats takes a third of the time for a large log.
_CALLS_ONCE_EACH = _CALLS.format(caller="max(caller)", once_each="GROUP BY post, start, conn, stream")
_ALL_CALLS = _CALLS.format(caller="caller", once_each="")
_COUNTED = """
    CREATE TABLE counted AS
    SELECT post, is_whole, conn, opened, closed, caller, is_blind, calls, asked, answered
    FROM closes CROSS JOIN gaps ON place = vantage AND since <= opened + 1e-5 AND since < closed AND closed <= until
    GROUP BY post, conn, closed
"""
_CLOSES = """
    SELECT post, is_whole, caller, is_blind, total(calls), total(asked), total(answered), min(opened)
    FROM counted GROUP BY 1, 2, 3, 4
"""


class Uncovered(NamedTuple):
    """A time in one run, by its own clock. What ended just at `since` does not belong to it."""

    post: int
    vantage: int
    since: float
    until: float
    # Every call was logged.
    is_whole: bool


class Recounted:
    def __init__(self, rows: int) -> None:
        self.ledger = Ledger(rows)
        self.has_prefixes = False
        # When the first of what it counts began, which can be before the log does.
        self.earliest = math.inf
        # Some came from a log with every call, and some from one without.
        self.from_calls = False
        self.from_closes = False
        # The bytes of some streams were left out, since they began before the time that is counted.
        self.has_cut_streams = False


class Recount:
    """Copies of one log hold the same events, which count once."""

    def __init__(self, table: CallTable) -> None:
        self._table, self._database = table, table.database
        self._pending: list[tuple[object, ...]] = []
        self._database.execute(
            "CREATE TABLE closes (vantage, conn, opened, closed, caller, is_blind, calls, asked, answered)"
        )

    def add_close(self, vantage: int, close: ConnectionClose, at: float) -> None:
        is_blind = close.inspection != "full" and not close.calls and close.client_bytes > 0
        if is_blind or close.calls > 0:
            subject = caller_of(close.client, close.tls).subject
            caller = self._table.caller_id(close.client, subject, close.user_agent)
            counts = (count & LARGEST_COUNT for count in (close.calls, close.client_bytes, close.upstream_bytes))
            conn = (close.conn or 0) & LARGEST_COUNT
            self._pending.append((vantage, conn, at - close.age_s, at, caller, is_blind, *counts))
            if len(self._pending) >= _BATCH:
                self._flush()

    def in_gaps(self, gaps: list[Uncovered], rows: int, may_repeat: bool) -> dict[int, Recounted]:
        """By post. Only once."""
        found = {gap.post: Recounted(rows) for gap in gaps}
        self._table.flush()
        self._flush()
        with needing_room():
            self._database.execute("CREATE TABLE gaps (post, place, since, until, is_whole)")
            self._database.execute("CREATE INDEX by_place ON gaps (place)")
            self._database.executemany("INSERT INTO gaps VALUES (?, ?, ?, ?, ?)", gaps)
            self._database.execute(_COUNTED)
            self._database.execute("CREATE INDEX by_conn ON counted (post, conn)")
            for post, *row in self._database.execute(_CLOSES) if gaps else ():
                self._add_closes(found[post], *row)
            for post, *row in self._database.execute(_CALLS_ONCE_EACH if may_repeat else _ALL_CALLS) if gaps else ():
                self._add_calls(found[post], _Alike(*row))
        return found

    def _add_closes(self, own: Recounted, is_whole: bool, caller: int, is_blind: bool, *sums: float) -> None:
        counts = Counts()
        counts.calls, counts.request_bytes, counts.response_bytes = map(int, sums[:3])
        own.earliest = min(own.earliest, sums[3])
        if is_blind:
            own.ledger.add(self._caller(caller), UNINSPECTED, UNINSPECTED, counts)
        elif not is_whole:
            counts.estimate = True
            own.ledger.clients.add(self._caller(caller), counts)
        own.from_calls, own.from_closes = own.from_calls or is_whole, own.from_closes or not is_whole

    def _add_calls(self, own: Recounted, alike: "_Alike") -> None:
        table, counts = self._table, Counts()
        outcome = table.outcomes[alike.outcome]
        counts.calls = alike.calls if outcome.how != "unseen" else 0
        counts.calls_inferred = counts.calls * outcome.method_inferred
        counts.errors = 0 if alike.ok or (alike.lasts and outcome.routine) else counts.calls
        counts.seconds = alike.seconds if counts.calls and not alike.lasts else 0.0
        counts.estimate = bool(alike.began_earlier or not alike.is_whole)
        if not alike.began_earlier:
            counts.request_bytes, counts.response_bytes = int(alike.asked), int(alike.answered)
        own.has_cut_streams |= bool(alike.began_earlier)
        own.earliest = min(own.earliest, alike.start)
        own.has_prefixes |= bool(alike.prefix)
        own.from_calls, own.from_closes = own.from_calls or alike.is_whole, own.from_closes or not alike.is_whole
        own.ledger.methods.add(table.methods[alike.method], counts)
        own.ledger.prefixes.add(table.prefixes[alike.prefix], counts)
        caller = self._caller(alike.caller)
        if alike.closer is not None and not alike.is_whole:
            # Its connection's close has counted it.
            counts.calls = counts.calls_inferred = counts.request_bytes = counts.response_bytes = 0
            caller = self._caller(alike.closer)
        elif alike.closer is not None:
            # In older logs only a close has the certificate.
            closer = self._caller(alike.closer)
            caller = Caller(caller.subject or closer.subject, closer.host, caller.agent)
        own.ledger.clients.add(caller, counts)

    def _caller(self, number: int) -> Caller:
        caller = self._table.callers[number]
        return caller if caller.host else caller._replace(host="(unknown address)")

    def _flush(self) -> None:
        rows, self._pending = self._pending, []
        with needing_room():
            self._database.executemany("INSERT INTO closes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


class _Alike(NamedTuple):
    """A row of `_CALLS`. `closer` is the client that the close of their connection names, if that was counted."""

    is_whole: bool
    closer: int | None
    caller: int
    method: int
    prefix: int
    outcome: int
    ok: bool
    lasts: bool
    began_earlier: bool
    calls: int
    asked: float
    answered: float
    seconds: float
    start: float
