"""Reading captures: `explain` beside tshark, and `sniff` under the first row's load."""

import resource
import statistics
import time
from pathlib import Path

from bench import contenders
from bench.report import Report, spread, table
from bench.settings import Invalid, Settings
from bench.speed import Stage, staged
from tests.support import programs, usage
from tests.support.capture import Capture
from tests.support.sniffing import Dumpcap, RunningSniff
from tests.support.waiting import wait_until

MIB = 1 << 20
SHAPES = {
    "4 connections x 32 streams": {"calls": 102_400},
    "one call at a time": {"calls": 20_000, "connections": 1, "streams": 1},
}


def capture(settings: Settings, report: Report) -> None:
    report.heading("Reading a capture of etcd Ranges: h2scope explain, and tshark listing resets and GOAWAYs")
    rows = []
    for label, shape in SHAPES.items():
        with staged(settings) as stage:
            load = stage.ranges(stage.etcd.address, **shape)
            with Capture(settings.scratch / "ranges.pcapng", stage.etcd.address) as made:
                calls = load().calls
        ours, theirs = [], []
        for _ in range(settings.rounds):
            ours.append(_cpu_of_explain(settings, made.path, calls))
            begin = _children_cpu()
            made.fields("http2.type == 3 || http2.type == 7", "http2.streamid", timeout=600)
            theirs.append(_children_cpu() - begin)
        rows.append([label, f"{calls:,}", f"{made.path.stat().st_size / MIB:.0f}", spread(ours), spread(theirs)])
        report.target(f"capture: CPU / tshark, {label}", statistics.median(ours) / statistics.median(theirs), 0.5, "x")
    table(["", "Calls", "MiB", "h2scope CPU s (range)", "tshark CPU s (range)"], rows)


def _cpu_of_explain(settings: Settings, path: Path, calls: int) -> float:
    begin = _children_cpu()
    done = programs.run(settings.executable, "explain", path, check=False, timeout=600)
    if f" {calls:,} successful calls" not in " ".join(done.stdout.split()):
        raise Invalid(f"explain did not count {calls:,} good calls:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return _children_cpu() - begin


def _children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def sniff(settings: Settings, report: Report) -> None:
    report.heading("The first row's load, captured by dumpcap and piped into h2scope sniff")
    with staged(settings) as stage:
        log = settings.scratch / "sniffed.jsonl"
        sniffer = stage.stack.enter_context(RunningSniff("--log", log, executable=settings.executable))
        rates, costs, shares, lags = zip(*_sniff_rounds(stage, sniffer)[1:], strict=True)
        peak = usage.resident_bytes(sniffer.pid, "VmHWM")
    row = [
        f"{statistics.median(rates):,.0f}",
        spread(costs, 1e6),
        spread(shares, 100),
        spread(lags),
        f"{peak / MIB:.0f}",
    ]
    table(["call / s", "CPU µs / call (range)", "% of a core", "Seconds behind at the end", "Peak MiB"], [row])
    report.target("sniff: CPU / the load's time", statistics.median(shares), 1, "x")
    # dumpcap itself hands packets on up to a second late.
    report.target("sniff: behind at the end", max(lags), 2, "s")


def _sniff_rounds(stage: Stage, sniffer: RunningSniff) -> list[tuple[float, float, float, float]]:
    """For each round: the load's rate, the CPU for a call and for a second of the load, and the lag."""
    load, rounds, calls = stage.ranges(stage.etcd.address, calls=51_200), [], 0
    stage.stack.enter_context(Dumpcap(sniffer, stage.etcd.address))
    for _ in range(stage.settings.rounds + 1):
        before = usage.cpu_seconds(sniffer.pid)
        work = load()
        ended, calls = time.monotonic(), calls + work.calls
        wait_until(lambda all=calls: sniffer.api("/api/status")["calls"] >= all, 60, "every call", interval=0.05)
        cpu = usage.cpu_seconds(sniffer.pid) - before
        rounds.append((work.calls / work.seconds, cpu / work.calls, cpu / work.seconds, time.monotonic() - ended))
    if lost := sniffer.events("packets_lost"):
        raise Invalid(f"h2scope logged {lost[0]}")
    contenders.check_inspected(sniffer, calls)
    return rounds
