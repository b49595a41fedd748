"""A rule in force: when it is live, and its counters."""

import math
import random
from dataclasses import dataclass

from h2scope.rules.matching import Matcher
from h2scope.rules.model import RuleSpec
from h2scope.wire.shapes import Shapes


@dataclass
class Counter:
    seen: int = 0
    fired: int = 0


class ArmedRule:
    def __init__(
        self, rule: RuleSpec, shapes: Shapes, source: str, seed: int | None, now: float, lifetime: float = math.inf
    ) -> None:
        self.rule = rule
        self.name = rule.name
        self.source = source
        self.seed = seed
        self.moment = rule.at.name
        self.needs = rule.needs
        self.matcher = Matcher(rule, shapes)
        # Seeded by name too, so that adding a rule does not change what the others do.
        self.random = random.Random(None if seed is None else f"{seed}:{rule.name}")
        self.live_from = math.inf
        self.live_until = now + lifetime
        self.matched = 0
        self.fired = 0
        self.counter = Counter()
        # The book sets `over` when the rule expires or is removed.
        self.over = False
        self.removed = False
        # The listeners on which it met a connection that it could not read.
        self.blind_on: dict[str, str] = {}
        self.doubts: list[str] = []
        if rule.after is None or not (rule.after.rule or rule.after.traffic):
            self.start_clock(now)

    def start_clock(self, now: float) -> None:
        """What its `after` counts from has happened."""
        self.live_from = now + (self.rule.after.seconds if self.rule.after else 0)
        if self.rule.for_ is not None:
            self.live_until = self.live_from + self.rule.for_

    @property
    def note(self) -> str | None:
        """Why it may never fire."""
        return ". It ".join([*self.doubts, *self.blind_on.values()]) or None

    def is_live(self, now: float) -> bool:
        return self.live_from <= now < self.live_until and not self.removed

    def exhausted(self) -> bool:
        return self.rule.per == "rule" and self.rule.times is not None and self.counter.fired >= self.rule.times

    def decide(self, counter: Counter) -> bool:
        """Count one match. True if the rule fires on it."""
        rule = self.rule
        self.matched += 1
        counter.seen += 1
        if counter.seen <= rule.skip or (counter.seen - rule.skip) % rule.every:
            return False
        if rule.probability < 1 and self.random.random() >= rule.probability:
            return False
        if rule.times is not None and counter.fired >= rule.times:
            return False
        counter.fired += 1
        self.fired += 1
        return True
