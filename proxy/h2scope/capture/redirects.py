"""The two halves of a connection that netfilter has redirected to a sidecar.

Inside a meshed pod, a capture shows a request after its address was rewritten (client > 127.0.0.1:15001), and the
reply after the rewriting was undone (server > client). What still ties them is the client's address, and that each
acknowledges the other's bytes. A direction whose exact reverse has been seen is never joined to another.
"""

from typing import NamedTuple

from h2scope.capture.packets import ACK, FIN, SYN, Segment, TcpEnd

# Outbound and inbound, of Istio and of Linkerd.
SIDECAR_PORTS = frozenset({15001, 15006, 4140, 4143})
# In a listener's name, these stand between the server and the sidecar that its calls go into, or come out of.
VIA, FROM = " via ", " from "
# The addresses from which Istio passes inbound calls on.
_INBOUND_SIDECARS = {bytes([127, 0, 0, 6]): "127.0.0.6", bytes(15) + b"\x06": "::6"}
# Directions with a known reverse. Up to twice as many are kept, and those that fell silent are forgotten first.
MOST_SETTLED = 40_000
# Directions whose reverse is awaited, and what is kept of them.
MOST_HALVES, MOST_EARLY_BYTES, _MOST_EARLY_SEGMENTS = 256, 512 << 10, 16
# A kernel acknowledges within a second, whatever its program does.
_PATIENCE = 30.0
# More than a connection has in flight.
_NEAR = 16 << 20
_WRAP = 1 << 32

_Way = tuple[TcpEnd, TcpEnd]


class Rejoined(NamedTuple):
    # The client and the sidecar: segments were returned with these two ends before the other half was seen.
    stale: tuple[TcpEnd, TcpEnd]
    # Those segments with their right addresses. Empty if they were too many to keep.
    early: list[Segment]


class _Unanswered:
    """A direction whose reverse has not been seen."""

    def __init__(self, first: Segment, now: float) -> None:
        self.way = (first.source, first.target)
        self.at = now
        # The numbers of its latest segment.
        self.flags = first.flags
        self.seq = self.end = first.seq
        self.ack = first.ack
        self.early: list[Segment] | None = []


class _Alias:
    """A direction of a redirected connection, and the addresses that it is given."""

    def __init__(self, way: _Way, seq: int, partner: _Way, sidecar: TcpEnd) -> None:
        self.source, self.target = way
        self.seq = seq
        # The direction in which its answers are captured.
        self.partner = partner
        self.sidecar = sidecar


class Redirects:
    """Give every segment to `rejoin`, in the capture's order and before any filter on ports, and go on with its result.

    The first segments of a connection can pass before its other half shows that it was redirected. So after each call,
    if `rejoined` is not None, do this before using the result: drop the flow between the two ends in `rejoined.stale`,
    if there is one, without reporting or counting it (nor its server, if that has had no other connection); then
    filter and route each of `rejoined.early`, without giving it to `rejoin` again. The next call clears `rejoined`.

    The sidecar's own connection goes to the same server address. So name a new flow's listener by `listener_of`.
    """

    def __init__(self) -> None:
        self.rejoined: Rejoined | None = None
        # How many connections were joined.
        self.count = 0
        # True for a direction that was not redirected.
        self._settled: dict[_Way, _Alias | bool] = {}
        self._older: dict[_Way, _Alias | bool] = {}
        # Least recently active first.
        self._halves: dict[_Way, _Unanswered] = {}
        # By what an answer would acknowledge, and by the number at which an answer would begin.
        self._by_end: dict[int, _Unanswered] = {}
        self._by_ack: dict[int, _Unanswered] = {}
        self._early_bytes = 0

    def rejoin(self, segment: Segment, now: float) -> Segment:
        """The segment as the client sent or received it: the server is the address that was dialled."""
        self.rejoined = None
        way = (segment.source, segment.target)
        known = self._settled.get(way)
        if known is True and not segment.flags & SYN:
            return segment
        known = known or self._recall(way)
        if isinstance(known, _Alias):
            if _continues(known, segment):
                known.seq = segment.seq
                return _readdressed(segment, known.source, known.target)
            self._unsettle(way, known.partner)
        elif known:
            if not segment.flags & SYN:
                return segment
            # Its ports may be in use again, by a connection that is redirected.
            if segment.flags & ACK and self._other_half(segment, now) is None:
                return segment
            self._unsettle(way, (way[1], way[0]))
        return self._learn(way, segment, now)

    def listener_of(self, client: TcpEnd, server: TcpEnd) -> str:
        """The server's address, and which side of a sidecar this connection is on, where that shows."""
        if sidecar := self.sidecar_of(client, server):
            return f"{server}{VIA}{sidecar}"
        inbound = _INBOUND_SIDECARS.get(client.host)
        return f"{server}{FROM}{inbound}" if inbound else str(server)

    def sidecar_of(self, client: TcpEnd, server: TcpEnd) -> TcpEnd | None:
        """Where this connection was redirected to."""
        for way in ((server, client), (client, server)):
            known = self._settled.get(way) or self._older.get(way)
            if isinstance(known, _Alias):
                return known.sidecar
        return None

    def _learn(self, way: _Way, segment: Segment, now: float) -> Segment:
        reverse = (way[1], way[0])
        if segment.flags & (SYN | ACK) == SYN:
            if way in self._halves and self._halves[way].seq != segment.seq:
                self._drop(way)
        elif reverse in self._halves or self._settled.get(reverse) is True:
            self._settle({way: True, reverse: True})
            return segment
        elif other := self._other_half(segment, now):
            return self._join(other, segment)
        self._await_reverse(way, segment, now)
        return segment

    def _other_half(self, segment: Segment, now: float) -> _Unanswered | None:
        for half in (self._by_end.get(segment.ack), self._by_ack.get(segment.seq)):
            if half is None or now - half.at > _PATIENCE:
                continue
            if _client_sent(half, segment) is not None and _answers(half, segment):
                return half
        return None

    def _join(self, half: _Unanswered, segment: Segment) -> Segment:
        way = (segment.source, segment.target)
        request, reply = (half.way, way) if _client_sent(half, segment) else (way, half.way)
        # Where a capture sees requests before the redirect, it is the replies that carry the sidecar's address.
        if reply[0].port in SIDECAR_PORTS and request[1].port not in SIDECAR_PORTS:
            moved, kept, client, sidecar = reply, request, reply[1], reply[0]
        else:
            moved, kept, client, sidecar = request, reply, request[0], request[1]
        source, target = kept[1], kept[0]
        if passed := self._halves.get(moved):
            early = [_readdressed(one, source, target) for one in passed.early or ()]
            self.rejoined = Rejoined((client, sidecar), early)
        self.count += 1
        seqs = {way: segment.seq, half.way: half.seq}
        self._settle(
            {
                moved: _Alias((source, target), seqs[moved], kept, sidecar),
                kept: _Alias(kept, seqs[kept], moved, sidecar),
            }
        )
        return _readdressed(segment, source, target) if moved == way else segment

    def _await_reverse(self, way: _Way, segment: Segment, now: float) -> None:
        half = self._halves.pop(way, None) or _Unanswered(segment, now)
        self._unindex(half)
        self._halves[way] = half
        half.at, half.flags, half.seq, half.ack = now, segment.flags, segment.seq, segment.ack
        half.end = (segment.seq + segment.size + bool(segment.flags & (SYN | FIN))) % _WRAP
        self._by_end[half.end] = half
        if segment.flags & ACK:
            self._by_ack[half.ack] = half
        if half.early is not None:
            half.early.append(segment)
            self._early_bytes += len(segment.data)
            if len(half.early) > _MOST_EARLY_SEGMENTS or self._early_bytes > MOST_EARLY_BYTES:
                self._let_go(half)
        while len(self._halves) > MOST_HALVES or now - next(iter(self._halves.values())).at > _PATIENCE:
            self._drop(next(iter(self._halves)))

    def _drop(self, way: _Way) -> None:
        if half := self._halves.pop(way, None):
            self._unindex(half)
            self._let_go(half)

    def _unindex(self, half: _Unanswered) -> None:
        if self._by_end.get(half.end) is half:
            del self._by_end[half.end]
        if self._by_ack.get(half.ack) is half:
            del self._by_ack[half.ack]

    def _let_go(self, half: _Unanswered) -> None:
        self._early_bytes -= sum(len(early.data) for early in half.early or ())
        half.early = None

    def _settle(self, ways: dict[_Way, _Alias | bool]) -> None:
        if len(self._settled) >= MOST_SETTLED:
            self._older, self._settled = self._settled, {}
        self._settled.update(ways)
        for way in ways:
            self._older.pop(way, None)
            self._drop(way)

    def _recall(self, way: _Way) -> _Alias | bool:
        known = self._older.get(way, False)
        if known:
            self._settle({way: known})
        return known

    def _unsettle(self, *ways: _Way) -> None:
        for way in ways:
            self._settled.pop(way, None)
            self._older.pop(way, None)


def _readdressed(segment: Segment, source: TcpEnd, target: TcpEnd) -> Segment:
    return Segment(source, target, segment.seq, segment.ack, segment.flags, segment.data, segment.size)


def _is_near(one: int, other: int) -> bool:
    return (one - other + _NEAR) % _WRAP <= 2 * _NEAR


def _continues(alias: _Alias, segment: Segment) -> bool:
    """All of a client's connections go to the sidecar's one address, so a port that it uses again can mean another
    server. A SYN that is only shown twice comes before any data."""
    if segment.flags & SYN:
        return (alias.seq - segment.seq) % _WRAP <= 1
    return _is_near(alias.seq, segment.seq)


def _client_sent(half: _Unanswered, segment: Segment) -> bool | None:
    """Whether the half is the client's and the segment the server's. None if they cannot be one connection."""
    if (half.flags | segment.flags) & SYN:
        sent = half.flags & (SYN | ACK) == SYN if half.flags & SYN else bool(segment.flags & ACK)
    else:
        # A client's port is the higher, or at least higher than the sidecar's.
        sent = min(half.way[0].port, segment.target.port) > min(half.way[1].port, segment.source.port)
    clients, servers = (half.way[0], segment.target), (half.way[1], segment.source)
    if not sent:
        clients, servers = servers, clients
    # Netfilter changes the client's port too, if that port already has a connection to the sidecar.
    return sent if clients[0].host == clients[1].host and servers[0] != servers[1] else None


def _answers(half: _Unanswered, segment: Segment) -> bool:
    """One number agrees exactly. The other must be near, where both segments have one."""
    if half.flags & segment.flags & ACK:
        return _is_near(half.end, segment.ack) and _is_near(half.ack, segment.seq)
    if half.flags & (SYN | ACK) == SYN:
        return bool(segment.flags & ACK) and segment.ack == half.end
    return half.way[0] == segment.target or half.way[1] == segment.source
