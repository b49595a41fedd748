"""One thing to try: a few blows, as rules and in words; and the smaller things that could take its place."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from h2scope.explore.profile import short_name
from h2scope.state.units import format_duration

# While they are tried. In its rule file, a rule is named after its bug.
RULE_NAME = "explore"
# A call is silenced only if its own deadline will end it this soon.
LONGEST_DEADLINE = 10.0
_SHORTEST_REFUSAL = 0.6


@dataclass(frozen=True)
class Harm:
    # A sentence about `{it}`.
    words: str
    do: Any = field(compare=False)
    # How much it breaks: 1 for a call, 2 for a connection.
    reach: int = 1


RESET = Harm("reset {it}", "rst_stream")
CLEAN_END = Harm("end {it} with the status OK", {"status": "OK"})
UNAVAILABLE = Harm("fail {it} with UNAVAILABLE", {"status": "UNAVAILABLE"})
HTTP_503 = Harm("answer {it} with HTTP 503", {"http": 503})
STALL = Harm("silence {it}", "stall")
CUT = Harm("reset the connection of {it}", {"close": "reset"}, reach=2)
DRAIN = Harm(
    "drain the connection of {it} with GOAWAY", {"goaway": {"graceful": True, "close_after": "500ms"}}, reach=2
)
BLACK_HOLE = Harm("silence the connection of {it}", "blackhole", reach=2)


@dataclass(frozen=True)
class Blow:
    """One rule. Its moment hangs on the traffic and never on the clock, so that a slow start does not move it."""

    harm: Harm
    # Empty for any call, or for a connection.
    method: str
    at: str
    age: float = 0.0
    skip: int = 0
    times: int = 1
    # With this it fires on everything for so many seconds, and `times` does not apply.
    lasts: float = 0.0
    fields: Mapping[str, object] = field(default_factory=dict, compare=False)

    def rule(self) -> dict[str, Any]:
        match: dict[str, Any] = {"method": glob.escape(self.method)} if self.method else {}
        match |= {"fields": dict(self.fields)} if self.fields else {}
        rule: dict[str, Any] = {"match": match} if match else {}
        rule["at"] = {self.at: format_duration(self.age)} if self.age else self.at
        rule |= {"skip": self.skip} if self.skip else {}
        rule |= {"for": format_duration(self.lasts)} if self.lasts else {"times": self.times}
        return rule | {"do": self.harm.do}

    def words(self, follows: bool) -> str:
        name, which = short_name(self.method), "the next" if follows else f"the {_ordinal(self.skip + 1)}"
        call, age = f"{name} call".lstrip(), format_duration(self.age)
        if self.at.startswith("connect"):
            harm = self.harm.words.replace("the connection of ", "")
            it = "every new connection" if self.lasts else f"{which} connection"
        else:
            harm, it = self.harm.words, f"every {call}" if self.lasts else f"{which} {call}"
        if self.at == "response_message":
            it, when = name, f" at {which.replace('the', 'its')} {'event' if self.fields else 'message'}"
        else:
            when = f" when it is {age} old" if self.age else " in place of its answer" * (self.at == "response")
        again = ", and again at the next one" * (self.times - 1)
        return harm.format(it=it) + when + (f" for {format_duration(self.lasts)}" if self.lasts else again)


@dataclass(frozen=True)
class Experiment:
    """Each blow waits for the one before it."""

    blows: tuple[Blow, ...]
    # Stays the same while its numbers follow what is learnt of the command.
    name: str = field(default="", compare=False)
    # The method that it aims at, and when its first blow should land.
    method: str = field(default="", compare=False)
    due: float = field(default=0.0, compare=False)
    # Its place in the plan.
    rank: int = field(default=0, compare=False)

    @property
    def words(self) -> str:
        return ", then ".join(blow.words(index > 0) for index, blow in enumerate(self.blows))

    @property
    def refusal(self) -> float:
        return sum(blow.lasts for blow in self.blows)

    @property
    def firings(self) -> int:
        return sum(blow.times for blow in self.blows)

    @property
    def reach(self) -> int:
        return max(blow.harm.reach for blow in self.blows)

    @property
    def size(self) -> tuple[float, ...]:
        skips = any(blow.skip for blow in self.blows)
        return bool(self.refusal), self.firings, len(self.blows), self.reach, self.refusal, skips, self.rank

    def has(self, harm: Harm) -> bool:
        return any(blow.harm == harm for blow in self.blows)

    def rules(self, name: str) -> list[dict[str, Any]]:
        names = [f"{name}-{number}" for number in range(1, len(self.blows) + 1)] if self.blows[1:] else [name]
        return [
            {"name": names[index], **({"after": {"rule": names[index - 1]}} if index else {}), **blow.rule()}
            for index, blow in enumerate(self.blows)
        ]

    def smaller(self) -> Iterator["Experiment"]:
        """Each has one blow fewer, or one argument that is smaller."""
        if len(self.blows) > 1:
            yield replace(self, blows=self.blows[:-1])
        for index, blow in enumerate(self.blows):
            for other in _milder(blow):
                yield replace(self, blows=(*self.blows[:index], other, *self.blows[index + 1 :]))


def _milder(blow: Blow) -> Iterator[Blow]:
    if blow.times > 1:
        yield replace(blow, times=blow.times - 1)
    if blow.lasts / 2 >= _SHORTEST_REFUSAL:
        yield replace(blow, lasts=blow.lasts / 2)
    if blow.lasts:
        yield replace(blow, lasts=0.0)
    if blow.harm == CUT and blow.method:
        yield replace(blow, harm=RESET)
    if blow.skip:
        yield replace(blow, skip=0)


def _ordinal(number: int) -> str:
    if number <= 3:
        return ("first", "second", "third")[number - 1]
    return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
