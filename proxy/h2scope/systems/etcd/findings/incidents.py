"""A cluster's trouble as one finding, told in order. What each listener sees of it follows from that one.

This needs a listener for each member. A proxy beside a single member cannot see whether the others serve.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from h2scope.diagnosis import crowds
from h2scope.diagnosis.calls import failing, goaways
from h2scope.diagnosis.cause import Cause, Kind, Outcome, ProbeWish, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.health import FROZEN, HUNG, NO_LEADER, SERVER_TROUBLE
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.diagnosis.store import Reviewed, Standing
from h2scope.events import Finding, Severity
from h2scope.state.observations import Failed
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration
from h2scope.systems.etcd import api, errors
from h2scope.systems.etcd.findings import elections, leases, quorum, vitals
from h2scope.systems.etcd.findings.membership import Membership
from h2scope.systems.etcd.findings.seating import Bench, Seating
from h2scope.systems.etcd.observations import TermChanged
from h2scope.systems.etcd.state import hex_id
from h2scope.systems.etcd.survey import survey_of

# After a member goes, an election is over within the first, and the calls that it cost have failed within the second.
_ELECTION, _UPHEAVAL = 4.0, 15.0
# What ends this soon after a member has gone was under way before.
_IN_FLIGHT = 1.0
# A probe can wait a minute for its turn.
_PROBE_IS_LOST = 75.0
# With no probe and no client, a member that takes connections again is taken to be back after this long.
_UNHEARD = 30.0
_FIRST_STEPS, _LAST_STEPS = 6, 6
_WORK = (api.KV + "Txn", api.KV + "Range")
_WRITES = (api.KV + "Put", api.KV + "DeleteRange")

_OF_A_MISSING_MEMBER = {kind.name for kind in (*SERVER_TROUBLE, goaways.CONNECTION_CUT, crowds.CONNECTION_LIMIT)}
_UNEXPLAINED = {failing.FAILING_CALLS.name, failing.RESET.name}
_OF_A_SMALLER_CLUSTER = {quorum.STALE_MEMBERS.name, quorum.SPARE_MEMBERS_GONE.name, vitals.PEER_TROUBLE.name}
_OF_NO_LEADER = {
    *(cause.name for cause in (failing.DEADLINE, elections.LEADER_CHANGED, vitals.OVERLOADED)),
    *("etcd-election", "etcd-timed-out", "etcd-peer-connection-lost", "etcd-stopped"),
}
_OF_NO_QUORUM = {kind.name for kind in (leases.LEASE_AT_RISK, leases.LEASE_LOST)}

# fmt: off
MEMBER_DOWN = Kind("member-down", "info",
    "A member of an etcd cluster is down. This is `info` while other members serve, a `warning` once it has lasted "
    "for `--member-down-time`, and an `error` if no other member is seen to serve. It needs a listener for each "
    "member; see [Clusters](etcd.md#clusters).",
    "Nothing to do during a restart. Otherwise check the member on its own machine and start it, and stop no other "
    "member until it is back. Clients that have no other endpoint fail meanwhile.", count=0)
QUORUM_LOST = Kind("quorum-lost", "error",
    "Too many members of an etcd cluster are down or without a leader, and none serves. It needs a listener for each "
    "member; see [Clusters](etcd.md#clusters).",
    "Start the missing members, which loses no data, or repair the network between them. Do not restart those that "
    "still run, and change no member list. `h2scope probe --cluster` asks each member.", count=0)
NONE_IN_REACH = Cause("no-member-in-reach", QUORUM_LOST,
    "Check the members on their own machines, and the way to them from this one.", confidence="possible", count=0,
    rivals=[
        rival("quorum-lost", "the cluster has no quorum", "run `h2scope probe --cluster` on a member's machine"),
        rival("out-of-reach", "enough members run and serve, but this proxy reaches none of them",
            "run `h2scope probe --cluster` on a member's machine")])
# fmt: on


@dataclass
class _Gap:
    """A member that went down and has not served since. One that is starting takes connections before it serves."""

    since: float
    seen_at: float


@dataclass
class _Episode:
    bench: Bench
    # The listener that its finding is on.
    home: str
    began_at: float
    # When the latest member went.
    shaken_at: float
    gaps: dict[str, _Gap] = field(default_factory=dict)
    lost_at: float | None = None
    # By topic, so that each is told once.
    steps: dict[object, tuple[float, str]] = field(default_factory=dict)
    told: Verdict | None = None
    # While the quorum was lost: the most members that were down, and the words for that state.
    worst: tuple[int, str] = (0, "")

    def note(self, topic: object, at: float, text: str) -> None:
        self.steps.setdefault(topic, (at, text))
        if len(self.steps) > _FIRST_STEPS + _LAST_STEPS:
            del self.steps[list(self.steps)[_FIRST_STEPS]]

    def story(self) -> list[str]:
        (start, first), *later = sorted(self.steps.values())
        return [first, *(f"after {format_duration(round(at - start, 1))}, {text}" for at, text in later)]

    def name(self, listener: str) -> str:
        return f"member {hex_id(self.bench.members[listener])} (listener {listener})"

    def down(self) -> list[str]:
        """Those that were seen to be down since the latest went. Any other may be back by now."""
        return [name for name, gap in self.gaps.items() if gap.seen_at >= self.shaken_at - _IN_FLIGHT]

    def takes_in(self, finding: Finding, seen_at: float) -> bool:
        if finding.listener not in self.bench.members or seen_at < self.began_at - _ELECTION:
            return False
        if finding.cause in _OF_A_SMALLER_CLUSTER:
            return True
        fits = finding.kind in _OF_A_MISSING_MEMBER or finding.cause in _OF_NO_LEADER or finding.cause in _UNEXPLAINED
        if self.told is not None and (self.told.kind is QUORUM_LOST or self.told.severity == "error"):
            return fits or finding.kind in _OF_NO_QUORUM
        if finding.listener in self.gaps:
            is_flapping = finding.kind == UPSTREAM_DOWN.name and finding.severity == "warning"
            return fits and not is_flapping
        return finding.cause in _OF_NO_LEADER and seen_at - self.shaken_at < _UPHEAVAL


class Incidents(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._seating, self._membership = desk.detector(Seating), desk.detector(Membership)
        self._episodes: dict[int, _Episode] = {}
        # By cluster. A leader that stops in good order hands over before it is seen to be down.
        self._elections: Recent[TermChanged] = Recent(desk.limits.members)
        # By listener: when a deep probe last ended, and when one last found a working member.
        self._probed_at: dict[str, float] = defaultdict(lambda: -math.inf)
        self._worked_at: dict[str, float] = defaultdict(lambda: -math.inf)

    @sees(Probed)
    def probed(self, seen: Probed) -> None:
        name = seen.wish.listener
        if seen.wish.deep:
            self._probed_at[name] = seen.at
        if survey_of(seen.facts).works:
            self._worked_at[name] = seen.at - seen.facts.seconds
        for episode in self._episodes.values():
            if name in episode.gaps and not seen.facts.answers:
                episode.gaps[name].seen_at = seen.at

    @sees(TermChanged)
    def elected(self, seen: TermChanged) -> None:
        if seen.place.rule is None:
            self._elections.set(seen.cluster.id, seen)

    @sees(Failed)
    def timed_out(self, call: Failed) -> None:
        name, is_etcds = call.link.listener.name, call.message.startswith(errors.TIMED_OUT)
        if call.ending.rule or call.long_lived or not (is_etcds or call.at_deadline):
            return
        for episode in self._episodes.values():
            if name in episode.bench.members and (episode.lost_at or call.at - episode.shaken_at < _UPHEAVAL):
                what = "write" if call.method in _WRITES or (is_etcds and call.method.endswith("/Txn")) else "call"
                text = f"a {what} timed out on listener {name}: {call.method} had waited {format_duration(call.age)}"
                episode.note(("timeout", episode.shaken_at), call.at, text)

    @sees(Reviewed)
    def review(self, seen: Reviewed) -> Iterator[Outcome]:
        benches = {bench.cluster: bench for bench in self._seating.benches()}
        for cluster in self._episodes.keys() - benches.keys():
            yield from self._end(self._episodes[cluster])
        for bench in benches.values():
            yield from self._review(bench, seen.at)
        yield from self._ask_who_is_missing()

    def _ask_who_is_missing(self) -> Iterator[ProbeWish]:
        """The member list of another listener may name an upstream that has never answered."""
        seated = self._seating.fellows
        for name in self.desk.listeners.keys() - seated.keys() if seated else ():
            if down := self.findings.standing(UPSTREAM_DOWN, name):
                for other in (other for other in seated if self._probed_at[other] < down.since):
                    yield ProbeWish(other, f"is the upstream of listener {name} a member?", deep=True)

    def _review(self, bench: Bench, now: float) -> Iterator[Outcome]:
        downs = {name: found for name in bench.members if (found := self.findings.standing(UPSTREAM_DOWN, name))}
        downs = {name: found for name, found in downs.items() if found.seen_at > self._worked_at[name]}
        broken = {name: found for name in bench.members if (found := self._breakdown(name))}
        episode = self._episodes.get(bench.cluster)
        if episode is None:
            if not downs and len(broken) < 2:
                return
            since, home = min((found.since, name) for name, found in (downs | broken).items())
            episode = self._episodes[bench.cluster] = _Episode(bench, home, since, since)
        episode.bench = bench
        self._follow_members(episode, downs, now)
        self._follow_leader(episode)
        broken = {name: found for name, found in broken.items() if name not in episode.gaps}
        rest = [name for name in bench.members if name not in episode.gaps and name not in broken]
        since = max([episode.shaken_at + _IN_FLIGHT, episode.lost_at or 0.0, *(one.since for one in broken.values())])
        serving = [name for name in rest if self._served_at(name) > since]
        yield from self._ask(episode, downs, rest, bool(serving), now)
        if verdict := self._lost(episode, broken, rest, bool(serving), now):
            self.desk.detector(elections.Elections).note_outage(bench.cluster, episode.lost_at or now, now)
            yield from self._tell(episode, verdict)
        elif episode.gaps or (episode.told and episode.told.kind is MEMBER_DOWN):
            yield from self._tell(episode, self._short(episode, rest, serving, now))
        is_waiting = episode.told and episode.told.kind is MEMBER_DOWN and now - episode.shaken_at < _UPHEAVAL
        if not (episode.gaps or episode.lost_at or is_waiting):
            yield from self._end(episode)

    def _breakdown(self, listener: str) -> Standing | None:
        found = (self.findings.standing(kind, listener) for kind in (NO_LEADER, HUNG, FROZEN))
        return next((one for one in found if one and one.finding.severity == "error"), None)

    def _served_at(self, listener: str) -> float:
        """Status and open streams go on without a quorum."""
        if (known := self.desk.listeners.get(listener)) is None:
            return self._worked_at[listener]
        done = known.successes
        return max(self._worked_at[listener], done.proof, *(done.by_route.get(route, 0.0) for route in _WORK))

    def _follow_members(self, episode: _Episode, downs: dict[str, Standing], now: float) -> None:
        for name, down in downs.items():
            if name not in episode.gaps:
                episode.gaps[name] = _Gap(down.since, down.seen_at)
                episode.shaken_at = max(episode.shaken_at, down.since)
                role = "the leader, " if self._led(name) else ""
                episode.note((name, down.since), down.since, f"{role}{episode.name(name)}{role and ','} went down")
            episode.gaps[name].seen_at = max(episode.gaps[name].seen_at, down.seen_at)
        for name, gap in list(episode.gaps.items()):
            if name not in episode.bench.members:
                del episode.gaps[name]
            elif name not in downs:
                heard_at = max(self._worked_at[name], self.desk.listeners[name].successes.latest)
                is_unheard = now - gap.seen_at > _UNHEARD and not any(
                    self.findings.standing(kind, name) for kind in SERVER_TROUBLE
                )
                if heard_at > gap.seen_at or is_unheard:
                    del episode.gaps[name]
                    episode.note((name, "back", gap.since), now, f"{episode.name(name)} was back")

    def _led(self, listener: str) -> bool:
        """Only Status names the leader, and that holds for its term."""
        roster = self._membership.roster
        own = roster.by_listener.get(listener)
        return own is not None and any(
            one.leader == own.id and one.status_term == one.cluster.term for one in roster.members
        )

    def _follow_leader(self, episode: _Episode) -> None:
        election = self._elections.get(episode.bench.cluster)
        if election is not None and election.at > episode.began_at - _IN_FLIGHT and episode.steps:
            text = f"the term was first seen to be {election.cluster.term}, so an election had been held by then"
            episode.note(("term", election.cluster.term), election.at, text)

    def _ask(
        self, episode: _Episode, downs: dict[str, Standing], rest: list[str], is_served: bool, now: float
    ) -> Iterator[ProbeWish]:
        """Traffic usually shows all this, and then nothing is probed."""
        bench, down = episode.bench, episode.down()
        for name, gap in episode.gaps.items():
            is_due = gap.seen_at < gap.since + self.desk.patience.member_down <= now
            if name not in down or is_due or (name not in downs and now - gap.seen_at > _ELECTION):
                yield ProbeWish(name, "is the member back?", deep=True)
        is_short = bench.size - bench.count(down) < quorum.quorum_of(bench.size)
        if now - episode.shaken_at >= _ELECTION and (is_short or not is_served):
            yield from (ProbeWish(name, "does it serve while another member does not?", True) for name in rest)

    def _lost(
        self, episode: _Episode, broken: dict[str, Standing], rest: list[str], is_served: bool, now: float
    ) -> Verdict | None:
        bench, down = episode.bench, episode.down()
        leaderless = [name for name, found in broken.items() if found.finding.kind == NO_LEADER.name]
        is_short = bench.size - bench.count([*down, *broken]) < quorum.quorum_of(bench.size)
        all_down = len(down) == len(bench.members) and now - episode.shaken_at >= self.desk.patience.restart
        if is_served or not (episode.gaps or broken):
            if episode.lost_at and episode.told:
                episode.note(("served", now), now, "the cluster served again")
                summary = episode.worst[1] if episode.told.cause is QUORUM_LOST else episode.told.summary
                episode.told = replace(episode.told, summary=summary, evidence=episode.story())
            episode.lost_at, episode.worst = None, (0, "")
            return None
        if not (all_down or (leaderless and (is_short or not rest))):
            return episode.told if episode.lost_at else None
        episode.lost_at = episode.lost_at or now
        for name, found in broken.items():
            state = "had no leader" if name in leaderless else "answered no call"
            episode.note((name, found.since), found.since, f"{episode.name(name)} {state}")
        self._follow_leader(episode)
        states = {"down": down, "without a leader": leaderless, "stuck": broken.keys() - leaderless}
        tally = " and ".join(f"{_are(bench.count(names))} {state}" for state, names in states.items() if names)
        if leaderless and is_short:
            summary = f"etcd has lost its quorum: of {self._whole(bench)}, {tally}."
            episode.worst = max(episode.worst, (len(down), summary))
            return QUORUM_LOST.seen(summary, episode.story(), verbatim=True)
        return NONE_IN_REACH.seen(f"no etcd member serves here: of {self._whole(bench)}, {tally}", episode.story())

    def _short(self, episode: _Episode, rest: list[str], serving: list[str], now: float) -> Verdict:
        patience, down = self.desk.patience, episode.down() or list(episode.gaps)
        if not down:
            return MEMBER_DOWN.seen("an etcd member was down, and is back", episode.story(), revises=True)
        names = " and ".join(map(episode.name, down))
        is_dark = any(self.findings.standing(UPSTREAM_DOWN, name) for name in down)
        summary = f"etcd {names} {'is' if len(down) == 1 else 'are'} {'down' if is_dark else 'not yet seen to be back'}"
        waited, asked_at = now - episode.shaken_at, episode.shaken_at + _ELECTION
        can_ask = self.desk.may_probe
        is_asking = can_ask and any(self._probed_at[name] < asked_at for name in rest or episode.gaps)
        severity: Severity = "info"
        if serving:
            summary += ", while the cluster goes on serving"
            outlook = f"this is a warning if it lasts {format_duration(patience.member_down)} (--member-down-time)"
            if any(gap.seen_at - gap.since >= patience.member_down for gap in episode.gaps.values()):
                severity, outlook = "warning", f"it has lasted over {format_duration(patience.member_down)}"
        # With no probe, a member that takes connections again shows no more than that until a client makes a call.
        elif waited < patience.restart or (is_asking and waited < _PROBE_IS_LOST) or not (is_dark or can_ask):
            outlook = "whether the other members serve is not known yet"
        else:
            summary += ", and no other member is seen to serve"
            severity, outlook = "error", "no call or probe has succeeded at another member since"
        return MEMBER_DOWN.seen(summary, [*episode.story(), outlook], severity=severity)

    @staticmethod
    def _whole(bench: Bench) -> str:
        return f"its {bench.size} members" if bench.listed else f"the {bench.size} members that have a listener"

    def _tell(self, episode: _Episode, verdict: Verdict) -> Iterator[Outcome]:
        before, key = episode.told, hex_id(episode.bench.cluster)
        if verdict.kind is MEMBER_DOWN and episode.home not in episode.gaps:
            # An alert names the listener, which must not be that of a member that is back.
            episode.home = next(iter(episode.gaps), episode.home)
        verdict = replace(verdict, listener=episode.home, key=key, takes_in=episode.takes_in, revises=True)
        is_news = before is None or (before.summary, before.evidence) != (verdict.summary, verdict.evidence)
        if before is not None and (before.kind, before.listener) != (verdict.kind, verdict.listener):
            has_grown = before.kind is MEMBER_DOWN and verdict.kind is QUORUM_LOST
            yield from self._close(episode, "it has got worse, and is now told as quorum-lost" if has_grown else None)
        episode.told = verdict
        yield replace(verdict, is_news=is_news)

    def _close(self, episode: _Episode, withdrawn: str | None = None) -> Iterator[Outcome]:
        if told := episode.told:
            yield from [replace(told, takes_in=None)] * (told.kind is QUORUM_LOST)
            yield Resolved(told.kind, told.listener, told.key, withdrawn)

    def _end(self, episode: _Episode) -> Iterator[Outcome]:
        del self._episodes[episode.bench.cluster]
        yield from self._close(episode)


def _are(count: int) -> str:
    return f"{count} {'is' if count == 1 else 'are'}"
