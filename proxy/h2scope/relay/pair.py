"""Moves the bytes of one connection between its two sockets and the core."""

import math
from time import monotonic
from typing import Any, Final

from h2scope.connection.core import Connection
from h2scope.relay.leg import LARGEST_READ, SMALLEST_READ, Leg
from h2scope.relay.poller import READ, WRITE
from h2scope.relay.tls_session import TlsSession
from h2scope.transport import note_failure

# A read that took longer than this to handle makes the next one smaller.
_FAIR_SHARE: Final = 0.002
# A peer that provokes injected answers and does not read them is not read either.
_OWN_BACKLOG: Final = 4 << 20


class Pair:
    def __init__(self, connection: Connection, client: Leg, upstream: Leg, poller: Any) -> None:
        self.connection = connection
        self.client = client
        self.upstream = upstream
        # The deadline that the reactor has a timer for, and the rules' generation that the core has met.
        self.scheduled = math.inf
        self.generation = -1
        self._poller = poller

    def on_ready(self, fd: int, events: int, now: float) -> None:
        leg = self.client if fd == self.client.fd else self.upstream
        if events != READ and leg.backlog:
            leg.flush()
        if events != WRITE and leg.interest & READ:
            self._read(leg, now)
        self.sync(now)

    def sync(self, now: float) -> None:
        """Write what the core has for each side, pass closes on, and choose what to wait for."""
        connection, client, upstream = self.connection, self.client, self.upstream
        data = connection.to_upstream.take()
        if data:
            upstream.write(data)
        data = connection.to_client.take()
        if data:
            client.write(data)
        if connection.link.closed_by is not None:
            self._pass_closes_on(now)
        self._watch(client, upstream.backlog_bytes > 0 or connection.to_upstream.full())
        self._watch(upstream, client.backlog_bytes > 0 or connection.to_client.full())

    def receive(self, leg: Leg, data: bytes, now: float) -> None:
        tls = leg.tls
        if tls is None:
            self.connection.receive(leg.side, data, now)
            return
        self.connection.receive(leg.side, tls.decrypt(data), now)
        if tls.peer_closed or tls.error is not None:
            self._on_tls_end(leg, tls, now)

    def _read(self, leg: Leg, now: float) -> None:
        try:
            data: bytes = leg.recv(leg.read_size)
        except BlockingIOError:
            return
        except OSError as error:
            self._on_end(leg, error, now)
            return
        if not data:
            leg.ended_abruptly = leg.tls is not None
            # A failed write took the socket's error, so the read sees only an end.
            self._on_end(leg, None if isinstance(leg.write_error, BrokenPipeError) else leg.write_error, now)
        elif len(data) < SMALLEST_READ:
            self.receive(leg, data, now)
        else:
            began = monotonic()
            self.receive(leg, data, now)
            spent = monotonic() - began
            if spent > _FAIR_SHARE:
                leg.read_size = max(SMALLEST_READ, int(len(data) * _FAIR_SHARE / spent))
            elif len(data) == leg.read_size and spent < _FAIR_SHARE / 2:
                leg.read_size = min(LARGEST_READ, 2 * leg.read_size)

    def _on_end(self, leg: Leg, error: OSError | None, now: float) -> None:
        leg.at_end = True
        if error is None:
            self.connection.closed(leg.side, "fin", now)
        elif isinstance(error, ConnectionError):
            self.connection.closed(leg.side, "reset", now)
        else:
            self.connection.closed(leg.side, "error", now, error.strerror)

    def _on_tls_end(self, leg: Leg, tls: TlsSession, now: float) -> None:
        facts = self.connection.link.peer(leg.side).tls
        if tls.error is None or facts is None:
            self._on_end(leg, None, now)
            return
        leg.at_end = True
        leg.write_raw(tls.outgoing.read())
        self.connection.closed(leg.side, "error", now, note_failure(facts, leg.side, tls.error))

    def _pass_closes_on(self, now: float) -> None:
        connection = self.connection
        for leg, other in ((self.client, self.upstream), (self.upstream, self.client)):
            if connection.close_to_send(leg.side) == "fin":
                leg.shut_down(other.ended_abruptly)
        for leg in (self.client, self.upstream):
            # It had only half-closed, as far as we knew. Now it is gone.
            if leg.at_end and leg.write_error is not None and connection.link.peer(leg.side).closed == "fin":
                connection.closed(leg.side, "reset", now)

    def _watch(self, leg: Leg, other_is_full: bool) -> None:
        interest = 0
        if not self.connection.finished:
            if not (leg.at_end or other_is_full or leg.backlog_bytes > _OWN_BACKLOG):
                interest = READ
            if leg.backlog_bytes > 0:
                interest |= WRITE
        if interest == leg.interest:
            return
        # Left registered for nothing, a socket that has hung up would be reported for ever.
        if interest == 0:
            self._poller.unregister(leg.fd)
        elif leg.interest == 0:
            self._poller.register(leg.fd, interest)
        else:
            self._poller.modify(leg.fd, interest)
        leg.interest = interest
