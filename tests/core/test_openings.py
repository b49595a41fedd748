"""First bytes, and HTTP/1."""

import pytest

from h2scope.wire import frames
from tests.support.playback import Playback

pytestmark = pytest.mark.scene

PROXY_V2 = b"\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c" + bytes(12)
GET = b"GET /health?token=s3cret HTTP/1.1\r\nHost: etcd\r\n\r\n"
FINE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def trickle(wire, side, data):
    for byte in data:
        wire.send(side, bytes([byte]))


@pytest.mark.parametrize(
    ("opening", "protocol", "prefixes", "inspection"),
    [
        (frames.PREFACE, "h2", [], "full"),
        (GET, "http1", [], "full"),
        (b"\x16\x03\x01\x02\x00", "tls", [], "tls-only"),
        (b"\x08" + frames.PREFACE, "consul-grpc", ["consul-08"], "full"),
        (b"\x09" + frames.PREFACE, "consul-grpc", ["consul-09"], "full"),
        (b"\x03\x08" + frames.PREFACE, "consul-grpc", ["consul-03", "consul-08"], "full"),
        (b"\x03\x16\x03\x01", "consul-tls", ["consul-03"], "tls-only"),
        (b"\x04\x00\x01\x00\x01", "consul-yamux", ["consul-04"], "blind"),
        (b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n" + frames.PREFACE, "h2", ["proxy-v1"], "full"),
        (PROXY_V2 + GET, "http1", ["proxy-v2"], "full"),
        (b"*1\r\n$4\r\nPING\r\n", "opaque", [], "blind"),
        (b"\x00\x00\x00\x08\x04\xd2\x16\x2f", "opaque", [], "blind"),
    ],
)
def test_each_byte_passes_at_once_and_the_protocol_is_named(opening, protocol, prefixes, inspection):
    wire = Playback().connect()
    for byte in opening:
        wire.send("client", bytes([byte]))
        assert wire.byte_exact()
    assert (wire.link.protocol, list(wire.link.prefixes), wire.link.inspection) == (protocol, prefixes, inspection)


def test_part_of_a_data_frame_does_not_wait_for_the_rest():
    wire = Playback({"match": {"method": "/other/*"}, "do": "goaway"}).connect()
    wire.send("client", frames.PREFACE + frames.settings({}) + frames.data_frame(1, bytes(1000), False)[:500])
    assert wire.byte_exact()


@pytest.mark.parametrize("send", [trickle, lambda wire, side, data: wire.send(side, data)])
@pytest.mark.parametrize("rules", [[], [{"probability": 0, "do": {"http": {"status": 500}}}]])
def test_http1_exchanges_are_followed(send, rules):
    playback = Playback(*rules, log_calls=True)
    wire = playback.connect()
    send(wire, "client", GET + b"HEAD /a HTTP/1.1\r\nHost: a\r\n\r\n")
    send(wire, "client", b"PUT /b HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n" + GET)
    send(wire, "upstream", FINE + b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n")
    send(
        wire, "upstream", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 503 No\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    )
    send(wire, "upstream", b"HTTP/1.0 200 OK\r\n\r\nuntil the close")
    wire.close("upstream")
    assert wire.byte_exact()
    assert [(call.method, call.http_status, call.status) for call in playback.events("call")] == [
        ("/health", 200, "OK"),
        ("/a", 200, "OK"),
        ("/b", 503, "UNAVAILABLE"),
        ("/health", 200, "OK"),
    ]


def test_an_upgrade_goes_on_blind_without_complaint():
    playback = Playback()
    wire = playback.connect()
    wire.send("client", b"GET /ws HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")
    wire.send("upstream", b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81\x02hi")
    wire.send("client", b"\x81\x00")
    assert wire.byte_exact() and wire.link.inspection == "blind"
    assert not playback.events("inspection_lost") and not playback.events("call")


@pytest.mark.parametrize("send", [trickle, lambda wire, side, data: wire.send(side, data)])
def test_an_injected_http1_answer_waits_its_turn_and_its_request_is_never_sent(send):
    wire = Playback(
        {"match": {"path": "/v1/kv/*"}, "do": {"http": {"status": 500, "body": "No cluster leader"}}}
    ).connect()
    send(wire, "client", GET + b"PUT /v1/kv/a HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc" + GET)
    assert (wire.take("upstream"), wire.take("client")) == (GET + GET, b"")
    send(wire, "upstream", FINE + FINE)
    injected = (
        b"HTTP/1.1 500 Internal Server Error\r\ncontent-type: text/plain\r\ncontent-length: 17\r\n\r\nNo cluster leader"
    )
    assert wire.take("client") == FINE + injected + FINE


def test_http1_responses_can_be_replaced_and_delayed():
    playback = Playback(
        {"at": "response", "times": 1, "do": {"http": {"status": 429}}},
        {"at": "response", "do": {"delay": {"duration": "1s"}}},
    )
    wire = playback.connect()
    wire.send("client", GET + GET)
    wire.send("upstream", FINE + FINE)
    assert wire.take("client") == b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\n\r\n"
    playback.wait(1)
    assert wire.take("client") == FINE


def test_an_upstream_that_speaks_nonsense_first_costs_the_client_no_byte():
    wire = Playback().connect()
    wire.send("upstream", frames.settings({}) + b"\xff" * 20)
    wire.send("client", frames.PREFACE + frames.settings({}))
    assert wire.byte_exact() and wire.link.inspection == "blind"
