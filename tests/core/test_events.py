"""What the core says of resets, GOAWAYs, calls and closes."""

import json
from pathlib import Path

import jsonschema
import pytest

from h2scope import events
from h2scope.wire import frames
from tests.support import recordings
from tests.support.playback import Playback
from tests.support.strict_peer import OK, Conversation, message

pytestmark = pytest.mark.scene

WATCH = "/test.Service/Watch"


@pytest.fixture
def talk():
    return Conversation(Playback()).settle()


def test_a_reset_has_its_whole_context(talk):
    _, served = talk.call(WATCH, b"abc", headers=[("user-agent", "grpc-node-js/1.14.7")])
    talk.settle(10).answer(served, b"created")
    talk.settle(60).server.send_reset(served, 5)
    talk.settle()

    [reset], [call] = talk.playback.events("rst_stream"), talk.playback.events("call")
    assert (reset.from_, reset.stream, reset.code, reset.code_value) == ("upstream", 1, "STREAM_CLOSED", 5)
    assert (reset.method, reset.routine, reset.age_s, reset.request_open) == (WATCH, False, 70, True)
    assert reset.request == events.Traffic(bytes=8, messages=1, silence_s=70)
    assert reset.response == events.Traffic(bytes=12, messages=1, silence_s=60)
    assert reset.client_reports == "INTERNAL: Received RST_STREAM with code 5"
    assert (call.status, call.ended, call.duration_s) == ("INTERNAL", "rst_stream", 70)
    assert [frame.type for frame in call.frames] == ["HEADERS", "DATA", "HEADERS", "DATA", "RST_STREAM"]


def test_an_unknown_code_keeps_its_number(talk):
    _, served = talk.call()
    talk.server.send_reset(served, 0xDEADBEEF)
    talk.server.send_goaway(1, 77)
    talk.settle()
    seen = [(event.code, event.code_value) for event in talk.playback.log if event.event in ("rst_stream", "goaway")]
    assert seen == [("UNKNOWN_3735928559", 0xDEADBEEF), ("UNKNOWN_77", 77)]


@pytest.mark.parametrize(("code", "routine"), [(0, True), (5, True), (8, True), (11, False)])
def test_a_reset_after_trailers(talk, code, routine):
    _, served = talk.call(WATCH, b"")
    talk.answer(served, b"", trailers=OK)
    talk.server.send_reset(served, code)
    talk.settle()
    [reset] = talk.playback.events("rst_stream")
    assert (reset.routine, reset.after_trailers, reset.method) == (routine, True, WATCH)
    assert not talk.playback.events("call")


def test_stream_closed_for_data_after_the_clients_own_end_is_not_routine(talk):
    _, served = talk.call(WATCH, b"", end=True)
    talk.answer(served, b"", trailers=OK)
    talk.wire.send("client", frames.data_frame(1, b"", True))
    talk.wire.send("upstream", frames.rst_stream(1, 5))
    assert [reset.routine for reset in talk.playback.events("rst_stream")] == [False]


@pytest.mark.parametrize(
    ("waited", "answered", "routine", "status"),
    [(0.5, False, True, "CANCELLED"), (2, False, False, "DEADLINE_EXCEEDED"), (2, True, True, "DEADLINE_EXCEEDED")],
)
def test_a_cancel_is_routine_unless_the_deadline_passed_unanswered(talk, waited, answered, routine, status):
    stream, served = talk.call(WATCH, b"", headers=[("grpc-timeout", "2000m")])
    if answered:
        talk.answer(served, b"event")
    talk.settle(waited).client.send_reset(stream, 8)
    talk.settle()
    assert [reset.routine for reset in talk.playback.events("rst_stream")] == [routine]
    assert [(call.routine, call.status) for call in talk.playback.events("call")] == [(routine, status)]


def test_a_goaway_names_the_open_streams_and_those_it_refuses(talk):
    for _ in range(3):
        talk.call(WATCH)
    talk.server.send_goaway(3, 11, b"too_many_pings")
    talk.settle()
    [goaway] = talk.playback.events("goaway")
    assert (goaway.code, goaway.last_stream, goaway.debug, goaway.routine) == (
        "ENHANCE_YOUR_CALM",
        3,
        "too_many_pings",
        False,
    )
    assert ([stream.stream for stream in goaway.open_streams], goaway.refused_streams) == ([1, 3, 5], [5])
    assert [(call.stream, call.status, call.ended) for call in talk.playback.events("call")] == [
        (5, "UNAVAILABLE", "goaway")
    ]


@pytest.mark.parametrize("drain", ["two-step", "client"])
def test_streams_go_on_after_a_goaway(talk, drain):
    stream, served = talk.call(WATCH, b"first")
    if drain == "client":
        talk.client.send_goaway(0)
    else:
        talk.server.send_goaway(frames.MAX_STREAM_ID)
        talk.server.send_ping(b"draining")
        talk.settle().server.send_goaway(1)
    talk.send(stream, b"second", end=True)
    talk.answer(served, b"reply", trailers=OK)
    assert (served.body, stream.body, stream.ended) == (message(b"first") + message(b"second"), message(b"reply"), True)
    assert {goaway.routine for goaway in talk.playback.events("goaway")} == {True}
    assert not talk.playback.events("call") and talk.wire.byte_exact()


def test_failures_that_send_neither_frame(talk):
    served = [talk.call(WATCH, b"", end=True)[1] for _ in range(4)]
    talk.answer(served[0], trailers=[("grpc-status", "14"), ("grpc-message", "no%20leader %zz")])
    talk.answer(served[1], b"")
    talk.server.send_data(served[1], b"", end=True)
    talk.server.send_headers(served[2], [(":status", "502"), ("content-type", "text/html")])
    talk.settle().wire.close("upstream")
    talk.wire.close("client")
    calls = talk.playback.events("call")
    assert [(call.ended, call.status) for call in calls] == [
        ("trailers", "UNAVAILABLE"),
        ("end_stream", "INTERNAL"),
        ("http", "UNAVAILABLE"),
        ("cut", "UNAVAILABLE"),
    ]
    assert calls[0].message == "no leader %zz"
    [close] = talk.playback.events("connection_close")
    assert (close.from_, close.how, close.routine, close.streams_cut[0].stream) == ("upstream", "fin", False, 7)
    assert not talk.playback.scope.links and talk.playback.scope.open_streams == 0


def test_a_half_close_by_the_client_still_gets_its_answer(talk):
    stream, served = talk.call(WATCH, b"", end=True)
    talk.wire.close("client")
    assert (talk.wire.closed("upstream"), talk.wire.closed("client")) == ("fin", None)
    talk.answer(served, b"late", trailers=OK)
    assert stream.ended and not talk.playback.events("call")


def test_events_follow_their_schema_and_read_back():
    playback = Playback(log_calls=True)
    playback.play(recordings.load("mesh/defect-front").steps)
    validator = jsonschema.Draft202012Validator(events.json_schema())
    for event in playback.log:
        line = events.encode(event)
        validator.validate(json.loads(line))
        assert events.decode(line) == event
    assert {"rst_stream", "goaway", "call", "finding", "lease"} <= {event.event for event in playback.log}
    assert not validator.is_valid({"v": 1, "time": "", "proxy": "", "event": "rst_stream"})


@pytest.mark.parametrize("subject", ["events", "rules", "config"])
def test_the_published_schemas_are_current(subject, capsys):
    from h2scope.cli.schema import print_schema

    print_schema(subject)
    published = Path(__file__).parents[2] / f"docs/schemas/{subject}.json"
    assert capsys.readouterr().out == published.read_text(), f"run: h2scope schema {subject} > {published}"


@pytest.mark.parametrize(("first", "routine"), [("client", True), ("upstream", False)])
def test_a_tls_alert_that_only_answers_the_other_side_s_close_is_routine(talk, first, routine):
    [link] = talk.playback.scope.links.values()
    link.upstream.tls = events.TlsFacts(mode="terminated", negotiated=True, alert="decode_error", alert_value=50)
    talk.wire.close(first)
    talk.wire.close("upstream" if first == "client" else "client")
    assert [close.routine for close in talk.playback.events("connection_close")] == [routine]
