"""Readers for the calls that are rare enough to decode in full."""

from h2scope.connection.reader import MessageReader
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.systems.etcd.clusters import MOST_URLS, Clusters
from h2scope.systems.etcd.state import Cluster
from h2scope.wire.message import Message

STATUS_BYTES = 4096
MEMBER_LIST_BYTES = 64 * 1024


class CallReader(MessageReader):
    """Hands a subclass each decoded request, and each response with the cluster that its header names."""

    def __init__(self, clusters: Clusters, request_bytes: int = 32, response_bytes: int = 128) -> None:
        super().__init__(request_bytes, response_bytes)
        self.clusters, self.scope = clusters, clusters.scope

    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        pass

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        pass

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        self.asked(link, stream, Message(data, start, end), now)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        response = Message(data, start, end)
        if member := self.clusters.note_header(link, stream, response, now):
            self.answered(link, stream, member.cluster, response, now)

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        self.clusters.describe_call(link, stream, ending)


class StatusReader(CallReader):
    def __init__(self, clusters: Clusters) -> None:
        super().__init__(clusters, 0, STATUS_BYTES)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        self.clusters.note_status(link, stream, Message(data, start, end), now)


class MembersReader(CallReader):
    """MemberList, and the calls that change the list and answer with the new one, in the field `number`."""

    def __init__(self, clusters: Clusters, number: int, is_listing: bool) -> None:
        super().__init__(clusters, 0, MEMBER_LIST_BYTES)
        self._number = number
        self._is_listing = is_listing

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        self.clusters.note_members(link, cluster, response.messages(self._number), now)
        if self._is_listing:
            stream.add_detail("client_urls", [url for own in cluster.listed for url in own.client_urls][:MOST_URLS])
            cluster.listed_at = {**cluster.listed_at, link.listener.name: now}
