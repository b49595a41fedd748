"""The rows of the gRPC libraries, against grpcio, grpc-js, and grpc-go as it runs in etcd and etcdctl."""

import json
import socket

import grpc
import pytest

from h2scope.builtin import CATALOGUE
from tests.support import net, node, scripted
from tests.support.etcd import Etcd, etcdctl_process
from tests.support.etcd_client import PUT
from tests.support.grpc_client import Client
from tests.support.grpc_service import COUNT, ECHO, QUIET, SIZED, SLOW, STATUS, Service
from tests.support.hops import Nginx
from tests.support.protobuf import encode
from tests.support.reflection import with_reflection
from tests.support.waiting import wait_until
from tests.support.watched import fails, text_of

GZIP = grpc.Compression.Gzip
SMALL = {"grpc.max_receive_message_length": 10_000, "grpc.max_send_message_length": 10_000}
IMPATIENT = {"grpc.keepalive_time_ms": 500, "grpc.keepalive_timeout_ms": 1000, "grpc.http2.ping_timeout_ms": 1000}
AGEING = {"grpc.max_connection_age_ms": 500, "grpc.max_connection_age_grace_ms": 500}
ENTRY = encode({1: b"key", 2: bytes(1000)})


def grpcio(options=(), **others):
    """With methods that are each broken in one way."""

    def broken(*_):
        raise ValueError("broken")

    def unwritten(_, context):
        context.set_code(grpc.StatusCode.UNIMPLEMENTED)
        context.set_details("Method not implemented!")
        raise NotImplementedError

    def forwards(request, context):
        with Client(service.address, options=[("grpc.max_receive_message_length", 100)]) as client:
            error = fails(client.unary, SIZED, request)
        context.abort(error.code(), error.details())

    class Unrouted(grpc.GenericRpcHandler):
        def service(self, details):
            return broken() if details.method.endswith("/Unrouted") else None

    service, unary = Service(options=list(dict(options).items()), **others), grpc.unary_unary_rpc_method_handler
    handlers = {
        "Throws": unary(broken),
        "Unreadable": unary(lambda request, _: request, request_deserializer=broken),
        "Unwritable": unary(lambda *_: None),
        "Unwritten": unary(unwritten),
        "Forwards": unary(forwards),
    }
    service.server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("test.Service", handlers), Unrouted()]
    )
    return service


class GrpcJs:
    def __init__(self, options=()):
        self.address = net.free_address()
        self.process = node.script("server.js", "--host", self.address, "--options", json.dumps(dict(options)))

    def __enter__(self):
        self.process.start().wait_for("listening")
        return self

    def __exit__(self, *exc_info):
        self.process.close()


@pytest.fixture(scope="module")
def core():
    with grpcio(SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def js():
    with GrpcJs(SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def go():
    with Etcd() as server:
        yield server


def found(proxy, cause, *phrases, sure=True, beside=()):
    """The finding with this cause, once it is as sure as that. Nothing else may raise an alarm."""

    def matching():
        return [one for one in proxy.findings() if one.cause == cause and (one.confidence != "possible") == sure]

    finding = wait_until(matching, 20, lambda: f"{cause} in {proxy.findings()}")[0]
    assert [phrase for phrase in phrases if phrase not in text_of(finding)] == [], finding
    others = [one for one in proxy.findings() if one.id != finding.id and not one.withdrawn]
    assert [one for one in others if one.severity != "info" and one.kind not in beside] == []
    assert not proxy.events("internal_error")
    return finding


def unary(method, request=b"", **options):
    path = method if method.startswith("/") else f"/test.Service/{method}"
    return lambda client: fails(client.unary, path, request, timeout=10, **options)


def streams(*requests):
    return lambda client: fails(client.client_stream, ECHO, requests, timeout=10)


def work(client, server):
    client.unary(PUT, ENTRY) if isinstance(server, Etcd) else client.unary(ECHO, b"x")


ANSWERS = [
    ("core", unary(ECHO, bytes(20_000)), "grpc-core-max-receive-message-length", "grpc.max_receive_message_length"),
    ("core", unary(ECHO, bytes(20_000), compression=GZIP), "grpc-core-max-receive-message-length", "server's options"),
    ("core", unary(SIZED, b"20000"), "grpc-core-max-send-message-length", "grpc.max_send_message_length"),
    ("core", unary(ECHO, metadata=[("a", "x" * 20_000)]), "grpc-core-max-metadata-size", "absolute_max_metadata_size"),
    ("core", unary("Throws"), "grpcio-handler-raises", "context.abort"),
    ("core", unary("Unrouted"), "grpcio-interceptor-raises", "interceptor"),
    ("core", unary("Unreadable"), "grpcio-unreadable-request", "same .proto"),
    ("core", unary("Unwritable"), "grpcio-unwritable-response", "returned None"),
    ("core", unary("Unwritten"), "grpcio-method-not-written", "servicer"),
    ("core", unary("Forwards", b"5000"), "size-error-passed-on", "channel that its handler uses"),
    ("core", streams(), "grpcio-no-request", "streams its requests"),
    ("js", unary(ECHO, bytes(20_000)), "grpc-js-max-receive-message-length", "grpc.max_receive_message_length"),
    ("js", unary(ECHO, bytes(20_000), compression=GZIP), "grpc-js-max-receive-message-length", "new grpc.Server"),
    ("js", unary(SIZED, b"20000"), "grpc-js-max-send-message-length", "grpc.max_send_message_length"),
    ("js", unary(ECHO, metadata=[(f"a{n}", "x") for n in range(150)]), "grpc-js-max-header-list-pairs", "fewer"),
    ("js", unary("Throws"), "grpc-js-handler-throws", "callback"),
    ("js", unary("Unreadable"), "grpc-js-unreadable-request", "same .proto"),
    ("js", unary("Unwritable"), "grpc-js-unwritable-response", "response type"),
    ("js", unary("Unwritten"), "grpc-js-method-not-written", "addService"),
    ("js", streams(), "grpc-js-not-one-request", "streams its requests"),
    ("js", streams(b"a", b"b"), "grpc-js-not-one-request", "streams its requests"),
    ("go", unary(PUT, b"\xff\xff"), "grpc-go-unreadable-request", "same .proto"),
    ("go", unary("/etcdserverpb.KV/Patch"), "grpc-go-unknown-method", "another version"),
    ("go", unary(PUT, ENTRY, compression=GZIP), "codec-missing", "Turn compression off"),
]


@pytest.mark.parametrize(("library", "fail", "cause", "advice"), ANSWERS, ids=[row[2] for row in ANSWERS])
def test_what_a_server_answers(request, through, library, fail, cause, advice):
    server = request.getfixturevalue(library)
    if cause == "codec-missing" and library == "go" and server.version == "3.5":
        pytest.skip("this etcd has gzip")
    proxy, client = through(server.address)
    work(client, server)
    fail(client)
    work(client, server)
    assert advice in found(proxy, cause).advice


@pytest.mark.parametrize(
    ("library", "cause"),
    [("core", "grpc-core-max-receive-message-length"), ("js", "grpc-js-max-receive-message-length")],
)
def test_its_words_name_a_library_behind_a_proxy(request, start, through, library, cause):
    proxy, client = through(start(Nginx(request.getfixturevalue(library).address)).address)
    fails(client.unary, ECHO, bytes(20_000))
    assert "nginx" not in found(proxy, cause).advice


def test_a_system_wins_over_its_library(through, go):
    proxy, client = through(go.address)
    assert "larger than max" in fails(client.unary, PUT, encode({1: b"k", 2: bytes(2_500_000)})).details()
    assert "MaxRecvMsgSize" not in text_of(proxy.expect("message-too-large", "--max-request-bytes"))


def test_a_message_that_is_not_what_its_encoding_says(start, watch, core):
    proxy = watch(core.address)
    call = scripted.request(ECHO, message=b"plain", **{"grpc-encoding": "gzip"})
    flagged = call.replace(b"\0\0\0\0\5plain", b"\1\0\0\0\5plain")
    start(net.connect(proxy.address)).sendall(scripted.opening(flagged))
    found(proxy, "grpc-core-bad-compression", "not valid gzip")


def opening_settings(address):
    with net.connect(address) as connection:
        connection.sendall(scripted.opening())
        size = int.from_bytes(connection.recv(9, socket.MSG_WAITALL)[:3])
        body = connection.recv(size, socket.MSG_WAITALL) if size else b""
    return tuple((int.from_bytes(body[at : at + 2]), int.from_bytes(body[at + 2 : at + 6])) for at in range(0, size, 6))


def test_each_library_is_known_by_its_settings(start, core, js, go):
    makers = [CATALOGUE.makers_of("", opening_settings(one.address), "") for one in (core, go, js)]
    assert [one.server for one in makers] == ["gRPC C core", "grpc-go", ""]
    assert "grpc-js" in makers[2].suspects
    limited = start(Etcd("--max-concurrent-streams=7"))
    assert CATALOGUE.makers_of("", opening_settings(limited.address), "").server == "grpc-go"


@pytest.mark.parametrize(
    ("settings", "server"),
    [
        ({3: 2**31 - 1, 4: 1 << 20, 6: 8192}, "grpc-java"),
        ({3: 100, 4: 1 << 20, 6: 8192}, ""),
        ({5: 16384, 3: 250, 6: 1048896, 4: 1 << 20}, ""),  # Go's own server, with small frames
        ({1: 4096, 2: 0, 4: 65535, 5: 16384, 8: 0, 3: 100, 6: 65536}, ""),  # Python's h2
    ],
)
def test_settings_that_are_alike(settings, server):
    assert CATALOGUE.makers_of("", tuple(settings.items()), "").server == server


def test_too_many_calls_at_once(start, through):
    proxy, client = through(start(grpcio(most_calls=1)).address)
    held = client.server_stream(QUIET)
    next(held)
    fails(client.unary, ECHO)
    found(proxy, "grpcio-maximum-concurrent-rpcs", "Raise maximum_concurrent_rpcs")


def test_too_many_connections(start, watch):
    proxy = watch(start(grpcio({"grpc.max_allowed_incoming_connections": 12})).address)
    clients = [start(Client(proxy.address)) for _ in range(13)]
    for client in clients[:-1]:
        client.unary(ECHO)

    def is_named():
        fails(clients[-1].unary, ECHO)
        clients[0].unary(ECHO)
        return any(one.cause == "grpc-core-max-incoming-connections" for one in proxy.findings())

    wait_until(is_named, 20, lambda: str(proxy.findings()))


def test_session_memory(start, through):
    proxy, client = through(start(GrpcJs({"grpc-node.max_session_memory": 1})).address)
    client.unary(ECHO)

    def burst():
        calls = [client.channel.unary_unary(SIZED).future(b"3000000", timeout=10) for _ in range(8)]
        return [call for call in calls if call.exception()]

    wait_until(burst)
    found(proxy, "grpc-js-max-session-memory", "Raise grpc-node.max_session_memory")


@pytest.mark.parametrize(
    ("server", "cause"), [(grpcio, "grpc-core-max-connection-age"), (GrpcJs, "grpc-js-max-connection-age")]
)
def test_connection_age(start, through, server, cause):
    proxy, client = through(start(server(AGEING)).address)
    client.unary(ECHO)
    fails(client.server_stream, QUIET)
    found(proxy, cause, "grpc.max_connection_age_grace_ms")


@pytest.mark.parametrize("server", [grpcio, GrpcJs])
def test_an_idle_connection_is_retired_quietly(start, through, server):
    proxy, client = through(start(server({"grpc.max_connection_idle_ms": 300})).address)
    client.unary(ECHO)
    proxy.wait_idle()
    client.unary(ECHO, wait_for_ready=True)
    assert proxy.alarms() == []


def test_a_stop_without_grace(through, service):
    proxy, client = through(service.address)
    call = client.server_stream(QUIET)
    next(call)
    service.stop()
    fails(list, call)
    proxy.wait_idle()
    # The server's second GOAWAY races with its closing. Without that, it looks like any drain that is cut short.
    says_so = any(goaway.debug == "Cancelling all calls" for goaway in proxy.events("goaway"))
    cause = "grpc-core-stopped-at-once" if says_so else "restart-or-reload"
    assert found(proxy, cause, "server.stop").severity == "info"


def test_pings_too_often(through, service):
    eager = [("grpc.keepalive_time_ms", 200), ("grpc.http2.max_pings_without_data", 0)]
    proxy, client = through(service.address, options=eager)
    fails(client.server_stream, QUIET)
    found(proxy, "grpc-core-min-ping-interval", "grpc.keepalive_time_ms", "min_ping_interval_without_data_ms")


def listening(start, proxy, options=()):
    """A grpc-js client with a stream open."""
    client = start(node.caller(proxy.address, QUIET, "--kind", "server", "--options", json.dumps(dict(options))))
    client.wait_for("message")
    return client


def test_grpcio_gives_up_on_a_paused_client(start, watch):
    proxy = watch(start(grpcio(IMPATIENT)).address)
    listening(start, proxy).pause()
    found(proxy, "grpc-core-ping-timeout", "the client had not answered its PING", "in the server's options")


def test_grpc_js_gives_up_on_paused_clients(start, through):
    proxy, client = through(start(GrpcJs(IMPATIENT)).address)
    client.unary(ECHO)
    listening(start, proxy).pause()
    found(proxy, "grpc-js-keepalive-timeout", sure=False)
    listening(start, proxy).pause()
    found(proxy, "grpc-js-keepalive-timeout", "grpc.keepalive_timeout_ms", "new grpc.Server")


def test_grpcio_gives_up_on_a_paused_server(start, through):
    server = start(GrpcJs())
    proxy, client = through(server.address, options=list(IMPATIENT.items()))
    call = client.server_stream(QUIET)
    next(call)
    server.process.pause()
    fails(list, call)
    found(proxy, "grpc-core-client-ping-timeout", "had not answered", "client's channel", beside=["upstream-frozen"])


def test_grpc_js_gives_up_on_a_paused_server(start, watch):
    server = start(GrpcJs())
    proxy = watch(server.address)
    listening(start, proxy, IMPATIENT)
    server.process.pause()
    found(proxy, "grpc-js-client-keepalive-timeout", "keepalive_timeout_ms", sure=False, beside=["upstream-frozen"])


def test_etcdctl_gives_up_on_a_paused_server(start, watch, etcd):
    """grpc-go sends a PING after 10 s at the soonest."""
    proxy = watch(etcd.address)
    start(etcdctl_process(proxy.address, "--keepalive-timeout=1s", "watch", "key"))
    wait_until(lambda: proxy.events("watch"))
    etcd.pause()
    found(proxy, "grpc-go-client-keepalive-timeout", "--keepalive-timeout", sure=False, beside=["upstream-frozen"])


def test_a_client_that_leaves_while_its_pings_are_answered(start, watch, js):
    proxy = watch(js.address)
    listening(start, proxy, IMPATIENT).kill()
    proxy.wait_idle()
    assert proxy.findings() == []


def test_a_response_over_grpcios_limit(through, service):
    proxy, client = through(service.address)
    fails(client.unary, SIZED, b"30000000")
    found(proxy, "grpc-core-client-max-receive-message-length", "grpc.max_receive_message_length in the client")


def test_a_response_over_a_lowered_limit(through, service):
    proxy, client = through(service.address, options=list(SMALL.items()))
    fails(client.server_stream, COUNT, b"2 20000 10")
    found(proxy, "grpc-core-client-max-receive-message-length", "grpc.max_receive_message_length", sure=False)


def test_a_response_over_the_limit_of_grpc_js(watch, service):
    proxy = watch(service.address)
    node.call(proxy.address, SIZED, b"9000000")
    found(proxy, "grpc-js-client-max-receive-message-length", "grpc.max_receive_message_length in the client")


def test_trailers_over_grpcios_limit(through, service):
    proxy, client = through(service.address)
    fails(client.unary, STATUS, b"INTERNAL " + b"x" * 20_000)
    found(proxy, "grpc-core-client-max-metadata-size", "grpc.absolute_max_metadata_size in the client")


def at_once(client, requests, timeout):
    """Whether each succeeded."""
    calls = [client.channel.unary_unary(SLOW).future(request, timeout=timeout) for request in requests]
    return [call.exception() is None for call in calls]


def test_one_worker_makes_a_queue(start, through):
    proxy, client = through(start(Service(workers=1)).address)
    assert sum(at_once(client, [b"1"] * 6, 3.5)) == 3
    found(proxy, "grpcio-max-workers", "one at a time", "Raise max_workers")


@pytest.mark.parametrize("seconds", [b"5 5 5 5 5 5", b"5 0.1 5 0.7 5 0.8", b"0.1 0.7 0.8 5 5 5"])
def test_slow_calls_are_no_queue(through, service, seconds):
    proxy, client = through(service.address)
    grpc.channel_ready_future(client.channel).result(10)  # calls that wait for a connection go out in any order
    at_once(client, seconds.split(), 1.5)
    found(proxy, "deadline-missed", sure=False)
    assert not [one for one in proxy.findings() if one.kind == "server-queue" or "max_workers" in one.advice]


def test_streams_hold_all_the_workers(start, through):
    server = start(Service(workers=2))
    proxy, client = through(server.address)
    for _ in range(3):
        for _ in range(3):
            client.unary(ECHO)
        held = [client.server_stream(QUIET) for _ in range(2)]
        for call in held:
            next(call)
        fails(client.unary, ECHO, timeout=0.5)
        for call in held:
            call.cancel()
        wait_until(lambda: not server.active)
    found(proxy, "grpcio-max-workers", "Raise max_workers", "a stream too")


def shop():
    service, add = Service(), grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    service.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Cart", {"Add": add})])
    return service


def test_another_package_with_reflection(start, through):
    proxy, client = through(start(with_reflection(shop(), {"shop.Cart": ["Add"]})).address)
    fails(client.unary, "/Cart/Add")
    found(proxy, "proto-package-differs", "the server has shop.Cart", "same `package`")


def test_another_package_without_reflection(start, through):
    proxy, client = through(start(shop()).address)
    fails(client.unary, "/Cart/Add")
    assert "shop" not in text_of(found(proxy, "proto-package-differs", "same `package`", sure=False))
    client.unary("/shop.Cart/Add")
    found(proxy, "proto-package-differs", "the server has shop.Cart")
