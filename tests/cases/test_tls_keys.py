"""Real programs' TLS in real captures, opened with their key logs."""

import stat
from dataclasses import replace

import pytest

from h2scope.api import Proxy
from tests.support import node, programs, recordings
from tests.support.capture import Capture
from tests.support.cli import h2scope
from tests.support.etcd import Etcd, etcdctl, tls_flags
from tests.support.pcap import pcap, segments
from tests.support.sniffing import RunningSniff
from tests.support.tls_capture import Explained, contexts, encrypted
from tests.support.waiting import wait_until

PUT = "/etcdserverpb.KV/Put"


@pytest.fixture
def keylog(tmp_path):
    return tmp_path / "keys.log"


def methods(explained):
    return [(call.method, call.status) for call in explained.of("call")]


def test_tshark_and_explain_read_both_legs_of_the_proxy(etcd_mtls, run_proxy, certs, keylog, tmp_path):
    own = ["--listen-cert", certs.server.cert, "--listen-key", certs.server.key, "--listen-cacert", certs.ca]
    proxy = run_proxy("--upstream", etcd_mtls.url, *tls_flags(certs.client), *own, "--keylog", keylog)
    with Capture(tmp_path / "both.pcapng", proxy.address, etcd_mtls.address) as capture:
        etcdctl(f"https://{proxy.address}", *tls_flags(certs.issue(common_name="writer")), "put", "k", "hunter2")
    proxy.stop()
    assert stat.S_IMODE(keylog.stat().st_mode) == 0o600 and "warning: the TLS secrets" in proxy.log()
    decode = [f"-dtcp.port=={port},tls" for port in capture.ports]
    fields = ["-Yhttp2.headers.path", "-Tfields", "-ehttp2.headers.path"]
    seen = programs.run("tshark", "-nr", capture.path, f"-otls.keylog_file:{keylog}", *decode, *fields)
    assert seen.stdout.split() == [PUT, PUT]
    told = h2scope("explain", capture.path, "--keylog", keylog, check=True).stdout
    assert "CN=writer" in told and PUT in told and "hunter2" not in told and "not inspected" not in told
    programs.run("editcap", "--inject-secrets", f"tls,{keylog}", capture.path, embedded := tmp_path / "embedded")
    assert methods(Explained(embedded)) == [(PUT, "OK")] * 2


@pytest.mark.parametrize(
    ("flags", "version"), [((), "TLSv1.3"), (("--tls-max-v1.2",), "TLSv1.2")], ids=["TLS 1.3", "TLS 1.2"]
)
def test_nodes_key_log_opens_its_calls_to_etcd(start, certs, keylog, tmp_path, flags, version):
    etcd, client = start(Etcd(tls=certs.server)), node.caller("", PUT)
    host = etcd.address.replace("127.0.0.1", "localhost")
    client.command[1:] = [*flags, f"--tls-keylog={keylog}", client.command[1], "--host", host, "--method", PUT]
    client.command += ["--hex", "0a016b", "--count", 3, "--cacert", certs.ca]
    with Capture(tmp_path / "node.pcapng", etcd.address) as capture:
        assert start(client).wait() == 0
    opened = Explained(capture.path, keylog)
    assert methods(opened) == [(PUT, "OK")] * 3 and opened.of("connection_close")[-1].tls.version == version


def test_the_proxys_key_log_opens_tls_12_too(etcd_tls, start, certs, keylog, tmp_path):
    own = {"listen_cert": certs.server.cert, "listen_key": certs.server.key}
    proxy = start(Proxy(etcd_tls.url, cacert=certs.ca, keylog=keylog, **own))
    client = node.caller(f"localhost:{proxy.port}", PUT, "--hex", "0a016b", "--cacert", certs.ca)
    client.command.insert(1, "--tls-max-v1.2")
    with Capture(tmp_path / "both.pcapng", proxy.address, etcd_tls.address) as capture:
        assert start(client).wait() == 0
        proxy.stop()
    opened = Explained(capture.path, keylog)
    assert methods(opened) == [(PUT, "OK")] * 2
    assert {close.tls.version for close in opened.of("connection_close")} == {"TLSv1.2", "TLSv1.3"}


def test_a_connection_to_etcd_that_began_earlier_is_opened(etcd_tls, start, certs, keylog, tmp_path):
    proxy = start(Proxy(etcd_tls.url, cacert=certs.ca, keylog=keylog, log_calls=True))
    client = start(node.caller(proxy.address, PUT, "--hex", "0a016b", "--count", 1_000_000))

    def more_calls():
        before = len(client.events("status"))
        wait_until(lambda: len(client.events("status")) > before + 20)

    more_calls()
    with Capture(tmp_path / "late.pcapng", etcd_tls.address) as capture:
        more_calls()
        client.kill()
    opened = Explained(capture.path, keylog)
    assert opened.of("connection_open")[0].joined_late and [call[2] for call in opened.calls].count(PUT) > 10


def test_sniff_waits_for_a_secret_and_names_one_that_never_comes(start, certs, keylog, tmp_path):
    steps = recordings.load("mesh/defect-front").connections()[6]
    known = encrypted(steps, *contexts(certs, later := tmp_path / "later"))
    unknown = encrypted([replace(step, conn=7) for step in steps], *contexts(certs, tmp_path / "never"))
    at_once = [replace(step, time=1) for step in known + unknown]
    keylog.touch()
    sniff = start(RunningSniff("--keylog", keylog))
    sniff.write(pcap(segments(at_once)))
    sniff.wait_for("connection_open", conn=2)
    keylog.write_bytes(later.read_bytes())
    assert sniff.wait_for("rst_stream", conn=1)["code"] == "STREAM_CLOSED"
    assert "its TLS key is missing" in sniff.wait_for("inspection_lost", conn=2)["reason"]
    assert sniff.events("inspection_lost", conn=1) == []
