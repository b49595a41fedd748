"""Tells a hung server from a frozen one. A system can add other ways of not working, such as having no leader.

They all look alike at first: calls get no answer. So traffic only raises the suspicion, and a probe settles it. Where
no probe may be sent, or a rule of ours is the cause and a probe would find nothing, the traffic has to do.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from h2scope.diagnosis.cause import Kind, Outcome, ProbeWish, Resolved, Verdict, rival
from h2scope.diagnosis.crowds import NO_DESCRIPTORS, Crowds
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed, ProbeFacts, Rpc
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.state.observations import AboutCall, AboutLink, Closed, Ended, Failed, SeenLink, StillOpen, Tick, Waiting
from h2scope.state.units import format_duration
from h2scope.wire.codes import UNSEEN

_UNANSWERED_CALLS = 2
_MEMORY = 120.0
_PAST_DEADLINE = 2.0
_OVERDUE = 9.0
# A shorter wait says more about the client than about the server.
SHORTEST_WAIT = 0.15
# One wait this long is enough, such as that of a single command.
_LONG_WAIT = 4.0
_MUTE = 3.0

# fmt: off
HUNG = Kind("upstream-hung", "error",
    "PINGs are answered, but calls outlive their own deadline. See [the incident](incidents/hung-member.md).",
    "The process runs but its work is blocked, and /health may still pass. The wire cannot show what blocks it. Check "
    "whether its log output is still being read (a full pipe, or a stuck journald, Docker or log shipper, blocks "
    "whatever logs), then its disk, then a goroutine dump. Send clients to another member meanwhile. If a proxy or "
    "sidecar is in between, that is what answers the PINGs: probe the server's own port too.", count=0, rivals=[
        rival("upstream-hung", "the server's work is blocked", "`h2scope probe` on the upstream tells"),
        rival("deadline-missed", "these calls are just slow", "make one with a longer deadline")])
FROZEN = Kind("upstream-frozen", "error",
    "Connections are accepted and nothing is answered, not even a PING. Silence has several causes, so this is only "
    "`possible`.",
    "The kernel takes connections for a process that does not serve them. Check whether it is stopped (state T in "
    "ps), in a paused container, or out of CPU or memory. {looks-frozen}", count=0, confidence="possible", rivals=[
        rival("upstream-frozen", "the process is stopped, or starved of CPU or memory", "look at it in ps or top"),
        rival(NO_DESCRIPTORS, "it is out of file descriptors", "count the entries of /proc/PID/fd, and read its log"),
        rival("backend-down", "this is a TCP balancer whose backend is silent", "probe the server's own port")])
NO_LEADER = Kind("no-leader", "error",
    "The server says that its cluster has no leader, or it names one but cannot finish a read.",
    "Without a leader, writes and linearizable reads fail or wait, and watches go quiet. Either too few members are "
    "up or this one is cut off from the rest: `h2scope probe --cluster` asks each of them. Bring members back or "
    "repair the peer network; restarting this one does not help.")
# fmt: on
_STATES = (HUNG, FROZEN, NO_LEADER)
SERVER_TROUBLE = (*_STATES, UPSTREAM_DOWN)


def frozen(facts: ProbeFacts, read: Rpc | None = None) -> list[Verdict]:
    waited = format_duration(facts.patience)
    if facts.silent:
        tried = [
            name for name, step in (("HTTP/2", facts.http2), ("TLS", facts.handshake), ("HTTP/1", facts.pages)) if step
        ]
        seen = f"it accepted each connection, then neither answered nor closed in {waited}: {', '.join(tried)}"
    elif read is not None and read.outcome == "silent" and not read.ping_answered:
        seen = f"it began HTTP/2, then answered no read in {format_duration(read.seconds)} and no PING in {waited}"
    else:
        return []
    summary = f"{facts.target} accepts connections but answers nothing, not even a PING."
    return [FROZEN.seen(summary, [f"probe: {seen}"], verbatim=True)]


@dataclass
class Trouble:
    """What has gone wrong on one listener since it last worked, by itself or by a rule."""

    listener: str
    can_probe: bool
    rule: str | None = None
    latest: float = 0.0
    route: str = ""
    # When the latest unanswered calls were given up, and when the server first said itself that it does not work.
    unanswered: deque[float] = field(default_factory=lambda: deque(maxlen=_UNANSWERED_CALLS))
    admitted_at: float | None = None
    verdict: Verdict | None = None

    def conclude(self, verdict: Verdict) -> Verdict:
        self.verdict = replace(verdict, listener=self.listener, rule=self.rule)
        return self.verdict

    def wish(self, reason: str) -> list[Outcome]:
        return [ProbeWish(self.listener, reason, deep=True)] if self.can_probe else []

    @property
    def is_repeated(self) -> bool:
        return len(self.unanswered) == _UNANSWERED_CALLS and self.latest - self.unanswered[0] < _MEMORY


class ServerHealth(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._crowds = desk.detector(Crowds)
        # The kinds that a working server disproves. A system can add its own.
        self.disproved: list[Kind] = [*_STATES]
        # By listener, and whether it is injected.
        self._troubles: dict[tuple[str, bool], Trouble] = {}

    def note(self, listener: str, rule: str | None, now: float, route: str = "") -> Trouble:
        trouble = self._troubles.setdefault((listener, bool(rule)), Trouble(listener, self.desk.may_probe and not rule))
        trouble.rule, trouble.latest, trouble.route = rule, now, route or trouble.route
        return trouble

    def note_call(self, call: AboutCall) -> Trouble:
        return self.note(call.link.listener.name, call.place.rule, call.at, call.route)

    def count_in(self, trouble: Trouble) -> Answer:
        """One more failure for the finding that is open, if there is one."""
        verdict = trouble.verdict
        return (
            [replace(verdict, count=1)] if verdict and verdict.severity != "info" and self._is_open(trouble) else None
        )

    @explains(Failed)
    def unanswered(self, call: Failed) -> Answer:
        if not _is_unanswered(call):
            return None
        trouble = self.note_call(call)
        trouble.unanswered.append(call.at)
        if (
            (counted := self.count_in(trouble))
            or trouble.can_probe
            or not (trouble.is_repeated and call.gives_up_after)
        ):
            return counted
        if call.link.listener.successes.by_route.get(call.route, 0) > trouble.unanswered[0]:
            return None
        seen = (
            f"{call.method} was given up after {format_duration(call.age)} without an answer, like the call before it"
        )
        return _hung_by_traffic(trouble, call, [seen, "none has succeeded in between"], _UNANSWERED_CALLS) or None

    @sees(Ended)
    def suspect(self, call: Ended) -> list[Outcome]:
        """Wishes are made apart, so that other detectors may still explain the endings that a probe has yet to."""
        trouble = self._troubles.get((call.link.listener.name, False))
        if trouble is None or call.ending.rule or not _is_unanswered(call):
            return []
        if trouble.is_repeated:
            return trouble.wish("calls went unanswered")
        return trouble.wish("a call went unanswered") if call.gives_up_after and call.age >= _LONG_WAIT else []

    @sees(Waiting)
    def overdue(self, call: Waiting) -> list[Outcome]:
        if call.long_lived or call.response.bytes or not call.gives_up_after:
            return []
        allowed = min(call.timeout or call.gives_up_after, call.gives_up_after) + _PAST_DEADLINE
        if call.request_silence < allowed or not (call.request.ended or call.place.rule):
            return []
        trouble = self.note_call(call)
        evidence = [
            f"{call.method} has had no answer for {format_duration(call.age)}",
            f"a working {call.system} gives up after {format_duration(call.gives_up_after)}, or at the deadline",
        ]
        if wishes := trouble.wish("a call is overdue"):
            return wishes
        # A call that is within its own deadline, or beside others that succeed, may only be a long one.
        is_alone = call.place.rule is not None or call.link.listener.successes.proof < call.opened_at
        return _hung_by_traffic(trouble, call, evidence, 0) if is_alone and call.age > call.timeout else []

    @sees(StillOpen, Closed)
    def mute(self, seen: AboutLink) -> list[Outcome]:
        """Any HTTP/2 or TLS server answers an opening or a PING at once, however slow its work is."""
        link, client, upstream = seen.link, seen.link.client, seen.link.upstream
        now, patience = (link.closed_at, _MUTE / 2) if isinstance(seen, Closed) else (seen.at, _MUTE)
        asked_at = client.unanswered_ping_at if upstream.bytes else client.first_byte_at
        if (upstream.bytes and upstream.last_byte_at >= asked_at) or now - asked_at < patience or link.system:
            return []
        if (
            not link.connected
            or client.speaks not in ("h2", "tls")
            or (isinstance(seen, Closed) and link.closed_by != "client")
        ):
            return []
        if not (upstream.bytes or link.rule) and (limit := self._at_limit(link.listener.name, link.opened_at, link)):
            return limit
        trouble, asked = self.note(link.listener.name, link.rule, now), "a PING" if upstream.bytes else "its opening"
        evidence = [f"a client has had no answer to {asked} for {format_duration(now - asked_at)}"]
        verdict = FROZEN.seen(f"{link.server} holds a connection open but answers nothing on it", evidence, "possible")
        return trouble.wish("a connection got no answer") or [trouble.conclude(verdict)]

    def _at_limit(self, listener: str, since: float, link: SeenLink | None = None) -> list[Outcome]:
        verdict = self._crowds.limit(listener, since, False, link)
        why = "only new connections go unanswered, which points to a limit on them"
        return [verdict, Resolved(FROZEN, listener, "", why)] if verdict else []

    @explains(ProbeFacts)
    def judge(self, facts: ProbeFacts) -> Answer:
        """For a port that no system has judged."""
        return frozen(facts)

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Outcome]:
        listener, facts = seen.wish.listener, seen.facts
        if not facts.connected:
            return
        if facts.silent and (limit := self._at_limit(listener, seen.at - facts.seconds)):
            yield from limit
            return
        verdicts = self.desk.verdicts(facts)
        found = {verdict.kind for verdict in verdicts}
        for verdict in verdicts:
            yield self.note(listener, None, seen.at).conclude(verdict) if verdict.kind in _STATES else verdict
        if facts.survey and facts.survey.doubt and not seen.wish.deep:
            yield ProbeWish(listener, facts.survey.doubt, deep=True)
        ruled_out: Sequence[Kind] = [FROZEN] if facts.answers or facts.speaks_tls else []
        if (facts.survey and facts.survey.works) or found.intersection(_STATES):
            ruled_out = sorted(set(self.disproved) - found, key=lambda kind: kind.name)
        for kind in ruled_out:
            if (finding := self.findings.find(kind, listener)) and not finding.injected:
                yield Resolved(kind, key="")

    @sees(Tick)
    def recover(self, tick: Tick) -> Iterator[Outcome]:
        for key, trouble in list(self._troubles.items()):
            if not self._is_open(trouble):
                if trouble.verdict is not None or tick.at - trouble.latest > _MEMORY:
                    del self._troubles[key]
            elif self._worked_at(trouble) > trouble.latest:
                del self._troubles[key]
                yield from (Resolved(kind, trouble.listener, "") for kind in self.disproved)
            else:
                yield from trouble.wish("to see whether it has recovered")

    def _is_open(self, trouble: Trouble) -> bool:
        return trouble.verdict is not None and bool(self.findings.find(trouble.verdict.kind, trouble.listener))

    def _worked_at(self, trouble: Trouble) -> float:
        successes = self.desk.listeners[trouble.listener].successes
        if trouble.verdict is not None and trouble.verdict.kind is FROZEN:
            return successes.latest
        if trouble.can_probe or not trouble.route:
            return successes.proof
        return max(successes.by_route.get(trouble.route, 0.0), 0.0 if trouble.rule else successes.proof)


def _hung_by_traffic(trouble: Trouble, call: AboutCall, evidence: list[str], count: int) -> list[Outcome]:
    link = call.link
    if not link.upstream.bytes or link.client.unanswered_ping_at:
        return []
    if trouble.verdict is not None and trouble.verdict.kind is FROZEN and link.client.ping_answered_at < call.opened_at:
        return []  # another connection has shown that PINGs go unanswered too
    if link.client.ping_answered_at:
        evidence.append(f"a PING was answered {format_duration(trouble.latest - link.client.ping_answered_at)} ago")
    summary = f"{link.server} speaks HTTP/2, but calls get no answer"
    return [trouble.conclude(HUNG.seen(summary, evidence, "possible", count=count))]


def _is_unanswered(call: Ended) -> bool:
    """The client gave up on a call that it had sent in full, or that a rule was holding back."""
    gave_up = call.ending.by == "client" and (call.at_deadline or call.age > _OVERDUE or call.ending.status == UNSEEN)
    was_sent = call.request.ended or call.ending.rule is not None
    return (
        gave_up
        and was_sent
        and call.grpc
        and not call.long_lived
        and call.age >= SHORTEST_WAIT
        and not call.response.bytes
    )
