"""What keeps bytes waiting, whether a whole direction's or one stream's: pauses and rates."""

import math
from dataclasses import dataclass

from h2scope.rules.armed import ArmedRule

NEVER = math.inf
# How much of a second's allowance a throttle lets through at once.
_BURST = 0.05


@dataclass
class Pause:
    rule: ArmedRule
    until: float

    def holds(self, now: float) -> bool:
        """A pause with an end outlasts its rule's `for`. None outlasts the rule's removal."""
        return now < self.until and not self.rule.removed and not (self.until == NEVER and self.rule.over)


@dataclass
class Lasting:
    """A setting that holds while its rule does."""

    rule: ArmedRule

    @property
    def in_force(self) -> bool:
        return not self.rule.over


@dataclass
class Pace(Lasting):
    rate: int
    # When the bytes let through so far have been paid for.
    paid_at: float

    def allowance(self, wanted: int, now: float) -> int:
        """How many of `wanted` bytes may go now: none, or a whole burst."""
        burst = self._burst(wanted)
        self.paid_at = max(self.paid_at, now - 2 * max(_BURST, 1 / self.rate))
        return burst if now >= self.ready_at(wanted) else 0

    def ready_at(self, wanted: int) -> float:
        return self.paid_at + self._burst(wanted) / self.rate

    def spend(self, count: int) -> None:
        self.paid_at += count / self.rate

    def _burst(self, wanted: int) -> int:
        return min(wanted, max(1, int(self.rate * _BURST)))


@dataclass
class Pieces(Lasting):
    size: int
    padding: int = 0


class Holds:
    def __init__(self) -> None:
        self.pauses: list[Pause] = []
        self.throttle: Pace | None = None
        self.pieces: Pieces | None = None

    def refresh(self, now: float) -> None:
        """Drop whatever has run out."""
        if self.pauses:
            self.pauses = [pause for pause in self.pauses if pause.holds(now)]
        if self.throttle and not self.throttle.in_force:
            self.throttle = None
        if self.pieces and not self.pieces.in_force:
            self.pieces = None

    def pause(self, rule: ArmedRule, until: float) -> None:
        longest = max([until, *(pause.until for pause in self.pauses if pause.rule is rule)])
        self.pauses = [*(pause for pause in self.pauses if pause.rule is not rule), Pause(rule, longest)]

    def slow(self, rule: ArmedRule, rate: int, now: float) -> None:
        if self.throttle is None or self.throttle.rule is not rule:
            self.throttle = Pace(rule, rate, now)

    def paused_until(self) -> float:
        return max(pause.until for pause in self.pauses)

    def any(self) -> bool:
        return bool(self.pauses or self.throttle or self.pieces)
