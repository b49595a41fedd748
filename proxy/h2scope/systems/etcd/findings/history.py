"""What is known of each recent revision, for the detectors that must say what happened between two."""

from collections.abc import Iterator

from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.recent import Recent
from h2scope.systems.etcd.observations import Change, Changes

_REMEMBERED = 10_000
# Of a longer span, only both ends are looked at.
_MOST_LOOKED_AT = 1000


class Revisions(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._known: Recent[Change] = Recent(_REMEMBERED)

    @sees(Changes)
    def keep(self, seen: Changes) -> None:
        for change in seen.changes:
            key = change.cluster, change.revision
            if (known := self._known.get(key)) is not None:
                marks = list({*known.marks, *change.marks})
                change = Change(*key, marks, known.is_exact or change.is_exact)
            self._known.set(key, change)

    def between(self, cluster: int, span: range) -> Iterator[Change]:
        half = _MOST_LOOKED_AT // 2
        for revision in span if span.stop - span.start <= _MOST_LOOKED_AT else [*span[:half], *span[-half:]]:
            if (change := self._known.get((cluster, revision))) is not None:
                yield change


def revisions_in(first: int, last: int) -> str:
    return f"revision {first}" if first == last else f"revisions {first} to {last}"
