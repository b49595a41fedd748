"""Follows the gRPC messages in a stream's DATA, and shows a dialect the start of those that it wants."""

from typing import Final

from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Half, Route, Stream
from h2scope.wire import frames, grpc
from h2scope.wire.keys import KEY_BYTES

# A compressed message has to be read further than its first plain bytes: deflate's tables come first.
_ZIPPED_ALLOWANCE: Final = 1024


class MessageTracker:
    def __init__(self, scope: Scope, link: Link, readers: dict[Route, MessageReader]) -> None:
        self._scope = scope
        self._readers = readers
        self._link = link
        self._reader: MessageReader | None = None
        self._readers_share = 0
        self._wants_key = False
        self._most_bytes: int = scope.limits.message_bytes

    def feed(self, stream: Stream, half: Half, data: bytes, at: int, end: int, now: float) -> None:
        reader = self._reader = self._readers.get(stream.route)
        wanted = 0
        if reader is not None:
            wanted = min(self._most_bytes, reader.request_bytes if half is stream.request else reader.response_bytes)
        self._readers_share = wanted
        self._wants_key = half is stream.request and stream.route.key_finder is not None and self._scope.reads_keys()
        if self._wants_key:
            wanted = max(wanted, KEY_BYTES)
        if half.partial is not None:
            self._link.kept -= len(half.partial)
        while at < end:
            if half.partial is None and half.message_left > 0:
                passed = min(half.message_left, end - at)
                half.message_left -= passed
                at += passed
            elif half.partial is None and end - at >= grpc.PREFIX_SIZE:
                at = self._begin(stream, half, data, at, end, wanted, now)
            else:
                at = self._gather(stream, half, data, at, end, wanted, now)
        if half.partial is not None:
            self._link.kept += len(half.partial)

    def offer(self, stream: Stream, from_client: bool, payload: bytes, now: float) -> None:
        reader = self._readers.get(stream.route)
        if reader is not None and len(payload) > grpc.PREFIX_SIZE and payload[0] == 0:
            message = payload[grpc.PREFIX_SIZE : grpc.PREFIX_SIZE + frames.read_u32(payload, 1)]
            try:
                reader.offered(self._link, stream, from_client, message, now)
            except Exception as error:
                self._scope.internal_error("dialect", error, now, self._link)

    def _begin(self, stream: Stream, half: Half, data: bytes, at: int, end: int, wanted: int, now: float) -> int:
        """A message whose prefix is all in `data`. Returns how far it has read."""
        size = frames.read_u32(data, at + 1)
        body = at + grpc.PREFIX_SIZE
        half.messages += 1
        half.message_size = size
        half.flag = data[at]
        stop = min(end, body + size)
        half.message_left = body + size - stop
        if wanted:
            shown = body + self._shown_size(data[at], size, wanted)
            if shown <= end:
                self._show(stream, half, data, at, shown, wanted, now)
            else:
                half.partial = bytearray(data[at:end])
        return stop

    def _gather(self, stream: Stream, half: Half, data: bytes, at: int, end: int, wanted: int, now: float) -> int:
        partial = half.partial
        if partial is None:
            partial = bytearray()
        if len(partial) < grpc.PREFIX_SIZE:
            stop = min(end, at + grpc.PREFIX_SIZE - len(partial))
            partial += data[at:stop]
            half.partial = partial
            if len(partial) == grpc.PREFIX_SIZE:
                half.partial = None
                self._begin(stream, half, bytes(partial), 0, grpc.PREFIX_SIZE, wanted, now)
            return stop
        shown = grpc.PREFIX_SIZE + self._shown_size(partial[0], half.message_size, wanted)
        stop = min(end, at + max(0, shown - len(partial)))
        partial += data[at:stop]
        half.message_left -= stop - at
        if len(partial) >= shown:
            half.partial = None
            self._show(stream, half, bytes(partial), 0, shown, wanted, now)
        return stop

    def _shown_size(self, compressed: int, size: int, wanted: int) -> int:
        return min(size, wanted + _ZIPPED_ALLOWANCE if compressed else wanted)

    def _show(self, stream: Stream, half: Half, data: bytes, at: int, end: int, wanted: int, now: float) -> None:
        if wanted == 0:
            return
        start = at + grpc.PREFIX_SIZE
        if data[at]:
            unzipped = grpc.unzip(data[start:end], half.encoding, wanted)
            if unzipped is None:
                return
            data = unzipped[0]
            start = 0
            end = len(data)
        finder = stream.route.key_finder
        key = finder.find(data, start, end) if finder is not None and self._wants_key and half.messages == 1 else None
        if key is not None:
            self._scope.note_key(stream, key)
        reader = self._reader
        if reader is None or self._readers_share == 0:
            return
        end = min(end, start + self._readers_share)
        try:
            if half is stream.request:
                reader.request(self._link, stream, data, start, end, now)
            else:
                reader.response(self._link, stream, data, start, end, now)
        except Exception as error:
            self._scope.internal_error("dialect", error, now, self._link)
