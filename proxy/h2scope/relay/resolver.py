"""An upstream's addresses. A name is looked up for every new connection. Those that come together share a look-up."""

import contextlib
import socket
from dataclasses import dataclass, field
from time import monotonic

import trio

from h2scope.config.address import Address
from h2scope.relay.errands import Allowance, Errand, Signal, Wait
from h2scope.relay.reactor import Reactor
from h2scope.relay.sockets import Endpoint
from h2scope.transport import reason


@dataclass
class _Lookup:
    started: float
    done: Signal = field(default_factory=Signal)
    error: str = ""


class Resolver:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        # The latest answer.
        self.endpoints: list[Endpoint] = []
        if address.path is not None:
            self.endpoints = [(socket.AF_UNIX, address.path)]
        else:
            with contextlib.suppress(socket.gaierror, UnicodeError):
                self.endpoints = self._getaddrinfo(socket.AI_NUMERICHOST)
        self.is_name = not self.endpoints
        self._timeout = timeout
        self._lookup: _Lookup | None = None
        # A resolver that hangs keeps its thread, so it gets a few of its own and no more.
        self._threads = trio.CapacityLimiter(8)

    def resolve(self, reactor: Reactor, allowance: Allowance) -> Errand[list[Endpoint]]:
        if self.is_name:
            lookup = self._lookup
            if lookup is None or lookup.done.is_set or monotonic() - lookup.started > self._timeout:
                lookup = self._lookup = _Lookup(monotonic())
                reactor.nursery.start_soon(self._look_up, lookup, reactor)
            yield Wait(allowance, signal=lookup.done)
            if lookup.error or not lookup.done.is_set:
                raise socket.gaierror(socket.EAI_FAIL, lookup.error or "name resolution timed out")
        return self.endpoints

    def look_up_now(self) -> None:
        """Blocks for as long as the system's resolver does."""
        self.endpoints = self._getaddrinfo(0)

    async def _look_up(self, lookup: _Lookup, reactor: Reactor) -> None:
        try:
            with trio.fail_after(self._timeout):
                await trio.to_thread.run_sync(self.look_up_now, abandon_on_cancel=True, limiter=self._threads)
        except trio.TooSlowError:
            lookup.error = "name resolution timed out"
        except (OSError, RuntimeError, UnicodeError) as error:
            lookup.error = f"name resolution failed: {reason(error)}"
        reactor.pump.errands.set(lookup.done)
        reactor.nudge()

    def _getaddrinfo(self, flags: int) -> list[Endpoint]:
        found = socket.getaddrinfo(self.address.host, self.address.port, type=socket.SOCK_STREAM, flags=flags)
        return list(dict.fromkeys((int(family), endpoint) for family, _, _, _, endpoint in found))
