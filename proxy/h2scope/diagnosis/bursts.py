"""Spares the rows a burst of like failures. Weighing every cause for one call costs as much as relaying thirty."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from h2scope.diagnosis.cause import Outcome, Verdict
from h2scope.state.observations import Failed

_WINDOW = 1.0
# So many like failures in the window are each weighed. Of the rest, one in so many is.
_ALL_WEIGHED = 200
_ONE_IN = 32
_MOST_KINDS = 1000


@dataclass(slots=True)
class _Burst:
    count: int = 0
    # A detector may count connections and not calls, so the first call on each is always weighed.
    conns: set[int] = field(default_factory=set)
    # What the latest that was weighed was found to be, and whether the one before it was found the same.
    verdict: Verdict | None = None
    is_steady: bool = False
    # Those that were taken for the same, and that the finding has yet to count.
    uncounted: int = 0
    latest: Failed | None = None
    # How many were not weighed since the last that was.
    spared: int = 0


class Bursts:
    def __init__(self) -> None:
        self._since = 0.0
        self._by_likeness: dict[object, _Burst] = {}
        self._owing: dict[int, _Burst] = {}

    def absorbs(self, call: Failed) -> bool:
        """True if the call is taken for one more of what the like ones before it were."""
        if not 0 <= call.at - self._since < _WINDOW or len(self._by_likeness) > _MOST_KINDS:
            unheard = self._by_likeness.items() if 0 <= call.at - self._since < 2 * _WINDOW else ()
            self._by_likeness = {likeness: _Burst(spared=old.spared) for likeness, old in unheard if old.spared}
            self._since = call.at
        burst = self._burst_of(call)
        burst.count += 1
        if burst.count <= _ALL_WEIGHED or not burst.is_steady or burst.count % _ONE_IN == 0:
            return False
        if call.link.id not in burst.conns:
            return False
        burst.uncounted, burst.latest = burst.uncounted + 1, call
        burst.spared += 1
        self._owing[id(burst)] = burst
        return True

    def take_spared(self, call: Failed) -> int:
        burst = self._burst_of(call)
        spared, burst.spared = burst.spared, 0
        return spared

    def weighed(self, call: Failed, answer: Sequence[Outcome]) -> None:
        burst, verdicts = self._burst_of(call), [outcome for outcome in answer if isinstance(outcome, Verdict)]
        before, found = burst.verdict, verdicts[0] if len(verdicts) == 1 and verdicts[0].count <= 1 else None
        is_same = before is not None and found is not None and (before.cause, before.key) == (found.cause, found.key)
        if not is_same or call.link.id in burst.conns:
            burst.is_steady = is_same and before is not None and found is not None and before.count == found.count
            burst.verdict = found
        burst.conns.add(call.link.id)

    def take_counts(self) -> Iterator[tuple[Verdict, Failed]]:
        while self._owing:
            _, burst = self._owing.popitem()
            assert burst.verdict is not None and burst.latest is not None
            yield replace(burst.verdict, count=burst.verdict.count * burst.uncounted), burst.latest
            burst.uncounted = 0

    def _burst_of(self, call: Failed) -> _Burst:
        ending = call.ending
        likeness = (
            call.place.listener, call.route, ending.how, ending.by, ending.code, ending.status, ending.http_status,
            ending.message, ending.answered, ending.rule, call.siblings == 1, call.crowd == 1,
        )  # fmt: skip
        if (burst := self._by_likeness.get(likeness)) is None:
            burst = self._by_likeness[likeness] = _Burst()
        return burst
