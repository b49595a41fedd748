"""One direction's bytes cut into TLS records, also from the middle of one."""

import re
from collections.abc import Iterator

HEADER_SIZE = 5
_LONGEST = 16_384 + 2048
_HEADER = re.compile(rb"[\x14-\x18]\x03[\x00-\x04][\x00-\x48]")
# Only an encrypted record is worth finding. About one byte in thirty million begins a false one, which opens with no
# key and so counts as lost.
_ENCRYPTED_HEADER = re.compile(rb"[\x15\x17]\x03\x03[\x00-\x48]")


class RecordCutter:
    def __init__(self, is_astray: bool = False) -> None:
        self._held = b""
        # It does not know where the next record begins.
        self._is_astray = is_astray
        self._lost = 0

    def miss(self, size: int) -> None:
        self._lost += len(self._held) + size
        self._held, self._is_astray = b"", True

    def feed(self, data: bytes) -> Iterator[tuple[bytes, int]]:
        """Each whole record with its header, and how many bytes were lost ahead of it."""
        data, at = self._held + data, 0
        while len(data) - at >= HEADER_SIZE:
            if self._is_astray:
                found = _ENCRYPTED_HEADER.search(data, at)
                start = found.start() if found else len(data) - 3
                self._lost += start - at
                at, self._is_astray = start, not found
                continue
            size = data[at + 3] << 8 | data[at + 4]
            if size > _LONGEST or not _HEADER.match(data, at):
                self._lost += 1
                at, self._is_astray = at + 1, True
                continue
            if (end := at + HEADER_SIZE + size) > len(data):
                break
            lost, self._lost = self._lost, 0
            yield data[at:end], lost
            at = end
        self._held = data[at:]
