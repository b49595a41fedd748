"""Moves the bytes of one connection between its two sockets and the core."""

import math
from time import monotonic
from typing import Any, Final

from h2scope.connection.core import Connection
from h2scope.connection.gate import Gate
from h2scope.relay.arrears import Arrears
from h2scope.relay.leg import LARGEST_READ, RESET_PATIENCE, SMALLEST_READ, Leg
from h2scope.relay.poller import ERROR, HANG_UP, READ, WRITE
from h2scope.relay.tls_session import TlsSession
from h2scope.relay.turns import TURN
from h2scope.transport import note_failure

# In ordinary frames: what is handled at once even in a storm, and how much between two looks at the clock.
_LIGHT_EFFORT: Final = 8
_STEP_EFFORT: Final = 96
# A peer that provokes injected answers and does not read them is not read either.
_OWN_BACKLOG: Final = 4 << 20
_OWN_BACKLOG_WHEN_TIGHT: Final = 2 * LARGEST_READ


class Pair:
    def __init__(self, connection: Connection, client: Leg, upstream: Leg, poller: Any, arrears: Arrears) -> None:
        self.connection = connection
        self.client = client
        self.upstream = upstream
        # The deadline that the pump has a timer for, and the rules' generation that the core has met.
        self.scheduled = math.inf
        self.generation = -1
        # It has a place in one of the pump's lines.
        self.in_line = False
        self._poller = poller
        self._arrears = arrears
        # What faults on bytes are holding back.
        self._shaped = 0
        # A side that was reset while the other was not taking its data, and when that data is given up.
        self._reset_leg: Leg | None = None
        self._give_up_at = math.inf

    def deadline(self) -> float:
        return min(self.connection.deadline, self._give_up_at)

    def has_unread(self) -> bool:
        return len(self.client.unread) + len(self.upstream.unread) > 0

    def has_ending(self) -> bool:
        return self.client.ending or self.upstream.ending

    def on_ready(self, fd: int, events: int, now: float, hurried: bool) -> None:
        """When `hurried`, all but a light read is left for `take_turn`."""
        leg = self.client if fd == self.client.fd else self.upstream
        if events != READ and leg.backlog:
            leg.flush()
        if events != WRITE:
            if leg.interest & READ:
                if self._read(leg, now, hurried) and events == READ:
                    return
            elif events & (ERROR | HANG_UP):
                self._on_hang_up(leg, events & ERROR != 0 or leg.write_error is not None, now)
        self.sync(now)

    def take_turn(self, now: float) -> None:
        self._work_on(self.client, now)
        self._work_on(self.upstream, now)

    def wake(self, now: float) -> None:
        leg = self._reset_leg
        if leg is None or now < self._give_up_at:
            return
        if leg.unread or leg.ending or leg.interest & READ:  # it waits for us, and not for the other side
            self._give_up_at = now + RESET_PATIENCE
            return
        self._give_up_at = math.inf
        if leg.at_end:
            self.connection.closed(leg.side, "reset", now)
        else:
            # Its last words often say why, so the rest is still read, for the log alone.
            leg.given_up = True
            (self.connection.to_upstream if leg is self.client else self.connection.to_client).seal()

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
        shaped = connection.to_upstream.shaped_bytes() + connection.to_client.shaped_bytes()
        if shaped != self._shaped:
            connection.scope.buffers.in_transit += shaped - self._shaped
            self._shaped = shaped
        self._watch(client, upstream.backlog_bytes > 0 or self._is_full(connection.to_upstream))
        self._watch(upstream, client.backlog_bytes > 0 or self._is_full(connection.to_client))

    def take_in(self, leg: Leg, data: bytes, now: float, hurried: bool) -> None:
        self._arrears.catch_up()
        if self.connection.reach(leg.side, data, 0, _LIGHT_EFFORT if hurried else _STEP_EFFORT) == len(data):
            self.connection.receive(leg.side, data, now)
        else:
            leg.set_unread(data)
        if not hurried:
            self._work_on(leg, now)

    def _read(self, leg: Leg, now: float, hurried: bool) -> bool:
        """True if it went straight out again, which leaves nothing to `sync`."""
        data = b""
        try:
            data = leg.read()
        except BlockingIOError:
            return False
        except OSError as error:
            leg.read_error = error.with_traceback(None)
        if leg is self._reset_leg:
            self._give_up_at = now + RESET_PATIENCE
        if not data:
            leg.ending = True
            if not hurried:
                self._arrears.catch_up()
                self._work_on(leg, now)
            return False
        plain, other = leg.plaintext_of(data), self.upstream if leg is self.client else self.client
        is_admitted = not (hurried or leg.ending) and self._arrears.admit(self.connection, leg.side, plain, now)
        if is_admitted:
            other.write(plain)
        else:
            self.take_in(leg, plain, now, hurried)
        if len(data) >= SMALLEST_READ:
            # What frames cost is known beforehand. This is for the rest, such as tiny messages or TLS records.
            spent = monotonic() - now
            if spent > 2 * TURN:
                leg.read_size = max(SMALLEST_READ, int(len(data) * TURN / spent))
            elif len(data) == leg.read_size and spent < TURN / 2 and not leg.unread:
                leg.read_size = min(LARGEST_READ, 2 * leg.read_size)
        return is_admitted and other.backlog_bytes == 0 and leg.backlog_bytes == 0

    def _work_on(self, leg: Leg, now: float) -> None:
        connection, data = self.connection, leg.unread
        if data:
            while leg.unread_at < len(data):
                at = leg.unread_at
                leg.unread_at = connection.reach(leg.side, data, at, _STEP_EFFORT)
                connection.receive(leg.side, data[at : leg.unread_at], now)
                if leg.unread_at < len(data) and monotonic() - now > TURN:
                    return
            leg.set_unread(b"")
        if leg.ending:
            leg.ending = False
            leg.at_end = True
            self._on_end(leg, now)
            if leg.given_up:  # after a FIN, a read does not tell of the reset
                connection.closed(leg.side, "reset", now)

    def _on_end(self, leg: Leg, now: float) -> None:
        tls, error = leg.tls, leg.read_error
        if tls is not None and (tls.peer_closed or tls.error is not None):
            self._on_tls_end(leg, tls, now)
            return
        if error is None:
            leg.ended_abruptly = tls is not None
            # A failed write took the socket's error, so the read sees only an end.
            error = None if isinstance(leg.write_error, BrokenPipeError) else leg.write_error
        if error is None:
            self.connection.closed(leg.side, "fin", now)
        elif isinstance(error, ConnectionError):
            self.connection.closed(leg.side, "reset", now)
        else:
            self.connection.closed(leg.side, "error", now, error.strerror)

    def _on_tls_end(self, leg: Leg, tls: TlsSession, now: float) -> None:
        facts = self.connection.link.peer(leg.side).tls
        if tls.error is None or facts is None:
            self.connection.closed(leg.side, "fin", now)
            return
        leg.write_raw(tls.outgoing.read())
        self.connection.closed(leg.side, "error", now, note_failure(facts, leg.side, tls.error))

    def _on_hang_up(self, leg: Leg, was_reset: bool, now: float) -> None:
        leg.hung_up = True
        if was_reset and not leg.at_end and self._reset_leg is None:
            self._reset_leg = leg
            self._give_up_at = now + RESET_PATIENCE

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
            if leg.backlog_bytes > 0:
                interest = WRITE
            if leg.at_end or leg.ending:
                pass
            elif not leg.unread and self._may_read(leg, other_is_full):
                interest |= READ
            elif interest == 0 and not leg.hung_up and not leg.unread:
                interest = HANG_UP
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

    def _may_read(self, leg: Leg, other_is_full: bool) -> bool:
        """What a side that was given up still has is only logged, so it needs no room."""
        return leg.given_up or not (other_is_full or self._is_swamped(leg))

    def _is_full(self, gate: Gate) -> bool:
        return gate.shaped_bytes() > 0 and (gate.full() or self.connection.scope.buffers.is_tight())

    def _is_swamped(self, leg: Leg) -> bool:
        return leg.backlog_bytes > _OWN_BACKLOG_WHEN_TIGHT and (
            leg.backlog_bytes > _OWN_BACKLOG or self.connection.scope.buffers.is_tight()
        )
