"""Freezes the live state into observations."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from h2scope.connection.interpreter import Interpreter
from h2scope.state import observations as seen
from h2scope.state.link import Link, Peer
from h2scope.state.listener import Listener
from h2scope.state.stream import Stream
from h2scope.wire.first_bytes import PLAIN_PROTOCOLS, Speech
from h2scope.wire.flaws import Flaw

CallKind = TypeVar("CallKind", bound=seen.AboutCall)

# A round's work is counted in streams looked at. A connection costs more, since it is always frozen.
_LINK_COST = 4
_SLICE = 200
_ROUND_BUDGET = 7_000
_YOUNG_STREAM = 1.0
_SIBLINGS_LOOKED_AT = 50


def freeze_listener(listener: Listener) -> seen.SeenListener:
    if listener.successes is None:
        routes = sorted(listener.routes.values(), key=lambda route: route.last_ok_at)
        by_route = {route.name: route.last_ok_at for route in routes if route.last_ok_at}
        proof = max((route.last_ok_at for route in routes if route.proves_health), default=0.0)
        listener.successes = seen.Successes(by_route, max(by_route.values(), default=0.0), proof)
    return seen.SeenListener.of(listener, certificates=dict(listener.certificates), successes=listener.successes)


def freeze_link(interpreter: Interpreter, link: Link) -> seen.SeenLink:
    client, upstream = link.client, link.upstream
    speech, system = PLAIN_PROTOCOLS.get(link.protocol) or Speech("nothing"), ""
    offered = client.tls.alpn_offered if client.tls else ()
    for dialect in interpreter.dialects:
        if link.protocol in dialect.protocols or any(name.startswith(dialect.private_alpn) for name in offered):
            speech, system = dialect.protocols.get(link.protocol, speech), dialect.name
    return seen.SeenLink.of(
        link,
        listener=freeze_listener(link.listener),
        client=_freeze_peer(client),
        upstream=_freeze_peer(upstream),
        open_calls=len(link.streams),
        served=link.answered or (upstream.opening_settings is not None and not client.unacknowledged),
        spoken=speech.spoken,
        system=system,
        half_closes=speech.half_closes,
        makers=interpreter.makers_of(
            f"{upstream.software} {upstream.via}",
            tuple((upstream.opening_settings or {}).items()),
            client.software,
            link.listener.upstream_tls,
        ),
    )


def _freeze_peer(peer: Peer) -> seen.SeenPeer:
    return seen.SeenPeer.of(peer, tls=peer.tls and replace(peer.tls, turns=list(peer.tls.turns)))


def freeze_call(
    kind: type[CallKind], link: Link, frozen: seen.SeenLink, stream: Stream, now: float, flaws: Sequence[Flaw],
    **more: object,
) -> CallKind:  # fmt: skip
    route, request, response = stream.route, seen.SeenHalf.of(stream.request), seen.SeenHalf.of(stream.response)
    return kind.of(
        stream, route=route.name, system=route.system, gives_up_after=route.gives_up_after, is_served=route.is_served,
        detail=stream.detail or {}, request=request, response=response, flaws=flaws, at=now, place=link.place(stream),
        link=frozen, **more,
    )  # fmt: skip


class Rounds:
    """Much trouble is something that does not happen, so diagnosis is also shown what is still open."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._scope = interpreter.scope
        self._links: list[int] = []
        self._streams: list[Stream] = []

    def make(self, now: float) -> Iterator[None]:
        """Yields between slices of work. With very many streams, each round goes on where the last one stopped."""
        scope, work = self._scope, 0
        self._links = self._links or list(reversed(scope.links))
        while self._links and work < _ROUND_BUDGET:
            began = work
            while self._links and work - began < _SLICE:
                work += self._look_at_next(now)
            yield
        for dialect in self._interpreter.dialects:
            yield from dialect.make_round(now)
        scope.observe(seen.Tick([freeze_listener(listener) for listener in scope.listeners.values()], at=now))

    def _look_at_next(self, now: float) -> int:
        """At a connection, or at some more of its streams. Returns the work that it took."""
        link = self._scope.links.get(self._links[-1])
        if link is None:
            self._links.pop()
            self._streams = []
            return 1
        frozen = freeze_link(self._interpreter, link)
        if not self._streams:
            self._streams = list(reversed(link.streams.values()))
            newest = (self._streams[0].method, self._streams[0].opened_at) if self._streams else None
            self._scope.observe(seen.StillOpen(newest, at=now, place=link.place(), link=frozen))
        some = [self._streams.pop() for _ in range(min(_SLICE, len(self._streams)))]
        if waiting := [stream for stream in some if stream.id in link.streams and _is_waiting(link, stream, now)]:
            siblings = islice(link.streams.values(), _SIBLINGS_LOOKED_AT)
            beside = next((sibling.method for sibling in siblings if sibling.long_lived), "")
            for stream in waiting:
                self._scope.observe(freeze_call(seen.Waiting, link, frozen, stream, now, (), beside=beside))
        if not self._streams:
            self._links.pop()
        return _LINK_COST * (1 + len(waiting)) + len(some)


def _is_waiting(link: Link, stream: Stream, now: float) -> bool:
    return now - stream.opened_at >= _YOUNG_STREAM and not (
        stream.long_lived
        and (stream.response.started or not stream.answers_at_once)
        and link.client.initial_window + stream.response.credit > 0 < link.upstream.send_window
        and link.upstream.initial_window + stream.request.credit > 0 < link.client.send_window
    )
