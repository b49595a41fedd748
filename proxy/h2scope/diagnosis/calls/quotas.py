"""Busy streams that die at the same total, whatever their age."""

from collections import deque
from dataclasses import replace

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.calls.separators import outgrown
from h2scope.diagnosis.calls.spells import failure_key
from h2scope.diagnosis.calls.timeouts import AGE_LIMIT, STREAM_TIMEOUT
from h2scope.diagnosis.cause import Kind, Outcome, Resolved, rival
from h2scope.diagnosis.contrast import Traits, clocks_differ, passed_round_size, same_total
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains
from h2scope.diagnosis.measures import MEASURES
from h2scope.state.observations import Failed
from h2scope.state.recent import Recent
from h2scope.state.timers import AT_ONCE, is_round
from h2scope.state.units import format_duration

_REMEMBERED = 16
_BY_TIME = rival(AGE_LIMIT, "a timer caps the age of a call", "send at half the pace: a timer keeps the age")

# fmt: off
STREAM_QUOTA = Kind("stream-quota", "warning",
    "Busy streams are ended when they have carried the same number of bytes. It is `likely` when that repeats at "
    "different ages, or repeats just past a round size at an age that no timer would have.",
    "A limit on the size of a body, in the server or a proxy, counts all the messages of a stream together. Remove it "
    "for gRPC, or have the client open a new stream before then.", rivals=[
        rival("stream-quota", "a limit on a body's size counts the whole stream",
            "send at half the pace: it keeps the total"),
        rival(failing.RESET, "the server behind it failed just then",
            "see whether the next stream dies at the same total")])
# fmt: on


class Quotas(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._failures: Recent[deque[Traits]] = Recent(desk.limits.findings)

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        ending, listener = call.ending, call.link.listener.name
        if ending.by != "upstream" or ending.rule or ending.how not in ("rst_stream", "http", "end_stream"):
            return None
        latest, how = self.desk.samples.traits(call), str(ending)
        if not latest.growing or call.at_deadline:
            return None
        failures = self._failures.set((listener, how), self._failures.get((listener, how)) or deque(maxlen=_REMEMBERED))
        # Streams that ended together agree on much, whatever ended them.
        earlier = [one for one in failures if call.at - one.at > AT_ONCE / 5]
        failures.append(latest)
        measure, alike = same_total([*earlier, latest]) or ("", [])
        total, step = latest.readings[measure], latest.growing[measure]
        if len(alike) <= len(earlier) // 2 or self.desk.samples.furthest(listener, measure, call.at) > total:
            return None
        round_size, settings = passed_round_size(total, step), self.desk.settings(call.link, call, [measure])
        ages = [one.age for one in alike]
        # A product that is known to have the one and not the other settles it.
        could_be_timer = is_round(call.age) and not (settings and not self.desk.settings(call.link, call, ["age"]))
        if len(alike) > 1 and clocks_differ(alike):
            is_likely = len(alike) >= (2 if round_size else 3)
        elif round_size and (settings or len(alike) > 1):
            is_likely = len(alike) > 1 and not could_be_timer
        else:
            return None
        when = MEASURES[measure].tell(round_size or total)
        summary = f"{call.sender} ended {call.method} with {how} {when}" + ", as it does each time" * is_likely
        evidence = call.lines()
        if len(alike) > 1:
            span = f"{format_duration(min(ages))} to {format_duration(max(ages))}"
            evidence.insert(0, f"{len(alike)} streams died at that total, at ages of {span}")
        verdict = STREAM_QUOTA.seen(summary, evidence, "likely" if is_likely else "possible", key=how)
        if could_be_timer and not is_likely:
            verdict = replace(verdict, candidates=[*STREAM_QUOTA.rivals, _BY_TIME])
        verdict = self.desk.pin(verdict, call.link, call, {measure: ((round_size or total - 3 * step), total)})
        outcomes: list[Outcome] = [replace(verdict, disproof=outgrown(measure, total * 1.2 + 3 * step, call.route))]
        if is_likely:
            why = "these streams die at the same total, which is a quota"
            outcomes += [
                Resolved(STREAM_TIMEOUT, listener, how, why),
                Resolved(failing.FAILING_CALLS, listener, failure_key(call, failing.RESET), why),
            ]
        return outcomes
