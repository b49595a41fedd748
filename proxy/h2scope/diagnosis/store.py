"""Folds verdicts into findings, and decides when each is written."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from h2scope.diagnosis.cause import Kind, Resolved, Verdict, sentence
from h2scope.diagnosis.lineup import Lineup
from h2scope.diagnosis.rows import Rows
from h2scope.events import Confidence, Finding, Severity
from h2scope.state.observations import AboutCall
from h2scope.state.scope import Scope

_SEVERITIES = get_args(Severity)
_CONFIDENCES = get_args(Confidence)[::-1]
# A finding that only grows is written again after this long, then twice as long each time.
_FIRST_REPEAT = 5.0
_LONGEST_REPEAT = 60.0
_REMEMBERED_CALLS = 4096

# listener, kind, key, injected
_Identity = tuple[str | None, Kind, str, bool]


def finding_of(verdict: Verdict, rows: Rows, finding_id: str, client: Collection[str] = ()) -> Finding:
    """The verdict as an event that is not yet stamped. `client` is the client's library, if that is known."""
    verdict = verdict if verdict.rule is None else _as_injected(verdict)
    advice = rows.advice(verdict.cause, verdict.products, client)
    if verdict.rule is not None:
        advice = f"Remove the rule `{verdict.rule}` to stop this. If it were real: {advice}"
    is_open = verdict.confidence == "possible" and verdict.rule is None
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


def _as_injected(verdict: Verdict) -> Verdict:
    """Its cause is known, so it has no rivals, and its summary blames no one else."""
    summary = verdict.summary
    if not (summary.startswith("h2scope") or verdict.kind.is_real):
        start = summary if summary[1:2].isupper() else summary[0].lower() + summary[1:]
        summary = f"The rule `{verdict.rule}` made it seem that {start.replace('; the cause is open', '')}"
    evidence = [*verdict.evidence, f"h2scope's own rule `{verdict.rule}` brought this about"]
    confidence = "likely" if verdict.confidence == "possible" else verdict.confidence
    return dataclasses.replace(verdict, summary=summary, evidence=evidence, confidence=confidence, candidates=())


def weight(finding: Finding) -> tuple[int, int]:
    return _SEVERITIES.index(finding.severity), _CONFIDENCES.index(finding.confidence)


@dataclass
class _Kept:
    finding: Finding
    expires_at: float
    follows: Sequence[Kind] = ()
    # Of its latest sighting.
    rule: str | None = None
    written: Finding | None = None
    written_at: float = 0.0
    repeat_after: float = _FIRST_REPEAT


class FindingStore:
    def __init__(self, scope: Scope, rows: Rows) -> None:
        self._scope = scope
        self._rows = rows
        self.lineup = Lineup(rows.products)
        # Of the open findings that a later call can withdraw.
        self._disproofs: dict[_Identity, Callable[[AboutCall], str | None]] = {}
        # Least recently seen first.
        self._entries: dict[_Identity, _Kept] = {}
        self._by_id: dict[str, _Kept] = {}
        self._explained_calls: dict[tuple[int | None, int | None], Finding] = {}

    def all(self) -> list[Finding]:
        """Oldest first."""
        return [entry.finding for entry in self._by_id.values()]

    def find(self, kind: Kind, listener: str | None) -> Finding | None:
        """The open finding of this kind that was seen last."""
        for (own_listener, own_kind, _, _), entry in reversed(self._entries.items()):
            if own_kind == kind and own_listener == listener and entry.finding.state == "open":
                return entry.finding
        return None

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
        return self._explained_calls.get((conn, stream))

    def add(self, verdict: Verdict, now: float) -> None:
        found = self.lineup.upstream(verdict.listener, with_hop=verdict.rule is None)
        verdict = dataclasses.replace(verdict, products={*verdict.products, *found})
        finding = finding_of(verdict, self._rows, "", self.lineup.client(verdict.conn))
        finding.last_seen = self._scope.timestamp(now)
        if (cause := self._by_id.get(verdict.caused_by or "")) and cause.finding.injected:
            finding.injected = True
        identity = (verdict.listener, verdict.kind, verdict.key, finding.injected)
        entry = self._entries.pop(identity, None)
        if entry is None:
            entry = self._begin(identity, finding, now)
        else:
            entry.finding = self._folded(entry.finding, finding, verdict)
        self._entries[identity] = entry
        if verdict.is_news:
            entry.written = None
        if entry.finding.summary == finding.summary:
            self._disproofs.pop(identity, None)
            if verdict.disproof is not None and not finding.injected:
                self._disproofs[identity] = verdict.disproof
        entry.expires_at = now + (verdict.lasts or verdict.cause.lasts)
        entry.follows, entry.rule = verdict.cause.follows or entry.follows, verdict.rule
        if verdict.conn is not None and verdict.stream is not None:
            self._explained_calls[verdict.conn, verdict.stream] = entry.finding
            if len(self._explained_calls) > _REMEMBERED_CALLS:
                del self._explained_calls[next(iter(self._explained_calls))]
        self._write_if_due(entry, now)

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

    def flush(self, now: float) -> None:
        for entry in self._entries.values():
            entry.written_at = -math.inf
            self._write_if_due(entry, now)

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
        if finding.state == "open":
            self._scope.passed_limit("findings", "the least severe old finding is forgotten", now)

    @staticmethod
    def _folded(old: Finding, new: Finding, verdict: Verdict) -> Finding:
        """While a finding is open, a weaker sighting adds to its count and leaves its words alone."""
        keeps_words = old.state == "open" and weight(new) < weight(old) and not verdict.revises
        return replace(
            old if keeps_words else new,
            id=old.id,
            first_seen=old.first_seen,
            last_seen=new.last_seen,
            time=old.time,
            v=old.v,
            proxy=old.proxy,
            count=old.count + (verdict.count if old.state == "open" else max(1, verdict.count)),
            caused_by=new.caused_by or (old.caused_by if old.state == "open" else None),
        )

    def _close(self, entry: _Kept, now: float, withdrawn: str | None = None) -> None:
        if entry.finding.state == "open":
            entry.finding = replace(entry.finding, state="resolved", withdrawn=withdrawn and sentence(withdrawn))
            self._write_if_due(entry, now)

    def _followed(self, entry: _Kept) -> str | None:
        """What one rule did is no consequence of what another did."""
        cause = self.first_open(entry.follows, entry.finding.listener, entry.finding.injected)
        return cause if cause and entry.rule in (None, self._by_id[cause].rule) else None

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
        entry.written_at = now
        self._scope.emit(entry.finding, now)
