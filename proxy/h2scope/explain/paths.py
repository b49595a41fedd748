"""Which vantages lie on one path, and which of two is nearer the clients.

Two vantages that saw the same calls may be a path, or may be parts of parallel routes that carry the same traffic. They
are paired only if some of those calls can have gone no other way: wherever else such a call was seen, that place must
lie on the same path.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import combinations, permutations, product
from statistics import median

from h2scope.explain.calls import SeenCall
from h2scope.explain.clocks import Clock, Pair, Suggestions, compare_clocks, suggestions
from h2scope.explain.digest import Digest
from h2scope.explain.twins import SLACK, TwinFinder, Twins, misfit, occasions, shift
from h2scope.explain.witnesses import Vantage, Witness

MOST_PAIRS = 100
ENOUGH_SUPPORT = 3
_MOST_LISTENER_PAIRS = 600
_ANCHORS_IN_ALL = 1200
_LEAST_SHARED = 0.3
_SAME_MOMENT = 1.0
_BLUR = 0.001
# Over less time than this, two runs of one script can agree as closely as two sightings of one run.
_ONE_BURST = 1.0


@dataclass(eq=False)
class Hop:
    """Whatever lies between two vantages."""

    front: Vantage
    back: Vantage
    # How far the back's clock is ahead of the front's.
    offset: float
    # The calls that both saw and that can have gone no other way. With none, only their connections coincide.
    support: int
    # Something besides timing shows which is in front.
    ordered: bool
    # Several calls of the two proxies agree on the offset, and on no other.
    is_timed: bool = True
    # The seconds between the starts of the first and the last call that agree on the offset.
    span: float = 0.0

    @property
    def is_direct(self) -> bool:
        return _dials(self.front, self.back)

    @property
    def is_shifted(self) -> bool:
        """It is a path only if one of the clocks is wrong."""
        return abs(self.offset) > SLACK

    @property
    def server(self) -> str | None:
        """How the hop names itself in responses, if it does."""
        return self.front.server if self.front.server != self.back.server else None

    @property
    def doubt(self) -> str | None:
        """Why the two may not be a path at all."""
        if self.support == 0:
            return "no other call ties the two logs together"
        if self.is_direct:
            return None
        if self.is_shifted and not self.is_timed:
            return "the calls match only if one clock is wrong, and too few of them agree on by how much"
        if self.is_shifted and self.span < _ONE_BURST:
            return "the calls match only if one clock is wrong, and that rests on one burst of calls"
        return None if self.ordered else "nothing shows that one of these proxies is in front of the other"


class PathFinder:
    """Needs the calls to be indexed."""

    def __init__(self, digest: Digest) -> None:
        self.untried_pairs = 0
        # Those that were left unpaired because their calls fit more than one route.
        self.confused: set[Vantage] = set()
        self._calls = digest.calls
        self._vantages = digest.witnesses.vantages
        self._matcher = TwinFinder(digest)
        self._anchors = max(16, _ANCHORS_IN_ALL // max(1, len(self._vantages)))
        # By vantage, the others with twins of its calls, and how far their clocks are ahead.
        self._alike: dict[Vantage, dict[Vantage, float]] = {vantage: {} for vantage in self._vantages}
        self._in_line: set[frozenset[Vantage]] = set()
        self._found: dict[tuple[SeenCall, int], SeenCall | None] = {}

    def hops(self) -> list[Hop]:
        possible = self._possible_hops()
        self._in_line = {frozenset((hop.front, hop.back)) for hop in possible if hop.ordered}
        hops = self._without_rivals(possible)
        placed = {vantage for hop in hops for vantage in (hop.front, hop.back)}
        self.confused -= placed
        hops += self._by_connections(placed | self.confused)
        links = {(hop.front, hop.back) for hop in hops}
        # Of three in a row, the first and the last also see the same calls.
        return [hop for hop in hops if not any((hop.front, to) in links and (to, hop.back) in links for _, to in links)]

    def _possible_hops(self) -> dict[Hop, Twins]:
        def rank(item: tuple[tuple[Witness, Witness], Suggestions]) -> tuple[bool, int]:
            return all(_are_replicas(*pair) for pair in item[1].pairs), -item[1].pairs.total()

        ranked = sorted(suggestions(self._matcher, self._vantages).items(), key=rank)
        self.untried_pairs = sum(not rank(item)[0] for item in ranked[MOST_PAIRS:])
        possible = {}
        for (one, other), suggested in ranked[:MOST_PAIRS]:
            pairs = self._pairs(one, other, suggested)
            clock = Clock(0.0) if one is other else compare_clocks(self._matcher, pairs, suggested.offsets)
            for pair in pairs:
                if not (found := self._by_calls(*pair, clock)):
                    continue
                if clock.is_contested and not found[0].is_direct:
                    self.confused.update(pair)
                else:
                    possible[found[0]] = found[1]
        return possible

    def _pairs(self, one: Witness, other: Witness, suggested: Suggestions) -> list[Pair]:
        own, others = (
            [v for v in witness.vantages.values() if self._matcher.anchors(v, 2)] for witness in (one, other)
        )
        if not 0 < len(own) * len(others) <= _MOST_LISTENER_PAIRS:
            self.untried_pairs += max(0, len(suggested.pairs) - _MOST_LISTENER_PAIRS)
            return [pair for pair, _ in suggested.pairs.most_common(_MOST_LISTENER_PAIRS)]
        return list(combinations(own, 2) if one is other else product(own, others))

    def _by_calls(self, one: Vantage, other: Vantage, clock: Clock) -> tuple[Hop, Twins] | None:
        """The hop that these two would make if there were no others, and its calls with the front's first."""
        matcher, one_clock = self._matcher, one.witness is other.witness
        found = matcher.twins(one, other, clock.offset, self._anchors)
        if not found:
            return None
        self._alike[one][other], self._alike[other][one] = clock.offset, -clock.offset
        shared = max(
            len({twins[side] for twins in found}.intersection(anchors)) / len(anchors)
            for side, vantage in enumerate((one, other))
            if (anchors := matcher.anchors(vantage, self._anchors))
        )
        twins = [pair for pair in found if matcher.stands_out(*pair)]
        if not twins or (shared < _LEAST_SHARED and len(twins) < 10 and all(a.ok for a, _ in twins)):
            return None
        offset = 0.0 if one_clock else median(shift(a, b) for a, b in twins)
        turned = [(b, a) for a, b in twins]
        lead = self._lead(one, other, twins) - self._lead(other, one, turned)
        if lead < 0:
            one, other, offset, twins = other, one, -offset, turned
        hop = Hop(one, other, offset, occasions(twins), abs(lead) >= 1, clock.is_sure, clock.span)
        # A proxy's listeners, and replicas, mostly stand side by side.
        if not hop.ordered and (one_clock or _are_replicas(one, other) or hop.is_shifted):
            return None
        if one_clock and sum(b.start < a.start - _BLUR for a, b in twins) > len(twins) / 5:
            return None
        return (hop, twins) if hop.is_direct or matcher.keep_step(twins) else None

    def _lead(self, front: Vantage, back: Vantage, twins: Twins) -> float:
        """How much speaks for this order. 1 is enough by itself."""
        outcomes = self._calls.outcomes
        ends = [(outcomes[a.outcome], outcomes[b.outcome]) for a, b in twins]
        # A hop's reset comes from the upstream in front of it and from the client behind it.
        made_between = sum(a.by == "upstream" and not a.routine and b.by == "client" for a, b in ends)
        # A rule's fault goes to the clients as the upstream's, and to the server as a cancel.
        injected = sum(
            bool(a.by == "upstream" and b.rule and not a.rule) or bool(a.rule and b.by == "client") for a, b in ends
        )
        # An answered call lasts longer in front, by the hop's work both ways. If the clocks agree, it lies around it.
        answered = self._matcher.answered(twins)
        nested = sum(a.duration > b.duration for a, b in answered) / max(1, len(answered))
        around = occasions(answered) >= 2 and all(a.start < b.start and b.end < a.end for a, b in answered)
        return (
            min(made_between + injected, 3)
            + 10 * _dials(front, back)
            + 2 * bool(front.server and not back.server)
            + (1.25 if around or (nested >= 0.9 and len(answered) >= 5) else nested / 4)
        )

    def _without_rivals(self, possible: dict[Hop, Twins]) -> list[Hop]:
        # A loopback address can stand for a different listener in each pod.
        direct = [hop for hop in possible if hop.is_direct]
        hops = [hop for hop in direct if sum(other.back.listen == hop.back.listen for other in direct) == 1]
        # A proxy that dials another has no other next stop.
        settled = {hop.front for hop in hops}
        rest = [hop for hop in possible if hop.front not in settled]
        for hop in rest:
            hop.support = self._exclusive(hop, possible[hop])
        for hop in sorted(rest, key=lambda hop: -hop.support):
            both_have_partners = any(h.front is hop.front for h in hops) and any(h.back is hop.back for h in hops)
            if hop.support >= (ENOUGH_SUPPORT if both_have_partners else 1):
                hops.append(hop)
            elif hop.ordered:
                self.confused |= {hop.front, hop.back}
        return hops

    def _exclusive(self, hop: Hop, twins: Twins) -> int:
        """How many calls can have gone no other way.

        One that has no rival at all counts by itself. One whose rivals merely fit worse counts only if most do, since
        a moment's delay on a busy machine makes the wrong call the nearest.
        """
        nearest = [pair for pair in twins if not self._has_rival(hop, *pair, 3 * misfit(*pair, hop.offset) + 0.01)]
        if len(nearest) > len(twins) / 2 and occasions(nearest) >= ENOUGH_SUPPORT:
            return occasions(nearest)
        return occasions([pair for pair in nearest if not self._has_rival(hop, *pair, _SAME_MOMENT)])

    def _has_rival(self, hop: Hop, front: SeenCall, back: SeenCall, within: float) -> bool:
        """Whether this call was also seen at a place that is not in one line with all the others."""
        line = [hop.front, hop.back]
        for call, twin in ((front, back), (back, front)):
            for vantage, offset in self._alike[self._vantages[call.vantage]].items():
                # What fits only by a wrong clock is no rival of what fits as it stands.
                if vantage in line or (abs(offset) > SLACK and not hop.is_shifted):
                    continue
                if (call, vantage.id) not in self._found:
                    self._found[call, vantage.id] = self._matcher.twin(call, vantage.id, offset)
                rival = self._found[call, vantage.id]
                if rival is None or misfit(call, rival, offset) > within:
                    continue
                if (
                    call.ok
                    and twin.ok
                    and rival.ok
                    and call.response_bytes == twin.response_bytes != rival.response_bytes
                ):
                    continue
                if not all(frozenset((vantage, other)) in self._in_line for other in line):
                    return True
                line.append(vantage)
        return False

    def _by_connections(self, taken: set[Vantage]) -> list[Hop]:
        """For a hop that answers calls itself, so that none is in both logs. No third listener may fit as well."""
        hops: list[Hop] = []
        for front, back in permutations([vantage for vantage in self._vantages if vantage not in taken][:30], 2):
            if front.witness is back.witness and not front.witness.is_capture:
                continue
            if self._has_hop_failures(front) and not self._has_hop_failures(back) and not _are_replicas(front, back):
                others = [vantage for vantage in self._vantages if vantage not in (front, back)]
                if not (_coincide(front, back) or (front.server and not back.server and not others)):
                    continue
                if any(_coincide(front, other) or _coincide(back, other) for other in others):
                    self.confused |= {front, back}
                else:
                    hops.append(Hop(front, back, 0.0, 0, False))
        return hops

    def _has_hop_failures(self, vantage: Vantage) -> bool:
        outcomes = (self._calls.outcomes[call.outcome] for call in self._matcher.failures[vantage.id])
        return any(outcome.by == "upstream" and outcome.how not in ("trailers", "cut") for outcome in outcomes)


def _dials(front: Vantage, back: Vantage) -> bool:
    """The front proxy dials the back one's very address."""
    return bool(back.listen) and front.upstream == back.listen


def _are_replicas(one: Vantage, other: Vantage) -> bool:
    """Set up alike, as the sidecars of one deployment are, or the same proxy read twice."""
    same_place = (one.listen, one.upstream) == (other.listen, other.upstream)
    return same_place and bool(one.listen or one.witness.name == other.witness.name)


def _coincide(one: Vantage, other: Vantage) -> bool:
    times = sorted(other.opened)
    return any(bisect_left(times, at - _SAME_MOMENT) < bisect_right(times, at + _SAME_MOMENT) for at in one.opened)


def align_clocks(hops: list[Hop]) -> None:
    """Set each witness's skew, so that a path's events are told by the clock of its first proxy."""
    backs = {hop.back.witness for hop in hops if hop.front.witness is not hop.back.witness}
    waiting = sorted(hops, key=lambda hop: hop.front.witness in backs)
    settled: set[Witness] = set()
    while waiting:
        hop = next((hop for hop in waiting if {hop.front.witness, hop.back.witness} & settled), waiting[0])
        waiting.remove(hop)
        front, back = hop.front.witness, hop.back.witness
        if back not in settled:
            back.skew = front.skew + hop.offset
        elif front not in settled:
            front.skew = back.skew - hop.offset
        settled |= {front, back}
