"""What separates failures from successes, at a server that nothing is known of."""

import random

import pytest
from hyperframe.frame import WindowUpdateFrame

from h2scope.wire import codes
from tests.support.scene import CANCEL, Scene
from tests.support.watched import text_of

ADD, LIST, FEED = "/shop.Cart/Add", "/shop.Cart/List", "/shop.Cart/Feed"


def call(wire, works, method=ADD, size=10, **metadata):
    one = wire.start(method, **metadata).ask({1: bytes(size)}, end=True)
    wire.send("upstream", WindowUpdateFrame(0, size + 8).serialize())
    wire.scene.wait(0.01)
    one.answer(b"").finish() if works else one.reset("upstream", codes.INTERNAL_ERROR)
    wire.scene.wait(0.01)


def standing(scene):
    scene.wait(3)
    (finding,) = (finding for finding in scene.findings() if not finding.withdrawn)
    return finding


def causes(finding):
    return [candidate.cause for candidate in finding.candidates]


@pytest.mark.parametrize(
    ("failing", "cause", "words"),
    [
        ({"size": 9000}, "only-large-requests", "only requests of 8.8KiB or more fail, and those of up to 12B succeed"),
        ({"method": LIST}, "only-one-method", f"only {LIST} fails"),
        ({"canary": "1"}, "only-some-metadata", "only calls with the metadata `canary` fail"),
        ({"tenant": "x" * 3000}, "only-large-metadata", "KiB of headers or more fail"),
        ({"grpc-encoding": "zstd"}, "only-one-encoding", "with the encoding zstd"),
    ],
)
def test_the_one_thing_that_differs_is_the_cause(failing, cause, words):
    scene = Scene()
    wire = scene.dial()
    for _ in range(4):
        call(wire, True, tenant="a")
        call(wire, False, **{"tenant": "a"} | failing)
    finding = standing(scene)
    assert (finding.cause, finding.confidence, finding.count) == (cause, "likely", 4)
    assert words in finding.summary
    assert not any(product in text_of(finding) for product in ("nginx", "etcd", "Envoy", "HAProxy"))


def test_metadata_that_only_the_successes_have():
    scene = Scene()
    wire = scene.dial()
    for _ in range(4):
        call(wire, True, tenant="a")
        call(wire, False)
    assert "only calls without the metadata `tenant` fail" in standing(scene).summary


def test_one_connection_of_several():
    scene = Scene()
    good, bad = scene.dial(), scene.dial()
    for _ in range(4):
        call(good, True)
        call(bad, False)
    assert standing(scene).cause == "only-one-connection"


def test_one_server_of_several():
    scene = Scene()
    good, bad = scene.dial("a"), scene.dial("b")
    for _ in range(4):
        call(bad, False)
        call(good, True)
    finding = standing(scene)
    assert (finding.listener, finding.cause) == ("b", "only-one-member")
    assert "succeeds at a:2379" in finding.summary


def test_a_count_of_open_calls():
    scene = Scene()
    wire = scene.dial()
    for _ in range(2):
        calls = [wire.start(ADD).ask({}, end=True) for _ in range(5)]
        for one in calls[3:]:
            one.finish(8, "busy")
        scene.wait(0.1)
        for one in calls[:3]:
            one.answer(b"").finish()
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == ("only-beyond-open-calls", "likely")
    assert "only beyond 3 open at once" in finding.summary


def test_two_things_that_differ_are_rivals_until_traffic_decides():
    scene = Scene()
    wire = scene.dial()
    for _ in range(4):
        call(wire, True)
        call(wire, False, size=9000, canary="1")
    assert causes(standing(scene)) == ["only-some-metadata", "only-large-requests"]
    call(wire, True, canary="1")
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == ("only-large-requests", "likely")
    assert scene.events("finding")[-1].cause == "only-large-requests"


def test_a_success_beyond_the_limit_withdraws_it():
    scene = Scene()
    wire = scene.dial()
    for _ in range(4):
        call(wire, True)
        call(wire, False, size=9000)
    call(wire, True, size=12_000)
    scene.wait(3)
    (finding,) = scene.findings()
    assert finding.state == "resolved"
    assert "has since succeeded with a request of 11.7KiB" in finding.withdrawn
    assert scene.events("finding")[-1].withdrawn


def test_one_large_success_in_a_flood_is_not_missed():
    scene = Scene()
    wire = scene.dial()
    for number in range(600):
        size = 12_000 if number == 150 else 10
        wire.start(ADD).ask({1: bytes(size)}, end=True).answer(b"").finish()
        scene.wait(0.001)
    for _ in range(4):
        call(wire, False, size=9000)
        call(wire, True)
    assert standing(scene).cause == "unexplained-reset"


def test_what_fails_in_an_outage_is_not_blamed_on_who_happened_to_call():
    scene = Scene()
    before, during = scene.dial(), scene.dial()
    for wire, works, method in [(before, True, ADD), (during, False, LIST), (before, True, ADD)]:
        for _ in range(5):
            call(wire, works, method)
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == ("unexplained-reset", "possible")


def test_failures_at_random_are_never_given_a_likely_cause():
    sure = 0
    for seed in range(60):
        rng, scene = random.Random(seed), Scene()
        wires = [scene.dial(), scene.dial()]
        for _ in range(30):
            call(rng.choice(wires), rng.random() < 0.8, rng.choice([ADD, LIST]), rng.randrange(9000))
        scene.wait(3)
        sure += any(found.confidence != "possible" and found.state == "open" for found in scene.findings())
    assert sure <= 2


def finish_together(scene, ages, deadline=3.5):
    wire = scene.dial()
    calls, began = [wire.start(ADD, deadline).ask({}, end=True) for _ in range(6)], scene.now
    for age in ages:
        scene.wait(began + age - scene.now)
        calls.pop(0).answer(b"").finish()
    scene.wait(began + deadline - scene.now)
    for one in calls:
        one.reset("client", CANCEL)
    return standing(scene)


def test_calls_that_finish_in_turns_are_a_queue():
    finding = finish_together(Scene(), [1, 2, 3])
    assert (finding.kind, finding.confidence, finding.count) == ("server-queue", "likely", 3)
    assert "one at a time, every 1s" in finding.summary


@pytest.mark.parametrize("ages", [[], [3, 3.01, 3.02], [0.2, 1.1, 3.3]])
def test_calls_that_are_just_slow_are_no_queue(ages):
    finding = finish_together(Scene(), ages)
    assert (finding.kind, finding.confidence) == ("failing-calls", "possible")


@pytest.mark.parametrize(
    ("ages", "cause"), [([0.2, 1.6, 1.8], "deadline-missed"), ([2, 2.01, 2.02], "only-beyond-open-calls")]
)
def test_calls_that_had_time_after_those_ahead_of_them_met_no_limit_on_open_calls(ages, cause):
    scene = Scene()
    finish_together(scene, ages)
    assert {one.cause for one in scene.events("finding")} == {cause}


def stream_until(wire, messages, gap):
    one = wire.start(FEED)
    for _ in range(messages):
        wire.scene.wait(gap)
        one.ask({1: bytes(100)}).answer(b"")
    one.reset("upstream", codes.INTERNAL_ERROR)
    wire.scene.wait(1)


def test_the_same_total_at_different_ages_is_a_quota():
    scene = Scene()
    wire = scene.dial()
    for gap in (0.02, 0.04, 0.1):
        stream_until(wire, 50, gap)
    finding = standing(scene)
    assert (finding.kind, finding.confidence) == ("stream-quota", "likely")
    assert "after 5.2KiB from the client" in finding.summary


def test_the_same_age_at_different_totals_is_a_timer():
    scene = Scene()
    wire = scene.dial()
    for messages in (20, 50, 100):
        stream_until(wire, messages, 2 / messages)
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == ("stream-age-limit", "likely")


@pytest.mark.parametrize(("messages", "age", "lead"), [(39, 2, "stream-quota"), (50, 1.7, "stream-age-limit")])
def test_one_pace_cannot_tell_a_quota_from_a_timer(messages, age, lead):
    scene = Scene()
    wire = scene.dial()
    for _ in range(3):
        stream_until(wire, messages, age / messages)
    scene.wait(3)
    finding = scene.events("finding", state="open")[-1]
    assert finding.cause == lead
    assert {"stream-quota", "stream-age-limit"} <= set(causes(finding))


def test_a_call_that_outlives_a_possible_timer_withdraws_it():
    scene = Scene()
    wire = scene.dial()
    one = wire.start(ADD).ask({}, end=True)
    scene.wait(5)
    one.reset("upstream", codes.INTERNAL_ERROR)
    assert standing(scene).kind == "stream-timeout"
    one = wire.start(ADD).ask({}, end=True)
    scene.wait(9)
    one.answer(b"").finish()
    assert "no such timer" in scene.finding("stream-timeout").withdrawn


def crowd(scene, size):
    wires = [scene.dial() for _ in range(size)]
    for wire in wires:
        call(wire, True)
    return wires


def test_old_connections_that_work_rule_a_frozen_server_out():
    scene = Scene(may_probe=False)
    wires = crowd(scene, 12)
    scene.dial(settings=False)
    scene.wait(5)
    assert scene.finding("upstream-frozen").confidence == "possible"
    call(wires[0], True)
    finding = standing(scene)
    assert (finding.kind, finding.confidence) == ("connection-limit", "likely")
    assert "holds 12 idle connections" in finding.summary
    scene.wires[-1].close("client", "reset")
    call(scene.dial(), True)
    assert scene.finding("connection-limit").state == "resolved"


def test_one_silent_connection_among_newer_ones_is_no_limit():
    scene = Scene(may_probe=False)
    scene.dial(settings=False)
    scene.wait(0.1)
    wires = crowd(scene, 12)
    scene.wait(4)
    call(wires[0], True)
    scene.wait(2)
    assert "connection-limit" not in scene.alarms


@pytest.mark.parametrize("larger_works", [True, False])
def test_large_headers_are_not_blamed_where_larger_ones_succeed(larger_works):
    scene = Scene()
    wire = scene.dial()
    call(wire, True, token="x" * (12_000 if larger_works else 10))
    call(wire, False, token="x" * 10_000)
    assert (standing(scene).kind == "metadata-too-large") != larger_works


def test_a_streams_usual_pause_is_not_taken_for_the_silence_that_ended_it():
    scene = Scene()
    wire = scene.dial()
    for _ in range(2):
        one = wire.start(FEED).ask({}, end=True)
        for _ in range(30):
            one.answer(b"")
            scene.wait(0.5)
        one.reset("upstream", codes.INTERNAL_ERROR)
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == ("stream-age-limit", "likely")
    assert "at the age of 15s" in finding.summary


@pytest.mark.parametrize(("waits", "causes"), [([3, 3], ["client-read-timeout"]), ([1.3, 4.2, 2.6], [])])
def test_an_http_client_that_gives_up_on_a_timer(waits, causes):
    scene = Scene(may_probe=False)
    for wait in waits:
        wire = scene.connect()
        wire.send("client", b"GET /report HTTP/1.1\r\nhost: a\r\n\r\n")
        scene.wait(wait)
        wire.close("client", "reset")
    assert [finding.cause for finding in scene.findings()] == causes


def test_connections_that_are_reset_at_the_first_write_after_a_silence():
    scene = Scene(may_probe=False)
    for silence in (6.5, 7.5):
        wire = scene.dial()
        call(wire, True)
        scene.wait(silence)
        wire.start(ADD).ask({}, end=True)
        wire.tell("closed", "upstream", "reset")
        scene.wait(0.1)
    finding = standing(scene)
    assert (finding.cause, finding.confidence, finding.severity) == ("idle-connection-cut", "likely", "warning")
    assert "after 7.51s of silence" in finding.summary


def test_a_quiet_connection_that_answers_nothing_more_may_be_forgotten():
    scene = Scene(may_probe=False)
    wire = scene.dial()
    call(wire, True)
    scene.wait(20)
    wire.give_up(ADD)
    assert causes(standing(scene))[0] == "idle-connection-cut"


def test_bursts_cannot_tell_a_rate_from_a_count_of_open_calls():
    scene = Scene()
    wire = scene.dial()
    for _ in range(4):
        burst = [wire.start(ADD).ask({}, end=True) for _ in range(30)]
        for one in burst[20:]:
            one.finish(codes.RESOURCE_EXHAUSTED, "no")
        scene.wait(0.1)
        for one in burst[:20]:
            one.answer(b"").finish()
        scene.wait(1.1)
    finding = standing(scene)
    assert causes(finding)[:2] == ["only-beyond-open-calls", "only-beyond-rate"]
    assert "likely" not in {event.confidence for event in scene.events("finding")}


@pytest.mark.parametrize("is_limited", [True, False])
def test_a_limit_on_open_calls_among_random_arrivals(is_limited):
    """The refusals take a moment to arrive, so some calls succeed with more than the limit open."""
    scene, dice = Scene(), random.Random(1)
    wire, pending = scene.dial(), []
    for tick in range(1600):
        for _, one, works in (own for own in pending if own[0] == tick):
            one.answer(b"").finish() if works else one.finish(codes.RESOURCE_EXHAUSTED, "no")
        pending = [own for own in pending if own[0] > tick]
        if dice.random() < 0.2:
            works = sum(own[2] for own in pending) < 6 if is_limited else dice.random() > 0.2
            pending.append((tick + (30 if works else 3), wire.start(ADD).ask({}, end=True), works))
        scene.wait(0.005)
    finding = standing(scene)
    assert (finding.cause == "only-beyond-open-calls", "beyond 6 open" in finding.summary) == (is_limited, is_limited)


@pytest.mark.parametrize(("slowest", "cause"), [(0.3, "fails-at-one-age"), (1.5, "failing-calls")])
def test_a_status_that_always_comes_at_one_age(slowest, cause):
    scene = Scene(may_probe=False)
    wire = scene.dial()
    for _ in range(4):
        for takes, status in ((slowest, codes.OK), (1, codes.INTERNAL)):
            one = wire.start(ADD).ask({}, end=True)
            scene.wait(takes)
            (one if status else one.answer(b"")).finish(status)
    finding = standing(scene)
    assert (finding.cause, finding.confidence) == (cause, "likely" if slowest < 1 else "possible")


def test_a_server_that_served_an_old_connection_until_just_now_is_not_frozen():
    scene = Scene(may_probe=False)
    old = scene.dial()
    call(old, True)
    scene.wait(1.1)
    waiting = scene.dial(settings=False)
    for _ in range(18):
        call(old, True)
        scene.wait(0.1)
    old.close("client")
    waiting.close("client")
    scene.wait(10)
    assert [finding.kind for finding in scene.findings()] == ["connection-limit"]
    assert "1 older one goes on working" in scene.findings()[0].summary
