"""Seeded conversations, damaged and cut at random, and rules of every kind that never fire on them."""

import random
from functools import cache

from h2scope.rules.faults.base import FAULTS
from h2scope.state.limits import Limits
from h2scope.wire import frames
from tests.support import recordings
from tests.support.playback import SIDES, Playback
from tests.support.strict_peer import GRPC_RESPONSE, OK, StrictPeer, message, request_headers

PUT, TXN, WATCH = "/etcdserverpb.KV/Put", "/etcdserverpb.KV/Txn", "/etcdserverpb.Watch/Watch"
_ARGUMENTS = {
    "status": {"code": 14},
    "http": {"status": 502},
    "delay": {"duration": "1s"},
    "throttle": {"rate": "1KiB/s"},
    "truncate": {"bytes": 1},
    "set": {"lease": 7},
    "settings": {"max_concurrent_streams": 1},
    "prepend": {"hex": "03"},
}
_READERS = ("set", "compact")
_HTTP1 = [
    ("client", b"PUT /v2/keys/a HTTP/1.1\r\nHost: a\r\nContent-Length: 7\r\n\r\nvalue=1"),
    (
        "upstream",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    ),
    ("client", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /a HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\n\r\n"),
    ("upstream", b"HTTP/1.1 503 No\r\nContent-Length: 2\r\n\r\nnoHTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\nmore"),
]
_TIGHT = [{"streams": 3}, {"held_bytes": 600}, {"message_bytes": 50}, {"header_bytes": 150}, {"idle_frames": 4}]


def compare(seed):
    """What each side gets, bytes and close: without rules, and with them."""
    rng = random.Random(seed)
    reads = _reads(rng, _damaged(rng, _conversation(rng)))
    closes = [(side, rng.choice(["fin", "fin", "reset"])) for side in rng.sample(SIDES, 2)]
    limits = Limits(**rng.choice(_TIGHT)) if rng.random() < 0.2 else Limits()
    rules = [_rule(rng, f"rule-{number}") for number in range(rng.randint(1, 5))]
    changes = {rng.choice([0, 0, rng.randrange(len(reads) + 1)]): rules}
    changes.setdefault(rng.randrange(3 * len(reads) + 1), [])
    return [_play(reads, closes, limits, armed) for armed in ({}, changes)]


def _play(reads, closes, limits, changes):
    playback = Playback(*changes.get(0, ()), limits=limits)
    wire = playback.connect()
    for number, (side, data) in enumerate(reads, 1):
        wire.send(side, data)
        playback.wait(0.1 / len(reads))
        if number in changes:
            playback.arm(*changes[number]) if changes[number] else playback.disarm()
    for side, how in closes:
        wire.close(side, how)
    assert all(event.dry_run for event in playback.events("fault"))
    # Nothing can be delivered to a side that has reset the connection.
    gone = next((side for side, how in closes if how == "reset"), None)
    return {side: (bytes(wire.received[side]), wire.closed(side)) for side in SIDES if side != gone}


def _rule(rng, name):
    fault = rng.choice(sorted(FAULTS))
    moment = "request_message" if fault == "set" else rng.choice(FAULTS[fault].moments)
    if fault not in _READERS and "response_message" in FAULTS[fault].moments and rng.random() < 0.4:
        moment = rng.choice(["request_message", "response_message"])
    idle = [{"dry_run": True}, {"probability": 0}, {"after": "1h"}, {"match": {"client": "10.9.9.9"}}]
    idle += [{"match": {"method": "/no/Such"}}] * (moment != "connect" and fault not in _READERS)
    if moment.endswith("message"):
        idle += [{"match": {"key": "no such key"}}, {"match": {"key": "k"}, "dry_run": True}] * 4
    if moment in ("response", "response_message", "trailers", "age", "idle"):
        idle += [{"match": {"request": {"key": "no such key"}}}] * 2
    at = {moment: "10ms"} if moment.endswith(("age", "idle")) and not moment.endswith("message") else moment
    do = {fault: _ARGUMENTS[fault]} if fault in _ARGUMENTS else fault
    return {"name": name, "at": at, "do": do, "may_have_run": True, **rng.choice(idle)}


def _conversation(rng):
    roll = rng.random()
    return _HTTP1 if roll < 0.1 else rng.choice(_recorded()) if roll < 0.3 else _generated(rng)


@cache
def _recorded():
    every = [steps for name in recordings.names() for steps in recordings.load(name).connections().values()]
    return [sent for steps in every if (sent := [(step.side, step.data) for step in steps[:30] if step.data])]


def _generated(rng):
    """Streams take turns with parts of their messages, and other frames come between."""
    peers = {"client": StrictPeer(True, rng=rng), "upstream": StrictPeer(False, rng=rng)}
    client, server = peers.values()
    unsent, sent = {}, []
    for _ in range(rng.randint(8, 40)):
        side, roll = rng.choice(SIDES), rng.random()
        peer = peers[side]
        streams = [
            stream for stream in peer.streams.values() if not stream.dead and unsent.get((side, stream.id)) != b""
        ]
        stream = rng.choice(streams) if streams else None
        if roll < 0.15 or not client.streams:
            client.open(request_headers(rng.choice([PUT, PUT, TXN, WATCH, "/a.B/C"])))
        elif roll < 0.25 or stream is None:
            peer.send_ping(rng.randbytes(8))
        elif roll < 0.3:
            peer.send_reset(stream, 8)
        else:
            if (side, stream.id) not in unsent and peer is server:
                server.send_headers(stream, GRPC_RESPONSE)
            body = unsent.get((side, stream.id)) or message(b"\x0a\x03key\x12\x64" + bytes(100)) * rng.randint(1, 3)
            size = rng.choice([2, 7, 60, 112, 400])
            rest = unsent[side, stream.id] = body[size:]
            peer.send_data(stream, body[:size], end=peer is client and not rest)
            if peer is server and not rest:
                server.send_headers(stream, OK, end=True)
        for side, receiver in zip(SIDES, (server, client), strict=True):
            if data := peers[side].data_to_send():
                receiver.receive(data)
                sent.append((side, data))
    return sent


def _damaged(rng, sent):
    sent = list(sent)
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        index = rng.randrange(len(sent))
        side, data = sent[index]
        at = rng.randrange(len(data) + 1)
        stray = frames.frame(rng.randrange(11), rng.choice([0, 1, 4, 5, 8]), rng.randrange(6), bytes(rng.randrange(10)))
        changed = [
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[at + rng.randrange(20) :],
            data + stray,
            data + frames.goaway(rng.randrange(4), 0, b""),
            data * 2,
            b"",
        ]
        sent[index] = (side, rng.choice(changed))
    if rng.random() < 0.4:
        *sent, (side, data) = sent[: rng.randint(1, len(sent))]
        sent.append((side, data[: rng.randint(0, len(data))]))
    return sent


def _reads(rng, sent):
    """Each side's bytes in order, in reads that can also join what was sent apart."""
    sizes = rng.choice([[1, 2, 5, 9, 30, 1000], [20, 100, 1000], [100_000]])
    reads, waiting = [], dict.fromkeys(SIDES, b"")
    for side, data in sent:
        waiting[side] += data
        while waiting[side] and rng.random() < 0.95:
            size = rng.choice(sizes)
            reads.append((side, waiting[side][:size]))
            waiting[side] = waiting[side][size:]
    return reads + list(waiting.items())
