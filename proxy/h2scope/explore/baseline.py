"""The clean runs: how many are needed, when each has shown enough, and which checks they leave standing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from h2scope.catalogue import Role
from h2scope.explore.judge import CRASH, HANG, WRONG_EXIT, status_words
from h2scope.explore.profile import Profile, last_novelty, learn, was_answered
from h2scope.explore.transcript import Transcript
from h2scope.state.units import format_duration

_FIRST_RUNS = 3
_RUNS_ALONE = 2
# Start-up has settled once no new method has been called for this long.
_CALM = 3.0
_LONGEST_SETTLING = 10.0


@dataclass
class CleanRun:
    # How long to watch it after start-up has settled, counted from its first connection.
    limit: float
    is_alone: bool = False
    run: Transcript = field(default_factory=Transcript)


class Baseline:
    def __init__(self, role_of: Callable[[str], Role], jobs: int, budget: float, uses_id: bool) -> None:
        self.jobs = jobs
        self.runs: list[CleanRun] = []
        # Runs that failed before their fault had fired.
        self.stray_failures = 0
        # Runs side by side failed, and runs alone did not.
        self.needs_solitude = False
        self._role_of = role_of
        self._budget = budget
        self._uses_id = uses_id

    def profile(self) -> Profile:
        return learn([clean.run for clean in self.runs if not clean.run.has_failed], self._role_of)

    def next_run(self, running: int) -> CleanRun | None:
        """One of the first runs stays on, to learn whether the command ever ends and what it does late."""
        limits = (self._budget / 3, self._budget / 8, 0.0) if self.jobs > 1 else (self._budget / 8, 0.0)
        if self.is_in_doubt():
            failed_after = max(clean.run.age for clean in self._failed())
            return None if running else self.add(1.5 * failed_after + 2, is_alone=True)
        if len(self.runs) < min(len(limits), max(2, self.jobs), _FIRST_RUNS) and not self.needs_solitude:
            return self.add(limits[len(self.runs)])
        return None

    def add(self, limit: float, is_alone: bool = False) -> CleanRun:
        self.runs.append(CleanRun(limit, is_alone))
        return self.runs[-1]

    def is_over(self, clean: CleanRun) -> bool:
        run = clean.run
        if run.background_status:
            return True
        if not was_answered(run):
            is_hopeless = any(finding.severity == "error" for finding in run.findings.values()) and run.age >= _CALM
            return is_hopeless or run.now >= 0.75 * self._budget
        return self._has_settled(run) and run.age >= clean.limit

    def is_ready(self) -> bool:
        """Whether faults can be tried."""
        first = [clean.run for clean in self.runs[:_FIRST_RUNS]]
        has_settled = all(run.is_over or self._has_settled(run) for run in first)
        return has_settled and any(self._passes()) and not self.is_in_doubt() and not self._awaits_a_rival()

    def is_in_doubt(self) -> bool:
        """A clean run has failed, and only runs alone can show whether the others got in its way."""
        alone = [clean for clean in self.runs if clean.is_alone and clean.run.is_over]
        if not self._failed() or len(alone) >= _RUNS_ALONE or self._awaits_a_rival():
            return False
        return not self._was_outlived() or (not self._uses_id and self.jobs > 1)

    def review(self) -> bool:
        """After a clean run has ended. True if all that ran side by side must be forgotten."""
        alone = [clean for clean in self.runs if clean.is_alone and clean.run.is_over]
        if len(alone) < _RUNS_ALONE or any(clean.run.has_failed for clean in alone) or self._uses_id or self.jobs == 1:
            return False
        self.runs, self.jobs, self.needs_solitude, self.stray_failures = alone, 1, True, 0
        return True

    def passed(self, age: float) -> int:
        """How many have ended well, or have been watched for this long."""
        return sum(run.is_over and (run.status == 0 or run.age >= age) for run in self._passes())

    def dropped_checks(self, profile: Profile, patience: float) -> dict[str, str]:
        """By kind, why it cannot count as a bug of this command."""
        dropped = {}
        for clean in self.runs:
            for finding in clean.run.findings.values():
                if not finding.withdrawn and finding.confidence != "possible":
                    dropped[finding.kind] = "it is also found with no fault"
            if profile.ends and clean.run.status is None and clean.run.age >= 1.5 * profile.duration + patience / 2:
                dropped[HANG] = "the command sometimes runs on with no fault"
        if self._failed() or self.stray_failures:
            dropped |= dict.fromkeys((WRONG_EXIT, CRASH), "the command sometimes fails with no fault")
        return dropped

    def obstacle(self, is_final: bool) -> str | None:
        """Why nothing can be learnt of this command, once that is known."""
        if not is_final and (self.is_in_doubt() or not all(clean.run.is_over for clean in self.runs)):
            return None
        if (failed := self._failed()) and not self._was_outlived():
            return self._failure(failed[-1].run, len(failed))
        if not self.runs or any(self._passes()):
            return None
        run = max((clean.run for clean in self.runs), key=lambda run: run.now)
        if run.connections:
            return "the server answered none of the command's calls" + _diagnosis(run) + _last_words(run.output)
        when = f"in {format_duration(run.now)}" if run.status is None else "before it exited"
        advice = "Give it {addr} as the server's address" + (", or raise --budget." if run.status is None else ".")
        return f"the command did not connect to the proxy {when}. {advice}" + _last_words(run.output)

    def _failure(self, run: Transcript, count: int) -> str:
        runs = f"{count} runs of {len(self.runs)}" if count > 1 else "a run"
        if run.background_status and not run.status:
            status = status_words(run.background_status)
            return f"a --background command fails, with {status}" + _last_words(run.background_output)
        return (
            f"the command fails with no fault injected: {runs} ended with {status_words(run.status or 0)}"
            + _diagnosis(run)
            + _last_words(run.output)
        )

    def _failed(self) -> list[CleanRun]:
        return [clean for clean in self.runs if clean.run.has_failed]

    def _passes(self) -> Iterator[Transcript]:
        return (clean.run for clean in self.runs if not clean.run.has_failed and was_answered(clean.run))

    def _was_outlived(self) -> bool:
        """Some clean run got further than those that failed."""
        age = min((clean.run.age for clean in self._failed()), default=math.inf)
        return any(run.status == 0 or run.age >= 1.5 * age + 2 for run in self._passes())

    def _awaits_a_rival(self) -> bool:
        is_running = any(not clean.run.is_over and not clean.is_alone for clean in self.runs)
        return bool(self._failed()) and is_running and not self._was_outlived()

    def _has_settled(self, run: Transcript) -> bool:
        calm, longest = min(_CALM, self._budget / 8), min(_LONGEST_SETTLING, self._budget / 4)
        return was_answered(run) and run.age >= min(last_novelty(run) + calm, longest)


def _diagnosis(run: Transcript) -> str:
    grave = [finding for finding in run.findings.values() if finding.severity != "info" and not finding.withdrawn]
    return f"\nh2scope found {grave[0].kind}: {grave[0].summary}" if grave else ""


def _last_words(output: bytes) -> str:
    lines = output.decode("utf-8", "replace").strip().splitlines()[-8:]
    return "".join(f"\n  {line}" for line in lines).replace("\n", "\nIts last output:\n", 1)
