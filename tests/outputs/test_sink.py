import json
import threading
from collections import Counter

import pytest
from msgspec.structs import replace

from h2scope.outputs import sink as sinks
from h2scope.outputs.log import EventLog
from h2scope.outputs.sink import Sink
from h2scope.state.scope import Scope
from tests.outputs.test_screen import SAMPLES
from tests.support.waiting import wait_until

SENT = (("connection_close", True), ("call", False), ("rst_stream", False))


class StuckTarget:
    def __init__(self):
        self.opened, self.stuck, self.released = threading.Event(), threading.Event(), threading.Event()
        self.asked = threading.Event()

    def before_batch(self):
        self.asked.set()
        self.opened.wait(30)

    def write(self, data):
        if data.startswith(b"stuck"):
            self.stuck.set()
            self.released.wait(30)
        return data.index(b"\n") + 1

    def close(self):
        pass


def test_lines_that_a_stuck_batch_has_written_are_not_counted_as_unwritten():
    target = StuckTarget()
    sink = Sink("test", target, 1000)
    for line in (b"one\n", b"two\n", b"three\n", b"stuck\n", b"last\n"):
        sink.put(line)
    target.opened.set()
    assert target.stuck.wait(30)
    assert sink.unwritten == 2
    target.released.set()
    wait_until(sink.idle)
    assert (sink.unwritten, sink.dropped) == (0, 0)
    sink.stop()


class Recorder(StuckTarget):
    def __init__(self):
        super().__init__()
        self.text = b""

    def write(self, data):
        self.text += data
        return len(data)


def test_a_full_sink_gives_up_routine_lines_first_and_findings_last():
    log, target = EventLog(Scope("p")), Recorder()
    sink = Sink("file", target, 20_000)
    log.add(sink)
    routine, failed, reset = (replace(SAMPLES[kind], routine=is_routine) for kind, is_routine in SENT)
    for event in (routine, failed, reset):
        for _ in range(300):
            log.write(event, 0)
        assert target.asked.wait(30)  # the thread is stuck with a batch of routine lines
    for event in (SAMPLES["goaway"], SAMPLES["finding"], routine, failed) * 3:
        log.write(event, 0)
    target.opened.set()
    log.close(0, patience=30)
    kept = [json.loads(line) for line in target.text.splitlines()]
    kinds, lost = Counter(event["event"] for event in kept), kept[-1]
    assert (kinds["finding"], kinds["goaway"], kinds["call"], kinds["log_dropped"]) == (3, 3, 0, 1)
    assert kinds["rst_stream"] > 0 and len(kept) - 1 + lost["count"] == 912
    assert lost["routine"] == 303 - sum(event.get("routine") is True for event in kept if event["event"] != "goaway")


def test_a_sink_is_waited_for_only_while_it_writes_at_a_healthy_pace():
    target = Recorder()
    sink = Sink("test", target, 1 << 20)
    assert not sink.is_worth_waiting_for(0)
    sink.put(bytes(1 << 20))
    assert sink.is_worth_waiting_for(10) and not sink.is_worth_waiting_for(10.1)
    target.opened.set()
    wait_until(sink.idle)
    target.opened.clear()
    sink.put(bytes(1 << 20))
    assert sink.is_worth_waiting_for(10.2) and sink.is_worth_waiting_for(10.5) and not sink.is_worth_waiting_for(11)
    target.opened.set()
    sink.stop()


def test_lines_gather_for_longer_only_while_they_keep_coming():
    assert [sinks._gather_seconds(seconds) for seconds in (0, 0.2, 1, 3600)] == pytest.approx([0.002, 0.01, 0.05, 0.05])


@pytest.mark.parametrize("most_bytes", [1000, 1 << 20])
def test_neither_a_full_batch_nor_a_stop_waits_for_more_lines(monkeypatch, most_bytes):
    monkeypatch.setattr(sinks, "_gather_seconds", lambda _: 3600)
    target = Recorder()
    target.opened.set()
    sink = Sink("test", target, most_bytes)
    lines = [b"first\n", bytes(most_bytes // 4) + b"\n"]
    for line in lines:
        sink.put(line)
    wait_until(sink.idle)
    assert target.text == b"".join(lines)
    sink.put(b"last\n")
    sink.stop()
    wait_until(lambda: target.text.endswith(b"last\n"))
