"""Failures that people have reported in public, as they met them."""

import contextlib
import http.client
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import net
from tests.support.etcd import Etcd, etcdctl_process
from tests.support.grpc_client import Client
from tests.support.hops import Nginx
from tests.support.waiting import wait_until
from tests.support.watched import text_of


def fetch(address, path, timeout=10, **headers):
    with contextlib.closing(http.client.HTTPConnection(*net.split(address), timeout=timeout)) as client:
        client.request("GET", path, headers=headers)
        answer = client.getresponse()
        answer.read()
        return answer


def echo(request, context):
    return request


def test_an_error_that_comes_in_gzip(watch, consul):
    proxy = watch(consul.address)
    answer = fetch(proxy.address, "/v1/kv/a?dc=gone", **{"Accept-Encoding": "gzip"})
    assert answer.headers["content-encoding"] == "gzip"
    proxy.expect("failing-calls", "primary_datacenter", cause="consul-no-datacenter")


@pytest.mark.parametrize("timeout", [1, 5])
def test_a_read_timeout_that_is_no_longer_than_a_blocking_querys_wait(watch, consul, timeout):
    proxy = watch(consul.address)
    index = fetch(proxy.address, "/v1/kv/a").headers["x-consul-index"]
    for _ in range(3):
        with contextlib.suppress(TimeoutError):
            fetch(proxy.address, f"/v1/kv/a?index={index}&wait=1100ms", timeout)
    proxy.wait_idle()
    if timeout == 1:
        proxy.expect("failing-calls", "a sixteenth", cause="consul-wait-over-read-timeout", confidence="likely")
    else:
        assert not proxy.findings()


@pytest.mark.parametrize("advertised", ["http://0.0.0.0:2379", None])
def test_clients_that_follow_the_advertised_address(start, watch, advertised):
    etcd = start(Etcd("--enable-v2", *([f"--advertise-client-urls={advertised}"] if advertised else [])))
    proxy = watch(etcd.address)
    for _ in range(2):
        fetch(proxy.address, "/v2/members")
    proxy.wait_idle()
    if advertised:
        proxy.expect("etcd-advertised-address", advertised, "--advertise-client-urls", severity="warning")
    else:
        assert not proxy.findings()


def test_a_value_over_consuls_limit_is_told_with_its_whole_size(watch, consul):
    proxy = watch(consul.address)
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(proxy.address)) as client:
        client.request("PUT", "/v1/kv/a", bytes(560 * 1024))
        client.getresponse()
    proxy.expect("message-too-large", "560KiB", "kv_max_value_size", beside=["connection-cut"])


def test_calls_to_an_api_that_is_gone_count_as_failed(watch, etcd):
    proxy = watch(etcd.address)
    for _ in range(3):
        fetch(proxy.address, "/v2/keys/a")
    finding = proxy.expect("failing-calls", cause="etcd-v2-off", count=3)
    assert "no call succeeded" in text_of(finding)
    assert [(call.http_status, call.routine) for call in proxy.events("call")] == [(404, False)] * 3


def test_a_blocking_query_that_outlasts_nginxs_read_timeout(start, watch, consul):
    hop = start(Nginx(listen="", location=f"proxy_pass http://{consul.address}; proxy_read_timeout 1s;"))
    proxy = watch(hop.address)
    index = fetch(proxy.address, "/v1/kv/a").headers["x-consul-index"]
    for _ in range(3):
        assert fetch(proxy.address, f"/v1/kv/a?index={index}&wait=60s").status == 504
    words = ("after 1s of silence", "proxy_read_timeout", "blocking query")
    finding = proxy.expect("stream-timeout", *words, cause="nginx-proxy-read-timeout", confidence="likely")
    assert "grpc_read_timeout" not in text_of(finding)


@pytest.mark.parametrize("buffering", ["on", "off"])
def test_a_json_watch_behind_a_proxy_that_buffers(start, watch, etcd, certs, buffering):
    location = f"proxy_pass http://{etcd.address}; proxy_http_version 1.1; proxy_buffering {buffering};"
    proxy = watch(f"https://{start(Nginx(listen='', tls=certs.server, location=location)).address}", cacert=certs.ca)
    fetch(proxy.address, "/version")
    with contextlib.closing(http.client.HTTPConnection(proxy.address)) as client:
        client.request("POST", "/v3/watch", '{"create_request": {"key": "YQ=="}}')
        if buffering == "on":
            proxy.expect("failing-calls", "proxy_buffering off", cause="etcd-watch-held-back")
        else:
            assert b"created" in client.getresponse().readline()
            assert not proxy.findings()


@pytest.mark.parametrize("loses_lease", [True, False])
def test_a_lock_whose_holder_wrote_its_key_without_the_lease(start, watch, etcd, loses_lease):
    start(etcdctl_process(etcd.address, "lock", "/job"))

    def claims():
        return etcd.ctl("get", "--prefix", "--keys-only", "/job").stdout.split()

    holder = wait_until(claims)[0]
    if loses_lease:
        etcd.ctl("put", holder, "node-a")
    proxy = watch(etcd.address)
    start(etcdctl_process(proxy.address, "lock", "/job"))
    wait_until(lambda: proxy.events("watch"))
    if loses_lease:
        assert "/job" not in text_of(proxy.expect("lock-without-lease", "1 claim behind", "Only if it is dead"))
    else:
        assert not proxy.findings()


def test_two_unlike_servers_on_one_port(watch):
    address, servers = net.free_address(), []
    handler = grpc.method_handlers_generic_handler("shop.Cart", {"Add": grpc.unary_unary_rpc_method_handler(echo)})
    for handlers in ([handler], []):
        servers.append(server := grpc.server(ThreadPoolExecutor(1), handlers))
        server.add_insecure_port(address)
        server.start()
    try:
        proxy = watch(address)

        def told_after_another_client():
            """Successes are sampled by the second, so the clients go on as real ones do."""
            with Client(proxy.address) as client:
                for _ in range(3):
                    with contextlib.suppress(grpc.RpcError):
                        client.unary("/shop.Cart/Add")
            return proxy.events("finding", cause="only-some-connections")

        wait_until(told_after_another_client)
        proxy.expect("failing-calls", "always succeed on", "grpc.so_reuseport", cause="only-some-connections")
    finally:
        for server in servers:
            server.stop(None)


def test_a_request_that_consul_cannot_decode_is_no_success(watch, consul):
    proxy = watch(consul.address)
    with contextlib.closing(http.client.HTTPConnection(proxy.address)) as client:
        for _ in range(3):
            client.request("PUT", "/v1/agent/service/register", '{"Name": "a", "Colour": "red"}')
            client.getresponse().read()
    proxy.expect("failing-calls", "no call succeeded", count=3)
