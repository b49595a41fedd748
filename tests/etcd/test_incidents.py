"""A cluster behind one listener for each member: how grave its trouble is, and that it is one incident."""

import pytest

from h2scope.diagnosis.facts import ListedMember
from h2scope.wire import frames
from tests.etcd.test_server import FROZEN, facts, leaderless
from tests.support.etcd_client import MEMBER_LIST, PUT, RANGE, STATUS, WATCH
from tests.support.scene import Scene, header

pytestmark = pytest.mark.scene

NO_LEADER, TIMED_OUT = "etcdserver: no leader", "etcdserver: request timed out"
NO_SPACE, CORRUPT = "etcdserver: mvcc: database space exceeded", "etcdserver: corrupt cluster"


class Members(Scene):
    """The member behind listener `a` has the id 1, and so on."""

    def __init__(self, names="abc", may_probe=False, clusters=None):
        super().__init__(may_probe)
        self.term, self.down, self.idle = 2, set(), set()
        self.ids = {name: number for number, name in enumerate(names, 1)}
        self.cluster_of = dict(zip(names, clusters or [7] * len(names), strict=True))
        self.open = {name: self.dial(name) for name in names}
        # Every alert that our rules would have sent, as (kind, listener, severity).
        self.pages = set()
        self.go_on(1)

    def head(self, name):
        return header(self.term, self.ids[name], self.cluster_of[name])

    def refuse(self, name):
        self.listener = self.scope.listeners.get(name) or self.scope.add_listener(name, ":12379", f"{name}:2379")
        self.connect(error="Connection refused")
        self.scrape()

    def stop(self, name):
        self.down.add(name)
        self.open[name].close("upstream")
        self.refuse(name)

    def start(self, name):
        self.down.remove(name)
        self.open[name] = self.dial(name)

    def go_on(self, seconds, error=None):
        """Each second, a client tries a write on each listener."""
        for _ in range(seconds):
            for name in [name for name in self.open if name not in self.idle]:
                if name in self.down:
                    self.refuse(name)
                elif error:
                    self.open[name].fail(PUT, error, status=8 if error == NO_SPACE else 14)
                else:
                    self.open[name].unary(PUT, {}, self.head(name))
                self.scrape()
            self.wait(1)
            self.scrape()

    def scrape(self):
        alone = [one for one in self.findings() if one.id not in self.diagnosis.consequences()]
        loud = [one for one in alone if one.state == "open" and one.severity != "info"]
        self.pages |= {(one.kind, one.listener, one.severity) for one in loud}

    def answer_probes(self, **by_listener):
        for wish in self.diagnosis.take_wishes():
            if wish.listener in by_listener:
                self.probed(wish, by_listener[wish.listener])
        self.scrape()


def test_without_probes_a_restart_among_idle_clients_pages_nobody():
    scene = Members()
    scene.idle = set("abc")
    scene.stop("a")
    scene.go_on(3)
    scene.start("a")
    scene.go_on(60)
    assert scene.pages == set()


@pytest.mark.parametrize("may_probe", [False, True])
def test_a_rolling_restart_is_quiet_and_needs_no_probe_of_the_others(may_probe):
    scene = Members(may_probe=may_probe)
    for name in "abc":
        scene.stop(name)
        scene.term += 1
        scene.go_on(30)
        assert {wish.listener for wish in scene.diagnosis.take_wishes()} <= {name}
        scene.start(name)
        scene.go_on(3)
    assert scene.alarms == set()
    assert {one.state for one in scene.findings()} == {"resolved"}


def test_a_member_that_stays_down_is_one_warning():
    scene = Members()
    scene.stop("b")
    scene.go_on(119)
    assert scene.alarms == set()
    scene.go_on(5)
    assert scene.pages == {("member-down", "b", "warning")}
    down = scene.finding("upstream-down")
    assert (down.severity, down.caused_by) == ("warning", scene.finding("member-down").id)


@pytest.mark.parametrize(("names", "clusters"), [("a", None), ("abc", [7, 8, 8])], ids=["alone", "of another cluster"])
def test_an_upstream_with_no_other_member_in_sight_is_an_error(names, clusters):
    scene = Members(names, clusters=clusters)
    scene.stop("a")
    scene.go_on(10)
    assert scene.pages == {("upstream-down", "a", "error")}


def test_a_member_that_keeps_stopping_is_a_warning_and_so_are_its_elections():
    scene = Members()
    for _ in range(5):
        scene.stop("a")
        scene.term += 1
        scene.go_on(3)
        scene.start("a")
        scene.go_on(5)
    assert scene.alarms == {"upstream-down", "leader-churn"}


def test_moving_the_leader_is_no_churn():
    scene = Members()
    for _ in range(4):
        scene.open["a"].unary("/etcdserverpb.Maintenance/MoveLeader", {1: 2}, scene.head("a"))
        scene.term += 1
        scene.go_on(10)
    assert scene.alarms == set()


def test_idle_members_are_not_taken_to_serve_without_a_probe():
    scene = Members()
    scene.idle = {"b", "c"}
    scene.stop("a")
    scene.go_on(12)
    assert scene.pages == {("member-down", "a", "error")}
    assert "no other member is seen to serve" in scene.finding("member-down").summary


def test_a_probe_shows_that_idle_members_serve():
    scene = Members(may_probe=True)
    scene.idle = {"b", "c"}
    scene.stop("a")
    scene.go_on(10)
    scene.answer_probes(b=facts(member=2, cluster=7))
    scene.go_on(90)
    assert scene.alarms == set()


def test_a_member_that_takes_connections_before_it_serves_is_still_restarting():
    scene = Members(may_probe=True)
    scene.stop("a")
    scene.go_on(10)
    scene.idle = {"a"}
    scene.dial("a", settings=False)
    scene.go_on(6)
    scene.answer_probes(a=FROZEN)
    assert scene.finding("upstream-frozen").caused_by == scene.finding("member-down").id
    assert scene.alarms == set()


def test_a_member_that_freezes_without_a_restart_is_an_error():
    scene = Members(may_probe=True)
    scene.idle = {"a"}
    scene.wait(5)
    scene.dial("a", settings=False)
    scene.go_on(6)
    scene.answer_probes(a=FROZEN)
    assert scene.pages == {("upstream-frozen", "a", "error")}


def test_a_member_that_was_down_from_the_start_is_known_by_the_member_list():
    scene = Members("ab", may_probe=True)
    scene.refuse("z")
    members = [(ListedMember(n, name, [], [f"http://{name}:2379"]), None) for n, name in enumerate("abz", 1)]
    scene.answer_probes(a=facts(cluster=7, members=members))
    for _ in range(20):
        scene.refuse("z")
        scene.go_on(1)
    assert scene.alarms == set()
    assert scene.finding("member-down").listener == "z"


def test_a_killed_leader_is_told_in_order():
    scene = Members()
    scene.open["b"].unary(STATUS, {}, scene.head("b") | {2: "3.5.16", 4: 1, 6: 2})
    watch = scene.open["a"].start(WATCH).ask({1: {1: b"key"}})
    watch.answer(scene.head("a") | {3: 1})
    scene.go_on(1)
    scene.stop("a")
    write = scene.open["b"].start(PUT).ask({}, end=True)
    scene.wait(1)
    scene.term += 1
    scene.go_on(6)
    write.finish(14, TIMED_OUT)
    scene.go_on(2)
    incident = scene.finding("member-down")
    assert incident.evidence[:3] == [
        "the leader, member 1 (listener a), went down",
        "after 1s, the term was first seen to be 3, so an election had been held by then",
        "after 7s, a write timed out on listener b: /etcdserverpb.KV/Put had waited 7s",
    ]
    consequences = {one.kind: one.caused_by for one in scene.findings() if one is not incident}
    assert consequences == dict.fromkeys(["connection-cut", "upstream-down", "failing-calls"], incident.id)
    assert scene.alarms == set()


def test_trouble_of_its_own_is_not_excused_by_a_member_that_is_down():
    scene = Members()
    scene.stop("a")
    scene.go_on(20)
    for _ in range(3):
        scene.open["b"].fail(PUT, TIMED_OUT, after=7)
        scene.go_on(1)
    assert scene.pages == {("failing-calls", "b", "warning")}


def test_what_failed_long_before_does_not_follow_from_a_member_that_goes_down():
    scene = Members()
    scene.open["a"].fail(PUT, "etcdserver: duplicate key given in txn request", status=3)
    scene.go_on(60)
    scene.stop("a")
    scene.go_on(70)
    assert (scene.finding("failing-calls").state, scene.finding("failing-calls").caused_by) == ("resolved", None)


@pytest.mark.parametrize(("names", "stopped"), [("abc", "ab"), ("abcde", "abc")])
def test_a_lost_quorum_pages_once_and_not_again_as_it_ends(names, stopped):
    scene = Members(names)
    for name in stopped:
        scene.stop(name)
    scene.go_on(20, NO_LEADER)
    lost = scene.finding("quorum-lost")
    assert lost.confidence == "likely"
    assert {one.caused_by for one in scene.findings() if one.state == "open"} == {None, lost.id}
    scene.start("a")
    scene.term += 9
    scene.go_on(30)
    assert scene.finding("quorum-lost").state == "resolved"
    (left,) = (one for one in scene.findings() if (one.kind, one.state) == ("member-down", "open"))
    assert (left.listener, left.severity) == ("b", "info")
    assert scene.pages == {("quorum-lost", "a", "error")}


def test_a_probe_finds_the_quorum_lost_when_no_client_asks():
    scene = Members(may_probe=True)
    scene.idle = {"c"}
    scene.stop("a")
    scene.stop("b")
    scene.go_on(9)
    scene.answer_probes(c=leaderless(member=3, cluster=7))
    scene.go_on(3)
    assert scene.pages == {("quorum-lost", "a", "error")}


def test_members_that_are_all_out_of_reach_page_once_and_may_be_running():
    scene = Members()
    for name in "abc":
        scene.stop(name)
    scene.go_on(12)
    assert scene.pages == {("quorum-lost", "a", "error")}
    assert scene.finding("quorum-lost").confidence == "possible"


def test_two_of_five_down_is_no_lost_quorum():
    scene = Members("abcde")
    scene.stop("a")
    scene.stop("b")
    scene.go_on(30)
    assert scene.alarms == set()


def test_one_member_that_is_cut_off_is_no_lost_quorum():
    scene = Members()
    scene.idle = {"a"}
    for _ in range(10):
        scene.open["a"].fail(RANGE, NO_LEADER)
        scene.go_on(1)
    assert scene.pages == {("no-leader", "a", "error")}


def test_listeners_for_a_minority_do_not_prove_a_lost_quorum():
    scene = Members("ab")
    scene.open["a"].unary(MEMBER_LIST, {}, scene.head("a") | {2: [{1: n, 2: f"m{n}"} for n in range(1, 6)]})
    scene.go_on(10, NO_LEADER)
    assert scene.finding("quorum-lost").confidence == "possible"


@pytest.mark.parametrize(("error", "cause"), [(NO_SPACE, "etcd-alarm-nospace"), (CORRUPT, "etcd-alarm-corrupt")])
def test_an_alarm_is_one_error_for_the_cluster_until_a_write_works(error, cause):
    scene = Members()
    scene.go_on(3, error)
    scene.open["b"].unary(RANGE, {}, scene.head("b"))
    scene.wait(2)
    (alarm,) = scene.findings()
    assert (alarm.cause, alarm.severity, alarm.count, alarm.state) == (cause, "error", 9, "open")
    scene.idle = {"a", "b"}
    scene.go_on(1)
    assert scene.finding("etcd-alarm").state == "resolved"


def test_two_clusters_each_have_their_own_alarm():
    scene = Members("abcd", clusters=[7, 7, 8, 8])
    scene.go_on(1, NO_SPACE)
    assert scene.pages == {("etcd-alarm", "a", "error"), ("etcd-alarm", "c", "error")}


def test_a_quorum_that_returns_in_steps_is_remembered_at_its_worst():
    cluster = Members()
    cluster.stop("b")
    cluster.go_on(3)
    cluster.stop("c")
    cluster.go_on(10, NO_LEADER)
    cluster.start("b")
    cluster.go_on(2, NO_LEADER)
    cluster.start("c")
    cluster.go_on(20)
    last = [event for event in cluster.events("finding") if event.kind == "quorum-lost"][-1]
    assert (last.state, "2 are down" in last.summary) == ("resolved", True)
    first_close = next(one for one in cluster.events("finding") if (one.kind, one.state) == ("member-down", "resolved"))
    assert "got worse" in first_close.withdrawn


def test_a_member_that_stops_under_a_waiting_read_is_no_web_page():
    cluster = Members()
    wire = cluster.open["a"]
    call = wire.start(RANGE, 14).ask({}, end=True)
    cluster.wait(1.9)
    wire.headers("upstream", call.id, [(":status", "200"), ("content-length", "0")], end=True)
    wire.goaway("upstream", call.id)
    cluster.wait(3)
    assert [(one.cause, one.severity) for one in cluster.findings()] == [("restart-or-reload", "info")]


def test_watches_that_a_stopping_member_ends_at_one_age_are_no_timer():
    cluster = Members()
    for _ in range(2):
        wire = cluster.open["a"]
        watch = wire.start(WATCH).ask({}).answer(cluster.head("a"))
        cluster.go_on(55)
        cluster.down.add("a")
        cluster.refuse("a")
        wire.send("upstream", frames.data_frame(watch.id, b"", end=True))
        wire.goaway("upstream", watch.id)
        wire.close("upstream")
        cluster.go_on(2)
        cluster.start("a")
    assert not cluster.pages
    assert "stream-timeout" not in {event.kind for event in cluster.events("finding")}
