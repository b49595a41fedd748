"""Finds where HTTP/2 frames begin, in bytes that may begin anywhere.

Every place that looks like a frame header starts a chain, which goes from header to header until it meets something
else. A chain is believed once it ends exactly where the bytes do, or has outlasted a full frame of another's payload.
"""

import re

from h2scope.wire import frames, grpc

_USUAL_FRAME = 16_384 + frames.HEADER_SIZE
_MOST_CHAINS = 1024
_CONVINCING = 3
# Clients open the odd streams, and gRPC servers open none.
_STREAM = rb"[\x00-\x7f]..[" + re.escape(bytes(range(1, 256, 2))) + rb"]"
_CONNECTION = rb"\0\0\0\0"
# Each type's length, number, flags and stream.
_FORMS = (
    rb"[\x00-\x0f]..\x00[\x00\x01\x08\x09]" + _STREAM,  # DATA
    rb"\0..\x01[\x00\x01\x04\x05\x08\x09\x0c\x0d\x20\x21\x24\x25\x28\x29\x2c\x2d]" + _STREAM,  # HEADERS
    rb"\0\0\x05\x02\0" + _STREAM,  # PRIORITY
    rb"\0\0\x04\x03\0" + _STREAM,  # RST_STREAM
    rb"\0\0(?:\0\x04\x01|[" + re.escape(bytes(range(0, 256, 6))) + rb"]\x04\0)" + _CONNECTION,  # SETTINGS
    rb"\0\0\x08\x06[\0\x01]" + _CONNECTION,  # PING
    rb"\0(?:\0[\x08-\xff]|[\x01-\x3f].)\x07\0" + _CONNECTION,  # GOAWAY
    rb"\0\0\x04\x08\0(?:" + _CONNECTION + rb"|" + _STREAM + rb")",  # WINDOW_UPDATE
    rb"\0..\x09[\0\x04]" + _STREAM,  # CONTINUATION
)
_HEADER = re.compile(rb"(?=" + rb"|".join(_FORMS) + rb")", re.DOTALL)


def begins_with_frame(data: bytes, at: int = 0) -> bool:
    return _HEADER.match(data, at) is not None


class _Chain:
    def __init__(self, start: int, begins_a_piece: bool) -> None:
        self.start = self.end = start
        self.frames = 0
        # One of its frames does. Senders mostly write whole frames, so that is far less likely to be chance.
        self.begins_a_piece = begins_a_piece


class Footing:
    """For one direction. Use it until `add` has given bytes."""

    def __init__(self) -> None:
        self.skipped = 0
        self._data = b""
        self._searched = 0
        self._chains: list[_Chain] = []
        # A chain has broken, so the payload here has look-alikes of frames in it.
        self._was_misled = False

    def held_bytes(self) -> int:
        return len(self._data)

    def add(self, piece: bytes) -> bytes:
        """All bytes from the first frame on, once that is known; until then, none."""
        piece_start = len(self._data)
        data = self._data = self._data + piece
        for chain in self._chains:
            chain.begins_a_piece |= chain.end == piece_start
        self._chains = [chain for chain in self._chains if self._goes_on(chain)]
        for found in _HEADER.finditer(data, self._searched):
            chain = _Chain(found.start(), found.start() == piece_start)
            is_likely = chain.begins_a_piece or frames.read_u24(data, chain.start) <= _USUAL_FRAME
            if not is_likely or data[chain.start + 3] == frames.CONTINUATION or len(self._chains) >= _MOST_CHAINS:
                continue
            if self._goes_on(chain):
                self._chains.append(chain)
                if self._is_convincing(chain):
                    break
        if believed := self._believed():
            self.skipped += believed.start
            return data[believed.start :]
        self._searched = max(0, len(data) - frames.HEADER_SIZE + 1)
        self._drop(min([self._searched, *(chain.start for chain in self._chains)]))
        return b""

    def _goes_on(self, chain: _Chain) -> bool:
        while chain.end + frames.HEADER_SIZE <= len(self._data):
            if not begins_with_frame(self._data, chain.end):
                self._was_misled = True
                return False
            chain.end += frames.HEADER_SIZE + frames.read_u24(self._data, chain.end)
            chain.frames += 1
        return True

    def _believed(self) -> _Chain | None:
        for chain in self._chains:
            if self._is_convincing(chain):
                return chain
            if chain.begins_a_piece and frames.read_u24(self._data, chain.start) <= _USUAL_FRAME:
                return None  # the later ones probably lie in its payload
        return None

    def _is_convincing(self, chain: _Chain) -> bool:
        data, body = self._data, chain.start + frames.HEADER_SIZE
        if chain.frames >= _CONVINCING:
            return chain.end == len(data) or len(data) - chain.start > _USUAL_FRAME
        if chain.end != len(data):
            return False
        # A few small numbers in a stored value can pass for the header of one DATA frame.
        is_telling = chain.frames > 1 or data[chain.start + 3] != frames.DATA
        is_telling = is_telling or grpc.begins_message(data, body, chain.end - body)
        return chain.begins_a_piece or (is_telling and not self._was_misled)

    def _drop(self, size: int) -> None:
        self._data = self._data[size:]
        self._searched -= size
        self.skipped += size
        for chain in self._chains:
            chain.start, chain.end = chain.start - size, chain.end - size
