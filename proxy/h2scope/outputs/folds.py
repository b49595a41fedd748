"""Counts events that repeat, and says when each count is due. Time is an argument."""

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from h2scope import events
from h2scope.outputs.phrases import Phrase, rejected_subject
from h2scope.state.recent import Recent

# A count is told after this long, and then after twice as long each time.
FIRST_WAIT = 5.0
LONGEST_WAIT = 60.0
MOST_FOLDS = 40
_ROUTINE_BURST = 20
_ROUTINE_INTERVAL = 10.0
_ROUTINE_REPEAT = 2.0
# What tells one trouble from another. Ids, sizes and times do not.
_TELLING_FIELDS = ("method", "rule", "message", "error", "debug", "reason", "where")
_NUMBER = re.compile(r"\b[0-9a-f]*\d[0-9a-f]*")


def likeness(event: events.Event, phrase: Phrase) -> Hashable:
    method, rule, *texts = (getattr(event, name, None) for name in _TELLING_FIELDS)
    words = [_NUMBER.sub("", text) for text in texts if text]
    columns = phrase.label, phrase.style, phrase.sender, phrase.code
    return event.listener, *columns, method, rule, rejected_subject(event), *words


@dataclass(frozen=True)
class Count:
    """So many events got no line of their own."""

    number: int
    phrase: Phrase
    listener: str | None = None


@dataclass
class _Fold:
    latest: Count
    seen_at: float
    due_at: float
    wait: float = FIRST_WAIT


class Repeats:
    """The first of a kind is shown. Those like it are counted until they stop."""

    def __init__(self) -> None:
        self._folds: dict[Hashable, _Fold] = {}

    def absorb(self, event: events.Event, phrase: Phrase, now: float) -> bool:
        key, listener = likeness(event, phrase), event.listener
        is_new = key not in self._folds and len(self._folds) < MOST_FOLDS
        if not is_new and key not in self._folds:
            key, listener = (phrase.label, phrase.style), None
            phrase = Phrase(phrase.label, phrase.style, "of too many kinds to show")
        fold = self._folds.setdefault(key, _Fold(Count(0, phrase), now, now + FIRST_WAIT))
        fold.latest, fold.seen_at = Count(fold.latest.number + (not is_new), phrase, listener), now
        return not is_new

    def due(self, now: float, at_once: bool) -> list[Count]:
        counts = []
        for key, fold in list(self._folds.items()):
            if has_stopped := now - fold.seen_at >= FIRST_WAIT:
                del self._folds[key]
            if fold.latest.number and (at_once or has_stopped or now >= fold.due_at):
                counts.append(fold.latest)
                fold.wait = min(2 * fold.wait, LONGEST_WAIT)
                fold.latest, fold.due_at = replace(fold.latest, number=0), now + fold.wait
        return counts


@dataclass
class RoutineLines:
    """Routine events have a ration of lines. All the others share one line."""

    _ration: float = _ROUTINE_BURST
    _rationed_at: float = 0.0
    _seen_at: Recent[float] = field(default_factory=lambda: Recent(MOST_FOLDS))
    _labels: Counter[str] = field(default_factory=Counter)
    _wait: float = 0.0
    _due_at: float = 0.0

    def absorb(self, event: events.Event, phrase: Phrase, now: float, hushed: bool) -> bool:
        self._ration = min(_ROUTINE_BURST, self._ration + max(0, now - self._rationed_at) / _ROUTINE_INTERVAL)
        self._rationed_at = now
        if not hushed and self._ration >= 1:
            key = hash(likeness(event, phrase))
            before = self._seen_at.get(key)
            self._seen_at.set(key, now)
            if before is None or now - before >= _ROUTINE_REPEAT:
                self._ration -= 1
                return False
        if not self._wait:
            self._wait, self._due_at = FIRST_WAIT, now + FIRST_WAIT
        self._labels[phrase.label] += 1
        return True

    def due(self, now: float, at_once: bool) -> list[Count]:
        if now < self._due_at and not at_once:
            return []
        labels, self._labels = self._labels, Counter()
        self._wait = min(2 * self._wait, LONGEST_WAIT) if labels else 0.0
        self._due_at = now + self._wait
        text = ", ".join(f"{number} {label}" for label, number in labels.most_common())
        return [Count(labels.total(), Phrase("routine", "quiet", text))] if labels else []
