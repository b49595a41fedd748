"""Raises `slow-calls`: one finding for a server, or for a cluster whose members are slow together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from h2scope.diagnosis.cause import Kind, Outcome, ProbeWish, Resolved, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.facts import PROBE_AGENT, Probed, ProbeFacts
from h2scope.diagnosis.load import whereabouts as where
from h2scope.diagnosis.load.heavy import HeavyCalls
from h2scope.diagnosis.load.servers import WINDOW, Responder, SlowCall, Slowdown, Track, shared
from h2scope.diagnosis.occurrences import Occurred
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.state.callers import Caller
from h2scope.state.load import LOCAL, PING, READ, WRITE, LongCall, Timing
from h2scope.state.observations import Loaded
from h2scope.state.recent import Recent
from h2scope.state.units import counted, format_duration

_MOST_SERVERS = 256
_METHODS_TOLD = 3
# A pause of ours is timed by a tick of this length, and so can have begun that much earlier.
_TICK = 0.1
# While a server stops or starts, and its cluster elects, calls are slow for a reason that has its own finding.
_BEFORE_A_RESTART, _AFTER_A_RESTART = 5.0, 15.0
_US = Caller("", "", PROBE_AGENT)
_NOT_FROM_LOAD = (where.NETWORK, where.SLOW_READER, where.SLOW_SENDER)
_FOR_A_PROBE = (where.SLOW_CALLS, where.IN_THE_SERVER, where.HERE_OR_QUORUM, where.DISK_OR_QUORUM)
_WORKS = {"": "", LOCAL: " (local reads)", READ: " (reads through the leader)", WRITE: " (writes)"}


class SlowCalls(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # A system fills these in. By node: its cluster and its name. And the findings that say why a commit is slow.
        self.members: dict[int, tuple[int, str]] = {}
        self.slow_commits: list[Kind] = []
        # Those of them that are about the disk.
        self.slow_disks: list[Kind] = []
        # Likewise, of the members that only a probe has reached.
        self._unused: Recent[tuple[int, str]] = Recent(_MOST_SERVERS)
        self._heavy = desk.detector(HeavyCalls)
        self._servers: Recent[Responder] = Recent(_MOST_SERVERS)
        # By listener: its latest probe with its start, and the times when its upstream went or came back.
        self._probes: dict[str, tuple[float, ProbeFacts]] = {}
        self._restarts: dict[str, tuple[float, float]] = {}
        self._pauses: Sequence[tuple[float, float]] = ()

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Outcome]:
        name, facts, began_at = seen.wish.listener, seen.facts, seen.at - seen.facts.seconds
        if seen.wish.deep:
            self._probes[name] = (began_at, facts)
        if not facts.pulse:
            return
        node, cluster = (facts.survey.node, facts.survey.cluster_id) if facts.survey else (0, 0)
        server = self._server(name, node)
        if node and cluster:
            self._unused.set(node, (cluster, f"member {node:x}"))
        checks = [LongCall(began_at + at, began_at + at + took, 0, None, None, _US) for at, took in facts.pulse]
        server.take_pulse(checks, partial(self._counts, [server]))
        if server.halts_lately(seen.at):
            yield from self._judge(next(own for own in self._groups() if server in own), seen.at, is_probed=True)

    @sees(Loaded)
    def loaded(self, seen: Loaded) -> Iterator[Outcome]:
        self._pauses = seen.pauses
        timings: dict[Responder, list[Timing]] = defaultdict(list)
        for timing in seen.timings:
            timings[self._server(timing.listener, timing.node)].append(timing)
        for name in self.desk.listeners:
            if down := self.findings.standing(UPSTREAM_DOWN, name):
                self._restarts[name] = (down.since, down.seen_at)
        for group in self._groups():
            counts = partial(self._counts, group)
            for server in group:
                server.take(timings.get(server, ()), _peers(server, group), counts, seen.at)
            if any(server.has_news(seen.at) for server in group):
                yield from self._judge(group, seen.at)

    def _server(self, listener: str, node: int) -> Responder:
        return self._servers.set((listener, node), self._servers.get((listener, node)) or Responder(listener, node))

    def _member(self, server: Responder) -> tuple[int, str] | None:
        return self.members.get(server.node) or self._unused.get(server.node)

    def _groups(self) -> list[list[Responder]]:
        groups: dict[object, list[Responder]] = defaultdict(list)
        for server in self._servers.values():
            groups[member[0] if (member := self._member(server)) else server].append(server)
        return list(groups.values())

    def _counts(self, group: Sequence[Responder], call: LongCall) -> bool:
        ours = sum(min(until - since, shared(since - _TICK, until, call)) for since, until in self._pauses)
        if ours * 3 >= call.seconds:
            return False
        changes = [at for server in group for at in self._restarts.get(server.listener, ())]
        return not any(shared(at - _BEFORE_A_RESTART, at + _AFTER_A_RESTART, call) for at in changes)

    def _judge(self, group: Sequence[Responder], now: float, is_probed: bool = False) -> Iterator[Outcome]:
        every = [own for server in group if (own := Slowdown(server, _peers(server, group), now)).calls]
        slow = [own for own in every if own.matters()]
        if not (slow and (is_probed or any(own.untold for own in slow))):
            # A pulse takes seconds, and stalls that come in bursts may be over by the time that they matter.
            if not (slow or is_probed) and any(own.is_suspect for own in every):
                yield from self._pulses(group)
            return
        # When a leader stands still, the others wait for it.
        lead = max([own for own in every if own.stops_whole] or slow, key=lambda own: (len(own.late), own.stalled_for))
        if not lead.stops_whole:
            lead = next((own for own in slow if now - own.server.told_at <= WINDOW and own.server.leads), lead)
        if not (lead.is_steady or lead.recurs or self._is_news(group, lead)):
            return
        for server in group:
            if server.leads and server.listener != lead.server.listener and lead.stops_whole:
                why = f"its calls were waiting for {self._name(lead.server)}, which has a finding of its own"
                yield Resolved(
                    where.SLOW_CALLS, server.listener, withdrawn=why if now - server.told_at <= WINDOW else None
                )
            server.leads = server is lead.server
        others = [own for own in every if own.server.node != lead.server.node]
        others = [own for own in others if own in slow or own.stalled_for * 4 >= lead.stalled_for]
        yield from self._tell(lead, others, group, now)
        for own in (lead, *slow, *others):
            own.server.note_told(now)

    def _pulses(self, group: Sequence[Responder]) -> Iterator[ProbeWish]:
        """A listener that no client uses may lead to the member that the others wait for."""
        used = {server.listener for server in self._servers.values()}
        unused = self.desk.listeners.keys() - used if self._member(group[0]) else set()
        for name in sorted({server.listener for server in group} | unused):
            yield ProbeWish(name, "calls are slow; does the server stand still?", takes_pulse=True)

    def _is_news(self, group: Sequence[Responder], slow: Slowdown) -> bool:
        """A stall or two beside other trouble, such as an election, is most likely a part of that."""
        listeners, kinds = {server.listener for server in group}, {where.SLOW_CALLS.name, self._heavy.kind.name}
        found = self.findings.seen_since(slow.began_at - _BEFORE_A_RESTART)
        return not any(one.listener in listeners and one.kind not in kinds for one in found)

    def _tell(
        self, lead: Slowdown, others: Sequence[Slowdown], group: Sequence[Responder], now: float
    ) -> Iterator[Outcome]:
        listener = lead.server.listener
        probed_at, facts = self._probes.get(listener, (0.0, None))
        found = where.whereabouts(lead, facts if probed_at >= lead.began_at else None)
        halting = (own for own in _peers(lead.server, group) if len(own.halts_lately(now)) >= 2)
        if found.cause in _FOR_A_PROBE and (awaited := next(halting, None)):
            words = f"they seem to wait for {self._name(awaited)}, which stands still now and then"
            found = where.Whereabouts(where.PAUSES, words, (where.halts_line(awaited.halts_lately(now)),))
        # A probe's own read can wait for a commit too, and then tells less than the server's figures have.
        if found.cause is where.HERE_OR_QUORUM and self.findings.first_open(self.slow_disks, listener, False):
            words = "its own figures show a slow disk"
            found = where.Whereabouts(where.DISK_OR_QUORUM, words, found.evidence)
        is_injected = sum(one.call.rule is not None for one in lead.calls) * 2 > len(lead.calls)
        rule = next(one.call.rule for one in lead.calls if one.call.rule) if is_injected else None
        heavy = None
        if rule is not None:
            found = where.Whereabouts(where.SLOW_CALLS)
        elif found.cause not in _NOT_FROM_LOAD:
            heavy = self._heavy.behind(lead, {server.listener for server in group})
        if heavy is not None:
            yield heavy.verdict
            if found.cause is not where.LARGE_TRANSFER:
                words = f"that began with the heavy calls of {heavy.caller}"
                found = where.Whereabouts(where.UNDER_LOAD, words, found.evidence)
        if found.cause in _FOR_A_PROBE and rule is None:
            yield ProbeWish(listener, "calls have become slow", deep=True)
            yield from self._pulses(group) if lead.recurs else ()
        yield self._verdict(lead, others, group, found, rule)

    def _verdict(
        self, lead: Slowdown, others: Sequence[Slowdown], group: Sequence[Responder], found: where.Whereabouts,
        rule: str | None,
    ) -> Verdict:  # fmt: skip
        server, methods, latest = lead.server, _by_method(lead), lead.occasions[-1]
        track, calls = methods[0]
        place = f"at {self._name(server)}"
        if others and not lead.stops_whole:
            place = f"at {len({own.server.node for own in (lead, *others)})} members of the cluster"
        names = {own.method for own, _ in methods}
        more = f" and {counted(len(names) - 1, 'more method')}" if len(names) > 1 else ""
        listed = methods[:_METHODS_TOLD] if methods[1:] or not lead.is_steady else []
        if lead.is_steady:
            summary = f"{track.method}{more} {'are' if more else 'is'} slow {place}: {_times(calls)}"
        else:
            longest = format_duration(max(call.seconds for call in lead.occasions))
            times = "once" if len(lead.occasions) == 1 else f"{len(lead.occasions)} times"
            summary = f"calls {place} stalled {times}, for up to {longest}"
        evidence = [
            *(
                f"{own.method}{_WORKS[own.work] if len(names) < len(methods) else ''}: {_times(its)}"
                for own, its in listed
            ),
            *found.evidence,
            *(f"{self._name(own.server)} is slow too: {_times(_by_method(own)[0][1])}" for own in others),
            *self._unharmed(lead, others, group),
            f"the latest was for {latest.caller}" + (latest.prefix and f", under {latest.prefix}"),
        ]
        commit = self.findings.first_open(self.slow_commits, server.listener, False)
        return found.cause.seen(
            summary + (found.words and f"; {found.words}"), evidence, count=len(lead.untold), revises=True, rule=rule,
            candidates=found.candidates if rule is None else (),
            severity=None if lead.is_steady or len(lead.occasions) > 1 or lead.stops_whole else "info",
            caused_by=commit if found.cause in _FOR_A_PROBE else None, listener=server.listener, conn=latest.conn,
            stream=latest.stream, is_news=found.cause is where.PAUSES and not lead.untold,
            occurred=[Occurred(call.ended_at, call.conn, call.stream) for call in lead.untold or [latest]],
        )  # fmt: skip

    def _unharmed(self, lead: Slowdown, others: Sequence[Slowdown], group: Sequence[Responder]) -> Iterator[str]:
        for peer in _peers(lead.server, group):
            if peer in [own.server for own in others]:
                continue
            if any(map(peer.was_quick, lead.sample)):
                yield f"{self._name(peer)} answered quickly meanwhile"
            elif any(marks[-1] >= lead.began_at for work, marks in peer.quick_at.items() if marks and work != PING):
                yield f"{self._name(peer)} answered quickly in between"

    def _name(self, server: Responder) -> str:
        known = self.desk.listeners.get(server.listener)
        address = known.upstream if known else ""
        listener = f", listener {server.listener}" * (len(self.desk.listeners) > 1)
        return f"{member[1]} ({address}{listener})" if (member := self._member(server)) else f"the upstream {address}"


def _peers(server: Responder, group: Sequence[Responder]) -> list[Responder]:
    return [other for other in group if other.node != server.node]


def _by_method(slow: Slowdown) -> list[tuple[Track, list[SlowCall]]]:
    """The one with the most slow time first."""
    found: dict[int, list[SlowCall]] = defaultdict(list)
    for one in slow.calls:
        found[id(one.track)].append(one)
    return [(own[0].track, own) for own in sorted(found.values(), key=lambda own: -sum(x.call.seconds for x in own))]


def _times(calls: Sequence[SlowCall]) -> str:
    seconds = {one.second.at: one.second for one in calls}.values()
    count, latest = sum(second.calls for second in seconds), calls[-1].second
    mean = format_duration(sum(second.seconds for second in seconds) / count)
    against = "at another member" if latest.by_peer else "before"
    took = f"1 call took {mean}" if count == 1 else f"{count:,} calls took {mean} on average"
    return f"{took}, against {format_duration(latest.habit.usual)} {against}"
