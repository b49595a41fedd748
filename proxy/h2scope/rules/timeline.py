"""When each failure of a log is to happen again, so that a replay keeps their order and their timing."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from h2scope import events
from h2scope.rules.faults.base import TIMED_MOMENTS
from h2scope.rules.rerun import Rerun
from h2scope.state.timers import AT_ONCE

MOST_STREAKS = 500
LONGEST_QUIET = 30.0
# Beyond this many rules, a failure joins the latest rule of its kind, however long ago that was.
_MOST_TIMED_STREAKS = 400
# Like failures that are no further apart than this share a rule.
_STREAK_GAP = 1.0
# A rule is active this much early, since a program does not make its calls at quite the same times twice.
_HEAD_START = 0.2
# How long after its last refusal an outage is taken to last, at most.
_LONGEST_TAIL = 5.0
_REMEMBERED = 10_000


@dataclass
class Streak:
    """Like failures in a row, which one rule replays."""

    rerun: Rerun
    first: str
    # When what the first failure hit had begun, when the rule has to be active, and when the last failure came.
    began: float
    due: float
    ended: float
    times: int = 1
    # Of refused connections: when the next one was accepted.
    recovered: float | None = None


@dataclass
class _Dialling:
    """What tells an outage of one listener's upstream from single failures."""

    # By connection, when it opened. A refused one is taken out.
    opened: dict[int | None, float] = field(default_factory=dict)
    # The connections that it closed: when, and the streak that replays each close.
    closes: deque[tuple[float, Streak | None, events.ConnectionClose]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED)
    )
    refusals: Streak | None = None
    has_cut: bool = False

    def first_accepted(self, since: float) -> float | None:
        found = None
        for at in reversed(self.opened.values()):
            if at <= since:
                break
            found = at
        return found


class Timeline:
    def __init__(self) -> None:
        self._streaks: list[Streak] = []
        self._origin: float | None = None
        self._now = 0.0
        self._upstreams: dict[tuple[str, str | None], _Dialling] = {}
        self._has_several_listeners = False
        # By method, its latest streak. Another kind of failure in between starts a new one, which keeps their order.
        self._latest: dict[str | None, Streak] = {}

    def note(self, event: events.Event) -> None:
        """Every event, before its failure is added."""
        self._now = self._time_of(event)
        if isinstance(event, events.Ready):
            self._has_several_listeners |= len(event.listeners) > 1
            for upstream in (own for key, own in self._upstreams.items() if key[0] == event.proxy):
                self._end_outage(upstream)
                upstream.opened = {}
        elif event.conn is not None and self._origin is None:
            self._origin = self._now - _age_of(event)
        if isinstance(event, events.ConnectionOpen):
            upstream = self._upstream_of(event)
            upstream.opened[event.conn] = self._now
            if len(upstream.opened) > _REMEMBERED:
                self._end_outage(upstream, unless_after=self._now - LONGEST_QUIET)
                upstream.opened = dict(list(upstream.opened.items())[_REMEMBERED // 2 :])

    def add(self, rerun: Rerun, event: events.Event) -> Streak | None:
        """None if there is no room for it."""
        at = self._time_of(event)
        if isinstance(event, events.ConnectionClose):
            if rerun.moment == "connect":
                return self._add_refusal(rerun, event)
            at = self._closed_at(event)
        if rerun.moment in TIMED_MOMENTS:
            began, due = at - rerun.seconds, at
        else:
            began = due = at - _age_of(event)
        streak = self._latest.get(rerun.method)
        if len(self._streaks) >= _MOST_TIMED_STREAKS:
            streak = next((streak for streak in reversed(self._streaks) if streak.rerun.same_failure(rerun)), None)
        elif streak is not None and not (streak.rerun.same_failure(rerun) and began <= streak.ended + _STREAK_GAP):
            streak = None
        if streak is not None:
            streak.times, streak.ended = streak.times + 1, max(streak.ended, at)
        elif streak := self._keep(Streak(rerun, event.time, began, due, at)):
            self._latest[rerun.method] = streak
        return streak

    def note_close(self, close: events.ConnectionClose, streak: Streak | None) -> None:
        """Even a routine close matters if refusals follow: in the replay too, the client has to dial again."""
        if close.from_ != "upstream" or close.rule or not close.upstream_bytes:
            return
        upstream, at = self._upstream_of(close), self._closed_at(close)
        upstream.closes.append((at, streak, close))
        # A FIN is logged only once the client has hung up too, and by then it may have dialled again.
        if upstream.refusals is not None and at <= upstream.refusals.began + AT_ONCE:
            self._cut_before(upstream, upstream.refusals)

    def schedule(self) -> tuple[list[tuple[Streak, dict[str, Any]]], bool]:
        """The streaks in order, each with its rule's counters; and whether any quiet time was shortened."""
        for upstream in self._upstreams.values():
            self._end_outage(upstream)
        origin = horizon = self._origin or 0.0
        planned = []
        for streak in sorted((streak for streak in self._streaks if streak.times), key=lambda streak: streak.began):
            origin += max(0.0, streak.began - horizon - LONGEST_QUIET)
            horizon = max(horizon, streak.ended)
            planned.append((max(0.0, streak.due - origin), streak))
        planned.sort(key=lambda entry: (entry[0], entry[1].rerun.moment != "now"))
        return [(streak, _counters(streak, due)) for due, streak in planned], origin != (self._origin or 0.0)

    def _add_refusal(self, rerun: Rerun, close: events.ConnectionClose) -> Streak | None:
        upstream = self._upstream_of(close)
        at = upstream.opened.pop(close.conn, self._now - close.age_s)
        # Connections that open together are not refused in the same order.
        self._end_outage(upstream, unless_after=at - AT_ONCE)
        if (streak := upstream.refusals) is not None:
            streak.times, streak.ended = streak.times + 1, max(streak.ended, at)
        elif streak := self._keep(Streak(self._on_its_listener(rerun, close), close.time, at, at, at)):
            upstream.refusals, upstream.has_cut = streak, False
            self._cut_before(upstream, streak)
        return streak

    def _cut_before(self, upstream: _Dialling, refusals: Streak) -> None:
        """Closes just before refusals were the server going away. No timer caused them, so they share a rule."""
        closes, upstream.closes = list(upstream.closes), deque(maxlen=_REMEMBERED)
        last = max((at for at, _, _ in closes), default=None)
        if last is None or last < refusals.began - LONGEST_QUIET:
            return
        if (accepted := upstream.first_accepted(last)) is not None and accepted < refusals.began - AT_ONCE:
            return
        together = [entry for entry in closes if entry[0] >= last - _STREAK_GAP]
        for _, streak, _ in together:
            if streak is not None:
                streak.times -= 1
        if upstream.has_cut:
            return
        at, streak, close = min(together, key=lambda entry: (entry[1] is None, entry[0]))
        rerun = Rerun(
            "The upstream went away.", "close", {"how": "fin" if close.how == "fin" else "reset"}, moment="now"
        )
        if streak is not None and streak.rerun.fault == "goaway":
            rerun = replace(rerun, fault="goaway", arguments=streak.rerun.arguments)
            at = streak.ended
        self._keep(Streak(self._on_its_listener(rerun, close), close.time, at, at, at))
        refusals.began = refusals.due = min(at, refusals.began)
        upstream.has_cut = True

    def _end_outage(self, upstream: _Dialling, unless_after: float | None = None) -> None:
        """With `unless_after`, only if a connection was accepted before then."""
        if (streak := upstream.refusals) is None:
            return
        accepted = upstream.first_accepted(streak.ended)
        if unless_after is None or (accepted is not None and accepted < unless_after):
            streak.recovered, upstream.refusals = accepted, None

    def _keep(self, streak: Streak) -> Streak | None:
        if len(self._streaks) >= MOST_STREAKS:
            return None
        self._streaks.append(streak)
        return streak

    def _on_its_listener(self, rerun: Rerun, event: events.Event) -> Rerun:
        return replace(rerun, listener=event.listener) if self._has_several_listeners else rerun

    def _upstream_of(self, event: events.Event) -> _Dialling:
        return self._upstreams.setdefault((event.proxy, event.listener), _Dialling())

    def _closed_at(self, close: events.ConnectionClose) -> float:
        opened = self._upstream_of(close).opened.get(close.conn)
        return self._now if opened is None else min(self._now, opened + close.age_s)

    def _time_of(self, event: events.Event) -> float:
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(event.time).timestamp()
        return self._now


def _age_of(event: events.Event) -> float:
    """Of the call that it ends."""
    if isinstance(event, events.Call):
        return event.duration_s
    return (event.age_s or 0.0) if isinstance(event, events.RstStream) else 0.0


def _counters(streak: Streak, due: float) -> dict[str, Any]:
    if streak.rerun.moment == "now":
        return {"after": {"traffic": _exact(due)}}
    if streak.rerun.moment == "connect":
        # How often a client dials depends on its back-off, so it is the time that is replayed.
        tail = _LONGEST_TAIL if streak.recovered is None else min(_LONGEST_TAIL, (streak.recovered - streak.ended) / 2)
        return {"after": {"traffic": _exact(due)}, "for": _exact(max(0.01, streak.ended + tail - streak.due))}
    due -= min(_HEAD_START, due / 4)
    return ({"after": {"traffic": _exact(due)}} if due >= 0.01 else {}) | {"times": streak.times}


def _exact(seconds: float) -> str:
    return f"{seconds:.2f}".rstrip("0").removesuffix(".") + "s"
