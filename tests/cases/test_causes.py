"""Failures whose cause lies in the request, in what still works, or in h2scope's own rules."""

import contextlib
import resource
import ssl
import subprocess
import sys

import grpc
import pytest

from tests.support import node, programs, raw, scripted
from tests.support.cli import h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import RANGE, EtcdClient
from tests.support.grpc_service import ECHO
from tests.support.hops import Nginx
from tests.support.waiting import wait_until
from tests.support.watched import text_of


def test_a_connection_header_to_etcd(start, watch):
    proxy = watch(start(Etcd(version="3.5")).address)
    with raw.dial(proxy.address) as sock:
        sock.sendall(scripted.opening(scripted.request(RANGE, connection="keep-alive")))
        finding = proxy.expect("protocol-violation", "`connection`", "Stop sending", cause="forbidden-header")
    assert "pgrade" not in finding.advice


def test_leaked_channels_use_up_etcds_descriptors(start, watch, etcd):
    resource.prlimit(etcd.pid, resource.RLIMIT_NOFILE, (100, 100))
    proxy = watch(etcd.address)
    old = start(EtcdClient(proxy.address))
    old.put("a", "1")

    def leak_until_it_is_named():
        with contextlib.suppress(grpc.RpcError):
            start(EtcdClient(proxy.address)).get("a", timeout=1)
        assert old.get("a") == b"1"
        return [found for found in proxy.findings() if found.kind == "connection-limit"]

    wait_until(leak_until_it_is_named, 60)
    proxy.expect("connection-limit", "idle connections", "descriptors", "ulimit -n", confidence="likely")


def test_a_client_that_an_http_proxy_diverts(run_proxy, service, tmp_path):
    with raw.RawServer() as web_proxy:
        variable = {"http_proxy": f"http://me:s3cret@{web_proxy.address}"}
        proxy = run_proxy("--upstream", service.address, "--log", tmp_path / "log", env=variable)
        script = f"import grpc; grpc.insecure_channel('{proxy.address}').unary_unary('{ECHO}')(b'', timeout=1)"
        done = subprocess.run([sys.executable, "-c", script], env=programs.environment(variable), capture_output=True)
        assert done.returncode
        assert web_proxy.accept().recv(7) == b"CONNECT"
    proxy.stop()
    told = " ".join(h2scope("explain", tmp_path / "log").stdout.split())
    assert "No client has connected" in told
    assert "http_proxy is set" in told
    assert "No incident" not in told
    assert "s3cret" not in told + (tmp_path / "log").read_text()


def test_a_lease_that_dies_of_a_rules_ok(start, watch, etcd):
    rule = {
        "match": {"method": "*/LeaseKeepAlive"},
        "at": {"age": "300ms"},
        "times": 1,
        "do": {"status": {"code": "OK"}},
    }
    proxy = watch(etcd.address, rules=[rule])
    client, direct = start(EtcdClient(proxy.address)), start(EtcdClient(etcd.address))
    lease = client.grant(2)
    with client.keep_alive() as stream:
        stream.renew(lease)
        wait_until(lambda: direct.time_to_live(lease) < 0)
    with client.keep_alive() as stream:
        assert stream.renew(lease) == 0
    finding = proxy.expect("lease-lost", beside=["lease-at-risk"], injected=True, severity="error")
    assert "closed by the client" not in text_of(finding)


@pytest.mark.parametrize(
    "rule",
    [
        {"at": {"age": "1s"}, "do": {"rst_stream": {"code": "NO_ERROR"}}},
        {"at": {"age": "1s"}, "do": {"goaway": {"close_after": "100ms"}}},
    ],
    ids=["timeout", "goaway"],
)
def test_a_rule_that_makes_etcd3_send_goaway_is_not_a_mesh_defect(start, watch, etcd, rule):
    proxy = watch(etcd.address, rules=[rule])
    start(node.election(proxy.address))
    wait_until(lambda: len(proxy.events("fault")) >= 4 and proxy.findings())
    findings = proxy.events("finding")
    assert "goaway-dropped-streams" not in {finding.kind for finding in findings}
    assert all(finding.injected for finding in findings if finding.severity != "info")
    assert "linkerd" not in proxy.log().lower()


@pytest.mark.parametrize(
    ("server", "cause", "words"),
    [
        ("ssl_protocols TLSv1.3;", "tls-version-mismatch", "it speaks TLSv1.3"),
        pytest.param(
            *("ssl_protocols TLSv1.2; ssl_ciphers CHACHA20;", "no-shared-cipher", "none of the client's cipher suites"),
            marks=pytest.mark.capture_differs("needs a probe: the alert is only `handshake failure`"),
        ),
        ("ssl_reject_handshake on;", "server-name-unknown", "asked for the name localhost"),
    ],
)
def test_a_tls_offer_that_the_port_refuses(start, watch, service, certs, server, cause, words):
    proxy = watch(start(Nginx(service.address, tls=certs.server, server=server)).address)
    context = ssl.create_default_context(cafile=certs.ca)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM")
    with raw.dial(proxy.address) as sock, pytest.raises(ssl.SSLError):
        context.wrap_socket(sock, server_hostname="localhost")
    assert proxy.expect("tls-handshake-failed", words, cause=cause).confidence != "possible"
