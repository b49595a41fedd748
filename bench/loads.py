"""The traffic. A load runs once a round, and raises `Invalid` unless every call in it succeeded."""

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from bench import h2client
from bench.settings import Invalid, Settings
from tests.support import protobuf
from tests.support.etcd import Etcd
from tests.support.etcd_client import PUT, RANGE, WATCH, EtcdClient, prefix_end
from tests.support.h2load import h2load

KEY, BIG_KEY = "/bench/key", "/bench/big"
FOLDER, WRITTEN_KEY = b"/bench/", "/bench/written"
MIB = 1 << 20


@dataclass(frozen=True)
class Work:
    units: int
    seconds: float
    latencies: list[float]
    calls: int


Load = Callable[[], Work]


def client(etcd: Etcd, address: str | None = None) -> EtcdClient:
    return EtcdClient(address or etcd.address, ca=etcd.tls.ca if etcd.tls else None)


def fill(etcd: Etcd) -> None:
    with client(etcd) as direct:
        direct.put(KEY, b"v" * 100)
        direct.put(BIG_KEY, random.Random(0).randbytes(MIB))


def ranges(
    settings: Settings, etcd: Etcd, address: str, *, calls: int, connections: int, streams: int, key: str = KEY
) -> Load:
    """Linearizable Ranges from h2load. It cannot see a gRPC status, but a failed call lacks its response bytes."""
    request = protobuf.encode({1: key})
    with client(etcd) as direct:
        size = len(protobuf.framed(direct.unary(RANGE, request)))
    shape = {"calls": settings.scaled(calls, connections * streams), "connections": connections, "streams": streams}
    return functools.partial(_from_h2load, settings, etcd, address, RANGE, request, shape, range(size, size + 1))


def puts(settings: Settings, etcd: Etcd, address: str, *, calls: int, connections: int, streams: int) -> Load:
    """Puts of 100 bytes from h2load. A watch comes first, since h2scope does more for a write once it has seen one."""
    with client(etcd, address) as proxied:
        proxied.watch(FOLDER, prefix_end(FOLDER)).cancel()
    request = protobuf.encode({1: WRITTEN_KEY, 2: b"v" * 100})
    shape = {"calls": settings.scaled(calls, connections * streams), "connections": connections, "streams": streams}

    def run() -> Work:
        with client(etcd) as direct:
            first = direct.unary(PUT, request)
            # The revision in a response can grow by a byte or two during a round.
            size = len(protobuf.framed(first))
            work = _from_h2load(settings, etcd, address, PUT, request, shape, range(size, size + 3))
            applied = direct.put(WRITTEN_KEY, b"v") - protobuf.Message(first).message(1).uint(3) - 1
        if applied != work.calls:
            raise Invalid(f"etcd applied {applied} of {work.calls} Puts")
        return work

    return run


def _from_h2load(
    settings: Settings, etcd: Etcd, address: str, method: str, request: bytes, shape: dict[str, int], sizes: range
) -> Work:
    log, calls = settings.scratch / "h2load.tsv", shape["calls"]
    log.unlink(missing_ok=True)
    done = h2load(address, method, request, f"--log-file={log}", **shape, tls=bool(etcd.tls))
    if done.failed or not calls * sizes[0] <= done.data_bytes <= calls * sizes[-1]:
        raise Invalid(f"expected {calls} responses of {sizes[0]} bytes:\n{done.output}")
    latencies = [int(line.rpartition("\t")[2]) / 1e6 for line in log.read_text().splitlines()]
    return Work(calls, calls / done.per_second, latencies, calls)


@functools.cache
def _blocks_with_timeouts(count: int) -> list[bytes]:
    # What is left of a 30 s deadline, in microseconds, as grpc-go writes it.
    left = random.Random(0).sample(range(29_000_000, 30_000_000), count)
    return h2client.header_blocks(RANGE, (f"{micros}u" for micros in left))


def ranges_with_timeouts(
    settings: Settings, address: str, *, calls: int, connections: int, streams: int, tls: bool = False
) -> Load:
    request = protobuf.encode({1: KEY})
    calls = settings.scaled(calls, connections * streams)
    blocks = _blocks_with_timeouts(calls // connections)
    context = settings.certs.client_context(alpn=["h2"]) if tls else None

    def run() -> Work:
        started: dict[tuple[h2client.Connection, int], float] = {}
        latencies: list[float] = []

        def send(connection: h2client.Connection) -> None:
            if connection.opened < len(blocks):
                started[connection, connection.open(blocks[connection.opened], request, end=True)] = time.monotonic()

        def ended(connection: h2client.Connection, stream: int) -> None:
            latencies.append(time.monotonic() - started.pop((connection, stream)))
            send(connection)

        group = h2client.Connections(address, connections, ended, context)
        begin = time.monotonic()
        for connection in group.all * streams:
            send(connection)
        group.run_until(lambda: not started)
        seconds = time.monotonic() - begin
        group.close()
        if group.messages != calls:
            raise Invalid(f"{calls - group.messages} of {calls} calls failed")
        return Work(calls, seconds, latencies, calls)

    return run


def open_watches(group: h2client.Connections, key: str, each: int) -> None:
    """`each` Watch streams on every connection, fifty at a time, and waits until etcd has created them."""
    first, later = h2client.header_blocks(WATCH, [None, None])
    request = protobuf.encode({1: {1: key}})
    for connection in group.all:
        while connection.opened < each:
            for _ in range(min(50, each - connection.opened)):
                connection.open(later if connection.opened else first, request, end=False)
            group.run_until_messages(sum(other.opened for other in group.all))


def watch_events(settings: Settings, direct: EtcdClient, group: h2client.Connections, key: str, puts: int) -> Load:
    """Each Put goes straight to etcd, after the last has reached all streams, so that none share a message."""
    streams = sum(connection.opened for connection in group.all)
    puts = settings.scaled(puts)

    def run() -> Work:
        latencies = []
        for _ in range(puts):
            begin, expected = time.monotonic(), group.messages + streams
            put = direct.channel.unary_unary(PUT).future(protobuf.encode({1: key, 2: b"v" * 100}))
            group.run_until_messages(expected)
            latencies.append(time.monotonic() - begin)
            put.result()
        return Work(puts * streams, sum(latencies), latencies, 0)

    return run
