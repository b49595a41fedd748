"""What one run of the command did, gathered from the proxy's events. Times are seconds since it was started."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from h2scope import events
from h2scope.app.command import BACKGROUND

# Of each method's calls, this many of the first and this many of the latest are kept.
_KEPT_CALLS = 300
_MOST_METHODS = 100
_MOST_CONNECTIONS = 1000
_KEPT_OUTPUT = 2000


class Span(NamedTuple):
    """One call. It is still open while `ended` is infinite."""

    method: str
    conn: int
    stream: int
    started: float
    ended: float = math.inf
    requests: int = 0
    answers: int = 0
    size: int = 0
    timeout: float = 0.0
    grpc: bool = True
    ok: bool = False
    by_server: bool = False
    # An injected fault ended it.
    harmed: bool = False

    @property
    def was_served(self) -> bool:
        return not self.harmed and (self.ok or self.answers > 0)


class Transcript:
    def __init__(self) -> None:
        # Unix time.
        self.began = 0.0
        self.now = 0.0
        self.is_over = False
        # None if it was still running. A negative one is a signal.
        self.status: int | None = None
        self.background_status = 0
        self.output = b""
        self.background_output = b""
        # When it first wrote to standard error; or first did so after the fault, if it has.
        self.complained_at: float | None = None
        self.counts: Counter[str] = Counter()
        self.successes = 0
        self.harms = 0
        self.open: list[Span] = []
        # When each was opened and closed.
        self.connections: dict[int, tuple[float, float]] = {}
        self.connected_at = math.inf
        self.reconnected_at = -math.inf
        # The server answered on a connection whose calls the proxy cannot read.
        self.is_blind = False
        self.firings: Counter[str] = Counter()
        self.first_fired = math.inf
        self.last_fired = -math.inf
        self.last_harm: dict[str, float] = {}
        # Those that a fault ended, less those that were created since.
        self.lost_watches = 0
        # A watch began beyond what the one before it had got, or below what was compacted.
        self.skips_ahead = False
        self.wants_compacted = False
        self._ended_watch: events.Watch | None = None
        self.ttls: set[int] = set()
        self.findings: dict[str, events.Finding] = {}
        self._first: dict[str, list[Span]] = {}
        self._latest: dict[str, deque[Span]] = {}

    @property
    def age(self) -> float:
        """Counted from its first connection, since a start can take any time."""
        return max(0.0, self.now - self.connected_at)

    @property
    def has_fired(self) -> bool:
        return bool(self.firings)

    @property
    def has_failed(self) -> bool:
        return bool(self.status or self.background_status)

    @property
    def troubled_at(self) -> float:
        return max([self.last_fired, *self.last_harm.values()])

    @property
    def complaint_delay(self) -> float:
        """From the first fault to the next words on standard error."""
        is_after = self.complained_at is not None and self.complained_at >= self.first_fired
        return (self.complained_at or 0.0) - self.first_fired if is_after else math.inf

    @property
    def _was_stopped(self) -> bool:
        return self.is_over and self.status is None

    def methods(self) -> list[str]:
        return list(dict.fromkeys([*self._first, *(span.method for span in self.open)]))

    def spans(self, method: str) -> Iterator[Span]:
        yield from self._first.get(method, ())
        yield from self._latest.get(method, ())
        yield from (span for span in self.open if span.method == method)

    def all_spans(self) -> Iterator[Span]:
        return (span for method in self.methods() for span in self.spans(method))

    def hear(self, data: bytes) -> None:
        if not self._was_stopped:
            self.output = (self.output + data)[-_KEPT_OUTPUT:]

    def hear_error(self, data: bytes, at: float) -> None:
        self.hear(data)
        if not self._was_stopped and (self.complained_at is None or self.complained_at < self.first_fired <= at):
            self.complained_at = at

    def hear_background(self, data: bytes) -> None:
        self.background_output = (self.background_output + data)[-_KEPT_OUTPUT:]

    def end(self, status: int | None) -> None:
        self.is_over, self.status = True, status
        if status is not None:
            self.open = []  # their events are on the way

    def take(self, event: events.Event) -> None:
        if event.listener == BACKGROUND:
            return
        if isinstance(event, events.Finding):
            self.findings[event.id] = event
            return
        if self._was_stopped:
            return  # how it behaves on being stopped says nothing of the fault
        at = datetime.fromisoformat(event.time).timestamp() - self.began
        match event:
            case events.Call():
                self._take_call(event, at)
            case events.Fault():
                self.firings[event.rule] += 1
                self.first_fired, self.last_fired = min(self.first_fired, at), at
            case events.ConnectionOpen(conn=int(conn)):
                self.connected_at, self.reconnected_at = min(self.connected_at, at), at
                if len(self.connections) < _MOST_CONNECTIONS:
                    self.connections[conn] = (at, math.inf)
            case events.ConnectionClose(conn=int(conn)):
                self.is_blind |= event.inspection != "full" and event.upstream_bytes > 0
                if conn in self.connections:
                    self.connections[conn] = (self.connections[conn][0], at)
            case events.Watch(action="created"):
                self.lost_watches = max(0, self.lost_watches - 1)
                self._take_resume(event.start_revision)
            case events.Watch() if event.reason and self.has_fired:
                self.lost_watches += 1
                self._ended_watch = event
            case events.Lease(action="granted", ttl_s=int(ttl)):
                self.ttls = {min(self.ttls | {ttl}), max(self.ttls | {ttl})}

    def _take_resume(self, start: int | None) -> None:
        ended, self._ended_watch = self._ended_watch, None
        if ended is not None and start:
            self.skips_ahead |= not ended.compact_revision and start > (ended.delivered_revision or math.inf) + 1
            self.wants_compacted |= start < (ended.compact_revision or 0) and not self.lost_watches

    def _take_call(self, call: events.Call, at: float) -> None:
        if call.method not in self._first and len(self._first) >= _MOST_METHODS:
            return
        is_touched = call.rule is not None or (self.has_fired and call.ended in ("cut", "goaway"))
        span = Span(
            call.method,
            call.conn or 0,
            call.stream,
            started=at - call.duration_s,
            ended=at,
            requests=call.request.messages,
            answers=call.response.messages,
            size=call.request.bytes,
            timeout=call.timeout_s or 0.0,
            grpc=call.grpc,
            ok=call.status == "OK" or (not call.grpc and 0 < (call.http_status or 0) < 500),
            by_server=call.from_ == "upstream" and not (call.routine and call.status != "OK"),
            harmed=is_touched and (not call.routine or call.from_ == "proxy"),
        )
        first = self._first.setdefault(call.method, [])
        kept = first if len(first) < _KEPT_CALLS else self._latest.setdefault(call.method, deque(maxlen=_KEPT_CALLS))
        kept.append(span)
        self.counts[call.method] += 1
        self.successes += span.ok and not span.harmed
        if span.harmed:
            self.harms += 1
            self.last_harm[call.method] = at
