"""Reads and rewrites protobuf messages by field name, for the rules' `key`, `fields` and `set`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from h2scope.wire.protobuf import BYTES, VARINT, Fields, bytes_field, signed, varint_field

# People may write an `id` or a `signed_id` in hexadecimal. A `key` is bytes that a rule's `key` matches.
Scalar = Literal["int", "uint", "id", "signed_id", "bool", "bytes", "key"]
# A message can hold one of its own kind.
_DEEPEST = 16
_FIELDS_WEIGHED = 32
_HEX_ID = re.compile(r"[0-9a-f]{16}|[0-9]*[a-f][0-9a-f]*")


@dataclass(frozen=True)
class Field:
    """`kind` is a scalar, a message, or the names of an enum's values."""

    number: int
    kind: Scalar | Shape | tuple[str, ...]
    repeated: bool = False

    @property
    def wire_kind(self) -> int:
        return BYTES if isinstance(self.kind, Shape) or self.kind in ("bytes", "key") else VARINT


class Shape:
    """One kind of message. Field paths are dotted, and a message that is read may be only the start of one."""

    def __init__(self, **fields: Field) -> None:
        self.fields = fields

    def parse_value(self, path: str, text: str) -> object:
        """Raises `ValueError`, in words for the rule's author."""
        kind = self._resolve(path)[-1].kind
        if isinstance(kind, Shape):
            inner = ", ".join(f"{path}.{name}" for name in kind.fields)
            raise ValueError(f"`{path}` is a message; name one of its fields: {inner}")
        if isinstance(kind, tuple):
            if text.upper() not in kind:
                raise ValueError(f"`{path}` is one of {', '.join(kind)}, not {text!r}")
            return kind.index(text.upper())
        if kind == "bool":
            if text.lower() not in ("true", "false"):
                raise ValueError(f"`{path}` is true or false, not {text!r}")
            return text.lower() == "true"
        return text.encode() if kind in ("bytes", "key") else _parse_number(path, text, kind)

    def has_keys(self) -> bool:
        return any(field.kind == "key" for shape in self._reachable() for field in shape.fields.values())

    def keys(self, message: bytes) -> list[bytes]:
        return list(self._keys(Fields(message), _DEEPEST))

    def accounts_for(self, message: bytes, is_whole: bool) -> int | None:
        """How many fields of this message, at any depth, it explains. None if the message is not of this kind."""
        return self._accounts_for(Fields(message), is_whole, _DEEPEST)

    def only_key(self, start: bytes) -> bytes | None:
        """The key of a message that can have no other, such as a Put, if `start` has all of it."""
        holders = [
            field
            for field in self.fields.values()
            if field.kind == "key" or (isinstance(field.kind, Shape) and field.kind.has_keys())
        ]
        cursor = Fields(start)
        while len(holders) == 1 and holders[0].kind == "key" and not holders[0].repeated and cursor.next():
            if cursor.number == holders[0].number and cursor.kind == BYTES and cursor.intact:
                return cursor.content()
        return None

    def values(self, message: bytes, path: str) -> list[object]:
        """Several under a repeated field, and the field's default if it is absent."""
        return _values(Fields(message), self._resolve(path))

    def rewrite(self, message: bytes, values: Mapping[str, object]) -> bytes:
        """The message with these fields set and all others kept. Raises `ValueError` if it is malformed."""
        for path, value in values.items():
            message = _rewritten(message, self._resolve(path), value)
        return message

    def _resolve(self, path: str) -> list[Field]:
        found: list[Field] = []
        names = path.split(".")
        for depth, name in enumerate(names):
            shape = found[-1].kind if found else self
            parent = f"`{'.'.join(names[:depth])}`" if depth else "the message"
            if not isinstance(shape, Shape):
                raise ValueError(f"{parent} has no fields of its own")
            if name not in shape.fields:
                by_lower_case = {known.lower(): known for known in shape.fields}
                close = get_close_matches(name.lower(), by_lower_case, 1)
                guess = f"did you mean `{by_lower_case[close[0]]}`? " if close else ""
                raise ValueError(f"{parent} has no field `{name}`; {guess}it has: {', '.join(shape.fields) or 'none'}")
            found.append(shape.fields[name])
        return found

    def _reachable(self) -> list[Shape]:
        shapes = [self]
        for shape in shapes:
            inner = {field.kind for field in shape.fields.values() if isinstance(field.kind, Shape)}
            shapes += inner.difference(shapes)
        return shapes

    def _accounts_for(self, cursor: Fields, is_whole: bool, depth: int) -> int | None:
        fields = {field.number: field for field in self.fields.values()}
        met: list[int] = []
        count = 0
        while len(met) < _FIELDS_WEIGHED and cursor.next():
            field = fields.get(cursor.number)
            if field is None or cursor.kind != field.wire_kind or (cursor.number in met and not field.repeated):
                return None
            met.append(cursor.number)
            inner: int | None = 0
            if isinstance(field.kind, Shape):
                inner = field.kind._accounts_for(cursor.nested(), cursor.intact, depth - 1) if depth else 0
            elif field.kind == "bool" or isinstance(field.kind, tuple):
                inner = 0 if cursor.value < (2 if field.kind == "bool" else len(field.kind)) else None
            if inner is None:
                return None
            count += 1 + inner
        return count if cursor.intact or not is_whole else None

    def _keys(self, cursor: Fields, depth: int) -> Iterator[bytes]:
        kinds = {field.number: field.kind for field in self.fields.values()}
        while cursor.next():
            kind = kinds.get(cursor.number) if cursor.kind == BYTES else None
            if kind == "key":
                yield cursor.content()
            elif isinstance(kind, Shape) and depth:
                yield from kind._keys(cursor.nested(), depth - 1)


# By method: its request and its response.
Shapes = Mapping[str, tuple[Shape, Shape]]


def _parse_number(path: str, text: str, kind: str) -> int:
    is_hex = kind in ("id", "signed_id") and _HEX_ID.fullmatch(text.lower())
    try:
        number = int(text, 16 if is_hex else 0)
    except ValueError:
        raise ValueError(f"`{path}` is a whole number, not {text!r}") from None
    low = 0 if kind in ("id", "uint") else -(1 << 63)
    if not low <= number < low + (1 << 64):
        raise ValueError(f"`{path}` is from {low} to {low + (1 << 64) - 1}, not {text}")
    return number


def _values(cursor: Fields, path: list[Field]) -> list[object]:
    field, rest = path[0], path[1:]
    found: list[object] = []
    while cursor.next():
        if cursor.number == field.number and cursor.kind == field.wire_kind:
            found += _values(cursor.nested(), rest) if rest else [_decoded(field, cursor)]
    if found or rest or field.repeated:
        return found
    return [b"" if field.wire_kind == BYTES else 0]


def _decoded(field: Field, cursor: Fields) -> object:
    if field.wire_kind == BYTES:
        return cursor.content()
    if field.kind == "bool":
        return bool(cursor.value)
    return signed(cursor.value) if field.kind in ("int", "signed_id") else cursor.value


def _rewritten(message: bytes, path: list[Field], value: object) -> bytes:
    """A message on the path that is absent stays so: setting a field must not change which of a `oneof` is sent."""
    field, rest = path[0], path[1:]
    before: list[bytes] = []
    after: list[bytes] = []
    cursor = Fields(message)
    while cursor.next():
        encoded = message[cursor.tag_at : cursor.stop]
        if cursor.number == field.number:
            if not rest:
                continue
            if cursor.kind == BYTES:
                encoded = bytes_field(field.number, _rewritten(cursor.content(), rest, value))
        (after if after or cursor.number > field.number else before).append(encoded)
    if not cursor.intact:
        raise ValueError("the message is not valid protobuf")
    if not rest:
        assert isinstance(value, int | bytes)
        before.append(varint_field(field.number, value) if isinstance(value, int) else bytes_field(field.number, value))
    return b"".join(before + after)
