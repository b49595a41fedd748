"""Limits on streams, windows and sizes; answers that are not gRPC; and statuses that a server gives."""

import json
import secrets

import grpc
import pytest

from tests.support import net, node, scripted
from tests.support.etcd import Etcd
from tests.support.etcd_client import PUT, RANGE, EtcdClient
from tests.support.grpc_service import COUNT, ECHO, QUIET, SIZED, STATUS
from tests.support.hops import HAProxy, Nghttpx, Nginx
from tests.support.protobuf import encode
from tests.support.watched import fails

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 65535)]


def test_stream_slots_full(start, watch):
    proxy = watch(start(Etcd("--max-concurrent-streams=2")).address)
    client = start(EtcdClient(proxy.address))
    watches = [start(client.watch(key)) for key in ("a", "b")]
    assert fails(client.get, "a", timeout=0.3).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    proxy.expect("stream-limit", f"ll {len(watches)} stream slots", "Watch", "--max-concurrent-streams")


def test_burst_before_settings(start, watch, server):
    nginx = start(Nginx(server.address, server="http2_max_concurrent_streams 1;"))
    proxy = watch(nginx.address)
    start(net.connect(proxy.address)).sendall(scripted.opening(*(scripted.request(QUIET, n) for n in (1, 3, 5))))
    proxy.expect("stream-limit", "refused", "allows 1 stream at once", "safe to retry")


def test_reader_that_stopped_reading(through, server):
    proxy, client = through(server.address, options=SMALL_WINDOW)
    call = client.server_stream(COUNT, b"1000 50000")
    next(call)
    client.unary(ECHO)
    proxy.expect("flow-stall", "The client has stopped reading", COUNT)


def test_stalled_reader_behind_nghttpx_is_not_blamed_on_a_timer(start, through, server):
    proxy, client = through(start(Nghttpx(server.address, "--stream-write-timeout=1s")).address, options=SMALL_WINDOW)
    call = client.server_stream(COUNT, b"1000 50000")
    next(call)
    proxy.expect("flow-stall", "The client has stopped reading", "RST_STREAM INTERNAL_ERROR")


@pytest.mark.parametrize("code", ["FLOW_CONTROL_ERROR", "COMPRESSION_ERROR"])
def test_window_or_hpack_complaint(through, server, code):
    proxy, client = through(server.address, rules=[{"at": "response", "times": 1, "do": {"goaway": {"code": code}}}])
    call = client.server_stream(QUIET)
    proxy.expect("protocol-violation", code, "Remove the rule", injected=True)
    call.cancel()


def test_request_too_large_for_grpc(through, server):
    proxy, client = through(server.address)
    fails(client.unary, ECHO, bytes(5_000_000))
    proxy.expect("message-too-large", "a request of 4.8MiB")


@pytest.mark.parametrize(("size", "words"), [(1_700_000, "request is too large"), (2_500_000, "larger than max")])
def test_request_too_large_for_etcd(through, plain_etcd, size, words):
    proxy, client = through(plain_etcd.address)
    fails(client.unary, PUT, encode({1: b"k", 2: bytes(size)}))
    proxy.expect("message-too-large", words, "--max-request-bytes")


def test_response_too_large_for_grpcio(through, server):
    proxy, client = through(server.address)
    fails(client.unary, SIZED, b"9000000")
    proxy.expect("message-too-large", "The client", "9000000", "grpc.max_receive_message_length")


def test_response_too_large_for_grpc_js(watch, server):
    proxy = watch(server.address)
    assert node.call(proxy.address, SIZED, b"9000000")["name"] == "RESOURCE_EXHAUSTED"
    proxy.expect("message-too-large", "The client", "9000000")


@pytest.mark.parametrize(
    ("hop", "advice"),
    [(None, "grpc.max_metadata_size"), (Nginx, "large_client_header_buffers"), (HAProxy, "tune.bufsize")],
)
def test_metadata_too_large(start, through, server, hop, advice):
    proxy, client = through(start(hop(server.address)).address if hop else server.address)
    token = secrets.token_hex(12_000)
    fails(client.unary, ECHO, metadata=[("token", token)])
    proxy.expect("metadata-too-large", advice)
    assert token[:32] not in proxy.log()


def test_error_text_over_the_clients_limit(through, server):
    proxy, client = through(server.address)
    fails(client.unary, STATUS, b"NOT_FOUND " + b"x" * 20_000)
    proxy.expect("metadata-too-large", "never sees the real status")


@pytest.mark.parametrize("hop", [Nginx, HAProxy, Nghttpx])
def test_dead_backend(start, through, hop):
    options = {"settings": "retries 0"} if hop is HAProxy else {}
    proxy, client = through(start(hop(net.free_address(), **options)).address)
    fails(client.unary, ECHO)
    proxy.expect("upstream-down", "cannot reach the server behind it")


def test_dead_backend_of_a_tcp_balancer(start, through):
    proxy, client = through(start(HAProxy(net.free_address(), mode="tcp", settings="retries 0")).address)
    fails(client.unary, ECHO)
    proxy.expect("upstream-down", "without a byte", "load balancer")


def test_http1_listener(start, through):
    proxy, client = through(start(Nginx(listen="", location="return 200;")).address)
    fails(client.unary, ECHO)
    proxy.expect("not-grpc", "HTTP/1, status 400", "nginx")


@pytest.mark.parametrize(("backend", "status"), [("plain_etcd", "HTTP 404"), ("server", "HTTP 0")])
def test_http1_hop_behind(request, start, through, backend, status):
    nginx = start(Nginx(location=f"proxy_pass http://{request.getfixturevalue(backend).address};"))
    proxy, client = through(nginx.address)
    fails(client.unary, RANGE)
    proxy.expect("not-grpc", status, "grpc_pass instead of proxy_pass")


def test_web_page_without_trailers(start, through):
    proxy, client = through(start(Nginx(location="return 200 hello;")).address)
    fails(client.unary, ECHO)
    proxy.expect("missing-trailers", "web page")


def test_hop_that_drops_trailers(through, server):
    proxy, client = through(server.address, rules=[{"at": "trailers", "do": "end_stream"}])
    fails(client.unary, ECHO)
    proxy.expect("missing-trailers", "without a gRPC status", injected=True)


def test_metadata_that_nginx_drops(start, through, server):
    proxy, client = through(start(Nginx(server.address)).address)
    fails(client.unary, STATUS, b"UNAUTHENTICATED no key", metadata=[("api_key", "canary-key")])
    proxy.expect("failing-calls", "underscores_in_headers")
    assert "canary-key" not in proxy.log()


def test_socket_path_as_authority(through, server):
    rule = {"do": {"rst_stream": {"code": "PROTOCOL_ERROR"}}}
    proxy, client = through(server.address, rules=[rule], options=[("grpc.default_authority", "run%2Fetcd.sock")])
    fails(client.unary, ECHO)
    proxy.expect("protocol-violation", "run%2Fetcd.sock", "localhost", injected=True)


def test_quota_full(start, through):
    proxy, client = through(start(Etcd("--quota-backend-bytes=1048576")).address)
    fails(lambda: (client.unary(PUT, encode({1: b"k", 2: bytes(500_000)})) for _ in range(50)))
    proxy.expect("etcd-alarm", "database space exceeded", "alarm disarm", severity="error")


def test_login_missing_or_expired(etcd, through):
    for command in ("user add root:secret", "user grant-role root root", "auth enable"):
        etcd.ctl(*command.split())
    proxy, client = through(etcd.address)
    fails(client.unary, RANGE, encode({1: b"k"}))
    fails(client.unary, RANGE, encode({1: b"k"}), metadata=[("token", "stale.1")])
    for words, setting in (("user name is empty", "--user"), ("invalid auth token", "--auth-token-ttl")):
        proxy.expect("failing-calls", words, setting)


def test_xds_shedding(through, server):
    status = {"code": "RESOURCE_EXHAUSTED", "message": "this server has too many xDS streams open, please try another"}
    proxy, client = through(server.address, rules=[{"do": {"status": status}}])
    fails(client.unary, ECHO)
    proxy.expect("failing-calls", "shedding load", injected=True)


def test_corruption_alarm(etcd, through):
    proxy, client = through(etcd.address)
    client.unary(PUT, encode({1: b"k"}))
    member = json.loads(etcd.ctl("member", "list", "--write-out=json").stdout)["members"][0]["ID"]
    activate, corrupt = 1, 2
    client.unary("/etcdserverpb.Maintenance/Alarm", encode({1: activate, 2: member, 3: corrupt}))
    fails(client.unary, PUT, encode({1: b"k"}))
    proxy.expect("etcd-alarm", "corrupt cluster", "CORRUPT alarm", "Replace that member", severity="error")
