"""Key logs in the format of SSLKEYLOGFILE. No error and no `repr` quotes a line of one."""

import os
import re
import select
import stat
from collections.abc import Iterator, Sequence

from h2scope.capture.tls.effort import Effort
from h2scope.config.errors import ConfigError
from h2scope.config.keylog import check_key_log

MOST_SESSIONS = 50_000
MASTER = "CLIENT_RANDOM"
EARLY = "CLIENT_EARLY_TRAFFIC_SECRET"
HANDSHAKE = {"client": "CLIENT_HANDSHAKE_TRAFFIC_SECRET", "upstream": "SERVER_HANDSHAKE_TRAFFIC_SECRET"}
TRAFFIC = {"client": "CLIENT_TRAFFIC_SECRET_0", "upstream": "SERVER_TRAFFIC_SECRET_0"}

_LABELS = {label.encode(): label for label in (MASTER, EARLY, *HANDSHAKE.values(), *TRAFFIC.values())}
_SECRET = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(\w{1,40})[ \t]+([0-9A-F]{64})[ \t]+([0-9A-F]{64}|[0-9A-F]{96})\b")
_CHUNK = 1 << 20
_LONGEST_LINE = 512
_PIPE_PATIENCE = 1.0


class KeyLog:
    """The secrets of the newest `MOST_SESSIONS` sessions, by the random of each one's ClientHello."""

    def __init__(self, paths: Sequence[str] = ()) -> None:
        # It changes whenever a secret is learnt.
        self.revision = 0
        self.forgotten = 0
        # Shared by all the connections that search among these secrets.
        self.effort = Effort()
        self._sessions: dict[bytes, dict[str, bytes]] = {}
        self._files = [_GrowingFile(path) for path in paths]
        for file in self._files:
            try:
                for text in file.first_reading():
                    self.add(text)
            except OSError as error:
                raise ConfigError(f"cannot read the key log {file.path}: {error.strerror}") from None

    @property
    def is_given(self) -> bool:
        """The user meant TLS to be opened, even if no secret has come yet."""
        return bool(self._files or self._sessions)

    def add(self, text: bytes) -> None:
        for match in _SECRET.finditer(text.upper().replace(b"\r", b"\n")):
            if label := _LABELS.get(match[1]):
                session = self._sessions.setdefault(bytes.fromhex(match[2].decode()), {})
                secret = bytes.fromhex(match[3].decode())
                self.revision += session.get(label) != secret
                session[label] = secret
                if len(self._sessions) > MOST_SESSIONS:
                    self._forget_oldest()

    def secret(self, client_random: bytes, label: str) -> bytes | None:
        # Two thirds of a long secret look like a short one.
        if label not in self._sessions.get(client_random, ()) or any(file.is_in_mid_line for file in self._files):
            self.refresh()
        return self._sessions.get(client_random, {}).get(label)

    def newest_first(self, label: str) -> Iterator[tuple[bytes, bytes]]:
        """Each client random that has such a secret, with the secret. Do not look anything up meanwhile."""
        return ((random, session[label]) for random, session in reversed(self._sessions.items()) if label in session)

    def refresh(self) -> None:
        for file in self._files:
            try:
                for text in file.news():
                    self.add(text)
            except OSError:
                # It is being rotated, or has gone. What was read of it still holds.
                continue

    def _forget_oldest(self) -> None:
        # Many at once, since finding the first key of a dict gets slower with each one that was deleted.
        oldest = list(self._sessions)[: MOST_SESSIONS // 10]
        self.forgotten += len(oldest)
        for random in oldest:
            del self._sessions[random]


class _GrowingFile:
    """A file that may be appended to, emptied or replaced; or a pipe, as from `<(ssh host tail -f keys)`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._pipe: int | None = None
        self._offset = 0
        # What was read last. If the file no longer has it before `_offset`, it is another file.
        self._tail = b""

    def __del__(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)

    @property
    def is_in_mid_line(self) -> bool:
        return self._tail[-1:] not in (b"", b"\n")

    def first_reading(self) -> Iterator[bytes]:
        if stat.S_ISFIFO(os.stat(self.path).st_mode):
            self._pipe = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        for number, text in enumerate(self.news(_PIPE_PATIENCE)):
            if number == 0:
                check_key_log(self.path, text)
            yield text

    def news(self, patience: float = 0.0) -> Iterator[bytes]:
        """A last line without its end is given too, and again when there is more of it."""
        for chunk in self._from_file() if self._pipe is None else _from_pipe(self._pipe, patience):
            text = self._tail.rpartition(b"\n")[2] + chunk
            self._offset += len(chunk)
            self._tail = (self._tail + chunk)[-_LONGEST_LINE:]
            yield text

    def _from_file(self) -> Iterator[bytes]:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if os.pread(descriptor, len(self._tail), self._offset - len(self._tail)) != self._tail:
                self._offset, self._tail = 0, b""
            while chunk := os.pread(descriptor, _CHUNK, self._offset):
                yield chunk
        finally:
            os.close(descriptor)


def _from_pipe(descriptor: int, patience: float) -> Iterator[bytes]:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    # A writer that never pauses must not keep the packets waiting.
    for _ in range(1024):
        if not poller.poll(patience * 1000) or not (chunk := os.read(descriptor, _CHUNK)):
            return
        yield chunk
