"""etcd's rows, against real members."""

import contextlib
import http.client
import json
import ssl

import grpc
import pytest

from h2scope.systems.etcd import errors
from tests.support import net
from tests.support.etcd import Etcd, GrpcProxy
from tests.support.etcd_client import COMPACT, GRANT, PUT, RANGE, REVOKE, TXN, EtcdClient
from tests.support.scene import Scene
from tests.support.waiting import wait_until
from tests.support.watched import text_of

AUTH, CLUSTER, MAINTENANCE = (f"/etcdserverpb.{name}/" for name in ("Auth", "Cluster", "Maintenance"))
A_PUT = {2: {1: "canary", 2: "canary"}}


@pytest.fixture(scope="module")
def member():
    with Etcd("--host-whitelist=127.0.0.1") as member:
        for value in "123":
            member.ctl("put", "a", value)
        member.ctl("compact", 3)
        yield member


@pytest.fixture
def refused(start, watch):
    """Makes a call that fails, through a proxy of its own, and gives that proxy."""

    def call(address, method, fields=None, **options):
        proxy = watch(address)
        with pytest.raises(grpc.RpcError):
            start(EtcdClient(proxy.address)).call(method, fields, **options)
        return proxy

    return call


def named(proxy, cause, advice):
    found = wait_until(lambda: [one for one in proxy.findings() if one.cause == cause], 15, proxy.log)[0]
    assert advice in found.advice
    assert "Consul" not in text_of(found)
    assert {alarm.cause for alarm in proxy.alarms()} <= {cause}
    assert "canary" not in proxy.log()
    return found


def id_of(member):
    return member.status()["header"]["member_id"]


# fmt: off
CALLS = [
    ("etcd-max-request-bytes", "--max-request-bytes", PUT, {1: "a", 2: "x" * 1_600_000}),
    ("etcd-max-request-bytes", "--max-request-bytes", PUT, {1: "a", 2: "x" * 2_200_000}),
    ("etcd-max-txn-ops", "--max-txn-ops", TXN, {2: [{1: {1: "a"}}] * 129}),
    ("etcd-duplicate-key", "each key once", TXN, {2: [A_PUT, A_PUT]}),
    ("etcd-empty-key", "Give a key", RANGE, {}),
    ("etcd-value-with-ignore", "Leave out", PUT, {1: "a", 2: "canary", 5: 1}),
    ("etcd-lease-with-ignore", "Leave out", PUT, {1: "a", 3: 7, 6: 1}),
    ("etcd-revision-compacted", "--auto-compaction-retention", RANGE, {1: "a", 4: 2}),
    ("etcd-future-revision", "restore", RANGE, {1: "a", 4: 10**6}),
    ("etcd-lease-not-found", "new lease", PUT, {1: "a", 3: 7}),
    ("etcd-lease-ttl-too-large", "seconds", GRANT, {1: 10**10}),
    ("etcd-auth-off", "auth enable", AUTH + "Authenticate", {1: "u", 2: "canary"}),
    ("etcd-no-root-user", "user add root", AUTH + "AuthEnable", {}),
    ("etcd-bad-peer-url", "a port", CLUSTER + "MemberAdd", {1: "canary"}),
    ("etcd-no-such-member", "member list", CLUSTER + "MemberPromote", {1: 7}),
    ("etcd-bad-transferee", "voting member", MAINTENANCE + "MoveLeader", {1: 7}),
]
REQUESTS = [
    ("etcd-v2-off", "--enable-v2", "GET", "/v2/keys/canary", None, {}),
    ("etcd-gateway-prefix", "prefix /v3", "POST", "/v3alpha/kv/range", '{"key": "YQ=="}', {}),
    ("etcd-gateway-needs-post", "POST", "GET", "/v3/kv/range", None, {}),
    ("etcd-gateway-needs-base64", "base64", "POST", "/v3/kv/range", '{"key": "canary!"}', {}),
    ("etcd-gateway-bad-json", "quoting", "POST", "/v3/kv/range", "{canary", {}),
    ("etcd-empty-key", "Give a key", "POST", "/v3/kv/range", "{}", {}),
    ("etcd-max-request-bytes", "--max-request-bytes", "POST", "/v3/kv/put",
        json.dumps({"key": "YQ==", "value": "eHh4" * 750_000}), {}),
    ("etcd-host-not-listed", "--host-whitelist", "GET", "/version", None, {"Host": "etcd.test"}),
]
# fmt: on


@pytest.mark.parametrize(("cause", "advice", "method", "fields"), CALLS, ids=[case[0] for case in CALLS])
def test_refused_call(member, refused, cause, advice, method, fields):
    proxy = refused(member.address, method, fields)
    found = named(proxy, cause, advice)
    if not cause.startswith("etcd-max-"):
        assert errors.meaning_of(proxy.events("call")[0].message) in found.summary


@pytest.mark.parametrize(
    ("cause", "advice", "method", "path", "body", "headers"), REQUESTS, ids=[case[0] for case in REQUESTS]
)
def test_refused_http_request(member, watch, cause, advice, method, path, body, headers):
    proxy = watch(member.address)
    assert net.request(proxy.address, "/version").status == 200
    assert net.request(proxy.address, path, method, body, headers).status >= 400
    assert named(proxy, cause, advice).confidence != "possible"


def test_health_page_of_a_later_version(member, watch):
    proxy = watch(member.address)
    if net.request(proxy.address, "/readyz").status == 200:
        pytest.skip("this etcd has the page")
    named(proxy, "etcd-no-such-health-page", "/health")


def test_ordinary_answers_raise_nothing(member, start, watch):
    proxy = watch(member.address)
    with EtcdClient(proxy.address) as client:
        for method, fields in [(REVOKE, {1: 7}), (COMPACT, {1: 2}), (AUTH + "UserGet", {1: "nobody"})] * 3:
            with pytest.raises(grpc.RpcError):
                client.call(method, fields)
    proxy.wait_idle()
    assert not proxy.findings()


def test_v2_on_and_gateway_off(start, watch):
    member = start(Etcd("--enable-v2", "--enable-grpc-gateway=false"))
    proxy = watch(member.address)
    for _ in range(3):
        assert net.request(proxy.address, "/v2/keys/canary").status == 404
    proxy.wait_idle()
    assert not proxy.findings()

    net.request(proxy.address, "/v2/keys/canary?dir=true", "PUT")
    assert net.request(proxy.address, "/v2/keys/canary?value=1", "PUT").status == 403
    named(proxy, "etcd-v2-wrong-node", "dir=true")
    net.request(proxy.address, "/v2/keys/b?ttl=1s", "PUT")
    named(proxy, "etcd-v2-bad-form", "whole seconds")
    net.request(proxy.address, "/v3/kv/range", "POST", "{}")
    assert named(proxy, "etcd-gateway-off", "--enable-grpc-gateway").confidence == "possible"


@pytest.mark.parametrize(
    ("alarm", "cause", "advice"),
    [(1, "etcd-alarm-nospace", "--quota-backend-bytes"), (2, "etcd-alarm-corrupt", "alarm list")],
)
def test_alarm(etcd, start, refused, alarm, cause, advice):
    start(EtcdClient(etcd.address)).call(MAINTENANCE + "Alarm", {1: 1, 2: id_of(etcd), 3: alarm})
    assert "alarm" in named(refused(etcd.address, PUT, {1: "a"}), cause, advice).summary


def test_too_many_requests():
    """Scripted, since a real member says this only with over 5,000 writes waiting."""
    scene = Scene()
    scene.dial().fail(PUT, "etcdserver: too many requests", status=8)
    found = scene.finding("failing-calls")
    assert (found.cause, found.severity) == ("etcd-too-many-requests", "warning")
    assert "than it has applied" in found.summary
    assert "slow disk" in found.advice
    assert "Consul" not in text_of(found)


def test_learner(etcd, start, refused):
    learner, direct = Etcd(name="m1"), start(EtcdClient(etcd.address))
    add, promote = CLUSTER + "MemberAdd", CLUSTER + "MemberPromote"
    named(refused(etcd.address, add, {1: etcd.peer_url, 2: 1}), "etcd-peer-url-taken", "member list")
    named(refused(etcd.address, promote, {1: id_of(etcd)}), "etcd-not-a-learner", "member list")
    learner_id = direct.call(add, {1: learner.peer_url, 2: 1}).message(2).uint(1)
    named(refused(etcd.address, promote, {1: learner_id}), "etcd-learner-behind", "existing")

    learner.command += [f"--initial-cluster=m0={etcd.peer_url},m1={learner.peer_url}"]
    learner.command += ["--initial-cluster-state=existing"]
    learner.is_ready = lambda: learner.get("/version", timeout=2).status == 200
    start(learner)
    found = named(refused(learner.address, PUT, {1: "a"}), "etcd-learner", "voting members")
    assert found.severity != "info"

    def second_learner():
        """etcd takes no further member until it has been in touch with the others for a while."""
        with pytest.raises(grpc.RpcError) as caught:
            direct.call(add, another)
        return "learner" in caught.value.details()

    another = {1: f"http://{net.free_address()}", 2: 1}
    wait_until(second_learner, 20, interval=0.2)
    named(refused(etcd.address, add, another), "etcd-too-many-learners", "--max-learners")


def test_call_for_the_leader(etcd_cluster, refused):
    follower = etcd_cluster.followers()[0]
    proxy = refused(follower.address, MAINTENANCE + "MoveLeader", {1: id_of(follower)})
    named(proxy, "etcd-not-leader", "endpoint status")


def test_logins(start, watch, refused, certs):
    member = start(Etcd("--bcrypt-cost=4"))
    for user in ("root", "u"):
        member.ctl("user", "add", f"{user}:pw")
    named(refused(member.address, AUTH + "AuthEnable"), "etcd-no-root-role", "grant-role")
    member.ctl("auth", "enable")
    token = start(EtcdClient(member.address)).call(AUTH + "Authenticate", {1: "u", 2: "pw"}).data(2).decode()

    named(refused(member.address, AUTH + "Authenticate", {1: "u", 2: "canary"}), "etcd-wrong-password", "user passwd")
    for cause, advice, metadata in [
        ("etcd-no-login", "--user", []),
        ("etcd-token-invalid", "--auth-token-ttl", [("token", "canary.1")]),
        ("etcd-permission-denied", "grant-permission", [("token", token)]),
    ]:
        # A client that logs in again gets one of these each time, so it is no alarm yet.
        assert named(refused(member.address, PUT, {1: "a"}, metadata=metadata), cause, advice).severity == "info"

    proxy = watch(member.address)
    start(EtcdClient(proxy.address)).watch("canary", metadata=[("token", token)])
    named(proxy, "etcd-permission-denied-for-watch", "grant-permission")


def test_jwt_after_a_change_of_roles(start, refused, tmp_path):
    (tmp_path / "key").write_text("a key for this test")
    member = start(Etcd("--bcrypt-cost=4", f"--auth-token=jwt,priv-key={tmp_path / 'key'},sign-method=HS256"))
    member.ctl("user", "add", "root:pw")
    member.ctl("auth", "enable")
    token = start(EtcdClient(member.address)).call(AUTH + "Authenticate", {1: "root", 2: "pw"}).data(2).decode()
    member.ctl("--user=root:pw", "role", "add", "r")
    named(refused(member.address, PUT, {1: "a"}, metadata=[("token", token)]), "etcd-token-outdated", "log in again")


def test_gateway_and_a_certificate_with_a_name(etcd_mtls, watch, certs):
    etcd_mtls.ctl("user", "add", "root:pw")
    etcd_mtls.ctl("auth", "enable")
    own = certs.client
    proxy = watch(etcd_mtls.url, cacert=own.ca, cert=own.cert, key=own.key, lend_identity=True)
    assert net.request(proxy.address, "/v3/kv/range", "POST", '{"key": "YQ=="}').status == 400
    named(proxy, "etcd-gateway-common-name", "without a CN")


def test_empty_watch_range(member, start, watch):
    proxy = watch(member.address)
    start(EtcdClient(proxy.address)).watch("b", b"a")
    named(proxy, "etcd-watch-range-empty", "prefix")


def test_grpc_proxy(member, start, refused):
    address = start(GrpcProxy(member.address, "--max-send-bytes=9000", "--max-recv-bytes=10000")).address
    member.ctl("put", "large", "x" * 20_000)
    named(refused(address, RANGE, {1: "large"}), "etcd-proxy-max-recv-bytes", "--max-recv-bytes")
    named(refused(address, PUT, {1: "a", 2: "x" * 20_000}), "etcd-proxy-max-send-bytes", "--max-send-bytes")
    named(refused(address, PUT, {1: "a", 2: "x" * 4_300_000}), "etcd-request-over-4mib", "grpc-proxy")


def test_pings_that_come_too_often(member, start, watch):
    proxy = watch(member.address)
    options = [("grpc.keepalive_time_ms", 200), ("grpc.http2.max_pings_without_data", 0)]
    start(EtcdClient(proxy.address, options=options)).watch("a")
    named(proxy, "etcd-keepalive-min-time", "--grpc-keepalive-min-time")


def test_later_version(start, watch, refused):
    member = start(Etcd(version="3.5"))
    for path, method, body, cause, advice in [
        ("/v2/keys/canary", "GET", None, "etcd-v2-off", "--enable-v2"),
        ("/v3/kv/range", "POST", '{"key": "canary!"}', "etcd-gateway-needs-base64", "base64"),
    ]:
        proxy = watch(member.address)
        net.request(proxy.address, path, method, body)
        named(proxy, cause, advice)
    named(refused(member.address, AUTH + "RoleAdd"), "etcd-empty-role", "name")
    named(refused(member.address, MAINTENANCE + "Downgrade", {2: "3.1"}), "etcd-bad-downgrade-target", "one minor")


def test_plaintext_client_among_working_ones_is_no_connection_limit(etcd_tls, start, watch, certs):
    proxy = watch(etcd_tls.address)
    context = ssl.create_default_context(cafile=certs.server.ca)
    held = [http.client.HTTPSConnection(*net.split(proxy.address), context=context, timeout=10) for _ in range(10)]
    for connection in held:
        start(contextlib.closing(connection))

    def has_gone_on():
        for connection in held:
            connection.request("GET", "/version")
            connection.getresponse().read()
        with EtcdClient(proxy.address) as client, pytest.raises(grpc.RpcError):
            client.get("a")
        return any(one.kind == "plaintext-to-tls" and one.count >= 15 for one in proxy.findings())

    wait_until(has_gone_on, 20, lambda: str(proxy.findings()), interval=0.1)
    assert {alarm.kind for alarm in proxy.alarms()} == {"plaintext-to-tls"}
