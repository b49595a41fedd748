"""gRPC's additions to HTTP/2: length-prefixed messages, compression, timeouts and status text."""

import zlib
from typing import Final
from urllib.parse import quote, unquote_to_bytes

from h2scope.wire.text import wire_text

PREFIX_SIZE: Final = 5
_LARGEST_USUAL_MESSAGE: Final = 1 << 28
_UNZIP_WINDOW: Final = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_UNESCAPED: Final = "".join(chr(code) for code in range(0x20, 0x7F) if code != 0x25)


def message(body: bytes) -> bytes:
    return b"\x00" + len(body).to_bytes(4, "big") + body


def unzip(body: bytes, encoding: str, most: int) -> tuple[bytes, bool] | None:
    """At most `most` bytes of a compressed message, and whether that is all of it. None if it cannot be read."""
    if encoding not in _UNZIP_WINDOW:
        return None
    inflater = zlib.decompressobj(_UNZIP_WINDOW[encoding])
    try:
        return inflater.decompress(body, most), inflater.eof
    except zlib.error:
        return None


def parse_timeout(value: bytes) -> float:
    """Seconds; 0 for a malformed `grpc-timeout`."""
    digits = len(value) - 1
    if not 1 <= digits <= 9:
        return 0.0
    count = 0
    for index in range(digits):
        digit = value[index] - 0x30
        if not 0 <= digit <= 9:
            return 0.0
        count = count * 10 + digit
    return count * _TIMEOUT_UNITS.get(value[digits], 0.0)


_TIMEOUT_UNITS: Final = dict(zip(b"HMSmun", (3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9), strict=True))


def decode_status_text(value: bytes) -> str:
    return wire_text(unquote_to_bytes(value[:2048]))


def encode_status_text(text: str) -> str:
    return quote(text, safe=_UNESCAPED, errors="replace")


def begins_message(data: bytes, at: int, length: int) -> bool:
    """Whether a DATA frame's payload of this length, of which `data` may have only the start, begins with a prefix."""
    end = at + length
    if min(end, len(data)) < at + PREFIX_SIZE:
        return False
    while at + PREFIX_SIZE <= min(end, len(data)):
        size = int.from_bytes(data[at + 1 : at + PREFIX_SIZE], "big")
        if data[at] > 1 or size > _LARGEST_USUAL_MESSAGE:
            return False
        at += PREFIX_SIZE
        # A protobuf message begins with a field's number, which is not 0, and its wire type. An empty one stands alone.
        is_tag = (
            at >= min(end, len(data)) or data[at - PREFIX_SIZE] == 1 or (data[at] >= 8 and data[at] & 7 in (0, 1, 2, 5))
        )
        if (size > 0 and not is_tag) or (size == 0 and at != end):
            return False
        at += size
    return True
