"""Real Consul 1.7.3 behind the proxy."""

import pytest

from h2scope.wire import frames
from tests.support import net
from tests.support.consul import Consul
from tests.support.grpc_service import ECHO
from tests.support.hops import HAProxy
from tests.support.waiting import wait_until
from tests.support.watched import fails

YAMUX_PING = b"\x04\x00\x02\x00\x01" + bytes(8)
GRPC_OPENING = b"\x08" + frames.PREFACE + frames.settings({})


@pytest.fixture(scope="module")
def consul():
    with Consul() as server:
        yield server


def certificate(certs):
    return {"ca_file": str(certs.ca), "cert_file": str(certs.server.cert), "key_file": str(certs.server.key)}


def exchange(address, opening):
    with net.connect(address) as connection:
        connection.sendall(opening)
        try:
            return connection.recv(1024)
        except ConnectionResetError:
            return b""


def inline(start, watch, server_settings):
    """Agents dial the server's gossip address, so the proxy takes that, on the same port as the server."""
    server = Consul({"advertise_addr": "127.0.0.3", "serf_lan": "127.0.0.3", **server_settings}, host="127.0.0.2")
    proxy = watch(server.rpc_address, listen=server.rpc_address.replace("127.0.0.2", "127.0.0.3"))
    agent = start(Consul(join=start(server).serf_address, host="127.0.0.4", wait_for_leader=False))
    return server, proxy, agent


def test_snapshot_announces_tls_and_sends_plaintext(start, watch, certs):
    server, proxy, agent = inline(start, watch, certificate(certs))
    wait_until(lambda: agent.http("/v1/kv/a", "PUT", "1").status == 200)
    assert not proxy.alarms()

    assert agent.http("/v1/snapshot").text == "failed to decode response: EOF"
    proxy.expect("consul-tls-byte", "03 05", "verify_outgoing", confidence="certain", injected=False)
    assert "first record does not look like a TLS handshake" in server.log()
    assert agent.http("/v1/kv/a").status == 200


def test_plaintext_agent_and_a_server_that_requires_tls(start, watch, certs):
    proxy = watch(start(Consul(certificate(certs) | {"verify_incoming_rpc": True})).rpc_address)
    assert exchange(proxy.address, YAMUX_PING) == b""
    proxy.expect("plaintext-to-tls", "verify_outgoing", confidence="certain")


def test_scenario_breaks_grpc_connections_alone(watch, consul):
    proxy = watch(consul.rpc_address)
    proxy.add_rules("consul-tls-byte")
    assert exchange(proxy.address, YAMUX_PING).startswith(b"\x00\x02\x00\x02")
    exchange(proxy.address, b"\x01\x00\x80")
    assert not proxy.events("fault")

    assert exchange(proxy.address, GRPC_OPENING) == b""
    proxy.expect("consul-tls-byte", "03 08", "1.9.2", injected=True)
    assert len(proxy.events("fault")) == 1
    wait_until(lambda: "first record does not look like a TLS handshake" in consul.log())


def test_streaming_asked_of_a_server_without_it(watch, consul):
    proxy = watch(consul.rpc_address)
    assert exchange(proxy.address, GRPC_OPENING) == b""
    proxy.expect("consul-streaming-off", "rpc.enable_streaming", confidence="certain")


@pytest.mark.parametrize(("port", "words"), [("rpc_address", "server RPC port"), ("serf_address", "gossip port")])
def test_grpc_client_on_an_internal_port(through, consul, port, words):
    proxy, client = through(getattr(consul, port))
    fails(client.unary, ECHO)
    proxy.expect("consul-rpc-port", words, "8502", confidence="certain", severity="error")


def test_grpc_client_on_the_http_port(through, consul):
    proxy, client = through(consul.address)
    fails(client.unary, ECHO)
    proxy.expect("not-grpc", "Consul's HTTP API", f"port {consul.config['ports']['grpc']} (ports.grpc)")


def test_xds_version_gap(through, consul):
    proxy, client = through(consul.grpc_address)
    fails(client.unary, "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources")
    proxy.expect("failing-calls", "unknown service", "xDS version", severity="warning")


def test_blocking_query_is_no_hang_and_keeps_its_secrets(watch, consul):
    proxy = watch(consul.address, log_calls=True)
    consul.http("/v1/kv/canary-key", "PUT", "canary-value")
    index = consul.http("/v1/kv/canary-key").headers["x-consul-index"]
    answer = net.request(proxy.address, f"/v1/kv/canary-key?index={index}&wait=2s&token=canary-token")
    assert answer.status == 200
    assert net.request(proxy.address, "/v1/kv/absent").status == 404
    proxy.wait_idle()
    call = proxy.events("call")[0]
    assert (call.method, call.detail) == ("/v1/kv", {"blocking": True, "wait_s": 2.0})
    assert not proxy.findings()
    assert "canary" not in proxy.log()


def test_no_leader(start, watch):
    settings = {"bootstrap": False, "bootstrap_expect": 3, "performance": {"rpc_hold_timeout": "100ms"}}
    proxy = watch(start(Consul(settings, wait_for_leader=False)).address)
    assert net.request(proxy.address, "/v1/kv/a").status == 500
    proxy.expect("no-leader", "No cluster leader", "consul operator raft")


def test_native_tls_is_known_by_its_alpn(start, watch, certs):
    """Consul 1.7.3 has no native TLS, so another TLS server stands in; only the hello is looked at."""
    proxy = watch(start(HAProxy(mode="http", bind=f"ssl crt {certs.server.bundle}")).address)
    context = certs.client_context(alpn=["consul/rpc-multi"])
    with context.wrap_socket(net.connect(proxy.address), server_hostname="localhost"):
        proxy.expect("not-inspected", "consul/rpc-multi", "On Consul's RPC port")
