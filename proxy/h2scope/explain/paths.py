"""Which vantages lie on one path, which of two is nearer the clients, and how their clocks differ.

Calls carry no id that survives a hop. So calls of one method, size and length suggest offsets between two clocks, and
the offset under which most calls coincide wins. A call counts only if it has no such twin at other offsets too: in
heavy, even traffic every call has a twin anywhere.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import permutations
from statistics import median

from h2scope.explain.calls import SeenCall
from h2scope.explain.digest import Digest
from h2scope.explain.witnesses import Vantage, Witness

MOST_PAIRS = 100
# Seconds by which the two sightings of one call can differ, the hop's own work included.
SLACK = 0.25
_START_SLACK = 0.12
_DECOY_SHIFTS = (0.37, -0.61, 0.83)
_FAILED_ANCHORS = 48
_MOST_ANCHORS = 5000
_OFFSETS_TRIED = 4
_LEAST_SHARED = 0.3
_SAME_MOMENT = 1.0

_Twins = list[tuple[SeenCall, SeenCall]]


@dataclass(eq=False)
class Hop:
    """Whatever lies between two vantages."""

    front: Vantage
    back: Vantage
    # How far the back's clock is ahead of the front's.
    offset: float
    # The calls that both saw, counting a burst of equal ones once. With none, only their connections coincide.
    support: int
    # Something besides timing shows which is in front.
    ordered: bool

    @property
    def is_direct(self) -> bool:
        """The front proxy dials the back one's very address."""
        return bool(self.back.listen) and self.front.upstream == self.back.listen

    @property
    def server(self) -> str | None:
        """How the hop names itself in responses, if it does."""
        return self.front.server if self.front.server != self.back.server else None


class PathFinder:
    def __init__(self, digest: Digest) -> None:
        self.untried_pairs = 0
        self._calls = digest.calls
        self._vantages = digest.witnesses.vantages
        self._failures: dict[int, list[SeenCall]] = defaultdict(list)
        for group in digest.failures.values():
            self._failures[group.vantage.id] += spread(group.calls.items, _FAILED_ANCHORS)
        self._anchors = {
            vantage.id: spread(self._failures[vantage.id], _FAILED_ANCHORS) + digest.other_calls[vantage.id].items
            for vantage in self._vantages
        }

    def hops(self) -> list[Hop]:
        """Needs the calls to be indexed."""
        votes = self._suggested_offsets()
        pairs = sorted(votes, key=lambda pair: (_are_replicas(*pair), -votes[pair].total()))
        self.untried_pairs = sum(not _are_replicas(*pair) for pair in pairs[MOST_PAIRS:])
        hops = [hop for pair in pairs[:MOST_PAIRS] if (hop := self._by_calls(*pair, votes[pair]))]
        hops += self._by_connections({vantage for hop in hops for vantage in (hop.front, hop.back)})
        links = {(hop.front, hop.back) for hop in hops}
        # Of three in a row, the first and the last also see the same calls.
        return [hop for hop in hops if not any((hop.front, to) in links and (to, hop.back) in links for _, to in links)]

    def _suggested_offsets(self) -> dict[tuple[Vantage, Vantage], Counter[float]]:
        votes: dict[tuple[Vantage, Vantage], Counter[float]] = defaultdict(Counter)
        for vantage in self._vantages:
            for anchor in spread(self._anchors[vantage.id], _MOST_ANCHORS // len(self._vantages)):
                alike = self._calls.alike(anchor, SLACK)
                for twin in alike:
                    first, second = sorted((anchor, twin))
                    pair = (self._vantages[first.vantage], self._vantages[second.vantage])
                    closeness = 1000 / len(alike) / (1 + _length_gap(anchor, twin) / 0.01)
                    votes[pair][round((second.start - first.start) * 20) / 20] += 1 + round(closeness)
        return votes

    def _by_calls(self, one: Vantage, other: Vantage, votes: Counter[float]) -> Hop | None:
        one_clock = one.witness is other.witness
        offsets = [0.0] + ([] if one_clock else [offset for offset, _ in votes.most_common(_OFFSETS_TRIED)])
        found = {offset: self._twins(one, other, offset) for offset in offsets}
        # Failures that recur at a steady interval fit many offsets. Clocks are usually right, so that one is favoured.
        best = max(found, key=lambda offset: _fit(found[offset]) * (1.1 if offset == 0 else 1))
        anchors = {*self._anchors[one.id], *self._anchors[other.id]}
        shared = max(
            sum(call in anchors for call in {twins[side] for twins in found[best]}) / len(self._anchors[vantage.id])
            for side, vantage in enumerate((one, other))
            if self._anchors[vantage.id]
        )
        twins = [pair for pair in found[best] if self._stands_out(*pair)]
        if not twins or (shared < _LEAST_SHARED and len(twins) < 10 and all(a.ok for a, _ in twins)):
            return None
        offset = 0.0 if one_clock else median((b.start + b.end - a.start - a.end) / 2 for a, b in twins)
        support = len({(round(a.start, 1), a.method, a.request_bytes) for a, _ in twins})
        lead = self._lead(one, other, twins) - self._lead(other, one, [(b, a) for a, b in twins])
        # A proxy's listeners, and replicas, mostly stand side by side.
        if abs(lead) < 1 and (one_clock or _are_replicas(one, other)):
            return None
        if lead >= 0:
            return Hop(one, other, offset, support, lead >= 1)
        return Hop(other, one, -offset, support, lead <= -1)

    def _twins(self, one: Vantage, other: Vantage, offset: float) -> _Twins:
        twins = {(call, self._twin(call, other.id, offset)) for call in self._anchors[one.id]}
        return sorted(
            {(call, twin) for call, twin in twins if twin}
            | {(twin, call) for call in self._anchors[other.id] if (twin := self._twin(call, one.id, -offset))}
        )

    def _twin(self, call: SeenCall, vantage: int, offset: float) -> SeenCall | None:
        near = self._calls.starting_near(vantage, call.method, call.start + offset, _START_SLACK)
        return min(
            (twin for twin in near if twin.request_bytes == call.request_bytes and _length_gap(call, twin) <= SLACK),
            key=lambda twin: (twin.ok != call.ok, abs(twin.start - offset - call.start) + _length_gap(call, twin)),
            default=None,
        )

    def _stands_out(self, call: SeenCall, twin: SeenCall) -> bool:
        if not call.ok and not twin.ok:
            return True
        decoys = (self._twin(call, twin.vantage, twin.start - call.start + shift) for shift in _DECOY_SHIFTS)
        return sum(decoy is not None for decoy in decoys) <= 1

    def _lead(self, front: Vantage, back: Vantage, twins: _Twins) -> float:
        """How much speaks for this order. 1 is enough by itself."""
        outcomes = self._calls.outcomes
        ends = [(outcomes[a.outcome], outcomes[b.outcome]) for a, b in twins]
        # A hop's reset comes from the upstream in front of it and from the client behind it.
        made_between = sum(a.by == "upstream" and not a.routine and b.by == "client" for a, b in ends)
        # A rule's fault goes to the clients as the upstream's, and to the server as a cancel.
        injected = sum(
            bool(a.by == "upstream" and b.rule and not a.rule) or bool(a.rule and b.by == "client") for a, b in ends
        )
        # An answered call lasts longer in front, by the hop's work both ways.
        answered = [pair for pair, (a, b) in zip(twins, ends, strict=True) if a.by == b.by == "upstream"]
        nested = sum(a.duration > b.duration for a, b in answered) / max(1, len(answered))
        return (
            min(made_between + injected, 3)
            + 10 * (bool(back.listen) and front.upstream == back.listen)
            + 2 * bool(front.server and not back.server)
            + (1 if nested >= 0.9 and len(answered) >= 5 else nested / 4)
        )

    def _by_connections(self, placed: set[Vantage]) -> list[Hop]:
        """For a hop that answers calls itself, so that none is in both logs."""
        hops: list[Hop] = []
        for front, back in permutations([vantage for vantage in self._vantages if vantage not in placed][:30], 2):
            if front.witness is back.witness and not front.witness.is_capture:
                continue
            if self._has_hop_failures(front) and not self._has_hop_failures(back) and not _are_replicas(front, back):
                named = bool(front.server and not back.server)
                if _coincide(front, back) or (named and len(self._vantages) == 2):
                    hops.append(Hop(front, back, 0.0, 0, False))
        return hops

    def _has_hop_failures(self, vantage: Vantage) -> bool:
        outcomes = (self._calls.outcomes[call.outcome] for call in self._failures[vantage.id])
        return any(outcome.by == "upstream" and outcome.how not in ("trailers", "cut") for outcome in outcomes)


def spread(calls: list[SeenCall], most: int) -> list[SeenCall]:
    return calls if len(calls) <= most else [calls[index * len(calls) // most] for index in range(most)]


def _are_replicas(one: Vantage, other: Vantage) -> bool:
    """Set up alike, as the sidecars of one deployment are, or the same proxy read twice."""
    same_place = (one.listen, one.upstream) == (other.listen, other.upstream)
    return same_place and bool(one.listen or one.witness.name == other.witness.name)


def _coincide(one: Vantage, other: Vantage) -> bool:
    times = sorted(other.opened)
    return any(bisect_left(times, at - _SAME_MOMENT) < bisect_right(times, at + _SAME_MOMENT) for at in one.opened)


def _length_gap(one: SeenCall, other: SeenCall) -> float:
    return abs(one.duration - other.duration)


def _fit(twins: _Twins) -> float:
    """Many twins, of equal lengths, that agree on the offset. Failed calls are rarer, and so say more."""
    if not twins:
        return 0.0
    offset = median(b.start - a.start for a, b in twins)
    return sum(
        (1 if a.ok or b.ok else 4) / (1 + (abs(b.start - a.start - offset) + _length_gap(a, b)) / 0.02)
        for a, b in twins
    )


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
