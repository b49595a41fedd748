"""Which rules can apply to a connection and to each of its streams. Worked out once, so that the rest cost nothing."""

from collections.abc import Sequence

from h2scope.rules.armed import ArmedRule, Counter
from h2scope.rules.book import RuleBook
from h2scope.rules.faults.base import TIMED_MOMENTS
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.wire.headers import Head

_REMEMBERED_PATHS = 256


def can_act(armed: ArmedRule, stream: Stream) -> bool:
    return not (stream.response.started and any(fault.replaces_response for fault in armed.rule.do))


def can_fire(armed: ArmedRule) -> bool:
    """Whether a match could change the traffic."""
    return not (armed.rule.dry_run or armed.exhausted()) and armed.rule.probability > 0


class Plan:
    """A stream's candidate rules, and what they remember of it."""

    def __init__(self) -> None:
        self.rules: Sequence[ArmedRule] = ()
        self.counters: dict[ArmedRule, Counter] = {}
        self.had_chance: dict[ArmedRule, float] = {}
        # Those whose `request` one of its request messages has matched.
        self.requested: set[ArmedRule] = set()

    def admits(self, armed: ArmedRule, stream: Stream) -> bool:
        return can_act(armed, stream) and (not armed.matcher.reads_request or armed in self.requested)


class Planner:
    def __init__(self, book: RuleBook, link: Link) -> None:
        self._book = book
        self._link = link
        self._rules: list[ArmedRule] = []
        self._by_path: dict[str, list[ArmedRule]] = {}
        self._reads_headers = False
        self._last_request: tuple[Head, list[ArmedRule]] | None = None
        self.timed: list[ArmedRule] = []
        # By stream id. Those of ended streams go in batches.
        self.plans: dict[int, Plan] = {}

    def adopt(self, stream: Stream, rules: Sequence[ArmedRule]) -> None:
        if len(self.plans) > 2 * len(self._link.streams) + 16:
            self.plans = {own: plan for own, plan in self.plans.items() if own in self._link.streams}
        if rules or stream.id in self.plans:
            self.plans.setdefault(stream.id, Plan()).rules = rules

    def rules_of(self, stream: Stream) -> Sequence[ArmedRule]:
        plan = self.plans.get(stream.id)
        return plan.rules if plan and stream.id in self._link.streams else ()

    def candidates(self, stream: Stream, moment: str) -> list[ArmedRule]:
        return [
            armed
            for armed in self.rules_of(stream)
            if armed.moment == moment and not armed.over and self.plans[stream.id].admits(armed, stream)
        ]

    def awaiting_request(self, stream: Stream) -> list[ArmedRule]:
        return [
            armed
            for armed in self.rules_of(stream)
            if armed.matcher.reads_request and not armed.over and armed not in self.plans[stream.id].requested
        ]

    def refresh(self, now: float) -> None:
        link = self._link
        readable = {"bytes"}
        if link.inspection == "full":
            readable |= {"http", "h2"} if link.client.speaks == "h2" else {"http"}
        matching = [armed for armed in self._book.rules if not armed.over and armed.matcher.connection(link)]
        self._rules = [armed for armed in matching if armed.needs in readable]
        self.timed = [armed for armed in self._rules if armed.moment in ("now", *TIMED_MOMENTS)]
        self._reads_headers = any(armed.matcher.reads_headers for armed in self._rules)
        self._by_path, self._last_request = {}, None
        if link.inspection == "tls-only":
            for armed in matching:
                if armed.needs != "bytes":
                    self._book.met_unreadable(armed, link, now)

    def at(self, moment: str) -> list[ArmedRule]:
        return [armed for armed in self._rules if armed.moment == moment]

    def for_request(self, path: str, head: Head) -> list[ArmedRule]:
        rules = self._by_path.get(path)
        if rules is None:
            rules = self._for_path(path)
        if not (rules and self._reads_headers):
            return rules
        if self._last_request is None or self._last_request[0] is not head:
            self._last_request = (head, [armed for armed in rules if armed.matcher.headers(head)])
        return self._last_request[1]

    def for_open_stream(self, stream: Stream) -> list[ArmedRule]:
        """Only its headers' names were kept. A rule that reads values applies if it matched when the stream opened."""
        earlier = self.rules_of(stream)
        rules = self._by_path.get(stream.path)
        if rules is None:
            rules = self._for_path(stream.path)
        return [armed for armed in rules if armed in earlier or armed.matcher.header_names(stream.header_names)]

    def connect_needs_protocol(self) -> bool:
        return any(
            armed.moment == "connect"
            and not armed.over
            and not armed.exhausted()
            and armed.matcher.listener(self._link.listener.name)
            and (
                armed.rule.match.protocol
                or armed.needs != "bytes"
                or any(fault.prefers_frames for fault in armed.rule.do)
            )
            for armed in self._book.rules
        )

    def takes_connection_as_stream(self, armed: ArmedRule) -> bool:
        """Where there are no streams to see, `now`, `age` and `idle` are about the connection itself."""
        if armed.rule.match.picks_streams or any(fault.subject != "connection" for fault in armed.rule.do):
            return False
        if self._link.inspection != "full":
            return True
        return armed.moment == "now" and not any(
            stream.opened_at <= armed.live_from for stream in self._link.streams.values()
        )

    def _for_path(self, path: str) -> list[ArmedRule]:
        if len(self._by_path) >= _REMEMBERED_PATHS:
            self._by_path = {}
        rules = [armed for armed in self._rules if armed.moment != "connect" and armed.matcher.path(path)]
        self._by_path[path] = rules
        return rules
