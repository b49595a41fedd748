"""Random rules over random concurrent traffic, between two strict endpoints with small windows and header tables."""

import os
import random

import pytest

from tests.support.playback import Playback
from tests.support.strict_peer import GRPC_RESPONSE, Conversation, StrictPeer, message, request_headers

pytestmark = pytest.mark.scene

SEEDS = range(int(os.environ.get("MODEL_SEEDS", 120)))
METHODS = ["/test.S/A", "/test.S/B", "/etcdserverpb.KV/Put", "/test.S/Untouched"]
STREAM_MOMENTS = ["request", "response", "trailers", "now", {"age": "30ms"}, {"idle": "10ms"}]
MESSAGE_MOMENTS = ["request_message", "response_message"]
STATUSES = {"0": "OK", "14": "UNAVAILABLE"}
HARMLESS = {"delay", "stall", "throttle", "fragment", "blackhole", "ping", "settings", "goaway"}


def random_fault(rng, moment):
    to = rng.choice(["client", "upstream"])
    both = rng.choice([to, "both"])
    holds = [
        {"delay": {"duration": "20ms", "jitter": "10ms"}},
        {"stall": {"duration": "40ms", "to": both}},
        {"throttle": {"rate": "20KiB/s", "to": both}},
        {"fragment": {"size": rng.choice([7, 100]), "padding": rng.choice([0, 20]), "to": both}},
        {"blackhole": {"duration": "15ms", "to": both}},
        {"ping": {"to": to}},
        {"settings": {"max_header_list_size": 1 << 20, "to": to}},
    ]
    endings = [
        {"rst_stream": {"code": rng.choice([0, 2, 7 if moment == "request" else 8]), "to": to}},
        {"status": {"code": "UNAVAILABLE", "message": "x" * rng.choice([1, 20_000])}},
        "end_stream",
    ]
    if moment in ("request", "response", "now"):
        endings.append({"http": {"status": 502, "body": "x" * rng.choice([0, 3000])}})
    edits = ["drop", {"truncate": {"bytes": 3}}] if moment in MESSAGE_MOMENTS else []
    if rng.random() < 0.03:
        return [{"goaway": {"graceful": rng.random() < 0.5}}]
    shape = rng.choice([[holds], [holds], [endings], [holds, endings], [holds, holds], [edits], [edits, endings]])
    return [rng.choice(family) for family in shape if family] or [{"stall": {"to": both}}]


def random_rule(rng, name):
    moment = rng.choice(STREAM_MOMENTS + MESSAGE_MOMENTS * 2)
    rule = {"name": name, "at": moment, "probability": rng.choice([0.3, 1]), "do": random_fault(rng, moment)}
    rule["match"] = {"method": rng.sample(METHODS[:3], rng.choice([1, 2]))}
    if moment == "request_message" and rng.random() < 0.5:
        rule["match"] = {"method": METHODS[2], "key": "hot"}
        if rng.random() < 0.5:
            rule["do"] = {"set": {"lease": rng.choice([0, 2**62])}}
    return rule


class Traffic:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.playback = Playback()
        self.talk = Conversation(self.playback, self._peer(True), self._peer(False))
        self.requests, self.responses = {}, {}
        self.cancelled = set()
        self._rules = 0
        self.seed = rng.random()

    def _peer(self, is_client):
        rng = self.rng
        sizes = {"window": rng.choice([64, 500, 65_535]), "connection_window": rng.choice([200, 5000, 65_535])}
        return StrictPeer(is_client, table=rng.choice([0, 100, 4096]), rng=rng, **sizes)

    def _body(self):
        bodies = [self.rng.randbytes(self.rng.choice([0, 9, 120, 2500])) for _ in range(self.rng.randrange(4))]
        # As a Put, each names the key hot or old.
        return b"".join(message(b"\x0a\x03" + self.rng.choice([b"hot", b"old"]) + b"\x12\x00" * len(b)) for b in bodies)

    def open_call(self):
        client = self.talk.client
        if client.goaways:
            return
        headers = request_headers(self.rng.choice(METHODS), ("x-tag", f"tag-{self.rng.randrange(6)}"))
        body = self._body()
        stream = client.open(headers, end=not body)
        if body:
            client.send_data(stream, body, end=True)
        self.requests[stream.id] = (headers, body)

    def serve(self, eagerly):
        server = self.talk.server
        for stream in server.streams.values():
            if stream.blocks and stream.id not in self.responses and (stream.ended or eagerly):
                headers = [*GRPC_RESPONSE, ("x-tag", f"tag-{self.rng.randrange(6)}")]
                trailers, body = [("grpc-status", "0"), ("x-end", f"end-{stream.id % 5}")], self._body()
                server.send_headers(stream, headers)
                server.send_data(stream, body)
                server.send_headers(stream, trailers, end=True)
                self.responses[stream.id] = ([headers, trailers], body)

    def stir(self):
        rng, talk = self.rng, self.talk
        peer = rng.choice([talk.client, talk.server])
        live = [stream for stream in peer.streams.values() if not (stream.ended and stream.sent_end) and stream.blocks]
        choice = rng.randrange(3)
        if choice == 0 and live:
            stream = rng.choice(live)
            peer.send_reset(stream, 8)
            self.cancelled.add(stream.id)
        elif choice == 1:
            peer.send_ping(rng.randbytes(8))
        elif not peer.unacknowledged:
            peer.send_settings({4: rng.choice([50, 900, 70_000])})

    def change_rules(self, make_rule):
        armed = self.playback.rules.rules
        if len(armed) > 2:
            self.playback.disarm(self.rng.choice(armed).name)
        else:
            self._rules += 1
            self.playback.arm(make_rule(self.rng, f"rule-{self._rules}"), seed=1)

    def run(self, make_rule):
        rng, talk = self.rng, self.talk
        for _ in range(900):
            roll = rng.random()
            if roll < 0.05:
                self.open_call()
            elif roll < 0.12:
                self.serve(eagerly=rng.random() < 0.2)
            elif roll < 0.135:
                self.stir()
            elif roll < 0.155:
                self.change_rules(make_rule)
            elif roll < 0.25:
                self.playback.wait(0.005)
            else:
                talk.step(rng.choice(["client", "upstream"]), rng)
        self.playback.disarm()
        for _ in range(3):
            talk.settle(6)
            self.serve(eagerly=False)
        for peer in talk.peers.values():
            peer.grant(1 << 20)
        talk.settle(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_faults_harm_only_what_they_name(seed):
    traffic = Traffic(seed)
    traffic.run(random_rule)
    playback, client, server = traffic.playback, traffic.talk.client, traffic.talk.server

    assert not playback.events("inspection_lost")
    harmed = {event.stream for event in playback.events("fault") if event.fault not in HARMLESS} | traffic.cancelled
    last_stream = client.goaways[-1].last_stream_id if client.goaways else 1 << 31
    closed = traffic.talk.wire.connection.finished
    assert not closed or client.goaways
    for stream_id, (headers, body) in traffic.requests.items():
        stream, served = client.streams[stream_id], server.streams.get(stream_id)
        if stream_id > last_stream or (stream.reset == 7 and stream_id not in traffic.cancelled):
            assert served is None or (served.reset == 7 and not served.body), "a refused call reached the server"
        elif stream_id not in harmed:
            assert (stream.blocks, stream.body, stream.ended) == (*traffic.responses[stream_id], True)
            assert served.blocks == [headers]
            assert (served.body, served.ended) == (body, True) or (closed and body.startswith(served.body))
        elif served is not None and not closed:
            assert stream.dead or stream.ended, "the client still waits"
            assert served.dead or (served.ended and served.sent_end), "the server's stream was left open"
    assert not traffic.talk.wire.link.streams
    for call in playback.events("call", ended="trailers"):
        stream = client.streams[call.stream]
        assert (call.status, call.response.bytes) == (STATUSES[stream.header("grpc-status")], len(stream.body))
    if not closed:
        assert (client.send_window, server.send_window) == (server.receive_window, client.receive_window)
        assert not any(peer.unacknowledged or peer.pings_out for peer in (client, server))


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_rules_that_match_and_never_fire_change_no_byte(seed):
    def idle_rule(rng, name):
        rule = random_rule(rng, name) | rng.choice([{"dry_run": True}, {"probability": 0}])
        # Reading a message can mean lending its sender some window.
        return rule | {"match": {"method": "*"}, "do": "ping"} if "key" in rule["match"] else rule

    traffic = Traffic(seed)
    traffic.run(idle_rule)
    assert traffic.talk.wire.byte_exact()
    assert all(event.dry_run for event in traffic.playback.events("fault"))
