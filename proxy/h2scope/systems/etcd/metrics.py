"""etcd's /metrics. Most of them count since the member started, so only two readings together show the present."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from h2scope.state.units import counted, format_duration, format_size

WAL = "etcd_disk_wal_fsync_duration_seconds"
BACKEND = "etcd_disk_backend_commit_duration_seconds"
_ROUND_TRIP = "etcd_network_peer_round_trip_time_seconds"
_ACTIVE = "etcd_network_active_peers"
_PROPOSALS = "etcd_server_proposals_"
_LINE = re.compile(
    rf"\n((?:{WAL}|{BACKEND}|{_ROUND_TRIP}|{_ACTIVE}|{_PROPOSALS}|etcd_server_(?:id|quota_backend_bytes)"
    r"|etcd_mvcc_db_total_size|process_(?:open_fds|max_fds|start_time))\w{0,30})(?:\{([^}\n]{0,200})\})? "
    r"([-+.0-9e]{1,30})(?=\n)"
)
_LABEL = re.compile(r'(?:^|,)(?:To|Remote|server_id|le)="([^"]*)"')
_MOST_SERIES = 4000

# A sound disk takes some 10 ms. One sync must be far above that to count, and a mean over several less so.
_SLOW_SYNC, _SLOW_MEAN, _SEVERAL = 0.5, 0.1, 5
_SLOW_SYNC_BUCKET = "0.512"
# A tenth of the default election timeout, and the bucket that ends there.
_SLOW_TRIP, _SLOW_TRIP_BUCKET = 0.1, "0.1024"
_NEARLY = 0.8
# etcd keeps this many descriptors from its clients.
_RESERVED_DESCRIPTORS = 150
# At 5,000 it refuses requests.
_LONG_BACKLOG = 1000
# The probe's own: the alarm list, /health and a login.
_OWN_PROPOSALS = 3

# By name, and by the values of the labels that matter, such as a peer and a bucket.
Reading = Mapping[tuple[str, ...], float]


def parse_reading(text: str) -> Reading:
    """Empty unless it comes from an etcd member."""
    reading: dict[tuple[str, ...], float] = {}
    for line in _LINE.finditer("\n" + text):
        try:
            value = float(line[3])
        except ValueError:
            continue
        if math.isfinite(value) and value >= 0:
            reading[line[1], *_LABEL.findall(line[2] or "")] = value
        if len(reading) >= _MOST_SERIES:
            break
    return reading if (f"{WAL}_count",) in reading else {}


def member_of(reading: Reading) -> str:
    """In hexadecimal; empty if it does not say."""
    return next((key[-1] for key in reading if key[0] == "etcd_server_id"), "")


def same_process(one: Reading, other: Reading) -> bool:
    """A balancer can send each request to another member, and a member can restart."""
    started = ("process_start_time_seconds",)
    return bool(other) and member_of(one) == member_of(other) and one.get(started) == other.get(started)


class Timings(NamedTuple):
    times: int
    mean: float

    @property
    def slow_for_a_disk(self) -> bool:
        return self.mean >= (_SLOW_MEAN if self.times >= _SEVERAL else _SLOW_SYNC)


class Gauge(NamedTuple):
    """A step of the checklist."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Vitals:
    """A reading from before the probe's own requests, and one from after them."""

    first: Reading
    last: Reading

    def timings(self, histogram: str, *labels: str) -> Timings:
        """Of what finished between the two."""
        times = int(self._growth(f"{histogram}_count", *labels))
        return Timings(times, self._growth(f"{histogram}_sum", *labels) / times if times else 0.0)

    @property
    def slowest_sync(self) -> float:
        """0 unless the disk is slow now."""
        return max((own.mean for own in map(self.timings, (WAL, BACKEND)) if own.slow_for_a_disk), default=0.0)

    @property
    def backlog(self) -> int:
        """Entries that were committed but not applied, at both readings."""
        committed, applied = (f"{_PROPOSALS}committed_total",), (f"{_PROPOSALS}applied_total",)
        lags = (own.get(committed, 0) - own.get(applied, math.inf) for own in (self.first, self.last))
        return int(max(0, min(lags)))

    def is_connected(self, peer: int) -> bool:
        return any(own.get((_ACTIVE, f"{peer:x}")) for own in (self.first, self.last))

    def disconnected(self, peers: Mapping[int, str]) -> list[int]:
        """A peer that has never been connected has no series, and before 3.4 none has."""
        tells = any(key[0] == _ACTIVE for key in self.last) or ("etcd_mvcc_db_total_size_in_bytes",) in self.last
        return [peer for peer in peers if tells and not self.is_connected(peer)]

    def slow_trip(self, peer: int) -> float:
        """0 unless it is slow now. etcd measures every 30 s, so without a new sample all the old ones must be slow."""
        to = f"{peer:x}"
        if (fresh := self.timings(_ROUND_TRIP, to)).times:
            return fresh.mean if fresh.mean > _SLOW_TRIP else 0.0
        count, fast = self._now(f"{_ROUND_TRIP}_count", to), (f"{_ROUND_TRIP}_bucket", to, _SLOW_TRIP_BUCKET)
        return self._now(f"{_ROUND_TRIP}_sum", to) / count if count > 1 and self.last.get(fast) == 0 else 0.0

    def gauges(self, peers: Mapping[int, str]) -> Iterator[Gauge]:
        """`peers` are the other members that have ever joined, with their names."""
        yield self._disk()
        yield from self._space()
        yield from self._descriptors()
        yield self._proposals()
        yield from self._peers(peers)

    def _disk(self) -> Gauge:
        parts = [
            f"{counted(own.times, name)} took {format_duration(own.mean)}{' on average' * (own.times > 1)}"
            for name, own in (("WAL sync", self.timings(WAL)), ("backend commit", self.timings(BACKEND)))
            if own.times
        ]
        detail = f"during the probe {' and '.join(parts) or 'no sync finished'}"
        total = int(self.first[f"{WAL}_count",])
        if (slow := total - int(self.first.get((f"{WAL}_bucket", _SLOW_SYNC_BUCKET), total))) > 0:
            detail += f"; at some time before it, {slow} of {total} WAL syncs took over 0.5s"
        return Gauge("disk", not self.slowest_sync, detail)

    def _space(self) -> Iterator[Gauge]:
        size, quota = self._now("etcd_mvcc_db_total_size_in_bytes"), self._now("etcd_server_quota_backend_bytes")
        if size and quota:
            used = format_size(int(self._now("etcd_mvcc_db_total_size_in_use_in_bytes")))
            detail = f"{format_size(int(size))} of a quota of {format_size(int(quota))}; {used} of it is in use"
            yield Gauge("space", size < quota * _NEARLY, detail)

    def _descriptors(self) -> Iterator[Gauge]:
        used, limit = int(self._now("process_open_fds")), int(self._now("process_max_fds"))
        if used and limit > _RESERVED_DESCRIPTORS:
            yield Gauge("descriptors", used < (limit - _RESERVED_DESCRIPTORS) * _NEARLY, f"{used} of {limit} are open")

    def _proposals(self) -> Gauge:
        failed, pending = int(self._growth(f"{_PROPOSALS}failed_total")), int(self._now(f"{_PROPOSALS}pending"))
        detail = f"{pending} pending, {self.backlog} waiting to be applied, {failed} failed during the probe"
        return Gauge("proposals", failed <= _OWN_PROPOSALS and not self.is_behind, detail)

    @property
    def is_behind(self) -> bool:
        return self.backlog >= _LONG_BACKLOG

    def _peers(self, peers: Mapping[int, str]) -> Iterator[Gauge]:
        faults = [f"no connection to {peers[peer]}" for peer in self.disconnected(peers)]
        trips = {name: self.slow_trip(peer) for peer, name in peers.items() if self.is_connected(peer)}
        faults += [f"a round trip to {name} takes {format_duration(trip)}" for name, trip in trips.items() if trip]
        if faults or trips:
            yield Gauge("peers", not faults, "; ".join(faults) or f"connected to {', '.join(trips)}")

    def _now(self, *key: str) -> float:
        return self.last.get(key, 0.0)

    def _growth(self, *key: str) -> float:
        return max(0.0, self._now(*key) - self.first.get(key, math.inf))
