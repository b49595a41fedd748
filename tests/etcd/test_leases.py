"""Leases at risk, lost, ended on purpose, and with impossible TTLs."""

import pytest

from tests.support.etcd_client import GRANT, KEEP_ALIVE, REVOKE, TIME_TO_LIVE
from tests.support.scene import CANCEL, header

pytestmark = pytest.mark.scene

LEASE = 0x694D77AA9E38260F


def kinds(scene):
    return {kind for kind in scene.alarms if kind.startswith("lease")}


def test_a_failed_stream_that_is_replaced_in_time_is_no_risk(scene, wire):
    wire.keep_alive(LEASE, 60).reset("upstream", 2)
    scene.wait(1)
    renewals = wire.start(KEEP_ALIVE)
    for _ in range(6):
        renewals.renew(LEASE, 60)
        scene.wait(20)
    assert kinds(scene) == set()


def test_a_connection_that_goes_blind_may_still_be_renewing(scene, wire):
    wire.keep_alive(LEASE, 60).ask({1: LEASE})
    wire.tell("lose_sight", "upstream", "a gap")
    scene.wait(55)
    assert kinds(scene) == set()


def test_the_warning_comes_at_half_the_ttl_and_a_renewal_ends_it(scene, wire):
    wire.keep_alive(LEASE, 60).reset("upstream", 2)
    scene.wait(29)
    assert kinds(scene) == set()
    scene.wait(1)
    assert scene.finding("lease-at-risk").summary.startswith("Lease 694d77aa9e38260f runs out in 30s")
    scene.dial().start(KEEP_ALIVE).renew(LEASE, 60)
    scene.wait(1)
    assert scene.finding("lease-at-risk").state == "resolved"


def test_the_warning_names_the_lease_that_is_stuck_and_not_one_that_awaits_its_turn(scene, wire):
    wire.keep_alive(LEASE, 60).reset("upstream", 2)
    scene.wait(22)
    waiting = wire.keep_alive(7, 15)
    scene.wait(5)
    waiting.ask({1: 7})
    scene.wait(4)
    warning = scene.finding("lease-at-risk")
    assert warning.severity == "warning"
    assert warning.summary.startswith("Lease 694d77aa9e38260f runs out in")


def test_a_lease_is_lost_only_when_etcd_says_so(scene, wire):
    renewals = wire.keep_alive(LEASE, 6)
    scene.wait(2)
    renewals.ask({1: LEASE})
    scene.wait(100)
    assert kinds(scene) == {"lease-at-risk"}
    renewals.answer(header() | {2: LEASE})
    lost = scene.finding("lease-lost")
    assert (lost.severity, lost.caused_by) == ("error", scene.finding("lease-at-risk").id)
    assert "renewals stopped getting through" in lost.summary


def test_the_loss_is_tied_to_the_first_failure_and_can_show_on_another_listener(scene, wire):
    wire.keep_alive(LEASE, 6).finish(14, "etcdserver: no leader")
    wire.start(KEEP_ALIVE).ask({1: LEASE}).reset("upstream", 2)
    scene.wait(8)
    scene.dial("b").unary(TIME_TO_LIVE, {1: LEASE}, header(member=7) | {2: LEASE, 3: -1})
    lost = scene.finding("lease-lost")
    assert (lost.listener, lost.caused_by) == ("a", scene.finding("no-leader").id)
    assert "ended with UNAVAILABLE `etcdserver: no leader` 8s ago" in "\n".join(lost.evidence)


def test_a_lease_that_is_renewed_elsewhere_is_safe_once_etcd_shows_it(scene, wire):
    wire.keep_alive(LEASE, 60).reset("upstream", 2)
    scene.wait(25)
    wire.unary(TIME_TO_LIVE, {1: LEASE}, {2: LEASE, 3: 58, 4: 60})
    scene.wait(20)
    assert kinds(scene) == set()


def test_a_client_that_paused_past_its_ttl_is_told_so(scene, wire):
    renewals = wire.keep_alive(LEASE, 6)
    scene.wait(9)
    assert kinds(scene) == set()
    renewals.renew(LEASE, 0)
    assert scene.finding("lease-lost").summary.endswith("ran out between two renewals, 9s apart.")


ENDS_ON_PURPOSE = {
    "cancels": lambda wire, renewals: renewals.reset("client", CANCEL),
    "hangs up": lambda wire, renewals: renewals.hang_up().finish(),
    "exits": lambda wire, renewals: wire.close("client"),
    "exits with a renewal in flight": lambda wire, renewals: renewals.ask({1: LEASE}).wire.close("client"),
    "revokes": lambda wire, renewals: wire.unary(REVOKE, {1: LEASE}),
    "revokes after a failure": lambda wire, renewals: renewals.reset("upstream", 2) or wire.unary(REVOKE, {1: LEASE}),
}


@pytest.mark.parametrize("how", ENDS_ON_PURPOSE)
@pytest.mark.parametrize("asks", ["time to live", "renewal"])
def test_a_lease_that_is_ended_on_purpose_raises_no_alarm(scene, wire, how, asks):
    ENDS_ON_PURPOSE[how](wire, wire.keep_alive(LEASE, 6))
    scene.wait(20)
    if asks == "renewal":
        scene.dial().start(KEEP_ALIVE).renew(LEASE, 0)
    else:
        scene.dial().unary(TIME_TO_LIVE, {1: LEASE}, {2: LEASE, 3: -1})
    assert kinds(scene) == set()
    assert [event.action for event in scene.events("lease")] == [
        "granted",
        "revoked" if "revokes" in how else "expired",
    ]


def test_a_renewal_that_races_the_revoke_is_no_loss(scene, wire):
    renewals = wire.keep_alive(LEASE, 1)
    scene.wait(0.5)
    revoke = wire.start(REVOKE).ask({1: LEASE}, end=True)
    renewals.renew(LEASE, 0)
    revoke.answer(header()).finish()
    assert [event.action for event in scene.events("lease")] == ["granted", "revoked"]
    assert kinds(scene) == set()


def test_many_leases_on_one_failed_stream_are_one_finding(scene, wire):
    renewals = wire.start(KEEP_ALIVE)
    for lease in range(1, 1200):
        renewals.renew(lease, 10)
    renewals.reset("upstream", 2)
    scene.wait(8)
    assert scene.finding("lease-at-risk").count == 1199


@pytest.mark.parametrize(
    ("term", "ttl", "invalid"),
    [(2, 600, False), (2, 601, True), (3, 605, False), (3, 1000, True), (3, 9223372036, True)],
)
def test_a_ttl_above_the_grant_is_invalid_but_for_what_a_new_leader_adds(scene, wire, term, ttl, invalid):
    wire.unary(GRANT, {1: 600}, {2: LEASE, 3: 600})
    wire.unary(TIME_TO_LIVE, {1: LEASE}, header(term) | {2: LEASE, 3: ttl, 4: 600})
    assert kinds(scene) == ({"lease-ttl-invalid"} if invalid else set())


def test_the_bogus_ttl_has_the_leader_change_beside_it(scene, wire):
    wire.read(term=2)
    wire.read(term=3)
    scene.wait(0.004)
    wire.unary(TIME_TO_LIVE, {1: LEASE}, header(3) | {2: LEASE, 3: 9223372036, 4: 600})
    invalid = scene.finding("lease-ttl-invalid")
    assert invalid.evidence[-1] == "the leader changed: the term went from 2 to 3 4ms earlier"
    assert "3.4.32" in invalid.advice and "3.5.14" in invalid.advice


@pytest.mark.parametrize("first_term", [1, 2])
def test_a_nearer_leader_change_that_shows_only_afterwards_is_added(scene, wire, first_term):
    wire.read(term=first_term)
    wire.read(term=2)
    scene.wait(2)
    wire.unary(TIME_TO_LIVE, {1: LEASE}, {2: LEASE, 3: 9223372036, 4: 600})
    scene.wait(0.02)
    wire.read(term=3)
    scene.wait(6)
    written = [event for event in scene.events("finding") if event.kind == "lease-ttl-invalid"][-1]
    assert (written.count, written.evidence[-1]) == (1, "the leader changed: the term went from 2 to 3 20ms later")


def test_a_bogus_renewal_does_not_hide_a_later_risk(scene, wire):
    wire.keep_alive(LEASE, 6).renew(LEASE, 9223372036).reset("upstream", 2)
    scene.wait(4)
    assert kinds(scene) == {"lease-ttl-invalid", "lease-at-risk"}


def lose_after_a_clean_end(scene, wire, meanwhile):
    wire.keep_alive(LEASE, 6).finish()
    for _ in range(7):
        scene.wait(1)
        meanwhile()
    scene.dial().start(KEEP_ALIVE).renew(LEASE, 0)
    return scene.finding("lease-lost")


def test_a_lost_lease_says_that_its_client_stopped_trying(scene, wire):
    lost = lose_after_a_clean_end(scene, wire, lambda: None)
    assert lost.cause == "lease-client-stopped"
    assert lost.summary.endswith("and its client stopped trying.")
    assert "the client stopped trying: it made no try here in the 6s that followed" in lost.evidence


def test_a_rule_only_exposes_a_client_that_stops_trying(scene, wire):
    wire.keep_alive(LEASE, 6)
    scene.arm({"match": {"method": KEEP_ALIVE}, "at": "now", "times": 1, "do": {"status": {"code": "OK"}}})
    scene.wait(7)
    wire.start(KEEP_ALIVE).renew(LEASE, 0)
    lost = scene.finding("lease-lost")
    assert (lost.cause, lost.injected) == ("lease-client-stopped", True)
    assert "Remove the rule" not in lost.advice


TRIES = {
    "a renewal": lambda scene, wire: wire.start(KEEP_ALIVE).ask({1: LEASE}).finish(14, "etcdserver: no leader"),
    "a stream that is refused at once": lambda scene, wire: wire.start(KEEP_ALIVE).finish(14, "etcdserver: no leader"),
    "a connection": lambda scene, wire: scene.connect(error="Connection refused"),
}


@pytest.mark.parametrize("how", TRIES)
def test_a_lost_lease_says_that_its_client_went_on_trying(scene, wire, how):
    lost = lose_after_a_clean_end(scene, wire, lambda: TRIES[how](scene, wire))
    assert lost.cause == "lease-lost"
    assert "the client went on trying: its last try in time was 2s ago" in lost.evidence


def test_a_lost_lease_says_that_its_client_tried_only_at_first(scene, wire):
    tries = [TRIES["a renewal"]]
    lost = lose_after_a_clean_end(scene, wire, lambda: tries and tries.pop()(scene, wire))
    assert "the client tried again at first, and then not for 5s" in lost.evidence
