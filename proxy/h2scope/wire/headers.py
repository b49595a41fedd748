"""Header blocks (RFC 7541): decoding them, and writing ones that leave the receiver's table alone."""

from typing import Final

import hpack

from h2scope.state.limits import InspectionError, LimitExceeded, Limits
from h2scope.state.stream import Route
from h2scope.wire import grpc
from h2scope.wire.header_table import ENTRY_OVERHEAD, Entry, HeaderTable, entry_size
from h2scope.wire.huffman import decode_string
from h2scope.wire.text import wire_text

# (name, value, never indexed)
Field = tuple[bytes, bytes, bool]

EMPTY_TABLE: Final = b"\x20"
_LARGEST_UNSEEN_TABLE: Final = 65_536
_CACHED_BLOCKS: Final = 32
_CACHED_BLOCK_BYTES: Final = 256
_CACHED_HEAD_BYTES: Final = 2048

_PATH: Final = 1
_METHOD: Final = 2
_AUTHORITY: Final = 3
_HTTP_STATUS: Final = 4
_CONTENT_TYPE: Final = 5
_STATUS: Final = 6
_MESSAGE: Final = 7
_TIMEOUT: Final = 8
_ENCODING: Final = 9
_SOFTWARE: Final = 10
_VIA: Final = 11
_ACCEPTS: Final = 12
_LINKERD_ERROR: Final = 13
_LENGTH: Final = 14
_TRACEPARENT: Final = 15
_REQUEST_ID: Final = 16
_READ_FIELDS: Final[dict[bytes, int]] = {
    b":path": _PATH,
    b":method": _METHOD,
    b":authority": _AUTHORITY,
    b":status": _HTTP_STATUS,
    b"content-type": _CONTENT_TYPE,
    b"grpc-status": _STATUS,
    b"grpc-message": _MESSAGE,
    b"grpc-timeout": _TIMEOUT,
    b"grpc-encoding": _ENCODING,
    b"user-agent": _SOFTWARE,
    b"server": _SOFTWARE,
    b"via": _VIA,
    b"content-length": _LENGTH,
    b"l5d-proxy-error": _LINKERD_ERROR,
    b"grpc-accept-encoding": _ACCEPTS,
    b"traceparent": _TRACEPARENT,
    b"x-request-id": _REQUEST_ID,
}


# For a deadline that has passed, since 0 stands for none.
_NO_TIME_LEFT: Final = 1e-6
_LONGEST_LABEL: Final = 256
_LONGEST_ID: Final = 128
_LABELS: Final[dict[bytes, str]] = {}


def _label(value: bytes) -> str:
    """A value such as the user agent. It is the same in call after call, even where the block is not."""
    text = _LABELS.get(value)
    if text is None:
        if len(_LABELS) >= 256:
            _LABELS.clear()
        text = wire_text(value, _LONGEST_LABEL)
        if len(value) <= _LONGEST_LABEL:
            _LABELS[value] = text
    return text


class Head:
    """A decoded header block, with the fields that the proxy reads picked out. Calls share it: treat it as frozen."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields = fields
        self.names: list[bytes] = []
        self.size = 0
        self.target = b""
        self.verb = b""
        self.authority = ""
        self.http_status = 0
        self.content_type = ""
        self.grpc = False
        self.status = -1
        self.message = ""
        self.timeout = 0.0
        self.encoding = ""
        self.accepts = ""
        self.length = 0
        self.software = ""
        self.via = ""
        self.traceparent = b""
        self.request_id = b""
        # The core's look-up of `target`, kept so that a repeated block need not repeat it.
        self.route: Route | None = None
        self.method = ""
        self.path = ""
        # Likewise: the set of rules of which none applies to this request.
        self.clear_of: object = None
        # On a connection with gaps: what was made of its fields, kept likewise; and whether unseen ones are left out.
        self.reading: object = None
        self.is_partial = False
        for name, value, _ in fields:
            self.names.append(name)
            self.size += len(name) + len(value) + ENTRY_OVERHEAD
            role = _READ_FIELDS.get(name)
            if role is not None:
                self._read(role, value)

    def _read(self, role: int, value: bytes) -> None:
        if role == _PATH:
            self.target = value
        elif role == _METHOD:
            self.verb = value
        elif role == _AUTHORITY:
            self.authority = _label(value.rpartition(b"@")[2] if b"@" in value else value)
        elif role == _HTTP_STATUS:
            self.http_status = int(value) if value.isdigit() and len(value) <= 3 else 0
        elif role == _CONTENT_TYPE:
            self.content_type = _label(value)
            self.grpc = value.startswith(b"application/grpc") and not value.startswith(b"application/grpc-web")
        elif role == _STATUS:
            self.status = int(value) if value.isdigit() and len(value) <= 9 else 2
        elif role == _MESSAGE:
            self.message = grpc.decode_status_text(value)
        elif role == _TIMEOUT:
            self.timeout = grpc.parse_timeout(value)
            if self.timeout == 0.0 and value[:-1].isdigit() and not value[:-1].strip(b"0"):
                self.timeout = _NO_TIME_LEFT
        elif role == _ENCODING:
            self.encoding = _label(value)
        elif role == _LENGTH:
            self.length = int(value) if value.isdigit() and len(value) <= 15 else 0
        elif role == _ACCEPTS:
            self.accepts = _label(value)
        elif role == _SOFTWARE:
            self.software = _label(value)
        elif role == _TRACEPARENT:
            self.traceparent = value[:_LONGEST_ID]
        elif role == _REQUEST_ID:
            self.request_id = value[:_LONGEST_ID]
        elif role == _LINKERD_ERROR:  # the only header by which that proxy gives itself away
            self.via, self.message = "linkerd", self.message or grpc.decode_status_text(value)
        else:
            self.via = _label(value)


class HeaderDecoder:
    """One direction's HPACK state. It must be shown every block, in order.

    A Go client changes the table with every request, for its `grpc-timeout`. A library's decoder would make all the
    other fields anew each time, so the table is kept here, and calls share its entries.
    """

    def __init__(self, limits: Limits) -> None:
        self._most_fields = limits.header_fields
        self._most_bytes = limits.header_bytes
        # A peer may use a larger table before we have seen the SETTINGS that allow it, as in a capture's reordering.
        self._largest_table = limits.header_table
        self._table = HeaderTable()
        # Only blocks that left the table as it was; any other block empties this.
        self._cache: dict[bytes, Head] = {}
        self._cached_bytes = 0
        self._at = 0
        self._changed_table = False

    def decode(self, block: bytes) -> Head:
        head = self._cache.get(block) if self._cached_bytes else None
        if head is not None:
            return head
        head = Head(self._fields(block))
        if self._cached_bytes and (self._changed_table or len(self._cache) >= _CACHED_BLOCKS):
            self.forget_cached()
        if not self._changed_table and len(block) <= _CACHED_BLOCK_BYTES and 0 < head.size <= _CACHED_HEAD_BYTES:
            self._cache[block] = head
            self._cached_bytes += head.size
        return head

    def forget_table(self) -> None:
        """Blocks may have passed unseen."""
        largest = max(self._table.capacity, min(self._largest_table, _LARGEST_UNSEEN_TABLE))
        self._table = HeaderTable(largest, is_partial=True)
        self.forget_cached()

    def held_bytes(self) -> int:
        return self._table.size + self._cached_bytes

    def forget_cached(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def _fields(self, block: bytes) -> list[Entry]:
        fields: list[Entry] = []
        count = size = 0
        self._at = 0
        self._changed_table = False
        while self._at < len(block):
            count += 1
            if count > self._most_fields:
                raise LimitExceeded("header_fields")
            first = block[self._at]
            if 0x20 <= first < 0x40:
                self._resize(self._integer(block, 0x1F))
                continue
            entry = self._table.entry(self._integer(block, 0x7F)) if first >= 0x80 else self._literal(block, first)
            size += entry_size(entry)
            if size > self._most_bytes:
                raise LimitExceeded("header_bytes")
            fields.append(entry)
        return fields

    def _resize(self, capacity: int) -> None:
        if capacity > self._largest_table:
            raise LimitExceeded("header_table")
        self._table.resize(capacity)
        self._changed_table = True

    def _literal(self, block: bytes, first: int) -> Entry:
        index = self._integer(block, 0x3F if first >= 0x40 else 0x0F)
        name: bytes = self._table.entry(index)[0] if index else self._string(block)
        entry: Entry = (name, self._string(block), 0x10 <= first < 0x20)
        if first >= 0x40:
            self._table.add(entry)
            self._changed_table = True
        return entry

    def _string(self, block: bytes) -> bytes:
        start = self._at
        length = self._integer(block, 0x7F)
        self._at += length
        if self._at > len(block):
            raise InspectionError("a header block is cut short")
        if block[start] < 0x80:
            return block[self._at - length : self._at]
        return decode_string(block, start, self._at - length, self._at)

    def _integer(self, block: bytes, mask: int) -> int:
        if self._at < len(block):
            value = block[self._at] & mask
            self._at += 1
            if value < mask:
                return value
            shift = 0
            while self._at < len(block) and shift <= 21:
                byte = block[self._at]
                self._at += 1
                value += (byte & 0x7F) << shift
                if byte < 0x80:
                    return value
                shift += 7
        raise InspectionError("a header block is cut short, or holds an endless number")


def literal_block(fields: list[Field]) -> bytes:
    """Encode without any table, so that blocks can be dropped, added or reordered. Never-indexed marks are kept."""
    return b"".join(
        [(b"\x10" if secret else b"\x00") + _string(name) + _string(value) for name, value, secret in fields]
    )


def _string(text: bytes) -> bytes:
    return bytes(hpack.hpack.encode_integer(len(text), 7)) + text
