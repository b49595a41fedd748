"""`rules from-log` keeps the order and the timing of what happened. The same program runs twice, on a fake clock."""

import pytest

from h2scope.config.rules import parse_rules
from h2scope.rules.from_events import rule_file_text
from tests.support.etcd_client import PUT, WATCH
from tests.support.playback import Playback
from tests.support.strict_peer import OK, Conversation

TIMED_OUT = [("grpc-status", "14"), ("grpc-message", "etcdserver: request timed out")]
CHANGED = [("grpc-status", "14"), ("grpc-message", "etcdserver: leader changed")]
TICK = 0.5


def run_writer(playback, server, ticks=30, watches=True):
    """It writes on every tick, and dials when it has no connection. `server(tick)` gives trailers, or None if down."""
    talk, outcomes = None, []
    for tick in range(ticks):
        trailers = server(tick)
        if talk is not None and trailers is None:
            talk.wire.close("upstream")
        if talk is not None and talk.wire.closed("client"):
            talk.wire.close("client")
            talk = None
        playback.wait(TICK / 2)
        if talk is None and trailers is None:
            playback.connect(error="Connection refused")
        elif talk is None and not (talk := Conversation(playback).settle()).wire.closed("client") and watches:
            talk.answer(talk.call(WATCH, b"")[1], b"")
        if talk is None or talk.wire.closed("client"):
            outcomes.append("no connection")
        else:
            stream, served = talk.call(PUT, b"", end=True)
            if served is not None:
                talk.answer(served, trailers=trailers)
            outcomes.append(stream.header("grpc-message") or "ok")
        playback.wait(TICK / 2 + 0.01)
    return outcomes


def replayed(server, **options):
    production, replay = Playback(), Playback()
    original = run_writer(production, server, **options)
    replay.load(text := rule_file_text(production.log, "log"))
    replay.wait(100)
    return original, run_writer(replay, lambda tick: OK, **options), text


@pytest.mark.parametrize("watches", [True, False])
@pytest.mark.parametrize("down", [range(6, 16), range(4), [*range(3, 6), *range(20, 24)], range(22, 30)], ids=str)
def test_an_outage_begins_and_ends_when_it_did(down, watches):
    original, again, _ = replayed(lambda tick: None if tick in down else OK, watches=watches)
    assert again == original and original.count("no connection") == len(down)


def test_failures_keep_their_order_and_spare_the_calls_between_them():
    failures = {5: CHANGED, 6: TIMED_OUT, 7: TIMED_OUT, 8: CHANGED, 15: CHANGED, 25: TIMED_OUT}
    original, again, text = replayed(lambda tick: failures.get(tick, OK))
    assert again == original and original.count("ok") == 24
    assert text.count("- name:") == 5


def test_a_long_quiet_time_is_shortened_and_a_timer_is_not():
    talk = Conversation(Playback()).settle()
    talk.playback.stall(5000)
    _, watched = talk.call(WATCH, b"")
    talk.answer(watched, b"")
    talk.settle(120).server.send_reset(watched, 2)
    talk.answer(talk.settle().settle(1).call(PUT, b"", end=True)[1], trailers=CHANGED)
    text = rule_file_text(talk.playback.log, "log")
    rules = parse_rules(text.encode(), "replay").rules
    assert [(rule.at.seconds, rule.after.seconds) for rule in rules] == [(120, 149.8), (0, 150.8)]
    assert "is shortened to 30s" in text


def test_scattered_failures_beyond_the_limit_are_still_all_counted():
    talk = Conversation(Playback()).settle()
    for _ in range(450):
        talk.answer(talk.settle(2).call(PUT, b"", end=True)[1], trailers=CHANGED)
    rules = parse_rules(rule_file_text(talk.playback.log, "log").encode(), "replay").rules
    assert (len(rules), sum(rule.times for rule in rules)) == (400, 450)
