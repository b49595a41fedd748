"""Reads that are forwarded before they are inspected: the same bytes come out, and the same events are logged."""

import contextlib
import random
import socket

import msgspec
import pytest

from h2scope.api import Proxy
from h2scope.connection.core import Connection
from h2scope.relay.arrears import Arrears
from h2scope.relay.leg import Leg
from h2scope.relay.pair import Pair
from h2scope.relay.poller import READ, WRITE, new_poller
from h2scope.version import COMPILED
from h2scope.wire import codes, frames
from tests.support import recordings
from tests.support.etcd_client import RANGE
from tests.support.playback import START, Playback, other
from tests.support.raw import RawServer, dial, read_exactly, read_to_end
from tests.support.scene import Scene
from tests.support.strict_peer import StrictPeer, message, request_headers

PING = frames.frame(frames.PING, 0, 0, b"12345678")


def never(connection, error):
    raise error


def relay(steps, rng=None):
    """Like the pump, but it catches up only when it must or `rng` says so. Without `rng` nothing is put off."""
    playback, arrears, wires, put_off = Playback(log_calls=True), Arrears(never), {}, 0
    for step in steps:
        playback.now = START + step.time
        wire = wires.get(step.conn)
        if rng and wire and not step.close and arrears.admit(wire.connection, step.side, step.data, playback.now):
            wire.sent[step.side] += step.data
            wire.received[other(step.side)] += step.data
            put_off += 1
            if rng.random() < 0.1:
                arrears.catch_up()
            continue
        arrears.catch_up()
        wire = wires[step.conn] = wire or playback.connect()
        wire.close(step.side, step.close) if step.close else wire.send(step.side, step.data)
    arrears.catch_up()
    playback.settle()
    assert all(wire.byte_exact() for wire in wires.values())
    return [msgspec.to_builtins(event) for event in playback.log if event.event != "finding"], put_off


def test_every_recording_is_logged_as_if_it_had_been_inspected_first():
    put_off = 0
    for name in recordings.names():
        steps = recordings.load(name).steps
        log, count = relay(steps, random.Random(name))
        assert log == relay(steps)[0], name
        put_off += count
    assert put_off > 400


def admits(scene, side="client", data=PING):
    return Arrears(never).admit(scene.wires[0].connection, side, data, scene.now)


def test_nothing_is_put_off_while_a_rule_could_change_it():
    scene = Scene()
    scene.dial().read()
    assert admits(scene)
    scene.arm({"match": {"method": RANGE}, "do": "ping"})
    assert not admits(scene) and not admits(scene, "upstream")


def test_nothing_is_put_off_before_the_protocol_is_known_or_after_a_close():
    scene = Scene()
    scene.connect()
    assert not admits(scene) and not admits(scene, "upstream")
    scene = Scene()
    scene.dial().read()
    scene.wires[0].close("client")
    assert not admits(scene, "upstream")


def test_nothing_overtakes_bytes_that_have_yet_to_be_written():
    scene = Scene()
    scene.dial().read()
    scene.wires[0].connection.receive("client", PING, scene.now)
    assert not admits(scene) and admits(scene, "upstream")


@pytest.mark.parametrize(
    ("data", "most"), [(PING, 512), (PING + frames.frame(0xEE, 0, 0, bytes(998)), 16)], ids=["effort", "bytes"]
)
def test_only_so_much_is_put_off(data, most):
    scene, arrears = Scene(), Arrears(never)
    scene.dial().read()
    admitted = sum(arrears.admit(scene.wires[0].connection, "client", data, scene.now) for _ in range(10_000))
    assert admitted == most and arrears.is_nearly_full()
    arrears.catch_up()
    assert scene.wires[0].link.client.pings == admitted and not arrears.is_nearly_full()


def test_a_storm_of_resets_is_not_put_off_though_it_is_small():
    scene, reset = Scene(), frames.rst_stream(1, codes.CANCEL)
    scene.dial().read()
    assert admits(scene, data=reset * 100) and not admits(scene, data=reset * 300)


@pytest.mark.parametrize("kind", [frames.DATA, frames.HEADERS, 0xEE])
def test_only_whole_frames_are_put_off(kind):
    scene, data = Scene(), frames.frame(kind, 0, 1, PING * 2)
    scene.dial().read()
    assert admits(scene, data=data) and not admits(scene, data=data[:-1])
    scene.wires[0].send("client", data[: -len(PING)])
    assert not admits(scene)


@pytest.mark.parametrize("sender", ["client", "upstream"])
def test_a_small_read_that_is_not_taken_stops_the_reading_until_it_is(start, sender):
    scene, arrears, legs, peers = Scene(), Arrears(never), {}, {}
    for side in ("client", "upstream"):
        ours, peers[side] = map(start, socket.socketpair())
        ours.setblocking(False)
        legs[side] = Leg(side, ours, scene.scope.buffers)
    scene.dial().read()
    pair = Pair(scene.wires[0].connection, *legs.values(), start(contextlib.closing(new_poller())), arrears)
    pair.sync(scene.now)
    source, sink, sent = legs[sender], legs[other(sender)], 0
    while not sink.backlog:
        arrears.catch_up()
        assert admits(scene, sender)
        sent += peers[sender].send(PING)
        pair.on_ready(source.fd, READ, scene.now, False)
    assert (source.interest & READ, sink.interest) == (0, READ | WRITE)
    arrived = read_exactly(peers[sink.side], sent - sink.backlog_bytes)
    pair.on_ready(sink.fd, WRITE, scene.now, False)
    assert (source.interest, sink.interest) == (READ, READ)
    assert arrived + read_exactly(peers[sink.side], sent - len(arrived)) == PING * (sent // len(PING))


class Relayed:
    """One HTTP/2 connection through a live proxy, whose every write is seen to arrive."""

    def __init__(self, start, proxy, server):
        self.client, self.served, self.peer = start(dial(proxy.address)), server.accept(), StrictPeer(True)
        self.send(self.peer.data_to_send())
        self.served.sendall(settings := StrictPeer(False).data_to_send())
        assert read_exactly(self.client, len(settings)) == settings

    def send(self, data):
        self.client.sendall(data)
        assert read_exactly(self.served, len(data)) == data

    def call_and_cancel(self):
        stream = self.peer.open(request_headers(RANGE))
        self.peer.send_data(stream, message(b""), end=True)
        self.send(self.peer.data_to_send())
        self.send(frames.rst_stream(stream.id, codes.INTERNAL_ERROR))
        return stream.id


def test_what_came_before_a_close_is_logged_before_it(start):
    server = start(RawServer())
    proxy = start(Proxy(server.address, no_probe=True))
    relayed = Relayed(start, proxy, server)
    streams = [relayed.call_and_cancel() for _ in range(20)]
    relayed.client.close()
    relayed.served.close()
    assert proxy.wait_for("connection_close").streams_cut_count == 0
    assert [(reset.stream, reset.method) for reset in proxy.events("rst_stream")] == [(one, RANGE) for one in streams]


def test_a_reset_is_logged_though_nothing_follows_it(start):
    server = start(RawServer())
    proxy = start(Proxy(server.address, no_probe=True))
    stream = Relayed(start, proxy, server).call_and_cancel()
    assert proxy.wait_for("rst_stream").stream == stream


@pytest.mark.skipif(COMPILED, reason="compiled classes cannot be patched")
def test_a_bug_in_catching_up_costs_only_its_own_connection(start, monkeypatch):
    server = start(RawServer())
    proxy = start(Proxy(server.address, no_probe=True))
    victim, bystander, receive = Relayed(start, proxy, server), Relayed(start, proxy, server), Connection.receive
    monkeypatch.setattr(
        Connection, "receive", lambda self, side, data, now: 1 / 0 if data == PING else receive(self, side, data, now)
    )
    victim.send(PING)
    stream = bystander.call_and_cancel()
    assert read_to_end(victim.client) == (b"", "reset")
    assert proxy.wait_for("internal_error").error == "ZeroDivisionError"
    assert proxy.wait_for("rst_stream").stream == stream
