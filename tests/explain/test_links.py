"""Findings are linked by the calls that they name."""

from pathlib import Path

import pytest

from h2scope import events
from h2scope.explain.reading import Reading
from tests.explain.test_hops import hop_faults, makers, refused, timed_out, two_sides
from tests.support.logs import RANGE


def about(log, call, at, id, kind="stream-timeout", **fields):
    return log.finding(at, id, kind, conn=call.conn, stream=call.stream, **fields)


def causes(account):
    kinds = {finding.id: finding.kind for finding in account.findings}
    return {one.id: kinds.get(one.caused_by) for one in account.findings if one.kind != "hop-fault"}


def test_a_late_finding_is_linked_and_one_of_the_same_instant_is_not(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    about(front, front.events[-1], 6.5, "late")
    about(front, front.call(3.9, 4, RANGE, status="NOT_FOUND"), 4, "bystander", "failing-calls")
    assert causes(account_of(front, back)) == {"late": "hop-fault", "bystander": None}


def test_an_old_log_names_its_call_in_the_evidence(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    front.finding(6.5, "old", "stream-timeout", conn=1, evidence=["Watch (stream 1) ended after 2s"])
    front.finding(6.5, "vague", "cert-expiring", conn=1)
    assert causes(account_of(front, back)) == {"old": "hop-fault", "vague": None}


def test_the_logs_of_the_first_release_are_linked():
    account, _ = Reading().account_of([str(path) for path in Path(__file__).with_name("version-1").iterdir()])
    links = {name.rpartition("-")[0]: cause for name, cause in causes(account).items()}
    assert (links["stream-timeout"], links["upstream-down"]) == ("hop-fault", "failing-calls")
    assert {one.kind for one in account.findings if one.injected} == {"upstream-down", "failing-calls"}


def test_a_call_outside_the_sample_is_linked(account_of):
    front, back = two_sides()
    for number in range(600):
        timed_out(front, back, 2 + number)
        if number == 301:
            about(front, front.events[-1], 306, "timer")
    assert causes(account_of(front, back)) == {"timer": "hop-fault"}


def test_the_same_numbers_in_another_run_are_another_call(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    front.stopped(5)
    front.ready(6)
    front.finding(7, "later", "stream-timeout", conn=1, stream=1)
    assert causes(account_of(front, back)) == {"later": None}


def test_a_hung_server_does_not_explain_a_call_that_asked_it_nothing(account_of):
    front, back = two_sides()
    timed_out(front, back, 2, 10)
    back.events[-1].response.silence_s = 9.0
    back.finding(8, "hung", "upstream-hung")
    assert [finding.caused_by for finding in account_of(front, back).findings] == [None, None]


def test_a_lease_that_both_sides_lost_follows_from_the_rule_in_front(account_of):
    front, back = two_sides()
    ahead = front.reset(2, 4, "STREAM_CLOSED", "proxy", rule="mine")
    behind = back.reset(2.002, 4.001, "CANCEL", "client", routine=True)
    about(front, ahead, 4, "ours", "failing-calls", injected=True)
    about(front, ahead, 9, "lost", "lease-lost", injected=True, caused_by="ours")
    about(back, behind, 12, "echo", "lease-lost")
    back.finding(9, "another", "lease-lost", conn=5, stream=1)
    account = account_of(front, back)
    assert causes(account) == {"ours": None, "lost": "failing-calls", "echo": "failing-calls", "another": None}
    assert [finding.id for finding in account.findings if not finding.injected] == ["another"]


def test_a_lost_lease_follows_from_what_ended_its_keep_alive(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    back.finding(
        9, "lost", "lease-lost", conn=8, stream=1, evidence=["its keep-alive, stream 1 of connection 7, was cut"]
    )
    assert causes(account_of(front, back)) == {"lost": "hop-fault"}


def test_a_timer_that_a_rule_in_front_set_off_is_not_the_hops_fault(account_of):
    front, back = two_sides()
    timed_out(front, back, 2)
    front.events[-1].rule = "stall"
    account = account_of(front, back)
    assert (hop_faults(account), makers(account)) == ([], {"front": 1})


@pytest.mark.parametrize("fault", ["close", "blackhole"])
def test_a_call_that_a_rule_kept_from_the_back_is_injected(account_of, fault):
    front, back = two_sides(log_calls=True)
    refused(front, 9)
    about(front, front.events[-1], 9.002, "down", "upstream-down")
    if fault == "close":
        back.closed(9.001, "proxy", rule="mine", upstream_bytes=0, age_s=0.0)
    else:
        back.add(7, events.Fault(rule="mine", fault=fault, stream=None, method=None), conn=1)
    assert [(one.id, one.injected) for one in account_of(front, back).findings] == [("down", True)]


def test_a_finding_that_also_counts_real_failures_is_not_injected(account_of):
    front, back = two_sides(log_calls=True)
    first = front.reset(2, 4, server="nginx")
    about(back, back.reset(2.002, 3.999, by="proxy", rule="mine"), 3.999, "ours", "failing-calls", injected=True)
    front.reset(5, 6, server="nginx")
    back.reset(5.002, 5.999)
    about(front, first, 4, "mixed", "failing-calls")
    about(front, first, 9, "mixed", "failing-calls", count=2)
    assert [(one.caused_by, one.injected) for one in account_of(front, back).findings if one.id == "mixed"] == [
        (None, False)
    ]


def test_one_call_that_needs_a_wrong_clock_is_only_possible(account_of):
    front, back = two_sides(skew=3.9)
    timed_out(front, back, 2)
    account = account_of(front, back)
    (fault,) = hop_faults(account)
    assert fault.confidence == "possible" and "may have ended" in fault.summary
    assert [one.cause for one in fault.candidates] == ["hop-fault", "unrelated-proxies", "another-call"]
    assert account.paths[0].summary.startswith("possibly")


@pytest.mark.parametrize(("ended", "cause"), [(6, "proxy-stalled"), (30, "hop-fault")])
def test_what_a_hop_does_while_the_proxy_behind_it_stands_still(account_of, ended, cause):
    front, back = two_sides()
    timed_out(front, back, 2)
    about(front, front.events[-1], 6.5, "timer")
    back.finding(ended, "stall", "proxy-stalled", summary="h2scope itself stood still for 5s, and relayed nothing.")
    account = account_of(front, back)
    assert causes(account) == {"timer": cause, "stall": None}
    assert bool(hop_faults(account)) == (cause == "hop-fault")


def test_a_cause_that_the_proxy_revised_does_not_come_back(account_of):
    front, _ = two_sides()
    front.finding(2, "one", "failing-calls", cause="only-beyond-open-calls", confidence="likely")
    front.finding(4, "one", "failing-calls", cause="failing-calls", confidence="possible")
    assert [(one.cause, one.confidence) for one in account_of(front).findings] == [("failing-calls", "possible")]


def test_an_outage_does_not_begin_with_an_earlier_restart(account_of):
    front, _ = two_sides()
    for at, severity, state in (
        (2, "info", "open"),
        (5, "info", "resolved"),
        (40, "info", "open"),
        (48, "error", "open"),
    ):
        front.finding(at, "down", "upstream-down", severity=severity, state=state)
    assert account_of(front).findings[0].first_seen == front.events[-2].time
