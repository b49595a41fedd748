"""One of a connection's two sockets: non-blocking, with what it has yet to take."""

import socket
from typing import Any, Final

from h2scope.events import Side
from h2scope.relay.tls_session import TlsSession

SMALLEST_READ: Final = 4096
LARGEST_READ: Final = 256 * 1024


class Leg:
    def __init__(self, side: Side, sock: socket.socket) -> None:
        self.side = side
        self.socket = sock
        self.fd = sock.fileno()
        self.recv: Any = sock.recv
        self.tls: TlsSession | None = None
        self.backlog: list[memoryview] = []
        self.backlog_bytes = 0
        # It starts small and grows while reads are cheap, so that one busy connection cannot hold up the others.
        self.read_size = 4 * SMALLEST_READ
        # What the poller is watching it for.
        self.interest = 0
        self.at_end = False
        # It ended with a bare FIN where TLS wants close_notify. That is passed on as it was.
        self.ended_abruptly = False
        self.shutting_down = False
        self.write_error: OSError | None = None
        self._send: Any = sock.send
        self._fin_sent = False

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
            self.backlog_bytes += len(data) - sent

    def flush(self) -> None:
        while self.backlog:
            first = self.backlog[0]
            sent = self._try_send(first)
            if sent < 0:
                return
            self.backlog_bytes -= sent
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
            self.backlog = []
            self.backlog_bytes = 0
            return -1
        return sent
