"""A rejected certificate is shown, and h2scope checks the dates of its own."""

import contextlib
import datetime
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from h2scope.api import describe
from h2scope.config.tls import read_certificate, server_context
from h2scope.relay.tls_session import TlsSession
from tests.support import net
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, Service
from tests.support.hops import HAProxy
from tests.support.waiting import wait_until
from tests.support.watched import ends_tls, fails, text_of

VERSIONS = pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])


def early(certs):
    return certs.issue(common_name="early", not_before=datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1))


BAD = {"expired": lambda certs: certs.expired, "early": early, "foreign": lambda certs: certs.other_ca.client}


def facts_of(identity):
    own = read_certificate(identity.cert, "")
    return f"subject {own.subject}", f"issuer {own.issuer}", own.not_before, own.not_after


def is_served(address, certs, identity, version):
    context = certs.client_context(identity, ["h2"])
    context.maximum_version = version
    with contextlib.suppress(OSError), socket.create_connection(net.split(address), 20) as plain:  # noqa: SIM117
        with context.wrap_socket(plain, server_hostname="localhost") as tls:
            tls.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
            return bool(tls.recv(100))
    return False


@VERSIONS
@pytest.mark.parametrize("flaw", BAD)
def test_our_listener_shows_the_certificate_that_it_rejects(watch, certs, server, flaw, version):
    proxy, identity = watch(server.address, **ends_tls(certs.server), listen_cacert=certs.ca), BAD[flaw](certs)
    assert is_served(proxy.address, certs, certs.client, version)
    assert not is_served(proxy.address, certs, identity, version)
    proxy.expect("client-cert-rejected", *facts_of(identity), cause="rejected-by-listener", confidence="certain")
    [closed] = [event for event in proxy.events("connection_close") if not event.routine]
    assert (closed.client_bytes, closed.tls.negotiated) == (0, False)
    assert closed.tls.certificate.subject in describe(closed)


@VERSIONS
def test_clients_that_shake_hands_together_are_not_mixed_up(watch, certs, server, version):
    proxy = watch(server.address, **ends_tls(certs.server), listen_cacert=certs.ca)
    identities = [certs.client, certs.expired, certs.other_ca.server, None] * 5
    with ThreadPoolExecutor(20) as pool:
        served = list(pool.map(lambda identity: is_served(proxy.address, certs, identity, version), identities))
    assert served == [True, False, False, False] * 5
    proxy.wait_idle()
    legs = [event.tls for event in proxy.events("connection_close")]
    assert {(leg.verify_code, leg.certificate and leg.certificate.subject.split(",")[0]) for leg in legs} == {
        (None, "CN=client"), (10, "CN=expired"), (20, "CN=server"), (None, None)
    }  # fmt: skip


def test_nothing_is_overheard_between_the_steps_of_a_handshake(certs):
    context = server_context(certs.server.cert, certs.server.key, certs.ca)
    ours, theirs = TlsSession(context, None), TlsSession(certs.client_context(certs.client), "localhost")
    for one, other in [(theirs, ours), (ours, theirs)] * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            one.shake_hands()
        other.incoming.write(one.outgoing.read())
        assert context._msg_callback is None
    heard = []
    context._msg_callback = lambda *message: heard.append(message)
    assert ours.decrypt(theirs.encrypt(b"hello")) == b"hello"
    assert (heard, ours.shown) == ([], b"")


@pytest.mark.parametrize("flaw", BAD)
def test_a_client_certificate_that_passes_through_under_tls_1_2(start, watch, certs, server, flaw):
    bind = f"ssl crt {certs.server.bundle} ca-file {certs.ca} verify required alpn h2"
    proxy, identity = watch(start(HAProxy(server.address, mode="tcp", bind=bind)).address), BAD[flaw](certs)
    assert is_served(proxy.address, certs, certs.client, ssl.TLSVersion.TLSv1_2)
    proxy.wait_idle()
    assert not proxy.alarms()
    assert not is_served(proxy.address, certs, identity, ssl.TLSVersion.TLSv1_2)
    found = proxy.expect("client-cert-rejected", *facts_of(identity))
    assert ("which" in found.summary) == (flaw != "foreign") and "lack of one" not in text_of(found)


@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
def test_an_openssl_server_that_wants_our_certificate_is_named(start, through, certs, server, version):
    bind = f"ssl crt {certs.server.bundle} ca-file {certs.ca} verify required alpn h2 ssl-max-ver {version}"
    strict = start(HAProxy(server.address, mode="tcp", bind=bind))
    proxy, client = through(strict.address, cacert=certs.ca, no_probe=True)
    fails(client.unary, ECHO, timeout=10)
    proxy.expect("client-cert-rejected", cause="own-cert-missing")
    assert "CN=server" in proxy.wait_for("connection_close").upstream_tls.certificate.subject


def test_the_same_alert_for_want_of_a_shared_cipher_is_not_taken_for_that(start, through, certs, server):
    bind = f"ssl crt {certs.server.bundle} alpn h2 ssl-max-ver TLSv1.2 ciphers ECDHE-ECDSA-AES128-CCM"
    odd = start(HAProxy(server.address, mode="tcp", bind=bind))
    proxy, client = through(odd.address, cacert=certs.ca, no_probe=True)
    fails(client.unary, ECHO, timeout=10)
    proxy.expect("tls-handshake-failed", "handshake_failure")


@pytest.mark.parametrize("flaw", BAD)
def test_a_server_s_certificate_is_shown_without_a_probe(start, through, certs, flaw):
    identity = BAD[flaw](certs)
    proxy, client = through(start(Service(tls=identity)).address, cacert=certs.ca, no_probe=True)
    fails(client.unary, ECHO, timeout=10)
    proxy.expect("cert-untrusted" if flaw == "foreign" else "cert-expired", *facts_of(identity), confidence="certain")


@pytest.mark.parametrize(("flaw", "words"), [("expired", "expired at"), ("early", "is not valid until")])
def test_our_own_certificates_are_checked_at_start(watch, certs, server, flaw, words):
    own = BAD[flaw](certs)
    proxy = watch(server.address, **ends_tls(own), listen_cacert=certs.ca, cert=own.cert, key=own.key)
    for option in ("--listen-cert", "--cert"):
        proxy.expect("own-cert-expired", f"in {option} {words}", *facts_of(own), severity="warning", count=1)


def test_our_own_certificate_is_checked_on_reload(watch, certs, server, tmp_path):
    def install(identity):
        shutil.copy(identity.bundle, tmp_path / "own.pem")

    install(certs.server)
    proxy = watch(server.address, listen_cert=tmp_path / "own.pem", listen_key=tmp_path / "own.pem")
    install(certs.client)
    wait_until(lambda: proxy.events("certificates"))
    assert not proxy.alarms()
    install(certs.expired)
    proxy.expect("own-cert-expired", "CN=expired", state="open")
    install(certs.server)
    proxy.expect("own-cert-expired", state="resolved")
    with Client(proxy.address, ca=certs.ca) as client:
        assert client.channel.unary_unary(ECHO)(b"hello", timeout=20) == b"hello"
