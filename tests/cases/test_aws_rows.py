"""An ALB cannot be told from an nginx that hides its name. No ALB runs here, so this checks what is claimed."""

import pytest

from h2scope.builtin import CATALOGUE
from h2scope.diagnosis.lineup import Lineup
from h2scope.wire import codes
from tests.support import trials
from tests.support.grpc_service import ECHO, Service
from tests.support.hops import Nginx
from tests.support.trials import named

SHARED = {codes.MAX_CONCURRENT_STREAMS: 128, codes.INITIAL_WINDOW_SIZE: 65_536, codes.MAX_FRAME_SIZE: 16_777_215}
TIMER = "client_body_timeout 1s;"


@pytest.fixture(scope="module")
def server():
    with Service() as service:
        yield service


def test_without_a_header_both_are_candidates(start, through, server, certs):
    nginx = start(Nginx(server.address, location=TIMER, tls=certs.server))
    proxy, client = through(f"https://{nginx.address}", cacert=certs.ca, no_probe=True)
    for _ in range(3):
        assert client.duplex(ECHO).call.exception()  # reset before nginx has sent a header
    among = ["nginx-client-body-timeout", "alb-idle-timeout"]
    finding = proxy.expect("stream-timeout", "nginx or awselb")
    assert finding.confidence == "possible" and set(among) <= {one.cause for one in finding.candidates}


def test_with_its_header_it_is_nginx(start, through, server, certs):
    nginx = start(Nginx(server.address, location=TIMER, tls=certs.server))
    proxy, client = through(f"https://{nginx.address}", cacert=certs.ca, no_probe=True)
    named(
        proxy, "nginx", "nginx-client-body-timeout", "client_body_timeout", (), lambda: trials.quiet_both_ways(client)
    )


@pytest.mark.parametrize(
    ("header", "settings", "is_tls", "product"),
    [
        ("", SHARED, True, ""),
        ("", SHARED, False, "nginx"),
        ("", SHARED | {codes.MAX_CONCURRENT_STREAMS: 7}, True, "nginx"),
        ("nginx/1.22.1", SHARED, True, "nginx"),
        ("awselb/2.0", SHARED, True, "awselb"),
    ],
)
def test_what_tells_them_apart(header, settings, is_tls, product):
    assert CATALOGUE.product_of(header, settings, is_tls) == product


@pytest.mark.parametrize("name", ["nginx", "awselb"])
def test_a_header_holds_for_later_connections(name):
    lineup, found = Lineup([]), []
    for header in ("", name, ""):
        lineup.note_upstream("front", "", CATALOGUE.makers_of(header, tuple(SHARED.items()), "", True), "")
        found.append(lineup.upstream("front"))
    assert found == [{"nginx", "awselb"}, {name}, {name}]
