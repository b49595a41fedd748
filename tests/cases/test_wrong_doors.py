"""A client that takes h2scope for a forward proxy, and a probe of a port that serves no gRPC."""

import socket

import pytest

from tests.support import net
from tests.support.etcd import Etcd
from tests.support.etcd_client import STATUS
from tests.support.grpc_client import Client
from tests.support.probing import outcome, probed
from tests.support.watched import ends_tls, fails

ANSWERED_BY_THE_PROXY = pytest.mark.capture_differs("needs a proxy: h2scope itself turns the client away")


@pytest.mark.parametrize("listener", ["plain", pytest.param("ends TLS", marks=ANSWERED_BY_THE_PROXY)])
@pytest.mark.parametrize("upstream", ["etcd", "etcd_tls", "service"])
def test_a_client_with_the_listener_as_its_proxy(request, watch, certs, upstream, listener):
    server = request.getfixturevalue(upstream)
    proxy = watch(server.address, **(ends_tls(certs.server) if listener == "ends TLS" else {}))
    options = [("grpc.enable_http_proxy", 1), ("grpc.http_proxy", f"http://{proxy.address}")]
    with Client(server.address, options=options) as client:
        fails(client.unary, STATUS, timeout=3)
    proxy.expect("not-a-forward-proxy", "CONNECT", "grpc_proxy", "endpoint", severity="error")


@pytest.mark.parametrize("status", [200, 403, 407, 502])
def test_a_forward_proxy_behind_the_listener_is_left_alone(start, watch, status):
    forward = start(socket.create_server(("127.0.0.1", 0)))
    proxy = watch(f"127.0.0.1:{forward.getsockname()[1]}", no_probe=True)
    with socket.create_connection(net.split(proxy.address), 20) as client, forward.accept()[0] as accepted:
        client.sendall(b"CONNECT etcd.test:2379 HTTP/1.1\r\nHost: etcd.test:2379\r\n\r\n")
        accepted.recv(1000)
        accepted.sendall(b"HTTP/1.1 %d Whatever\r\nContent-Length: 0\r\n\r\n" % status)
        client.recv(1000)
    proxy.wait_idle()
    proxy.stop()
    assert "not-a-forward-proxy" not in {finding.kind for finding in proxy.events("finding")}


def test_another_404_is_no_finding(watch, etcd):
    proxy = watch(etcd.address)
    assert net.request(proxy.address, "/CONNECT").status == 404
    proxy.wait_idle()
    assert not proxy.alarms()


@pytest.mark.parametrize("tls", [False, True])
def test_probing_the_port_of_listen_client_http_urls(start, certs, tls):
    url, flags = f"{'https' if tls else 'http'}://{net.free_address()}", [f"--cacert={certs.ca}"] * tls
    member = Etcd(f"--listen-client-http-urls={url}", version="3.5", tls=certs.server if tls else None)
    member.is_ready = lambda: member.ctl("get", "k", check=False).returncode == 0
    start(member)
    report = probed(url, *flags)
    assert outcome(report) == (1, {"etcd-without-grpc"}, [])
    found = report["found"]["etcd-without-grpc"]
    assert "serves no gRPC" in found["summary"] and "--listen-client-http-urls" in found["advice"]
    assert outcome(probed(member.url, *flags)) == (0, set(), [])
