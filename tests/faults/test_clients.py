"""What real clients report for each fault and scenario."""

import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import net, node
from tests.support.etcd import Etcd, etcdctl
from tests.support.etcd_client import PUT, RANGE, EtcdClient, prefix_end
from tests.support.grpc_client import Client
from tests.support.grpc_service import CHAT, COUNT, ECHO, QUIET, SIZED, Service
from tests.support.protobuf import encode
from tests.support.scenarios import hurried


@pytest.fixture(scope="module")
def service():
    with Service() as running:
        yield running


@pytest.fixture(scope="module")
def shared_etcd():
    with Etcd() as running:
        yield running


def outcome(client, method=ECHO, request=b"hello", timeout=20):
    call = client.channel.unary_unary(method).future(request, timeout=timeout)
    return call.code().name, call.details()


CLOSING_GOAWAY = {"goaway": {"code": "ENHANCE_YOUR_CALM", "debug": "too_many_pings", "close_after": "0s"}}


@pytest.mark.parametrize("tls", [False, True], ids=["plaintext", "tls"])
@pytest.mark.parametrize(
    ("at", "do", "status", "text"),
    [
        ("request", {"rst_stream": {"code": "STREAM_CLOSED"}}, "INTERNAL", "RST_STREAM with error code 5"),
        ("request", {"rst_stream": {"code": "REFUSED_STREAM"}}, "UNAVAILABLE", "error code 7"),
        ("response", {"rst_stream": {"code": "CANCEL"}}, "CANCELLED", ""),
        ("request", {"goaway": {"graceful": True}}, "OK", ""),
        ("request", "goaway", "UNAVAILABLE", ""),
        ("response", CLOSING_GOAWAY, "UNAVAILABLE", "pings"),
        ("request", {"status": {"code": "ABORTED", "message": "naïve 100%"}}, "ABORTED", "naïve 100%"),
        ("request", {"http": {"status": 404, "body": "no"}}, "UNIMPLEMENTED", "404"),
        ("trailers", "end_stream", "UNKNOWN", "END_STREAM"),
        ("request", {"delay": {"duration": "50ms"}}, "OK", ""),
        ("request", {"delay": {"duration": "1m"}}, "DEADLINE_EXCEEDED", ""),
        ("response", {"throttle": {"rate": "1B/s"}}, "DEADLINE_EXCEEDED", ""),
        ("response", "stall", "DEADLINE_EXCEEDED", ""),
        ("request", "blackhole", "DEADLINE_EXCEEDED", ""),
        ("request_message", "drop", "UNIMPLEMENTED", "requires exactly one request"),
        ("response_message", [{"truncate": {"bytes": 2}}, {"rst_stream": {"code": 0}}], "INTERNAL", "error code 0"),
        ("response", {"close": {"how": "fin"}}, "UNAVAILABLE", "Socket closed"),
        ("response", {"close": {"how": "reset"}}, "UNAVAILABLE", "reset by peer"),
        ("connect", {"fragment": {"size": 1, "to": "both"}}, "OK", ""),
        # gRPC's C core does not support padded DATA.
        ("connect", {"fragment": {"size": 1, "padding": 9}}, "INTERNAL", "unsupported data flags"),
        ("connect", {"settings": {"max_concurrent_streams": 1}}, "OK", ""),
        ("response", {"ping": {"to": "upstream"}}, "OK", ""),
        ("connect", {"prepend": {"hex": "03"}}, "UNAVAILABLE", ""),
    ],
    ids=str,
)
def test_grpcio(at, do, status, text, tls, service, certs, h2scope_proxy, start):
    own = {"listen_cert": certs.server.cert, "listen_key": certs.server.key} if tls else {}
    proxy = h2scope_proxy(service.address, no_probe=True, **own)
    client = start(Client(proxy.address, ca=certs.ca if tls else None))
    if status == "DEADLINE_EXCEEDED":
        outcome(client)
    proxy.add_rule(at=at, do=do)
    code, details = outcome(client, timeout=0.7 if status == "DEADLINE_EXCEEDED" else 20)
    assert (code, text in details) == (status, True), details


@pytest.mark.parametrize("code", [0, 2, 5, 7, 8, 11, 12, 99])
def test_grpcio_and_grpc_js_report_a_reset_as_the_event_predicts(code, service, h2scope_proxy, start):
    proxy = h2scope_proxy(service.address)
    proxy.add_rule(do={"rst_stream": {"code": code}})
    reported = node.call(proxy.address, ECHO)
    predicted = proxy.wait_for("rst_stream").client_reports
    assert reported["name"] == predicted.partition(":")[0]
    assert predicted.partition(": ")[2].partition(" (")[0] in reported["details"]
    status, _ = outcome(start(Client(proxy.address)))
    assert status == proxy.events("rst_stream")[-1].client_reports.partition(":")[0]


@pytest.mark.parametrize(
    ("at", "goaway", "status"),
    [
        ("request", {}, "OK"),
        ("response", {"graceful": True}, "OK"),
        ("response", {"code": "INTERNAL_ERROR", "close_after": "0s"}, "INTERNAL"),
        ("response", CLOSING_GOAWAY["goaway"], "RESOURCE_EXHAUSTED"),
    ],
    ids=str,
)
def test_grpc_js_and_a_goaway(at, goaway, status, service, h2scope_proxy):
    proxy = h2scope_proxy(service.address)
    proxy.add_rule(at=at, times=1, do={"goaway": goaway})
    assert node.call(proxy.address, ECHO)["name"] == status


@pytest.mark.parametrize(
    ("at", "do", "error"),
    [
        ("request", {"rst_stream": {"code": "STREAM_CLOSED"}}, "RST_STREAM with error code: STREAM_CLOSED"),
        ("request", {"rst_stream": {"code": "FLOW_CONTROL_ERROR"}}, "ResourceExhausted"),
        ("request", {"rst_stream": {"code": "REFUSED_STREAM"}}, None),
        ("request", "goaway", None),
        ("response", {"goaway": {"graceful": True}}, None),
        ("response", CLOSING_GOAWAY, "Unavailable"),
    ],
    ids=str,
)
def test_etcdctl(at, do, error, shared_etcd, h2scope_proxy):
    proxy = h2scope_proxy(shared_etcd.address)
    proxy.add_rule(match={"method": PUT}, at=at, times=1, do=do)
    result = etcdctl(proxy.address, "put", "key", "value", check=False)
    assert error in result.stderr and result.returncode if error else result.stdout == "OK\n"


def test_connection_faults_on_tls_that_passes_through(start, certs, h2scope_proxy):
    proxy = h2scope_proxy(start(Service(tls=certs.server)).address, no_probe=True)
    proxy.add_rule(
        match={"protocol": "tls"}, at="connect", do=[{"fragment": {"size": 200}}, {"throttle": {"rate": "1MB/s"}}]
    )
    client = start(Client(proxy.address, ca=certs.ca))
    assert outcome(client)[0] == "OK"
    proxy.add_rule(at="now", do={"blackhole": {"to": "both"}})
    assert outcome(client, timeout=0.5)[0] == "DEADLINE_EXCEEDED"
    proxy.clear_rules()
    assert outcome(client)[0] == "OK"
    proxy.add_rule(at="connect", do={"close": {"after_bytes": 100}})
    with pytest.raises((ssl.SSLError, ConnectionError)):
        certs.client_context(alpn=["h2"]).wrap_socket(start(net.connect(proxy.address)), server_hostname="localhost")


def test_5000_puts_with_every_other_one_refused(etcd, run_proxy, start):
    proxy = run_proxy("--upstream", etcd.address, "--faults", "api")
    client = start(EtcdClient(proxy.address))
    watch = start(client.watch("k/", prefix_end(b"k/")))
    proxy.arm({"match": {"method": PUT}, "every": 2, "do": {"rst_stream": {"code": "REFUSED_STREAM"}}})
    put = client.channel.unary_unary(PUT)
    acknowledged = set()
    for first in range(0, 5000, 50):
        keys = [b"k/%04d" % number for number in range(first, first + 50)]
        calls = [put.future(encode({1: key, 2: key.ljust(1024)}), timeout=60) for key in keys]
        acknowledged |= {key for key, call in zip(keys, calls, strict=True) if call.code() is grpc.StatusCode.OK}

    stored = start(EtcdClient(etcd.address)).call(RANGE, {1: "k/", 2: prefix_end(b"k/")}).messages(2)
    assert len(acknowledged) == 2500
    assert {pair.data(1): pair.data(5) for pair in stored} == {key: key.ljust(1024) for key in acknowledged}
    changes = []
    while len(changes) < 2500:
        changes += watch.changes()
    assert [revision for revision, _, _ in changes] == list(range(2, 2502))
    assert {key for _, key, _ in changes} == acknowledged
    assert len(proxy.events("connection_open")) == 1


@pytest.mark.parametrize(
    ("name", "method", "request_body", "status", "text"),
    [
        ("idle-cut", QUIET, b"", "UNAVAILABLE", "Socket closed"),
        ("mesh-stream-timeout", COUNT, b"10000 1 0.01", "INTERNAL", "error code 0"),
        ("max-connection-age", COUNT, b"10000 1 0.01", "UNAVAILABLE", ""),
        ("missing-trailers", COUNT, b"2", "UNKNOWN", "END_STREAM"),
        ("bad-gateway", COUNT, b"2", "UNAVAILABLE", "502"),
    ],
)
def test_scenarios_of_the_hops_between(name, method, request_body, status, text, service, h2scope_proxy, start):
    proxy = h2scope_proxy(service.address, no_probe=True)
    proxy.add_rules(hurried(name))
    with pytest.raises(grpc.RpcError) as failure:
        list(start(Client(proxy.address)).server_stream(method, request_body, timeout=30))
    assert (failure.value.code().name, text in failure.value.details()) == (status, True)
    if name == "max-connection-age":
        assert {goaway.debug for goaway in proxy.events("goaway", from_="proxy")} == {"max_age"}


def test_the_scenario_no_leader(shared_etcd, h2scope_proxy, start):
    proxy = h2scope_proxy(shared_etcd.address, no_probe=True)
    client = start(EtcdClient(proxy.address))
    strict, patient = start(client.watch("key", metadata=[("hasleader", "true")])), start(client.watch("key"))
    proxy.add_rules(hurried("no-leader"))
    assert outcome(client, RANGE, b"\x0a\x01k") == ("UNAVAILABLE", "etcdserver: request timed out")
    assert strict.call.details() == "etcdserver: no leader" and not patient.call.done()


def test_the_scenario_lost_answer(shared_etcd, h2scope_proxy, start):
    proxy = h2scope_proxy(shared_etcd.address)
    proxy.add_rules("lost-answer")
    client = start(EtcdClient(proxy.address))
    assert outcome(client, PUT, encode({1: "lost", 2: "applied"}))[0] == proxy.wait_for("call").status == "INTERNAL"
    assert client.get("lost") == b"applied"


def test_the_scenario_reset_after_resume(shared_etcd, h2scope_proxy, start):
    proxy = h2scope_proxy(shared_etcd.address)
    proxy.add_rules("reset-after-resume")
    client = start(EtcdClient(proxy.address))
    first = start(client.watch("resumed"))
    client.put("resumed", "seen")
    [(revision, _, _)] = first.changes()
    client.put("resumed", "missed")
    assert first.call.code() is grpc.StatusCode.INTERNAL
    second = start(client.watch("resumed", start_revision=revision + 1))
    assert second.call.code() is grpc.StatusCode.INTERNAL
    assert start(client.watch("resumed", start_revision=revision + 1)).changes()[0][2] == b"missed"


def test_the_scenario_clean_end(shared_etcd, h2scope_proxy, start):
    proxy = h2scope_proxy(shared_etcd.address)
    client = start(EtcdClient(proxy.address))
    watch, renewals = start(client.watch("key")), start(client.keep_alive())
    renewals.renew(client.grant(60))
    proxy.add_rules("clean-end")
    assert [stream.call.code() for stream in (watch, renewals)] == [grpc.StatusCode.OK] * 2


def test_the_scenario_slow_watch(shared_etcd, h2scope_proxy, start):
    proxy = h2scope_proxy(shared_etcd.address)
    [rule] = proxy.add_rules("slow-watch")
    client = start(EtcdClient(proxy.address))
    watch = start(client.watch("slow"))
    assert rule.fired == 0
    began = time.monotonic()
    client.put("slow", "event")
    assert watch.changes()[0][2] == b"event" and time.monotonic() - began >= 2


def large_unary(client):
    call = client.channel.unary_unary(SIZED).future(b"314159".rjust(271_828), timeout=100)
    return call.code() is grpc.StatusCode.OK and len(call.result()) == 314_159


@pytest.mark.parametrize(
    ("name", "succeeds", "received"),
    [
        ("rst-after-header", False, 0),
        ("rst-during-data", False, 157_084),
        ("rst-after-data", False, 314_164),
        ("ping", True, 314_164),
        ("no-df-padding", True, 314_164),
    ],
)
def test_negative_interop_cases(name, succeeds, received, service, h2scope_proxy, start):
    proxy = h2scope_proxy(service.address, log_calls=True)
    proxy.add_rules(f"interop-{name}")
    assert large_unary(start(Client(proxy.address))) == succeeds
    assert proxy.wait_for("call").response.bytes == received
    assert len(proxy.events("fault", fault="ping")) == (4 if name == "ping" else 0)


def test_the_interop_case_data_frame_padding(service, h2scope_proxy):
    proxy = h2scope_proxy(service.address, log_calls=True)
    proxy.add_rules("interop-data-frame-padding")
    assert node.call(proxy.address, SIZED, b"314159")["name"] == "OK"
    assert proxy.wait_for("call").response.bytes == 314_164


def test_the_interop_case_goaway(service, h2scope_proxy, start):
    proxy = h2scope_proxy(service.address, log_calls=True)
    proxy.add_rules("interop-goaway")
    client = start(Client(proxy.address))
    assert large_unary(client) and large_unary(client)
    assert [call.conn for call in proxy.events("call")] == [1, 2]


def test_the_interop_case_max_streams(service, h2scope_proxy, start):
    proxy = h2scope_proxy(service.address)
    proxy.add_rules("interop-max-streams")
    client = start(Client(proxy.address))
    assert large_unary(client)
    with ThreadPoolExecutor(10) as pool:
        assert all(pool.map(large_unary, [client] * 10))
    with client.duplex(CHAT) as only_stream:
        only_stream.send(b"")
        only_stream.receive()
        assert outcome(client, timeout=0.5)[0] == "DEADLINE_EXCEEDED"
