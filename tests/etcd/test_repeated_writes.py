"""Writes that are sent again after their answer was lost."""

import pytest

from tests.etcd.conduct import INTERNAL_ERROR, accused, put, words
from tests.support.etcd_client import DELETE, PUT, TXN
from tests.support.scene import header

pytestmark = pytest.mark.scene

WRITE = {1: b"/account", 2: b"a secret"}
REFUSED_STREAM = 7
LOST_ANSWER = {"name": "lost", "at": "response", "times": 1, "do": "rst_stream"}


@pytest.fixture
def wire(scene):
    wire = scene.dial()
    wire.read(revision=10)
    return wire


def lose(wire, request=WRITE, method=PUT):
    wire.start(method).ask(request, end=True).reset("upstream", INTERNAL_ERROR)


def apply(wire, revision, request=WRITE, method=PUT, **response):
    wire.unary(method, request, header(revision=revision) | ({2: 1} if response.get("changed") else {}))


@pytest.mark.parametrize(("method", "request_"), [(PUT, WRITE), (TXN, {2: {2: WRITE}}), (DELETE, {1: b"/account"})])
def test_an_answer_that_a_rule_dropped_is_proof(scene, wire, method, request_):
    scene.arm(LOST_ANSWER)
    apply(wire, 11, request_, method, changed=method != PUT)
    apply(wire, 12, request_, method, changed=method != PUT)
    scene.wait(2)
    found = scene.finding("write-repeated")
    assert (found.severity, found.confidence, found.injected) == ("warning", "certain", True)
    assert found.summary.endswith("both were applied, at revisions 11 and 12.")
    assert not [word for word in ("account", "secret", "Remove the rule", "made it seem") if word in words(found)]


def test_two_answers_that_were_both_dropped(scene, wire):
    scene.arm(LOST_ANSWER | {"times": 2})
    apply(wire, 11)
    apply(wire, 12)
    scene.wait(2)
    assert scene.finding("write-repeated").confidence == "likely"


def test_one_revision_that_nobody_accounts_for_makes_it_likely(scene, wire):
    lose(wire)
    put(scene.dial(agent="other"), 12)
    apply(scene.dial(), 13)
    scene.wait(2)
    found = scene.finding("write-repeated")
    assert found.confidence == "likely"
    assert "accounts for 1 revision since" in words(found)


def test_on_a_cluster_with_other_writers_it_is_only_possible(scene, wire):
    lose(wire)
    apply(wire, 40)
    scene.wait(2)
    found = scene.finding("write-repeated")
    assert (found.severity, found.confidence) == ("info", "possible")


@pytest.mark.parametrize("others", [0, 2])
def test_the_revisions_show_that_the_first_was_not_applied(scene, wire, others):
    lose(wire)
    for revision in range(11, 11 + others):
        put(wire, revision)
    apply(wire, 11 + others)
    assert accused(scene) == []


@pytest.mark.parametrize(
    ("refuse", "kinds"),
    [
        (lambda call: call.finish(14, "etcdserver: no leader"), []),
        (lambda call: call.reset("upstream", REFUSED_STREAM), []),
        (lambda call: call.finish(14, "etcdserver: request timed out"), ["write-repeated"]),
    ],
)
def test_a_refusal_is_a_result_and_a_timeout_is_not(scene, wire, refuse, kinds):
    refuse(wire.start(PUT).ask(WRITE, end=True))
    apply(wire, 12)
    assert accused(scene) == kinds


def test_a_write_that_a_rule_kept_from_etcd_may_be_sent_again(scene, wire):
    scene.arm({"times": 1, "do": {"status": {"code": "UNAVAILABLE"}}})
    wire.start(PUT).ask(WRITE, end=True)
    apply(wire, 12)
    assert accused(scene) == []


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_guarded_txn_may_be_sent_again(scene, wire, succeeds):
    guarded = {1: {2: 2, 3: b"/account", 6: 7}, 2: {2: WRITE}}
    lose(wire, guarded, TXN)
    apply(wire, 12, guarded, TXN, changed=succeeds)
    assert accused(scene) == []


def test_a_deletion_that_finds_nothing_was_applied_once(scene, wire):
    scene.arm(LOST_ANSWER)
    apply(wire, 11, {1: b"/account"}, DELETE, changed=True)
    apply(wire, 11, {1: b"/account"}, DELETE)
    assert accused(scene) == []


@pytest.mark.parametrize("lost_beat", [0, 2])
def test_a_heartbeat_is_no_retry(scene, wire, lost_beat):
    scene.arm(LOST_ANSWER | {"skip": lost_beat})
    for revision in range(11, 16):
        apply(wire, revision)
        scene.wait(2)
    assert accused(scene) == []


def test_a_slow_heartbeat_whose_first_beat_was_retried_withdraws_the_finding(scene, wire):
    lose(wire)
    apply(wire, 12)
    scene.wait(10)
    apply(wire, 13)
    assert "as a heartbeat does" in scene.finding("write-repeated").withdrawn


def test_another_value_another_client_or_a_much_later_write_is_no_retry(scene, wire):
    lose(wire)
    apply(wire, 12, WRITE | {2: b"b secret"})
    apply(scene.dial(agent="other"), 13)
    scene.wait(40)
    apply(wire, 14)
    assert accused(scene) == []


def test_of_a_large_write_only_the_start_and_the_size_are_compared(scene, wire):
    def send(value, revision):
        call = wire.start(PUT).ask(WRITE | {2: value}, end=True)
        call.answer(header(revision=revision)).finish()

    scene.arm(LOST_ANSWER)
    send(bytes(16_100), 11)
    send(bytes(16_101), 12)
    send(bytes(16_100), 13)
    scene.wait(2)
    found = scene.finding("write-repeated")
    assert (found.confidence, found.count) == ("likely", 1)
    assert "first 16 kB" in words(found)
