"""One finding over all the times that it was written."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from h2scope.diagnosis.store import weight
from h2scope.events import Candidate, Finding
from h2scope.explain.logs import unix_time
from h2scope.explain.witnesses import Vantage, Witness
from h2scope.explain.wording import short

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
        old = self.finding
        latest = new if at >= self.last else old
        if latest.withdrawn:
            self.finding = self._ended or latest
        elif old.withdrawn:
            self.finding, self.mentions, self.first = new, [], min(seconds_or(new.last_seen, at), at)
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
        stream = new.stream
        if stream is None and (said := next(filter(None, map(_STREAM.search, new.evidence)), None)):
            stream = int(said[1])
        seen_at = min(seconds_or(new.last_seen, at), at)
        self._note(Mention(seen_at, new.conn, stream, is_ending))
        if other := next(filter(None, map(_OTHER_CALL.search, new.evidence)), None):
            self._note(Mention(seen_at, int(other[2]), int(other[1]), False))

    def _note(self, mention: Mention) -> None:
        """The first few are kept, and the latest."""
        known = {(own.conn, own.stream) for own in self.mentions if own.stream is not None}
        if (mention.conn, mention.stream) not in known and mention not in self.mentions:
            self.mentions[_MENTIONS_KEPT - 1 :] = [mention]


def seconds_or(text: str, otherwise: float) -> float:
    try:
        return unix_time(text)
    except ValueError:
        return otherwise


def bounded(finding: Finding) -> Finding:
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
        withdrawn=finding.withdrawn and finding.withdrawn[:LONGEST_TEXT],
    )
