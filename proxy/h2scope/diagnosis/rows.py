"""All the rows of a catalogue, checked against each other and indexed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from h2scope.diagnosis.cause import Also, Cause
from h2scope.diagnosis.signs import Sign

# A class is a detector. Rows that stand alone and detectors are asked to explain an observation in the order given.
Row = Cause | Also | type
_TOPIC = re.compile(r"\{([\w-]+)(?::([^}]*))?\}")


def rows_in(*modules: ModuleType) -> list[Row]:
    """The causes, lists of rows and detectors at the top level of these modules, in their order.

    An imported cause counts too, so where its place in the order matters, import its module instead.
    """
    rows: list[Row] = []
    for module in modules:
        for value in vars(module).values():
            is_detector = isinstance(value, type) and value.__module__ == module.__name__ and hasattr(value, "hooks")
            candidates = value if isinstance(value, list) else [value]
            rows += [value] if is_detector else [row for row in candidates if isinstance(row, Cause | Also)]
    return rows


class Rows:
    def __init__(
        self,
        first: list[Row],
        own: list[Row],
        last: list[Row],
        hints: Mapping[str, Sequence[str]],
        products: Iterable[str],
    ) -> None:
        """The products' `own` rows are asked between the general ones."""
        self.all = list(dict.fromkeys([*first, *(row for row in own if row not in last), *last]))
        self.signs: dict[Cause | Sign[Any], list[Sign[Any]]] = defaultdict(list)
        self._hints = hints
        for row in dict.fromkeys([*first, *last, *own]):
            if not isinstance(row, type) and row.when:
                self.signs[row.shows if isinstance(row, Also) else row].append(row.when)
        self.causes = [row for row in dict.fromkeys([*self.all, *self.signs]) if isinstance(row, Cause)]
        self._closer: dict[Cause | None, list[Cause]] = defaultdict(list)
        for cause in self.signs:
            if isinstance(cause, Cause) and not cause.summary:
                self._closer[cause.parent].append(cause)
        self._check({"", *products})

    def advice(self, cause: Cause) -> str:
        return _TOPIC.sub(lambda topic: (topic[2] or "; ").join(self._hints[topic[1]]), cause.advice)

    def shows(self, what: Cause | Sign[Any], subject: object) -> bool:
        return (isinstance(what, Sign) and what(subject)) or any(sign(subject) for sign in self.signs.get(what, ()))

    def refined(self, cause: Cause, subject: object) -> Cause:
        """The closest description of a refinable cause that fits. The general rows are tried before the products'."""
        closer = (row for row in self._closer.get(cause, ()) if self.shows(row, subject))
        return next((self.refined(row, subject) for row in closer), cause)

    def _check(self, products: set[str]) -> None:
        names = [cause.name for cause in self.causes]
        topics = {topic[1] for cause in self.causes for topic in _TOPIC.finditer(cause.advice)}
        referred_to = [
            *(cause.parent for cause in self.causes),
            *(kind for cause in self.causes for kind in cause.follows),
        ]
        problems = {
            "two causes are named": {name for name in names if names.count(name) > 1},
            "no product has a hint on the topic": topics - self._hints.keys(),
            "no advice names the topic": self._hints.keys() - topics,
            "there is no product": {sign.product for signs in self.signs.values() for sign in signs} - products,
            "no list of rows has the cause": {own.name for own in referred_to if own and own not in self.causes},
            "a sign needs a summary or a refinable parent, but neither has": {
                cause.name
                for parent, closer in self._closer.items()
                for cause in closer
                if not (parent and parent.refinable)
            },
        }
        for problem, found in problems.items():
            if found:
                raise ValueError(f"{problem} {', '.join(sorted(found))}")
