"""HAProxy's and nghttpx's timers, limits and answers, from the real programs; and how each is recognised."""

import signal

import h2.config
import h2.connection
import pytest

from h2scope.builtin import CATALOGUE
from tests.support import net, trials
from tests.support.grpc_client import Client
from tests.support.grpc_service import COUNT, ECHO, QUIET, Service
from tests.support.hops import HAProxy, Nghttpx, Nginx
from tests.support.raw import RawServer
from tests.support.trials import Trial, named, one_call
from tests.support.waiting import wait_until
from tests.support.watched import fails


@pytest.fixture(scope="module")
def server():
    with Service() as service:
        yield service


def rule(text):
    return {"settings": text}


# fmt: off
HAPROXY = {
    "quiet response": Trial(rule("timeout server 1s"), trials.quiet_response, "haproxy-timeout-server",
        "timeout server"),
    "slow answer": Trial(rule("timeout server 500ms"), trials.no_answer, "haproxy-timeout-server", "timeout server"),
    "buffered request": Trial(rule("timeout http-request 500ms\noption http-buffer-request"), trials.quiet_both_ways,
        "haproxy-timeout-http-request", "http-buffer-request"),
    "queue": Trial({"settings": "timeout queue 500ms", "server": "proto h2 maxconn 1"}, trials.beside_a_stream,
        "haproxy-unavailable-for-some", "timeout queue", ("haproxy-server-maxconn",)),
    "large header": Trial({}, trials.with_metadata(20_000), "haproxy-bufsize", "tune.bufsize"),
    "many headers": Trial({}, trials.with_metadata(1, 120), "haproxy-refuses-stream", "tune.http.maxhdr",
        ("haproxy-maxhdr",)),
    "long error": Trial({}, trials.long_error(20_000), "haproxy-refuses-stream", "tune.bufsize",
        ("haproxy-response-over-bufsize",)),
    "no proto h2": Trial({"server": ""}, one_call, "backend-down", "proto h2", ("http1-to-backend",)),
    "ssl to plaintext": Trial({"settings": "retries 0", "server": "ssl verify none alpn h2"}, one_call, "backend-down",
        "`ssl` with `alpn h2`", ("backend-tls-mismatch",)),
    "deny": Trial(rule("http-request deny"), one_call, "refused-by-gateway", "http-request deny"),
    "429": Trial(rule("http-request deny deny_status 429"), one_call, "haproxy-too-many-requests", "stick table",
        ("haproxy-too-many-requests",)),
    "reject": Trial(rule("http-request reject"), one_call, "haproxy-rejects", "http-request reject",
        ("haproxy-rejects",)),
    "tarpit": Trial(rule("timeout tarpit 500ms\nhttp-request tarpit"), one_call, "haproxy-internal-error", "tarpit",
        ("haproxy-tarpit",)),
    "redirect": Trial(rule("http-request redirect scheme https"), one_call, "redirected", "http-request redirect"),
}
NGHTTPX = {
    "quiet request": Trial(["--stream-read-timeout=1s"], trials.quiet_request, "nghttpx-stream-read-timeout",
        "--stream-read-timeout"),
    "quiet response": Trial(["--backend-read-timeout=1s"], trials.quiet_response, "nghttpx-backend-read-timeout",
        "--backend-read-timeout"),
    "large header": Trial(["--request-header-field-buffer=2K"], trials.with_metadata(3000),
        "nghttpx-request-header-buffer", "--request-header-field-buffer"),
    "many headers": Trial([], trials.with_metadata(1, 120), "request-metadata-too-large", "--max-request-header-fields",
        ("nghttpx-max-request-header-fields",)),
    "long error": Trial(["--response-header-field-buffer=1K"], trials.long_error(3000), "nghttpx-backend-fails",
        "--response-header-field-buffer", ("nghttpx-response-header-buffer",)),
}
# fmt: on


@pytest.mark.parametrize("name", HAPROXY)
def test_haproxy(start, through, server, name):
    haproxy = start(HAProxy(server.address, **HAPROXY[name].config))
    trials.run(HAPROXY[name], "HAProxy", *through(haproxy.address))


@pytest.mark.parametrize("name", NGHTTPX)
def test_nghttpx(start, through, server, name):
    nghttpx = start(Nghttpx(server.address, *NGHTTPX[name].config))
    trials.run(NGHTTPX[name], "nghttpx", *through(nghttpx.address))


def test_nghttpx_in_plaintext_to_a_tls_server(start, through, certs):
    proxy, client = through(start(Nghttpx(start(Service(tls=certs.server)).address)).address)
    named(proxy, "nghttpx", "nghttpx-backend-fails", "`tls`", ["backend-tls-mismatch"], lambda: one_call(client))


def test_retries_to_a_dead_server_take_a_steady_time_and_are_no_timer(start, through):
    proxy, client = through(start(HAProxy(net.free_address(), settings="retries 1")).address)
    for _ in range(3):
        one_call(client)
    named(proxy, "HAProxy", "backend-down", "Repair the server", ["backend-down"])
    assert not proxy.events("finding", kind="stream-timeout")


def test_a_client_that_stops_reading_meets_timeout_client(start, through, server):
    haproxy = start(HAProxy(server.address, settings="timeout client 1s"))
    proxy, client = through(haproxy.address, options=trials.FIXED_WINDOW)
    unread = []

    def stop_reading():
        unread.append(client.server_stream(COUNT, b"1000 50000"))
        wait_until(lambda: sum(one.count for one in proxy.findings()) >= len(unread))

    named(proxy, "HAProxy", "haproxy-timeout-client", "timeout client", provoke=stop_reading)


def test_the_settings_of_old_versions_make_it_a_suspect(start, through, server):
    haproxy = HAProxy(server.address, settings="timeout server 500ms", tuning="h2-workaround-bogus-websocket-clients")
    proxy, client = through(start(haproxy).address)
    among = ["haproxy-timeout-server"]
    named(proxy, "HAProxy", "stream-timeout", "timeout server", among, lambda: trials.no_answer(client))


def test_maxconn(start, through, server):
    proxy, client = through(start(HAProxy(server.address, settings="maxconn 1")).address)
    client.unary(ECHO)
    waiting = start(Client(proxy.address)).channel.unary_unary(ECHO).future(b"")
    wait_until(lambda: client.unary(ECHO, b"x") and proxy.findings(), interval=0.1)
    named(proxy, "HAProxy", "haproxy-maxconn", "`maxconn`", ["haproxy-maxconn"])
    waiting.cancel()


def test_hard_stop_after(start, through, server):
    haproxy = start(HAProxy(server.address, tuning="hard-stop-after 300ms"))
    proxy, client = through(haproxy.address)
    call = client.server_stream(QUIET)
    next(call)
    haproxy.signal(signal.SIGUSR1)
    fails(lambda: call)
    proxy.expect("connection-cut", "hard-stop-after", beside=["upstream-down"])


@pytest.mark.parametrize(
    ("hop", "name"),
    [
        (lambda to: HAProxy(to, tuning="tune.h2.max-concurrent-streams 7\ntune.bufsize 65536"), "HAProxy"),
        (lambda to: HAProxy(to, tuning="tune.h2.initial-window-size 99999\ntune.h2.header-table-size 8192"), "HAProxy"),
        (lambda to: Nginx(to, server="http2_max_concurrent_streams 7; http2_body_preread_size 1m;"), "nginx"),
        (lambda to: Nghttpx(to, "--frontend-http2-max-concurrent-streams=7"), "nghttpx"),
        (lambda _: Service(options=[("grpc.max_concurrent_streams", 100)]), ""),
    ],
)
def test_known_by_its_settings_whatever_its_limits(start, server, hop, name):
    sock, peer = start(net.connect(start(hop(server.address)).address)), h2.connection.H2Connection()
    peer.initiate_connection()
    sock.sendall(peer.data_to_send())
    first = wait_until(lambda: peer.receive_data(sock.recv(65536)))[0]
    assert CATALOGUE.product_of("", {code: one.new_value for code, one in first.changed_settings.items()}) == name


def test_the_default_server_of_python_h2_is_not_haproxy(start, through):
    listener = start(RawServer())
    proxy, client = through(listener.address, no_probe=True)
    call = client.channel.unary_unary(ECHO).future(b"")
    sock, peer = listener.accept(), h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    peer.initiate_connection()
    sock.sendall(peer.data_to_send())
    wait_until(lambda: peer.receive_data(sock.recv(65536)) and peer.streams)
    peer.send_headers(1, [(":status", "504")], end_stream=True)
    sock.sendall(peer.data_to_send())
    assert call.exception()
    assert "haproxy" not in repr(proxy.expect("stream-timeout", "HTTP 504")).lower()
