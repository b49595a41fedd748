"""Dials an upstream. A name's addresses are raced, as RFC 8305 describes, and one that is dead is reported."""

import contextlib
import errno
import math
import os
import socket
from collections.abc import Callable
from ipaddress import ip_address
from time import monotonic

from h2scope.config.model import ListenerConfig
from h2scope.relay import sockets
from h2scope.relay.errands import TIMED_OUT, Allowance, Errand, Wait
from h2scope.relay.failures import LoopError
from h2scope.relay.poller import WRITE
from h2scope.relay.reactor import Reactor
from h2scope.relay.resolver import Resolver
from h2scope.relay.sockets import Endpoint, Socket
from h2scope.relay.turns import WorkLine
from h2scope.state.observations import LEADS_BACK, AddressTried, Place
from h2scope.state.scope import Scope
from h2scope.transport import reason

# How long one address has before the next is tried beside it, and how long one that lost stays last in the order.
_HEAD_START = 0.25
_TRIED_LAST = 30.0
_UNIX_RETRY = 0.01
_TIMED_OUT = "timed out"


class Dialer:
    def __init__(
        self, scope: Scope, config: ListenerConfig, resolver: Resolver, leads_back: Callable[[Endpoint], bool],
        reactor: Reactor, line: WorkLine,
    ) -> None:  # fmt: skip
        self._scope = scope
        self._place = Place(config.name)
        self._resolver = resolver
        self._timeout = config.connect_timeout
        self._options = sockets.tcp_options(config.tcp_keepalive)
        self._leads_back = leads_back
        self._reactor = reactor
        self._line = line
        # The addresses that another has beaten, and when.
        self._beaten: dict[Endpoint, float] = {}

    def dial(self) -> Errand[Socket]:
        allowance = Allowance(self._timeout)
        untried = self._in_order((yield from self._resolver.resolve(self._reactor, allowance)))
        pending: dict[int, tuple[Endpoint, Socket]] = {}
        failed: dict[Endpoint, OSError] = {}
        try:
            while untried or (pending and allowance.seconds > 0):
                if untried:
                    endpoint = untried.pop(0)
                    try:
                        sock = yield from _begin(endpoint, allowance)
                    except OSError as error:
                        failed[endpoint] = error.with_traceback(None)
                        continue
                    pending[sock.fileno()] = (endpoint, sock)
                    if _is_connected(sock):  # as on loopback
                        return self._win(sock.fileno(), pending, failed, allowance)
                share = min(_HEAD_START, allowance.seconds / (len(untried) + 1)) if untried else allowance.seconds
                waited = Allowance(share)
                fd = yield Wait(waited, tuple(pending), WRITE)
                allowance.seconds -= share - waited.seconds
                if fd == TIMED_OUT:
                    fd = next((own for own, (_, sock) in pending.items() if _is_connected(sock)), TIMED_OUT)
                if fd != TIMED_OUT:
                    if (failure := _failure_of(pending[fd][1])) is None:
                        return self._win(fd, pending, failed, allowance)
                    endpoint, sock = pending.pop(fd)
                    failed[endpoint] = failure
                    sock.close()
            raise TimeoutError(errno.ETIMEDOUT, _TIMED_OUT) if pending else failed.popitem()[1]
        finally:
            for _, sock in pending.values():
                sock.close()

    def _in_order(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        usable = [endpoint for endpoint in endpoints if not self._leads_back(endpoint)]
        if not usable:
            address = sockets.address_text(endpoints[0][1])
            raise LoopError(f"{address} {LEADS_BACK}")
        if self._beaten:
            self._beaten = {endpoint: at for endpoint, at in self._beaten.items() if endpoint in usable}
            usable.sort(key=lambda own: own in self._beaten and monotonic() - self._beaten[own] < _TRIED_LAST)
        return usable

    def _win(
        self, fd: int, pending: dict[int, tuple[Endpoint, Socket]], failed: dict[Endpoint, OSError],
        allowance: Allowance,
    ) -> Socket:  # fmt: skip
        earlier = list(pending.values())[: list(pending).index(fd)]
        winner, sock = pending.pop(fd)
        sockets.tune(sock, self._options)
        if self._beaten.pop(winner, None) is not None:
            self._report(winner, "", winner)
        for endpoint, error in failed.items():
            self._beaten[endpoint] = monotonic()
            # `localhost` names both families, and most servers listen on one.
            is_twin = endpoint[0] != winner[0] and ip_address(endpoint[1][0]).is_loopback
            if not is_twin and error.errno not in sockets.EXHAUSTED:
                self._report(endpoint, reason(error), winner)
        for endpoint, slow in earlier:
            if monotonic() - self._beaten.get(endpoint, -math.inf) >= _TRIED_LAST:
                self._beaten[endpoint] = monotonic()
                del pending[slow.fileno()]
                self._reactor.pump.errands.start(self._see_out(endpoint, slow, allowance, winner), self._line)
        return sock

    def _see_out(self, endpoint: Endpoint, sock: Socket, allowance: Allowance, winner: Endpoint) -> Errand[None]:
        """Losing the race does not show that an address is dead, so one such dial gets the rest of its time."""
        with contextlib.closing(sock):
            if (yield Wait(allowance, (sock.fileno(),), WRITE)) == TIMED_OUT and not _is_connected(sock):
                self._report(endpoint, _TIMED_OUT, winner)
            else:
                failure = _failure_of(sock)
                self._report(endpoint, "" if failure is None else reason(failure), winner)

    def _report(self, endpoint: Endpoint, error: str, winner: Endpoint) -> None:
        name, address, other = (
            str(self._resolver.address),
            *(sockets.address_text(own[1]) for own in (endpoint, winner)),
        )
        self._scope.observe(AddressTried(name, address, error, other, at=monotonic(), place=self._place))


def _begin(endpoint: Endpoint, allowance: Allowance) -> Errand[Socket]:
    family, address = endpoint
    sock = Socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        while (code := sock.connect_ex(address)) == errno.EAGAIN and family == socket.AF_UNIX:
            if allowance.seconds <= 0:
                raise TimeoutError(errno.ETIMEDOUT, _TIMED_OUT)
            yield Wait(Allowance(_UNIX_RETRY))  # its backlog is full, and there is nothing to wait on
            allowance.seconds -= _UNIX_RETRY
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _is_connected(sock: Socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


def _failure_of(sock: Socket) -> OSError | None:
    """Unlike SO_ERROR, this leaves an answer that was followed by a reset to be read."""
    try:
        with contextlib.suppress(BlockingIOError):
            sock.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return error.with_traceback(None)
    return None
