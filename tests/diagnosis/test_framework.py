"""The dispatcher, the store and the spacing of probes."""

import re
from itertools import pairwise

from h2scope.diagnosis.detector import Detector
from h2scope.diagnosis.dispatcher import Diagnosis
from h2scope.diagnosis.kinds import KINDS
from h2scope.diagnosis.store import FindingStore
from h2scope.diagnosis.verdict import ProbeWish, Resolved, Verdict
from h2scope.diagnosis.wishes import WishQueue
from h2scope.state.limits import Limits
from h2scope.state.scope import Scope
from tests.support.etcd_client import WATCH
from tests.support.programs import ROOT
from tests.support.scene import Scene


def verdict(kind="connection-cut", summary="Cut.", **fields):
    return Verdict(kind, summary, [], listener="a", **fields)


def new_store(**limits):
    scope = Scope("test", Limits(**limits))
    return FindingStore(scope), lambda: [notice.event for notice in scope.notices if notice.event.event == "finding"]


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
    store.add(verdict(summary="Worse."), 0.1)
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
        store.resolve(Resolved("connection-cut", "a"), tick / 100)
    store.sweep(20)
    assert len(written()) < 10
    assert written()[-1].state == "resolved"


def test_injected_failures_are_kept_apart_and_pass_the_mark_on():
    store, _ = new_store()
    store.add(verdict(), 0)
    store.add(verdict(rule="mine"), 0)
    real, injected = store.all()
    store.add(verdict("consul-resubscribing", caused_by=injected.id), 0)
    assert [finding.injected for finding in store.all()] == [False, True, True]
    assert real.id != injected.id


def test_consequence_names_its_usual_cause():
    store, _ = new_store()
    store.add(verdict("upstream-down"), 0)
    store.add(verdict("failing-calls"), 1)
    cause, consequence = store.all()
    assert consequence.caused_by == cause.id


def test_full_store_keeps_the_gravest():
    store, _ = new_store(findings=3)
    store.add(verdict("cert-expired"), 0)
    for key in range(100):
        store.add(verdict(key=str(key)), 1)
    assert [finding.kind for finding in store.all()] == ["cert-expired", "connection-cut", "connection-cut"]


def test_probes_are_spaced_ever_wider_while_wishes_go_on():
    queue, wish = WishQueue(), ProbeWish(Scope("test").add_listener("a", "", ""), "why")
    started = []
    for second in range(400):
        queue.add(wish, second)
        for granted in queue.take():
            started.append(second)
            queue.finished(granted, second)
    assert [later - earlier for earlier, later in pairwise(started)][:7] == [2, 4, 8, 16, 32, 60, 60]


def test_bug_in_one_detector_costs_only_its_finding():
    class Broken(Detector):
        def on_ending(self, *_):
            raise ValueError

        def check_link(self, *_):
            raise ValueError

        def sweep(self, now):
            yield Verdict("no-such-kind", "", [])

    class Sound(Detector):
        def on_ending(self, *_):
            return [verdict()]

    scene = Scene()
    scene.dial().start(WATCH)
    diagnosis = Diagnosis(scene.scope, False, [Broken, Sound, Sound])
    scene.wires[0].connection.closed("upstream", "fin", scene.now)
    for notice in scene.scope.take_notices():
        diagnosis.on_notice(notice)
    list(diagnosis.sweep(scene.now))
    assert [finding.count for finding in diagnosis.findings()] == [1]
    assert scene.scope.internal_errors == 3


def test_sweeps_reach_every_stream_in_slices_while_tables_change():
    seen = []

    class Looking(Detector):
        def check_stream(self, link, stream, now):
            seen.append((link.id, stream.id))
            return ()

    scene = Scene()
    wires = [scene.dial() for _ in range(4)]
    for wire in wires:
        for _ in range(600):
            wire.start(WATCH)
    before = 0
    for _ in Diagnosis(scene.scope, False, [Looking]).sweep(scene.now + 5):
        assert len(seen) - before <= 400
        before = len(seen)
        wires[0].start(WATCH)
        wires[3].close("client")
    assert len(seen) == len(set(seen)) == 1800


def test_every_kind_has_its_heading_in_the_manual():
    headings = re.findall(r"^### (\S+)$", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    assert sorted(headings) == sorted(KINDS)


def test_error_page_links_only_to_kinds_that_exist():
    linked = set(re.findall(r"findings\.md#([\w-]+)", (ROOT / "docs/errors.md").read_text()))
    assert linked
    assert linked <= set(KINDS)
