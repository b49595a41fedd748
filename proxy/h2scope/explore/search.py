"""Decides which run comes next, from all the runs so far. It starts nothing and reads no clock.

A defect that a run shows is a *lead*, and every experiment that has shown it is a *claim* on that lead. The smallest
claim that has not missed is run again until it is confirmed. Shrinking only adds smaller experiments, which become
claims in the same way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from h2scope.catalogue import Role
from h2scope.explore.baseline import Baseline, CleanRun
from h2scope.explore.experiments import BLACK_HOLE, Experiment
from h2scope.explore.judge import OUTWARD, STORM, Defect, Hearing
from h2scope.explore.plan import plan
from h2scope.explore.profile import Profile
from h2scope.explore.transcript import Transcript

# Runs that confirm a bug, and runs that its rule file gets if there is time.
_CONFIRMING, _THOROUGH = 4, 10
# Clean runs that must pass before an exit or a hang is laid to a fault, and how many will do when time is short.
_CONTROLS, _FEWEST_CONTROLS = 6, 3
_MOST_UNRELIABLE_CLAIMS = 3
# A run that confirms an absence waits this much longer than the one that found it.
_MORE_PATIENCE = 1.5
_RELEARN_INTERVAL = 0.5
# So many refused calls a second may be a storm that the other runs have slowed down.
_EAGER_RATE = 10
_MOST_TRIES_ALONE = 2

Key = tuple[str, str]


@dataclass(eq=False)
class Job:
    purpose: Literal["learn", "try", "confirm", "shrink"]
    run: Transcript = field(default_factory=Transcript)
    clean: CleanRun | None = None
    experiment: Experiment = field(default_factory=lambda: Experiment(()))
    # The one defect that it looks for.
    seeks: Key | None = None
    to_the_end: bool = False
    lingers: bool = False
    defects: list[Defect] = field(default_factory=list)
    is_cancelled: bool = False
    is_alone: bool = False


@dataclass
class Claim:
    experiment: Experiment
    defect: Defect
    # How long a run takes to show it, from its first connection.
    seconds: float
    shown: int = 0
    runs: int = 0

    @property
    def is_sound(self) -> bool:
        return (self.runs - self.shown) * _THOROUGH <= self.runs

    @property
    def is_confirmed(self) -> bool:
        return self.is_sound and self.shown >= _CONFIRMING


@dataclass
class Lead:
    # The smallest first.
    claims: list[Claim]

    @property
    def is_elusive(self) -> bool:
        return sum(not claim.is_sound for claim in self.claims) >= _MOST_UNRELIABLE_CLAIMS

    @property
    def best(self) -> Claim:
        confirmed = next((claim for claim in self.claims if claim.is_confirmed), None)
        return confirmed or max(self.claims, key=lambda claim: (claim.shown + 1) / (claim.runs + 2))


class Search:
    def __init__(
        self,
        role_of: Callable[[str], Role],
        *,
        jobs: int,
        budget: float,
        patience: float,
        uses_id: bool,
        is_strict: bool = False,
    ) -> None:
        self.baseline = Baseline(role_of, jobs, budget, uses_id)
        self.profile = Profile()
        self.plan: list[Experiment] = []
        self.running: list[Job] = []
        self.finished: list[Job] = []
        self.leads: dict[Key, Lead] = {}
        self.dropped: dict[str, str] = {}
        self.runs = 0
        self._budget = budget
        self._patience = patience
        self._is_strict = is_strict
        self._slowest_returns: dict[str, float] = {}
        self._crowded_out: set[Key] = set()
        self._learnt_at = -_RELEARN_INTERVAL

    def next_job(self, now: float) -> Job | None:
        """None if nothing should start now. With nothing running either, the search is over."""
        if now - self._learnt_at >= _RELEARN_INTERVAL or not self.running:
            self._learnt_at = now
            self._relearn()
        if len(self.running) >= self.baseline.jobs or any(job.is_alone for job in self.running):
            return None
        job = None
        if clean := self.baseline.next_run(len(self.running)):
            job = Job("learn", clean.run, clean)
        elif self.baseline.is_ready():
            left = self._budget - now - self.profile.start_up
            job = next((make() for seconds, make in self._wishes(left) if seconds <= left), None)
        if job is not None and job.is_alone and any(other.clean is None for other in self.running):
            return None
        if job is not None:
            self.running.append(job)
            self.runs += 1
        return job

    def is_over(self, job: Job) -> bool:
        if job.clean is not None:
            return self.baseline.is_over(job.clean)
        if self.baseline.is_in_doubt():
            job.is_cancelled = True
            return True
        hearing = self.hearing(job)
        is_shown = job.seeks and any(defect.is_proven and defect.key == job.seeks for defect in hearing.defects())
        return hearing.is_over(job.to_the_end, job.lingers) or (bool(is_shown) and not job.lingers)

    def finish(self, job: Job) -> None:
        self.running.remove(job)
        if job.clean is None:
            self.finished.append(job)
            self.baseline.stray_failures += job.run.has_failed and not job.run.has_fired
        elif self.baseline.review():
            self.finished.clear()
        self.review()

    def hearing(self, job: Job) -> Hearing:
        patience = self._patience * (_MORE_PATIENCE if job.purpose == "confirm" else 1)
        return Hearing(job.experiment, job.run, self.profile, patience, self._slowest_returns, self._is_strict)

    def review(self) -> None:
        """Judge every run again, by all that is now known of the command."""
        self._relearn()
        self.dropped = self.baseline.dropped_checks(self.profile, self._patience)
        for job in (job for job in self.finished if job.experiment.method):
            for method, seconds in self.hearing(job).returns().items():
                self._slowest_returns[method] = max(seconds, self._slowest_returns.get(method, 0.0))
        for job in self.finished:
            found = [defect for defect in self.hearing(job).defects() if defect.kind not in self.dropped]
            job.defects = [defect for defect in found if defect.is_proven or not job.is_cancelled]
        self.leads = self._gather(lambda job, defect: defect.kind not in OUTWARD)
        # Where a method has a bug with a name, an exit or a hang under another fault on it is most likely the same.
        named = {method for (_, method), lead in self.leads.items() if lead.best.is_sound}
        named |= {""} if named else set()
        self.leads |= self._gather(lambda job, defect: defect.kind in OUTWARD and job.experiment.method not in named)

    def is_bug(self, lead: Lead) -> bool:
        best = lead.best
        if best.defect.kind in OUTWARD:
            return best.is_confirmed and self.baseline.passed(best.seconds) >= _FEWEST_CONTROLS
        if best.defect.is_proven:
            return sum(claim.shown for claim in lead.claims) >= 2 and best.shown >= 2
        return best.is_sound and best.shown >= 2

    def untried(self, with_running: bool = False) -> list[Experiment]:
        tried = self._tried(with_running)
        return [one for one in self.plan if not any(_is_alike(job.experiment, one) for job in tried)]

    def cut_short(self, with_running: bool = False) -> list[Experiment]:
        """Those that showed nothing, but were stopped before the command could give its own verdict."""
        tried = self._tried(with_running)
        whole = {job.experiment.name for job in tried if job.to_the_end or job.run.status is not None or job.defects}
        early = {job.experiment.name: job.experiment for job in tried if job.run.is_over and job.run.has_fired}
        return [
            one for name, one in early.items() if self.profile.ends and name not in whole and not one.has(BLACK_HOLE)
        ]

    def _tried(self, with_running: bool) -> list[Job]:
        jobs = [*self.finished, *self.running] if with_running else self.finished
        return [job for job in jobs if job.purpose == "try" and (job.defects or not job.is_cancelled)]

    def _relearn(self) -> None:
        self.profile = self.baseline.profile()
        self.plan = plan(self.profile)

    def _gather(self, counts: Callable[[Job, Defect], bool]) -> dict[Key, Lead]:
        claims: dict[Key, dict[Experiment, Claim]] = {}
        for job in self.finished:
            for defect in (defect for defect in job.defects if counts(job, defect)):
                claim = Claim(job.experiment, defect, job.run.age)
                claims.setdefault(defect.key, {}).setdefault(job.experiment, claim).defect = defect
        for key, by_experiment in claims.items():
            for job in self.finished:
                if job.seeks in (None, key) and (found := by_experiment.get(job.experiment)):
                    is_shown = any(defect.key == key for defect in job.defects)
                    had_chance = key[0] not in OUTWARD or job.to_the_end or not self.profile.ends
                    had_chance = had_chance and (job.is_alone or not self._needs_solitude(key))
                    found.shown += is_shown
                    found.runs += is_shown or (had_chance and not job.is_cancelled)
        return {key: Lead(sorted(own.values(), key=lambda one: one.experiment.size)) for key, own in claims.items()}

    def _wishes(self, left: float) -> Iterator[tuple[float, Callable[[], Job]]]:
        """The runs that are worth making, the most urgent first, each with the time that it needs."""
        leads = [lead for key, lead in self.leads.items() if not self._needs_solitude(key)]
        for lead in leads:
            if not (lead.best.is_confirmed or lead.is_elusive):
                yield from self._repeats(lead, _CONFIRMING)
            yield from self._controls(lead)
        untried, profile = self.untried(with_running=True), self.profile
        # If time is short, every fault is tried first, and only then are runs waited for until they exit.
        is_brief = (
            profile.ends and len(untried) * (profile.start_up + profile.duration) / self.baseline.jobs <= 0.7 * left
        )
        for experiment in untried:
            yield self._trial(experiment, is_brief and profile.duration < left / 2)
        yield from self._runs_alone()
        for lead in leads:
            yield from self._repeats(lead, _CONFIRMING)
            yield from self._shrinkings(lead)
        for lead in leads:
            is_shrinking = any(job.seeks == lead.best.defect.key and job.purpose == "shrink" for job in self.running)
            if not is_shrinking and not self.untried():
                yield from self._repeats(lead, _THOROUGH)
        for experiment in self.cut_short(with_running=True):
            yield self._trial(experiment, True)

    def _trial(self, experiment: Experiment, to_the_end: bool) -> tuple[float, Callable[[], Job]]:
        seconds = self.profile.duration if to_the_end else experiment.due + experiment.refusal + 2
        return seconds, lambda: Job("try", experiment=experiment, to_the_end=to_the_end)

    def _seeking(
        self, purpose: Literal["confirm", "shrink"], experiment: Experiment, claim: Claim
    ) -> tuple[float, Callable[[], Job]]:
        to_the_end = claim.defect.kind in OUTWARD and self.profile.ends
        habit = self.profile.habits.get(claim.defect.method)
        lingers = purpose == "confirm" and not claim.is_confirmed and habit is not None and habit.role.writes
        key = claim.defect.key
        return claim.seconds, lambda: Job(
            purpose,
            experiment=experiment,
            seeks=key,
            to_the_end=to_the_end,
            lingers=lingers,
            is_alone=self._needs_solitude(key),
        )

    def _repeats(self, lead: Lead, wanted: int) -> Iterator[tuple[float, Callable[[], Job]]]:
        claim = next((claim for claim in lead.claims if claim.is_sound), None)
        if not lead.best.defect.is_proven and lead.is_elusive:
            claim = lead.best if lead.best.is_confirmed else None
        elif claim is None and lead.best.defect.is_proven:
            claim = lead.best  # nothing shows it every time, but proof is proof
        if claim is None:
            return
        key = claim.defect.key
        under_way = sum(job.experiment == claim.experiment and job.seeks == key for job in self.running)
        if claim.runs + under_way < wanted and (wanted == _CONFIRMING or claim.runs >= _CONFIRMING):
            yield self._seeking("confirm", claim.experiment, claim)

    def _needs_solitude(self, key: Key) -> bool:
        """A storm is known by its rate, which drops when runs compete for the CPU."""
        return key[0] == STORM or key in self._crowded_out

    def _runs_alone(self) -> Iterator[tuple[float, Callable[[], Job]]]:
        """They are not shrunk: that takes long, and a shorter refusal would show a storm only on an idle machine."""
        for lead in (lead for key, lead in self.leads.items() if self._needs_solitude(key)):
            yield from self._repeats(lead, _CONFIRMING)
        for job in self.finished:
            experiment = job.experiment
            if (key := self._hidden_by_others(job)) is None or key[0] in self.dropped:
                continue
            retried = [other.experiment for other in self.finished if other.is_alone and other.seeks == key]
            is_known = key in self.leads and (self._needs_solitude(key) or self.leads[key].best.is_sound)
            if not (is_known or experiment in retried or len(retried) >= _MOST_TRIES_ALONE):
                self._crowded_out.add(key)
                make = partial(Job, "confirm", experiment=experiment, seeks=key, is_alone=True)
                yield experiment.due + experiment.refusal + 2, make

    def _hidden_by_others(self, job: Job) -> Key | None:
        """The defect that this run might have shown, had it been alone."""
        experiment, habit = job.experiment, self.profile.habits.get(job.experiment.method)
        if habit is None:
            return None
        if 0 < _EAGER_RATE * experiment.refusal <= job.run.firings.total():
            return STORM, habit.method
        # The revisions that it skipped may have gone to the writes of other runs.
        return (habit.role.gap, habit.method) if habit.role.gap and job.run.skips_ahead and not job.defects else None

    def _shrinkings(self, lead: Lead) -> Iterator[tuple[float, Callable[[], Job]]]:
        best = lead.best
        known = {job.experiment for job in (*self.finished, *self.running) if job.seeks in (None, best.defect.key)}
        for smaller in best.experiment.smaller() if best.is_confirmed else ():
            if smaller not in known:
                yield self._seeking("shrink", smaller, best)

    def _controls(self, lead: Lead) -> Iterator[tuple[float, Callable[[], Job]]]:
        best, baseline = lead.best, self.baseline
        under_way = sum(not clean.run.is_over for clean in baseline.runs)
        is_wanted = best.defect.kind in OUTWARD and best.is_sound and len(baseline.runs) < 3 * _CONTROLS
        if is_wanted and baseline.passed(best.seconds) + under_way < _CONTROLS:

            def make() -> Job:
                ending = 1.5 * self.profile.duration + self._patience
                clean = baseline.add(ending if self.profile.ends else best.seconds)
                return Job("learn", clean.run, clean)

            yield self.profile.duration if self.profile.ends else best.seconds, make


def _is_alike(one: Experiment, other: Experiment) -> bool:
    return one.name == other.name or one == other
