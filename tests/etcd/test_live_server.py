"""A hung member, a stopped one, and a cluster without a quorum: alike to a client, and told apart here."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from h2scope.config.rules import SCENARIOS
from tests.support import net
from tests.support.etcd import DEFAULT_VERSION, Cluster, Etcd, etcdctl, etcdctl_process
from tests.support.etcd_client import STATUS, EtcdClient
from tests.support.etcd_live import alarms, fails, finding, one_listener_a_member, probe, wait_for_no_leader, words
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

SERVER_KINDS = {"upstream-hung", "upstream-frozen", "no-leader"}
NEEDS_LEADER = [("hasleader", "true")]
DESTRUCTIVE = re.compile(r"member remove|force-new-cluster|snapshot restore|rm -")


@pytest.fixture
def log_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "wb"):
        yield reader, writing


def write_until_it_hangs(client):
    with pytest.raises(grpc.RpcError):
        for _ in range(100_000):
            client.put("key", "value", timeout=3)


def test_a_member_whose_log_pipe_is_full_is_hung_until_the_pipe_is_read(log_pipe, start, run_proxy):
    reader, writing = log_pipe
    # 3.4 logs requests only with --debug, which 3.5 no longer has.
    etcd = start(Etcd("--log-level=debug", *["--debug"] * (not DEFAULT_VERSION), output=writing))
    proxy = run_proxy("--upstream", etcd.address)
    client = start(EtcdClient(proxy.address))
    write_until_it_hangs(client)
    assert fails(client.get, "key", timeout=1).code() == grpc.StatusCode.DEADLINE_EXCEEDED

    status, probed = probe(etcd.address)
    assert (status, set(probed)) == (1, {"upstream-hung"})
    hung = finding(proxy, "upstream-hung")
    assert (hung["severity"], hung["injected"]) == ("error", False)
    health = "/health had no answer" if etcd.version else "/health still answers 200"
    assert "grpc-timeout" in words(hung) and health in words(hung)
    assert "log output" in hung["advice"]
    assert alarms(proxy) & SERVER_KINDS == {"upstream-hung"}

    threading.Thread(target=reader.readall, daemon=True).start()
    client.put("key", "again", timeout=30)
    proxy.wait_for("finding", id=hung["id"], state="resolved")


def test_a_stopped_process_is_frozen(etcd, start, run_proxy):
    proxy = run_proxy("--upstream", etcd.address)
    client = start(EtcdClient(proxy.address))
    client.put("key", "value")
    etcd.pause()
    for _ in range(2):
        fails(client.get, "key", timeout=0.5)

    status, probed = probe(etcd.address)
    assert (status, set(probed)) == (1, {"upstream-frozen"})
    frozen = finding(proxy, "upstream-frozen")
    assert alarms(proxy) & SERVER_KINDS == {"upstream-frozen"}

    etcd.resume()
    client.get("key", timeout=30)
    proxy.wait_for("finding", id=frozen["id"], state="resolved")


def test_a_stopped_process_is_frozen_through_tls_that_is_not_inspected(etcd_tls, certs, run_proxy):
    proxy = run_proxy("--upstream", etcd_tls.address)
    etcd_tls.pause()
    etcdctl(f"https://{proxy.address}", f"--cacert={certs.server.ca}", "--command-timeout=2s", "get", "k", check=False)
    frozen = finding(proxy, "upstream-frozen")
    etcd_tls.resume()
    proxy.wait_for("connection_close")
    proxy.wait_for("finding", id=frozen["id"], state="resolved")
    assert alarms(proxy) == {"upstream-frozen"}


def test_the_scenario_hangs_calls_on_a_healthy_member(etcd, start, run_proxy):
    proxy = run_proxy("--upstream", etcd.address, "--rules", "hung-member")
    client = start(EtcdClient(proxy.address))
    assert client.call(STATUS).uint(4)
    assert net.request(proxy.address, "/health").status == 200
    for _ in range(2):
        assert fails(client.put, "key", "value", timeout=0.5).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert finding(proxy, "upstream-hung")["injected"]
    assert etcd.ctl("get", "key").stdout == ""
    assert not proxy.events("probe")


def test_a_quiet_watch_and_a_waiting_lock_are_no_hang(etcd, start, run_proxy):
    proxy = run_proxy("--upstream", etcd.address)
    holder = start(etcdctl_process(proxy.address, "lock", "door"))
    wait_until(lambda: "door/" in holder.log(), what="the lock")
    client = start(EtcdClient(proxy.address))
    waiter = {1: b"door", 2: client.grant(60)}
    for _ in range(3):
        with client.watch("quiet", timeout=0.5) as watch:
            fails(client.call, "/v3lockpb.Lock/Lock", waiter, timeout=0.5)
            fails(watch.response)
    client.put("key", "value")
    assert alarms(proxy) & SERVER_KINDS == set()
    assert not proxy.events("probe")


def test_members_that_were_never_removed_cost_the_quorum(start, run_proxy, tmp_path):
    cluster = start(Cluster(3, "--enable-v2", "--strict-reconfig-check=false"))
    survivor, _, lost = cluster
    by_grpc = one_listener_a_member(run_proxy, tmp_path, cluster)
    by_v2 = run_proxy("--upstream", survivor.address)
    for address in by_grpc.addresses.values():
        etcdctl(address, "put", "key", "value")
    survivor.ctl("member", "add", "replacement", f"--peer-urls=http://{net.free_address()}")
    lost.kill()
    wait_for_no_leader(survivor)

    with ThreadPoolExecutor() as pool:
        form = {"content-type": "application/x-www-form-urlencoded"}
        v2_write = pool.submit(net.request, by_v2.address, "/v2/keys/private", "PUT", "value=1", form, timeout=30)
        fails(start(EtcdClient(by_grpc.addresses[lost.name])).get, "key", timeout=1)
        client = start(EtcdClient(by_grpc.addresses[survivor.name]))
        assert fails(client.get, "key", metadata=NEEDS_LEADER).details() == "etcdserver: no leader"
        status, probed = probe(survivor.address, "--cluster")
        assert (v2_write.result().status, '"errorCode":300' in v2_write.result().text) == (500, True)

    assert (status, set(probed)) == (1, {"no-leader", "stale-members"})
    for stale in (probed["stale-members"], finding(by_grpc, "stale-members", severity="error")):
        assert "which leaves 2; a quorum needs 3" in stale["summary"]
        assert f"{lost.url} is unreachable from here" in words(stale)
        assert "unnamed" in words(stale)
        assert "backup" in stale["advice"] and not DESTRUCTIVE.search(words(stale))
    # Only the probe has checked every member.
    assert "disaster recovery" in probed["stale-members"]["advice"]
    assert not any("recovery" in words(found) for found in (*by_grpc.findings(), *by_v2.findings()))
    assert finding(by_grpc, "no-leader", severity="error")["listener"] == survivor.name
    assert "errorCode 300" in words(by_v2.wait_for("finding", kind="no-leader", severity="error"))
    assert "a quorum is 3 of 4" in words(finding(by_v2, "stale-members"))
    assert "private" not in "".join(by_v2.lines)
    assert {event["target"] for event in by_v2.events("probe")} == {survivor.address}
    assert alarms(by_grpc) & SERVER_KINDS == {"no-leader"}

    lost.restart()
    client.put("key", "again", timeout=30)
    by_grpc.wait_for("finding", kind="no-leader", state="resolved")


def test_the_scenario_takes_the_leader_from_a_healthy_member(start, run_proxy, tmp_path):
    etcd = start(Etcd("--enable-v2"))
    (hurried := tmp_path / "hurried.yaml").write_text(
        (SCENARIOS / "stale-members.yaml").read_text().replace("7s", "70ms")
    )
    proxy = run_proxy("--upstream", etcd.address, "--rules", hurried)
    client = start(EtcdClient(proxy.address))
    error = fails(client.put, "key", "value", metadata=[("hasleader", "true")])
    assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, "etcdserver: no leader")
    assert client.call(STATUS).uint(4) == 0
    assert net.request(proxy.address, "/v2/keys/").status == 200
    answer = net.request(proxy.address, "/v2/keys/key?quorum=true")
    assert (answer.status, '"errorCode":300' in answer.text) == (500, True)
    proxy.wait_for("call", http_status=500)
    assert alarms(proxy) == {"no-leader"}
    assert all(found["injected"] for found in proxy.findings())
