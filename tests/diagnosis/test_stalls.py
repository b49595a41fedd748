"""h2scope's own stall is named, and no one else is blamed for it."""

from itertools import accumulate

import pytest

from h2scope.app.loop_health import Pulse
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.state.observations import Stalled
from h2scope.state.scope import Scope
from h2scope.wire import codes
from tests.support.cli import RunningProxy
from tests.support.etcd_client import RANGE, WATCH, EtcdClient
from tests.support.scene import Scene, header
from tests.support.waiting import wait_until
from tests.support.watched import fails


def kinds(scene):
    return [finding.kind for finding in scene.findings()]


def miss_deadlines(scene, let_time_pass):
    wire = scene.dial()
    wire.read()
    calls = [wire.start(RANGE, timeout=5).ask({}, end=True) for _ in range(3)]
    let_time_pass(6)
    for call in calls:
        call.reset("client", codes.CANCEL)
    wire.read()
    scene.wait(5)


@pytest.mark.scene
def test_deadlines_that_pass_in_a_stall_are_not_the_servers_fault():
    scene = Scene()
    miss_deadlines(scene, scene.stall)
    (finding,) = scene.findings()
    assert (finding.kind, finding.severity, finding.count) == ("proxy-stalled", "warning", 3)
    assert "stood still for 6s" in finding.summary and finding.evidence[0].startswith("3 failures")
    assert not scene.diagnosis.take_wishes()


def test_all_failures_are_told_although_they_were_read_before_the_stall_was_noticed():
    def stall(seconds):
        scene.now += seconds
        scene.scope.observe(Stalled(scene.now - seconds, 1, seconds, at=scene.now + 0.01))

    scene = Scene()
    miss_deadlines(scene, stall)
    (finding,) = scene.findings()
    assert finding.evidence[0].startswith("3 failures") and len(finding.evidence) == 4


@pytest.mark.scene
def test_the_same_deadlines_are_judged_once_the_stall_is_past():
    scene = Scene()
    scene.stall(6)
    scene.wait(2)
    miss_deadlines(scene, scene.wait)
    assert kinds(scene) == ["failing-calls"]


@pytest.mark.scene
def test_a_stall_that_harms_nothing_is_no_alarm():
    scene = Scene()
    call = scene.dial().start(RANGE, timeout=60).ask({}, end=True)
    scene.stall(2.5)
    scene.wait(0.01)
    call.answer(header()).finish()
    scene.wait(5)
    assert (kinds(scene), scene.alarms, scene.diagnosis.take_wishes()) == (["proxy-stalled"], set(), [])


@pytest.mark.scene
def test_a_long_stall_is_a_warning_though_only_a_new_client_met_it():
    scene = Scene()
    scene.stall(12)
    scene.dial(settings=False).close("client")
    assert scene.alarms == {"proxy-stalled"}


@pytest.mark.scene
def test_a_call_that_was_sent_and_given_up_within_a_stall_is_a_failure():
    scene = Scene()
    wire = scene.dial()
    scene.stall(2)
    wire.start(RANGE, timeout=1).ask({}, end=True).reset("client", codes.CANCEL)
    assert scene.alarms == {"proxy-stalled"}


@pytest.mark.scene
def test_a_lost_lease_is_logged_beside_many_failed_calls():
    scene = Scene()
    wire = scene.dial()
    renewals = wire.keep_alive(7, 5)
    scene.stall(9)
    for _ in range(20):
        wire.fail(RANGE, "context deadline exceeded", status=4)
    renewals.renew(7, 0)
    evidence = scene.events("finding")[-1].evidence
    assert evidence[0].startswith("21 failures") and "is gone" in evidence[-1]


@pytest.mark.scene
def test_a_timer_is_still_found_on_a_stream_that_lived_through_a_short_stall():
    scene = Scene()
    watch = scene.dial().start(WATCH).ask({}).answer(header())
    scene.wait(10)
    scene.stall(2)
    scene.wait(48)
    watch.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(3)
    assert scene.alarms == {"stream-timeout"}


@pytest.mark.scene
@pytest.mark.parametrize("renewed_after", [0, 40])
def test_a_lease_that_runs_out_in_a_stall_is_not_the_clients_fault(renewed_after):
    scene = Scene()
    renewals = scene.dial().keep_alive(7, 5)
    scene.wait(1)
    scene.stall(9)
    scene.wait(renewed_after)
    renewals.renew(7, 0)
    assert kinds(scene) == ["proxy-stalled"] and "is gone" in scene.finding("proxy-stalled").evidence[1]


@pytest.mark.scene
def test_a_probe_that_ran_across_a_stall_is_made_again():
    scene = Scene()
    scene.dial(settings=False).close("upstream")
    (wish,) = scene.diagnosis.take_wishes()
    scene.stall(6)
    scene.probed(wish, ProbeFacts("a:2379", connect_error="timed out", seconds=6))
    scene.wait(3)
    assert (kinds(scene), scene.diagnosis.take_wishes()) == ([], [wish])


@pytest.mark.scene
def test_what_a_rule_does_after_a_stall_is_still_the_rules():
    scene = Scene()
    scene.arm({"do": "rst_stream"})
    wire = scene.dial()
    scene.stall(2)
    wire.start(RANGE).ask({}, end=True)
    assert scene.finding("failing-calls").injected and scene.finding("proxy-stalled").severity == "info"


def test_a_stopped_proxy_before_a_healthy_etcd(start, etcd):
    proxy = start(RunningProxy("--upstream", etcd.address))
    client = start(EtcdClient(proxy.address))
    lease, renewals = client.grant(2), client.keep_alive()
    assert renewals.renew(lease) == 2
    proxy.pause()
    try:
        for _ in range(3):
            fails(client.get, "k", timeout=0.7)
        direct = start(EtcdClient(etcd.address))
        wait_until(lambda: direct.time_to_live(lease) < 0)
    finally:
        proxy.resume()
    assert renewals.renew(lease) == 0
    client.put("k", "v")
    wait_until(
        lambda: any("is gone" in str(found["evidence"]) for found in proxy.api("/api/findings")["findings"]),
        what=lambda: f"the lost lease in {proxy.events()}",
    )
    assert proxy.stop() == 0
    assert {found["kind"] for found in proxy.findings()} == {"proxy-stalled"}


@pytest.mark.parametrize(
    ("gaps", "stalls"),
    [([0.1] * 50, []), ([0.6, *[0.1] * 30] * 3, []), ([1.0], [1.0]), ([0.6, 0.1] * 4, [1.8, 0.6])],
    ids=["running", "now and then", "stopped", "starved"],
)
def test_the_pulse_notices_one_long_pause_or_many_short_ones(gaps, stalls):
    scope, times = Scope("test"), accumulate([0, *gaps])
    pulse = Pulse(scope, lambda: next(times))
    for _ in gaps:
        pulse.beat()
    assert [round(stall.seconds, 2) for stall in reversed(scope.notices)] == stalls
