"""One direction of an HTTP/2 connection: what each frame means, and who gets it.

Nothing is enforced. A frame that breaks the protocol is noted on its sender and passed on for the receiver to judge.
"""

from typing import Final

from h2scope.connection.calls import Calls
from h2scope.connection.edit.editor import Editor
from h2scope.connection.edit.injector import Injector
from h2scope.connection.gate import Gate
from h2scope.connection.late.strays import Strays
from h2scope.connection.scanner import FrameScanner
from h2scope.state import frame_ring
from h2scope.state.limits import InspectionError, LimitExceeded
from h2scope.state.link import RECENT_PINGS, Link
from h2scope.state.observations import SentGoaway
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.wire import codes, frames
from h2scope.wire.headers import Head, HeaderDecoder
from h2scope.wire.text import wire_text

FLOOD_WINDOW: Final = 10.0
_REMEMBERED_SETTINGS: Final = 32
_SETTINGS_BYTES: Final = 1024


class FloodMeter:
    """Counts, for both directions, the frames in a row that cost the proxy work and carry no call."""

    def __init__(self, scope: Scope, link: Link, now: float) -> None:
        self._scope = scope
        self._link = link
        self._most: int = scope.limits.idle_frames
        self._since = now
        self.idle_frames = 0

    def count(self, now: float) -> None:
        if now - self._since > FLOOD_WINDOW:
            self._since = now
            self.idle_frames = 0
        self.idle_frames += 1
        if self.idle_frames == self._most + 1:
            self._scope.passed_limit("idle_frames", "the connection is still inspected", now, self._link)


class Http2Direction(FrameScanner):
    def __init__(
        self, scope: Scope, link: Link, from_client: bool, calls: Calls, floods: FloodMeter, gate: Gate
    ) -> None:
        super().__init__(gate, scope.limits)
        self._scope = scope
        self._link = link
        self._from_client = from_client
        self._origin = frame_ring.FROM_CLIENT if from_client else frame_ring.FROM_UPSTREAM
        self._sender = link.client if from_client else link.upstream
        self._receiver = link.upstream if from_client else link.client
        self._calls = calls
        self._floods = floods
        self._ring = link.frames
        self._decoder = HeaderDecoder(scope.limits)
        self._most_unacknowledged: int = scope.limits.unacknowledged_settings
        # Set only while rules are armed or an edit is in force, so that otherwise they cost one test a frame.
        self.injector: Injector | None = None
        # Set once bytes of the connection are missing.
        self.strays: Strays | None = None
        # The DATA frame that is passing through in pieces.
        self._data_stream: Stream | None = None
        self._data_ends_stream = False

    def held_bytes(self) -> int:
        settings = len(self._sender.unacknowledged) * _SETTINGS_BYTES
        return self.pending_bytes() + self._decoder.held_bytes() + settings

    def forget_cached(self) -> None:
        self._decoder.forget_cached()

    def lose_place(self) -> None:
        """Frames have passed unseen, header blocks perhaps among them."""
        self.start_over()
        self._data_stream = None
        self._decoder.forget_table()

    def passing_stream(self) -> Stream | None:
        return self._data_stream

    def wants_whole(self, kind: int) -> bool:
        injector = self.injector
        if injector is None or (kind == frames.DATA and injector.editor is None):
            return False
        # The receiver refuses a frame that is too large on seeing its length, and the rest may never come.
        length = frames.read_u24(self.data, self.start) if self.start + 3 <= len(self.data) else 0
        return length <= self._receiver.largest_frame or (injector.editor is not None and injector.editor.edited)

    def on_boundary(self) -> None:
        injector = self.injector
        if injector is not None and injector.editor is not None and self.can_inject():
            self.forward_until(self.end)
            injector.editor.reached_boundary(self._from_client)

    def on_data(self, flags: int, stream_id: int, length: int, body_start: int, body_end: int) -> None:
        self._note(frames.DATA, flags, stream_id, length)
        if body_end > body_start and length > 0:
            self._carried_a_call()
        else:
            self._floods.count(self.now)
        if stream_id == 0:
            self._violation("it sent DATA on stream 0")
        if self.strays is not None:
            self.strays.meet_data(self._from_client, stream_id, self.data, body_start, length, self.now)
        stream = self._calls.find(stream_id)
        ends = flags & frames.END_STREAM != 0
        whole = body_end <= len(self.data)
        editor = self._editor() if whole else None
        if editor is not None:
            payload = self.data[body_start:body_end]
            self._calls.offer(stream, self._from_client, payload, self.now)
            editor.data(self._from_client, stream_id, stream, self.take(), payload, ends)
            return
        self._calls.charge(stream, self._from_client, length, self.now)
        if not whole:
            self._data_stream = stream
            self._data_ends_stream = ends
        elif stream is not None:
            self._calls.body(stream, self._from_client, self.data, body_start, body_end, self.now)
            if ends:
                self._calls.end_half(stream, self._from_client, self.now, None)

    def on_more_data(self, body_start: int, body_end: int, last: bool) -> None:
        stream = self._data_stream
        if stream is None:
            return
        self._calls.body(stream, self._from_client, self.data, body_start, body_end, self.now)
        if last:
            self._data_stream = None
            if self._data_ends_stream:
                self._calls.end_half(stream, self._from_client, self.now, None)

    def on_block_begun(self, stream_id: int, length: int) -> None:
        """A client can refuse an answer for its size before the rest of it has been read."""
        stream = None if self._from_client or self.injector is not None else self._link.streams.get(stream_id)
        if stream is not None:
            stream.response.header_bytes = length

    def on_block(self, kind: int, flags: int, stream_id: int, block: bytes) -> None:
        self._note(kind, flags, stream_id, frames.read_u24(self.data, self.start))
        head = self._decoder.decode(block)
        ends = flags & frames.END_STREAM != 0
        if self.strays is not None and kind == frames.HEADERS:
            self._carried_a_call()
            self.strays.headers(self._from_client, stream_id, head, ends, self.now)
            return
        if kind == frames.HEADERS and self._from_client and stream_id & 1 and stream_id > self._link.last_stream_id:
            self._on_request(stream_id, head, ends)
            return
        stream = self._calls.find(stream_id) if kind == frames.HEADERS else None
        if stream is not None:
            self._carried_a_call()
        else:
            self._floods.count(self.now)
            if stream_id == 0 or (self._from_client and not stream_id & 1):
                self._violation(f"it sent {frames.type_name(kind)} on stream {stream_id}, which it may not open")
        editor = self._editor()
        if editor is None:
            if stream is not None:
                self._calls.headers(stream, self._from_client, head, ends, self.now, None)
        elif kind == frames.HEADERS:
            editor.headers(self._from_client, stream_id, stream, self.take(), head, ends)
        elif editor.edited:
            raise InspectionError("server push cannot be carried on an edited connection")

    def _on_request(self, stream_id: int, head: Head, ends: bool) -> None:
        self._carried_a_call()
        injector = self.injector
        # An edit must know every stream of its connection. There, those beyond a limit count as buffers.
        limit = self._calls.limit_reached() if injector is None else ""
        if limit:
            self._calls.pass_over(stream_id, limit, self.now)
            return
        stream = self._calls.open(stream_id, head, ends, self.now)
        if injector is not None:
            if head.clear_of is not injector.rule_set:
                injector.plan(stream, head)
            editor = self._editor()
            if editor is not None:
                editor.request(stream, self.take(), head, ends)
                return
            if injector.editor is not None:
                injector.editor.request_passed(stream)
        if self._receiver.goaway is not None:
            self._calls.refuse_if_draining(stream, self.now)

    def on_frame(self, kind: int, flags: int, stream_id: int) -> None:
        body = self.start + frames.HEADER_SIZE
        length = self.end - body
        self._note(kind, flags, stream_id, length)
        if kind != frames.RST_STREAM and kind != frames.GOAWAY:
            self._floods.count(self.now)
        if kind == frames.WINDOW_UPDATE and length == 4:
            self._on_window_update(stream_id, frames.read_u31(self.data, body))
        elif kind == frames.PING and length == 8 and stream_id == 0:
            self._on_ping(flags & frames.ACK != 0, self.data[body : self.end])
        elif kind == frames.RST_STREAM and length == 4:
            self._on_reset(stream_id, frames.read_u32(self.data, body))
        elif kind == frames.SETTINGS and stream_id == 0 and length % 6 == 0 and not flags & frames.ACK:
            self._on_settings(dict(frames.read_settings(self.data[body : self.end])))
        elif kind == frames.SETTINGS and stream_id == 0 and length == 0:
            self._on_settings_ack()
        elif kind == frames.GOAWAY and length >= 8:
            self._on_goaway(body)
        elif kind == frames.CONTINUATION:
            self._violation("it sent CONTINUATION outside a header block")
            raise InspectionError("a CONTINUATION frame came outside a header block")
        else:
            if kind < frames.CONTINUATION and not (kind == frames.PRIORITY and length == 5 and stream_id != 0):
                self._violation(f"it sent a malformed {frames.type_name(kind)}: {length} bytes on stream {stream_id}")
            editor = self._editor()
            if editor is not None:
                editor.other(self._from_client, stream_id, self.take())

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if increment == 0:
            self._violation("it sent a WINDOW_UPDATE of 0")
            return
        link = self._link
        if stream_id == 0:
            self._receiver.send_window += increment
            if self._from_client and link.starved_at > 0.0:
                link.starved += self.now - link.starved_at
                link.starved_at = 0.0
        else:
            stream = self._calls.find(stream_id)
            if stream is not None:
                (stream.response if self._from_client else stream.request).credit += increment
                if self._from_client and stream.starved_at > 0.0:
                    stream.starved += self.now - stream.starved_at
                    stream.starved_at = 0.0
        editor = self._editor()
        if editor is not None:
            editor.window_update(self._from_client, stream_id, self.take(), increment)

    def _on_ping(self, ack: bool, payload: bytes) -> None:
        editor = self._editor()
        if ack:
            if editor is not None and editor.ping_answer(self._from_client, self.take(), payload):
                return
            if not self._from_client and self._receiver.unanswered_ping_at > 0.0:
                self._scope.usage.time_ping(self._link, self._receiver.unanswered_ping_at, self.now)
            self._receiver.unanswered_ping_at = 0.0
            self._receiver.ping_answered_at = self.now
            return
        if editor is not None and self._from_client and editor.answers_client_ping(payload):
            self.take()
            return
        sender = self._sender
        sender.pings += 1
        if sender.unanswered_ping_at == 0.0:
            sender.unanswered_ping_at = self.now
        if payload != frames.BANDWIDTH_PING:
            sender.ping_times = [*sender.ping_times[1 - RECENT_PINGS :], self.now]
        elif not self._from_client and self._link.prompted_at > 0.0:
            self._scope.usage.time_ping(self._link, self._link.prompted_at, self.now)
            self._link.prompted_at = 0.0

    def _on_reset(self, stream_id: int, code: int) -> None:
        self._sender.resets += 1
        if stream_id == 0:
            self._violation("it sent RST_STREAM on stream 0")
        if self.strays is not None:
            self.strays.meet_reset(stream_id, code, self.now)
        editor = self._editor()
        if editor is not None:
            editor.reset(self._from_client, stream_id, self.take(), code)
        else:
            self._calls.report_reset(stream_id, self._sender.side, code, self.now, None, None, False)
            self._calls.reset(stream_id, self._sender.side, code, self.now, None)

    def _on_settings(self, values: dict[int, int]) -> None:
        sender = self._sender
        if len(sender.unacknowledged) >= self._most_unacknowledged:
            if sender.unacknowledged[0] is None:  # an injected one, whose ack must not pass
                raise LimitExceeded("unacknowledged_settings")
            del sender.unacknowledged[0]
            sender.forgotten_settings += 1
            self._scope.passed_limit("unacknowledged_settings", "the oldest are forgotten", self.now, self._link)
        if len(values) + len(sender.settings) > _REMEMBERED_SETTINGS:
            values = {key: value for key, value in values.items() if key < _REMEMBERED_SETTINGS}
        sender.unacknowledged.append(values)
        sender.settings = {**sender.settings, **values}
        sender.initial_window = values.get(codes.INITIAL_WINDOW_SIZE, sender.initial_window)
        sender.largest_frame = max(sender.largest_frame, values.get(codes.MAX_FRAME_SIZE, 0))
        if sender.opening_settings is None:
            sender.opening_settings = values
            self.opened = True
            self.on_boundary()
            return
        editor = self._editor()
        if editor is not None:
            editor.settings(self._from_client, self.take(), values)

    def _on_settings_ack(self) -> None:
        receiver = self._receiver
        if not receiver.unacknowledged:
            self._violation("it acknowledged SETTINGS that were never sent")
            return
        values: dict[int, int] | None = {}
        if receiver.forgotten_settings:
            receiver.forgotten_settings -= 1
        else:
            values = receiver.unacknowledged.pop(0)
        if values is not None:
            receiver.acknowledged_window = values.get(codes.INITIAL_WINDOW_SIZE, receiver.acknowledged_window)
            receiver.acknowledged_frame_size = values.get(codes.MAX_FRAME_SIZE, receiver.acknowledged_frame_size)
        editor = self._editor()
        if editor is not None:
            editor.settings_ack(self._from_client, self.take(), values)

    def _on_goaway(self, body: int) -> None:
        if frames.read_u31(self.data, self.start + 5) != 0:
            self._violation("it sent GOAWAY on a stream")
        debug = wire_text(self.data[body + 8 : self.end])
        last_stream, code = frames.read_u31(self.data, body), frames.read_u32(self.data, body + 4)
        sent = SentGoaway(self.now, code, last_stream, debug, len(self._link.streams), None)
        self._calls.goaway(self._sender.side, sent, self.now)
        editor = self._editor()
        if editor is not None:
            editor.goaway(self._from_client, self.take(), last_stream)

    def _editor(self) -> Editor | None:
        """The editor, if there is one and the current frame can still be kept from the receiver."""
        injector = self.injector
        if injector is None or not self.editable() or not self.opened:
            return None
        return injector.editor

    def _note(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        self._ring.add(stream_id, kind, flags, length, self._origin, self.now)
        if length > self._receiver.largest_frame:
            self._violation(f"it sent a frame of {length} bytes where {self._receiver.largest_frame} were allowed")

    def _carried_a_call(self) -> None:
        self._floods.idle_frames = 0
        self._link.last_call_at = self.now

    def _violation(self, what: str) -> None:
        self._calls.violation(self._sender, what)
