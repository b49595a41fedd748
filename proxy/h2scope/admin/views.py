"""The live state as JSON. Tables change between the pieces of an answer, so each is copied before it is walked."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from h2scope.admin.messages import list_items, object_with_list, to_json
from h2scope.connection.dialect import Dialect
from h2scope.outputs.metrics import CaptureStatus
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Half, Stream
from h2scope.wire import codes
from h2scope.wire.frames import recent_frames

T = TypeVar("T")

STREAMS_A_PIECE = 25
ROWS_A_SEARCH = 1000


@dataclass(frozen=True)
class Listing:
    """Which connections and streams to list. Each list keeps its first ones, which are the oldest."""

    connections: int
    streams: int
    # Part of a method's name, in lower case. Connections without such a stream are left out.
    method: str
    # Connections that are listed in any case, and those that are listed with all their streams.
    also: frozenset[int]
    whole: frozenset[int]
    # Each connection that is not listed gets a few counts in `others`.
    counts_others: bool = False


def status_json(
    scope: Scope, dialects: Iterable[Dialect], started: float, now: float, capture: CaptureStatus | None = None
) -> Iterator[bytes]:
    totals: Counter[str] = Counter(connections=0, uninspected_connections=0, calls=0, calls_not_ok=0)
    for links in _batches(list(scope.links.values()), ROWS_A_SEARCH):
        totals["uninspected_connections"] += sum(
            link.inspection != "full" and link.protocol != "unknown" for link in links
        )
        yield b""
    for listener in list(scope.listeners.values()):
        totals["connections"] += listener.connections
        for route in listener.routes.values():
            calls = sum(route.outcomes)
            totals["calls"] += calls + route.unseen
            totals["calls_not_ok"] += route.unseen_failures
            if route.unseen:
                totals["calls_without_status"] += route.unseen
            totals["calls_not_ok"] += calls - (route.outcomes[codes.OK] if route.grpc else sum(route.outcomes[1:4]))
        yield b""
    listeners = [{"name": own.name, "listen": own.listen, "upstream": own.upstream} for own in scope.listeners.values()]
    status = {**_overview(scope, now), "started": scope.timestamp(started), **totals, "listeners": listeners}
    if capture:
        status["capture"] = capture
    for dialect in dialects:
        status.update(dialect.status())
    yield to_json(status)


def connections_json(scope: Scope, selection: Listing, now: float) -> Iterator[bytes]:
    room, unlisted = selection.connections, 0
    named = selection.also | selection.whole
    others: list[Link] = []

    def listed(link: Link) -> Iterator[bytes]:
        nonlocal room
        streams = yield from _matching(link, selection.method)
        if link.id in named or streams or not selection.method:
            room -= link.id not in named
            fields = {**describe_link(scope, link, now), "matching_streams": len(streams)}
            shown = streams if link.id in selection.whole else streams[: selection.streams]
            rows = ([describe_stream(stream, now) for stream in some] for some in _batches(shown, STREAMS_A_PIECE))
            yield from object_with_list(fields, "streams", ([to_json(some)[1:-1]] for some in rows))
        else:
            others.append(link)
        yield b""

    def counted(link: Link) -> Iterator[bytes]:
        streams = yield from _matching(link, selection.method)
        counts = {"calls": link.calls, "open_streams": len(link.streams), "matching_streams": len(streams)}
        yield to_json({"conn": link.id, "protocol": link.protocol, "inspection": link.inspection, **counts})

    def connections() -> Iterator[Iterable[bytes]]:
        nonlocal unlisted
        for links in _batches(list(scope.links.values()), ROWS_A_SEARCH):
            for link in links:
                if room > 0 or link.id in named:
                    yield listed(link)
                else:
                    unlisted += 1
                    others.append(link)
            yield [b""]

    yield to_json({**_overview(scope, now), "connections": []})[:-2]
    yield from list_items(connections())
    if selection.counts_others:
        yield b'],"others":['
        yield from list_items(map(counted, others))
    yield b'],"unlisted":%d}' % unlisted


def _matching(link: Link, method: str) -> Generator[bytes, None, list[Stream]]:
    """It yields nothing but chances to rest."""
    streams = list(link.streams.values())
    if not method:
        return streams
    found = []
    for some in _batches(streams, ROWS_A_SEARCH):
        found += [stream for stream in some if method in stream.method.lower()]
        yield b""
    return found


def _overview(scope: Scope, now: float) -> dict[str, object]:
    return {
        "proxy": scope.name,
        "time": scope.timestamp(now),
        "open_connections": len(scope.links),
        "open_streams": scope.open_streams,
    }


def _batches(rows: list[T], size: int) -> Iterator[list[T]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def describe_link(scope: Scope, link: Link, now: float) -> dict[str, object]:
    return {
        "conn": link.id,
        "listener": link.listener.name,
        "client": link.client.address,
        "upstream": link.upstream.address,
        "protocol": link.protocol,
        "inspection": link.inspection,
        "opened": scope.timestamp(link.opened_at),
        "age_s": _since(link.opened_at, now),
        "silence_s": _since(max(link.client.last_byte_at, link.upstream.last_byte_at), now),
        "client_bytes": link.client.bytes,
        "upstream_bytes": link.upstream.bytes,
        "calls": link.calls,
        "open_streams": len(link.streams),
        "user_agent": link.client.software or None,
        "server": link.upstream.software or None,
        "tls": link.client.tls,
        "upstream_tls": link.upstream.tls,
        "closed_by": link.closed_by,
        "rule": link.rule,
    } | ({"joined_late": True} if link.joined_late else {})


def describe_stream(stream: Stream, now: float) -> dict[str, object]:
    described: dict[str, object] = {
        "stream": stream.id,
        "method": stream.method,
        "age_s": _since(stream.opened_at, now),
        "request": _traffic(stream.request, now),
        "response": _traffic(stream.response, now),
        "request_open": not stream.request.ended,
        "response_started": stream.response.started,
        "timeout_s": stream.timeout or None,
        "rule": stream.rule,
    }
    if stream.doubts is not None:
        described |= {"joined_late": stream.is_late(), "method_inferred": stream.is_inferred()}
    return described


def stream_in_full(scope: Scope, link: Link, stream: Stream, now: float) -> dict[str, object]:
    return {
        "conn": link.id,
        "time": scope.timestamp(now),
        **describe_stream(stream, now),
        "frames": recent_frames(link.frames, stream.id, stream.opened_at),
    }


def _traffic(half: Half, now: float) -> dict[str, object]:
    return {"bytes": half.bytes, "messages": half.messages, "silence_s": _since(half.last_at, now)}


def _since(then: float, now: float) -> float:
    """`now` is when the answer began, which a later piece of it can be past. `round` would double a stream's cost."""
    return int((now - then) * 1e6) / 1e6 if now > then else 0.0
