"""The page as one file, with its events inside."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from h2scope.events import Event, Finding, decode
from h2scope.outputs.history import Archive
from h2scope.page.document import report_page
from h2scope.rules.from_events import rule_text

# Small enough to attach to a bug report, and for a browser to open at once.
EVENT_BYTES = 12 << 20


def write_report(
    path: str | os.PathLike[str], title: str, events: Iterable[Event], findings: list[Finding], notes: list[str]
) -> None:
    """`events` are in order of time. Of too many, routine ones and floods are left out, and the report says so."""
    archive = Archive(EVENT_BYTES)
    for event in events:
        archive.keep(event)
    entries = archive.after(0, archive.held)
    if len(entries) < archive.last:
        notes = [
            *notes,
            f"The timeline has {len(entries):,} of {archive.last:,} events: the latest of each kind, failures first.",
        ]
    data = {
        "title": _encodable(title),
        "notes": [_encodable(note) for note in notes],
        "findings": findings,
        "rules": {number: text for number, line in entries if (text := rule_text(decode(line)))},
        "events": [(number, msgspec.Raw(line)) for number, line in entries],
    }
    Path(path).write_bytes(report_page(_encodable(title), msgspec.json.encode(data).decode()).encode())


def _encodable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
