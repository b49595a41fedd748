"""`h2scope tail`, the ids in a call's event, and the parameters of the admin API."""

import json

import pytest

from h2scope.state.taps import Tap
from tests.support import net
from tests.support.cli import EXECUTABLE, RunningProxy, h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import PUT, RANGE, EtcdClient
from tests.support.h2load import h2load
from tests.support.process import EventProcess, Process
from tests.support.protobuf import encode
from tests.support.scene import Scene
from tests.support.waiting import wait_until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture(scope="module")
def proxy():
    with Etcd() as etcd, RunningProxy("--upstream", etcd.address, "--faults", "api") as running:
        yield running


def follow(start, proxy, *options, kind=EventProcess):
    tail = start(kind([EXECUTABLE, "tail", "--admin", proxy.admin, *options]))
    wait_until(lambda: "following" in tail.log(), 60, tail.log)
    return tail


def test_each_filter_gets_its_calls_and_no_key_is_shown(proxy, start):
    filters = {
        "--client=other": ["3"],
        "--method=Put": ["1", "3", "slow"],
        "--key=/app/pods": ["1", "2"],
        "--slower-than=1500ms": ["slow"],
    }
    tails = {option: follow(start, proxy, option, "--json") for option in filters}
    text = follow(start, proxy, "--method", "KV/R*", "--client", "127.0.0.*", kind=Process)
    one = start(EtcdClient(proxy.address))
    other = start(EtcdClient(proxy.address, options=[("grpc.primary_user_agent", "other/2")]))
    one.put("/app/pods/secret", "x", metadata=[("x-request-id", "1")])
    one.get("/app/pods/secret", metadata=[("x-request-id", "2"), ("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01")])
    other.put("/app/podsecret", "x", metadata=[("x-request-id", "3")])
    proxy.arm({"match": {"method": PUT}, "times": 2, "do": {"delay": {"duration": "1600ms"}}})
    one.put("/elsewhere", "x", metadata=[("x-request-id", "slow")])
    other.put("/app/pods/last", "x", metadata=[("x-request-id", "last")])
    for option, tail in tails.items():
        tail.wait_for("call", request_id="last")
        assert [event["request_id"] for event in tail.events()] == [*filters[option], "last"], option
        assert "secret" not in "".join(tail.lines) and "/app" not in "".join(tail.lines)
    assert "whole segments" in tails["--key=/app/pods"].log()
    _, line = wait_until(lambda: TRACE in text.log() and text.log().splitlines())
    assert f"OK        {RANGE}" in line and "127.0.0.1:" in line and f"trace {TRACE}  request 2" in line
    assert proxy.events("call") == []


def test_a_reader_that_stands_still_holds_up_no_call_and_is_told_what_it_missed(proxy, start):
    tail = follow(start, proxy, "--json")
    tail.pause()
    assert (
        h2load(proxy.address, RANGE, encode({1: "k"}), f"-Hx-request-id: {'x' * 128}", calls=20_000, streams=100).failed
        == 0
    )
    tail.resume()

    def is_accounted_for():
        missed = sum(event["count"] for event in tail.events("log_dropped"))
        return len(tail.events("call")) + missed == 20_000 or "was not read for 10 s" in tail.log()

    wait_until(is_accounted_for, 60, interval=0.3)


def test_a_full_tap_only_counts_and_without_any_no_key_is_read():
    scene, tap = Scene(), Tap(lambda link, stream, now: True, needs_keys=True)
    wire = scene.dial()
    scene.scope.set_taps([tap])
    wire.read()
    tap.put(b"x" * (2 << 20))
    wire.read()
    wire.fail(PUT, "failed")
    lines, missed = tap.take()
    assert (json.loads(lines[0])["method"], len(lines), missed) == (RANGE, 2, 2)
    scene.scope.set_taps([])
    assert not scene.scope.reads_keys()


@pytest.mark.parametrize(
    ("traceparent", "trace_id"),
    [
        (f"00-{TRACE}-00f067aa0ba902b7-01", TRACE),
        (f"01-{TRACE}-00f067aa0ba902b7-01-more", TRACE),
        (f"00-{'0' * 32}-00f067aa0ba902b7-01", None),
        ("secret", None),
    ],
)
def test_a_failed_call_names_its_client_and_its_trace(traceparent, trace_id):
    scene = Scene()
    wire = scene.dial()
    call = wire.start(PUT, traceparent=traceparent, **{"x-request-id": "r" * 500, "user-agent": "mine/1"})
    wire.start(PUT, **{"user-agent": "later/1"})
    call.finish(14)
    (event,) = scene.events("call")
    assert (event.client, event.user_agent) == ("127.0.0.1:50000", "mine/1")
    assert (event.trace_id, event.request_id) == (trace_id, "r" * 128)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/api/events?method=Put", "no parameter 'method'; it takes after; /api/tail filters calls"),
        ("/api/history?event=call", "no parameter 'event'"),
        ("/api/findings?open", "it takes none"),
        ("/api/tail?slower_than=5", "has no unit"),
        ("/api/top?by=key", "one of client, method, prefix"),
        ("/api/top?listener=b", "no listener is named 'b'; there are default"),
    ],
)
def test_a_parameter_that_would_be_ignored_is_refused(proxy, path, said):
    response = net.request(proxy.admin, path)
    assert response.status == 400 and said in json.loads(response.body)["error"]


def test_scrapers_and_health_checks_may_add_parameters(proxy):
    assert [net.request(proxy.admin, f"{path}?module=x").status for path in ("/metrics", "/healthz", "/")] == [200] * 3


@pytest.mark.parametrize("command", ["top", "tail"])
def test_a_wrong_address_is_named(proxy, command):
    nobody = h2scope(command, "--admin", net.free_address())
    assert nobody.returncode == 2 and "cannot reach a proxy" in nobody.stderr
    stranger = h2scope(command, "--admin", proxy.address)
    assert stranger.returncode == 2 and "does not answer as h2scope's admin port" in stranger.stderr
