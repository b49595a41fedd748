"""Cuts a lane's DATA into gRPC messages, so that rules can count, read and edit them.

A frame that no rule changed is put together again and leaves as the bytes it came as.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from h2scope.connection.edit.cutter import MessageCutter
from h2scope.connection.edit.items import ITEM_OVERHEAD, Data, Item, Step


@dataclass
class Fate:
    """What becomes of one message."""

    before: list[Step] = field(default_factory=list)
    rewritten: bool = False
    replacement: bytes | None = None
    # How many of its bytes pass, prefix included; None for all.
    keep: int | None = None
    after: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class _Piece:
    payload: bytes
    source: Data | None


class MessageStage:
    """`judge` gets a message with its prefix, or its first `most_bytes`; None if `must_read` said no rule needs it."""

    def __init__(
        self,
        cutter: MessageCutter,
        most_bytes: int,
        must_read: Callable[[], bool],
        judge: Callable[[bytes | None], Fate],
    ) -> None:
        self._most_bytes = most_bytes
        self._must_read = must_read
        self._judge = judge
        # It can start in the middle of a message, which then just passes.
        self._cutter = cutter
        self._fate = Fate()
        self._gathering: list[_Piece] | None = None
        self._gathered_bytes = 0
        self._decided: list[_Piece | Step] = []
        self.held_bytes = 0

    def feed(self, frame: Data) -> list[Item]:
        """The items that can be queued now."""
        for payload, first, last in self._cutter.cut(frame.payload):
            if first and self._must_read():
                self._gathering, self._gathered_bytes = [], 0
            elif first:
                self._decide(self._judge(None))
            if self._gathering is None:
                self._pass(_Piece(payload, frame), last)
                continue
            self._gathering.append(_Piece(payload, frame))
            self._gathered_bytes += len(payload)
            too_much = max(self._gathered_bytes, len(self._gathering) * ITEM_OVERHEAD // 8) > self._most_bytes
            if last or too_much:
                self._read(last)
        if not frame.end:
            return self._commit()
        items = self.flush()
        if not (items and items[-1] is frame):
            items.append(Data(b"", end=True))
        return items

    def flush(self) -> list[Item]:
        """The stream is ending, so a message that is incomplete passes as it is."""
        self._decided += [*(self._gathering or []), *self._fate.after]
        self._gathering, self._fate = None, Fate()
        return self._commit()

    def _read(self, whole: bool) -> None:
        pieces, self._gathering = self._gathering or [], None
        fate = self._judge(b"".join(piece.payload for piece in pieces))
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
        ready = len(self._decided)
        while self._gathering and ready and _source(self._decided[ready - 1]) is self._gathering[0].source:
            ready -= 1
        decided, self._decided = self._decided[:ready], self._decided[ready:]
        waiting = sum(len(piece.payload) for piece in self._decided if isinstance(piece, _Piece))
        self.held_bytes = waiting + (self._gathered_bytes if self._gathering else 0)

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


def _source(entry: _Piece | Step) -> Data | None:
    return entry.source if isinstance(entry, _Piece) else None
