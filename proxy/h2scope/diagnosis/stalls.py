"""The times when h2scope itself stood still. What it saw of others then proves nothing about them."""

import re
from collections import deque
from dataclasses import dataclass, field
from itertools import chain

from h2scope.diagnosis.cause import Kind, Verdict
from h2scope.state.observations import Observation, Stalled
from h2scope.state.units import counted, format_duration, parse_duration

SHORTEST_STALL = 1.0
# What waited in the kernel's buffers and its queue of connections is read within this long.
CATCHING_UP = 1.0
# A call that a stall kept waiting for this share of its time may have ended because of it, even much later.
_TELLING_SHARE = 1 / 3
# From here on clients have most likely given up on something, whether or not that can be seen.
_LONG_STALL = 3.0
_REMEMBERED = 16
_MOST_EXAMPLES = 3
_LENGTH = re.compile(r"(?:for|out of) ([\d.hms]{2,20}), and relayed nothing")
_UNSEEN = "no failure was seen, but one inside TLS that passes through, or of a client still connecting, does not show"

# fmt: off
PROXY_STALLED = Kind("proxy-stalled", "warning",
    "h2scope itself did not run for a second or more, or for half of 3 s in shorter pauses. It draws no other "
    "conclusion from what "
    "ended in that time or in the second after it, or from a call, lease or probe that spent a third of its time in "
    "the stall. It is `info` if it lasted under 3 s and no failure was seen. Each further failure or stall adds to "
    "its count. Fewer or shorter pauses show only in `h2scope_loop_lag_seconds`.",
    "Look at h2scope's own process first: whether it was stopped or its container paused, and whether it is short of "
    "CPU (a container's CPU limit) or swapping. A failure that comes again while h2scope runs gets its own finding.",
    needs="a proxy", confidence="certain")
# fmt: on


def length_told(summary: str) -> float:
    """How long the stall took from its start to its end, by the summary of its finding; 0 if that does not say."""
    try:
        return parse_duration(said[1]) if (said := _LENGTH.search(summary)) else 0.0
    except ValueError:
        return 0.0


@dataclass
class _Standstill:
    since: float
    until: float
    seconds: float
    is_told: bool = False
    failures: int = 0
    # By the type of observation, so that many failed calls do not crowd out a lost lease.
    examples: dict[type, list[str]] = field(default_factory=dict)

    def covers(self, start: float, end: float) -> bool:
        shared = min(end, self.until) - max(start, self.since)
        return self.since <= end <= self.until + CATCHING_UP or shared > (end - start) * _TELLING_SHARE

    def tell(self, seen: Observation) -> Verdict:
        harm, seconds = seen.harm(), self.seconds
        examples = self.examples.setdefault(type(seen), [])
        is_news = bool(harm) and len(examples) < _MOST_EXAMPLES
        examples += [harm] * is_news
        count = int(not self.is_told or self.failures > 0)
        self.is_told, self.failures = True, self.failures + bool(harm)
        tally = f"{counted(self.failures, 'failure')} came with it, and may or may not have been its doing"
        whole = self.until - self.since
        share = f" out of {format_duration(whole)}" * (whole - seconds > 0.01)
        return PROXY_STALLED.seen(
            f"h2scope itself stood still for {format_duration(seconds)}{share}, and relayed nothing",
            [tally, *chain(*self.examples.values())] if self.failures else [_UNSEEN],
            severity=None if self.failures or seconds >= _LONG_STALL else "info",
            count=count,
            is_news=is_news,
            revises=self.failures > 0,
        )


class Standstills:
    def __init__(self) -> None:
        self._latest: deque[_Standstill] = deque(maxlen=_REMEMBERED)

    def set_aside(self, seen: Observation) -> list[Verdict] | None:
        """What to say in place of examining it, or None if it is to be examined."""
        if isinstance(seen, Stalled):
            self._latest.append(_Standstill(seen.since, seen.at, seen.seconds))
            return [self._latest[-1].tell(seen)] if seen.open_links else []
        span = seen.span() if self._latest and seen.place.rule is None else None
        for stall in reversed(self._latest):
            if span and stall.covers(*span):
                # A client that connected meanwhile was not among the open connections.
                return [stall.tell(seen)] if seen.harm() or (seen.place.conn and not stall.is_told) else []
        return None
