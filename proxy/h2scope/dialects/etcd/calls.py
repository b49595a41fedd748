"""Readers for the calls that are rare enough to decode in full."""

from __future__ import annotations

from typing import Any

from h2scope.dialects.etcd import clusters
from h2scope.dialects.etcd.readers import HEADER_BYTES, HeaderReader
from h2scope.state.cluster import Cluster
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Ending, MessageReader, Stream
from h2scope.wire.message import Message
from h2scope.wire.shapes import Shape
from h2scope.wire.text import wire_text

KEY_BYTES = 1024
STATUS_BYTES = 4096
MEMBER_LIST_BYTES = 64 * 1024


class CallReader(MessageReader):
    """Hands a subclass each decoded request, and each response with the cluster that its header names."""

    def __init__(self, scope: Scope, request_bytes: int = 32, response_bytes: int = 128) -> None:
        super().__init__(request_bytes, response_bytes)
        self.scope = scope

    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        pass

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        pass

    def request(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        self.asked(link, stream, Message(data, start, end), now)

    def response(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        response = Message(data, start, end)
        if member := clusters.note_header(self.scope, link, stream, response, now):
            self.answered(link, stream, member.cluster, response, now)

    def ended(self, link: Any, stream: Stream, ending: Ending) -> None:
        clusters.describe_call(link, stream, ending)


class KeyReader(CallReader):
    """With --log-keys, adds the first key of a request to its call's event."""

    def __init__(self, scope: Scope, shape: Shape) -> None:
        super().__init__(scope, KEY_BYTES, HEADER_BYTES)
        self._headers = HeaderReader(scope)
        self._shape = shape

    def request(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        for key in self._shape.keys(data[start:end])[:1]:
            clusters.add_detail(stream, "key", wire_text(key))

    def response(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        self._headers.response(link, stream, data, start, end, size, now)


class StatusReader(CallReader):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, 0, STATUS_BYTES)

    def response(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        clusters.note_status(self.scope, link, stream, Message(data, start, end), now)


class MembersReader(CallReader):
    """MemberList, and the calls that change the list and answer with the new one, in the field `number`."""

    def __init__(self, scope: Scope, number: int, is_listing: bool) -> None:
        super().__init__(scope, 0, MEMBER_LIST_BYTES)
        self._number = number
        self._is_listing = is_listing

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        clusters.note_members(self.scope, link, cluster, response.messages(self._number), now)
        if self._is_listing:
            cluster.listed_at[link.listener.name] = now
