"""Ties together the findings that proxies on two sides of a hop made of the same calls.

A finding names a call each time that it is written. Two findings are linked when those calls are one and the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.diagnosis.store import if_it_were_real
from h2scope.explain.blame import Blame, Judge
from h2scope.explain.calls import SeenCall
from h2scope.explain.digest import Digest, FailureGroup
from h2scope.explain.findings import Mention, SeenFinding
from h2scope.explain.paths import Hop
from h2scope.explain.witnesses import Vantage

# A finding that is made at a call's end bears that very time, but for rounding.
_ROUNDING = 1e-5
_CALLS_A_MENTION = 8
# With one of these behind it, a hop that gives up on a call is not the first cause.
_SERVER_TROUBLES = [kind.name for kind in SERVER_TROUBLE]


class Linker:
    """Make it before the `hop-fault` findings are added."""

    def __init__(self, digest: Digest, judge: Judge, hops: list[Hop], blames: dict[FailureGroup, list[Blame]]) -> None:
        self._digest, self._judge, self._hops, self._blames = digest, judge, hops, blames
        placed = {vantage for hop in hops for vantage in (hop.front, hop.back)}
        self._at: dict[Vantage, list[SeenFinding]] = defaultdict(list)
        for seen in digest.findings.values():
            if seen.vantage in placed and seen.vantage is not None:
                self._at[seen.vantage].append(seen)
        self._calls_of = self._named_calls()
        # After `link`: who made the failures that each finding names.
        self.blames_of: dict[SeenFinding, list[Blame]] = defaultdict(list)

    def link(self, fault_of: Callable[[Blame], SeenFinding | None]) -> None:
        for hop in self._hops:
            judged = {
                seen: [blame for call in self._calls_of[seen] if (blame := self._judge.across(hop, call))]
                for seen in self._at[hop.front] + self._at[hop.back]
            }
            for blame in (blame for blames in self._blames.values() for blame in blames if blame.hop is hop):
                if (fault := fault_of(blame)) and (trouble := self._server_trouble(blame)):
                    self._link(fault, trouble)
            for seen, blames in judged.items():
                if seen.vantage is hop.front:
                    self.blames_of[seen] += self._of_failures(seen, hop, blames)
                for fault in dict.fromkeys(filter(None, map(fault_of, blames))):
                    self._link_hop_fault(fault, seen)
            for seen, blames in judged.items():
                # A rule that fired during the very call ties the two logs together by itself.
                if blames and (not hop.doubt or (not hop.is_shifted and all(blame.rule for blame in blames))):
                    self._link_across(hop, seen, blames)

    def _of_failures(self, seen: SeenFinding, hop: Hop, named: list[Blame]) -> list[Blame]:
        own = {one[1:] for one in seen.occurred}
        like = (one for one in self._like(seen, hop) if one.front and (one.front.conn, one.front.stream) in own)
        by_call = {blame.front: blame for blame in [*named, *like] if blame.front and not blame.front.ok}
        outcomes = self._digest.calls.outcomes
        return [blame for call, blame in by_call.items() if outcomes[call.outcome].how != "unseen"]

    def _link_hop_fault(self, fault: SeenFinding, seen: SeenFinding) -> None:
        """It becomes the cause of what a proxy had made of the same calls from its own side alone."""
        if seen.finding.injected:
            return
        cause = self._cause_of(seen)
        # A mere suspicion leads no incident; and one defect can end calls in several ways.
        if fault.finding.confidence == "possible" or (cause and cause.finding.kind == "hop-fault"):
            self._link(fault, seen)
        else:
            self._link(seen, fault)

    def _link_across(self, hop: Hop, seen: SeenFinding, blames: list[Blame]) -> None:
        """What came from the far side of the hop is the cause of what this side made of it."""
        in_front = seen.vantage is hop.front
        twins = {blame.back if in_front else blame.front for blame in blames}
        causes = [other for other in self._at[hop.back if in_front else hop.front] if twins & self._calls_of[other]]
        # Both sides can see one consequence, such as a lost lease, where only the front saw its cause.
        for echo in () if in_front else causes:
            if echo.finding.kind == seen.finding.kind and (cause := self._cause_of(echo)):
                self._link(seen, cause)
                seen.finding.injected |= echo.finding.injected
        blames = [own for own in blames if own.rule or not (own.front and own.front.ok)]
        sources = {"back" if blame.waited_behind else blame.maker for blame in blames}
        if sources != {"back" if in_front else "front"}:
            return
        if in_front:
            causes += filter(None, map(self._server_trouble, blames))
        told = (blame.trouble.finding for blame in blames if blame.trouble)
        causes += filter(None, (self._digest.findings.get(name or "") for name in told))
        injected = all(blame.rule for blame in [*blames, *self._like(seen, hop)])
        for cause in causes:
            if injected or not cause.finding.injected:
                self._link(seen, cause)
        if injected and not seen.finding.injected:
            seen.finding.injected, seen.finding.advice = True, if_it_were_real(blames[0].rule, seen.finding.advice)

    def _like(self, seen: SeenFinding, hop: Hop) -> Iterator[Blame]:
        """A finding counts more calls than it names. They are among those that ended alike while it was seen."""
        for call in self._calls_of[seen] if seen.finding.count > len(self._calls_of[seen]) else ():
            group = self._digest.failures.get((call.vantage, call.method, call.outcome))
            for blame in self._blames.get(group, ()) if group else ():
                own = blame.front if seen.vantage is hop.front else blame.back
                if blame.hop is hop and own and seen.first <= own.end <= seen.last:
                    yield blame

    def _server_trouble(self, blame: Blame) -> SeenFinding | None:
        """A state of the server behind the hop, in which this call was left waiting or found no connection."""
        call, trouble = blame.back, blame.trouble
        for seen in self._at[blame.hop.back]:
            if seen.finding.kind not in _SERVER_TROUBLES or seen.finding.injected != bool(blame.rule):
                continue
            if (
                call in self._calls_of[seen]
                or (call and call.waiting and seen.stood_between(call.start, call.end))
                or (trouble and seen.stood_between(trouble.since, trouble.until))
            ):
                return seen
        return None

    def _cause_of(self, seen: SeenFinding) -> SeenFinding | None:
        return self._digest.findings.get(seen.finding.caused_by or "")

    def _link(self, consequence: SeenFinding, cause: SeenFinding) -> None:
        above: SeenFinding | None = cause
        climbed = {consequence}
        while above and above not in climbed:
            climbed.add(above)
            above = self._cause_of(above)
        if consequence.finding.caused_by is None and above is not consequence:
            consequence.finding.caused_by = cause.finding.id

    def _named_calls(self) -> dict[SeenFinding, set[SeenCall]]:
        named: dict[SeenFinding, set[SeenCall]] = defaultdict(set)
        waiting: dict[tuple[int, int | None], list[tuple[SeenFinding, Mention]]] = defaultdict(list)
        for vantage, findings in self._at.items():
            for seen in findings:
                for mention in seen.mentions:
                    waiting[vantage.id, mention.conn].append((seen, mention))
        wanted = {(*key, mention.stream) for key, own in waiting.items() for _, mention in own if key[1] is not None}
        sampled = [call for group in self._digest.failures.values() for call in group.calls.items]
        for calls, by_conn in ((self._digest.calls.named(wanted) if wanted else (), True), (sampled, False)):
            for call in calls:
                for seen, mention in waiting.get((call.vantage, call.conn if by_conn else None), ()):
                    if len(named[seen]) < _CALLS_A_MENTION * len(seen.mentions) and self._is_meant(seen, mention, call):
                        named[seen].add(call)
        return named

    def _is_meant(self, seen: SeenFinding, mention: Mention, call: SeenCall) -> bool:
        # Connections are numbered anew in each run.
        if seen.witness.run_at(call.end - _ROUNDING) is not seen.witness.run_at(mention.at - _ROUNDING):
            return False
        if mention.stream is not None:
            return mention.stream == call.stream
        outcome = self._digest.calls.outcomes[call.outcome]
        went_with_it = mention.is_ending and (outcome.how in ("cut", "goaway") or outcome.after_goaway)
        return went_with_it or abs(call.end - mention.at) <= _ROUNDING
