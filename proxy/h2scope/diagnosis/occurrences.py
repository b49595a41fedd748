"""The calls and connections that a finding counts. Of many, the first few and the latest are kept."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

MOST_OCCURRENCES = 100
_FIRST = 10


class Occurred(NamedTuple):
    at: float
    conn: int | None
    stream: int | None = None


def extended(known: Sequence[T], new: Sequence[T], most: int = MOST_OCCURRENCES) -> list[T]:
    both = [*known, *new]
    first = min(_FIRST, most // 2)
    del both[first : first - most]
    return both
