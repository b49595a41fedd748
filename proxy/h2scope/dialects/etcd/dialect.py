"""Chooses the reader for each of etcd's methods."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from h2scope.dialects.base import Dialect, HttpAnswer
from h2scope.dialects.etcd import api, http, leases
from h2scope.dialects.etcd.calls import KeyReader, MembersReader, StatusReader
from h2scope.dialects.etcd.readers import HeaderReader, WatchReader
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import MessageReader, Route, Stream

_READERS: dict[str, Callable[[Scope], MessageReader]] = {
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


class EtcdDialect(Dialect):
    def describe(self, scope: Scope, route: Route) -> None:
        method = route.name
        if not method.startswith(api.PACKAGES):
            return
        route.long_lived = method in api.LONG_LIVED
        if method in _READERS:
            route.reader = _READERS[method](scope)
        elif scope.log_keys and method in api.METHODS and api.METHODS[method][0].has_keys():
            route.reader = KeyReader(scope, api.METHODS[method][0])
        elif method not in _UNREAD:
            route.reader = HeaderReader(scope)

    def http_route(self, path: str) -> str | None:
        return http.route_of(path)

    def http_request(self, link: Link, stream: Stream, query: bytes, now: float) -> None:
        http.note_request(stream, query)

    def http_response(self, scope: Scope, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        http.note_response(scope, link, stream, answer, now)
