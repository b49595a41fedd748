"""A session's encrypted records, in the order in which they were sent, as their contents or as why they stay shut."""

from collections import Counter
from typing import NamedTuple

from h2scope.capture.blindness import Blindness
from h2scope.capture.tls.ciphers import Content
from h2scope.capture.tls.keylog import MOST_SESSIONS, KeyLog
from h2scope.capture.tls.keyring import Epoch
from h2scope.capture.tls.session import TLS_13, SessionKeys
from h2scope.events import Side
from h2scope.wire import tls

# How many records in a row may fail to open: in a search of the whole key log, and otherwise.
_MOST_SEARCHES, _MOST_FAILURES = 3, 32


class Refusal(NamedTuple):
    why: Blindness
    # A clause. A client random travels in clear, so it may be shown.
    reason: str


class Opener:
    def __init__(self, log: KeyLog, began_earlier: bool) -> None:
        self.session = SessionKeys(log)
        self._log = log
        # No search finds the secret of a handshake's records, so where a hello was lost, more may fail.
        self._most_searches = _MOST_SEARCHES if began_earlier else _MOST_FAILURES
        self._failures: Counter[Side] = Counter()
        self._has_gap = False
        self._may_be_resumed = True

    def miss(self, side: Side, size: int) -> None:
        self.session.rings[side].lost += size
        self._has_gap = True

    def open(self, side: Side, record: bytes) -> Content | Refusal | None:
        """None if it is passed over. After a missing key, the same record may be tried again."""
        session, ring = self.session, self.session.rings[side]
        if ring.epoch is None and (reason := session.unsupported()):
            return Refusal(Blindness.UNSUPPORTED_TLS, reason)
        # One side's calls without their answers would mislead. A server's secret is never logged after its client's.
        is_unopened = side == "client" and session.hello is not None and ring.epoch is not Epoch.TRAFFIC
        could_open = is_unopened and not session.lacks(side, Epoch.TRAFFIC)
        if could_open and (label := session.lacks("upstream", Epoch.TRAFFIC)):
            return self._missing(label)
        if content := ring.open(record) or self._search(side, record):
            self._failures[side] = 0
            if content.kind == tls.CHANGE_CIPHER_SPEC:
                return Refusal(Blindness.UNSUPPORTED_TLS, "it renegotiated TLS, which is not supported")
            return content
        if session.hello is not None and ring.epoch is not Epoch.TRAFFIC:
            if label := session.lacks(side, Epoch.TRAFFIC):
                return self._missing(label)
            if not self._may_pass_over(side):
                return self._wrong(side)
        ring.lost += len(record)
        self._failures[side] += 1
        if self._failures[side] < (_MOST_FAILURES if session.client_random else self._most_searches):
            return None
        if session.suite is None:
            return self._not_found()
        if self._has_gap:
            return Refusal(Blindness.GAP, "its place in the TLS session was not found again")
        return self._wrong(side)

    def verdict(self) -> Refusal | None:
        """When no more records will come, and some were passed over."""
        failed = [side for side, count in self._failures.items() if count and self.session.rings[side].epoch is None]
        if failed and self.session.suite is None:
            return self._not_found()
        return self._wrong(failed[0]) if failed and not self._has_gap else None

    def _search(self, side: Side, record: bytes) -> Content | None:
        session, ring = self.session, self.session.rings[side]
        # Only in a resumed handshake is the server the first to encrypt.
        is_resumed, self._may_be_resumed = self._may_be_resumed and side == "upstream", False
        if session.suite is None and session.search(side, record):
            for each in session.rings.values():
                each.lost += 1
            return ring.open(record)
        return ring.open(record) if is_resumed and session.search_resumed(side, record) else None

    def _may_pass_over(self, side: Side) -> bool:
        """Whether a record can fail although the traffic secret is right."""
        session, ring = self.session, self.session.rings[side]
        if ring.lost or session.version != TLS_13 or ring.epoch is Epoch.HANDSHAKE:
            return bool(ring.lost)
        return (side == "client" and session.offers_early_data) or bool(session.lacks(side, Epoch.HANDSHAKE))

    def _missing(self, label: str) -> Refusal:
        reason = f"the key log has no {label} line for the client random {self._random()}"
        return Refusal(Blindness.NO_KEY, reason + self._forgotten())

    def _wrong(self, side: Side) -> Refusal:
        sender = "client" if side == "client" else "server"
        reason = f"the key log's secret for the client random {self._random()} does not open the {sender}'s records"
        return Refusal(Blindness.WRONG_KEY, reason)

    def _not_found(self) -> Refusal:
        if self._log.effort.is_spent:
            return Refusal(Blindness.NO_HANDSHAKE, "the key log was too long to search for its secret")
        reason = "no secret in the key log opens it as TLS 1.3 with AES-GCM"
        return Refusal(Blindness.NO_HANDSHAKE, reason + self._forgotten())

    def _random(self) -> str:
        return self.session.client_random[:8].hex() + "..."

    def _forgotten(self) -> str:
        return f" (only its newest {MOST_SESSIONS:,} sessions are kept)" if self._log.forgotten else ""
