"""Consul's rows, against a real agent."""

import contextlib
import http.client
import json

import pytest

from tests.support import net
from tests.support.consul import Consul
from tests.support.hops import Nginx
from tests.support.waiting import wait_until
from tests.support.watched import text_of

NO_ID = "11111111-1111-1111-1111-111111111111"
REGISTER = "/v1/agent/service/register"
ACL = {"primary_datacenter": "dc1", "acl": {"enabled": True, "default_policy": "deny"}}


@pytest.fixture(scope="module")
def agent():
    with Consul({"http_config": {"block_endpoints": ["/v1/coordinate"]}}) as agent:
        wait_until(lambda: json.loads(agent.http("/v1/catalog/nodes").body))
        yield agent


def ask(proxy, method, path, body=None, **headers):
    body = body if body is None or isinstance(body, str) else json.dumps(body)
    return net.request(proxy.address, path, method, body, headers)


def named(proxy, cause, advice):
    found = wait_until(lambda: [one for one in proxy.findings() if one.cause == cause], 15, proxy.log)[0]
    assert advice in found.advice
    assert "etcd" not in text_of(found)
    assert {alarm.cause for alarm in proxy.alarms()} <= {cause}
    assert "canary" not in proxy.log()
    return found


def set_key(value="eA==", **more):
    return {"KV": {"Verb": "set", "Key": "canary", "Value": value, **more}}


# fmt: off
CASES = [
    ("consul-kv-max-value-size", "kv_max_value_size", "PUT", "/v1/kv/canary", "x" * 530_000),
    ("consul-txn-max-req-len", "txn_max_req_len", "PUT", "/v1/txn", [set_key("eHh4" * 132_000)]),
    ("consul-txn-too-long", "64", "PUT", "/v1/txn", [set_key()] * 200),
    ("consul-no-datacenter", "retry_join_wan", "GET", "/v1/kv/canary?dc=canary", None),
    ("consul-session-gone", "new session", "PUT", f"/v1/kv/canary?acquire={NO_ID}", "x"),
    ("consul-session-gone", "new session", "PUT", f"/v1/session/renew/{NO_ID}", None),
    ("consul-session-ttl", "session_ttl_min", "PUT", "/v1/session/create", {"TTL": "1s"}),
    ("consul-node-unregistered", "catalog nodes", "PUT", "/v1/session/create", {"Node": "canary"}),
    ("consul-session-check", "Register the check", "PUT", "/v1/session/create", {"Checks": ["canary"]}),
    ("consul-check-unknown", "service:ID", "PUT", "/v1/agent/check/pass/canary", None),
    ("consul-service-unknown", "not its name", "PUT", "/v1/agent/check/register",
        {"Name": "c", "TTL": "1m", "ServiceID": "canary"}),
    ("consul-scripts-off", "enable_local_script_checks", "PUT", REGISTER,
        {"Name": "a", "Check": {"Args": ["true"], "Interval": "1s"}}),
    ("consul-bad-check", "Interval", "PUT", REGISTER, {"Name": "a", "Check": {"Args": ["true"]}}),
    ("consul-bad-service", "Meta", "PUT", REGISTER, {"Name": "a", "Meta": {"canary.a": "canary"}}),
    ("consul-wrong-method", "PUT", "POST", REGISTER, {}),
    ("consul-bad-body", "field names", "PUT", REGISTER, {"canary": 1}),
    ("consul-bad-query", "unit", "GET", "/v1/kv/canary?index=1&wait=5", None),
    ("consul-enterprise-only", "CONSUL_NAMESPACE", "GET", "/v1/kv/a?ns=canary", None),
    ("consul-prometheus-off", "prometheus_retention_time", "GET", "/v1/agent/metrics?format=prometheus", None),
    ("consul-event-too-large", "512", "PUT", "/v1/event/fire/canary", "x" * 2000),
    ("consul-bad-snapshot", "inspect", "PUT", "/v1/snapshot", "canary"),
    ("consul-acl-off", "acl.enabled", "GET", "/v1/acl/tokens", None),
    ("consul-endpoint-blocked", "block_endpoints", "GET", "/v1/coordinate/nodes", None),
    ("consul-connect-off", "connect.enabled", "GET", "/v1/connect/ca/roots", None),
    ("consul-protocol-mismatch", "service-defaults", "PUT", "/v1/config", {"Kind": "service-router", "Name": "canary"}),
]
# fmt: on


@pytest.mark.parametrize(("cause", "advice", "method", "path", "body"), CASES, ids=[case[0] for case in CASES])
def test_refused_request(agent, watch, cause, advice, method, path, body):
    proxy = watch(agent.address)
    assert ask(proxy, "PUT", "/v1/kv/a", "1").status == 200
    assert ask(proxy, method, path, body).status >= 400
    assert named(proxy, cause, advice).confidence != "possible"


def test_ordinary_answers_raise_nothing(agent, watch):
    proxy = watch(agent.address)
    for _ in range(3):
        assert ask(proxy, "GET", "/v1/kv/missing").status == 404
        assert ask(proxy, "GET", "/v1/agent/service/missing").status == 404
        assert ask(proxy, "GET", f"/v1/query/{NO_ID}").status == 404
        assert ask(proxy, "GET", "/v1/config/service-defaults/missing").status == 404
        assert ask(proxy, "PUT", "/v1/txn", [set_key(Verb="cas", Key="ACL not found", Index=3)]).status == 409
    proxy.wait_idle()
    assert not proxy.findings()


def test_node_name_that_is_taken(agent, watch):
    proxy = watch(agent.address)
    ask(proxy, "PUT", "/v1/catalog/register", {"Node": agent.config["node_name"], "ID": NO_ID, "Address": "127.0.0.1"})
    named(proxy, "consul-node-name-taken", "node_name")


def test_warning_check_is_no_rate_limit(agent, watch):
    proxy = watch(agent.address)
    ask(proxy, "PUT", REGISTER, {"Name": "web", "Check": {"TTL": "10m", "Status": "warning"}})
    assert ask(proxy, "GET", "/v1/agent/health/service/name/web").status == 429
    assert named(proxy, "consul-service-unhealthy", "checks").severity == "info"


def test_acls(start, watch):
    agent = start(Consul(ACL))
    wait_until(lambda: agent.http("/v1/acl/bootstrap", "PUT").status == 200, 30)
    for cause, advice, path, headers in [
        ("consul-permission-denied", "X-Consul-Token", "/v1/kv/canary", {}),
        ("consul-token-unknown", "SecretID", "/v1/kv/canary", {"X-Consul-Token": "canary"}),
        ("consul-acl-bootstrapped", "management token", "/v1/acl/bootstrap", {}),
    ]:
        proxy = watch(agent.address)
        assert ask(proxy, "PUT", path, **headers).status == 403
        named(proxy, cause, advice)


def test_agent_without_servers(start, watch):
    agent = start(Consul({"server": False, "bootstrap": False}, wait_for_leader=False))
    proxy = watch(agent.address)
    ask(proxy, "GET", "/v1/kv/canary")
    named(proxy, "consul-no-servers", "retry_join")


def test_writes_from_another_address(start, watch):
    agent = start(Consul({"http_config": {"allow_write_http_from": ["127.0.0.9/32"]}}, wait_for_leader=False))
    proxy = watch(agent.address)
    ask(proxy, "PUT", "/v1/kv/canary", "x")
    named(proxy, "consul-writes-restricted", "allow_write_http_from")


def test_rate_limit(agent, start, watch):
    client = start(Consul({"limits": {"rpc_rate": 2, "rpc_max_burst": 5}}, join=agent.serf_address))
    proxy = watch(client.address)
    wait_until(lambda: ask(proxy, "GET", "/v1/kv/canary").status == 429)
    assert "request_limits" not in named(proxy, "consul-rpc-rate", "limits.rpc_rate").advice


def test_connection_limit(start, watch):
    agent = start(Consul({"limits": {"http_max_conns_per_client": 10}}))
    proxy, held = watch(agent.address), []

    def call(connection):
        connection.request("GET", "/v1/status/leader")
        connection.getresponse().read()

    def is_named():
        connection = start(contextlib.closing(http.client.HTTPConnection(*net.split(proxy.address), timeout=10)))
        with contextlib.suppress(OSError):
            call(connection)
            held.append(connection)
        call(held[0])
        return any(one.cause == "consul-http-max-conns" for one in proxy.findings())

    wait_until(is_named, 15, lambda: str(proxy.findings()), interval=0.1)
    named(proxy, "consul-http-max-conns", "http_max_conns_per_client")


# fmt: off
NEWER = [
    ("consul-no-token", "X-Consul-Token", 403, "Permission denied: anonymous token lacks permission 'key:read'"),
    ("consul-acl-not-bootstrapped", "consul acl bootstrap", 403,
        "ACL system must be bootstrapped before making any requests that require authorization: ACL not found"),
    ("consul-request-limits", "read_rate", 429, "rate limit exceeded, try again later or against a different server"),
    ("consul-request-limits", "write_rate", 503,
        "rate limit exceeded for operation that can only be performed by the leader, try again later"),
    ("consul-ca-not-ready", "ca_provider", 500,
        "CA is uninitialized and unable to sign certificates yet: provider is nil"),
]
# fmt: on


@pytest.mark.parametrize(("cause", "advice", "status", "text"), NEWER, ids=[case[0] for case in NEWER])
def test_words_of_newer_versions_from_a_stand_in(start, watch, cause, advice, status, text):
    proxy = watch(start(Nginx(listen="", location=f'return {status} "{text}";')).address)
    assert ask(proxy, "GET", "/v1/kv/canary").status == status
    named(proxy, cause, advice)
