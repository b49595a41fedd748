import pytest

from h2scope import events
from h2scope.systems.consul.dialect import SUBSCRIBE, ConsulDialect
from h2scope.wire import codes
from tests.support.scene import Http2Wire, Scene

pytestmark = pytest.mark.scene

ABORTED = (codes.ABORTED, "subscription closed by server, client must reset state and resubscribe")


def http(scene, target, status, body=b"", wait=0):
    wire = Http2Wire(scene, scene.connect())
    wire.send("client", b"GET %s HTTP/1.1\r\nhost: c\r\nx-consul-token: canary\r\n\r\n" % target)
    scene.wait(wait)
    wire.send("upstream", b"HTTP/1.1 %d -\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body))


def logged(scene):
    return b"".join(map(events.encode, [*scene.events("call"), *scene.events("finding")]))


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/v1/kv/secret/name", "/v1/kv"),
        ("/v1/health/service/web", "/v1/health/service"),
        ("/v1/acl/token/0f3c", "/v1/acl/token"),
        ("/v1/query/name/execute", "/v1/query"),
        ("/v1/kvetch", None),
        ("/v3/kv/range", None),
    ],
)
def test_routes_name_no_key(path, route):
    assert ConsulDialect(Scene().scope).http_route(path) == route


def test_resubscribing_in_a_loop_is_a_warning_and_shows_no_token():
    scene = Scene()
    wire = scene.dial()
    for _ in range(3):
        assert not scene.alarms
        call = wire.start(SUBSCRIBE).ask({1: 1, 3: b"canary", 10: {1: b"web"}}, end=True).answer({1: 7, 2: 1})
        scene.wait(5)
        call.finish(*ABORTED)
    assert scene.alarms == {"consul-resubscribing"}
    assert "ServiceHealth web" in scene.finding("consul-resubscribing").summary
    assert b"canary" not in logged(scene)


def test_many_subscriptions_that_end_together_are_no_loop():
    scene = Scene()
    calls = [scene.dial().start(SUBSCRIBE).ask({1: 1, 2: b"web"}, end=True) for _ in range(5)]
    scene.wait(3)
    for call in calls:
        call.finish(*ABORTED)
    assert not scene.alarms


def test_resubscribing_names_the_timer_behind_it():
    scene = Scene()
    wire = scene.dial()
    for _ in range(3):
        call = wire.start(SUBSCRIBE).ask({1: 1, 2: b"web"}, end=True).answer({1: 7, 2: 1})
        scene.wait(30)
        call.reset("upstream", codes.INTERNAL_ERROR)
    assert scene.finding("consul-resubscribing").caused_by == scene.finding("stream-timeout").id


def test_subscribe_that_is_not_served():
    scene = Scene()
    scene.dial().start(SUBSCRIBE).ask({1: 1}, end=True).finish(codes.UNIMPLEMENTED, "unknown service")
    assert scene.alarms == {"consul-streaming-off"}


def test_blocking_query_may_wait_for_minutes():
    scene = Scene()
    http(scene, b"/v1/health/service/web?index=12&token=canary", 200, b"[]", wait=310)
    assert not scene.diagnosis.findings()
    assert not scene.diagnosis.take_wishes()


def test_agent_whose_streaming_fails_is_not_given_a_confident_cause():
    scene = Scene()
    error = b"rpc error: code = Unavailable desc = all SubConns are in TransientFailure, canary"
    http(scene, b"/v1/health/service/web?index=1&wait=1s&token=canary", 500, error)
    finding = scene.finding("consul-streaming-off")
    assert finding.confidence == "possible"
    assert [one.cause for one in finding.candidates] == ["consul-streaming-off", "consul-tls-byte"]
    assert b"canary" not in logged(scene)


@pytest.mark.parametrize(
    ("status", "body", "advice"), [(429, b"", "rpc_rate"), (500, b"No known Consul servers", "RPC port")]
)
def test_http_errors(status, body, advice):
    scene = Scene()
    for _ in range(3):
        http(scene, b"/v1/kv/a", status, body, wait=5)
    assert scene.alarms == {"failing-calls"}
    assert advice in scene.finding("failing-calls").advice


@pytest.mark.parametrize(
    ("status", "body", "cause", "message"),
    [
        (
            403,
            b"rpc error making call: Permission denied: token with AccessorID 'canary' lacks permission 'key:write' "
            b'on "canary"',
            "consul-permission-denied",
            "Permission denied … lacks permission 'key:write'",
        ),
        (403, b"Permission denied: anonymous token lacks permission 'key:read' on \"canary\"", "consul-no-token", ""),
        (404, b'Unknown check ID "canary". Ensure that the check ID is passed', "consul-check-unknown", ""),
        (429, b"Your IP is issuing too many concurrent connections, please", "consul-http-max-conns", ""),
        (503, b"rpc error making call: rate limit exceeded, try again later", "consul-request-limits", ""),
        (413, b'Value for key "No cluster leader, canary" is too large (9 > 8 bytes)', "consul-kv-max-value-size", ""),
    ],
)
def test_errors_of_later_versions_keep_only_known_words(status, body, cause, message):
    scene = Scene()
    http(scene, b"/v1/kv/canary", status, body)
    (finding,) = scene.diagnosis.findings()
    assert finding.cause == cause
    assert message in finding.summary
    assert b"canary" not in logged(scene)
