import json
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from h2scope import events
from h2scope.admin.renewals import KEPT, Renewals
from h2scope.outputs import census, history
from h2scope.outputs.history import Archive, History
from h2scope.state.callers import caller_of
from h2scope.state.limits import Limits
from h2scope.state.scope import Scope
from h2scope.systems.etcd.dialect import EtcdDialect
from h2scope.systems.etcd.state import Cluster, KeepAliveStream, KnownLease
from tests.support.logs import Log
from tests.support.samples import goaway, reset

BUDGET = 200_000


def held(archive):
    return [events.decode(line) for _, line in archive.after(0, archive.held)]


def test_events_come_back_in_order_from_any_place():
    archive = Archive(BUDGET)
    kept = [reset(1), goaway(), reset(3, routine=True), reset(5), goaway(routine=True)]
    for event in kept:
        archive.keep(event)
    assert held(archive) == kept
    assert [number for number, _ in archive.after(1, 3)] == [2, 3, 4]
    assert archive.after(5, 10) == []
    assert [archive.get(number) for number in (0, 3, 6)] == [None, kept[2], None]


def test_routine_events_never_push_out_failures():
    archive = Archive(BUDGET)
    failures = [reset(stream) for stream in range(300)]
    for event in failures + [reset(stream, routine=True) for stream in range(20_000)]:
        archive.keep(event)
    assert held(archive)[:300] == failures
    assert held(archive)[-1].stream == 19_999
    assert archive.get(301) is None


def test_a_flood_of_failures_pushes_out_only_its_own_kind():
    archive = Archive(BUDGET)
    rare = [events.Leader(term=3, previous_term=2), goaway(), reset(1)]
    for event in rare + [reset(stream, rule="storm") for stream in range(20_000)]:
        archive.keep(event)
    assert held(archive)[:3] == rare
    assert BUDGET / 4 < sum(len(line) for _, line in archive.after(0, archive.held)) < BUDGET


def test_an_event_larger_than_the_whole_history_is_not_kept():
    archive = Archive(1)
    archive.keep(goaway())
    assert (archive.last, archive.held) == (1, 0)


async def test_every_waiting_reader_wakes_at_the_next_event():
    history = History(Scope("p", Limits(history=BUDGET)))
    woken = []

    async def read():
        await history.wait_past(0)
        woken.append(history.last)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        nursery.start_soon(read)
        await trio.testing.wait_all_tasks_blocked()
        assert woken == []
        history.add(goaway())
    assert woken == [1, 1]


def test_each_renewal_is_noted_once_and_only_the_latest_are_kept():
    scope = Scope("p")
    dialect = EtcdDialect(scope)
    cluster = dialect.clusters.by_id[1] = Cluster(1)
    lease = cluster.leases[0xAB] = KnownLease(0xAB, 1.0)
    lease.ttl, lease.stream = 5, KeepAliveStream("etcd", 7, 3, caller_of("127.0.0.1:5"))
    renewals = Renewals(SimpleNamespace(scope=scope, dialects=[dialect]))

    def noted(after):
        renewals.sample()
        return json.loads(b"".join(renewals.json(after)))["renewals"]

    assert noted(0) == []
    lease.renewals, lease.renewed_at = 1, 2.0
    first = {"number": 1, "time": scope.timestamp(2), "conn": 7, "stream": 3, "lease": "00000000000000ab", "ttl_s": 5}
    assert noted(0) == noted(0) == [first]
    assert noted(1) == []
    for _ in range(KEPT):
        lease.renewed_at += 1
        renewals.sample()
    assert [renewal["number"] for renewal in noted(0)] == list(range(2, KEPT + 2))


def test_renewals_are_sampled_often_only_while_there_are_some():
    now, renewed = 100.0, []
    dialect = SimpleNamespace(renewals=lambda since: [(at, {}) for at in renewed if at > since])
    renewals = Renewals(SimpleNamespace(dialects=[dialect], clock=lambda: now))
    assert renewals.pause() == 1
    renewed.append(now)
    renewals.sample()
    now += 59
    assert renewals.pause() == 0.25
    now += 2
    assert renewals.pause() == 1


def test_a_rare_failure_outlives_a_flood_that_differs_only_in_its_method_or_text():
    log = Log()
    rare = [log.call(0, 1, "/a.B/Put", status="UNAVAILABLE")]
    for number in range(3000):
        event = log.call(0, 1, status="UNAVAILABLE", message="no leader" if number % 700 == 600 else f"late {number}")
        rare += [event] * (event.message == "no leader")
    archive = Archive(BUDGET)
    for event in log.events:
        archive.keep(event)
    kept = held(archive)
    assert len(kept) < 400 and all(event in kept for event in [*rare, log.events[2], log.events[-1]])


@pytest.mark.parametrize("favours_recent", [False, True])
def test_the_counts_are_whole_and_bounded_whatever_comes(monkeypatch, favours_recent):
    for module, name in ((census, "MOST_SERIES"), (census, "MOST_OPEN"), (history, "MOST_KINDS")):
        monkeypatch.setattr(module, name, 10)
    archive = Archive(BUDGET, favours_recent)
    for number in range(10_000):
        archive.keep(reset(1, method=f"/m{number}", code=f"c{number}", conn=number), number * 7.0)
    series = archive.census.series.values()
    assert sum(count for one in series for _, _, count in one.cells) == 10_000
    assert len(series) == 11 and max(len(one.cells) for one in series) <= 512
    assert len(archive.census.open) == 10 and archive.census.is_lumped
    first, last, _ = zip(*list(series)[-1].cells, strict=True)
    assert (first[0], last[-1]) == (70, 69_993) and all(map(float.__lt__, last, first[1:]))
