"""Scenarios and replayed logs, beside the real failures of etcd that they stand for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import grpc

from tests.support import net
from tests.support.cli import h2scope
from tests.support.etcd import Cluster, etcdctl_process
from tests.support.etcd_client import COMPACT, GRANT, MEMBER_LIST, PUT, RANGE, STATUS, TIME_TO_LIVE, EtcdClient
from tests.support.waiting import wait_until

LEADER = [("hasleader", "true")]


def outcome(action, *arguments, **options):
    """The error, and whether it took seconds."""
    began = time.monotonic()
    try:
        action(*arguments, **options)
    except grpc.RpcError as error:
        # etcd 3.4 gives this text the status UNKNOWN.
        code = "DEADLINE_EXCEEDED" if error.details() == "context deadline exceeded" else error.code().name
        return code, error.details(), time.monotonic() - began > 5
    return "OK", "", time.monotonic() - began > 5


def lose_quorum(cluster):
    for member in cluster.members[1:]:
        member.kill()
    wait_until(lambda: b"\netcd_server_has_leader 0\n" in cluster[0].get("/metrics").body, interval=0.1)


def seen_without_a_leader(address, lose_the_leader):
    with EtcdClient(address) as client, ThreadPoolExecutor(32) as pool:
        lease = client.grant(100)
        strict, patient = client.watch("key", metadata=LEADER), client.watch("key")
        renewals = client.keep_alive()
        renewals.renew(lease)
        lose_the_leader()
        calls = [(RANGE, {1: "key"}), (RANGE, {1: "key", 7: 1}), (PUT, {1: "key"}), (GRANT, {1: 5})]
        calls += [(TIME_TO_LIVE, {1: lease}), (STATUS, {}), (MEMBER_LIST, {})]
        seen = {
            (method, str(list(request)), bool(metadata)): pool.submit(
                outcome, client.call, method, request, metadata=metadata
            )
            for method, request in calls
            for metadata in (LEADER, [])
        }
        seen["renewal"] = pool.submit(outcome, renewals.renew, lease)
        seen["new watch"] = pool.submit(outcome, client.watch, "key")
        return {name: future.result() for name, future in seen.items()} | {
            "open watches": (strict.call.details(), patient.call.done()),
            "leader": client.call(STATUS).uint(4),
            "health": net.request(address, "/health").status,
        }


def test_no_leader(etcd, start, h2scope_proxy):
    cluster, proxy = start(Cluster()), h2scope_proxy(etcd.address, no_probe=True)
    with ThreadPoolExecutor(1) as pool:
        imitated = pool.submit(seen_without_a_leader, proxy.address, lambda: proxy.add_rules("no-leader"))
        real = seen_without_a_leader(cluster[0].address, lambda: lose_quorum(cluster))
    assert imitated.result() == real
    assert real[PUT, "[1]", True] == ("UNAVAILABLE", "etcdserver: no leader", False)
    assert real[PUT, "[1]", False] == ("DEADLINE_EXCEEDED", "context deadline exceeded", True)


def test_too_many_pings(etcd, start, h2scope_proxy):
    eager = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    real, imitated, busy = (h2scope_proxy(etcd.address, no_probe=True) for _ in range(3))
    watches = [start(EtcdClient(real.address, options=eager)).watch("quiet")]
    imitated.add_rules("too-many-pings")
    watches.append(start(EtcdClient(imitated.address)).watch("quiet"))
    busy.add_rules("too-many-pings")
    writer = start(EtcdClient(busy.address))
    wait_until(lambda: outcome(writer.put, "key", "value") and busy.events("goaway", from_="proxy"), interval=0.02)

    assert {(watch.call.code(), "too_many_pings" in watch.call.details()) for watch in watches} == {
        (grpc.StatusCode.UNAVAILABLE, True)
    }
    goaways = [proxy.wait_for("goaway", code="ENHANCE_YOUR_CALM") for proxy in (real, imitated, busy)]
    assert {goaway.debug for goaway in goaways} == {"too_many_pings"}
    assert goaways[0].last_stream == goaways[1].last_stream


def test_compaction(etcd, start, h2scope_proxy):
    direct, proxy = start(EtcdClient(etcd.address)), h2scope_proxy(etcd.address)
    revision = [direct.put("key", "value") for _ in range(3)][-1]
    proxy.add_rules("compaction")
    imitated = start(EtcdClient(proxy.address)).watch("key", start_revision=2).receive()
    direct.call(COMPACT, {1: revision})
    assert imitated == direct.watch("key", start_revision=2).receive()


def test_held_data_does_not_get_a_client_thrown_out(etcd, start, h2scope_proxy):
    proxy, direct = h2scope_proxy(etcd.address), start(EtcdClient(etcd.address))
    direct.put("large", bytes(300_000))
    proxy.add_rule(match={"method": RANGE}, do={"throttle": "100KiB/s"})
    proxy.add_rules("slow-watch")
    watcher = start(etcdctl_process(proxy.address, "watch", "key"))
    proxy.wait_for("watch", action="created")
    for number in range(10):
        direct.put("key", f"value-{number}")
        time.sleep(0.1)  # each event has to come by itself, to set off a PING of its own
    assert len(start(EtcdClient(proxy.address)).get("large")) == 300_000
    wait_until(lambda: "value-9" in watcher.log())
    assert not proxy.events("goaway", from_="upstream")


def program(address, meanwhile, enough):
    """It sets itself up, and then writes until `enough(outcomes)`. Returns the outcomes, with their times."""
    with EtcdClient(address) as client:
        began, outcomes = time.monotonic(), []
        client.put("set-up", "done", lease=client.grant(100))
        watch = client.watch("key", metadata=LEADER, timeout=60)
        trouble = threading.Thread(target=meanwhile)
        while not enough([code for code, _ in outcomes]):
            assert time.monotonic() - began < 60, outcomes
            if len(outcomes) == 8:
                trouble.start()
            outcomes.append((outcome(client.put, "key", "value", timeout=1.5)[0] == "OK", time.monotonic() - began))
            time.sleep(0.25)  # the program's own pace
        trouble.join()
        return outcomes, outcome(list, watch.call)[0]


def phases(outcomes):
    """Each run of successes or of failures: which it was, when it began, and its length."""
    return [(ok, (run := list(group))[0][1], len(run)) for ok, group in groupby(outcomes, key=lambda each: each[0])]


def replay(log, etcd, tmp_path, h2scope_proxy, enough):
    (rules := tmp_path / "replay.yaml").write_text(h2scope("rules", "from-log", log, check=True).stdout)
    print(rules.read_text())
    proxy = h2scope_proxy(etcd.address, no_probe=True)
    proxy.add_rules(rules, optional=True)
    return program(proxy.address, lambda: None, enough)


def assert_alike(original, again):
    print(phases(original[0]), phases(again[0]))
    assert again[1] == original[1] == "UNAVAILABLE"
    for (ok, at, _), (ok_again, at_again, _) in zip(phases(original[0]), phases(again[0]), strict=True):
        assert ok == ok_again and abs(at - at_again) < 3


def test_the_replay_of_a_killed_etcd(etcd, tmp_path, h2scope_proxy):
    def kill_for_a_while():
        etcd.kill()
        time.sleep(3)  # the outage's length
        etcd.restart()

    def has_recovered(outcomes):
        return False in outcomes and all(outcomes[-3:])

    proxy = h2scope_proxy(etcd.address, no_probe=True, log=tmp_path / "log")
    original = program(proxy.address, kill_for_a_while, has_recovered)
    proxy.stop()
    again = replay(tmp_path / "log", etcd, tmp_path, h2scope_proxy, has_recovered)
    assert_alike(original, again)
    assert [ok for ok, _, _ in phases(again[0])] == [True, False, True] and phases(again[0])[1][2] > 3


def test_the_replay_of_a_lost_quorum(etcd, start, tmp_path, h2scope_proxy):
    def has_failed_five_times(outcomes):
        return outcomes.count(False) == 5

    cluster = start(Cluster())
    proxy = h2scope_proxy(cluster[0].address, no_probe=True, log=tmp_path / "log")
    original = program(proxy.address, lambda: lose_quorum(cluster), has_failed_five_times)
    proxy.wait_for("call", message="etcdserver: no leader")
    proxy.stop()
    assert_alike(original, replay(tmp_path / "log", etcd, tmp_path, h2scope_proxy, has_failed_five_times))
