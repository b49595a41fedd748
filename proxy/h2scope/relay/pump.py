"""The inner loop: polls every relayed socket and runs the connections' timers. It is synchronous, to be cheap.

A trio wake-up costs more than relaying a call does. So while traffic flows, one trio task stays in here for a
short slice, blocking on the poller itself, and trio gets its turn between slices.
"""

import heapq
import math
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any, Final

from h2scope.connection.core import Connection
from h2scope.relay.leg import Leg
from h2scope.relay.pair import Pair
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope

# For timers and for bringing new rules to quiet connections, between two polls.
_CHORE_SECONDS: Final = 0.002
_SOCKETS_A_POLL: Final = 8
_BURST_OF_EVENTS: Final = 500
# A busy server can write each frame by itself, and waking for every one costs more than relaying it. So while many
# calls queue at the server, the pump lets frames gather between polls, for a small share of the time that calls take.
_BUSY_CALLS: Final = 4
_GATHER_SHARE: Final = 0.025
_SHORTEST_GATHER: Final = 0.0001
_LONGEST_GATHER: Final = 0.001


class Pump:
    def __init__(
        self, scope: Scope, rules: RuleBook, poller: Any, dispatch: Callable[[], None], retire: Callable[[Pair], None]
    ) -> None:
        self.pairs: dict[int, Pair] = {}
        self._scope = scope
        self._rules = rules
        self._poller = poller
        self._poll: Any = poller.poll
        self._dispatch = dispatch
        self._retire = retire
        self._by_fd: dict[int, Pair] = {}
        # (when, connection id); an entry that no longer matches its pair's `scheduled` is stale.
        self._timers: list[tuple[float, int]] = []
        self._generation: int = rules.generation
        self._outdated: list[Pair] = []

    def add(self, connection: Connection, client: Leg, upstream: Leg, now: float) -> None:
        pair = Pair(connection, client, upstream, self._poller)
        self.pairs[connection.link.id] = self._by_fd[client.fd] = self._by_fd[upstream.fd] = pair
        try:
            self._meet_rules(pair, now)
            for leg in (client, upstream):
                if leg.tls is not None:
                    pair.receive(leg, b"", now)  # what came with the handshake's last bytes
            pair.sync(now)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair)

    def abort(self, pair: Pair, why: str, now: float) -> None:
        pair.connection.abort("fin", now, why)
        self._wake(pair, now)

    def next_deadline(self) -> float:
        if self._outdated or self._generation != self._rules.generation:
            return 0.0
        rules_deadline: float = self._rules.deadline
        return min(rules_deadline, self._timers[0][0] if self._timers else math.inf)

    def run_slice(self, seconds: float) -> bool:
        """Relay for about this long, or until there is nothing to do. True if there was traffic at the end."""
        now = monotonic()
        slice_end = now + seconds
        self._follow_rules(now, now + _CHORE_SECONDS)
        timeout = 0.0
        while True:
            ready: list[tuple[int, int]] = self._poll(timeout, _SOCKETS_A_POLL)
            now = monotonic()
            for fd, events in ready:
                pair = self._by_fd.get(fd)
                if pair is not None:
                    self._serve(pair, fd, events, now)
                    if len(self._scope.notices) > _BURST_OF_EVENTS:
                        break  # the rest will be reported again
            if self._timers and self._timers[0][0] <= now:
                self._run_timers(now, now + _CHORE_SECONDS)
            if self._scope.notices:
                self._dispatch()
                return True  # it may have woken a trio task, or started a rule that waited for another
            if not ready or now >= slice_end or self._outdated:
                return bool(ready)
            if self._scope.calls_in_flight >= _BUSY_CALLS and len(ready) < _SOCKETS_A_POLL:
                self._let_frames_gather(now)
            until = min(slice_end, self._timers[0][0]) if self._timers else slice_end
            timeout = max(0.0, until - now)

    def _let_frames_gather(self, polled_at: float) -> None:
        seconds = min(_LONGEST_GATHER, self._scope.reply_seconds * _GATHER_SHARE) - (monotonic() - polled_at)
        if seconds >= _SHORTEST_GATHER:
            sleep(seconds)

    def _serve(self, pair: Pair, fd: int, events: int, now: float) -> None:
        try:
            if pair.generation != self._generation:
                self._meet_rules(pair, now)
            pair.on_ready(fd, events, now)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair)

    def _wake(self, pair: Pair, now: float) -> None:
        try:
            self._meet_rules(pair, now)
            pair.sync(now)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair)

    def _meet_rules(self, pair: Pair, now: float) -> None:
        pair.generation = self._generation
        pair.connection.rules_changed(now)

    def _follow_rules(self, now: float, slice_end: float) -> None:
        """A connection meets new rules before its next read. The quiet ones are visited a slice at a time."""
        self._rules.advance(now)
        if self._generation != self._rules.generation:
            self._generation = self._rules.generation
            self._outdated = list(self.pairs.values())
        while self._outdated and monotonic() < slice_end:
            pair = self._outdated.pop()
            if pair.generation != self._generation and not pair.connection.finished:
                self._wake(pair, now)

    def _run_timers(self, now: float, slice_end: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            when, link_id = heapq.heappop(self._timers)
            pair = self.pairs.get(link_id)
            if pair is not None and pair.scheduled == when:
                pair.scheduled = math.inf
                self._wake(pair, now)
                if monotonic() >= slice_end:
                    return

    def _settle(self, pair: Pair) -> None:
        connection = pair.connection
        if connection.finished:
            if self.pairs.pop(connection.link.id, None) is not None:
                del self._by_fd[pair.client.fd], self._by_fd[pair.upstream.fd]
                self._retire(pair)
        elif connection.deadline < pair.scheduled:
            pair.scheduled = connection.deadline
            heapq.heappush(self._timers, (connection.deadline, connection.link.id))
            if len(self._timers) > 4 * len(self.pairs) + 1024:
                self._timers = sorted(
                    [(each.scheduled, link_id) for link_id, each in self.pairs.items() if each.scheduled < math.inf]
                )

    def _fail(self, pair: Pair, error: Exception, now: float) -> None:
        """A bug of ours costs this connection and no other."""
        self._scope.internal_error("relay", error, now, pair.connection.link)
        try:
            pair.connection.abort("reset", now, "an internal error")
        except Exception as second:
            self._scope.internal_error("relay", second, now)
            self._scope.links.pop(pair.connection.link.id, None)
        pair.connection.finished = True
        for leg in (pair.client, pair.upstream):
            if leg.interest:
                leg.interest = 0
                self._poller.unregister(leg.fd)
