"""Recordings of real peers, cut at seeded packets and with seeded packets lost."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support import cuts, pcap, recordings

NAMES = [name for name in recordings.names() if name.startswith(("mesh/", "consul/subscribe", "consul/xds"))]


@pytest.mark.parametrize("name", NAMES)
def test_the_rest_of_a_recording_agrees_with_the_whole(name):
    rng = random.Random(name)
    segments = pcap.segments(recordings.load(name).steps, size=rng.choice([90, 1448]), acks=True)
    whole = cuts.read(segments)
    for _ in range(4):
        start, lost = rng.randrange(len(segments)), set(rng.sample(range(len(segments)), 2))
        part = cuts.read(segments[start:])
        assert cuts.wrong_claims(whole, part) + cuts.missed_frames(whole, segments[start:], part) == [], start
        assert cuts.wrong_claims(whole, cuts.read(cuts.without(segments, lost))) == [], lost


@pytest.mark.parametrize("port", [1000, 60_000])
def test_the_frames_say_which_end_is_the_server_whatever_its_port(port):
    segments = pcap.segments(recordings.load("mesh/fixed-back").steps, port=port, acks=True)
    for start in range(10, 150, 17):
        part = cuts.read(segments[start:], ports=())
        assert {event.upstream for event in part.events if event.event == "connection_open"} == {f"10.0.0.2:{port}"}


def test_a_start_between_the_servers_settings_and_the_clients_preface_is_no_fault():
    steps = recordings.load("mesh/fixed-back").steps
    greeting = next(step for step in steps if step.side == "upstream")
    segments = pcap.segments([replace(greeting, time=0), *(step for step in steps if step is not greeting)], acks=True)
    preface = next(index for index, one in enumerate(segments) if one.data.startswith(b"PRI"))
    whole, part = cuts.read(segments), cuts.read(segments[preface:])
    assert part.calls().keys() == whole.calls().keys() and cuts.wrong_claims(whole, part) == []
    assert [one.summary for one in part.findings] == [one.summary for one in whole.findings]


def test_the_table_of_load_says_how_many_calls_were_inferred():
    segments = pcap.segments(recordings.load("mesh/fixed-back").steps, acks=True)
    assert "inferred" not in cuts.read(segments).text
    part = cuts.read(segments[60:])
    inferred = Counter(call.method for call in part.calls().values() if call.method_inferred)
    assert inferred
    for method, count in inferred.items():
        assert f"{method} ({count} inferred)" in part.text
