"""The log never blocks traffic, and accounts for all that it loses."""

import contextlib
import json
import os
import pty
import re
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest

from h2scope import events
from h2scope.api import describe
from tests.support import net
from tests.support.cli import EXECUTABLE
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, STATUS
from tests.support.process import Process
from tests.support.prometheus import Metrics
from tests.support.raw import RawServer
from tests.support.waiting import wait_until

RESET_ECHOES = f"rules: [{{match: {{method: {ECHO}}}, do: {{rst_stream: {{code: 5}}}}}}]"


def read_log(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def count(log, event):
    return sum(each["event"] == event for each in log)


def fail_calls(client, times):
    assert {client.channel.unary_unary(ECHO).future(b"", timeout=20).code().name for _ in range(times)} == {"INTERNAL"}


@pytest.fixture
def resetting(service, start, tmp_path):
    """`h2scope run` writing both standard streams to `output`, with a rule that resets every Echo."""

    def run(output, *flags, env=None):
        (tmp_path / "rules.yaml").write_text(RESET_ECHOES)
        listen, admin = net.free_address(), net.free_address()
        options = [
            "--listen",
            listen,
            "--admin",
            admin,
            "--upstream",
            service.address,
            "--rules",
            tmp_path / "rules.yaml",
        ]
        proxy = start(Process([EXECUTABLE, "run", *options, *flags], output=output, env=env))
        wait_until(lambda: net.request(admin, "/healthz").status == 200, ignoring=(OSError,))
        proxy.metrics = lambda: Metrics(net.request(admin, "/metrics").text)
        return proxy, start(Client(listen))

    return run


@pytest.mark.parametrize("read_at_last", [True, False])
def test_nobody_reads_standard_output(resetting, tmp_path, read_at_last):
    reader, writer = os.pipe()
    proxy, client = resetting(writer, "--log", tmp_path / "log", "--limit-log-buffer", "256KiB")
    assert os.get_blocking(writer)
    os.close(writer)
    fail_calls(client, 600)
    assert proxy.metrics().value("h2scope_rst_stream_total", code="STREAM_CLOSED") == 600
    dropped = proxy.metrics().value("h2scope_log_dropped_total", sink="stdout")
    assert dropped > 0
    lines = []
    with open(reader) as pipe:
        reading = threading.Thread(target=lambda: lines.extend(pipe))
        if read_at_last:
            reading.start()
            wait_until(lambda: any("log_dropped" in line for line in lines))
        assert proxy.stop() == 0
        reading.join() if read_at_last else reading.run()

    printed, logged = [json.loads(line) for line in lines], read_log(tmp_path / "log")
    assert sum(each.get("code") == "STREAM_CLOSED" and each["event"] == "rst_stream" for each in logged) == 600
    [lost] = [each for each in (printed if read_at_last else logged) if each["event"] == "log_dropped"]
    assert lost["sink"] == "stdout" and lost["count"] >= dropped
    if read_at_last:
        assert len(printed) - 1 + lost["count"] == len(logged)
    else:
        assert len(printed) + lost["count"] == len(logged) - 1


def test_a_disk_that_fills_and_is_cleared(service, run_proxy, start, tmp_path):
    (tmp_path / "rules.yaml").write_text(RESET_ECHOES)
    proxy = run_proxy("--upstream", service.address, "--rules", tmp_path / "rules.yaml", "--log", tmp_path / "log")
    client = start(Client(proxy.address))
    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    fail_calls(client, 50)
    proxy.wait_for("log_dropped", sink="file")
    resource.prlimit(proxy.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    wait_until(lambda: "log_dropped" in (tmp_path / "log").read_text())
    assert proxy.stop() == 0

    whole = []
    for line in (tmp_path / "log").read_text().splitlines():
        with contextlib.suppress(ValueError):
            whole.append(json.loads(line))
    lost = sum(each["count"] for each in whole if each["event"] == "log_dropped")
    assert len(proxy.events("rst_stream", code="STREAM_CLOSED")) == 50
    assert len(whole) - count(whole, "log_dropped") + lost == len(proxy.events()) - len(proxy.events("log_dropped"))


def test_rotation_and_reopening_lose_nothing(resetting, tmp_path):
    log = tmp_path / "events.jsonl"
    proxy, client = resetting(None, "--log", log, "--log-size", "32KiB", "--log-backups", 50)
    fail_calls(client, 100)
    wait_until(
        lambda: proxy.log().count('"event":"call"') == 100 and '"stream":199' in log.read_text(), ignoring=(OSError,)
    )
    log.rename(tmp_path / "events.jsonl.moved")
    proxy.signal(signal.SIGHUP)
    proxy.metrics()
    fail_calls(client, 3)
    assert proxy.stop() == 0
    files = list(tmp_path.glob("events.jsonl*"))
    assert len(files) > 4 and max(file.stat().st_size for file in files) <= 32 * 1024
    assert count(read_log(*files), "call") == 103 and count(read_log(log), "stopped") == 1


@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_gets_aligned_lines_and_a_summary(resetting, colour):
    screen, terminal = pty.openpty()
    proxy, client = resetting(terminal, env={"TERM": "xterm", "NO_COLOR": "" if colour else "1"})
    os.close(terminal)
    fail_calls(client, 1)
    client.channel.unary_unary(STATUS).future(b"NOT_FOUND \x1b[2Jwiped\nforged").code()
    client.close()
    assert proxy.stop() == 0
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as tty:
        while chunk := tty.read(4096):
            shown += chunk
    assert (b"\x1b[1;35mRST_STREAM" in shown) == colour == (b"\x1b" in shown)
    text = re.sub(r"\x1b\[[0-9;]*m", "", shown.decode())
    assert "\\x1b[2Jwiped\\nforged" in text and "\x1b" not in text
    assert len({line.index("/test.Service") for line in text.splitlines() if re.match(r"\d\d:.* #1/", line)}) == 1
    assert re.search(r"stopped after .*calls +2 \(2 not OK\)", text, re.DOTALL)


def test_every_kind_of_event_has_a_line():
    stored = (Path(__file__).parent / "every-event-v1.jsonl").read_text().splitlines()
    decoded = [events.decode(line) for line in stored]
    assert {event.event for event in decoded} == set(events.EVENT_TYPES)
    assert [json.loads(events.encode(event)) for event in decoded] == [json.loads(line) for line in stored]
    assert all(len(describe(event).split()) > 3 for event in decoded)


@pytest.mark.parametrize("what", ["the file", "its folder"])
def test_a_deleted_log_is_made_again_and_says_what_went_with_it(what, run_proxy, start, tmp_path):
    (log := tmp_path / "logs" / "events").parent.mkdir()
    proxy = run_proxy("--upstream", start(RawServer()).address, "--log", log)
    wait_until(log.read_text)
    log.unlink() if what == "the file" else shutil.rmtree(log.parent)
    lost = proxy.wait_for("log_dropped")
    assert (lost["sink"], lost["count"]) == ("file", 1) and "deleted" in lost["error"]
    assert proxy.metrics().value("h2scope_log_dropped_total", sink="file") == 1
    assert proxy.stop() == 0
    assert [event["event"] for event in read_log(log)] == ["log_dropped", "stopped"]
