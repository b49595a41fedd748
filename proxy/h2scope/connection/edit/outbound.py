"""One direction of an edited HTTP/2 connection. It keeps the receiver's view consistent, whatever faults do.

Windows. The core's counters hold what the receiver really allows, since they are charged only when DATA leaves here.
`owed` is that less what the sender believes it has: it rises when DATA arrives or the receiver grants more, and falls
when DATA leaves or we pass a grant on. For a frame that just passes through it nets to nothing. Held DATA is repaid on
the connection at once, so other streams go on, but on its stream only when it leaves, which bounds what is held.

Header tables. Once a block is dropped, delayed or added, the sender's table and the receiver's differ for good, so
every later block is written again without a table.
"""

from collections.abc import Callable

from h2scope.connection.calls import Calls
from h2scope.connection.edit.holds import NEVER, Pieces
from h2scope.connection.edit.items import ITEM_OVERHEAD, Block, Data, Item, Step
from h2scope.connection.edit.lane import Lane
from h2scope.connection.edit.order import Order
from h2scope.connection.edit.receipts import Receipts
from h2scope.connection.gate import Gate
from h2scope.connection.scanner import FrameScanner
from h2scope.rules.armed import ArmedRule
from h2scope.state import frame_ring
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire import frames
from h2scope.wire.headers import EMPTY_TABLE, literal_block

_MUTED_STREAMS = 10_000
# Frames made in one go, so that cutting a large message into bytes does not keep other connections waiting.
_FRAMES_A_TURN = 512


class Outbound:
    def __init__(
        self,
        link: Link,
        from_client: bool,
        calls: Calls,
        gate: Gate,
        source: FrameScanner,
        clock: Callable[[], float],
    ) -> None:
        self.from_client = from_client
        self.sender = link.client if from_client else link.upstream
        self.receiver = link.upstream if from_client else link.client
        self.source = source
        self.receipts = Receipts(calls, gate, from_client, clock)
        self.lanes: dict[int, Lane] = {}
        # The lanes with something queued or owed.
        self.active: dict[int, Lane] = {}
        # Streams that are over for the receiver, or that it never saw: their frames are swallowed.
        self.muted: dict[int, None] = {}
        self.owed = 0
        # Until we hold, drop or lend anything, keeping within the windows is the sender's own business.
        self.minds_windows = False
        self.pieces: Pieces | None = None
        self.tableless = False
        self.table_reset_due = False
        # Injected SETTINGS, to be sent again whenever the real peer's undo them, and injected PINGs.
        self.forced_settings: dict[int, tuple[int, ArmedRule]] = {}
        self.pings: dict[bytes, Callable[[], None] | None] = {}
        # Since the receiver's last PING, it has been sent DATA that a fault held back or made up.
        self.sent_out_of_turn = False
        self.deadline = NEVER
        # What must wait until the receiver is between frames and has had the sender's first SETTINGS.
        self.waiting: list[bytes | Callable[[], None]] = []
        self._link = link
        self._calls = calls
        self._gate = gate
        self._clock = clock
        self._origin = frame_ring.PROXY_TO_UPSTREAM if from_client else frame_ring.PROXY_TO_CLIENT
        self._frames_left = _FRAMES_A_TURN
        gate.order = Order()

    def keep_place(self, frame: bytes) -> None:
        if self._gate.order is not None:
            self._gate.order.keep_place(frame)

    def begin_editing(self) -> None:
        self.minds_windows = True
        self._gate.end_order(False, self._clock())

    def dispose(self) -> None:
        self._gate.end_order(True, self._clock())
        self.waiting, self.pings = [], {}
        for stream_id in list(self.lanes):
            self.forget(stream_id)

    def blocked_since(self) -> float:
        """Since when a message that is only being read has held up other frames, or left its sender no window."""
        order = self._gate.order
        if order is None or not order.has_places():
            return NEVER
        reading = [lane for lane in self.active.values() if lane.gathered_bytes()]
        stuck = any(self._believed_window(lane) <= 0 for lane in (None, *reading))
        return order.blocking(self._clock()) if order.weight or stuck else NEVER

    def weight(self) -> int:
        """An estimate of the memory that all that is held takes."""
        entries = len(self.waiting) + len(self.pings) + len(self.sender.unacknowledged)
        in_lanes = sum(lane.held_memory() for lane in self.active.values())
        return entries * ITEM_OVERHEAD + in_lanes + (self._gate.order.weight if self._gate.order else 0)

    def write(self, data: bytes) -> None:
        if self.source.can_inject() and not self.waiting:
            self._gate.push(data, self._clock())
        else:
            self.waiting.append(data)

    def inject(self, frame: bytes) -> None:
        self._note(frame)
        self.write(frame)

    def when_open(self, action: Callable[[], None]) -> None:
        if self.source.can_inject() and not self.waiting:
            action()
        else:
            self.waiting.append(action)

    def reached_boundary(self) -> None:
        waiting, self.waiting = self.waiting, []
        for item in waiting:
            self.write(item) if isinstance(item, bytes) else item()

    def lane(self, stream: Stream) -> Lane:
        lane = self.lanes.get(stream.id)
        if lane is None:
            lane = self.lanes[stream.id] = Lane(stream, self.from_client, self.receipts)
        self.active[stream.id] = lane
        return lane

    def enqueue(self, lane: Lane, item: Item) -> None:
        if self.lanes.get(lane.stream.id) is lane:
            lane.append(item)
            self.active[lane.stream.id] = lane

    def forget(self, stream_id: int) -> None:
        self.active.pop(stream_id, None)
        if lane := self.lanes.pop(stream_id, None):
            if any(isinstance(item, Block) for item in lane.queue):
                self.stop_using_table()
            lane.discard()

    def mute(self, stream_id: int) -> None:
        self.forget(stream_id)
        self.muted[stream_id] = None
        if len(self.muted) > 2 * _MUTED_STREAMS:
            # Frames in flight for the oldest came long ago, but a stream that is still open has to stay.
            older = list(self.muted)[:_MUTED_STREAMS]
            for old_id in older:
                if old_id not in self._link.streams:
                    del self.muted[old_id]

    def stop_using_table(self) -> None:
        if not self.tableless:
            self.tableless = self.table_reset_due = True

    def send_block(self, stream_id: int, block: Block) -> None:
        if block.frames is not None and not self.tableless:
            self.write(block.frames)
            return
        self.stop_using_table()
        encoded = (EMPTY_TABLE if self.table_reset_due else b"") + literal_block(block.head.fields)
        self.table_reset_due = False
        written = frames.header_frames(stream_id, encoded, block.end, self.receiver.acknowledged_frame_size)
        self.write(written) if block.rule is None else self.inject(written)

    def pump_all(self) -> None:
        self.deadline = NEVER
        self._frames_left = _FRAMES_A_TURN
        charged = self.sender.send_window
        for lane in list(self.active.values()):
            self.pump(lane)
        self.sent_out_of_turn |= self.minds_windows and self.sender.send_window < charged

    def pump(self, lane: Lane) -> None:
        """Send as much of the lane as holds and windows allow."""
        now = self._clock()
        lane.holds.refresh(now)
        while self.lanes.get(lane.stream.id) is lane:
            if lane.after_message is not None and not lane.rest_of_message():
                action, lane.after_message = lane.after_message, None
                action()
            elif not lane.queue or not self._send_first(lane, now):
                break
        if lane.queue and isinstance(lane.queue[-1], Block):
            self.stop_using_table()  # other streams' blocks will overtake it

    def repay(self, lane: Lane | None) -> int:
        """Take what can now be granted to the sender, on a stream or on the connection."""
        gathered = lane.gathered_bytes() if lane else sum(each.gathered_bytes() for each in self.active.values())
        owed = lane.owed - lane.queued_bytes if lane else self.owed
        # A message that is only being read will probably pass as it came. Lend for it only if its sender is stuck.
        amount = owed - gathered if self._believed_window(lane) > 0 else owed
        if amount <= 0:
            return 0
        if lane:
            lane.owed -= amount
        else:
            self.owed -= amount
        return amount

    def is_silent(self) -> bool:
        return self._gate.shaper is not None and self._gate.shaper.silent()

    def holding(self) -> bool:
        return any(lane.queue for lane in self.active.values())

    def _send_first(self, lane: Lane, now: float) -> bool:
        item = lane.queue[0]
        if isinstance(item, Step):
            if item.pause is not None and item.pause.holds(now):
                self.deadline = min(self.deadline, item.pause.until)
                return False
            lane.pop()
            if item.action is not None:
                item.action()
            return True
        if lane.holds.pauses:
            self.deadline = min(self.deadline, lane.holds.paused_until())
            return False
        if isinstance(item, Data):
            return self._send_data(lane, item, now)
        lane.pop()
        self.send_block(lane.stream.id, item)
        self.receipts.headers(lane.stream, item.head, item.end, item.rule)
        self._after_end(lane, item.end)
        return True

    def _send_data(self, lane: Lane, item: Data, now: float) -> bool:
        # A smaller window counts at once, since its ack may be the very frame that this has to wait behind.
        shrinking = max(0, self.receiver.acknowledged_window - self.receiver.initial_window)
        window = max(0, min(self.sender.send_window, self._stream_window(lane) - shrinking))
        room = min(window, self.receiver.acknowledged_frame_size)
        if not self.minds_windows and item.frame is not None:
            room = len(item.frame)
        pieces = lane.holds.pieces or (self.pieces if self.pieces and self.pieces.in_force else None)
        count = min(len(item.payload), room, pieces.size if pieces else room)
        if lane.after_message is not None:
            count = min(count, lane.rest_of_message())
        if item.payload and not count:
            return False
        if (throttle := lane.holds.throttle) and count:
            wanted, count = count, throttle.allowance(count, now)
            if not count:
                self.deadline = min(self.deadline, throttle.ready_at(wanted))
                return False
        whole = count == len(item.payload)
        if whole and not pieces and item.frame is not None and len(item.frame) - frames.HEADER_SIZE <= room:
            frame = item.frame
        elif self._frames_left <= 0:
            self.deadline = now
            return False
        else:
            self._frames_left -= 1
            padding = max(0, min(pieces.padding, room - count - 1)) if pieces else 0
            frame = frames.data_frame(lane.stream.id, item.payload[:count], item.end and whole, padding)

        lane.pop()
        if not whole:
            lane.put_back(Data(item.payload[count:], item.end, None, item.rule))
        if throttle:
            throttle.spend(count)
        size = len(frame) - frames.HEADER_SIZE
        self.owed -= size
        lane.owed -= size
        self.write(frame) if item.rule is None else self.inject(frame)
        self.sent_out_of_turn |= item.rule is not None
        self._calls.charge(lane.stream, self.from_client, size, now)
        self.receipts.body(lane.stream, item.payload[:count])
        if item.end and whole:
            self.receipts.end(lane.stream, item.rule)
        self._after_end(lane, item.end and whole)
        return True

    def _after_end(self, lane: Lane, ended: bool) -> None:
        if ended and not lane.queue:
            self.forget(lane.stream.id)

    def _believed_window(self, lane: Lane | None) -> int:
        return self._stream_window(lane) - lane.owed if lane else self.sender.send_window - self.owed

    def _stream_window(self, lane: Lane) -> int:
        # The acknowledged size: a strict receiver does not honour a new one until its SETTINGS are answered.
        return self.receiver.acknowledged_window + lane.half.credit

    def _note(self, frame: bytes) -> None:
        stream_id, length = frames.read_u31(frame, 5), frames.read_u24(frame, 0)
        self._link.frames.add(stream_id, frame[3], frame[4], length, self._origin, self._clock())
