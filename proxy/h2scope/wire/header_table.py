"""An HPACK table (RFC 7541), whose older entries may have been added unseen.

Indexes count from the newest entry, so all that is added after a gap can be found again. An older entry is told from
the others by how far it lies behind the first new one.
"""

from itertools import count
from typing import Any, Final

from hpack.table import HeaderTable as _LibraryTable

from h2scope.state.limits import InspectionError
from h2scope.wire.huffman import NOT_HPACK

# No real name begins with this. An older entry's stand-in name does, and its value is `UNSEEN_VALUE`.
UNSEEN_NAME: Final = b"\0"
UNSEEN_VALUE: Final = b"\0unseen"
ENTRY_OVERHEAD: Final = 32
# A `headers.Field`. Under that type the compiled code would copy it at each use, and sharing it is the table's point.
Entry = Any

_STATIC: Final[list[Entry]] = [(name, value, False) for name, value in _LibraryTable.STATIC_TABLE]
_epochs: Final = count(1)


def entry_size(entry: Entry) -> int:
    field: tuple[bytes, bytes, bool] = entry
    return len(field[0]) + len(field[1]) + ENTRY_OVERHEAD


class HeaderTable:
    def __init__(self, capacity: int = 4096, is_partial: bool = False) -> None:
        self.capacity = capacity
        self.size = 0
        # It keeps the stand-ins of two gaps apart. 0 if nothing was missed.
        self._epoch = next(_epochs) if is_partial else 0
        # Oldest first. The first `_evicted` are only places, which are removed many at a time.
        self._entries: list[Entry] = []
        self._evicted = 0
        self._added = 0

    def entry(self, index: int) -> Entry:
        if 0 < index <= len(_STATIC):
            return _STATIC[index - 1]
        behind = index - len(_STATIC) - 1
        if 0 <= behind < len(self._entries) - self._evicted:
            return self._entries[len(self._entries) - 1 - behind]
        if not self._epoch or not self._added <= behind <= self.capacity // ENTRY_OVERHEAD:
            raise InspectionError(NOT_HPACK)
        return b"%b%d.%d" % (UNSEEN_NAME, self._epoch, behind - self._added), UNSEEN_VALUE, False

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._added += 1
        self.size += self._least_size(entry)
        self._evict()

    def resize(self, capacity: int) -> None:
        """After a gap the table stays as large as it can be: a sender never refers to what it has evicted."""
        if not self._epoch:
            self.capacity = capacity
            self._evict()

    def _evict(self) -> None:
        while self.size > self.capacity:
            self.size -= self._least_size(self._entries[self._evicted])
            self._entries[self._evicted] = None
            self._evicted += 1
        if 2 * self._evicted > len(self._entries):
            self._entries, self._evicted = self._entries[self._evicted :], 0

    def _least_size(self, entry: Entry) -> int:
        is_stand_in = self._epoch != 0 and entry[0].startswith(UNSEEN_NAME)
        return entry_size(entry) - (len(entry[0]) if is_stand_in else 0)
