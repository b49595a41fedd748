"""Real failures that only asking the server can name."""

import base64
import contextlib
import json
import threading

import grpc
import pytest

from tests.support import net, programs
from tests.support.consul import Consul
from tests.support.etcd import Cluster, Etcd
from tests.support.etcd_client import STATUS, EtcdClient
from tests.support.etcd_live import finding
from tests.support.hops import Nginx
from tests.support.probing import outcome, probed
from tests.support.slow_disk import etcd_with_a_slow_disk, slow_syncs
from tests.support.waiting import wait_until

AT_ONCE = "--strict-reconfig-check=false"


def add_member(start, members, state, *how, flags=()):
    new = Etcd(name="new")
    members[0].ctl("member", "add", new.name, f"--peer-urls={new.peer_url}", *how)
    initial = ",".join(f"{member.name}={member.peer_url}" for member in (*members, new))
    new.command += [f"--initial-cluster={initial}", f"--initial-cluster-state={state}", *flags]
    new.is_ready = lambda: net.request(new.peer_address, "/members", timeout=2).status == 200
    return start(new)


def test_a_learner_is_healthy_but_no_endpoint(start):
    voter = start(Etcd(AT_ONCE))
    learner = add_member(start, [voter], "existing", "--learner")
    wait_until(lambda: learner.url in voter.ctl("member", "list").stdout, what="the learner to announce itself")
    for address in (learner.address, learner.peer_address):
        report = probed(address)
        assert outcome(report) == (0, {"etcd-learner"}, [])
        assert "voting members" in report["found"]["etcd-learner"]["advice"]
    assert outcome(probed(voter.address, "--cluster")) == (0, set(), [])


@pytest.fixture
def traced_etcd(start):
    return start(etcd_with_a_slow_disk(3))


def test_the_probe_names_a_slow_disk_while_it_is_slow_and_not_afterwards(traced_etcd):
    with slow_syncs(traced_etcd):
        report = probed(traced_etcd.address)
    assert (report["status"], set(report["found"])) == (1, {"etcd-slow-disk"})
    assert "--wal-dir" in report["found"]["etcd-slow-disk"]["advice"]
    assert "quorum" not in report["text"] and "log output" not in report["text"]

    traced_etcd.ctl("--command-timeout=30s", "defrag")  # it waits for every sync that is under way
    traced_etcd.ctl("--command-timeout=30s", "put", "key", "value")
    report = probed(traced_etcd.address)
    assert outcome(report) == (0, set(), [])
    assert "at some time before it" in report["details"]["disk"]


@pytest.mark.capture_differs("needs a probe: the disk's times are in etcd's metrics")
def test_the_proxy_names_a_slow_disk_when_writes_time_out(traced_etcd, start, run_proxy):
    proxy = run_proxy("--upstream", traced_etcd.address)
    client, done = start(EtcdClient(proxy.address)), threading.Event()
    client.put("key", "value")

    def write():
        while not done.is_set():
            with contextlib.suppress(grpc.RpcError):
                client.put("key", "value", timeout=1)

    writer = threading.Thread(target=write)
    with slow_syncs(traced_etcd):
        writer.start()
        try:
            disk = finding(proxy, "etcd-slow-disk")
        finally:
            done.set()
            writer.join()
    assert (disk["severity"], disk["confidence"]) == ("error", "likely")
    assert not {found["kind"] for found in proxy.findings()} & {"no-leader", "upstream-hung", "stale-members"}
    assert "quorum" not in json.dumps(proxy.findings())
    assert {event["target"] for event in proxy.events("probe")} == {traced_etcd.address}


@pytest.mark.capture_differs("needs a probe: no call of a client's meets the alarm")
def test_the_proxys_own_probe_finds_an_alarm(etcd, start, run_proxy):
    proxy, client = run_proxy("--upstream", etcd.address), start(EtcdClient(etcd.address))
    client.call("/etcdserverpb.Maintenance/Alarm", {1: 1, 2: client.call(STATUS).message(1).uint(2), 3: 1})
    assert net.request(proxy.address, "/health").status == 503
    assert finding(proxy, "etcd-alarm")["cause"] == "etcd-alarm-nospace"
    # From 3.5 on, /health names the alarm itself, and the probe comes later.
    wait_until(lambda: "member m0" in json.dumps(proxy.api("/api/findings")), 15, lambda: proxy.events("probe"))


def test_a_member_that_was_started_as_new(start):
    cluster = start(Cluster(2, AT_ONCE))
    stray = add_member(start, cluster.members, "new")

    for address in (cluster[0].address, stray.peer_address):
        report = probed(address, "--cluster")
        assert (report["status"], set(report["found"])) == (1, {"etcd-started-as-new"})
        found = report["found"]["etcd-started-as-new"]
        assert stray.peer_address in found["summary"] and found["confidence"] == "certain"
        assert "--initial-cluster-state existing" in found["advice"]
        assert len({member["cluster_id"] for member in report["members"]}) == 2
        assert "recovery" not in report["text"] and "never started" not in report["text"]

    # Without --cluster nothing is proven, so nothing is to be wiped.
    for address, cause in (
        (cluster[0].address, "stale-members-with-quorum"),
        (stray.peer_address, "etcd-never-joined"),
    ):
        report = probed(address)
        assert set(report["found"]) == {cause}
        assert "etcd-started-as-new" in [candidate["cause"] for candidate in report["found"][cause]["candidates"]]
        assert "recovery" not in report["text"] and "wipe" not in report["text"]
    report = probed(stray.address, "--timeout=300ms")
    assert "member-not-joined" in [own["cause"] for own in report["found"]["upstream-frozen"]["candidates"]]
    assert "recovery" not in report["text"]


def test_a_member_that_was_added_and_really_never_started(start):
    cluster = start(Cluster(2, AT_ONCE))
    cluster[0].ctl("member", "add", "new", f"--peer-urls=http://{net.free_address()}")
    report = probed(cluster[0].address, "--cluster")
    assert outcome(report) == (0, {"stale-members-with-quorum"}, [""])
    assert "--initial-cluster-state" not in report["text"]


def test_members_that_were_founded_with_different_tokens(start):
    cluster = Cluster(2)
    for member in cluster:
        member.command.append(f"--initial-cluster-token={member.name}")
        member.is_ready = lambda member=member: net.request(member.peer_address, "/members", timeout=2).status == 200
    report = probed(start(cluster)[0].peer_address, "--cluster")
    assert set(report["found"]) == {"etcd-founded-apart"}
    assert "--initial-cluster-token" in report["found"]["etcd-founded-apart"]["advice"]


def test_a_stopped_member_and_one_that_only_advertises_a_wrong_url(start):
    cluster = Cluster(3)
    cluster[1].command.append(f"--advertise-client-urls=http://{net.free_address()}")
    start(cluster)
    assert outcome(probed(cluster[0].address)) == (0, set(), [])
    assert outcome(probed(cluster[0].address, "--cluster")) == (0, {"etcd-client-url-unreachable"}, ["m1"])

    cluster[2].stop()
    wait_until(lambda: cluster[0].ctl("put", "key", "value", check=False).returncode == 0, what="a leader")
    report = probed(cluster[0].address)
    assert outcome(report) == (0, {"etcd-peer-trouble"}, ["peers"])
    assert "m2" in report["found"]["etcd-peer-trouble"]["summary"]
    report = probed(cluster[0].address, "--cluster")
    assert set(report["found"]) == {"stale-members-with-quorum", "etcd-client-url-unreachable"}
    assert report["found"]["stale-members-with-quorum"]["summary"].startswith("1 of 3")


def test_a_member_near_its_quota(start):
    etcd = start(Etcd("--quota-backend-bytes=4000000"))
    client = start(EtcdClient(etcd.address))
    while client.call(STATUS).uint(3) < 3_300_000:
        client.put("key", b"x" * 30_000)
        client.call("/etcdserverpb.Maintenance/Hash")  # it commits, so that the size is current
    report = probed(etcd.address)
    assert outcome(report) == (0, {"etcd-near-quota"}, ["space"])
    assert "--quota-backend-bytes" in report["found"]["etcd-near-quota"]["advice"]


def test_a_member_near_its_limit_on_descriptors(start):
    etcd = Etcd()
    etcd.command = [programs.find("prlimit"), "--nofile=400", *etcd.command]
    start(etcd)
    assert outcome(probed(etcd.address)) == (0, set(), [])
    for _ in range(200):
        start(net.connect(etcd.address))
    report = probed(etcd.address)
    assert outcome(report) == (0, {"etcd-near-descriptor-limit"}, ["descriptors"])
    assert "LimitNOFILE" in report["found"]["etcd-near-descriptor-limit"]["advice"]


def test_an_encrypted_gossip_port(start):
    agent = start(Consul({"encrypt": base64.b64encode(bytes(range(32))).decode()}))
    report = probed(agent.serf_address)
    assert outcome(report) == (0, {"consul-encrypted-gossip"}, [])
    assert "`encrypt` key" in report["found"]["consul-encrypted-gossip"]["advice"]
    assert "nginx" not in report["text"]


def test_a_consul_server_that_waits_for_others(start):
    server = start(Consul({"bootstrap": False, "bootstrap_expect": 3}, wait_for_leader=False))
    report = probed(server.address)
    assert outcome(report) == (1, {"consul-awaits-servers", "consul-http-port"}, ["leader"])


def test_a_consul_member_that_failed(start):
    server = start(Consul({"gossip_lan": {"probe_interval": "200ms", "probe_timeout": "100ms"}}))
    agent = start(Consul(join=server.serf_address))
    agent.kill()
    wait_until(lambda: '"Status":4' in server.http("/v1/agent/members").text, what="the failure to be noticed")
    report = probed(server.address)
    assert outcome(report) == (0, {"consul-members-failed", "consul-http-port"}, ["members"])
    assert agent.config["node_name"] in report["found"]["consul-members-failed"]["evidence"][0]


def test_a_consul_agent_whose_server_is_gone(start):
    quick = {"gossip_lan": {"probe_interval": "200ms", "probe_timeout": "100ms"}}
    server = start(Consul(quick))
    agent = start(Consul(quick, join=server.serf_address))
    server.kill()
    wait_until(lambda: '"Status":4' in agent.http("/v1/agent/members").text, what="the failure to be noticed")
    assert "consul join" in probed(agent.address)["found"]["consul-servers-lost"]["advice"]


def test_a_consul_agent_that_joined_nothing(start):
    report = probed(start(Consul(join=net.free_address(), wait_for_leader=False)).address)
    assert outcome(report) == (1, {"consul-agent-alone", "consul-http-port"}, ["leader"])


@pytest.mark.parametrize("listen", ["", "http2"])
def test_nginx_that_drops_every_request(start, listen):
    report = probed(start(Nginx(location="return 444;", listen=listen)).address)
    assert (report["status"], set(report["found"])) == (1, {"requests-dropped"})
    assert "return 444" in report["found"]["requests-dropped"]["advice"]
    assert report["identity"] == "nginx" and "PROXY" not in report["text"]


@pytest.mark.parametrize("listen", ["proxy_protocol", "http2 proxy_protocol"])
def test_nginx_that_does_require_a_proxy_header(start, listen):
    assert set(probed(start(Nginx(location="return 200;", listen=listen)).address)["found"]) == {"proxy-header-missing"}


def test_a_member_that_advertises_the_client_url_of_another(start):
    first = start(Etcd(AT_ONCE))
    add_member(start, [first], "existing", flags=[f"--advertise-client-urls={first.url}"])
    wait_until(lambda: first.ctl("member", "list", check=False).stdout.count(first.url) == 2)
    assert (
        "leads to another member"
        in probed(first.address, "--cluster")["found"]["etcd-client-url-of-another"]["summary"]
    )
