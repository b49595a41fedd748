"""The dispatcher, the store and the spacing of probes."""

from itertools import pairwise

import pytest

from h2scope.builtin import CATALOGUE
from h2scope.catalogue import Catalogue, Product
from h2scope.connection.observer import Rounds
from h2scope.diagnosis.calls.failing import FAILING_CALLS
from h2scope.diagnosis.calls.goaways import CONNECTION_CUT
from h2scope.diagnosis.cause import ProbeWish, Resolved
from h2scope.diagnosis.detector import Detector, explains, sees
from h2scope.diagnosis.engine import Diagnosis
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.diagnosis.store import FindingStore
from h2scope.diagnosis.tls import CERT_EXPIRED
from h2scope.diagnosis.wishes import WishQueue
from h2scope.state.limits import Limits
from h2scope.state.observations import Failed, Observation, StillOpen, Tick, Waiting
from h2scope.state.scope import Scope
from h2scope.systems.consul.subscriptions import RESUBSCRIBING
from tests.support.etcd_client import RANGE, WATCH
from tests.support.scene import Scene


def verdict(cause=CONNECTION_CUT, summary="cut", **fields):
    return cause.seen(summary, [], listener="a", **fields)


def new_store(**limits):
    scope = Scope("test", Limits(**limits))
    return FindingStore(scope, CATALOGUE.rows), lambda: [
        notice.event for notice in scope.notices if notice.event.event == "finding"
    ]


def test_repeats_fold_and_are_written_at_a_bounded_rate():
    store, written = new_store()
    for tick in range(6000):
        store.add(verdict(), tick / 10)
    store.sweep(700)
    assert len({event.id for event in written()}) == 1
    assert (written()[0].count, written()[-1].count) == (1, 6000)
    assert len(written()) < 20


def test_worse_news_is_written_at_once_and_milder_news_keeps_the_words():
    store, written = new_store()
    store.add(verdict(severity="info"), 0)
    store.add(verdict(summary="worse"), 0.1)
    store.add(verdict(severity="info"), 0.2)
    assert [event.severity for event in written()] == ["info", "warning"]
    assert [(finding.summary, finding.count) for finding in store.all()] == [("Worse.", 3)]


def test_quiet_finding_resolves_and_comes_back_with_its_id():
    store, written = new_store()
    store.add(verdict(), 0)
    store.sweep(299)
    store.sweep(301)
    store.add(verdict(), 400)
    assert [event.state for event in written()] == ["open", "resolved", "open"]
    assert len({event.id for event in written()}) == 1


def test_flapping_cannot_flood_the_log():
    store, written = new_store()
    for tick in range(1000):
        store.add(verdict(), tick / 100)
        store.resolve(Resolved(CONNECTION_CUT, "a"), tick / 100)
    store.sweep(20)
    assert len(written()) < 10
    assert written()[-1].state == "resolved"


def test_injected_failures_are_kept_apart_and_pass_the_mark_on():
    store, _ = new_store()
    store.add(verdict(), 0)
    store.add(verdict(rule="mine"), 0)
    real, injected = store.all()
    store.add(verdict(RESUBSCRIBING, caused_by=injected.id), 0)
    assert [finding.injected for finding in store.all()] == [False, True, True]
    assert real.id != injected.id


def test_consequence_names_its_usual_cause():
    store, _ = new_store()
    store.add(verdict(UPSTREAM_DOWN), 0)
    store.add(verdict(FAILING_CALLS), 1)
    cause, consequence = store.all()
    assert consequence.caused_by == cause.id


def test_full_store_keeps_the_gravest():
    store, _ = new_store(findings=3)
    store.add(verdict(CERT_EXPIRED), 0)
    for key in range(100):
        store.add(verdict(key=str(key)), 1)
    assert [finding.kind for finding in store.all()] == ["cert-expired", "connection-cut", "connection-cut"]


def test_probes_are_spaced_ever_wider_while_wishes_go_on():
    queue, wish = WishQueue(), ProbeWish("a", "why")
    started = []
    for second in range(400):
        queue.add(wish, second)
        for granted in queue.take():
            started.append(second)
            queue.finished(granted, second)
    assert [later - earlier for earlier, later in pairwise(started)][:7] == [2, 4, 8, 16, 32, 60, 60]


def test_bug_in_one_detector_costs_only_its_finding():
    class Broken(Detector):
        @explains(Failed)
        def explain(self, call):
            raise ValueError

        @sees(Tick, Failed)
        def see(self, seen):
            yield verdict(key="half made")
            raise ValueError

    scene = Scene()
    scene.dial().start(WATCH)
    catalogue = Catalogue([*CATALOGUE.products, Product("broken", rows=[Broken])])
    diagnosis = Diagnosis(scene.scope, catalogue.rows, False)
    scene.wires[0].connection.closed("upstream", "fin", scene.now)
    list(Rounds(scene.interpreter).make(scene.now))
    for notice in scene.scope.take_notices():
        if isinstance(notice, Observation):
            diagnosis.examine(notice)
    assert [(finding.kind, finding.count) for finding in diagnosis.findings()] == [("connection-cut", 1)]
    assert scene.scope.internal_errors == 3


def test_a_round_reaches_every_waiting_call_in_slices_while_tables_change():
    scene = Scene()
    wires = [scene.dial() for _ in range(4)]
    for wire in wires:
        for _ in range(300):
            wire.start(RANGE), wire.start(WATCH)
    seen = []
    for _ in Rounds(scene.interpreter).make(scene.now + 5):
        waiting = [notice.place for notice in scene.scope.take_notices() if isinstance(notice, Waiting)]
        assert len(waiting) <= 200
        seen += waiting
        wires[0].start(WATCH)
        wires[3].close("client")
    assert len(seen) == len(set(seen)) == 900


@pytest.mark.parametrize(("connections", "streams"), [(4000, 0), (2, 9000)])
def test_a_round_that_runs_out_of_time_is_taken_up_by_the_next(connections, streams):
    scene = Scene()
    scene.settle = lambda: None
    for _ in range(connections):
        wire = scene.dial()
        for _ in range(streams):
            wire.start(WATCH)
    rounds, seen = Rounds(scene.interpreter), []
    for _ in range(3):
        list(rounds.make(scene.now + 5))
        seen.append([notice.link.id for notice in scene.scope.take_notices() if isinstance(notice, StillOpen)])
    assert len(seen[0]) < connections
    assert [link for each in seen for link in each] == list(range(1, connections + 1))
