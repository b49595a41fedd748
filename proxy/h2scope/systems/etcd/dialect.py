"""Chooses the reader for each of etcd's methods."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from h2scope.connection.dialect import Dialect, HttpAnswer
from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Route, Stream
from h2scope.systems.etcd import api, http, leases
from h2scope.systems.etcd.calls import KeyReader, MembersReader, StatusReader
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.readers import HeaderReader, TxnReader, WatchReader
from h2scope.systems.etcd.state import hex_id

_READERS: dict[str, Callable[[Clusters], MessageReader]] = {
    api.WATCH: WatchReader,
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
_REQUEST_TIMEOUT = 7.0
# These take as long as the database is large.
_UNHURRIED = (api.KV + "Compact", *(api.MAINTENANCE + name for name in ("Defragment", "Hash", "HashKV")))


class EtcdDialect(Dialect):
    name, shapes = "etcd", api.METHODS

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.clusters = Clusters(scope)

    def describe(self, route: Route) -> MessageReader | None:
        method = route.name
        if not method.startswith(api.PACKAGES):
            return None
        route.system, route.gives_up_after = self.name, 0.0 if method in _UNHURRIED else _REQUEST_TIMEOUT
        route.long_lived, route.proves_health = method in api.LONG_LIVED, method in _NEED_RAFT
        if method in _READERS:
            return _READERS[method](self.clusters)
        reader = TxnReader(self.clusters) if method == api.KV + "Txn" else HeaderReader(self.clusters)
        if self.scope.log_keys and method in api.METHODS and api.METHODS[method][0].has_keys():
            return KeyReader(reader, api.METHODS[method][0])
        return None if method in _UNREAD else reader

    def http_route(self, path: str) -> str | None:
        return http.route_of(path)

    def http_request(self, stream: Stream, query: bytes) -> None:
        http.note_request(stream, query)

    def http_response(self, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        http.note_response(self.clusters, link, stream, answer, now)

    def make_round(self, now: float) -> Iterator[None]:
        self.clusters.call_the_roll(now)
        for cluster in list(self.clusters.by_id.values()):
            yield from leases.look_for_running_out(self.scope, cluster, now)

    def gauges(self) -> Iterator[tuple[str, str, Mapping[str, float]]]:
        terms = {listener: member.term for listener, member in self.clusters.by_listener.items()}
        yield "etcd_term", "The Raft term in the upstream's latest response.", terms

    def status(self) -> Mapping[str, object]:
        return {"clusters": [{"id": hex_id(own.id), "term": own.term} for own in self.clusters.by_id.values()]}

    def renewals(self, since: float) -> Iterator[tuple[float, Mapping[str, object]]]:
        return (one for cluster in self.clusters.by_id.values() for one in leases.renewals(cluster, since))
