"""`slow-calls` on a fake clock: each place where time can go, and the healthy traffic that looks most like it."""

import pytest
from hyperframe.frame import WindowUpdateFrame

from h2scope.diagnosis.facts import Http2, ProbeFacts, Rpc
from h2scope.systems.etcd.survey import EtcdStatus, EtcdSurvey
from tests.support.etcd_client import PUT, RANGE, WATCH
from tests.support.scene import CLUSTER, header
from tests.support.schedule import Schedule, after, paused

LOCAL_READ = {1: b"/app/one/key", 7: 1}
MEMBERS = {"a": 0xA, "b": 0xB, "c": 0xC}


@pytest.fixture
def plan():
    return Schedule()


def slow_calls(plan):
    return plan.run().finding("slow-calls")


def kinds(plan):
    return {finding.kind for finding in plan.run().events("finding")}


@pytest.mark.scene
def test_slow_pings_put_it_on_the_network(plan):
    plan.client().loop(takes=after(5, 0.2), ping=after(5, 0.198, 0.001), until=12, pause=0.2)
    finding = slow_calls(plan)
    assert (finding.cause, finding.severity, finding.confidence) == ("slow-network", "warning", "likely")
    assert f"{RANGE} is slow at etcd member" in finding.summary
    assert "took 200ms on average, against 2ms before" in finding.summary


def test_quick_pings_put_it_in_the_server(plan):
    plan.client().loop("/shop.Cart/Add", takes=after(5, 0.2), ping=0.001)
    assert slow_calls(plan).cause == "slow-server-work"


def test_pings_that_come_only_between_the_slow_calls_prove_nothing(plan):
    client = plan.client().loop("/shop.Cart/Add", takes=after(5, 0.5), pause=0.5)
    for second in range(5, 20):
        plan.at(second + 0.8, lambda: client.wire.ping(answered=True))
    assert slow_calls(plan).cause == "slow-calls"


def test_a_network_that_was_always_slow_is_not_blamed_for_a_server_that_has_become_slow(plan):
    for _ in range(3):
        plan.client().loop("/shop.Cart/Add", takes=after(5, 0.9, 0.1), ping=0.098)
    assert slow_calls(plan).cause == "slow-calls"


def test_without_pings_the_place_is_left_open_and_the_probe_is_asked(plan):
    plan.client().loop(takes=after(5, 0.2), until=12)
    finding = slow_calls(plan)
    assert finding.confidence == "possible"
    assert [one.cause for one in finding.candidates] == ["server-work", "slow-network", "slow-disk-or-quorum"]
    plan.scene.answer_probe(ProbeFacts("a:2379", http2=Http2("h2", ping_s=0.19)))
    plan.client().loop(takes=0.2, since=plan.now, until=plan.now + 2)
    assert slow_calls(plan).cause == "slow-network"


@pytest.mark.parametrize("reads", [{"request": LOCAL_READ}, {}], ids=["local", "linearizable"])
def test_slow_writes_beside_quick_reads_are_the_disk_or_the_quorum(plan, reads):
    plan.client().loop(PUT, takes=after(5, 0.4, 0.004), ping=0.001).loop(pause=0.07, **reads)
    finding = slow_calls(plan)
    assert (finding.cause, finding.confidence) == ("slow-disk-or-quorum", "likely") and PUT in finding.summary


def test_reads_through_the_leader_can_be_slow_with_the_writes(plan):
    client = plan.client().loop(PUT, takes=after(5, 0.4)).loop(takes=after(5, 0.3))
    client.loop(request=LOCAL_READ, pause=0.07)
    assert slow_calls(plan).cause == "slow-disk-or-quorum"


def test_slow_local_reads_rule_the_disk_out(plan):
    plan.client().loop(PUT, takes=after(5, 0.4)).loop(takes=after(5, 0.4), request=LOCAL_READ)
    assert slow_calls(plan).cause == "slow-calls"


def test_the_probe_reads_where_no_client_does(plan):
    client = plan.client().loop(PUT, takes=after(5, 0.4), until=12)
    assert slow_calls(plan).cause == "slow-calls"
    survey = EtcdSurvey(status_call=Rpc("status", 0.001, 0), alarm_call=Rpc("status", 0.4, 0))
    plan.scene.answer_probe(ProbeFacts("a:2379", http2=Http2("h2", ping_s=0.001), survey=survey))
    client.loop(PUT, takes=0.4, since=plan.now, until=plan.now + 2)
    assert slow_calls(plan).cause == "slow-disk-or-quorum"


@pytest.mark.parametrize("until", [9.5, 9.9, 10.1, 12])
def test_calls_that_one_worker_serves_in_turn_are_a_queue_to_their_end(plan, until):
    free_at = [0.0]

    def in_turn(now):
        free_at[0] = max(free_at[0], now) + 0.01
        return free_at[0] - now

    client = plan.client().loop("/shop.Cart/Add", in_turn, until=until)
    for _ in range(20):
        client.loop("/shop.Cart/Add", in_turn, since=5, until=until, pause=0)
    assert slow_calls(plan).cause == "slow-queue"


def test_many_calls_at_once_over_a_slow_network_are_no_queue(plan):
    for _ in range(20):
        plan.client().loop(takes=after(3, 0.3, 0.01), ping=after(3, 0.29, 0.001), until=9, pause=0.1)
    assert slow_calls(plan).cause == "slow-network"


def test_a_large_transfer_is_named_with_its_client(plan):
    plan.client().loop(until=12).loop(takes=0.9, size=400_000, since=5, until=12, pause=0.5, request={1: b"k", 3: 9})
    finding = slow_calls(plan)
    assert finding.cause == "slow-large-transfer" and "KiB for 127.0.0.1 (app/1)" in finding.summary


def test_a_client_that_holds_back_its_window_is_named(plan):
    client = plan.client("reader/2", window=995).loop(size=900, until=5)

    def read_slowly():
        call = client.wire.start(RANGE, **{"user-agent": "reader/2"}).ask({1: b"k"}, end=True)
        call.answer(header() | {2: b"x" * 964})
        update = WindowUpdateFrame(call.id, 1000).serialize()
        plan.at(plan.now + 0.5, lambda: (client.wire.send("client", update), call.finish()))

    for step in range(12):
        plan.at(5.5 + step * 0.6, read_slowly)
    finding = slow_calls(plan)
    assert finding.cause == "slow-client-reading" and "(reader/2) is slow to read" in finding.summary


def three_members(plan, takes, pings, until=25):
    for name, member in MEMBERS.items():
        client = plan.client(listener=name, member=member)
        client.loop(takes=takes.get(name, 0.002), ping=pings.get(name, 0.001), until=until, pause=0.17)


@pytest.mark.parametrize("since", [0, 6], ids=["from the start", "later"])
@pytest.mark.parametrize(("lasting", "every"), [(0.6, 2), (2, 4)])
def test_a_member_that_is_paused_in_bursts_is_named(plan, since, lasting, every):
    three_members(plan, {"b": paused(since, lasting, every)}, {"b": paused(since, lasting, every, 0.001)})
    finding = slow_calls(plan)
    assert (finding.listener, finding.cause, finding.severity) == ("b", "server-pauses", "warning")
    assert "etcd member b (b:2379, listener b)" in finding.summary
    assert "etcd member a (a:2379, listener a) answered quickly meanwhile" in finding.evidence


def test_the_members_that_wait_for_a_paused_leader_are_not_blamed(plan):
    three_members(plan, dict.fromkeys(MEMBERS, paused(5, 0.7, 2)), {"c": paused(5, 0.7, 2, 0.001)})
    finding = slow_calls(plan)
    assert (finding.listener, finding.cause) == ("c", "server-pauses")
    assert any(line.startswith("etcd member a (a:2379, listener a) is slow too") for line in finding.evidence)


def test_without_pings_the_probe_takes_each_members_pulse_and_finds_the_one_that_stands_still(plan):
    stalls = paused(5, 0.7, 2)
    three_members(plan, dict.fromkeys(MEMBERS, stalls), dict.fromkeys(MEMBERS), until=30)

    def answer():
        (first,) = plan.scene.findings()
        assert "at 3 members" in first.summary and first.listener != "c"
        for wish in (
            wish for wish in plan.scene.diagnosis.take_wishes() if wish.takes_pulse and wish.listener in MEMBERS
        ):
            pulse = [(at / 2, stalls(15 + at / 2) if wish.listener == "c" else 0.001) for at in range(1, 10)]
            survey = EtcdSurvey(status=EtcdStatus(member_id=MEMBERS[wish.listener], leader=0xC))
            plan.scene.probed(wish, ProbeFacts("", http2=Http2("h2"), seconds=5, pulse=pulse, survey=survey))

    plan.at(20, answer)
    first, second = plan.run().findings()
    assert "waiting for etcd member c" in first.withdrawn
    assert (second.listener, second.cause) == ("c", "server-pauses")


def test_followers_that_answer_pings_are_not_blamed_for_a_leader_that_no_client_uses(plan):
    stalls = paused(5, 0.7, 2)
    plan.scene.scope.add_listener("c", "127.0.0.1:1", "c:2379")
    for name in "ab":
        plan.client(listener=name, member=MEMBERS[name]).loop(PUT, after(5, 0.7), ping=0.001, until=15)
    finding = slow_calls(plan)
    assert (finding.cause, finding.confidence) == ("slow-server-or-quorum", "possible")
    (wish,) = (wish for wish in plan.scene.diagnosis.take_wishes() if wish.listener == "c")
    pulse = [(at / 2, stalls(11 + at / 2)) for at in range(1, 10)]
    survey = EtcdSurvey(status=EtcdStatus(CLUSTER, 0xC, leader=0xC))
    plan.scene.probed(wish, ProbeFacts("", http2=Http2("h2"), seconds=5, pulse=pulse, survey=survey))
    told = plan.scene.events("finding")[-1]
    assert told.cause == "server-pauses" and "seem to wait for member c (c:2379, listener c)" in told.summary


def test_each_stall_is_counted_once_at_its_own_time(plan):
    plan.client().loop(takes=paused(5, 0.8, 2, until=18), ping=paused(5, 0.8, 2, 0.001, until=18))
    finding = slow_calls(plan)
    assert "stalled 7 times" in finding.summary and finding.count == len(finding.occurrences) == 7
    assert finding.first_seen.startswith("1970-01-01T00:16:45.8")


@pytest.mark.parametrize(("value", "waits"), [("true", True), ("True", True), ("1", True), ("false", False)])
def test_a_wait_of_the_v2_api_is_known_however_it_is_spelt(plan, value, waits):
    wire = plan.client().wire
    stream = wire.start(f"/v2/keys/a?wait={value}", **{":method": "GET", "content-type": "text/plain"}).id
    assert wire.link.streams[stream].long_lived == wire.link.streams[stream].is_watch == waits


def test_members_that_are_all_slow_make_one_finding_and_none_is_singled_out(plan):
    three_members(plan, dict.fromkeys(MEMBERS, after(5, 0.3)), {})
    assert "at 3 members of the cluster" in slow_calls(plan).summary


def test_a_member_that_was_always_slower_than_the_others_is_named(plan):
    three_members(plan, {"c": 0.3}, {}, until=10)
    finding = slow_calls(plan)
    assert finding.listener == "c" and "against 2ms at another member" in finding.summary


def test_servers_of_no_one_cluster_are_not_compared(plan):
    plan.client(listener="a").loop("/shop.Cart/Add")
    plan.client(listener="b").loop("/shop.Cart/Add", takes=0.3)
    assert kinds(plan) == set()


def test_a_member_whose_client_reads_more_is_not_slower(plan):
    plan.client(listener="a", member=0xA).loop(until=10)
    plan.client(listener="b", member=0xB).loop(takes=0.3, size=300_000, until=10, pause=0.5, request={1: b"k"})
    assert kinds(plan) == set()


@pytest.mark.parametrize(
    "takes",
    [
        0.8,
        4.0,
        after(5, 0.03),
        lambda now: 1.0 if int(now * 10) % 2 else 0.002,
        paused(10, 0.5, 100),
        paused(10, 6, 100),
    ],
    ids=["always slow", "always very slow", "a little slower", "always mixed", "one hiccup", "one long poll"],
)
def test_these_are_no_slowdown(plan, takes):
    plan.client().loop("/shop.Cart/Add", takes, until=45)
    assert kinds(plan) == set()


def test_a_call_that_is_meant_to_wait_is_never_slow(plan):
    client = plan.client().loop("/v3lockpb.Lock/Lock", after(5, 2.0)).loop(WATCH, after(5, 2.0))

    def blocking_query():
        stream = client.wire.start("/v1/kv/a?index=7", **{":method": "GET", "content-type": "text/plain"}).id
        plan.at(
            plan.now + after(5, 2.0)(plan.now),
            lambda: client.wire.headers("upstream", stream, {":status": "200"}, True),
        )

    for step in range(60):
        plan.at(step / 3, blocking_query)
    assert kinds(plan) == set()


@pytest.mark.parametrize(("ping", "severity"), [(0.001, "info"), (paused(5, 4, 100, 0.001), "warning")])
def test_one_long_stall_is_a_warning_only_if_the_whole_server_stood_still(plan, ping, severity):
    plan.client().loop(takes=paused(5, 4, 100), ping=ping, until=11)
    finding = slow_calls(plan)
    assert finding.severity == severity and "stalled once, for up to 3.9" in finding.summary


def test_time_that_the_proxy_itself_took_is_not_the_servers(plan):
    plan.client().loop(takes=paused(5, 0.8, 2), ping=paused(5, 0.8, 2, 0.001))
    for began in range(5, 20, 2):
        plan.at(began + 0.8, lambda: plan.scene.scope.usage.note_pause(plan.scene.now - 0.7, plan.scene.now))
    assert kinds(plan) == set()


def test_it_resolves_when_the_times_come_back_and_can_open_again(plan):
    takes = lambda now: 0.3 if 5 <= now < 70 or now >= 110 else 0.002  # noqa: E731
    plan.client().loop(takes=takes, ping=0.001, until=120, pause=0.3)
    states = [finding.state for finding in plan.run().events("finding")]
    assert [state for at, state in enumerate(states) if states[at - 1 : at] != [state]] == ["open", "resolved", "open"]
    assert "01-01T00:18:2" in plan.scene.events("finding", state="resolved")[0].time


def test_a_delay_of_ours_is_injected(plan):
    client = plan.client().loop(until=5)
    plan.at(5, lambda: plan.scene.arm({"name": "lag", "at": "response", "do": {"delay": {"duration": "300ms"}}}))
    client.loop(since=5.5, until=12, pause=0.4)
    finding = slow_calls(plan)
    assert finding.injected and "`lag`" in finding.summary
