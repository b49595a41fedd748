"""`Connection`: the one object that the relay, a capture file and a test all drive.

Give it what each side sent (`receive`, `closed`) and call `wake` at its `deadline`. Then write out `data_to_send` and
`close_to_send` for each side, and pass on `scope.notices`.
"""

import math
from typing import Final

from h2scope.connection import reports
from h2scope.connection.calls import Calls
from h2scope.connection.edit.injector import Injector
from h2scope.connection.gate import Gate
from h2scope.connection.http1 import SwitchedProtocols
from h2scope.connection.inspector import Inspector
from h2scope.connection.interpreter import Interpreter
from h2scope.connection.observer import freeze_call, freeze_link
from h2scope.events import CloseKind, ConnectionOpen, InspectionLost, OpenStream, Sender, Side
from h2scope.rules.book import RuleBook
from h2scope.state.buffers import GRAIN
from h2scope.state.limits import InspectionError, LimitExceeded
from h2scope.state.link import OPENING_BYTES, Link, Peer
from h2scope.state.observations import Closed, Forsaken, LostSight

NEVER: Final = math.inf


class Connection:
    def __init__(self, interpreter: Interpreter, link: Link, rules: RuleBook | None = None) -> None:
        self.interpreter = interpreter
        scope = self.scope = interpreter.scope
        self.link = link
        self.to_client = Gate()
        self.to_upstream = Gate()
        self.deadline = NEVER
        self.finished = False
        self._hung_up = False
        self._calls = Calls(interpreter, link)
        self._inspector = Inspector(scope, link, self._calls, self.to_upstream, self.to_client)
        self._rules = rules
        self._injector: Injector | None = None
        self._closes: dict[str, CloseKind] = {}
        self._cut: list[OpenStream] = []
        self._cut_count = 0
        # What `scope.buffers` has been told.
        self._held = 0
        opened = ConnectionOpen(client=link.client.address, upstream=link.upstream.address)
        opened.joined_late = link.joined_late
        scope.emit(opened, link.opened_at, link)

    def connected(self, now: float) -> None:
        self.link.connected = True
        self.link.listener.last_connected_at = now
        self._meet_rules(now, True)

    def rules_changed(self, now: float) -> None:
        if self.link.connected and not (self.finished or self._hung_up):
            self._meet_rules(now, False)

    def reach(self, side: Side, data: bytes, at: int, effort: int) -> int:
        """How far from `at` to `receive` next, so that it takes no longer than about `effort` ordinary frames."""
        # After a hang-up each call is cut as it comes, before the client's own reset of it can be read.
        return self._inspector.reach(side == "client", data, at, 1 if self._hung_up else effort)

    def receive(self, side: Side, data: bytes, now: float) -> None:
        from_client = side == "client"
        if self.finished or not data or (self._hung_up and not from_client):
            return
        peer = self.link.client if from_client else self.link.upstream
        if peer.bytes < OPENING_BYTES:
            peer.first_byte_at = peer.first_byte_at or now
            peer.opening += data[: OPENING_BYTES - peer.bytes]
        peer.bytes += len(data)
        injector = self._injector
        try:
            if injector is not None:
                injector.now = now
            if from_client:
                self._inspector.from_client(data, now)
            else:
                self._inspector.from_upstream(data, now)
        except Exception as error:
            self._lose_inspection(side, error, now)
        peer.last_byte_at = now
        if injector is not None:
            self.wake(now)
        if self._hung_up:
            self._cut_calls(now)
        if self._note_held():
            self.scope.buffers.make_room(now)

    def only_watches(self, side: Side) -> bool:
        """Whether what `side` sends goes out at once and unchanged. Receiving whole frames never ends that."""
        return self._injector is None and self.link.closed_by is None and self._inspector.is_passing(side == "client")

    def witness(self, side: Side, data: bytes, now: float) -> None:
        """Like `receive`, for bytes that were forwarded without it since it `only_watches`."""
        gate = self.to_upstream if side == "client" else self.to_client
        gate.is_bypassed = True
        try:
            self.receive(side, data, now)
        finally:
            gate.is_bypassed = False

    def closed(self, side: Side, how: CloseKind, now: float, error: str | None = None) -> None:
        """A side sent FIN, or its socket was reset or failed. A reset can follow a FIN."""
        peer = self.link.peer(side)
        if self.finished or (peer.closed is not None and (peer.closed != "fin" or how == "fin")):
            return
        peer.closed = how
        if self._hung_up:
            if side == "client":
                self._finish(now)
            return
        self._note_close(side, how, now, error)
        try:
            if self._injector is not None:
                self._injector.now = now
                self._injector.side_closed(side)
            self._inspector.side_closed(side == "client", now)
        except Exception as problem:
            self._lose_inspection(side, problem, now)
        self.wake(now)

    def abort(self, how: CloseKind, now: float, why: str | None = None) -> None:
        """The proxy itself ends the connection."""
        if not self.finished:
            self._note_close("proxy", how, now, why)
            self._closes["client"] = self._closes["upstream"] = "fin" if how == "fin" else "reset"
            self._finish(now)

    def hang_up(self, now: float, why: str) -> None:
        """The proxy sends both sides FIN, but reads on until the client closes: its calls on the way are cut too."""
        if self.finished or self.link.inspection != "full" or self.link.client.closed is not None:
            self.abort("fin", now, why)
            return
        self._note_close("proxy", "fin", now, why)
        self._closes["client"] = self._closes["upstream"] = "fin"
        self._hung_up = True
        self.to_client.shut()
        self.to_upstream.shut()
        self._use(None)
        self._cut_calls(now)

    def abandon(self, now: float) -> None:
        """Nothing more will be known, as when a capture ends. If a side had closed, that is reported."""
        if self.finished:
            return
        if self.link.closed_by is not None:
            self._finish(now)
        else:
            self._calls.end_all("unseen", "proxy", now, None)
            self._release(now)

    def lose_sight(self, side: Side, reason: str, now: float) -> None:
        """Some of what `side` sent is missing, so nothing after it can be read."""
        if not self.finished:
            self._lose_inspection(side, InspectionError(reason), now)

    def join_late(self, now: float) -> None:
        """What each side sends from here on begins anywhere in its stream of HTTP/2 or HTTP/1."""
        self.link.joined_late = True
        self._inspector.join_late(now)

    def start_over(self, now: float) -> None:
        """A capture's TLS has been opened. From here on the sides' plaintext is given, as where the proxy ends TLS."""
        link, facts = self.link, self.link.client.tls
        link.client = Peer("client", link.client.address, now)
        link.upstream = Peer("upstream", link.upstream.address, now)
        link.client.tls = facts
        if facts is not None:
            facts.turns = []  # they are for guessing at what was encrypted
        link.protocol, link.inspection, link.has_gaps = "unknown", "blind", False
        # A system's own byte ahead of the hello only announced TLS.
        link.prefixes = tuple([prefix for prefix in link.prefixes if prefix.startswith("proxy-")])
        self._inspector.stop(now)
        self._inspector = Inspector(self.scope, link, self._calls, self.to_upstream, self.to_client)
        self._note_held()

    def miss(self, side: Side, size: int | None, reason: str, now: float) -> None:
        """Here `side` sent bytes that are missing, of a known `size` or not. Its frames are then found again."""
        if self.finished:
            return
        peer = self.link.peer(side)
        # Or a server whose answers were all missed would be taken for one that never answered.
        peer.bytes, peer.last_byte_at = peer.bytes + (size or 1), now
        try:
            if not self._inspector.miss(side == "client", size, now):
                raise InspectionError(reason)
        except Exception as error:
            self._lose_inspection(side, error, now)

    def wake(self, now: float) -> None:
        injector = self._injector
        if injector is not None:
            try:
                injector.advance(now)
                if not self.link.client.speaks:
                    self._inspector.classify(False, now)
            except LimitExceeded as error:
                self._lose_inspection("proxy", error, now)
            except Exception as error:
                self.scope.internal_error("faults", error, now, self.link)
                self.abort("reset", now, "a fault could not be carried out")
            if self.finished:
                return
            self.deadline = injector.deadline
            closing = injector.closing
            if closing is not None:
                self.abort(closing, now)
            elif injector.spent:
                self._use(None)
        if self.link.closed_by is not None and not (self.finished or self._hung_up):
            self._pass_closes_on(now)

    def tidy(self, now: float) -> None:
        """Every few seconds, so that an idle connection lets go of its finished calls."""
        self._calls.recall.tidy(now)
        self._note_held()

    def data_to_send(self, side: Side) -> bytes:
        return (self.to_client if side == "client" else self.to_upstream).take()

    def close_to_send(self, side: Side) -> CloseKind | None:
        """`fin` or `reset`, once all that comes before it has been given by `data_to_send`."""
        return self._closes.get(side)

    def _meet_rules(self, now: float, connecting: bool) -> None:
        rules = self._rules
        if self._injector is None and rules is not None and rules.armed and not self.link.unfollowed_from:
            injector = Injector(self.scope, self.link, rules, self._calls, self.to_upstream, self.to_client, connecting)
            self._use(injector)
        self.wake(now)

    def _use(self, injector: Injector | None) -> None:
        if self._injector is not None:
            self._injector.dispose()
        self._injector = injector
        self._inspector.use(injector)
        self.deadline = NEVER

    def _note_held(self) -> bool:
        """True if it has grown."""
        before = self._held
        self._held = 0 if self.finished else self._held_bytes() // GRAIN * GRAIN
        if self._held != before:
            self.scope.buffers.note(self.link.id, self._held, self._let_go)
        return self._held > before

    def _held_bytes(self) -> int:
        held, injector = self._inspector.held_bytes(), self._injector
        if self.link.inspection != "full":
            return held
        if injector is not None and injector.editor is not None:
            held += injector.editor.held_bytes
        return held + self.link.kept + self._calls.recall.held_bytes()

    def _let_go(self, now: float) -> None:
        """The buffers are full, and this connection has the most in them."""
        before = self._held
        self._calls.recall.forget()
        self._inspector.forget_cached()
        self._note_held()
        if self._held == before:
            client, upstream = self.link.client, self.link.upstream
            sender = client if client.bytes >= upstream.bytes else upstream
            self._lose_inspection(sender.side, LimitExceeded("total_buffer_bytes"), now)
            self._note_held()
            self.scope.buffers.relieved.append(self.link.id)

    def _lose_inspection(self, sender: Sender, error: Exception, now: float) -> None:
        link = self.link
        must_close = self._inspector.edited()
        if isinstance(error, LimitExceeded):
            effect = (
                "the connection was edited, so it is closed" if must_close else "the connection goes on uninspected"
            )
            self.scope.passed_limit(error.limit, effect, now, link, sender)
        elif not isinstance(error, InspectionError):
            self.scope.internal_error("connection", error, now, link)
        reason = str(error) if isinstance(error, InspectionError) else "an internal error"
        if not must_close:
            self._inspector.stop(now)
            link.inspection = "blind"
            link.client.counted, link.upstream.counted = link.client.bytes, link.upstream.bytes
        if not isinstance(error, SwitchedProtocols):
            self.scope.emit(InspectionLost(from_=sender, reason=reason, closed=must_close), now, link)
            if not must_close:
                frozen = freeze_link(self.interpreter, link)
                self.scope.observe(LostSight(sender, reason, at=now, place=link.place(), link=frozen))
        if must_close:
            self.abort("reset", now, reason)
        else:
            self._calls.end_all("unseen", "proxy", now, None)

    def _note_close(self, by: Sender, how: CloseKind, now: float, error: str | None) -> None:
        link = self.link
        if link.closed_by is None:
            link.closed_by = by
            link.closed_how = how
            link.closed_at = now
            link.silence_before_close = link.silence(now)
            link.error = error
            if by == "client" and link.client.speaks == "http1" and link.streams:
                stream, frozen = next(iter(link.streams.values())), freeze_link(self.interpreter, link)
                self.scope.observe(freeze_call(Forsaken, link, frozen, stream, now, ()))

    def _pass_closes_on(self, now: float) -> None:
        client, upstream = self.link.client, self.link.upstream
        for sender, receiver in ((client, upstream), (upstream, client)):
            if sender.closed is not None and not (self._injector is not None and self._injector.holds(receiver.side)):
                self._closes[receiver.side] = "fin" if sender.closed == "fin" else "reset"
        if "client" in self._closes:
            self._cut_calls(now)
        both_closed = client.closed is not None and upstream.closed is not None
        if "reset" in self._closes.values() or (both_closed and (len(self._closes) == 2 or self.deadline == NEVER)):
            self._finish(now)

    def _cut_calls(self, now: float) -> None:
        link = self.link
        if link.streams and link.closed_by is not None:
            self._cut = (self._cut + reports.open_streams(link, now))[: reports.LISTED_STREAMS]
            self._cut_count += len(link.streams)
            self._calls.end_all("cut", link.closed_by, now, None)

    def _finish(self, now: float) -> None:
        self._cut_calls(now)
        link, cut = self.link, [call.stream for call in self._cut]
        self.scope.emit(reports.close_event(link, self._cut, self._cut_count), now, link)
        is_uneventful = link.answered and link.closed_by == "client" and link.rule is None and not link.was_frozen
        if not link.is_unrecognised() and (not is_uneventful or link.listener.wants_uneventful_close(now)):
            self.scope.observe(Closed(cut, at=now, place=link.place(), link=freeze_link(self.interpreter, link)))
        self._release(now)

    def _release(self, now: float) -> None:
        """Also breaks the reference cycles, so that the garbage collector has nothing to do."""
        link, listener = self.link, self.link.listener
        self.finished = True
        self._use(None)
        self.to_client.shut()
        self.to_upstream.shut()
        self._inspector.stop(now)
        self._note_held()
        self.scope.usage.catch_up_blind(link)
        del self.scope.links[link.id]
        listener.open_links -= 1
        listener.client_bytes += link.client.bytes
        listener.upstream_bytes += link.upstream.bytes
