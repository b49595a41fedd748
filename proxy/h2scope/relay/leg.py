"""One of a connection's two sockets: non-blocking, with what it has yet to take."""

import socket
from typing import Any, Final

from h2scope.events import Side
from h2scope.relay.tls_session import TlsSession
from h2scope.state.buffers import Buffers

SMALLEST_READ: Final = 4096
LARGEST_READ: Final = 256 * 1024
# A reset follows its data, but waits only this long for a peer that takes none. With no proxy it would not wait at all.
RESET_PATIENCE: Final = 1.0


class Leg:
    def __init__(self, side: Side, sock: socket.SocketType, buffers: Buffers) -> None:
        self.side = side
        self.socket = sock
        self.fd = sock.fileno()
        self.recv: Any = sock.recv
        self.tls: TlsSession | None = None
        self.backlog: list[memoryview] = []
        self.backlog_bytes = 0
        # What has been read from it and awaits its turn: bytes from `unread_at` on, and then perhaps its end.
        self.unread = b""
        self.unread_at = 0
        self.ending = False
        self.read_error: OSError | None = None
        # It hung up while it was not being read.
        self.hung_up = False
        # It was reset, and what is left of its data will not be forwarded.
        self.given_up = False
        # It starts small and grows while reads are cheap, so that one busy connection cannot hold up the others.
        self.read_size = 4 * SMALLEST_READ
        # What the poller is watching it for.
        self.interest = 0
        self.at_end = False
        # It ended with a bare FIN where TLS wants close_notify. That is passed on as it was.
        self.ended_abruptly = False
        self.shutting_down = False
        self.write_error: OSError | None = None
        self._buffers = buffers
        self._send: Any = sock.send
        self._fin_sent = False

    def read(self) -> bytes:
        data: bytes = self.recv(SMALLEST_READ if self._buffers.is_tight() else self.read_size)
        return data

    def plaintext_of(self, data: bytes) -> bytes:
        tls = self.tls
        if tls is not None:
            data = tls.decrypt(data)
            self.ending = tls.peer_closed or tls.error is not None
        return data

    def set_unread(self, data: bytes) -> None:
        self._buffers.in_transit += len(data) - len(self.unread)
        self.unread = data
        self.unread_at = 0

    def close(self) -> None:
        self.set_unread(b"")
        self._drop_backlog()
        self.socket.close()

    def write(self, data: bytes) -> None:
        tls = self.tls
        if tls is None:
            self.write_raw(data)
        elif tls.error is None:
            self.write_raw(tls.encrypt(data))

    def write_raw(self, data: bytes) -> None:
        if self.write_error is not None or self._fin_sent or not data:
            return
        sent = 0 if self.backlog else self._try_send(data)
        if 0 <= sent < len(data):
            self.backlog.append(memoryview(data)[sent:])
            self._count_backlog(len(data) - sent)

    def flush(self) -> None:
        while self.backlog:
            first = self.backlog[0]
            sent = self._try_send(first)
            if sent < 0:
                return
            self._count_backlog(-sent)
            if sent < len(first):
                self.backlog[0] = first[sent:]
                return
            del self.backlog[0]
        if self.shutting_down and not self._fin_sent:
            self._fin_sent = True
            try:
                self.socket.shutdown(socket.SHUT_WR)
            except OSError as error:
                self.write_error = self.write_error or error

    def shut_down(self, abruptly: bool) -> None:
        """Half-close, once the backlog has gone."""
        if self.shutting_down:
            return
        if self.tls is not None and not abruptly:
            self.write_raw(self.tls.close_notify())
        self.shutting_down = True
        self.flush()

    def _try_send(self, data: object) -> int:
        """How many bytes the socket took; -1 if it never will."""
        try:
            sent: int = self._send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self.write_error = error.with_traceback(None)
            self._drop_backlog()
            return -1
        return sent

    def _count_backlog(self, change: int) -> None:
        self.backlog_bytes += change
        self._buffers.in_transit += change

    def _drop_backlog(self) -> None:
        self.backlog = []
        self._count_backlog(-self.backlog_bytes)
