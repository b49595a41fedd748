"""The endings are those of Caddy 2.6.2."""

import pytest
from hyperframe.frame import DataFrame

from h2scope.wire import codes
from tests.support.scene import Scene

ENDINGS = {
    "write": lambda call: call.reset("upstream", codes.INTERNAL_ERROR),
    "read_timeout": lambda call: call.wire.send("upstream", DataFrame(call.id, flags=["END_STREAM"]).serialize()),
}


def end_calls(server, ending, ages):
    scene = Scene()
    wire = scene.dial()
    for age in ages:
        call = wire.start("/shop.Cart/Watch").ask({})
        wire.headers("upstream", call.id, {":status": "200", "content-type": "application/grpc", "server": server})
        wire.start("/shop.Cart/Add").ask({}, end=True).answer(b"").finish()
        scene.wait(age)
        ENDINGS[ending](call)
        scene.wait(3)
    return scene


@pytest.mark.parametrize("timer", ENDINGS)
def test_its_timers_get_its_own_advice(timer):
    finding = end_calls("Caddy", timer, [30, 30]).finding("stream-timeout")
    assert "Caddy" in finding.summary and f"`{timer}`" in finding.advice


def test_another_proxy_does_not():
    assert "Caddy" not in end_calls("nginx", "write", [30, 30]).finding("stream-timeout").advice


def test_its_resets_at_odd_ages_are_no_timer():
    findings = end_calls("Caddy", "write", [3.7, 23.4]).diagnosis.findings()
    assert [finding.kind for finding in findings] == ["failing-calls"]
