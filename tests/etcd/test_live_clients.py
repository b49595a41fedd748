"""Real clients with real bugs, and careful ones, in front of real etcd."""

import json

import pytest

from tests.etcd.conduct import CLIENT_KINDS
from tests.support import node
from tests.support.etcd import etcdctl_process
from tests.support.etcd_client import RANGE, EtcdClient
from tests.support.etcd_live import fails, finding, words
from tests.support.grpc_client import Client
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

AN_EVENT = {"match": {"method": "*/Watch", "fields": {"created": False}}, "at": "response_message", "do": "rst_stream"}
LOST_ANSWER = {"match": {"method": "*/Put"}, "at": "response", "times": 1, "do": "rst_stream"}


@pytest.fixture
def proxy(etcd, run_proxy):
    return run_proxy("--upstream", etcd.address, "--faults", "api")


@pytest.fixture
def direct(start, etcd):
    return start(EtcdClient(etcd.address))


def accused(proxy):
    """Once the run has ended, which decides all that was held back."""
    proxy.stop()
    assert not proxy.events("internal_error")
    return sorted(found["kind"] for found in proxy.findings() if found["kind"] in CLIENT_KINDS)


def test_npm_etcd3_loses_an_event_when_a_second_reset_follows_its_resume(proxy, direct):
    with node.script("worker.js", proxy.address) as worker:
        worker.wait_for("watching")
        proxy.arm(AN_EVENT | {"times": 2})
        lost = direct.put("jobs/a-secret-name", "1")
        gap = finding(proxy, "watch-gap")
        later = direct.put("jobs/b", "2")
        worker.wait_for("saw", revision=later)
        assert [event["revision"] for event in worker.events("saw")] == [later]
    assert (gap["confidence"], gap["severity"]) == ("certain", "error")
    assert f"never delivered: the watched keys changed at revision {lost}" in gap["evidence"]
    assert accused(proxy) == ["watch-gap"]
    assert "a-secret-name" not in json.dumps(proxy.events())


def test_npm_etcd3_survives_one_reset_and_applies_a_put_twice(proxy, direct):
    proxy.arm(AN_EVENT | {"times": 1}, LOST_ANSWER)
    with node.script("worker.js", proxy.address, "--put") as worker:
        written = worker.wait_for("wrote")["revision"]
        worker.wait_for("watching")
        worker.wait_for("saw", revision=direct.put("jobs/a", "1"))
    assert direct.call(RANGE, {1: "result"}).message(2).uint(4) == 2
    assert accused(proxy) == ["write-repeated"]
    assert str(written) in finding(proxy, "write-repeated")["summary"]
    assert proxy.events("watch", action="ended")[-1]["delivered_revision"] == written + 1


def test_etcdctl_resumes_its_watch_after_each_reset_and_is_not_accused(proxy, direct, start):
    start(etcdctl_process(proxy.address, "watch", "--prefix", "jobs/"))
    proxy.wait_for("watch", action="created")
    proxy.arm(AN_EVENT | {"times": 2, "do": {"status": {"code": "UNAVAILABLE"}}})
    direct.put("jobs/a", "1")
    wait_until(lambda: len(proxy.events("watch", action="created")) == 3)
    assert accused(proxy) == []


@pytest.mark.parametrize("reads_again", [False, True])
def test_grpcio_watches_again_from_now(proxy, start, reads_again):
    client = start(EtcdClient(proxy.address))
    watch = client.watch("leader")
    proxy.arm({"match": {"method": "*/Watch"}, "at": "now", "times": 1, "do": "rst_stream"})
    fails(watch.response)
    missed = client.put("leader", "b")
    if reads_again:
        client.get("leader")
    again = client.watch("leader")
    again.cancel()
    assert accused(proxy) == ["watch-gap"] * (not reads_again)
    assert reads_again or f"changed at revision {missed}" in words(finding(proxy, "watch-gap"))


def test_a_write_whose_answer_is_lost_behind_the_proxy_is_proved_by_revisions(proxy, run_proxy, start):
    front = run_proxy("--upstream", proxy.address)
    client = start(EtcdClient(front.address))
    proxy.arm(LOST_ANSWER)
    client.get("result")
    fails(client.put, "result", "done")
    client.put("result", "done")
    assert accused(front) == ["write-repeated"]
    found = finding(front, "write-repeated")
    assert not found["injected"]
    assert "accounts for 1 revision since" in words(found)


def test_npm_etcd3_stops_renewing_when_its_stream_ends_with_ok(proxy):
    clean_end = {"match": {"method": "*/LeaseKeepAlive"}, "at": {"age": "100ms"}, "do": {"status": {"code": "OK"}}}
    proxy.arm(clean_end | {"times": 1})
    with node.script("worker.js", proxy.address, "--lease", 3) as worker:
        worker.wait_for("lease-lost")
        assert finding(proxy, "lease-lost")["cause"] == "lease-client-stopped"


def test_grpcio_in_a_loop_is_a_storm_on_any_service(service, run_proxy, start):
    proxy = run_proxy("--upstream", service.address, "--faults", "api")
    client = start(Client(proxy.address))
    proxy.arm({"do": {"status": {"code": "UNAVAILABLE"}}})

    def try_again():
        for _ in range(200):
            fails(client.unary, "/shop.Orders/Place")
        return proxy.findings(kind="retry-storm")

    (storm,) = wait_until(try_again, 60, interval=0)
    assert "retries /shop.Orders/Place" in storm["summary"]
