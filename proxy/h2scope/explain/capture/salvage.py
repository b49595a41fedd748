"""Resets and GOAWAYs from a connection whose calls cannot be followed.

Header blocks need the connection's whole history, but these two frames stand alone. The scanner finds its footing at a
segment that consists exactly of well-formed frames, and keeps it for as long as the frames that follow are so too.
"""

from collections import deque
from collections.abc import Iterator

from h2scope.connection import routine
from h2scope.events import Goaway, RstStream, Side
from h2scope.wire import codes, frames
from h2scope.wire.text import MAX_TEXT, wire_text

_LARGEST_FRAME = 1 << 20
_ENDING_FLAGS = frames.END_STREAM | frames.END_HEADERS | frames.PADDED | frames.HAS_PRIORITY
# By type: the flags that it can have, whether it belongs to a stream (None: it may), and its least and greatest size.
_SHAPES: dict[int, tuple[int, bool | None, int, int]] = {
    frames.DATA: (frames.END_STREAM | frames.PADDED, True, 0, _LARGEST_FRAME),
    frames.HEADERS: (_ENDING_FLAGS, True, 1, _LARGEST_FRAME),
    frames.PRIORITY: (0, True, 5, 5),
    frames.RST_STREAM: (0, True, 4, 4),
    frames.SETTINGS: (frames.ACK, False, 0, 600),
    frames.PING: (frames.ACK, False, 8, 8),
    frames.GOAWAY: (0, False, 8, 1 << 14),
    frames.WINDOW_UPDATE: (0, None, 4, 4),
    frames.CONTINUATION: (frames.END_HEADERS, True, 0, _LARGEST_FRAME),
}


def _frame_size(data: bytes, at: int) -> int | None:
    """The payload's size, if a well-formed frame header is there."""
    size, shape, stream = frames.read_u24(data, at), _SHAPES.get(data[at + 3]), frames.read_u32(data, at + 5)
    if shape is None:
        return None
    flags, on_stream, least, greatest = shape
    # Clients open the odd streams, and gRPC servers open none.
    fits_stream = on_stream is not True if stream == 0 else on_stream is not False and stream & 0x80000001 == 1
    return size if fits_stream and least <= size <= greatest and not data[at + 4] & ~flags else None


def _is_whole_frames(data: bytes, cut: int) -> bool:
    at = 0
    while at + frames.HEADER_SIZE <= len(data):
        size = _frame_size(data, at)
        if size is None:
            return False
        at += frames.HEADER_SIZE + size
    return at == len(data) + cut or (cut > 0 and 0 < at < len(data) + cut)


class Salvager:
    """One direction. `ended` is shared by both: the latest streams that the upstream ended."""

    def __init__(self, side: Side, ended: deque[int]) -> None:
        self._side = side
        self._ended = ended
        self._in_step = False
        self._partial = b""
        self._to_skip = 0

    def miss(self, size: int) -> None:
        if size > self._to_skip:
            self._in_step, self._partial = False, b""
        self._to_skip = max(0, self._to_skip - size)

    def scan(self, data: bytes, cut: int) -> Iterator[RstStream | Goaway]:
        self._in_step = self._in_step or _is_whole_frames(data, cut)
        if self._in_step:
            yield from self._frames(self._partial + data)
        self.miss(cut)

    def _frames(self, data: bytes) -> Iterator[RstStream | Goaway]:
        at = self._to_skip
        while at + frames.HEADER_SIZE <= len(data):
            size, kind, start = _frame_size(data, at), data[at + 3], at + frames.HEADER_SIZE
            if size is None:
                self._in_step, at = False, len(data)
                break
            stream = frames.read_u31(data, at + 5)
            if kind in (frames.RST_STREAM, frames.GOAWAY):
                wanted = min(size, 8 + MAX_TEXT)
                if start + wanted > len(data):
                    break
                payload = data[start : start + wanted]
                yield self._reset(stream, payload) if kind == frames.RST_STREAM else self._goaway(payload)
            elif kind == frames.HEADERS and data[at + 4] & frames.END_STREAM and self._side == "upstream":
                self._ended.append(stream)
            at = start + size
        self._partial, self._to_skip = data[at:], max(0, at - len(data))

    def _reset(self, stream: int, payload: bytes) -> RstStream:
        code, after_trailers = frames.read_u32(payload, 0), stream in self._ended
        return RstStream(
            from_=self._side,
            stream=stream,
            code=codes.error_name(code),
            code_value=code,
            method=None,
            routine=after_trailers and routine.late_reset_is_routine(code),
            age_s=None,
            after_end=after_trailers,
            after_trailers=after_trailers,
        )

    def _goaway(self, payload: bytes) -> Goaway:
        code = frames.read_u32(payload, 4)
        return Goaway(
            from_=self._side,
            code=codes.error_name(code),
            code_value=code,
            last_stream=frames.read_u31(payload, 0),
            debug=wire_text(payload[8:]),
            routine=routine.goaway_is_routine(self._side, code, "", refused=0, idle=False),
            open_streams=[],
            open_count=0,
            refused_streams=[],
            refused_count=0,
        )
