"""Takes every frame of an HTTP/2 connection that a rule may touch, and routes it through the two `Outbound`s.

Until a fault fires, each frame leaves as the bytes it came as, and in its turn.
"""

from collections.abc import Callable
from typing import Protocol

from h2scope.connection.calls import Calls
from h2scope.connection.edit.holds import NEVER
from h2scope.connection.edit.items import Block, Data, Step
from h2scope.connection.edit.lane import Lane
from h2scope.connection.edit.message_stage import MessageStage
from h2scope.connection.edit.outbound import Outbound
from h2scope.events import Side
from h2scope.state.limits import LimitExceeded
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire import codes, frames
from h2scope.wire.headers import Head

# How long a message that a rule has yet to judge may hold things up, before the connection is edited to let them go on.
_READING_PATIENCE = 0.25


class Moments(Protocol):
    """Where rules get their say, just before the thing named is passed on."""

    now: float

    def at_request(self, stream: Stream, forward: Callable[[], None]) -> None: ...
    def at_headers(self, moment: str, lane: Lane) -> None: ...
    def message_stage(self, lane: Lane) -> MessageStage | None: ...
    def may_edit(self, stream: Stream, moment: str) -> bool: ...

    def at_client_goaway(self, forward: Callable[[], None]) -> None: ...


class Editor:
    def __init__(
        self, link: Link, calls: Calls, moments: Moments, up: Outbound, down: Outbound, most_held: int
    ) -> None:
        self.link = link
        self.calls = calls
        self.up = up
        self.down = down
        self.edited = False
        # The highest stream that the upstream knows of.
        self.last_forwarded = link.last_stream_id
        # The last stream id of the GOAWAY that a fault sent to the client, and to the upstream.
        self.drain_limit: int | None = None
        self.upstream_goaway_limit: int | None = None
        # A GOAWAY has gone to the client, and the connection is to close when its calls are done.
        self.close_when_drained = False
        # What to do once the current read is over.
        self.afterwards: list[Callable[[], None]] = []
        self.pings_sent = 0
        self.held_bytes = 0
        self._moments = moments
        self._most_held = most_held

    def toward(self, side: Side) -> Outbound:
        return self.down if side == "client" else self.up

    def begin_editing(self) -> None:
        self.edited = True
        self.up.begin_editing()
        self.down.begin_editing()

    def transparent(self) -> bool:
        """Whether the editor could be taken away without either side noticing."""
        return not (self.edited or self.up.waiting or self.down.waiting)

    def idle(self) -> bool:
        """Whether it could be taken away without `calls` missing a frame, too."""
        return self.transparent() and not (self.up.active or self.down.active)

    def request(self, stream: Stream, raw: bytes, head: Head, ends: bool) -> None:
        forwarded = False
        self.up.keep_place(raw)
        head, raw = self._without_length(stream, "request_message", head, raw)

        def forward() -> None:
            nonlocal forwarded
            if stream.id not in self.up.muted:
                forwarded = True
                self.last_forwarded = stream.id
                self.up.send_block(stream.id, Block(head, ends, raw or None))

        if self.drain_limit is not None and stream.id > self.drain_limit:
            self.up.mute(stream.id)
        else:
            self._moments.at_request(stream, forward)
        if not forwarded:
            self.up.stop_using_table()
        if stream.id in self.link.streams:
            self.calls.refuse_if_draining(stream, self._moments.now)

    def request_passed(self, stream: Stream) -> None:
        """Its HEADERS had begun to pass before the editor came."""
        self.last_forwarded = stream.id

    def headers(
        self, from_client: bool, stream_id: int, stream: Stream | None, raw: bytes, head: Head, ends: bool
    ) -> None:
        out = self._from(from_client)
        out.keep_place(raw)
        if self._swallowed(out, stream_id, stream, ends):
            out.stop_using_table()
        elif (lane := self._lane_for(out, stream)) is None:
            out.send_block(stream_id, Block(head, ends, raw))
        else:
            if lane.stage is not None:
                for item in lane.stage.flush():
                    out.enqueue(lane, item)
            opens = not lane.sender_started and not 100 <= head.http_status < 200
            lane.sender_started |= opens
            lane.sender_done |= ends
            if not from_client:
                if opens:
                    lane.encoding = head.encoding
                    self._moments.at_headers("response", lane)
                if ends:
                    self._moments.at_headers("trailers", lane)
                head, raw = self._without_length(lane.stream, "response_message", head, raw)
            out.enqueue(lane, Block(head, ends, raw or None))
            out.pump(lane)

    def data(
        self, from_client: bool, stream_id: int, stream: Stream | None, raw: bytes, payload: bytes, ends: bool
    ) -> None:
        out = self._from(from_client)
        size = len(raw) - frames.HEADER_SIZE
        out.keep_place(raw)
        if self._swallowed(out, stream_id, stream, ends):
            out.owed += size
        elif (lane := self._lane_for(out, stream)) is not None:
            out.owed += size
            lane.owed += size
            lane.sender_done |= ends
            lane.stage = lane.stage or self._moments.message_stage(lane)
            frame = Data(payload, ends, raw)
            for item in lane.stage.feed(frame) if lane.stage else [frame]:
                out.enqueue(lane, item)
            out.pump(lane)
        elif size <= out.sender.send_window or not self.edited:
            out.write(raw)
            self.calls.charge(stream, from_client, size, self._moments.now)
            if stream is not None and ends:
                out.receipts.end(stream, None)
        else:
            out.owed += size  # the stream is over, and its late DATA is not worth window that others wait for

    def reset(self, from_client: bool, stream_id: int, raw: bytes, code: int) -> None:
        out, back = self._from(from_client), self._from(not from_client)
        out.keep_place(raw)
        side = out.sender.side
        lane = out.lanes.get(stream_id)
        behind_data = lane is not None and not from_client and bool(lane.queue)
        after_trailers = lane is not None and behind_data and lane.sender_done
        self.calls.report_reset(stream_id, side, code, self._moments.now, None, None, after_trailers)
        reaches_receiver = stream_id not in out.muted

        def deliver() -> None:
            if reaches_receiver:
                out.write(raw)
            out.forget(stream_id)
            out.receipts.reset(stream_id, side, code, None)

        if self.edited:
            back.mute(stream_id)
        else:
            self._flush(out, stream_id)
            self._flush(back, stream_id)
        if lane is not None and behind_data:
            out.enqueue(lane, Step(action=deliver))
        elif reaches_receiver or from_client:
            deliver()

    def window_update(self, from_client: bool, stream_id: int, raw: bytes, increment: int) -> None:
        back = self._from(not from_client)
        account: Lane | Outbound | None = back.lanes.get(stream_id) if stream_id else back
        if account is None or not self.edited:
            self.other(from_client, stream_id, raw)
            return
        # `settle` grants what is left once held DATA and debts have had their share.
        account.owed += increment
        if isinstance(account, Lane):
            back.active[stream_id] = account

    def settings(self, from_client: bool, raw: bytes, values: dict[int, int]) -> None:
        out = self._from(from_client)
        out.write(raw)
        undone = {key: value for key, (value, rule) in out.forced_settings.items() if key in values and not rule.over}
        if undone:
            self.send_settings(out, undone)

    def settings_ack(self, from_client: bool, raw: bytes, values: dict[int, int] | None) -> None:
        """`values` are the SETTINGS that it answers; None if they were injected."""
        out = self._from(from_client)
        if values is not None:
            out.write(raw)
            out.table_reset_due |= out.tableless and codes.HEADER_TABLE_SIZE in values

    def answers_client_ping(self, payload: bytes) -> bool:
        """Answer a PING that the upstream would hold against the client only because of a fault.

        A gRPC server allows a PING after each DATA that it has sent, and clients send one then to measure bandwidth.
        It also allows none while it has no call open. A fault can make the client see both differently.
        """
        provoked, self.down.sent_out_of_turn = self.down.sent_out_of_turn, False
        if not self.edited or self.up.is_silent() or not (provoked or self._holds_every_call()):
            return False
        self.down.inject(frames.frame(frames.PING, frames.ACK, 0, payload))
        return True

    def ping_answer(self, from_client: bool, raw: bytes, payload: bytes) -> bool:
        """True if it answers an injected PING."""
        back = self._from(not from_client)
        if payload not in back.pings:
            self._from(from_client).write(raw)
            return False
        if then := back.pings.pop(payload):
            then()
        return True

    def goaway(self, from_client: bool, raw: bytes, last_stream: int) -> None:
        out = self._from(from_client)
        out.keep_place(raw)

        def forward() -> None:
            # Some clients close the connection on a last stream id that rises.
            limit = self.upstream_goaway_limit if from_client else self.drain_limit
            out.write(raw if limit is None or last_stream <= limit else raw[:9] + limit.to_bytes(4, "big") + raw[13:])

        if from_client:
            self._moments.at_client_goaway(forward)
            return
        forward()
        for stream_id in [stream_id for stream_id in self.up.lanes if stream_id > last_stream]:
            self.up.mute(stream_id) if self.edited else self._flush(self.up, stream_id)

    def other(self, from_client: bool, stream_id: int, raw: bytes) -> None:
        out = self._from(from_client)
        if stream_id not in out.muted:
            out.write(raw)

    def reached_boundary(self, from_client: bool) -> None:
        self._from(from_client).reached_boundary()

    def side_closed(self, side: Side) -> None:
        out = self._from(side == "client")
        for lane in list(out.lanes.values()):
            for item in lane.stage.flush() if lane.stage else []:
                out.enqueue(lane, item)
            if side == "client" and any(pause.until == float("inf") for pause in lane.holds.pauses):
                # Else every client that gave up on a stall would leave its upstream connection behind.
                out.mute(lane.stream.id)

    def send_settings(self, out: Outbound, values: dict[int, int]) -> None:
        out.sender.unacknowledged.append(None)
        out.inject(frames.settings(values))

    def settle(self) -> float:
        """After each read or wake-up: send what can go, and grant the window that is due. Returns the next deadline."""
        for out in (self.up, self.down):
            out.pump_all()
        patient_until = min(self.up.blocked_since(), self.down.blocked_since()) + _READING_PATIENCE
        if self._moments.now >= patient_until:
            self.begin_editing()
            patient_until = NEVER
        for out, back in ((self.up, self.down), (self.down, self.up)):
            grants = [(0, out.repay(None))] if self.edited else []
            for stream_id, lane in list(out.active.items()):
                if self.edited and not lane.sender_done and stream_id not in back.muted:
                    grants.append((stream_id, out.repay(lane)))
                if not lane.held_memory() and (lane.owed == 0 or self.edited):
                    del out.active[stream_id]
            if out.sender.closed is None and any(amount for _, amount in grants):
                back.write(b"".join(frames.window_update(stream_id, amount) for stream_id, amount in grants if amount))
        self.held_bytes = self.up.weight() + self.down.weight()
        if self.held_bytes > self._most_held:
            raise LimitExceeded("held_bytes")
        while self.afterwards:
            self.afterwards.pop(0)()
        return min(self.up.deadline, self.down.deadline, patient_until)

    def dispose(self) -> None:
        self.afterwards = []
        self.up.dispose()
        self.down.dispose()

    def _from(self, from_client: bool) -> Outbound:
        return self.up if from_client else self.down

    def _holds_every_call(self) -> bool:
        """Whether the client has calls open, and the upstream has finished or never seen them all."""
        lanes = self.down.lanes
        return bool(self.link.streams) and all(
            stream_id in self.up.muted or (stream_id in lanes and lanes[stream_id].sender_done)
            for stream_id in self.link.streams
        )

    def _swallowed(self, out: Outbound, stream_id: int, stream: Stream | None, ends: bool) -> bool:
        if stream_id not in out.muted:
            return False
        if stream is not None and ends and out.from_client:
            self.calls.end_half(stream, True, self._moments.now, None)
        return True

    def _lane_for(self, out: Outbound, stream: Stream | None) -> Lane | None:
        """None for a frame that comes after the end of its half, or of its stream."""
        if stream is None:
            return None
        if stream.id in out.lanes:
            return out.lane(stream)
        half = stream.request if out.from_client else stream.response
        ended = half.ended or out.receipts.has_ended(stream.id)
        return None if ended or not self.down.receipts.is_live(stream) else out.lane(stream)

    def _flush(self, out: Outbound, stream_id: int) -> None:
        """Let go of a lane on which nothing fired, passing on what was being read."""
        if lane := out.lanes.get(stream_id):
            for item in lane.stage.flush() if lane.stage else []:
                out.enqueue(lane, item)
            out.pump(lane)
            out.forget(stream_id)

    def _without_length(self, stream: Stream, moment: str, head: Head, raw: bytes) -> tuple[Head, bytes]:
        """A declared length would be wrong if a rule later changed a message."""
        if b"content-length" not in head.names or not self._moments.may_edit(stream, moment):
            return head, raw
        self.begin_editing()
        stripped = Head([field for field in head.fields if field[0] != b"content-length"])
        return stripped, b""
