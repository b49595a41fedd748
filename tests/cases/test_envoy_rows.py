"""Envoy's rows, against the real program."""

import json
import time

import pytest

from tests.support import gateway_cases as do
from tests.support import net
from tests.support.cli import h2scope
from tests.support.etcd_client import EtcdClient
from tests.support.gateway_cases import check, left_open, told
from tests.support.gateways import Envoy, typed
from tests.support.grpc_service import ECHO, SLOW, STATUS, Service
from tests.support.waiting import wait_until
from tests.support.watched import fails

ALWAYS = {"numerator": 100}
KEYS = json.dumps({"keys": [{"kty": "oct", "alg": "HS256", "k": "c2VjcmV0" * 6}]})
HTTP1 = {"explicit_http_config": {"http_protocol_options": {}}}
NAMELESS = {"server_header_transformation": "PASS_THROUGH", "http2_protocol_options": {"max_concurrent_streams": 100}}
# As older releases do.
WITH_REASONS = {"envoy.reloadable_features.hide_transport_failure_reason_in_response_body": False}


def common(**options):
    return {"common_http_protocol_options": options}


def with_filter(name, **fields):
    return {"filters": (typed(f"filters.http.{name}", **fields),)}


def tls_to_server(**context):
    config = typed("transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context=context)
    return {"transport_socket": {"name": "tls", "typed_config": config}}


def long_error(client):
    fails(client.unary, STATUS, b"INTERNAL " + b"x" * 3000)


def small_token(client):
    client.unary(ECHO, b"hello", metadata=[("token", "!" * 100)])


def many_entries(client):
    do.refused(client, metadata=[(f"key-{number}", "1") for number in range(120)])


# fmt: off
CASES = {
    "per-try timeout": ({"route": {"retry_policy": {"per_try_timeout": "1s"}}}, [do.slow_answer],
        told("envoy-route-timeout", "per_try_timeout")),
    "per-try idle timeout": ({"route": {"retry_policy": {"per_try_idle_timeout": "1s"}}}, [do.quiet_response] * 2,
        left_open("envoy-route-timeout", "envoy-stream-idle-timeout", "envoy-max-stream-duration",
            "envoy-per-try-idle-timeout", advice="per_try_idle_timeout")),
    "route timeout": ({"route": {"timeout": "1s"}}, [do.works, do.slow_answer],
        told("envoy-route-timeout", "route's `timeout`")),
    "route timeout of a busy response": ({"route": {"timeout": "1s"}}, [do.busy_response] * 2,
        left_open("envoy-route-timeout", "envoy-max-stream-duration", advice="route's `timeout`")),
    "idle before the answer": ({"manager": {"stream_idle_timeout": "1s"}}, [do.works, do.slow_answer],
        told("envoy-stream-idle-timeout", "stream_idle_timeout")),
    "idle stream": ({"manager": {"stream_idle_timeout": "1s"}}, [do.quiet_chat] * 2,
        left_open("envoy-stream-idle-timeout", "envoy-max-stream-duration", advice="stream_idle_timeout")),
    "duration before the answer": ({"manager": common(max_stream_duration="1s")}, [do.slow_answer],
        told("envoy-max-stream-duration", "max_stream_duration")),
    "duration in the cluster": ({"protocol": common(max_stream_duration="1s")}, [do.slow_answer],
        told("envoy-max-stream-duration", "max_stream_duration")),
    "request timeout": ({"manager": {"request_timeout": "1s"}}, [do.upload],
        told("envoy-request-timeout", "request_timeout")),
    "circuit breaker": ({"cluster": {"circuit_breakers": {"thresholds": [{"max_requests": 2}]}}}, [do.crowd],
        told("envoy-circuit-breaker", "max_requests")),
    "rate limit": (with_filter("local_ratelimit.v3.LocalRateLimit", stat_prefix="rate",
        token_bucket={"max_tokens": 2, "fill_interval": "600s"}, filter_enabled={"default_value": ALWAYS},
        filter_enforced={"default_value": ALWAYS}), [do.flood], told("envoy-local-rate-limit", "token_bucket")),
    "buffer": (with_filter("buffer.v3.Buffer", max_request_bytes=1024), [do.works, do.too_large],
        told("envoy-request-buffer", "max_request_bytes")),
    "large headers": ({}, [do.works, do.with_metadata(63_000)],
        told("envoy-max-request-headers", "max_request_headers_kb")),
    "lowered limit on headers": ({"manager": {"max_request_headers_kb": 2}}, [small_token, do.with_metadata(3000)] * 6,
        told("envoy-max-request-headers", "max_request_headers_kb")),
    "many headers": ({}, [do.works, many_entries] * 6,
        left_open("envoy-max-headers-count", "envoy-max-request-headers", advice="max_headers_count")),
    "maintenance": ({"runtime": {"upstream.maintenance_mode.server": 100}}, [do.refused],
        told("envoy-drops-calls", "maintenance_mode")),
    "basic auth": (with_filter("basic_auth.v3.BasicAuth", users={"inline_string": "user:{SHA}" + "A" * 27 + "="}),
        [do.refused], told("envoy-basic-auth", "basic_auth")),
    "API key": (with_filter("api_key_auth.v3.ApiKeyAuth", credentials=[{"key": "key", "client": "one"}],
        key_sources=[{"header": "key"}]), [do.refused], told("envoy-api-key", "key_sources")),
    "ext_proc": (with_filter("ext_proc.v3.ExternalProcessor", grpc_service={"envoy_grpc": {"cluster_name": "server"}}),
        [do.refused], left_open("envoy-external-processor", "failing-calls", advice="message_timeout")),
    "large trailers": ({"protocol": common(max_response_headers_kb=1)}, [do.works, long_error],
        left_open("envoy-remote-reset", "envoy-max-response-headers", advice="max_response_headers_kb")),
    "underscore": ({"manager": common(headers_with_underscores_action="REJECT_REQUEST")},
        [do.works, lambda client: do.refused(client, metadata=[("my_trace", "1")])],
        left_open("envoy-rejects-underscores", "unexplained-reset", advice="headers_with_underscores_action")),
    "no route": ({"prefix": "/other"}, [do.refused],
        left_open("envoy-no-route", "no-such-method", advice="virtual host")),
    "no cluster": ({"route": {"cluster": None, "cluster_header": "absent"}}, [do.refused],
        left_open("envoy-no-cluster", "envoy-global-rate-limit", "failing-calls", advice="cluster_not_found")),
    "rbac": (with_filter("rbac.v3.RBAC", rules={}), [do.refused], told("envoy-rbac", "AuthorizationPolicy")),
    "jwt": (with_filter("jwt_authn.v3.JwtAuthentication", providers={"own": {"local_jwks": {"inline_string": KEYS}}},
        rules=[{"match": {"prefix": "/"}, "requires": {"provider_name": "own"}}]), [do.refused],
        told("envoy-jwt-refused", "jwt_authn")),
    "ext_authz": (with_filter("ext_authz.v3.ExtAuthz", grpc_service={"envoy_grpc": {"cluster_name": "server"}}),
        [do.refused], left_open("envoy-external-authorization", "login-refused", advice="ext_authz")),
    "fault with an ordinary status": (with_filter("fault.v3.HTTPFault", abort={"grpc_status": 5, "percentage": ALWAYS}),
        [do.refused], told("envoy-fault-filter", "fault filter")),
    "HTTP/1 to the server": ({"protocol": HTTP1}, [do.refused],
        left_open("envoy-protocol-error", "invalid-response", advice="http2_protocol_options")),
    "TLS to a plaintext server": ({"cluster": tls_to_server()}, [do.refused],
        left_open("envoy-connection-failure", "envoy-backend-tls", advice="transport_socket")),
    "the server's own words": ({}, [lambda client: fails(client.unary, STATUS, b"UNAVAILABLE stream timeout in db")],
        left_open("failing-calls", "hop-fault", advice="log")),
    "the client's own deadline": ({"route": {"max_stream_duration": {"grpc_timeout_header_max": "0s",
        "grpc_timeout_header_offset": "0.1s"}}}, [lambda client: fails(client.unary, SLOW, timeout=1)],
        left_open("deadline-missed", "server-queue", "upstream-hung", advice="deadline")),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_setting(start, service, case):
    options, traffic, expected = CASES[case]
    check(start(Envoy(service.address, **options)), traffic, expected)


def test_max_stream_duration_on_a_busy_watch_where_it_hides_its_name(start, etcd):
    envoy = start(Envoy(etcd.address, manager=NAMELESS | common(max_stream_duration="1s")))
    finding = check(envoy, [do.busy_watch] * 2, told("envoy-max-stream-duration", "max_stream_duration"))
    assert "Envoy, by its SETTINGS" in finding.summary and "at the age of" in finding.summary
    assert "stream_idle_timeout" not in finding.advice


def test_route_timeout_on_a_waiting_lock(start, etcd):
    holder = start(EtcdClient(etcd.address))
    holder.call("/v3lockpb.Lock/Lock", {1: b"job", 2: holder.grant(600)})

    def wait_for_lock(client):
        fails(client.call, "/v3lockpb.Lock/Lock", {1: b"job", 2: client.grant(600)})

    envoy = start(Envoy(etcd.address, route={"timeout": "1s"}))
    check(envoy, [wait_for_lock], told("envoy-route-timeout", "route's `timeout`"))


def test_lowered_limit_on_headers_stays_a_candidate_where_only_the_failures_have_a_token(start, through, service):
    proxy, client = through(start(Envoy(service.address, manager={"max_request_headers_kb": 2})).address)
    for step in [do.works, do.with_metadata(3000)] * 6:
        step(client)
    finding = proxy.expect(
        "failing-calls", "max_request_headers_kb", cause="only-some-metadata", beside=["metadata-too-large"]
    )
    assert "envoy-max-request-headers" in [one.cause for one in finding.candidates]


def test_http1_to_etcd(start, through, etcd):
    proxy, client = through(start(Envoy(etcd.address, protocol=HTTP1)).address)
    do.refused(client)
    finding = proxy.expect("not-grpc", "http2_protocol_options", cause="http1-to-backend")
    assert "nginx" not in finding.advice and "HAProxy" not in finding.advice


def test_each_way_of_lacking_a_server_is_its_own_cause(start):
    dead, silent = net.free_address(), start(do.full_backlog())
    for envoy, expected in [
        (Envoy(None), told("envoy-no-healthy-upstream", "health_checks")),
        (Envoy(dead), left_open("envoy-connection-failure", "envoy-backend-tls", advice="Start the server")),
        (Envoy(dead, runtime=WITH_REASONS), told("envoy-connection-refused", "Start the server")),
        (Envoy(silent, cluster={"connect_timeout": "0.5s"}), told("envoy-connect-timeout", "connect_timeout")),
    ]:
        assert "Envoy's own answer" in check(start(envoy), [do.refused], expected).summary


def test_tls_toward_the_cluster(start, service, certs):
    secure = start(Service(tls=certs.server)).address
    other_name = {
        "trusted_ca": {"filename": str(certs.server.ca)},
        "match_typed_subject_alt_names": [{"san_type": "DNS", "matcher": {"exact": "other"}}],
    }
    for envoy, expected in [
        (Envoy(secure), left_open("envoy-connection-termination", "envoy-backend-tls", advice="transport_socket")),
        (
            Envoy(secure, cluster=tls_to_server(validation_context=other_name), runtime=WITH_REASONS),
            told("envoy-backend-untrusted", "match_typed_subject_alt_names"),
        ),
        (
            Envoy(service.address, cluster=tls_to_server(), runtime=WITH_REASONS),
            told("envoy-backend-has-no-tls", "Turn TLS off"),
        ),
    ]:
        check(start(envoy), [do.refused], expected)


@pytest.mark.capture_differs("needs a probe: only that shows that the server behind the hop has gone")
def test_its_answer_to_a_probe_is_not_the_servers(start, watch, etcd):
    proxy = watch(start(Envoy(etcd.address)).address)
    stream = start(EtcdClient(proxy.address)).watch("k")
    time.sleep(1)  # the silence is the point
    etcd.kill()
    fails(lambda: stream.call)
    # On a slow machine the silence is not round, and the reset is left open.
    found = wait_until(proxy.findings)
    assert [finding.cause for finding in found] in (["restart-or-reload"], ["unexplained-reset"])
    assert "did not restart" not in proxy.log()


def test_probe_of_a_dead_server(start):
    address = start(Envoy(net.free_address())).address
    done = h2scope("probe", address)
    assert done.returncode == 1 and "FAIL" in done.stdout and "This is Envoy" in done.stdout
    assert [one["cause"] for one in json.loads(h2scope("probe", "--json", address).stdout)["findings"]] == [
        "envoy-answers-probe"
    ]


def test_with_100_streams_and_no_name_it_is_not_haproxy(start, service):
    said = h2scope("probe", start(Envoy(service.address, manager=NAMELESS)).address, check=True).stdout
    assert "behind Envoy" in said and "HAProxy" not in said
