"""A hop that drops streams at a client's GOAWAY: the recordings of the real defect, and its look-alikes."""

import pytest

from tests.support import recordings
from tests.support.etcd_client import WATCH
from tests.support.scene import Scene, header

pytestmark = pytest.mark.scene

KIND = "goaway-dropped-streams"


def played(name):
    scene = Scene()
    scene.play(recordings.load(f"mesh/{name}").steps)
    scene.wait(30)
    return scene


def test_the_real_defect_is_named_and_the_lost_lease_is_tied_to_it():
    scene = played("defect-front")
    assert scene.alarms == {KIND, "lease-at-risk", "lease-lost"}
    dropped, at_risk, lost = (scene.finding(kind) for kind in (KIND, "lease-at-risk", "lease-lost"))
    assert (dropped.severity, dropped.confidence) == ("error", "certain")
    assert "RST_STREAM STREAM_CLOSED (5)" in dropped.evidence[1]
    assert at_risk.caused_by == lost.caused_by == dropped.id
    assert (at_risk.count, at_risk.state, lost.count) == (2, "resolved", 1)
    assert "stream 7 of connection 3, was cut" in "\n".join(lost.evidence)

    # The first candidate's lease was last renewed at 1.83 s, for 6 s.
    warned = next(event for event in scene.events("finding") if event.kind == "lease-at-risk")
    assert "runs out in" in warned.summary
    assert warned.time < scene.scope.timestamp(1007.83)


def test_behind_the_hop_only_the_loss_shows_and_etcd_is_not_blamed():
    scene = played("defect-back")
    assert KIND not in scene.alarms
    lost = scene.finding("lease-lost")
    assert lost.severity == "warning" and "a hop in front" in lost.advice


@pytest.mark.parametrize("name", ["fixed-front", "fixed-back"])
def test_the_fixed_hop_gives_no_warning(name):
    assert played(name).alarms == set()


@pytest.fixture
def watching():
    scene = Scene()
    wire = scene.dial()
    watch = wire.start(WATCH).ask({1: {1: b"key"}}).answer(header() | {3: 1})
    wire.goaway("client")
    return scene, wire, watch


def test_a_forgotten_stream_is_reset_only_when_the_client_next_sends_on_it(watching):
    scene, _, watch = watching
    scene.wait(20)
    watch.ask({3: {}}).reset("upstream", 5)
    assert scene.finding(KIND).confidence == "likely"


def test_a_server_that_answers_with_its_own_goaway_and_goes_on_is_fine(watching):
    scene, wire, watch = watching
    wire.goaway("upstream", last_stream=1)
    watch.answer(header() | {11: {2: {1: b"key"}}})
    wire.close("client")
    assert scene.alarms == set()


def test_a_cut_long_after_the_goaway_is_something_else(watching):
    scene, wire, _ = watching
    scene.wait(60)
    wire.close("upstream")
    assert KIND not in scene.alarms


def test_data_after_the_clients_own_end_is_the_clients_fault(watching):
    scene, _, watch = watching
    watch.hang_up().ask({3: {}}).reset("upstream", 5)
    assert KIND not in scene.alarms
