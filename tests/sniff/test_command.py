"""`h2scope sniff` as a process, on captures made to order."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import net, recordings
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.logs import START
from tests.support.pcap import SYN, Tcp, pcap, pcapng, segments
from tests.support.prometheus import check_metrics
from tests.support.sniffing import RunningSniff
from tests.support.waiting import wait_until

FRONT = segments(recordings.load("mesh/defect-front").steps, acks=True)
HEALTHY = segments(recordings.load("mesh/fixed-back").steps, acks=True)
HEADER = len(pcap([]))


def sniff_all(content, *args):
    command = [EXECUTABLE, "sniff", "-", "--admin", "off", *map(str, args)]
    done = subprocess.run(command, input=content, capture_output=True, timeout=60)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr.decode()


def test_standard_input_gives_what_explain_finds_and_a_log_that_explain_reads(tmp_path):
    (path := tmp_path / "front.pcap").write_bytes(pcap(FRONT))
    status, events, said = sniff_all(b"Welcome to etcd-0\n" + pcap(FRONT), "--log", tmp_path / "log", "--name", "here")
    assert (status, events[0]["capture"], events[-1]["event"]) == (0, "standard input", "stopped")
    assert {event["proxy"] for event in events} == {"here"} and "Skipped 18B of text" in said
    assert [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()] == events
    of_capture, of_log = (json.loads(h2scope("explain", one, "--json").stdout) for one in (path, tmp_path / "log"))
    assert "goaway-dropped-streams" in events[-1]["findings"]
    assert {one["kind"] for one in of_log["findings"]} == {one["kind"] for one in of_capture["findings"]}
    assert of_log["failed_calls"] == of_capture["failed_calls"] > 0


def test_the_admin_port_serves_a_sniff_that_has_lost_packets(start):
    sniff = start(RunningSniff())
    assert sniff.api("/api/status")["listeners"] == [] and sniff.api("/api/top")["rows"] == []
    missed = next(one for one in FRONT if one.data and one.time > 2)
    sniff.write(pcapng([one for one in FRONT if one is not missed], dropped=12))
    sniff.wait_for("packets_lost", bytes=len(missed.data), listener="10.0.0.2:2379")
    sniff.wait_for("packets_lost", packets=12)
    wait_until(lambda: "had a gap" in sniff.log())
    metrics = sniff.metrics()
    assert metrics.value("h2scope_capture_lost_bytes_total") == len(missed.data)
    assert metrics.value("h2scope_capture_dropped_packets_total") == 12
    assert metrics.value("h2scope_rst_stream_total") == len(sniff.events("rst_stream")) > 0
    check_metrics(net.request(sniff.admin, "/metrics").text)
    top = sniff.api("/api/top")
    assert top["total"]["calls"] > 0 and top["since"] < top["until"]
    refusal = h2scope("rules", "add", "no-leader", "--admin", sniff.admin)
    assert refusal.returncode == 2 and "only reads a capture" in refusal.stderr
    # The admin port, its closing connections, and trio's own pair for waking itself.
    inodes = {os.readlink(fd) for fd in Path(f"/proc/{sniff.pid}/fd").iterdir() if fd.exists()}
    tables = [Path(f"/proc/{sniff.pid}/net/{name}") for name in ("tcp", "tcp6", "udp", "udp6", "raw")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    ports = {int(row[1].rpartition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in inodes}
    assert ports == {net.split(sniff.admin)[1]}
    sniff.signal(signal.SIGINT)
    assert sniff.wait() == 0 and sniff.events()[-1]["event"] == "stopped"
    assert sniff.events("internal_error") == []


def test_timers_run_while_the_input_is_quiet_by_the_captures_own_clock(start):
    sniff = start(RunningSniff())
    sniff.write(pcap([Tcp(at, "client", 40002, 2379, 9, 0, SYN) for at in (0, 1, 4.9)], start=START - 10**8))
    close = sniff.wait_for("connection_close")
    assert (close["error"], close["time"]) == ("Connection timed out", "2023-11-14T22:13:25.000000Z")
    assert sniff.end_input() == 0 and sniff.log() == ""


def test_a_file_is_followed_until_it_is_emptied(start, tmp_path):
    content, path = pcap(HEALTHY), tmp_path / "growing.pcap"
    with path.open("wb", 0) as file:
        sniff = start(RunningSniff(path=path))
        file.write(content[:1001])
        sniff.wait_for("connection_open")
        file.write(content[1001:])
        wait_until(lambda: sniff.capture()["packets"] == len(HEALTHY))
        file.truncate(0)
        assert sniff.wait() == 0
    assert "emptied or replaced" in sniff.log()
    assert [one for one in sniff.findings() if one["severity"] != "info"] == []


def test_a_file_that_was_finished_long_ago_is_read_to_its_end(tmp_path):
    (path := tmp_path / "old.pcap").write_bytes(pcap(HEALTHY))
    os.utime(path, (0, 0))
    done = h2scope("sniff", path, "--admin", "off", "--port", 1)
    assert done.returncode == 0 and "no TCP connection on port 1" in done.stderr


def test_damage_ends_it_with_the_summary_and_an_error():
    status, events, said = sniff_all(pcap(FRONT[:40]) + b"tcpdump: the interface went down\n" + pcap(FRONT)[HEADER:])
    assert (status, events[-1]["event"]) == (2, "stopped")
    assert "standard input is damaged after 40 packets" in said


@pytest.mark.parametrize(
    ("args", "said"), [(["none.pcap"], "cannot read none.pcap"), (["-", "--key-depth", "x"], "--key-depth")]
)
def test_mistakes_are_named(args, said):
    done = h2scope("sniff", *args, "--admin", "off")
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr and "Traceback" not in done.stderr
