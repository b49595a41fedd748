"""Renewals for the page. They are too many to be events, so the systems' tables are sampled instead."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

import trio

from h2scope.admin.context import AdminContext
from h2scope.admin.messages import object_with_list, to_json

SAMPLE_SECONDS = 0.25
# Each sample interrupts the relay, so there are fewer while nothing has been renewed for a minute.
QUIET_SAMPLE_SECONDS = 1.0
_QUIET_AFTER = 60.0
KEPT = 5000


class Renewals:
    def __init__(self, context: AdminContext) -> None:
        self._context = context
        self._kept: deque[tuple[int, float, Mapping[str, object]]] = deque(maxlen=KEPT)
        self._last = 0
        self._sampled_at = float("-inf")

    async def keep_sampling(self) -> None:
        while True:
            await trio.sleep(self.pause())
            try:
                self.sample()
            except Exception as error:
                self._context.scope.internal_error("renewals", error, self._context.clock())

    def pause(self) -> float:
        return SAMPLE_SECONDS if self._context.clock() - self._sampled_at < _QUIET_AFTER else QUIET_SAMPLE_SECONDS

    def sample(self) -> None:
        for at, fields in [one for dialect in self._context.dialects for one in dialect.renewals(self._sampled_at)]:
            self._last += 1
            self._sampled_at = max(self._sampled_at, at)
            self._kept.append((self._last, at, fields))

    def json(self, after: int) -> Iterator[bytes]:
        new, timestamp = list(islice(reversed(self._kept), max(0, self._last - after))), self._context.scope.timestamp
        rows = ([to_json({"number": number, "time": timestamp(at), **fields})] for number, at, fields in reversed(new))
        return object_with_list({"last": self._last}, "renewals", rows)
