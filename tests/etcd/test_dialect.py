"""What the readers make of etcd's messages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from h2scope.systems.etcd.api import METHODS
from h2scope.systems.etcd.http import route_of, v2_error
from tests.support.etcd_client import GRANT, KEEP_ALIVE, MEMBER_LIST, RANGE, STATUS, WATCH
from tests.support.protobuf import encode
from tests.support.scene import CLUSTER, MEMBER, Scene, header

pytestmark = pytest.mark.scene


@pytest.mark.parametrize("options", [{}, {"zipped": True}, {"piece": 1}, {"zipped": True, "piece": 7}])
def test_a_header_names_the_member_its_term_and_the_revision(options):
    scene = Scene()
    wire = scene.dial()
    for revision in (5, 300, 1 << 40, 1 << 62):
        wire.unary(RANGE, {}, header(term=200, revision=revision) | {2: {5: b"value" * 50}}, **options)
        cluster = scene.clusters.by_id[CLUSTER]
        assert (cluster.term, cluster.members[MEMBER].revision) == (200, revision)
    assert scene.clusters.by_listener["a"] is cluster.members[MEMBER]


def test_a_large_value_is_not_held():
    scene = Scene()
    wire = scene.dial()
    call = wire.start(RANGE).ask({}, end=True)
    stream = wire.link.streams[call.id]
    held = []
    scene.settle = lambda: held.append(len(stream.response.partial or b""))
    call.answer(header(revision=9) | {2: {5: bytes(60_000)}}, piece=20)
    assert scene.clusters.by_listener["a"].revision == 9
    assert 0 < max(held) < 64


def test_listeners_share_a_cluster_and_a_new_term_is_said_once():
    scene = Scene()
    one, other = scene.dial("a"), scene.dial("b")
    one.read(term=2)
    other.unary(STATUS, {}, header(term=3, member=7) | {2: "3.4.23", 4: 7, 6: 3})
    for term in (2, 3, 2, 3):  # answers from before the election come late
        one.read(term=term)
    (event,) = scene.events("leader")
    assert (event.previous_term, event.term, event.leader, event.listener) == (2, 3, "7", "b")
    assert set(scene.clusters.by_id[CLUSTER].members) == {MEMBER, 7}


def test_a_cluster_that_was_rebuilt_starts_its_terms_again():
    scene = Scene()
    scene.dial().read(term=40)
    scene.wait(30)
    wire = scene.dial()
    wire.read(term=2)
    scene.wait(30)
    wire.read(term=3)
    assert [(event.previous_term, event.term) for event in scene.events("leader")] == [(2, 3)]
    assert scene.alarms == set()


@pytest.mark.parametrize("log_keys", [False, True])
def test_watches_are_named_in_the_order_of_their_requests(log_keys):
    scene = Scene(log_keys=log_keys)
    call = scene.dial().start(WATCH).ask({1: {1: b"one", 3: 4}}).ask({1: {1: b"two"}})
    call.answer(header(revision=7) | {3: 1}).answer(header(revision=7) | {2: 300, 3: 1})
    call.answer(header(revision=9) | {2: 300, 11: {2: {1: b"two", 5: b"value"}}})
    call.ask({2: {1: 0}}).answer(header(revision=9) | {4: 1})
    call.reset("upstream", 2)
    assert [(e.action, e.watch_id, e.start_revision, e.revision, e.reason) for e in scene.events("watch")] == [
        ("created", 0, 4, 7, None),
        ("created", 300, None, 7, None),
        ("ended", 0, 4, 9, None),
        ("ended", 300, None, 9, "its stream ended"),
    ]
    assert [event.key for event in scene.events("watch")] == (["one", "two"] * 2 if log_keys else [None] * 4)
    assert "watch-cancelled" not in scene.alarms


def test_endless_ids_stay_within_the_limits():
    scene = Scene(leases=5, watches=4, members=3)
    wire = scene.dial()
    watches, renewals = wire.start(WATCH), wire.start(KEEP_ALIVE)
    for number in range(1, 30):
        wire.unary(GRANT, {}, {2: number, 3: 60})
        renewals.renew(1000 + number, 60)
        watches.ask({1: {1: b"key"}}).answer(header() | {2: number, 3: 1})
    for number in range(1, 30):
        watches.ask({1: {1: b"key"}})
        wire.read(member=number)
    wire.unary(MEMBER_LIST, {}, {2: [{1: number, 2: "name"} for number in range(1, 30)]})
    cluster, notes = scene.clusters.by_id[CLUSTER], wire.link.streams[watches.id].notes
    assert (len(cluster.leases), len(cluster.members), len(cluster.listed)) == (5, 3, 3)
    assert len(notes.open) + len(notes.waiting) == 4
    for number in range(1, 30):
        wire.read(cluster=number)
    assert len(scene.clusters.by_id) == 3
    assert sorted(event.limit for event in scene.events("limit")) == ["leases", "members", "watches"]


def test_leases_that_ran_out_long_ago_are_forgotten_without_passing_a_limit():
    scene = Scene(leases=20)
    wire = scene.dial()
    for number in range(1, 60):
        wire.unary(GRANT, {}, {2: number, 3: 5})
        scene.now += 100
    assert len(scene.clusters.by_id[CLUSTER].leases) <= 11
    assert not scene.scope.limits_passed


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(sorted(METHODS)), st.binary(max_size=40), st.integers(0, 40), st.booleans())
def test_no_bytes_trip_a_reader(method, noise, kept, log_keys):
    scene = Scene(log_keys=log_keys)
    wire = scene.dial()
    wire.read()
    call = wire.start(method).ask({1: noise})
    call.answer(encode(header(revision=1 << 20))[:kept] + noise).finish(2, "failed")
    scene.wait(1)
    assert scene.scope.internal_errors == 0


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/v2/keys/secret/name", "/v2/keys"),
        ("/v2/auth/users/alice", "/v2/auth"),
        ("/v3/kv/range", "/v3/kv/range"),
        ("/v3beta/cluster/member/list", "/v3beta/cluster/member/list"),
        ("/health", "/health"),
        ("/healthy-snacks", None),
        ("/v1/kv/consul", None),
    ],
)
def test_an_http_route_holds_no_key(path, route):
    assert route_of(path) == route


def http(scene, request, status, body, headers=b""):
    wire = scene.connect()
    wire.send("client", request + b" HTTP/1.1\r\nHost: etcd\r\n\r\n")
    head = b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n" % (status, headers, len(body))
    wire.send("upstream", head + body)


def test_v2_errors_are_read_without_their_keys():
    scene = Scene(may_probe=False)
    scene.scope.log_calls = True
    ids = b"X-Etcd-Cluster-Id: %x\r\nX-Raft-Term: 4\r\n" % CLUSTER
    http(scene, b"GET /v2/keys/secret", 404, b'{"errorCode":100,"message":"Key not found","cause":"/secret"}', ids)
    assert scene.alarms == set()
    http(scene, b"GET /v2/keys/secret", 500, b'{"errorCode":300,"message":"Raft Internal Error","cause":"","index":0}')
    http(scene, b"GET /health", 503, b'{"health":"false","reason":"RAFT NO LEADER"}')
    assert [call.message for call in scene.events("call")] == [
        "errorCode 100: Key not found",
        "errorCode 300: Raft Internal Error",
        "health false: RAFT NO LEADER",
    ]
    assert scene.clusters.by_id[CLUSTER].term == 4
    assert scene.finding("no-leader").severity == "error"


@pytest.mark.parametrize(("code", "cause", "told"), [(105, "/key", " (/key)"), (101, "[a != b]", ""), (210, "%zz", "")])
def test_a_v2_error_tells_a_key_on_request_and_a_value_never(code, cause, told):
    error = v2_error(b'{"errorCode":%d,"message":"No","cause":"%b"}' % (code, cause.encode()))
    assert error.describe(with_key=True) == f"errorCode {code}: No{told}"
