"""Events from a log, however it was collected: by kubectl, Docker, a container runtime, journalctl or jq."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from h2scope import events
from h2scope.events import Event
from h2scope.explain.sources import Source
from h2scope.state.units import LATEST_TIME

LONGEST_LINE = 1 << 20

_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
# `kubectl logs --prefix` and `docker compose logs` say which container wrote a line.
_CONTAINER = re.compile(rb"\[(pod/[^\] ]{1,320})\] |([\w.-]{1,128}) +\| ")
# Marks a last line that has no line end. The slow path takes it off again.
_NO_LINE_END = b"\0"
_FILLERS = (b"", b"[", b"]")
_BAD_JSON = (ValueError, RecursionError, msgspec.DecodeError)


@dataclass
class LogStats:
    events: int = 0
    # Lines that hold no event, and how many of those began like one.
    unreadable: int = 0
    broken: int = 0
    first_unreadable_line: int | None = None
    # Events of a kind or a format that this release does not know.
    unknown: int = 0
    last_line_cut: bool = False
    # Why the end of the file could not be reached.
    damage: str | None = None


class Entry(msgspec.Struct, gc=False):
    event: Event
    # Its time in Unix seconds.
    at: float
    # The container named by the line's prefix, if any.
    container: bytes = b""


class _Envelope(msgspec.Struct):
    """Enough of a JSON object to tell what it is."""

    event: str | None = None
    v: int = 0
    # Where Docker, Fluent Bit and journalctl put the line that they wrap.
    log: str | None = None
    MESSAGE: str | None = None


def read_events(source: str, stats: LogStats | None = None) -> Iterator[Event]:
    """The events of a file, or of standard input for `-`. Raises `ConfigError` at once if it cannot be opened."""
    return (entry.event for entry in read_entries(Source(source), stats or LogStats()))


def read_entries(source: Source, stats: LogStats) -> Iterator[Entry]:
    reader = _LineReader(stats)
    with closing(source):
        first = 1
        for text, lines in _batches(_as_utf8(source)):
            for number, line in () if reader.skips(text, lines, first) else enumerate(lines, first):
                try:
                    entry = _entry(line)
                except _BAD_JSON:
                    yield from reader.unusual(line, number)
                else:
                    stats.events += 1
                    yield entry
            first += len(lines)
        reader.finish()
        stats.damage = source.damage


def unix_time(text: str) -> float:
    """Raises `ValueError`."""
    moment = datetime.fromisoformat(text)
    at = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if not 0 <= at < LATEST_TIME:
        raise ValueError("the time is out of range")
    return at


def _entry(line: bytes, container: bytes = b"") -> Entry:
    event = events.decode(line)
    return Entry(event, unix_time(event.time), container)


def _as_utf8(source: Source) -> Iterator[bytes]:
    head = source.head
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(head) >= 4 and head[1] == head[3] == 0 and head[0]:
        encoding = "utf-16-le"
    elif len(head) >= 4 and head[0] == head[2] == 0 and head[1]:
        encoding = "utf-16-be"
    else:
        return source.chunks
    return (text.encode() for text in codecs.iterdecode(source.chunks, encoding, "replace"))


def _batches(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each chunk's text and its whole lines. Only the start of a line that is too long is kept."""
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        # `split` is several times faster. A last CR waits, since the next chunk may begin with its LF.
        if b"\r" in text:
            lines = text.splitlines(keepends=True)
            rest = b"" if text.endswith(b"\n") else lines.pop()
        else:
            lines = text.split(b"\n")
            rest = lines.pop()
        rest = rest[:LONGEST_LINE]
        yield text, lines
    if rest:
        yield rest, [rest + (b"" if rest.endswith(b"\r") else _NO_LINE_END)]


class _LineReader:
    """The slow path, for a line that is not simply one event."""

    def __init__(self, stats: LogStats) -> None:
        self._stats = stats
        self._number = 0
        self._whole_line = True
        # The pieces so far of an event that a container runtime split, or that jq spread over many lines.
        self._pieces = bytearray()
        self._indent: bytes | None = None

    def skips(self, text: bytes, lines: list[bytes], first: int) -> bool:
        """Count the lines in one go if none can be part of an event. A small gzip file can hold a billion of them."""
        if self._pieces or b"{" in text or b'"event"' in text:
            return False
        counts = Counter(lines)
        junk = [line for line in counts if _cleaned(line).strip() not in _FILLERS]
        if junk:
            self._stats.unreadable += sum(counts[line] for line in junk)
            self._stats.first_unreadable_line = self._stats.first_unreadable_line or first + lines.index(junk[0])
        return True

    def unusual(self, line: bytes, number: int) -> Iterator[Entry]:
        self._number, self._whole_line = number, not line.endswith(_NO_LINE_END)
        line = _cleaned(line)
        bare = line.strip()
        if self._indent is not None or bare == b"{":
            yield from self._indented(line)
        elif bare not in _FILLERS:
            named = _CONTAINER.match(line)
            container = (named[1] or named[2]) if named else b""
            text = self._unwrapped(line)
            if text is not None:
                yield from self._objects(text, container)

    def finish(self) -> None:
        self._stats.last_line_cut |= bool(self._pieces)

    def _indented(self, line: bytes) -> Iterator[Entry]:
        if self._indent is None:
            self._indent = line[: line.index(b"{")]
        self._pieces += line
        if line.rstrip(b", \t") == self._indent + b"}" or len(self._pieces) > LONGEST_LINE:
            self._indent = None
            yield from self._objects(self._take_pieces(), b"")

    def _unwrapped(self, line: bytes) -> bytes | None:
        """The line as the proxy wrote it, or None if more of it is to come."""
        fields = line.split(b" ", 3)
        if len(fields) == 4 and fields[1] in (b"stdout", b"stderr") and fields[2] in (b"P", b"F"):
            text, partial = fields[3], fields[2] == b"P"
        elif line.startswith(b"{") and (wrapped := _envelope(line)) and (inner := wrapped.log or wrapped.MESSAGE):
            text = inner.encode()
            partial = wrapped.log is not None and not text.endswith(b"\n") and len(text) >= 16_384
        else:
            return line
        self._pieces += text
        return None if partial and len(self._pieces) <= LONGEST_LINE else self._take_pieces()

    def _take_pieces(self) -> bytes:
        text = bytes(self._pieces)
        self._pieces.clear()
        return text

    def _objects(self, text: bytes, container: bytes) -> Iterator[Entry]:
        if not text.isascii():
            text = text.decode(errors="replace").encode()
        if text.startswith(b"[{"):
            try:
                objects = [bytes(raw) for raw in msgspec.json.decode(text, type=list[msgspec.Raw])]
            except _BAD_JSON:
                objects = [text]
        else:
            objects = [text[max(text.find(b"{"), 0) :].rstrip(b", \t\r\n\0\x1a")]
        for candidate in objects:
            if entry := self._event(candidate, container):
                self._stats.events += 1
                yield entry

    def _event(self, text: bytes, container: bytes) -> Entry | None:
        try:
            return _entry(text, container)
        except _BAD_JSON:
            pass
        stats = self._stats
        envelope = _envelope(text)
        if envelope and envelope.event and envelope.v and _is_newer(envelope.event, envelope.v):
            stats.unknown += 1
            return None
        stats.unreadable += 1
        stats.first_unreadable_line = stats.first_unreadable_line or self._number
        if not self._whole_line and envelope is None and text.startswith(b"{"):
            stats.last_line_cut = True
        elif b'"event"' in text or (envelope is None and text.startswith(b"{")):
            stats.broken += 1
        # A proxy that was killed in mid-line appends its next `ready` to that line.
        start = text.rfind(b'{"event":')
        try:
            return _entry(text[start:], container) if start > 0 else None
        except _BAD_JSON:
            return None


def _cleaned(line: bytes) -> bytes:
    if b"\x1b" in line:
        line = _COLOUR.sub(b"", line)
    return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n" + _NO_LINE_END)


def _envelope(text: bytes) -> _Envelope | None:
    try:
        return msgspec.json.decode(text, type=_Envelope)
    except _BAD_JSON:
        return None


def _is_newer(kind: str, version: int) -> bool:
    return kind not in events.EVENT_TYPES or version > events.FORMAT_VERSION
