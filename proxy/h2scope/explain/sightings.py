"""How much of each finding lies in the window.

A finding's count runs from its first sighting, and it is written only now and then. So a version stands for the
sightings since the one before, of which `occurrences` and `last_seen` give some of the times.
"""

from collections import Counter
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from h2scope.builtin import CATALOGUE
from h2scope.events import Finding
from h2scope.explain.findings import FindingTable, SeenFinding, seconds_or
from h2scope.explain.window import Stretch
from h2scope.explain.witnesses import Witness
from h2scope.explain.wording import short

_MOST_FOLLOWED = 20_000
_A_ROUND = 2.0
# A sighting is written within the store's longest wait and one round.
_WRITTEN_WITHIN = 60 + _A_ROUND
_CAUSES = {cause.name: cause for cause in CATALOGUE.rows.causes}


class Reach(msgspec.Struct, kw_only=True):
    """Of a finding that was also seen outside the window. Its own `count` is how often it was surely seen inside."""

    count_in_all: int
    most_inside: int
    # It is a state that lasted into the window, such as an alarm, and is counted once.
    lasted: bool = False


@dataclass(slots=True)
class _Share:
    count: int = 0
    seen_at: float = 0.0
    written_at: float = 0.0
    least: int = 0
    most: int = 0
    is_open: bool = False
    lasted: bool = False
    # It has since been seen after the window; and has then ended.
    went_on: bool = False
    is_over: bool = False


class Sightings:
    def __init__(self) -> None:
        self._shares: dict[str, _Share] = {}
        # As they stood before the window.
        self._earlier = FindingTable()

    def narrowed(self, new: Finding, witness: Witness, at: float, kept: SeenFinding | None) -> Finding | None:
        """What this version adds to the account of the window, if anything. `kept` is what that has so far."""
        name, window = short(new.id), witness.window
        share = self._shares.setdefault(name, _Share())
        if len(self._shares) > _MOST_FOLLOWED:
            del self._shares[next(own for own in self._shares if own != name)]
        if new.count < share.count or at < share.written_at:
            # From another copy of the same log.
            return None
        seen_at, most_before = min(seconds_or(new.last_seen, at), at), share.most
        _count(share, new, seen_at, at, window)
        if share.most > most_before:
            return new
        if kept is None:
            if window.part(seen_at) == "before":
                self._note_earlier(new, witness, at)
            return None
        if share.is_over:
            return None
        share.went_on |= window.part(seen_at) == "after"
        share.is_over = new.state == "resolved" and window.part(at) == "after"
        if new.withdrawn or new.cause != kept.finding.cause or not share.went_on:
            return new
        # How grave it became afterwards is not the window's.
        return replace(kept.finding, state=new.state, last_seen=new.last_seen, caused_by=new.caused_by)

    def _note_earlier(self, new: Finding, witness: Witness, at: float) -> None:
        seen, new = self._earlier.admit(new, witness, at, Counter())
        if seen is not None:
            seen.was_open_in_window |= seen.finding.state == "open" and witness.window.part(at) != "before"
            seen.add(new, at, False)

    def settle(self, findings: dict[str, SeenFinding]) -> dict[str, Reach]:
        """Cuts the findings down to the window, and adds the earlier ones that led to them."""
        for seen in filter(self._is_a_state, self.still_open(findings)):
            findings[seen.finding.id] = seen
            self._shares[seen.finding.id] = _Share(seen.finding.count, least=1, most=1, lasted=True)
        waiting = list(findings.values())
        while waiting:
            cause = self._earlier.by_id.pop(waiting.pop().finding.caused_by or "", None)
            if cause is not None and cause.finding.id not in findings and not cause.finding.withdrawn:
                findings[cause.finding.id] = cause
                waiting.append(cause)
        reaches = {}
        for name, seen in findings.items():
            window, count = seen.witness.window, seen.finding.count
            share = self._shares.get(name) or _Share(count, most=count)
            seen.occurred = [one for one in seen.occurred if one.at in window]
            if share.least < share.count or share.lasted:
                reaches[name] = Reach(count_in_all=share.count, most_inside=share.most, lasted=share.lasted)
                seen.finding = replace(seen.finding, count=share.least)
        return reaches

    def still_open(self, findings: dict[str, SeenFinding]) -> list[SeenFinding]:
        """Those that stood from before the window, and were not seen again in it."""
        return [
            seen
            for name, seen in self._earlier.by_id.items()
            if name not in findings and not seen.finding.withdrawn
            if seen.was_open_in_window
            or (seen.finding.state == "open" and _end_of_run(seen) >= seen.witness.window.since)
        ]

    def _is_a_state(self, seen: SeenFinding) -> bool:
        """A state is not written again while it lasts. Anything else would have been, if only as resolved."""
        cause, share = _CAUSES.get(seen.finding.cause), self._shares.get(seen.finding.id)
        if cause is None or share is None:
            return False
        if seen.finding.state == "resolved":
            has_expired = seen.last >= seconds_or(seen.finding.last_seen, seen.first) + cause.lasts - _A_ROUND
            return not cause.count and not has_expired
        is_silent = share.is_open and share.written_at <= seen.last
        return not cause.count or (is_silent and _end_of_run(seen) > seen.last + cause.lasts + _A_ROUND)


def _end_of_run(seen: SeenFinding) -> float:
    """A finding that is open when its proxy stops is never written as resolved."""
    return next((end for _, end in seen.witness.runs_with_ends() if end >= seen.last), seen.witness.last)


def _count(share: _Share, new: Finding, seen_at: float, at: float, window: Stretch) -> None:
    added = new.count - share.count
    times = [when for one in new.occurrences if share.seen_at < (when := seconds_or(one.time, at)) <= seen_at]
    start = max(share.seen_at, at - _WRITTEN_WITHIN) if share.count else seconds_or(new.first_seen, seen_at)
    # Before findings had `last_seen`, only the first version bore the time of a sighting.
    ends = [seen_at] * bool(new.last_seen or not share.count) + [start] * (not share.count)
    times += set(ends).difference(times)
    first, last = window.part(min(start, seen_at, *times)), window.part(seen_at)
    if first == last == "inside":
        share.least, share.most = share.least + added, share.most + added
    elif first != last and added > 0:
        inside = min(sum(when in window for when in times), added)
        # A connection that is named once can have been counted many times, and the reverse.
        unplaced = max(0, added - len(times))
        share.least, share.most = share.least + inside, share.most + inside + unplaced
    # A state is seen again without being counted again.
    is_lasting = share.is_open and not added and new.last_seen and share.seen_at < seen_at
    if is_lasting and not share.most and window.part(share.seen_at) == "before" != last:
        share.least, share.most, share.lasted = 1, 1, True
    share.count, share.seen_at, share.written_at = new.count, max(share.seen_at, seen_at), at
    share.is_open = new.state == "open"
