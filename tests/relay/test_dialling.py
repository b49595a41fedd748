"""Names with several addresses, and upstreams that lead back to the proxy."""

import contextlib
import socket

import pytest

from h2scope.api import Proxy
from tests.support import net
from tests.support.cli import RunningProxy, h2scope
from tests.support.raw import RawServer, dial, read_to_end


@pytest.fixture
def addresses(monkeypatch):
    """The list of what `etcd.test` resolves to."""
    hosts, real = [], socket.getaddrinfo

    def resolver(host, *args, flags=0, **options):
        names = list(hosts) if host == "etcd.test" and not flags else [host]
        return [found for name in names for found in real(name, *args, flags=flags, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    return hosts


def black_hole(start, host, port):
    """A listener whose backlog is full answers no SYN."""
    listener = start(socket.create_server((host, port), backlog=0))
    start(socket.create_connection((host, port)))
    return listener


def assert_served(proxy, server, start):
    start(dial(proxy.address)).sendall(b"here")
    assert server.accept().recv(4) == b"here"


@pytest.mark.parametrize(("first", "error"), [("silent", "timed out"), ("refusing", "Connection refused")])
def test_a_dead_address_is_raced_and_named(first, error, addresses, start):
    server = start(RawServer())
    port = net.split(server.address)[1]
    if first == "silent":
        black_hole(start, "127.0.0.2", port)
    addresses += ["127.0.0.2", "127.0.0.1"]
    proxy = start(Proxy(f"etcd.test:{port}", connect_timeout="2s", no_probe=True))
    for _ in range(5):
        assert_served(proxy, server, start)
    finding = proxy.wait_for("finding")
    assert (finding.kind, finding.confidence, finding.count) == ("upstream-address-dead", "certain", 1)
    assert f"dialling 127.0.0.2:{port}: {error}" in finding.evidence and not proxy.events("connection_close")


def test_a_dead_address_that_comes_back_resolves_its_finding(addresses, start):
    first = start(RawServer())
    port = net.split(first.address)[1]
    addresses += ["127.0.0.2", "127.0.0.1"]
    proxy = start(Proxy(f"etcd.test:{port}", no_probe=True))
    assert_served(proxy, first, start)
    proxy.wait_for("finding", kind="upstream-address-dead", state="open")
    second = start(socket.create_server(("127.0.0.2", port)))
    first.socket.close()
    start(dial(proxy.address))
    start(second.accept()[0])
    assert "127.0.0.2" in proxy.wait_for("finding", state="resolved").summary


@pytest.mark.parametrize("hosts", [["::1", "127.0.0.1"], ["127.0.0.1", "127.0.0.2"]])
def test_localhost_and_an_address_that_was_never_needed_give_no_finding(hosts, addresses, start):
    server = start(RawServer())
    addresses += hosts
    with Proxy(f"etcd.test:{net.split(server.address)[1]}", no_probe=True, drain_time="0s") as proxy:
        for _ in range(3):
            assert_served(proxy, server, start)
    assert not proxy.events("finding")


def test_when_all_addresses_are_dead_the_upstream_is_down(addresses, start):
    addresses += ["127.0.0.2", "127.0.0.1"]
    with Proxy(f"etcd.test:{net.free_port()}", no_probe=True) as proxy:
        with pytest.raises(ConnectionResetError), dial(proxy.address) as client:
            client.recv(1)
        proxy.wait_for("connection_close")
    assert {finding.kind for finding in proxy.events("finding")} == {"upstream-down"}


def test_a_name_that_comes_to_lead_back_costs_one_connection_and_says_so(addresses, start):
    port = net.free_port()
    addresses.append("127.0.0.2")
    proxy = start(Proxy(f"etcd.test:{port}", listen=f"127.0.0.1:{port}"))
    addresses[:] = ["127.0.0.1"]
    with contextlib.suppress(ConnectionResetError):
        assert read_to_end(start(dial(proxy.address))) == (b"", "reset")
    finding = proxy.wait_for("finding")
    assert (finding.kind, finding.cause) == ("proxy-misconfigured", "proxy-loop")
    assert len(proxy.events("connection_open")) == len(proxy.events("finding")) == 1


def test_the_proxys_own_address_among_others_is_passed_over(addresses, start):
    port = net.free_port()
    server = start(socket.create_server(("127.0.0.2", port)))
    addresses += ["127.0.0.1", "127.0.0.2"]
    proxy = start(Proxy(f"etcd.test:{port}", listen=f"127.0.0.1:{port}", no_probe=True))
    start(dial(proxy.address)).sendall(b"here")
    assert start(server.accept()[0]).recv(4) == b"here" and len(proxy.events("connection_open")) == 1


def two_listeners(tmp_path, first, second):
    lines = [f"- {{listen: '{listen}', upstream: '{upstream}'}}" for listen, upstream in (first, second)]
    (config := tmp_path / "h2scope.yaml").write_text("\n".join(["no_probe: true", "listeners:", *lines]))
    return config


def test_a_loop_through_another_listener_is_refused_at_the_start(tmp_path):
    one, two = net.free_port(), net.free_port()
    config = two_listeners(tmp_path, (one, f"localhost:{two}"), (two, f"localhost:{one}"))
    done = h2scope("run", "--config", config, "--admin", "off")
    assert done.returncode != 0 and "which would loop" in done.stderr and "Traceback" not in done.stderr


def test_a_loop_through_a_link_to_its_own_socket_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "own")
    done = h2scope("run", "--listen", f"unix:{tmp_path}/own", "--upstream", f"unix:{tmp_path}/link", "--admin", "off")
    assert "which would loop" in done.stderr and not (tmp_path / "own").exists()


def test_one_listener_may_be_the_upstream_of_another(start, tmp_path):
    server, one, two = start(RawServer()), net.free_port(), net.free_port()
    config = two_listeners(tmp_path, (one, f"localhost:{two}"), (two, server.address))
    assert_served(start(RunningProxy("--config", config)), server, start)
