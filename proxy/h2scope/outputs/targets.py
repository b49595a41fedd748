"""Where a sink's thread writes: a standard stream, or a log file that rotates."""

import contextlib
import os
import select
import stat
from collections import deque


class Descriptor:
    """Written with `os.write`, since a thread stuck inside `sys.stdout` would hang the interpreter's exit."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def write(self, data: bytes) -> int:
        # Whole lines of at most PIPE_BUF, so that a full pipe is never left holding half of one.
        cut = data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or data.find(b"\n") + 1 or len(data)
        while True:
            try:
                return os.write(self._fd, data[:cut])
            except BlockingIOError:
                select.select([], [self._fd], [])

    def before_batch(self) -> None:
        pass

    def close(self) -> None:
        pass


class LogFile:
    def __init__(self, path: str, rotate_at: int, backups: int) -> None:
        self._path = path
        self._rotate_at = rotate_at
        self._backups = backups
        self._fd = self._open()
        self._reopen_due = False
        self._lines = 0
        # For each time that the file was deleted and made again: how many of our lines it held.
        self.deletions: deque[int] = deque()

    def reopen(self) -> None:
        """From any thread; it takes effect before the next write."""
        self._reopen_due = True

    def write(self, data: bytes) -> int:
        if self._rotate_at:
            found = os.fstat(self._fd)
            room = self._rotate_at - found.st_size
            if stat.S_ISREG(found.st_mode) and len(data) > room:
                fitting = data.rfind(b"\n", 0, max(0, room)) + 1
                if not fitting and found.st_size and self._rotate():
                    return 0
                data = data[: fitting or data.find(b"\n") + 1 or None]
        written = os.write(self._fd, data)
        self._lines += data.count(b"\n", 0, written)
        return written

    def before_batch(self) -> None:
        if self._is_deleted():
            os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
            lines = self._lines
            self._use(self._open())
            self.deletions.append(lines)
        elif self._reopen_due:
            self._reopen_due = False
            self._switch()

    def close(self) -> None:
        os.close(self._fd)

    def _open(self) -> int:
        # For reading too: opening a FIFO only to write waits for a reader.
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        found = os.fstat(fd)
        if stat.S_ISREG(found.st_mode) and found.st_size and os.pread(fd, 1, found.st_size - 1) != b"\n":
            with contextlib.suppress(OSError):
                os.write(fd, b"\n")
        return fd

    def _switch(self) -> bool:
        """If the path cannot be opened, the file that is open stays in use: that loses nothing."""
        try:
            self._use(self._open())
        except OSError:
            return False
        return True

    def _use(self, fd: int) -> None:
        os.close(self._fd)
        self._fd, self._lines = fd, 0

    def _is_deleted(self) -> bool:
        found = os.fstat(self._fd)
        if found.st_nlink or not stat.S_ISREG(found.st_mode):
            return False
        try:
            return not os.path.samestat(os.stat(self._path), found)  # /dev/stdout can lead to a file with no name
        except OSError:
            return True

    def _rotate(self) -> bool:
        try:
            # Unless it was moved away, or is a link such as /dev/stdout.
            if os.path.samestat(os.lstat(self._path), os.fstat(self._fd)):
                for number in range(self._backups - 1, 0, -1):
                    with contextlib.suppress(FileNotFoundError):
                        os.replace(f"{self._path}.{number}", f"{self._path}.{number + 1}")
                os.replace(self._path, f"{self._path}.1")
        except FileNotFoundError:
            pass
        except OSError:
            return False
        return self._switch() and os.fstat(self._fd).st_size == 0
