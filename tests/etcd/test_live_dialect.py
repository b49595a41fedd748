"""What the proxy reads from real etcd's answers, and what rules can do with its messages."""

import grpc
import pytest

from tests.support.etcd import Etcd, etcdctl
from tests.support.etcd_client import COMPACT, GRANT, MEMBER_LIST, PUT, RANGE, TXN, WATCH, EtcdClient
from tests.support.etcd_live import alarms, fails, finding
from tests.support.protobuf import encode


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as shared:
        yield shared


@pytest.fixture
def proxy(etcd, run_proxy):
    return run_proxy("--upstream", etcd.address, "--faults", "api")


@pytest.fixture
def client(proxy, start):
    return start(EtcdClient(proxy.address))


def test_a_watch_on_a_compacted_revision_is_cancelled(proxy, client):
    first, _, last = (client.put("private", "value") for _ in range(3))
    client.call(COMPACT, {1: last})
    with client.watch("private", start_revision=first) as watch:
        assert watch.response().uint(5) == last
    ended = proxy.wait_for("watch", action="ended")
    assert (ended["start_revision"], ended["compact_revision"], ended["by_server"]) == (first, last, True)
    assert f"revision {last}" in finding(proxy, "watch-cancelled")["evidence"][1]
    assert "private" not in "".join(proxy.lines)


def test_a_refused_watch_has_its_reason_and_one_that_the_client_ends_is_no_finding(proxy, client):
    with client.watch("key") as watch:
        watch.send(encode({2: {1: watch.created.sint(2)}}))
        assert watch.response().uint(4)
    assert "reason" not in proxy.wait_for("watch", action="ended")
    assert alarms(proxy) == set()
    with client.watch("b", range_end=b"a") as refused:
        assert refused.created.sint(2) == -1
    assert (
        finding(proxy, "watch-cancelled")["summary"]
        == "etcd refused a watch with `mvcc: watcher range is empty`: the range does not end after its key."
    )


def test_keys_are_logged_only_on_request_and_values_never(etcd, start, run_proxy):
    proxy = run_proxy("--upstream", etcd.address, "--log-keys", "--log-calls")
    client = start(EtcdClient(proxy.address))
    value = b"canary" * 200_000
    with client.watch("large") as watch:
        client.put("large", value)
        assert watch.changes()[0][2] == client.get("large") == value
    assert proxy.wait_for("watch", action="ended")["key"] == "large"
    member = f"{etcd.status()['header']['member_id']:x}"
    for method in (PUT, RANGE):
        assert proxy.wait_for("call", method=method)["detail"] == {"key": "large", "member": member}
    assert "canary" not in "".join(proxy.lines)


def test_an_etcd_error_is_explained(proxy, client):
    fails(client.put, "key", "value", lease=1234)
    call = proxy.wait_for("call", message="etcdserver: requested lease not found")
    assert "expired or was revoked" in call["detail"]["meaning"]


def test_the_member_list_leads_around_the_proxy_unless_a_rule_rewrites_it(etcd, proxy):
    assert etcd.url in etcdctl(proxy.address, "endpoint", "status", "--cluster").stdout
    bypass = finding(proxy, "proxy-bypass")
    assert bypass["severity"] == "info" and etcd.url in bypass["evidence"][0]

    url = f"http://{proxy.address}"
    rule = {"match": {"method": MEMBER_LIST}, "at": "response_message", "do": {"set": {"members.clientURLs": url}}}
    proxy.arm({"name": "advertise-the-proxy", **rule})
    assert url in etcdctl(proxy.address, "endpoint", "status", "--cluster").stdout
    proxy.wait_for("finding", id=bypass["id"], state="resolved")


def test_a_rule_matches_a_key_prefix_even_inside_a_transaction(etcd, proxy, client):
    refuse = {"status": {"code": "ABORTED", "message": "no"}}
    match = {"method": "/etcdserverpb.KV/*", "key": "/jobs/"}
    proxy.arm({"name": "jobs", "match": match, "at": "request_message", "do": refuse})
    assert client.put("/other/1", "value")
    assert fails(client.put, "/jobs/1", "value").code() == grpc.StatusCode.ABORTED
    assert fails(client.call, TXN, {2: {2: {1: b"/jobs/2", 2: b"value"}}}).code() == grpc.StatusCode.ABORTED
    assert etcd.ctl("get", "--prefix", "/jobs/").stdout == ""


def test_a_rule_matches_fields_and_sets_those_of_a_request(proxy, client):
    match = {"method": GRANT, "fields": {"TTL": 60}}
    proxy.arm({"name": "short-leases", "match": match, "at": "request_message", "do": {"set": {"TTL": 5}}})
    assert [client.call(GRANT, {1: ttl}).sint(3) for ttl in (59, 60)] == [59, 5]


def test_a_rule_drops_the_watch_events_of_one_key(proxy, client):
    match = {"method": WATCH, "key": "/lost", "fields": {"events.type": "PUT"}}
    proxy.arm({"name": "lose-events", "match": match, "at": "response_message", "do": "drop"})
    with client.watch("/l", range_end=b"/m") as watch:
        client.put("/lost", "1")
        proxy.wait_for("fault", rule="lose-events")
        client.put("/last", "2")
        assert [key for _, key, _ in watch.changes()] == [b"/last"]


def test_a_forged_term_reaches_the_client_and_is_not_believed_afterwards(proxy, client):
    term = client.call(RANGE, {1: b"key"}).message(1).uint(4)
    rule = {"match": {"method": RANGE}, "at": "response_message", "times": 1, "do": {"set": {"header.raft_term": 900}}}
    proxy.arm({"name": "forge-term", **rule})
    assert [client.call(RANGE, {1: b"key"}).message(1).uint(4) for _ in range(2)] == [900, term]
    assert finding(proxy, "leader-churn")["injected"]
    assert f"}} {term}.0\n" in "".join(line for line in proxy.metrics().text.splitlines(True) if "term{" in line)
