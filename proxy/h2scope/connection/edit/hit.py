"""The `Target` that a fault is given: each thing that it can do, with the tidying that it needs on the other side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Literal

from h2scope.connection.edit.controls import Controls
from h2scope.connection.edit.editor import Editor
from h2scope.connection.edit.holds import Holds, Pieces
from h2scope.connection.edit.items import Block, Data, Item, Step
from h2scope.connection.edit.message_stage import Fate
from h2scope.connection.edit.shaper import Cut, Latency
from h2scope.events import Side
from h2scope.rules.armed import ArmedRule
from h2scope.rules.faults.base import Sieve
from h2scope.rules.forms import Directions
from h2scope.state.observations import SentGoaway
from h2scope.state.stream import Stream
from h2scope.wire import codes, frames, grpc
from h2scope.wire.headers import Field, Head
from h2scope.wire.text import wire_text

_GRPC_RESPONSE: list[Field] = [(b":status", b"200", False), (b"content-type", b"application/grpc", False)]


@dataclass
class Hit:
    controls: Controls
    armed: ArmedRule
    stream: Stream | None
    whole_connection: bool
    toward: Side | None
    in_lane: bool
    # When a pause that it begins is over.
    until: float
    fate: Fate

    def __post_init__(self) -> None:
        self.moment, self.may_have_run = self.armed.moment, self.armed.rule.may_have_run
        self.stream_id = self.stream.id if self.stream else 0
        self.message = self.fate.message
        # Kept, since what it leaves for later can outlast the connection's editor.
        self._own_editor = self.controls.editor

    def reset(self, code: int, to: Side) -> None:
        self._send_reset(self._stream, code, to, tidying=False)
        if to == "upstream":
            code = codes.CANCEL
            self._send_reset(self._stream, code, "client", tidying=True)
        self._editor.down.receipts.reset(self.stream_id, "proxy", code, self.armed.name)
        if to == "client":
            self._cancel_upstream(self._stream)

    def finish(self, trailers: list[Field]) -> None:
        """End the response once the message under way is whole; without trailers if there are none."""
        self._answer(_GRPC_RESPONSE, b"", trailers, self.in_lane and self.toward == "client")

    def serve(self, status: int, headers: list[Field], body: bytes) -> None:
        if self.controls.http1 is not None:
            self.controls.http1.answer(self._stream, status, headers, body, self.armed.name, self.controls.clock())
        elif self._own_editor is not None:
            head = [(b":status", b"%d" % status, False), *headers]
            self._answer(head, body, [], self.in_lane and self.toward == "client")

    def pause(self, to: Directions) -> None:
        for holds in self._holds(to):
            holds.pause(self.armed, self.until)

    def lag(self, to: Directions, seconds: Callable[[Random], float]) -> None:
        for side in _sides(to):
            self.controls.gates[side].shape().latency = Latency(self.armed, partial(seconds, self.armed.random))

    def slow(self, to: Directions, rate: int) -> None:
        for holds in self._holds(to):
            holds.slow(self.armed, rate, self.controls.clock())

    def cut_up(self, to: Directions, size: int, padding: int) -> None:
        every_frame = self.whole_connection and self._own_editor is not None
        for holder in map(self._editor.toward, _sides(to)) if every_frame else self._holds(to):
            holder.pieces = Pieces(self.armed, size, padding)

    def keep(self, size: int) -> None:
        self.fate.keep = size

    def rewrite(self) -> None:
        self.fate.rewritten = True

    def replace(self, *messages: bytes) -> None:
        self.fate.replacement = b"".join(map(grpc.message, messages))
        self.fate.keep = len(self.fate.replacement)

    def sift(self, sieve: Sieve) -> None:
        self.fate.sieve = sieve

    def ping(self, to: Side, then: Callable[[], None] | None = None) -> None:
        self._editor.pings_sent += 1
        out, payload = self._editor.toward(to), b"h2s" + self._editor.pings_sent.to_bytes(5, "big")
        out.pings[payload] = then
        out.inject(frames.frame(frames.PING, 0, 0, payload))

    def settings(self, to: Side, values: dict[int, int]) -> None:
        out = self._editor.toward(to)
        out.forced_settings |= {key: (value, self.armed) for key, value in values.items()}
        out.when_open(partial(self._editor.send_settings, out, values))

    def goaway(self, to: Side, code: int, debug: bytes, last_stream: int) -> None:
        """Only the frame. `drain` also acts on it."""
        last_stream = self._send_goaway(to, code, debug, last_stream)
        if to == "upstream":
            self._editor.upstream_goaway_limit = last_stream

    def drain(self, code: int, debug: bytes, last_stream: int, then_close: bool) -> None:
        editor, streams = self._editor, list(self.controls.link.streams.values())
        editor.drain_limit = self._send_goaway("client", code, debug, last_stream)
        for stream in streams:
            if stream.id > editor.drain_limit:
                self._cancel_upstream(stream)
                editor.down.mute(stream.id)
        editor.close_when_drained = then_close

    def refuse_if_withheld(self) -> None:
        """Later calls may have been passed on meanwhile, and then no last stream id can refuse this one."""
        if self.stream_id in self._editor.up.muted and self.controls.is_open(self.stream_id):
            self.reset(codes.REFUSED_STREAM, "client")

    def last_forwarded(self, still_open: bool = False) -> int:
        running = (stream_id for stream_id in self.controls.link.streams if stream_id not in self._editor.up.muted)
        return max(running, default=0) if still_open else self._editor.last_forwarded

    def prepend(self, data: bytes) -> None:
        self.controls.prepended += data
        self.controls.gates["upstream"].push(data, self.controls.clock())
        self.controls.note_prepended()

    def close(self, how: Literal["fin", "reset"], after_bytes: int = 0, to: Side = "client") -> None:
        if not after_bytes:
            self.controls.close(how)
        elif (shaper := self.controls.gates[to].shape()).cut is None:
            shaper.cut = Cut(self.armed, after_bytes, how)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self.controls.later(self.controls.clock() + seconds, action)

    @property
    def _editor(self) -> Editor:
        assert self._own_editor is not None, "the fault must say that it needs h2"
        return self._own_editor

    @property
    def _stream(self) -> Stream:
        assert self.stream is not None, "the fault must say that its subject is a stream"
        return self.stream

    def _holds(self, to: Directions) -> Iterator[Holds]:
        for side in _sides(to):
            if self.whole_connection or self._own_editor is None:
                yield self.controls.gates[side].shape().holds
            elif self.stream_id not in (out := self._editor.toward(side)).muted and not (
                self._stream.request.ended and side == "upstream"
            ):
                yield out.lane(self._stream).holds

    def _answer(self, head: list[Field], body: bytes, trailers: list[Field], at_once: bool) -> None:
        """`at_once`: the rule chose this place in the response, so nothing waits for a message to end."""
        down, stream, rule = self._editor.down, self._stream, self.armed.name
        lane = down.lane(stream)
        if lane.rest_of_message() and not at_once:
            lane.after_message = partial(self._answer, head, body, trailers, True)
            return
        self._cancel_upstream(stream)
        down.mute(stream.id)
        down.stop_using_table()
        lane = down.lane(stream)
        lane.sender_done = True
        if down.receipts.has_begun(stream):
            head, body = [], b""
        items: list[Item] = [Block(Head(head + trailers), bool(trailers), None, rule)] if head or trailers else []
        items += [] if trailers else [Data(body, True, None, rule)]
        for item in (*items, Step(action=self._answered)):
            down.enqueue(lane, item)
        down.pump(lane)

    def _answered(self) -> None:
        self._editor.down.forget(self.stream_id)
        if not self._stream.request.ended:  # most requests end within the same read
            self._editor.afterwards.append(self._stop_the_request)

    def _stop_the_request(self) -> None:
        """As a real server does, tell a client that is still sending that it can stop."""
        if self._editor.down.receipts.is_live(self._stream):
            self._send_reset(self._stream, codes.NO_ERROR, "client", tidying=True)
            self._editor.down.receipts.reset(self.stream_id, "proxy", codes.NO_ERROR, self.armed.name)

    def _send_goaway(self, to: Side, code: int, debug: bytes, last_stream: int) -> int:
        editor, now = self._editor, self.controls.clock()
        out = editor.toward(to)
        if out.sender.goaway is not None:
            last_stream = min(last_stream, out.sender.goaway.last_stream)
        limit = editor.drain_limit if to == "client" else editor.upstream_goaway_limit
        last_stream = last_stream if limit is None else min(last_stream, limit)
        out.inject(frames.goaway(last_stream, code, debug))
        sent = SentGoaway(now, code, last_stream, wire_text(debug), len(editor.link.streams), self.armed.name)
        editor.calls.goaway(out.sender.side, sent, now)
        return last_stream

    def _cancel_upstream(self, stream: Stream) -> None:
        editor = self._editor
        lane = editor.down.lanes.get(stream.id)
        closed_there = stream.id in editor.up.muted or (lane is not None and lane.sender_done and stream.request.ended)
        if not closed_there and stream.id <= editor.last_forwarded:
            self._send_reset(stream, codes.CANCEL, "upstream", tidying=True)
        editor.up.mute(stream.id)
        if not editor.down.receipts.is_live(stream):
            editor.down.mute(stream.id)

    def _send_reset(self, stream: Stream, code: int, to: Side, tidying: bool) -> None:
        out = self._editor.toward(to)
        if to == "upstream" and stream.id in out.muted:
            return
        out.inject(frames.rst_stream(stream.id, code))
        self._editor.calls.report_reset(stream.id, "proxy", code, self.controls.clock(), self.armed.name, to, tidying)
        if to == "upstream" or tidying:
            out.mute(stream.id)


def _sides(to: Directions) -> tuple[Side, ...]:
    return ("client", "upstream") if to == "both" else (to,)
