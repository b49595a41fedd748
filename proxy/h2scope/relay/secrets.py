"""`run --keylog`: the secrets of the TLS that the proxy ends, appended to a file that only its owner can read.

OpenSSL writes each line from inside a handshake, where a slow disk would stop all traffic. So it is given a pipe. One
thread keeps that pipe empty, and only a second one can wait for the disk.
"""

import contextlib
import errno
import logging
import os
import queue
import select
import ssl
import stat
import threading
import weakref

from h2scope.config.errors import ConfigError
from h2scope.config.keylog import check_key_log

# As much as a pipe holds, so that no read ends inside a line.
_READ = 1 << 20
_MOST_WAITING = 4 << 20
_FLUSH_PATIENCE = 1.0
_log = logging.getLogger("h2scope")


class SecretsFile:
    def __init__(self, path: str, listener: str) -> None:
        self._path = path
        self._copier = _Copier(_open_privately(path))
        self._told: str | None = None
        # The threads end once this and every context are gone.
        weakref.finalize(self, os.close, self._copier.inlet)
        _log.warning(
            "h2scope: warning: the TLS secrets of the listener %s are written to %s. With them, anyone can read a "
            "capture of its traffic, with every password and value. Delete the file when you are done.", listener, path,
        )  # fmt: skip

    def attach(self, context: ssl.SSLContext) -> None:
        try:
            context.keylog_filename = f"/dev/fd/{self._copier.inlet}"
        except OSError as error:
            raise ConfigError(f"--keylog cannot open a pipe through /dev/fd: {error.strerror}") from None

    def report_losses(self) -> None:
        """Once for each new reason."""
        trouble = self._copier.trouble
        if trouble not in (None, self._told):
            _log.warning("h2scope: warning: some TLS secrets were not written to %s: %s", self._path, trouble)
            self._told = trouble

    def flush(self) -> None:
        self._copier.flush()
        self.report_losses()


class _Copier:
    def __init__(self, file: int) -> None:
        self._outlet, self.inlet = os.pipe()
        # Why lines were last dropped.
        self.trouble: str | None = None
        self._file = file
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._waiting = 0
        for job in (self._collect, self._write):
            threading.Thread(target=job, name="h2scope-keylog", daemon=True).start()

    def flush(self) -> None:
        pipe = self._poller()
        with self._progress:
            self._progress.wait_for(lambda: not self._waiting and not pipe.poll(0), _FLUSH_PATIENCE)

    def _poller(self) -> "select.poll":
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        return poller

    def _collect(self) -> None:
        pipe = self._poller()
        while pipe.poll():
            with self._progress:
                if not (lines := os.read(self._outlet, _READ)):
                    break
                if self._waiting < _MOST_WAITING:
                    self._waiting += len(lines)
                    self._lines.put(lines)
                else:
                    self.trouble = "the disk does not keep up"
        self._lines.put(b"")
        os.close(self._outlet)

    def _write(self) -> None:
        # A line that a full disk has cut must not swallow the next one.
        mend = b""
        while lines := self._lines.get():
            rest = mend + lines
            try:
                while rest:
                    rest = rest[os.write(self._file, rest) :]
            except OSError as error:
                self.trouble = error.strerror
            mend = b"\n" if rest else b""
            with self._progress:
                self._waiting -= len(lines)
                self._progress.notify_all()
        with contextlib.suppress(OSError):
            os.close(self._file)


def _open_privately(path: str) -> int:
    """In a shared folder, someone else may have put a link or a file of their own in its place."""
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with contextlib.ExitStack() as undo:
            file = os.open(path, flags, 0o600)
            undo.callback(os.close, file)
            found = os.fstat(file)
            if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid() or found.st_nlink != 1:
                raise ConfigError(f"--keylog {path} must be a plain file of your own, with no other name")
            check_key_log(path, os.pread(file, 65_536, 0))
            os.fchmod(file, 0o600)
            if found.st_size and os.pread(file, 1, found.st_size - 1) != b"\n":
                os.write(file, b"\n")
            undo.pop_all()
            return file
    except OSError as error:
        why = "it is a symbolic link" if error.errno == errno.ELOOP else error.strerror
        raise ConfigError(f"cannot open --keylog {path}: {why}") from None
    except ValueError as error:
        raise ConfigError(f"cannot open --keylog {path!r}: {error}") from None
