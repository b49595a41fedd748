"""`heavy-calls` on a fake clock, and when it is given as the cause of `slow-calls`."""

import pytest

from tests.support.etcd_client import GRANT, PUT, RANGE, WATCH
from tests.support.scene import Scene, header
from tests.support.schedule import Schedule, after, paused

LIST = {1: b"/registry/pods/", 2: b"/registry/pods0"}
PAGE = LIST | {3: 500}
MB = 1_000_000


@pytest.fixture
def plan():
    plan = Schedule(Scene(key_depth=2))
    plan.others = plan.client("kube/1")
    return plan


def kinds(plan):
    return {(finding.kind, finding.severity) for finding in plan.run().findings()}


def test_a_list_with_no_limit_in_a_loop_is_named_with_its_client_and_prefix(plan):
    plan.others.loop(PUT, until=8)
    plan.client("lister/3").loop(takes=0.04, request=LIST, size=2 * MB, until=8, pause=0.5)
    finding = plan.run().finding("heavy-calls")
    assert (finding.cause, finding.severity) == ("heavy-unbounded-reads", "warning")
    assert f"127.0.0.1 (lister/3) calls {RANGE} under /registry/pods/ with no limit again and again" in finding.summary
    assert "from 127.0.0.1:50000" in finding.evidence[-1] and "a limit on the Range" in finding.advice
    assert [one.kind for one in plan.scene.findings()] == ["heavy-calls"]


def test_a_client_that_takes_turns_with_the_members_has_one_finding(plan):
    for turn, name in enumerate("abc"):
        client = plan.client("lister/3", name, member=turn + 1)
        client.loop(takes=0.04, request=LIST, size=2 * MB, since=turn * 0.7, until=10, pause=2)
    assert "lister/3" in plan.run().finding("heavy-calls").summary


@pytest.mark.parametrize(
    ("method", "request_", "size", "until", "pause"),
    [
        (RANGE, LIST, 20 * MB, 1, 1),
        (RANGE, PAGE, 2 * MB, 6, 0.5),
        (RANGE, LIST, 500, 20, 0.05),
        ("/files.Store/Get", LIST, 2 * MB, 20, 0.8),
        ("/etcdserverpb.Maintenance/Snapshot", {}, 4 * MB, 6, 1),
    ],
    ids=["one list", "one list in pages", "small lists", "a service for large things", "snapshots"],
)
def test_these_are_not_heavy(plan, method, request_, size, until, pause):
    plan.others.loop(PUT)
    plan.client("lister/3").loop(method, 0.04, request=request_, size=size, until=until, pause=pause)
    assert kinds(plan) == set()


def test_large_pages_that_never_end_are_only_mentioned(plan):
    plan.client("lister/3").loop(takes=0.04, request=PAGE, size=2 * MB, pause=0.8)
    assert kinds(plan) == {("heavy-calls", "info")}
    assert "no limit" not in plan.scene.finding("heavy-calls").summary


@pytest.mark.parametrize(("count", "found"), [(200, set()), (700, {("heavy-calls", "warning")})])
def test_a_flood_of_leases(plan, count, found):
    plan.client("leaser/1").loop(GRANT, 0.001, request={1: 60}, until=6, pause=6 / count - 0.001)
    assert kinds(plan) == found
    assert all("(leaser/1) has made" in one.summary and " leases in " in one.summary for one in plan.scene.findings())


@pytest.mark.parametrize(("count", "found"), [(200, set()), (700, {("heavy-calls", "warning")})])
def test_a_flood_of_watches(plan, count, found):
    call = plan.client().wire.start(WATCH, **{"user-agent": "watcher/1"})
    for number in range(count):
        create = {1: {1: b"/jobs/queued/%d" % number}}
        plan.at(6 * number / count, lambda n=number, ask=create: call.ask(ask).answer(header() | {2: n, 3: 1}))
    assert kinds(plan) == found
    assert all("watches under /jobs/queued/ in" in one.summary for one in plan.scene.findings())


def test_it_is_the_cause_of_the_slow_calls_that_began_with_it(plan):
    plan.others.loop(PUT, after(6, 0.3), ping=0.001, until=14).loop(request={1: b"k", 7: 1}, until=14)
    plan.client("lister/3").loop(takes=0.2, request=LIST, size=2 * MB, since=6, until=14, pause=0.4)
    scene = plan.run()
    slow, heavy = scene.finding("slow-calls"), scene.finding("heavy-calls")
    assert (slow.caused_by, slow.cause) == (heavy.id, "slow-under-heavy-calls") and "lister/3" in slow.summary
    assert scene.diagnosis.consequences() == {slow.id}


def test_many_small_calls_are_named_only_when_they_slow_others_down(plan):
    plan.others.loop(PUT, after(6, 0.2), until=12)
    plan.client("storm/1").loop(takes=0.001, since=6, until=12, pause=0.005)
    scene = plan.run()
    assert scene.finding("slow-calls").caused_by == scene.finding("heavy-calls").id
    assert f"(storm/1) calls {RANGE} under /app/one/" in scene.finding("heavy-calls").summary


def test_a_client_that_was_as_busy_while_all_was_well_is_not_blamed(plan):
    plan.others.loop(PUT, after(12, 0.2), until=18)
    plan.client("steady/1").loop(takes=0.001, until=18, pause=0.007)
    assert kinds(plan) == {("slow-calls", "warning")}


def test_a_heavy_client_is_not_blamed_for_a_slow_network(plan):
    plan.others.loop(PUT, after(6, 0.2), ping=after(6, 0.198, 0.001), until=14)
    plan.client("lister/3").loop(takes=0.3, request=LIST, size=2 * MB, since=6, until=14, pause=0.3)
    slow = plan.run().finding("slow-calls")
    assert (slow.cause, slow.caused_by) == ("slow-network", None)


def test_a_modest_reader_is_not_blamed_for_pauses_that_begin_with_it(plan):
    stalls = paused(6, 0.6, 1.4)
    plan.others.loop(PUT, stalls, ping=paused(6, 0.6, 1.4, 0.001))
    plan.client("pager/1").loop(takes=stalls, request=PAGE, size=500_000, since=5.7, pause=2)
    assert kinds(plan) == {("slow-calls", "warning")} and plan.scene.finding("slow-calls").cause == "server-pauses"


def test_a_client_whose_small_reads_take_most_of_the_time_is_named(plan):
    plan.others.loop(PUT, after(6, 0.06), until=14)
    sorter = plan.client("sorter/1")
    for _ in range(4):
        sorter.loop(takes=0.8, request=PAGE, since=6, until=14, pause=0.01)
    scene = plan.run()
    assert scene.finding("slow-calls").caused_by == scene.finding("heavy-calls").id
    assert "sorter/1" in scene.finding("heavy-calls").summary


def test_a_client_whose_reads_were_cheap_until_the_server_slowed_is_a_victim(plan):
    """To a proxy that has just been started, every client has just begun."""
    plan.others.loop(PUT, after(5, 0.4), until=12, pause=2)
    reader = plan.client("reader/1")
    for _ in range(2):
        reader.loop(takes=after(5, 0.4), until=12, pause=0.05)
    plan.client("checker/1").loop(takes=0.001, since=5, until=12, pause=0.05)
    assert kinds(plan) == {("slow-calls", "warning")} and plan.scene.finding("slow-calls").caused_by is None
