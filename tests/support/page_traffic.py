"""Both ends of connections through a real proxy, sending just the frames that a test names."""

import contextlib
import socket
import threading

import hpack

from h2scope.wire import codes, frames
from tests.support import net
from tests.support.cli import RunningProxy, h2scope

WATCH, RANGE, PUT = "/test.Store/Watch", "/test.Store/Range", "/test.Store/Put"
HOSTILE = '</script><!--<img src=x onerror="window.ran=1">\x1b[2J\u202e$title'
HOSTILE_AS_SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")


def _discard(sock):
    with contextlib.suppress(OSError):
        while sock.recv(1 << 16):
            pass


def headers(stream, fields, end=False):
    block = hpack.Encoder().encode([(name, value, True) for name, value in fields.items()], huffman=False)
    return frames.header_frames(stream, block, end, 16_384)


def _message(stream, message):
    return frames.data_frame(stream, len(message).to_bytes(5) + message, False)


def address(view, stage, folder):
    """Of the `live` page, or of a `report` of what has been logged so far."""
    if view == "live":
        return stage.url
    (folder / "events.jsonl").write_text("".join(stage.proxy.lines))
    done = h2scope("explain", folder / "events.jsonl", "--html", folder / "report.html")
    assert done.returncode in (0, 1), done.stderr
    assert not {"\x1b", "\u202e"} & set(done.stdout)
    return (folder / "report.html").as_uri()


class Ends:
    def __init__(self, client, upstream):
        self.client, self.upstream = client, upstream
        self._next_stream = 1
        for sock in (client, upstream):
            sock.settimeout(100)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.sendall(frames.PREFACE + frames.settings({}))
        upstream.sendall(frames.settings({}))
        threading.Thread(target=_discard, args=(client,), daemon=True).start()
        self._awaited = len(frames.PREFACE + frames.settings({}))

    def call(self, method, count=1, message=b""):
        """Returns the last call's stream, once the upstream has it."""
        fields = {":method": "POST", ":scheme": "http", ":path": method, "content-type": "application/grpc"}
        for _ in range(count):
            stream, self._next_stream = self._next_stream, self._next_stream + 2
            self.send(headers(stream, fields) + _message(stream, message))
        return stream

    def send(self, data):
        self.client.sendall(data)
        self._awaited += len(data)
        while self._awaited > 0:
            received = self.upstream.recv(self._awaited)
            assert received
            self._awaited -= len(received)

    def answer(self, stream, message=b""):
        head = headers(stream, {":status": "200", "content-type": "application/grpc"})
        self.upstream.sendall(head + _message(stream, message))

    def finish(self, stream, status, message=""):
        self.upstream.sendall(headers(stream, {"grpc-status": str(status), "grpc-message": message}, end=True))

    def reset(self, stream, code):
        self.upstream.sendall(frames.rst_stream(stream, code))


class Stage(contextlib.ExitStack):
    def __init__(self, *args, **options):
        super().__init__()
        self._server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._server.settimeout(30)
        upstream = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.proxy = self.enter_context(RunningProxy("--upstream", upstream, "--no-probe", *args, **options))
        self.url = f"http://{self.proxy.admin}/"

    def sockets(self):
        return self.enter_context(net.connect(self.proxy.address)), self.enter_context(self._server.accept()[0])

    def connect(self):
        return Ends(*self.sockets())

    def play_incident(self):
        """Connection 1: a reset, a failed call and an open one. Connection 2: a call that its client gives up."""
        first, second = self.connect(), self.connect()
        watch, put, still_open = first.call(WATCH), first.call(PUT), first.call(RANGE)
        for stream in (watch, put, still_open):
            first.answer(stream)
        first.reset(watch, codes.STREAM_CLOSED)
        first.finish(put, codes.UNAVAILABLE, "no leader")
        second.send(frames.rst_stream(second.call(PUT), codes.INTERNAL_ERROR))
        self.proxy.wait_for("call", message="no leader")
        self.proxy.wait_for("call", code="INTERNAL_ERROR")
        return first

    def play_hostile_text(self):
        ends = self.connect()
        stream = ends.call(f"/test.Store/{HOSTILE}")
        ends.answer(stream)
        ends.finish(stream, codes.INTERNAL, "".join(f"%{byte:02X}" for byte in HOSTILE.encode()))
        ends.upstream.sendall(frames.goaway(stream, codes.PROTOCOL_ERROR, HOSTILE.encode()))
        self.proxy.wait_for("goaway")
