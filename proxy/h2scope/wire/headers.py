"""Header blocks (RFC 7541): decoding them, and writing ones that leave the receiver's table alone."""

from collections.abc import Callable
from typing import Any, Final, cast

import hpack

from h2scope.state.limits import InspectionError, LimitExceeded, Limits
from h2scope.state.stream import Route
from h2scope.wire import grpc
from h2scope.wire.text import wire_text

# (name, value, never indexed)
Field = tuple[bytes, bytes, bool]

EMPTY_TABLE: Final = b"\x20"
_CACHED_BLOCKS: Final = 32
_CACHED_BLOCK_BYTES: Final = 256
_CACHED_HEAD_BYTES: Final = 2048


class _PortableDecoder:
    """`hpack`, shaped like jh2's compiled decoder. That one is private, and missing on some platforms."""

    def __init__(self, max_header_list_size: int) -> None:
        self._decoder = hpack.Decoder(max_header_list_size)
        self.max_allowed_table_size = 4096

    def decode(self, block: bytes, raw: bool) -> list[Field]:
        self._decoder.max_allowed_table_size = self.max_allowed_table_size
        decoded: Any = self._decoder.decode(block, raw)
        return [(bytes(field[0]), bytes(field[1]), not field.indexable) for field in decoded]


def _fastest_decoder() -> Callable[[int], Any]:
    try:
        from jh2._hazmat import Decoder
    except ImportError:
        return _PortableDecoder
    return cast("Callable[[int], Any]", Decoder)


_NEW_DECODER: Final = _fastest_decoder()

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
}


# For a deadline that has passed, since 0 stands for none.
_NO_TIME_LEFT: Final = 1e-6
_LONGEST_LABEL: Final = 256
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
        # The core's look-up of `target`, kept so that a repeated block need not repeat it.
        self.route: Route | None = None
        self.method = ""
        self.path = ""
        # Likewise: the set of rules of which none applies to this request.
        self.clear_of: object = None
        for name, value, _ in fields:
            self.names.append(name)
            self.size += len(name) + len(value) + 32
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
        elif role == _LINKERD_ERROR:  # the only header by which that proxy gives itself away
            self.via, self.message = "linkerd", self.message or grpc.decode_status_text(value)
        else:
            self.via = _label(value)


class HeaderDecoder:
    """One direction's HPACK state. It must be shown every block, in order."""

    def __init__(self, limits: Limits, portable: bool = False) -> None:
        self._most_fields = limits.header_fields
        self._largest_table = limits.header_table
        self._decoder: Any = (_PortableDecoder if portable else _NEW_DECODER)(limits.header_bytes)
        # Only blocks that left the table as it was; any other block empties this.
        self._cache: dict[bytes, Head] = {}
        self._at = 0
        self.table_size = 4096
        # A peer may use a larger table before we have seen the SETTINGS that allow it, as in a capture's reordering.
        self._decoder.max_allowed_table_size = max(self._largest_table, 4096)

    def decode(self, block: bytes) -> Head:
        head = self._cache.get(block)
        if head is not None:
            return head
        changes_table = self._walk(block)
        head = Head(self._decode(block))
        if changes_table or len(self._cache) >= _CACHED_BLOCKS:
            self._cache.clear()
        if not changes_table and len(block) <= _CACHED_BLOCK_BYTES and head.size <= _CACHED_HEAD_BYTES:
            self._cache[block] = head
        return head

    def _decode(self, block: bytes) -> list[Field]:
        try:
            fields: list[Field] = self._decoder.decode(block, True)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the compiled decoder is no Exception
            if type(error).__name__ == "OversizedHeaderListError":
                raise LimitExceeded("header_bytes") from None
            raise InspectionError("a header block is not valid HPACK") from None
        return fields

    def _walk(self, block: bytes) -> bool:
        """Check the block's lengths, which the compiled decoder panics on. True if it changes the table."""
        changes_table = False
        count = 0
        self._at = 0
        while self._at < len(block):
            first = block[self._at]
            count += 1
            if first >= 0x80:
                self._integer(block, 0x7F)
            elif 0x20 <= first < 0x40:
                changes_table = True
                self.table_size = self._integer(block, 0x1F)
                if self.table_size > self._largest_table:
                    raise LimitExceeded("header_table")
            else:
                changes_table = changes_table or first >= 0x40
                if self._integer(block, 0x3F if first >= 0x40 else 0x0F) == 0:
                    self._skip_string(block)
                self._skip_string(block)
            if count > self._most_fields:
                raise LimitExceeded("header_fields")
        return changes_table

    def _skip_string(self, block: bytes) -> None:
        length = self._integer(block, 0x7F)
        self._at += length
        if self._at > len(block):
            raise InspectionError("a header block is cut short")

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
