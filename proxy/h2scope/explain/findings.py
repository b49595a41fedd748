"""One finding over all the times that it was written."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from h2scope import events
from h2scope.diagnosis.occurrences import MOST_OCCURRENCES, Occurred, extended
from h2scope.diagnosis.store import weight
from h2scope.events import Candidate, Finding
from h2scope.explain.logs import unix_time
from h2scope.explain.witnesses import Vantage, Witness
from h2scope.explain.wording import short

MOST_FINDINGS = 2000
# Of their JSON. Each is kept at its longest, and 2,000 real ones take a fifth of this.
MOST_FINDING_BYTES = 12 << 20
OCCURRENCES_IN_ALL = 20_000
LONGEST_TEXT = 2000
_MENTIONS_KEPT = 8
# Before findings had a `stream`, their evidence gave it in these words.
_STREAM = re.compile(r"\(stream (\d{1,10})\)")
# Evidence can name a second call, such as the keep-alive stream of a lost lease.
_OTHER_CALL = re.compile(r"stream (\d{1,10}) of connection (\d{1,18})")


class Mention(NamedTuple):
    """What a finding said that it was about."""

    at: float
    conn: int | None
    stream: int | None
    # That connection had just had a GOAWAY, or had closed.
    is_ending: bool


@dataclass(eq=False)
class SeenFinding:
    finding: Finding
    witness: Witness
    first: float
    last: float
    mentions: list[Mention] = field(default_factory=list)
    occurred: list[Occurred] = field(default_factory=list)
    # The bytes of its longest version.
    size: int = 0
    # Its share of the room for occurrences.
    room: int = MOST_OCCURRENCES
    # Of one that was last seen before the window: it was written again later, so it had not ended by then.
    was_open_in_window: bool = False
    # As it was when it last ended without being withdrawn.
    _ended: Finding | None = None
    # When it last opened again, while all that came before was harmless.
    _reopened_at: float | None = None

    @property
    def vantage(self) -> Vantage | None:
        return self.witness.vantages.get(self.finding.listener or "")

    def stood_between(self, start: float, end: float) -> bool:
        return self.first <= end and (self.finding.state == "open" or start <= self.last)

    def add(self, new: Finding, at: float, is_ending: bool) -> None:
        """It keeps what it said at its worst, with how it stands last. What was withdrawn or revised is not kept."""
        if new.stream is None and (said := next(filter(None, map(_STREAM.search, new.evidence)), None)):
            new.stream = int(said[1])
        old = self.finding
        latest = new if at >= self.last else old
        if latest.withdrawn:
            self.finding = self._ended or latest
        elif old.withdrawn:
            self.finding, self.first = new, min(seconds_or(new.last_seen, at), at)
            self.mentions, self.occurred = [], []
        else:
            if old.severity == "info":
                if old.state == "resolved" and new.state == "open":
                    self._reopened_at = at
                if new.severity != "info" and self._reopened_at is not None:
                    self.first = self._reopened_at
            is_revised = latest is new and old.state == "open" and new.cause != old.cause
            self.finding = replace(
                old if (weight(old) > weight(new) and not is_revised) or new.withdrawn else new,
                count=max(old.count, new.count),
                state=latest.state,
                last_seen=latest.last_seen,
                caused_by=new.caused_by or old.caused_by,
            )
        if self.finding.state == "resolved" and not self.finding.withdrawn:
            self._ended = self.finding
        self.last = max(self.last, at)
        seen_at = min(seconds_or(new.last_seen, at), at)
        self._note(Mention(seen_at, new.conn, new.stream, is_ending))
        self._note_occurrences(new, seen_at)
        if other := next(filter(None, map(_OTHER_CALL.search, new.evidence)), None):
            self._note(Mention(seen_at, int(other[2]), int(other[1]), False))

    def _note_occurrences(self, new: Finding, at: float) -> None:
        known = {one[1:] for one in self.occurred}
        listed = [Occurred(seconds_or(one.time, at), one.conn, one.stream) for one in new.occurrences]
        if not listed and new.conn is not None:
            listed = [Occurred(at, new.conn, new.stream)]
        self.occurred = extended(self.occurred, [one for one in listed if one[1:] not in known], self.room)

    def _note(self, mention: Mention) -> None:
        """The first few are kept, and the latest."""
        known = {(own.conn, own.stream) for own in self.mentions if own.stream is not None}
        if (mention.conn, mention.stream) not in known and mention not in self.mentions:
            self.mentions[_MENTIONS_KEPT - 1 :] = [mention]


class FindingTable:
    """When it is full, a finding gets in only in the place of a less severe one."""

    def __init__(self) -> None:
        self.by_id: dict[str, SeenFinding] = {}
        self._bytes = 0
        self._least_severity = 0

    def admit(
        self, finding: Finding, witness: Witness, at: float, left_out: Counter[str]
    ) -> tuple[SeenFinding | None, Finding]:
        """Its entry, if there is room; and the finding, cut to what may be kept of it."""
        seen, is_full = self.by_id.get(short(finding.id)), self._bytes >= MOST_FINDING_BYTES
        if seen is None and (is_full or len(self.by_id) >= MOST_FINDINGS):
            left_out["finding"] += 1
            if not self._forget_one_below(weight(finding)[0]):
                return None, finding
        finding = _bounded(finding)
        size = len(events.encode(finding))
        if is_full and size > (seen.size if seen else 0) + LONGEST_TEXT:
            finding = replace(finding, summary=short(finding.summary), evidence=[], candidates=[], occurrences=[])
            size = 0
        if seen is None:
            first = min(seconds_or(finding.first_seen, at), at)
            seen = self.by_id[finding.id] = SeenFinding(finding, witness, first, at)
        self._bytes += max(0, size - seen.size)
        seen.size, seen.room = max(size, seen.size), min(MOST_OCCURRENCES, OCCURRENCES_IN_ALL // len(self.by_id))
        self._least_severity = min(self._least_severity, weight(finding)[0])
        return seen, finding

    def _forget_one_below(self, severity: int) -> bool:
        if severity > self._least_severity:
            least = min(self.by_id.values(), key=lambda seen: weight(seen.finding)[0])
            self._least_severity = weight(least.finding)[0]
            if severity > self._least_severity:
                self._bytes -= self.by_id.pop(least.finding.id).size
                return True
        return False


def seconds_or(text: str, otherwise: float) -> float:
    try:
        return unix_time(text)
    except ValueError:
        return otherwise


def _bounded(finding: Finding) -> Finding:
    return replace(
        finding,
        id=short(finding.id),
        kind=short(finding.kind),
        proxy=short(finding.proxy),
        listener=finding.listener and short(finding.listener),
        first_seen=short(finding.first_seen),
        last_seen=short(finding.last_seen),
        cause=short(finding.cause),
        time=short(finding.time),
        caused_by=finding.caused_by and short(finding.caused_by),
        summary=finding.summary[:LONGEST_TEXT],
        advice=finding.advice[:LONGEST_TEXT],
        evidence=[line[: LONGEST_TEXT // 2] for line in finding.evidence[:20]],
        candidates=[
            Candidate(cause=short(one.cause), summary=one.summary[:LONGEST_TEXT], check=one.check[:LONGEST_TEXT])
            for one in finding.candidates[:10]
        ],
        occurrences=[replace(one, time=short(one.time)) for one in finding.occurrences[:MOST_OCCURRENCES]],
        withdrawn=finding.withdrawn and finding.withdrawn[:LONGEST_TEXT],
    )
