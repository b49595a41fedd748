"""The times when h2scope itself stood still. What it saw of others then proves nothing about them."""

from collections import deque
from dataclasses import dataclass

from h2scope.diagnosis.cause import Kind, Verdict
from h2scope.state.observations import Observation, Stalled
from h2scope.state.units import counted, format_duration

SHORTEST_STALL = 1.0
# What waited in the kernel's buffers and its queue of connections is read within this long.
_CATCHING_UP = 1.0
# A call that a stall kept waiting for this share of its time may have ended because of it, even much later.
_TELLING_SHARE = 1 / 3
_REMEMBERED = 16

# fmt: off
PROXY_STALLED = Kind("proxy-stalled", "warning",
    "h2scope itself did not run for a second or more, so it relayed nothing. It draws no other conclusion from what "
    "ended in that time or in the second after it, or from a call, lease or probe that spent a third of its time in "
    "the stall. It is `info` unless a call failed or a lease was lost then. Shorter pauses show only in "
    "`h2scope_loop_lag_seconds`.",
    "Look at h2scope's own process first: whether it was stopped or its container paused, and whether it is short of "
    "CPU (a container's CPU limit) or swapping. A failure that comes again while h2scope runs gets its own finding.",
    needs="a proxy", confidence="certain")
# fmt: on


@dataclass
class _Stall:
    since: float
    until: float
    is_told: bool = False
    failures: int = 0

    def covers(self, start: float, end: float) -> bool:
        shared = min(end, self.until) - max(start, self.since)
        return self.since <= end <= self.until + _CATCHING_UP or shared > (end - start) * _TELLING_SHARE

    def tell(self, harm: str, open_links: int = 0) -> Verdict:
        summary = f"h2scope itself stood still for {format_duration(self.until - self.since)}, and relayed nothing"
        count, self.is_told = int(not self.is_told), True
        if not harm:
            return PROXY_STALLED.seen(summary, [f"open connections: {open_links}"], severity="info", count=count)
        self.failures += 1
        evidence = [f"{counted(self.failures, 'failure')} came with it, for which no one else is blamed", harm]
        return PROXY_STALLED.seen(summary, evidence, count=count)


class Stalls:
    def __init__(self) -> None:
        self._latest: deque[_Stall] = deque(maxlen=_REMEMBERED)

    def set_aside(self, seen: Observation) -> list[Verdict] | None:
        """What to say in place of examining it, or None if it is to be examined."""
        if isinstance(seen, Stalled):
            self._latest.append(_Stall(seen.since, seen.at))
            return [self._latest[-1].tell("", seen.open_links)] if seen.open_links else []
        span = seen.span() if self._latest and seen.place.rule is None else None
        for stall in reversed(self._latest):
            if span and stall.covers(*span):
                return [stall.tell(harm)] if (harm := seen.harm()) else []
        return None
