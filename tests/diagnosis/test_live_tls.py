"""TLS and mesh mismatches, with TLS passing through and with the proxy ending it."""

import pytest

from tests.support import net, node
from tests.support.etcd import etcdctl, tls_flags
from tests.support.etcd_client import STATUS
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, Service
from tests.support.hops import HAProxy, Nginx
from tests.support.watched import ends_tls, fails


def call_fails(address, **options):
    with Client(address, **options) as client:
        return fails(client.unary, STATUS, timeout=10)


def etcdctl_fails(address, *flags):
    assert etcdctl(
        address, *flags, "--dial-timeout=500ms", "--command-timeout=500ms", "get", "k", check=False
    ).returncode


def test_plaintext_to_etcds_tls_port(watch, tls_etcd):
    proxy = watch(tls_etcd.address)
    etcdctl_fails(proxy.address)
    proxy.expect("plaintext-to-tls", "expects TLS", "CN=server", "https://", confidence="certain", severity="error")
    assert len(proxy.findings()) == 1
    assert proxy.events("probe")


def test_without_a_probe_the_cause_is_left_open(watch, tls_etcd):
    proxy = watch(tls_etcd.address, no_probe=True)
    call_fails(proxy.address)
    proxy.expect("plaintext-to-tls", "cause is open", "It is Consul's RPC", "h2scope probe", confidence="possible")
    assert not proxy.events("probe")


def test_plaintext_to_nginxs_tls_port(start, watch, certs, server):
    proxy = watch(start(Nginx(server.address, tls=certs.server)).address)
    call_fails(proxy.address)
    proxy.expect("plaintext-to-tls", "status 400", confidence="certain")


def test_plaintext_to_our_own_tls_listener(watch, certs, server):
    proxy = watch(server.address, **ends_tls(certs.server))
    call_fails(proxy.address)
    proxy.expect("plaintext-to-tls", "h2scope's listener", confidence="certain")


@pytest.mark.parametrize("plain", ["plain_etcd", "server"])
def test_tls_to_a_plaintext_port(request, watch, certs, plain):
    proxy = watch(request.getfixturevalue(plain).address)
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("tls-to-plaintext", "speaks plaintext", confidence="certain", severity="error")


def test_tls_ended_and_begun_again_toward_a_plaintext_port(watch, certs, plain_etcd):
    proxy = watch(plain_etcd.address, cacert=certs.ca, **ends_tls(certs.server))
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("tls-to-plaintext", confidence="certain")


def test_proxy_told_to_use_tls_with_a_plaintext_port(watch, certs, plain_etcd):
    proxy = watch(plain_etcd.address, cacert=certs.ca)
    call_fails(proxy.address)
    proxy.expect("proxy-misconfigured", "without https://")


def test_proxy_that_ends_tls_and_forgets_to_begin_it_again(watch, certs, tls_etcd):
    proxy = watch(tls_etcd.address, **ends_tls(certs.server))
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("proxy-misconfigured", "--upstream https://")


def test_double_tls_from_a_sidecar(start, watch, certs, plain_etcd):
    proxy = watch(plain_etcd.address, **ends_tls(certs.server))
    call_fails(start(HAProxy(proxy.address, mode="tcp", server="ssl verify none")).address, ca=certs.ca)
    proxy.expect("double-tls", "encrypted twice")


def test_double_tls_from_the_proxy(watch, certs, tls_etcd):
    proxy = watch(tls_etcd.url, cacert=certs.ca)
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("double-tls", "--listen-cert")


@pytest.mark.parametrize("ending", [False, True], ids=["passthrough", "terminated"])
def test_no_alpn(start, watch, certs, server, ending):
    hop = start(HAProxy(server.address, mode="tcp", bind=f"ssl crt {certs.server.bundle}"))
    proxy = watch(hop.address, **({"cacert": certs.ca, **ends_tls(certs.server)} if ending else {}))
    assert "ALPN" in call_fails(proxy.address, ca=certs.ca).details()
    proxy.expect("alpn-mismatch", "selected: none", "select h2")


@pytest.mark.parametrize("ending", [False, True], ids=["passthrough", "terminated"])
def test_alpn_refused(start, watch, certs, server, ending):
    hop = start(Nginx(server.address, listen="", tls=certs.server))
    proxy = watch(hop.address, **({"cacert": certs.ca, **ends_tls(certs.server)} if ending else {}))
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("alpn-mismatch", "no_application_protocol", confidence="certain")


BAD_CERTIFICATES = {
    "cert-name-mismatch": (lambda certs: certs.other_name, "names: other.test"),
    "cert-expired": (lambda certs: certs.expired, "expired at"),
    "cert-untrusted": (lambda certs: certs.other_ca.server, "issuer OU=Testing CA"),
}


@pytest.mark.parametrize("kind", BAD_CERTIFICATES)
def test_bad_certificate_met_by_the_proxy(start, watch, certs, kind):
    identity, words = BAD_CERTIFICATES[kind]
    proxy = watch(start(Service(tls=identity(certs))).address, cacert=certs.ca)
    call_fails(proxy.address)
    proxy.expect(kind, words, "valid from", "usages:", confidence="certain", severity="error")


@pytest.mark.parametrize("client", ["grpcio", "etcdctl", "grpc-js"])
@pytest.mark.parametrize("kind", BAD_CERTIFICATES)
def test_bad_certificate_met_by_the_client(start, watch, certs, kind, client):
    identity, words = BAD_CERTIFICATES[kind]
    proxy = watch(start(Service(tls=identity(certs))).address)
    if client == "grpcio":
        call_fails(proxy.address, ca=certs.ca)
    elif client == "etcdctl":
        etcdctl_fails(f"https://{proxy.address}", f"--cacert={certs.ca}")
    else:
        address = proxy.address.replace("127.0.0.1", "localhost")
        assert node.call(address, ECHO, b"", "--cacert", certs.ca)["name"] == "UNAVAILABLE"
    proxy.expect(kind, words)


@pytest.mark.parametrize("kind", BAD_CERTIFICATES)
def test_bad_certificate_on_our_own_listener(watch, certs, server, kind):
    identity, words = BAD_CERTIFICATES[kind]
    proxy = watch(server.address, **ends_tls(identity(certs)))
    etcdctl_fails(f"https://{proxy.address}", f"--cacert={certs.ca}")
    proxy.expect(kind, words, "h2scope's listener", beside=["own-cert-expired"] * (kind == "cert-expired"))


def test_client_without_a_certificate(watch, certs, mtls_etcd):
    proxy = watch(mtls_etcd.address)
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("client-cert-rejected", "requires a client certificate", confidence="likely")


def test_proxy_without_a_certificate(watch, certs, mtls_etcd):
    proxy = watch(mtls_etcd.url, cacert=certs.ca)
    call_fails(proxy.address)
    alert = "certificate_required" if mtls_etcd.version else "bad_certificate"
    proxy.expect("client-cert-rejected", "was given none", alert, confidence="certain")


def test_proxy_with_a_certificate_from_another_ca(watch, certs, mtls_etcd):
    foreign = certs.other_ca.client
    proxy = watch(mtls_etcd.url, cacert=certs.ca, cert=foreign.cert, key=foreign.key, lend_identity=True)
    call_fails(proxy.address)
    proxy.expect("client-cert-rejected", "refused h2scope's client certificate", "CN=client")


def test_our_listener_requires_a_certificate(watch, certs, server):
    proxy = watch(server.address, **ends_tls(certs.server), listen_cacert=certs.ca)
    call_fails(proxy.address, ca=certs.ca)
    proxy.expect("client-cert-rejected", "--listen-cacert", confidence="certain")


@pytest.mark.parametrize(("option", "backend"), [("send-proxy", "plain_etcd"), ("send-proxy-v2", "server")])
def test_unexpected_proxy_header(request, start, watch, option, backend):
    proxy = watch(request.getfixturevalue(backend).address)
    call_fails(start(HAProxy(proxy.address, mode="tcp", server=option)).address)
    proxy.expect("proxy-protocol", "does not expect one", "send-proxy")


def test_missing_proxy_header(start, watch, server):
    proxy = watch(start(Nginx(server.address, listen="http2 proxy_protocol")).address)
    with Client(proxy.address) as client:
        fails(client.unary, ECHO, timeout=0.5)
    proxy.expect("proxy-protocol", "requires a PROXY protocol header", confidence="certain")


def test_working_tls_is_said_to_be_unseen_once(watch, mtls_etcd, certs):
    proxy = watch(mtls_etcd.address)
    for _ in range(3):
        etcdctl(f"https://{proxy.address}", *tls_flags(certs.client), "put", "k", "v")
        assert net.request(proxy.address, "/health", tls=certs.client_context(certs.client)).status == 200
    proxy.wait_idle()
    assert [(event.kind, event.severity) for event in proxy.events("finding")] == [("not-inspected", "info")]
