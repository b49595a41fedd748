"""Connection-level faults on connections that the proxy cannot read."""

import pytest

from h2scope.wire import frames
from tests.support.playback import Playback

pytestmark = pytest.mark.scene


@pytest.fixture(params=[b"opaque!!", b"\x16\x03\x01\x00\x03abc"], ids=["opaque", "tls"])
def hello(request):
    return request.param


def opened(hello, do, **more):
    playback = Playback({"at": "connect", "do": do, **more})
    wire = playback.connect()
    wire.send("client", hello)
    return playback, wire


def test_delay_is_latency_and_does_not_add_up(hello):
    playback, wire = opened(hello, {"delay": {"duration": "1s"}})
    assert wire.take("upstream") == hello
    wire.send("upstream", b"a")
    playback.wait(0.5)
    wire.send("upstream", b"b")
    wire.close("upstream")
    seen = [(playback.wait(gap), wire.take("client"), wire.closed("client"))[1:] for gap in (0.4, 0.2, 0.5)]
    assert seen == [(b"", None), (b"a", None), (b"b", "fin")]


def test_jitter_keeps_order(hello):
    playback, wire = opened(hello, {"delay": {"duration": "1s", "jitter": "900ms"}})
    for byte in range(50):
        wire.send("upstream", bytes([byte]))
    playback.wait(1.9)
    assert wire.take("client") == bytes(range(50))


def test_throttle(hello):
    playback, wire = opened(hello, {"throttle": {"rate": "1kB/s"}})
    wire.send("upstream", bytes(3000))
    playback.wait(1.01)
    assert len(wire.take("client")) == 1000
    playback.disarm()
    assert len(wire.take("client")) == 2000


def test_a_blackhole_hides_even_a_reset_and_loses_nothing(hello):
    playback, wire = opened(hello, {"blackhole": {"duration": "5s", "to": "both"}})
    wire.send("upstream", b"answer")
    playback.wait(4.9)
    assert (wire.take("upstream"), wire.take("client")) == (b"", b"")
    wire.close("upstream", "reset")
    assert wire.closed("client") is None
    playback.wait(0.2)
    assert (wire.take("client"), wire.closed("client")) == (b"answer", "reset")


def test_a_blackhole_stops_reading_when_it_holds_enough_and_ends_with_its_rule(hello):
    playback, wire = opened(hello, "blackhole", **{"for": "3s"})
    wire.send("upstream", bytes(2 << 20))
    assert wire.connection.to_client.full()
    playback.wait(3)
    assert wire.byte_exact() and not wire.connection.to_client.full()


@pytest.mark.parametrize("how", ["fin", "reset"])
def test_close_after_bytes(hello, how):
    playback, wire = opened(hello, {"close": {"how": how, "after_bytes": 5}})
    wire.send("upstream", b"abc")
    wire.send("upstream", b"defgh")
    assert (wire.take("client"), wire.closed("client"), wire.closed("upstream")) == (b"abcde", how, how)
    assert [(close.from_, close.how) for close in playback.events("connection_close")] == [("proxy", how)]


def test_fragment_makes_tiny_writes(hello):
    playback, wire = opened(hello, {"fragment": {"size": 2}})
    wire.send("upstream", b"abcde")
    assert [(wire.take("client"), playback.wait(0.0011))[0] for _ in range(3)] == [b"ab", b"cd", b"e"]


@pytest.mark.parametrize("at", ["now", {"age": "1s"}, {"idle": "1s"}])
def test_rules_reach_a_connection_that_is_already_open(hello, at):
    playback = Playback()
    wire = playback.connect()
    wire.send("client", hello)
    playback.arm({"at": at, "do": {"close": {"how": "reset"}}})
    playback.wait(1.1)
    assert wire.closed("client") == "reset"


def test_prepend_waits_for_the_protocol_and_spares_the_others():
    playback = Playback({"match": {"protocol": "consul-grpc"}, "at": "connect", "do": {"prepend": {"hex": "03"}}})
    grpc, yamux, undecided = playback.connect(), playback.connect(), playback.connect()
    for byte in b"\x08" + frames.PREFACE:
        grpc.send("client", bytes([byte]))
    yamux.send("client", b"\x04\x00\x01\x00\x01")
    undecided.send("client", b"P")
    playback.wait(1)
    assert grpc.take("upstream") == b"\x03\x08" + frames.PREFACE
    assert yamux.byte_exact() and undecided.byte_exact()
