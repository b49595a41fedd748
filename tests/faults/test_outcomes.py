"""What the log and the metrics say of a call is what the client got, and a fault causes only what it names."""

import pytest

from h2scope.wire import codes
from tests.support.playback import Playback
from tests.support.strict_peer import GRPC_RESPONSE, OK, Conversation, message

METHOD = "/test.Service/Put"
CANCEL = 8


def talk_with(*rules):
    return Conversation(Playback(*rules, log_calls=True)).settle()


def answer_in_one_read(talk, *served):
    for stream in served:
        talk.server.send_headers(stream, GRPC_RESPONSE)
        talk.server.send_data(stream, message(b"done"))
        talk.server.send_headers(stream, OK, end=True)
    talk.settle()


def logged(playback):
    return [(call.status, call.response.messages) for call in playback.events("call")]


@pytest.mark.parametrize(("at", "messages"), [("response", 0), ("response_message", 0), ("trailers", 1)])
@pytest.mark.parametrize(
    "do", ["close", {"close": "reset"}, {"goaway": {"close_after": "0s"}}, [{"blackhole": "1s"}, {"close": "reset"}]]
)
def test_an_answer_that_a_close_cuts_off_is_not_a_success(at, messages, do):
    talk = talk_with({"at": at, "skip": 1, "do": do})
    calls = [talk.call(METHOD, b"value", end=True) for _ in range(3)]
    answer_in_one_read(talk, *(served for _, served in calls))
    talk.settle(5)

    got = [("OK" if stream.ended else "UNAVAILABLE", len(stream.body) // 9) for stream, _ in calls]
    assert logged(talk.playback) == got
    assert got[0] == ("OK", 1) and (isinstance(do, list) or got[1:] == [("UNAVAILABLE", messages), ("UNAVAILABLE", 0)])
    outcomes = talk.playback.listener.grpc_routes[METHOD.encode()].outcomes
    assert outcomes[codes.OK] == sum(stream.ended for stream, _ in calls)


def test_a_reset_toward_the_upstream_is_logged_as_the_cancel_that_the_client_got():
    talk = talk_with({"at": "response", "do": {"rst_stream": {"to": "upstream"}}})
    stream, served = talk.call(METHOD, b"value")
    talk.answer(served, b"done")
    assert (stream.reset, served.reset, logged(talk.playback)) == (CANCEL, 2, [("CANCELLED", 0)])


HOLDS = [
    {"at": "response", "do": {"blackhole": "5s"}},
    {"at": "connect", "do": {"delay": "5s"}},
    {"at": "now", "after": "20s", "do": {"throttle": "10B/s"}},
]


@pytest.mark.parametrize("rule", HOLDS, ids=str)
@pytest.mark.parametrize("gives_up", [True, False])
def test_a_call_ends_when_its_answer_leaves_a_connection_that_holds_bytes_back(rule, gives_up):
    talk = talk_with(rule).settle(21)
    stream, served = talk.call(METHOD, b"value", end=True, headers=[("grpc-timeout", "1S")] * gives_up)
    answer_in_one_read(talk, served)
    talk.settle(1)
    assert not stream.ended and not logged(talk.playback)
    if gives_up:
        talk.client.send_reset(stream, CANCEL)
    talk.settle().settle(20)

    [call] = talk.playback.events("call")
    assert (call.status, call.response.messages) == (("DEADLINE_EXCEEDED", 0) if gives_up else ("OK", 1))
    assert gives_up or call.duration_s > 2


def test_a_cut_after_some_bytes_spares_the_calls_before_it():
    talk = talk_with()
    talk.playback.arm({"at": "now", "do": {"close": {"after_bytes": 80}}})
    calls = [talk.call(METHOD, b"value", end=True) for _ in range(3)]
    answer_in_one_read(talk, *(served for _, served in calls))
    assert [stream.ended for stream, _ in calls] == [True, False, False]
    assert [status for status, _ in logged(talk.playback)] == ["OK", "UNAVAILABLE", "UNAVAILABLE"]


def test_no_fault_hits_a_call_whose_ending_is_on_its_way():
    talk = talk_with({"at": "response", "do": {"blackhole": "5s"}}, {"at": {"age": "1s"}, "do": {"status": 14}})
    stream, served = talk.call(METHOD, b"value", end=True)
    answer_in_one_read(talk, served)
    talk.settle(6)
    assert (stream.header("grpc-status"), logged(talk.playback)) == ("0", [("OK", 1)])


@pytest.mark.parametrize(
    ("do", "status"), [("close", "UNAVAILABLE"), ("blackhole", "CANCELLED"), ({"delay": "1s"}, "OK")]
)
def test_the_same_holds_for_http1(do, status):
    playback = Playback({"at": "response", "do": do}, log_calls=True)
    wire = playback.connect()
    wire.send("client", b"GET /health HTTP/1.1\r\nHost: etcd\r\n\r\n")
    wire.send("upstream", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    playback.wait(2)
    wire.close("client")
    wire.close("upstream")
    [call] = playback.events("call")
    assert (call.status, call.response.bytes) == (status, 2 * (status == "OK"))
    assert wire.take("client").endswith(b"ok") == (status == "OK")


def ping(talk, number):
    talk.client.send_ping(number.to_bytes(8, "big"))
    talk.settle()
    assert not talk.client.pings_out


def test_the_upstream_sees_no_ping_that_held_data_set_off():
    talk = talk_with({"at": "response", "do": {"throttle": "1kB/s"}})
    stream, served = talk.call(METHOD)
    talk.answer(served, bytes(900))
    for number in range(5):
        talk.settle(0.1)
        ping(talk, number)
    assert 0 < len(stream.body) < 900 and not talk.server.pings_seen

    talk.settle(5)
    for number in range(5, 9):
        ping(talk, number)
    assert [payload[-1] for payload in talk.server.pings_seen] == [6, 7, 8]


def test_nor_a_keepalive_for_a_call_that_only_the_proxy_holds_open():
    talk = talk_with({"match": {"method": METHOD}, "at": "response", "do": "stall"})
    answer_in_one_read(talk, talk.call(METHOD, b"value", end=True)[1])
    ping(talk, 1)
    talk.call("/test.Service/Watch")
    ping(talk, 2)
    assert [payload[-1] for payload in talk.server.pings_seen] == [2]
