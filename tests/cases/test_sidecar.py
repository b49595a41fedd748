"""One capture in a meshed pod, with netfilter's own redirect and a real Envoy, says which side made a reset."""

import functools
import json
import subprocess

import pytest

from tests.support import pod
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.tap import as_pcap

FRONT = f"{pod.SERVER} via {pod.SIDECAR}"
captured = functools.cache(pod.captured)


@pytest.fixture
def capture(tmp_path):
    def write(story, is_late=False):
        packets, under_way_at = captured(story)
        # The check that Envoy was ready is no part of the story.
        first = next(packet.at for packet in packets if packet.data[33] == 2)
        path = tmp_path / "pod.pcap"
        path.write_bytes(as_pcap(packet for packet in packets if packet.at >= (under_way_at if is_late else first)))
        return path

    return write


def explained(*args):
    return json.loads(h2scope("explain", "--json", *args).stdout)


def makers(account):
    """Of the resets that the application got."""
    origins = [origin for line in account["timeline"] if line["seen_by"] == FRONT for origin in line["origins"]]
    return [origin["made_by"] for origin in origins for _ in range(origin["count"])]


def hop_faults(account):
    return [finding for finding in account["findings"] if finding["kind"] == "hop-fault"]


def test_a_reset_that_the_sidecar_made(capture):
    account = explained("--port", 2379, capture("sidecar"))
    (fault,) = hop_faults(account)
    assert (fault["count"], fault["listener"]) == (pod.WATCHES, FRONT)
    assert fault["confidence"] != "possible"
    assert f"The sidecar in front of {pod.SERVER} (envoy) ended 3 calls to /etcdserverpb.Watch" in fault["summary"]
    assert makers(account) == ["hop"] * pod.WATCHES


def test_a_reset_that_was_made_behind_it(capture):
    account = explained(capture("behind"))
    assert not hop_faults(account)
    assert makers(account) == ["back"] * pod.WATCHES


def test_healthy_calls_are_counted_once(capture):
    account = explained(capture("healthy"))
    assert [finding for finding in account["findings"] if finding["severity"] != "info"] == []
    assert [(path["front"], path["back"]) for path in account["paths"]] == [(FRONT, pod.SERVER)]
    assert account["inputs"][0]["connections"] == 2
    (load,) = account["top"]
    assert load["seen_by"] == [FRONT]
    assert load["tables"]["method"]["total"]["calls"] == pod.CALLS + pod.WATCHES + 2


@pytest.mark.parametrize(("story", "maker"), [("sidecar", "hop"), ("behind", "back"), ("healthy", None)])
@pytest.mark.parametrize("way", ["explain", "sniff"])
def test_joined_late(capture, tmp_path, story, maker, way):
    path = capture(story, is_late=True)
    if way == "sniff":
        packets, path = path.read_bytes(), tmp_path / "log"
        command = [EXECUTABLE, "sniff", "-", "--admin", "off", "--log-calls", "--log", path]
        subprocess.run(command, input=packets, capture_output=True, check=True, timeout=60)
    account = explained(path)
    assert makers(account) == [maker] * pod.WATCHES * bool(maker)
    assert [fault["confidence"] for fault in hop_faults(account)] == ["likely"] * (maker == "hop")
    assert maker or all(finding["severity"] == "info" for finding in account["findings"])


def test_a_call_that_a_frozen_sidecar_never_passed_on(capture):
    (fault,) = hop_faults(explained(capture("frozen")))
    assert "left the client waiting on 1 call to /etcdserverpb.KV/Range" in fault["summary"]


def test_a_call_that_a_frozen_server_never_answered_is_not_the_sidecars(capture):
    account = explained(capture("slow"))
    assert account["failed_calls"] and not hop_faults(account)


def test_a_sidecar_that_is_gone_is_not_the_servers_outage(capture):
    (down,) = [one for one in explained(capture("gone"))["findings"] if one["kind"] == "upstream-down"]
    assert (down["cause"], down["summary"]) == ("sidecar-down", f"The sidecar {pod.SIDECAR} accepts no connection.")


@pytest.mark.parametrize("is_late", [False, True])
def test_a_server_that_keeps_a_call_waiting_is_the_cause_on_both_sides(capture, is_late):
    account = explained(capture("slow", is_late))
    (origin,) = [origin for line in account["timeline"] if line["seen_by"] == FRONT for origin in line["origins"]]
    assert "no answer had come" in origin["summary"]
    assert not [one for one in account["findings"] if one["listener"] == pod.SERVER and one["caused_by"]]
