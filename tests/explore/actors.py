"""A make-believe command on a fake clock, which tells its transcript what a proxy would."""

import math
from dataclasses import dataclass, field

from h2scope import events
from h2scope.builtin import CATALOGUE
from h2scope.explore.report import conclude
from h2scope.explore.search import Search
from h2scope.explore.transcript import Span
from tests.support.etcd_client import KEEP_ALIVE, PUT, WATCH

TICK = 0.25
NEVER = math.inf


@dataclass
class Conduct:
    """How it takes one fault. The times count from the fault. By default it recovers at once."""

    back_after: float = 0.0
    # What it calls again has no answer.
    comes_back_empty: bool = False
    exits_after: float = NEVER
    # Of that exit, or else of its usual one.
    status: int = 0
    # Once it is back, by a fault that ends no call.
    is_struck_again: bool = False
    # Fast enough for a finding only when it has the CPU to itself.
    storms: bool = False
    # It resumes at this revision, after one that had got 10. Alone, the run shows what that skipped.
    resumes_at: int | None = None
    compacted_to: int | None = None
    hangs: bool = False
    complains: bool = False
    finding: dict | None = None


@dataclass
class Actor:
    """It keeps `streams` open, and makes each of `calls` at every tick."""

    streams: tuple = (WATCH,)
    calls: tuple = (PUT,)
    life: float = NEVER
    start_up: float = 0.5
    # With no fault, it opens each stream once more at this age.
    reopens_at: float = NEVER
    ttl: int | None = None
    # From an experiment, and from the `Scenery` of a run that has had no fault.
    react: object = lambda experiment: Conduct()
    when_clean: object = lambda scenery: Conduct()


@dataclass
class Scenery:
    number: int
    # How many others have run beside it.
    company: int = 0


@dataclass
class Performance:
    actor: Actor
    job: object
    scenery: Scenery
    struck_at: float = NEVER
    conduct: Conduct = field(default_factory=Conduct)
    opened: dict = field(default_factory=dict)
    away: tuple = ()

    def tick(self):
        """True once it is over."""
        run, actor = self.job.run, self.actor
        run.now += TICK
        age = run.now - actor.start_up
        if age < 0:
            return False
        if not run.connections:
            self.tell(events.ConnectionOpen(client="c", upstream="u"))
            if actor.ttl:
                self.tell(events.Lease(action="granted", lease="1", ttl_s=actor.ttl))
        if self.job.clean is None and not run.has_fired and age > self.job.experiment.due:
            self.strike()
        for method in list(self.opened) if age == actor.reopens_at else ():
            self.end_call(method, self.opened.pop(method), "CANCELLED", "client")
        since = run.now - self.struck_at
        present = [
            one for one in (*actor.streams, *actor.calls) if one not in self.away or since > self.conduct.back_after
        ]
        for method in present:
            if method in actor.streams:
                self.opened.setdefault(method, run.now)
            else:
                self.end_call(method, run.now - 0.01, "OK", "upstream")
        if self.conduct.is_struck_again and since == 2 * TICK:
            self.tell(events.Fault(rule="r", fault="compact", stream=1, method=WATCH))
        run.open = [Span(one, 1, 1, at, requests=1, answers=self.answers(at)) for one, at in self.opened.items()]
        if since >= self.conduct.exits_after:
            return self.exit(self.conduct.status)
        if age >= actor.life and not self.conduct.hangs:
            conduct = self.conduct if run.has_fired else actor.when_clean(self.scenery)
            if conduct.finding:
                self.find(conduct.finding)
            return not conduct.hangs and self.exit(conduct.status)
        return False

    def answers(self, opened):
        is_empty = self.conduct.comes_back_empty and opened > self.struck_at
        return 0 if is_empty else 1 + int((self.job.run.now - opened) / TICK)

    def strike(self):
        run, experiment = self.job.run, self.job.experiment
        self.struck_at, self.conduct = run.now, self.actor.react(experiment)
        for _ in range(experiment.firings + 30 * self.conduct.storms):
            self.tell(events.Fault(rule="r", fault="f", stream=None, method=None))
        self.away = (experiment.method,) if experiment.method else self.actor.streams
        for method in self.away:
            self.end_call(method, self.opened.pop(method, run.now - 0.01), "UNAVAILABLE", "proxy")
        if self.conduct.storms and self.job.is_alone:
            self.find({"kind": "retry-storm"})
        if start := self.conduct.resumes_at:
            watch = {"stream": 1, "watch_id": 0, "compact_revision": self.conduct.compacted_to}
            self.tell(events.Watch(action="ended", reason="its stream ended", delivered_revision=10, **watch))
            self.tell(events.Watch(action="created", start_revision=start, **watch))
            if start > 11 and self.job.is_alone:
                self.find({"kind": "watch-gap"})
        if self.conduct.complains:
            run.hear_error(b"it failed\n", run.now)
        if self.conduct.finding:
            self.find(self.conduct.finding)

    def exit(self, status):
        self.job.run.end(status)
        for method, started in self.opened.items():
            self.end_call(method, started, "CANCELLED", "client")
        return True

    def find(self, fields):
        words = {"summary": "what it did", "evidence": ["the proof"], "advice": "what to do", "confidence": "certain"}
        rest = {"id": "f1", "severity": "warning", "count": 1, "state": "open", "caused_by": None, "injected": True}
        self.tell(events.Finding(**words | rest | fields))

    def end_call(self, method, started, status, by):
        def traffic(messages):
            return events.Traffic(bytes=9, messages=messages, silence_s=0)

        self.tell(events.Call(
            stream=1, method=method, status=status, message="", started="", duration_s=self.job.run.now - started,
            ended="trailers", from_=by, routine=by != "proxy", rule="r" if by == "proxy" else None,
            request=traffic(1), response=traffic(self.answers(started)), request_open=False, response_started=True,
        ))  # fmt: skip

    def tell(self, event):
        event.time, event.conn, event.listener = events.timestamp(self.job.run.now), 1, event.listener or "default"
        self.job.run.take(event)


def explore(actor, out, *, jobs=6, budget=120.0, uses_id=True, is_strict=False):
    """What `Runner` and the command do, without a process. `files` has the rule files."""
    search = Search(CATALOGUE.role_of, jobs=jobs, budget=budget, patience=10.0, uses_id=uses_id, is_strict=is_strict)
    now, stage = 0.0, []
    while now < budget:
        if job := search.next_job(now):
            stage.append(Performance(actor, job, Scenery(search.runs)))
        elif not stage:
            break
        now += TICK
        assert len(stage) <= jobs
        for one in list(stage):
            one.scenery.company = max(one.scenery.company, len(stage) - 1)
            has_exited = one.tick()
            one.job.is_cancelled = now >= budget and not has_exited
            if has_exited or one.job.is_cancelled or search.is_over(one.job):
                one.job.run.end(one.job.run.status)
                stage.remove(one)
                search.finish(one.job)
    result, files = conclude(search, out, lambda path, seconds: f"again {path.name}")
    result.error, result.duration_s = search.baseline.obstacle(is_final=True), now
    return result, files


def only(method=None, harm=None, firings=1, **conduct):
    """A reaction to the faults that are at least this bad. It recovers from the others."""

    def react(experiment):
        fits = method in (None, experiment.method) and (harm is None or experiment.has(harm))
        return Conduct(**conduct) if fits and experiment.firings >= firings else Conduct()

    return react


HOLDER = {"streams": (KEEP_ALIVE,), "calls": ()}
