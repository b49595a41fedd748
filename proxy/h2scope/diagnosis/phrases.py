"""Takes from an error's body, which can quote keys and values, only the words that some row looks for."""

import re
from collections.abc import Iterable
from functools import cached_property

from h2scope.diagnosis.cause import Setting
from h2scope.diagnosis.rows import Row
from h2scope.diagnosis.signs import pattern_of


class Phrases:
    def __init__(self, rows: Iterable[Row]) -> None:
        texts: list[str] = []
        for row in rows:
            if isinstance(row, Setting):
                texts += [text for sign in (*row.says, *row.ends) for text in sign.texts]
            elif not isinstance(row, type) and row.when:
                texts += row.when.texts
        self._texts = sorted(dict.fromkeys(texts), key=len, reverse=True)

    @cached_property
    def _patterns(self) -> list[tuple[str, str, re.Pattern[str]]]:
        return [(text, text.partition("…")[0].lower(), pattern_of([text])) for text in self._texts]

    def find(self, body: str) -> str:
        """The longest that it holds, as the row spells it, so that what `…` stands for is left out."""
        if not body:
            return ""
        lowered = body.lower()
        return next((text for text, start, words in self._patterns if start in lowered and words.search(body)), "")
