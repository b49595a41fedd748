"""The recent times of each server's calls, and whether they make a slowdown."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from h2scope.diagnosis.load.habits import Habit
from h2scope.state.load import LARGE, PING, QUICK, LongCall, Timing

WINDOW = 30.0
# Most calls are slow for this long.
_STEADY_FOR = 4.0
# Stalls that follow each other closely may yet turn out to be that, which is known a round later.
_TELLS_APART_AFTER = _STEADY_FOR + 1
# Or calls stall, each for the first of these; and in the window for the second, or the third if it is only this server.
_SHORTEST_STALL, _STALLED_FOR, _STALLED_ALONE_FOR = 0.2, 3.0, 1.5
_SUSPECT_FOR = 1.0
_SEVERAL = 3
# After this long, slow is what the method is.
_NEW_NORMAL = 3600.0
_MOST_TRACKS = 256
_MOST_MARKS, _MOST_HALTS = 2048, 32


class SlowSecond(NamedTuple):
    at: float
    timing: Timing
    # How many of its calls were slow, the sum of their times, and those of them that were kept.
    calls: int
    seconds: float
    kept: list[LongCall]
    # What they were slow against, and whether that is another member's habit.
    habit: Habit
    by_peer: bool


@dataclass
class Track:
    """One method, for one kind of work."""

    method: str
    work: str
    habit: Habit
    # They stay out of the habit until it is clear that they are no slowdown.
    slow: deque[SlowSecond] = field(default_factory=deque)
    # When the latest second ended in which most calls were not slow.
    calm_at: float = -math.inf

    def steady(self) -> list[SlowSecond]:
        run = [second for second in self.slow if second.at > self.calm_at]
        calls = apart(call for second in run for call in second.kept)
        return run if len(calls) >= _SEVERAL and calls[-1].ended_at - calls[0].opened_at >= _STEADY_FOR else []


class Responder:
    """What answers on one listener: an etcd member, if its answers name one."""

    def __init__(self, listener: str, node: int) -> None:
        self.listener, self.node = listener, node
        self.tracks: dict[tuple[str, str], Track] = {}
        # By kind of work, PINGs included.
        self.quick_at: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_MARKS))
        self.pings: deque[tuple[float, Timing]] = deque(maxlen=round(WINDOW))
        # The probe's health checks that stalled.
        self.halts: deque[LongCall] = deque(maxlen=_MOST_HALTS)
        # Successes in the fuller of the latest two rounds, since a load or a capture can end within one; and in a
        # round without slow calls.
        self.rate = self.calm_rate = 0.0
        self._served = 0
        self.told_since = self.told_at = self._slow_at = -math.inf
        # Its cluster's finding is on its listener.
        self.leads = False

    def take(
        self, timings: Sequence[Timing], peers: Sequence["Responder"], counts: Callable[[LongCall], bool], now: float
    ) -> None:
        """One round's timings. `counts` leaves out the slow calls that something else explains."""
        self._let_go(now)
        for timing in timings:
            self.quick_at[timing.work] += timing.quick_at
            if timing.work == PING:
                self.pings.append((now, timing))
            elif (track := self._track_of(timing, now)) and _is_slow(track, timing, peers, counts, now):
                self._slow_at = now
        served = sum(sum(timing.calls) for timing in timings if timing.work != PING)
        self.rate, self._served = max(served, self._served), served
        if self._slow_at < now:
            self.calm_rate += (served - self.calm_rate) / (4 if self.calm_rate else 1)

    def take_pulse(self, checks: Sequence[LongCall], counts: Callable[[LongCall], bool]) -> None:
        """If all of them are slow, the server does not halt: it is slow, or far away."""
        quick = [check.ended_at for check in checks if check.seconds < QUICK]
        self.quick_at[PING] += quick
        self.halts += [check for check in checks if quick and check.seconds >= _SHORTEST_STALL and counts(check)]

    def halts_lately(self, now: float) -> list[LongCall]:
        return [halt for halt in self.halts if now - halt.ended_at <= WINDOW]

    def has_news(self, now: float) -> bool:
        return self._slow_at > self.told_at and now - self._slow_at <= _TELLS_APART_AFTER

    def note_told(self, now: float) -> None:
        self.told_since, self.told_at = self.told_since if now - self.told_at <= WINDOW else now, now

    def was_quick(self, call: LongCall, *works: str) -> bool:
        """Whether it finished such work, or any call, while this one waited."""
        since, until = call.opened_at + call.seconds * 0.2 + QUICK, call.ended_at - call.seconds * 0.2
        marks = [own for work, own in self.quick_at.items() if work in works or not (works or work == PING)]
        return any(since <= at <= until for own in marks for at in reversed(own))

    def was_awake(self, call: LongCall) -> bool:
        """Whether it answered a PING quickly once this call had been sent."""
        return any(call.opened_at < at < call.ended_at - call.seconds * 0.2 for at in self.quick_at[PING])

    def was_late(self, call: LongCall) -> bool:
        """Whether a PING, which needs no work, waited for half of this call's time too."""
        pings = (ping for at, timing in self.pings if at >= call.opened_at for ping in timing.long)
        return any(shared(own.opened_at, own.ended_at, call) >= call.seconds / 2 for own in (*pings, *self.halts))

    def _track_of(self, timing: Timing, now: float) -> Track | None:
        key = (timing.method, timing.work)
        if not any(timing.calls):
            return None
        if key not in self.tracks and len(self.tracks) < _MOST_TRACKS:
            self.tracks[key] = Track(*key, Habit(now))
        return self.tracks.get(key)

    def _let_go(self, now: float) -> None:
        for track in self.tracks.values():
            while track.slow and now - track.slow[0].at > WINDOW:
                second = track.slow.popleft()
                if second.at > self.told_at or self.told_at - self.told_since > _NEW_NORMAL:
                    track.habit.add(second.timing, now)


def _is_slow(
    track: Track, timing: Timing, peers: Sequence[Responder], counts: Callable[[LongCall], bool], now: float
) -> bool:
    habits = [track.habit] if timing.long else []
    # Another member may have other clients, so only small calls can be compared.
    if habits and all(call.size < LARGE for call in timing.long):
        habits += [other.habit for peer in peers if (other := peer.tracks.get((track.method, track.work)))]
    known = [habit for habit in habits if habit.is_known(now)]
    habit = min(known, key=lambda own: own.slow_from, default=track.habit)
    least = habit.slow_from if known else math.inf
    long = [call for call in timing.long if call.seconds >= least]
    if not long:
        track.habit.add(timing, now)
        track.calm_at = now
        return False
    kept = [call for call in long if counts(call)]
    buckets = [own for own in zip(timing.calls, timing.seconds, strict=True) if own[1] >= own[0] * least]
    calls = max(len(kept), sum(count for count, _ in buckets))
    if not kept or calls * 2 < sum(timing.calls):
        track.calm_at = now
    if kept:
        seconds = max(sum(call.seconds for call in kept), sum(own for _, own in buckets))
        by_peer = not (track.habit.is_known(now) and track.habit.slow_from <= seconds / calls)
        track.slow.append(SlowSecond(now, timing, calls, seconds, kept, habit if by_peer else track.habit, by_peer))
    return bool(kept)


class SlowCall(NamedTuple):
    call: LongCall
    track: Track
    second: SlowSecond


class Slowdown:
    """One server's slow calls in the window. Without any method that is steadily slow, only its stalls."""

    def __init__(self, server: Responder, peers: Sequence[Responder], now: float) -> None:
        self.server = server
        runs = [(track, run) for track in server.tracks.values() if track.slow and (run := track.steady())]
        self.is_steady = bool(runs)
        least = 0.0 if runs else _SHORTEST_STALL
        self.calls = [
            SlowCall(call, track, second)
            for track, seconds in runs or [(track, list(track.slow)) for track in server.tracks.values()]
            for second in seconds
            for call in second.kept
            if call.seconds >= least
        ]
        self.occasions = apart(one.call for one in self.calls)
        self.stalled_for = sum(call.seconds for call in self.occasions)
        # The latest ones say how it is now, and bound the work.
        self.sample = self.occasions[-20:]
        self.late = [call for call in self.sample if server.was_late(call)]
        self.unshared = [call for call in self.sample if any(peer.was_quick(call) for peer in peers)]
        self.halts = server.halts_lately(now)
        self._now = now

    @property
    def began_at(self) -> float:
        return min(one.call.opened_at for one in self.calls)

    @property
    def untold(self) -> list[LongCall]:
        return [call for call in self.occasions if call.ended_at > self.server.told_at]

    @property
    def is_suspect(self) -> bool:
        return len(self.occasions) >= 2 and self.stalled_for >= _SUSPECT_FOR and not any(c.rule for c in self.sample)

    @property
    def stops_whole(self) -> bool:
        """A pause that begins while a call is being served shows in no PING, so a part of them is enough."""
        if self.halts and len(self.halts) + len(self.late) >= 2:
            return True
        return len(self.late) >= min(2, len(self.sample)) > 0 and len(self.late) * 5 >= len(self.sample)

    @property
    def recurs(self) -> bool:
        return len(self.occasions) >= _SEVERAL

    def matters(self) -> bool:
        if self.is_steady:
            return True
        if self.recurs and self._now - self.began_at < _TELLS_APART_AFTER:
            return False
        # Of a service that is unknown, a call or two may have been meant to wait.
        if not (self.recurs or self.stops_whole or any(one.track.work for one in self.calls)):
            return False
        is_alone = self.recurs and (self.stops_whole or len(self.unshared) * 2 > len(self.sample))
        if self.stalled_for < (_STALLED_ALONE_FOR if is_alone else _STALLED_FOR):
            return False
        usual = max(one.second.habit.busy_share(_SHORTEST_STALL, self._now) for one in self.calls)
        return self.stalled_for >= _SEVERAL * usual * (self._now - self.began_at)


def apart(calls: Iterable[LongCall]) -> list[LongCall]:
    """In order, and of those that overlap only the longest: one for each time that the server was slow."""
    found: list[LongCall] = []
    for call in sorted(calls, key=lambda own: own.opened_at):
        if not found or call.opened_at >= found[-1].ended_at:
            found.append(call)
        elif shared(found[-1].opened_at, found[-1].ended_at, call) > found[-1].seconds / 2 < call.seconds / 2:
            found[-1] = call
    return found


def shared(since: float, until: float, call: LongCall) -> float:
    return max(0.0, min(until, call.ended_at) - max(since, call.opened_at))
