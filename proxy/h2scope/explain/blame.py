"""Finds each failed call on the other side of a hop, and says which side ended it."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple

from h2scope.builtin import CATALOGUE
from h2scope.events import Confidence
from h2scope.explain.calls import NEIGHBOURS, REQUEST_ID, LoggedEnding, SeenCall
from h2scope.explain.digest import Digest, FailureGroup
from h2scope.explain.ids import SLACK, IdMatcher, IdProof
from h2scope.explain.paths import ENOUGH_SUPPORT, Hop
from h2scope.explain.twins import spread
from h2scope.explain.witnesses import Mishap, Vantage
from h2scope.wire import codes
from h2scope.wire.codes import UNKNOWN_METHOD

MOST_CHECKED = 5000
SURENESS: tuple[Confidence, ...] = ("possible", "likely", "certain")
_START_WINDOW = 0.5
# Twins whose fit differs by less than this many seconds cannot be told apart.
_TIE = 0.02
# A successful answer that the client had not begun to get this long afterwards was not merely on its way.
_HELD = 1.0
# The cost of a twin that an id proves. It has no rival.
_PROVEN = -1.0
_IMPLAUSIBLE_SKEW = 86_400.0

# `front`: the client, or the front proxy itself. `back`: the back proxy, or anything behind it.
Maker = Literal["front", "hop", "back", "unknown"]
# What the hop did: ended a call that was alive behind it, changed or withheld its ending, or answered it unseen.
Deed = Literal["made", "changed", "withheld", "unseen"]


@dataclass(frozen=True)
class Blame:
    hop: Hop
    front: SeenCall | None
    back: SeenCall | None
    maker: Maker
    confidence: Confidence = "possible"
    deed: Deed | None = None
    # What keeps the confidence down, or the maker unknown.
    doubt: str | None = None
    log_calls_would_help: bool = False
    # The rule of ours that brought it about.
    rule: str | None = None
    # What befell a connection behind the hop, when the call itself is not there.
    trouble: Mishap | None = None
    # If an id proves that the two calls are one.
    match: IdProof | None = None
    # The client gave up, but only because no answer had come behind the hop either.
    waited_behind: bool = False


class _Pairing(NamedTuple):
    """A possible twin. `cost` is how badly it fits, in seconds."""

    cost: float
    hop: Hop
    call: SeenCall
    twin: SeenCall
    match: IdProof | None = None

    def sides(self) -> tuple[SeenCall, SeenCall]:
        """The one in front, and the one behind."""
        return (self.call, self.twin) if self.call.vantage == self.hop.front.id else (self.twin, self.call)


class Judge:
    def __init__(self, digest: Digest, hops: list[Hop]) -> None:
        self._digest = digest
        self._calls = digest.calls
        self._ids = IdMatcher(digest.calls)
        self._hops = hops
        self._sees_all: dict[int, bool] = {}
        self._judged: dict[SeenCall, Blame | None] = {}
        # By the vantage that asked, the twins that are spoken for, and by which call.
        self._taken: dict[tuple[int, SeenCall], SeenCall] = {}

    def blames(self) -> dict[FailureGroup, list[Blame]]:
        """For the failures that have a hop on the side from which they came; of very many, for an even sample."""
        groups = [group for group in self._digest.failures.values() if self._hops_to_ask(group)]
        quota = MOST_CHECKED // max(1, len(groups))
        asked = {group: spread(group.calls.items, quota) for group in groups}
        hops = {group: self._hops_to_ask(group) for group in groups}
        twins = self._assign_twins({call: hops[group] for group in groups for call in asked[group]})
        self._judged = {call: twins.get(call) or self._without_twin(own, call) for own in groups for call in asked[own]}
        return {group: [blame for call in calls if (blame := self._judged[call])] for group, calls in asked.items()}

    def across(self, hop: Hop, call: SeenCall) -> Blame | None:
        """For any one call on either side of this hop, whether or not it was in the sample."""
        in_front = call.vantage == hop.front.id
        hops = [own for own in self._hops if (own.front is hop.front if in_front else own.back is hop.back)]
        group = self._digest.failures.get((call.vantage, call.method, call.outcome))
        is_asked_here = group is not None and self._hops_to_ask(group) == hops
        if is_asked_here and call in self._judged:
            blame = self._judged[call]
        else:
            blame = self._assign_twins({call: hops}).get(call)
            if blame is None and group and is_asked_here:
                blame = self._without_twin(group, call)
        return blame if blame and blame.hop is hop else None

    def _hops_to_ask(self, group: FailureGroup) -> list[Hop]:
        ahead = [hop for hop in self._hops if hop.back is group.vantage]
        behind = [hop for hop in self._hops if hop.front is group.vantage]
        return {"upstream": behind, "client": ahead or behind, "proxy": []}[group.outcome.by]

    def _assign_twins(self, asked: dict[SeenCall, list[Hop]]) -> dict[SeenCall, Blame]:
        """The best fits first, and each twin once, unless calls are too dense to be told apart."""
        options = {call: [own for hop in hops for own in self._options(hop, call)] for call, hops in asked.items()}
        chosen: dict[SeenCall, Blame] = {}
        taken = self._taken
        for option in sorted(chain.from_iterable(options.values()), key=lambda option: option.cost):
            call = option.call
            if call in chosen:
                continue
            crowded = sum(not other.twin.ok for other in options[call]) >= NEIGHBOURS
            if taken.get((call.vantage, option.twin), call) != call and not crowded:
                continue
            taken[call.vantage, option.twin] = call
            blame = replace(self._with_twin(option.hop, *option.sides(), option.match), match=option.match)
            if any(
                self._maker(rival.hop, *rival.sides())[0] != blame.maker
                for rival in options[call]
                if rival.cost <= option.cost + _TIE and (call.vantage, rival.twin) not in taken
            ):
                blame = replace(blame, confidence="possible", doubt="another call fits as well, and ended otherwise")
            chosen[call] = blame
        return chosen

    def _options(self, hop: Hop, call: SeenCall) -> list[_Pairing]:
        in_front = call.vantage == hop.front.id
        there, offset = (hop.back, hop.offset) if in_front else (hop.front, -hop.offset)
        if found := self._by_id(hop, call):
            front, match = found
            is_last_attempt = in_front or call == match.twin
            return [_Pairing(_PROVEN, hop, call, match.twin if in_front else front, match)] * is_last_attempt
        options = self._by_end(hop, call, there, offset)
        for twin in () if self._calls.is_blurred(call) else self._ids.near(call, there.id, offset, _START_WINDOW):
            front, back = (call, twin) if in_front else (twin, call)
            if self._could_be_one(front, back) and not self._ids.differ(front, back, is_in_front=True):
                unequal = (call.request_bytes != twin.request_bytes) + (call.response_bytes != twin.response_bytes)
                cost = abs(twin.start - offset - call.start) + min(abs(twin.duration - call.duration), 1.0)
                # Among many calls that went well, one that failed at the same moment is the likelier twin.
                options.append(_Pairing(cost + 0.1 * unequal + 0.5 * (twin.ok > call.ok), hop, call, twin))
        # Checking the successes takes a search each, which a close fit makes needless.
        settled = any(option.cost <= _TIE for option in options)
        return [
            option
            for option in options
            if option.twin.ok <= call.ok or not (settled or self._has_better_twin(option.twin, call, offset))
        ]

    def _by_end(self, hop: Hop, call: SeenCall, there: Vantage, offset: float) -> list[_Pairing]:
        """Where a capture missed the start or the method of either call, only their ends can be compared."""
        calls = self._calls
        if not calls.is_blurred(call) and there.id not in calls.blurred:
            return []
        options = []
        for twin in calls.failing_near(there.id, call.end + offset, SLACK):
            methods = {calls.methods[call.method], calls.methods[twin.method]} - {UNKNOWN_METHOD}
            if len(methods) > 1 or not (calls.is_blurred(call) or calls.is_blurred(twin)):
                continue
            unequal = (call.request_bytes != twin.request_bytes) + (call.response_bytes != twin.response_bytes)
            option = _Pairing(abs(twin.end - offset - call.end) + 0.1 * unequal, hop, call, twin)
            if self._is_late(call, twin):
                # Whichever of the two was seen from its start cannot have begun after the other was first seen.
                gap = twin.start - offset - call.start
                fits = (calls.is_late(twin) or gap <= _START_WINDOW) and (calls.is_late(call) or -gap <= _START_WINDOW)
            else:
                fits = abs(twin.start - offset - call.start) <= _START_WINDOW and self._could_be_one(*option.sides())
            if fits and not self._ids.differ(call, twin):
                options.append(option)
        return options

    def _is_late(self, *calls: SeenCall) -> bool:
        return any(map(self._calls.is_late, calls))

    def _by_id(self, hop: Hop, call: SeenCall) -> tuple[SeenCall, IdProof] | None:
        """The call in front, and what its id proves."""
        if call.vantage == hop.front.id:
            match = self._ids.behind(call, hop.back.id, hop.offset)
            found = (call, match) if match else None
        else:
            found = self._ids.ahead(call, hop.front.id, -hop.offset)
        # The other calls of a trace may not have been logged.
        return found if found and (found[1].kind == REQUEST_ID or self._could_be_one(found[0], found[1].twin)) else None

    def _could_be_one(self, front: SeenCall, back: SeenCall) -> bool:
        """A hop passes bytes on, late or never, but adds none except its own error page."""
        own_page = self._outcome(front).how == "http"
        return back.request_bytes <= front.request_bytes and (own_page or front.response_bytes <= back.response_bytes)

    def _has_better_twin(self, twin: SeenCall, call: SeenCall, offset: float) -> bool:
        """Whether a call that went well on the far side is better explained by one that went well on this one."""
        near = self._ids.near(twin, call.vantage, -offset, abs(twin.start - offset - call.start) + _TIE)
        alike = (other for other in near if other.ok and other.request_bytes == twin.request_bytes)
        return any(not self._ids.differ(other, twin) for other in alike)

    def _with_twin(self, hop: Hop, front: SeenCall, back: SeenCall, match: IdProof | None) -> Blame:
        if stalled := _by_a_stall(hop, front, back):
            return stalled
        maker, deed = self._maker(hop, front, back)
        logs = [(hop.front, front), (hop.back, back)]
        runs = [vantage.witness.run_at(call.end) for vantage, call in logs]
        complete = all(run and run.logs_calls for run in runs)
        same_size = front.request_bytes == back.request_bytes and (
            front.response_bytes == back.response_bytes or self._outcome(front).how == "http"
        )
        rule = self._outcome(front if maker == "front" else back).rule if maker in ("front", "back") else None
        ahead, behind = self._outcome(front), self._outcome(back)
        gave_up = ahead.by == "client" and ahead.status in (codes.DEADLINE_EXCEEDED, codes.UNSEEN) and not rule
        waited_behind = maker == "front" and gave_up and not behind.answered
        blame = Blame(hop, front, back, maker, "possible", deed, rule=rule, waited_behind=waited_behind)
        if maker == "unknown" and self._outcome(back).how != "unseen":
            return replace(blame, doubt="the capture could not read the status on both sides")
        for vantage, call in logs:
            if loss := vantage.witness.loss(call.end):
                return replace(blame, doubt=f"the log of {vantage.label} is incomplete: {loss}")
        if hop.doubt:
            return replace(blame, doubt=hop.doubt, log_calls_would_help=not complete)
        if match:
            # A later attempt that ended well would not have been logged.
            is_last = match.kind == REQUEST_ID and front.end + hop.offset - back.end <= SLACK
            if hop.ordered and (complete or is_last):
                return replace(blame, confidence="certain")
            doubt = "a call that ended well is not logged, and may have had the same id"
            return replace(blame, confidence="likely", doubt=doubt, log_calls_would_help=True)
        if front.trace_id and back.trace_id and front.trace_id != back.trace_id:
            return replace(blame, doubt="their trace ids differ, so they are one only if the hop begins a new trace")
        if abs(hop.offset) > _IMPLAUSIBLE_SKEW and hop.support < ENOUGH_SUPPORT:
            return replace(blame, doubt="the logs are more than a day apart, and few calls tie them together")
        if self._is_late(front, back):
            doubt = "the capture missed the start of the call, so the two are paired only by when they ended"
            return replace(blame, confidence="likely", doubt=doubt)
        if not complete:
            doubt = "the calls are paired by method, size and timing, among only those that were logged"
            return replace(blame, confidence="likely", doubt=doubt, log_calls_would_help=True)
        if not (same_size and front.request_bytes and hop.ordered and hop.support >= ENOUGH_SUPPORT) or back.ok:
            return replace(blame, confidence="likely", doubt="the pairing rests on timing")
        return replace(blame, confidence="certain")

    def _maker(self, hop: Hop, front: SeenCall, back: SeenCall) -> tuple[Maker, Deed | None]:
        ahead, behind = self._outcome(front), self._outcome(back)
        longer = back.end - hop.offset - front.end if self._is_late(front, back) else back.duration - front.duration
        outlived, ended_long_before = longer > SLACK, -longer > _HELD
        if ahead.by == "proxy" or (ahead.by == "client" and not ended_long_before):
            return "front", None
        if behind.how == "unseen" and not outlived:
            return "unknown", None
        # What a hop does about a rule's fault or the server's GOAWAY is not its own doing.
        if ahead.rule and (behind.by == "client" or outlived):
            return "front", None
        if behind.rule or (behind.after_goaway and not outlived):
            return "back", None
        if ahead.by == "client":
            if ahead.rule:
                return "front", None
            if behind.by == "client" or not (ahead.answered or back.ok == front.ok):
                return "hop", "withheld"
            return ("front" if back.ok else "back"), None
        if behind.by == "client" or outlived:
            return "hop", "made"
        if behind.how == "trailers" == ahead.how and codes.UNSEEN in (ahead.status, behind.status):
            return "unknown", None
        if behind.how not in ("trailers", "http") or (ahead.how, ahead.status) == (behind.how, behind.status):
            return "back", None
        # A hop may put a web server's error into gRPC's terms, and may lose an answer if the server dies after it.
        if (behind.how == "http" and not back.ok) or hop.back.trouble_between(back.end, back.end + SLACK, "", SLACK):
            return "back", None
        return ("front", None) if ahead.rule else ("hop", "changed")

    def _without_twin(self, group: FailureGroup, call: SeenCall) -> Blame | None:
        hops = self._hops_to_ask(group)
        if call.vantage != hops[0].front.id:
            if tried := next((hop for hop in hops if self._by_id(hop, call)), None):
                return Blame(tried, None, call, "unknown", doubt="the hop tried the call again, under the same id")
            return Blame(hops[0], None, call, "unknown", doubt=f"no call in {hops[0].front.label} matches")
        # Only a capture of both its sides shows that a hop did not pass a call on while the client waited.
        was_kept_waiting = hops[0].is_sidecar and not group.outcome.answered and call.duration > _HELD
        if group.outcome.by == "client" and not was_kept_waiting:
            return None
        for hop in hops:
            if stalled := _by_a_stall(hop, call, None):
                return stalled
            start, end = call.start + hop.offset, call.end + hop.offset
            if trouble := hop.back.trouble_between(start, end, group.method, _START_WINDOW):
                doubt = f"no call matches, but at that time {trouble.what}"
                return Blame(hop, call, None, "back", doubt=doubt, rule=trouble.rule, trouble=trouble)
        hop = max(hops, key=lambda hop: hop.support)
        if group.outcome.rule:
            return Blame(hop, call, None, "front", rule=group.outcome.rule)
        runs = [hop.back.witness.run_at(call.end + hop.offset) for hop in hops]
        complete = all(run and run.logs_calls for run in runs)
        unknown = Blame(hop, call, None, "unknown")
        if not any(runs):
            return replace(unknown, doubt=f"the log of {hop.back.label} does not cover that time")
        if any(hop.back.blind for hop in hops):
            return replace(unknown, doubt=f"{hop.back.label} could not see into some of its connections")
        if self._calls.is_blurred(call) or any(hop.back.id in self._calls.blurred for hop in hops):
            return replace(unknown, doubt="no call matches, but the capture missed the start of some, or their method")
        if not hop.support and hop.back.troubles:
            return replace(unknown, doubt=f"{hop.back.label} had failures too, and no call ties the clocks together")
        if any(self._may_have_a_new_id(hop, call) for hop in hops):
            return replace(unknown, doubt=f"a call in {hop.back.label} fits but for its id; the hop may replace some")
        if not _a_hop_could_make(group, hop):
            return replace(unknown, doubt=f"no call in {hop.back.label} matches; another server may have answered")
        blame = Blame(hop, call, None, "hop", "possible", "unseen")
        if loss := next(filter(None, (hop.back.witness.loss(call.end + hop.offset) for hop in hops)), None):
            return replace(blame, doubt=f"the log of {hop.back.label} is incomplete: {loss}")
        if not complete:
            doubt = "a call that ended well is not logged, and the hop may have other servers"
            return replace(blame, doubt=doubt, log_calls_would_help=True)
        if not all(hop.back.witness.last >= call.end + hop.offset for hop in hops):
            return replace(blame, doubt=f"the log of {hop.back.label} ends before that, so the call may yet appear")
        if hop.doubt:
            return replace(blame, doubt=hop.doubt)
        if group.outcome.by == "client" and hop.back.troubles:
            return replace(blame, doubt=f"the hop may have been waiting for a connection to {hop.back.label}")
        if not self._all_traffic_is_seen(hops):
            return replace(blame, doubt="the hop may have sent it to a server whose log is missing")
        return replace(blame, confidence="likely", doubt="the call is known only by its absence")

    def _may_have_a_new_id(self, hop: Hop, front: SeenCall) -> bool:
        """A hop can keep the ids of some clients and not those of others, as Envoy does."""
        return any(
            self._could_be_one(front, back)
            and back.ok <= front.ok
            and self._ids.differ(front, back, is_in_front=True)
            and self._ids.is_stranger(back, hop.front.id)
            for back in self._calls.starting_near(hop.back.id, front.method, front.start + hop.offset, _START_WINDOW)
        )

    def _came_out(self, hop: Hop, front: SeenCall) -> bool:
        near = self._ids.near(front, hop.back.id, hop.offset, _TIE)
        return bool(self._by_id(hop, front)) or any(
            not self._ids.differ(front, back, is_in_front=True) for back in near
        )

    def _all_traffic_is_seen(self, hops: list[Hop]) -> bool:
        """Whether the calls that went well in front of these hops all came out behind them."""
        front = hops[0].front.id
        if front not in self._sees_all:
            calls = [call for call in self._digest.other_calls[front].items if call.ok]
            self._sees_all[front] = len(calls) >= 5 and all(
                any(self._came_out(hop, call) for hop in hops) for call in calls
            )
        return self._sees_all[front]

    def _outcome(self, call: SeenCall) -> LoggedEnding:
        return self._calls.outcomes[call.outcome]


def _by_a_stall(hop: Hop, front: SeenCall, back: SeenCall | None) -> Blame | None:
    """What a hop does while one of our own proxies stands still proves nothing about the hop."""
    sides: list[tuple[Maker, Vantage, float]] = [("front", hop.front, 0.0), ("back", hop.back, hop.offset)]
    for maker, vantage, offset in sides:
        for stall in vantage.witness.stalls:
            if stall.since <= front.end + offset <= stall.until:
                return Blame(hop, front, back, maker, doubt=f"{vantage.label} {stall.what}", trouble=stall)
    return None


def _a_hop_could_make(group: FailureGroup, hop: Hop) -> bool:
    """Of a failure that the far side never logged. Two proxies that only stand side by side have many such."""
    outcome = group.outcome
    if outcome.how == "trailers":
        is_the_servers = any(group.message.startswith(system.error_prefixes) for system in CATALOGUE.systems)
        return hop.ordered and outcome.status == codes.UNAVAILABLE and not is_the_servers
    return hop.ordered or outcome.how != "cut"
