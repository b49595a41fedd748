"""Traefik's rows, against the real program. It never gives its name, so its settings are only candidates."""

import json

import pytest

from tests.support import gateway_cases as do
from tests.support.cli import h2scope
from tests.support.etcd import Etcd
from tests.support.etcd_client import EtcdClient
from tests.support.gateway_cases import check, left_open
from tests.support.gateways import Traefik
from tests.support.grpc_service import Service
from tests.support.waiting import wait_until
from tests.support.watched import fails

TIMEOUTS = "transport.respondingTimeouts"
NOT_ROUTED = ["no-route-for-call", "traefik-no-h2c", "not-grpc"]
NOT_FORWARDED = ["traefik-no-h2c", "forwarding-fails", "traefik-max-response-body", "not-grpc"]
LIMITED = ["traefik-rate-limit", "traefik-in-flight-requests", "middleware-limits-calls"]
DENIED = ["traefik-ip-allow-list", "traefik-auth", "middleware-denies-calls"]


def middleware(**config):
    return {"middlewares": (config,)}


# fmt: off
CASES = {
    "write timeout": ([f"{TIMEOUTS}.writeTimeout=1s"], {}, [do.busy_response] * 2,
        left_open("traefik-write-timeout", "stream-age-limit", advice="respondingTimeouts.writeTimeout")),
    "read timeout before the answer": ([f"{TIMEOUTS}.readTimeout=1s"], {}, [do.upload],
        left_open("traefik-read-timeout", "stream-age-limit", advice="respondingTimeouts.readTimeout")),
    "large headers": (["http.maxHeaderBytes=2048"], {}, [do.works, do.with_metadata(9000)],
        left_open("traefik-max-header-bytes", "metadata-over-proxy-buffer", advice="maxHeaderBytes")),
    "buffering": ([], middleware(buffering={"maxRequestBodyBytes": 1024}), [do.works, do.too_large],
        left_open("traefik-max-request-body", "request-too-large", advice="maxRequestBodyBytes")),
    "large response": ([], middleware(buffering={"maxResponseBodyBytes": 1024}), [do.too_large],
        left_open(*NOT_FORWARDED, advice="maxResponseBodyBytes")),
    "no router": ([], {"rule": "Host(`other`)"}, [do.refused], left_open(*NOT_ROUTED, advice="router")),
    "no h2c": ([], {"scheme": "http"}, [do.refused], left_open(*NOT_FORWARDED, advice="h2c://")),
    "rate limit": ([], middleware(rateLimit={"average": 1, "period": "10m", "burst": 2}), [do.flood],
        left_open(*LIMITED, advice="rateLimit")),
    "calls in flight": ([], middleware(inFlightReq={"amount": 2}), [do.crowd],
        left_open(*LIMITED, advice="inFlightReq")),
    "allow list": ([], middleware(ipAllowList={"sourceRange": ["192.0.2.0/24"]}), [do.refused],
        left_open(*DENIED, advice="sourceRange")),
}
# fmt: on


@pytest.mark.parametrize("case", CASES)
def test_setting(start, service, case):
    options, others, traffic, expected = CASES[case]
    finding = check(start(Traefik(service.address, *options, **others)), traffic, expected)
    assert "Traefik" not in finding.summary + finding.advice


def test_read_timeout_on_a_busy_watch_counts_its_age(start, etcd):
    traefik = start(Traefik(etcd.address, f"{TIMEOUTS}.readTimeout=1s"))
    expected = left_open("traefik-read-timeout", "traefik-write-timeout", "stream-age-limit", advice="readTimeout to 0")
    finding = check(traefik, [do.busy_watch] * 2, expected)
    assert "at the age of" in finding.summary and "more often" not in do.words_of(finding)


def test_no_h2c_to_etcd(start, etcd):
    check(start(Traefik(etcd.address, scheme="http")), [do.refused], left_open(*NOT_ROUTED, advice="h2c://"))


def test_forwarding_timeouts(start, certs):
    """Traefik does not apply them to h2c."""
    secure, silent = start(Service(tls=certs.server)).address, start(do.full_backlog())
    expected = left_open("traefik-response-header-timeout", "traefik-dial-timeout", "stream-timeout", advice="")
    for upstream, timer in [(secure, "responseHeaderTimeout"), (silent, "dialTimeout")]:
        transport = {"rootCAs": [str(certs.server.ca)], "forwardingTimeouts": {timer: "1s"}}
        traefik = start(Traefik(upstream, scheme="https", transport=transport))
        check(traefik, [do.slow_answer], expected._replace(advice=timer))


def test_its_default_certificate_is_not_one_to_trust(start, watch, service):
    address = start(Traefik(service.address, tls=True)).address
    (probed,) = json.loads(h2scope("probe", "--json", f"https://{address}").stdout)["findings"]
    assert probed["cause"] == "traefik-default-certificate"

    proxy = watch(f"https://{address}")
    do.refused(start(EtcdClient(proxy.address)))
    assert "--cacert" not in proxy.expect("cert-untrusted", "certResolver", cause=probed["cause"]).advice


@pytest.mark.parametrize("version", ["", "3.5"])
@pytest.mark.capture_differs("a gap: headers that the server refuses while they are being sent have no size")
def test_etcds_tls_port_is_not_taken_for_it(start, watch, certs, version):
    etcd = start(Etcd(tls=certs.server, version=version))
    proxy = watch(etcd.url, cacert=certs.server.ca)
    fails(start(EtcdClient(proxy.address)).unary, "/etcdserverpb.KV/Put", metadata=[("token", "!" * 1_100_000)])
    wait_until(proxy.findings)
    assert "Traefik" not in proxy.log()


def test_a_service_without_servers(start, through):
    proxy, client = through(start(Traefik(None)).address)
    for _ in range(3):
        fails(client.unary, "/shop.Cart/Add")
    finding = proxy.expect("upstream-down", confidence="possible")
    assert "traefik-health-check" in [candidate.cause for candidate in finding.candidates]
