"""The input of `sniff`: a pipe, or a file that may still be growing. No read of it blocks."""

import contextlib
import fcntl
import os
import select
import signal
import stat
import sys
import time

import trio

from h2scope.config.errors import ConfigError
from h2scope.explain.sources import CHUNK_SIZE, STDIN
from h2scope.transport import reason
from h2scope.wire.text import printable

# Room for the packets that come during a pause of ours.
_PIPE_SIZE = 1 << 20
_FILE_POLL = 0.05
_WRITER_POLL = 1.0
# A file that was written this recently may be written again, by a program that opens it for each write.
_RECENT = 60.0


class Inlet:
    """A pipe and standard input end where their data does. A named file is followed until its writer has gone."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == STDIN else printable(path)
        self.has_ended = False
        # Whether silence means that no packets pass, and not that nothing captures them.
        self.is_live = True
        # What the user should know of how it ended.
        self.remark: str | None = None
        self._path = path
        try:
            self._fd = 0 if path == STDIN else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            status = os.fstat(self._fd)
        except OSError as error:
            raise ConfigError(f"cannot read {self.name}: {reason(error)}") from None
        if os.isatty(self._fd):
            raise ConfigError(f"{self.name} is a terminal; pipe a capture in, as in: tcpdump -U -w - | h2scope sniff -")
        self._is_file = stat.S_ISREG(status.st_mode)
        self._is_followed = self._is_file and path != STDIN
        self._first_size = status.st_size
        self._was_recent = time.time() - status.st_mtime < _RECENT
        self._writer_sightings = 0
        self._next_look = 0.0
        if stat.S_ISFIFO(status.st_mode) and sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    def read(self) -> bytes:
        """What has come, if anything."""
        if self.has_ended or not (self._is_file or select.select([self._fd], [], [], 0)[0]):
            return b""
        try:
            chunk = os.read(self._fd, CHUNK_SIZE)
            if not chunk:
                self.has_ended = not self._is_followed or self._is_finished()
        except BlockingIOError:
            return b""
        except OSError as error:
            raise ConfigError(f"cannot read {self.name}: {reason(error)}") from None
        return chunk

    async def wait(self, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await (trio.sleep(_FILE_POLL) if self._is_file else trio.lowlevel.wait_readable(self._fd))

    def _is_finished(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _WRITER_POLL
        has_writer = _has_writer(self._fd)
        status, position = os.fstat(self._fd), os.lseek(self._fd, 0, os.SEEK_CUR)
        if status.st_size > position:
            return False
        if status.st_size < position or self._is_replaced(status):
            self.remark = "The file was emptied or replaced. Start sniff again to follow the new capture."
            return True
        has_grown = status.st_size > self._first_size
        self.is_live = has_writer or has_grown or (has_writer is None and self._was_recent)
        if has_writer is False:
            return self._writer_sightings > 1 or not (self._was_recent or has_grown)
        self._writer_sightings += bool(has_writer)
        return False

    def _is_replaced(self, status: os.stat_result) -> bool:
        try:
            return not os.path.samestat(status, os.stat(self._path))
        except OSError:
            # Its writer can go on with a file that was moved or deleted.
            return False


def _has_writer(fd: int) -> bool | None:
    """Linux refuses a read lease on a file that is open for writing. None if it does not say, as for another's file."""
    if sys.platform != "linux":
        return None
    # The holder of a lease is sent this if a writer comes, and it would end the process.
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
