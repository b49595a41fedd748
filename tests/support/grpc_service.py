"""An in-process grpcio service whose requests are plain bytes that say what to do."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc

from tests.support import net
from tests.support.certs import Identity
from tests.support.grpc_client import Options
from tests.support.programs import need_peer

ECHO = "/test.Service/Echo"  # unary: the request
SLOW = "/test.Service/Slow"  # unary: b"0.5" answers after that many seconds; b"" never does
SIZED = "/test.Service/Sized"  # unary: b"1000" answers with that many bytes
STATUS = "/test.Service/Status"  # unary: b"UNAVAILABLE some text" fails so
COUNT = "/test.Service/Count"  # server stream: b"3 [SIZE [GAP_SECONDS]]" sends b"0", b"1", b"2", padded to SIZE
QUIET = "/test.Service/Quiet"  # server stream: the request once, then silence until `release()`
JOIN = "/test.Service/Join"  # client stream: the requests, joined
CHAT = "/test.Service/Chat"  # bidirectional: each request


class Service:
    """`calls` lists the method of every call that reached a handler, and `active` counts those still running."""

    def __init__(
        self,
        *,
        options: Options = (),
        tls: Identity | None = None,
        mutual: bool = False,
        address: str | None = None,
        workers: int = 64,
        most_calls: int | None = None,
    ) -> None:
        need_peer("grpcio")
        self.address = address or net.free_address()
        self.calls: list[str] = []
        self._running: set[threading.Event] = set()
        self._pool = ThreadPoolExecutor(workers)
        self.server = grpc.server(
            self._pool, options=[("grpc.so_reuseport", 0), *options], maximum_concurrent_rpcs=most_calls
        )
        handlers = {
            "Echo": grpc.unary_unary_rpc_method_handler(self._echo),
            "Slow": grpc.unary_unary_rpc_method_handler(self._slow),
            "Sized": grpc.unary_unary_rpc_method_handler(self._sized),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Count": grpc.unary_stream_rpc_method_handler(self._count),
            "Quiet": grpc.unary_stream_rpc_method_handler(self._quiet),
            "Join": grpc.stream_unary_rpc_method_handler(self._join),
            "Chat": grpc.stream_stream_rpc_method_handler(self._chat),
        }
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Service", handlers)])
        if tls:
            pair = (tls.key.read_bytes(), tls.cert.read_bytes())
            credentials = grpc.ssl_server_credentials([pair], tls.ca.read_bytes() if mutual else None, mutual)
            self.server.add_secure_port(self.address, credentials)
        else:
            self.server.add_insecure_port(self.address)

    def __enter__(self) -> Self:
        self.server.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop().wait()
        self._pool.shutdown(wait=False)

    def stop(self, grace: float | None = None) -> threading.Event:
        """With `grace` this is gRPC's two-step drain. The event is set once the server has stopped."""
        return self.server.stop(grace)

    @property
    def active(self) -> int:
        return len(self._running)

    def release(self) -> None:
        """Let every Slow and Quiet call that is waiting end well."""
        for over in list(self._running):
            over.set()

    def _begin(self, method: str, context: grpc.ServicerContext) -> threading.Event:
        over = threading.Event()

        def finish() -> None:
            self._running.discard(over)
            over.set()

        self._running.add(over)
        self.calls.append(method)
        if not context.add_callback(finish):
            finish()
        return over

    def _echo(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._begin(ECHO, context)
        return request

    def _slow(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._begin(SLOW, context).wait(float(request) if request else None)
        return request

    def _sized(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._begin(SIZED, context)
        return b"x" * int(request)

    def _status(self, request: bytes, context: grpc.ServicerContext) -> None:
        self._begin(STATUS, context)
        name, _, message = request.decode().partition(" ")
        context.abort(grpc.StatusCode[name], message)

    def _count(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        over = self._begin(COUNT, context)
        count, size, gap = [*request.split(), 0, 0][:3]
        for number in range(int(count)):
            if number and gap:
                over.wait(float(gap))
            yield (b"%d" % number).ljust(int(size))

    def _quiet(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        over = self._begin(QUIET, context)
        yield request
        over.wait()

    def _join(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._begin(JOIN, context)
        return b"".join(requests)

    def _chat(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._begin(CHAT, context)
        yield from requests
