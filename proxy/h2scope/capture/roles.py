"""Which end of a connection is its client, for when its handshake was missed."""

from h2scope.connection.interpreter import Interpreter
from h2scope.connection.late.joiner import REQUEST_LINE
from h2scope.events import Side
from h2scope.wire import frames, grpc
from h2scope.wire.footing import begins_with_frame

# HPACK's static entries for `:method` and `:scheme`, and for `:status`.
_OF_A_REQUEST = frozenset(b"\x82\x83\x86\x87")
_OF_A_RESPONSE = range(0x88, 0x8F)


def is_client_opening(interpreter: Interpreter, data: bytes) -> bool:
    """A ServerHello and a system's lesser protocols prove too little. An HTTP/1 request may be the thousandth."""
    opening = interpreter.classify(data)
    if opening is None or opening.speaks == "opaque" or (opening.speaks == "http1" and not opening.offset):
        return False
    return opening.speaks != "tls" or data[opening.offset + 5 : opening.offset + 6] == b"\x01"


def sender_of(interpreter: Interpreter, data: bytes) -> Side | None:
    """By one segment's payload, if it tells."""
    if data.startswith(b"HTTP/1."):
        return "upstream"
    if REQUEST_LINE.match(data) or is_client_opening(interpreter, data):
        return "client"
    at, dialects = 0, interpreter.dialects
    while (body := at + frames.HEADER_SIZE) < len(data) and begins_with_frame(data, at):
        kind, flags, end = data[at + 3], data[at + 4], body + frames.read_u24(data, at)
        if kind == frames.HEADERS and not flags & (frames.PADDED | frames.HAS_PRIORITY):
            # Only indexed fields, of one byte each, are sure to be what they look like.
            for field in data[body : min(end, body + 4)]:
                if field in _OF_A_REQUEST or field in _OF_A_RESPONSE:
                    return "client" if field in _OF_A_REQUEST else "upstream"
                if not 0x80 < field < 0xFF:
                    break
        elif kind == frames.DATA and any(one.is_answer(data[body + grpc.PREFIX_SIZE : end]) for one in dialects):
            return "upstream"
        elif kind == frames.GOAWAY and end - body >= 8 and end <= len(data) and frames.read_u31(data, body) & 1:
            return "upstream"  # only a client's streams are odd
        at = end
    return None
