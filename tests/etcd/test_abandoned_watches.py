"""Watches that never come back, and the clients that only seem to have given up."""

import pytest

from tests.etcd.conduct import INTERNAL_ERROR, JOBS, accused, event, put, watch, words
from tests.support.etcd_client import MEMBER_LIST, WATCH, prefix_end
from tests.support.scene import CANCEL, MEMBER, header

pytestmark = pytest.mark.scene

CREATE = {1: {1: JOBS, 2: prefix_end(JOBS)}}


@pytest.fixture
def wire(scene):
    """To a cluster whose only member is in sight."""
    wire = scene.dial()
    wire.unary(MEMBER_LIST, {}, {2: {1: MEMBER}})
    return wire


def end_cleanly(scene, wire):
    call = event(watch(wire, 10), 11)
    scene.wait(2)
    call.finish()


def test_a_client_that_goes_on_without_its_watch(scene, wire):
    end_cleanly(scene, wire)
    scene.wait(1)
    put(wire, 12)
    scene.wait(8)
    assert not scene.findings()
    scene.wait(2)
    found = scene.finding("watch-abandoned")
    assert (found.severity, found.confidence, found.count) == ("warning", "likely", 1)
    assert "its stream ended with OK" in words(found)
    assert "never delivered: the watched keys changed at revision 12" in found.evidence


def test_a_rule_only_exposes_it(scene):
    watch(scene.dial(), 10)
    scene.arm({"name": "clean", "match": {"method": WATCH}, "at": "now", "do": {"status": {"code": "OK"}}})
    scene.wait(12)
    found = scene.finding("watch-abandoned")
    assert (found.confidence, found.injected) == ("likely", True)
    assert found.summary.startswith("A client's watch ended")
    assert found.advice.startswith("The client hears of no more changes")


@pytest.mark.parametrize("ending", ["the run ends", "the client leaves"])
@pytest.mark.parametrize(("lives", "confidence"), [(2, None), (4, "possible"), (8, "likely")])
def test_a_short_run_is_judged_by_how_long_the_client_lived_on(scene, wire, ending, lives, confidence):
    end_cleanly(scene, wire)
    scene.wait(lives)
    if ending == "the run ends":
        scene.conclude()
    else:
        wire.close("client")
        scene.wait(20)
    assert [found.confidence for found in scene.findings()] == [confidence] * bool(confidence)


def test_an_empty_stream_or_a_watch_on_other_keys_is_no_return(scene, wire):
    end_cleanly(scene, wire)
    wire.start(WATCH)
    watch(wire, 11, key=b"/config/")
    scene.wait(12)
    assert accused(scene) == ["watch-abandoned"]


def test_it_goes_on_over_a_new_connection(scene, wire):
    watch(wire, 10)
    wire.close("upstream")
    scene.wait(1)
    scene.dial().read()
    scene.wait(12)
    assert "held a new connection open" in words(scene.finding("watch-abandoned"))


def test_a_watch_that_etcd_cancelled_must_come_back_too(scene, wire):
    call = event(watch(wire, 10), 11)
    call.answer(header() | {4: 1, 5: 30})
    scene.wait(12)
    assert "etcd cancelled it" in words(scene.finding("watch-abandoned"))


def test_a_first_watch_that_etcd_refused_was_never_running(scene, wire):
    watch(wire, 40, start=2).answer(header() | {4: 1, 5: 30})
    scene.wait(30)
    assert accused(scene) == []


def test_an_empty_stream_is_reopened_and_the_watch_returns_after_six_seconds(scene, wire):
    end_cleanly(scene, wire)
    empty = wire.start(WATCH)
    scene.wait(6)
    watch(wire, 11, start=12, call=empty)
    scene.wait(30)
    assert accused(scene) == []


def test_a_late_return_withdraws_the_finding(scene, wire):
    end_cleanly(scene, wire)
    scene.wait(15)
    watch(wire, 11, start=12)
    assert scene.finding("watch-abandoned").withdrawn == "The client created the watch again after 15s."


def test_a_client_that_exits_is_not_mistaken_for_others_on_its_host(scene, wire):
    neighbour = scene.dial()
    neighbour.read()
    end_cleanly(scene, wire)
    wire.close("client")
    scene.wait(5)
    scene.dial().read()
    for _ in range(10):
        neighbour.read()
        scene.wait(3)
    assert accused(scene) == []


def test_a_client_that_keeps_trying_with_longer_pauses_has_not_given_up(scene, wire):
    end_cleanly(scene, wire)
    for pause in (1, 2, 4, 8, 16, 30):
        scene.wait(pause)
        wire.start(WATCH).finish(14, "etcdserver: no leader")
    assert accused(scene) == []


@pytest.mark.parametrize("rule", [None, {"match": {"method": WATCH}, "at": "request_message", "do": "drop"}])
def test_a_client_that_waits_for_its_answer_has_not_given_up(scene, wire, rule):
    end_cleanly(scene, wire)
    if rule:
        scene.arm(rule)
    wire.start(WATCH).ask(CREATE)
    scene.wait(30)
    assert accused(scene) == []


def test_a_client_that_cannot_connect_has_not_given_up(scene, wire):
    watch(wire, 10)
    wire.close("upstream")
    scene.dial(settings=False)
    scene.wait(30)
    assert accused(scene) == []


@pytest.mark.parametrize("code", [CANCEL, INTERNAL_ERROR])
def test_a_watch_that_its_client_ends_is_not_missed(scene, wire, code):
    watch(wire, 10).reset("client", code)
    scene.wait(30)
    assert accused(scene) == []


def test_a_watch_that_ends_at_its_deadline_is_not_missed(scene, wire):
    call = watch(wire, 10, call=wire.start(WATCH, timeout=5))
    scene.wait(5)
    call.finish(4, "context deadline exceeded")
    scene.wait(30)
    assert accused(scene) == []


def test_a_watch_that_was_moved_before_its_old_stream_ended(scene, wire):
    old = watch(wire, 10)
    scene.wait(5)
    watch(scene.dial(), 10, start=11)
    scene.wait(0.2)
    old.finish()
    scene.wait(30)
    assert accused(scene) == []


def test_two_watches_that_began_together_are_both_missed(scene, wire):
    for call in [watch(wire, 10), watch(wire, 10)]:
        call.finish()
    watch(wire, 10, start=11)
    scene.wait(12)
    assert accused(scene) == ["watch-abandoned"]


@pytest.mark.parametrize(("members", "severity"), [(None, "warning"), ([MEMBER, 2, 3], "info")])
def test_with_members_out_of_sight_the_watch_may_have_moved(scene, members, severity):
    wire = scene.dial()
    if members:
        wire.unary(MEMBER_LIST, {}, {2: [{1: member} for member in members]})
    end_cleanly(scene, wire)
    scene.wait(12)
    found = scene.finding("watch-abandoned")
    assert (found.severity, [one.cause for one in found.candidates]) == (severity, ["watch-abandoned", "watch-moved"])


def test_a_connection_that_goes_blind_may_be_watching_again(scene, wire):
    end_cleanly(scene, wire)
    wire.tell("lose_sight", "client", "a gap")
    scene.wait(30)
    assert accused(scene) == []
