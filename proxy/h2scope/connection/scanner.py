"""Finds the frames in one direction of an HTTP/2 connection, in place.

Bytes are forwarded by moving a mark over the read, so a read that nobody edits goes out as the same object. An
incomplete frame is forwarded at once and remembered until the rest comes. It is held back only when a rule may want it.
"""

from typing import Final

from h2scope.connection.gate import Gate
from h2scope.state.limits import InspectionError, LimitExceeded, Limits
from h2scope.wire import frames

_NO_BYTES: Final = b""
# Effort is counted in ordinary frames. One that makes events takes several times as long.
_EVENT_EFFORT: Final = 4
_HEADER_BYTES_AN_EFFORT: Final = 256


def _effort_of_frame(kind: int, length: int) -> int:
    if kind == frames.RST_STREAM or kind == frames.GOAWAY:
        return _EVENT_EFFORT
    return 1 if kind == frames.DATA else 1 + length // _HEADER_BYTES_AN_EFFORT


def effort_of_whole_frames(data: bytes) -> int:
    """0 if `data`, which begins with a frame, ends inside one."""
    at, effort, size = 0, 0, len(data)
    while at + frames.HEADER_SIZE <= size:
        length = frames.read_u24(data, at)
        effort += _effort_of_frame(data[at + 3], length)
        at += frames.HEADER_SIZE + length
    return effort if at == size else 0


class FrameScanner:
    """A subclass gives the frames meaning. In its handlers the frame is `self.data[self.start : self.end]`."""

    def __init__(self, gate: Gate, limits: Limits) -> None:
        self.gate = gate
        self.now = 0.0
        self.data = _NO_BYTES
        self.start = 0
        self.end = 0
        # The sender's first SETTINGS, which has to open the connection, has passed.
        self.opened = False
        self._most_bytes: int = limits.header_bytes
        self._most_continuations: int = limits.continuations
        # Everything in `data` before the mark has been forwarded, or taken by the editor.
        self._mark = 0
        # An incomplete frame, the size at which it is worth another look, and whether it has been forwarded.
        self._pending: bytearray | None = None
        self._needed = 0
        self._pending_forwarded = False
        # Inside a DATA frame that is passing through: its payload and padding that have yet to come.
        self._in_data = False
        self._body_left = 0
        self._padding_left = 0

    def on_frame(self, kind: int, flags: int, stream_id: int) -> None:
        """Any whole frame but DATA and those of a header block."""
        raise NotImplementedError

    def on_block(self, kind: int, flags: int, stream_id: int, block: bytes) -> None:
        raise NotImplementedError

    def on_block_begun(self, stream_id: int, length: int) -> None:
        """A HEADERS frame announces this length, and its block has yet to come whole."""

    def on_data(self, flags: int, stream_id: int, length: int, body_start: int, body_end: int) -> None:
        """A DATA frame begins. If `body_end` is past the read, `on_more_data` brings the rest."""
        raise NotImplementedError

    def on_more_data(self, body_start: int, body_end: int, last: bool) -> None:
        raise NotImplementedError

    def on_boundary(self) -> None:
        """A frame that was forwarded in pieces is complete."""
        raise NotImplementedError

    def wants_whole(self, kind: int) -> bool:
        raise NotImplementedError

    def mid_frame(self) -> bool:
        """Whether the receiver has part of a frame, so that nothing can be put in."""
        return self._in_data or self._pending_forwarded

    def can_inject(self) -> bool:
        return self.opened and not self.mid_frame()

    def is_at_rest(self) -> bool:
        return self._pending is None and not self.mid_frame() and self.gate.is_idle()

    def pending_bytes(self) -> int:
        return 0 if self._pending is None else len(self._pending)

    def reach(self, data: bytes, at: int, effort: int) -> int:
        """If `data` were fed from `at`: where to stop so that it takes about this much effort."""
        size = len(data)
        if self._pending is not None:
            return min(size, at + max(1, self._needed - len(self._pending)))
        at += self._body_left + self._padding_left
        while effort > 0 and at + frames.HEADER_SIZE <= size:
            length = frames.read_u24(data, at)
            effort -= _effort_of_frame(data[at + 3], length)
            at += frames.HEADER_SIZE + length
        return size if effort > 0 else min(size, at)

    def editable(self) -> bool:
        return self.start >= self._mark

    def forward_until(self, position: int) -> None:
        if position > self._mark:
            whole = self._mark == 0 and position == len(self.data)
            self.gate.push(self.data if whole else self.data[self._mark : position], self.now)
            self._mark = position

    def take(self) -> bytes:
        """Take the current frame out of what is forwarded."""
        self.forward_until(self.start)
        self._mark = self.end
        return self.data[self.start : self.end]

    def give_up(self) -> None:
        """Forward whatever has not been, for good."""
        if self._pending is not None and not self._pending_forwarded:
            self.gate.push(bytes(self._pending), self.now)
        self._pending = None
        self.forward_until(len(self.data))
        self.data = _NO_BYTES

    def payload_left(self) -> int:
        """Of the DATA frame that is passing."""
        return self._body_left

    def start_over(self) -> None:
        """The next bytes begin a frame, wherever the last ones stopped."""
        self._pending = None
        self._pending_forwarded = self._in_data = False
        self._body_left = self._padding_left = 0
        self.opened = True

    def feed(self, data: bytes, now: float, forwarded: int = 0) -> None:
        """`forwarded` is for the first bytes, some of which passed before the protocol was known."""
        self.now = now
        self._mark = forwarded
        pending = self._pending
        if pending is not None:
            self._mark = len(pending) if self._pending_forwarded else 0
            pending += data
            if len(pending) < self._needed:
                if self._pending_forwarded:
                    self.gate.push(data, now)
                return
            data = bytes(pending)
            self._pending = None
        self.data = data
        size = len(data)
        position = self._continue_data(0) if self._in_data else 0
        while position < size:
            self.start = position
            if not self._scan_frame(data, position, size):
                self._keep_incomplete()
                break
            position = self.end
            if self._pending_forwarded:
                self._pending_forwarded = False
                if not self._in_data:
                    self.on_boundary()
        self.forward_until(size)
        self.data = _NO_BYTES

    def _scan_frame(self, data: bytes, start: int, size: int) -> bool:
        """Handle the frame at `start` and set `end` past it. If it is incomplete, set `end` to where more is known."""
        body = start + frames.HEADER_SIZE
        self.end = body
        if body > size:
            return False
        length = frames.read_u24(data, start)
        kind = data[start + 3]
        flags = data[start + 4]
        stream_id = frames.read_u31(data, start + 5)
        end = body + length
        self.end = end
        if kind == frames.DATA:
            return self._scan_data(flags, stream_id, body, length)
        if length > self._most_bytes:
            raise LimitExceeded("header_bytes")
        if kind == frames.HEADERS and (end > size or not flags & frames.END_HEADERS):
            self.on_block_begun(stream_id, length)
        if end > size:
            return False
        if kind == frames.HEADERS or kind == frames.PUSH_PROMISE:
            return self._scan_block(kind, flags, stream_id, body)
        self.on_frame(kind, flags, stream_id)
        return True

    def _scan_data(self, flags: int, stream_id: int, body: int, length: int) -> bool:
        size = len(self.data)
        end = self.end
        if end > size and self.editable() and self.wants_whole(frames.DATA):
            return False
        padding = 0
        if flags & frames.PADDED:
            if length > 0 and body >= size:
                self.end = body + 1
                return False
            if length == 0 or self.data[body] >= length:
                raise InspectionError("a DATA frame's padding is longer than the frame")
            padding = self.data[body]
            body += 1
        if end <= size:
            self.on_data(flags, stream_id, length, body, end - padding)
            return True
        self._in_data = True
        self._body_left = end - padding - body
        self._padding_left = padding
        self.on_data(flags, stream_id, length, body, size + 1)
        self.end = self._continue_data(body)
        return True

    def _continue_data(self, position: int) -> int:
        size = len(self.data)
        body_end = min(size, position + self._body_left)
        self._body_left -= body_end - position
        end = min(size, body_end + self._padding_left)
        self._padding_left -= end - body_end
        self._in_data = self._body_left + self._padding_left > 0
        self.on_more_data(position, body_end, not self._in_data)
        if not self._in_data:
            self.end = end
            self.on_boundary()
        return end

    def _scan_block(self, kind: int, flags: int, stream_id: int, body: int) -> bool:
        data = self.data
        fragment_end = self.end
        if flags & frames.PADDED:
            fragment_end -= data[body] if body < self.end else 0
            body += 1
        if kind == frames.PUSH_PROMISE:
            body += 4
        elif flags & frames.HAS_PRIORITY:
            body += 5
        if body > fragment_end:
            raise InspectionError("a header frame is too short for its padding or priority")
        block = data[body:fragment_end]
        if not flags & frames.END_HEADERS:
            fragments = self._scan_continuations(stream_id)
            if fragments is None:
                return False
            block += b"".join([data[start:end] for start, end in fragments])
        self.on_block(kind, flags, stream_id, block)
        return True

    def _scan_continuations(self, stream_id: int) -> list[tuple[int, int]] | None:
        data = self.data
        fragments: list[tuple[int, int]] = []
        while True:
            start = self.end
            self.end = start + frames.HEADER_SIZE
            if self.end > len(data):
                return None
            if data[start + 3] != frames.CONTINUATION or frames.read_u31(data, start + 5) != stream_id:
                raise InspectionError("another frame came in the middle of a header block")
            self.end += frames.read_u24(data, start)
            fragments.append((start + frames.HEADER_SIZE, self.end))
            if len(fragments) > self._most_continuations:
                raise LimitExceeded("continuations")
            if self.end - self.start > self._most_bytes:
                raise LimitExceeded("header_bytes")
            if self.end > len(data):
                return None
            if data[start + 4] & frames.END_HEADERS:
                return fragments

    def _keep_incomplete(self) -> None:
        kind = self.data[self.start + 3] if self.start + 3 < len(self.data) else frames.HEADERS
        self._pending_forwarded = not (self.editable() and self.wants_whole(kind))
        self._pending = bytearray(self.data[self.start :])
        self._needed = self.end - self.start
        if not self._pending_forwarded:
            self.forward_until(self.start)
            self._mark = len(self.data)
