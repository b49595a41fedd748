"""Reads the inputs, logs and captures alike, into an account."""

import gc
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice

from h2scope.capture.files import CaptureFile, is_capture
from h2scope.capture.tls.keylog import KeyLog
from h2scope.config.errors import ConfigError
from h2scope.events import Call, Event, Finding
from h2scope.explain.account import Account, Input, make_account
from h2scope.explain.digest import Digest
from h2scope.explain.logs import Entry, LogStats, read_entries
from h2scope.explain.memory import MemoryGauge
from h2scope.explain.paths import layout_of
from h2scope.explain.sources import STDIN, Source
from h2scope.explain.spool import Spool
from h2scope.explain.window import AskedWindow
from h2scope.explain.witnesses import Witness
from h2scope.explain.wording import counted

# Connections make no cycles, and by default the collector spends an eighth of a capture's time on looking for some.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _ignore(*arguments: object) -> None:
    pass


@dataclass
class _File:
    """What a digest is told of an input, besides its entries."""

    name: str
    is_capture: bool
    entries: int = 0
    # A capture's, with their last counts.
    final_findings: list[Finding] = field(default_factory=list)
    damage: str | None = None


_Tell = Callable[[Entry, Witness | None, _File], None]


@dataclass
class Reading:
    """The options, and who is told what along the way. The first four, and `keylogs`, are for captures."""

    ports: Collection[int] = ()
    log_calls: bool = False
    log_keys: bool = False
    key_depth: int = 0
    window: AskedWindow | None = None
    keylogs: Sequence[str] = ()
    on_read: Callable[[int], None] = _ignore
    on_entry: Callable[[Entry, Witness], None] | None = None
    on_inferred: Callable[[Entry, Witness], None] | None = None
    on_captured: Callable[[Event], None] = _ignore

    def __post_init__(self) -> None:
        self._keys = KeyLog(self.keylogs)

    def account_of(self, paths: Sequence[str]) -> tuple[Account, list[Witness]]:
        if self.window:
            return self._account_of_window(paths, self.window)
        digest = Digest(self.on_inferred)
        with closing(digest.calls):
            _, inputs, notes = self._read(paths, digest, self._tell)
            return make_account(digest, layout_of(digest), inputs, notes, None), digest.witnesses.all

    def _account_of_window(self, paths: Sequence[str], asked: AskedWindow) -> tuple[Account, list[Witness]]:
        """The events are gone through twice: only all of them show where the input ends, and how its clocks differ."""
        with closing(Spool()) as spool:
            digest = Digest()
            with closing(digest.calls):
                files, inputs, notes = self._read(paths, digest, lambda entry, witness, file: spool.add(entry))
                layout = layout_of(digest)
            witnesses = digest.witnesses.all
            times = [at - witness.skew for witness in witnesses for at in (witness.first, witness.last)]
            stretch, window = asked.within(min(times, default=None), max(times, default=None))
            digest = Digest(self.on_inferred, [stretch.shifted(witness.skew) for witness in witnesses])
            with closing(digest.calls):
                spool.rewind()
                for file in files:
                    _digest_file(digest, file, spool.take(file.entries), self._tell)
                digest.finish()
                return make_account(digest, layout.carried_to(digest), inputs, notes, window), digest.witnesses.all

    @_collecting_seldom()
    def _read(self, paths: Sequence[str], digest: Digest, tell: _Tell) -> tuple[list[_File], list[Input], list[str]]:
        memory = MemoryGauge()
        files: list[_File] = []
        inputs: list[Input] = []
        notes: list[str] = []
        distinct = {path if path == STDIN else os.path.realpath(path): path for path in paths}
        for path in sorted(distinct.values(), key=_first_time):
            source = Source(path, self.on_read)
            file, remarks = _File(source.name, is_capture(source.head)), list[str]()
            summary = Input(name=source.name, kind="capture" if file.is_capture else "log", events=0)
            read = self._read_capture if file.is_capture else _read_log
            _digest_file(digest, file, read(source, memory, file, summary, remarks), tell)
            files.append(file)
            inputs.append(summary)
            notes += [f"{source.name}: {remark}" for remark in remarks]
        if not any(summary.events or summary.kind == "capture" for summary in inputs):
            raise ConfigError(_nothing_read(inputs[0]))
        digest.finish()
        return files, inputs, notes

    def _tell(self, entry: Entry, witness: Witness | None, file: _File) -> None:
        if file.is_capture:
            if not self._is_listed(entry.event):
                return
            if witness is None or entry.at in witness.window:
                self.on_captured(entry.event)
        if self.on_entry and witness:
            self.on_entry(entry, witness)

    def _is_listed(self, event: Event) -> bool:
        """Pairing needs every call of a capture; the output has those that a proxy would log."""
        return self.log_calls or not isinstance(event, Call) or (event.status != "OK" and event.ended != "unseen")

    def _read_capture(
        self, source: Source, memory: MemoryGauge, file: _File, summary: Input, remarks: list[str]
    ) -> Iterator[Entry]:
        from h2scope.explain.replay import Replay  # loads the core and every detector, which logs don't need

        replay = Replay(source, self.ports, self.log_keys, memory, self.key_depth, self._keys)
        for entry in replay:
            file.entries += 1
            summary.events += self._is_listed(entry.event)
            yield entry
        packets = replay.file
        if packets.damage and not packets.packets:
            raise ConfigError(f"{source.name} is a damaged capture: {packets.damage}")
        file.final_findings = replay.final_findings()
        file.damage = f"{counted(packets.dropped, 'packet')} were dropped" if packets.dropped else None
        summary.packets, summary.connections = packets.packets, replay.connections
        remarks += replay.notes()


def _read_log(source: Source, memory: MemoryGauge, file: _File, summary: Input, remarks: list[str]) -> Iterator[Entry]:
    """Like `_read_capture`, it has filled in its last three arguments by the time that it ends."""
    stats = LogStats()
    source.stop_when(memory.is_over)
    yield from read_entries(source, stats)
    file.entries = summary.events = stats.events
    file.damage = stats.damage or (f"{counted(stats.broken, 'line')} could not be read" if stats.broken else None)
    summary.unreadable_lines = stats.unreadable
    remarks += _remarks_on_log(stats)


def _digest_file(digest: Digest, file: _File, entries: Iterable[Entry], tell: _Tell) -> None:
    digest.begin_file(file.name, file.is_capture)
    witness = None
    for entry in entries:
        witness = digest.add(entry)
        tell(entry, witness, file)
    for finding in file.final_findings:
        if witness is not None:
            digest.add_last_count(finding, witness)
    digest.witnesses.end_file(file.damage)


def _first_time(path: str) -> float:
    """0 for a pipe, which can be read only once."""
    if path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
        return 0.0
    with closing(Source(path)) as source:
        source.chunks = islice(source.chunks, 4)
        timed = CaptureFile(source.chunks) if is_capture(source.head) else read_entries(source, LogStats())
        return next((item.at for item in timed), 0.0)


def _remarks_on_log(stats: LogStats) -> Iterator[str]:
    if stats.unreadable > stats.last_line_cut:
        count = counted(stats.unreadable, "line")
        yield f"Skipped {count} that could not be read as events, the first at line {stats.first_unreadable_line}."
    if stats.last_line_cut:
        yield "Its last line was cut short, and could not be read."
    if stats.damage:
        yield f"Reading stopped early: {stats.damage}."
    if stats.unknown:
        yield f"Skipped {counted(stats.unknown, 'event')} that only a newer h2scope can read."
    if not stats.events:
        yield "It holds no events."


def _nothing_read(first: Input) -> str:
    if not first.unreadable_lines:
        return f"{first.name} holds no events"
    return (
        f"{first.name} is neither an h2scope log (JSON Lines, from --log or redirected output) nor a pcap or pcapng "
        f"capture: {counted(first.unreadable_lines, 'line')} could not be read"
    )
