"""The key that a request is about, and the part of it that may be shown."""

from __future__ import annotations

from typing import Final

from h2scope.wire.protobuf import BYTES, Fields
from h2scope.wire.shapes import Shape
from h2scope.wire.text import wire_text

# How far into a request its first key is looked for.
KEY_BYTES: Final = 1024
_LONGEST_PREFIX: Final = 200
_DEEPEST: Final = 3
_SLASH: Final = 0x2F


class KeyFinder:
    """Finds the first key in one kind of message, of which it may be given only the start."""

    def __init__(self, shape: Shape, depth: int = _DEEPEST) -> None:
        self._keys = [field.number for field in shape.fields.values() if field.kind == "key"]
        self._inner: dict[int, KeyFinder] = {}
        for field in shape.fields.values():
            if depth and isinstance(field.kind, Shape) and field.kind.has_keys():
                self._inner[field.number] = KeyFinder(field.kind, depth - 1)

    def find(self, data: bytes, start: int, end: int) -> bytes | None:
        cursor = Fields(data, start, end)
        while cursor.next():
            if cursor.kind != BYTES:
                continue
            if cursor.number in self._keys:
                return cursor.content()
            inner = self._inner.get(cursor.number)
            key = None if inner is None else inner.find(data, cursor.start, cursor.stop)
            if key is not None:
                return key
        return None


def key_prefix(key: bytes, depth: int) -> str:
    """Its first segments, each with its slash. What follows the last slash is the key's own name, and is left out."""
    stop = 0
    for at in range(len(key) if depth > 0 else 0):
        if key[at] == _SLASH:
            stop = at + 1
            depth -= 1 if at > 0 else 0
            if depth == 0:
                break
    return wire_text(key[:stop], _LONGEST_PREFIX)
