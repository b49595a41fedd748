"""One TCP connection's segments, put back in the order in which its two ends read them.

A segment waits for the bytes before it, and for the other side's bytes that it acknowledges, so that an answer never
precedes its request. Bytes that were acknowledged and are not in the file were missed by the capture. Bytes that were
not acknowledged were lost by the network, and will be sent again.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from h2scope.capture.packets import ACK, FIN, RST, SYN, Segment
from h2scope.events import CloseKind, Side

# Seconds to wait for bytes that their receiver has acknowledged, and for those that it has not.
CAPTURE_PATIENCE = 3.0
NETWORK_PATIENCE = 130.0
_SEGMENT_COST = 512
_WRAP: Final = 1 << 32
_HALF_WRAP: Final = 1 << 31


class Payload(NamedTuple):
    side: Side
    at: float
    data: bytes
    # How many more bytes the segment had, which the snap length cut off.
    cut: int


class Hole(NamedTuple):
    side: Side
    at: float
    size: int


class Hangup(NamedTuple):
    side: Side
    at: float
    how: CloseKind


Delivery = Payload | Hole | Hangup


class _Early(NamedTuple):
    seq: int
    arrival: int
    ack: int | None
    at: float
    segment: Segment


class _Direction:
    def __init__(self, side: Side) -> None:
        self.side = side
        self.started = False
        self.finished = False
        # The next byte to deliver and the latest one acknowledged. Unlike sequence numbers, these don't wrap.
        self.next = 0
        self.acknowledged = 0
        self.waiting: list[_Early] = []
        # What `next` was when bytes were last sent again.
        self.repeated_at = -1

    def position(self, seq: int) -> int:
        if not self.started:
            self.started, self.next, self.acknowledged = True, seq, seq
        return self.next + ((seq - self.next + _HALF_WRAP) & (_WRAP - 1)) - _HALF_WRAP


class Reassembly:
    def __init__(self) -> None:
        # The memory that waiting segments take, in bytes.
        self.held = 0
        client, upstream = _Direction("client"), _Direction("upstream")
        # By side: its own direction, and the other.
        self._ways = {"client": (client, upstream), "upstream": (upstream, client)}
        self._arrivals = 0
        # A filter can leave them out.
        self._has_bare_acks = False

    def add(self, side: Side, segment: Segment, at: float) -> Iterable[Delivery]:
        own, other = self._ways[side]
        _, _, first, acknowledged, flags, data, size = segment
        seq = own.position((first + 1) % _WRAP if flags & SYN else first)
        ack = other.position(acknowledged) if flags & ACK else None
        if ack is not None and ack > other.acknowledged:
            self._has_bare_acks |= not size
            other.acknowledged = ack
        reveals_hole = seq > own.next or (ack is not None and ack > other.next)
        if not (reveals_hole or flags & (FIN | RST)):
            if not size:
                return ()
            # Nearly every segment is simply the next.
            if seq == own.next and not self.held and not own.finished:
                own.next += size
                return (tuple.__new__(Payload, (side, at, data, size - len(data))),)
        self._arrivals += 1
        heapq.heappush(own.waiting, _Early(seq, self._arrivals, ack, at, segment))
        self.held += len(data) + _SEGMENT_COST
        return self._deliverable()

    def lacks_acknowledged_bytes(self) -> bool:
        return self.held > 0 and any(own.acknowledged > own.next for own, _ in self._ways.values())

    def lacks_an_acknowledgement(self) -> bool:
        """Ask after a pause. Bytes that are not acknowledged are sent again, so the capture missed one or the other."""
        unanswered = (own.next > own.acknowledged and own.repeated_at != own.next for own, _ in self._ways.values())
        return self._has_bare_acks and any(unanswered)

    def overdue(self, now: float) -> Iterator[Delivery]:
        """Give up on the bytes that have been awaited too long; at infinity, on all of them."""
        while self.held:
            stuck = [(own, other) for own, other in self._ways.values() if own.waiting]
            own, other = min(stuck, key=lambda pair: pair[0].waiting[0].arrival)
            first = own.waiting[0]
            if first.seq > own.next:
                lacking, end = own, first.seq
            else:
                lacking, end = other, first.ack or 0
                if other.waiting and other.waiting[0].seq > other.next:
                    end = min(end, other.waiting[0].seq)
            if now - first.at < (CAPTURE_PATIENCE if lacking.acknowledged > lacking.next else NETWORK_PATIENCE):
                return
            if lacking is other and other.waiting and other.waiting[0].seq <= other.next:
                # Each side acknowledges what the other has yet to send, which no real connection does.
                yield from self._deliver(own)
            elif end - lacking.next == 1 and _lacks_only_its_fin(lacking, own if lacking is other else other):
                lacking.finished, lacking.next = True, end
                yield Hangup(lacking.side, first.at, "fin")
            else:
                yield Hole(lacking.side, first.at, end - lacking.next)
                lacking.next = end
            yield from self._deliverable()

    def _deliverable(self) -> Iterator[Delivery]:
        while self.held:
            ready = [own for own, other in self._ways.values() if _may_go(own, other)]
            if not ready:
                return
            yield from self._deliver(min(ready, key=lambda own: own.waiting[0].arrival))

    def _deliver(self, own: _Direction) -> Iterator[Delivery]:
        seq, _, _, at, segment = heapq.heappop(own.waiting)
        self.held -= len(segment.data) + _SEGMENT_COST
        if segment.flags & RST:
            yield Hangup(own.side, at, "reset")
            return
        end = seq + segment.size
        if segment.size and end <= own.next:
            own.repeated_at = own.next
        if own.finished or end < own.next:
            return
        if end > own.next:
            data = segment.data[own.next - seq :]
            cut, own.next = end - own.next - len(data), end
            yield Payload(own.side, at, data, cut)
        if segment.flags & FIN:
            own.finished, own.next = True, end + 1
            yield Hangup(own.side, at, "fin")


def _may_go(own: _Direction, other: _Direction) -> bool:
    if not own.waiting:
        return False
    first = own.waiting[0]
    return (first.seq <= own.next or own.finished) and (first.ack is None or first.ack <= other.next or other.finished)


def _lacks_only_its_fin(own: _Direction, other: _Direction) -> bool:
    """A FIN takes one number, as a byte does. It is known by the other side's closing too."""
    if any(early.segment.size for early in own.waiting):
        return False
    closes = other.finished or any(early.segment.flags & (FIN | RST) for early in other.waiting)
    return closes or (other.acknowledged == other.next + 1 and not any(early.segment.size for early in other.waiting))
