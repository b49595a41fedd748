"""Real hops and a real etcd, between two proxies and under a real capture."""

import json
import signal
import socket
from collections import Counter

import grpc
import pytest

from h2scope.wire import frames
from tests.support import net, programs
from tests.support.capture import Capture
from tests.support.cli import h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import RANGE, WATCH, EtcdClient
from tests.support.hops import HAProxy, Nghttpx, Nginx
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

HOPS = {
    "nginx": lambda upstream: Nginx(upstream, location="grpc_read_timeout 1s;"),
    "haproxy": lambda upstream: HAProxy(upstream, settings="timeout server 1s"),
    "nghttpx": lambda upstream: Nghttpx(upstream, "--stream-read-timeout=1s"),
}


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as member:
        yield member


def explain(*paths):
    done = h2scope("explain", "--json", *paths)
    account = json.loads(done.stdout)
    assert done.returncode == any(finding["severity"] == "error" for finding in account["findings"])
    return account


def hop_faults(account):
    return [finding for finding in account["findings"] if finding["kind"] == "hop-fault"]


def makers(account):
    return {origin["made_by"] for line in account["timeline"] for origin in line["origins"]}


def lose_a_watch(address, then=lambda: None):
    with EtcdClient(address) as client:
        for size in range(1, 6):
            client.get("k" * size, wait_for_ready=True, timeout=30)
        with client.watch("quiet") as watch, pytest.raises(grpc.RpcError):
            then()
            watch.response()


@pytest.fixture
def chain(etcd, start, run_proxy, tmp_path):
    """Client, h2scope, a hop, h2scope, etcd. Runs a scenario, and gives the account of the two logs."""

    def run(hop, scenario, *flags, upstream=etcd.address):
        logs = {name: tmp_path / f"{name}.log" for name in ("front", "back")}
        back = run_proxy("--upstream", upstream, "--name=back", "--log", logs["back"], "--faults=api", *flags)
        front = run_proxy(
            "--upstream", start(hop(back.address)).address, "--name=front", "--log", logs["front"], *flags
        )
        scenario(front, back)
        front.stop()
        back.stop()
        return explain(logs["back"], logs["front"])

    return run


def quiet_watch(front, back):
    lose_a_watch(front.address)
    back.wait_for("call", method=WATCH)


@pytest.mark.parametrize("hop", HOPS)
def test_a_hops_timeout_is_blamed_on_the_hop(chain, hop):
    account = chain(HOPS[hop], quiet_watch)
    (fault,) = hop_faults(account)
    assert (fault["severity"], fault["confidence"], fault["count"]) == ("error", "likely", 1)
    assert "between front and back" in fault["summary"] and WATCH in fault["summary"]
    assert "--log-calls" in fault["advice"]
    assert makers(account) == {"hop"}
    assert [line["count"] for line in account["timeline"] if line["origins"]] == [1]


def test_log_calls_settles_it(chain):
    (fault,) = hop_faults(chain(HOPS["nginx"], quiet_watch, "--log-calls"))
    assert fault["confidence"] == "certain"


@pytest.mark.parametrize("flags", [(), ("--log-calls",)])
@pytest.mark.parametrize(
    "fault",
    [{"rst_stream": {"code": "STREAM_CLOSED"}}, {"goaway": {"code": "ENHANCE_YOUR_CALM", "close_after": "100ms"}}],
    ids=["reset", "goaway"],
)
def test_a_fault_behind_the_second_proxy_is_not(chain, fault, flags):
    def scenario(front, back):
        rule = {"name": "behind", "match": {"method": WATCH}, "at": "now", "do": fault}
        lose_a_watch(front.address, lambda: back.arm(rule))

    account = chain(Nginx, scenario, *flags)
    assert (hop_faults(account), makers(account)) == ([], {"back"})


def test_a_dead_server_behind_the_second_proxy_is_not(chain):
    def scenario(front, back):
        with EtcdClient(front.address) as client, pytest.raises(grpc.RpcError, match="502"):
            client.unary(RANGE)

    account = chain(Nginx, scenario, upstream=net.free_address())
    assert (hop_faults(account), makers(account)) == ([], {"back"})


def ours(account):
    """The resets and GOAWAYs, as (sender's port, stream or last stream, code)."""
    ports, found = {}, Counter()
    for event in account["events"]:
        if event["event"] == "connection_open":
            ports[event["conn"]] = {side: net.split(event[side])[1] for side in ("client", "upstream")}
        elif event["event"] in ("rst_stream", "goaway"):
            stream = event["stream" if event["event"] == "rst_stream" else "last_stream"]
            found[event["event"], ports[event["conn"]][event["from"]], stream, event["code_value"]] += 1
    return found


def tsharks(capture):
    names = ["type", "streamid", "rst_stream.error", "goaway.last_stream_id", "goaway.error"]
    found = Counter()
    for port, *columns in capture.fields("http2.type in {3,7}", "tcp.srcport", *(f"http2.{name}" for name in names)):
        kinds, streams, resets, last_streams, goaways = ([int(n) for n in c.split(",") if n] for c in columns)
        reset_streams = [stream for kind, stream in zip(kinds, streams, strict=True) if kind == frames.RST_STREAM]
        found.update(("rst_stream", int(port), *pair) for pair in zip(reset_streams, resets, strict=True))
        found.update(("goaway", int(port), *pair) for pair in zip(last_streams, goaways, strict=True))
    return found


def send_a_large_header(address):
    with EtcdClient(address) as client, pytest.raises(grpc.RpcError):
        client.get("k", metadata=[("large", "~" * 20_000)], timeout=30)


@pytest.mark.parametrize(
    ("hop", "options"),
    [("nginx", {}), ("haproxy", {"flags": ("-P",)}), ("nghttpx", {"interface": "any"})],
    ids=["nginx-pcapng", "haproxy-pcap", "nghttpx-any"],
)
def test_a_capture_of_both_sides_equals_tshark_and_blames_the_hop(etcd, start, tmp_path, hop, options):
    address = start(HOPS[hop](etcd.address)).address
    with Capture(tmp_path / "capture", address, etcd.address, **options) as capture:
        lose_a_watch(address)
        if hop != "nghttpx":
            send_a_large_header(address)
    account = explain(capture.path)
    assert ours(account) == tsharks(capture)
    assert {kind for kind, *_ in ours(account)} >= ({"rst_stream"} if hop == "nghttpx" else {"rst_stream", "goaway"})
    assert any(WATCH in fault["summary"] and fault["severity"] == "error" for fault in hop_faults(account))


def test_a_capture_of_a_reload_equals_tshark(etcd, start, tmp_path):
    nginx = start(Nginx(etcd.address, master=True))
    with Capture(tmp_path / "capture", nginx.address) as capture, EtcdClient(nginx.address) as client:
        with client.watch("quiet"):
            nginx.signal(signal.SIGHUP)
            wait_until(lambda: "gracefully shutting down" in nginx.log())
            client.get("k", wait_for_ready=True, timeout=30)
        wait_until(lambda: "exited with code 0" in nginx.log())
    account = explain(capture.path)
    assert ours(account) == tsharks(capture)
    assert {(kind, code) for kind, _, _, code in ours(account)} >= {("goaway", 0), ("rst_stream", 8)}
    assert {finding["severity"] for finding in account["findings"]} <= {"info"}


def test_a_capture_names_a_tls_mismatch_and_what_tls_hides(etcd, etcd_tls, certs, tmp_path):
    with Capture(tmp_path / "capture", etcd.address, etcd_tls.address) as capture:
        etcd_tls.ctl("get", "k")
        with EtcdClient(etcd.address, ca=certs.server.ca) as client, pytest.raises(grpc.RpcError):
            client.get("k", timeout=30)
    account = explain(capture.path)
    alarms = [finding for finding in account["findings"] if finding["severity"] != "info"]
    assert [(finding["kind"], finding["listener"]) for finding in alarms] == [("tls-to-plaintext", etcd.address)]
    assert any("used TLS" in note for note in account["notes"])


def test_no_output_of_a_capture_holds_a_secret(etcd, tmp_path):
    with Capture(tmp_path / "capture", etcd.address) as capture, EtcdClient(etcd.address) as client:
        client.put("named-key", "canary-value", metadata=[("cookie", "canary-cookie")])
        client.get("named-key")
        client.watch("named-key").cancel()
        # A read from the future, because 3.5 ignores a token while authentication is off.
        with pytest.raises(grpc.RpcError, match=r"invalid auth token|future revision"):
            client.call(RANGE, {1: b"named-key", 4: 1000}, metadata=[("authorization", "canary-token")])
        etcd.get("/health?token=canary-query")
    report = tmp_path / "report.html"
    output = h2scope("explain", "--json", "--log-calls", "--html", report, capture.path).stdout + report.read_text()
    assert "KV/Put" in output and "canary" not in output and "named-key" not in output
    with_keys = h2scope("explain", "--json", "--log-calls", "--log-keys", capture.path).stdout
    assert "named-key" in with_keys and "canary" not in with_keys


def test_a_capture_of_etcd_over_ipv6_equals_tshark(start, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    etcd = start(Etcd(address=f"[::1]:{net.free_port()}"))
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with Capture(tmp_path / "capture", etcd.address) as capture, EtcdClient(etcd.address, options=pings) as client:
        with client.watch("cancelled"):
            pass
        with client.watch("quiet") as watch, pytest.raises(grpc.RpcError):
            watch.response()
    account = explain(capture.path)
    assert ours(account) == tsharks(capture)
    assert {(kind, code) for kind, _, _, code in ours(account)} >= {("goaway", 11), ("rst_stream", 8)}
    assert [finding["kind"] for finding in account["findings"] if finding["severity"] != "info"] == ["too-many-pings"]

    # What Wireshark's own tools make of the file: other formats, and a snap length.
    for form in ("nsecpcap", "modpcap"):
        programs.run("editcap", "-F", form, capture.path, tmp_path / form)
        assert ours(explain(tmp_path / form)) == ours(account)
    programs.run("editcap", "-s", 128, capture.path, tmp_path / "snapped")
    assert any("snap length" in note for note in explain(tmp_path / "snapped")["notes"])
