"""One level of a small protobuf message, looked up by field number."""

from __future__ import annotations

from h2scope.wire.protobuf import BYTES, Fields, signed
from h2scope.wire.text import wire_text

# Far above any message that is read in full, and low enough that a message of tiny fields cannot hold up the proxy.
MOST_FIELDS = 256


class Message:
    """An absent field has protobuf's default. Nothing is copied until it is asked for."""

    def __init__(self, data: bytes, start: int = 0, end: int = -1) -> None:
        self._data = data
        self._numbers: dict[int, int] = {}
        self._spans: dict[int, list[tuple[int, int]]] = {}
        fields = Fields(data, start, end)
        for _ in range(MOST_FIELDS):
            if not fields.next():
                break
            if fields.kind == BYTES:
                self._spans.setdefault(fields.number, []).append((fields.start, fields.stop))
            else:
                self._numbers[fields.number] = fields.value
        self.intact = fields.intact and fields.stop >= fields.end

    def has(self, number: int) -> bool:
        return number in self._spans or number in self._numbers

    def unsigned(self, number: int) -> int:
        return self._numbers.get(number, 0)

    def signed(self, number: int) -> int:
        return signed(self.unsigned(number))

    def content(self, number: int) -> bytes:
        start, stop = self._spans.get(number, [(0, 0)])[-1]
        return self._data[start:stop]

    def texts(self, number: int) -> list[str]:
        return [wire_text(self._data[start:stop]) for start, stop in self._spans.get(number, [])]

    def text(self, number: int) -> str:
        return "".join(self.texts(number)[-1:])

    def messages(self, number: int) -> list[Message]:
        return [Message(self._data, start, stop) for start, stop in self._spans.get(number, [])]

    def message(self, number: int) -> Message:
        return Message(self._data, *self._spans.get(number, [(0, 0)])[-1])
