"""A destination for lines that never makes the proxy wait. A daemon thread does the writing, and only it can block."""

import contextlib
import threading
from collections import deque
from time import monotonic
from typing import Final, Protocol


class Destination(Protocol):
    def write(self, data: bytes) -> int:
        """May block. Returns how many bytes it took, or raises `OSError`."""

    def before_batch(self) -> None:
        """Also called about once a second while there is nothing to write. May raise `OSError`."""

    def close(self) -> None: ...


# The ranks of lines. In a full buffer, a line takes the place of those of a lower rank.
ROUTINE: Final = 0
FAILURE: Final = 1
RESET: Final = 2
GOAWAY: Final = 3
NEWS: Final = 4


class Loss:
    """So many events, of which so many were routine."""

    def __init__(self, events: int = 0, routine: int = 0) -> None:
        self.events = events
        self.routine = routine


class _Queued:
    __slots__ = ("events", "rank", "reports", "text")

    def __init__(self, text: bytes, events: int, rank: int, reports: Loss) -> None:
        self.text = text
        self.events = events
        self.rank = rank
        # The earlier losses that it reports.
        self.reports = reports


# A line is in a list of its own. Whichever thread pops it from there has it, to write or to drop.
_Slot = list[_Queued]

_NO_LOSS: Final = Loss()
_BATCH_BYTES: Final = 64 * 1024
# Lines gather, since every wake-up of the thread takes the interpreter from the traffic. The longer they have been
# coming with no pause, the longer they may wait.
_SHORTEST_GATHER: Final = 0.002
_LONGEST_GATHER: Final = 0.05
_GATHER_SHARE: Final = 0.05
_PAUSE: Final = 0.02
_IDLE_CHECK = 1.0
# A sink is waited for as long as it writes this fast. What it writes beyond that earns it credit, in seconds.
_HEALTHY_BYTES_A_SECOND = 2 << 20
_FIRST_CREDIT = 0.05
_MOST_CREDIT = 1.0


class Sink:
    """Each counter is written by one thread only, so none needs a lock."""

    def __init__(self, name: str, target: Destination, most_bytes: int) -> None:
        self.name = name
        # Why the latest write failed; None once one has succeeded.
        self.error: str | None = None
        self._target = target
        self._most_bytes = most_bytes
        # A batch that is stuck cannot give way to graver lines, so it may take only a part of the buffer.
        self._full_batch = max(1, min(_BATCH_BYTES, most_bytes // 4))
        self._slots: deque[_Slot] = deque()
        self._by_rank: list[deque[_Slot]] = [deque() for _ in range(NEWS + 1)]
        self._bytes_in = self._bytes_out = 0
        self._events_in = self._events_out = 0
        # How much had been written when it last refused or dropped a line.
        self._refused_at = 0
        self._refused = self._failed = self._reported = self._reports_failed = _NO_LOSS
        self._credit, self._credited_bytes = _FIRST_CREDIT, 0
        self._behind_since: float | None = None
        self._mid_line = False
        self._wake = threading.Event()
        self._hurry = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name=f"h2scope-{name}", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused.events + self._failed.events

    @property
    def unreported(self) -> Loss:
        lost = _sum(_sum(self._refused, self._failed), self._reports_failed)
        return Loss(lost.events - self._reported.events, lost.routine - self._reported.routine)

    @property
    def unwritten(self) -> int:
        return self._events_in - self._events_out

    def has_unreported(self) -> bool:
        return self.dropped + self._reports_failed.events > self._reported.events

    def can_report(self) -> bool:
        """It has a loss to tell of, and has moved since. Room that was only made by dropping does not count."""
        return self.has_unreported() and self.has_room() and (self._bytes_out > self._refused_at or self.idle())

    def has_room(self) -> bool:
        return self._bytes_in - self._bytes_out < self._most_bytes

    def make_room(self, rank: int) -> bool:
        """Whether a line of this rank may be put now. The newest lines of the lowest rank are dropped for it."""
        lowest = 0
        while not self.has_room():
            if lowest >= rank:
                return False
            slots = self._by_rank[lowest]
            if not slots:
                lowest += 1
            elif line := _claim(slots.pop()):
                self._bytes_in -= len(line.text)
                self._events_in -= line.events
                self.refuse(line.rank, line.events)
        return True

    def refuse(self, rank: int, events: int = 1) -> None:
        self._refused = _sum(self._refused, _loss_of(events, rank))
        self._refused_at = self._bytes_out

    def put(self, text: bytes, events: int = 1, rank: int = NEWS, reports: Loss = _NO_LOSS) -> None:
        """The line stands for so many `events`, and `reports` that so many others were lost."""
        self._bytes_in += len(text)
        self._events_in += events
        if reports.events:
            self._reported = _sum(self._reported, reports)
        slot, peers = [_Queued(text, events, rank, reports)], self._by_rank[rank]
        while peers and not peers[0]:
            peers.popleft()
        peers.append(slot)
        self._slots.append(slot)
        if not self._wake.is_set():
            self._wake.set()
        if self._bytes_in - self._bytes_out >= self._full_batch and not self._hurry.is_set():
            self._hurry.set()

    def is_worth_waiting_for(self, now: float) -> bool:
        """It is behind, but healthy: given a moment, it will have room. Time spent behind uses up its credit."""
        written = self._bytes_out
        earned = (written - self._credited_bytes) / _HEALTHY_BYTES_A_SECOND
        spent = 0.0 if self._behind_since is None else now - self._behind_since
        self._credit, self._credited_bytes = max(0.0, min(_MOST_CREDIT, self._credit + earned - spent)), written
        self._behind_since = now if self._bytes_in - written > self._most_bytes // 2 else None
        return self._behind_since is not None and self._credit > 0

    def idle(self) -> bool:
        return self._bytes_in == self._bytes_out

    def stop(self) -> None:
        self._is_stopping = True
        self._hurry.set()
        self._wake.set()

    def _run(self) -> None:
        flow_began = written_at = 0.0
        while not self._is_stopping:
            if not self._wake.wait(_IDLE_CHECK):
                with contextlib.suppress(OSError):  # the next write will say it
                    self._target.before_batch()
                continue
            now = monotonic()
            if now - written_at > _PAUSE:
                flow_began = now
            self._hurry.wait(_gather_seconds(now - flow_began))
            self._hurry.clear()
            self._wake.clear()
            while self._slots:
                self._write_batch()
            written_at = monotonic()
        while self._slots:
            self._write_batch()
        self._target.close()

    def _write_batch(self) -> None:
        batch: deque[_Queued] = deque()
        size = 0
        while self._slots and size < self._full_batch:
            if line := _claim(self._slots.popleft()):
                batch.append(line)
                size += len(line.text)
        if not batch:
            return
        # A line that a full disk cut short must not swallow the next one.
        lead = b"\n" if self._mid_line else b""
        data = lead + b"".join([line.text for line in batch])
        written, end = 0, len(lead)
        try:
            self._target.before_batch()
            while written < len(data):
                written += self._target.write(data[written:])
                # Counted line by line: the next write may never return, and these must not be reported as lost.
                while batch and end + len(batch[0].text) <= written:
                    line = batch.popleft()
                    end += len(line.text)
                    self._events_out += line.events
            self.error = None
        except OSError as error:
            self.error = error.strerror or "it cannot be written"
        if written:
            self._mid_line = data[written - 1] != ord("\n")
        for line in batch:
            end += len(line.text)
            if end - 1 > written:
                self._failed = _sum(self._failed, _loss_of(line.events, line.rank))
                self._reports_failed = _sum(self._reports_failed, line.reports)
            self._events_out += line.events
        self._bytes_out += size


def _gather_seconds(flowing_for: float) -> float:
    return min(_LONGEST_GATHER, max(_SHORTEST_GATHER, flowing_for * _GATHER_SHARE))


def _claim(slot: _Slot) -> _Queued | None:
    try:
        return slot.pop()
    except IndexError:
        return None


def _loss_of(events: int, rank: int) -> Loss:
    return Loss(events, events if rank == ROUTINE else 0)


def _sum(one: Loss, other: Loss) -> Loss:
    return Loss(one.events + other.events, one.routine + other.routine)
