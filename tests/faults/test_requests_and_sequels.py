"""Rules that depend on what came before: a call's request, another rule, or the first traffic. And `compact`."""

import pytest

from h2scope.config.rules import SCENARIOS
from tests.support.etcd_client import PUT, RANGE, WATCH
from tests.support.playback import Playback
from tests.support.protobuf import Message, encode
from tests.support.scene import header
from tests.support.strict_peer import OK, Conversation


def talk_with(*rules):
    return Conversation(Playback(*rules)).settle()


@pytest.mark.parametrize(
    ("at", "match"),
    [
        ("response", {"key": "hot/"}),
        ("trailers", {"fields": {"lease": 7}}),
        ("response", {"request": {"key": "hot/"}}),
        ("response_message", {"request": {"key": "hot/"}, "fields": {"header.revision": 1}}),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 40_000])
def test_a_rule_matches_the_request_and_fires_at_its_response(at, match, size):
    talk = talk_with({"match": {"method": PUT} | match, "at": at, "do": "rst_stream"})
    requests = [{1: b"cold/a", 2: bytes(size)}, {1: b"hot/a", 2: bytes(size), 3: 7}] * 2
    calls = [talk.call(PUT, encode(request), end=True) for request in requests]
    assert talk.wire.byte_exact() and all(served.ended for _, served in calls)
    for _, served in reversed(calls):
        talk.answer(served, encode(header()), trailers=OK)
    assert [stream.reset for stream, _ in calls] == [None, 2, None, 2]
    assert talk.playback.rules.rules[0].matched == 2


def test_a_timer_can_pick_the_stream_by_its_request():
    talk = talk_with({"match": {"method": WATCH, "key": "hot"}, "at": {"age": "1s"}, "do": {"status": "OK"}})
    streams = [talk.call(WATCH, encode({1: {1: key}}))[0] for key in (b"hot", b"cold")]
    talk.settle(2)
    assert [stream.header("grpc-status") for stream in streams] == ["0", None]


def test_an_open_stream_is_matched_by_the_names_of_its_headers():
    talk = talk_with()
    streams = [talk.call(WATCH, headers=headers)[0] for headers in ([("hasleader", "true")], [])]
    talk.playback.arm({"match": {"headers": {"hasleader": "*"}}, "at": "now", "do": "rst_stream"})
    talk.settle()
    assert [stream.reset for stream in streams] == [2, None]


def is_reset(talk):
    return talk.call(RANGE)[0].reset is not None


def test_a_rule_waits_for_another_and_then_for_its_delay():
    follower = {"match": {"method": RANGE}, "after": {"rule": "a", "delay": "2s"}, "for": "1s", "do": "rst_stream"}
    talk = talk_with({"name": "a", "match": {"method": PUT}, "do": "rst_stream"}, follower).settle(10)
    assert not is_reset(talk)
    talk.call(PUT)
    assert [is_reset(talk.settle(gap)) for gap in (1.9, 0.2, 0.8, 0.2)] == [False, True, True, False]


@pytest.mark.parametrize("connects_later", [True, False])
def test_a_rule_counts_from_the_first_connection_or_call(connects_later):
    playback = Playback()
    talk = None if connects_later else Conversation(playback).settle()
    playback.arm({"after": {"traffic": "2s"}, "do": "rst_stream"})
    playback.wait(60)
    if connects_later:
        talk = Conversation(playback).settle()
    else:
        assert not is_reset(talk)
    assert [is_reset(talk.settle(gap)) for gap in (1.9, 0.2)] == [False, True]


def received(stream):
    """Of each watch response: its watch, whether it is created and canceled, its compact revision and its events."""
    body, found = bytes(stream.body), []
    while body:
        end = 5 + int.from_bytes(body[1:5], "big")
        answer, body = Message(body[5:end]), body[end:]
        found.append((*(answer.uint(number) for number in (2, 3, 4, 5)), len(answer.messages(11))))
    return found


def event_for(watch, revision, size=1):
    return encode(header(revision=revision) | {2: watch, 11: {2: {1: b"key", 3: revision, 5: bytes(size)}}})


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_compact_cancels_one_watch_and_leaves_the_stream_alone(size):
    talk = talk_with({"match": {"fields": {"created": False}}, "at": "response_message", "times": 1, "do": "compact"})
    stream, served = talk.call(WATCH, encode({1: {1: b"key"}}), encode({1: {1: b"key"}}))
    talk.answer(served, encode(header() | {3: 1}), encode(header() | {2: 1, 3: 1}), event_for(1, 8, size))
    talk.settle(1).playback.disarm()
    talk.answer(served, event_for(0, 8), event_for(1, 9), event_for(0, 9))
    assert received(stream)[2:] == [(1, 0, 1, 8, 0), (0, 0, 0, 0, 1), (0, 0, 0, 0, 1)]
    assert [watch.compact_revision for watch in talk.playback.events("watch", action="ended")] == [8]

    talk.answer(served, encode(header() | {2: 1, 4: 1}), encode(header() | {2: 1, 3: 1}), event_for(1, 10))
    assert received(stream)[5:] == [(1, 0, 1, 0, 0), (1, 1, 0, 0, 0), (1, 0, 0, 0, 1)]


def test_compact_lets_a_watch_be_created_first_and_skips_what_belongs_to_no_watch():
    talk = talk_with({"at": "response_message", "times": 1, "do": {"compact": 5}})
    stream, served = talk.call(WATCH, encode({1: {1: b"key", 3: 2}}))
    talk.answer(served, encode(header() | {2: 2**64 - 1}), encode(header(revision=9) | {3: 1}), event_for(0, 9))
    assert received(stream)[1:] == [(0, 1, 0, 0, 0), (0, 0, 1, 5, 0)]


def with_scenario(name):
    talk = talk_with()
    talk.playback.load((SCENARIOS / f"{name}.yaml").read_text())
    return talk


def test_the_scenario_short_refusal():
    talk = with_scenario("short-refusal").settle(60)
    watch, _ = talk.call(WATCH)
    statuses = [talk.settle(gap).call(RANGE)[0].header("grpc-status") for gap in (0.9, 0.2, 1.3, 0.2)]
    assert (watch.header("grpc-status"), statuses) == ("14", [None, "14", "14", None])


@pytest.mark.parametrize("has_keepalive", [True, False])
def test_a_keepalive_prevents_the_scenario_idle_cut(has_keepalive):
    talk = with_scenario("idle-cut")
    talk.call(WATCH)
    for _ in range(4):
        if talk.settle(20) and has_keepalive:
            talk.client.send_ping(b"12345678")
    assert talk.wire.closed("client") == (None if has_keepalive else "fin")


def test_the_scenario_too_many_pings_fires_on_a_busy_client():
    talk = with_scenario("too-many-pings")
    for _ in range(7):
        talk.answer(talk.settle(0.4).call(RANGE, end=True)[1], trailers=OK)
    assert [goaway.additional_data for goaway in talk.settle(0.4).client.goaways] == [b"too_many_pings"]
    assert talk.wire.closed("client") == "fin"
