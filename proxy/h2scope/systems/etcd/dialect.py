"""Chooses the reader for each of etcd's methods."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from urllib.parse import unquote_to_bytes

from h2scope.connection.dialect import Dialect, Glimpses, Guess, HttpAnswer
from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.load import LOCAL, READ, WRITE
from h2scope.state.scope import Scope
from h2scope.state.stream import Route, Stream
from h2scope.systems.etcd import api, http, inference, leases
from h2scope.systems.etcd.calls import MembersReader, StatusReader
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.ranges import RangeReader
from h2scope.systems.etcd.readers import DeleteReader, HeaderReader, TxnReader, WatchReader, WriteReader
from h2scope.systems.etcd.state import hex_id
from h2scope.systems.etcd.trail import Trail
from h2scope.wire.message import Message

_KEY_READERS: dict[str, Callable[[Trail], MessageReader]] = {
    api.KV + "Range": RangeReader,
    api.KV + "Put": WriteReader,
    api.KV + "DeleteRange": DeleteReader,
    api.KV + "Txn": TxnReader,
    api.WATCH: WatchReader,
}
_READERS: dict[str, Callable[[Clusters], MessageReader]] = {
    api.LEASE + "LeaseGrant": leases.GrantReader,
    api.LEASE + "LeaseRevoke": leases.RevokeReader,
    api.LEASE + "LeaseKeepAlive": leases.KeepAliveReader,
    api.LEASE + "LeaseTimeToLive": leases.TimeToLiveReader,
    api.MAINTENANCE + "Status": StatusReader,
    api.CLUSTER + "MemberList": partial(MembersReader, number=2, is_listing=True),
    api.CLUSTER + "MemberAdd": partial(MembersReader, number=3, is_listing=False),
    api.CLUSTER + "MemberRemove": partial(MembersReader, number=2, is_listing=False),
    api.CLUSTER + "MemberUpdate": partial(MembersReader, number=2, is_listing=False),
    api.CLUSTER + "MemberPromote": partial(MembersReader, number=2, is_listing=False),
}
# The one carries the database and the other a token, and the proxy needs nothing from either.
_UNREAD = (api.MAINTENANCE + "Snapshot", api.AUTH + "Authenticate")
# These cannot succeed without a leader and a member that works. A Range can, if it is serializable.
_NEED_RAFT = (api.KV + "Put", api.KV + "DeleteRange", api.LEASE + "LeaseGrant", api.LEASE + "LeaseRevoke")
_WORK = {
    **dict.fromkeys((*_NEED_RAFT, api.KV + "Txn"), WRITE),
    api.KV + "Range": READ,
    api.MAINTENANCE + "Status": LOCAL,
}
_CREATES = {api.WATCH: "watches", api.LEASE + "LeaseGrant": "leases"}
_REQUEST_TIMEOUT = 7.0
_V2_KEYS = "/v2/keys"
# These take as long as the database is large.
_UNHURRIED = (api.KV + "Compact", *(api.MAINTENANCE + name for name in ("Defragment", "Hash", "HashKV")))


class EtcdDialect(Dialect):
    name, shapes, methods = "etcd", api.METHODS, api.ALL_METHODS

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.clusters = Clusters(scope)
        self._trail = Trail(self.clusters)
        # By listener: the latest revision in an answer to a call of an unknown method.
        self._revisions: dict[str, int] = {}

    def describe(self, route: Route) -> MessageReader | None:
        method = route.name
        if not method.startswith(api.PACKAGES):
            return None
        route.system, route.gives_up_after = self.name, 0.0 if method in _UNHURRIED else _REQUEST_TIMEOUT
        route.long_lived, route.proves_health = method in api.LONG_LIVED, method in _NEED_RAFT
        route.work, route.creates = _WORK.get(method, ""), _CREATES.get(method, "")
        if method in _READERS:
            return _READERS[method](self.clusters)
        if method in _KEY_READERS:
            return _KEY_READERS[method](self._trail)
        return None if method in _UNREAD else HeaderReader(self.clusters)

    def guess(self, link: Link, glimpses: Glimpses) -> Guess | None:
        if glimpses.response is not None and inference.has_header(glimpses.response.message):
            link.listener.system = self.name
            revision = Message(glimpses.response.message).message(1).signed(3)
            self._revisions[link.listener.name] = revision
        return inference.guess(glimpses, link.listener.system == self.name)

    def is_answer(self, message: bytes) -> bool:
        return inference.has_header(message)

    def progress(self, link: Link) -> int:
        member = self.clusters.member_of(link)
        return max(self._revisions.get(link.listener.name, 0), member.revision if member else 0)

    def http_route(self, path: str) -> str | None:
        return http.route_of(path)

    def http_request(self, stream: Stream, query: bytes) -> None:
        http.note_request(stream, query)
        if self.scope.reads_keys() and stream.path.startswith(_V2_KEYS + "/"):
            self.scope.note_key(stream, unquote_to_bytes(stream.path.removeprefix(_V2_KEYS)))

    def http_response(self, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        http.note_response(self.clusters, link, stream, answer, now)

    def make_round(self, now: float) -> Iterator[None]:
        self.clusters.call_the_roll(now)
        self._trail.make_round(now)
        for cluster in list(self.clusters.by_id.values()):
            yield from leases.look_for_running_out(self.scope, cluster, now)

    def gauges(self) -> Iterator[tuple[str, str, Mapping[str, float]]]:
        terms = {listener: member.term for listener, member in self.clusters.by_listener.items()}
        yield "etcd_term", "The Raft term in the upstream's latest response.", terms

    def status(self) -> Mapping[str, object]:
        return {"clusters": [{"id": hex_id(own.id), "term": own.term} for own in self.clusters.by_id.values()]}

    def renewals(self, since: float) -> Iterator[tuple[float, Mapping[str, object]]]:
        return (one for cluster in self.clusters.by_id.values() for one in leases.renewals(cluster, since))
