"""HTTP/2 frames (RFC 9113 section 6): their numbers, how to build one, and how to show one."""

from typing import Final

from h2scope.events import FrameSummary, Sender, Side
from h2scope.state.frame_ring import FrameRing

PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADER_SIZE: Final = 9
MAX_STREAM_ID: Final = 0x7FFFFFFF

DATA: Final = 0
HEADERS: Final = 1
PRIORITY: Final = 2
RST_STREAM: Final = 3
SETTINGS: Final = 4
PUSH_PROMISE: Final = 5
PING: Final = 6
GOAWAY: Final = 7
WINDOW_UPDATE: Final = 8
CONTINUATION: Final = 9
TYPE_NAMES: Final = (
    "DATA", "HEADERS", "PRIORITY", "RST_STREAM", "SETTINGS", "PUSH_PROMISE", "PING", "GOAWAY", "WINDOW_UPDATE",
    "CONTINUATION",
)  # fmt: skip

END_STREAM: Final = 0x01
ACK: Final = 0x01
END_HEADERS: Final = 0x04
PADDED: Final = 0x08
HAS_PRIORITY: Final = 0x20

BANDWIDTH_PING: Final = b"\x02\x04\x10\x10\x09\x0e\x07\x07"

_FLAG_NAMES: Final = {
    DATA: {END_STREAM: "END_STREAM", PADDED: "PADDED"},
    HEADERS: {END_STREAM: "END_STREAM", END_HEADERS: "END_HEADERS", PADDED: "PADDED"},
    SETTINGS: {ACK: "ACK"},
    PING: {ACK: "ACK"},
}
_ORIGINS: Final[list[tuple[Sender, Side | None]]] = [
    ("client", None),
    ("upstream", None),
    ("proxy", "upstream"),
    ("proxy", "client"),
]


def read_u24(data: bytes, at: int) -> int:
    return (data[at] * 256 + data[at + 1]) * 256 + data[at + 2]


def read_u32(data: bytes, at: int) -> int:
    return ((data[at] * 256 + data[at + 1]) * 256 + data[at + 2]) * 256 + data[at + 3]


def read_u31(data: bytes, at: int) -> int:
    return read_u32(data, at) & MAX_STREAM_ID


def read_settings(payload: bytes) -> list[tuple[int, int]]:
    return [(payload[at] * 256 + payload[at + 1], read_u32(payload, at + 2)) for at in range(0, len(payload) - 5, 6)]


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + bytes((kind, flags)) + stream.to_bytes(4, "big") + payload


def data_frame(stream: int, payload: bytes, end: bool, padding: int = 0) -> bytes:
    flags = END_STREAM if end else 0
    if padding:
        return frame(DATA, flags | PADDED, stream, bytes((padding,)) + payload + bytes(padding))
    return frame(DATA, flags, stream, payload)


def header_frames(stream: int, block: bytes, end: bool, frame_size: int) -> bytes:
    pieces = [block[at : at + frame_size] for at in range(0, len(block), frame_size)] or [b""]
    built = []
    for index, piece in enumerate(pieces):
        flags = (END_STREAM if end and index == 0 else 0) | (END_HEADERS if index == len(pieces) - 1 else 0)
        built.append(frame(CONTINUATION if index else HEADERS, flags, stream, piece))
    return b"".join(built)


def rst_stream(stream: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, code.to_bytes(4, "big"))


def window_update(stream: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, increment.to_bytes(4, "big"))


def goaway(last_stream: int, code: int, debug: bytes = b"") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream.to_bytes(4, "big") + code.to_bytes(4, "big") + debug)


def settings(values: dict[int, int]) -> bytes:
    payload = b"".join([key.to_bytes(2, "big") + value.to_bytes(4, "big") for key, value in values.items()])
    return frame(SETTINGS, 0, 0, payload)


def type_name(kind: int) -> str:
    return TYPE_NAMES[kind] if kind < len(TYPE_NAMES) else f"UNKNOWN_{kind}"


def recent_frames(ring: FrameRing, stream_id: int, opened_at: float, most: int = 12) -> list[FrameSummary]:
    """The stream's last frames that the ring still holds, with any GOAWAY since it opened."""
    own = [
        header
        for header in ring.headers(stream_id)
        if header[0] == stream_id or (header[1] == GOAWAY and header[5] >= opened_at)
    ]
    return [
        FrameSummary(
            at_s=round(at - opened_at, 6),
            from_=_ORIGINS[origin][0],
            to=_ORIGINS[origin][1],
            type=type_name(kind),
            stream=stream,
            length=length,
            flags=[name for bit, name in _FLAG_NAMES.get(kind, {}).items() if flags & bit],
        )
        for stream, kind, flags, length, origin, at in own[-most:]
    ]
