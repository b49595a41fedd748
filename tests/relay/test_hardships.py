"""Floods and failures, each with a healthy call beside it that must not fail."""

import contextlib
import gzip
import itertools
import resource
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from h2scope.api import Proxy
from h2scope.diagnosis.rows import Rows
from h2scope.wire import frames
from h2scope.wire.headers import literal_block
from tests.support import net, usage
from tests.support.cli import RunningProxy
from tests.support.grpc_client import Client
from tests.support.grpc_service import CHAT, ECHO, STATUS
from tests.support.protobuf import encode
from tests.support.raw import RawServer, dial, read_exactly, read_to_end, reset
from tests.support.strict_peer import GRPC_RESPONSE, message, request_headers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

MIB = 1 << 20
OPENINGS = {"client": frames.PREFACE + frames.settings({}), "upstream": frames.settings({})}


@contextlib.contextmanager
def healthy_calls(address):
    """A long stream and a run of unary calls, on one connection, for as long as the block lasts."""
    stop = threading.Event()
    with Client(address) as client, client.duplex(CHAT) as chat, ThreadPoolExecutor() as pool:

        def exchange():
            chat.send(b"ping")
            assert (chat.receive(), client.unary(ECHO, b"pong", timeout=20)) == (b"ping", b"pong")

        def keep_calling():
            while not stop.wait(0.02):
                exchange()
            exchange()

        exchange()
        calls = pool.submit(keep_calling)
        try:
            yield
        finally:
            stop.set()
        calls.result()


@pytest.fixture
def raw_server(start):
    return start(RawServer())


@pytest.fixture
def guarded(service, raw_server, start, tmp_path):
    """A proxy whose listener `raw` leads to `raw_server`, with healthy calls on another."""

    def run(*flags, raw=""):
        (config := tmp_path / "h2scope.yaml").write_text(
            f"no_probe: true\nlisteners:\n- {{name: raw, listen: 0, upstream: '{raw_server.address}', {raw}}}\n"
            f"- {{name: healthy, listen: 0, upstream: '{service.address}'}}\n"
        )
        proxy = start(RunningProxy("--config", config, *flags))
        start(healthy_calls(proxy.addresses["healthy"]))
        proxy.at_rest = usage.resident_bytes(proxy.pid)
        return proxy

    return run


def growth(proxy):
    return usage.resident_bytes(proxy.pid, "VmHWM") - proxy.at_rest


def block(stream, headers, flags=frames.END_HEADERS):
    return frames.frame(
        frames.HEADERS, flags, stream, literal_block([(n.encode(), v.encode(), False) for n, v in headers])
    )


def data(stream, payload):
    return b"".join(
        frames.data_frame(stream, payload[at : at + 16_384], False) for at in range(0, len(payload), 16_384)
    )


def ids(count):
    return range(3, 2 * count + 3, 2)


def rapid_reset(side):
    if side == "upstream":
        return frames.rst_stream(1, 8) * 5000
    opening = block(0, request_headers("/a/B"))
    return b"".join(opening[:5] + n.to_bytes(4, "big") + opening[9:] + frames.rst_stream(n, 8) for n in ids(5000))


def zipped_bomb(side):
    bomb = gzip.compress(bytes(50 * MIB))
    return data(1, (b"\x01" + message(bomb)[1:]) * 20)


BIG_ENTRY = b"\x40\x01a\x7f\xa1\x1e" + b"v" * 4000
# The limits that leave the parser in step.
STILL_SEEN = (None, "resets", "idle_frames", "unacknowledged_settings")
# The bytes that a side sends, and the limit that they pass.
FLOODS = {
    "rapid reset": (rapid_reset, "resets"),
    "continuation": (
        lambda _: block(3, [], 0) + frames.frame(frames.CONTINUATION, 0, 3, b"\x82" * 100) * 100_000,
        "continuations",
    ),
    "ping": (lambda _: frames.frame(frames.PING, 0, 0, bytes(8)) * 200_000, "idle_frames"),
    "settings": (lambda _: frames.settings({3: 100}) * 200_000, "unacknowledged_settings"),
    "empty frames": (lambda _: frames.data_frame(1, b"", False) * 200_000, "idle_frames"),
    "hpack bomb": (lambda _: frames.frame(1, 4, 3, BIG_ENTRY + b"\xbe" * 2000) * 1000, "header_bytes"),
    "tiny headers": (lambda _: frames.frame(1, 4, 3, b"\x82" * 16_000) * 500, "header_fields"),
    "huge table": (lambda _: frames.frame(1, 4, 3, b"\x3f\xff\xff\xff\x7f"), "header_table"),
    "huge frame": (lambda _: frames.frame(0x42, 0, 0, bytes(15 * MIB)), "header_bytes"),
    "gzip bomb": (zipped_bomb, None),
    "4 GiB prefix": (lambda _: data(1, b"\x00\xff\xff\xff\xff" + bytes(80 * MIB)), None),
}


def converse(proxy, raw_server, start, method="/etcdserverpb.Watch/Watch"):
    """Sockets for both sides, with stream 1 open both ways."""
    sockets = {"client": start(dial(proxy.address)), "upstream": raw_server.accept()}
    zipped = ("grpc-encoding", "gzip")
    relay(sockets, "client", OPENINGS["client"] + block(1, request_headers(method, zipped)))
    relay(sockets, "upstream", OPENINGS["upstream"] + block(1, [*GRPC_RESPONSE, zipped]))
    return sockets


def relay(sockets, side, sent):
    with ThreadPoolExecutor() as pool:
        pool.submit(sockets[side].sendall, sent)
        arrived = read_exactly(sockets["upstream" if side == "client" else "client"], len(sent)) == sent
    assert arrived


@pytest.mark.parametrize("side", ["client", "upstream"])
def test_floods_cost_at_most_their_own_connection_its_inspection(side, guarded, raw_server, start):
    proxy = guarded("--limit-resets", 3000)
    for name, (flood, limit) in FLOODS.items():
        sockets = converse(proxy, raw_server, start)
        conn = proxy.wait_for("connection_open", client="{}:{}".format(*sockets["client"].getsockname()))["conn"]
        counted = proxy.metrics().value("h2scope_limits_passed_total", limit=limit) if limit else 0
        relay(sockets, side, flood(side))
        for sock in sockets.values():
            sock.close()
        close = proxy.wait_for("connection_close", conn=conn)
        passed = [(event["limit"], event.get("from")) for event in proxy.events("limit", conn=conn)]
        if limit in STILL_SEEN:
            assert (name, close["inspection"], proxy.events("inspection_lost", conn=conn)) == (name, "full", [])
            assert limit is None or proxy.metrics().value("h2scope_limits_passed_total", limit=limit) > counted
        else:
            assert (name, close["inspection"], passed) == (name, "blind", [(limit, side)])
    assert growth(proxy) < 60 * MIB and not proxy.events("internal_error")


def test_endless_method_names_lease_ids_and_streams(guarded, raw_server, start):
    proxy = guarded("--limit-leases", 1000, "--limit-streams", 5000)
    sockets = converse(proxy, raw_server, start, "/etcdserverpb.Lease/LeaseKeepAlive")
    relay(sockets, "client", data(1, b"".join(message(encode({1: n})) for n in range(1, 30_000))))
    header = {1: 1, 2: 1, 3: 1, 4: 1}
    relay(sockets, "upstream", data(1, b"".join(message(encode({1: header, 2: n, 3: 60})) for n in range(1, 30_000))))
    relay(sockets, "client", b"".join(block(n, request_headers(f"/endless/M{n}")) for n in ids(20_000)))
    for limit in ("leases", "methods", "streams"):
        proxy.wait_for("limit", limit=limit)
    assert len(proxy.metrics().select("h2scope_calls_total", listener="raw", grpc_code="OK")) == 201
    assert growth(proxy) < 40 * MIB


def test_a_reader_that_stops_reading_stops_its_sender(guarded, raw_server, start):
    proxy = guarded()
    client, served = start(dial(proxy.address)), raw_server.accept()
    served.settimeout(1)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while sent < 500 * MIB:
            sent += served.send(bytes(MIB))
    assert sent < 100 * MIB and growth(proxy) < 10 * MIB
    served.close()
    assert len(read_to_end(client)[0]) == sent


def test_a_handshake_that_never_ends(guarded, certs, start):
    proxy = guarded(raw=f"listen_cert: {certs.server.cert}, listen_key: {certs.server.key}, handshake_timeout: 500ms")
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        certs.client_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="localhost").do_handshake()
    whole = hello.read()
    for opening in (b"", whole[:40], whole):
        start(dial(proxy.address)).sendall(opening)
    wait_until(lambda: len(proxy.events("connection_close", error="TLS: the handshake timed out")) == 3)


def test_5000_silent_connections(guarded, raw_server, start):
    if usage.raise_descriptor_limit() < 11_000:
        pytest.skip("needs 11,000 file descriptors")
    proxy = guarded()
    before = usage.descriptors(proxy.pid)
    with contextlib.ExitStack() as sockets:
        for _ in range(50):
            for sock in [dial(proxy.address) for _ in range(100)] + [raw_server.accept() for _ in range(100)]:
                sockets.enter_context(sock)
        assert proxy.metrics().value("h2scope_connections_open", listener="raw") == 5000
    wait_until(lambda: usage.descriptors(proxy.pid) <= before, 60)


def test_no_file_descriptors_left(guarded, raw_server, start):
    proxy = guarded()
    _, hard = resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, (3, hard))
    waiting = start(dial(proxy.address))
    assert "Too many open files" in proxy.wait_for("limit", limit="connections")["effect"]
    resource.prlimit(proxy.pid, resource.RLIMIT_NOFILE, (hard, hard))
    relay({"client": waiting, "upstream": raw_server.accept()}, "client", b"served at last")
    assert not proxy.events("internal_error")


def test_an_upstream_that_flaps(guarded, raw_server):
    proxy = guarded()
    before = usage.descriptors(proxy.pid)
    for ending in itertools.islice(itertools.cycle([reset, socket.socket.close]), 300):
        with contextlib.suppress(ConnectionError), dial(proxy.address) as client:
            client.sendall(OPENINGS["client"] + block(1, request_headers("/a/B")))
            ending(raw_server.accept())
            assert read_to_end(client)[0] == b""
    raw_server.socket.close()
    for _ in range(100):
        with contextlib.suppress(ConnectionError), dial(proxy.address) as client:
            read_to_end(client)
    wait_until(lambda: len(proxy.events("connection_close", listener="raw")) == 400)
    wait_until(lambda: usage.descriptors(proxy.pid) <= before)
    assert len(proxy.findings()) < 6 and not proxy.events("internal_error")


def test_dns_that_hangs(service, start, monkeypatch):
    hanging, released, real = threading.Event(), threading.Event(), socket.getaddrinfo

    def resolver(host, *args, flags=0, **options):
        if host == "etcd.test" and not flags:
            host = "127.0.0.1"
            if hanging.is_set():
                released.wait(60)
        return real(host, *args, flags=flags, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    proxy = start(Proxy(f"etcd.test:{net.split(service.address)[1]}", connect_timeout="1s", no_probe=True))
    with healthy_calls(proxy.address):
        hanging.set()
        clients = [start(dial(proxy.address)) for _ in range(60)]
        assert {read_to_end(client)[1] for client in clients} == {"reset"}
        hanging.clear()
        assert start(Client(proxy.address)).unary(ECHO, b"back", wait_for_ready=True, timeout=20) == b"back"
    released.set()
    assert len(proxy.events("connection_close", error="name resolution timed out")) >= 60


def test_a_certificate_replaced_halfway(guarded, certs, tmp_path):
    (cert := tmp_path / "cert.pem").write_bytes(certs.server.cert.read_bytes())
    proxy = guarded(raw=f"listen_cert: {cert}, listen_key: {certs.server.key}")
    cert.write_bytes(cert.read_bytes()[:300])
    proxy.wait_for("certificates", action="rejected")
    with certs.client_context().wrap_socket(dial(proxy.address), server_hostname="localhost") as client:
        assert client.version()


def test_a_full_disk(guarded):
    proxy = guarded("--log", "/dev/full")
    lost = proxy.wait_for("log_dropped", sink="file")
    assert lost["error"] == "No space left on device" and lost["count"] >= 1


def test_a_scraper_that_stalls_and_grpc_on_the_admin_port(guarded, start):
    proxy = guarded()
    for _ in range(5):
        start(dial(proxy.admin)).sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500)
    assert start(Client(proxy.admin)).channel.unary_unary(ECHO).future(b"", timeout=20).code().name == "UNAVAILABLE"
    assert proxy.metrics().value("h2scope_internal_errors_total") == 0


def test_an_exception_in_a_detector(service, start, monkeypatch):
    def broken(*args):
        raise ZeroDivisionError("s3cret from the wire")

    monkeypatch.setattr(Rows, "shows", broken)
    proxy = start(Proxy(service.address))
    with healthy_calls(proxy.address):
        failed = start(Client(proxy.address)).channel.unary_unary(STATUS).future(b"INTERNAL oops")
        assert failed.details() == "oops"
        error = proxy.wait_for("internal_error")
    assert error.error == "ZeroDivisionError" and "s3cret" not in str(error)
