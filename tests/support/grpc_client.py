"""A grpcio client that sends and receives raw bytes."""

import queue
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import grpc

from tests.support.certs import Identity
from tests.support.programs import need_peer

Options = Sequence[tuple[str, object]]


def channel(
    address: str, *, ca: Path | None = None, identity: Identity | None = None, options: Options = ()
) -> grpc.Channel:
    """A channel with a connection of its own. `ca` or `identity` turns TLS on; `options` override ours."""
    ours = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 500,
    }
    merged = list((ours | dict(options)).items())
    if not (ca or identity):
        return grpc.insecure_channel(address, merged)
    own = (identity.key.read_bytes(), identity.cert.read_bytes()) if identity else ()
    return grpc.secure_channel(address, grpc.ssl_channel_credentials((ca or identity.ca).read_bytes(), *own), merged)


class Duplex:
    """A bidirectional call, driven a message at a time. Leaving the block cancels it."""

    def __init__(self, channel: grpc.Channel, method: str, **options: Any) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.call = channel.stream_stream(method)(iter(self._requests.get, None), **options)
        self.call.add_done_callback(lambda _: self.end())  # frees grpcio's sending thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def send(self, message: bytes) -> None:
        self._requests.put(message)

    def receive(self) -> bytes:
        """Raises `grpc.RpcError` if the call failed, and `StopIteration` if it ended well."""
        return next(self.call)

    def end(self) -> None:
        self._requests.put(None)

    def cancel(self) -> None:
        self.call.cancel()


class Client:
    """Takes the arguments of `channel`. Keywords of a call go to grpcio: `timeout`, `metadata`, `wait_for_ready`.

    Nothing has a deadline unless it is given one, since a deadline changes what is on the wire.
    """

    def __init__(self, address: str, **options: Any) -> None:
        need_peer("grpcio")
        self.channel = channel(address, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self.channel.close()

    def unary(self, method: str, request: bytes = b"", **options: Any) -> bytes:
        return self.channel.unary_unary(method)(request, **options)

    def server_stream(self, method: str, request: bytes = b"", **options: Any) -> Any:
        """An iterator of replies that can be cancelled. grpcio cancels it when it is no longer referenced."""
        return self.channel.unary_stream(method)(request, **options)

    def client_stream(self, method: str, requests: Iterable[bytes], **options: Any) -> bytes:
        return self.channel.stream_unary(method)(iter(requests), **options)

    def duplex(self, method: str, **options: Any) -> Duplex:
        return Duplex(self.channel, method, **options)
