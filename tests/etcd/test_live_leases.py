"""Leases and elections on real etcd."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import grpc
import pytest

from tests.support.etcd import DEFAULT_VERSION, etcdctl
from tests.support.etcd_client import STATUS, TIME_TO_LIVE, EtcdClient
from tests.support.etcd_live import alarms, fails, finding, one_listener_a_member, words
from tests.support.protobuf import Message, encode
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

BOGUS_TTL = 9223372036


def move_leader(clients, leader, to):
    clients[leader].call("/etcdserverpb.Maintenance/MoveLeader", {1: to}, timeout=30)


def members_by_id(start, addresses):
    clients = [start(EtcdClient(address)) for address in addresses]
    return {client.call(STATUS).message(1).uint(2): client for client in clients}


@pytest.mark.skipif(DEFAULT_VERSION == "3.5", reason="etcd 3.5.14 mended the defect")
def test_real_etcd_gives_the_bogus_ttl_while_its_leader_moves(etcd_cluster, start, run_proxy, tmp_path):
    proxy = one_listener_a_member(run_proxy, tmp_path, etcd_cluster)
    proxied = members_by_id(start, proxy.addresses.values())
    direct = members_by_id(start, (member.address for member in etcd_cluster))
    first = next(iter(proxied.values()))
    lease, seen, stop = first.grant(600), threading.Event(), threading.Event()

    def ask(client):
        # The answer has to be made in the instant of the change, so many questions must be under way.
        method = client.channel.unary_unary(TIME_TO_LIVE)
        while not stop.is_set():
            for answer in [method.future(encode({1: lease}), timeout=30) for _ in range(50)]:
                if answer.exception() is None and Message(answer.result()).sint(3) == BOGUS_TTL:
                    seen.set()

    def move_once():
        leader, to = first.call(STATUS).uint(4), next(successors)
        if leader not in (0, to):
            move_leader(direct, leader, to)
        return seen.is_set()

    successors = cycle(direct)
    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask, client) for client in proxied.values()]
        try:
            wait_until(move_once, 90, "etcd's defect to show", ignoring=(grpc.RpcError,))
        finally:
            stop.set()
        for asker in askers:
            asker.result()
    # The last answers may all have been made in the old term, and the proxy learns of a new one only from traffic.
    for client in proxied.values():
        client.call(STATUS)

    invalid = finding(proxy, "lease-ttl-invalid")
    assert not invalid["injected"]
    assert f"{BOGUS_TTL}s left, which is more than its grant of 600s" in invalid["summary"]
    wait_until(lambda: any("the term went from" in words(found) for found in proxy.findings(kind="lease-ttl-invalid")))
    assert "3.4.32" in invalid["advice"] and "3.5.14" in invalid["advice"]


def test_the_scenarios_give_the_bogus_ttl_and_the_fixed_servers_error(etcd, start, run_proxy):
    old = run_proxy("--upstream", etcd.address, "--rules", "bogus-lease-ttl")
    lease = start(EtcdClient(old.address)).grant(60)
    printed = etcdctl(old.address, "lease", "timetolive", f"{lease:x}").stdout
    assert f"granted with TTL(60s), remaining({BOGUS_TTL}s)" in printed
    assert finding(old, "lease-ttl-invalid")["injected"]

    fixed = run_proxy("--upstream", etcd.address, "--rules", "lease-leader-changed")
    client = start(EtcdClient(fixed.address))
    error = fails(lambda: [client.time_to_live(lease) for _ in range(2)])
    assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, "etcdserver: leader changed")
    assert 0 < client.time_to_live(lease) <= 60
    assert alarms(fixed) == set()


def test_leases_that_end_on_purpose_raise_no_alarm(etcd, start, run_proxy):
    proxy = run_proxy("--upstream", etcd.address)
    client = start(EtcdClient(proxy.address))
    revoked, revoked_elsewhere, let_go, never_renewed = (
        client.grant(60),
        client.grant(60),
        client.grant(2),
        client.grant(2),
    )
    with client.keep_alive() as renewals:
        assert [renewals.renew(lease) for lease in (revoked, revoked_elsewhere, let_go)] == [60, 60, 2]
        client.revoke(revoked)
        etcd.ctl("lease", "revoke", f"{revoked_elsewhere:x}")
        assert [renewals.renew(lease) for lease in (revoked, revoked_elsewhere)] == [0, 0]
        wait_until(lambda: {client.time_to_live(lease) for lease in (let_go, never_renewed)} == {-1}, interval=0.2)

    wait_until(lambda: len(proxy.events("lease")) == 8)
    ended = {int(event["lease"], 16): event["action"] for event in proxy.events("lease")[4:]}
    assert ended == {revoked: "revoked", revoked_elsewhere: "revoked", let_go: "expired", never_renewed: "expired"}
    assert alarms(proxy) == set()


def test_one_leader_change_is_an_event_and_three_are_churn(etcd_cluster, start, run_proxy, tmp_path):
    proxy = one_listener_a_member(run_proxy, tmp_path, etcd_cluster)
    clients = members_by_id(start, proxy.addresses.values())
    # The proxy does not see these calls, so it knows no reason for the elections.
    direct = members_by_id(start, [member.address for member in etcd_cluster])
    first = next(iter(clients.values()))
    lease, term = first.grant(600), first.call(STATUS).uint(6)

    def change_leader():
        leader = first.call(STATUS).uint(4)
        move_leader(direct, leader, next(member for member in clients if member != leader))
        for client in clients.values():
            wait_until(lambda client=client: client.put("key", "value", timeout=10), ignoring=(grpc.RpcError,))

    change_leader()
    assert first.time_to_live(lease) <= 601
    assert proxy.wait_for("leader", previous_term=term)["term"] == term + 1
    assert len(proxy.events("leader")) == 1
    assert alarms(proxy) == set()

    change_leader()
    change_leader()
    assert "3 elections" in finding(proxy, "leader-churn", severity="warning")["summary"]
    assert alarms(proxy) == {"leader-churn"}
