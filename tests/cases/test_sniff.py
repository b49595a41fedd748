"""dumpcap piped into `h2scope sniff`, beside a real etcd."""

import json

import grpc
import pytest
from playwright.sync_api import expect

from tests.support.chromium import browser, visit
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.etcd_client import PUT, WATCH, EtcdClient
from tests.support.process import EventProcess
from tests.support.sniffing import Dumpcap, RunningSniff
from tests.support.waiting import wait_until

__all__ = ["browser", "visit"]


def story(process):
    names = ("event", "from", "stream", "method", "code", "status", "action", "routine")
    told = [event for event in process.events() if event["event"] in ("call", "rst_stream", "goaway", "lease", "watch")]
    return sorted(str([event.get(name) for name in names]) for event in told)


@pytest.mark.parametrize("flags", [(), ("-P",)], ids=["pcapng", "pcap"])
def test_it_tells_what_a_proxy_tells_of_the_same_traffic(start, etcd, run_proxy, flags):
    options = ("--log-calls", "--key-depth", 1)
    proxy, sniff = run_proxy("--upstream", etcd.address, "--no-probe", *options), start(RunningSniff(*options))
    dumpcap = start(Dumpcap(sniff, proxy.address, flags=flags))
    tail = start(EventProcess([EXECUTABLE, "tail", "--json", "--method", "Put", "--admin", sniff.admin]))
    wait_until(lambda: "following" in tail.log())
    with EtcdClient(proxy.address) as client:
        watch = client.watch("/app/key")
        client.put("/app/key", "CANARY", client.grant(60))
        watch.changes()
        watch.cancel()
        with pytest.raises(grpc.RpcError):
            client.put("/app/key", "CANARY", lease=7)
        with pytest.raises(grpc.RpcError):
            client.put("/app/big", bytes(3 << 20))
    for one in (proxy, sniff):
        one.wait_for("connection_close")
    assert story(sniff) == story(proxy) and len(story(proxy)) >= 7
    assert {one["cause"] for one in sniff.findings()} == {one["cause"] for one in proxy.findings()} != set()
    for name in ("h2scope_calls_total", "h2scope_rst_stream_total", "h2scope_call_duration_seconds_count"):
        assert sniff.metrics().value(name) == proxy.metrics().value(name) > 0
    tops = [json.loads(h2scope("top", "--by=prefix", "--json", "--admin", one.admin).stdout) for one in (sniff, proxy)]
    rows = [{(row["name"], row["calls"], row["errors"]) for row in top["rows"]} for top in tops]
    assert rows[0] == rows[1] and ("/app/", 4, 2) in rows[0]
    wait_until(lambda: len(tail.events("call", method=PUT)) == 3)
    dumpcap.stop()
    assert sniff.wait() == 0 and "CANARY" not in "".join(sniff.lines)
    assert sniff.events("stopped")[0]["calls"] == len(proxy.events("call"))


def test_a_paused_sniff_blames_no_one_and_a_frozen_server_shows_on_a_quiet_wire(start, etcd, visit):
    sniff = start(RunningSniff())
    page = visit(f"http://{sniff.admin}/")
    expect(page.locator("#findings")).to_contain_text("no TCP connection yet")
    start(Dumpcap(sniff, etcd.address))
    client = start(EtcdClient(etcd.address))
    lease, renewals = client.grant(3), client.keep_alive()
    sniff.wait_for("lease")
    sniff.pause()
    paused_at = client.time_to_live(long_lease := client.grant(600))
    wait_until(lambda: renewals.renew(lease) and client.time_to_live(long_lease) <= paused_at - 5, interval=0.3)
    client.revoke(lease)
    sniff.resume()
    sniff.wait_for("lease", action="revoked")
    assert sniff.findings() == [] and sniff.log() == ""

    etcd.pause()
    start(EtcdClient(etcd.address, options=[("grpc.use_local_subchannel_pool", 1)])).channel.subscribe(print, True)
    assert sniff.wait_for("finding", 60)["kind"] == "upstream-frozen"
    expect(page.locator("#findings")).to_contain_text("upstream-frozen")
    expect(page.locator("#listeners")).to_have_text(etcd.address)
    expect(page.locator("#scope")).to_contain_text("Following the capture")
    expect(page.locator("#state")).to_have_text("live")


def test_what_a_late_start_hides_is_marked_and_still_counted(start, etcd, visit):
    client = start(EtcdClient(etcd.address))
    watch = client.watch("/key")
    client.put("/key", "first")
    client.get("/key")
    sniff = start(RunningSniff())
    dumpcap = start(Dumpcap(sniff, etcd.address))
    for number in range(5):
        client.put("/key", f"value {number}")
        watch.changes()
    wait_until(lambda: sniff.api("/api/status")["calls"] == 5)
    (connection,) = sniff.api("/api/connections")["connections"]
    (stream,) = connection["streams"]
    assert connection["joined_late"] and stream["joined_late"] and stream["method_inferred"]
    metrics = sniff.metrics()
    assert metrics.value("h2scope_calls_total") + metrics.value("h2scope_capture_calls_without_status_total") == 5
    inferred = sum(row.get("calls_inferred", 0) for row in sniff.api("/api/top?by=method")["rows"])
    assert inferred == metrics.value("h2scope_capture_calls_inferred_total") > 0
    page = visit(f"http://{sniff.admin}/")
    page.locator(".row.stream", has_text="(inferred)").click()
    expect(page.locator("#detail .method")).to_have_text(f"{WATCH} (inferred)")
    expect(page.locator("#detail .origin")).to_contain_text("first seen")
    dumpcap.stop()
    assert sniff.wait() == 0 and sniff.events("stopped")[0]["calls"] == 5
