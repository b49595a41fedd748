"""The inner loop: polls the relay's sockets, and gives each kind of work its turn. It is synchronous, to be cheap.

A trio wake-up costs more than relaying a call does. So while traffic flows, one trio task stays in here for a
short slice, blocking on the poller itself, and trio gets its turn between slices if it wants one.

One pass handles the sockets that are ready, and then gives one turn to a line, one to the timers and one to the events.
Once the sockets have taken a turn's time, the pump is hurried: it handles only light reads, and the rest join a line.
So a call waits for about one pass, however much else there is to do.
"""

import heapq
import math
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep, thread_time
from typing import Any, Final

from h2scope.connection.core import Connection
from h2scope.relay.arrears import Arrears
from h2scope.relay.errands import Errands
from h2scope.relay.leg import Leg
from h2scope.relay.pair import Pair
from h2scope.relay.turns import TURN, Turns, WorkLine
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope

_SOCKETS_A_POLL: Final = 32
# While more sockets are ready than one poll gives, they get this long before the lines have a turn.
_LONGEST_POLLING: Final = 3 * TURN
# So many events are left until the slice ends, since it is cheaper to handle them together.
_FEW_EVENTS: Final = 64
# A busy server can write each frame by itself, and waking for every one costs more than relaying it. So while many
# calls queue at the server, the pump lets frames gather between polls, for a small share of the time that calls take.
_BUSY_CALLS: Final = 4
_FEW_SOCKETS: Final = 8
_GATHER_SHARE: Final = 0.025
_SHORTEST_GATHER: Final = 0.0001
_LONGEST_GATHER: Final = 0.001


class Pump:
    def __init__(
        self, scope: Scope, rules: RuleBook, poller: Any, dispatch: Callable[[], None], retire: Callable[[Pair], None]
    ) -> None:
        self.pairs: dict[int, Pair] = {}
        self.turns = Turns()
        self.errands = Errands(poller, self.turns, self._on_errand_error)
        # When the events that are left over want their next turn.
        self.dispatch_at = math.inf
        # The most CPU time that it took to get round to every ready socket, when one poll did not give them all.
        self.longest_round = 0.0
        self._scope = scope
        self._rules = rules
        self._poller = poller
        self._poll: Any = poller.poll
        self._dispatch = dispatch
        self._retire = retire
        self._arrears = Arrears(self._on_late_error)
        self._by_fd: dict[int, Pair] = {}
        self._reads = WorkLine("reads")
        self._endings = WorkLine("endings")
        # (when, connection id); an entry that no longer matches its pair's `scheduled` is stale.
        self._timers: list[tuple[float, int]] = []
        self._generation: int = rules.generation
        self._outdated: list[Pair] = []
        self._polled_at = 0.0
        self._round: set[int] = set()
        self._round_began = 0.0

    def add(self, connection: Connection, client: Leg, upstream: Leg, now: float) -> None:
        pair = Pair(connection, client, upstream, self._poller, self._arrears)
        self.pairs[connection.link.id] = self._by_fd[client.fd] = self._by_fd[upstream.fd] = pair
        try:
            self._meet_rules(pair, now)
            for leg in (client, upstream):
                if leg.tls is not None:
                    pair.take_in(leg, leg.plaintext_of(b""), now, False)  # what came with the handshake's last bytes
            pair.sync(now)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair, now)

    def end_all(self, ending: Callable[[Connection, float], None]) -> None:
        """Each connection has `ending` done to it, in its turn."""
        now = monotonic()
        for pair in self.pairs.values():
            self.turns.add(self._endings, partial(self._end, pair, ending), now)

    def has_endings(self) -> bool:
        return bool(self._endings.jobs)

    def next_deadline(self) -> float:
        if self.turns.pending or self._outdated or self._generation != self._rules.generation:
            return 0.0
        rules_deadline: float = self._rules.deadline
        timer = self._timers[0][0] if self._timers else math.inf
        return min(min(rules_deadline, timer), min(self.errands.deadline(), self.dispatch_at))

    def run_slice(self, seconds: float) -> bool:
        """Work for about this long, and wait here for more. False if there was nothing to do in all that time."""
        now = monotonic()
        slice_end = now + seconds
        deadline = self.next_deadline()
        worked = False
        while True:
            if deadline <= now:
                self._arrears.catch_up()
                self._follow_rules(now)
            ready = self._serve_sockets(max(0.0, min(slice_end, deadline) - now))
            now = monotonic()
            worked = worked or ready > 0
            is_due = deadline <= now or self.turns.pending
            if is_due or now >= slice_end or self._arrears.is_nearly_full():
                self._arrears.catch_up()
                if is_due:
                    self._do_what_is_due(monotonic())
                now = monotonic()
            self._wake_relieved(now)
            if len(self._scope.notices) > _FEW_EVENTS or self.dispatch_at <= now:
                self._dispatch()
                now = monotonic()
            deadline = self.next_deadline()
            if now >= slice_end or self.errands.awaiting_host:
                self._arrears.catch_up()
                if self._scope.notices:
                    self._dispatch()
                return worked or deadline <= now
            if self._scope.calls_in_flight >= _BUSY_CALLS and 0 < ready < _FEW_SOCKETS and deadline > now:
                self._let_frames_gather(now)
                now = monotonic()

    def _do_what_is_due(self, now: float) -> None:
        self._run_timers(now)
        self.errands.expire(now)
        if self.turns.pending:
            self.turns.serve(monotonic())

    def _serve_sockets(self, timeout: float) -> int:
        """Returns how many were ready at the last poll."""
        began = 0.0
        hurried = bool(self._reads.jobs) or bool(self._endings.jobs)
        while True:
            ready: list[tuple[int, int]] = self._poll(timeout, _SOCKETS_A_POLL)
            now = monotonic()
            began = self._polled_at = began or now
            if self._round or len(ready) == _SOCKETS_A_POLL:
                self._time_round(ready)
            for fd, events in ready:
                pair = self._by_fd.get(fd)
                if pair is None:
                    self.errands.on_ready(fd, now)
                else:
                    self._serve(pair, fd, events, now, hurried or now - began > TURN)
                    now = monotonic()
            if len(ready) < _SOCKETS_A_POLL or now - began > _LONGEST_POLLING:
                return len(ready)
            timeout = 0.0

    def _time_round(self, ready: list[tuple[int, int]]) -> None:
        """The poller gives ready sockets in turn, so all have had theirs when it runs out, or when one comes again."""
        if not self._round:
            self._round_began = thread_time()
        expected = len(self._round) + _SOCKETS_A_POLL
        self._round.update([fd for fd, _ in ready])
        if len(self._round) < expected:
            self._round.clear()
            self.longest_round = max(self.longest_round, thread_time() - self._round_began)

    def _let_frames_gather(self, now: float) -> None:
        seconds = min(_LONGEST_GATHER, self._scope.reply_seconds * _GATHER_SHARE) - (now - self._polled_at)
        if seconds >= _SHORTEST_GATHER:
            sleep(seconds)

    def _serve(self, pair: Pair, fd: int, events: int, now: float, hurried: bool) -> None:
        try:
            if pair.generation != self._generation:
                self._meet_rules(pair, now)
            pair.on_ready(fd, events, now, hurried)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair, now)

    def _take_turn(self, pair: Pair, now: float) -> None:
        pair.in_line = False
        self._wake(pair, now, True)

    def _end(self, pair: Pair, ending: Callable[[Connection, float], None], now: float) -> None:
        if not pair.connection.finished:
            try:
                ending(pair.connection, now)
            except Exception as error:
                self._fail(pair, error, now)
            self._wake(pair, now, False)

    def _wake(self, pair: Pair, now: float, its_turn: bool) -> None:
        if pair.connection.link.id not in self.pairs:
            return
        try:
            self._meet_rules(pair, now)
            if its_turn:
                pair.take_turn(now)
            pair.wake(now)
            pair.sync(now)
        except Exception as error:
            self._fail(pair, error, now)
        self._settle(pair, now)

    def _meet_rules(self, pair: Pair, now: float) -> None:
        pair.generation = self._generation
        pair.connection.rules_changed(now)

    def _follow_rules(self, now: float) -> None:
        """A connection meets new rules before its next read. The quiet ones are visited a turn at a time."""
        self._rules.advance(now)
        if self._generation != self._rules.generation:
            self._generation = self._rules.generation
            self._outdated = list(self.pairs.values())
        while self._outdated and monotonic() < now + TURN:
            pair = self._outdated.pop()
            if pair.generation != self._generation:
                self._wake(pair, now, False)

    def _run_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            when, link_id = heapq.heappop(self._timers)
            pair = self.pairs.get(link_id)
            if pair is not None and pair.scheduled == when:
                pair.scheduled = math.inf
                self._wake(pair, now, False)
                if monotonic() >= now + TURN:
                    return

    def _wake_relieved(self, now: float) -> None:
        relieved = self._scope.buffers.relieved
        while relieved:
            pair = self.pairs.get(relieved.pop())
            if pair is not None:
                self._wake(pair, now, False)

    def _settle(self, pair: Pair, now: float) -> None:
        connection = pair.connection
        if connection.finished:
            if self.pairs.pop(connection.link.id, None) is not None:
                del self._by_fd[pair.client.fd], self._by_fd[pair.upstream.fd]
                self._unwatch(pair)
                self._retire(pair)
            return
        if not pair.in_line and (pair.has_unread() or pair.has_ending()):
            pair.in_line = True
            self.turns.add(self._reads if pair.has_unread() else self._endings, partial(self._take_turn, pair), now)
        deadline = pair.deadline()
        if deadline < pair.scheduled:
            pair.scheduled = deadline
            heapq.heappush(self._timers, (deadline, connection.link.id))
            if len(self._timers) > 4 * len(self.pairs) + 1024:
                self._timers = sorted(
                    [(each.scheduled, link_id) for link_id, each in self.pairs.items() if each.scheduled < math.inf]
                )

    def _unwatch(self, pair: Pair) -> None:
        for leg in (pair.client, pair.upstream):
            if leg.interest:
                leg.interest = 0
                self._poller.unregister(leg.fd)

    def _fail(self, pair: Pair, error: Exception, now: float) -> None:
        """A bug of ours costs this connection and no other."""
        self._scope.internal_error("relay", error, now, pair.connection.link)
        try:
            pair.connection.abort("reset", now, "an internal error")
        except Exception as second:
            self._scope.internal_error("relay", second, now)
            self._scope.links.pop(pair.connection.link.id, None)
        pair.connection.finished = True

    def _on_late_error(self, connection: Connection, error: Exception) -> None:
        pair = self.pairs.get(connection.link.id)
        if pair is not None:
            self._fail(pair, error, monotonic())
            self.turns.add(self._endings, partial(self._take_turn, pair), monotonic())

    def _on_errand_error(self, error: Exception) -> None:
        self._scope.internal_error("relay", error, monotonic())
