"""Freezes the live state into observations."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from h2scope.connection.interpreter import Interpreter
from h2scope.state import observations as seen
from h2scope.state.link import Link, Peer
from h2scope.state.listener import Listener
from h2scope.state.stream import Doubts, Stream
from h2scope.wire.codes import UNKNOWN_METHOD
from h2scope.wire.first_bytes import PLAIN_PROTOCOLS, Speech
from h2scope.wire.flaws import Flaw

CallKind = TypeVar("CallKind", bound=seen.AboutCall)

# A round's work is counted in streams looked at. A connection costs more, since it is always frozen.
_LINK_COST = 4
_SLICE = 200
_ROUND_BUDGET = 7_000
_YOUNG_STREAM = 1.0
_SIBLINGS_LOOKED_AT = 50
_CAVEATS = {
    "joined_late": "the capture did not see all of this call, so its age and its sizes are unknown",
    "method_inferred": "its method is inferred from the shape of the messages",
    "status_inferred": "its status is inferred from its place in the trailers",
}


def freeze_listener(listener: Listener) -> seen.SeenListener:
    if listener.successes is None:
        routes = sorted(listener.routes.values(), key=lambda route: route.last_ok_at)
        by_route = {route.name: route.last_ok_at for route in routes if route.last_ok_at}
        proof = max((route.last_ok_at for route in routes if route.proves_health), default=0.0)
        latest = max(by_route.values(), default=0.0)
        by_route.pop(UNKNOWN_METHOD, None)  # they need not be one method
        listener.successes = seen.Successes(by_route, latest, proof)
    return seen.SeenListener.of(listener, certificates=dict(listener.certificates), successes=listener.successes)


def freeze_link(interpreter: Interpreter, link: Link) -> seen.SeenLink:
    client, upstream = link.client, link.upstream
    link.was_frozen = True
    speech, system = PLAIN_PROTOCOLS.get(link.protocol) or Speech("nothing"), ""
    is_decrypted = client.tls is not None and client.tls.decrypted
    offered = client.tls.alpn_offered if client.tls else ()
    for dialect in interpreter.dialects:
        if link.protocol in dialect.protocols or any(name.startswith(dialect.private_alpn) for name in offered):
            speech, system = dialect.protocols.get(link.protocol, speech), dialect.name
    frozen = seen.SeenLink.of(
        link,
        listener=freeze_listener(link.listener),
        client=_freeze_peer(client),
        upstream=_freeze_peer(upstream),
        open_calls=len(link.streams),
        served=link.answered or (upstream.opening_settings is not None and not client.unacknowledged),
        spoken=speech.spoken.removeprefix("plaintext ") if is_decrypted else speech.spoken,
        system=system,
        half_closes=speech.half_closes,
        makers=interpreter.makers_of(
            f"{upstream.software} {upstream.via}",
            tuple((upstream.opening_settings or {}).items()),
            client.software,
            link.listener.upstream_tls or is_decrypted,
        ),
    )
    if not link.joined_late:
        return frozen
    # Both sides had spoken before, and the opening had gone well.
    sides = {
        peer.side: replace(peer, opening=b"", first_byte_at=seen.LONG_AGO, bytes=peer.bytes or 1)
        for peer in (frozen.client, frozen.upstream)
    }
    return replace(frozen, opened_at=seen.LONG_AGO, served=True, crowd=0, **sides)


def _freeze_peer(peer: Peer) -> seen.SeenPeer:
    return seen.SeenPeer.of(peer, tls=peer.tls and replace(peer.tls, turns=list(peer.tls.turns)))


def freeze_call(
    kind: type[CallKind], link: Link, frozen: seen.SeenLink, stream: Stream, now: float, flaws: Sequence[Flaw],
    **more: object,
) -> CallKind:  # fmt: skip
    route, request, response = stream.route, seen.SeenHalf.of(stream.request), seen.SeenHalf.of(stream.response)
    call = kind.of(
        stream, route=route.name, system=route.system, gives_up_after=route.gives_up_after, is_served=route.is_served,
        detail=stream.detail or {}, request=request, response=response, flaws=flaws, caveats=(), at=now,
        known_since=stream.opened_at, place=link.place(stream), link=frozen, **more,
    )  # fmt: skip
    return call if stream.doubts is None else _with_doubts(call, stream.doubts)


def _with_doubts(call: CallKind, doubts: Doubts) -> CallKind:
    """A count that is only a lower bound becomes 0, which stands for one that does not apply."""
    caveats = [words for name, words in _CAVEATS.items() if getattr(doubts, name)]
    method = "a call of an unknown method" if call.method == UNKNOWN_METHOD else call.method
    call = replace(call, method=method, caveats=caveats, siblings=0, crowd=0)
    if not doubts.joined_late:
        return call
    request, response = (
        half if half.bytes else replace(half, last_at=seen.LONG_AGO) for half in (call.request, call.response)
    )
    return replace(call, opened_at=seen.LONG_AGO, request=request, response=response)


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
        if loaded := scope.usage.take_round(now):
            scope.observe(loaded)
        scope.observe(seen.Tick([freeze_listener(listener) for listener in scope.listeners.values()], at=now))

    def _look_at_next(self, now: float) -> int:
        """At a connection, or at some more of its streams. Returns the work that it took."""
        link = self._scope.links.get(self._links[-1])
        if link is None or link.is_unrecognised():
            self._links.pop()
            self._streams = []
            return 1
        frozen = freeze_link(self._interpreter, link)
        if not self._streams:
            if not link.may_be_opened:
                self._scope.usage.catch_up_blind(link)
            self._streams = list(reversed(link.streams.values()))
            newest = (self._streams[0].method, self._streams[0].opened_at) if self._streams else None
            self._scope.observe(seen.StillOpen(newest, at=now, place=link.place(), link=frozen))
        some = [self._streams.pop() for _ in range(min(_SLICE, len(self._streams)))]
        self._scope.usage.catch_up(link, [stream for stream in some if stream.id in link.streams])
        if waiting := [stream for stream in some if stream.id in link.streams and _is_waiting(link, stream, now)]:
            siblings = islice(link.streams.values(), _SIBLINGS_LOOKED_AT)
            beside = next((sibling.method for sibling in siblings if sibling.long_lived), "")
            for stream in waiting:
                self._scope.observe(freeze_call(seen.Waiting, link, frozen, stream, now, (), beside=beside))
        if not self._streams:
            self._links.pop()
        return _LINK_COST * (1 + len(waiting)) + len(some)


def _is_waiting(link: Link, stream: Stream, now: float) -> bool:
    return (
        now - stream.opened_at >= _YOUNG_STREAM
        and not stream.is_late()
        and not (
            stream.long_lived
            and (stream.response.started or not stream.answers_at_once)
            and link.client.initial_window + stream.response.credit > 0 < link.upstream.send_window
            and link.upstream.initial_window + stream.request.credit > 0 < link.client.send_window
        )
    )
