"""Answers that are known only from source code, and the SETTINGS by which hops are told apart."""

import h2.config
import h2.connection
import pytest

from h2scope.builtin import CATALOGUE
from tests.support.scene import Scene

CALL = "/shop.Cart/Add"
CHAIN = "logical service 10.0.0.1:80: route default.http: backend Service.shop.cart:80: "
ENVOY = "upstream connect error or disconnect/reset before headers. retried and the latest reset reason: "


@pytest.mark.parametrize(
    ("cause", "status", "message"),
    [
        ("linkerd-fail-fast", 4, f"{CHAIN}service in fail-fast"),
        ("linkerd-sheds-load", 14, f"{CHAIN}service unavailable"),
        ("linkerd-request-timeout", 4, f"{CHAIN}timed out waiting for response headers: request timeout: 3s"),
        ("linkerd-retry-timeout", 4, f"{CHAIN}timed out waiting for response headers: response header timeout: 3s"),
        ("linkerd-unauthorized", 7, "client 10.0.0.2:5: server: 10.0.0.1:80: unauthorized request on route"),
        ("linkerd-no-route", 5, "client 10.0.0.2:5: server: 10.0.0.1:80: no route found for request"),
        ("linkerd-rate-limit", 8, "client 10.0.0.2:5: server: 10.0.0.1:80: total rate limit exceeded: 10rps"),
        ("envoy-connection-refused", 14, f"{ENVOY}connection failure, transport failure reason: connect error: 111"),
        ("envoy-overloaded", 14, f"{ENVOY}overload manager reset"),
        ("failing-calls", 14, "service unavailable"),
        ("failing-calls", 14, "dial tcp: no route"),
    ],
)
def test_words_name_their_cause(cause, status, message):
    scene = Scene()
    scene.dial().fail(CALL, message, status, after=3)
    assert [finding.cause for finding in scene.diagnosis.findings()] == [cause]


def test_linkerd_is_known_by_its_error_header():
    scene, text = Scene(), "endpoint 10.0.0.1:80: error trying to connect: Connection refused (os error 111)"
    scene.dial().start(CALL).ask({}, end=True).finish(14, text, **{"l5d-proxy-error": text})
    finding = scene.finding("failing-calls")
    assert finding.cause == "linkerd-connection-refused" and "(Linkerd)" in finding.summary


@pytest.mark.parametrize(("window", "is_suspect"), [(65_535, True), (1 << 20, False)])
def test_linkerd_is_suspected_by_its_window_and_other_servers_on_hyper_are_not(window, is_suspect):
    makers = CATALOGUE.makers_of("", ((4, window), (5, 16384), (6, 16384)), "")
    assert ("Linkerd" in makers.suspects) == is_suspect and not makers.hop


def test_linkerds_timeout_after_the_response_began_is_a_candidate():
    scene, text = Scene(), "unexpected error"
    scene.dial().start(CALL).ask({}, end=True).finish(13, text, **{"l5d-proxy-error": text})
    finding = scene.finding("failing-calls")
    assert finding.confidence == "possible" and "linkerd-idle-timeout" in [one.cause for one in finding.candidates]


def test_linkerds_fail_fast_on_plain_http_is_no_timer_on_streams():
    scene = Scene()
    wire = scene.dial()
    wire.headers("client", 1, {":method": "GET", ":scheme": "http", ":authority": "cart", ":path": "/items"}, end=True)
    scene.wait(3)
    wire.headers("upstream", 1, {":status": "504", "l5d-proxy-error": f"{CHAIN}service in fail-fast"}, end=True)
    assert [finding.cause for finding in scene.diagnosis.findings()] == ["linkerd-fail-fast"]


def test_other_servers_settings_are_not_envoys_or_traefiks():
    python = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False)).local_settings
    grpcio, haproxy, nghttpx = {4: 1, 5: 1, 6: 1, 65027: 1}, {8: 1, 1: 0, 4: 1, 3: 100}, {3: 100, 4: 1, 9: 1, 8: 1}
    etcd_tls = {5: 1 << 20, 3: 2**32 - 1, 6: 1048896, 1: 4096, 4: 1 << 20}
    for settings in (dict(python), grpcio, haproxy, nghttpx, etcd_tls, {5: 16384}, {}):
        makers = CATALOGUE.makers_of("", tuple(settings.items()), "")
        assert not {"Envoy", "Traefik"} & {makers.hop, *makers.suspects}
