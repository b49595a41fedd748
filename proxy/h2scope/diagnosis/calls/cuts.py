"""Connections that ended under their calls. A restart does that too, and must not raise an alarm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from h2scope.diagnosis.calls.goaways import CONNECTION_CUT, DISMISSED, SHED, Dismissal, goaway_line
from h2scope.diagnosis.calls.violations import ACCUSING_CODES, Accusation
from h2scope.diagnosis.cause import Cause, Outcome, ProbeWish, Resolved, Verdict, rival, sentence
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.measures import MEASURES
from h2scope.diagnosis.occurrences import Occurred
from h2scope.diagnosis.openings.case import never_opened
from h2scope.diagnosis.pinning import around
from h2scope.diagnosis.signs import ends
from h2scope.events import Severity
from h2scope.state.observations import Closed, Failed, SentGoaway, WentAway
from h2scope.state.recent import Recent
from h2scope.state.timers import TimerSpotter
from h2scope.state.units import format_duration
from h2scope.wire import codes

# Cuts this close together are one occasion, and this many occasions in an hour are no longer restarts.
_ONE_OCCASION = 5.0
_HABIT = 4
_HABIT_WITHIN = 3600.0
_QUIET = 2.0
_FORGOTTEN_FLOW = 30.0
_RECYCLING = ("max_age", "max_idle")

# A library can add its own way of saying that the connection toward it has closed.
LOST_WITH_CONNECTION = ends("cut", "goaway")
_RESTART = rival("restart-or-reload", "the server restarted", "look at its uptime")
_DROPPED = rival("connection-dropped-by-server", "the server dropped only this connection", "read its log at this time")
# fmt: off
IDLE_CUT = Cause("idle-connection-cut", CONNECTION_CUT,
    "Raise the idle timeout of the TCP load balancer or NAT on the way ({tcp-idle-timeout}), or set the client's "
    "keepalive time below it ({keepalive-time}). If connections go quiet with no call open, allow such PINGs on both "
    "sides ({idle-pings}).", rivals=[
        rival("idle-connection-cut", "a balancer or NAT forgot the quiet connection",
            "see whether it happens again after a silence"),
        _RESTART])
DRAINED = Cause("restart-or-reload", CONNECTION_CUT,
    "Nothing to do after a restart, if clients resume their streams. If it is a reload, allow longer ({reload-grace}) "
    "or reload less often.", severity="info", key="drain")
RECYCLED = Cause("max-connection-age", CONNECTION_CUT,
    "Raise the limit on a connection's age or the grace after it ({age-grace}), or have clients resume their streams.",
    key="max-age")
RETIRED = Cause("connection-retired", CONNECTION_CUT,
    "Refused calls never ran, so keep the client's retries on. To make it rarer, raise the quota "
    "({calls-per-connection}).", severity="info", key="refused")
_QUOTA = rival(RETIRED, "the server has a quota of calls for each connection",
    "see whether the next connection ends after as many calls")
# fmt: on


@dataclass
class _LatestCuts:
    """The latest on one listener, and the server that had last answered there."""

    verdict: Verdict
    first_call: Occurred
    node: int
    occasions: int = 1

    @property
    def at(self) -> float:
        return self.first_call.at

    def told_again(self, verdict: Verdict) -> Verdict:
        return replace(verdict, stream=self.first_call.stream, count=0, occurred=[self.first_call])


class Cuts(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._timers = TimerSpotter(desk.limits.findings)
        # By listener: when a quiet connection was last found to be forgotten, and after what silence.
        self._forgotten_at: dict[str, tuple[float, float]] = {}
        self._cuts: dict[str, _LatestCuts] = {}
        # By listener: after how many calls a GOAWAY last refused some, and when.
        self._refusals: dict[str, tuple[int, float]] = {}
        # By connection, so that its other calls join the finding of the first.
        self._verdicts: Recent[Verdict] = Recent(256)

    @sees(Closed)
    def could_not_dial(self, seen: Closed) -> Iterator[Resolved]:
        listener = seen.link.listener.name
        if not seen.link.connected:
            _, refused_at = self._refusals.pop(listener, (0, -math.inf))
            if seen.at - refused_at < _ONE_OCCASION:
                yield Resolved(CONNECTION_CUT, listener, RETIRED.key, "the upstream then went down, so it was stopping")
            self._saw_restart(listener)

    @explains(WentAway)
    def dismissed(self, seen: WentAway) -> Answer:
        link, sent = seen.link, seen.sent
        if seen.routine or sent.code == codes.NO_ERROR or never_opened(link):
            return None
        receiver = link.client if seen.side == "upstream" else link.upstream
        goaway = Dismissal(link, "proxy" if sent.rule else seen.side, sent, receiver.ping_times, seen.largest_head)
        verdicts = self.desk.verdicts(goaway)
        if not verdicts and sent.code in ACCUSING_CODES:
            frame = f"GOAWAY {codes.error_name(sent.code)}"
            verdicts = self.desk.verdicts(Accusation(link, goaway.by, frame, sent.code, seen.flaws, goaway.lines()))
        elif verdicts and verdicts[0].cause in (SHED, DISMISSED) and not goaway.matters:
            verdicts = [replace(verdicts[0], severity="info")]
        return [self._verdicts.set(link.id, replace(verdict, rule=sent.rule)) for verdict in verdicts]

    @explains(Failed)
    def cut(self, call: Failed) -> Answer:
        link, ending, sent = call.link, call.ending, call.link.upstream.goaway
        lost_in_drain = sent is not None and (ending.status == codes.UNAVAILABLE or ending.code in (0, codes.CANCEL))
        if ending.by == "client":
            return [] if ending.code == codes.REFUSED_STREAM else None  # its echo of a dying connection
        if ending.by == "proxy" and ending.rule is None:
            return []  # h2scope is stopping, or has said why in an event of its own
        if not (lost_in_drain or self.desk.rows.shows(LOST_WITH_CONNECTION, call)):
            return None
        if known := self._verdicts.get(link.id):
            return [replace(known, count=0)]
        if sent is None and not call.grpc and not ending.answered and call.age < 1 and link.calls > 1:
            return []  # a keep-alive connection that was retired as the request came; HTTP clients expect that
        verdict = self._drained(call, sent) if sent else self._dropped(call)
        rule = ending.rule or (sent.rule if sent else None)
        verdict = replace(verdict, listener=link.listener.name, conn=link.id, rule=rule)
        verdict = self._verdicts.set(link.id, self._graded(call, verdict))
        if verdict.severity == "info" and ending.how != "goaway":
            return [
                verdict,
                ProbeWish(link.listener.name, f"connection {link.id} was cut; is the upstream restarting?"),
            ]
        return [verdict]

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Outcome]:
        listener, facts = seen.wish.listener, seen.facts
        cuts = self._cuts.get(listener)
        if cuts is None or cuts.verdict.severity != "info" or seen.wish.deep:
            return
        # Behind a balancer, the others go on answering while one member restarts.
        other_member = facts.survey is not None and facts.survey.node and cuts.node not in (0, facts.survey.node)
        if not facts.answers or other_member:
            self._saw_restart(listener)
            if cuts.verdict.key == "dropped":
                summary = (
                    f"the upstream {self.desk.listeners[listener].upstream} went away under open calls, as on a restart"
                )
                found = f"a probe then found {'another member' if other_member else 'no server'} there"
                verdict = replace(cuts.verdict, summary=sentence(summary), evidence=[*cuts.verdict.evidence[:3], found])
                verdict = replace(verdict, cause=CONNECTION_CUT, confidence="certain", candidates=(), is_news=True)
                yield cuts.told_again(verdict)
        elif cuts.verdict.key == "dropped" and facts.served_right_after(cuts.at, seen.at):
            evidence = [*cuts.verdict.evidence, "the upstream answered a probe right afterwards, so it did not restart"]
            others = [one for one in cuts.verdict.candidates or CONNECTION_CUT.rivals if one.cause != DRAINED.name]
            cuts.verdict = replace(cuts.verdict, evidence=evidence, severity=None, count=0, candidates=others)
            yield cuts.told_again(cuts.verdict)

    def _saw_restart(self, listener: str) -> None:
        self._cuts.pop(listener, None)
        self._timers.forget(listener)

    def _graded(self, call: Failed, verdict: Verdict) -> Verdict:
        if verdict.rule is not None:
            return replace(verdict, severity=None)
        listener, before = call.link.listener, self._cuts.get(call.link.listener.name)
        cuts = _LatestCuts(verdict, Occurred(call.at, call.link.id, call.id), listener.node)
        self._cuts[listener.name] = cuts
        if before is not None and before.verdict.key == verdict.key and call.at - before.at < _HABIT_WITHIN:
            cuts.occasions = before.occasions + (call.at - before.at > _ONE_OCCASION)
        if cuts.occasions >= _HABIT and verdict.cause is not RETIRED:
            evidence = [*verdict.evidence, f"{cuts.occasions} times now, and no restart was seen"]
            cuts.verdict = replace(verdict, evidence=evidence, severity=None)
        return cuts.verdict

    def _dropped(self, call: Failed) -> Verdict:
        link, evidence = call.link, call.lines()
        how = "reset" if link.closed_how == "reset" else "closed"
        summary = f"{call.sender} {how} the connection under {call.method} with no GOAWAY"
        unheard = call.at - link.upstream.last_byte_at
        if how == "reset" and unheard >= _QUIET and link.silence_before_close < min(1, unheard / 20):
            return self._forgotten(call, summary, unheard)
        idle = link.silence_before_close if call.ending.how == "cut" else call.idle
        timer = self._timers.add(link.listener.name, {"idle": idle, "age": call.at - link.opened_at}, call.at)
        if timer is None:
            return CONNECTION_CUT.seen(summary, evidence, "possible", key="dropped", severity="info")
        seconds = format_duration(round(timer.seconds, 1))
        summary += f", after {seconds} of silence" if timer.clock == "idle" else f", at the age of {seconds}"
        if timer.is_confirmed:
            evidence.insert(0, f"the same on {timer.occasions} separate occasions, which marks a timer")
        cause = IDLE_CUT if timer.clock == "idle" else CONNECTION_CUT
        verdict = cause.seen(summary, evidence, key="dropped")
        if not timer.is_confirmed:
            candidates = [
                rival(cause, "a timer ended it", "see whether the next is cut at the same value"),
                _RESTART,
                _DROPPED,
            ]
            verdict = replace(verdict, severity="info", confidence="possible", candidates=candidates)
        clocks = {f"connection-{clock}": timer.seconds for clock in timer.clocks}
        return self.desk.pin(verdict, link, call, around(clocks))

    def _forgotten(self, call: Failed, summary: str, silence: float) -> Verdict:
        """A server that stops closes its connections then and there. It does not wait for the next byte."""
        listener = call.link.listener.name
        at, before = self._forgotten_at.get(listener, (-math.inf, 0.0))
        self._forgotten_at[listener] = (call.at, silence)
        summary += f", as soon as the client wrote after {format_duration(silence)} of silence"
        if _QUIET < call.at - at < _HABIT_WITHIN and call.link.opened_at > at:
            evidence = [f"the connection before it ended likewise, after {format_duration(before)}", *call.lines()]
            return IDLE_CUT.seen(summary, evidence, key="forgotten")
        severity: Severity | None = None if silence >= _FORGOTTEN_FLOW else "info"
        return IDLE_CUT.seen(summary, call.lines(), "possible", key="forgotten", severity=severity)

    def _drained(self, call: Failed, sent: SentGoaway) -> Verdict:
        """A server that drains its connections at the same age or silence each time is not restarting."""
        link, verdict = call.link, _drain(call, sent)
        if verdict.cause is RETIRED:
            return self._refused(call, sent, verdict)
        readings = {"connection-age": sent.at - link.opened_at, "connection-idle": sent.at - call.at + call.idle}
        timer = self._timers.add((link.listener.name, "drain"), readings, call.at)
        if verdict.cause is DRAINED and timer is not None and timer.is_confirmed:
            summary = (
                f"{call.sender} sends GOAWAY {MEASURES[timer.clock].tell(timer.seconds)} on "
                f"each connection, and cut {call.method}"
            )
            evidence = [f"the same on {timer.occasions} separate occasions, which marks a timer", *verdict.evidence]
            verdict = RECYCLED.seen(summary, evidence)
        if verdict.cause is not RECYCLED:
            return verdict
        return self.desk.pin(
            verdict, link, call, around({name: readings[name] for name in (timer.clocks if timer else readings)})
        )

    def _refused(self, call: Failed, sent: SentGoaway, retired: Verdict) -> Verdict:
        """A server that stops refuses calls too. A quota needs a product that has one, or a later connection."""
        link, carried = call.link, (sent.last_stream + 1) // 2
        before, at = self._refusals.get(link.listener.name, (-1, 0.0))
        self._refusals[link.listener.name] = carried, sent.at
        has_quota = bool(self.desk.settings(link, call, ["calls"]))
        if has_quota or sent.rule or (carried == before and link.opened_at >= at):
            return self.desk.pin(retired, link, call, {"calls": (carried - 1, carried + 1)})
        summary = f"{call.sender} sent GOAWAY and refused the calls on their way, as on a restart or a reload"
        return DRAINED.seen(summary, retired.evidence, "possible", candidates=[_RESTART, _QUOTA])


def _drain(call: Failed, sent: SentGoaway) -> Verdict:
    evidence = [goaway_line(call.link, sent), *call.lines()]
    if call.ending.how == "goaway":
        summary = f"retired a connection after {(sent.last_stream + 1) // 2} calls, and refused those on their way"
        return RETIRED.seen(f"{call.sender} {summary}", evidence, "certain")
    if sent.debug in _RECYCLING:
        summary = f"{call.sender} recycles connections by age, and cut {call.method} when the grace ran out"
        return RECYCLED.seen(summary, evidence, "certain")
    grace = format_duration(call.at - sent.at)
    return DRAINED.seen(
        f"{call.sender} sent GOAWAY and cut {call.method} {grace} later, as on a restart or a reload", evidence
    )
