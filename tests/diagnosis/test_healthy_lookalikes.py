"""Healthy traffic that looks like trouble, each beside the trouble that it looks like."""

import contextlib
import ssl

import pytest

from h2scope.wire.frames import PREFACE
from tests.support import scripted
from tests.support.etcd_client import PUT, WATCH
from tests.support.scene import Scene, header

XDS = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
TOO_MANY_STREAMS = "this server has too many xDS streams open, please try another"


def shake_hands(scene, certs, finishes, address="10.0.0.1:50000", alpn=("h2",)):
    """TLS that passes through. A client that does not finish leaves once it has the server's certificate."""
    wire, up, down, to_server, to_client = scene.connect(address), *(ssl.MemoryBIO() for _ in range(4))
    client = certs.client_context(alpn=alpn).wrap_bio(to_client, up, server_hostname="localhost")
    server = certs.server_context(alpn=["h2"]).wrap_bio(to_server, down, server_side=True)
    for _ in range(2 if finishes else 1):
        for side, session, sent, arrives in (("client", client, up, to_server), ("upstream", server, down, to_client)):
            with contextlib.suppress(ssl.SSLError):
                session.do_handshake()
                session.write(PREFACE + scripted.request("/shop.Cart/Add", 1))
            arrives.write(data := sent.read())
            wire.send(side, data)
    if not finishes:
        wire.close("client")
        wire.close("upstream")


@pytest.mark.parametrize("order", [(True, False, False), (False, False, True)])
def test_spare_dials_beside_one_that_works_are_nothing(certs, order):
    scene = Scene(may_probe=False)
    for finishes in order:
        shake_hands(scene, certs, finishes)
        scene.wait(0.1)
    scene.wait(10)
    assert {one.kind for one in scene.findings()} == {"not-inspected"}


@pytest.mark.parametrize(
    ("gap", "other"),
    [(0, {"address": "10.0.0.2:50000"}), (0, {"alpn": ("grpc-exp", "h2")}), (60, {})],
    ids=["another address", "another library", "long before"],
)
def test_a_handshake_that_proves_nothing_about_this_client_excuses_none(certs, gap, other):
    scene = Scene(may_probe=False)
    shake_hands(scene, certs, True, **other)
    scene.wait(gap)
    for _ in range(2):
        shake_hands(scene, certs, False)
    scene.wait(4)
    assert (scene.alarms, scene.finding("cert-untrusted").count) == ({"cert-untrusted"}, 2)


@pytest.mark.parametrize(("gap", "withdrawn"), [(4, True), (60, False)])
def test_only_a_handshake_of_that_time_withdraws_the_finding(certs, gap, withdrawn):
    scene = Scene(may_probe=False)
    shake_hands(scene, certs, False)
    scene.wait(gap)
    shake_hands(scene, certs, True)
    scene.wait(2)
    assert bool(scene.finding("cert-untrusted").withdrawn) == withdrawn


def refuse_the_third_call(wire):
    for _ in range(2):
        wire.unary(PUT)
    wire.start(PUT).ask({}, end=True)
    wire.goaway("upstream", last_stream=3)
    wire.close("upstream")


@pytest.mark.scene
def test_a_server_that_stops_has_no_quota_however_alike_its_connections_are():
    scene = Scene()
    wires = [scene.dial() for _ in range(3)]
    scene.wait(5)
    for wire in wires:
        refuse_the_third_call(wire)
    assert {(one.cause, one.confidence) for one in scene.events("finding")} == {("restart-or-reload", "possible")}


@pytest.mark.scene
@pytest.mark.parametrize("goes_down", [False, True])
def test_a_quota_shows_on_the_next_connection_unless_the_server_then_goes_down(goes_down):
    scene = Scene()
    for _ in range(2):
        refuse_the_third_call(scene.dial())
        scene.wait(1)
    if goes_down:
        scene.connect(error="Connection refused")
    (quota,) = (one for one in scene.findings() if one.cause == "connection-retired")
    assert bool(quota.withdrawn) == goes_down


@pytest.mark.scene
@pytest.mark.parametrize(("step", "pause", "alarms"), [(10, 6, set()), (0, 0, set()), (0, 6, {"watch-cancelled"})])
def test_a_compacted_watch_is_a_warning_only_if_the_client_never_lists_again(step, pause, alarms):
    scene = Scene()
    stream = scene.dial().start(WATCH)
    for number in range(4):
        revision = 5 + number * step
        stream.ask({1: {1: b"key", 3: revision}}).answer(header() | {2: number, 3: 1})
        stream.answer(header() | {2: number, 4: 1, 5: revision + 5})
        scene.wait(pause)
    assert scene.findings()[0].cause == "watch-compacted"
    assert scene.alarms == alarms


@pytest.mark.scene
def test_renewals_that_wait_for_a_grpc_proxys_turn_are_no_risk_but_a_stuck_one_is():
    scene = Scene()
    renewals = scene.dial().keep_alive(7, 15)
    for _ in range(4):
        scene.wait(5.2)
        renewals.ask({1: 7})
        scene.wait(4.8)
        renewals.answer(header() | {2: 7, 3: 15})
    assert (scene.alarms, scene.finding("lease-at-risk").count) == (set(), 1)
    scene.wait(5)
    renewals.ask({1: 7})
    scene.wait(7)
    assert scene.alarms == {"lease-at-risk"}


@pytest.mark.scene
def test_consul_spreads_its_xds_streams_without_an_alarm():
    scene = Scene()
    streams = [scene.dial().start(XDS).ask({}).answer(b"\n\1a") for _ in range(12)]
    for number, stream in enumerate(streams):
        scene.wait(1 + number * 0.37)
        stream.finish(8, TOO_MANY_STREAMS)
    # One of those proxies tries the same server again before it finds another.
    scene.dial().fail(XDS, TOO_MANY_STREAMS, status=8)
    assert {one.cause for one in scene.findings()} == {"consul-xds-drained", "consul-xds-rebalancing"}
    assert scene.alarms == set()


@pytest.mark.scene
def test_a_proxy_that_consul_keeps_turning_away_is_a_warning():
    scene = Scene()
    for _ in range(4):
        scene.dial().fail(XDS, TOO_MANY_STREAMS, status=8)
        scene.wait(4)
    assert (scene.finding("failing-calls").cause, scene.alarms) == ("consul-xds-rebalancing", {"failing-calls"})


@pytest.mark.scene
def test_a_server_that_works_through_its_backlog_is_at_no_limit():
    scene = Scene()
    waiting = [scene.dial(settings=False) for _ in range(12)]
    scene.wait(4.5)
    for wire in waiting[:-1]:
        wire.send("upstream", b"\0\0\0\4\0\0\0\0\0")
    scene.wait(2)
    assert scene.alarms == set()
