"""Real servers that become slow, each in another place."""

import threading

import pytest

from tests.support import net
from tests.support.etcd_client import GRANT, RANGE, EtcdClient, prefix_end
from tests.support.grpc_client import Client
from tests.support.grpc_service import SLOW, Service
from tests.support.h2load import h2load
from tests.support.protobuf import encode
from tests.support.slow_disk import etcd_with_a_slow_disk, slow_syncs
from tests.support.waiting import repeating, wait_until


def told(proxy, kind, cause=None):
    def found():
        return [one for one in proxy.findings() if one.kind == kind and cause in (None, one.cause)]

    return wait_until(found, 90, lambda: str(proxy.findings()), interval=0.2)[0]


def settle(results):
    """With their pauses, so many calls take the seconds that make a habit."""
    wait_until(lambda: len(results) > 70, 60)


def test_a_slow_network(etcd, watch, start):
    network = watch(etcd.address)
    proxy = watch(network.address)
    client = start(EtcdClient(proxy.address))
    with repeating(lambda: client.get("key"), 0.05) as results:
        settle(results)
        network.add_rule({"at": "now", "do": {"delay": {"duration": "400ms"}}})
        assert "PINGs are slow too" in told(proxy, "slow-calls", "slow-network").summary


@pytest.mark.capture_differs("needs a probe: the disk's times are in etcd's metrics")
def test_a_slow_disk(watch, start):
    etcd = start(etcd_with_a_slow_disk(0.4))
    proxy = watch(etcd.address)
    client = start(EtcdClient(proxy.address))
    with repeating(lambda: client.put("key", "value"), 0.05) as results:
        settle(results)
        with slow_syncs(etcd):
            finding = told(proxy, "slow-calls", "slow-disk-or-quorum")
    assert "KV/Put" in finding.summary


def test_a_server_with_one_worker(watch, start):
    proxy = watch(start(Service(workers=1)).address)
    client = start(Client(proxy.address))
    with repeating(lambda: client.unary(SLOW, b"0.02"), 0.06) as results:
        settle(results)
        with repeating(lambda: client.unary(SLOW, b"0.02"), threads=30):
            assert "wait in a queue" in told(proxy, "slow-calls", "slow-queue").summary


def test_a_client_with_no_room_to_read(etcd, watch, start):
    start(EtcdClient(etcd.address)).put("key", "x" * 3000)
    proxy, is_slow = watch(etcd.address), threading.Event()
    far = watch(proxy.address)

    def read():
        # A window of 255 bytes, given back over a slow link.
        flags = ["--window-bits=8"] if is_slow.is_set() else []
        return h2load(far.address if is_slow.is_set() else proxy.address, RANGE, encode({1: "key"}), *flags, calls=1)

    far.add_rule({"at": "connect", "do": {"delay": {"duration": "20ms"}}})
    with repeating(read, 0.05) as results:
        settle(results)
        is_slow.set()
        assert "(h2load" in told(proxy, "slow-calls", "slow-client-reading").summary


@pytest.mark.parametrize("made", ["leases", "watches"])
def test_a_flood(etcd, watch, start, made):
    proxy = watch(etcd.address, key_depth=1)
    client = start(EtcdClient(proxy.address, options=[("grpc.primary_user_agent", "flooder/1")]))
    stream = start(client.watch("/jobs/0"))

    def make():
        if made == "leases":
            return h2load(proxy.address, GRANT, encode({1: 600}), "-Huser-agent: flooder/1", calls=300, streams=100)
        for number in range(300):
            stream.send(encode({1: {1: f"/jobs/{number}"}}))
        return [stream.response() for _ in range(300)]

    with repeating(make, 0.3):
        summary = told(proxy, "heavy-calls", "heavy-flood").summary
    assert (
        "(flooder/1" in summary and {"leases": " leases in ", "watches": " watches under /jobs/ in "}[made] in summary
    )


def test_a_list_with_no_limit_of_etcd_and_of_consul(etcd, consul, watch, start):
    store, agent = watch(etcd.address, key_depth=1), watch(consul.address, key_depth=1)
    client = start(EtcdClient(store.address))
    for number in range(8):
        client.put(f"/pods/name{number}", "x" * 300_000)
        consul.http(f"/v1/kv/pods/name{number}", "PUT", "x" * 300_000)

    def read_all():
        client.call(RANGE, {1: b"/pods/", 2: prefix_end(b"/pods/")})
        net.request(agent.address, "/v1/kv/pods/?recurse", headers={"user-agent": "template/1"})

    with repeating(read_all, 0.2):
        assert "Range under /pods/ with no limit again and again" in told(store, "heavy-calls").summary
        assert "(template/1) calls /v1/kv under pods/ for a whole tree" in told(agent, "heavy-calls").summary
