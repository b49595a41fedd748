"""kube-apiserver on three etcd members behind one proxy, with mutual TLS on both sides and a real Prometheus."""

import contextlib
import itertools
import json
import re
import threading
import time

import pytest

from tests.etcd.conduct import CLIENT_KINDS
from tests.support import net, programs
from tests.support.cli import h2scope
from tests.support.etcd import etcdctl, tls_flags
from tests.support.etcd_client import RANGE, STATUS, EtcdClient
from tests.support.etcd_live import fails
from tests.support.kubernetes import ApiServer, Pki
from tests.support.prometheus import Prometheus
from tests.support.waiting import repeating, wait_until

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
QUOTA = 16_000_000
MEMBER_IS_DOWN_FOR = 30


class Plane:
    def __init__(self, start, run_proxy, directory):
        self.pki = pki = Pki(directory / "pki")
        self.cluster = start(pki.cluster(3, f"--quota-backend-bytes={QUOTA}"))
        files = {"cacert": pki.etcd_ca, "cert": pki.etcd_client.cert, "key": pki.etcd_client.key}
        files |= {"listen_cacert": pki.etcd_ca, "listen_cert": pki.etcd_server.cert, "listen_key": pki.etcd_server.key}
        listeners = [{"name": one.name, "listen": net.free_address(), "upstream": one.url} for one in self.cluster]
        (directory / "h2scope.yaml").write_text(json.dumps(files | {"listeners": listeners}, default=str))
        self.proxy = run_proxy("--config", directory / "h2scope.yaml", "--key-depth=2", "--keylog", directory / "keys")
        rules = {"rule_files": [str(programs.ROOT / "deploy/prometheus/alerts.yml")]}
        self.prometheus = start(Prometheus(self.proxy.admin, config=rules))
        self.api = start(ApiServer(pki, list(self.proxy.addresses.values()), "--etcd-compaction-interval=10s"))
        self.written = 0
        start(self._working())

    @contextlib.contextmanager
    def _working(self):
        done = threading.Event()

        def work():
            for number in itertools.count():
                with contextlib.suppress(OSError):
                    made = self.api.request(CONFIG_MAPS, "POST", {"metadata": {"name": f"map-{number}"}}, timeout=10)
                    self.api.request(f"{CONFIG_MAPS}?limit=5", timeout=10)
                    self.written += made.status == 201
                if done.wait(0.3):
                    return

        worker = threading.Thread(target=work)
        worker.start()
        try:
            yield
        finally:
            done.set()
            worker.join()

    def wait_for_work(self):
        before = self.written
        wait_until(lambda: self.written > before + 3, 90, "the API server to write")

    def ctl(self, member, *args, **options):
        return etcdctl(
            f"https://{self.proxy.addresses[member.name]}", *tls_flags(self.pki.healthcheck), *args, **options
        )

    def findings(self, **fields):
        """Without the proxy's own stalls, which a busy test machine causes."""
        found = [one for one in self.proxy.api("/api/findings")["findings"] if one["kind"] != "proxy-stalled"]
        return [one for one in found if fields.items() <= one.items()]

    def told(self):
        shown = ("time", "listener", "severity", "cause", "state", "caused_by", "summary", "evidence")
        return "\n".join(str([one.get(name) for name in shown]) for one in self.proxy.events("finding"))

    def alerts(self):
        """All that have ever fired, once Prometheus has caught up. The proxy's stalls are the machine's doing."""
        now = time.time()
        wait_until(lambda: any(float(one["value"][1]) > now + 2 for one in self.prometheus.query("timestamp(up)")))
        fired = self.prometheus.query('max_over_time(ALERTS{alertstate="firing", kind!="proxy-stalled"}[1h])')
        return sorted(
            (one["metric"]["severity"], one["metric"].get("kind", one["metric"]["alertname"])) for one in fired
        )

    def assert_quiet(self):
        assert not self.proxy.events("internal_error")
        written = [one for one in self.proxy.events("finding") if one["kind"] != "proxy-stalled"]
        assert {one["severity"] for one in (*written, *self.findings())} <= {"info"}, self.told()
        assert not [one for one in written if one["kind"].startswith("cert-")], self.told()
        self.assert_no_client_is_blamed()

    def assert_no_client_is_blamed(self):
        assert not [one for one in self.findings() if one["kind"] in CLIENT_KINDS], self.told()


@pytest.fixture
def plane(start, run_proxy, tmp_path):
    return Plane(start, run_proxy, tmp_path)


def maintain(plane, directory):
    cluster = plane.cluster
    plane.api.kubectl("create", "deployment", "web", "--image=web")
    plane.api.kubectl("scale", "deployment", "web", "--replicas=3")
    plane.api.kubectl("delete", "deployment", "web")
    plane.ctl(cluster[0], "compact", cluster[0].status()["header"]["revision"], check=False)
    # A watch that bypasses the API server's cache gets etcd's own answer.
    assert "compacted" in plane.ctl(cluster[0], "watch", "/registry/", "--prefix", "--rev=2", check=False).stderr
    assert '"code":410' in plane.api.request(f"{CONFIG_MAPS}?resourceVersion=2&resourceVersionMatch=Exact").text
    for member in cluster:
        plane.ctl(member, "defrag")
    plane.ctl(cluster[1], "snapshot", "save", directory / "snapshot.db")
    plane.ctl(cluster.leader(), "move-leader", f"{cluster.followers()[0].status()['header']['member_id']:x}")


@pytest.mark.timeout(600)
def test_healthy_is_quiet_and_each_outage_pages_once(plane, tmp_path):
    cluster = plane.cluster
    plane.wait_for_work()
    plane.api.stop(timeout=90)
    plane.api.start()
    maintain(plane, tmp_path)
    plane.wait_for_work()
    plane.assert_quiet()

    # The leader goes first, so that there are as many elections as there can be.
    waiting = list(cluster)
    while waiting:
        member = cluster.leader() if cluster.leader() in waiting else waiting[0]
        waiting.remove(member)
        member.stop()
        back_at = time.monotonic() + MEMBER_IS_DOWN_FOR
        plane.wait_for_work()
        down = plane.proxy.wait_for("finding", kind="member-down", listener=member.name)
        assert f"(listener {member.name}) is down" in down["summary"]
        time.sleep(max(0.0, back_at - time.monotonic()))
        member.start()
        plane.wait_for_work()
    wait_until(lambda: not plane.findings(kind="member-down", state="open"), 60, plane.told, interval=0.5)
    plane.assert_quiet()
    assert plane.alerts() == []

    wait_until(lambda: cluster[0].ctl("put", "ballast", input="x" * 1_000_000, check=False).returncode, 60)
    wait_until(lambda: [one for one in plane.findings(kind="etcd-alarm") if one["count"] > 9], 60, plane.told)
    (alarm,) = (one for one in plane.findings() if one["severity"] != "info")
    assert (alarm["cause"], alarm["severity"]) == ("etcd-alarm-nospace", "error")
    assert "--quota-backend-bytes" in alarm["advice"]
    assert plane.alerts() == [("critical", "etcd-alarm")]

    cluster[0].ctl("del", "ballast")
    cluster[0].ctl("compact", "--physical", cluster[0].status()["header"]["revision"], check=False)
    for member in cluster:
        member.ctl("defrag")
    cluster[0].ctl("alarm", "disarm")
    plane.wait_for_work()
    plane.proxy.wait_for("finding", 90, id=alarm["id"], state="resolved")

    for member in cluster[:2]:
        member.stop()
    lost = plane.proxy.wait_for("finding", 60, kind="quorum-lost")
    assert (lost["severity"], lost["confidence"]) == ("error", "likely")
    assert "2 are down and 1 is without a leader" in lost["summary"]
    wait_until(
        lambda: len(plane.findings(kind="upstream-down", severity="error", caused_by=lost["id"])) == 2,
        60,
        plane.told,
        interval=0.5,
    )
    for member in cluster[:2]:
        member.start(wait=False)
    plane.wait_for_work()
    plane.proxy.wait_for("finding", 90, id=lost["id"], state="resolved")
    assert plane.alerts() == [("critical", "etcd-alarm"), ("critical", "quorum-lost")], plane.told()
    plane.assert_no_client_is_blamed()


@pytest.mark.timeout(240)
def test_a_killed_leader_is_one_incident(plane, start):
    plane.wait_for_work()
    leader, follower = plane.cluster.leader(), plane.cluster.followers()[0]
    identity = plane.pki.healthcheck
    client = start(EtcdClient(plane.proxy.addresses[follower.name], ca=identity.ca, identity=identity))
    client.call(STATUS)
    leader.kill()
    # The follower still takes the dead member for its leader, and the write is lost on the way to it.
    assert "timed out" in fails(client.put, "key", "value", timeout=20).details()
    plane.wait_for_work()

    def story():
        return [one for one in plane.findings(kind="member-down") if "write timed out" in " ".join(one["evidence"])]

    (incident,) = wait_until(story, 30, plane.told, interval=0.5)
    steps = "\n".join(incident["evidence"])
    assert re.search(rf"the leader, .*{leader.name}.* went down\n.*an election.*\n.*a write timed out", steps), steps
    others = [one for one in plane.findings() if one["id"] != incident["id"]]
    assert {"upstream-down", "connection-cut"} <= {one["kind"] for one in others}
    # The API server's own compaction has nothing to do with it.
    others = [one for one in others if "compacted" not in one["cause"]]
    by_id = {one["id"]: one for one in others}
    for one in others:
        assert incident["id"] in (one["caused_by"], by_id.get(one["caused_by"], {}).get("caused_by")), plane.told()
    plane.assert_quiet()
    assert plane.alerts() == []


@pytest.mark.timeout(400)
@pytest.mark.capture_differs("needs a probe: only its health checks show that a member stands still")
def test_a_client_that_lists_without_a_limit_is_named_and_so_is_a_member_that_pauses(plane, start):
    def told(kind, **fields):
        return wait_until(lambda: plane.findings(kind=kind, **fields), 90, plane.told, interval=0.5)

    def top(by):
        return json.loads(h2scope("top", "--admin", plane.proxy.admin, "--by", by, "--json").stdout)["rows"]

    for number in range(10):
        plane.api.request(CONFIG_MAPS, "POST", {"metadata": {"name": f"large-{number}"}, "data": {"x": "x" * 200_000}})
    plane.wait_for_work()
    plane.assert_quiet()
    assert not plane.findings(kind="heavy-calls")
    watched = {row["name"] for row in top("prefix") if row["watches"]}
    assert {"/registry/pods/", "/registry/configmaps/"} <= watched and len(watched) > 30

    identity, everything = plane.pki.healthcheck, {1: b"/registry/configmaps/", 2: b"/registry/configmaps0"}
    lister = start(EtcdClient(plane.proxy.address, ca=identity.ca, identity=identity))
    with repeating(lambda: bool(lister.call(RANGE, everything)), 0.3):
        (heavy,) = told("heavy-calls")
    assert "kube-etcd-healthcheck-client" in heavy["summary"]
    assert "Range under /registry/configmaps/ with no limit again and again" in heavy["summary"]
    lister.close()
    assert "kube-etcd-healthcheck-client" in top("client")[0]["subject"]

    # The hard case: its followers wait for it, and over TLS etcd sends no PINGs that would give it away.
    member = plane.cluster.leader()

    def pause():
        member.pause()
        time.sleep(0.7)  # too short for an election
        member.resume()

    with repeating(pause, 0.7):
        (slow,) = told("slow-calls", cause="server-pauses", severity="warning")
    # The API server picks a member for each call. If only its calls to followers met a pause, the finding is theirs.
    _, waits, blamed = slow["summary"].rpartition("they seem to wait for")
    assert member.address in blamed and (slow["listener"] == member.name) != bool(waits), plane.told()
    assert "large-" not in "".join(plane.proxy.lines) and "map-" not in "".join(plane.proxy.lines)
