"""A capture file as the events that a proxy at that place would have logged. Each server address is a listener."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing

from msgspec.structs import replace

from h2scope.builtin import CATALOGUE
from h2scope.connection.observer import Rounds
from h2scope.diagnosis.engine import Diagnosis
from h2scope.events import Event, Finding
from h2scope.explain.capture.files import CaptureFile, Packet
from h2scope.explain.capture.flow import Blindness, Flow
from h2scope.explain.capture.packets import ACK, FIN, LINKS, RST, SYN, Segment, TcpEnd, tcp_segment
from h2scope.explain.logs import LATEST_TIME, Entry
from h2scope.explain.sources import Source
from h2scope.explain.wording import counted
from h2scope.state.limits import MIB, Limits
from h2scope.state.scope import Notice, Scope

MOST_SERVERS = 256
MOST_FLOWS = 10_000
# Segments that wait for earlier ones. One connection's share is above what TCP can have in flight by default.
HELD_BY_ONE, HELD_BY_ALL = 16 * MIB, 64 * MIB
# A closed connection is remembered this long, so that its last packets are not taken for a new one.
_LINGER = 60.0
_USUAL_PORTS = {50051, *(port for system in CATALOGUE.systems for port in system.ports)}
_NEEDS = {cause.kind.name: cause.kind.needs for cause in CATALOGUE.rows.causes}
# The core takes a time of 0 for "never", and a capture's clock can begin there.
_EPOCH_SHIFT = 1000.0

_SALVAGED = "Resets and GOAWAYs are listed where a frame's start could be found, without their calls, and"
_HIDDEN = {
    Blindness.LATE_START: (
        "began before the capture did. A start in mid-connection hides methods, statuses and messages, since HTTP/2 "
        f"compresses each header against the earlier ones. {_SALVAGED} no detector judges them. Start the capture "
        "first, then restart the client."
    ),
    Blindness.GAP: (
        f"had a gap: the capture missed packets. Calls after the gap are hidden. {_SALVAGED} those in the gap are "
        "lost. Capture with a larger buffer (tcpdump -B 65536) and a narrower filter."
    ),
    Blindness.SNAP_LENGTH: (
        f"had packets cut by a short snap length. Calls from the first cut on are hidden. {_SALVAGED} those past a "
        "cut are lost. Capture whole packets (tcpdump -s 0)."
    ),
    Blindness.ONE_WAY: (
        "had only one direction captured, which hides the calls and all that the other side sent. Filter by "
        "`port`, not by `src` or `dst`."
    ),
    Blindness.TLS: (
        "used TLS, which hides calls, resets and GOAWAYs: only the handshake and the close can be judged. Capture a "
        "plaintext leg, or run h2scope inline with --listen-cert."
    ),
}

_Key = frozenset[TcpEnd]


class Replay:
    """Iterate once, then read `notes`. With `ports`, only connections to those server ports are read."""

    def __init__(self, source: Source, ports: Collection[int] = (), log_keys: bool = False) -> None:
        self.file = CaptureFile(source.chunks)
        self.connections = 0
        self._source = source
        self._ports = ports
        self._scope = Scope(source.name, Limits(), log_calls=True, log_keys=log_keys)
        self._scope.clock_offset = -_EPOCH_SHIFT
        self._diagnosis = Diagnosis(self._scope, CATALOGUE.rows, may_probe=False)
        self._interpreter = CATALOGUE.interpreter(self._scope)
        self._rounds = Rounds(self._interpreter)
        # Least recently active first.
        self._flows: dict[_Key, Flow] = {}
        self._servers: dict[TcpEnd, str] = {}
        self._held = 0
        self._now = 0.0
        self._swept_at = 0.0
        self._hidden: Counter[Blindness] = Counter()
        self._unknown_links: Counter[int] = Counter()
        self._troubles: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Entry]:
        with closing(self._source):
            for packet in self.file:
                yield from self._advance(packet.at)
                if segment := self._wanted_segment(packet):
                    yield from self._route(segment)
        for flow in self._flows.values():
            flow.stop_waiting()
            yield from self._drain(flow)
        yield from self._sweep(self._now)
        for key in list(self._flows):
            yield from self._forget(key)
        self._diagnosis.conclude(self._now)
        yield from self._drain()

    def final_findings(self) -> list[Finding]:
        """With their last counts: a finding that only grows is written at a bounded rate."""
        return list(filter(None, map(self._for_a_capture, self._diagnosis.findings())))

    def notes(self) -> list[str]:
        notes = [
            f"{count:,} of {counted(self.connections, 'connection')} {_HIDDEN[why]}"
            for why, count in self._hidden.items()
        ]
        if damage := self._source.damage or self.file.damage:
            notes.append(f"Reading stopped after {counted(self.file.packets, 'packet')}: {damage}.")
        if self.file.dropped:
            notes.append(f"The capturing program says that it dropped {counted(self.file.dropped, 'packet')}.")
        for link_type, count in self._unknown_links.items():
            notes.append(f"Skipped {counted(count, 'packet')} of link type {link_type}, which h2scope cannot read.")
        notes += [text.format(f"{count:,}") for text, count in self._troubles.items()]
        if not self.connections:
            ports = " on port " + ", ".join(map(str, self._ports)) if self._ports else ""
            notes.append(f"It has no TCP connection{ports}, so it says nothing about any server's health.")
        return notes

    def _wanted_segment(self, packet: Packet) -> Segment | None:
        if packet.link_type not in LINKS:
            if len(self._unknown_links) < 8 or packet.link_type in self._unknown_links:
                self._unknown_links[packet.link_type] += 1
            return None
        segment = tcp_segment(packet)
        if segment is None or segment.source == segment.target:
            return None
        ports = self._ports
        return segment if not ports or segment.source.port in ports or segment.target.port in ports else None

    def _advance(self, at: float) -> Iterator[Entry]:
        scope = self._scope
        now = at - scope.clock_offset
        if now < self._now - 1:
            self._troubles["Its clock steps back ({} in all), so the order of events across a step is unsure."] += 1
            scope.clock_offset = at - self._now
            return
        previous, self._now = self._now, max(now, self._now)
        if not previous:
            self._swept_at = self._now
        # Every second at first; but a silence can last for hours, and a damaged time for centuries.
        while self._swept_at + 1 <= self._now:
            yield from self._sweep(min(self._swept_at + max(1.0, (self._swept_at - previous) / 2), self._now))

    def _sweep(self, now: float) -> Iterator[Entry]:
        self._swept_at = now
        for key, flow in list(self._flows.items()):
            if flow.reassembly.held or not flow.link.connected:
                self._held -= flow.reassembly.held
                flow.tick(now)
                self._held += flow.reassembly.held
                yield from self._drain(flow)
            if flow.connection.finished and (now - flow.last_packet_at > _LINGER or not flow.link.connected):
                yield from self._forget(key)
        # A connection that awaits a missed packet only looks stuck, so the detectors are not shown it.
        links = self._scope.links
        stale = [links.pop(flow.link.id) for flow in self._flows.values() if flow.is_behind()]
        for _ in self._rounds.make(now):
            pass
        links.update((link.id, link) for link in stale)
        yield from self._drain()

    def _route(self, segment: Segment) -> Iterator[Entry]:
        key = frozenset((segment.source, segment.target))
        if key in self._flows and self._flows[key].is_replaced_by(segment):
            yield from self._forget(key)
        flow = self._flows.pop(key, None) or self._open(segment)
        if flow is None:
            return
        self._flows[key] = flow
        self._held -= flow.reassembly.held
        flow.add(segment, self._now)
        if flow.reassembly.held > HELD_BY_ONE or self._held + flow.reassembly.held > HELD_BY_ALL:
            flow.stop_waiting()
        self._held += flow.reassembly.held
        if self._scope.notices or flow.salvaged:
            yield from self._drain(flow)
        if len(self._flows) > MOST_FLOWS:
            oldest = next(iter(self._flows))
            if not self._flows[oldest].connection.finished:
                self._troubles["Too many connections were open at once; the quietest ({}) were not followed."] += 1
            yield from self._forget(oldest)

    def _open(self, segment: Segment) -> Flow | None:
        # An ACK, or a keepalive with its one byte, says nothing worth a connection.
        if not segment.flags & (SYN | FIN | RST) and segment.size <= 1:
            return None
        from_its_start = bool(segment.flags & SYN) or self._is_client_opening(segment.data)
        from_client = segment.flags & (SYN | ACK) != SYN | ACK if from_its_start else self._is_to_server(segment)
        client, server = (segment.source, segment.target) if from_client else (segment.target, segment.source)
        if self._ports and server.port not in self._ports:
            return None
        if server not in self._servers:
            if len(self._servers) >= MOST_SERVERS:
                self._troubles["It has too many servers; some packets ({}) were skipped. Choose with --port."] += 1
                return None
            address = self._servers[server] = str(server)
            self._scope.add_listener(address, address, address)
        link = self._scope.add_link(self._scope.listeners[self._servers[server]], str(client), self._now)
        self.connections += 1
        flow = Flow(self._interpreter, link, client, segment, self._hidden)
        if not from_its_start:
            flow.began_earlier()
        return flow

    def _is_client_opening(self, data: bytes) -> bool:
        """For when the handshake was missed. A ServerHello and a system's lesser protocols prove too little."""
        opening = self._interpreter.classify(data)
        if opening is None or opening.speaks == "opaque":
            return False
        return opening.speaks != "tls" or data[opening.offset + 5 : opening.offset + 6] == b"\x01"

    def _is_to_server(self, segment: Segment) -> bool:
        def likeness(end: TcpEnd) -> tuple[bool, bool, bool, int]:
            return end.port in self._ports, end in self._servers, end.port in _USUAL_PORTS, -end.port

        return likeness(segment.target) >= likeness(segment.source)

    def _forget(self, key: _Key) -> Iterator[Entry]:
        flow = self._flows.pop(key)
        self._held -= flow.reassembly.held
        flow.abandon(self._now)
        yield from self._drain(flow)

    def _drain(self, flow: Flow | None = None) -> Iterator[Entry]:
        scope = self._scope
        while notices := scope.take_notices():
            for notice in notices:
                if not isinstance(notice, Notice):
                    self._diagnosis.examine(notice)
                elif not isinstance(notice.event, Finding):
                    yield self._entry(notice.event, notice.at)
                elif finding := self._for_a_capture(notice.event):
                    yield self._entry(finding, notice.at)
        if flow is not None:
            salvaged, flow.salvaged = flow.salvaged, []
            for event, at in salvaged:
                scope.stamp(event, at, flow.link)
                yield self._entry(event, at)

    def _entry(self, event: Event, now: float) -> Entry:
        return Entry(event, min(max(now + self._scope.clock_offset, 0.0), LATEST_TIME))

    def _for_a_capture(self, finding: Finding) -> Finding | None:
        needs = _NEEDS[finding.kind]
        if needs == "a proxy" or (needs == "every packet" and self._may_miss(finding.listener)):
            return None
        if finding.kind == "not-inspected":
            for why, text in _HIDDEN.items():
                if any(why.value in line for line in finding.evidence):
                    summary = f"A connection's calls are hidden, since {why.value}."
                    return replace(finding, summary=summary, advice=f"It {text}")
        return finding

    def _may_miss(self, listener: str | None) -> bool:
        flows = (flow for flow in self._flows.values() if flow.link.listener.name == listener)
        return any(flow.is_behind() or flow.is_incomplete for flow in flows)
