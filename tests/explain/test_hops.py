"""Which side made each failure, from logs written to order."""

import random

import pytest

from h2scope import events
from h2scope.explain.reading import Reading
from tests.support.logs import RANGE, Log


def hop_faults(account):
    return [finding for finding in account.findings if finding.kind == "hop-fault"]


def makers(account):
    """How many failures each side made, as seen in front."""
    counts = {}
    for line in account.timeline:
        for origin in line.origins if line.seen_by == "front" else ():
            counts[origin.made_by] = counts.get(origin.made_by, 0) + origin.count
    return counts


def two_sides(skew=0.0, log_calls=False):
    front, back = Log("front", log_calls=log_calls), Log("back", skew=skew, log_calls=log_calls)
    for log, delay in ((front, 0), (back, 0.002)):
        log.opened(1 + delay)
        for number in range(8 if log_calls else 0):
            start = 1.1 + number**1.5
            log.call(start + delay, start + 0.01 - delay, RANGE, sizes=(10 + number, 50))
    return front, back


def timed_out(front, back, start, length=2.0):
    """As nginx does it: a reset in front and a close behind."""
    front.reset(start, start + length, server="nginx")
    back.call(start + 0.002, start + length + 0.001, ended="cut", by="client", status="CANCELLED", routine=True, conn=7)


@pytest.mark.parametrize("skew", [0, 0.4, -3.3, 97, -7200])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_reset_that_the_server_never_sent_is_the_hops(account_of, skew, swapped):
    front, back = two_sides(skew)
    for start, length in ((2, 2.004), (4.1, 2.011), (9, 2.001)):
        timed_out(front, back, start, length)
    account = account_of(back, front) if swapped else account_of(front, back)
    (fault,) = hop_faults(account)
    assert (fault.severity, fault.confidence, fault.count, fault.injected) == ("error", "likely", 3, False)
    assert "between front and back (nginx)" in fault.summary and "RST_STREAM INTERNAL_ERROR" in fault.summary
    assert "--log-calls" in fault.advice
    assert any("about 2s into a silence" in line for line in fault.evidence)
    assert account.paths[0].skew_s == pytest.approx(skew, abs=0.01)
    assert makers(account) == {"hop": 3}


def test_complete_logs_and_equal_sizes_make_it_certain(account_of):
    front, back = two_sides(skew=12, log_calls=True)
    timed_out(front, back, 2)
    account = account_of(front, back)
    (fault,) = hop_faults(account)
    assert fault.confidence == "certain"
    assert "--log-calls" not in fault.advice + " ".join(account.notes)


def test_timing_alone_is_never_certain(account_of):
    front, back = two_sides(log_calls=True)
    front.reset(2, 4, sizes=(20, 30))
    back.reset(2.002, 4.001, "CANCEL", "client", routine=True, sizes=(5, 70))
    assert [fault.confidence for fault in hop_faults(account_of(front, back))] == ["likely"]


@pytest.mark.parametrize("lossy", [0, 1])
def test_a_log_that_dropped_events_is_at_most_possible(account_of, lossy):
    logs = two_sides(log_calls=True)
    timed_out(*logs, 2)
    logs[lossy].add(5, events.LogDropped(sink="file", count=40))
    account = account_of(*logs)
    (fault,) = hop_faults(account)
    assert (fault.confidence, fault.severity) == ("possible", "warning")
    assert any("dropped 40 events" in note for note in account.notes)


def test_a_log_with_a_broken_line_is_at_most_possible(tmp_path):
    front, back = two_sides(log_calls=True)
    timed_out(front, back, 2)
    lines = back.lines()
    (tmp_path / "back").write_bytes(b"".join([lines[0], lines[1][:30] + b"\n", *lines[2:]]))
    account, _ = Reading().account_of([front.write(tmp_path / "front"), str(tmp_path / "back")])
    assert [fault.confidence for fault in hop_faults(account)] == ["possible"]


@pytest.mark.parametrize(
    "behind",
    [
        lambda log: log.reset(2.002, 3.999, "STREAM_CLOSED"),
        lambda log: log.reset(2.002, 3.999, "STREAM_CLOSED", "proxy", rule="mine"),
        lambda log: log.call(2.002, 3.999, ended="cut"),
        lambda log: log.call(2.002, 3.999, ended="end_stream"),
        lambda log: log.call(2.002, 4.001, ended="cut", by="client", routine=True, rule="stall"),
        lambda log: (log.goaway(3.998), log.call(2.002, 4.001, ended="cut", by="client", routine=True)),
    ],
    ids=["reset", "injected", "cut", "no trailers", "stalled by a rule", "goaway"],
)
def test_a_failure_from_behind_is_not_the_hops(account_of, behind):
    front, back = two_sides(skew=5)
    front.reset(2, 4, server="nginx")
    behind(back)
    account = account_of(front, back)
    assert (hop_faults(account), makers(account)) == ([], {"back": 1})


def test_each_reset_is_judged_by_itself(account_of):
    front, back = two_sides(skew=-40)
    timed_out(front, back, 2)
    front.reset(2.2, 3, server="nginx")
    back.reset(2.202, 2.999)
    assert makers(account_of(front, back)) == {"hop": 1, "back": 1}


def test_a_client_that_left_is_not_the_hops_doing(account_of):
    front, back = two_sides()
    front.call(2, 4, ended="cut", by="client", status="CANCELLED", routine=True)
    back.reset(2.002, 4.001, by="client")
    account = account_of(front, back)
    assert hop_faults(account) == []
    assert [origin.made_by for line in account.timeline for origin in line.origins] == ["front"]


def test_a_status_that_became_a_reset_was_changed(account_of):
    front, back = two_sides()
    front.reset(2, 2.5, "CANCEL", method=RANGE, sizes=(10, 0), server="haproxy")
    back.call(2.002, 2.499, RANGE, status="NOT_FOUND", sizes=(10, 0))
    (fault,) = hop_faults(account_of(front, back))
    assert "the server sent status NOT_FOUND, and the client got RST_STREAM CANCEL" in fault.summary


def test_an_answer_that_never_came_out_was_withheld(account_of):
    front, back = two_sides(log_calls=True)
    front.reset(3, 8, "CANCEL", "client", RANGE, status="DEADLINE_EXCEEDED", sizes=(99, 0))
    back.call(3.002, 3.004, RANGE, sizes=(99, 40))
    (fault,) = hop_faults(account_of(front, back))
    assert "left the client waiting" in fault.summary


def refused(front, at=3):
    front.call(at, at + 0.002, RANGE, "http", http_status=502, sizes=(99, 0), server="nginx")


def test_a_call_that_is_missing_behind_is_only_possible(account_of):
    front, back = two_sides()
    refused(front)
    account = account_of(front, back)
    (fault,) = hop_faults(account)
    assert (fault.confidence, fault.severity) == ("possible", "warning")
    assert "--log-calls" in fault.advice


def test_complete_logs_make_a_missing_call_likely(account_of):
    front, back = two_sides(log_calls=True)
    refused(front)
    assert [fault.confidence for fault in hop_faults(account_of(front, back))] == ["likely"]


def test_a_server_without_a_log_keeps_it_possible(account_of):
    front, back = two_sides(log_calls=True)
    refused(front)
    front.call(7.7, 7.71, RANGE, sizes=(77, 50))
    (fault,) = hop_faults(account_of(front, back))
    assert fault.confidence == "possible"
    assert "whose log is missing" in fault.evidence[-1]


def test_a_dead_server_is_not_the_hops_fault(account_of):
    front, back = two_sides(skew=30, log_calls=True)
    refused(front)
    back.closed(3.001, "upstream", how="error", error="Connection refused", age_s=0.0, upstream_bytes=0)
    account = account_of(front, back)
    assert (hop_faults(account), makers(account)) == ([], {"back": 1})


def test_a_time_that_the_log_does_not_cover_is_left_open(account_of):
    front, back = two_sides(log_calls=True)
    back.stopped(30)
    refused(front, 60)
    account = account_of(front, back)
    assert (hop_faults(account), makers(account)) == ([], {"unknown": 1})


@pytest.mark.parametrize("seed", range(10))
def test_proxies_side_by_side_are_not_a_path(account_of, seed):
    """One for each member. A client checks both at the same moments, and sends each its share of the work."""
    rng = random.Random(seed)
    one, other = Log("one", log_calls=True), Log("other", log_calls=True)
    for log in (one, other):
        log.opened(1)
        for second in range(1, 30, 2):
            log.call(second + rng.uniform(0, 0.002), second + rng.uniform(0.004, 0.01), RANGE, sizes=(8, 30))
        for _ in range(seed * 10):
            start = rng.uniform(1, 30)
            log.call(start, start + rng.uniform(0.001, 0.01), RANGE, sizes=(rng.randrange(10, 14), 50))
    one.call(2, 9, ended="cut")
    other.call(5, 20, ended="cut", by="client", status="CANCELLED", routine=True)
    account = account_of(one, other)
    assert hop_faults(account) == []
    assert all(path.summary.startswith("possibly") for path in account.paths)


def test_one_log_says_what_it_cannot_tell(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    account = account_of(front)
    assert hop_faults(account) == []
    assert any("only the next hop" in note for note in account.notes)


def test_logs_with_no_call_in_common_ask_for_log_calls(account_of):
    front, back = two_sides()
    front.reset(3, 8, "CANCEL", "client", RANGE, status="DEADLINE_EXCEEDED", sizes=(99, 0))
    account = account_of(front, back)
    assert hop_faults(account) == []
    assert any("--log-calls on both would settle it" in note for note in account.notes)


def test_a_load_balancer_has_several_backs(account_of):
    front, first = two_sides(skew=3)
    second = Log("other", skew=-8)
    timed_out(front, first, 2, 2.0)
    front.reset(5, 6.3, server="nginx")
    second.reset(5.002, 6.299)
    account = account_of(front, first, second)
    assert makers(account) == {"hop": 1, "back": 1}
    assert {(path.front, path.back) for path in account.paths} == {("front", "back"), ("front", "other")}


def test_of_two_hops_in_a_row_only_the_guilty_one_is_blamed(account_of):
    front, back = two_sides(log_calls=True)
    middle = Log("middle", skew=9, log_calls=True)
    for number in range(8):
        start = 1.1 + number**1.5
        middle.call(start + 0.001, start + 0.009, RANGE, sizes=(10 + number, 50))
    timed_out(middle, back, 2)
    front.reset(1.999, 4.001, server="nginx")
    (fault,) = hop_faults(account_of(front, middle, back))
    assert "between middle and back" in fault.summary


@pytest.mark.parametrize("joined", [False, True])
def test_two_proxies_on_one_host_share_a_name(tmp_path, joined):
    front, back = Log("host", upstream="127.0.0.1:8080"), Log("host", upstream="127.0.0.1:2379")
    timed_out(front, back, 2)
    paths = [front.write(tmp_path / "a.log"), back.write(tmp_path / "b.log")]
    if joined:
        (tmp_path / "a.log").write_bytes(b"".join(front.lines() + back.lines()))
    account, _ = Reading().account_of(paths[:1] if joined else paths)
    assert [fault.count for fault in hop_faults(account)] == [1]


def test_containers_of_one_pod_are_told_apart_by_their_prefix(tmp_path):
    front, back = Log("pod", ready=False), Log("pod", ready=False)
    timed_out(front, back, 2)
    timed_out(front, back, 5, 1.5)
    lines = [b"[pod/pod/%s] " % name + line for name, log in ((b"a", front), (b"b", back)) for line in log.lines()]
    (tmp_path / "log").write_bytes(b"".join(sorted(lines, key=lambda line: line.split(b'"time"')[1])))
    assert [fault.count for fault in hop_faults(Reading().account_of([str(tmp_path / "log")])[0])] == [2]


def test_logs_filtered_down_to_their_resets_still_pair(account_of):
    front, back = two_sides()
    front.reset(2, 4)
    back.reset(2.002, 4.001, "CANCEL", "client", routine=True)
    for log in (front, back):
        log.events = [event for event in log.events if event.event == "rst_stream"]
    assert [fault.count for fault in hop_faults(account_of(front, back))] == [1]


def test_a_thousand_streams_reset_at_once(account_of):
    front, back = two_sides(skew=2)
    for number in range(1000):
        timed_out(front, back, 2 + number * 1e-5)
    account = account_of(front, back)
    (fault,) = hop_faults(account)
    assert set(makers(account)) == {"hop"}
    assert f"{1000 - fault.count} more failures" in " ".join(fault.evidence)


@pytest.mark.parametrize("seed", range(6))
def test_heavy_traffic_with_any_skew(account_of, seed):
    """Equal calls, a hundred a second. Some are reset by the server, and under odd seeds others by the hop."""
    rng = random.Random(seed)
    front, back = two_sides(rng.uniform(-600, 600), log_calls=True)
    expected = {"back": 0, "hop": 0}
    for _ in range(2000):
        start, length, delay, fate = rng.uniform(1, 21), rng.uniform(0.004, 0.02), rng.uniform(0, 0.001), rng.random()
        inner = (start + delay, start + length - delay)
        if fate > 0.02 or (fate > 0.01 and seed % 2 == 0):
            front.call(start, start + length, RANGE, sizes=(10, 50))
            back.call(*inner, RANGE, sizes=(10, 50))
            continue
        front.reset(start, start + length, method=RANGE, sizes=(10, 0), server="nginx")
        by_hop = fate > 0.01
        back.reset(*inner, "CANCEL", "client" if by_hop else "upstream", RANGE, routine=by_hop, sizes=(10, 0))
        expected["hop" if by_hop else "back"] += 1
    assert makers(account_of(front, back)) == {maker: count for maker, count in expected.items() if count}


def test_the_hop_fault_leads_its_incident(account_of):
    front, back = two_sides(skew=-50)
    timed_out(front, back, 2)
    timed_out(front, back, 5)
    front.finding(4, "timer", "stream-timeout")
    back.finding(20, "lease", "lease-lost")
    front.finding(10, "other", "too-many-pings")
    findings = account_of(front, back).findings
    assert [finding.kind for finding in findings] == ["hop-fault", "stream-timeout", "too-many-pings", "lease-lost"]
    assert [finding.caused_by for finding in findings] == [None, findings[0].id, None, None]


def test_a_finding_in_front_follows_from_the_rule_behind(account_of):
    front, back = two_sides(skew=20, log_calls=True)
    front.reset(2, 4, server="nginx")
    back.reset(2.002, 3.999, "STREAM_CLOSED", "proxy", rule="mine")
    front.finding(4, "echo", "failing-calls")
    back.finding(3.999, "ours", "failing-calls", injected=True)
    findings = account_of(front, back).findings
    assert [(one.id, one.caused_by, one.injected) for one in findings] == [("ours", None, True), ("echo", "ours", True)]


def test_findings_that_only_share_a_moment_stay_apart(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    front.finding(4.01, "elsewhere", "metadata-too-large").conn = 9
    assert [finding.caused_by for finding in account_of(front, back).findings] == [None, None]


def test_a_hung_server_is_the_cause_of_the_hops_timeout(account_of):
    front, back = two_sides()
    timed_out(front, back, 2, 10)
    back.finding(8, "hung", "upstream-hung")
    findings = account_of(front, back).findings
    assert [(finding.kind, finding.caused_by) for finding in findings] == [
        ("upstream-hung", None),
        ("hop-fault", "hung"),
    ]
