"""Finds a call again at another vantage. Unless an id settles it, a twin is a call that looks alike."""

from collections import defaultdict
from statistics import median

from h2scope.explain.calls import SeenCall
from h2scope.explain.digest import Digest
from h2scope.explain.ids import SLACK, IdMatcher, share_an_id
from h2scope.explain.witnesses import Vantage

_START_SLACK = 0.12
_DECOY_SHIFTS = (0.37, -0.61, 0.83)
_FAILED_ANCHORS = 48
# Clocks tick at slightly different rates, and a time is taken once for a batch of reads.
_DRIFT, _BLUR = 0.0005, 0.001
# A hop can end a call in front a moment before it ends it behind.
_NESTING = 0.02

Twins = list[tuple[SeenCall, SeenCall]]


class TwinFinder:
    """Needs the calls to be indexed. `offset` is always how far the second vantage's clock is ahead."""

    def __init__(self, digest: Digest) -> None:
        self.calls = digest.calls
        self.ids = IdMatcher(digest.calls)
        self.failures: dict[int, list[SeenCall]] = defaultdict(list)
        for group in digest.failures.values():
            self.failures[group.vantage.id] += spread(group.calls.items, _FAILED_ANCHORS)
        self._others = digest.other_calls

    def anchors(self, vantage: Vantage, most: int) -> list[SeenCall]:
        """The calls that are looked for elsewhere. Failures get up to half of the room."""
        failed = spread(self.failures[vantage.id], min(_FAILED_ANCHORS, most // 2))
        chosen = failed + spread(self._others[vantage.id].items, most - len(failed))
        return [call for call in chosen if not self.calls.is_late(call)]

    def twins(self, one: Vantage, other: Vantage, offset: float, most: int) -> Twins:
        return sorted(
            {(call, twin) for call in self.anchors(one, most) if (twin := self.twin(call, other.id, offset))}
            | {(twin, call) for call in self.anchors(other, most) if (twin := self.twin(call, one.id, -offset))}
        )

    def twin(self, call: SeenCall, vantage: int, offset: float) -> SeenCall | None:
        for twin in self.ids.namesakes(call):
            # However long the hop held it back, the two were under way together.
            if twin.vantage == vantage and _apart(call, twin, offset) <= _START_SLACK:
                return twin
        near = self.ids.near(call, vantage, offset, _START_SLACK)
        alike = (twin for twin in near if twin.request_bytes == call.request_bytes and length_gap(call, twin) <= SLACK)
        return min(
            (twin for twin in alike if not self.ids.differ(call, twin)),
            key=lambda twin: (twin.ok != call.ok, misfit(call, twin, offset)),
            default=None,
        )

    def stands_out(self, call: SeenCall, twin: SeenCall) -> bool:
        """In heavy, even traffic every call has a twin at any offset, and so shows nothing."""
        if (not call.ok and not twin.ok) or twin in self.ids.namesakes(call):
            return True
        decoys = (self.twin(call, twin.vantage, twin.start - call.start + away) for away in _DECOY_SHIFTS)
        return sum(decoy is not None for decoy in decoys) <= 1

    def answered(self, twins: Twins) -> Twins:
        """Those that both sides saw the upstream end, in order of time."""
        outcomes = self.calls.outcomes
        both = [(a, b) for a, b in twins if outcomes[a.outcome].by == outcomes[b.outcome].by == "upstream"]
        return sorted(both, key=lambda pair: pair[0].start)

    def keep_step(self, twins: Twins) -> bool:
        """An answered call lies within its twin in front, which leaves the offset a narrow range.

        The ranges of true twins overlap. Those of calls that merely look alike, such as two runs of a script, do not.
        """
        ranges = [(a.start, *sorted((b.start - a.start, b.end - a.end))) for a, b in self.answered(twins)]
        if len(ranges) < 4:
            return True
        overlaps = [
            max(low, next_low) - min(high, next_high) <= _BLUR + _DRIFT * (later - at)
            for index, (at, low, high) in enumerate(ranges)
            for later, next_low, next_high in ranges[index + 1 : index + 5]
        ]
        return sum(overlaps) >= 0.7 * len(overlaps)


def spread(calls: list[SeenCall], most: int) -> list[SeenCall]:
    return calls if len(calls) <= most else [calls[index * len(calls) // most] for index in range(most)]


def length_gap(one: SeenCall, other: SeenCall) -> float:
    return abs(one.duration - other.duration)


def shift(one: SeenCall, other: SeenCall) -> float:
    """The offset that these two suggest."""
    return (other.start + other.end - one.start - one.end) / 2


def offset_of(twins: Twins) -> float:
    """The offset that they suggest together."""
    if all(share_an_id(a, b) and _is_nested(a, b) for a, b in twins):
        # The hop's delay explains as much as a wrong clock would.
        return 0.0
    alike = [shift(a, b) for a, b in twins if length_gap(a, b) <= SLACK]
    return median(alike or [b.start - a.start for a, b in twins])


def _is_nested(one: SeenCall, other: SeenCall) -> bool:
    inner, outer = sorted((one, other), key=lambda call: call.duration)
    return outer.start - _NESTING <= inner.start and inner.end <= outer.end + _NESTING


def _apart(one: SeenCall, other: SeenCall, offset: float) -> float:
    """The seconds from the end of the earlier to the start of the later."""
    return max(other.start - offset - one.end, one.start + offset - other.end)


def misfit(one: SeenCall, other: SeenCall, offset: float) -> float:
    """By how many seconds their starts or their ends are apart."""
    return max(abs(other.start - one.start - offset), abs(other.end - one.end - offset))


def occasions(twins: Twins) -> int:
    """A burst of equal calls is one coincidence, not many."""
    return len({(round(a.start, 1), a.method, a.request_bytes) for a, _ in twins})
