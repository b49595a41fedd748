"""What a connection remembers of its ended calls and its latest frames."""

import pytest

from h2scope.state.frame_ring import PROXY_TO_CLIENT, RING_SIZE, FrameRing
from tests.support.etcd_client import PUT, RANGE
from tests.support.scene import CANCEL, Scene


def ended_put(wire):
    call = wire.start(PUT)
    call.ask({}, end=True)
    call.finish()
    return call


@pytest.mark.parametrize(("later_calls", "method"), [(0, PUT), (255, PUT), (256, None)])
def test_a_late_reset_names_its_call_while_that_is_among_the_latest(later_calls, method):
    scene = Scene()
    wire = scene.dial()
    call = ended_put(wire)
    for _ in range(later_calls):
        wire.unary(RANGE)
    call.reset("client", CANCEL)
    assert [reset.method for reset in scene.events("rst_stream")] == [method]


def test_an_ended_call_outlasts_one_tidying_but_not_two():
    scene = Scene()
    wire, calls = scene.dial(), []
    for _ in range(2):
        calls.append(ended_put(wire))
        scene.wires[0].connection.tidy(scene.now)
    for call in calls:
        call.reset("client", CANCEL)
    assert [reset.method for reset in scene.events("rst_stream")] == [None, PUT]


@pytest.mark.parametrize("count", [0, 3, RING_SIZE, 2 * RING_SIZE + 5])
@pytest.mark.parametrize("a_read", [1, 3, 100])
def test_the_latest_frame_headers_come_back_as_they_were(count, a_read):
    ring = FrameRing()
    added = [
        (0x7FFFFFFF - 70_001 * n, 255 - n, n, 0xFFFFFF - 777 * n, PROXY_TO_CLIENT, n // a_read / 7)
        for n in range(count)
    ]
    for header in added:
        ring.add(*header)
    assert ring.headers() == added[-RING_SIZE:]
    assert all(ring.headers(header[0]) == [header] for header in added[-RING_SIZE:])
