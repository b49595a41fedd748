"""The findings as the page shows them: in order, each consequence under its cause, and tied to the timeline's rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

import msgspec

from h2scope.events import Finding, Occurrence
from h2scope.page.marks import SEVERITY_TONES, Viewpoint


class Pointer(msgspec.Struct):
    """A stream, or a whole connection, that is evidence."""

    connection: str
    conn: int
    stream: int | None
    time: float


class Card(msgspec.Struct, kw_only=True):
    finding: Finding
    place: Viewpoint
    tone: str
    # The kind of the finding that it follows from.
    follows: str | None
    # It is drawn beneath that finding.
    is_nested: bool = False
    heading: str | None = None
    # Which side of a hop made its failures.
    made_by: list[str] = []
    # What else an account knows of it.
    asides: list[str] = []
    # The one that the finding's words describe comes first.
    pointers: list[Pointer]
    # The connections that it points at have failed, though their own events may all look routine.
    blames: bool


def card_of(finding: Finding, cause: Finding | None, place: Viewpoint, key_of: Callable[[int, float], str]) -> Card:
    """`key_of` gives the key of the connection that had a number at a time."""
    pointers = []
    for one in occurrences_of(finding):
        at = datetime.fromisoformat(one.time).timestamp()
        pointers.append(Pointer(key_of(one.conn, at), one.conn, one.stream, at))
    pointers.sort(key=lambda one: ((one.conn, one.stream) != (finding.conn, finding.stream), -one.time))
    return Card(
        finding=msgspec.structs.replace(finding, occurrences=[]),
        place=place,
        tone=SEVERITY_TONES[finding.severity],
        follows=cause.kind if cause and not cause.withdrawn else None,
        pointers=pointers,
        blames=finding.severity != "info" and not finding.withdrawn,
    )


def occurrences_of(finding: Finding) -> list[Occurrence]:
    if finding.occurrences or finding.conn is None:
        return finding.occurrences
    return [Occurrence(time=finding.first_seen or finding.time, conn=finding.conn, stream=finding.stream)]


def gravest_first(findings: Iterable[Finding]) -> Iterator[tuple[Finding, bool]]:
    """A cause ranks as high as the gravest thing that it led to."""
    newest_first = sorted(findings, key=lambda finding: finding.first_seen, reverse=True)
    return causes_first(sorted(newest_first, key=lambda one: (list(SEVERITY_TONES).index(one.severity), one.injected)))


def causes_first(findings: list[Finding]) -> Iterator[tuple[Finding, bool]]:
    """In the given order, but each ahead of its consequences; and with each, whether it comes under its cause."""
    by_id = {finding.id: finding for finding in findings}
    consequences = defaultdict(list)
    for finding in findings:
        consequences[finding.caused_by].append(finding)
    given: set[str] = set()
    for finding in findings:
        climbed = {finding.id}
        while finding.id not in given and finding.caused_by in by_id and finding.caused_by not in climbed:
            finding = by_id[finding.caused_by or ""]
            climbed.add(finding.id)
        stack = [finding]
        while stack:
            finding = stack.pop()
            if finding.id not in given:
                yield finding, finding.caused_by in given
                given.add(finding.id)
                stack += reversed(consequences[finding.id])
