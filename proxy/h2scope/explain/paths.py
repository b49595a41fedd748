"""Which vantages lie on one path, and which of two is nearer the clients.

Two vantages that saw the same calls may be a path, or may be parts of parallel routes that carry the same traffic. They
are paired only if some of those calls can have gone no other way: wherever else such a call was seen, that place must
lie on the same path.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from itertools import combinations, permutations, product

from h2scope.explain.calls import SeenCall
from h2scope.explain.clocks import Clock, Pair, Suggestions, compare_clocks, suggestions
from h2scope.explain.digest import Digest
from h2scope.explain.ids import SLACK, share_an_id
from h2scope.explain.twins import TwinFinder, Twins, misfit, occasions, offset_of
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
_SHORTEST_RANDOM_ID = 16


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
    # Both saw a call whose id no other has.
    shares_ids: bool = False

    @property
    def is_direct(self) -> bool:
        return dials(self.front, self.back)

    @property
    def is_sidecar(self) -> bool:
        return flank_a_sidecar(self.front, self.back)

    @property
    def name(self) -> str:
        if self.is_sidecar:
            return f"sidecar in front of {self.back.upstream or self.back.label}"
        return f"hop between {self.front.label} and {self.back.label}"

    @property
    def is_shifted(self) -> bool:
        """It is a path only if one of the clocks is wrong."""
        return abs(self.offset) > SLACK

    @property
    def rests_on_a_wrong_clock(self) -> bool:
        return self.is_shifted and not self.shares_ids

    @property
    def server(self) -> str | None:
        """How the hop names itself in responses, if it does."""
        return self.front.server if self.front.server != self.back.server else None

    @property
    def doubt(self) -> str | None:
        """Why the two may not be a path at all."""
        if self.is_sidecar:
            return None
        if self.support == 0:
            return "no other call ties the two logs together"
        if self.is_direct:
            return None
        if self.rests_on_a_wrong_clock and not self.is_timed:
            return "the calls match only if one clock is wrong, and too few of them agree on by how much"
        if self.rests_on_a_wrong_clock and self.span < _ONE_BURST:
            return "the calls match only if one clock is wrong, and that rests on one burst of calls"
        return None if self.ordered else "nothing shows that one of these proxies is in front of the other"


@dataclass
class Layout:
    """How the vantages lie to each other."""

    hops: list[Hop] = field(default_factory=list)
    confused: set[Vantage] = field(default_factory=set)
    untried_pairs: int = 0

    def carried_to(self, digest: Digest) -> "Layout":
        """For another digest of the very same events, whose clocks it aligns."""
        own = digest.witnesses.vantages
        hops = [replace(hop, front=own[hop.front.id], back=own[hop.back.id]) for hop in self.hops]
        if hops:
            digest.calls.index()
        align_clocks(hops)
        return Layout(hops, {own[vantage.id] for vantage in self.confused}, self.untried_pairs)


def layout_of(digest: Digest) -> Layout:
    """It also aligns the clocks."""
    if len(digest.witnesses.vantages) < 2:
        return Layout()
    digest.calls.index()
    finder = PathFinder(digest)
    hops = finder.hops()
    align_clocks(hops)
    return Layout(hops, finder.confused, finder.untried_pairs)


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
        hops += self._sidecars(hops)
        placed = {vantage for hop in hops for vantage in (hop.front, hop.back)}
        self.confused -= placed
        hops += self._by_connections(placed | self.confused)
        links = {(hop.front, hop.back) for hop in hops}
        # Of three in a row, the first and the last also see the same calls.
        return [hop for hop in hops if not any((hop.front, to) in links and (to, hop.back) in links for _, to in links)]

    def _sidecars(self, known: list[Hop]) -> list[Hop]:
        """Their addresses show these, even if no call does, as when only a watch was open."""
        paired = {(hop.front, hop.back) for hop in known}
        sides = [vantage for vantage in self._vantages if vantage.is_redirected or vantage.is_behind_a_sidecar]
        pairs = [pair for one in sides for other in self._vantages for pair in ((one, other), (other, one))]
        return [
            Hop(*pair, 0.0, 0, True) for pair in dict.fromkeys(pairs) if flank_a_sidecar(*pair) and pair not in paired
        ]

    def _possible_hops(self) -> dict[Hop, Twins]:
        def rank(item: tuple[tuple[Witness, Witness], Suggestions]) -> tuple[bool, int]:
            return all(are_replicas(*pair) for pair in item[1].pairs), -item[1].pairs.total()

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
        offset = 0.0 if one_clock else offset_of(twins)
        turned = [(b, a) for a, b in twins]
        lead = self._lead(one, other, twins) - self._lead(other, one, turned)
        if lead < 0:
            one, other, offset, twins = other, one, -offset, turned
        hop = Hop(one, other, offset, occasions(twins), abs(lead) >= 1, clock.is_sure, clock.span)
        hop.shares_ids = any(_has_a_random_id(a) and b in matcher.ids.namesakes(a) for a, b in twins)
        # A proxy's listeners, and replicas, mostly stand side by side.
        if not hop.ordered and (one_clock or are_replicas(one, other) or hop.rests_on_a_wrong_clock):
            return None
        if one_clock and sum(b.start < a.start - _BLUR for a, b in twins) > len(twins) / 5:
            return None
        return (hop, twins) if hop.is_direct or hop.is_sidecar or matcher.keep_step(twins) else None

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
            + 10 * (dials(front, back) or flank_a_sidecar(front, back))
            + 2 * (front.is_redirected and not back.is_redirected and front.witness is back.witness)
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
                if rival is None or not _is_as_likely(call, twin, rival, misfit(call, rival, offset) <= within):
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
            if self._has_hop_failures(front) and not self._has_hop_failures(back) and not are_replicas(front, back):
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


def _is_as_likely(call: SeenCall, twin: SeenCall, rival: SeenCall, is_near: bool) -> bool:
    if share_an_id(call, twin) != share_an_id(call, rival):
        return share_an_id(call, rival)
    all_ok = call.ok and twin.ok and rival.ok
    return is_near and not (all_ok and call.response_bytes == twin.response_bytes != rival.response_bytes)


def _has_a_random_id(call: SeenCall) -> bool:
    """A script that numbers its requests gives the same ids in each run."""
    return bool(call.trace_id) or len(call.request_id) >= _SHORTEST_RANDOM_ID


def dials(front: Vantage, back: Vantage) -> bool:
    """The front proxy dials the back one's very address."""
    return bool(back.listen) and front.upstream == back.listen


def flank_a_sidecar(front: Vantage, back: Vantage) -> bool:
    """One capture has a server's calls on their way into a sidecar, and on their way out."""
    if front.witness is not back.witness or not front.upstream or front.upstream != back.upstream:
        return False
    is_outbound = front.is_redirected and back.listener == back.upstream
    return is_outbound or (back.is_behind_a_sidecar and front is not back)


def are_replicas(one: Vantage, other: Vantage) -> bool:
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
