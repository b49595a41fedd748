"""Requests and answers, apart from how they travel."""

from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec

from h2scope.wire.text import printable

JSON = "application/json"
to_json = msgspec.json.encode


@dataclass
class Request:
    method: str
    # Still percent-encoded, so that a slash in a rule's name is not one of the path's.
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes = b""

    def count(self, name: str, default: int) -> int:
        return whole_number(self.query[name], name) if name in self.query else default

    def listener(self, known: Collection[str]) -> str | None:
        name = self.query.get("listener")
        if name is not None and name not in known:
            raise Refused(400, f"no listener is named {name[:80]!r}; there are {', '.join(known)}")
        return name

    def ids(self, name: str) -> frozenset[int]:
        return frozenset(whole_number(text, name) for text in self.query.get(name, "").split(",") if text)


@dataclass
class Answer:
    """A large body is an iterator of cheap steps, taken a few at a time. An endless one is async."""

    body: bytes | Iterator[bytes] | AsyncGenerator[bytes, None]
    content_type: str = JSON
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def endless(self) -> bool:
        return isinstance(self.body, AsyncGenerator)


class Refused(Exception):
    def __init__(self, status: int, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.answer = Answer(to_json({"error": printable(reason)}) + b"\n", JSON, status, headers or {})


def whole_number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise Refused(400, f"{name} must be a whole number, not {text[:40]!r}")
    return int(text)


def json_answer(value: object) -> Answer:
    return Answer(to_json(value) + b"\n")


def object_with_list(fields: Mapping[str, object], name: str, items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """A JSON object in pieces: `fields`, and then the list `name`."""
    yield to_json({**fields, name: []})[:-2]
    yield from list_items(items)
    yield b"]}"


def list_items(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """An item is given as its own pieces. One whose pieces are all empty is left out."""
    comma = b""
    for item in items:
        ahead = comma
        for piece in item:
            if piece:
                piece, ahead, comma = ahead + piece, b"", b","
            yield piece
