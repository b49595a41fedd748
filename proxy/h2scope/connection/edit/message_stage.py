"""Cuts a lane's DATA into gRPC messages, so that rules can count, read and edit them.

A frame that no rule changed is put together again and leaves as the bytes it came as.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol

from h2scope.connection.edit.cutter import MessageCutter
from h2scope.connection.edit.items import ITEM_OVERHEAD, Data, Item, Step
from h2scope.rules.faults.base import Sieve

# For this many of a message's bytes, the rules are asked after each frame whether they still need it held.
_TELLING_START = 1024


@dataclass
class Fate:
    """What becomes of one message."""

    # Plain and without its prefix, if it was read.
    message: bytes = b""
    before: list[Step] = field(default_factory=list)
    rewritten: bool = False
    replacement: bytes | None = None
    # How many of its bytes pass, prefix included; None for all.
    keep: int | None = None
    after: list[Step] = field(default_factory=list)
    sieve: Sieve | None = None


class MessageJudge(Protocol):
    def must_read(self) -> bool: ...

    def must_hold(self, start: bytes) -> bool:
        """Whether a rule could still fire on a message that begins so."""

    def judge(self, message: bytes | None, passed: bool = False) -> Fate:
        """The message has its prefix, and is None if no rule must read it. One that has `passed` is beyond harm."""


@dataclass(slots=True)
class _Piece:
    payload: bytes
    source: Data | None


class MessageStage:
    """A message that is larger than `most_bytes` is judged by its start."""

    def __init__(self, cutter: MessageCutter, most_bytes: int, rules: MessageJudge) -> None:
        self._most_bytes = most_bytes
        self._rules = rules
        # It can start in the middle of a message, which then just passes.
        self._cutter = cutter
        self._fate = Fate()
        self._gathering: list[_Piece] | None = None
        self._gathered_bytes = 0
        # No rule can fire on the message that is being gathered, so it passes as it comes and only a copy is read.
        self._passing = False
        self._decided: list[_Piece | Step] = []
        self.held_bytes = 0
        self.copied_bytes = 0

    def feed(self, frame: Data) -> list[Item]:
        """The items that can be queued now."""
        for payload, first, last in self._cutter.cut(frame.payload):
            if first and self._rules.must_read():
                self._gathering, self._gathered_bytes, self._passing = [], 0, False
            elif first:
                self._decide(self._rules.judge(None))
            if self._gathering is None:
                self._pass(_Piece(payload, frame), last)
                continue
            self._gather(self._gathering, _Piece(payload, frame), last)
        if not frame.end:
            return self._commit()
        items = self.flush()
        if not (items and items[-1] is frame):
            items.append(Data(b"", end=True))
        return items

    def flush(self) -> list[Item]:
        """The stream is ending, so a message that is incomplete passes as it is."""
        self._decided += [*self._held(), *self._fate.after]
        self._gathering, self._fate = None, Fate()
        return self._commit()

    def _held(self) -> list[_Piece]:
        return [] if self._passing or self._gathering is None else self._gathering

    def _gather(self, pieces: list[_Piece], piece: _Piece, last: bool) -> None:
        at_start = self._gathered_bytes < _TELLING_START
        pieces.append(piece)
        self._gathered_bytes += len(piece.payload)
        if self._passing:
            self._decided.append(piece)
        if last or max(self._gathered_bytes, len(pieces) * ITEM_OVERHEAD // 8) > self._most_bytes:
            self._read(_joined(pieces), last)
        elif at_start and not self._passing and not self._rules.must_hold(_joined(pieces)):
            self._passing = True
            self._decided += pieces

    def _read(self, message: bytes, whole: bool) -> None:
        pieces, self._gathering = self._held(), None
        fate = self._rules.judge(message, self._passing)
        self._decide(fate)
        if fate.replacement is not None:
            pieces = [_Piece(fate.replacement, None)]
        for piece in pieces:
            self._pass(piece, whole and piece is pieces[-1])

    def _decide(self, fate: Fate) -> None:
        self._decided += fate.before
        self._fate = fate

    def _pass(self, piece: _Piece, last: bool) -> None:
        fate = self._fate
        if fate.keep is None:
            self._decided.append(piece)
        elif fate.keep:
            self._decided.append(_Piece(piece.payload[: fate.keep], piece.source))
            fate.keep = max(0, fate.keep - len(piece.payload))
        if last or fate.keep == 0:
            self._decided += fate.after
            fate.after = []
        if last:
            self._fate = Fate()

    def _commit(self) -> list[Item]:
        # The pieces of the frame in which the gathered message begins wait for it, so that the frame can stay whole.
        ready, held = len(self._decided), self._held()
        while held and ready and _source(self._decided[ready - 1]) is held[0].source:
            ready -= 1
        decided, self._decided = self._decided[:ready], self._decided[ready:]
        waiting = sum(len(piece.payload) for piece in self._decided if isinstance(piece, _Piece))
        self.held_bytes = waiting + (self._gathered_bytes if held else 0)
        self.copied_bytes = self._gathered_bytes if self._gathering and not held else 0

        items: list[Item] = []
        for _, group in groupby(decided, key=lambda entry: id(_source(entry) or entry)):
            entries = list(group)
            payload = b"".join(entry.payload for entry in entries if isinstance(entry, _Piece))
            source = _source(entries[0])
            if isinstance(entries[0], Step):
                items.append(entries[0])
            elif source is not None and len(payload) == len(source.payload):
                items.append(source)
            elif payload:
                items.append(Data(payload))
        # Whatever a rule does after the last message comes before the end of the stream.
        for index, item in enumerate(items[:-1]):
            if isinstance(item, Data) and item.end:
                items[index] = Data(item.payload)
        return items


def _joined(pieces: list[_Piece]) -> bytes:
    return b"".join(piece.payload for piece in pieces)


def _source(entry: _Piece | Step) -> Data | None:
    return entry.source if isinstance(entry, _Piece) else None
