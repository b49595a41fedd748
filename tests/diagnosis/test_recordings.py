"""Recorded Consul traffic through the core and the detectors, with no probe to help."""

import random
from dataclasses import replace

import pytest

from tests.support import recordings
from tests.support.playback import Playback
from tests.support.scene import Scene

pytestmark = pytest.mark.scene

EXPECTED = {
    "streaming-tls-byte-191": ("consul-tls-byte", "certain"),
    "snapshot-tls-byte-173": ("consul-tls-byte", "certain"),
    "grpc-byte-not-served-173": ("consul-streaming-off", "possible"),
    "grpc-byte-not-served-191": ("consul-streaming-off", "possible"),
    "rpctls-to-server-without-cert-173": ("tls-to-plaintext", "likely"),
    "rpctls-to-server-without-cert-191": ("tls-to-plaintext", "likely"),
    "agent-plaintext-to-verify-incoming-173": ("plaintext-to-tls", "possible"),
    "plaintext-to-verify-incoming-173": ("plaintext-to-tls", "possible"),
    "plaintext-to-verify-incoming-191": ("plaintext-to-tls", "possible"),
    "subscribe-stale-index-then-goaway-191": ("too-many-pings", "certain"),
    "xds-too-many-pings-173": ("too-many-pings", "certain"),
}
WITHOUT_A_TYPE_BYTE = [name for name in recordings.names() if "-rpc-port-" in name]
HEALTHY = [
    "consul/rpc-multiplex-v2-173",
    "consul/rpc-multiplex-v2-191",
    "consul/streaming-fixed-192",
    "consul/subscribe-healthy-191",
    "consul/subscribe-aborted-191",
    "mesh/fixed-front",
    "mesh/fixed-back",
]


def played(name, upstream="10.0.0.1:18300", linger=3):
    scene = Scene(may_probe=False)
    scene.listener.upstream = upstream
    scene.play(recordings.load(name).steps)
    scene.wait(linger)
    return scene


@pytest.mark.parametrize("log_calls", [False, True])
@pytest.mark.parametrize("name", recordings.names())
def test_every_recording_passes_unchanged_and_is_logged_as_expected(name, log_calls):
    playback = Playback(log_calls=log_calls)
    wires = playback.play(recordings.load(name).steps)
    playback.wait(15)
    assert all(wire.byte_exact() for wire in wires.values())


@pytest.mark.parametrize("name", EXPECTED)
def test_one_finding_of_the_right_kind(name):
    findings = [found for found in played(f"consul/{name}").diagnosis.findings() if found.kind != "not-inspected"]
    assert [(found.kind, found.confidence) for found in findings] == [EXPECTED[name]]


def test_streaming_incident_is_told_in_full():
    finding = played("consul/streaming-tls-byte-191").finding("consul-tls-byte")
    assert "announced TLS with the byte 03 and then sent its gRPC in plaintext" in finding.summary
    assert "03 08 and the HTTP/2 preface" in finding.evidence[0]
    assert "1.9.2" in finding.advice
    assert "verify_outgoing" in finding.advice


@pytest.mark.parametrize("name", WITHOUT_A_TYPE_BYTE)
def test_mute_close_is_left_open_unless_the_port_gives_it_away(name):
    (finding,) = played(name).diagnosis.findings()
    assert finding.confidence == "possible"
    assert "consul-rpc-port" in [one.cause for one in finding.candidates]
    assert played(name, "10.0.0.1:8300").alarms == {"consul-rpc-port"}


def test_working_yamux_rules_tls_out():
    scene = played("consul/rpc-multiplex-v2-191")
    scene.play(recordings.load("consul/grpc-byte-not-served-191").steps)
    assert scene.finding("consul-streaming-off").confidence == "likely"


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_recording_raises_no_alarm(name):
    assert not played(name, linger=3 if name.startswith("mesh") else 700).alarms


def test_subscription_is_understood():
    scene = played("consul/subscribe-aborted-191")
    (call,) = scene.events("call")
    assert call.status == "ABORTED"
    assert call.detail.items() >= {"topic": "ServiceHealth", "key": "web", "index": 0, "snapshot": "complete"}.items()
    assert call.detail["events"] >= 2
    assert scene.finding("consul-resubscribing").severity == "info"


def test_index_that_is_too_old_is_noted():
    (call,) = played("consul/subscribe-stale-index-then-goaway-191").events("call")
    assert call.detail.items() >= {"index": 2, "index_too_old": True, "snapshot": "complete"}.items()


@pytest.mark.parametrize("name", recordings.names())
def test_damaged_recordings_break_no_detector(name):
    """`Scene` fails on any internal error."""
    recording, randomness = recordings.load(name), random.Random(name)
    for _ in range(3 if name.startswith("mesh") else 25):
        steps = []
        for step in recording.steps:
            data = bytearray(step.data)
            if data and randomness.random() < 2 / len(recording.steps):
                data[randomness.randrange(min(len(data), 60))] = randomness.randrange(12)
            steps.append(replace(step, data=bytes(data)))
        scene = Scene(may_probe=randomness.random() < 0.5)
        scene.play(steps)
        scene.wait(12)
        assert all(finding.summary.endswith(".") and finding.evidence for finding in scene.diagnosis.findings())
