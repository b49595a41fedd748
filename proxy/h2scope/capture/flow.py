"""One captured TCP connection, fed to the core, which is told where bytes are missing.

One packet can release megabytes that waited for it. So what delivers is a generator, which pauses after each slice for
its caller to take the events. It gives the number of bytes in the slice.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from h2scope.capture.blindness import Blindness
from h2scope.capture.packets import ACK, RST, SYN, Segment, TcpEnd
from h2scope.capture.roles import is_client_opening
from h2scope.capture.tcp import Hangup, Hole, Payload, Reassembly
from h2scope.capture.tls.keylog import KeyLog
from h2scope.capture.tls.tap import Locked, Tapped, TlsTap, Unlocked, Unread
from h2scope.capture.tls.wiring import TappedReassembly, tell_why_shut
from h2scope.connection.core import Connection
from h2scope.connection.interpreter import Interpreter
from h2scope.events import PacketsLost, Side
from h2scope.state.link import Link

# A SYN is repeated after a second. The proxy's own default is to give up a dial after five.
_FIRST_SYN_REPEAT = 0.9
_CONNECT_TIMEOUT = 5.0
_SLICE = 4096
_LOSSES_TOLD_EVERY = 10.0
_LOSSY_FOR = 60.0
_REPEATS_WITHIN = 2.0
_TLS_DATA = b"\x17\x03\x03"


class Flow:
    def __init__(
        self, interpreter: Interpreter, link: Link, client: TcpEnd, first: Segment, hidden: Counter[Blindness]
    ) -> None:
        self.link = link
        self.last_packet_at = link.opened_at
        self.reassembly: Reassembly | TappedReassembly = Reassembly()
        link.has_gaps = not first.flags & SYN
        link.joined_late = link.has_gaps and not is_client_opening(interpreter, first.data)
        self.connection = Connection(interpreter, link)
        self.keys: KeyLog | None = None
        # How much of `reassembly.held` is in the total of all flows.
        self.counted = 0
        self._client = client
        self._first_seq = first.seq
        self._hidden = hidden
        self._now = link.opened_at
        self._speakers: set[Side] = set()
        self._blindness: set[Blindness] = set()
        # The missing bytes that no event has told of, and when one last did.
        self._untold: Counter[tuple[Side, Blindness]] = Counter()
        self._told_at: dict[Side, float] = {"client": -math.inf, "upstream": -math.inf}
        # A gap in a TLS handshake, which hides nothing if the tap opens the connection after all.
        self._handshake_gap: tuple[Side, Blindness] | None = None
        self._may_need_tap = True
        self._tap: TlsTap | None = None
        self._has_tls_records = False
        if link.joined_late:
            self.connection.connected(self._now)
            self.connection.join_late(self._now)
            self._note(Blindness.LATE_START)

    def is_replaced_by(self, segment: Segment) -> bool:
        """A new SYN: its ports are being used again."""
        opens = segment.flags & (SYN | ACK) == SYN
        return opens and (segment.seq != self._first_seq or segment.source != self._client)

    def add(self, segment: Segment, now: float) -> Iterator[int]:
        side: Side = "client" if segment.source == self._client else "upstream"
        self.last_packet_at = now
        self._speakers.add(side)
        if segment.size and side == "upstream":
            self.link.listener.heard_at = now
        if not self.link.connected and not self.connection.finished:
            if segment.flags & RST and side == "upstream":
                self.connection.closed(side, "error", now, "Connection refused")
            elif segment.flags & (ACK | RST) == ACK:
                self.connection.connected(now)
        if self._may_need_tap:
            self._fit_tap()
        return self._deliver(self.reassembly.add(side, segment, now))

    def is_behind(self) -> bool:
        """Its ends have exchanged bytes that the core has not been given."""
        return self.reassembly.lacks_acknowledged_bytes() and not self.connection.finished

    def may_lack_its_end(self, now: float) -> bool:
        """No later packet shows the loss of a connection's last ones, so its silence may mean nothing."""
        quiet_since, lost_at = self.last_packet_at, self.connection.scope.lost_packets_at
        if now - quiet_since < _REPEATS_WITHIN:
            return False
        is_lossy = lost_at > max(0.0, quiet_since - _LOSSY_FOR)
        others_are_answered = self.link.listener.heard_at > quiet_since + 1
        return (is_lossy and others_are_answered) or self.reassembly.lacks_an_acknowledgement()

    def tick(self, now: float) -> Iterator[int]:
        yield from self._deliver(self.reassembly.overdue(now))
        if now - self.link.opened_at >= _CONNECT_TIMEOUT:
            self._fail_unanswered_dial(min(now, self.link.opened_at + _CONNECT_TIMEOUT))

    def stop_waiting(self) -> Iterator[int]:
        return self._deliver(self.reassembly.overdue(math.inf))

    def abandon(self, now: float) -> None:
        self._tell_of_losses()
        self._give_up_on_handshake()
        if self.link.is_unrecognised() and not self._has_tls_records:
            self._note(Blindness.UNRECOGNISED, instead_of=Blindness.LATE_START)
        facts = self.link.client.tls
        if self._has_tls_records and not (facts is not None and (facts.decrypted or facts.key_error)):
            self._note(Blindness.TLS, instead_of=Blindness.LATE_START)
        self._fail_unanswered_dial(now)
        self.connection.abandon(now)

    def _fail_unanswered_dial(self, now: float) -> None:
        if not self.link.connected and self.last_packet_at - self.link.opened_at >= _FIRST_SYN_REPEAT:
            self.connection.closed("upstream", "error", now, "Connection timed out")

    def _deliver(self, deliveries: Iterable[Tapped]) -> Iterator[int]:
        for delivery in deliveries:
            self._now = max(self._now, delivery.at)
            match delivery:
                case Payload():
                    yield from self._receive(delivery)
                case Hole(side=side, size=size):
                    self._miss(side, size, Blindness.GAP if side in self._speakers else Blindness.ONE_WAY)
                case Hangup(side=side, how=how):
                    self._tell_of_losses()
                    self._give_up_on_handshake()
                    self.connection.closed(side, how, self._now)
                case Unread(side=side):
                    self._note(Blindness.GAP)
                    self.connection.miss(side, None, Blindness.GAP.value, self._now)
                    self._drop_output()
                case Unlocked():
                    self._unlock(delivery)
                case Locked():
                    self._lock(delivery)

    def _fit_tap(self) -> None:
        """Secrets can also first appear in the middle of a capture. A tap is removed once it has nothing to do."""
        link, tcp = self.link, self.reassembly
        is_plain = link.client.speaks not in ("", "tls")
        if isinstance(tcp, TappedReassembly):
            self._may_need_tap = not tcp.tap.is_open
            if self._may_need_tap and (is_plain or tcp.tap.is_idle) and not tcp.tap.held:
                self.reassembly, self._tap, self._may_need_tap = tcp.tcp, None, False
        elif is_plain:
            self._may_need_tap = False
        elif self.keys is not None and self.keys.is_given:
            self._tap = TlsTap(self.connection.interpreter, link, self.keys, link.joined_late or link.client.bytes > 0)
            self.reassembly = TappedReassembly(tcp, self._tap)
        link.may_be_opened = self._may_need_tap and self._tap is not None and self._tap.is_hopeful

    def _unlock(self, unlocked: Unlocked) -> None:
        if self.connection.finished:
            return
        # What waited for its secret keeps its own time.
        self._now, self._has_tls_records, self._handshake_gap = unlocked.at, False, None
        self.connection.start_over(unlocked.at)
        self._withdraw(Blindness.TLS, Blindness.NO_KEY)
        if unlocked.is_late:
            self._note(Blindness.LATE_START if self.link.joined_late else Blindness.OPENED_LATE)
            self.connection.join_late(unlocked.at)

    def _lock(self, locked: Locked) -> None:
        link, (why, details) = self.link, locked.refusal
        if self._tap is None or self.connection.finished or not (self._has_tls_records or self._tap.is_tls):
            return
        self._has_tls_records = True
        self._give_up_on_handshake()
        for side, size in locked.withheld.items():
            link.peer(side).bytes += size
        facts = self._tap.facts()
        facts.key_error, facts.decrypted = details, link.inspection == "full"
        self._withdraw(Blindness.TLS, Blindness.NO_KEY, Blindness.LATE_START)
        self._note(why)
        if link.inspection == "tls-only":
            tell_why_shut(self.connection, locked.side, f"{why.value}: {details}", self._now)
        else:
            self.connection.lose_sight(locked.side, f"{why.value}: {details}", self._now)

    def _receive(self, piece: Payload) -> Iterator[int]:
        connection, link = self.connection, self.link
        if self._handshake_gap is not None:
            link.peer(piece.side).bytes += len(piece.data) + piece.cut
            return
        is_ciphertext = not self._has_tls_records and (self._tap is None or not self._tap.is_open)
        if is_ciphertext and not link.client.speaks and link.has_gaps and piece.data.startswith(_TLS_DATA):
            self._has_tls_records = True
            if self._tap is None:
                self._note(Blindness.TLS, instead_of=Blindness.LATE_START)
                connection.lose_sight(piece.side, Blindness.TLS.value, self._now)
        for at in range(0, len(piece.data), _SLICE):
            connection.receive(piece.side, data := piece.data[at : at + _SLICE], self._now)
            self._drop_output()
            yield len(data)
        if is_ciphertext and link.client.speaks == "tls":
            self._has_tls_records = True
            if self._tap is None:
                self._note(Blindness.TLS)
        if piece.cut:
            self._miss(piece.side, piece.cut, Blindness.SNAP_LENGTH)
        if self._untold and self._now - max(self._told_at.values()) >= _LOSSES_TOLD_EVERY:
            self._tell_of_losses()

    def _miss(self, side: Side, size: int, why: Blindness) -> None:
        if self.connection.finished:
            return
        self._note(why)
        self._untold[side, why] += size
        if why is Blindness.GAP:
            self.connection.scope.lost_packets_at = self._now
        if self._now - self._told_at[side] >= _LOSSES_TOLD_EVERY:
            self._tell_of_losses()
        tap = self._tap
        if tap is not None and tap.is_open:
            return  # it follows this with `Unread`
        if tap is not None and tap.is_hopeful and self.link.client.speaks == "tls":
            self._handshake_gap = self._handshake_gap or (side, why)
            self.link.peer(side).bytes += size
        else:
            self.connection.miss(side, size, why.value, self._now)
            self._drop_output()

    def _give_up_on_handshake(self) -> None:
        if self._handshake_gap is not None:
            (side, why), self._handshake_gap = self._handshake_gap, None
            self.connection.miss(side, None, why.value, self._now)

    def _drop_output(self) -> None:
        self.connection.data_to_send("client")
        self.connection.data_to_send("upstream")

    def _tell_of_losses(self) -> None:
        for (side, why), size in self._untold.items():
            self.connection.scope.emit(PacketsLost(reason=why.value, from_=side, bytes=size), self._now, self.link)
            self._told_at[side] = self._now
        self._untold.clear()

    def _note(self, why: Blindness, instead_of: Blindness | None = None) -> None:
        if why not in self._blindness:
            self._blindness.add(why)
            self._hidden[why] += 1
        if instead_of is not None:
            self._withdraw(instead_of)

    def _withdraw(self, *reasons: Blindness) -> None:
        self._hidden -= Counter(self._blindness.intersection(reasons))
        self._blindness.difference_update(reasons)
