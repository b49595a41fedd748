"""nginx's timers, limits and answers, from the real program."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support import net, trials
from tests.support.etcd_client import EtcdClient
from tests.support.grpc_service import ECHO, QUIET, SLOW, STATUS, Service
from tests.support.hops import Nginx
from tests.support.prometheus import Metrics
from tests.support.raw import RawServer
from tests.support.trials import Trial, named, one_call
from tests.support.waiting import wait_until
from tests.support.watched import fails

ZONES = "limit_req_zone $server_port zone=rate:1m rate=5r/s; limit_conn_zone $server_port zone=calls:1m;"
LIMITS = ("nginx-limit-req", "nginx-limit-conn")
MISMATCHES = ("backend-down", "backend-tls-mismatch", "http1-to-backend")


@pytest.fixture(scope="module")
def server():
    with Service() as service:
        yield service


def too_fast(client):
    def succeeds():
        return client.channel.unary_unary(ECHO).future(b"").exception() is None

    wait_until(succeeds)
    wait_until(lambda: not succeeds(), interval=0)


def login_in(name):
    return lambda client: fails(client.unary, STATUS, b"UNAUTHENTICATED no key", metadata=[(name, "1")])


# fmt: off
TRIALS = {
    "quiet response": Trial("grpc_read_timeout 1s;", trials.quiet_response, "nginx-grpc-read-timeout",
        "proxy-read-timeout"),
    "slow answer": Trial("grpc_read_timeout 1s;", trials.no_answer_beside_successes, "nginx-grpc-read-timeout",
        "grpc_read_timeout"),
    "quiet request": Trial("client_body_timeout 1s;", trials.quiet_both_ways, "nginx-client-body-timeout",
        "client_body_timeout"),
    "large request": Trial("", lambda client: fails(client.unary, ECHO, bytes(2_000_000)), "nginx-request-too-large",
        "client_max_body_size"),
    "large header": Trial("", trials.with_metadata(9000), "nginx-large-client-header-buffers",
        "large_client_header_buffers"),
    "long error": Trial("", trials.long_error(6000), "nginx-bad-gateway-for-some", "grpc_buffer_size",
        ("nginx-grpc-buffer-size",)),
    "limit_req": Trial("limit_req zone=rate;", too_fast, "nginx-limits-calls", "limit_req", LIMITS),
    "limit_conn": Trial("limit_conn calls 1;", trials.beside_a_stream, "nginx-limits-calls", "limit_conn", LIMITS),
    "429": Trial("limit_req zone=rate; limit_req_status 429;", too_fast, "nginx-too-many-requests", "limit_req",
        LIMITS),
    "deny": Trial("deny all;", one_call, "refused-by-gateway", "allow, deny"),
    "redirect": Trial("return 308 https://localhost/;", one_call, "redirected", "ssl-redirect"),
    "444": Trial("return 444;", one_call, "nginx-drops-request", "return 444", ("nginx-drops-request",)),
    "loop": Trial("rewrite ^ /again last;", one_call, "nginx-internal-error", "redirection cycle",
        ("nginx-internal-error",)),
    "underscore": Trial("", login_in("api_key"), "nginx-drops-underscores", "underscores_in_headers",
        ("login-refused",)),
    "dot": Trial("", login_in("api.key"), "nginx-drops-dots", "ignore_invalid_headers", ("login-refused",)),
}
# fmt: on


@pytest.mark.parametrize("name", TRIALS)
def test_in_front_of_a_healthy_server(start, through, server, name):
    nginx = start(Nginx(server.address, location=TRIALS[name].config, http=ZONES))
    trials.run(TRIALS[name], "nginx", *through(nginx.address))


def test_one_burst_over_limit_req_is_not_a_dead_server(start, through, server):
    zone = "limit_req_zone $server_port zone=rate:1m rate=1r/m;"
    proxy, client = through(start(Nginx(server.address, location="limit_req zone=rate;", http=zone)).address)
    client.unary(ECHO)
    named(proxy, "nginx", "nginx-limits-calls", "limit_req", LIMITS, lambda: one_call(client))
    assert not proxy.events("finding", kind="upstream-down")


def test_no_location(start, through):
    proxy, client = through(start(Nginx()).address)
    named(proxy, "nginx", "nginx-no-location", "grpc_pass", ["http1-to-backend"], lambda: one_call(client))


def test_proxy_pass(start, through, server):
    proxy, client = through(start(Nginx(location=f"proxy_pass http://{server.address};")).address)
    named(proxy, "nginx", "http2-read-as-http1", "grpc_pass instead of proxy_pass", provoke=lambda: one_call(client))


@pytest.mark.parametrize("backend", ["dead", "expects TLS", "has no TLS", "HTTP/1"])
def test_502_from_the_start_has_several_causes(start, through, server, certs, backend):
    address = {
        "dead": net.free_address,
        "expects TLS": lambda: start(Service(tls=certs.server)).address,
        "has no TLS": lambda: f"grpcs://{server.address}",
        "HTTP/1": lambda: start(Nginx(listen="", location="return 200;")).address,
    }[backend]()
    proxy, client = through(start(Nginx(address)).address)
    named(proxy, "nginx", "backend-down", "grpcs://", MISMATCHES, lambda: one_call(client))


def test_a_server_that_worked_and_now_fails_a_probe_too_is_down(start, through, service):
    proxy, client = through(start(Nginx(service.address)).address)
    client.unary(ECHO)
    service.stop().wait()
    named(proxy, "nginx", "backend-down", "Repair the server", provoke=lambda: one_call(client))


def test_a_probe_that_is_served_shows_that_the_server_is_up(start, through, server):
    proxy, client = through(start(Nginx(server.address)).address)
    named(proxy, "nginx", "nginx-bad-gateway-for-some", "grpc_buffer_size", ["nginx-grpc-buffer-size"],
        lambda: fails(client.unary, STATUS, b"NOT_FOUND " + b"x" * 6000))  # fmt: skip


def test_a_server_that_takes_no_connection_is_not_surely_slow(start, through):
    deaf = start(RawServer())
    deaf.socket.listen(0)
    start(net.connect(deaf.address))  # fills the backlog, so that later attempts get no answer
    nginx = start(Nginx(deaf.address, location="grpc_connect_timeout 1s;"))
    proxy, client = through(nginx.address)
    one_call(client)
    named(proxy, "nginx", "stream-timeout", "firewall", ["nginx-grpc-connect-timeout", "nginx-grpc-read-timeout"])
    assert "while connecting" in nginx.log()


@pytest.mark.parametrize("cause", ["nginx-wants-client-certificate", "nginx-refuses-client-certificate"])
def test_client_certificates(start, through, server, certs, cause):
    verify = f"ssl_verify_client on; ssl_client_certificate {certs.ca};"
    nginx, foreign = start(Nginx(server.address, server=verify, tls=certs.server)), certs.other_ca.client
    own = {"cert": foreign.cert, "key": foreign.key, "lend_identity": True} if "refuses" in cause else {}
    proxy, client = through(f"https://{nginx.address}", cacert=certs.ca, **own)
    named(proxy, "nginx", cause, "ssl_client_certificate", [cause], lambda: one_call(client))


@pytest.mark.parametrize(
    ("config", "age", "cause"),
    [("keepalive_requests 2;", 0, "nginx-keepalive-requests"), ("keepalive_time 1s;", 1.1, "nginx-keepalive-time")],
)
def test_retired_connection(start, through, server, config, age, cause):
    nginx = start(Nginx(server.address, server=config))
    proxy, client = through(nginx.address, admin="127.0.0.1:0", options=[("grpc.enable_retries", 0)])
    client.unary(ECHO)
    time.sleep(age)  # the age is the point
    nginx.pause()
    calls = [client.channel.unary_unary(SLOW).future(b"0.2") for _ in range(5)]
    wait_until(lambda: Metrics(net.request(proxy.admin_address, "/metrics").text).value("h2scope_streams_open") == 5)
    nginx.resume()
    assert any(call.exception() for call in calls)
    finding = proxy.expect("connection-cut", config.split()[0])
    assert cause in [finding.cause, *(one.cause for one in finding.candidates)]


def test_reload(start, through, server):
    nginx = Nginx(server.address, master=True)
    nginx.config.write_text("worker_shutdown_timeout 500ms;" + nginx.config.read_text())
    proxy, client = through(start(nginx).address)
    call = client.server_stream(QUIET)
    next(call)
    nginx.signal(signal.SIGHUP)
    fails(lambda: call)
    named(proxy, "nginx", "restart-or-reload", "worker_shutdown_timeout")
    proxy.expect("connection-cut", "sent GOAWAY and cut")


def renew_until_cut(client, lease, pace):
    with client.keep_alive() as stream, pytest.raises(grpc.RpcError):
        while stream.renew(lease):
            time.sleep(pace)


@pytest.mark.parametrize(
    ("paces", "at_once"), [((0.004, 0.01, 0.02), 1), ((0.014,) * 3, 1), ((0.014,) * 9, 3)], ids=str
)
def test_a_body_limit_on_keep_alives_is_never_a_likely_timer(start, watch, etcd, paces, at_once):
    """At 14 ms the streams die about a second old."""
    proxy = watch(start(Nginx(etcd.address, location="client_max_body_size 1k;")).address)
    client = start(EtcdClient(proxy.address))
    lease = client.grant(600)
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda pace: renew_until_cut(client, lease, pace), paces))
    named(proxy, "nginx", "nginx-client-max-body-size", "client_max_body_size")
    assert [one for one in proxy.events("finding", kind="stream-timeout") if one.confidence != "possible"] == []


def test_another_calls_underscore_is_not_blamed_for_a_login(start, through, server):
    proxy, client = through(start(Nginx(server.address)).address)
    client.unary(ECHO, metadata=[("my_trace", "1")])
    fails(client.unary, STATUS, b"UNAUTHENTICATED who are you?")
    assert "underscore" not in repr(named(proxy, "nginx", "login-refused", "log in"))


def test_healthy_traffic_within_the_limits(start, through, server):
    limits = "limit_req zone=rate burst=50 nodelay; limit_conn calls 5; keepalive_requests 3;"
    proxy, client = through(start(Nginx(server.address, location=limits, http=ZONES)).address)
    for _ in range(10):
        client.unary(ECHO, bytes(100_000), metadata=[("my_trace", "~" * 6000)])
    fails(client.unary, STATUS, b"NOT_FOUND " + b"x" * 2000)
    client.close()
    proxy.wait_idle()
    assert not proxy.findings()
