"""Healthy traffic raises no alarm, and an outage only once it outlasts a restart."""

import pytest

from tests.support import net, node
from tests.support.etcd import Etcd, etcdctl, etcdctl_process, tls_flags
from tests.support.etcd_client import RANGE, WATCH, EtcdClient
from tests.support.grpc_service import STATUS
from tests.support.protobuf import encode
from tests.support.watched import ends_tls, fails


@pytest.mark.parametrize("mode", ["plaintext", "terminated", "passthrough"])
def test_mixed_traffic_and_a_restart(start, watch, certs, mode):
    secure = mode != "plaintext"
    etcd = start(Etcd(tls=certs.server if secure else None))
    ending = {"cacert": certs.ca, **ends_tls(certs.server)}
    proxy = watch(etcd.address, **(ending if mode == "terminated" else {}))
    url, flags = (f"https://{proxy.address}", tls_flags(certs.client)[:1]) if secure else (proxy.address, [])
    client = start(EtcdClient(proxy.address, ca=certs.ca if secure else None))

    quiet = start(client.watch("quiet"))
    with etcdctl_process(url, *flags, "watch", "k") as leaving:
        for command in ("put k v", "get k", "lease grant 60", "lock held true", "del k"):
            etcdctl(url, *flags, *command.split())
        leaving.kill()
    client.watch("cancelled").cancel()
    assert fails(client.revoke, 12345).code().name == "NOT_FOUND"
    js = ["--cacert", certs.ca] if secure else []
    named = proxy.address.replace("127.0.0.1", "localhost")
    assert node.call(named, RANGE, encode({1: b"k"}), *js)["name"] == "OK"
    with node.caller(
        named, WATCH, "--kind=bidi", "--keep-open", "--hex", encode({1: {1: b"k"}}).hex(), *js
    ) as js_watch:
        js_watch.wait_for("message")
    net.connect(proxy.address).close()
    if secure:
        for alpn in ([], ["h2"]):
            certs.client_context(alpn=alpn).wrap_socket(net.connect(named), server_hostname="localhost").close()
    assert net.request(proxy.address, "/health", tls=certs.client_context() if secure else None).status == 200

    etcd.stop()
    fails(lambda: quiet.call)
    etcd.start()
    client.put("k", "again", wait_for_ready=True, timeout=30)
    client.close()
    proxy.wait_idle()
    assert not proxy.alarms()


def test_statuses_that_applications_use_are_no_finding(through, server):
    proxy, client = through(server.address)
    for name in ("NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "ABORTED", "OUT_OF_RANGE"):
        for _ in range(5):
            fails(client.unary, STATUS, f"{name} as it should be".encode())
    client.close()
    proxy.wait_idle()
    assert not proxy.findings()


def test_outage_is_info_then_an_error_then_resolved(start, watch):
    etcd = Etcd()
    proxy = watch(etcd.address)
    with EtcdClient(proxy.address) as client:
        fails(client.get, "k")
    first = proxy.expect("upstream-down", "Connection refused")
    assert first.severity == "info"
    proxy.expect("upstream-down", "it has lasted", severity="error", id=first.id)
    start(etcd).ctl("put", "k", "v")
    etcdctl(proxy.address, "get", "k")
    proxy.expect("upstream-down", state="resolved", id=first.id)
