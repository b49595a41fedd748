"""/metrics. The proxy keeps plain integers; prometheus-client formats them, a slice at a time between traffic."""

import contextlib
import os
import resource
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, product
from pathlib import Path
from typing import Any, cast

import trio
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from h2scope.connection.dialect import Dialect
from h2scope.diagnosis.engine import Diagnosis
from h2scope.events import Finding
from h2scope.outputs.tally import CODE_LABELS, LAG_BUCKETS, WORK_KINDS, Tally
from h2scope.rules.book import RuleBook
from h2scope.state.limits import Limits
from h2scope.state.link import sum_links
from h2scope.state.scope import Scope
from h2scope.state.stream import DURATION_BUCKETS, Route
from h2scope.version import COMPILED, VERSION
from h2scope.wire import codes
from h2scope.wire.text import printable

_SAMPLES_A_SLICE = 17
_LONGEST_TURN = 0.002
_LINKS_A_SLICE = 1000
_SENDERS = ("client", "upstream", "proxy")

# (suffix of the name, labels, value)
Sample = tuple[str, dict[str, str], float]
Family = tuple[str, str, str, Iterable[Sample]]


@dataclass
class CaptureStatus:
    """Of the capture that `sniff` follows."""

    name: str
    packets: int
    # By the capturing program's own count.
    dropped_packets: int
    gaps: int
    silence_s: float
    notes: list[str]


@dataclass
class _Slice:
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


@dataclass
class Metrics:
    """Counters whose labels can be listed start at zero, so that `increase()` sees their first event."""

    scope: Scope
    dialects: Sequence[Dialect]
    tally: Tally
    rules: RuleBook
    diagnosis: Diagnosis
    log_dropped: Callable[[], dict[str, int]]
    capture: Callable[[], CaptureStatus] | None = None
    _started_at: float = field(default_factory=time.time)
    # Each slice as it was last formatted. Most counters stand still, and formatting is the cost of a scrape.
    _formatted: dict[tuple[str, int], tuple[list[Sample], bytes]] = field(default_factory=dict)

    async def render(self) -> bytes:
        own = [*self._of_frames(), *self._of_calls(), *await self._of_connections(), *self._of_proxy()]
        own += self._of_capture(self.capture()) if self.capture else ()
        pieces: list[bytes] = []
        paused_at = time.monotonic()
        for name, kind, description, samples in [*self._of_process(), *((f"h2scope_{f[0]}", *f[1:]) for f in own)]:
            remaining, number = iter(samples), 0
            while (batch := list(islice(remaining, _SAMPLES_A_SLICE))) or not number:
                before = self._formatted.get((name, number))
                if before is None or before[0] != batch:
                    before = self._formatted[name, number] = (batch, _format(name, kind, description, batch))
                # Only the first slice of a family keeps its HELP and TYPE lines.
                pieces.append(before[1].split(b"\n", 2)[2] if number else before[1])
                number += 1
                if time.monotonic() - paused_at > _LONGEST_TURN:
                    await trio.lowlevel.checkpoint()
                    paused_at = time.monotonic()
        return b"".join(pieces)

    def _of_process(self) -> Iterator[Family]:
        """As prometheus-client's own collector has them. That one lists every descriptor, which is a long pause."""
        gauges = {
            "start_time_seconds": ("When the process started.", self._started_at),
            "max_fds": ("The limit on open file descriptors.", resource.getrlimit(resource.RLIMIT_NOFILE)[0]),
        }
        with contextlib.suppress(OSError):
            resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
            gauges["resident_memory_bytes"] = ("Resident memory.", resident)
            # Before Linux 6.2 the folder has no size, and the relayed connections' sockets are nearly all there are.
            open_fds = os.stat("/proc/self/fd").st_size or (0 if self.capture else 2 * len(self.scope.links))
            gauges["open_fds"] = ("Open file descriptors.", open_fds)
        yield "process_cpu_seconds", "counter", "User and system CPU time.", [("_total", {}, time.process_time())]
        for name, (description, value) in gauges.items():
            yield f"process_{name}", "gauge", description, [("", {}, value)]

    def _of_frames(self) -> Iterator[Family]:
        tally = self.tally
        yield "rst_stream", "counter", "RST_STREAM frames.", self._by_sender(tally.resets, "code", CODE_LABELS)
        yield "goaway", "counter", "GOAWAY frames.", self._by_sender(tally.goaways, "code", CODE_LABELS)
        closes = self._by_sender(tally.closes, "how", ("fin", "reset", "error"))
        yield "connections_closed", "counter", "Connections that ended, by who ended them.", closes

    def _by_sender(
        self, counts: Counter[tuple[str, str, str, bool]], label: str, values: Sequence[str]
    ) -> Iterator[Sample]:
        for key in product(self.scope.listeners, _SENDERS, values, (False, True)):
            yield "_total", {"listener": key[0], "from": key[1], label: key[2], "routine": _word(key[3])}, counts[key]

    def _of_calls(self) -> Iterator[Family]:
        # Names that differ only in what a label cannot show are counted together.
        methods: dict[tuple[str, str, str], list[Route]] = {}
        pages: dict[tuple[str, str], list[Route]] = {}
        for name, listener in self.scope.listeners.items():
            for route in listener.routes.values():
                if route.grpc:
                    service, _, method = printable(route.name).removeprefix("/").rpartition("/")
                    methods.setdefault((name, service or method, method), []).append(route)
                else:
                    pages.setdefault((name, printable(route.name)), []).append(route)

        def calls() -> Iterator[Sample]:
            for (listener, service, method), same in methods.items():
                for status, name in enumerate(codes.STATUS_NAMES):
                    labels = {"listener": listener, "grpc_service": service, "grpc_method": method, "grpc_code": name}
                    yield "_total", labels, sum(route.outcomes[status] for route in same)

        def durations() -> Iterator[Sample]:
            for (listener, service, method), same in methods.items():
                if not same[0].long_lived:
                    counts = [sum(bucket) for bucket in zip(*(route.durations for route in same), strict=True)]
                    labels = {"listener": listener, "grpc_service": service, "grpc_method": method}
                    yield from _histogram(labels, DURATION_BUCKETS, counts, sum(route.duration_sum for route in same))

        def requests() -> Iterator[Sample]:
            for (listener, path), same in pages.items():
                for digit in range(10):
                    count = sum(route.outcomes[digit] for route in same)
                    if count or digit in (2, 5):
                        status = f"{digit}xx" if digit else "none"
                        yield "_total", {"listener": listener, "route": path, "status": status}, count

        yield "calls", "counter", "gRPC calls that ended, by the status that the client got.", calls()
        yield "call_duration_seconds", "histogram", "Duration of calls with one message each way.", durations()
        yield "http_requests", "counter", "Plain HTTP requests that ended.", requests()

    async def _of_connections(self) -> list[Family]:
        listeners = self.scope.listeners
        connections: Counter[tuple[str, str]] = Counter()
        streams: Counter[str] = Counter()
        # The closed connections' share is read first. One that closes meanwhile is still in the list, and counted once.
        sent = Counter({(name, "client"): listener.client_bytes for name, listener in listeners.items()})
        sent.update({(name, "upstream"): listener.upstream_bytes for name, listener in listeners.items()})
        links = list(self.scope.links.values())
        for first in range(0, len(links), _LINKS_A_SLICE):
            for (name, inspection), totals in sum_links(links[first : first + _LINKS_A_SLICE]).items():
                connections[name, inspection] += totals.connections
                streams[name] += totals.streams
                sent[name, "client"] += totals.client_bytes
                sent[name, "upstream"] += totals.upstream_bytes
            await trio.lowlevel.checkpoint()
        by_inspection = [
            ("", {"listener": name, "inspection": inspection}, connections[name, inspection])
            for name, inspection in product(listeners, ("full", "tls-only", "blind"))
        ]
        by_sender = [("_total", {"listener": name, "from": side}, count) for (name, side), count in sent.items()]
        expiries = [
            ("", {"listener": name, "role": role}, expiry)
            for name, listener in listeners.items()
            for role, expiry in listener.certificate_expiry.items()
        ]
        of_systems: list[Family] = [
            (name, "gauge", description, [("", {"listener": listener}, value) for listener, value in values.items()])
            for dialect in self.dialects
            for name, description, values in dialect.gauges()
        ]
        lost = _each("_total", "listener", listeners, self.tally.inspections_lost)
        return [
            ("connections_open", "gauge", "Open connections, by how much of them the proxy can see.", by_inspection),
            ("streams_open", "gauge", "Calls that have not ended.", _each("", "listener", listeners, streams)),
            ("bytes", "counter", "Bytes relayed; decrypted ones where the proxy ends TLS.", by_sender),
            ("inspection_lost", "counter", "Connections that it could not follow.", lost),
            ("certificate_expiry_timestamp_seconds", "gauge", "When a certificate in use expires.", expiries),
            *of_systems,
        ]

    def _of_capture(self, capture: CaptureStatus) -> Iterator[Family]:
        listeners = self.scope.listeners

        def by_side(counts: Counter[tuple[str, str]]) -> list[Sample]:
            keys = product(listeners, ("client", "upstream"))
            return [("_total", {"listener": name, "from": side}, counts[name, side]) for name, side in keys]

        unseen = Counter({name: sum(one.unseen for one in own.routes.values()) for name, own in listeners.items()})
        statusless = _each("_total", "listener", listeners, unseen)
        yield "capture_calls_without_status", "counter", "Calls that ended with a status that is not known.", statusless
        inferred = Counter({name: sum(one.inferred for one in own.routes.values()) for name, own in listeners.items()})
        guessed = _each("_total", "listener", listeners, inferred)
        yield "capture_calls_inferred", "counter", "Calls whose method was inferred from their messages.", guessed
        dropped: list[Sample] = [("_total", {}, capture.dropped_packets)]
        yield "capture_packets", "counter", "Packets that were read.", [("_total", {}, capture.packets)]
        yield "capture_dropped_packets", "counter", "Packets that the capturing program says it dropped.", dropped
        yield "capture_gaps", "counter", "Times that a connection's bytes were missing.", by_side(self.tally.gaps)
        yield "capture_lost_bytes", "counter", "The bytes that were missing.", by_side(self.tally.lost_bytes)
        yield "capture_silence_seconds", "gauge", "The time since a packet was read.", [("", {}, capture.silence_s)]

    def _of_proxy(self) -> Iterator[Family]:
        scope, tally = self.scope, self.tally
        faults = [("_total", {"rule": rule, "fault": fault}, n) for (rule, fault), n in self.rules.fault_counts.items()]
        findings, consequences = self.diagnosis.findings(), self.diagnosis.consequences()
        dropped = [("_total", {"sink": sink}, count) for sink, count in self.log_dropped().items()]
        limits = _each("_total", "limit", Limits.__struct_fields__, Counter(scope.limits_passed))
        lag = list(_histogram({}, LAG_BUCKETS, tally.lags, tally.lag_sum))
        build = {"version": VERSION, "compiled": _word(COMPILED)}
        armed: list[Sample] = [("", {}, self.rules.count_armed())]
        pause: list[Sample] = [("", {}, max(tally.pauses))]
        waits: list[Sample] = [
            ("", {"work": kind}, max(second.get(kind, 0.0) for second in tally.waits)) for kind in WORK_KINDS
        ]
        yield "faults", "counter", "Faults injected.", faults
        yield "rules_armed", "gauge", "Rules that are loaded and have not expired.", armed
        yield "findings_active", "gauge", "Open findings.", _open(findings, ())
        yield (
            "incidents_active",
            "gauge",
            "Open findings that follow from no graver one.",
            _open(findings, consequences),
        )
        yield "log_dropped", "counter", "Events that a sink could not take.", dropped
        yield "limits_passed", "counter", "Times that a limit was passed.", limits
        yield "internal_errors", "counter", "Bugs in h2scope that it caught.", [("_total", {}, scope.internal_errors)]
        yield "loop_lag_seconds", "histogram", "How late the event loop runs a timer.", lag
        yield (
            "loop_pause_max_seconds",
            "gauge",
            "The longest that a call waited in the last minute, in CPU time.",
            pause,
        )
        yield (
            "queue_wait_max_seconds",
            "gauge",
            "The longest that bulk work waited for a turn in the last minute.",
            waits,
        )
        yield "buffered_bytes", "gauge", "What all connections have in buffers.", [("", {}, scope.buffers.size())]
        yield "build_info", "gauge", "The version of h2scope, and whether it is compiled.", [("", build, 1)]


def _open(findings: Iterable[Finding], left_out: Collection[str]) -> list[Sample]:
    counts: Counter[tuple[str, ...]] = Counter()
    for finding in findings:
        key = (finding.listener or "", finding.kind, finding.severity, _word(finding.injected))
        counts[key] += finding.state == "open" and finding.id not in left_out
    names = ("listener", "kind", "severity", "injected")
    return [("", dict(zip(names, key, strict=True)), count) for key, count in counts.items()]


def _format(name: str, kind: str, description: str, samples: list[Sample]) -> bytes:
    metric = Metric(name, description, kind)
    for suffix, labels, value in samples:
        metric.add_sample(name + suffix, labels, value)
    return generate_latest(cast("Any", _Slice(metric)))


def _each(suffix: str, label: str, values: Iterable[str], counts: Counter[str]) -> list[Sample]:
    return [(suffix, {label: value}, counts[value]) for value in values]


def _histogram(labels: dict[str, str], bounds: Sequence[float], counts: list[int], total: float) -> Iterator[Sample]:
    for bound, count in zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True):
        yield "_bucket", {**labels, "le": bound}, count
    yield "_count", labels, sum(counts)
    yield "_sum", labels, total


def _word(flag: bool) -> str:
    return "true" if flag else "false"
