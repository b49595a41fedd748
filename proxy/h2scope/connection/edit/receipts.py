"""Tells `Calls` of a part of a response only once its bytes have left for the client.

A fault on the whole connection acts on bytes that the editor has already written: it holds them in the gate, or shuts
the gate on them. What never gets out is never told, so a call's record shows only what the client got.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from h2scope.connection.calls import Calls
from h2scope.connection.edit.cutter import MessageCutter
from h2scope.connection.gate import Gate
from h2scope.events import Sender
from h2scope.state.stream import Stream
from h2scope.wire.headers import Head


@dataclass(slots=True)
class _Receipt:
    payload: bytes = b""
    begins: bool = False
    ends: bool = False
    resets: bool = False


class Receipts:
    """Of one direction. What the client sends is told at once, since it is what the client did."""

    def __init__(self, calls: Calls, gate: Gate, from_client: bool, clock: Callable[[], float]) -> None:
        self._calls = calls
        self._gate = gate
        self._from_client = from_client
        self._clock = clock
        # By stream: what has been written, and has not left the gate.
        self._awaited: dict[int, deque[_Receipt]] = {}

    def headers(self, stream: Stream, head: Head, ends: bool, rule: str | None) -> None:
        receipt = _Receipt(begins=not 100 <= head.http_status < 200, ends=ends)
        self._tell(
            stream.id, receipt, lambda now: self._calls.headers(stream, self._from_client, head, ends, now, rule)
        )

    def body(self, stream: Stream, payload: bytes) -> None:
        tell = partial(self._calls.body, stream, self._from_client, payload, 0, len(payload))
        self._tell(stream.id, _Receipt(payload), tell)

    def end(self, stream: Stream, rule: str | None) -> None:
        self._tell(
            stream.id, _Receipt(ends=True), lambda now: self._calls.end_half(stream, self._from_client, now, rule)
        )

    def reset(self, stream_id: int, by: Sender, code: int, rule: str | None) -> None:
        self._tell(stream_id, _Receipt(resets=True), lambda now: self._calls.reset(stream_id, by, code, now, rule))

    def has_begun(self, stream: Stream) -> bool:
        """This and the questions below are about what has been written, whether or not it has left."""
        half = stream.request if self._from_client else stream.response
        return half.started or any(receipt.begins for receipt in self._awaited.get(stream.id, ()))

    def has_ended(self, stream_id: int) -> bool:
        awaited = self._awaited.get(stream_id)
        return awaited is not None and (awaited[-1].ends or awaited[-1].resets)

    def is_live(self, stream: Stream) -> bool:
        """Whether either side may still send on it."""
        awaited = self._awaited.get(stream.id)
        if awaited is not None and (awaited[-1].resets or (awaited[-1].ends and stream.request.ended)):
            return False
        return self._calls.is_live(stream.id)

    def position(self, stream: Stream) -> MessageCutter:
        cutter = MessageCutter(stream.request if self._from_client else stream.response)
        for receipt in self._awaited.get(stream.id, ()):
            cutter.cut(receipt.payload)
        return cutter

    def _tell(self, stream_id: int, receipt: _Receipt, tell: Callable[[float], None]) -> None:
        if self._from_client or self._gate.is_clear():
            tell(self._clock())
            return
        awaited = self._awaited.setdefault(stream_id, deque())
        awaited.append(receipt)
        self._gate.once_passed(partial(self._passed, stream_id, tell), self._clock())

    def _passed(self, stream_id: int, tell: Callable[[float], None], now: float) -> None:
        awaited = self._awaited[stream_id]
        awaited.popleft()
        if not awaited:
            del self._awaited[stream_id]
        tell(now)
