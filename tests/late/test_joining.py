"""Connections that are met in their middle, on a fake clock."""

import contextlib

import pytest

from h2scope.outputs.phrases import phrase_of
from h2scope.wire import codes, frames
from tests.support import etcd_client as api
from tests.support.protobuf import encode, framed
from tests.support.scene import CANCEL, Http2Wire, Scene, header

SUBSCRIBE = "/subscribe.StateChangeSubscription/Subscribe"
LEASE = 0x694D77AA9E38260F
PAIR = {1: b"/app/key", 2: 5, 3: 5, 4: 1, 5: b"value"}
FOUND = {2: PAIR, 4: 1}


@pytest.fixture
def scene():
    scene = Scene(may_probe=False, key_depth=1)
    scene.scope.log_calls = True
    yield scene
    assert not scene.events("internal_error")


@contextlib.contextmanager
def unseen(scene):
    """What passes on the connection within this block comes before the capture."""
    wire = Http2Wire(scene, scene.connect())
    send, wire.send = wire.send, lambda side, data: None
    yield wire
    wire.tell("join_late")
    wire.send = send


@contextlib.contextmanager
def missed(wire):
    send, wire.send = wire.send, lambda side, data: wire.tell("miss", side, len(data), "a gap")
    yield
    wire.send = send


def calls(scene):
    return [call for call in scene.events("call") if call.ended != "unseen"]


def told(scene):
    return [(call.method, call.method_inferred, call.status) for call in calls(scene)]


def test_a_path_that_is_sent_after_the_start_is_read_and_found_again(scene):
    with unseen(scene) as wire:
        wire.read()
    for _ in range(2):
        wire.unary("/shop.Cart/Add")
    assert told(scene) == [("/shop.Cart/Add", False, "unknown")] * 2
    assert all(call.routine and not call.joined_late for call in calls(scene))


SHAPES = [
    (api.RANGE, {1: b"/app/key"}, FOUND),
    (api.RANGE, {1: b"/app/", 2: b"/app0", 9: 1}, {}),
    (api.RANGE, {1: b"/registry/health"}, {}),
    (api.RANGE, {1: b"/registry/pods", 3: 1}, {}),
    (api.PUT, {1: b"/app/key", 2: bytes(500)}, {}),
    (api.PUT, {1: b"key", 2: b"value", 3: LEASE}, {}),
    (api.DELETE, {1: b"/app/key"}, {2: 1}),
    (api.TXN, {1: {2: 2, 3: b"key", 6: 4}, 2: {2: {1: b"key", 2: b"value"}}}, {}),
    (api.GRANT, {1: 10}, {2: LEASE, 3: 10}),
    (api.REVOKE, {1: LEASE}, {}),
    (api.KEEP_ALIVE, {1: LEASE}, {2: LEASE, 3: 10}),
    (api.TIME_TO_LIVE, {1: LEASE}, {2: LEASE, 3: 7, 4: 10}),
    (api.STATUS, {}, {2: b"3.5.16", 3: 20480, 4: LEASE, 5: 9, 6: 2}),
    (api.MEMBER_LIST, {}, {2: {1: LEASE, 2: b"a", 3: b"http://a:2380", 4: b"http://a:2379"}}),
]


@pytest.mark.parametrize(("method", "request_", "response"), SHAPES)
def test_etcds_methods_are_inferred_and_marked(scene, method, request_, response):
    with unseen(scene) as wire:
        wire.unary(method, request_, response)
    wire.unary(method, request_, response)
    assert told(scene) == [(method, True, "unknown")]
    assert f"{method} (inferred)" in phrase_of(calls(scene)[0]).text


@pytest.mark.parametrize(
    ("method", "request_", "response"),
    [
        (api.RANGE, {1: b"missing"}, header()),
        (api.DELETE, {1: b"missing"}, header()),
        (api.DELETE, {1: b"/app/", 2: b"/app0"}, header()),
        (api.RANGE, {1: b"a", 2: b"z"}, header()),
        ("/etcdserverpb.Auth/UserAdd", {1: b"name", 2: b"a password"}, header()),
        ("/shop.Cart/Add", {1: b"/app/key", 2: bytes(500)}, {1: {1: 7, 2: 8, 3: 9, 4: 2}}),
        ("/shop.Cart/List", {1: b"/app/key"}, {1: b"cart"} | FOUND),
        ("/shop.Cart/Watch", {1: 1, 2: b"cart"}, {1: 9, 2: 1}),
    ],
)
def test_a_method_that_another_could_be_stays_unknown(scene, method, request_, response):
    with unseen(scene) as wire:
        wire.unary(method)
    for _ in range(5):
        wire.start(method).ask(request_, end=True).answer(response).finish()
    assert told(scene) == [("unknown", False, "unknown")] * 5
    assert not scene.alarms


def test_a_short_put_is_known_by_the_revisions_that_it_makes(scene):
    with unseen(scene) as wire:
        wire.unary(api.PUT)
    for revision in range(10, 16):
        wire.unary(api.PUT, {1: b"key", 2: b"value"}, header(revision=revision))
    assert [call.method for call in calls(scene)] == ["unknown"] * 3 + [api.PUT] * 3


def test_a_method_is_remembered_for_its_entry_while_the_table_moves(scene):
    with unseen(scene) as wire:
        wire.read()
        wire.unary(api.DELETE)
        wire.start(api.RANGE, timeout=1)
    hung = wire.start(api.RANGE, timeout=0.777).ask({1: b"/app/other"}, end=True)
    wire.unary(api.RANGE, {1: b"/app/key"}, FOUND)
    for timeout in (0.5, 0.6):
        wire.start(api.RANGE, timeout).ask({1: b"missing"}, end=True).answer(header()).finish()
    wire.unary(api.DELETE, {1: b"missing"})
    scene.wait(0.777)
    hung.reset("client", CANCEL)
    assert [call.method for call in calls(scene)] == [*[api.RANGE] * 3, "unknown", api.RANGE]
    last = calls(scene)[-1]
    assert (last.status, last.timeout_s, last.detail["prefix"]) == ("DEADLINE_EXCEEDED", 0.777, "/app/")


def test_the_same_write_again_after_an_answer_is_no_repeat(scene):
    with unseen(scene) as wire:
        wire.unary(api.PUT)
    for revision in range(10, 15):
        wire.unary(api.PUT, {1: b"/app/key", 2: b"value", 3: LEASE}, header(revision=revision))
        scene.wait(0.2)
    scene.wait(10)
    assert {call.method for call in calls(scene)} == {api.PUT} and not scene.findings()


def test_a_new_error_is_read_although_its_names_are_old(scene):
    with unseen(scene) as wire:
        wire.read()
    wire.unary(api.RANGE, {1: b"/app/key"}, FOUND)
    for _ in range(2):
        wire.fail(api.RANGE, "etcdserver: mvcc: database space exceeded", status=8)
    assert [(call.status, call.status_inferred) for call in calls(scene)[1:]] == [("RESOURCE_EXHAUSTED", True)] * 2
    evidence = scene.finding("etcd-alarm").evidence
    assert "its method is inferred from the shape of the messages" in evidence


def test_an_error_that_had_passed_before_stays_unknown_and_is_no_success(scene):
    with unseen(scene) as wire:
        wire.read()
        wire.fail(api.RANGE, "etcdserver: no leader")
    wire.unary(api.RANGE, {1: b"/app/key"}, FOUND)
    for _ in range(4):
        wire.fail(api.RANGE, "etcdserver: no leader", after=3)
    assert [(call.status, call.routine) for call in calls(scene)] == [("unknown", True), *[("unknown", False)] * 4]
    assert (scene.finding("failing-calls").cause, scene.alarms) == ("status-not-captured", {"failing-calls"})


def test_no_other_trailer_is_taken_for_the_status_or_its_message(scene):
    def exchange(**trailers):
        call = wire.start("/shop.Cart/Add").ask({1: 1}, end=True)
        wire.headers("upstream", call.id, {":status": "200", "x-time": trailers["x-time"]})
        wire.headers("upstream", call.id, trailers, end=True)

    with unseen(scene) as wire:
        exchange(**{"grpc-status": "0", "x-token": "old", "x-time": "1"})
    exchange(**{"grpc-status": "0", "x-token": "canary", "x-time": "2"})
    exchange(**{"x-time": "14", "grpc-status": "0"})
    assert [(call.status, call.message) for call in calls(scene)] == [("unknown", "")] * 2


def test_a_watch_that_was_already_open_has_no_age_but_its_silence_shows_a_timer(scene):
    with unseen(scene) as wire:
        watches = [wire.start(api.WATCH).ask({1: {1: b"key"}}).answer(header() | {3: 1}) for _ in range(2)]
    for watch in watches:
        scene.wait(7.3)
        watch.answer(header() | {11: {2: PAIR}})
        scene.wait(60)
        watch.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(3)
    resets = [(one.method, one.age_s, one.joined_late, one.routine) for one in scene.events("rst_stream")]
    assert resets == [(api.WATCH, None, True, False)] * 2
    finding = scene.finding("stream-timeout")
    assert "after 60s of silence" in finding.summary and finding.confidence == "likely"
    assert any("after an unknown time" in line for line in finding.evidence)


def test_the_time_since_the_capture_began_is_not_taken_for_a_timer(scene):
    with unseen(scene) as wire:
        watches = [wire.start(api.WATCH) for _ in range(2)]
    wire.ping(answered=True)
    for watch in watches:
        scene.wait(30)
        watch.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(3)
    assert [finding.cause for finding in scene.findings()] == ["unexplained-reset"]
    assert "method unknown" in phrase_of(scene.events("rst_stream")[0]).text


def test_a_reset_that_only_tidies_up_after_an_unseen_end_is_no_failure(scene):
    with unseen(scene) as wire:
        call = wire.start(api.RANGE).ask({1: b"key"}).answer(header())
        call.finish()
    call.reset("upstream", codes.NO_ERROR)
    assert [reset.routine for reset in scene.events("rst_stream")] == [True]
    assert not calls(scene)


def test_pings_are_not_said_to_come_without_calls_where_a_silent_one_may_be_open(scene):
    with unseen(scene) as wire:
        wire.start(api.WATCH)
    wire.ping(answered=True)
    wire.send("upstream", frames.goaway(1, codes.ENHANCE_YOUR_CALM, b"too_many_pings"))
    finding = scene.finding("too-many-pings")
    assert "no call open" not in finding.summary and any("perhaps silent ones" in line for line in finding.evidence)


@pytest.mark.parametrize("answered", [True, False])
def test_a_server_that_does_not_answer_the_first_ping_seen_is_frozen(scene, answered):
    with unseen(scene) as wire:
        wire.read()
    wire.ping(answered)
    scene.wait(20)
    assert scene.alarms == (set() if answered else {"upstream-frozen"})


def test_large_answers_on_windows_that_were_opened_unseen_are_no_violation(scene):
    with unseen(scene) as wire:
        wire.read()
    wire.send("client", frames.frame(frames.SETTINGS, frames.ACK, 0))
    for _ in range(3):
        wire.unary(api.RANGE, {1: b"/app/key"}, {2: PAIR | {5: bytes(200_000)}, 4: 1})
        scene.wait(10)
    assert told(scene) == [(api.RANGE, True, "unknown")] * 3
    assert not scene.findings()


def test_a_subscription_of_consuls_is_inferred_from_its_events(scene):
    with unseen(scene) as wire:
        call = wire.start(SUBSCRIBE).ask({1: 1, 2: b"web", 5: b"dc1"}, end=True).answer({1: 7, 2: 1})
    call.answer({1: 9, 10: {2: {1: {2: b"node"}, 2: {2: b"web-1"}}}})
    call.reset("upstream", codes.INTERNAL_ERROR)
    wire.start(SUBSCRIBE).ask({1: 1, 2: b"db", 5: b"dc1"}, end=True).answer({1: 9, 2: 1}).reset("client", CANCEL)
    assert [(call.method, call.method_inferred) for call in calls(scene)] == [(SUBSCRIBE, True)] * 2
    assert calls(scene)[1].detail["key"] == "db"


def test_plain_http2_whose_headers_are_unseen_is_not_failed_grpc(scene):
    def exchange(stream, verb):
        wire.headers("client", stream, {":method": verb, ":path": "/api/items", "content-type": "text/plain"})
        wire.send("client", frames.data_frame(stream, b'{"a": 1}', True))
        wire.headers("upstream", stream, {":status": "200", "content-type": "text/plain"})
        wire.send("upstream", frames.data_frame(stream, b'{"b": 2}', True))

    with unseen(scene) as wire:
        exchange(1, "POST")
    exchange(3, "POST")
    exchange(5, "GET")
    assert all(call.routine for call in scene.events("call")) and not scene.findings()


def test_http1_is_joined_at_the_next_message(scene):
    with unseen(scene) as wire:
        pass
    wire.send("upstream", b"the rest of a body")
    wire.send("client", b"GET /v1/kv/app?index=7 HTTP/1.1\r\nHost: consul\r\n\r\n")
    wire.send("upstream", b"HTTP/1.1 500 Internal Server Error\r\nContent-Length: 17\r\n\r\nNo cluster leader")
    assert [(call.method, call.http_status, call.message) for call in calls(scene)] == [
        ("/v1/kv", 500, "No cluster leader")
    ]


@pytest.mark.parametrize(("status", "is_routine"), [(200, True), (404, True), (504, False)])
def test_an_http1_answer_to_a_request_that_was_not_seen(scene, status, is_routine):
    with unseen(scene) as wire:
        pass
    scene.wait(3)
    wire.send("upstream", b"HTTP/1.1 %d Whatever\r\nContent-Length: 2\r\n\r\n[]" % status)
    wire.send("client", b"GET /v1/kv/app?index=7 HTTP/1.1\r\nHost: consul\r\n\r\n")
    wire.send("upstream", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n[]")
    scene.wait(5)
    late, known = calls(scene)
    assert (late.method, late.http_status, late.joined_late, late.routine) == ("unknown", status, True, is_routine)
    assert (known.method, known.status) == ("/v1/kv", "OK") and bool(scene.findings()) != is_routine


def test_a_new_watch_is_known_by_its_first_answer(scene):
    with unseen(scene) as wire:
        wire.start(api.WATCH).reset("client", CANCEL)
    wire.start(api.WATCH).ask({1: {1: b"/quiet"}}).answer(header() | {3: 1}).reset("upstream", codes.INTERNAL_ERROR)
    assert [(call.method, call.method_inferred) for call in calls(scene)] == [(api.WATCH, True)]


@pytest.mark.parametrize("carries_grpc", [True, False])
def test_an_old_stream_that_a_hop_ends_with_no_trailers_is_never_routine(scene, carries_grpc):
    with unseen(scene) as wire:
        watch = wire.start(api.WATCH).ask({}).answer(header())
        wire.read()
    if carries_grpc:
        wire.read()
    scene.wait(5)
    wire.send("upstream", frames.data_frame(watch.id, b"", True) + frames.rst_stream(watch.id, CANCEL))
    failures = [event.event for event in (*scene.events("call"), *scene.events("rst_stream")) if not event.routine]
    assert failures == ["call" if carries_grpc else "rst_stream"]


@pytest.mark.parametrize(("waits", "status"), [(2, "unknown"), (0.1, "CANCELLED")])
def test_a_client_that_gives_up_at_a_deadline_that_was_not_seen(scene, waits, status):
    with unseen(scene) as wire:
        wire.start(api.RANGE, timeout=2).ask({1: b"/app/key"}, end=True).answer(header() | FOUND).finish()
    wire.start(api.RANGE, timeout=2).ask({1: b"/app/key"}, end=True).answer(header() | FOUND).finish()
    call = wire.start(api.RANGE, timeout=2).ask({1: b"/app/key"}, end=True)
    scene.wait(waits)
    call.reset("client", CANCEL)
    scene.wait(5)
    assert (calls(scene)[-1].status, calls(scene)[-1].routine) == (status, status == "CANCELLED")
    assert [finding.cause for finding in scene.findings()] == ["deadline-not-captured"] * (status == "unknown")


@pytest.mark.parametrize("ending", ["gives up", "is refused"])
def test_failures_of_another_service_are_counted_although_none_of_its_calls_succeeds(scene, ending):
    def fail():
        call = wire.start("/shop.Cart/Get", timeout=2).ask({1: b"a"}, end=True)
        scene.wait(2 if ending == "gives up" else 0.1)
        call.reset("client", CANCEL) if ending == "gives up" else call.finish(14, "no healthy upstream")

    with unseen(scene) as wire:
        wire.start("/shop.Cart/Get", timeout=2).ask({1: b"a"}, end=True).finish(14, "no healthy upstream")
    for _ in range(3):
        fail()
    scene.wait(3)
    assert [(call.method, call.status, call.routine) for call in calls(scene)] == [("unknown", "unknown", False)] * 3
    (row,) = scene.scope.take_loads(scene.now, {})[0].methods.rows
    assert (row.errors, row.time_s) == (3, pytest.approx(6 if ending == "gives up" else 0.3))
    assert [finding.kind for finding in scene.findings()] == ["failing-calls"]


def test_a_server_that_dies_is_not_taken_for_a_tls_port(scene):
    with unseen(scene) as wire:
        wire.read()
    scene.now += 100_000  # a capture's clock does not begin at 0
    wire.read()
    scene.dial(scene.listener.name, settings=False).close("upstream")
    scene.wait(15)
    assert [finding.kind for finding in scene.findings()] == ["upstream-down"]


def test_a_call_whose_end_was_missed_does_not_hang_and_a_watch_keeps_its_method(scene):
    wire = scene.dial()
    watch = wire.start(api.WATCH).ask({1: {1: b"key"}}).answer(header() | {3: 1})
    call = wire.start(api.PUT).ask({1: b"key"}, end=True)
    with missed(wire):
        call.answer(header()).finish()
    wire.read()
    scene.wait(60)
    watch.reset("client", CANCEL)
    assert told(scene) == [(api.RANGE, False, "unknown"), (api.WATCH, False, "CANCELLED")]
    assert not scene.findings()


def test_a_gap_within_a_large_message_costs_nothing(scene):
    wire = scene.dial()
    call = wire.start(api.RANGE).ask({1: b"key"}, end=True).answer(b"")
    frame = frames.data_frame(call.id, framed(encode(header() | {2: {5: bytes(9000)}})), False)
    wire.send("upstream", frame[:3000])
    wire.tell("miss", "upstream", 3000, "a gap")
    wire.send("upstream", frame[6000:])
    call.finish()
    assert [(call.status, call.joined_late, call.response.messages) for call in calls(scene)] == [("OK", False, 2)]


@pytest.mark.parametrize("has_gap", [True, False])
def test_a_client_is_not_blamed_for_renewals_that_the_capture_missed(scene, has_gap):
    wire = scene.dial()
    keeper = wire.keep_alive(LEASE, 6).renew(LEASE, 6)
    if has_gap:
        with missed(wire):
            keeper.renew(LEASE, 6)
    scene.wait(7)
    keeper.renew(LEASE, 0)
    assert scene.finding("lease-lost").cause == ("lease-gone-in-a-gap" if has_gap else "lease-renewed-too-late")


def test_a_request_that_waited_behind_a_gap_is_not_judged_by_later_revisions(scene):
    with unseen(scene) as wire:
        wire.unary(api.PUT)
    with unseen(scene) as ahead:
        ahead.read()
    ahead.read(revision=105)
    wire.link.listener.heard_at = scene.now + 3
    wire.start(api.PUT).ask({1: b"key", 2: b"value", 3: 12345}, end=True).answer(header(revision=83)).finish()
    assert calls(scene)[-1].method == "unknown"


@pytest.mark.parametrize("has_head", [False, True])
def test_an_unread_status_with_no_answer_is_no_proof_that_a_method_is_served(scene, has_head):
    def refuse(call):
        call.finish(12, "unknown service shop")

    wire = scene.dial()
    for _ in range(3):
        refuse(wire.start("/shop.Cart/Get").ask({1: b"a"}, end=True))
    call = wire.start("/shop.Cart/Get").ask({1: b"a"}, end=True)
    with missed(wire):
        call.answer({}) if has_head else wire.ping(answered=True)
    refuse(call)
    scene.wait(3)
    refuse(scene.dial().start("/shop.Cart/Get").ask({1: b"a"}, end=True))
    scene.wait(30)
    assert (calls(scene)[3].status, calls(scene)[3].routine) == ("unknown", has_head)
    assert "method-served-at-times" not in {finding.cause for finding in scene.findings()}
