"""Packets that a capture loses as connections close, which no later packet of theirs shows."""

import random
from dataclasses import replace

import pytest

from h2scope.wire import frames
from tests.support import cuts, pcap
from tests.support.recordings import Step

SETTINGS = frames.settings({})
GREETINGS = [("client", frames.PREFACE + SETTINGS), ("upstream", SETTINGS)]


def brief(conn, said):
    steps = [Step(conn + number / 1000, conn, side, data, None) for number, (side, data) in enumerate(said)]
    closes = enumerate(("client", "upstream"), len(said))
    return [*steps, *(Step(conn + number / 1000, conn, side, b"", "fin") for number, side in closes)]


def with_last_acks(steps):
    found = []
    for one in pcap.segments(steps, acks=True):
        found.append(one)
        if one.flags & pcap.FIN and one.side == "upstream":
            found.append(pcap.Tcp(one.time, "client", one.client_port, one.server_port, one.ack, one.seq + 1, pcap.ACK))
    return found


@pytest.mark.parametrize("sides", [["client"], ["upstream"], ["client", "upstream"]])
def test_a_lost_fin_is_no_byte(sides):
    whole = with_last_acks([*brief(1, []), *brief(20, GREETINGS)])
    part = cuts.read([one for one in whole if not (one.flags & pcap.FIN and one.side in sides and one.time < 2)])
    (close,) = [event for event in part.events if event.event == "connection_close" and event.conn == 1]
    assert (close.client_bytes, close.upstream_bytes, part.findings) == (0, 0, [])


def test_bursts_of_loss_among_healthy_connections_raise_nothing():
    checks = [step for conn in range(1, 41) for step in brief(conn, GREETINGS * (conn % 2))]
    steady = [Step(0.5, 99, *said, None) for said in GREETINGS]
    steady += [Step(at / 2 + 0.1, 99, "upstream", SETTINGS, None) for at in range(2, 90)]
    whole = with_last_acks(sorted(checks + steady, key=lambda step: step.time))
    first_greeting = next(number for number, one in enumerate(whole) if one.data == SETTINGS and one.time > 1)
    for seed in range(15):
        starts = random.Random(seed).sample(range(30, len(whole) - 100), 8)
        lost = {first_greeting, *(start + more for start in starts for more in range(6))}
        assert cuts.read(cuts.without(whole, lost)).causes() == set(), seed


def test_a_frozen_server_shows_although_packets_were_lost():
    whole = with_last_acks([*brief(1, GREETINGS), *brief(2, GREETINGS)])
    whole += pcap.segments([Step(at, at, *GREETINGS[0], None) for at in (3, 20)], acks=True)
    lost = next(number for number, one in enumerate(whole) if one.data and one.side == "upstream")
    for missing in (set(), {lost}):
        (frozen,) = cuts.read(cuts.without(whole, missing)).findings
        assert frozen.cause == "upstream-frozen"
        assert ("packets-lost" in [candidate.cause for candidate in frozen.candidates]) == bool(missing)


@pytest.mark.parametrize("then", ["nothing", "an acknowledgement", "a repeat"])
def test_a_ping_that_tcp_shows_nothing_more_of_was_answered_unseen(then):
    ping = frames.frame(frames.PING, 0, 0, bytes(8))
    steps = [*brief(1, GREETINGS)[:2], Step(2, 1, "client", ping, None)]
    *whole, asked, acknowledged = pcap.segments(steps, acks=True)
    more = {"nothing": [], "an acknowledgement": [acknowledged], "a repeat": [replace(asked, time=2.2)]}[then]
    part = cuts.read([*whole, asked, *more, *pcap.segments(brief(20, []))])
    assert part.causes() == (set() if then == "nothing" else {"upstream-frozen"})
