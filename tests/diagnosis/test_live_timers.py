"""Streams and connections that a hop's timer or a server's policy ends."""

import time

import pytest

from tests.support import net, node
from tests.support.etcd_client import EtcdClient
from tests.support.grpc_client import Client
from tests.support.grpc_service import CHAT, COUNT, ECHO, QUIET, SLOW, Service
from tests.support.hops import HAProxy, Nghttpx, Nginx
from tests.support.prometheus import Metrics
from tests.support.waiting import wait_until
from tests.support.watched import fails

pytestmark = pytest.mark.long

FAST_PINGS = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]


def open_request(client, method=CHAT, message=b"hello"):
    call = client.duplex(method)
    call.send(message)
    return call.call


def expect_timer(proxy, provoke, *phrases, **fields):
    """On a loaded machine a timer can fire too late to look like one. That call is then left open, and made again."""
    left_open = []
    for attempt in range(1, 6):
        provoke()
        wait_until(lambda made=attempt: sum(finding.count for finding in proxy.findings()) >= made)
        if proxy.events("finding", kind="stream-timeout"):
            break
        left_open = ["failing-calls", "missing-trailers"]
    proxy.expect("stream-timeout", *phrases, beside=left_open, **fields)


def test_nginx_read_timeout(start, through, server):
    proxy, client = through(start(Nginx(server.address, location="grpc_read_timeout 1s;")).address)
    expect_timer(
        proxy,
        lambda: fails(client.server_stream, QUIET),
        "(nginx)",
        "INTERNAL_ERROR",
        "of silence",
        "grpc_read_timeout",
        injected=False,
    )


def test_backend_that_stops_after_a_round_silence_is_no_timer(start, through, etcd):
    proxy, _ = through(start(Nginx(etcd.address)).address)
    watch = start(EtcdClient(proxy.address)).watch("k")
    time.sleep(1)  # the silence is the point
    etcd.kill()
    fails(lambda: watch.call)
    # On a slow machine the silence is not round, and the reset is left open.
    found = wait_until(proxy.findings)
    assert [finding.kind for finding in found] in (["connection-cut"], ["failing-calls"])


def test_nginx_body_timeout_is_not_a_protocol_violation(start, through, server):
    proxy, client = through(start(Nginx(server.address, location="client_body_timeout 1s;")).address)
    expect_timer(proxy, lambda: fails(open_request, client), "PROTOCOL_ERROR", "still open", "client_body_timeout")


@pytest.mark.parametrize("call", [lambda client: client.server_stream(QUIET), open_request], ids=["closed", "open"])
def test_haproxy_server_timeout(start, through, server, call):
    proxy, client = through(start(HAProxy(server.address, settings="timeout server 1s")).address)
    expect_timer(proxy, lambda: fails(call, client), "HAProxy, by its SETTINGS", "without trailers", "timeout server")


def test_nghttpx_timer_on_a_quiet_client_fires_while_responses_flow(start, through, server):
    proxy, client = through(start(Nghttpx(server.address, "--stream-read-timeout=1s")).address)
    expect_timer(proxy, lambda: fails(open_request, client, COUNT, b"100 1 0.15"), "nghttpx", "--stream-read-timeout")


def test_nghttpx_backend_timeout(start, through, server):
    proxy, client = through(start(Nghttpx(server.address, "--backend-read-timeout=1s")).address)
    expect_timer(proxy, lambda: fails(client.server_stream, QUIET), "of silence", "--backend-read-timeout")


@pytest.mark.parametrize(
    ("hop", "confidence"),
    [
        # nginx also answers 504 when it cannot connect.
        (lambda address: Nginx(address, location="grpc_read_timeout 500ms;"), "possible"),
        (lambda address: HAProxy(address, settings="timeout server 500ms"), "likely"),
    ],
    ids=["nginx", "haproxy"],
)
def test_slow_first_answer(start, through, server, hop, confidence):
    proxy, client = through(start(hop(server.address)).address)
    fails(client.unary, SLOW)
    proxy.expect("stream-timeout", "HTTP 504", confidence=confidence)


@pytest.mark.parametrize("code", ["NO_ERROR", "PROTOCOL_ERROR"], ids=["envoy", "alb"])
def test_idle_stream_timer_of_a_mesh_or_balancer(through, server, code):
    proxy, client = through(server.address, rules=[{"at": {"idle": "1s"}, "do": {"rst_stream": {"code": code}}}])
    expect_timer(proxy, lambda: fails(client.server_stream, QUIET), code, "of silence", injected=True)


def test_total_lifetime_cap(through, server):
    proxy, client = through(server.address, rules=[{"at": {"age": "1s"}, "do": {"rst_stream": {"code": "NO_ERROR"}}}])
    expect_timer(
        proxy,
        lambda: fails(client.server_stream, COUNT, b"1000 1 0.05"),
        "at the age of",
        "total time",
        injected=True,
    )


def test_own_deadline(through, server):
    proxy, client = through(server.address)
    client.unary(ECHO)
    for _ in range(2):
        fails(client.unary, SLOW, timeout=0.3)
        client.unary(ECHO)
    proxy.expect("failing-calls", "within the client's deadline")


def test_tcp_idle_cut(start, through, server):
    proxy, client = through(start(HAProxy(server.address, mode="tcp", settings="timeout client 1s")).address)
    for nth in range(1, 6):
        fails(client.server_stream, QUIET, wait_for_ready=True)
        proxy.wait_for("connection_close", nth=nth)
        if proxy.alarms():
            break
    proxy.expect("connection-cut", "no GOAWAY", "of silence", "keepalive", severity="warning")


def test_forgotten_flow_is_reset_at_the_next_write(through, server):
    rule = {"at": "request_message", "skip": 1, "do": {"close": {"how": "reset"}}}
    proxy, client = through(server.address, rules=[rule])
    call = client.duplex(CHAT)
    call.send(b"one")
    call.receive()
    call.send(b"two")
    fails(lambda: call.call)
    proxy.expect("connection-cut", "reset the connection", severity="warning", injected=True)


def test_pings_too_frequent(through, server):
    proxy, client = through(server.address, options=FAST_PINGS)
    fails(client.server_stream, QUIET)
    proxy.expect("too-many-pings", "come too often", "grpc.keepalive_time_ms", severity="error")


def test_pings_with_no_calls(start, watch, plain_etcd):
    proxy = watch(plain_etcd.address)
    client = start(Client(proxy.address, options=[*FAST_PINGS, ("grpc.keepalive_permit_without_calls", 1)]))
    client.unary("/etcdserverpb.Maintenance/Status")
    proxy.expect("too-many-pings", "with no call open", "grpc.keepalive_permit_without_calls")


def test_maximum_age(start, through):
    aged = start(Service(options=[("grpc.max_connection_age_ms", 500), ("grpc.max_connection_age_grace_ms", 300)]))
    proxy, client = through(aged.address)
    fails(client.server_stream, QUIET)
    proxy.expect("connection-cut", "max_age", "grace", severity="warning")


def test_graceful_stop_is_no_alarm(through, service):
    proxy, client = through(service.address)
    call = client.server_stream(QUIET)
    next(call)
    service.stop(0.2)
    fails(lambda: call)
    proxy.expect("connection-cut", "restart", severity="info", beside=["upstream-down"])
    assert not proxy.alarms()


def test_request_quota(start, through, server):
    nginx = start(Nginx(server.address, server="keepalive_requests 2;"))
    proxy, client = through(nginx.address, admin="127.0.0.1:0", options=[("grpc.enable_retries", 0)])
    client.unary(ECHO)
    nginx.pause()
    calls = [client.channel.unary_unary(SLOW).future(b"0.2") for _ in range(5)]
    wait_until(lambda: Metrics(net.request(proxy.admin_address, "/metrics").text).value("h2scope_streams_open") == 5)
    nginx.resume()
    assert any(call.exception() for call in calls)
    proxy.expect("connection-cut", "after 2 calls", "keepalive_requests")


@pytest.mark.parametrize(
    "retiring",
    [
        lambda address: Nginx(address, server="keepalive_timeout 300ms;"),
        lambda address: HAProxy(address, settings="timeout client 300ms"),
        lambda _: Service(options=[("grpc.max_connection_idle_ms", 300)]),
    ],
    ids=["nginx", "haproxy", "grpcio"],
)
def test_idle_connection_retired_is_harmless(start, through, server, retiring):
    proxy, client = through(start(retiring(server.address)).address)
    client.unary(ECHO)
    proxy.wait_for("goaway", from_="upstream")
    client.close()
    proxy.wait_idle()
    assert not proxy.findings()


def test_reset_budget_spent(through, server):
    goaway = {"code": "ENHANCE_YOUR_CALM", "debug": "too_many_internal_resets"}
    proxy, client = through(server.address, rules=[{"at": "response", "times": 1, "do": {"goaway": goaway}}])
    call = client.server_stream(QUIET)
    proxy.expect("connection-cut", "too many stream resets", injected=True)
    call.cancel()


def test_node_memory_guard(watch, server):
    proxy = watch(server.address, rules=[{"do": {"rst_stream": {"code": "ENHANCE_YOUR_CALM"}}}])
    assert "Bandwidth exhausted" in node.call(proxy.address, ECHO)["details"]
    proxy.expect("failing-calls", "not bandwidth", injected=True)


def test_reset_that_a_hop_rewrote(through, server):
    proxy, client = through(server.address, rules=[{"at": "trailers", "do": {"rst_stream": {"code": "CANCEL"}}}])
    fails(client.unary, ECHO)
    proxy.expect("failing-calls", "RST_STREAM CANCEL", "may change the code", injected=True)
