"""A destination for lines that never makes the proxy wait. A daemon thread does the writing, and only it can block."""

import threading
from collections import deque
from typing import Protocol


class Destination(Protocol):
    def write(self, data: bytes) -> int:
        """May block. Returns how many bytes it took, or raises `OSError`."""

    def before_batch(self) -> None: ...

    def close(self) -> None: ...


_BATCH_BYTES = 64 * 1024
# Lets a burst gather, since every wake-up of the thread takes the interpreter from the traffic.
_GATHER_SECONDS = 0.002


class Sink:
    """Each counter is written by one thread only, so none needs a lock."""

    def __init__(self, name: str, target: Destination, most_bytes: int) -> None:
        self.name = name
        # Why the latest write failed; None once one has succeeded.
        self.error: str | None = None
        self._target = target
        self._most_bytes = most_bytes
        # A line, the events in it, and the earlier losses that it reports.
        self._lines: deque[tuple[bytes, int, int]] = deque()
        self._bytes_in = self._bytes_out = 0
        self._events_in = self._events_out = 0
        self._refused = self._failed = 0
        self._reported = self._reports_failed = 0
        self._mid_line = False
        self._wake = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"h2scope-{name}", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    @property
    def unreported(self) -> int:
        return self.dropped - self._reported + self._reports_failed

    @property
    def unwritten(self) -> int:
        return self._events_in - self._events_out

    def has_room(self) -> bool:
        return self._bytes_in - self._bytes_out < self._most_bytes

    def refuse(self, events: int = 1) -> None:
        self._refused += events

    def put(self, line: bytes, events: int = 1, reports: int = 0) -> None:
        """The line stands for so many `events`, and `reports` that so many others were lost."""
        self._bytes_in += len(line)
        self._events_in += events
        self._reported += reports
        self._lines.append((line, events, reports))
        if not self._wake.is_set():
            self._wake.set()

    def idle(self) -> bool:
        return self._bytes_in == self._bytes_out

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._wake.wait()
            self._stopping.wait(_GATHER_SECONDS)
            self._wake.clear()
            while self._lines:
                self._write_batch()
        self._target.close()

    def _write_batch(self) -> None:
        batch: deque[tuple[bytes, int, int]] = deque()
        size = 0
        while self._lines and size < _BATCH_BYTES:
            batch.append(self._lines.popleft())
            size += len(batch[-1][0])
        # A line that a full disk cut short must not swallow the next one.
        lead = b"\n" if self._mid_line else b""
        data = lead + b"".join(line for line, _, _ in batch)
        written, end = 0, len(lead)
        try:
            self._target.before_batch()
            while written < len(data):
                written += self._target.write(data[written:])
                # Counted line by line: the next write may never return, and these must not be reported as lost.
                while batch and end + len(batch[0][0]) <= written:
                    line, events, _ = batch.popleft()
                    end += len(line)
                    self._events_out += events
            self.error = None
        except OSError as error:
            self.error = error.strerror or "it cannot be written"
        if written:
            self._mid_line = data[written - 1] != ord("\n")
        for line, events, reports in batch:
            end += len(line)
            if end - 1 > written:
                self._failed += events
                self._reports_failed += reports
            self._events_out += events
        self._bytes_out += size
