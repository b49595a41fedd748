"""The trio side of the pump: runs it, and closes the sockets of the connections that it is done with."""

from collections.abc import Callable
from time import monotonic

import trio

from h2scope.connection.core import Connection
from h2scope.relay.closing import close_gently, close_now
from h2scope.relay.leg import Leg
from h2scope.relay.pair import Pair
from h2scope.relay.poller import new_poller
from h2scope.relay.pump import Pump
from h2scope.rules.book import RuleBook
from h2scope.state.scope import Scope

# While traffic flows, trio's own sockets and timers wait this long: a new client, or a scrape.
_LONG_SLICE = 0.01
# A connection that is being set up needs several turns.
_SHORT_SLICE = 0.001


class Reactor:
    def __init__(self, scope: Scope, rules: RuleBook, dispatch: Callable[[], None], nursery: trio.Nursery) -> None:
        self._scope = scope
        self._nursery = nursery
        self._poller = new_poller()
        self._sleep = trio.CancelScope()
        self.pump = Pump(scope, rules, self._poller, dispatch, self._retire)
        # Sockets that are still handing over their last bytes.
        self.closing = 0

    async def run(self) -> None:
        try:
            while True:
                if self.pump.run_slice(self._slice()):
                    await trio.lowlevel.checkpoint()
                    continue
                with trio.move_on_after(max(0.0, self.pump.next_deadline() - monotonic())) as self._sleep:
                    await trio.lowlevel.wait_readable(self._poller.fileno())
        finally:
            for pair in self.pump.pairs.values():
                pair.client.socket.close()
                pair.upstream.socket.close()
            self._poller.close()

    def add(self, connection: Connection, client: Leg, upstream: Leg) -> None:
        self.pump.add(connection, client, upstream, monotonic())
        self.nudge()

    def nudge(self) -> None:
        """After a trio task has changed rules or deadlines, or has something to say."""
        self._sleep.cancel()

    def close(self, leg: Leg, reset: bool) -> None:
        if not close_now(leg, reset):
            self.closing += 1
            self._nursery.start_soon(self._close_later, leg, reset)

    def _slice(self) -> float:
        if trio.lowlevel.current_statistics().tasks_runnable:
            return 0.0
        return _SHORT_SLICE if len(self._scope.links) > len(self.pump.pairs) else _LONG_SLICE

    def _retire(self, pair: Pair) -> None:
        for leg in (pair.client, pair.upstream):
            # One that has had its FIN can be spared the reset that followed: it will get one if it writes.
            self.close(leg, reset=not leg.shutting_down and pair.connection.close_to_send(leg.side) != "fin")

    async def _close_later(self, leg: Leg, reset: bool) -> None:
        try:
            await close_gently(leg, reset)
        finally:
            self.closing -= 1
