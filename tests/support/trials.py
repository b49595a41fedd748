"""Traffic that runs into a hop's timers and limits, and the check of what h2scope makes of it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import grpc

from tests.support.grpc_service import CHAT, COUNT, ECHO, QUIET, SLOW, STATUS
from tests.support.waiting import wait_until
from tests.support.watched import fails

PRODUCTS = ("nginx", "HAProxy", "nghttpx", "Envoy", "Traefik", "Caddy", "Linkerd", "AWS")
# grpcio would otherwise widen its windows for a response that nobody reads.
FIXED_WINDOW = [("grpc.http2.bdp_probe", 0)]


class Trial(NamedTuple):
    """`among` are the candidates that a `possible` finding must have. Without any, it must be `likely` or `certain`."""

    config: object
    traffic: Callable
    cause: str
    words: str
    among: tuple[str, ...] = ()


def named(proxy, product, cause, words, among=(), provoke=lambda: None):
    """The finding with this cause. `provoke` is repeated, since a late timer or a sampled success can miss."""

    def is_right(one):
        text = " ".join([one.advice, *(candidate.check for candidate in one.candidates)])
        is_weighed = set(among) <= {candidate.cause for candidate in one.candidates}
        return one.cause == cause and words in text and is_weighed and (one.confidence == "possible") == bool(among)

    def standing():
        return [one for one in proxy.findings() if not one.withdrawn]

    for _ in range(6):
        provoke()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: any(map(is_right, standing())), 0.5)
            break
    finding = wait_until(lambda: next(filter(is_right, standing()), None), 5, lambda: f"{cause} in {standing()}")
    assert [one for one in standing() if one.id != finding.id and one.severity != "info"] == [], standing()
    assert [other for other in PRODUCTS if other in finding.advice and other != product] == []
    assert not proxy.events("internal_error")
    return finding


def run(trial, product, proxy, client):
    return named(proxy, product, trial.cause, trial.words, trial.among, lambda: trial.traffic(client))


def one_call(client):
    fails(client.unary, ECHO)


def quiet_response(client):
    fails(client.server_stream, QUIET)


def quiet_request(client):
    """The response flows all the while."""
    call = client.duplex(COUNT)
    call.send(b"100 1 0.15")
    fails(lambda: call.call)


def quiet_both_ways(client):
    call = client.duplex(CHAT)
    call.send(b"hello")
    fails(lambda: call.call)


def no_answer(client):
    fails(client.unary, SLOW)


def no_answer_beside_successes(client):
    slow = client.channel.unary_unary(SLOW).future(b"")
    wait_until(lambda: client.unary(ECHO, b"x") and slow.done(), interval=0.1)


def with_metadata(size, count=1):
    return lambda client: fails(client.unary, ECHO, metadata=[(f"m{n}", "~" * size) for n in range(count)])


def long_error(size):
    def traffic(client):
        client.unary(ECHO)
        assert fails(client.unary, STATUS, b"NOT_FOUND " + b"x" * size).code() != grpc.StatusCode.NOT_FOUND

    return traffic


def beside_a_stream(client):
    """One call succeeds alone, and one fails while a stream is open."""

    def opened():
        stream = client.server_stream(QUIET, b"x")
        return next(stream) and stream

    wait_until(lambda: client.unary(ECHO, b"x"), ignoring=(grpc.RpcError,))
    stream = wait_until(opened, ignoring=(grpc.RpcError,))
    fails(client.unary, ECHO)
    stream.cancel()
