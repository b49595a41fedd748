"""The events for a report: how each kind of trouble began, and the latest of everything."""

import os
from collections import Counter

from msgspec.structs import replace

from h2scope import events
from h2scope.config.errors import ConfigError
from h2scope.connection.routine import is_routine
from h2scope.events import Call, Event
from h2scope.explain.account import Account, corrected
from h2scope.explain.logs import Entry
from h2scope.explain.witnesses import Witness
from h2scope.outputs.history import ENTRY_OVERHEAD, Archive
from h2scope.page import report
from h2scope.state.limits import MIB

_FIRST_OF_A_KIND = 25
_BYTES_FOR_FIRSTS, _BYTES_FOR_LATEST = 2 * MIB, 2 * MIB
_TELLING_FIELDS = ("listener", "from_", "method", "code", "status", "id", "rule", "action")


class Selection:
    def __init__(self) -> None:
        self._latest = Archive(_BYTES_FOR_LATEST)
        self._firsts: dict[int, bytes] = {}
        self._kinds: Counter[int] = Counter()
        self._room = _BYTES_FOR_FIRSTS
        self._notable = 0

    def add(self, entry: Entry, witness: Witness) -> None:
        # Until all is read, a witness has no label and its clock no correction. Its id stands in for both.
        event = replace(entry.event, proxy=f"{witness.id} {entry.at}")
        self._latest.keep(event)
        if is_routine(event):
            return
        self._notable += 1
        if self._room > 0:
            kind = hash((witness.id, type(event), *(getattr(event, name, None) for name in _TELLING_FIELDS)))
            self._kinds[kind] += 1
            if self._kinds[kind] <= _FIRST_OF_A_KIND:
                line = self._firsts[self._latest.last] = events.encode(event)
                self._room -= len(line) + ENTRY_OVERHEAD

    def write_report(self, path: str, account: Account, witnesses: list[Witness]) -> None:
        chosen, left_out = self._finish(witnesses)
        names = [os.path.basename(source.name) for source in account.inputs]
        title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        notes = [*(f"Path: {way.summary}" for way in account.paths), *account.notes, *left_out]
        try:
            report.write_report(path, title, chosen, account.findings + account.withdrawn, notes)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def _finish(self, witnesses: list[Witness]) -> tuple[list[Event], list[str]]:
        """The events in order of time, and what to say of those left out."""
        lines = dict(self._latest.after(0, self._latest.held)) | self._firsts
        chosen = [_restored(events.decode(lines[number]), witnesses) for number in sorted(lines)]
        chosen.sort(key=lambda event: event.time)
        left_out = self._latest.last - len(chosen)
        if not left_out:
            return chosen, []
        notable = self._notable - sum(not is_routine(event) for event in chosen)
        return chosen, [
            f"The timeline leaves out {left_out:,} of {self._latest.last:,} events: {left_out - notable:,} routine "
            f"ones and {notable:,} repeats. It keeps the first of each kind of failure, and the latest of every kind."
        ]


def _restored(event: Event, witnesses: list[Witness]) -> Event:
    number, at = event.proxy.split()
    witness = witnesses[int(number)]
    event.proxy, event.time = witness.label or witness.name, corrected(witness, float(at))
    if isinstance(event, Call) and witness.skew and 0 <= event.duration_s <= float(at):
        event.started = corrected(witness, float(at) - event.duration_s)
    return event
