"""`explain` on the logs of real proxies, around a real nginx and before a real etcd."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from threading import Barrier

import grpc
import pytest

from tests.support.cli import h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import RANGE, WATCH, EtcdClient
from tests.support.hops import Nginx
from tests.support.waiting import wait_until

ROUTES = 11
both_ways = pytest.mark.parametrize("flags", [(), ("--log-calls",)], ids=["failures", "all-calls"])


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as member:
        yield member


class Routes:
    """Route N goes through front/rN, an nginx with a timer of a second, and back/rN."""

    def __init__(self, etcd, start, run_proxy, folder, count, flags):
        def proxy(name, upstreams):
            listeners = [{"name": f"r{n}", "listen": "127.0.0.1:0", "upstream": to} for n, to in enumerate(upstreams)]
            (folder / f"{name}.yaml").write_text(json.dumps({"version": 1, "listeners": listeners}))
            options = ("--config", folder / f"{name}.yaml", "--log", folder / f"{name}.log", "--faults=api", *flags)
            return run_proxy(f"--name={name}", *options)

        self.folder = folder
        self.back = proxy("back", [etcd.address] * count)
        hops = [start(Nginx(address, location="grpc_read_timeout 1s;")) for address in self.back.addresses.values()]
        self.front = proxy("front", [hop.address for hop in hops])

    def lose_a_watch(self, route=0, key="quiet", ready=lambda: None):
        with EtcdClient(self.front.addresses[f"r{route}"]) as client:
            for size in range(1, 6):
                client.get(key + "k" * size, wait_for_ready=True, timeout=30)
            ready()
            with client.watch(key) as watch, pytest.raises(grpc.RpcError):
                watch.response()
        self.back.wait_for("call", method=WATCH, listener=f"r{route}")

    def stop(self):
        self.front.stop()
        self.back.stop()

    def account(self, skew=0.0):
        """With the clock behind the hop set ahead."""
        lines = [json.loads(line) for line in (self.folder / "back.log").read_text().splitlines()]
        for event in lines:
            for name in {"time", "started", "first_seen", "last_seen"} & event.keys():
                event[name] = (datetime.fromisoformat(event[name]) + timedelta(seconds=skew)).isoformat()
        (self.folder / "skewed.log").write_text("".join(json.dumps(event) + "\n" for event in lines))
        return json.loads(h2scope("explain", "--json", self.folder / "front.log", self.folder / "skewed.log").stdout)


@pytest.fixture
def routes(etcd, start, run_proxy, tmp_path):
    return lambda count, *flags: Routes(etcd, start, run_proxy, tmp_path, count, flags)


def of_kind(account, kind):
    return [finding for finding in account["findings"] if finding["kind"] == kind]


def true_routes(account, skew):
    """The routes that were paired. No path, skew or hop-fault may be false."""
    names = [path["front"].removeprefix("front/") for path in account["paths"]]
    assert [path["back"] for path in account["paths"]] == [f"back/{name}" for name in names]
    assert all(abs(path["skew_s"] - skew) < 0.1 for path in account["paths"])
    assert {fault["listener"] for fault in of_kind(account, "hop-fault")} <= set(names)
    return names


def test_an_impossible_ttl_is_not_told_as_an_expiry(etcd, run_proxy, tmp_path):
    proxy = run_proxy("--upstream", etcd.address, "--faults=api", "--log", tmp_path / "log")
    match = {"method": "*/LeaseKeepAlive"}
    proxy.arm({"name": "ttl", "match": match, "at": "response_message", "do": {"set": {"TTL": 9223372036}}})
    with EtcdClient(proxy.address) as client:
        lease = client.grant(60)
        with client.keep_alive() as stream:
            assert stream.renew(lease) == 9223372036
    proxy.wait_for("finding")
    proxy.stop()
    text = h2scope("explain", tmp_path / "log").stdout
    assert "a lease was answered with an impossible TTL" in text and "a lease expired" not in text


@both_ways
def test_parallel_routes_that_are_used_in_turn_are_each_paired(routes, flags):
    scene = routes(ROUTES, *flags)
    for route in range(ROUTES):
        scene.lose_a_watch(route)
    scene.stop()
    for skew in (0, 3.9):
        account = scene.account(skew)
        assert len(true_routes(account, skew)) == ROUTES
        assert [fault["severity"] for fault in of_kind(account, "hop-fault")] == ["error"] * ROUTES


@both_ways
@pytest.mark.parametrize("alike", [True, False], ids=["alike", "different-keys"])
def test_parallel_routes_that_are_used_at_once(routes, flags, alike):
    scene, together = routes(ROUTES, *flags), Barrier(ROUTES, timeout=60)
    with ThreadPoolExecutor(ROUTES) as pool:
        keys = ["quiet" + ("" if alike else "x" * 10 * route) for route in range(ROUTES)]
        list(pool.map(lambda route: scene.lose_a_watch(route, keys[route], together.wait), range(ROUTES)))
    scene.stop()
    for skew in (0, -600):
        account = scene.account(skew)
        paired = true_routes(account, skew)
        assert len(paired) == ROUTES or (alike and any("too alike to tell" in note for note in account["notes"]))


@both_ways
@pytest.mark.parametrize("fault", [{"rst_stream": {"code": "INTERNAL_ERROR"}}, {"close": {"how": "reset"}}], ids=str)
def test_nginxs_timer_follows_from_the_hop_and_a_rules_502s_do_not(routes, flags, fault):
    scene = routes(1, *flags)
    scene.lose_a_watch()
    when = {"at": "connect"} if "close" in fault else {"match": {"method": RANGE}}
    scene.back.arm({"name": "mine", "do": fault, **when})
    with EtcdClient(scene.front.address) as client:
        for _ in range(3):
            with pytest.raises(grpc.RpcError, match="502"):
                client.get("k", timeout=30)
    scene.stop()
    account = scene.account()
    (hop_fault,), (timer,) = of_kind(account, "hop-fault"), of_kind(account, "stream-timeout")
    assert (hop_fault["count"], hop_fault["injected"], hop_fault["caused_by"]) == (1, False, None)
    assert "grpc_read_timeout" in hop_fault["advice"]
    assert "HAProxy" not in hop_fault["advice"] and "Envoy" not in hop_fault["advice"]
    assert (timer["caused_by"], timer["injected"]) == (hop_fault["id"], False)
    others = [finding for finding in account["findings"] if finding not in (hop_fault, timer)]
    assert any(finding["proxy"] == "front" for finding in others)
    assert all(finding["injected"] and finding["caused_by"] != hop_fault["id"] for finding in others), others


@both_ways
def test_a_rule_that_starves_nginx_is_not_the_hops_fault(routes, flags):
    scene = routes(1, *flags)
    scene.back.arm({"name": "mine", "match": {"method": RANGE}, "at": "response", "do": {"stall": {"duration": "2s"}}})
    with EtcdClient(scene.front.address) as client, pytest.raises(grpc.RpcError, match="504"):
        client.get("k", timeout=30)
    scene.back.wait_for("connection_close")
    scene.stop()
    account = scene.account()
    assert of_kind(account, "hop-fault") == []
    assert account["findings"] and all(finding["injected"] for finding in account["findings"])


@pytest.mark.parametrize("killed", [False, True])
def test_a_proxy_that_no_client_reached(etcd, run_proxy, tmp_path, killed):
    proxy = run_proxy("--upstream", etcd.address, "--name=lonely", "--log", tmp_path / "log")
    wait_until((tmp_path / "log").read_text)
    proxy.kill() if killed else proxy.stop()
    text = h2scope("explain", tmp_path / "log").stdout
    assert "No client connected" in text and "No incident" not in text
