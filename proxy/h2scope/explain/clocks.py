"""How the clocks of two witnesses differ. A witness has one clock, so all of its listeners must agree on the answer.

Calls of one method, size and length suggest offsets, and the offset under which most calls coincide wins.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from h2scope.explain.calls import SeenCall
from h2scope.explain.ids import SLACK
from h2scope.explain.twins import TwinFinder, length_gap, misfit, occasions, offset_of, shift
from h2scope.explain.witnesses import Vantage, Witness

_MOST_ANCHORS = 5000
_ANCHORS_A_TRIAL = 448
_OFFSETS_TRIED = 5
_STEPS_A_SECOND = 50
# Clocks are usually right, so that offset is favoured. Any other must beat a rival by a margin.
_BONUS, _MARGIN, _TIE = 1.1, 1.25, 0.97
_SAME_OFFSET = 0.015

Pair = tuple[Vantage, Vantage]


@dataclass
class Suggestions:
    """What the calls of two witnesses, or of one, have in common at any offset."""

    offsets: Counter[float] = field(default_factory=Counter)
    # Each has the vantage of the first witness first.
    pairs: Counter[Pair] = field(default_factory=Counter)


class Clock(NamedTuple):
    offset: float
    # Several calls agree on it, and on no other.
    is_sure: bool = True
    # Another offset fits about as well, and would pair other listeners.
    is_contested: bool = False
    # The seconds between the first and the last call that agree on it.
    span: float = 0.0


class _Trial(NamedTuple):
    offset: float
    # How well the calls fit, by the vantages that they were found at.
    fits: dict[Pair, float]
    occasions: int
    span: float

    @property
    def fit(self) -> float:
        return sum(self.fits.values())


def suggestions(matcher: TwinFinder, vantages: list[Vantage]) -> dict[tuple[Witness, Witness], Suggestions]:
    found: dict[tuple[Witness, Witness], Suggestions] = defaultdict(Suggestions)
    for vantage in vantages:
        for anchor in matcher.anchors(vantage, _MOST_ANCHORS // len(vantages)):
            alike = [twin for twin in matcher.calls.alike(anchor, SLACK) if not matcher.ids.differ(anchor, twin)]
            namesakes = set(matcher.ids.namesakes(anchor))
            for twin in dict.fromkeys([*alike, *sorted(namesakes)]):
                first, second = sorted((anchor, twin), key=lambda call: (vantages[call.vantage].witness.id, call))
                one, other = vantages[first.vantage], vantages[second.vantage]
                votes = 1 + round(
                    1000 / (1 if twin in namesakes else len(alike) * (1 + length_gap(anchor, twin) / 0.01))
                )
                suggested = found[one.witness, other.witness]
                suggested.offsets[_step(shift(first, second))] += votes
                suggested.pairs[one, other] += votes
    return found


def compare_clocks(matcher: TwinFinder, pairs: list[Pair], suggested: Counter[float]) -> Clock:
    """`pairs` are vantages of the same two witnesses."""
    # Among many equal calls the true twin is seldom the most alike, but both logs may begin with the same call.
    firsts = [
        [min(matcher.anchors(own, 16), key=lambda call: call.start, default=None) for own in pair] for pair in pairs
    ]
    at_first = Counter(_step(shift(a, b)) for a, b in firsts if a and b and a.method == b.method)
    best_liked = suggested.most_common(_OFFSETS_TRIED) + at_first.most_common(1)
    offsets = dict.fromkeys([0.0, *(offset for offset, _ in best_liked)])
    trials = [_trial(matcher, pairs, offset) for offset in offsets]
    best = max(trials, key=lambda trial: trial.fit * (_BONUS if trial is trials[0] else 1))
    others = [trial for trial in trials if trial.fit and abs(trial.offset - best.offset) > _SAME_OFFSET]
    as_they_stand = abs(best.offset) <= _SAME_OFFSET
    contested = any(
        other.fit * (_TIE if as_they_stand else _MARGIN) > best.fit
        and sum(fit for pair, fit in other.fits.items() if pair not in best.fits) > other.fit / 2
        for other in others
    )
    tied = any(other.fit >= best.fit * _TIE and abs(other.offset - best.offset) > SLACK for other in others)
    return Clock(best.offset, best.occasions > 1 and not tied, contested, best.span)


def _step(offset: float) -> float:
    return round(offset * _STEPS_A_SECOND) / _STEPS_A_SECOND


def _trial(matcher: TwinFinder, pairs: list[Pair], offset: float) -> _Trial:
    """Each call counts once, however many listeners have one like it. Failed calls are rarer, and so say more."""
    most = max(6, _ANCHORS_A_TRIAL // len(pairs))
    found = [(a, b, pair) for pair in pairs for a, b in matcher.twins(*pair, offset, most)]
    taken: set[SeenCall] = set()
    kept = []
    for a, b, pair in sorted(found, key=lambda twins: misfit(twins[0], twins[1], offset)):
        if a not in taken and b not in taken:
            taken |= {a, b}
            if matcher.stands_out(a, b):
                kept.append((a, b, pair))
    offset = offset_of([(a, b) for a, b, _ in kept]) if kept else offset
    fits: dict[Pair, float] = defaultdict(float)
    for a, b, pair in kept:
        fits[pair] += (1 if a.ok or b.ok else 4) / (1 + abs(shift(a, b) - offset) / 0.004 + length_gap(a, b) / 0.02)
    starts = [a.start for a, _, _ in kept] or [0.0]
    return _Trial(offset, fits, occasions([(a, b) for a, b, _ in kept]), max(starts) - min(starts))
