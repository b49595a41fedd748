"""Streams that a timer ended, and responses that stopped without their trailers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.calls.cuts import DRAINED
from h2scope.diagnosis.calls.spells import failure_key
from h2scope.diagnosis.cause import Cause, Kind, Outcome, ProbeWish, Resolved, Verdict, rival
from h2scope.diagnosis.contrast import Traits, same_total
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.measures import CLOCKS, MEASURES, readings_of
from h2scope.diagnosis.occurrences import Occurred
from h2scope.diagnosis.pinning import around, fitting
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.diagnosis.signs import ends
from h2scope.events import Candidate
from h2scope.state import observations
from h2scope.state.observations import (
    AboutCall,
    AboutLink,
    Concluded,
    Ended,
    Failed,
    Observation,
    RuleFired,
    SeenLink,
    Succeeded,
    Tick,
)
from h2scope.state.recent import Recent
from h2scope.state.timers import AT_ONCE, SHORTEST_TIMER, Timer, TimerSpotter, is_round
from h2scope.wire import codes

# A server that is stopping ends its streams and then, within this long, the connection.
_SHUTDOWN_FOLLOWS = 0.5
_PROBE_TAKES = 2.0
_TOO_YOUNG_TO_DOUBT = 0.05
_MOST_DOUBTS = 256
_CLIENT_HABIT = 3
_STEADY = 5

# A product can add its own words for it.
SAYS_TIMEOUT = ends("http", http=[408, 504])
_BY_CHANCE = rival(failing.RESET, "the server behind it failed just then", "read the sender's log at this time")
_BY_TOTAL = rival("stream-quota", "a limit on a body's size counts the whole stream", "send at half the pace")
# fmt: off
STREAM_TIMEOUT = Kind("stream-timeout", "warning",
    "A stream was ended at a time that points to a timer. h2scope compares four clocks: silence both ways, silence of "
    "the response, silence of an open request, and age. It is `likely` when a round value repeats, when any value "
    "comes three times, when the answer itself says that time ran out, or when a rule ended the stream. Otherwise it "
    "is `possible`, since one round value can be chance.",
    "Raise or remove the idle timeout of the proxy or load balancer on the way ({idle-timeout}), or send messages "
    "more often than that ({heartbeat}). PINGs do not count. {long-wait}", rivals=[
        rival("stream-timeout", "a timer ended it", "a timer will end the next stream at the same value"), _BY_CHANCE])
AGE_LIMIT = Cause("stream-age-limit", STREAM_TIMEOUT,
    "Remove the cap on a request's total time in the proxy on the way ({total-timeout}).", rivals=[
        rival("stream-age-limit", "a timer ended it", "a timer will end the next stream at the same age"), _BY_CHANCE])
TIMER_IN_FRONT = Cause("timer-in-front", STREAM_TIMEOUT,
    "If a proxy is in front of h2scope, raise its read timeout. A second h2scope in front of it "
    "would show its resets.", severity="info", confidence="possible", key="client", rivals=[
        rival("timer-in-front", "a proxy in front has a timer", "run a second h2scope in front of it"),
        rival("client-cancels", "the client cancels on a timer of its own", "look for that value in the client")])
MISSING_TRAILERS = Kind("missing-trailers", "error",
    "A response with HTTP status 200 ended without a gRPC status. A web page answered, or a hop drops trailers.",
    "gRPC's status travels in trailers, so every hop must speak HTTP/2 and pass them on ({pass-grpc}). A proxy also "
    "ends a response this way when its backend dies or its timer runs out.")
# fmt: on


@dataclass(eq=False)
class _Doubt:
    """A verdict that the next moments may overturn, since a restart ends streams just as a timer does."""

    call: Failed
    verdict: Verdict
    # The call's connection as it was last observed.
    link: SeenLink

    def settled(self, verdict: Verdict) -> Verdict:
        conn, stream = self.link.id, self.call.id
        occurred = [Occurred(self.call.at, conn, stream)]
        return replace(verdict, listener=self.link.listener.name, conn=conn, stream=stream, occurred=occurred)

    def as_restart(self, what: str) -> Verdict:
        return self.settled(DRAINED.seen(f"{self.call.sender} ended {self.call.method} {what}", self.call.lines()))


class Timeouts(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._timers = TimerSpotter(desk.limits.findings)
        self._latest: Recent[Traits] = Recent(desk.limits.findings)
        self._doubts: list[_Doubt] = []
        # By rule, whether it fires on a clock. One that does not can still hit a stream at a round age.
        self._is_timed: Recent[bool] = Recent(desk.limits.findings)

    @sees(RuleFired)
    def fired(self, seen: RuleFired) -> None:
        self._is_timed.set(seen.rule, seen.on_a_clock)

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        ending, says_so = call.ending, self.desk.rows.shows(SAYS_TIMEOUT, call)
        # Go's HTTP server gives an empty 200 for a handler that returns without a word, as on a shutdown.
        is_empty = ending.http_status == 200 and not (call.content_type or call.response.bytes)
        just_stopped = ending.how == "end_stream" and (is_empty or call.content_type.startswith("application/grpc"))
        is_abrupt = just_stopped or says_so or (ending.how == "rst_stream" and not call.at_deadline)
        if ending.by == "client" or not (is_abrupt or (not call.at_deadline and self._is_timer_of_product(call))):
            return None
        may_be_timed = ending.by != "proxy" or self._is_timed.get(ending.rule) or says_so
        may_be_timed = may_be_timed and not (just_stopped and self._is_stopping(call))
        verdict, is_timer = self._timed_out(call, says_so) if may_be_timed else (None, False)
        if verdict is not None and is_timer:
            # The first of these may have had no explanation yet.
            key = failure_key(call, self.desk.rows.closest(failing.FAILING_CALLS, call)[0])
            why = "these calls end at the same time, which is a timer"
            return [verdict, Resolved(failing.FAILING_CALLS, key=key, withdrawn=why)]
        if verdict is None and (just_stopped or (ending.code == codes.NO_ERROR and ending.answered)):
            summary = f"{call.sender} ended the response to {call.method} without a gRPC status"
            verdict = MISSING_TRAILERS.seen(summary, call.lines(), "certain")
            return self._doubted(call, verdict)
        return None if verdict is None else self._doubted(call, verdict)

    def _doubted(self, call: Failed, verdict: Verdict) -> list[Outcome]:
        if call.ending.rule is not None or call.age < _TOO_YOUNG_TO_DOUBT or len(self._doubts) >= _MOST_DOUBTS:
            return [verdict]
        self._doubts.append(_Doubt(call, verdict, call.link))
        wish = ProbeWish(call.link.listener.name, "a stream was ended; is the server still there?")
        return [wish] if call.link.product else []

    @sees(Ended)
    def cancelled(self, call: Ended) -> list[Verdict]:
        """Behind a proxy, its timer looks like a client that cancels or leaves."""
        if call.ending.by != "client" or not call.ending.routine or call.timeout or not call.grpc or call.idle < 1:
            return []
        timer = self._timers.add((call.link.listener.name, "client", call.ending.how), {"idle": call.idle}, call.at)
        if timer is None or timer.occasions < _CLIENT_HABIT:
            return []
        summary = f"the client keeps ending {call.method} {_when(timer)}; if it is a proxy, that is its timer"
        return [TIMER_IN_FRONT.seen(summary, [f"the same on {timer.occasions} occasions", *call.lines()])]

    @sees(observations.StillOpen, observations.WentAway, observations.Closed)
    def follow(self, seen: AboutLink) -> None:
        for doubt in self._doubts if seen.link.closed_by or seen.link.upstream.goaway else ():
            if doubt.link.id == seen.link.id:
                doubt.link = seen.link

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Verdict]:
        listener, facts = seen.wish.listener, seen.facts
        for doubt in [doubt for doubt in self._doubts if doubt.link.listener.name == listener]:
            verdict = doubt.verdict
            if not facts.connected or (facts.grpc is not None and facts.grpc.is_unserved):
                self._timers.forget((listener, verdict.key))
                verdict = doubt.as_restart("when the server behind it went away, as on a restart")
            elif facts.served_right_after(doubt.call.at, seen.at) and verdict.confidence == "possible":
                # That rules out one rival, but one reset in eight comes at a round value by chance.
                evidence = [*verdict.evidence, "the server answered a probe right afterwards, so it did not restart"]
                verdict = doubt.settled(replace(verdict, evidence=evidence))
            else:
                continue
            self._doubts.remove(doubt)
            yield verdict

    @sees(Tick, Concluded)
    def settle(self, seen: Observation) -> Iterator[Verdict]:
        for doubt in list(self._doubts):
            link, at = doubt.link, doubt.call.at
            patience = _PROBE_TAKES if self.desk.may_probe and link.product else _SHUTDOWN_FOLLOWS
            if isinstance(seen, Tick) and seen.at - at < patience:
                continue
            self._doubts.remove(doubt)
            closed = link.closed_by == "upstream" and link.closed_at - at < _SHUTDOWN_FOLLOWS
            went_away = link.upstream.goaway and abs(link.upstream.goaway.at - at) < _SHUTDOWN_FOLLOWS
            if link.upstream_left_first and (closed or went_away):
                self._timers.forget((link.listener.name, str(doubt.call.ending)))
                yield doubt.as_restart("and left, as on a restart")
            else:
                yield doubt.settled(doubt.verdict)

    def _is_stopping(self, call: Failed) -> bool:
        """A server that stops ends hundreds of streams, and some of their ages agree by chance."""
        link = call.link
        if link.upstream.goaway and call.at - link.upstream.goaway.at < _SHUTDOWN_FOLLOWS:
            return True
        return not link.product and self.findings.standing(UPSTREAM_DOWN, link.listener.name) is not None

    def _is_timer_of_product(self, call: Failed) -> bool:
        """Some timers end a call with an answer, as other causes do too."""
        return call.age >= SHORTEST_TIMER and any(own.ends for own in self.desk.settings(call.link, call, CLOCKS))

    def _same_total(self, call: Failed, how: str) -> Candidate | None:
        """Streams at one pace also agree on their totals. Only a round age then speaks for the timer."""
        key, traits = (call.link.listener.name, how), Traits.of(call, frozenset())
        before = self._latest.get(key)
        self._latest.set(key, traits)
        found = same_total([before, traits]) if before and not is_round(call.age) else None
        return _BY_TOTAL if found and len(found[1]) > 1 else None

    def _timed_out(self, call: Failed, says_so: bool) -> tuple[Verdict | None, bool]:
        """Also whether it surely is a timer, even if it is open which."""
        link, how, readings = call.link, str(call.ending), _telling_clocks(call)
        timer = self._timers.add((link.listener.name, how), readings, call.at)
        if timer is None and not says_so:
            return None, False
        timer = timer or Timer("response", call.response_silence, 1, tuple(readings))
        # A silence that began with the call reads the same as its age. The upstream's settings say which it counts.
        known = self.desk.settings(link, call, timer.clocks)
        known = known or fitting(self.desk.rows, link.makers.suspects, call, timer.clocks)
        if known and "age" in timer.clocks and all("age" in own.measures for own in known):
            timer = replace(timer, clock="age", seconds=call.age)
        summary, evidence = f"{call.sender} ended {call.method} with {how} {_when(timer)}", call.lines()
        if timer.clock == "age" and call.age - call.idle >= AT_ONCE:
            summary += ", though it was not idle"
        if timer.is_confirmed:
            evidence.insert(0, f"the same on {timer.occasions} separate occasions, which marks a timer")
        elif not says_so:
            summary += ", which looks like a timer"
        pinged_at = max(link.client.ping_times, default=0.0)
        if call.at - timer.seconds < pinged_at <= link.client.ping_answered_at and timer.clock != "age":
            evidence.append("PINGs were answered meanwhile, so keepalive does not hold this timer off")
        cause = AGE_LIMIT if timer.clock == "age" else STREAM_TIMEOUT
        is_likely = timer.is_confirmed or says_so or call.ending.rule
        # It cannot recur sooner than it takes to run out.
        verdict = cause.seen(
            summary, evidence, "likely" if is_likely else "possible", key=how, lasts=max(300, timer.seconds * 3)
        )
        if "age" in timer.clocks and (quota := self._same_total(call, how)) and not (says_so or call.ending.rule):
            verdict = replace(verdict, candidates=[AGE_LIMIT.rivals[0], quota])
        # One that is confirmed may be for some calls only, and it is seen to be gone when it stops recurring.
        verdict = verdict if is_likely else replace(verdict, disproof=partial(_outlived, call.route, timer))
        bounds = around({clock: readings[clock] for clock in timer.clocks})
        return self.desk.pin(verdict, link, call, bounds), bool(is_likely)


def _telling_clocks(call: Failed) -> dict[str, float]:
    """A silence no longer than the call's usual pause between messages is not what ended it."""
    sent, received = call.request.messages, call.response.messages
    messages = {"idle": sent + received, "request": sent, "response": received, "age": 0}
    return {
        clock: seconds
        for clock, seconds in readings_of(call, *CLOCKS).items()
        if messages[clock] < _STEADY or (call.at - call.known_since - seconds) / (messages[clock] + 1) < seconds * 0.9
    }


def _outlived(route: str, timer: Timer, call: AboutCall) -> str | None:
    readings = readings_of(call, *CLOCKS)
    if isinstance(call, Succeeded) and call.request.messages <= 1 and call.response.messages <= 1:
        readings |= dict.fromkeys(("idle", "response"), call.age)  # all of its time was spent waiting for the reply
    if call.route != route or any(readings.get(clock, 0) < timer.seconds * 1.2 + 0.5 for clock in timer.clocks):
        return None
    lived = MEASURES[timer.clock].tell(readings[timer.clock])
    return f"another call of {route} was still alive {lived}, so there is no such timer"


def _when(timer: Timer) -> str:
    return MEASURES[timer.clock].tell(timer.seconds)
