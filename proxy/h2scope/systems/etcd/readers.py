"""The readers that run for nearly every message: response headers, writes and watch events.

In the usual case they only compare bytes and store a few numbers. Anything new is left to `clusters` and `watches`.
"""

from typing import Final

from h2scope.connection.reader import MessageReader
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.systems.etcd import locks, watches
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.digests import digest_of
from h2scope.systems.etcd.state import KnownWatch, Member, Watches, Write
from h2scope.systems.etcd.trail import Trail
from h2scope.wire import codes
from h2scope.wire.message import Message
from h2scope.wire.protobuf import Fields

HEADER_BYTES: Final = 48
TXN_BYTES: Final = 1024
# What fits in the first DATA frame, so that it seldom has to be gathered.
WRITE_BYTES: Final = 16_000
WATCH_REQUEST_BYTES: Final = 16 * 1024
WATCH_RESPONSE_BYTES: Final = 512

# Protobuf tags: a field's number and wire type in one byte.
_HEADER: Final = 0x0A
_REVISION: Final = 0x18
_TERM: Final = 0x20
_SECOND_FIELD: Final = 0x10
_RESULT: Final = 0x1A
_SUCCEEDED_WITH_RESULT: Final = b"\x10\x01\x1a"
# The numbers of fields: of a Txn, of one of its operations, and of a watch's response.
_COMPARE: Final = 1
_SUCCESS: Final = 2
_READ: Final = 1
_PUT: Final = 2
_EVENTS: Final = 11


class HeaderReader(MessageReader):
    """Follows the header that begins every response. The member that a link last heard from is in `link.notes`."""

    def __init__(self, clusters: Clusters, response_bytes: int = HEADER_BYTES) -> None:
        super().__init__(0, response_bytes)
        self.clusters = clusters

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        # A new connection most likely leads to the member that the one before it did.
        member = link.notes or self.clusters.by_listener.get(link.listener.name)
        if _skip_familiar_header(member, data, start, end, now) < 0:
            self.clusters.note_header(link, stream, Message(data, start, end), now)
        elif link.notes is None:
            link.notes, link.node = member, link.listener.node

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)


class WriteReader(HeaderReader):
    """For a Put. A `Write` is kept in `stream.memo`, since notes would slow down the end of each call."""

    def __init__(self, trail: Trail, response_bytes: int = HEADER_BYTES) -> None:
        super().__init__(trail.clusters, response_bytes)
        self.request_bytes = WRITE_BYTES
        self.trail = trail

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        write = self.begin(link, stream, data, start, end)
        if self.trail.marker.has_watches:
            write.is_exact = self.mark(write, Fields(data, start, end))

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        super().response(link, stream, data, start, end, now)
        write, member = stream.memo, link.notes
        if isinstance(write, Write) and isinstance(member, Member):
            write.cluster = member.cluster.id
            write.revision = member.revision if self.has_changed(data, start, end) else -1
            self.trail.answered(link, stream, write, now)

    def offered(self, link: Link, stream: Stream, from_client: bool, message: bytes, now: float) -> None:
        write, header = stream.memo, Message(message).message(1)
        if not from_client and isinstance(write, Write) and write.revision == 0 and header.unsigned(2):
            write.cluster = header.unsigned(1)
            write.revision = header.signed(3) if self.has_changed(message, 0, len(message)) else -1

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)
        self.trail.tell_of_reads(link, stream, ending)
        write = stream.memo
        if (
            isinstance(write, Write)
            and write.digest != 0
            and ending.status != codes.OK
            and ending.status != codes.UNSEEN
        ):
            self.trail.repeats.failed(link, stream, write, ending)

    def begin(self, link: Link, stream: Stream, data: bytes, start: int, end: int) -> Write:
        size = stream.request.message_size
        write = Write(digest_of(data[start:end]) ^ size, end - start < WRITE_BYTES)
        write.is_habit = self.trail.has_succeeded(write.digest)
        member = link.notes or self.clusters.by_listener.get(link.listener.name)
        if isinstance(member, Member):
            write.before = member.revision
            write.before_at = member.seen_at
        stream.memo = write
        return write

    def mark(self, write: Write, request: Fields) -> bool:
        """Whether that is all that it changes."""
        if not (request.next() and request.number == 1 and request.intact):
            return False
        write.marks += self.trail.marker.marks(request.content())
        return True

    def has_changed(self, data: bytes, start: int, end: int) -> bool:
        return True


class DeleteReader(WriteReader):
    def mark(self, write: Write, request: Fields) -> bool:
        is_one_key = not Message(request.data, request.start, request.end).has(2)
        return is_one_key and super().mark(write, request)

    def has_changed(self, data: bytes, start: int, end: int) -> bool:
        return _has_second_field(data, start, end)


class TxnReader(WriteReader):
    """Decodes only the answers that have a second result, as those to a claim on a lock do."""

    def __init__(self, trail: Trail) -> None:
        super().__init__(trail, TXN_BYTES)

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        write = Write(0, False)
        write.is_exact = end - start < WRITE_BYTES
        is_guarded = puts = deletes = False
        fields = Fields(data, start, end)
        while fields.next():
            operation = fields.nested()
            kind = operation.number if fields.number != _COMPARE and operation.next() else 0
            is_guarded = is_guarded or fields.number == _COMPARE
            if kind == _READ and self.trail.followed:
                self.trail.note_read(stream, operation.nested())
            elif kind == _PUT and fields.number == _SUCCESS:
                puts = True
                if not (self.trail.marker.has_watches and self.mark(write, operation.nested())):
                    write.is_exact = False
            elif kind > _PUT and fields.number == _SUCCESS:
                deletes = True
        if not puts:
            return
        if not is_guarded:
            marked, write = write, self.begin(link, stream, data, start, end)
            write.marks, write.is_exact = marked.marks, marked.is_exact
        write.is_exact = write.is_exact and not deletes
        stream.memo = write

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        super().response(link, stream, data, start, end, now)
        at = start + 2 + data[start + 1] if end - start > 2 else end
        if at + 4 < end and data.startswith(_SUCCEEDED_WITH_RESULT, at):
            at += 4 + data[at + 3]
            if at < end and data[at] == _RESULT:
                locks.read_claim(self.clusters.scope, link, stream, Message(data, start, end), now)

    def has_changed(self, data: bytes, start: int, end: int) -> bool:
        return _has_second_field(data, start, end)


class WatchReader(MessageReader):
    def __init__(self, trail: Trail) -> None:
        super().__init__(WATCH_REQUEST_BYTES, WATCH_RESPONSE_BYTES)
        self._trail = trail
        # One event often goes to many watches in a row. It is read for the first, and the others copy from that.
        self._read_for: KnownWatch | None = None
        self._read_from: Member | None = None
        self._read_size = 0

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        watches.read_request(self._trail, link, stream, Message(data, start, end), now)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        member, notes = link.notes, stream.notes
        at = _skip_familiar_header(member, data, start, end, now)
        if at >= 0 and isinstance(member, Member) and isinstance(notes, Watches):
            fields = Fields(data, at, end)
            watch_id = 0
            if fields.next() and fields.number == 2:
                watch_id = fields.value
                fields.next()
            # Fields come in the order of their numbers, so `created` and `canceled` would be ahead of the events.
            watch = notes.find(watch_id) if fields.number == _EVENTS else None
            if watch is not None and not (self._trail.followed and watch.keys.digest in self._trail.followed):
                self._trail.scope.usage.note_part(link, stream, watch.prefix)
                first, size = self._read_for, end - fields.tag_at
                if first is not None and self._read_from is member and self._read_size == size:
                    is_same = first.delivered == member.revision and first.keys.digest == watch.keys.digest
                else:
                    is_same = False
                notes.deliver(watch, member.revision)
                if first is not None and is_same and first is not watch:
                    watch.responses += 1
                    watch.last_key = first.last_key
                    watch.last_version = first.last_version
                else:
                    watch.note_events(fields, end - start < WATCH_RESPONSE_BYTES)
                    self._read_for, self._read_from, self._read_size = watch, member, size
                return
        watches.read_response(self._trail, link, stream, Message(data, start, end), now)

    def offered(self, link: Link, stream: Stream, from_client: bool, message: bytes, now: float) -> None:
        if from_client:
            watches.note_offered_request(self._trail, link, stream, Message(message), now)
        else:
            watches.note_offered_events(stream, Message(message))

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self._trail.clusters.describe_call(link, stream, ending)
        watches.end_stream(self._trail, link, stream, ending)


def _skip_familiar_header(member: object, data: bytes, start: int, end: int, now: float) -> int:
    """Where the header stops, if it names this member and its latest term; otherwise -1."""
    if not isinstance(member, Member) or end - start < 2 or data[start] != _HEADER:
        return -1
    stop = start + 2 + data[start + 1]
    at = start + 2 + len(member.identity)
    if stop > end or data[start + 2 : at] != member.identity:
        return -1
    revision = member.revision
    term = 0
    while at < stop:
        tag = data[at]
        at += 1
        value = 0
        shift = 0
        while True:
            if at == stop or shift > 49:
                return -1
            byte = data[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
            shift += 7
        if tag == _REVISION:
            revision = value
        elif tag == _TERM:
            term = value
        else:
            return -1
    if term != member.term:
        return -1
    member.revision = revision
    member.seen_at = now
    return stop


def _has_second_field(data: bytes, start: int, end: int) -> bool:
    """After the header: `succeeded` or `deleted`, which is left out when it is 0."""
    at = start + 2 + data[start + 1] if end - start > 2 else end
    return at < end and data[at] == _SECOND_FIELD
