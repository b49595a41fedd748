"""Calls that are retried with no pause, on any gRPC service, and busy or patient clients that are not storms."""

import pytest

from tests.etcd.conduct import accused, words
from tests.support.etcd_client import WATCH

pytestmark = pytest.mark.scene

ORDER = "/shop.Orders/Place"
UNAVAILABLE, NOT_FOUND = 14, 5


def fail(scene, wires, rate, seconds=1.5, method=ORDER, status=UNAVAILABLE):
    """Each of the connections makes `rate` calls a second, and they take turns."""
    for _ in range(int(rate * seconds)):
        for wire in wires:
            wire.fail(method, "down", status)
            scene.wait(1 / rate / len(wires))


@pytest.mark.parametrize("method", [ORDER, WATCH])
def test_a_loop_with_no_pause(scene, method):
    fail(scene, [scene.dial()], 200, method=method)
    found = scene.finding("retry-storm")
    assert (found.severity, found.count) == ("warning", 1)
    assert found.summary.startswith(f"A client retries {method} 20")
    assert "calls in a row failed" in words(found)


def test_a_rule_only_exposes_it_and_the_end_of_the_run_tells_it(scene):
    scene.arm({"name": "refuse", "do": {"status": {"code": "UNAVAILABLE"}}})
    wire = scene.dial()
    for _ in range(100):
        wire.start(ORDER).ask({}, end=True)
        scene.wait(0.005)
    assert accused(scene) == ["retry-storm"]
    assert scene.finding("retry-storm").advice.startswith("Retries at this rate")


def test_a_new_connection_for_each_try(scene):
    for _ in range(70):
        wire = scene.dial()
        wire.fail(ORDER, "down")
        wire.close("client")
        scene.wait(0.01)
    assert accused(scene) == ["retry-storm"]


@pytest.mark.parametrize(("clients", "rate"), [(1, 20), (1, 40), (6, 20)])
def test_clients_that_pause_as_etcdctl_does(scene, clients, rate):
    fail(scene, [scene.dial() for _ in range(clients)], rate, seconds=3)
    assert accused(scene) == []


def test_many_streams_on_one_connection_that_each_pause(scene):
    wire = scene.dial()
    for call in [wire.start(WATCH) for _ in range(8)]:
        scene.wait(0.001)
        call.finish(UNAVAILABLE, "etcdserver: no leader")
    fail(scene, [wire], 8 * 30, method=WATCH)
    assert accused(scene) == []


def test_a_client_that_was_as_busy_before(scene):
    wire = scene.dial()
    for _ in range(200):
        wire.unary(ORDER)
        scene.wait(0.01)
    fail(scene, [wire], 150)
    assert accused(scene) == []


def test_answers_that_a_client_expects(scene):
    fail(scene, [scene.dial()], 100, status=NOT_FOUND)
    assert accused(scene) == []


def test_different_requests_are_no_retries(scene):
    wire = scene.dial()
    for number in range(150):
        wire.start(ORDER).ask({1: bytes(number % 10)}, end=True).finish(UNAVAILABLE, "down")
        scene.wait(0.01)
    assert accused(scene) == []


def test_a_back_off_that_begins_with_a_few_quick_tries(scene):
    wire, pause = scene.dial(), 0.001
    for _ in range(60):
        wire.fail(WATCH, "etcdserver: no leader")
        scene.wait(pause)
        pause = min(pause * 1.25, 0.1)
    assert accused(scene) == []
