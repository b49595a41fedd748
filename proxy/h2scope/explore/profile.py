"""What the command does when nothing goes wrong. Its times count from the command's first connection."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from h2scope.catalogue import Role
from h2scope.explore.transcript import Span, Transcript

_LASTING = 1.0
_SHORTEST_LASTING = 0.2
# A stream that ends this near to the command's own end was open for as long as the command ran.
_TEARDOWN = 0.5


@dataclass(frozen=True)
class MethodUse:
    """How the command uses one method."""

    method: str
    role: Role
    # In the order of their start. `calls` are the brief ones, and `count` counts those that were not kept too.
    streams: Sequence[Span]
    calls: Sequence[Span]
    count: int
    # The longest time from one brief call to the next, if they go on for as long as the command runs.
    rhythm: float | None

    @property
    def name(self) -> str:
        return short_name(self.method)

    @property
    def is_open_ended(self) -> bool:
        """Only the client ever ends its streams."""
        return bool(self.streams) and (self.role.endless or not any(span.by_server for span in self.streams))


@dataclass(frozen=True)
class Profile:
    habits: dict[str, MethodUse] = field(default_factory=dict)
    # Whether it exits by itself. If not, `duration` is how long it has been watched.
    ends: bool = False
    duration: float = 0.0
    start_up: float = 0.0
    # When it last used a method for the first time, leaving out those of its later life.
    settled: float = 0.0
    successes: int = 0
    # When each lasting one was opened, and how long it was seen to last.
    connections: Sequence[tuple[float, float]] = ()
    ttls: Sequence[int] = ()
    is_blind: bool = False
    complains: bool = False


def short_name(method: str) -> str:
    return method.rpartition("/")[2] if "." in method.rpartition("/")[0] else method


def last_novelty(run: Transcript, before: float = math.inf) -> float:
    firsts = (min(span.started for span in run.spans(method)) - run.connected_at for method in run.methods())
    return max((first for first in firsts if first < before), default=0.0)


def was_answered(run: Transcript) -> bool:
    return run.is_blind or any(span.was_served or _is_waiting(span, run) for span in run.all_spans())


def learn(clean: Sequence[Transcript], role_of: Callable[[str], Role]) -> Profile:
    """From clean runs that have not failed. They may still be going on."""
    connected = [run for run in clean if run.connections]
    if not connected:
        return Profile()
    exited = [run for run in connected if run.status == 0]
    longest = max(exited or connected, key=lambda run: run.age)
    lasting = max(_SHORTEST_LASTING, min(_LASTING, longest.age / 2))
    lives = [(opened, min(closed, longest.now) - opened) for opened, closed in longest.connections.values()]
    habits = (_habit(longest, method, role_of(method), lasting) for method in longest.methods())
    return Profile(
        {habit.method: habit for habit in habits},
        ends=bool(exited),
        duration=longest.age,
        start_up=max(run.connected_at for run in connected),
        settled=last_novelty(longest, before=min(3.0, longest.age / 2)),
        successes=min(run.successes for run in exited or [longest]),
        connections=[(opened - longest.connected_at, life) for opened, life in lives if life >= lasting],
        ttls=sorted(longest.ttls),
        is_blind=longest.is_blind and not longest.methods(),
        complains=any(run.complained_at is not None for run in connected),
    )


def _is_waiting(span: Span, run: Transcript) -> bool:
    """A stream can be in good order and have nothing to say."""
    return not span.by_server and min(span.ended, run.now) - span.started >= _LASTING


def _habit(run: Transcript, method: str, role: Role, lasting: float) -> MethodUse:
    streams: list[Span] = []
    calls: list[Span] = []
    for span in sorted(run.spans(method), key=lambda span: span.started):
        is_unary = span.by_server and span.requests <= 1 and span.answers <= 1
        ended = math.inf if not span.by_server and span.ended > run.now - _TEARDOWN else span.ended
        moved = span._replace(started=span.started - run.connected_at, ended=ended - run.connected_at)
        if min(span.ended, run.now) - span.started >= lasting and not is_unary:
            streams.append(moved)
        elif span.ended < math.inf:
            calls.append(moved)
    rhythm = None
    if len(calls) >= 4:
        gaps = sorted(later.started - earlier.started for earlier, later in pairwise(calls))
        # Where calls were left out, the widest gap is theirs.
        rhythm = gaps[-2] if run.counts[method] > len(calls) + len(streams) else gaps[-1]
        rhythm = rhythm if run.age - calls[-1].started <= 2 * rhythm + _TEARDOWN else None
    return MethodUse(method, role, streams, calls, run.counts[method], rhythm)
