"""Calls that are paired across a hop by their trace id or request id."""

import random
import uuid

import pytest

from h2scope.explain.render import Renderer
from tests.explain.test_hops import hop_faults, makers, two_sides
from tests.support.logs import RANGE, Log

CUT = {"ended": "cut", "by": "client", "status": "CANCELLED", "routine": True}
KINDS = ["request_id", "trace_id"]


def an_id(number):
    return str(uuid.UUID(int=random.Random(number).getrandbits(128), version=4))


def sides(kind, skew=0.0, log_calls=True):
    """With a few calls that show the hop to pass on this kind of id."""
    front, back = two_sides(skew, log_calls)
    for log in (front, back):
        for number, call in enumerate(event for event in log.events if event.event == "call"):
            setattr(call, kind, an_id(-number - 1000))
    return front, back


def origins(account, seen_by="front"):
    lines = [line for line in account.timeline if line.seen_by == seen_by]
    return [(one.made_by, one.count, one.confidence) for line in lines for one in line.origins]


def crossed(front, back, first, second):
    """The hop resets the first of two like calls, after the server has answered it. The server resets the second."""
    front.reset(30, 30.5, method=RANGE, **first)
    front.call(30.001, 30.503, RANGE, status="UNAVAILABLE", **second)
    back.call(30.002, 30.499, RANGE, status="UNAVAILABLE", **second)
    back.call(30.03, 30.49, RANGE, **first)


@pytest.mark.parametrize("skew", [0, -3.3, 7200])
@pytest.mark.parametrize("kind", KINDS)
def test_an_id_pairs_the_calls_that_timing_mixes_up(account_of, kind, skew):
    front, back = sides(kind, skew)
    crossed(front, back, {kind: an_id(1)}, {kind: an_id(2)})
    account = account_of(back, front)
    (fault,) = hop_faults(account)
    assert (fault.confidence, fault.count) == ("certain", 1) and "the server sent status OK" in fault.summary
    assert [an_id(1) in line for line in fault.evidence[:3]] == [True, True, False]
    assert fault.evidence[2].startswith("the two are paired by their")
    assert origins(account) == [("hop", 1, "certain"), ("back", 1, "certain")]


@pytest.mark.parametrize("kind", KINDS)
def test_calls_with_different_ids_are_not_paired_by_time(account_of, kind):
    front, back = sides(kind)
    front.reset(30, 32, **{kind: an_id(1)})
    front.reset(30.001, 32.001, **{kind: an_id(2)})
    back.reset(30.001, 31.999, **{kind: an_id(2)})
    back.reset(30.002, 31.998)
    back.stopped(40)
    (fault,) = hop_faults(account := account_of(front, back))
    assert "logged no such call" in fault.summary and an_id(1) in fault.evidence[0]
    assert makers(account) == {"hop": 1, "back": 1}


def test_a_hop_that_replaces_only_some_ids_is_not_blamed(account_of):
    front, back = sides("request_id")
    front.reset(30, 32, request_id=an_id(1))
    back.reset(30.001, 31.999, request_id=an_id(2))
    account = account_of(front, back)
    assert (hop_faults(account), makers(account)) == ([], {"unknown": 1})
    assert "fits but for its id" in account.timeline[-1].origins[0].summary


@pytest.mark.parametrize("sent", [True, False])
def test_a_hop_that_replaces_or_adds_every_request_id_leaves_the_timing(account_of, sent):
    front, back = two_sides(log_calls=True)
    front.reset(30, 32)
    back.reset(30.001, 31.999)
    calls = [event for log in [back, front][: 1 + sent] for event in log.events if event.event == "call"]
    for number, call in enumerate(calls):
        call.request_id = an_id(number)
    assert origins(account_of(front, back)) == [("back", 1, "certain")]


def test_envoys_mark_in_a_traced_request_id_is_no_difference(account_of):
    front, back = sides("request_id")
    front.reset(30, 32, request_id=an_id(1))
    back.reset(31, 31.999, request_id=an_id(1)[:14] + "9" + an_id(1)[15:])
    assert origins(account_of(front, back)) == [("back", 1, "certain")]


def test_one_trace_of_many_calls_narrows_the_choice_and_proves_nothing(account_of):
    front, back = sides("trace_id", log_calls=False)
    for start in (30, 30.3, 33, 37):
        front.reset(start, start + 5, trace_id=an_id(1), server="nginx")
        back.call(start + 0.002, start + 5.001, trace_id=an_id(1), **CUT)
        front.reset(start + 0.002, start + 5.001, "STREAM_CLOSED", trace_id=an_id(2))
        back.reset(start + 0.004, start + 5, "STREAM_CLOSED", trace_id=an_id(2))
    account = account_of(front, back)
    assert origins(account) == [("hop", 4, "likely"), ("back", 4, "likely")]
    assert not any("paired by their" in line for line in hop_faults(account)[0].evidence)


def test_of_a_hops_attempts_the_last_decides(account_of):
    front, back = sides("request_id")
    front.call(30, 32, RANGE, status="UNAVAILABLE", request_id=an_id(1))
    back.reset(30.001, 31.8, "INTERNAL_ERROR", "client", RANGE, request_id=an_id(1))
    back.call(31.81, 31.999, RANGE, status="UNAVAILABLE", request_id=an_id(1))
    account = account_of(front, back)
    assert (hop_faults(account), origins(account)) == ([], [("back", 1, "certain")])
    assert "the hop tried the call again" in account.timeline[0].origins[0].summary


def test_a_clients_retries_under_one_id_are_told_apart_by_time(account_of):
    front, back = sides("request_id")
    front.reset(30, 31, request_id=an_id(1))
    back.call(30.001, 31.001, request_id=an_id(1), **CUT)
    front.reset(31.1, 32.1, request_id=an_id(1))
    back.reset(31.101, 32.099, request_id=an_id(1))
    assert makers(account_of(front, back)) == {"hop": 1, "back": 1}


@pytest.mark.parametrize(("kind", "confidence"), [("request_id", "certain"), ("trace_id", "likely")])
def test_one_call_ties_two_logs_with_wrong_clocks_together(account_of, kind, confidence):
    front, back = two_sides(skew=97)
    front.reset(30, 32, server="nginx", **{kind: an_id(1)})
    back.call(30.002, 32.001, **{kind: an_id(1)}, **CUT)
    account = account_of(front, back)
    assert [fault.confidence for fault in hop_faults(account)] == [confidence]
    assert account.paths[0].skew_s == pytest.approx(97, abs=0.01)


def test_a_hops_long_delay_is_not_taken_for_a_wrong_clock(account_of):
    front, back = two_sides()
    for number in range(4):
        front.reset(10 * number + 5, 10 * number + 8, request_id=an_id(number), server="envoy")
        back.reset(10 * number + 7, 10 * number + 7.999, request_id=an_id(number))
    account = account_of(front, back)
    assert (account.paths[0].skew_s, origins(account)) == (0, [("back", 4, "certain")])


def test_different_traces_on_a_path_that_keeps_none_are_only_possibly_one_call(account_of):
    front, back = two_sides(log_calls=True)
    front.reset(30, 32, trace_id=an_id(1))
    back.call(30.002, 32.001, trace_id=an_id(2), **CUT)
    assert [fault.confidence for fault in hop_faults(account_of(front, back))] == ["possible"]


def test_ids_tell_parallel_routes_apart(account_of):
    logs = {name: Log(name, log_calls=True) for name in ("front-a", "front-b", "back-a", "back-b")}
    for name, log in logs.items():
        lag = {"back-a": 0.003, "back-b": 0.001}.get(name, 0)
        for number in range(30):
            start, server = 1 + number / 10, None if lag else "envoy"
            log.call(start + lag, start + 0.02 - lag, RANGE, request_id=an_id(f"{name[-1]}{number}"), server=server)
    paths = account_of(*logs.values()).paths
    assert sorted((path.front, path.back) for path in paths) == [("front-a", "back-a"), ("front-b", "back-b")]


def test_a_line_and_a_finding_name_the_client_and_the_ids_of_their_call(account_of):
    log = Log()
    who = {"client": "10.0.0.7:5000", "client_subject": "CN=api", "user_agent": "go\x1b[2J"}
    calls = [log.reset(n, n + 1, trace_id=f"t{n}", request_id=f"r{n}", **who) for n in (1, 2)]
    log.finding(3, "timer", "stream-timeout", stream=calls[1].stream).conn = 1
    text = " ".join(Renderer(account_of(log), False, 120).text().split())
    client = r"client CN=api 10.0.0.7 (go\x1b[2J)"
    assert f"The first: connection 1, stream 1, {client}, trace id t1, x-request-id r1" in text
    assert f"The call: connection 1, stream 3, {client}, trace id t2, x-request-id r2" in text


@pytest.mark.parametrize(("stop", "maker"), [(30.3, "hop"), (29.9, "back")])
def test_a_proxy_that_stops_explains_no_earlier_failure(account_of, stop, maker):
    front, back = sides("request_id")
    front.reset(29.99, 30, request_id=an_id(1))
    back.closed(stop, by="proxy", error="h2scope is stopping")
    assert makers(account_of(front, back)) == {maker: 1}
