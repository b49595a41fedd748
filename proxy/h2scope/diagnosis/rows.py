"""All the rows of a catalogue, checked against each other and indexed."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

from h2scope.diagnosis.cause import Also, Cause, Setting
from h2scope.diagnosis.signs import Sign

# A class is a detector. Rows that stand alone and detectors are asked to explain an observation in the order given.
Row = Cause | Also | type
_TOPIC = re.compile(r"\{([\w-]+)(?:\|([^}]*))?\}")
_NOTHING = "\0"
_LEFT_OUT = re.compile(r" ?\(\0\)|\0; | ?\0")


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


class Contributor(Protocol):
    """What the rows need of a product."""

    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> Sequence[Row]: ...
    @property
    def hints(self) -> Mapping[str, str]: ...
    @property
    def client_hints(self) -> Mapping[str, str]: ...
    @property
    def ports(self) -> Sequence[int]: ...
    @property
    def library(self) -> object: ...
    @property
    def accepts(self) -> str: ...


class Rows:
    def __init__(self, first: list[Row], products: Sequence[Contributor], last: list[Row]) -> None:
        """The products' own rows are asked between the general ones."""
        self.products = products
        self.owners = {row: own.name for own in products for row in own.rows if row not in first and row not in last}
        self.owners |= {
            row.shows: name for row, name in self.owners.items()
            if isinstance(row, Also) and isinstance(row.shows, Cause) and row.shows not in (*first, *last)
        }  # fmt: skip
        self.all = list(dict.fromkeys([*first, *self.owners, *last]))
        self.settings = [row for row in self.all if isinstance(row, Setting)]
        self.signs: dict[Cause | Sign[Any], list[Sign[Any]]] = defaultdict(list)
        for row in dict.fromkeys([*first, *last, *self.owners]):
            if not isinstance(row, type) and row.when:
                self.signs[row.shows if isinstance(row, Also) else row].append(row.when)
        self.causes = [row for row in dict.fromkeys([*self.all, *self.signs]) if isinstance(row, Cause)]
        self._closer: dict[Cause | None, list[Cause]] = defaultdict(list)
        for cause in self.signs:
            if isinstance(cause, Cause) and not cause.summary:
                self._closer[cause.parent].append(cause)
        self._check()

    def advice(self, cause: Cause, upstream: Collection[str], client: Collection[str] = ()) -> str:
        """With the hints of the products that were found on each side, and of no other."""
        upstream = {*upstream, self.owners.get(cause, "")}

        def fill(topic: re.Match[str]) -> str:
            hints = [own.hints.get(topic[1]) for own in self.products if own.name in upstream]
            hints += [own.client_hints.get(topic[1]) for own in self.products if own.name in client]
            return "; ".join(filter(None, hints)) or topic[2] or _NOTHING

        return _LEFT_OUT.sub("", _TOPIC.sub(fill, cause.advice)).strip()

    def shows(self, what: Cause | Sign[Any], subject: object) -> bool:
        return (isinstance(what, Sign) and what(subject)) or any(sign(subject) for sign in self.signs.get(what, ()))

    def closest(self, cause: Cause, subject: object) -> list[Cause]:
        """The closest descriptions of a refinable cause that fit. Several are rivals."""
        fitting = self._fitting(cause, subject, (0, 0))
        best = max(fitting.values(), default=None)
        closest = [row for row, closeness in fitting.items() if closeness == best]
        return [row for row in closest if not row.is_fallback] or closest[:1] or [cause]

    def _fitting(self, cause: Cause, subject: object, inherited: tuple[int, int]) -> dict[Cause, tuple[int, int]]:
        """The sender's own words say more than a status does, and more words more. Then the deeper row is closer."""
        fitting: dict[Cause, tuple[int, int]] = {}
        for row in self._closer.get(cause, ()):
            if signs := [sign for sign in self.signs[row] if sign(subject)]:
                words = max(inherited[0], *(sign.words_matched(subject) for sign in signs))
                depth = inherited[1] + 1 + (row in self.owners)
                fitting |= self._fitting(row, subject, (words, depth)) or {row: (words, depth)}
        return fitting

    def _check(self) -> None:
        products = {"", *(own.name for own in self.products)}
        hinted = {topic for own in self.products for topic in (*own.hints, *own.client_hints)}
        names = [cause.name for cause in self.causes]
        topics = {topic[1] for cause in self.causes for topic in _TOPIC.finditer(cause.advice)}
        referred_to = [
            *(cause.parent for cause in self.causes),
            *(kind for cause in self.causes for kind in cause.follows),
        ]
        problems = {
            "two causes are named": {name for name in names if names.count(name) > 1},
            "no product has a hint on the topic": topics - hinted,
            "no advice names the topic": hinted - topics,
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
