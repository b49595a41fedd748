"""Until a fault fires, armed rules change no byte, no order and no kind of close."""

import os

import pytest

from h2scope.state.limits import Limits
from h2scope.wire import frames
from h2scope.wire.protobuf import bytes_field
from tests.support import unfired
from tests.support.playback import Playback
from tests.support.strict_peer import Conversation, StrictPeer, message, request_headers
from tests.support.unfired import PUT, TXN

SEEDS = int(os.environ.get("UNFIRED_SEEDS", 300))
ON_KEY = {"match": {"key": "hot"}, "at": "request_message", "do": "drop"}


def put(key, size):
    return bytes_field(1, key) + bytes_field(2, bytes(size))


def txn(*puts):
    return b"".join(bytes_field(2, bytes_field(2, each)) for each in puts)


def half_a_txn(playback, key=b"old"):
    """A rule on a key cannot judge it yet. Returns the rest of it too."""
    talk, whole = Conversation(playback).settle(), message(txn(put(b"old", 100), put(key, 1)))
    stream, served = talk.call(TXN)
    talk.client.send_data(stream, whole[:50])
    assert talk.settle() and not served.body
    return talk, stream, whole[50:]


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_damaged_conversations_pass_as_they_do_without_rules(first):
    for seed in range(first, first + 50):
        without_rules, with_rules = unfired.compare(seed)
        assert with_rules == without_rules, f"seed {seed}"


@pytest.mark.parametrize(
    ("rule", "method", "body"),
    [
        (ON_KEY, PUT, put(b"old", 200_000)),
        (ON_KEY | {"dry_run": True}, TXN, txn(put(b"old", 200_000), put(b"hot", 1))),
    ],
    ids=["another key", "dry run"],
)
def test_a_message_larger_than_the_window_is_not_held_for_a_rule_that_cannot_fire(rule, method, body):
    talk = Conversation(Playback(rule)).settle()
    _, served = talk.call(method, body, end=True)
    assert served.body == message(body) and talk.wire.byte_exact()
    assert len(talk.playback.events("fault", dry_run=True)) == ("dry_run" in rule)


def test_a_key_beyond_the_window_is_still_found():
    talk = Conversation(Playback(ON_KEY)).settle()
    _, served = talk.call(TXN, txn(put(b"old", 200_000), put(b"hot", 1)), end=True)
    talk.settle(0.25)
    assert (served.body, served.ended, len(talk.playback.events("fault"))) == (b"", True, 1)


def test_frames_wait_their_turn_behind_a_message_that_is_being_read():
    talk, stream, rest = half_a_txn(Playback(ON_KEY))
    talk.client.send_ping(b"12345678")
    assert not talk.settle(0.2).server.pings_seen
    talk.client.send_data(stream, rest)
    assert talk.settle().server.pings_seen and talk.wire.byte_exact()


def test_a_message_that_never_ends_holds_up_other_frames_only_briefly():
    talk, stream, rest = half_a_txn(Playback(ON_KEY), b"hot")
    talk.client.send_ping(b"12345678")
    assert talk.settle(0.25).server.pings_seen
    talk.client.send_data(stream, rest, end=True)
    served = talk.settle().server.streams[stream.id]
    assert (served.body, served.ended) == (b"", True)


@pytest.mark.parametrize("last", [frames.frame(frames.CONTINUATION, 0, 1, b""), frames.data_frame(1, bytes(60), False)])
def test_going_blind_passes_on_what_was_held(last):
    talk, *_ = half_a_txn(Playback(ON_KEY, limits=Limits(held_bytes=100)))
    talk.wire.send("client", last + b"\x00\x00")
    assert [event.closed for event in talk.playback.events("inspection_lost")] == [False]
    assert talk.wire.byte_exact() and talk.wire.closed("upstream") is None


def test_a_plain_http_request_keeps_its_length_under_a_rule_for_messages():
    talk = Conversation(Playback({"at": "request_message", "do": "drop"}), StrictPeer(True)).settle()
    stream = talk.client.open([*request_headers("/v3/kv/put")[:4], ("content-length", "2")])
    talk.client.send_data(stream, b"{}", end=True)
    assert talk.settle().wire.byte_exact()


@pytest.mark.parametrize("kind", [frames.DATA, frames.HEADERS, frames.PING])
def test_a_frame_that_its_receiver_would_refuse_by_its_size_is_not_awaited(kind):
    talk = Conversation(Playback({"do": "ping", "dry_run": True}))
    talk.call()
    for byte in frames.frame(kind, 0, 1, bytes(100_000))[:20]:
        talk.wire.send("client", bytes([byte]))
    assert talk.wire.byte_exact()
