"""Captured packets as the events that a proxy at that place would have made. Each server address is a listener.

One packet can release megabytes that waited for it. So what does work is a generator, which pauses whenever the scope
has notices, for its caller to take them. Run each to its end before the next is begun.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Final, Protocol

from h2scope.builtin import CATALOGUE
from h2scope.capture.clock import CaptureClock
from h2scope.capture.files import Packet
from h2scope.capture.flow import Flow
from h2scope.capture.packets import ACK, FIN, LINKS, RST, SYN, Segment, TcpEnd, tcp_segment
from h2scope.capture.redirects import Redirects, Rejoined
from h2scope.capture.roles import sender_of
from h2scope.capture.shortfalls import (
    CLOCK_STEPS,
    SHORT_OF_MEMORY,
    SWEPT_LESS,
    TOO_MANY_CONNECTIONS,
    TOO_MANY_SERVERS,
    Shortfalls,
)
from h2scope.capture.tls.keylog import KeyLog
from h2scope.connection.interpreter import Interpreter
from h2scope.connection.observer import Rounds
from h2scope.state.limits import MIB
from h2scope.wire.codes import UNKNOWN_METHOD

MOST_SERVERS: Final = 256
# Above what TCP can have in flight by default.
HELD_BY_ONE: Final = 16 * MIB
# A closed connection is remembered this long, so that its last packets are not taken for a new one.
_LINGER: Final = 60.0
_USUAL_PORTS: Final = {50051, *(port for system in CATALOGUE.systems for port in system.ports)}
# Sweeps are paid for by packets, so that the work grows with a file's size and not with the time that it spans.
# The unit is a look at one flow.
_CREDIT_A_PACKET: Final = 40
_OBSERVATION_COST: Final = 12
# The process is measured after this many bytes of traffic, with a packet counting as some more.
_MEASURE_EVERY: Final = 32_768
_PACKET_WEIGHT: Final = 256
# A new connection waits this long for its other direction, which may show that its addresses were rewritten.
_ANSWER_PATIENCE: Final = 0.5
_MOST_UNANSWERED: Final = 256
# What was missed can mislead a detector for as long as it remembers a watch.
_DOUBT_LASTS: Final = 600.0

_Key = frozenset[TcpEnd]


@dataclass(frozen=True)
class Bounds:
    servers: int
    flows: int
    # The bytes of segments that wait for earlier ones.
    held_by_one: int
    held_by_all: int
    # For sweeps, before any packet has paid for them.
    first_credit: int


class MemoryWatch(Protocol):
    def is_over(self) -> bool: ...

    def relieved(self) -> None: ...


class Follower:
    """With `ports`, only connections to those server ports are read."""

    def __init__(
        self, interpreter: Interpreter, ports: Collection[int], bounds: Bounds, memory: MemoryWatch, keys: KeyLog
    ) -> None:
        self.connections = 0
        # Whether the latest segment had data, which its receiver is then due to acknowledge.
        self.last_had_data = False
        self.clock = CaptureClock()
        self.shortfalls = Shortfalls()
        self._interpreter = interpreter
        self._scope = interpreter.scope
        self._ports = ports
        self._bounds = bounds
        self._memory = memory
        self._keys = keys
        self._redirects = Redirects()
        self._rounds = Rounds(interpreter)
        # Least recently active first.
        self._flows: dict[_Key, Flow] = {}
        self._servers: dict[TcpEnd, str] = {}
        # The first segments of the connections that are not flows yet, with their times. Oldest first.
        self._unanswered: dict[_Key, list[tuple[Segment, float]]] = {}
        self._unanswered_count = 0
        self._held = 0
        # The flows that wait for some of their bytes.
        self._doubtful: dict[Flow, None] = {}
        self._unmeasured = 0
        self._swept_at = 0.0
        self._credit = bounds.first_credit

    @property
    def now(self) -> float:
        return max(self.clock.now, self._swept_at)

    def feed(self, packets: list[Packet]) -> Iterator[None]:
        """It may keep the last packet back, to judge its time by the next. `flush` lets that one go."""
        return self._follow(self.clock.mended(packets))

    def flush(self) -> Iterator[None]:
        return self._follow(self.clock.release())

    def tick(self, now: float) -> Iterator[None]:
        """Run the timers, since no packet came until `now`. One that comes after all still keeps its own time."""
        if self.clock.now and self._swept_at + 1 <= now:
            yield from self._sweep(now)

    def finish(self) -> Iterator[None]:
        """The capture has ended. Its connections stay in the scope until `forget_all`."""
        yield from self.flush()
        yield from self._admit_unanswered(math.inf)
        for flow in list(self._doubtful):
            if flow in self._doubtful:
                yield from self._work(flow, flow.stop_waiting())
        yield from self._sweep(self.now)

    def forget_all(self) -> Iterator[None]:
        for key in list(self._flows):
            yield from self._forget(key)

    def tidy(self) -> None:
        """Connections let go of their finished calls."""
        for flow in self._flows.values():
            flow.connection.tidy(self.clock.now)

    def notes(self) -> dict[object, str]:
        if self.clock.steps:
            self.shortfalls.troubles[CLOCK_STEPS] = self.clock.steps
        return self.shortfalls.notes(self.connections, self.clock.damaged)

    def may_miss(self, name: str | None, or_methods: bool) -> bool:
        """Whether some of what this server and its clients have lately said may be missing, or of an unknown method."""
        listener = self._scope.listeners.get(name or "")
        if listener is None:
            return False
        unknown = listener.routes.get(UNKNOWN_METHOD) if or_methods else None
        doubted_at = max(listener.missed_at, 0.0 if unknown is None else unknown.last_ok_at)
        if doubted_at and self.now - doubted_at < _DOUBT_LASTS:
            return True
        return any(flow.is_behind() for flow in self._doubtful if flow.link.listener is listener)

    def _follow(self, packets: list[Packet]) -> Iterator[None]:
        clock, redirects, flows = self.clock, self._redirects, self._flows
        for packet in packets:
            previous = clock.now
            clock.move_to(packet.at)
            now = clock.now
            if self._unanswered:
                yield from self._admit_unanswered(now)
            self._scope.clock_offset = clock.offset
            self._credit += _CREDIT_A_PACKET
            if self._swept_at + 1 <= now:
                yield from self._catch_up(previous, now)
            if packet.link_type not in LINKS:
                self.shortfalls.skip_link(packet.link_type)
                continue
            segment = tcp_segment(packet)
            if segment is None or segment.source == segment.target:
                continue
            self.last_had_data = segment.size > 0
            segment = redirects.rejoin(segment, now)
            if redirects.rejoined is not None:
                yield from self._readdress(redirects.rejoined, now)
            # What `_route` and `_add` do for a segment of a known flow, without a generator for each.
            key = frozenset((segment.source, segment.target))
            flow = None if segment.flags & SYN else flows.pop(key, None)
            if flow is None:
                yield from self._route(segment, now)
                continue
            flows[key] = flow
            for size in flow.add(segment, now):
                if self._has_done(flow, size):
                    yield from self._pause(flow)
            if self._has_done(flow, _PACKET_WEIGHT):
                yield from self._pause(flow)
            if self._holds_too_much(flow):
                yield from self._work(flow, flow.stop_waiting())

    def _holds_too_much(self, flow: Flow) -> bool:
        return flow.counted > self._bounds.held_by_one or self._held > self._bounds.held_by_all

    def _route(self, segment: Segment, now: float) -> Iterator[None]:
        ports = self._ports
        if ports and segment.source.port not in ports and segment.target.port not in ports:
            sidecar = self._redirects.sidecar_of(segment.source, segment.target)
            if sidecar is None or sidecar.port not in ports:
                return
        key = frozenset((segment.source, segment.target))
        if segment.flags & SYN and key in self._flows and self._flows[key].is_replaced_by(segment):
            yield from self._forget(key)
        if key in self._flows:
            yield from self._add(key, segment, now, None)
        # An ACK, or a keepalive with its one byte, says nothing worth a connection.
        elif key in self._unanswered or segment.flags & (SYN | FIN | RST) or segment.size > 1:
            early = self._unanswered.setdefault(key, [])
            early.append((segment, now))
            self._unanswered_count += 1
            if segment.source != early[0][0].source and self._server_of(early)[1]:
                yield from self._admit(key)

    def _add(self, key: _Key, segment: Segment, now: float, server: TcpEnd | None) -> Iterator[None]:
        flows, bounds = self._flows, self._bounds
        flow = flows.pop(key, None) or self._open(segment, now, server)
        if flow is None:
            return
        flows[key] = flow
        yield from self._work(flow, flow.add(segment, now))
        if self._holds_too_much(flow):
            yield from self._work(flow, flow.stop_waiting())
        if len(flows) > bounds.flows:
            oldest = next(iter(flows))
            if not flows[oldest].connection.finished:
                self.shortfalls.troubles[TOO_MANY_CONNECTIONS] += 1
            yield from self._forget(oldest)

    def _admit_unanswered(self, now: float) -> Iterator[None]:
        while self._unanswered:
            key = next(iter(self._unanswered))
            if now - self._unanswered[key][0][1] < _ANSWER_PATIENCE and self._unanswered_count < _MOST_UNANSWERED:
                return
            yield from self._admit(key)

    def _admit(self, key: _Key) -> Iterator[None]:
        early = self._take_unanswered(key)
        server = self._server_of(early)[0]
        for segment, at in early:
            if key in self._flows and self._flows[key].is_replaced_by(segment):
                yield from self._forget(key)
            yield from self._add(key, segment, at, None if segment.flags & SYN else server)

    def _take_unanswered(self, key: _Key) -> list[tuple[Segment, float]]:
        early = self._unanswered.pop(key, [])
        self._unanswered_count -= len(early)
        return early

    def _readdress(self, rejoined: Rejoined, now: float) -> Iterator[None]:
        key = frozenset(rejoined.stale)
        times = {segment.seq: at for segment, at in reversed(self._take_unanswered(key))}
        yield from self._forget(key)
        for segment in rejoined.early:
            yield from self._route(segment, times.get(segment.seq, now))

    def _catch_up(self, previous: float, now: float) -> Iterator[None]:
        if not previous:
            self._swept_at = now
        # Every second at first; but a silence can last for days.
        while self._swept_at + 1 <= now and self._credit > 0:
            yield from self._sweep(min(max(self._swept_at + max(1.0, (self._swept_at - previous) / 2), previous), now))
        if self._swept_at + 1 <= now:
            self.shortfalls.troubles[SWEPT_LESS] = 1

    def _sweep(self, now: float) -> Iterator[None]:
        self._swept_at = now
        yield from self._admit_unanswered(now)
        for key, flow in list(self._flows.items()):
            if (flow.reassembly.held or not flow.link.connected) and key in self._flows:
                yield from self._work(flow, flow.tick(now))
            if flow.connection.finished and (now - flow.last_packet_at > _LINGER or not flow.link.connected):
                yield from self._forget(key)
        # A connection that awaits a missed packet only looks stuck, so the detectors are not shown it.
        links = self._scope.links
        unsure = [flow for flow in self._flows.values() if flow.is_behind() or flow.may_lack_its_end(now)]
        stale = [links.pop(flow.link.id) for flow in unsure if flow.link.id in links]
        for _ in self._rounds.make(now):
            pass
        links.update({link.id: link for link in stale})
        self._scope.log_load(now)
        # Only a relay has anything to do for these.
        self._scope.buffers.relieved.clear()
        self._credit -= len(self._flows) + _OBSERVATION_COST * (len(self._scope.notices) + len(self._servers))
        yield

    def _work(self, flow: Flow, slices: Iterable[int]) -> Iterator[None]:
        for size in slices:
            if self._has_done(flow, size):
                yield from self._pause(flow)
        if self._has_done(flow, _PACKET_WEIGHT):
            yield from self._pause(flow)

    def _has_done(self, flow: Flow, size: int) -> bool:
        """True if a pause is due."""
        self._count(flow, flow.reassembly.held)
        self._unmeasured += size
        return bool(self._scope.notices) or self._unmeasured >= _MEASURE_EVERY

    def _pause(self, flow: Flow) -> Iterator[None]:
        yield
        if self._unmeasured >= _MEASURE_EVERY:
            self._unmeasured = 0
            if self._memory.is_over():
                yield from self._shed(flow)

    def _count(self, flow: Flow, held: int) -> None:
        self._held += held - flow.counted
        flow.counted = held
        if held:
            self._doubtful[flow] = None
        elif self._doubtful:
            self._doubtful.pop(flow, None)

    def _shed(self, current: Flow) -> Iterator[None]:
        """Stop following the connections that have sent the most, up to half of all that was sent."""
        weights = {
            key: flow.link.client.bytes + flow.link.upstream.bytes + flow.counted + _PACKET_WEIGHT
            for key, flow in self._flows.items()
            if flow is not current or not flow.connection.finished
        }
        left = sum(weights.values()) / 2
        for key in sorted(weights, key=weights.__getitem__, reverse=True):
            flow = self._flows[key]
            if not flow.connection.finished:
                self.shortfalls.troubles[SHORT_OF_MEMORY] += 1
            self._let_go(flow)
            if flow is not current:
                self._count(self._flows.pop(key), 0)
            yield
            if (left := left - weights[key]) <= 0:
                break
        self._memory.relieved()

    def _open(self, segment: Segment, now: float, server: TcpEnd | None) -> Flow | None:
        server = server or self._server_of([(segment, now)])[0]
        client = segment.target if server == segment.source else segment.source
        sidecar = self._redirects.sidecar_of(client, server)
        if self._ports and server.port not in self._ports and not (sidecar and sidecar.port in self._ports):
            return None
        name = self._redirects.listener_of(client, server)
        if name not in self._scope.listeners:
            if len(self._scope.listeners) >= self._bounds.servers:
                self.shortfalls.troubles[TOO_MANY_SERVERS] += 1
                return None
            address = self._servers[server] = str(server)
            self._scope.add_listener(name, address, address).sidecar = str(sidecar or "")
        link = self._scope.add_link(self._scope.listeners[name], str(client), now)
        self.connections += 1
        flow = Flow(self._interpreter, link, client, segment, self.shortfalls.hidden)
        flow.keys = self._keys
        return flow

    def _server_of(self, early: list[tuple[Segment, float]]) -> tuple[TcpEnd, bool]:
        """Of the connection that has these first segments; and whether more of them could not change that."""
        first = early[0][0]
        if first.flags & SYN:
            return first.source if first.flags & ACK else first.target, True
        for segment, _ in early:
            if sender := sender_of(self._interpreter, segment.data):
                return segment.target if sender == "client" else segment.source, True
        source, target = self._likeness(first.source), self._likeness(first.target)
        return first.target if target >= source else first.source, source[:3] != target[:3]

    def _likeness(self, end: TcpEnd) -> tuple[bool, bool, bool, int]:
        """To a server."""
        return end.port in self._ports, end in self._servers, end.port in _USUAL_PORTS, -end.port

    def _forget(self, key: _Key) -> Iterator[None]:
        if flow := self._flows.pop(key, None):
            yield from self._work(flow, flow.stop_waiting())
            self._count(flow, 0)
            self._let_go(flow)
            yield

    def _let_go(self, flow: Flow) -> None:
        if flow.link.connected and flow.link.closed_by is None:
            self._scope.watched_since = self.clock.now  # it may be met again, and has not been silent until now
        flow.abandon(self.clock.now)
