"""The halves of a redirected connection get one pair of addresses, and unrelated connections never do."""

import ipaddress
import random
from pathlib import Path

import pytest

from h2scope.capture import redirects
from h2scope.capture.files import CaptureFile
from h2scope.capture.packets import ACK, RST, SYN, Segment, TcpEnd, tcp_segment
from h2scope.capture.redirects import Redirects
from h2scope.explain.reading import Reading
from tests.etcd.test_incidents import Members

RECORDING = Path(__file__).parents[1] / "recordings/captures/redirected.pcap"


def end(host, port):
    return TcpEnd(ipaddress.ip_address(host).packed, port)


APP, SIDECAR = end("10.1.0.5", 41000), end("127.0.0.1", 15001)
ETCD, OTHER = end("10.2.0.1", 2379), end("10.2.0.2", 2379)


def talk(request, reply, seed=0, rounds=3):
    """A connection whose requests are captured with one pair of addresses, and its replies with another."""
    chance = random.Random(seed)
    sent, answered = chance.getrandbits(31), chance.getrandbits(31)
    found = [Segment(*request, sent - 1, 0, SYN, b"", 0), Segment(*reply, answered - 1, sent, SYN | ACK, b"", 0)]
    for _ in range(rounds):
        found.append(Segment(*request, sent, answered, ACK, b"ask", 3))
        found.append(Segment(*reply, answered, sent := sent + 3, ACK, b"answer", 6))
        answered += 6
    return found


def followed(segments, joiner=None):
    """What is left to a caller that does as `Redirects` asks."""
    joiner, kept = joiner or Redirects(), []
    for segment in segments:
        segment = joiner.rejoin(segment, 1.0)
        if joiner.rejoined:
            kept = [old for old in kept if {old.source, old.target} != set(joiner.rejoined.stale)]
            kept += joiner.rejoined.early
        kept.append(segment)
    return kept


def test_the_recording_is_joined_from_whichever_packet_it_is_read():
    segments = [tcp_segment(packet) for packet in CaptureFile(iter([RECORDING.read_bytes()]))]
    for port in (56506, 56510):
        one = [segment for segment in segments if port in (segment.source.port, segment.target.port)]
        for start in range(len(one) - 1):
            joined = followed(one[start:])
            ends = {str(end) for segment in joined for end in segment[:2]}
            assert ends == {f"127.0.0.1:{port}", "127.0.0.9:21679"}, start
            assert [segment[2:] for segment in joined] == [segment[2:] for segment in one[start:]]


@pytest.mark.parametrize("start", range(6))
@pytest.mark.parametrize(
    ("request_way", "reply_way", "dialled"),
    [
        ((APP, SIDECAR), (ETCD, APP), (APP, ETCD)),
        ((APP, end("127.0.0.1", 4140)), (end("10.2.0.1", 50051), APP), (APP, end("10.2.0.1", 50051))),
        ((APP, ETCD), (end("10.2.0.1", 15006), APP), (APP, ETCD)),
        ((APP._replace(port=52011), SIDECAR), (ETCD, APP), (APP, ETCD)),
        ((six := end("fd00::5", 41000), end("::1", 15001)), (far := end("fd00::9", 2379), six), (six, far)),
    ],
    ids=["istio", "linkerd", "inbound", "port changed too", "ipv6"],
)
def test_the_server_is_the_address_that_was_dialled(request_way, reply_way, dialled, start):
    assert followed(talk(request_way, reply_way)[start:]) == talk(dialled, dialled[::-1])[start:]


def test_a_sidecar_that_is_down_refuses_in_the_servers_name():
    refusal = Segment(ETCD, APP, 0, 8, RST | ACK, b"", 0)
    syn = Segment(APP, SIDECAR, 7, 0, SYN, b"", 0)
    assert followed([syn, refusal]) == [syn._replace(target=ETCD), refusal]


@pytest.mark.parametrize("start", [0, 2, 3])
@pytest.mark.parametrize("second", [OTHER, ETCD])
def test_a_port_that_is_used_again_goes_to_its_new_server(start, second):
    captured = talk((APP, SIDECAR), (ETCD, APP)) + talk((APP, SIDECAR), (second, APP), seed=1)[start:]
    assert followed(captured) == talk((APP, ETCD), (ETCD, APP)) + talk((APP, second), (second, APP), seed=1)[start:]


@pytest.mark.parametrize("start", [0, 2])
def test_one_port_for_two_servers_with_one_direction_of_each_is_not_joined(start):
    requests = talk((APP, ETCD), (ETCD, APP))[start::2]
    replies = talk((APP, OTHER), (OTHER, APP), seed=1)[start + 1 :: 2]
    mixed = [segment for pair in zip(requests, replies, strict=True) for segment in pair]
    assert followed(mixed) == mixed


def test_packets_that_are_shown_twice():
    def twice(segments):
        return [segment for segment in segments for _ in range(2)]

    plain = twice(talk((APP, ETCD), (ETCD, APP)))
    assert followed(plain) == plain
    assert followed(twice(talk((APP, SIDECAR), (ETCD, APP)))) == plain


def test_a_node_that_shows_a_connection_before_and_after_its_service_address_keeps_both():
    service = end("10.96.0.7", 2379)
    before, after = talk((APP, service), (service, APP)), talk((APP, ETCD), (ETCD, APP))
    both = [s for n, pair in enumerate(zip(before, after, strict=True)) for s in (pair[::-1] if n % 2 else pair)]
    assert followed(both) == both


def test_tables_are_bounded_and_a_busy_connection_outlives_them(monkeypatch):
    monkeypatch.setattr(redirects, "MOST_SETTLED", 40)
    monkeypatch.setattr(redirects, "MOST_HALVES", 10)
    joiner, busy, kept = Redirects(), talk((APP, SIDECAR), (ETCD, APP), rounds=500), []
    for number in range(500):
        kept += followed(busy[2 * number : 2 * number + 2], joiner)
        client = APP._replace(port=42000 + number)
        followed(talk((client, SIDECAR), (ETCD, client), seed=number + 1), joiner)
        followed(talk((client, OTHER), (OTHER, client), seed=-number - 1000)[2::2], joiner)
    assert kept == talk((APP, ETCD), (ETCD, APP), rounds=499)
    assert joiner.count == 501
    assert max(map(len, (joiner._settled, joiner._older, joiner._halves, joiner._by_end, joiner._by_ack))) <= 42


def test_each_side_of_a_sidecar_is_a_listener_of_its_own():
    joiner, sidecars_own, inbound = Redirects(), APP._replace(port=41002), end("127.0.0.6", 41004)
    followed(talk((APP, SIDECAR), (ETCD, APP)) + talk((sidecars_own, ETCD), (ETCD, sidecars_own), seed=1), joiner)
    names = [joiner.listener_of(client, ETCD) for client in (APP, sidecars_own, inbound)]
    assert names == ["10.2.0.1:2379 via 127.0.0.1:15001", "10.2.0.1:2379", "10.2.0.1:2379 from 127.0.0.6"]


@pytest.mark.parametrize("ports", [(), (21679,), (21640,)])
def test_either_port_chooses_the_redirected_connections(ports):
    account, _ = Reading(ports=ports).account_of([str(RECORDING)])
    assert account.inputs[0].connections == 2


def test_a_sidecar_that_is_down_is_no_member_that_is_down():
    scene = Members()
    scene.scope.listeners["a"].sidecar = str(SIDECAR)
    scene.stop("a")
    scene.go_on(10)
    assert [(one.cause, one.severity) for one in scene.findings()] == [("sidecar-down", "error")]
