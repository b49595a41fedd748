"""The trio side of the pump: runs it, and closes the sockets of the connections that it is done with."""

import math
from collections.abc import Callable
from time import monotonic

import trio

from h2scope.relay.closing import close_gently, close_now
from h2scope.relay.errands import Errand
from h2scope.relay.host import Host
from h2scope.relay.leg import Leg
from h2scope.relay.pair import Pair
from h2scope.relay.poller import new_poller
from h2scope.relay.pump import Pump
from h2scope.relay.turns import WorkLine
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope

STOPPING = "h2scope is stopping"


class Reactor:
    def __init__(self, scope: Scope, rules: RuleBook, dispatch: Callable[[], None], nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self._poller = new_poller()
        self._sleep = trio.CancelScope()
        self._closes = WorkLine("closes")
        self.pump = Pump(scope, rules, self._poller, dispatch, self._retire)
        # Sockets that are still handing over their last bytes.
        self.closing = 0
        # Other proxies run on the same loop, and their traffic would wait while this pump waits for its own.
        self.shares_the_loop = False

    async def run(self, end_turn: Callable[[], None], tick: Callable[[], float]) -> None:
        """`end_turn` is called between two slices when trio does not get a turn there.

        `tick` is called between any two, and at the latest after the seconds that it has returned.
        """
        try:
            with Host() as host:
                await self._take_turns(host, end_turn, tick)
        finally:
            self.pump.errands.cancel_all()
            for pair in self.pump.pairs.values():
                pair.connection.abort("reset", monotonic(), STOPPING)
                pair.client.close()
                pair.upstream.close()
            self._poller.close()

    def nudge(self) -> None:
        """After a trio task has changed rules or deadlines, or has something to say."""
        self._sleep.cancel()

    def dispatch_again(self, when: float) -> None:
        self.pump.dispatch_at = when
        if when < math.inf:
            self.nudge()

    def close(self, leg: Leg, reset: bool) -> None:
        if not close_now(leg, reset):
            self.closing += 1
            self.pump.errands.start(self._close_later(leg, reset), self._closes)

    async def _take_turns(self, host: Host, end_turn: Callable[[], None], tick: Callable[[], float]) -> None:
        is_busy = False
        while True:
            # Only while traffic flows does the pump wait for it by itself, and never while a trio task does.
            may_wait = is_busy and not self.pump.errands.awaiting_host and host.is_at_rest()
            if may_wait and not self.shares_the_loop:
                is_busy = host.give_way_to(self.pump, end_turn, tick)
            else:
                is_busy = self.pump.run_slice(0.0) or (is_busy and not may_wait)
            until_tick = tick()
            if is_busy and not self.pump.errands.awaiting_host:
                await trio.lowlevel.checkpoint()
                continue
            seconds = min(until_tick, self.pump.next_deadline() - monotonic())
            with trio.move_on_after(max(0.0, seconds)) as self._sleep:
                await trio.lowlevel.wait_readable(self._poller.fileno())

    def _retire(self, pair: Pair) -> None:
        for leg in (pair.client, pair.upstream):
            leg.set_unread(b"")
            # One that has had its FIN can be spared the reset that followed: it will get one if it writes.
            self.close(leg, reset=not leg.shutting_down and pair.connection.close_to_send(leg.side) != "fin")

    def _close_later(self, leg: Leg, reset: bool) -> Errand[None]:
        try:
            yield from close_gently(leg, reset)
        finally:
            self.closing -= 1
