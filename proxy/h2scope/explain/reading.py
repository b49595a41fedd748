"""Reads the inputs, logs and captures alike, into an account."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from h2scope.config.errors import ConfigError
from h2scope.events import Call, Event
from h2scope.explain.account import Account, Input, make_account
from h2scope.explain.capture.files import CaptureFile, is_capture
from h2scope.explain.digest import Digest
from h2scope.explain.logs import Entry, LogStats, read_entries
from h2scope.explain.sources import STDIN, Source
from h2scope.explain.witnesses import Witness
from h2scope.explain.wording import counted


def _ignore(*arguments: object) -> None:
    pass


@dataclass
class Reading:
    """The options, and who is told what along the way. The first three are for captures."""

    ports: Collection[int] = ()
    log_calls: bool = False
    log_keys: bool = False
    on_read: Callable[[int], None] = _ignore
    on_entry: Callable[[Entry, Witness], None] | None = None
    on_captured: Callable[[Event], None] = _ignore

    def account_of(self, paths: Sequence[str]) -> tuple[Account, list[Witness]]:
        digest = Digest()
        inputs: list[Input] = []
        notes: list[str] = []
        with closing(digest.calls):
            distinct = {path if path == STDIN else os.path.realpath(path): path for path in paths}
            for path in sorted(distinct.values(), key=_first_time):
                source = Source(path, self.on_read)
                read = self._read_capture if is_capture(source.head) else self._read_log
                summary, remarks = read(source, digest)
                inputs.append(summary)
                notes += [f"{source.name}: {remark}" for remark in remarks]
            if not any(summary.events or summary.kind == "capture" for summary in inputs):
                raise ConfigError(_nothing_read(inputs[0]))
            return make_account(digest, inputs, notes), digest.witnesses.all

    def _read_log(self, source: Source, digest: Digest) -> tuple[Input, Iterable[str]]:
        stats = LogStats()
        digest.begin_file(source.name, is_capture=False)
        for entry in read_entries(source, stats):
            witness = digest.add(entry)
            if self.on_entry and witness:
                self.on_entry(entry, witness)
        digest.witnesses.end_file(
            stats.damage or (f"{counted(stats.broken, 'line')} could not be read" if stats.broken else None)
        )
        summary = Input(name=source.name, kind="log", events=stats.events, unreadable_lines=stats.unreadable)
        return summary, _remarks_on_log(stats)

    def _read_capture(self, source: Source, digest: Digest) -> tuple[Input, Iterable[str]]:
        from h2scope.explain.capture.replay import Replay  # loads the core and every detector, which logs don't need

        replay = Replay(source, self.ports, self.log_keys)
        digest.begin_file(source.name, is_capture=True)
        count, witness = 0, None
        for entry in replay:
            witness, event = digest.add(entry), entry.event
            # Pairing needs every call; the output has those that a proxy would log.
            if self.log_calls or not isinstance(event, Call) or (event.status != "OK" and event.ended != "unseen"):
                count += 1
                self.on_captured(event)
                if self.on_entry and witness:
                    self.on_entry(entry, witness)
        if witness is not None:
            for finding in replay.final_findings():
                if seen := digest.findings.get(finding.id):
                    digest.add_finding(finding, witness, seen.last)
        file = replay.file
        if file.damage and not file.packets:
            raise ConfigError(f"{source.name} is a damaged capture: {file.damage}")
        digest.witnesses.end_file(f"{counted(file.dropped, 'packet')} were dropped" if file.dropped else None)
        summary = Input(
            name=source.name, kind="capture", events=count, packets=file.packets, connections=replay.connections
        )
        return summary, replay.notes()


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
