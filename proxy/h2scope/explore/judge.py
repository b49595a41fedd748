"""Judges one run under a fault: whether it is over, its defects, and what is merely worth knowing."""

import math
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from h2scope.events import Finding
from h2scope.explore.experiments import BLACK_HOLE, CLEAN_END, LONGEST_DEADLINE, STALL, Experiment
from h2scope.explore.profile import MethodUse, Profile, short_name
from h2scope.explore.transcript import Span, Transcript
from h2scope.state.units import counted, format_duration

STORM = "retry-storm"
ABANDONED, HANG, WRONG_EXIT, CRASH = "stream-abandoned", "hang", "exit-status", "crash"
# These show in the process and not on the wire. They can follow from any other bug, or from chance.
OUTWARD = (HANG, WRONG_EXIT, CRASH)

# After the client has recovered, for the findings to catch up; and more for a blow that has yet to land.
_GRACE = 1.5
_GRACE_FOR_A_BLOW = 4.0
_SLOW_RETURN = 3.0
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_ADVICE = {
    ABANDONED: "Open the stream again after any end that the program did not ask for, even one with the status OK. "
    "Otherwise fail, so that somebody notices.",
    HANG: "Make sure that every error reaches the code that waits, and give each wait a deadline.",
    WRONG_EXIT: "The command's own output should say which of its checks failed.",
    CRASH: "Run it under a debugger, with the same rule file.",
}


class Defect(NamedTuple):
    kind: str
    # Empty if it is the command's as a whole.
    method: str
    summary: str
    evidence: tuple[str, ...]
    advice: str
    # A finding shows that something wrong was done. The others rest on something that was not done in time.
    is_proven: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.method


@dataclass
class Hearing:
    experiment: Experiment
    run: Transcript
    profile: Profile
    patience: float
    # By method, the longest that this command has been seen to stay away before it came back.
    slowest_returns: Mapping[str, float]
    # Failing loudly counts too.
    is_strict: bool = False

    def is_over(self, to_the_end: bool, lingers: bool = False) -> bool:
        """`lingers`: it also waits for what could excuse a repeated write, such as the next beat of a heartbeat."""
        run, experiment = self.run, self.experiment
        if not run.connections:
            return run.now > 3 * self.profile.start_up + self.patience
        if not run.has_fired:
            return run.age > 2 * experiment.due + _GRACE_FOR_A_BLOW
        quiet = run.now - run.troubled_at
        if experiment.has(BLACK_HOLE):
            return run.reconnected_at > run.first_fired or run.now - run.first_fired >= self.patience
        if experiment.has(STALL) and not run.last_harm:
            return quiet > LONGEST_DEADLINE + _GRACE
        if to_the_end:
            return self._is_overdue()
        if run.now - run.first_fired > 4 * self.patience:
            return True
        if waits := [self._wait_for(habit) for habit in self._owed()] + [self.patience] * self._owes_more():
            return quiet >= max(wait if wait <= 3 * self.patience else self.patience for wait in waits)
        calm_since = max([run.troubled_at, run.first_fired + experiment.refusal, *self._return_times().values()])
        grace = _GRACE if run.firings.total() >= experiment.firings else _GRACE_FOR_A_BLOW
        for method, at in self._return_times().items():
            if (habit := self.profile.habits.get(method)) and habit.role.writes and not habit.streams:
                grace = max(
                    grace, min(self.patience, 1.5 * (at - run.first_fired) + _GRACE), lingers * self.patience / 2
                )
        return run.now - calm_since >= grace

    def defects(self) -> list[Defect]:
        """What the wire shows explains what the process does, so the outward signs count only without it."""
        is_silenced = self.experiment.has(BLACK_HOLE) or (self.experiment.has(STALL) and not self.run.last_harm)
        if not self.run.has_fired or self.run.background_status or is_silenced:
            return []
        named = {defect.key: defect for defect in self._from_findings()}
        blamed = {defect.method for defect in named.values() if self._is_about_absence(defect)}
        absent = [defect for defect in self._from_absences() if defect.method not in blamed]
        return [*named.values(), *absent] or list(self._from_the_process())

    def traits(self) -> Iterator[str]:
        """Each completes "The command ...", and is asked for only where there is no defect."""
        run = self.run
        if not run.has_fired:
            return
        if run.wants_compacted:
            yield "asks again for a revision that it was told is compacted, which a real server refuses every time"
        if self.experiment.has(BLACK_HOLE):
            if run.reconnected_at > run.first_fired or run.status:
                yield "notices a silent connection"
            elif run.now - run.first_fired >= _SLOW_RETURN:
                yield f"keeps a silent connection for at least {run.now - run.first_fired:.0f}s"
        elif run.status:
            yield f"fails loudly, with {status_words(run.status)}"
        elif run.status == 0 and self._ended_early():
            yield "exits early, with status 0"
        else:
            for habit in self._owed():
                if habit.streams:
                    yield f"had not opened {habit.name} again when the run ended, which was too soon to judge"
            for method, seconds in self.returns().items():
                if seconds >= _SLOW_RETURN:
                    yield f"takes {seconds:.0f}s to call {short_name(method)} again"

    def returns(self) -> dict[str, float]:
        """By lasting stream, how long it took to come back after the last harm."""
        habits, harms = self.profile.habits, self.run.last_harm
        return {
            method: max(0.0, at - harms[method])
            for method, at in self._return_times().items()
            if method in habits and habits[method].streams
        }

    def _return_times(self) -> dict[str, float]:
        times = {
            method: min((span.started for span in self._back(method)), default=None) for method in self.run.last_harm
        }
        return {method: at for method, at in times.items() if at is not None}

    def _since_harm(self, method: str) -> Iterator[Span]:
        """A client that is told of a drain can open the new stream before the old one ends."""
        run, harmed_at = self.run, self.run.last_harm.get(method, self.run.troubled_at)
        return (one for one in run.spans(method) if one.started > run.first_fired and one.ended > harmed_at)

    def _back(self, method: str) -> Iterator[Span]:
        """A stream that is opened again and carries nothing has not come back, unless it never carries anything."""
        habit = self.profile.habits.get(method)
        is_mute = habit is not None and any(not span.answers for span in habit.streams)
        return (span for span in self._since_harm(method) if span.was_served or (is_mute and not span.by_server))

    def _owed(self) -> Iterator[MethodUse]:
        """The streams and the steady calls that a clean run would have now, and that this run has not."""
        for method, habit in self.profile.habits.items():
            if habit.is_open_ended:
                if method in self.run.last_harm and not any(self._back(method)):
                    yield habit
            elif habit.rhythm is not None and self._is_aimed_at(method) and not any(self._since_harm(method)):
                yield habit

    def _owes_more(self) -> bool:
        """A watch among others on its stream, or a connection whose calls cannot be seen."""
        return self.run.lost_watches > 0 or (self.profile.is_blind and self.run.reconnected_at <= self.run.last_fired)

    def _is_aimed_at(self, method: str) -> bool:
        return method in self.run.last_harm or not self.experiment.method

    def _wait_for(self, habit: MethodUse) -> float:
        return max(self.patience, self._its_own_pace(habit))

    def _its_own_pace(self, habit: MethodUse) -> float:
        """A client may well wait until it has something to send."""
        if habit.role.renews and self.profile.ttls:
            return self.profile.ttls[-1] + 0.5
        if not habit.streams:
            return 3 * (habit.rhythm or 0.0)
        first = habit.streams[0]
        life = min(first.ended, self.profile.duration) - first.started
        return 2 * life / (first.requests - 1) if first.requests > 1 and not habit.role.endless else 0.0

    def _shortest_absence(self, habit: MethodUse) -> float:
        """A command that ends by itself cannot be given the whole patience, so it is held to its own habits."""
        if self.run.status is None or self.experiment.reach > 1:  # libraries take their time over a new connection
            return self._wait_for(habit)
        slowest = self.slowest_returns.get(habit.method)
        usual = _SLOW_RETURN if slowest is None else max(2.0, 0.5 + 4 * slowest)
        return max(min(self.patience, usual + 2 * self.experiment.refusal), self._its_own_pace(habit))

    def _ended_early(self) -> bool:
        run, profile = self.run, self.profile
        if not profile.ends:
            return run.age < profile.duration
        return run.age < 0.8 * profile.duration - 0.2 and (run.successes < profile.successes or not profile.successes)

    def _gave_up(self) -> bool:
        """It stopped and said so, rather than go on without what it had lost."""
        run = self.run
        if run.status is None or not (self._ended_early() or not self.profile.ends or self._ended_at_once()):
            return False
        return run.status != 0 or (run.complaint_delay < math.inf and not self.profile.complains)

    def _ended_at_once(self) -> bool:
        return self.run.now - self.run.troubled_at < 1.0

    def _is_about_absence(self, defect: Defect) -> bool:
        role = self.profile.habits[defect.method].role if defect.method in self.profile.habits else None
        return role is not None and defect.kind != STORM and (role.renews or defect.kind == role.abandoned)

    def _from_findings(self) -> Iterator[Defect]:
        for finding in self.run.findings.values():
            if finding.withdrawn or (method := self._accused(finding)) is None:
                continue
            defect = Defect(finding.kind, method, finding.summary, tuple(finding.evidence), finding.advice)
            if self._is_no_stranger(finding, method):
                line = (
                    "with no fault, the command opens no such stream at that time, so the new "
                    "one took the old one's place"
                )
                yield defect._replace(is_proven=True, evidence=(*defect.evidence, line))
            elif not self._is_about_absence(defect):
                yield from [defect._replace(is_proven=True)] * (finding.confidence != "possible")
            elif not self._gave_up() and not self._is_excused(self.profile.habits[method], finding):
                yield defect

    def _is_no_stranger(self, finding: Finding, method: str) -> bool:
        """The proxy alone cannot tell a client on a new connection from another client. The clean runs can."""
        habit, struck_at = self.profile.habits.get(method), self.run.first_fired - self.run.connected_at
        if habit is None or [one.cause for one in finding.candidates[1:]] != [habit.role.stranger]:
            return False
        is_known = self.profile.ends or self.profile.duration > struck_at + _SLOW_RETURN
        return is_known and all(span.started < struck_at for span in (*habit.streams, *habit.calls))

    def _is_excused(self, habit: MethodUse, finding: Finding) -> bool:
        if habit.role.renews:
            # gRPC's own pause between two attempts to connect can outlast a short lease.
            return finding.confidence == "possible" or any(blow.at == "connect" for blow in self.experiment.blows)
        # The finding cannot know how soon this command usually returns.
        return self.run.now - self.run.troubled_at < self._shortest_absence(habit)

    def _accused(self, finding: Finding) -> str | None:
        """The method that a finding about the client concerns. None if the finding is about something else."""
        methods = [
            habit.method
            for habit in self.profile.habits.values()
            if finding.kind == STORM or habit.role.is_blamed(finding)
        ]
        if len(methods) < 2:
            return methods[0] if methods else None
        calls = (span for span in self.run.all_spans() if (span.conn, span.stream) == (finding.conn, finding.stream))
        named = (method for method in sorted(methods, key=len, reverse=True) if method in finding.summary)
        return next((span.method for span in calls), None) or next(named, self.experiment.method)

    def _from_absences(self) -> Iterator[Defect]:
        run = self.run
        for habit in () if self._gave_up() else self._owed():
            if not habit.streams:
                continue
            harmed_at = run.last_harm[habit.method]
            # In a clean run, the client may have wanted it for only so much longer.
            wanted = max(span.ended for span in habit.streams) - (harmed_at - run.connected_at)
            away = run.now - harmed_at
            if min(away, wanted) >= self._shortest_absence(habit):
                summary = f"the command went on without its {habit.name} stream, and never got it back"
            elif run.status == 0 and self._walked_away(habit, wanted):
                summary = f"the command lost its {habit.name} stream, and exited with status 0 as if it had finished"
            else:
                continue
            tries = sum(1 for _ in self._since_harm(habit.method))
            since = f"{counted(tries, 'new call')} of that method got no answer" if tries else "no new one was opened"
            evidence = (
                f"the fault ended {habit.method}, and in the {format_duration(away)} that followed {since}",
                "with no fault, the command keeps that stream open",
            )
            yield Defect(habit.role.abandoned or ABANDONED, habit.method, summary, evidence, _ADVICE[ABANDONED])

    def _walked_away(self, habit: MethodUse, wanted: float) -> bool:
        """For all that is known of another service, the status OK does mean that a stream's work is done."""
        is_misled = self.experiment.has(CLEAN_END) and not habit.role.endless
        cut_short = self.run.age < self.profile.duration / 2
        return cut_short and self._ended_at_once() and wanted >= 1.0 and not is_misled

    def _from_the_process(self) -> Iterator[Defect]:
        run, profile = self.run, self.profile
        after = format_duration(max(0.0, run.now - run.troubled_at))
        usual = f"exits with status 0 after {format_duration(profile.duration)}" if profile.ends else "keeps running"
        kind, evidence = HANG, [f"with no fault, it {usual}"]
        if run.status is not None and -run.status in _CRASHES:
            kind, summary = CRASH, f"the command crashed, with {status_words(run.status)}"
        elif run.status and (carried_on := self._carried_on()):
            kind, summary = (
                WRONG_EXIT,
                f"the command got past the fault, and then failed with {status_words(run.status)}",
            )
            evidence.insert(0, f"{carried_on}, and it exited {after} after the fault")
        elif run.status and self.is_strict:
            kind, summary = WRONG_EXIT, f"the command failed, with {status_words(run.status)}"
            evidence.insert(0, f"it exited {after} after the fault")
        elif run.status is not None:
            return
        elif self._is_overdue():
            summary = "the command never finished"
            evidence.insert(0, f"it was still running {after} after the fault")
        elif stopped := [
            one for one in self._owed() if not one.streams and run.now - run.troubled_at >= self._wait_for(one)
        ]:
            summary = f"the command stayed alive, but stopped calling {stopped[0].name}"
            rhythm = format_duration(stopped[0].rhythm or 0.0)
            evidence = [
                f"it made no such call in the {after} after the fault",
                f"with no fault, it calls every {rhythm} or sooner",
            ]
        else:
            return
        yield Defect(kind, "", summary, tuple(evidence), _ADVICE[kind])

    def _carried_on(self) -> str | None:
        """How it shows that a failure is more than the injected error, passed on."""
        run, profile, back = self.run, self.profile, self._return_times()
        # A fault that ends no call, such as a cancelled watch, can follow the return and be the one that it reports.
        if not back or len(back) < len(run.last_harm) or run.last_fired > max(back.values()):
            return None
        was_retried = run.successes + run.harms > profile.successes or not profile.ends or self.returns()
        if run.complaint_delay < 0.5 and not profile.complains and not was_retried:
            return None  # it reported the error then, and kept its verdict for the end
        did_it_all = profile.ends and not self._ended_early() and run.successes + run.harms >= profile.successes
        # A library can resume a stream by itself while it fails the program's other calls unseen.
        steady = (method for method, habit in profile.habits.items() if habit.rhythm is not None)
        went_on = run.now - max(back.values()) >= 1.0 and all(any(self._back(method)) for method in steady)
        only_a_stream = len(back) == len(self.returns()) == 1 and self.experiment.reach == 1
        if did_it_all or went_on or only_a_stream:
            return f"{' and '.join(sorted(map(short_name, back)))} worked again"
        return None

    def _is_overdue(self) -> bool:
        run, profile = self.run, self.profile
        if not profile.ends or run.age < 1.5 * profile.duration + self.patience + self.experiment.refusal:
            return False
        latest = max((span.ended for span in run.all_spans() if span.ok and not span.harmed), default=-math.inf)
        is_only_slow = run.successes <= profile.successes and run.now - latest < self.patience
        return not is_only_slow and (run.now - run.troubled_at >= self.patience or run.age > 4 * self.patience)


def status_words(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return f"the signal {signal.Signals(-status).name if -status in list(signal.Signals) else -status}"
