"""What a Range asks for: one key or many, with a limit or not, and whether a member may answer it alone."""

from typing import Final

from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.load import LOCAL
from h2scope.state.stream import Stream
from h2scope.systems.etcd.readers import HeaderReader
from h2scope.systems.etcd.trail import Trail
from h2scope.wire.protobuf import Fields

RANGE_BYTES: Final = 1024
_RANGE_END: Final = 2
_LIMIT: Final = 3
_SERIALIZABLE: Final = 7
_KEYS_ONLY: Final = 8
_COUNT_ONLY: Final = 9

_NO_LIMIT: Final = "with no limit"
_KEYS_NO_LIMIT: Final = "for keys only, with no limit"
_COUNT: Final = "for a count"


class RangeReader(HeaderReader):
    def __init__(self, trail: Trail) -> None:
        super().__init__(trail.clusters)
        self._trail = trail
        self.request_bytes = RANGE_BYTES

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        sketch_range(stream, data, start, end)
        if self._trail.followed:
            self._trail.note_read(stream, Fields(data, start, end))

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)
        self._trail.tell_of_reads(link, stream, ending)


def sketch_range(stream: Stream, data: bytes, start: int, end: int) -> None:
    """Fields come in the order of their numbers, so each narrows what those before it said."""
    if end - start > 2 and data[start + 1] == end - start - 2:
        return  # a key and nothing else
    extent = ""
    fields = Fields(data, start, end)
    while fields.next():
        if fields.value == 0:
            continue
        if fields.number == _RANGE_END:
            extent = _NO_LIMIT
        elif fields.number == _LIMIT:
            extent = ""
        elif fields.number == _SERIALIZABLE:
            stream.work = LOCAL
        elif fields.number == _KEYS_ONLY and extent == _NO_LIMIT:
            extent = _KEYS_NO_LIMIT
        elif fields.number == _COUNT_ONLY and extent:
            extent = _COUNT
    if end - start < RANGE_BYTES:
        stream.extent = extent
