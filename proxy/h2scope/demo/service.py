"""A small gRPC service and client on grpcio. Messages are plain bytes, so there is nothing to generate."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import grpc

GET = "/demo.Prices/Get"
EXPORT = "/demo.Prices/Export"
TICKER = "/demo.Prices/Ticker"
ALERTS = "/demo.Prices/Alerts"
_TICK = 0.1


def _get(request: bytes, context: grpc.ServicerContext) -> bytes:
    return b"42"


def _export(request: bytes, context: grpc.ServicerContext) -> bytes:
    return bytes(5_000_000)


def _over(context: grpc.ServicerContext) -> threading.Event:
    over = threading.Event()
    if not context.add_callback(over.set):
        over.set()
    return over


def _ticker(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    over = _over(context)
    for tick in count():
        yield b"%d" % tick
        if over.wait(_TICK):
            return


def _alerts(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    yield b"subscribed"
    _over(context).wait()


@contextmanager
def serve() -> Iterator[str]:
    """Gives the service's address."""
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Get": grpc.unary_unary_rpc_method_handler(_get),
        "Export": grpc.unary_unary_rpc_method_handler(_export),
        "Ticker": grpc.unary_stream_rpc_method_handler(_ticker),
        "Alerts": grpc.unary_stream_rpc_method_handler(_alerts),
    }
    with ThreadPoolExecutor(16) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("demo.Prices", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def connect(address: str, tls: bool = False, keepalive_ms: int | None = None) -> grpc.Channel:
    """A channel with a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    if keepalive_ms:
        options += [("grpc.keepalive_time_ms", keepalive_ms), ("grpc.http2.max_pings_without_data", 0)]
    if tls:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(), options)
    return grpc.insecure_channel(address, options)


def call(channel: grpc.Channel, method: str) -> bytes:
    stub: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
    return stub(b"", timeout=10)


def subscribe(
    channel: grpc.Channel, method: str, role: str = "bystander", timeout: float | None = None
) -> Iterator[bytes]:
    stub: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(method)
    return stub(b"", timeout=timeout, metadata=(("x-role", role),))
