"""What else is healthy around a control plane: a restarting member, `etcd grpc-proxy`, and Consul's health and xDS."""

import json
import time

import pytest

from tests.support import net
from tests.support.cli import h2scope
from tests.support.consul import Consul
from tests.support.etcd import Cluster, Etcd, GrpcProxy, etcdctl, etcdctl_process
from tests.support.etcd_live import alarms, finding, one_listener_a_member, probe
from tests.support.grpc_client import Client, Duplex
from tests.support.protobuf import encode
from tests.support.waiting import wait_until


def test_an_idle_cluster_is_asked_and_a_member_that_stays_down_becomes_a_warning(start, run_proxy, tmp_path):
    cluster = start(Cluster(3, version="3.5"))
    proxy = one_listener_a_member(run_proxy, tmp_path, cluster, "--member-down-time", "12s")
    for address in proxy.addresses.values():
        etcdctl(address, "put", "key", "value")
    member = cluster.followers()[0]
    member.stop()
    etcdctl(proxy.addresses[member.name], "--command-timeout=1s", "get", "key", check=False)
    assert proxy.wait_for("finding", kind="member-down")["severity"] == "info"
    down = finding(proxy, "member-down", severity="warning")
    assert "while the cluster goes on serving" in down["summary"]
    assert proxy.metrics().value("h2scope_incidents_active", severity="warning") == 1
    assert not proxy.events("finding", severity="error")
    member.start()
    proxy.wait_for("finding", 60, id=down["id"], state="resolved")


def test_the_only_upstream_is_an_error_after_the_restart_time(etcd, run_proxy):
    proxy = run_proxy("--upstream", etcd.address, env={"H2SCOPE_RESTART_TIME": "2s"})
    etcd.stop()
    etcdctl(proxy.address, "--command-timeout=1s", "get", "key", check=False)
    assert "if it lasts 2s" in proxy.wait_for("finding", kind="upstream-down", severity="info")["evidence"][-1]
    proxy.wait_for("finding", kind="upstream-down", severity="error")


@pytest.mark.parametrize("version", ["", "3.5"])
def test_a_grpc_proxy_is_not_taken_for_a_member(start, version):
    hop = start(GrpcProxy(start(Etcd(version=version)).address, version=version))
    told = h2scope("probe", "--cluster", hop.address, check=True).stdout
    assert "a grpc-proxy lists itself" in told and "FAIL" not in told
    assert probe(hop.address, "--cluster") == (0, {})


@pytest.mark.parametrize("version", ["", "3.5"])
def test_grpc_proxy_is_quiet_until_its_member_freezes(start, run_proxy, version):
    member = start(Etcd(version=version))
    proxy = run_proxy("--upstream", start(GrpcProxy(member.address, version=version)).address)
    watcher = start(etcdctl_process(proxy.address, "watch", "key"))
    keepers = []
    for ttl in (9, 12, 15):
        lease = etcdctl(proxy.address, "lease", "grant", ttl).stdout.split()[1]
        # grpc-proxy can hold even the first answer for a third of the TTL. etcdctl waits for it as long as for a dial.
        keepers.append(start(etcdctl_process(proxy.address, "--dial-timeout=30s", "lease", "keep-alive", lease)))
        etcdctl(proxy.address, "put", "key", ttl, f"--lease={lease}")
    etcdctl(proxy.address, "compact", member.status()["header"]["revision"])
    assert "compacted" in etcdctl(proxy.address, "watch", "old", "--rev=1", check=False).stderr
    wait_until(lambda: all(one.log().count("keepalived") >= 4 for one in keepers), 60, "four renewals of each")
    assert "PUT" in watcher.log()
    assert alarms(proxy) == set(), proxy.findings()
    member.pause()
    proxy.wait_for("finding", kind="lease-at-risk", severity="warning")


def test_a_full_quota_fails_the_probe_and_is_one_error(start, run_proxy, tmp_path):
    cluster = start(Cluster(3, "--quota-backend-bytes=2000000", version="3.5"))
    proxy = one_listener_a_member(run_proxy, tmp_path, cluster)
    for address in proxy.addresses.values():
        etcdctl(address, "put", "key", "value")
    wait_until(lambda: cluster[0].ctl("put", "ballast", input="x" * 500_000, check=False).returncode)
    for address in proxy.addresses.values():
        assert "space exceeded" in etcdctl(address, "put", "key", "value", check=False).stderr
    (alarm,) = wait_until(lambda: [one for one in proxy.findings() if one["count"] == 3])
    assert (alarm["cause"], alarm["severity"], alarms(proxy)) == ("etcd-alarm-nospace", "error", {"etcd-alarm"})
    status, probed = probe(cluster[0].address)
    assert (status, probed["etcd-alarm"]["severity"]) == (1, "error")


def test_consuls_health_and_xds_traffic_is_quiet(start, run_proxy):
    consul = start(Consul({"connect": {"enabled": True}}))
    http, xds = run_proxy("--upstream", consul.address), run_proxy("--upstream", consul.grpc_address)
    service = {"Name": "web", "Port": 80, "Check": {"CheckID": "web", "TTL": "10m"}}
    sidecar = {"Name": "web-proxy", "Kind": "connect-proxy", "Port": 81, "Proxy": {"DestinationServiceName": "web"}}
    for one in (service, sidecar):
        assert net.request(http.address, "/v1/agent/service/register", "PUT", json.dumps(one)).status == 200
    client = start(Client(xds.address))
    method = "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources"
    request = encode({2: {1: "web-proxy", 2: "web"}, 4: "type.googleapis.com/envoy.api.v2.Cluster"})
    with Duplex(client.channel, method, timeout=90) as stream:
        stream.send(request)
        assert b"local_app" in stream.receive()
        # For longer than failures need to become a warning.
        until = time.monotonic() + 10
        while time.monotonic() < until:
            for state, status in (("pass", 200), ("warn", 429), ("fail", 503)):
                net.request(http.address, f"/v1/agent/check/{state}/web", "PUT")
                assert net.request(http.address, "/v1/agent/health/service/name/web").status == status
                assert net.request(http.address, "/v1/health/service/web?passing&index=1&wait=100ms").status == 200
            time.sleep(0.5)
    xds.wait_for("call", method=method)
    assert (alarms(http), alarms(xds)) == (set(), set())
    assert {one["cause"] for one in http.findings()} == {"consul-service-unhealthy"}
