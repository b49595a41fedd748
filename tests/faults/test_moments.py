"""Moments, matchers and counters, on a fake clock."""

import pytest

from tests.support.playback import Playback
from tests.support.strict_peer import OK, Conversation, message

pytestmark = pytest.mark.scene

RESET = {"rst_stream": {"code": "INTERNAL_ERROR"}}
WATCH = "/test.Service/Watch"


def talk_with(*rules, **options):
    return Conversation(Playback(*rules, **options)).settle()


def resets_among(talk, calls):
    return [number for number in range(1, calls + 1) if talk.call(WATCH)[0].reset is not None]


@pytest.mark.parametrize(
    ("counters", "expected"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"times": 2}, [1, 2]),
        ({"skip": 6}, [7, 8]),
        ({"every": 3}, [3, 6]),
        ({"skip": 1, "every": 2, "times": 2}, [3, 5]),
        ({"probability": 0}, []),
        ({"dry_run": True}, []),
    ],
)
def test_counters(counters, expected):
    talk = talk_with({"do": RESET, **counters})
    assert resets_among(talk, 8) == expected
    assert talk.playback.rules.rules[0].matched == 8


def test_the_same_seed_gives_the_same_faults():
    runs = [resets_among(talk_with({"probability": "50%", "do": RESET}, seed=seed), 60) for seed in (7, 7, 8)]
    assert runs[0] == runs[1] != runs[2]
    assert 15 < len(runs[0]) < 45


def test_counting_per_connection_and_per_stream():
    playback = Playback({"times": 1, "per": "connection", "do": RESET})
    assert [resets_among(Conversation(playback).settle(), 3) for _ in range(2)] == [[1], [1]]

    talk = talk_with({"at": "request_message", "skip": 1, "times": 1, "per": "stream", "do": "drop"})
    for _ in range(2):
        assert talk.call(WATCH, b"a", b"b", b"c")[1].body == message(b"a") + message(b"c")


def test_after_and_for_open_a_window():
    talk = talk_with({"after": "10s", "for": "5s", "do": RESET})
    assert [bool(resets_among(talk.settle(gap), 1)) for gap in (9.9, 0.2, 4.8, 0.2)] == [False, True, True, False]
    assert talk.playback.events("rules", action="expired")


def test_a_rule_can_wait_for_another_and_the_first_to_fire_wins():
    talk = talk_with(
        {"name": "later", "after": {"rule": "first"}, "do": {"rst_stream": {"code": 8}}},
        {"name": "watcher", "dry_run": True, "do": "close"},
        {"name": "first", "skip": 1, "do": RESET},
    )
    assert [talk.call(WATCH)[0].reset for _ in range(3)] == [None, 2, 8]


@pytest.mark.parametrize(
    ("match", "fires"),
    [
        ({"method": "test.Service/W*"}, True),
        ({"method": ["/a/b", WATCH]}, True),
        ({"method": "/test.Service/Wat"}, False),
        ({"path": "/test.*"}, True),
        ({"listener": "def*"}, True),
        ({"client": "127.0.0.0/8"}, True),
        ({"client": "127.0.0.1"}, True),
        ({"client": "127.0.0.2"}, False),
        ({"protocol": "h2"}, True),
        ({"protocol": "consul-grpc"}, False),
        ({"headers": {"X-Team": "bl*"}}, True),
        ({"headers": {"x-team": "red"}}, False),
        ({"headers": {"x-absent": "*"}}, False),
    ],
)
def test_matchers(match, fires):
    stream, _ = talk_with({"match": match, "do": RESET}).call(WATCH, headers=[("x-team", "blue")])
    assert (stream.reset is not None) == fires


@pytest.mark.parametrize(
    ("moment", "upstream_got", "blocks", "client_got"),
    [
        ("request", None, 0, b""),
        ("request_message", b"", 0, b""),
        ("response", message(b"q"), 0, b""),
        ("response_message", message(b"q"), 1, b""),
        ("trailers", message(b"q"), 1, message(b"a")),
    ],
)
def test_a_moment_comes_before_its_thing_is_passed_on(moment, upstream_got, blocks, client_got):
    talk = talk_with({"at": moment, "do": RESET})
    stream, served = talk.call(WATCH, b"q")
    if served:
        talk.answer(served, b"a", trailers=OK)
        assert served.reset == 8
    assert (served and served.body, len(stream.blocks), stream.body, stream.reset) == (
        upstream_got,
        blocks,
        client_got,
        2,
    )
    [reset] = talk.playback.events("rst_stream", routine=False)
    assert (reset.from_, reset.to, reset.rule) == ("proxy", "client", talk.playback.rules.rules[0].name)


def test_age_ignores_traffic_and_idle_does_not():
    talk = talk_with(
        {"match": {"method": "*/Aged"}, "at": {"age": "5s"}, "do": RESET},
        {"match": {"method": "*/Idle"}, "at": {"idle": "3s"}, "do": RESET},
    )
    for _, served in [talk.call("/t/Aged"), talk.call("/t/Idle")]:
        talk.answer(served)
    for _ in range(2):
        talk.settle(2)
        for served in talk.server.streams.values():
            talk.answer(served, b"event")
    talk.settle(10)
    assert [(e.method, round(e.age_s, 1)) for e in talk.playback.events("rst_stream", to="client")] == [
        ("/t/Aged", 5),
        ("/t/Idle", 7),
    ]


def test_rules_reach_streams_that_were_open_before_them():
    talk = talk_with()
    (first, _), (second, served), (other, _) = talk.call("/t/Now"), talk.call("/t/Messages"), talk.call("/t/Other")
    talk.answer(served)
    talk.server.send_data(served, message(b"straddles")[:3])
    talk.settle(3600).playback.arm(
        {"match": {"method": "/t/Now"}, "at": "now", "do": RESET},
        {"match": {"method": "/t/Messages"}, "at": "response_message", "times": 1, "do": "drop"},
    )
    talk.server.send_data(served, message(b"straddles")[3:])
    talk.answer(served, b"dropped", b"kept")
    late, _ = talk.call("/t/Now")
    talk.settle(1)
    assert (first.reset, other.reset, late.reset) == (2, None, None)
    assert second.body == message(b"straddles") + message(b"kept")


def test_a_request_that_no_rule_matched_is_matched_by_a_later_one():
    talk = talk_with({"match": {"method": "/t/Other"}, "do": RESET})
    assert resets_among(talk, 3) == []
    talk.playback.arm({"name": "later", "match": {"method": WATCH}, "do": RESET})
    assert resets_among(talk, 1) == [1]


def test_a_stream_fault_at_the_clients_goaway_hits_every_match_and_counts_once():
    talk = talk_with({"match": {"method": WATCH}, "at": "client_goaway", "times": 1, "do": RESET})
    streams = [talk.call(method)[0] for method in (WATCH, "/t/Other", WATCH)]
    talk.client.send_goaway(0)
    talk.settle()
    assert [stream.reset for stream in streams] == [2, None, 2]
    assert (talk.playback.rules.rules[0].fired, len(talk.server.goaways)) == (1, 1)


@pytest.mark.parametrize(("fault", "arrivals"), [("drop", [0, 0]), ({"delay": {"duration": "1s"}}, [0, 1])])
def test_the_clients_goaway_can_be_dropped_or_delayed(fault, arrivals):
    talk = talk_with({"at": "client_goaway", "do": fault})
    talk.client.send_goaway(0)
    assert [len(talk.settle(gap).server.goaways) for gap in (0.9, 0.2)] == arrivals
    assert len(talk.playback.events("goaway", from_="client")) == 1


@pytest.mark.parametrize(("moment", "closed_at"), [("connection_age", 5), ("connection_idle", 8)])
def test_a_connection_has_an_age_and_a_silence_of_its_own(moment, closed_at):
    talk = talk_with({"at": {moment: "5s"}, "do": "close"})
    talk.settle(3).answer(talk.call(WATCH, end=True)[1], trailers=OK)
    talk.settle(20)
    assert [round(close.age_s) for close in talk.playback.events("connection_close", from_="proxy")] == [closed_at]


def test_a_connection_fault_fires_once_for_all_its_streams():
    talk = talk_with()
    talk.call(), talk.call()
    talk.playback.arm({"at": "now", "do": "ping"})
    assert len(talk.settle().client.pings_seen) == 1


def test_a_rule_that_cannot_see_into_tls_says_so():
    playback = Playback(
        {"name": "blind", "do": RESET}, {"name": "fine", "at": "connect", "dry_run": True, "do": "close"}
    )
    playback.connect().send("client", b"\x16\x03\x01\x00\x05")
    notes = {rule["name"]: rule["note"] for rule in playback.rules.describe(playback.now)}
    assert "cannot see inside the TLS" in notes["blind"] and notes["fine"] is None
