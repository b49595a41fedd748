"""One TLS session's keys: from its hellos and the key log or, without the hellos, from a search of the key log."""

from collections.abc import Iterator
from functools import partial

from h2scope.capture.tls import keylog
from h2scope.capture.tls.ciphers import RecordKeys, Tls13Keys, tls12_keys
from h2scope.capture.tls.keylog import KeyLog
from h2scope.capture.tls.keyring import Epoch, Keyring
from h2scope.capture.tls.suites import GCM_BY_SECRET_SIZE, Suite, suite_of
from h2scope.events import Side
from h2scope.wire.tls import ClientHello, ServerHello

SIDES: tuple[Side, Side] = ("client", "upstream")
TLS_12, TLS_13 = "TLSv1.2", "TLSv1.3"


class SessionKeys:
    def __init__(self, log: KeyLog) -> None:
        self.client_random = b""
        self.offers_early_data = False
        self.hello: ServerHello | None = None
        self.suite: Suite | None = None
        self.rings = {side: Keyring(partial(self._keys, side), log.effort) for side in SIDES}
        self._log = log
        self._resumed_master: bytes | None = None

    @property
    def version(self) -> str:
        return self.hello.version if self.hello else TLS_13

    def note_hello(self, hello: ClientHello | ServerHello) -> None:
        """After a HelloRetryRequest, the second hellos repeat all that matters here."""
        if isinstance(hello, ClientHello):
            self.client_random, self.offers_early_data = hello.random, hello.offers_early_data
        else:
            self.hello, self.suite = hello, suite_of(hello.suite)

    def unsupported(self) -> str | None:
        if self.hello is None or self.suite is None:
            return None
        if self.version not in (TLS_12, TLS_13):
            return f"its version, {self.version}, is not supported"
        if self.suite.mode is None or ("_WITH_" in self.suite.name) != (self.version == TLS_12):
            return f"its cipher, {self.suite.name}, is not supported"
        return "its TLS compression is not supported" if self.hello.compresses else None

    def lacks(self, side: Side, epoch: Epoch) -> str | None:
        """The label of the line that the key log does not have."""
        if self.version == TLS_12:
            return None if self._master() else keylog.MASTER
        label = _labels(side)[epoch]
        return None if self._log.secret(self.client_random, label) else label

    def search(self, side: Side, record: bytes) -> bool:
        """Find the line whose secret sealed this record, when no hello says which it is."""
        self._log.refresh()
        for random, secret in self._log.newest_first(keylog.TRAFFIC[side]):
            if self.client_random in (b"", random):
                if not self._log.effort.allows(len(record)):
                    return False
                suite = GCM_BY_SECRET_SIZE[len(secret)]
                keys = Tls13Keys(suite, secret)
                if (sequence := keys.tell_sequence(record)) is not None and keys.open(record, sequence):
                    self.client_random, self.suite = random, suite
                    return True
        return False

    def search_resumed(self, side: Side, finished: bytes) -> bool:
        """Go, for one, logs nothing when it resumes TLS 1.2. The secret is then that of an earlier session."""
        if self.version != TLS_12 or self.hello is None or self.suite is None:
            return False
        for _, master in self._log.newest_first(keylog.MASTER):
            if not self._log.effort.allows(len(finished)):
                break
            if tls12_keys(self.suite, master, self.client_random, self.hello, side).open(finished, 0):
                self._resumed_master = master
                return True
        return False

    def _master(self) -> bytes | None:
        return self._resumed_master or self._log.secret(self.client_random, keylog.MASTER)

    def _keys(self, side: Side) -> Iterator[tuple[Epoch, RecordKeys]]:
        if self.suite is None:
            return
        if self.hello is not None and self.version == TLS_12:
            if master := self._master():
                yield Epoch.TRAFFIC, tls12_keys(self.suite, master, self.client_random, self.hello, side)
            return
        for epoch, label in _labels(side).items():
            is_in_use = epoch is not Epoch.EARLY or self.offers_early_data
            if is_in_use and (secret := self._log.secret(self.client_random, label)):
                yield epoch, Tls13Keys(self.suite, secret)


def _labels(side: Side) -> dict[Epoch, str]:
    early = {Epoch.EARLY: keylog.EARLY} if side == "client" else {}
    return early | {Epoch.HANDSHAKE: keylog.HANDSHAKE[side], Epoch.TRAFFIC: keylog.TRAFFIC[side]}
