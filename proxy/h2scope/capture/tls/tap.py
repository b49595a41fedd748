"""Stands between a connection's reassembly and the core, and turns TLS into what it carries.

The bytes pass as they are until the client's first data has been decrypted. So a handshake that fails, and a session
that no key opens, are judged just as without a key log. Then comes `Unlocked`, and from there on only plaintext.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from h2scope.capture.blindness import Blindness
from h2scope.capture.tcp import Delivery, Hangup, Hole, Payload
from h2scope.capture.tls.ciphers import Content
from h2scope.capture.tls.keylog import KeyLog
from h2scope.capture.tls.keyring import Epoch
from h2scope.capture.tls.opener import Opener, Refusal
from h2scope.capture.tls.records import RecordCutter
from h2scope.capture.tls.session import SIDES, TLS_13
from h2scope.connection.interpreter import Interpreter
from h2scope.connection.tls_watch import note_message
from h2scope.events import Side, TlsFacts
from h2scope.state.link import Link
from h2scope.wire import tls

# Seconds that records wait for their secret, which Envoy writes every ten; and then between two looks for it.
KEY_PATIENCE, _LOOK_AGAIN = 12.0, 1.0
_MOST_WAITING = 8 << 20
_ITEM_COST = 256
_LONGEST_OPENING = 66_000
# What a server may say before its client has spoken.
_MOST_UNANSWERED = 65_536
_WARNING = 1


class Unlocked(NamedTuple):
    at: float
    # The plaintext does not begin at its start.
    is_late: bool


class Locked(NamedTuple):
    """What follows is encrypted. If a key was only missing, `Unlocked` can still come."""

    side: Side
    at: float
    refusal: Refusal
    # If it was open until now: the bytes of each side that had been taken for decryption, and are never given.
    withheld: Counter[Side]


class Unread(NamedTuple):
    """Some plaintext is missing here, beyond the bytes of any `Hole`. Its size is not known."""

    side: Side
    at: float


Tapped = Delivery | Unlocked | Locked | Unread


class _Sealed(NamedTuple):
    side: Side
    at: float
    data: bytes


class _Unframed(NamedTuple):
    side: Side
    at: float
    size: int


class _Way:
    def __init__(self, is_astray: bool) -> None:
        self.cutter = RecordCutter(is_astray)
        self.clear = tls.RecordReader()
        self.handshake = tls.HandshakeReader()
        self.has_records = self.has_changed_cipher = False
        # Some of its plaintext was passed over since the last that was given.
        self.has_skipped = False
        # Until then, what was passed over belongs to a late start, and is no gap.
        self.has_begun = False


class TlsTap:
    def __init__(self, interpreter: Interpreter, link: Link, log: KeyLog, began_earlier: bool) -> None:
        # It has nothing more to do, and passes everything as it is.
        self.is_idle = False
        self.is_open = False
        # One record has followed on another. In other bytes, a few may look like a header by chance.
        self.is_tls = False
        self._interpreter = interpreter
        self._link = link
        self._log = log
        self._opener = Opener(log, began_earlier)
        self._session = self._opener.session
        self._ways = {side: _Way(began_earlier) for side in SIDES}
        # The client's first bytes, until they show where TLS begins.
        self._opening: bytes | None = None if began_earlier else b""
        self._lacks_hellos = self._is_late = began_earlier
        self._waiting: deque[_Sealed | _Unframed | Delivery] = deque()
        self._waiting_size = 0
        self._unanswered: list[Payload | Unread] = []
        self._unanswered_size = 0
        self._accepts_early_data: bool | None = None
        # Until then, a handshake is given time to end.
        self._opens_by = 0.0
        # After a key was given up for missing: when to look for it again.
        self._look_at: float | None = None

    @property
    def held(self) -> int:
        """Above 0 whenever `overdue` may have something to do."""
        return self._waiting_size + (_ITEM_COST if self._opens_by else 0)

    @property
    def is_hopeful(self) -> bool:
        """Nothing has yet shown that the connection stays shut."""
        return not self.is_idle and self._look_at is None

    def facts(self) -> TlsFacts:
        client, suite = self._link.client, self._session.suite
        client.tls = facts = client.tls or TlsFacts(mode="passthrough")
        facts.cipher = suite.name if suite else None
        return facts

    def feed(self, deliveries: Iterable[Delivery]) -> Iterator[Tapped]:
        for delivery in deliveries:
            if self.is_idle or not (self.is_open or isinstance(delivery, Hangup)):
                yield delivery
            if not self.is_idle:
                self._take(delivery)
                yield from self.overdue(delivery.at)

    def overdue(self, now: float) -> Iterator[Tapped]:
        """Give all that need wait no longer; at infinity, all."""
        waiting = self._waiting
        while waiting:
            item = waiting[0]
            outcome = None
            if isinstance(item, _Sealed) and not self.is_idle:
                is_patient = now - item.at < KEY_PATIENCE and self._waiting_size < _MOST_WAITING
                if self._session.hello is None and not self._lacks_hellos:
                    # Early data comes before the hello that names its cipher.
                    if is_patient and not isinstance(waiting[-1], Hangup):
                        return
                else:
                    outcome = self._open(item)
                    is_missing = isinstance(outcome, Refusal) and outcome.why is Blindness.NO_KEY
                    if is_missing and is_patient and self._look_at is None:
                        return
            waiting.popleft()
            self._waiting_size -= _ITEM_COST + (len(item.data) if isinstance(item, _Sealed) else 0)
            yield from self._give(item, outcome)
        if now >= self._opens_by > 0:
            self._opens_by = 0.0
            yield from self._conclude(now) if now == math.inf or self._lacks_hellos else ()

    def _take(self, delivery: Delivery) -> None:
        if not isinstance(delivery, Payload):
            if isinstance(delivery, Hole):
                self._miss(delivery.side, delivery.size)
            if self.is_open or isinstance(delivery, Hangup):
                self._wait(delivery)
            return
        side, at, data, cut = delivery
        if self._opening is not None:
            data = self._past_opening(data) if side == "client" else b""
        way = self._ways[side]
        if self._session.hello is None and not self._lacks_hellos:
            self._read_hellos(way, data, at)
        for record, lost in way.cutter.feed(data):
            if lost:
                self._wait(_Unframed(side, at, lost))
            self.is_tls |= way.has_records and not lost
            way.has_records = True
            if self._is_encrypted(way, record[0]):
                self._wait(_Sealed(side, at, record))
            way.has_changed_cipher |= record[0] == tls.CHANGE_CIPHER_SPEC
        if cut:
            self._miss(side, cut)
            if self.is_open:
                self._wait(Payload(side, at, b"", cut))

    def _past_opening(self, data: bytes) -> bytes:
        self._opening = data = (self._opening or b"") + data
        opening = self._interpreter.classify(data, len(data) > _LONGEST_OPENING)
        if opening is None:
            return b""
        self._opening, self.is_idle = None, opening.speaks != "tls"
        return b"" if self.is_idle else data[opening.offset :]

    def _read_hellos(self, way: _Way, data: bytes, at: float) -> None:
        for message in way.clear.feed(data):
            if isinstance(message, tls.ClientHello | tls.ServerHello):
                self._session.note_hello(message)
            if isinstance(message, tls.ServerHello):
                self._opens_by = at + KEY_PATIENCE

    def _miss(self, side: Side, size: int) -> None:
        self._ways[side].cutter.miss(size)
        self._opening = None
        self._lacks_hellos |= self._session.hello is None

    def _is_encrypted(self, way: _Way, kind: int) -> bool:
        if kind == tls.APPLICATION_DATA or self._session.version == TLS_13:
            return kind == tls.APPLICATION_DATA
        return way.has_changed_cipher or self.is_open

    def _wait(self, item: _Sealed | _Unframed | Delivery) -> None:
        self._waiting.append(item)
        self._waiting_size += _ITEM_COST + (len(item.data) if isinstance(item, _Sealed) else 0)

    def _open(self, record: _Sealed) -> Content | Refusal | None:
        if self._look_at is not None:
            if record.at < self._look_at:
                self._opener.miss(record.side, len(record.data))
                return None
            self._look_at = record.at + _LOOK_AGAIN
        if self._session.suite is None:
            self._opens_by = self._opens_by or record.at + KEY_PATIENCE
        self._log.effort.earn(record.at)
        return self._opener.open(record.side, record.data)

    def _give(self, item: _Sealed | _Unframed | Delivery, outcome: Content | Refusal | None) -> Iterator[Tapped]:
        if isinstance(outcome, Content):
            yield from self._read(item.side, item.at, outcome)
        elif isinstance(outcome, Refusal):
            withheld: Counter[Side] = Counter()
            for record in (item, *self._waiting) if self.is_open else ():
                withheld[record.side] += len(record.data) if isinstance(record, _Sealed) else 0
            if isinstance(item, _Sealed):
                self._opener.miss(item.side, len(item.data))
            yield from self._lock(item.side, item.at, outcome, withheld)
        elif isinstance(item, _Sealed):
            yield from self._skip(item.side, item.at)
        elif isinstance(item, _Unframed):
            self._opener.miss(item.side, item.size)
        else:
            yield from self._conclude(item.at) if isinstance(item, Hangup) else ()
            yield item
            if not isinstance(item, Hangup):
                yield from self._skip(item.side, item.at)

    def _skip(self, side: Side, at: float) -> Iterator[Tapped]:
        """The core is told at once, or it would miss the request to which the other side's next frames belong."""
        if self.is_open and self._session.rings[side].epoch is Epoch.TRAFFIC and not self._ways[side].has_skipped:
            self._ways[side].has_skipped = True
            yield Unread(side, at)

    def _read(self, side: Side, at: float, content: Content) -> Iterator[Tapped]:
        way, ring = self._ways[side], self._session.rings[side]
        if ring.has_jumped:
            way.handshake = tls.HandshakeReader()
            if not way.has_skipped:
                yield from self._plain(Unread(side, at))
        way.has_skipped = False
        if not self.is_open:
            facts, self.is_tls = self.facts(), True
            facts.decrypted, facts.negotiated, facts.version = True, True, self._session.version
        if content.kind == tls.APPLICATION_DATA:
            if content.data and not (ring.epoch is Epoch.EARLY and self._accepts_early_data is False):
                yield from self._plain(Payload(side, at, content.data, 0))
        elif content.kind == tls.HANDSHAKE:
            yield from self._read_handshake(side, at, way.handshake.feed(content.data))
        elif content.kind == tls.ALERT and len(content.data) == 2:
            if content.data[1] == 0 and self.is_open:
                yield Hangup(side, at, "fin")
            elif content.data[0] != _WARNING:
                note_message(self.facts(), side, tls.Alert(content.data[1]))

    def _read_handshake(self, side: Side, at: float, messages: list[tls.Message]) -> Iterator[Tapped]:
        for message in messages:
            if isinstance(message, tls.EncryptedExtensions | tls.PeerCertificate):
                note_message(self.facts(), side, message)
            if isinstance(message, tls.EncryptedExtensions) and not self.is_open:
                self._accepts_early_data = message.accepts_early_data
                if not message.accepts_early_data:
                    self._unanswered.clear()
                elif self._unanswered:
                    yield from self._unlock()
                elif self._session.lacks("client", Epoch.EARLY):
                    self._unanswered.append(Unread("client", at))

    def _plain(self, piece: Payload | Unread) -> Iterator[Tapped]:
        if self.is_open:
            way = self._ways[piece.side]
            way.has_begun |= isinstance(piece, Payload)
            if way.has_begun:
                yield piece
            return
        self._unanswered.append(piece)
        self._unanswered_size += _ITEM_COST + (len(piece.data) if isinstance(piece, Payload) else 0)
        # Early data counts only if the server accepts it.
        is_certain = self._session.rings[piece.side].epoch is Epoch.TRAFFIC or self._accepts_early_data
        is_due = isinstance(piece, Payload) and is_certain and (piece.side == "client" or self._is_late)
        if is_due or self._unanswered_size > _MOST_UNANSWERED:
            yield from self._unlock()

    def _unlock(self) -> Iterator[Tapped]:
        pieces, self._unanswered, self._unanswered_size = self._unanswered, [], 0
        from_client = [piece for piece in pieces if piece.side == "client"]
        first = next((piece.data for piece in from_client if isinstance(piece, Payload)), b"")
        opening = self._interpreter.classify(first, True)
        has_lost_some = bool(from_client) and isinstance(from_client[0], Unread)
        # What was lost may have been only of the handshake, but only HTTP/2 shows where it begins.
        is_late = self._is_late or (has_lost_some and (opening is None or opening.speaks != "h2"))
        self.is_open, self._opens_by, self._look_at = True, 0.0, None
        self.facts().key_error = None
        yield Unlocked(pieces[0].at, is_late)
        self._ways["client"].has_begun, self._ways["upstream"].has_begun = False, not is_late
        for piece in pieces:
            yield from self._plain(piece)

    def _conclude(self, now: float) -> Iterator[Tapped]:
        if not (self.is_idle or self.is_open) and self._look_at is None and (refusal := self._opener.verdict()):
            yield from self._lock("client", min(now, self._link.client.last_byte_at), refusal, Counter())

    def _lock(self, side: Side, at: float, refusal: Refusal, withheld: Counter[Side]) -> Iterator[Tapped]:
        is_news = self._look_at is None or refusal.why is not Blindness.NO_KEY
        self.is_idle = refusal.why is not Blindness.NO_KEY
        self.is_open, self._is_late, self._opens_by, self._look_at = False, True, 0.0, at + _LOOK_AGAIN
        self._unanswered, self._unanswered_size = [], 0
        if is_news:
            yield Locked(side, at, refusal, withheld)
