"""One captured TCP connection, fed to the core for as long as nothing of it is missing."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum

from h2scope.connection.core import Connection
from h2scope.connection.interpreter import Interpreter
from h2scope.events import Event, Side
from h2scope.explain.capture.packets import ACK, RST, SYN, Segment, TcpEnd
from h2scope.explain.capture.salvage import Salvager
from h2scope.explain.capture.tcp import Delivery, Hangup, Hole, Payload, Reassembly
from h2scope.state.link import Link

# A SYN is repeated after a second. The proxy's own default is to give up a dial after five.
_FIRST_SYN_REPEAT = 0.9
_CONNECT_TIMEOUT = 5.0
_TLS_DATA = b"\x17\x03\x03"


class Blindness(Enum):
    """Why a connection's calls are hidden. The values are the reasons in `inspection_lost`."""

    LATE_START = "the capture began in mid-connection"
    GAP = "the capture has a gap: packets are missing"
    SNAP_LENGTH = "the capture's snap length cut a packet short"
    ONE_WAY = "the capture has only one direction"
    TLS = "it is TLS"


class Flow:
    def __init__(
        self, interpreter: Interpreter, link: Link, client: TcpEnd, first: Segment, hidden: Counter[Blindness]
    ) -> None:
        self.link = link
        self.last_packet_at = link.opened_at
        self.reassembly = Reassembly()
        self.connection = Connection(interpreter, link)
        # Resets and GOAWAYs that the core could not see. No detector is shown them, since their calls are unknown.
        self.salvaged: list[tuple[Event, float]] = []
        self._client = client
        self._first_seq = first.seq
        self._hidden = hidden
        self._now = link.opened_at
        self._speakers: set[Side] = set()
        self._blindness: set[Blindness] = set()
        self._scanners: dict[Side, Salvager] = {}

    def is_replaced_by(self, segment: Segment) -> bool:
        """A new SYN: its ports are being used again."""
        opens = segment.flags & (SYN | ACK) == SYN
        return opens and (segment.seq != self._first_seq or segment.source != self._client)

    def add(self, segment: Segment, now: float) -> None:
        side: Side = "client" if segment.source == self._client else "upstream"
        self.last_packet_at = now
        self._speakers.add(side)
        if not self.link.connected and not self.connection.finished:
            if segment.flags & RST and side == "upstream":
                self.connection.closed(side, "error", now, "Connection refused")
            elif segment.flags & (ACK | RST) == ACK:
                self.connection.connected(now)
        self._deliver(self.reassembly.add(side, segment, now))

    @property
    def is_incomplete(self) -> bool:
        return bool(self._blindness - {Blindness.TLS})

    def is_behind(self) -> bool:
        """Its ends have exchanged bytes that the core has not been given."""
        return self.reassembly.lacks_acknowledged_bytes() and not self.connection.finished

    def began_earlier(self) -> None:
        self.connection.connected(self._now)
        self._go_blind("client", Blindness.LATE_START)

    def tick(self, now: float) -> None:
        self._deliver(self.reassembly.overdue(now))
        if now - self.link.opened_at >= _CONNECT_TIMEOUT:
            self._fail_unanswered_dial(min(now, self.link.opened_at + _CONNECT_TIMEOUT))

    def stop_waiting(self) -> None:
        self._deliver(self.reassembly.overdue(math.inf))

    def abandon(self, now: float) -> None:
        self.stop_waiting()
        self._fail_unanswered_dial(now)
        self.connection.abandon(now)

    def _fail_unanswered_dial(self, now: float) -> None:
        if not self.link.connected and self.last_packet_at - self.link.opened_at >= _FIRST_SYN_REPEAT:
            self.connection.closed("upstream", "error", now, "Connection timed out")

    def _deliver(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self._now = max(self._now, delivery.at)
            match delivery:
                case Payload():
                    self._receive(delivery)
                case Hole(side=side, size=size):
                    self._go_blind(side, Blindness.GAP if side in self._speakers else Blindness.ONE_WAY)
                    if self._scanners:
                        self._scanners[side].miss(size)
                    self._count_unseen(side, size)
                case Hangup(side=side, how=how):
                    self.connection.closed(side, how, self._now)

    def _receive(self, piece: Payload) -> None:
        connection = self.connection
        connection.receive(piece.side, piece.data, self._now)
        connection.data_to_send("client")
        connection.data_to_send("upstream")
        late_tls = Blindness.LATE_START in self._blindness and piece.data.startswith(_TLS_DATA)
        if late_tls or self.link.client.speaks == "tls":
            self._note(Blindness.TLS)
            self._scanners = {}
        if self._scanners:
            self.salvaged += [(event, self._now) for event in self._scanners[piece.side].scan(piece.data, piece.cut)]
        elif piece.cut:
            self._go_blind(piece.side, Blindness.SNAP_LENGTH)
        self._count_unseen(piece.side, piece.cut)

    def _count_unseen(self, side: Side, size: int) -> None:
        """Or a server whose answers were all missed would be taken for one that never answered."""
        if size:
            peer = self.link.peer(side)
            peer.bytes, peer.last_byte_at = peer.bytes + size, self._now

    def _go_blind(self, side: Side, why: Blindness) -> None:
        if self.is_incomplete or self.connection.finished:
            return
        self._note(why)
        if self.link.client.speaks in ("", "h2"):
            ended: deque[int] = deque(maxlen=256)
            self._scanners = {"client": Salvager("client", ended), "upstream": Salvager("upstream", ended)}
        self.connection.lose_sight(side, why.value, self._now)

    def _note(self, why: Blindness) -> None:
        if why not in self._blindness:
            self._blindness.add(why)
            self._hidden[why] += 1
