"""Puts each observation to the rows and the detectors, and their answers into the store."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from h2scope.diagnosis.bursts import Bursts
from h2scope.diagnosis.cause import Outcome, ProbeWish, Resolved, Verdict
from h2scope.diagnosis.detector import Desk, Patience
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.rows import Rows
from h2scope.diagnosis.stalls import Standstills
from h2scope.diagnosis.store import Reviewed
from h2scope.diagnosis.wishes import WishQueue
from h2scope.events import Finding, Probe
from h2scope.state.observations import (
    AboutCall,
    AboutLink,
    Concluded,
    Failed,
    Observation,
    SeenListener,
    Succeeded,
    Tick,
)
from h2scope.state.scope import Scope


class Diagnosis:
    """It only writes to the scope."""

    def __init__(self, scope: Scope, rows: Rows, may_probe: bool, patience: Patience | None = None) -> None:
        self._emit = scope.emit
        self._desk = Desk(scope, rows, may_probe, patience)
        self._store = self._desk.findings
        self._wishes = WishQueue()
        self._stalls = Standstills()
        self._bursts = Bursts()

    def findings(self) -> list[Finding]:
        return self._store.all()

    def consequences(self) -> set[str]:
        return self._store.consequences()

    def take_wishes(self) -> list[ProbeWish]:
        return self._wishes.take()

    def examine(self, seen: Observation) -> None:
        desk = self._desk
        now = desk.now = seen.at
        if isinstance(seen, AboutLink):
            desk.listeners[seen.link.listener.name] = seen.link.listener
            self._store.lineup.note(seen)
        elif isinstance(seen, Tick | Concluded):
            desk.listeners |= {listener.name: listener for listener in seen.listeners}
        elif isinstance(seen, Probed):
            wish, facts, seconds = seen.wish, seen.facts, round(seen.facts.seconds, 3)
            self._wishes.finished(wish, now)
            desk.note_probe(wish.listener, facts)
            event = Probe(target=facts.target, reason=wish.reason, steps=facts.steps, duration_s=seconds)
            event.listener = wish.listener
            self._emit(event, now)
        if (instead := self._stalls.set_aside(seen)) is not None:
            for verdict in instead:
                self._store.add(verdict, now)
            if isinstance(seen, Probed):
                self._wishes.add(seen.wish, now)
            return
        if isinstance(seen, AboutCall):
            self._store.confront(seen)
        if isinstance(seen, Succeeded):
            desk.samples.keep(seen)
        for outcome in chain(self._explain(seen), chain.from_iterable(desk.answers("sees", seen))):
            self._accept(outcome, seen)
        if isinstance(seen, Tick):
            self._store.sweep(now)
            self._wishes.grant(now)
        if self._store.has_changed or isinstance(seen, Tick | Probed):
            review = Reviewed(at=now)
            for outcome in chain.from_iterable(desk.answers("sees", review)):
                self._accept(outcome, review)
            self._store.has_changed = False

    def conclude(self, now: float, listeners: Sequence[SeenListener] = ()) -> None:
        """At the end of a run or a capture: says what was held back, and every finding's final count."""
        self.examine(Concluded(listeners, at=now))
        self._store.flush(now)

    def _explain(self, seen: Observation) -> Sequence[Outcome]:
        if isinstance(seen, Failed) and self._bursts.absorbs(seen):
            return ()
        for verdict, call in self._bursts.take_counts():
            self._accept(verdict, call)
        self._desk.spared = self._bursts.take_spared(seen) if isinstance(seen, Failed) else 0
        answer = list(self._desk.ask(seen) or ())
        if isinstance(seen, Failed):
            self._bursts.weighed(seen, answer)
        return answer

    def _accept(self, outcome: Outcome, seen: Observation) -> None:
        if isinstance(outcome, Verdict):
            place = {name: getattr(outcome, name) or value for name, value in seen.place._asdict().items()}
            self._store.add(replace(outcome, **place), seen.at)
        elif isinstance(outcome, Resolved):
            self._store.resolve(outcome._replace(listener=outcome.listener or seen.place.listener), seen.at)
        elif self._desk.may_probe:
            self._wishes.add(outcome, seen.at)
