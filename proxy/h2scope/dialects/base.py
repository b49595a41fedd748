"""What a dialect can tell the core. Every answer is optional."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Route, Stream


@dataclass(frozen=True)
class HttpAnswer:
    """A complete plain HTTP response. `body` is only its start, and only that of an error or a health check."""

    status: int
    headers: Mapping[bytes, bytes]
    body: bytes


class Dialect:
    def describe(self, scope: Scope, route: Route) -> None:
        """Set `reader` and `long_lived` on a gRPC method that is seen for the first time."""

    def http_route(self, path: str) -> str | None:
        """A name for this URL path that holds no key or token, such as `/v1/kv`, if the path is this dialect's."""
        return None

    def http_request(self, link: Link, stream: Stream, query: bytes, now: float) -> None:
        """A request on one of this dialect's routes. The query string can hold a token."""

    def http_response(self, scope: Scope, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        """Its answer, just before the call ends. May set `stream.message` and `stream.detail`."""
