"""A capture file as the events that a proxy at that place would have logged."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing

from h2scope.builtin import CATALOGUE
from h2scope.capture.files import CaptureFile
from h2scope.capture.findings import CaptureDiagnosis
from h2scope.capture.follower import HELD_BY_ONE, MOST_SERVERS, Bounds, Follower
from h2scope.capture.tls.keylog import KeyLog
from h2scope.events import Call, Event, Finding
from h2scope.explain.logs import Entry
from h2scope.explain.memory import MemoryGauge
from h2scope.explain.sources import Source
from h2scope.explain.wording import counted
from h2scope.state.limits import MIB, Limits
from h2scope.state.scope import Notice, Scope
from h2scope.state.units import LATEST_TIME

MOST_FLOWS = 10_000
HELD_BY_ALL = 64 * MIB
FIRST_CREDIT = 1_000_000
# All of a connection's calls can end at once, and each ending takes memory until it has been examined.
_LIMITS = Limits(total_buffer_bytes=32 * MIB, streams=20_000, total_streams=50_000)
# Connections let go of their finished calls each time that this many calls have ended.
TIDY_EVERY = 15_000
# Small packets take several times their size once they are objects.
_BATCH = 65_536


class Replay:
    """Iterate once, then read `notes`. With `ports`, only connections to those server ports are read."""

    def __init__(
        self, source: Source, ports: Collection[int], log_keys: bool, memory: MemoryGauge, key_depth: int = 0,
        keys: KeyLog | None = None,
    ) -> None:  # fmt: skip
        keys = keys or KeyLog()
        self.file = CaptureFile(on_secrets=keys.add)
        self._source = source
        self._ports = ports
        self._scope = Scope(source.name, _LIMITS, log_calls=True, log_keys=log_keys, key_depth=key_depth)
        bounds = Bounds(MOST_SERVERS, MOST_FLOWS, HELD_BY_ONE, HELD_BY_ALL, FIRST_CREDIT)
        self._follower = Follower(CATALOGUE.interpreter(self._scope), ports, bounds, memory, keys)
        self._diagnosis = CaptureDiagnosis(self._scope, self._follower)
        self._ended_calls = 0

    @property
    def connections(self) -> int:
        return self._follower.connections

    def __iter__(self) -> Iterator[Entry]:
        follower = self._follower
        with closing(self._source):
            for chunk in self._source.chunks:
                for at in range(0, len(chunk), _BATCH):
                    yield from self._entries(follower.feed(self.file.take(chunk[at : at + _BATCH])))
                if self.file.damage:
                    break
        self.file.end()
        yield from self._entries(follower.finish())
        watching = dict(self._scope.usage.watching)
        yield from self._entries(follower.forget_all())
        self._scope.log_load(follower.now, watching)
        self._diagnosis.conclude(follower.now)
        yield from self._entries([None])

    def final_findings(self) -> list[Finding]:
        """With their last counts: a finding that only grows is written at a bounded rate."""
        return self._diagnosis.findings()

    def notes(self) -> list[str]:
        notes = list(self._follower.notes().values())
        if damage := self._source.damage or self.file.damage:
            notes.append(f"Reading stopped after {counted(self.file.packets, 'packet')}: {damage}.")
        if self.file.dropped:
            notes.append(f"The capturing program says that it dropped {counted(self.file.dropped, 'packet')}.")
        if not self.connections:
            ports = " on port " + ", ".join(map(str, self._ports)) if self._ports else ""
            notes.append(f"It has no TCP connection{ports}, so it says nothing about any server's health.")
        return notes

    def _entries(self, pauses: Iterable[None]) -> Iterator[Entry]:
        scope = self._scope
        for _ in pauses:
            while scope.notices:
                for notice in scope.take_notices():
                    if not isinstance(notice, Notice):
                        self._diagnosis.examine(notice)
                    elif not isinstance(notice.event, Finding):
                        if isinstance(notice.event, Call):
                            self._count_call()
                        yield self._entry(notice.event, notice.at)
                    elif finding := self._diagnosis.vetted(notice.event):
                        yield self._entry(finding, notice.at)

    def _count_call(self) -> None:
        self._ended_calls += 1
        if self._ended_calls % TIDY_EVERY == 0:
            self._follower.tidy()

    def _entry(self, event: Event, now: float) -> Entry:
        return Entry(event, min(max(now + self._scope.clock_offset, 0.0), LATEST_TIME))
