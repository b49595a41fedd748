"""A bare gRPC server for storms, which costs next to nothing for each stream. `python -m bench.h2server ADDRESS`

It answers each request's message with one of its own, and ends the call if the request has ended. A request that is a
number gets an answer of that many bytes. It never decodes headers, and ignores the client's windows.
"""

import contextlib
import selectors
import socket
import struct
import sys

import hpack

from bench.h2client import (
    ACK,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADERS,
    PING,
    PREFACE,
    SETTINGS,
    WINDOW,
    WINDOW_UPDATE,
    frame,
    split_frames,
)  # fmt: skip
from tests.support import net, programs, protobuf
from tests.support.process import Process

_FRAME_SIZE = 16_384


def _literal(*fields: tuple[str, str]) -> bytes:
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields])


_RESPONSE = _literal((":status", "200"), ("content-type", "application/grpc"))
_TRAILERS = _literal(("grpc-status", "0"))


class _Served:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.out = bytearray(frame(SETTINGS, 0, 0, struct.pack(">HI", 3, 1_000_000)))  # that many streams
        self.out += frame(WINDOW_UPDATE, 0, 0, WINDOW.to_bytes(4))
        self._preface_left = len(PREFACE)
        self._unread = b""

    def take(self, data: bytes) -> None:
        skipped = min(self._preface_left, len(data))
        self._preface_left -= skipped
        self._unread = split_frames(self._unread + data[skipped:], self._frame)

    def _frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind in (SETTINGS, PING) and not flags & ACK:
            self.out += frame(kind, ACK, 0, payload if kind == PING else b"")
        elif kind == DATA and payload:
            answer = protobuf.framed(bytes(int(payload[5:]) if payload[5:].isdigit() else 0))
            self.out += frame(HEADERS, END_HEADERS, stream, _RESPONSE)
            for at in range(0, len(answer), _FRAME_SIZE):
                self.out += frame(DATA, 0, stream, answer[at : at + _FRAME_SIZE])
        if kind == DATA and flags & END_STREAM:
            self.out += frame(HEADERS, END_HEADERS | END_STREAM, stream, _TRAILERS)


class Server:
    def __init__(self, address: str) -> None:
        self._listener = socket.create_server(net.split(address), backlog=4096)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.selector = selectors.DefaultSelector()
        self.selector.register(self._listener, selectors.EVENT_READ)

    def step(self) -> None:
        """Serves whatever is ready. A caller may register more with the selector, with a function as its data."""
        for key, events in self.selector.select():
            if key.fileobj is self._listener:
                served = _Served(self._listener.accept()[0])
                served.socket.setblocking(False)
                self.selector.register(served.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, served)
            elif not isinstance(key.data, _Served):
                key.data()
            elif self._serve(key.data, events):
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if key.data.out else 0)
                self.selector.modify(key.fileobj, wanted, key.data)
            else:
                self.selector.unregister(key.fileobj)
                key.data.socket.close()

    def _serve(self, served: _Served, events: int) -> bool:
        try:
            with contextlib.suppress(BlockingIOError):
                if events & selectors.EVENT_READ:
                    if not (data := served.socket.recv(1 << 16)):
                        return False
                    served.take(data)
                if served.out:
                    del served.out[: served.socket.send(served.out)]
        except OSError:
            return False
        return True


class BareServer(Process):
    def __init__(self) -> None:
        self.address = net.free_address()
        super().__init__([sys.executable, "-m", "bench.h2server", self.address], cwd=programs.ROOT)

    def is_ready(self) -> bool:
        return net.is_listening(self.address)


if __name__ == "__main__":
    server = Server(sys.argv[1])
    while True:
        server.step()
