"""A bare HTTP/2 client for the loads that h2load cannot make: changing headers, and streams that stay open.

It only sends requests so small that it can ignore the server's windows, and never decodes a response's headers.
"""

import select
import socket
import ssl
import struct
from collections.abc import Callable, Iterable

import hpack

from bench.settings import Invalid
from tests.support import net, protobuf

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
CANCEL = 8
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
WINDOW = 1 << 30
_HEAD = struct.Struct(">IBI")  # length and type, flags, stream


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def split_frames(data: bytes, on_frame: Callable[[int, int, int, bytes], None]) -> bytes:
    """Returns what is left of an incomplete frame."""
    at = 0
    while at + 9 <= len(data):
        head, flags, stream = _HEAD.unpack_from(data, at)
        end = at + 9 + (head >> 8)
        if end > len(data):
            break
        on_frame(head & 0xFF, flags, stream, data[at + 9 : end])
        at = end
    return data[at:]


def header_blocks(method: str, timeouts: Iterable[str | None]) -> list[bytes]:
    """One connection's request headers, in order. Like grpc-go, this adds every field to the HPACK table."""
    encoder = hpack.Encoder()
    fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", method),
        (":authority", "127.0.0.1:2379"),
        ("content-type", "application/grpc"),
        ("user-agent", "grpc-go/1.64.0"),
        ("te", "trailers"),
    ]
    return [encoder.encode([*fields, ("grpc-timeout", timeout)] if timeout else fields) for timeout in timeouts]


class Connection:
    """`messages` counts the whole gRPC messages received. `on_end` is told of each stream that the server ends."""

    def __init__(
        self, address: str, on_end: Callable[["Connection", int], None] | None = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.socket = net.connect(address, timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self.messages = self.opened = 0
        self.greeted = False
        self._on_end = on_end
        self._unread = b""
        self._partial: dict[int, bytes] = {}
        self._out = [
            PREFACE,
            frame(SETTINGS, 0, 0, struct.pack(">HIHI", 2, 0, 4, WINDOW)),  # no push, a large window
            frame(WINDOW_UPDATE, 0, 0, WINDOW.to_bytes(4)),
        ]
        self.flush()

    def open(self, block: bytes, message: bytes, end: bool) -> int:
        stream = self.opened * 2 + 1
        self.opened += 1
        self._out.append(frame(HEADERS, END_HEADERS, stream, block))
        self._out.append(frame(DATA, END_STREAM if end else 0, stream, protobuf.framed(message)))
        return stream

    def cancel_all(self) -> None:
        self._out += [frame(RST_STREAM, 0, 2 * number + 1, CANCEL.to_bytes(4)) for number in range(self.opened)]
        self.flush()

    def flush(self) -> None:
        if self._out:
            self.socket.sendall(b"".join(self._out))
            self._out.clear()

    def read(self) -> None:
        received = self.socket.recv(1 << 16)
        if not received:
            raise Invalid("a connection was closed")
        self._unread = split_frames(self._unread + received, self._frame)
        self.flush()

    def _frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == DATA:
            rest = self._partial.pop(stream, b"") + payload
            while len(rest) >= (size := 5 + int.from_bytes(rest[1:5])):
                self.messages += 1
                rest = rest[size:]
            if rest:
                self._partial[stream] = rest
        elif kind == SETTINGS and not flags & ACK:
            self.greeted = True
            self._out.append(frame(SETTINGS, ACK, 0))
        elif kind == PING and not flags & ACK:
            self._out.append(frame(PING, ACK, 0, payload))
        elif kind == GOAWAY or (kind == RST_STREAM and any(payload)):
            raise Invalid(f"got {'GOAWAY' if kind == GOAWAY else 'RST_STREAM'} {payload.hex()}")
        if kind in (DATA, HEADERS) and flags & END_STREAM:
            if not self._on_end:
                raise Invalid("a stream that should stay open was ended")
            self._on_end(self, stream)


class Connections:
    """Connections that have exchanged SETTINGS, read together."""

    def __init__(
        self, address: str, count: int, on_end: Callable[[Connection, int], None] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:  # fmt: skip
        self.all = [Connection(address, on_end, tls) for _ in range(count)]
        self._by_descriptor = {connection.socket.fileno(): connection for connection in self.all}
        self._poll = select.poll()
        for descriptor in self._by_descriptor:
            self._poll.register(descriptor, select.POLLIN)
        self.run_until(lambda: all(connection.greeted for connection in self.all))

    @property
    def messages(self) -> int:
        return sum(connection.messages for connection in self.all)

    def run_until(self, done: Callable[[], bool]) -> None:
        for connection in self.all:
            connection.flush()
        while not done():
            ready = self._poll.poll(60_000)
            if not ready:
                raise Invalid("no answer for a minute")
            for descriptor, _ in ready:
                self._by_descriptor[descriptor].read()

    def run_until_messages(self, count: int) -> None:
        self.run_until(lambda: self.messages >= count)

    def close(self) -> None:
        for connection in self.all:
            connection.socket.close()
