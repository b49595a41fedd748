"""Keeps a sample of each listener's successes, for `contrast`."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence

from h2scope.diagnosis.contrast import Traits
from h2scope.diagnosis.rows import Rows
from h2scope.diagnosis.signs import Sign
from h2scope.state.observations import AboutCall, Succeeded
from h2scope.state.recent import Recent
from h2scope.wire.flaws import Flaw

# A system can add the metadata that all of its clients send.
USUAL_HEADER = Sign(bytes, re.compile(rb":|grpc-|content-|accept|(te|user-agent|host|connection)$").match)
_LATEST = 128
_MEMORY = 300.0
_MOST_HEADERS = 32
_MOST_FLAWS = 256


class Samples:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._latest: dict[str, deque[Traits]] = defaultdict(lambda: deque(maxlen=_LATEST))
        # By listener and measure, the success that went furthest; and by listener and method, the latest.
        self._furthest: dict[str, dict[str, Traits]] = defaultdict(dict)
        self._flawed: Recent[float] = Recent(_MOST_FLAWS)
        # The latest call's header names, which the next one most likely repeats, and the unusual ones among them.
        self._names: Sequence[bytes] = ()
        self._unusual: frozenset[bytes] = frozenset()

    def keep(self, call: Succeeded) -> None:
        if call.place.rule is not None:
            return
        listener, traits = call.link.listener.name, self.traits(call)
        self._latest[listener].append(traits)
        furthest = self._furthest[listener]
        for name, value in traits.readings.items():
            if name not in furthest or value >= furthest[name].readings[name] or call.at - furthest[name].at > _MEMORY:
                furthest[name] = traits
        furthest[f"method {call.route}"] = traits
        for flaw in call.flaws:
            self._flawed.set((listener, flaw.name, flaw.header), call.at)

    def traits(self, call: AboutCall) -> Traits:
        names = call.header_names[:_MOST_HEADERS]
        if names != self._names:
            self._unusual = frozenset(name[:64] for name in names if not self._rows.shows(USUAL_HEADER, name))
            self._names = names
        return Traits.of(call, self._unusual)

    def successes(self, listener: str, now: float) -> list[Traits]:
        """Oldest first."""
        kept = {id(one): one for one in (*self._furthest[listener].values(), *self._latest[listener])}
        return sorted((one for one in kept.values() if now - one.at < _MEMORY), key=lambda one: one.at)

    def furthest(self, listener: str, measure: str, now: float) -> float:
        """The largest value with which a call has lately succeeded."""
        one = self._furthest[listener].get(measure)
        return one.readings[measure] if one and now - one.at < _MEMORY else 0.0

    def is_tolerated(self, listener: str, flaw: Flaw, now: float) -> bool:
        at = self._flawed.get((listener, flaw.name, flaw.header))
        return at is not None and now - at < _MEMORY
