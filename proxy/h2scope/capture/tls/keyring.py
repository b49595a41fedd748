"""Which keys and which sequence number open one direction's next record.

A sender changes its keys several times. It is followed by trial, and not by reading the messages that announce each
change, since those may be lost, or be under a key that the log lacks. Only an authentic record counts as opened.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import count

from h2scope.capture.tls.ciphers import LAST_SEQUENCE, Content, RecordKeys, Tls13Keys
from h2scope.capture.tls.effort import Effort

_SHORTEST_RECORD = 14
# How many KeyUpdates are looked for across a gap.
_MOST_UPDATES = 4
_LONGEST_SEARCH = 30_000


class Epoch(IntEnum):
    EARLY = 0
    HANDSHAKE = 1
    TRAFFIC = 2


# The keys of each epoch for which the key log now has a secret.
KeySource = Callable[[], Iterator[tuple[Epoch, RecordKeys]]]


class Keyring:
    def __init__(self, source: KeySource, effort: Effort) -> None:
        # Of the latest record that was opened.
        self.epoch: Epoch | None = None
        self.keys: RecordKeys | None = None
        # Records of the traffic epoch were passed over to reach it.
        self.has_jumped = False
        # The bytes since then that were missed or did not open.
        self.lost = 0
        self._source = source
        self._effort = effort
        self._next = 0

    def open(self, record: bytes) -> Content | None:
        if self.keys is not None and (content := self.keys.open(record, self._next)):
            self._next += 1
            self.has_jumped, self.lost = False, 0
            return content
        for epoch, keys, sequence in self._guesses(record):
            if content := keys.open(record, sequence):
                is_in_traffic = self.epoch is Epoch.TRAFFIC
                self.has_jumped = epoch is Epoch.TRAFFIC and (sequence > 0 or (is_in_traffic and self.lost > 0))
                self.epoch, self.keys, self._next, self.lost = epoch, keys, min(sequence + 1, LAST_SEQUENCE), 0
                return content
        return None

    def _guesses(self, record: bytes) -> Iterator[tuple[Epoch, RecordKeys, int]]:
        ahead: list[tuple[Epoch, RecordKeys, int]] = []
        if self.epoch is not None and self.keys is not None:
            ahead.append((self.epoch, self.keys, self._next))
        if self.epoch is not Epoch.TRAFFIC:
            ahead += [(epoch, keys, 0) for epoch, keys in self._source() if self.epoch is None or epoch > self.epoch]
        for _ in range(_MOST_UPDATES if self.lost else 1):
            if ahead and ahead[-1][0] is Epoch.TRAFFIC and isinstance(latest := ahead[-1][1], Tls13Keys):
                ahead.append((Epoch.TRAFFIC, latest.updated, 0))
        yield from ahead
        if not self.lost:
            return
        for epoch, keys, _ in ahead:
            if (told := keys.tell_sequence(record)) is not None:
                yield epoch, keys, told
        ahead = [guess for guess in ahead if not (isinstance(guess[1], Tls13Keys) and guess[1].suite.mode == "GCM")]
        for step in count(1):
            if not ahead or step > min(self.lost // _SHORTEST_RECORD + 1, _LONGEST_SEARCH):
                return
            for epoch, keys, first in ahead:
                if not self._effort.allows(len(record)):
                    return
                yield epoch, keys, min(first + step, LAST_SEQUENCE)
