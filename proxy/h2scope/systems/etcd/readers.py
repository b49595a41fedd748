"""The readers that run for nearly every message: response headers and watch events.

In the usual case they only compare bytes and store three numbers. Anything new is left to `clusters` and `watches`.
"""

from typing import Final

from h2scope.connection.reader import MessageReader
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.systems.etcd import locks, watches
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.state import Member
from h2scope.wire.message import Message

HEADER_BYTES: Final = 48
TXN_BYTES: Final = 1024
WATCH_REQUEST_BYTES: Final = 16 * 1024
WATCH_RESPONSE_BYTES: Final = 512

# Protobuf tags: a field's number and wire type in one byte.
_HEADER: Final = 0x0A
_REVISION: Final = 0x18
_TERM: Final = 0x20
_WATCH_ID: Final = 0x10
_FRAGMENT: Final = 0x38
_EVENTS: Final = 0x5A
_RESULT: Final = 0x1A
_SUCCEEDED_WITH_RESULT: Final = b"\x10\x01\x1a"


class HeaderReader(MessageReader):
    """Follows the header that begins every response. The member that a link last heard from is in `link.notes`."""

    def __init__(self, clusters: Clusters, response_bytes: int = HEADER_BYTES) -> None:
        super().__init__(0, response_bytes)
        self.clusters = clusters

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        if _skip_familiar_header(link, data, start, end, now) < 0:
            self.clusters.note_header(link, stream, Message(data, start, end), now)

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)


class TxnReader(HeaderReader):
    """Decodes only the answers that have a second result, as those to a claim on a lock do."""

    def __init__(self, clusters: Clusters) -> None:
        super().__init__(clusters, TXN_BYTES)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        super().response(link, stream, data, start, end, now)
        at = start + 2 + data[start + 1] if end - start > 2 else end
        if at + 4 < end and data.startswith(_SUCCEEDED_WITH_RESULT, at):
            at += 4 + data[at + 3]
            if at < end and data[at] == _RESULT:
                locks.read_claim(self.clusters.scope, link, stream, Message(data, start, end), now)


class WatchReader(MessageReader):
    def __init__(self, clusters: Clusters) -> None:
        super().__init__(WATCH_REQUEST_BYTES, WATCH_RESPONSE_BYTES)
        self.clusters = clusters

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        watches.read_request(self.clusters, link, stream, Message(data, start, end), now)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        at = _skip_familiar_header(link, data, start, end, now)
        if at < 0 or not _is_only_events(data, at, end):
            watches.read_response(self.clusters, link, stream, Message(data, start, end), now)

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)
        watches.end_stream(self.clusters, link, stream, ending)


def _skip_familiar_header(link: Link, data: bytes, start: int, end: int, now: float) -> int:
    """Where the header stops, if it names the member and the term that this link last saw; otherwise -1."""
    member = link.notes
    if not isinstance(member, Member) or end - start < 2 or data[start] != _HEADER:
        return -1
    stop = start + 2 + data[start + 1]
    if stop > end or not data.startswith(member.identity, start + 2):
        return -1
    at = start + 2 + len(member.identity)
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


def _is_only_events(data: bytes, at: int, end: int) -> bool:
    """Fields come in the order of their numbers, so `created` and `canceled` would be ahead of the events."""
    if at < end and data[at] == _WATCH_ID:
        at += 1
        while at < end and data[at] >= 0x80:
            at += 1
        at += 1
    return at >= end or data[at] == _EVENTS or data[at] == _FRAGMENT
