"""The scenarios of hops and servers, beside the real programs whose failures they stand for."""

import re

import grpc
import pytest

from tests.support import net
from tests.support.gateways import Envoy
from tests.support.grpc_client import Client
from tests.support.grpc_service import COUNT, ECHO, QUIET, Service
from tests.support.hops import HAProxy, Nginx
from tests.support.scenarios import hurried

BUSY = (COUNT, b"10000 1 0.05")
# For an HTTP error. On a streaming call, grpcio misses its status whenever the whole answer comes before it asks.
UNARY = (ECHO, b"hello")
HTTP1 = {"explicit_http_config": {"http_protocol_options": {}}}
AGEING = [("grpc.max_connection_age_ms", 2000), ("grpc.max_connection_age_grace_ms", 500)]
# What these programs do otherwise. The scenarios' comments say so.
NEWER_ENVOY = {"resets": ["INTERNAL_ERROR"]}
GRPCIO = {"text": "max connection age", "ended": "trailers", "resets": ["NO_ERROR"]}


def balancer_with_a_timeout(start, service):
    return start(HAProxy(service.address, mode="tcp", settings="timeout server 2s"))


def mesh_with_a_stream_duration(start, service):
    return start(Envoy(service.address, manager={"common_http_protocol_options": {"max_stream_duration": "2s"}}))


def mesh_with_a_route_timeout(start, service):
    return start(Envoy(service.address, route={"timeout": "2s"}))


def ageing_server(start, _):
    return start(Service(options=AGEING))


def mesh_that_speaks_http1_within(start, service):
    return start(Envoy(start(Envoy(service.address)).address, protocol=HTTP1))


def web_proxy_with_no_backend(start, _):
    return start(Nginx(net.free_address()))


def what_the_client_meets(start, proxy, call):
    messages, client = [], start(Client(proxy.address))
    with pytest.raises(grpc.RpcError) as failure:
        messages.extend([client.unary(*call, timeout=30)] if call is UNARY else client.server_stream(*call, timeout=30))
    return {
        "status": failure.value.code().name,
        "text": re.sub(r"127\.0\.0\.1:\d+|error code \d", "", failure.value.details()),
        "messages first": bool(messages),
        "ended": proxy.wait_for("call").ended,
        "resets": [own.code for own in proxy.events("rst_stream") if own.from_ != "client" and own.to != "upstream"],
        "goaways": [(own.code, own.debug) for own in proxy.events("goaway") if own.from_ != "client"],
    }


@pytest.mark.parametrize(
    ("scenario", "real", "call", "differences"),
    [
        ("idle-cut", balancer_with_a_timeout, (QUIET, b""), {}),
        ("mesh-stream-timeout", mesh_with_a_stream_duration, BUSY, NEWER_ENVOY),
        ("mesh-stream-timeout", mesh_with_a_route_timeout, BUSY, NEWER_ENVOY),
        ("max-connection-age", ageing_server, BUSY, GRPCIO),
        ("missing-trailers", mesh_that_speaks_http1_within, (COUNT, b"2"), {}),
        ("bad-gateway", web_proxy_with_no_backend, UNARY, {}),
    ],
)
def test_a_client_meets_the_same_as_in_the_real_failure(scenario, real, call, differences, start, h2scope_proxy):
    service = start(Service())
    witness = h2scope_proxy(real(start, service).address, no_probe=True)
    imitator = h2scope_proxy(service.address, no_probe=True)
    imitator.add_rules(hurried(scenario, 10))
    met, imitated = (what_the_client_meets(start, proxy, call) for proxy in (witness, imitator))
    assert met == imitated | differences
