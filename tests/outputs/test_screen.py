"""The terminal stays readable at any volume, and its counts add up."""

import contextlib
import os
import pty
import random
import re
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from h2scope import events
from h2scope.outputs.folds import MOST_FOLDS
from h2scope.outputs.log import EventLog
from h2scope.outputs.screen import Screen
from h2scope.outputs.sink import Sink
from h2scope.outputs.terminal import Terminal
from h2scope.state.limits import Limits
from h2scope.state.scope import Scope
from tests.support import net
from tests.support.cli import EXECUTABLE
from tests.support.grpc_client import Client
from tests.support.grpc_service import ECHO, STATUS
from tests.support.process import Process
from tests.support.waiting import wait_until

STORED = (Path(__file__).parent / "every-event-v1.jsonl").read_text().splitlines()
SAMPLES = {event.event: event for event in map(events.decode, STORED)}
HEIGHT = 24
OPEN, STOPPED = SAMPLES["connection_open"], SAMPLES["stopped"]
FAILED = replace(SAMPLES["call"], routine=False, status="UNAVAILABLE", message="no leader")
FINDING = replace(SAMPLES["finding"], severity="warning", state="open", summary="The trouble.")


def new_screen(quiet=False):
    return Screen(Terminal(colour=False, width=400), HEIGHT, quiet, events.timestamp)


def events_in(lines, label=r"\S+"):
    """As a reader would count them."""
    found = (re.match(rf"\d\d:\S+  {label} +(?:(\d+) more|#)", line) for line in lines)
    return sum(int(match[1] or 1) for match in found if match)


class Watcher:
    """A screen on a fake clock, refreshed each second as the app does."""

    def __init__(self, quiet=False):
        self.screen, self.now, self.lines, self.findings = new_screen(quiet), 1000.0, [], []

    def see(self, *seen, every=0.0):
        for event in seen:
            self.findings += [event] if isinstance(event, events.Finding) else []
            self._keep(self.screen.take(event, self.now))
            self.wait(every)

    def wait(self, seconds):
        for second in range(int(self.now) + 1, int(self.now + seconds) + 1):
            self._keep([*self.screen.counts(second), *self.screen.reminders(second, self.findings)])
        self.now += seconds

    def _keep(self, printouts):
        self.lines += [line for printout in printouts for line in printout.text.decode().splitlines()]


@pytest.fixture
def watcher():
    return Watcher()


def test_the_first_is_shown_at_once_and_its_repeats_become_one_line(watcher):
    watcher.see(*(replace(FAILED, conn=n, duration_s=n, message=f"lease {n:x}7 not found") for n in range(60)))
    assert len(watcher.lines) == 1
    watcher.wait(5)
    assert len(watcher.lines) == 2 and re.search(r"call +59 more .*UNAVAILABLE .*lease 3b7 not", watcher.lines[1])
    watcher.wait(600)
    assert len(watcher.lines) == 2


@pytest.mark.parametrize(
    "change",
    [{"listener": "m1"}, {"method": "/v2.A/B"}, {"status": "INTERNAL"}, {"message": "too busy"}, {"from_": "client"}],
)
def test_another_trouble_is_not_hidden_in_a_flood(watcher, change):
    flood = replace(FAILED, method="/v1.A/B", from_="upstream")
    watcher.see(*[flood] * 100, replace(flood, **change))
    assert len(watcher.lines) == 2


def test_a_flood_is_told_less_and_less_often_and_its_end_promptly(watcher):
    watcher.see(*[FAILED] * 6000, every=0.1)
    watcher.wait(6)
    assert len(watcher.lines) <= 15 and events_in(watcher.lines) == 6000
    watcher.see(FAILED)
    assert events_in(watcher.lines) == 6001


def test_slow_traffic_is_shown_line_by_line(watcher):
    watcher.see(*[OPEN, FAILED] * 50, every=6)
    assert len(watcher.lines) == events_in(watcher.lines) == 100


def test_routine_events_of_many_kinds_share_a_line(watcher):
    calls = [replace(FAILED, routine=True, method=f"/a/{n}") for n in range(3000)]
    watcher.see(*(event for call in calls for event in (OPEN, call)), every=0.01)
    watcher.wait(60)
    assert len(watcher.lines) <= 32 and events_in(watcher.lines) == 6000
    assert re.search(r"routine +\d+ more +\d+ (open|call), \d+ (open|call)$", watcher.lines[-1])


def test_an_open_finding_stays_on_the_screen_until_it_resolves(watcher):
    watcher.see(FINDING)
    block = len(watcher.lines)
    watcher.see(*[OPEN] * 100, every=3)
    assert len(watcher.lines) - block <= 8
    for number in range(200):
        watcher.see(replace(FAILED, method=f"/a/{number}"), every=1)
        assert any("The trouble." in line for line in watcher.lines[-HEIGHT:])
    assert sum("still open" in line for line in watcher.lines) < 12
    watcher.see(replace(FINDING, state="resolved"))
    watcher.wait(1)
    watcher.lines.clear()
    watcher.see(*[OPEN, FAILED] * 30, every=6)
    assert events_in(watcher.lines, "open") == 30 and not any("still open" in line for line in watcher.lines)


def test_a_finding_that_the_store_forgot_is_not_called_open(watcher):
    watcher.see(FINDING)
    watcher.findings.clear()
    watcher.see(*[FAILED] * 50, every=6)
    assert not any("still open" in line for line in watcher.lines)


def test_the_same_finding_on_another_listener_gets_one_line(watcher):
    watcher.see(FINDING)
    block = len(watcher.lines)
    watcher.see(replace(FINDING, id="2", listener="m1", count=1))
    assert len(watcher.lines) == block + 1 and watcher.lines[-1].endswith(f"{FINDING.kind} The trouble.")
    watcher.see(replace(FINDING, id="3", listener="m2", evidence=["something else"]))
    assert any("something else" in line for line in watcher.lines)


def test_reminders_do_not_chase_each_other(watcher):
    watcher.see(*(replace(FINDING, id=str(n), severity="warning" if n else "error", kind=f"k{n}") for n in range(50)))
    watcher.wait(100)
    reminders = [line for line in watcher.lines if "still open" in line]
    assert len(reminders) == 3 and " k0 " in reminders[0]


def test_quiet_shows_only_what_is_not_routine():
    watcher = Watcher(quiet=True)
    watcher.see(*[OPEN, replace(FAILED, routine=True), SAMPLES["probe"]] * 100, every=1)
    assert watcher.lines == []
    watcher.see(FAILED, FAILED, replace(FINDING, severity="info"), STOPPED)
    assert events_in(watcher.lines) == 2 and any("The trouble." in line for line in watcher.lines)


def test_the_number_of_kinds_is_bounded(watcher):
    watcher.see(*(replace(FAILED, method=f"/a/{number}") for number in range(10_000)))
    watcher.wait(5)
    assert len(watcher.lines) == MOST_FOLDS + 1 and events_in(watcher.lines) == 10_000
    assert "too many kinds" in watcher.lines[-1]


@pytest.mark.parametrize("seed", range(10))
def test_every_event_is_counted_once_before_the_summary(watcher, seed):
    chance = random.Random(seed)
    for _ in range(1000):
        call = replace(FAILED, routine=chance.random() < 0.5, method=f"/a/{chance.randrange(1 + 10 * seed)}")
        watcher.see(chance.choice([OPEN, call]), every=chance.choice([0] * 50 + [0.5, 4, 70]))
    watcher.see(STOPPED)
    summary = next(index for index, line in enumerate(watcher.lines) if "stopped after" in line)
    assert events_in(watcher.lines[:summary]) == events_in(watcher.lines) == 1000


class Paused:
    """A terminal after Ctrl-S."""

    def __init__(self):
        self.resumed, self.text = threading.Event(), ""

    def write(self, data):
        self.resumed.wait()
        self.text += data.decode()
        return len(data)

    def before_batch(self):
        pass

    def close(self):
        pass


def test_a_paused_terminal_holds_nothing_up_and_what_it_missed_is_counted():
    log, paused = EventLog(Scope("p", Limits(), False, False)), Paused()
    sink = Sink("stdout", paused, most_bytes=1000)
    log.add(sink, new_screen())
    log.write(FINDING, 0)
    for second in range(300):
        log.write(replace(FAILED, method=f"/a/{second % 30}"), second)
        log.refresh_screens(second, [FINDING])
    log.write(replace(FINDING, state="resolved"), 300)
    paused.resumed.set()
    wait_until(sink.idle)
    log.refresh_screens(300, [FINDING])
    log.write(FAILED, 301)
    log.write(FAILED, 301)
    log.close(301, patience=10)
    [lost] = re.findall(r"stdout lost (\d+) events", paused.text)
    assert events_in(paused.text.splitlines(), "call") + int(lost) == 302 + 1
    assert "still open" not in paused.text


@pytest.mark.parametrize("how", ["not", "flag", "variable", "key"])
def test_a_real_terminal_folds_and_the_log_and_json_have_everything(service, start, run_proxy, tmp_path, how):
    (config := tmp_path / "h2scope.yaml").write_text(f"quiet: {how == 'key'}")
    options = ["--config", config, "--log-calls", *["--quiet"] * (how == "flag")]
    env = {"NO_COLOR": "1"} | ({"H2SCOPE_QUIET": "true"} if how == "variable" else {})
    piped = run_proxy("--upstream", service.address, *options, env=env)
    screen, terminal = pty.openpty()
    listen, admin = net.free_address(), net.free_address()
    options += ["--listen", listen, "--admin", admin, "--upstream", piped.address, "--log", tmp_path / "log"]
    proxy = start(Process([EXECUTABLE, "run", *options], output=terminal, env=env))
    os.close(terminal)
    wait_until(lambda: net.request(admin, "/healthz").status == 200, ignoring=(OSError,))
    with Client(listen) as client:
        for _ in range(100):
            client.channel.unary_unary(ECHO)(b"", timeout=20)
            client.channel.unary_unary(STATUS).future(b"NOT_FOUND gone", timeout=20).code()
    assert proxy.stop() == piped.stop() == 0
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as tty:
        while chunk := tty.read(4096):
            shown += chunk
    lines = shown.decode().splitlines()
    assert len(lines) < 45 and events_in([line for line in lines if STATUS in line], "call") == 100
    assert (ECHO in shown.decode()) == any(" routine  " in line for line in lines) == (how == "not")
    assert (tmp_path / "log").read_text().count('"event":"call"') == len(piped.events("call")) == 200
