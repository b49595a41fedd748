"""Watches that are resumed too late, and the careful clients that look most like them."""

import pytest

from tests.etcd.conduct import INTERNAL_ERROR, JOBS, accused, event, put, read, watch, words
from tests.support.etcd_client import DELETE, TXN, WATCH, prefix_end
from tests.support.protobuf import encode, framed
from tests.support.scene import CANCEL, header

pytestmark = pytest.mark.scene

AN_EVENT = {"match": {"method": "*/Watch", "fields": {"created": False}}, "at": "response_message", "do": "rst_stream"}


def interrupted(scene, wire, **keys):
    """A watch that has had revision 11, and is reset."""
    call = event(watch(wire, 10, **keys), 11, version=4)
    scene.wait(2)
    call.reset("upstream", INTERNAL_ERROR)
    scene.wait(0.1)


def test_a_resume_from_now_names_the_revisions_that_were_never_delivered(scene, wire):
    interrupted(scene, wire)
    put(wire, 12)
    put(wire, 13, b"/other")
    put(wire, 14)
    watch(wire, 14)
    scene.wait(3)
    found = scene.finding("watch-gap")
    assert (found.cause, found.severity, found.confidence) == ("watch-resumed-from-now", "error", "certain")
    assert "revisions 12 to 14" in found.summary
    assert "never delivered: the watched keys changed at revisions 12, 14" in found.evidence
    assert "jobs" not in words(found)


def test_a_client_that_jumps_to_the_revision_in_created_is_caught_by_a_second_reset(scene, wire):
    scene.arm(AN_EVENT | {"name": "twice", "times": 2})
    event(watch(wire, 10), 11)
    event(watch(wire, 11, start=11), 11)
    watch(scene.dial(), 11, start=12)
    scene.wait(3)
    found = scene.finding("watch-gap")
    assert (found.cause, found.confidence, found.injected) == ("watch-gap", "certain", True)
    assert "never delivered: the watched keys changed at revision 11" in found.evidence
    assert "the client's own doing" in words(found)
    assert "made it seem" not in words(found)
    assert "Remove the rule" not in words(found)


def test_an_event_that_a_hop_swallowed_before_the_reset_is_proved_by_its_write(scene, wire):
    call = watch(wire, 10)
    put(wire, 11)
    scene.wait(2)
    call.reset("upstream", INTERNAL_ERROR)
    watch(wire, 11)
    assert accused(scene) == ["watch-gap"]
    assert scene.finding("watch-gap").confidence == "certain"


def test_a_response_that_was_cut_short_was_not_delivered(scene, wire):
    call = event(watch(wire, 10), 11)
    put(wire, 12)
    call._data("upstream", framed(encode(header(revision=12) | {11: {2: {1: JOBS, 3: 12, 5: bytes(2000)}}}))[:1000])
    call.reset("upstream", INTERNAL_ERROR)
    assert scene.events("watch", action="ended")[0].delivered_revision == 11
    watch(wire, 12)
    assert accused(scene) == ["watch-gap"]


@pytest.mark.parametrize(
    ("method", "request_", "response"),
    [
        (TXN, {1: {3: JOBS}, 2: {2: {1: JOBS + b"b"}}}, {2: 1}),
        (DELETE, {1: JOBS + b"b"}, {2: 1}),
    ],
)
def test_other_kinds_of_write_are_proof_too(scene, wire, method, request_, response):
    interrupted(scene, wire)
    wire.unary(method, request_, header(revision=12) | response)
    watch(wire, 12)
    scene.conclude()
    assert scene.finding("watch-gap").confidence == "certain"


def test_a_writer_that_avoids_the_proxy_leaves_the_gap_only_possible(scene, wire):
    interrupted(scene, wire)
    watch(wire, 14)
    scene.wait(10)
    found = scene.finding("watch-gap")
    assert (found.severity, found.confidence) == ("warning", "possible")
    assert [one.cause for one in found.candidates] == ["watch-gap", "watch-gap-empty"]


def test_a_version_that_was_skipped_proves_what_such_a_writer_did(scene, wire):
    interrupted(scene, wire)
    event(watch(wire, 14), 15, version=7)
    scene.wait(3)
    found = scene.finding("watch-gap")
    assert found.confidence == "certain"
    assert "the client got version 4 and then 7" in words(found)


def test_the_next_version_of_a_single_key_shows_that_nothing_was_missed(scene, wire):
    one_key = {"key": JOBS + b"a", "is_prefix": False}
    interrupted(scene, wire, **one_key)
    event(watch(wire, 14, **one_key), 15, version=5)
    scene.wait(10)
    assert accused(scene) == []


def test_another_clients_watch_shows_what_was_missed(scene, wire):
    other = watch(scene.dial(agent="other"), 10)
    interrupted(scene, wire)
    event(other, 12)
    watch(wire, 12)
    scene.conclude()
    assert scene.finding("watch-gap").confidence == "certain"


def test_a_gap_after_a_cut_is_followed_to_another_listener(scene, wire):
    event(watch(wire, 10), 11)
    wire.close("upstream")
    scene.wait(0.5)
    put(scene.dial("b", agent="writer"), 12)
    watch(scene.dial("b"), 12)
    scene.wait(3)
    assert (scene.finding("watch-gap").listener, scene.finding("watch-gap").confidence) == ("b", "likely")


@pytest.mark.parametrize("start", [5, 11, 12])
@pytest.mark.parametrize("listener", ["a", "b"])
def test_a_resume_at_the_next_revision_or_before_loses_nothing(scene, wire, start, listener):
    interrupted(scene, wire)
    put(wire, 12)
    watch(scene.dial(listener), 12, start=start)
    scene.wait(30)
    assert accused(scene) == []


def test_a_client_that_replays_old_events_has_still_had_the_newer_ones(scene, wire):
    put(wire, 9)
    interrupted(scene, wire)
    watch(wire, 11, start=5).reset("upstream", INTERNAL_ERROR)
    watch(wire, 11, start=12)
    assert accused(scene) == []


@pytest.mark.parametrize("others", [0, 3])
def test_no_event_fell_in_between(scene, wire, others):
    interrupted(scene, wire)
    for revision in range(12, 12 + others):
        put(wire, revision, b"/jobs-done")
    watch(wire, 11 + others)
    scene.wait(30)
    assert accused(scene) == []


@pytest.mark.parametrize("watch_id", [0, -1])
def test_a_progress_report_moves_a_quiet_watch_on(scene, wire, watch_id):
    call = watch(wire, 10).answer(header(revision=50) | ({2: watch_id} if watch_id else {}))
    call.reset("upstream", INTERNAL_ERROR)
    assert scene.events("watch", action="ended")[0].delivered_revision == 50
    watch(wire, 60, start=51)
    assert accused(scene) == []


READS = {
    "the prefix": lambda wire: read(wire, 12),
    "a folder above": lambda wire: read(wire, 12, b"/"),
    "every key": lambda wire: read(wire, 12, b"\0", b"\0"),
    "a later page": lambda wire: read(wire, 12, JOBS + b"m", prefix_end(JOBS)),
    "in a Txn": lambda wire: wire.unary(TXN, {2: {1: {1: JOBS, 2: prefix_end(JOBS)}}}, header(revision=12) | {2: 1}),
}


@pytest.mark.parametrize("how", READS)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_client_that_reads_the_keys_again_has_no_gap(scene, wire, how, is_first):
    interrupted(scene, wire)
    put(wire, 12)
    if is_first:
        READS[how](wire)
    watch(wire, 12)
    scene.wait(0.5)
    if not is_first:
        READS[how](wire)
    scene.wait(30)
    assert accused(scene) == []


NO_READS = {
    "other keys": lambda scene, wire: read(wire, 12, b"/config/"),
    "a shorter folder": lambda scene, wire: read(wire, 12, b"/a/"),
    "one of the keys": lambda scene, wire: read(wire, 12, JOBS + b"a", b""),
    "a count": lambda scene, wire: read(wire, 12, count_only=True),
    "another client's": lambda scene, wire: read(scene.dial(agent="other"), 12),
}


@pytest.mark.parametrize("how", NO_READS)
def test_some_reads_make_up_for_nothing(scene, wire, how):
    interrupted(scene, wire)
    put(wire, 12)
    NO_READS[how](scene, wire)
    watch(wire, 12)
    assert accused(scene) == ["watch-gap"]


@pytest.mark.parametrize("lists_again", [True, False])
def test_after_a_compaction_a_client_must_list_again(scene, wire, lists_again):
    interrupted(scene, wire)
    put(wire, 12)
    call = watch(wire, 40, start=12).answer(header() | {4: 1, 5: 30})
    if lists_again:
        read(wire, 40)
    watch(wire, 40, start=41 if lists_again else 30, call=call, watch_id=1)
    scene.wait(30)
    assert accused(scene) == ([] if lists_again else ["watch-gap"])


@pytest.mark.parametrize("lists_again", [True, False])
def test_a_client_that_dials_anew_for_each_try_can_be_stuck_at_a_compacted_revision(scene, lists_again):
    for attempt in range(4):
        wire = scene.dial()
        watch(wire, 40, start=12 + attempt * lists_again).answer(header() | {4: 1, 5: 30})
        wire.close("client")
        scene.wait(4)
    assert ("watch-stuck-at-compacted" in {finding.cause for finding in scene.findings()}) != lists_again


def test_a_client_may_end_its_watch_and_begin_another_from_now(scene, wire):
    event(watch(wire, 10), 11).reset("client", CANCEL)
    put(wire, 12)
    call = watch(wire, 12).ask({2: {}})
    call.reset("upstream", INTERNAL_ERROR)
    put(wire, 13)
    watch(wire, 13)
    scene.wait(30)
    assert accused(scene) == []


def test_clients_that_look_alike_each_resume_where_they_were(scene):
    wires = [scene.dial() for _ in range(3)]
    for revision, wire in enumerate(wires, 11):
        call = watch(wire, 10)
        for earlier in range(11, revision + 1):
            event(call, earlier)
    for wire in wires:
        wire.close("upstream")
    put(scene.dial(), 14)
    for start in (14, 12, 13):
        watch(scene.dial(), 14, start=start)
    scene.wait(30)
    assert accused(scene) == []


def test_a_newcomer_that_looks_alike_is_not_taken_for_the_client_that_returns_later(scene, wire):
    interrupted(scene, wire)
    put(wire, 12)
    watch(scene.dial(), 12)
    scene.wait(6)
    watch(wire, 12, start=12)
    scene.wait(30)
    assert accused(scene) == []


def test_a_new_run_of_a_program_that_had_exited_starts_afresh(scene, wire):
    interrupted(scene, wire)
    wire.close("client")
    put(scene.dial(agent="writer"), 12)
    scene.wait(3)
    watch(scene.dial(), 12)
    scene.wait(30)
    assert accused(scene) == []


def test_a_client_may_have_watched_at_a_member_that_is_out_of_sight(scene, wire):
    interrupted(scene, wire)
    put(wire, 12)
    scene.wait(5)
    watch(wire, 20, start=19)
    scene.wait(30)
    assert not scene.alarms & {"watch-gap", "watch-abandoned"}


def test_a_watch_with_a_filter_may_not_have_wanted_the_write(scene, wire):
    create = {1: {1: JOBS, 2: prefix_end(JOBS), 5: b"\0"}}
    wire.start(WATCH).ask(create).answer(header(revision=10) | {3: 1}).reset("upstream", INTERNAL_ERROR)
    put(wire, 11)
    wire.start(WATCH).ask(create).answer(header(revision=11) | {3: 1})
    scene.wait(30)
    assert "watch-gap" not in scene.alarms


def test_each_watch_that_shares_an_event_remembers_its_version(scene, wire):
    other, call = watch(scene.dial(agent="other"), 10), watch(wire, 10)
    event(other, 11, version=4)
    event(call, 11, version=4).reset("upstream", INTERNAL_ERROR)
    event(watch(wire, 14), 15, version=7)
    scene.conclude()
    assert "the client got version 4 and then 7" in words(scene.finding("watch-gap"))
