"""What the systems and products that the app has handed over make of one scope's traffic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from h2scope.connection.dialect import Dialect
from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.observations import Makers
from h2scope.state.scope import Scope
from h2scope.state.stream import Route
from h2scope.wire.clients import Library
from h2scope.wire.first_bytes import Opening, classify_client
from h2scope.wire.keys import KeyFinder
from h2scope.wire.paths import grpc_name, http_name
from h2scope.wire.text import wire_text

OTHER = "other"
_LONGEST_NAME = 200
_BY_THE_BOOK = Library()


def path_of(target: bytes) -> str:
    """Without the query, or an absolute URL's host and user: they can hold secrets."""
    path = target.partition(b"?")[0].partition(b"#")[0]
    if b"://" in path and not path.startswith(b"/"):
        path = b"/" + path.partition(b"://")[2].partition(b"/")[2]
    return wire_text(path, 1024)


class Interpreter(NamedTuple):
    scope: Scope
    dialects: Sequence[Dialect]
    libraries: Sequence[Library]
    # From the upstream's `server` and `via` headers, its opening SETTINGS in their order, and the user agent.
    makers_of: Callable[[str, tuple[tuple[int, int], ...], str, bool], Makers]
    readers: dict[Route, MessageReader]

    def classify(self, data: bytes, final: bool = False) -> Opening | None:
        return classify_client(data, [dialect.recognise for dialect in self.dialects], final)

    def library_of(self, link: Link) -> Library:
        return next((library for library in self.libraries if library.marker in link.client.software), _BY_THE_BOOK)

    def dialect_of(self, path: str) -> Dialect | None:
        return next((dialect for dialect in self.dialects if dialect.http_route(path) is not None), None)

    def method_of(self, path: str, grpc: bool) -> str:
        """What to call it in events. The rest of a path can be a key or a token."""
        if grpc:
            return grpc_name(path)[:_LONGEST_NAME]
        for dialect in self.dialects:
            if (name := dialect.http_route(path)) is not None:
                return name[:_LONGEST_NAME]
        return http_name(path)

    def route_of(self, link: Link, method: str, grpc: bool, now: float) -> Route:
        routes = link.listener.routes
        key = method if grpc else f"http {method}"
        if key in routes:
            return routes[key]
        route = Route(method, grpc)
        reader = next(filter(None, (dialect.describe(route) for dialect in self.dialects)), None) if grpc else None
        if not grpc and (dialect := self.dialect_of(method)):
            route.system = dialect.name
        for own in self.dialects:
            if grpc and method in own.shapes and own.shapes[method][0].has_keys():
                route.key_finder = KeyFinder(own.shapes[method][0])
        link.listener.system = route.system or link.listener.system
        # A flood of made-up names must not cost a system's own methods their meaning.
        if len(routes) >= self.scope.limits.methods * (2 if reader or route.long_lived else 1):
            self.scope.passed_limit("methods", "further methods are counted as `other`", now, link)
            key, route = f"{OTHER} {grpc}", Route(OTHER, grpc)
        elif reader is not None:
            self.readers[route] = reader
        return routes.setdefault(key, route)
