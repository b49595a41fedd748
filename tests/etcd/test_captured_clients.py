"""A capture gives the same findings about a client as the proxy does."""

from h2scope.explain.reading import Reading
from tests.etcd.conduct import CLIENT_KINDS, INTERNAL_ERROR, accused, put, watch
from tests.support.etcd_client import PUT
from tests.support.pcap import pcap, segments
from tests.support.recordings import Step
from tests.support.scene import Scene


def steps_of(scene):
    now = 0.0
    for name, arguments in scene.script:
        if name == "wait":
            now += arguments[0]
        elif name == "send":
            conn, side, data = arguments
            yield Step(now, conn, side, data, None)


def test_all_four_are_found_in_a_capture(tmp_path):
    scene = Scene()
    wire = scene.dial()
    watch(wire, 10, key=b"/config/").finish()
    watch(wire, 10).reset("upstream", INTERNAL_ERROR)
    put(wire, 11)
    watch(wire, 11)
    wire.start(PUT).ask({1: b"key", 2: b"value"}, end=True).reset("upstream", INTERNAL_ERROR)
    put(wire, 13, b"key", b"value")
    for _ in range(100):
        wire.fail("/shop.Orders/Place", "down")
        scene.wait(0.005)
    scene.wait(12)
    wire.read()
    path = tmp_path / "client.pcap"
    path.write_bytes(pcap(segments(steps_of(scene))))
    account, _ = Reading().account_of([str(path)])
    captured = sorted(found.kind for found in account.findings if found.kind in CLIENT_KINDS)
    assert captured == accused(scene) == sorted(CLIENT_KINDS)
