"""`h2scope probe` against real servers."""

import contextlib
import json
import pty
import socket
import subprocess

import pytest

from tests.support import net, programs
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.consul import Consul
from tests.support.etcd import Etcd, tls_flags
from tests.support.etcd_client import EtcdClient
from tests.support.grpc_service import Service
from tests.support.hops import HAProxy, Nghttpx, Nginx

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as server:
        yield server


@pytest.fixture(scope="module")
def etcd_mtls(certs):
    with Etcd(tls=certs.server, mutual=True) as server:
        yield server


@pytest.fixture(scope="module")
def consul():
    with Consul() as server:
        yield server


def probe(*args, kinds=(), status=None):
    done = h2scope("probe", "--json", "--timeout=10s", *args)
    report = json.loads(done.stdout)
    assert [finding["kind"] for finding in report["findings"]] == list(kinds), report
    assert done.returncode == (int(bool(kinds)) if status is None else status)
    failed = [step for step in (*report["steps"], *report["members"]) if not step["ok"]]
    assert not failed or any(finding["severity"] != "info" for finding in report["findings"]), report
    assert all(bool(own.get("candidates")) == (own["confidence"] == "possible") for own in report["findings"]), report
    return report


def steps(report):
    return {step["step"]: step["ok"] for step in report["steps"]}


def test_healthy_etcd_passes_every_step_and_is_not_written_to(etcd):
    revision = etcd.status()["header"]["revision"]
    report = probe(etcd.address)
    names = ["dns", "tcp", "http2", "ping", "grpc", "status", "health", "members", "leader-read", "read"]
    names += ["alarms", "disk", "space", "descriptors", "proposals"]
    assert steps(report) == dict.fromkeys(names, True)
    assert report["identity"] == f"an etcd {etcd.status()['version']} client port"
    assert etcd.status()["header"]["revision"] == revision


@pytest.mark.parametrize(("alarms", "cause"), [([1], "nospace"), ([2], "corrupt"), ([1, 2], "corrupt")])
def test_an_alarm_is_an_error_until_it_is_disarmed(start, alarms, cause):
    alarmed = start(Etcd())
    member, client = alarmed.status()["header"]["member_id"], start(EtcdClient(alarmed.address))
    for alarm in alarms:
        client.call("/etcdserverpb.Maintenance/Alarm", {1: 1, 2: member, 3: alarm})
    (finding,) = probe(alarmed.address, "--cluster", kinds=["etcd-alarm"])["findings"]
    assert finding["cause"] == f"etcd-alarm-{cause}" and cause.upper() in finding["advice"]
    alarmed.ctl("alarm", "disarm")
    probe(alarmed.address)


def test_text_for_people(etcd):
    done = h2scope("probe", f"https://{etcd.address}")
    assert done.returncode == 1
    assert "  FAIL  tls " in done.stdout
    assert f"To connect: http://{etcd.address}" in done.stdout
    assert "tls-to-plaintext" in done.stdout
    assert "\x1b" not in done.stdout


def test_peer_port(etcd):
    report = probe(etcd.peer_address)
    assert report["identity"].endswith("peer port")
    assert "--listen-client-urls" in report["connect"]


def test_mutual_tls(etcd_mtls, certs):
    report = probe(etcd_mtls.url, *tls_flags(certs.client))
    assert all(steps(report)[name] for name in ("tls", "certificate", "alpn", "read"))


def test_tls_port_without_options_says_how_to_connect(etcd_mtls):
    report = probe(etcd_mtls.address, kinds=["plaintext-to-tls"])
    assert "with a client certificate" in report["connect"]
    assert "localhost, 127.0.0.1" in report["connect"]


def test_each_tls_fault(etcd_mtls, certs):
    probe(etcd_mtls.url, f"--cacert={certs.ca}", kinds=["client-cert-rejected"])
    probe(etcd_mtls.url, f"--cacert={certs.other_ca.ca}", kinds=["cert-untrusted"])
    probe(etcd_mtls.url, *tls_flags(certs.client), "--server-name=other.test", kinds=["cert-name-mismatch"])


def test_no_call_is_made_over_a_certificate_that_failed(start, certs):
    report = probe(start(Service(tls=certs.expired)).address, f"--cacert={certs.ca}", kinds=["cert-expired"])
    assert list(steps(report)) == ["dns", "tcp", "tls", "certificate", "alpn"]


@pytest.mark.parametrize(
    ("port", "identity", "kinds"),
    [
        ("address", "Consul's HTTP API", ["not-grpc"]),
        ("grpc_address", "Consul's gRPC port (xDS)", []),
        ("rpc_address", "Consul's server RPC port", ["consul-rpc-port"]),
        ("serf_address", "a gossip port (memberlist), such as Consul's", ["consul-rpc-port"]),
    ],
)
def test_consuls_ports_are_named_and_no_error(consul, port, identity, kinds):
    assert probe(getattr(consul, port), kinds=kinds, status=0)["identity"] == identity


@pytest.mark.parametrize(("hop", "name"), [(Nginx, "nginx"), (HAProxy, "HAProxy"), (Nghttpx, "nghttpx")])
def test_known_proxies(start, etcd, hop, name):
    assert probe(start(hop(etcd.address)).address)["identity"].endswith(f"client port, behind {name}")


def test_other_grpc_server_on_a_unix_socket(start, tmp_path):
    assert probe(start(Service(address=f"unix:{tmp_path}/s")).address)["identity"] == "a gRPC server"


def test_nothing_there():
    assert steps(probe(net.free_address(), kinds=["upstream-down"])) == {"dns": True, "tcp": False}


def test_proxy_with_a_dead_backend(start):
    assert probe(start(Nginx(net.free_address())).address, kinds=["upstream-down"])["identity"] == "nginx"


def test_balancer_that_hangs_up_late_is_not_frozen(start):
    hop = start(HAProxy(net.free_address(), mode="tcp", settings="retries 1"))
    probe(hop.address, "--timeout=700ms", kinds=["upstream-down"])


def test_silent_port_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        probe(f"127.0.0.1:{silent.getsockname()[1]}", "--timeout=200ms", kinds=["upstream-frozen"])


def test_learned_addresses_are_dialled_only_with_cluster(start):
    with socket.create_server(("127.0.0.1", 0)) as advertised:
        advertised.setblocking(False)
        etcd = start(Etcd(f"--advertise-client-urls=http://127.0.0.1:{advertised.getsockname()[1]}"))
        assert probe(etcd.address)["members"] == []
        with pytest.raises(BlockingIOError):
            advertised.accept()
        done = h2scope("probe", etcd.address, "--cluster", "--json", "--timeout=500ms")
        assert [member["name"] for member in json.loads(done.stdout)["members"]] == ["m0"]
        advertised.accept()[0].close()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["localhost"], "does not end in a port"),
        (["127.0.0.1:1", "--cacert=absent.pem"], "cannot read --cacert"),
        (["127.0.0.1:1", "--cert=client.pem"], "go together"),
        (["127.0.0.1:1", "--timeout=5"], "has no unit"),
    ],
)
def test_bad_input_gets_one_line(args, words):
    done = h2scope("probe", *args)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert words in done.stderr


def test_consul_names_its_own_grpc_port(consul):
    (finding,) = probe(consul.address, kinds=["not-grpc"], status=0)["findings"]
    assert f"port {consul.config['ports']['grpc']} (ports.grpc)" in finding["advice"]


def test_etcd_behind_a_proxy_that_speaks_only_http1(start, etcd):
    hop = start(Nginx(location=f"proxy_pass {etcd.url};", listen=""))
    assert probe(hop.address, kinds=["not-grpc"], status=0)["findings"][0]["cause"] == "etcd-without-grpc"


@pytest.mark.parametrize(("term", "coloured"), [("xterm", True), ("dumb", False)])
def test_a_terminal_gets_candidates_and_colour_unless_it_is_dumb(start, term, coloured):
    hop, (ours, its) = start(Nginx(location="return 444;")), pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        env = programs.environment({"TERM": term, "NO_COLOR": ""})
        with open(its, "wb") as terminal:
            subprocess.run([EXECUTABLE, "probe", hop.address], stdout=terminal, env=env, timeout=60)
        text = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while more := screen.read(4096):
                text += more
    assert b"Candidate: " in text and (b"\x1b[" in text) == coloured
