"""Storms on real sockets, at a size that shows what is logged and let go. The benchmark has the times."""

import contextlib
import fcntl
import json
import select
import signal
import socket
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from bench import storms
from bench.h2server import BareServer
from h2scope.wire import frames
from tests.support import usage
from tests.support.etcd_client import PUT, EtcdClient
from tests.support.raw import RawServer, dial, read_exactly, read_to_end, reset
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

MIB = 1 << 20
UNKNOWN_FRAME = frames.frame(0xEE, 0, 0, bytes(16_000))


@pytest.fixture
def server(start):
    return start(BareServer())


def test_healthy_sinks_lose_nothing_of_a_storm_many_times_their_buffer(server, run_proxy, tmp_path):
    proxy = run_proxy("--upstream", server.address, "--log", tmp_path / "log", "--limit-log-buffer", "1MiB")
    list(storms.cancels(proxy.address, 2000))
    list(storms.cuts(proxy.address, server, 8000, 2))
    assert proxy.stop() == 0
    for logged in (proxy.events(), [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]):
        kinds = [event["event"] for event in logged]
        assert [kinds.count(kind) for kind in ("rst_stream", "call", "log_dropped")] == [2000, 10_000, 0]
        assert "connection-cut" in {event.get("kind") for event in logged}


def test_clients_that_die_with_data_unread_are_let_go_at_once(server, run_proxy):
    proxy = run_proxy("--upstream", server.address, "--limit-connections", 40)
    before = usage.descriptors(proxy.pid)
    for died in (40, 80):
        list(storms.deaths(proxy.address, 40))
        wait_until(lambda died=died: len(proxy.events("connection_close")) == died)
        wait_until(lambda: usage.descriptors(proxy.pid) <= before, 20)  # a dead socket was once kept for 30 s
    assert not proxy.events("limit") and proxy.metrics().value("h2scope_buffered_bytes") == 0


def test_many_tls_clients_at_once_all_get_through(server, run_proxy, certs):
    keys = ("--listen-cert", certs.server.cert, "--listen-key", certs.server.key)
    proxy = run_proxy("--upstream", server.address, *keys)
    list(storms.handshakes(proxy.address, certs.client_context(alpn=["h2"]), 100))
    wait_until(lambda: len(proxy.events("connection_close")) == 100)
    assert proxy.metrics().value("h2scope_queue_wait_max_seconds", work="setups") > 0
    assert not proxy.events("internal_error")


def test_connections_inside_huge_frames_share_one_bound(run_proxy, start):
    server = start(RawServer())
    proxy = run_proxy("--upstream", server.address, "--no-probe", "--limit-total-buffer-bytes", "8MiB")
    sent = frames.PREFACE + frames.settings({}) + frames.frame(frames.HEADERS, frames.END_HEADERS, 1, bytes(MIB))[:-1]
    with ThreadPoolExecutor() as pool:
        for _ in range(20):
            pool.submit(start(dial(proxy.address)).sendall, sent)
            with server.accept().makefile("rb") as arriving:
                assert arriving.read(len(sent)) == sent
    metrics = proxy.metrics()
    assert metrics.value("h2scope_buffered_bytes") <= 8 * MIB
    assert metrics.value("h2scope_connections_open", inspection="full") == 8


def test_a_reset_reaches_an_upstream_that_is_not_reading(run_proxy, start):
    server = start(RawServer())
    proxy = run_proxy("--upstream", server.address, "--no-probe")
    client, served = dial(proxy.address), server.accept()
    client.settimeout(0.3)
    with contextlib.suppress(TimeoutError):
        while True:
            client.send(bytes(MIB))
    reset(client)
    assert proxy.wait_for("connection_close", from_="client")["how"] == "reset"
    poll = select.poll()
    poll.register(served, select.POLLERR)
    assert poll.poll(20_000)


@pytest.mark.parametrize("fin_first", [False, True])
def test_last_words_before_a_reset_are_logged_though_the_client_is_not_reading(run_proxy, start, fin_first):
    server = start(RawServer())
    proxy = run_proxy("--upstream", server.address, "--no-probe")
    client, served = start(dial(proxy.address)), server.accept()
    opening = frames.PREFACE + frames.settings({})
    client.sendall(opening)
    assert read_exactly(served, len(opening)) == opening
    sent = bytearray()

    def deliver(data):
        served.sendall(data)
        sent.extend(data)
        wait_until(lambda: fcntl.ioctl(served, termios.TIOCOUTQ, bytes(4)) == bytes(4))

    deliver(frames.settings({}))
    # Until the proxy has stopped reading, but its socket still has room.
    while proxy.metrics().value("h2scope_bytes_total", **{"from": "upstream"}) > len(sent) - 2 * len(UNKNOWN_FRAME):
        deliver(UNKNOWN_FRAME)
    deliver(frames.rst_stream(1, 2) + frames.goaway(0, 11, b"too_many_pings"))
    if fin_first:
        served.shutdown(socket.SHUT_WR)
    reset(served)
    proxy.wait_for("connection_close", from_="upstream", upstream_bytes=len(sent))
    assert [event["code"] for event in proxy.events("rst_stream") + proxy.events("goaway")] == [
        "INTERNAL_ERROR", "ENHANCE_YOUR_CALM"
    ]  # fmt: skip
    received, how = read_to_end(client)
    assert how == "reset" and sent.startswith(received) and not proxy.events("internal_error")


def test_on_sigterm_every_write_that_reached_the_proxy_succeeds_or_is_logged_as_cut(etcd, run_proxy, start):
    proxy = run_proxy("--upstream", etcd.address, "--drain-time", "1s", "--log-calls")
    client, done = start(EtcdClient(proxy.address)), []
    under_way = threading.Event()

    def write():
        with contextlib.suppress(grpc.RpcError):
            while True:
                done.append(client.put(b"key", b"value"))
                under_way.set()

    with ThreadPoolExecutor(16) as pool:
        writers = [pool.submit(write) for _ in range(16)]
        assert under_way.wait(30)
        proxy.signal(signal.SIGTERM)
    assert [writer.result() for writer in writers] == [None] * 16 and proxy.wait() == 0
    cut, close = proxy.events("call", method=PUT, ended="cut"), proxy.events("connection_close")[0]
    assert len(proxy.events("call", method=PUT, status="OK")) == len(done)
    assert len(cut) == close["streams_cut_count"] == close["calls"] - len(done) and close["age_s"] >= 1
