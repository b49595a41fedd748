"""What two readings of etcd's metrics show, and what they must not be taken for."""

import random

import pytest

from h2scope.diagnosis.facts import Http2, ListedMember, ProbeFacts, Rpc
from h2scope.systems.etcd.findings.judge import judge_etcd
from h2scope.systems.etcd.metrics import BACKEND, WAL, Vitals, parse_reading, same_process
from h2scope.systems.etcd.survey import EtcdStatus, EtcdSurvey

OK, LATE = Rpc("status", 0.01, 0, timeout=3), Rpc("status", 3, 4, "context deadline exceeded", timeout=3)
TRIP = "etcd_network_peer_round_trip_time_seconds"
LINKED = 'etcd_network_active_peers{Local="1",Remote="2"}'
SOUND = {f"{WAL}_count": 100, f"{WAL}_sum": 1, f"{BACKEND}_count": 10, f"{BACKEND}_sum": 1, LINKED: 1}


def syncs(count, seconds, histogram=WAL):
    return {f"{histogram}_count": count, f"{histogram}_sum": seconds}


def trips(count, seconds, fast):
    own = {f'{TRIP}_count{{To="2"}}': count, f'{TRIP}_sum{{To="2"}}': seconds}
    return own | {f'{TRIP}_bucket{{To="2",le="0.1024"}}': fast}


def applied(done, committed):
    return {"etcd_server_proposals_applied_total": done, "etcd_server_proposals_committed_total": committed}


def failed(count):
    return {"etcd_server_proposals_failed_total": count}


def reading(values):
    return parse_reading("".join(f"{name} {value}\n" for name, value in (SOUND | values).items()))


def judged(first, last, read=OK, alarm_call=OK, size=2):
    members = [ListedMember(n, f"m{n}", [], [f"http://m{n}:2379"]) for n in range(1, size + 1)]
    vitals = Vitals(reading(first), reading(first | last))
    etcd = EtcdSurvey(
        OK, EtcdStatus(9, 1, "3.5.0", 1, 2), read=read, members=members, alarm_call=alarm_call, vitals=vitals
    )
    facts = ProbeFacts("m1:2379", http2=Http2("h2", ping_s=0.001), grpc=OK, survey=etcd)
    return {own.cause.name: own.severity or own.kind.usual_severity for own in judge_etcd(facts, {})}


@pytest.mark.parametrize(
    ("first", "last", "found"),
    [
        ({}, syncs(102, 1.01), {}),
        ({}, syncs(101, 1.2), {}),
        ({}, syncs(110, 3), {"etcd-slow-disk": "warning"}),
        ({}, syncs(101, 4), {"etcd-slow-disk": "error"}),
        ({}, syncs(11, 4, BACKEND), {"etcd-slow-disk": "error"}),
        (syncs(100, 300), {}, {}),
        (syncs(100, 300), syncs(102, 300.01), {}),
        (failed(900), failed(901), {}),
        (failed(0), failed(40), {"etcd-overloaded": "warning"}),
        (applied(10, 4000), applied(4000, 4001), {}),
        (applied(10, 4000), applied(20, 4100), {"etcd-overloaded": "warning"}),
        ({LINKED: 0}, {LINKED: 1}, {}),
        ({LINKED: 0}, {}, {"etcd-peer-trouble": "warning"}),
        (trips(10, 50, fast=3), {}, {}),
        (trips(10, 5, fast=0), {}, {"etcd-slow-peer": "warning"}),
        (trips(10, 5, fast=0), trips(11, 5.001, fast=1), {}),
        (trips(10, 0.1, fast=10), trips(11, 0.5, fast=10), {"etcd-slow-peer": "warning"}),
    ],
)
def test_only_the_present_counts(first, last, found):
    assert judged(first, last) == found


@pytest.mark.parametrize("calls", [{"read": LATE}, {"alarm_call": LATE}])
def test_late_calls_are_put_down_to_the_disk_only_if_it_is_slow_now(calls):
    assert judged({}, syncs(101, 4), **calls) == {"etcd-slow-disk": "error"}
    assert judged(syncs(100, 300), {}, **calls) == {"etcd-reads-time-out": "error"}
    assert judged(syncs(100, 300), {}, size=1, **calls) == {"etcd-stalled": "error"}


def test_readings_of_two_processes_are_not_compared():
    one = reading({'etcd_server_id{server_id="a"}': 1, "process_start_time_seconds": 5})
    assert same_process(one, one) and not same_process(one, {})
    assert not same_process(one, reading({'etcd_server_id{server_id="b"}': 1, "process_start_time_seconds": 5}))
    assert not same_process(one, reading({'etcd_server_id{server_id="a"}': 1, "process_start_time_seconds": 6}))


def test_odd_metrics():
    assert parse_reading("process_open_fds 5\n") == parse_reading(f"{WAL}_count 12") == {}
    names = [*SOUND, *trips(0, 0, 0), *applied(0, 0), *failed(0), "process_open_fds", "process_max_fds"]
    randomness = random.Random(3)
    for _ in range(300):
        first, last = (
            {name: randomness.choice(["0", "1e308", "1e999", "-1", "e", "0.1"]) for name in names} for _ in "ab"
        )
        gauges = Vitals(reading(first | syncs(1, 1)), reading(last)).gauges({2: "m2"})
        assert all(gauge.detail.isprintable() for gauge in gauges)
