"""What the client asked for, against the protocols and against what the port offers."""

import pytest

from h2scope.diagnosis.facts import Http2, ProbeFacts, Rpc
from h2scope.wire import codes, frames
from h2scope.wire.flaws import flaws_of
from tests.support.etcd_client import PUT
from tests.support.scene import CANCEL, Exchange, Scene
from tests.support.watched import text_of

ADD = "/shop.Cart/Add"
SOUND = {
    ":method": "POST",
    ":scheme": "http",
    ":path": ADD,
    ":authority": "a:1",
    "content-type": "application/grpc",
    "te": "trailers",
}


def fields(changes):
    return [(name.encode(), value.encode("latin-1"), False) for name, value in (SOUND | changes).items() if value]


def ask(wire, stream, changes):
    wire.headers("client", stream, [field[:2] for field in fields(changes)])
    return Exchange(wire, stream).ask({}, end=True)


FLAWS = [
    ({"connection": "keep-alive"}, "forbidden-header"),
    ({"te": "gzip"}, "forbidden-header"),
    ({"X-Trace": "1"}, "bad-header-name"),
    ({"my key": "1"}, "bad-header-name"),
    ({"authorization": "Bearer s3cret\n"}, "bad-header-value"),
    ({"trace-bin": "s3cret!"}, "bad-header-value"),
    ({":late": "1"}, "bad-pseudo-header"),
    ({":scheme": ""}, "bad-pseudo-header"),
    ({":path": "shop.Cart/Add"}, "bad-path"),
    ({":path": "/api/shop.Cart/Add"}, "bad-path"),
    ({":authority": "/run/a.sock"}, "authority-is-a-path"),
    ({":authority": "me:s3cret@a"}, "bad-authority"),
    ({":method": "GET"}, "not-a-post"),
    ({"grpc-timeout": "1.5S"}, "bad-grpc-timeout"),
]


@pytest.mark.parametrize(("changes", "cause"), FLAWS)
def test_a_refused_request_is_checked(changes, cause):
    scene = Scene()
    wire = scene.dial()
    ask(wire, 1, {}).answer(b"").finish()
    ask(wire, 3, changes).reset("upstream", codes.PROTOCOL_ERROR)
    (finding,) = scene.findings()
    assert (finding.kind, finding.cause, finding.confidence) == ("protocol-violation", cause, "likely")
    assert "s3cret" not in text_of(finding)
    assert "pgrade" not in finding.advice


@pytest.mark.parametrize("changes", [{}, {"trace-bin": "AAE="}, {"trace-bin": "\0\1\n"}, {"grpc-timeout": "99m"}])
def test_a_sound_request_has_no_flaw(changes):
    assert flaws_of(fields(changes), True) == ()


def test_a_flaw_that_costs_the_connection_is_named():
    scene = Scene()
    wire = scene.dial()
    ask(wire, 1, {}).answer(b"").finish()
    ask(wire, 3, {"upgrade": "h2c"})
    wire.send("upstream", frames.goaway(3, codes.PROTOCOL_ERROR))
    assert "`upgrade`" in scene.finding("protocol-violation").summary


def test_a_flaw_that_the_server_lets_pass_is_not_the_cause():
    scene = Scene()
    wire = scene.dial()
    ask(wire, 1, {"connection": "close"}).answer(b"").finish()
    ask(wire, 3, {"connection": "close"}).reset("upstream", codes.INTERNAL_ERROR)
    assert [finding.cause for finding in scene.findings()] == ["unexplained-reset"]


@pytest.mark.parametrize(("message", "is_named"), [("Missing :te header", True), ("the cart is closed", False)])
def test_a_minor_flaw_counts_only_if_the_server_names_it(message, is_named):
    scene = Scene()
    ask(scene.dial(), 1, {"te": ""}).finish(2, message)
    assert ("te-missing" in [finding.cause for finding in scene.findings()]) == is_named


@pytest.mark.parametrize(
    ("wanted", "cause", "words"),
    [
        ("/Cart/Add", "proto-package-differs", "the server has shop.Cart"),
        ("/shop.v2.Cart/Add", "proto-package-differs", "the server has shop.Cart"),
        ("/shop.Cart/add", "method-missing", "it has Add"),
    ],
)
def test_a_missing_method_is_compared_with_those_that_work(wanted, cause, words):
    scene = Scene()
    wire = scene.dial()
    ask(wire, 1, {}).answer(b"").finish()
    ask(wire, 3, {":path": wanted}).finish(12, "Method not found!")
    finding = scene.finding("failing-calls")
    assert (finding.cause, finding.confidence) == (cause, "likely")
    assert words in finding.summary


def test_a_missing_service_is_open_until_reflection_answers():
    scene = Scene()
    ask(scene.dial(), 1, {}).finish(12, "unknown service shop.Cart")
    assert len(scene.finding("failing-calls").candidates) == 3
    (wish,) = scene.diagnosis.take_wishes()
    port = {"http2": Http2("h2"), "grpc": Rpc("status", 0.0, status=0)}
    scene.probed(wish, ProbeFacts("a:2379", services=["pay.Till"], methods=["/pay.Till/Open"], **port))
    finding = scene.events("finding")[-1]
    assert (finding.cause, finding.confidence, finding.count) == ("service-missing", "likely", 1)
    assert "reflection lists pay.Till" in finding.evidence


@pytest.mark.parametrize(
    ("message", "headers", "cause"),
    [
        ('grpc: Decompressor is not installed for grpc-encoding "gzip"', {}, "codec-missing"),
        ("", {"grpc-accept-encoding": "identity, deflate"}, "codec-missing"),
        ("Method not found!", {"grpc-accept-encoding": "identity, gzip"}, "no-such-method"),
    ],
)
def test_a_missing_codec_is_not_a_missing_method(message, headers, cause):
    scene = Scene()
    ask(scene.dial(), 1, {"grpc-encoding": "gzip"}).finish(12, message, **headers)
    assert scene.finding("failing-calls").cause == cause


def http(scene, *exchanges):
    wire = scene.connect()
    for path, status, headers in exchanges:
        wire.send("client", f"GET {path} HTTP/1.1\r\nhost: a\r\n\r\n".encode())
        wire.send("upstream", f"HTTP/1.1 {status} X\r\n{headers}content-length: 0\r\n\r\n".encode())
    return scene.findings()


def test_a_4xx_counts_until_that_api_works():
    scene = Scene()
    (finding,) = http(scene, *[("/shop/cart/1", 404, "")] * 3)
    assert (finding.cause, finding.severity, finding.state) == ("api-not-served", "warning", "open")
    (finding,) = http(scene, ("/shop/cart/2", 200, ""), ("/shop/cart/1", 404, ""))
    assert (finding.count, finding.withdrawn) == (3, "/shop/cart has since been served.")


@pytest.mark.parametrize(
    "exchange", [("/v1/kv/a", 404, "x-consul-index: 1\r\n"), ("/v2/keys/a", 404, "x-etcd-cluster-id: ab\r\n")]
)
def test_a_missing_key_is_an_ordinary_answer_from_the_first_call(exchange):
    assert http(Scene(), *[exchange] * 3) == []


def test_no_client_is_said_once_and_taken_back():
    scene = Scene()
    scene.scope.proxy_variables.append("http_proxy")
    scene.wait(9)
    assert not scene.findings()
    scene.wait(20)
    (finding,) = scene.events("finding")
    assert (finding.kind, finding.cause) == ("no-client", "client-uses-http-proxy")
    scene.dial()
    scene.wait(2)
    assert scene.finding("no-client").state == "resolved"


def test_a_long_compaction_beside_working_writes_is_not_a_hung_server():
    scene = Scene(may_probe=False)
    wire = scene.dial()
    slow = [wire.start(f"/etcdserverpb.KV/{name}", 60).ask({}, end=True) for name in ("Compact", "Range")]
    for _ in range(12):
        wire.unary(PUT)
        scene.wait(1)
    for call in slow:
        call.answer({}).finish()
    assert not scene.events("finding")


def test_an_error_near_the_deadline_is_that_error():
    scene = Scene()
    call = scene.dial().start(ADD, 1).ask({}, end=True)
    scene.wait(0.8)
    call.finish(14, "server stopped")
    (finding,) = scene.findings()
    assert 'UNAVAILABLE "server stopped"' in finding.summary
    assert "did not answer" not in text_of(finding)


@pytest.mark.parametrize("goaway_first", [True, False])
def test_a_goaway_is_a_cause_only_of_what_follows_it(goaway_first):
    scene = Scene()
    scene.settle = lambda: None
    wire = scene.dial()
    call = wire.start(ADD).ask({}).answer(b"")
    steps = [lambda: call.reset("upstream", CANCEL), lambda: scene.wait(0.001), lambda: wire.goaway("client")]
    for step in reversed(steps) if goaway_first else steps:
        step()
    scene.dispatch()
    assert ("goaway-dropped-streams" in scene.alarms) == goaway_first


def test_a_clients_answer_to_a_drain_is_not_a_dropped_stream():
    scene = Scene()
    wire = scene.dial()
    wire.start(ADD).ask({}).answer(b"")
    wire.goaway("upstream", 1)
    scene.wait(0.01)
    wire.goaway("client")
    scene.wait(0.1)
    wire.close("upstream")
    assert [finding.cause for finding in scene.findings()] == ["restart-or-reload"]


@pytest.mark.parametrize(("code", "causes"), [(codes.ENHANCE_YOUR_CALM, ["response-over-lowered-limit"]), (CANCEL, [])])
def test_a_response_that_the_client_turns_down_after_its_trailers(code, causes):
    scene = Scene()
    call = scene.dial().start(ADD).ask({}, end=True).answer(bytes(2000))
    call.finish()
    call.reset("client", code)
    assert [finding.cause for finding in scene.findings()] == causes


def test_a_call_that_arrives_with_no_time_left_is_the_clients_fault():
    scene = Scene()
    ask(scene.dial(), 1, {"grpc-timeout": "0m"}).finish(4, "Deadline Exceeded")
    finding = scene.finding("failing-calls")
    assert (finding.cause, finding.severity) == ("deadline-already-spent", "warning")
    assert scene.events("call")[0].timeout_s < 0.001


@pytest.mark.parametrize(("takes", "cause"), [(0.3, "deadline-too-short"), (0.01, "deadline-missed")])
def test_a_deadline_is_compared_with_what_the_method_takes(takes, cause):
    scene = Scene(may_probe=False)
    wire = scene.dial()
    for _ in range(2):
        call = wire.start(ADD, 5).ask({}, end=True)
        scene.wait(takes)
        call.answer(b"").finish()
    wire.give_up(ADD, 0.1)
    assert scene.finding("failing-calls").cause == cause


@pytest.mark.parametrize(("keeps", "cause"), [(True, "only-some-connections"), (False, "method-served-at-times")])
def test_a_method_that_is_served_at_times_is_not_blamed_on_the_proto(keeps, cause):
    scene = Scene(may_probe=False)
    for connection in range(8):
        wire = scene.dial()
        for turn in range(3):
            scene.wait(0.5)
            call = wire.start(ADD).ask({}, end=True)
            if (connection if keeps else connection + turn) % 2:
                call.finish(codes.UNIMPLEMENTED, "Method not found!")
            else:
                call.answer(b"").finish()
        wire.close("client")
    finding = scene.finding("failing-calls")
    assert (finding.cause, finding.confidence) == (cause, "likely" if keeps else "possible")


@pytest.mark.parametrize("flows", [True, False])
def test_a_ping_that_times_out_while_data_arrives(flows):
    scene = Scene(may_probe=False)
    wire = scene.dial()
    call = wire.start(ADD).ask({}, end=True).answer(b"x")
    wire.ping(answered=False)
    for _ in range(6):
        scene.wait(0.5)
        if flows:
            call.answer(b"x" * 1000)
    wire.send("client", frames.goaway(0, codes.ENHANCE_YOUR_CALM, b"ping_timeout"))
    assert ("queued behind" in scene.finding("connection-cut").summary) == flows


@pytest.mark.parametrize(("timeout", "cause"), [(1, "deadline-missed"), (30, "etcd-timed-out")])
def test_etcd_also_says_timed_out_at_the_clients_own_deadline(timeout, cause):
    scene = Scene(may_probe=False)
    call = scene.dial().start(PUT, timeout).ask({}, end=True)
    scene.wait(min(timeout, 7))
    call.finish(codes.UNAVAILABLE, "etcdserver: request timed out")
    scene.wait(5)
    assert scene.finding("failing-calls").cause == cause
