"""Folds verdicts into findings, and decides when each is written."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from msgspec.structs import replace

from h2scope.diagnosis.cause import Kind, Resolved, Verdict, sentence
from h2scope.diagnosis.lineup import Lineup
from h2scope.diagnosis.occurrences import Occurred, extended
from h2scope.diagnosis.rows import Rows
from h2scope.events import Confidence, Finding, Occurrence, Severity
from h2scope.state.observations import AboutCall, Observation
from h2scope.state.scope import Scope

_SEVERITIES = get_args(Severity)
_CONFIDENCES = get_args(Confidence)[::-1]
# A finding that only grows is written again after this long, then twice as long each time.
_FIRST_REPEAT = 5.0
_LONGEST_REPEAT = 60.0
_REMEMBERED_CALLS = 4096
# What was under way when a cause ended can still fail for this long.
_AFTERMATH = 10.0
# A cause is found at most this long after its consequence was last seen.
_FOUND_WITHIN = 30.0
_LONGEST_CHAIN = 8

# listener, kind, key, injected
_Identity = tuple[str | None, Kind, str, bool]


def finding_of(verdict: Verdict, rows: Rows, finding_id: str, client: Collection[str] = ()) -> Finding:
    """The verdict as an event that is not yet stamped. `client` is the client's library, if that is known."""
    verdict = verdict if verdict.rule is None else _as_injected(verdict)
    advice = rows.advice(verdict.cause, verdict.products, client)
    is_imitated = verdict.rule is not None and not verdict.cause.is_clients
    if is_imitated:
        advice = if_it_were_real(verdict.rule, advice)
    is_open = verdict.confidence == "possible" and not is_imitated
    candidates = verdict.candidates or (verdict.cause.rivals if is_open else ())
    return Finding(
        id=finding_id,
        kind=verdict.kind.name,
        severity=verdict.severity or verdict.kind.usual_severity,
        confidence="possible" if candidates else verdict.confidence,
        summary=verdict.summary,
        evidence=list(verdict.evidence),
        advice=advice,
        count=max(1, verdict.count),
        state="open",
        caused_by=verdict.caused_by,
        injected=verdict.rule is not None,
        listener=verdict.listener,
        conn=verdict.conn,
        stream=verdict.stream,
        cause=verdict.cause.name,
        candidates=list(candidates),
    )


def if_it_were_real(rule: str | None, advice: str) -> str:
    return f"Remove the rule `{rule}` to stop this. If it were real: {advice}"


def _as_injected(verdict: Verdict) -> Verdict:
    """Its cause is known, so it has no rivals, and its summary blames no one else."""
    summary = verdict.summary
    if verdict.cause.is_clients:
        exposed = f"h2scope's own rule `{verdict.rule}` made the failure; what followed is the client's own doing"
        return dataclasses.replace(verdict, evidence=[*verdict.evidence, exposed])
    if not (summary.startswith("h2scope") or verdict.kind.is_real):
        start = summary if summary[1:2].isupper() else summary[0].lower() + summary[1:]
        summary = f"The rule `{verdict.rule}` made it seem that {start.replace('; the cause is open', '')}"
    evidence = [*verdict.evidence, f"h2scope's own rule `{verdict.rule}` brought this about"]
    confidence = "likely" if verdict.confidence == "possible" else verdict.confidence
    return dataclasses.replace(verdict, summary=summary, evidence=evidence, confidence=confidence, candidates=())


def _call_key(conn: int, stream: int) -> int:
    """One object in place of three, since thousands of these outlive a storm."""
    return conn << 32 | stream


def weight(finding: Finding) -> tuple[int, int]:
    return _SEVERITIES.index(finding.severity), _CONFIDENCES.index(finding.confidence)


class Reviewed(Observation, frozen=True):
    """After a round, and after any observation that opened a finding, closed one or changed its severity."""


class Standing(NamedTuple):
    """An open finding, with when it opened and when it was last seen."""

    finding: Finding
    since: float
    seen_at: float


@dataclass
class _Kept:
    finding: Finding
    expires_at: float
    since: float = 0.0
    seen_at: float = 0.0
    closed_at: float = -math.inf
    # The rank of the gravest finding that it has followed from since its latest sighting.
    covered_by: int = -1
    follows: Sequence[Kind] = ()
    # Of its latest sighting.
    rule: str | None = None
    written: Finding | None = None
    written_at: float = 0.0
    repeat_after: float = _FIRST_REPEAT
    occurrences: Sequence[Occurrence] = ()


class FindingStore:
    def __init__(self, scope: Scope, rows: Rows) -> None:
        self._scope = scope
        self._rows = rows
        self.lineup = Lineup(rows.products)
        # Of the open findings that a later call can withdraw.
        self._disproofs: dict[_Identity, Callable[[AboutCall], str | None]] = {}
        # Of the open findings that lead an incident, by id.
        self._incidents: dict[str, Callable[[Finding, float], bool]] = {}
        # For the kinds that hold for a whole cluster: by listener, all the listeners of its cluster.
        self.shared: dict[Kind, dict[str, Collection[str]]] = {}
        self.has_changed = False
        # Least recently seen first.
        self._entries: dict[_Identity, _Kept] = {}
        self._by_id: dict[str, _Kept] = {}
        self._explained_calls: dict[int, _Kept] = {}

    def all(self) -> list[Finding]:
        """Oldest first."""
        return [entry.finding for entry in self._by_id.values()]

    def find(self, kind: Kind, listener: str | None) -> Finding | None:
        """The open finding of this kind that was seen last."""
        for (own_listener, own_kind, _, _), entry in reversed(self._entries.items()):
            if own_kind == kind and own_listener == listener and entry.finding.state == "open":
                return entry.finding
        return None

    def standing(self, kind: Kind, listener: str | None) -> Standing | None:
        """Like `find`, among those that are not injected."""
        for (own_listener, own_kind, _, injected), entry in reversed(self._entries.items()):
            if own_kind == kind and own_listener == listener and entry.finding.state == "open" and not injected:
                return Standing(entry.finding, entry.since, entry.seen_at)
        return None

    def seen_since(self, moment: float) -> list[Finding]:
        return [entry.finding for entry in self._entries.values() if entry.seen_at >= moment]

    def consequences(self) -> set[str]:
        """The ids of the findings that need no alert of their own: each follows from one that is at least as grave."""
        return {name for name, entry in self._by_id.items() if entry.covered_by >= weight(entry.finding)[0]}

    def is_open(self, kind: Kind, listener: str | None, key: str) -> bool:
        """Of a finding that is not injected."""
        entry = self._entries.get((listener, kind, key, False))
        return entry is not None and entry.finding.state == "open"

    def first_open(self, kinds: Sequence[Kind], listener: str | None, injected: bool) -> str | None:
        """The id of an open finding of the first of these kinds that has one."""
        found = (self.find(kind, listener) for kind in kinds)
        return next((finding.id for finding in found if finding and finding.injected == injected), None)

    def explaining(self, conn: int | None, stream: int | None) -> Finding | None:
        """The finding that a recent call's ending went into."""
        entry = None if conn is None or stream is None else self._explained_calls.get(_call_key(conn, stream))
        return None if entry is None else entry.finding

    def add(self, verdict: Verdict, now: float) -> None:
        verdict = self._at_home(verdict)
        found = self.lineup.upstream(verdict.listener, with_hop=verdict.rule is None)
        verdict = dataclasses.replace(verdict, products={*verdict.products, *found})
        finding = finding_of(verdict, self._rows, "", self.lineup.client(verdict.conn))
        occurred = verdict.occurred or [Occurred(now, verdict.conn, verdict.stream)]
        finding.last_seen = self._scope.timestamp(occurred[-1].at)
        if (cause := self._by_id.get(verdict.caused_by or "")) and cause.finding.injected:
            finding.injected = True
        identity = (verdict.listener, verdict.kind, verdict.key, finding.injected)
        incident = None if verdict.takes_in else self._incident_of(finding, now)
        if incident is not None and not verdict.kind.is_real and weight(incident)[0] < weight(finding)[0]:
            finding.severity, verdict = incident.severity, dataclasses.replace(verdict, revises=True)
        entry = self._entries.pop(identity, None)
        before = entry and (entry.finding.state, entry.finding.severity)
        if entry is None:
            entry = self._begin(identity, finding, now)
        else:
            entry.finding = self._folded(entry.finding, finding, verdict)
        self._entries[identity] = entry
        self._note_occurrences(entry, occurred)
        entry.since, entry.seen_at = entry.since if before and before[0] == "open" else now, now
        self.has_changed |= before != ("open", entry.finding.severity)
        if verdict.is_news:
            entry.written = None
        if entry.finding.summary == finding.summary:
            self._disproofs.pop(identity, None)
            if verdict.disproof is not None and not finding.injected:
                self._disproofs[identity] = verdict.disproof
        entry.expires_at = now + (verdict.lasts or verdict.cause.lasts)
        entry.follows, entry.rule = verdict.cause.follows or entry.follows, verdict.rule
        if verdict.conn is not None and verdict.stream is not None:
            self._explained_calls[_call_key(verdict.conn, verdict.stream)] = entry
            if len(self._explained_calls) > _REMEMBERED_CALLS:
                del self._explained_calls[next(iter(self._explained_calls))]
        if incident is not None:
            self._take_in(entry, incident, now)
        entry.covered_by = self._cover(entry, now)
        self._write_if_due(entry, now)
        if verdict.takes_in is not None:
            self._lead(entry, verdict.takes_in, now)

    def confront(self, call: AboutCall) -> None:
        for identity, disproof in list(self._disproofs.items()):
            entry = self._entries.get(identity)
            if entry is None or entry.finding.state != "open":
                del self._disproofs[identity]
            elif identity[0] == call.place.listener and call.place.rule is None and (reason := disproof(call)):
                self._close(entry, call.at, reason)

    def resolve(self, resolved: Resolved, now: float) -> None:
        for (listener, kind, key, _), entry in self._entries.items():
            if kind == resolved.kind and listener == resolved.listener and resolved.key in (None, key):
                self._close(entry, now, resolved.withdrawn)

    def sweep(self, now: float) -> None:
        for entry in self._entries.values():
            if now >= entry.expires_at:
                self._close(entry, now)
            self._write_if_due(entry, now)
            if entry.finding.state == "open":
                entry.covered_by = max(entry.covered_by, self._cover(entry, now))

    def flush(self, now: float) -> None:
        for entry in self._entries.values():
            entry.written_at = -math.inf
            self._write_if_due(entry, now)

    def _note_occurrences(self, entry: _Kept, occurred: Sequence[Occurred]) -> None:
        finding = entry.finding
        for at, conn, stream in occurred:
            time = self._scope.timestamp(at)
            finding.first_seen = min(finding.first_seen, time)
            if conn is not None and not [one for one in entry.occurrences if one.stream == stream and one.conn == conn]:
                entry.occurrences = extended(entry.occurrences, [Occurrence(time=time, conn=conn, stream=stream)])
        if [(one.conn, one.stream) for one in entry.occurrences[:2]] != [(finding.conn, finding.stream)]:
            finding.occurrences = list(entry.occurrences)

    def _at_home(self, verdict: Verdict) -> Verdict:
        """What holds for a whole cluster stays on the listener that saw it first."""
        cluster = self.shared.get(verdict.kind, {}).get(verdict.listener or "", ()) if verdict.rule is None else ()
        home = next((name for name in cluster if self.is_open(verdict.kind, name, verdict.key)), verdict.listener)
        if home == verdict.listener:
            return verdict
        return dataclasses.replace(verdict, listener=home, conn=None, stream=None)

    def _incident_of(self, finding: Finding, now: float) -> Finding | None:
        leads = (name for name, takes_in in self._incidents.items() if not finding.injected and takes_in(finding, now))
        return next((self._by_id[name].finding for name in leads), None)

    def _lead(self, lead: _Kept, takes_in: Callable[[Finding, float], bool], now: float) -> None:
        """An incident is often recognised only after its first consequences."""
        self._incidents[lead.finding.id] = takes_in
        others = [one for one in self._entries.values() if one is not lead and one.finding.state == "open"]
        for entry in others:
            if not entry.finding.injected and takes_in(entry.finding, entry.seen_at):
                self._take_in(entry, lead.finding, now)
        for entry in others:
            entry.covered_by = max(entry.covered_by, self._cover(entry, now))
            is_relinked = entry.written is not None and entry.written.caused_by != entry.finding.caused_by
            if is_relinked and entry.finding.severity != "info":
                entry.written = None
                self._write_if_due(entry, now)

    def _take_in(self, entry: _Kept, incident: Finding, now: float) -> None:
        """It keeps a cause that is open, or a graver one that has only just ended."""
        cause = self._by_id.get(entry.finding.caused_by or "")
        if cause is None or (cause.finding.state != "open" and self._cover(entry, now) <= weight(incident)[0]):
            entry.finding = replace(entry.finding, caused_by=incident.id)

    def _cover(self, entry: _Kept, now: float) -> int:
        rank, cause = -1, entry
        for _ in range(_LONGEST_CHAIN):
            above = self._by_id.get(cause.finding.caused_by or "")
            if above is None or above is entry or above.finding.withdrawn:
                break
            if above.finding.state == "open" or now - above.closed_at < _AFTERMATH:
                rank = max(rank, weight(above.finding)[0])
            cause = above
        return rank

    def _begin(self, identity: _Identity, finding: Finding, now: float) -> _Kept:
        if len(self._entries) >= self._scope.limits.findings:
            self._evict(now)
        finding.first_seen = finding.last_seen
        # Distinct across proxies and restarts, since their logs get merged.
        digest = zlib.crc32(
            ascii((self._scope.name, finding.first_seen, identity[0], finding.kind, identity[2:])).encode()
        )
        finding.id = f"{finding.kind}-{digest:08x}"
        entry = self._by_id[finding.id] = _Kept(finding, now)
        return entry

    def _evict(self, now: float) -> None:
        def worth(identity: _Identity) -> tuple[bool, int]:
            finding = self._entries[identity].finding
            return finding.state == "open", weight(finding)[0]

        finding = self._entries.pop(min(self._entries, key=worth)).finding
        self._by_id.pop(finding.id, None)
        self._incidents.pop(finding.id, None)
        if finding.state == "open":
            self._scope.passed_limit("findings", "the least severe old finding is forgotten", now)

    @staticmethod
    def _folded(old: Finding, new: Finding, verdict: Verdict) -> Finding:
        """While a finding is open, a weaker sighting adds to its count and leaves its words alone.

        So does an equal one that was held back and brings no news, since the later one was weighed with more evidence.
        """
        was_held_back = new.last_seen < old.last_seen and not verdict.is_news
        is_weaker = weight(new) < weight(old) or (weight(new) == weight(old) and was_held_back)
        keeps_words = old.state == "open" and is_weaker and not verdict.revises
        return replace(
            old if keeps_words else new,
            id=old.id,
            first_seen=old.first_seen,
            last_seen=max(old.last_seen, new.last_seen),
            time=old.time,
            v=old.v,
            proxy=old.proxy,
            count=old.count + (verdict.count if old.state == "open" else max(1, verdict.count)),
            caused_by=new.caused_by or (old.caused_by if old.state == "open" else None),
        )

    def _close(self, entry: _Kept, now: float, withdrawn: str | None = None) -> None:
        if entry.finding.state == "open":
            entry.finding = replace(entry.finding, state="resolved", withdrawn=withdrawn and sentence(withdrawn))
            entry.closed_at, self.has_changed = now, True
            self._incidents.pop(entry.finding.id, None)
            self._write_if_due(entry, now)

    def _followed(self, entry: _Kept) -> str | None:
        """What one rule did is no consequence of what another did."""
        cause = self.first_open(entry.follows, entry.finding.listener, entry.finding.injected)
        if cause is None or entry.seen_at < self._by_id[cause].since - _FOUND_WITHIN:
            return None
        return cause if entry.rule in (None, self._by_id[cause].rule) else None

    def _write_if_due(self, entry: _Kept, now: float) -> None:
        finding, written = entry.finding, entry.written
        if finding is written:
            return
        if written is not None and weight(finding) <= weight(written):
            changed_state = (finding.state, finding.cause) != (written.state, written.cause)
            if not changed_state and (finding.count, finding.caused_by) == (written.count, written.caused_by):
                return
            # A change of state or cause goes out sooner, but not without bound: an upstream can flap.
            wait = (entry.repeat_after - _FIRST_REPEAT) / 10 if changed_state else entry.repeat_after
            if now - entry.written_at < wait:
                return
            entry.repeat_after = min(entry.repeat_after * 2, _LONGEST_REPEAT)
        cause = finding.caused_by or self._followed(entry)
        # A copy, since sinks may still hold the one written before.
        entry.finding = entry.written = replace(finding, caused_by=cause)
        entry.written_at, entry.covered_by = now, max(entry.covered_by, self._cover(entry, now))
        self._scope.emit(entry.finding, now)
