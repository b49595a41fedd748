"""Raises `heavy-calls`: what one client does again and again, and that weighs on the server."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from h2scope.diagnosis.cause import Cause, Kind, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.load.servers import Slowdown
from h2scope.diagnosis.load.whereabouts import SLOW_CALLS
from h2scope.events import Finding
from h2scope.state.callers import Caller
from h2scope.state.ledger import Counts
from h2scope.state.load import LARGE, LOCAL, READ, Activity, Doing
from h2scope.state.observations import Loaded
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration, format_size

_MIB = 1 << 20
_WINDOW, _LATELY = 60.0, 10.0
_MOST_ACTIVITIES = 128
# Large calls come again and again: so many, in so many different seconds, with this share of all bytes.
_LEAST_LARGE, _LEAST_ROUNDS, _LEAST_SHARE = 4, 3, 0.3
_UNBOUNDED_BYTES = 16 * _MIB
# Those with a limit may be the pages of one long list, so they must go on for this long, at this rate.
_BOUNDED_FOR, _BOUNDED_RATE = 15.0, 2 * _MIB
_FLOOD, _BIG_FLOOD = 500, 2000
_BUSY_RATE = 100
# A load explains a slowdown if it rose at most so long before that began, or after.
_ROSE_BEFORE, _ROSE_AFTER = 8.0, 3.0

# fmt: off
HEAVY_CALLS = Kind("heavy-calls", "warning",
    "One client asks much of the server, again and again. It is `info` where that may be its ordinary work and no call "
    "has become slow. See [Heavy calls](load.md#heavy-calls).",
    "Find the program by its address (`ss -tnp` on that machine), and have it call less often, or cache and watch what "
    "it needs. `h2scope tail --client` follows its calls.", lasts=30, count=0)
UNBOUNDED = Cause("heavy-unbounded-reads", HEAVY_CALLS,
    "The server builds each such answer whole in memory, while other calls wait. Find the program by its address (`ss "
    "-tnp` on that machine). Have it read in pages ({page-size}), and then watch for changes in place of reading "
    "again.",
    count=0)
LARGE_CALLS = Cause("heavy-large-calls", HEAVY_CALLS, count=0)
FLOOD = Cause("heavy-flood", HEAVY_CALLS,
    "Each of them costs the server memory and work for as long as it lasts. Find the program by its address (`ss -tnp` "
    "on that machine), and look for a loop that makes a new one where it could keep or share one.", count=0)
# fmt: on


class _Round(NamedTuple):
    at: float
    listener: str
    doing: Doing


class Blamed(NamedTuple):
    caller: Caller
    verdict: Verdict


class _Spree:
    """What one activity came to in some rounds, and all traffic on its listeners in the same time."""

    def __init__(self, rounds: Sequence[_Round], sums: Sequence[tuple[float, Mapping[str, Counts]]]) -> None:
        self.own, self.all, self.latest = Counts(), Counts(), rounds[-1]
        self.large = sum(one.doing.large for one in rounds)
        self.rounds = len({one.at for one in rounds})
        self.seconds = rounds[-1].at - rounds[0].at + 1
        self._prefixes: Counter[str] = Counter()
        listeners = {one.listener for one in rounds}
        for one in rounds:
            self.own.add(one.doing.counts)
            self._prefixes.update(one.doing.prefixes)
        for at, by_listener in sums:
            for name in listeners & by_listener.keys() if at >= rounds[0].at else ():
                self.all.add(by_listener[name])

    @property
    def under(self) -> str:
        ((prefix, weight),) = self._prefixes.most_common(1)
        return f" under {prefix}" if prefix and weight * 2 >= self.own.weight() else ""

    @property
    def bytes(self) -> int:
        return self.own.request_bytes + self.own.response_bytes

    @property
    def byte_share(self) -> float:
        return self.bytes / max(1, self.all.request_bytes + self.all.response_bytes)

    @property
    def call_share(self) -> float:
        return self.own.calls / max(1, self.all.calls)

    @property
    def is_costly(self) -> bool:
        """It has a call under way for most of the time, and its calls take far longer than those that wait for them."""
        own, rest = self.own, (self.all.seconds - self.own.seconds) / max(1, self.all.calls - self.own.calls)
        return own.seconds * 2 >= max(self.seconds, self.all.seconds) and own.seconds >= 3 * rest * own.calls

    def lines(self) -> list[str]:
        return [
            f"that is {self.byte_share:.0%} of all bytes and {self.call_share:.0%} of all calls in that time",
            *[f"its calls took {format_duration(self.own.seconds)} of all {format_duration(self.all.seconds)}"]
            * (self.own.seconds > 0),
            f"its latest connection is {self.latest.doing.conn}, from {self.own.address}",
        ]


class HeavyCalls(Detector):
    kind = HEAVY_CALLS

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._rounds: Recent[deque[_Round]] = Recent(_MOST_ACTIVITIES)
        self._sums: deque[tuple[float, Mapping[str, Counts]]] = deque()
        # A client that takes turns with several members has its finding on one listener.
        self._homes: Recent[str] = Recent(_MOST_ACTIVITIES)
        # By the listener of a `slow-calls` finding: what explains it, and when it last did.
        self._blamed: dict[str | None, tuple[Activity, float]] = {}
        self._active: dict[Activity, float] = {}

    @sees(Loaded)
    def loaded(self, seen: Loaded) -> Iterator[Verdict]:
        self._sums.append((seen.at, seen.sums))
        while seen.at - self._sums[0][0] > _WINDOW:
            self._sums.popleft()
        for (listener, activity), doing in seen.doings.items():
            rounds = self._rounds.set(activity, self._rounds.get(activity) or deque())
            rounds.append(_Round(seen.at, listener, doing))
            while seen.at - rounds[0].at > _WINDOW:
                rounds.popleft()
        present = {activity: seen.at for _, activity in seen.doings}
        self._active = {own: at for own, at in self._active.items() if seen.at - at <= _LATELY} | present
        # For a service that is unknown, large calls can be what it is for.
        for activity in (own for (_, own), doing in seen.doings.items() if own.system and (doing.large or own.creates)):
            if present.pop(activity, None) and (verdict := self._too_large(activity) or self._flood(activity)):
                yield verdict

    def behind(self, slow: Slowdown, listeners: Collection[str]) -> Blamed | None:
        """The heaviest thing that a client began to do just as calls became slow."""
        home, now = slow.server.listener, self.desk.now
        known, at = self._blamed.pop(home, (None, 0.0))
        large = {one.call.caller for one in slow.calls if one.call.size >= LARGE}
        found = []
        for activity in self._active:
            rounds = [one for one in self._rounds.get(activity) or () if one.listener in listeners]
            verdict = rounds and (self._too_large(activity, is_harmful=True) or self._flood(activity))
            is_own = bool(verdict) and activity.caller in large
            is_known = activity == known and now - at <= _WINDOW
            if rounds and (is_own or is_known or -_ROSE_BEFORE <= _rose_at(rounds) - slow.began_at <= _ROSE_AFTER):
                spree = self._spree(rounds, _LATELY)
                if spree and (verdict := verdict or self._busy(activity, spree, listeners, slow.began_at)):
                    found.append((spree.own.weight(), activity, verdict))
        if not found:
            return None
        _, activity, verdict = max(found, key=lambda own: own[0])
        self._blamed[home] = (activity, now)

        def takes_in(finding: Finding, seen_at: float) -> bool:
            return finding.kind == SLOW_CALLS.name and self._blamed.get(finding.listener, (None,))[0] == activity

        return Blamed(activity.caller, replace(verdict, severity=None, takes_in=takes_in, count=0))

    def _too_large(self, activity: Activity, is_harmful: bool = False) -> Verdict | None:
        spree = self._spree([one for one in self._rounds.get(activity) or () if one.doing.large], _WINDOW)
        if not spree or spree.large < _LEAST_LARGE or spree.rounds < _LEAST_ROUNDS:
            return None
        is_unbounded = bool(activity.extent) and spree.bytes >= _UNBOUNDED_BYTES
        goes_on = (is_harmful or spree.seconds >= _BOUNDED_FOR) and spree.bytes >= _BOUNDED_RATE * spree.seconds
        if spree.byte_share < _LEAST_SHARE or not (is_unbounded or goes_on):
            return None
        summary = (
            f"{_calls(activity, spree)} again and again: {spree.own.calls:,} times in "
            f"{format_duration(round(spree.seconds))}, {format_size(spree.bytes // spree.own.calls)} each"
        )
        cause = UNBOUNDED if activity.extent else LARGE_CALLS
        return self._verdict(cause, activity, spree, summary, is_unbounded)

    def _flood(self, activity: Activity) -> Verdict | None:
        spree = self._spree(list(self._rounds.get(activity) or ()), _LATELY) if activity.creates else None
        made = spree and (spree.own.watches_opened if activity.lasts else spree.own.calls - spree.own.errors)
        if not (spree and made and made >= _FLOOD):
            return None
        seconds = format_duration(round(spree.seconds))
        summary = f"the client {activity.caller} has made {made:,} {activity.creates}{spree.under} in {seconds}"
        return self._verdict(FLOOD, activity, spree, summary, made >= _BIG_FLOOD or spree.rounds > _LEAST_ROUNDS)

    def _busy(self, activity: Activity, spree: _Spree, listeners: Collection[str], slow_since: float) -> Verdict | None:
        """Many small calls are no trouble by themselves. Nor is a client to blame that only slows itself."""
        is_many = spree.call_share >= 0.5 and spree.own.calls >= _BUSY_RATE * spree.seconds
        is_costly = activity.work in (LOCAL, READ) and spree.is_costly and not self._was_cheap(activity, slow_since)
        others = (own for own in self._active if own.caller != activity.caller)
        has_victims = any(one.listener in listeners for own in others for one in self._rounds.get(own) or ())
        if not (has_victims and spree.rounds >= _LEAST_ROUNDS and (is_many or is_costly)):
            return None
        summary = f"{_calls(activity, spree)} {spree.own.calls:,} times in {format_duration(round(spree.seconds))}"
        return self._verdict(HEAVY_CALLS, activity, spree, summary, True)

    def _was_cheap(self, activity: Activity, slow_since: float) -> bool:
        """The same calls took far less while all was well, so they are slow with the rest, and are not the reason."""
        rounds = self._rounds.get(activity) or ()
        before = self._spree([one for one in rounds if one.at <= slow_since], _WINDOW)
        since = self._spree([one for one in rounds if one.at > slow_since], _WINDOW)
        if not (before and since) or before.rounds < _LEAST_ROUNDS:
            return False
        return before.own.seconds * since.own.calls * 3 < since.own.seconds * before.own.calls

    def _verdict(self, cause: Cause, activity: Activity, spree: _Spree, summary: str, is_grave: bool) -> Verdict:
        """It is about a client and not a connection, which the page would show as failed."""
        home = self._homes.set(activity, self._homes.get(activity) or spree.latest.listener)
        return cause.seen(
            summary, spree.lines(), severity=None if is_grave else "info", key=f"{activity.caller} {activity.method}",
            listener=home, count=1,
        )  # fmt: skip

    def _spree(self, rounds: Sequence[_Round], seconds: float) -> _Spree | None:
        lately = [one for one in rounds if self.desk.now - one.at <= seconds]
        return _Spree(lately, self._sums) if lately else None


def _calls(activity: Activity, spree: _Spree) -> str:
    extent = activity.extent and f" {activity.extent}"
    return f"the client {activity.caller} calls {activity.method}{spree.under}{extent}"


def _rose_at(rounds: Sequence[_Round]) -> float:
    """When it first weighed a third of what it does now."""
    latest = max(one.doing.counts.weight() for one in rounds[-3:])
    return next(one.at for one in rounds if one.doing.counts.weight() * 3 >= latest)
