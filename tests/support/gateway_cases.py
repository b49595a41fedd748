"""Traffic that a hop ends, and the check of what h2scope then says. Traffic is a function of a `Client`."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grpc

from tests.support.etcd_client import EtcdClient
from tests.support.grpc_service import CHAT, COUNT, ECHO, JOIN, QUIET, SLOW
from tests.support.parity import compared
from tests.support.waiting import wait_until
from tests.support.watched import Watched, fails

_ATTEMPTS = 3
_PRODUCTS = {"Envoy", "Traefik", "Caddy", "Linkerd", "nginx", "HAProxy"}


class Told(NamedTuple):
    """One cause is the finding's own, and `advice` is in its advice. Several are all of its candidates."""

    causes: Sequence[str]
    advice: str
    sure: bool = True


def told(cause, advice):
    return Told([cause], advice)


def left_open(*causes, advice):
    """`advice` may be in a candidate's check."""
    return Told(causes, advice, sure=False)


def words_of(finding):
    candidates = [f"{one.summary} {one.check}" for one in finding.candidates or ()]
    return "\n".join([finding.summary, finding.advice, *candidates])


def _fits(finding, expected):
    if expected.sure:
        return [finding.cause] == expected.causes and not finding.candidates and expected.advice in finding.advice
    candidates = [one.cause for one in finding.candidates or ()]
    return candidates == list(expected.causes) and expected.advice in words_of(finding)


def check(hop, traffic: Sequence[Callable], expected):
    """On a loaded machine a timer can fire too late to look like one, so a miss is tried again with a new proxy."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return _check_once(hop, traffic, expected)
        except AssertionError:
            if not attempts_left:
                raise


def _check_once(hop, traffic, expected):
    with Watched(hop.address) as proxy, compared(proxy), EtcdClient(proxy.address) as client:
        for step in traffic:
            step(client)
        wait_until(lambda: any(_fits(one, expected) for one in proxy.findings()), 10, lambda: str(proxy.findings()))
    standing = [one for one in {one.id: one for one in proxy.events("finding")}.values() if not one.withdrawn]
    (finding,) = [one for one in standing if _fits(one, expected)]
    assert [one for one in standing if one is not finding and one.severity != "info"] == []
    assert [name for name in _PRODUCTS - {type(hop).__name__} if name in words_of(finding)] == []
    assert not proxy.events("internal_error")
    return finding


def works(client):
    assert client.unary(ECHO, b"hello") == b"hello"


def refused(client, message=b"hello", **options):
    fails(client.unary, ECHO, message, **options)


def too_large(client):
    refused(client, b"x" * 20_000)


def with_metadata(size):
    return lambda client: refused(client, metadata=[("token", "!" * size)])


def slow_answer(client):
    fails(client.unary, SLOW)


def quiet_response(client):
    fails(client.server_stream, QUIET)


def busy_response(client):
    fails(client.server_stream, COUNT, b"200 1 0.05")


def quiet_chat(client):
    with client.duplex(CHAT) as chat:
        chat.send(b"hello")
        fails(lambda: chat.call)


def _keep_busy(call, act, gap=0.05):
    deadline = time.monotonic() + 10
    while not call.done() and time.monotonic() < deadline:
        act()
        time.sleep(gap)  # the pace is the point
    assert call.done()


def busy_chat(client, size=1, gap=0.05):
    with client.duplex(CHAT) as chat:
        chat.send(b"x" * size)
        chat.receive()

        def exchange():
            chat.send(b"x" * size)
            with contextlib.suppress(grpc.RpcError):
                chat.receive()

        _keep_busy(chat.call, exchange, gap)


def upload(client):
    """A client stream that gets no answer, while other calls succeed."""
    with client.duplex(JOIN) as join:
        _keep_busy(join.call, lambda: (join.send(b"x"), works(client)))


def busy_watch(client):
    """Of a real etcd: events keep coming, while the request stays open and silent."""
    client.get("k")  # as a client must that watches from now
    with client.watch("k") as watch, contextlib.suppress(grpc.RpcError):
        for _ in range(200):
            client.put("k", "v")
            watch.changes()
            time.sleep(0.05)


def crowd(client):
    """Two streams stay open, and a third call is one too many."""
    with client.duplex(CHAT) as first, client.duplex(CHAT) as second:
        for chat in (first, second):
            chat.send(b"hello")
            chat.receive()
        refused(client)


def flood(client):
    for _ in range(4):
        with contextlib.suppress(grpc.RpcError):
            client.unary(ECHO)


@contextlib.contextmanager
def full_backlog():
    """The address of a port that drops every SYN."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        yield "{}:{}".format(*server.getsockname())
