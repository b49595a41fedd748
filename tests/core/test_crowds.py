"""Crowds, floods and full buffers in the core, on a fake clock."""

import pytest

from h2scope.outputs.floods import Floods
from h2scope.state.limits import KIB, MIB
from h2scope.state.scope import Later
from h2scope.wire import frames
from tests.support.etcd_client import PUT, RANGE, WATCH
from tests.support.scene import CANCEL, Scene

INTERNAL_ERROR = 2
CUT_A_WATCH = {"match": {"method": WATCH}, "at": "response", "times": 1, "do": {"rst_stream": {"code": "CANCEL"}}}


def unfinished_headers(size):
    return frames.frame(frames.HEADERS, frames.END_HEADERS, 101, bytes(size))[:-1]


def test_a_crowd_is_taken_off_at_once_and_told_of_in_order_later():
    scene = Scene()
    wire = scene.dial()
    for _ in range(300):
        wire.start(WATCH)
    scene.wires[0].connection.closed("upstream", "reset", scene.now)
    assert [type(notice) for notice in scene.scope.notices[:1]] == [Later] and len(scene.scope.notices) < 5
    assert not wire.link.streams and scene.wires[0].closed("client") == "reset"
    scene.settle()
    told = [event for event in scene.log if event.event in ("call", "connection_close")]
    assert [call.stream for call in told[:-1]] == list(range(1, 600, 2)) and told[-1].streams_cut_count == 300
    assert (scene.scope.open_streams, scene.scope.calls_in_flight, scene.scope.buffers.size()) == (0, 0, 0)


def test_a_crowd_that_a_goaway_refuses_is_still_known_when_its_resets_come():
    scene = Scene()
    wire = scene.dial()
    calls = [wire.start(RANGE) for _ in range(100)]
    wire.goaway("upstream", last_stream=19)
    calls[-1].reset("client", CANCEL)
    assert len(scene.events("call", ended="goaway")) == 90 and len(wire.link.streams) == 10
    assert [(reset.method, reset.after_end) for reset in scene.events("rst_stream")] == [(RANGE, True)]


@pytest.mark.parametrize("has_fired", [False, True])
def test_a_client_that_cancels_without_end_is_still_seen(has_fired):
    scene = Scene(resets=50, idle_frames=50)
    wire = scene.dial()
    if has_fired:
        scene.arm(CUT_A_WATCH)
        wire.start(WATCH).answer(b"")
        assert scene.events("fault")
    for _ in range(200):
        wire.start(RANGE).reset("client", CANCEL)
    for _ in range(100):
        wire.ping(answered=True)
    wire.start(PUT).reset("upstream", INTERNAL_ERROR)
    wire.goaway("upstream", last_stream=1001)
    assert scene.events("rst_stream", method=PUT, code="INTERNAL_ERROR") and scene.events("goaway")
    assert (wire.link.inspection, scene.wires[0].closed("client")) == ("full", None)
    assert [event.limit for event in scene.events("limit")] == ["idle_frames"]


def fold(scene):
    """What a running proxy would log of the scene."""
    floods, kept = Floods(scene.scope), []
    for event in list(scene.log):
        kept += [] if floods.folds(event, scene.now) else [event]
    floods.end_due(scene.now + 10)
    return kept + [notice.event for notice in scene.scope.take_notices()]


def test_a_flood_of_cancels_is_folded_and_counted_but_no_failure_is():
    scene = Scene(resets=50)
    wire = scene.dial()
    for number in range(200):
        wire.start(RANGE).reset("client", CANCEL)
        if number % 50 == 49:
            wire.start(PUT).reset("upstream", INTERNAL_ERROR)
    kept = fold(scene)
    resets = [event.method for event in kept if event.event == "rst_stream"]
    assert (resets.count(RANGE), resets.count(PUT), kept[-1].folded) == (50, 4, 300)
    assert len(kept) - 1 + kept[-1].folded == len(scene.log)


def test_cancelling_all_that_is_open_is_no_flood():
    scene = Scene(resets=50)
    wire = scene.dial()
    calls = [wire.start(WATCH) for _ in range(200)]
    scene.wait(0.1)
    for call in calls:
        call.reset("client", CANCEL)
    assert fold(scene) == scene.log


@pytest.mark.parametrize("limit", ["streams", "total_streams"])
def test_calls_beyond_a_limit_are_not_followed_but_their_resets_are_logged(limit):
    scene = Scene(**{limit: 5})
    wire = scene.dial()
    calls = [wire.start(WATCH) for _ in range(8)]
    for call in (calls[0], calls[7]):
        call.reset("upstream", CANCEL)
    wire.fail(PUT, "there is room again")
    told = [(reset.method, reset.routine, reset.reason) for reset in scene.events("rst_stream")]
    assert told == [(WATCH, False, None), (None, False, "its call was not followed")]
    assert [call.method for call in scene.events("call")] == [WATCH, PUT]
    assert scene.scope.limits_passed == {limit: 3} and wire.link.inspection == "full" and scene.wires[0].byte_exact()


def test_settings_that_are_never_acknowledged_are_forgotten_in_step():
    scene = Scene(unacknowledged_settings=5)
    wire = scene.dial()
    wire.send("client", frames.settings({3: 100}) * 20)
    wire.send("upstream", frames.frame(frames.SETTINGS, frames.ACK, 0) * 21)
    assert (wire.link.inspection, wire.link.upstream.violation, wire.link.client.unacknowledged) == ("full", "", [])


@pytest.mark.parametrize("armed", [False, True])
def test_when_the_buffers_are_full_the_largest_holder_goes_blind_and_loses_no_byte(armed):
    scene = Scene(total_buffer_bytes=MIB)
    if armed:
        scene.arm({"match": {"method": "/never/Called"}, "do": {"close": {"how": "reset"}}})
    wires = [scene.dial() for _ in range(4)]
    for wire, size in zip(wires, (200, 600, 40, 300), strict=True):
        wire.send("upstream", frames.settings({5: MIB}))
        wire.send("client", unfinished_headers(size * KIB))
        assert scene.scope.buffers.size() <= MIB
    assert [wire.link.inspection for wire in wires] == ["full", "blind", "full", "full"]
    assert [(event.limit, event.conn) for event in scene.events("limit")] == [("total_buffer_bytes", 2)]
    assert scene.wires[1].byte_exact()
    for wire in wires:
        wire.close("client")
    assert scene.scope.buffers.size() == 0 and all(wire.byte_exact() for wire in scene.wires)


def test_busy_connections_forget_their_ended_calls_before_any_goes_blind():
    scene = Scene(total_buffer_bytes=128 * KIB)
    wires = [scene.dial() for _ in range(3)]
    for _ in range(150):
        for wire in wires:
            wire.read()
    assert 0 < scene.scope.buffers.size() <= 128 * KIB and not scene.events("limit")


def test_what_faults_hold_back_is_bounded_for_all_connections_together():
    scene = Scene(total_buffer_bytes=100 * KIB)
    scene.arm({"match": {"method": WATCH}, "at": "response", "do": {"stall": {"duration": "1h"}}})
    for wire in [scene.dial() for _ in range(3)]:
        wire.start(WATCH).answer(bytes(50 * KIB))
        assert scene.scope.buffers.size() <= 100 * KIB
    assert {event.limit for event in scene.events("limit")} == {"total_buffer_bytes"}
    assert 0 < len(scene.events("connection_close", from_="proxy")) < 3


def test_a_read_is_cut_by_what_its_frames_cost_and_not_by_its_size():
    scene = Scene()
    scene.dial()
    connection = scene.wires[0].connection
    resets, data = frames.rst_stream(1, CANCEL) * 1000, frames.data_frame(1, bytes(16 * KIB), False) * 16
    assert connection.reach("client", resets, 0, 96) == 24 * 13
    assert connection.reach("client", data, 0, 96) == len(data)
    connection.receive("client", data[:100], scene.now)
    assert connection.reach("client", data[100:] + resets, 0, 19) == len(data) - 100 + 13


def test_calls_that_cross_the_proxys_fin_are_logged_as_cut_and_go_no_further():
    scene = Scene()
    wire = scene.dial()
    early = wire.start(PUT).ask({}, end=True)
    scene.wires[0].take("upstream")
    wire.tell("hang_up", why="h2scope is stopping")
    early.answer({}).finish()
    wire.start(PUT).ask({}, end=True)
    scene.wires[0].close("client")
    assert [(call.stream, call.ended, call.from_) for call in scene.events("call")] == [
        (1, "cut", "proxy"),
        (3, "cut", "proxy"),
    ]
    assert scene.events("connection_close")[0].streams_cut_count == 2 and scene.wires[0].take("upstream") == b""


def test_a_burst_of_like_failures_is_counted_exactly_and_hides_no_other():
    scene = Scene()
    wires = [scene.dial(), scene.dial()]
    for number in range(700):
        wires[number % 2].fail(RANGE, "db down", after=0.002)
        if number == 450:
            wires[0].fail(RANGE, "checksum mismatch", status=15)
    scene.conclude()
    by_count = {finding.count: finding for finding in scene.findings()}
    assert "db down" in by_count[700].summary and "checksum mismatch" in by_count[1].summary
    assert 700 - 32 <= int(next(line for line in by_count[700].evidence if " in 1." in line).split()[0]) <= 700


def test_a_method_that_never_succeeded_is_a_candidate_beside_a_limit_on_open_calls():
    scene = Scene()
    wires = [scene.dial() for _ in range(12)]
    for wire in wires:
        wire.read()
    for wire in wires:
        wire.start(WATCH)
    for wire in wires:
        wire.start("/bill.Billing/Charge").ask({}, end=True).reset("upstream", INTERNAL_ERROR)
    scene.conclude()
    finding = scene.finding("failing-calls")
    assert finding.confidence == "possible" and any("Billing/Charge" in one.summary for one in finding.candidates)


def test_one_failure_that_came_alone_rules_out_a_limit_on_open_calls():
    scene = Scene()
    wire = scene.dial()
    for _ in range(12):
        wire.read()
        wire.start(RANGE).ask({}, end=True).reset("upstream", INTERNAL_ERROR)
        for call in [wire.start(RANGE).ask({}, end=True) for _ in range(60)]:
            scene.wait(0.001)
            call.reset("upstream", INTERNAL_ERROR)
    scene.conclude()
    finding = scene.finding("failing-calls")
    assert finding.count == 12 * 61 and "open at once" not in f"{finding.summary} {finding.candidates}"
