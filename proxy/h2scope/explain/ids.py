"""What the ids of two calls say about whether they are one.

A trace id covers many calls, a retry can repeat either id, and a hop may add or replace them. So an id proves a match
only if one call bears it, and different ids disprove one only where ids are seen to be passed on.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from h2scope.explain.calls import ID_KINDS, NEIGHBOURS, REQUEST_ID, CallTable, IdKind, SeenCall, id_of

# Seconds by which the two sightings of one call can differ, the hop's own work included.
SLACK = 0.25
_SAMPLED = 256
_BLUR = 0.005
_REMEMBERED = 20_000


class IdProof(NamedTuple):
    kind: IdKind
    twin: SeenCall
    # The hop's earlier attempts at the same call.
    retried: list[SeenCall]


class IdMatcher:
    """Needs the calls to be indexed. `offset` is always how far the second vantage's clock is ahead."""

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._reached: dict[tuple[IdKind, int], set[int]] = {}
        self._seen_at = lru_cache(_REMEMBERED)(self._calls.vantages_with_id)

    def differ(self, one: SeenCall, other: SeenCall, is_in_front: bool = False) -> bool:
        """`is_in_front` says that `one` is known to be. A hop can add an id, but one that keeps ids drops none."""
        for kind in ID_KINDS:
            own, others = id_of(one, kind), id_of(other, kind)
            if own == others:
                continue
            if own and (others or is_in_front) and self._are_kept(kind, one.vantage, other.vantage):
                return True
            if self._is_also_at(kind, one, other.vantage) or self._is_also_at(kind, other, one.vantage):
                return True
        return False

    def is_stranger(self, call: SeenCall, vantage: int) -> bool:
        """It has an id, of a kind that is passed on between the two, that this other vantage never saw."""
        kept = (kind for kind in ID_KINDS if id_of(call, kind) and self._are_kept(kind, call.vantage, vantage))
        return any(not self._is_also_at(kind, call, vantage) for kind in kept)

    def near(self, call: SeenCall, vantage: int, offset: float, within: float) -> list[SeenCall]:
        """As `CallTable.starting_near`, but among the calls with its id if that vantage has any."""
        start = call.start + offset
        kind = next((kind for kind in ID_KINDS if self._is_also_at(kind, call, vantage)), None)
        if kind is None:
            return self._calls.starting_near(vantage, call.method, start, within)
        return self._calls.with_id(kind, call, vantage, start, within)

    def namesakes(self, call: SeenCall) -> Iterator[SeenCall]:
        """From other vantages and at any time, each call that alone has an id that it alone has here."""
        for kind in self._own_kinds(call):
            for vantage in self._seen_at(kind, id_of(call, kind), call.method) - {call.vantage}:
                found = self._calls.with_id(kind, call, vantage, call.start)
                if len(found) == 1:
                    yield found[0]

    def behind(self, front: SeenCall, vantage: int, offset: float) -> IdProof | None:
        """The call that its id proves to be the same. Of a hop's attempts, the last decides how the call ends."""
        for kind in self._own_kinds(front):
            if not self._is_also_at(kind, front, vantage):
                continue
            found = self._calls.with_id(kind, front, vantage, front.end + offset, front.duration + SLACK)
            tries = [one for one in found if one.start <= front.end + offset + SLACK and not self.differ(front, one)]
            tries.sort(key=lambda one: one.start)
            in_turn = len(found) < NEIGHBOURS and all(a.end <= b.start + _BLUR for a, b in pairwise(tries))
            if len(tries) == 1 or (tries and in_turn and kind == REQUEST_ID):
                return IdProof(kind, tries[-1], tries[:-1])
        return None

    def ahead(self, back: SeenCall, vantage: int, offset: float) -> tuple[SeenCall, IdProof] | None:
        """The call in front of which its id proves it to be an attempt."""
        for kind in ID_KINDS:
            if self._is_also_at(kind, back, vantage):
                front, *others = self._calls.with_id(kind, back, vantage, back.start)
                match = None if others else self.behind(front, back.vantage, -offset)
                if match and back in (match.twin, *match.retried):
                    return front, match
        return None

    def _own_kinds(self, call: SeenCall) -> Iterator[IdKind]:
        """Those of its ids that no other call of its method has at its vantage."""
        for kind in ID_KINDS:
            if id_of(call, kind) and len(self._calls.with_id(kind, call, call.vantage, call.start)) == 1:
                yield kind

    def _is_also_at(self, kind: IdKind, call: SeenCall, vantage: int) -> bool:
        own = id_of(call, kind)
        return bool(own) and vantage in self._seen_at(kind, own, call.method)

    def _are_kept(self, kind: IdKind, one: int, other: int) -> bool:
        return other in self._reached_from(kind, one) or one in self._reached_from(kind, other)

    def _reached_from(self, kind: IdKind, vantage: int) -> set[int]:
        if (kind, vantage) not in self._reached:
            self._reached[kind, vantage] = {
                place
                for call in self._calls.some_with_id(kind, vantage, _SAMPLED)
                for place in self._seen_at(kind, id_of(call, kind), call.method)
            }
        return self._reached[kind, vantage]


def share_an_id(one: SeenCall, other: SeenCall) -> bool:
    return any(id_of(one, kind) and id_of(one, kind) == id_of(other, kind) for kind in ID_KINDS)
