"""Each trap of editing a live connection, between strict endpoints."""

import gzip

import hpack
import pytest

from h2scope.config.errors import ConfigError
from h2scope.state.limits import Limits
from h2scope.wire import frames
from tests.support.playback import Playback
from tests.support.strict_peer import GRPC_RESPONSE, OK, Conversation, StrictPeer, message, request_headers

pytestmark = pytest.mark.scene

VICTIM, OTHER = "/test.Service/Victim", "/test.Service/Other"


def talk_with(at, do, client=None, server=None, limits=None, **more):
    match = {} if at == "connect" else {"method": VICTIM}
    playback = Playback({"name": "rule", "match": match, "at": at, "do": do, **more}, limits=limits)
    return Conversation(playback, client, server).settle()


def test_headers_after_a_dropped_block_still_decode_and_keep_their_secrecy():
    talk = talk_with("request", {"rst_stream": {"code": "REFUSED_STREAM"}})
    extra = [
        ("x-shared", "indexed by the refused call"),
        hpack.NeverIndexedHeaderTuple("token", "t"),
        ("x-big", "v" * 40_000),
    ]
    talk.call(VICTIM, b"never ran", headers=extra)
    _, served = talk.call(OTHER, headers=extra)
    assert list(talk.server.streams) == [3]
    assert served.blocks == [request_headers(OTHER, *extra)]
    assert [header[0] for header in served.blocks[0] if not header.indexable] == ["token"]


def test_a_stalled_stream_does_not_starve_the_others_and_is_released_in_order():
    talk = talk_with("response", "stall")
    (victim, stalled), (other, served) = talk.call(VICTIM), talk.call(OTHER)
    talk.answer(stalled, b"x" * 60_000, b"y" * 60_000, trailers=OK)
    talk.answer(served, b"z" * 200_000, trailers=OK)
    talk.client.send_ping(b"12345678")
    talk.settle(100)
    assert (victim.blocks, other.ended, talk.client.pings_out) == ([], True, [])
    talk.playback.disarm()
    talk.settle()
    assert (victim.body, victim.ended) == (message(b"x" * 60_000) + message(b"y" * 60_000), True)


def test_trailers_their_reset_and_the_fin_queue_behind_held_data():
    talk = talk_with("response_message", {"delay": {"duration": "2s"}})
    stream, served = talk.call(VICTIM)
    talk.answer(served, b"one", b"two", trailers=OK)
    talk.server.send_reset(served, 0)
    talk.settle().wire.close("upstream")
    assert (talk.settle(1.9).wire.closed("client"), stream.body) == (None, b"")
    assert talk.settle(0.2).wire.closed("client") == "fin"
    assert (stream.body, stream.header("grpc-status"), stream.reset) == (message(b"one") + message(b"two"), "0", 0)
    assert [reset.routine for reset in talk.playback.events("rst_stream")] == [True]
    assert not talk.playback.events("call")


@pytest.mark.parametrize("has_body", [True, False])
def test_a_delayed_request_is_not_overtaken(has_body):
    talk = talk_with("request", {"delay": {"duration": "1s"}})
    stream = talk.client.open(request_headers(VICTIM), end=not has_body)
    talk.send(stream, *[b"body"] * has_body, end=has_body)
    talk.call(OTHER)
    served = talk.server.streams[1]
    if not has_body:
        talk.answer(served, trailers=OK)
    assert (list(talk.server.streams), served.body, stream.blocks) == ([1, 3], b"", [])
    talk.settle(1)
    assert served.body == message(b"body") if has_body else stream.ended


def test_a_list_runs_in_order_and_a_late_refusal_still_never_reaches_the_upstream():
    talk = talk_with("request", [{"delay": {"duration": "2s"}}, {"rst_stream": {"code": 7}}])
    stream, _ = talk.call(VICTIM, b"put", end=True)
    assert [talk.settle(gap) and stream.reset for gap in (1.9, 0.2)] == [None, 7]
    assert not talk.server.streams


def test_an_injection_waits_for_the_servers_first_settings():
    playback = Playback({"do": {"rst_stream": {"code": 5}}})
    talk = Conversation(playback)
    stream = talk.client.open(request_headers(VICTIM))
    talk.step("client")
    assert talk.wire.take("client") == b""
    talk.settle()
    assert stream.reset == 5


def test_an_injection_waits_for_the_end_of_a_frame():
    talk = Conversation(Playback()).settle()
    (victim, _), (other, served) = talk.call(VICTIM), talk.call(OTHER)
    talk.answer(served)
    frame = frames.data_frame(other.id, message(bytes(100)), False)
    talk.wire.send("upstream", frame[:50])
    talk.playback.arm({"match": {"method": VICTIM}, "at": "now", "do": "rst_stream"})
    talk.settle(1).wire.send("upstream", frame[50:])
    talk.settle(0.1)
    assert (victim.reset, other.body) == (2, message(bytes(100)))


def test_a_status_waits_for_the_message_under_way():
    talk = talk_with({"age": "1s"}, {"status": {"code": "UNAVAILABLE", "message": "100% gone\n"}})
    stream, served = talk.call(VICTIM)
    talk.answer(served)
    talk.server.send_data(served, message(b"whole")[:7])
    talk.settle(2).server.send_data(served, message(b"whole")[7:] + message(b"next"))
    talk.settle()
    assert (stream.body, stream.blocks[1]) == (
        message(b"whole"),
        [("grpc-status", "14"), ("grpc-message", "100%25 gone%0A")],
    )
    assert (stream.reset, served.reset) == (0, 8)


def test_a_status_at_request_is_trailers_only_so_that_retry_policies_apply():
    stream, _ = talk_with("request", {"status": {"code": 14}}).call(VICTIM, b"", end=True)
    assert (stream.blocks, stream.reset) == ([[*GRPC_RESPONSE, ("grpc-status", "14")]], None)


@pytest.mark.parametrize(("moment", "before"), [("request", GRPC_RESPONSE), ({"age": "1s"}, [])])
def test_a_status_carries_its_trailers(moment, before):
    talk = talk_with(moment, {"status": {"code": 14, "trailers": {"Grpc-Retry-Pushback-Ms": "500"}}})
    stream, served = talk.call(VICTIM, b"", end=True)
    if served:
        talk.answer(served)
    talk.settle(1.1)
    assert stream.blocks[-1] == [*before, ("grpc-status", "14"), ("grpc-retry-pushback-ms", "500")]


@pytest.mark.parametrize(
    "trailers",
    [
        {"Grpc-Status": "0"},
        {"content-type": "x"},
        {"te": "x"},
        {":status": "1"},
        {"a": "\n"},
        {"a": "é"},
        {"a!b": "x"},
        {"a-bin": "not base64!"},
        {"a-bin": "AAAAA"},
    ],
)
def test_trailers_that_would_spoil_the_status_are_refused(trailers):
    with pytest.raises(ConfigError, match=next(iter(trailers))):
        talk_with("request", {"status": {"code": 14, "trailers": trailers}})


@pytest.mark.parametrize("value", ["", "AA", "AA==", "AAA", "AAA=", "+/9z"])
def test_a_binary_trailer_may_leave_out_its_padding(value):
    stream, _ = talk_with("request", {"status": {"code": 10, "trailers": {"a-bin": value}}}).call(VICTIM, b"", end=True)
    assert stream.header("a-bin") == value


def test_a_reset_to_the_upstream_cancels_the_client():
    stream, served = talk_with("request", {"rst_stream": {"code": 11, "to": "upstream"}}).call(VICTIM, b"body")
    assert (served.reset, served.body, stream.reset) == (11, b"", 8)


def test_an_injected_goaway_drains_clamps_and_closes():
    talk = talk_with("request", {"goaway": {"code": 0, "debug": "bye"}})
    stream, served = talk.call(OTHER, end=True)
    talk.call(VICTIM, b"refused")
    talk.call(OTHER, b"too late")
    talk.server.send_goaway(frames.MAX_STREAM_ID)
    talk.settle()
    assert [(each.last_stream_id, each.additional_data) for each in talk.client.goaways] == [(1, b"bye"), (1, b"")]
    assert (list(talk.server.streams), talk.wire.closed("client")) == ([1], None)
    talk.answer(served, b"done", trailers=OK)
    assert (stream.ended, talk.wire.closed("client"), talk.wire.closed("upstream")) == (True, "fin", "fin")


@pytest.mark.parametrize(("may_have_run", "last_stream", "cancelled"), [(False, 1, None), (True, 0, 8)])
def test_a_goaway_refuses_a_running_call_only_if_the_rule_allows_it(may_have_run, last_stream, cancelled):
    talk = talk_with("request", {"goaway": {"last_stream": 0}}, may_have_run=may_have_run)
    _, served = talk.call(OTHER, b"applied")
    talk.call(VICTIM)
    assert (talk.client.goaways[0].last_stream_id, served.reset) == (last_stream, cancelled)


def test_a_graceful_goaway_has_two_steps_and_a_grace():
    talk = talk_with({"age": "1s"}, {"goaway": {"graceful": True, "close_after": "5s"}})
    stream, served = talk.call(VICTIM)
    talk.settle(1.1).answer(served, b"still works")
    assert [each.last_stream_id for each in talk.client.goaways] == [frames.MAX_STREAM_ID, 1]
    assert (len(talk.client.pings_seen), stream.body) == (1, message(b"still works"))
    assert [talk.settle(gap).wire.closed("client") for gap in (4.8, 0.2)] == [None, "fin"]


def test_injected_settings_are_put_back_after_real_ones_and_their_acks_swallowed():
    talk = talk_with("connect", {"settings": {"MAX_CONCURRENT_STREAMS": 1}})
    talk.server.send_settings({3: 100})
    talk.settle()
    assert talk.client.settings_seen[1:] == [{3: 1}, {3: 100}, {3: 1}]
    assert not talk.server.unacknowledged


def test_padding_is_paid_for_by_the_proxy():
    talk = talk_with("response", {"fragment": {"size": 5, "padding": 255}})
    stream, served = talk.call(VICTIM)
    talk.answer(served, bytes(9995), trailers=OK)
    assert stream.body == message(bytes(9995)) and stream.ended
    assert stream.frame_sizes.count(261) > 1950


def test_a_throttle_keeps_its_rate():
    talk = talk_with("response", {"throttle": {"rate": "1kB/s"}})
    stream, served = talk.call(VICTIM)
    talk.answer(served, bytes(4995), trailers=OK)
    assert len(talk.settle(2.01) and stream.body) == 2000
    assert talk.settle(3) and stream.ended


def test_truncate_passes_the_prefix_and_the_start():
    talk = talk_with("response_message", [{"truncate": {"bytes": 4}}, "rst_stream"])
    stream, served = talk.call(VICTIM)
    talk.answer(served, b"0123456789", b"next")
    assert (stream.body, stream.reset) == (message(b"0123456789")[:9], 2)


def test_a_message_larger_than_the_window_can_be_read_and_set():
    rule = {"match": {"method": "*/Put", "key": "hot/"}, "at": "request_message", "do": {"set": {"lease": 7}}}
    talk = Conversation(Playback(rule), server=StrictPeer(False, window=100)).settle()
    put = b"\x0a\x05hot/a\x12\xe8\x07" + bytes(1000)
    zipped = gzip.compress(put)
    stream = talk.client.open(
        request_headers("/etcdserverpb.KV/Put", ("grpc-encoding", "gzip"), ("content-length", "9"))
    )
    talk.client.send_data(
        stream, message(put) + b"\x01" + message(zipped)[1:] + message(put.replace(b"hot", b"old")), end=True
    )
    served = talk.settle().server.streams[1]
    assert served.body == message(put + b"\x18\x07") * 2 + message(put.replace(b"hot", b"old"))
    assert served.header("content-length") is None


def test_an_edited_connection_that_passes_a_limit_is_closed():
    talk = talk_with("response", "stall", client=StrictPeer(True, window=1 << 20), limits=Limits(held_bytes=100_000))
    talk.answer(talk.call(VICTIM)[1], bytes(500_000))
    assert [limit.limit for limit in talk.playback.events("limit")] == ["held_bytes"]
    assert talk.wire.closed("client") == "reset"


def test_a_client_that_leaves_a_stall_takes_its_connection_along():
    talk = talk_with("request", {"stall": {"to": "both"}})
    talk.call(VICTIM, b"held")
    talk.wire.close("client")
    assert talk.wire.closed("upstream") == "fin"
