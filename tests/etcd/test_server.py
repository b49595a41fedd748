"""Hung, frozen, leaderless and divided servers: what starts a probe, and what its facts mean."""

from dataclasses import replace

import pytest

from h2scope.diagnosis.facts import Http2, ListedMember, Page, ProbeFacts, Rpc
from h2scope.systems.etcd.findings.judge import judge_etcd
from h2scope.systems.etcd.findings.quorum import Presence
from h2scope.systems.etcd.survey import EtcdStatus, EtcdSurvey
from tests.support.etcd_client import MEMBER_LIST, PUT, RANGE, STATUS, WATCH
from tests.support.scene import CLUSTER, Scene, header

pytestmark = pytest.mark.scene

SERVER_KINDS = {"upstream-hung", "upstream-frozen", "no-leader"}
NO_LEADER = "etcdserver: no leader"
ANSWERED = Rpc("status", 0.01, 0, timeout=3)
SILENT = Rpc("silent", 5, timeout=3, ping_answered=True)
TIMED_OUT = Rpc("status", 3, 2, "context deadline exceeded", timeout=3)


def facts(read=ANSWERED, member=1, leader=1, term=2, cluster=CLUSTER, members=(), **more):
    status = EtcdStatus(cluster, member, version="3.4.23", leader=leader, term=term)
    etcd = EtcdSurvey(ANSWERED, status, read=read, members=[member for member, _ in members], **more)
    probed = {member.id: probe for member, probe in members if probe}
    return ProbeFacts(
        f"m{member}:2379", http2=Http2("h2", ping_s=0.001), grpc=ANSWERED, survey=etcd, members=probed, patience=2
    )


def leaderless(**options):
    return facts(TIMED_OUT, leader=0, leader_read=Rpc("status", 0.01, 14, NO_LEADER), **options)


def listed(number, probe=None, **options):
    return ListedMember(number, f"m{number}", [], [f"http://m{number}:2379"], **options), probe


FROZEN = ProbeFacts("m1:2379", http2=Http2("silent"), pages={"/version": Page("silent", 2)}, patience=2)
REFUSED = ProbeFacts("m:2379", connect_error="Connection refused")


def judged(probe):
    return {verdict.kind.name: verdict for verdict in judge_etcd(probe, {})}


@pytest.mark.parametrize(
    ("probe", "kinds"),
    [
        (facts(), []),
        (facts(Rpc("status", 0.01, 3, "etcdserver: user name is empty")), []),
        (facts(Rpc("status", 1.2, 14, "etcdserver: leader changed", timeout=3)), []),
        (facts(ANSWERED, leader=0), []),
        (facts(None, leader=0), []),
        (facts(SILENT, health=Page("answered", 0.01, 200)), ["upstream-hung"]),
        (facts(replace(SILENT, ping_answered=False)), ["upstream-frozen"]),
        (FROZEN, ["upstream-frozen"]),
        (leaderless(), ["no-leader"]),
        (facts(TIMED_OUT), ["no-leader"]),
        (facts(None, v2_read=Page("answered", 7, 500, body='{"errorCode":300,"message":"Raft"}')), ["no-leader"]),
    ],
)
def test_one_member(probe, kinds):
    assert list(judged(probe)) == kinds


def test_dead_members_and_the_arithmetic():
    members = [listed(1), listed(2, leaderless(member=2)), *(listed(n, REFUSED) for n in (3, 4, 5))]
    verdicts = judge_etcd(leaderless(members=[*members, listed(6, REFUSED, learner=True)]), {})
    assert [verdict.kind.name for verdict in verdicts] == ["stale-members", "no-leader"]
    assert verdicts[0].summary == "3 of 5 listed members are unreachable from here, which leaves 2; a quorum needs 3."


def test_members_that_were_not_checked_are_not_called_dead():
    stale = judged(leaderless(members=[listed(n) for n in (1, 2, 3)]))["stale-members"]
    assert (stale.confidence, stale.severity) == ("possible", None)
    assert "unreachable" not in " ".join([stale.summary, *stale.evidence])


def test_members_that_all_answer_are_not_stale():
    members = [listed(n, leaderless(member=n)) for n in (1, 2, 3)]
    assert list(judged(leaderless(members=members))) == ["no-leader"]


def test_a_working_cluster_with_a_dead_member_is_warned_of_its_margin():
    members = [listed(1, REFUSED), listed(2, facts(member=2)), listed(3, REFUSED)]
    assert [verdict.summary for verdict in judge_etcd(facts(members=members), {})] == [
        "1 of 3 listed members is unreachable from here; one more loses the quorum.",
        "Member m1 (1) runs, but its client URL is unreachable from here.",
    ]


@pytest.mark.parametrize(
    ("own", "second", "third", "advised"),
    [
        (None, REFUSED, REFUSED, True),
        (None, REFUSED, None, False),
        (None, REFUSED, replace(REFUSED, connect_error="no answer in 2s"), False),
        (REFUSED, REFUSED, REFUSED, False),
    ],
)
def test_recovery_is_advised_only_when_every_other_member_is_known_to_be_down(own, second, third, advised):
    verdicts = judge_etcd(leaderless(members=[listed(1, own), listed(2, second), listed(3, third)]), {})
    assert any("recovery" in verdict.cause.advice for verdict in verdicts) == advised


@pytest.mark.parametrize(("revision", "cause"), [(1, "etcd-started-as-new"), (500, "two-clusters")])
def test_a_member_of_another_cluster_is_to_be_wiped_only_if_it_holds_nothing(revision, cause):
    unjoined = [(ListedMember(n, f"m{n}", [f"http://m{n}:2380"], []), None) for n in (1, 2)]
    stray = facts(None, member=7, leader=0, cluster=5, members=unjoined)
    stray.survey.status = stray.survey.status._replace(revision=revision)
    healthy = facts(members=[(unjoined[0][0]._replace(client_urls=["http://m1:2379"]), None), unjoined[1]])
    assert judged(replace(healthy, peers={2: stray}))["split-view"].cause.name == cause


@pytest.mark.parametrize(("first", "causes"), [(facts(), ["etcd-peer-url-unreachable"]), (REFUSED, [])])
def test_a_closed_peer_port_matters_only_beside_an_open_one(first, causes):
    probe = replace(facts(members=[listed(1), listed(2, facts(member=2))]), peers={1: first, 2: REFUSED})
    assert [verdict.cause.name for verdict in judge_etcd(probe, {})] == causes


def test_a_cluster_that_works_with_most_members_out_of_reach_is_only_a_note():
    members = [listed(1), listed(2, facts(member=1)), listed(3, REFUSED)]
    assert judged(facts(members=members))["stale-members"].severity == "info"


def test_a_hung_former_leader_is_found_among_the_members():
    members = [listed(1), listed(2, facts(SILENT, member=2, leader=2, term=2))]
    verdicts = judged(facts(term=3, members=members))
    assert set(verdicts) == {"upstream-hung", "split-view"}
    assert "member m2" in verdicts["upstream-hung"].summary


def test_an_election_during_the_probe_is_no_split_but_another_cluster_is():
    assert judged(facts(members=[listed(1), listed(2, facts(member=2, leader=2, term=3))])) == {}
    assert (
        judged(facts(members=[listed(1), listed(2, facts(member=9, cluster=5))]))["split-view"].cause.name
        == "two-clusters"
    )


def deep_wishes(scene):
    return [wish for wish in scene.diagnosis.take_wishes() if wish.deep]


def test_repeated_unanswered_calls_start_a_probe_and_its_verdict_takes_in_the_later_ones():
    scene = Scene()
    wire = scene.dial()
    wire.give_up()
    assert not deep_wishes(scene)
    wire.give_up()
    assert not scene.alarms & SERVER_KINDS
    scene.answer_probe(facts(SILENT))
    wire.give_up()
    wire.read()  # a serializable read works on a hung member
    scene.wait(2)
    hung = scene.finding("upstream-hung")
    assert (hung.state, hung.count, hung.confidence) == ("open", 2, "likely")
    scene.answer_probe(facts())
    assert scene.finding("upstream-hung").state == "resolved"


def test_one_long_wait_starts_a_probe():
    scene = Scene()
    scene.dial().give_up(PUT, timeout=5)
    assert deep_wishes(scene)


def test_unanswered_renewals_start_a_probe_and_its_verdict_becomes_their_cause():
    scene = Scene()
    scene.dial().keep_alive(7, 60).ask({1: 7})
    scene.wait(31)
    scene.answer_probe(FROZEN)
    scene.wait(6)
    assert scene.finding("lease-at-risk").caused_by == scene.finding("upstream-frozen").id


def test_short_deadlines_on_a_working_server_are_no_hang():
    scene = Scene()
    wire = scene.dial()
    for _ in range(2):
        wire.give_up(timeout=0.2)
    scene.answer_probe(facts())
    scene.wait(60)
    assert not scene.alarms & SERVER_KINDS and not deep_wishes(scene)


def test_a_call_without_a_deadline_starts_a_probe_once_etcd_should_have_given_up():
    scene = Scene()
    scene.dial().start(RANGE).ask({}, end=True)
    scene.wait(8)
    assert not deep_wishes(scene)
    scene.wait(2)
    assert deep_wishes(scene)


@pytest.mark.parametrize("method", [WATCH, "/v3lockpb.Lock/Lock", "/etcdserverpb.Maintenance/Defragment"])
@pytest.mark.parametrize("may_probe", [True, False])
def test_calls_that_wait_by_nature_start_nothing(method, may_probe):
    scene = Scene(may_probe)
    wire = scene.dial()
    for _ in range(3):
        wire.give_up(method, timeout=30)
        wire.fail(method, "context deadline exceeded", status=2, after=1)
    assert not scene.alarms & SERVER_KINDS and not deep_wishes(scene)


@pytest.mark.parametrize(("answered", "kind"), [(True, "upstream-hung"), (False, "upstream-frozen")])
def test_without_probes_the_clients_ping_tells_hung_from_frozen(answered, kind):
    scene = Scene(may_probe=False)
    wire = scene.dial()
    scene.wait(1)
    wire.ping(answered)
    for _ in range(2):
        wire.give_up(timeout=2)
    assert scene.alarms & SERVER_KINDS == {kind}
    assert scene.finding(kind).confidence == "possible"
    scene.wait(1.5)
    wire.ping(answered=True)
    wire.read()
    scene.wait(1)
    assert scene.finding(kind).state == "resolved"


def test_an_opening_that_gets_no_answer_starts_a_probe():
    scene = Scene()
    scene.dial(settings=False)
    scene.wait(3)
    scene.answer_probe(FROZEN)
    assert scene.alarms == {"upstream-frozen"}


@pytest.mark.parametrize("may_probe", [True, False])
def test_an_election_raises_no_alarm(may_probe):
    scene = Scene(may_probe)
    wire = scene.dial()
    for term in (3, 4):
        wire.read(term=term - 1)
        wire.unary(STATUS, {}, header(term - 1) | {2: "3.4.23", 6: term})
        for _ in range(5):
            wire.fail(RANGE, NO_LEADER, after=0.2)
            wire.fail(RANGE, "etcdserver: leader changed")
        scene.wait(0.1)
        wire.unary(PUT, {}, header(term))
        scene.wait(30)
    assert scene.alarms == set()
    assert scene.finding("no-leader").state == "resolved"


def test_without_probes_a_lasting_lack_of_leader_is_an_error_with_the_last_member_list():
    scene = Scene(may_probe=False)
    wire = scene.dial()
    wire.unary(MEMBER_LIST, {}, header(member=1) | {2: [{1: 1, 2: "m1"}, {1: 2, 2: "m2"}, {1: 3}, {1: 4}]})
    for _ in range(5):
        wire.fail(RANGE, NO_LEADER, after=1)
    stale = scene.finding("stale-members")
    assert stale.summary == "2 of 4 listed members never joined, which leaves 2; a quorum needs 3."
    assert (scene.finding("no-leader").severity, scene.finding("no-leader").caused_by) == ("error", stale.id)


@pytest.mark.parametrize(
    ("gap", "terms", "churn"),
    [
        (10, (2, 3, 4), False),
        (10, (2, 3, 4, 5), True),
        (200, (2, 3, 4, 5), False),
        (60, (2, 21), True),
        (400, (2, 21), False),
    ],
)
def test_churn_is_three_elections_in_five_minutes(gap, terms, churn):
    scene = Scene()
    wire = scene.dial()
    for term in terms:
        wire.read(term=term)
        scene.wait(gap)
    assert scene.alarms == ({"leader-churn"} if churn else set())


def test_a_member_that_stays_in_an_old_term_has_a_split_view_until_it_catches_up():
    scene = Scene()
    behind, ahead = scene.dial("a"), scene.dial("b")
    ahead.read(term=3, member=2)
    scene.wait(2)
    behind.read(term=2, member=1)
    scene.wait(20)
    assert scene.alarms == set()
    behind.read(term=2, member=1)
    scene.wait(1)
    split = scene.finding("split-view")
    assert (split.listener, split.summary) == ("a", "Member 1 is still in term 2; the cluster is in 3.")
    behind.read(term=3, member=1)
    scene.wait(1)
    assert scene.finding("split-view").state == "resolved"


@pytest.mark.parametrize(("clusters", "split"), [((1, 1, 2, 2), False), ((1, 2, 1, 2), True)])
def test_two_clusters_at_one_address(clusters, split):
    scene = Scene()
    for cluster in clusters:
        scene.dial().read(cluster=cluster)
        scene.wait(1)
    assert scene.alarms == ({"split-view"} if split else set())


@pytest.mark.parametrize(
    ("url", "bypass"),
    [("http://a:2379", True), ("http://127.0.0.1:12379", False), ("https://b:12379", False), ("http://[", True)],
)
def test_proxy_bypass(url, bypass):
    scene = Scene()
    scene.dial().unary(MEMBER_LIST, {}, {2: {1: 1, 2: "m1", 4: url}})
    scene.wait(1)
    assert [found.kind for found in scene.diagnosis.findings()] == (["proxy-bypass"] if bypass else [])
    assert scene.alarms == set()


@pytest.mark.parametrize("has_listener", [True, False])
def test_a_member_that_has_a_listener_is_left_to_the_clusters_incident(has_listener):
    probe = facts(members=[listed(1), listed(2), listed(3, None if has_listener else REFUSED)])
    known = {3: Presence("unreachable", "listener c cannot connect to it")} if has_listener else {}
    assert [verdict.kind.name for verdict in judge_etcd(probe, known)] == ["stale-members"] * (not has_listener)


def test_without_probes_a_frozen_server_is_not_also_hung_for_clients_that_send_no_pings():
    scene = Scene(may_probe=False)
    pinging, plain = scene.dial(), scene.dial()
    scene.wait(1)
    pinging.ping(answered=False)
    scene.wait(4)
    for _ in range(3):
        plain.give_up(PUT, timeout=5)
    assert scene.alarms & SERVER_KINDS == {"upstream-frozen"}
