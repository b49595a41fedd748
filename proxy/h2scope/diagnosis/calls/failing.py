"""The fallback: failures that nothing more specific explains, and what they have in common."""

import re
from dataclasses import dataclass, field

from h2scope.diagnosis.cause import Cause, Kind
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains
from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.diagnosis.outages import RESTART_TAKES
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.events import Severity
from h2scope.state.observations import Failed
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration, format_size
from h2scope.wire import codes

# Bad at first sight. The rest come with restarts, elections and expiring tokens, and matter only if they go on.
_GRAVE = (codes.RESOURCE_EXHAUSTED, codes.INTERNAL, codes.STATUS_NAMES.index("DATA_LOSS"))
_PASSING = (codes.UNAVAILABLE, codes.UNKNOWN, codes.DEADLINE_EXCEEDED)
_REPEATED = 3
_SAME_SPELL = 60.0
_MOST_LISTED = 6
# A system can add the metadata that all of its clients send.
USUAL_HEADER = Sign(bytes, re.compile(rb":|grpc-|content-|accept|(te|user-agent|host|connection)$").match)


def _missed_deadline(call: Failed) -> bool:
    return call.at_deadline and (call.ending.by == "client" or call.ending.status in (*_PASSING, codes.CANCELLED))


# fmt: off
# Answers that applications give in the normal course of things.
_ORDINARY = ends("trailers", by="upstream", status=[
    "CANCELLED", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE"])
FAILING_CALLS = Kind("failing-calls", "warning",
    "Calls fail in a way that nothing else explains. The finding says what they have in common, and whether other "
    "calls succeed. Ordinary answers, such as NOT_FOUND or an HTTP 4xx other than 429, raise nothing unless a rule "
    "gave them. A rule's failure, a reset, INTERNAL, RESOURCE_EXHAUSTED and DATA_LOSS are a `warning` at once. The "
    "rest are `info` until the third. UNAVAILABLE, UNKNOWN, a missed deadline and a refused login must also go on for "
    "8 s.",
    "Read the sender's log at these times. The upstream is only the next hop: if it is a proxy, the answer may be its "
    "own.", follows=SERVER_TROUBLE, lasts=2 * _SAME_SPELL, refinable=True)
DEADLINE = Cause("deadline-missed", FAILING_CALLS,
    "Find out what was slow: the request reached the upstream, and nothing came back in time. `h2scope probe` checks "
    "the server. If the work takes that long, raise the deadline.", when=ends(also=_missed_deadline))
RESET = Cause("unexplained-reset", FAILING_CALLS,
    "A code alone names no cause: proxies reset streams when their backend fails, and may change the code on the way. "
    "Read the sender's log. A second h2scope behind the hop, and `h2scope explain` on both logs, say who made the "
    "reset.", when=ends("rst_stream"), severity="warning", refinable=True)
CALM = Cause("reset-calm", RESET, "This is a limit of the sender's, not bandwidth. {memory-cap}",
    when=ends(code="ENHANCE_YOUR_CALM"))
LOGIN = Cause("login-refused", FAILING_CALLS,
    "Have the client log in, and again when its token expires ({token-ttl}); check the user's roles. {lent-identity}",
    when=ends(status=["UNAUTHENTICATED", "PERMISSION_DENIED"]), refinable=True)
SHEDDING = Cause("load-shedding", FAILING_CALLS,
    "The server is shedding load. Have clients back off and try another server, or raise its limits ({rate-limit}).",
    when=said("rate limit exceeded", "too many requests", "HTTP status 429"))
UNIMPLEMENTED = Cause("no-such-method", FAILING_CALLS,
    "The server does not have this method. Check the port, and the versions of client and server.",
    when=ends(status=["UNIMPLEMENTED"]), refinable=True)
# fmt: on


@dataclass
class _Spell:
    """Failures of one sort in close succession."""

    since: float
    last_at: float
    headers: set[bytes]
    count: int = 0
    methods: set[str] = field(default_factory=set)
    connections: set[int] = field(default_factory=set)
    clients: set[str] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)
    youngest: float = float("inf")
    oldest: float = 0.0

    def add(self, call: Failed) -> None:
        self.count, self.last_at = self.count + 1, call.at
        self.youngest, self.oldest = min(self.youngest, call.age), max(self.oldest, call.age)
        self.headers.intersection_update(call.header_names)
        if len(self.methods) < _MOST_LISTED:
            self.methods.add(call.method)
        # Beyond two, all that matters is that they differ.
        if len(self.connections) < 2:
            self.connections.add(call.link.id)
        if len(self.clients) < 2:
            self.clients.add(call.link.client.address.rpartition(":")[0])
        if len(self.sizes) < 2:
            self.sizes.add(call.response.bytes)

    def in_common(self, call: Failed) -> list[str]:
        if self.count < 2:
            return []
        traits = [f"ages {format_duration(self.youngest)} to {format_duration(self.oldest)}"]
        if len(self.connections) == 1:
            traits.append("all on one connection")
        elif len(self.clients) == 1:
            traits.append(f"all from {next(iter(self.clients))}")
        if len(self.sizes) == 1:
            size = next(iter(self.sizes))
            traits.append(
                f"all after exactly {format_size(size)} of response" if size else "all before any response data"
            )
        if self.headers:
            names = b", ".join(name[:40] for name in sorted(self.headers)[:_MOST_LISTED])
            traits.append(f"all with the metadata {names.decode('ascii', 'replace')}")
        working = {route for route, at in call.link.listener.successes.by_route.items() if at >= self.since}
        if working & self.methods:
            others = "other calls of it succeed"
        else:
            others = "other methods succeed" if working else "no call has succeeded since"
        return [
            f"{self.count} in {format_duration(self.last_at - self.since)}: {'; '.join(traits)}",
            f"failing: {', '.join(sorted(self.methods))}; {others}",
        ]


class FailingCalls(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._spells: Recent[_Spell] = Recent(desk.limits.findings)

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        ending, cause = call.ending, self.desk.rows.refined(FAILING_CALLS, call)
        if (cause is FAILING_CALLS and _ORDINARY(call)) or (cause is DEADLINE and call.long_lived):
            return []
        key = failure_key(call, cause)
        spell = self._spell((call.link.listener.name, key, ending.rule is None), call)
        spell.add(call)
        summary = f"{call.sender} ended {call.method} with {ending}" + (call.message and f' "{call.message[:120]}"')
        if cause is DEADLINE:
            summary = f"{call.link.server} did not answer {call.method} within the client's deadline of "
            summary += format_duration(call.timeout)
        elif cause is RESET and ending.rule is None:
            summary += "; the cause is open"
        evidence = [*spell.in_common(call), *call.lines()]
        return [cause.seen(summary, evidence, "certain", key=key, severity=_severity(spell, call, cause))]

    def _spell(self, key: tuple[str, str, bool], call: Failed) -> _Spell:
        spell = self._spells.get(key)
        if spell is None or call.at - spell.last_at > _SAME_SPELL:
            unusual = {name for name in call.header_names if not self.desk.rows.shows(USUAL_HEADER, name)}
            spell = _Spell(call.at, call.at, unusual)
        return self._spells.set(key, spell)


def failure_key(call: Failed, cause: Cause) -> str:
    return cause.name if cause is DEADLINE else f"{call.ending.by} {call.ending} {cause.name}"


def _severity(spell: _Spell, call: Failed, cause: Cause) -> Severity:
    ending = call.ending
    if cause is RESET and ending.by == "client" and call.long_lived and ending.rule is None:
        return "info"  # how a hop in front passes on the exit of a client that had a watch open
    if cause.severity and ending.by != "client":
        return cause.severity
    if ending.by == "proxy" or (ending.how == "trailers" and ending.status in _GRAVE):
        return "warning"
    may_pass = (ending.status in _PASSING or cause is LOGIN) and spell.last_at - spell.since < RESTART_TAKES
    return "warning" if spell.count >= _REPEATED and not may_pass else "info"
