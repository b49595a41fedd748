"""Keeps one connection's flood of routine resets out of the log and the history, and says how many events that was."""

from dataclasses import dataclass

from h2scope.events import Call, ConnectionClose, Event, Goaway, Limit, RstStream
from h2scope.state.scope import Scope

WINDOW = 10.0


@dataclass(slots=True)
class _Flood:
    listener: str | None
    since: float
    frames: int = 0
    folded: int = 0
    # That of the latest reset that was folded. The event of its call comes next.
    stream: int = 0


class Floods:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._most = scope.limits.resets
        # Oldest first.
        self._by_conn: dict[int | None, _Flood] = {}

    def folds(self, event: Event, now: float) -> bool:
        if isinstance(event, (RstStream, Goaway)):
            return event.routine and self._folds_frame(event, now)
        flood = self._by_conn.get(event.conn)
        if flood is None:
            return False
        if isinstance(event, ConnectionClose):
            self._end(event.conn, now)
        elif isinstance(event, Call) and event.routine and event.stream == flood.stream:
            flood.folded += 1
            return True
        return False

    def end_due(self, now: float, all_of_them: bool = False) -> None:
        for conn, flood in list(self._by_conn.items()):
            if now - flood.since < WINDOW and not all_of_them:
                return
            self._end(conn, now)

    def _folds_frame(self, event: RstStream | Goaway, now: float) -> bool:
        flood = self._by_conn.get(event.conn)
        if flood is None or now - flood.since >= WINDOW:
            self._end(event.conn, now)
            flood = self._by_conn[event.conn] = _Flood(event.listener, now)
        if isinstance(event, RstStream) and not event.after_end and (event.age_s or 0.0) > now - flood.since:
            return False  # cancelling all that was open is no flood, however much that is
        flood.frames += 1
        if flood.frames <= self._most:
            return False
        flood.folded += 1
        flood.stream = event.stream if isinstance(event, RstStream) else 0
        return True

    def _end(self, conn: int | None, now: float) -> None:
        flood = self._by_conn.pop(conn, None)
        if flood is not None and flood.folded:
            effect = f"{flood.folded:,} routine events were counted and not logged; the connection is still inspected"
            event = Limit(limit="resets", value=self._most, effect=effect, folded=flood.folded)
            event.listener, event.conn = flood.listener, conn
            self._scope.limits_passed["resets"] = self._scope.limits_passed.get("resets", 0) + 1
            self._scope.emit(event, now)
