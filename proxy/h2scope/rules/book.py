"""All the rules of one proxy: those from files first, then those from the API."""

import math
from collections.abc import Collection, Iterable
from typing import Any, Literal

from h2scope.events import Rules
from h2scope.rules.armed import ArmedRule
from h2scope.rules.doubts import find_doubts
from h2scope.rules.faults.base import TIMED_MOMENTS
from h2scope.rules.model import RuleFile, RuleSpec
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.units import format_duration
from h2scope.wire.shapes import Shapes

API = "api"
API_LIFETIME = 600.0
MOST_RULES = 1000


class RuleRefused(Exception):
    """Its text is one line for the user."""


class RuleBook:
    def __init__(
        self, scope: Scope, mode: Literal["off", "files", "api"], shapes: Shapes, methods: Collection[str] = ()
    ) -> None:
        """`methods` are all those of the services that are known."""
        self.mode = mode
        self.rules: list[ArmedRule] = []
        self.armed = False
        # Goes up whenever connections must look at the rules again.
        self.generation = 0
        self.deadline = math.inf
        # By (rule, fault). It outlives the rules, as a metric must.
        self.fault_counts: dict[tuple[str, str], int] = {}
        self.awaiting_traffic: list[ArmedRule] = []
        self._scope = scope
        self._shapes = shapes
        self._methods = methods
        self._sources: dict[str, list[ArmedRule]] = {}

    def load(self, files: dict[str, RuleFile], now: float) -> None:
        """Set the rules of these files, all or none. A rule that has not changed keeps its counters."""
        proposed = dict(self._sources)
        for source, rule_file in files.items():
            old = {armed.name: armed for armed in self._sources.get(source, [])}
            proposed[source] = [
                kept
                if (kept := old.get(rule.name)) and kept.rule == rule and kept.seed == rule_file.seed
                else ArmedRule(rule, self._shapes, source, rule_file.seed, now)
                for rule in rule_file.rules
            ]
        self._check(proposed, files)
        self._commit(proposed, now)
        for source, rule_file in files.items():
            self.say("loaded", source, [rule.name for rule in rule_file.rules], now)
        self._doubt([armed for source in files for armed in proposed[source]], math.inf, now)

    def add(self, rule_file: RuleFile, now: float, lifetime: float = API_LIFETIME) -> list[str]:
        """Arm rules for the API. One with the name of an earlier API rule takes its place, and counts from zero."""
        self._require_api()
        by_name = {armed.name: armed for armed in self._sources.get(API, [])}
        for rule in rule_file.rules:
            by_name[rule.name] = ArmedRule(rule, self._shapes, API, rule_file.seed, now, lifetime)
        proposed = {**self._sources, API: list(by_name.values())}
        self._check(proposed, {API: rule_file})
        self._commit(proposed, now)
        names = [rule.name for rule in rule_file.rules]
        self.say("added", API, names, now)
        self._doubt([by_name[name] for name in names], lifetime, now)
        return names

    def remove(self, name: str, now: float) -> bool:
        self._require_api()
        found = self.find(name)
        if found is not None and found.source != API:
            raise RuleRefused(f"the rule {name!r} comes from {found.source}; edit that file to remove it")
        return bool(self._drop([found] if found else [], "removed", now))

    def clear(self, now: float) -> list[str]:
        self._require_api()
        return self._drop(self._sources.get(API, []), "removed", now)

    def find(self, name: str) -> ArmedRule | None:
        return next((armed for armed in self.rules if armed.name == name), None)

    def advance(self, now: float) -> None:
        """Start and end the rules whose time has come."""
        if now < self.deadline:
            return
        ending = [armed for armed in self.rules if not armed.over and now >= armed.live_until]
        for armed in ending:
            armed.over = True
        for source in dict.fromkeys(armed.source for armed in ending if armed.source != API):
            self.say("expired", source, [armed.name for armed in ending if armed.source == source], now)
        self._drop([armed for armed in ending if armed.source == API], "expired", now)
        self._changed(now)

    def fired(self, armed: ArmedRule, now: float) -> None:
        if armed.fired == 1 and not armed.rule.dry_run and self._start_followers(armed, now):
            self._changed(now)

    def saw_traffic(self, now: float) -> None:
        for armed in self.awaiting_traffic:
            armed.start_clock(now)
        self._changed(now)

    def count_fault(self, rule: str, fault: str) -> None:
        key = (rule, fault)
        if key not in self.fault_counts and len(self.fault_counts) >= 2 * MOST_RULES:
            key = ("other", fault)
        self.fault_counts[key] = self.fault_counts.get(key, 0) + 1

    def met_unreadable(self, armed: ArmedRule, link: Link, now: float) -> None:
        if link.listener.name in armed.blind_on:
            return
        armed.blind_on[link.listener.name] = note = (
            f"cannot see inside the TLS that passes through listener {link.listener.name}; "
            "end it there with --listen-cert and --listen-key"
        )
        self.say("blind", armed.source, [armed.name], now, note)

    def describe(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "name": armed.name,
                "source": armed.source,
                "at": moment_text(armed.rule),
                "faults": [fault.name for fault in armed.rule.do],
                "state": _state(armed, now),
                "matched": armed.matched,
                "fired": armed.fired,
                "dry_run": armed.rule.dry_run,
                "expires_in_s": round(max(0.0, armed.live_until - now), 3) if armed.live_until < math.inf else None,
                "note": armed.note,
            }
            for armed in self.rules
        ]

    def count_armed(self) -> int:
        return sum(not armed.over for armed in self.rules)

    def say(self, action: Any, source: str, names: list[str], now: float, error: str | None = None) -> None:
        self._scope.emit(Rules(action=action, source=source, rules=names, armed=self.count_armed(), error=error), now)

    def _require_api(self) -> None:
        if self.mode != API:
            raise RuleRefused(f"this proxy runs with --faults {self.mode}; start it with --faults api to change rules")

    def _check(self, proposed: dict[str, list[ArmedRule]], new: dict[str, RuleFile]) -> None:
        by_name: dict[str, ArmedRule] = {}
        for armed in _in_order(proposed):
            if (other := by_name.setdefault(armed.name, armed)) is not armed:
                raise RuleRefused(f"the name {armed.name!r} is used in both {other.source} and {armed.source}")
        if len(by_name) > MOST_RULES:
            raise RuleRefused(f"that would make {len(by_name)} rules; the most is {MOST_RULES}")
        for armed in _in_order({source: proposed[source] for source in new}):
            problem = _waits_in_vain(armed, by_name) if armed.live_from == math.inf else None
            listeners = self._scope.listeners
            if listeners and not any(armed.matcher.listener(name) for name in listeners):
                problem = f"matches none of the listeners ({', '.join(listeners)})"
            if problem:
                raise RuleRefused(f"{armed.source}: the rule {armed.name!r} {problem}")

    def _doubt(self, new: list[ArmedRule], lifetime: float, now: float) -> None:
        rules = [armed.rule for armed in self.rules if not armed.over]
        by_name = {armed.name: armed for armed in new}
        for armed in new:
            armed.doubts = []
        for name, doubt in find_doubts(rules, by_name, self._shapes, self._methods, lifetime):
            by_name[name].doubts.append(doubt)
            self.say("doubtful", by_name[name].source, [name], now, f"{name} {doubt}")

    def _commit(self, proposed: dict[str, list[ArmedRule]], now: float) -> None:
        rules = _in_order(proposed)
        for armed in set(self.rules) - set(rules):
            armed.removed = not armed.over or now < armed.live_until
            armed.over = True
        self._sources, self.rules = proposed, rules
        for armed in rules:
            if armed.fired and not armed.rule.dry_run:
                self._start_followers(armed, now)
            for fault in [] if armed.rule.dry_run else armed.rule.do:
                if len(self.fault_counts) < 2 * MOST_RULES:
                    self.fault_counts.setdefault((armed.name, fault.name), 0)
        self._changed(now)

    def _drop(self, dropped: list[ArmedRule], action: str, now: float) -> list[str]:
        names = [armed.name for armed in dropped]
        if names:
            kept = [armed for armed in self._sources[API] if armed not in dropped]
            self._commit({**self._sources, API: kept}, now)
            self.say(action, API, names, now)
        return names

    def _start_followers(self, leader: ArmedRule, now: float) -> bool:
        followers = [
            armed
            for armed in self.rules
            if armed.live_from == math.inf and armed.rule.after and armed.rule.after.rule == leader.name
        ]
        for armed in followers:
            armed.start_clock(now)
        return bool(followers)

    def _changed(self, now: float) -> None:
        self.generation += 1
        live = [armed for armed in self.rules if not armed.over]
        self.armed = bool(live)
        self.awaiting_traffic = [
            armed for armed in live if armed.live_from == math.inf and armed.rule.after and armed.rule.after.traffic
        ]
        times = [armed.live_until for armed in live] + [armed.live_from for armed in live if armed.live_from > now]
        self.deadline = min(times, default=math.inf)


def _in_order(sources: dict[str, list[ArmedRule]]) -> list[ArmedRule]:
    groups: Iterable[str] = sorted(sources, key=lambda source: source == API)
    return [armed for source in groups for armed in sources[source]]


def _waits_in_vain(armed: ArmedRule, by_name: dict[str, ArmedRule]) -> str | None:
    waited_for = [armed.name]
    while armed.rule.after and (name := armed.rule.after.rule):
        if name not in by_name:
            return f"waits for a rule named {name!r}, and there is none"
        if name in waited_for:
            return f"waits in a circle: {' -> '.join([*waited_for, name])}"
        waited_for.append(name)
        armed = by_name[name]
    return None


def moment_text(rule: RuleSpec) -> str:
    return f"{rule.at.name} {format_duration(rule.at.seconds)}" if rule.at.name in TIMED_MOMENTS else rule.at.name


def _state(armed: ArmedRule, now: float) -> str:
    if armed.over:
        return "expired"
    if now < armed.live_from:
        return "waiting"
    return "spent" if armed.exhausted() else "live"
