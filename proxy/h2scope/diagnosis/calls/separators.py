"""What it means when one thing separates the failures from the successes."""

from collections.abc import Callable
from dataclasses import replace

from h2scope.diagnosis import pinning
from h2scope.diagnosis.calls.failing import DEADLINE, FAILING_CALLS
from h2scope.diagnosis.cause import Cause, Kind, Setting, Verdict, rival, sentence
from h2scope.diagnosis.contrast import CROWDS, Comparison, Queue, Separator
from h2scope.diagnosis.detector import Desk
from h2scope.diagnosis.measures import MEASURES, readings_of
from h2scope.events import Candidate, Confidence
from h2scope.state.observations import AboutCall, Failed, Succeeded
from h2scope.state.units import counted, format_duration

# Any of these can end a call that nothing else sets apart.
_UNMEASURED = ("rate", "open-calls", "connections", "other")
_MOST_SETTINGS = 4
_QUIET = 3.0

# fmt: off
SERVER_QUEUE = Kind("server-queue", "warning",
    "Calls that were sent together finish in turns, and those at the back miss their deadline.",
    "The server works on only so many calls at once, and the rest wait. Give it more workers, look for a lock that "
    "every call takes, or send fewer calls at once. A longer deadline only makes the queue longer.", rivals=[
        rival("server-queue", "the calls wait in a queue", "send one call alone: it should be quick"),
        rival(DEADLINE, "some calls just take longer than others", "send a call that failed again, alone")])
SHORT_DEADLINE = Cause("deadline-too-short", FAILING_CALLS,
    "Give these calls a longer deadline. If it shrinks from call to call, the client shares one deadline among them, "
    "and must set a new one for each.")
SAME_AGE = Cause("fails-at-one-age", FAILING_CALLS,
    "Look for a timeout of that length in the server, in the calls that its handler makes, or in a proxy. Raise it, or "
    "find out why these calls take so long.", rivals=[
        rival("fails-at-one-age", "a timer ends them", "look for that value in the server's settings and code"),
        rival("fails-after-work", "the work takes that long, and then fails", "read the server's log")])
CAUSES = [
    Cause("only-large-requests", FAILING_CALLS,
        "The server is up. Send less at once, or raise the limit on the size of a request, in the server or a proxy "
        "({max-request}).", check="send a request that failed again, smaller"),
    Cause("only-large-metadata", FAILING_CALLS,
        "The server is up. Shrink the metadata (often a token), or raise the limit on the size of headers, in the "
        "server or a proxy ({header-buffer}).", check="make a call that failed again, with less metadata"),
    Cause("only-large-responses", FAILING_CALLS,
        "The server is up. Read in pages ({page-size}), or raise the limit on the size of a response.",
        check="ask for less at once"),
    Cause("only-beyond-open-calls", FAILING_CALLS,
        "The server is up. Raise its limit on open calls or its number of workers, each of which a long stream can "
        "hold ({max-streams}), or keep fewer calls open.", check="make a call while no other is open"),
    Cause("only-beyond-rate", FAILING_CALLS,
        "The server is up. Spread the calls out, or raise the quota on their rate, in the server or a proxy.",
        check="make as many calls within a second, but one after another"),
    Cause("only-beyond-connections", FAILING_CALLS,
        "The server is up. Share connections, or raise the limit on them ({connection-limit}). All of h2scope's "
        "clients "
        "have its address.", check="close some connections, and try again"),
    Cause("only-some-metadata", FAILING_CALLS,
        "The server is up. Make the failing calls' metadata like that of the others, or find what on the way routes or "
        "refuses by it.", check="make a call that failed again, with the other calls' metadata"),
    Cause("only-one-encoding", FAILING_CALLS, "The server is up. Use the encoding that works, or none.",
        check="make a call that failed again, with the other calls' encoding"),
    Cause("only-one-authority", FAILING_CALLS,
        "The server is up. Dial it by the name that works, or add a route for this one to the proxy on the way.",
        check="make a call that failed again, with the other calls' authority"),
    Cause("only-one-method", FAILING_CALLS,
        "The server is up. Look at that method's handler, and at any proxy's route for it.",
        check="make that call alone, with a small request"),
    Cause("only-one-member", FAILING_CALLS, "Send clients to the other servers, and read this one's log.",
        check="`h2scope probe` on each server tells"),
    Cause("only-one-client", FAILING_CALLS,
        "The server is up. Compare that client's version, credentials and requests with those of the others.",
        check="make the same call from another client"),
    Cause("only-one-connection", FAILING_CALLS,
        "Have that client reconnect. Behind a balancer, its connection may lead to a server that is unwell.",
        check="make the same call on a new connection"),
    Cause("only-some-connections", FAILING_CALLS,
        "More than one server may answer at this address. Look for a second process on the port with `ss -ltnp`: with "
        "SO_REUSEPORT ({reuse-port}) it starts without an error. Behind a balancer, compare the servers in its pool.",
        check="see whether a second process has the port (`ss -ltnp`), or a balancer has unlike servers"),
]
# fmt: on
_NAMED = {cause.name: cause for cause in CAUSES}
_BY_SEPARATOR = {
    "request-message": "only-large-requests",
    "request-headers": "only-large-metadata",
    "response-message": "only-large-responses",
    "streams": "only-beyond-open-calls",
    "open-calls": "only-beyond-open-calls",
    "connections": "only-beyond-connections",
    "rate": "only-beyond-rate",
    "header": "only-some-metadata",
    "encoding": "only-one-encoding",
    "authority": "only-one-authority",
    "method": "only-one-method",
    "member": "only-one-member",
    "client": "only-one-client",
    "software": "only-one-client",
    "connection": "only-one-connection",
    "some-connections": "only-some-connections",
}


def by_contrast(desk: Desk, verdict: Verdict, call: Failed, comparison: Comparison) -> Verdict:
    """`verdict` is what can be said of the call alone, which names no cause."""
    if comparison.queue is not None and verdict.cause is DEADLINE:
        return desk.pin(_queued(verdict, call, comparison.queue), call.link, call, {"workers": (-1, -1)})
    if verdict.cause is DEADLINE and comparison.fastest > call.timeout and comparison.successes > 1:
        summary = (
            f"{verdict.summary.removesuffix('.')}, and no call of it has taken under "
            f"{format_duration(comparison.fastest)}"
        )
        return replace(verdict, cause=SHORT_DEADLINE, summary=sentence(summary), confidence="likely")
    if comparison.same_age and not comparison.separators and not call.at_deadline and call.ending.by == "upstream":
        summary = f"{_told(verdict)}: each of these calls ends {MEASURES['age'].tell(comparison.same_age)}"
        summary += ", and those that finish sooner succeed" * comparison.is_clear
        confidence: Confidence = "likely" if comparison.is_clear else "possible"
        severity = "warning" if comparison.is_clear else verdict.severity
        return replace(verdict, cause=SAME_AGE, summary=sentence(summary), confidence=confidence, severity=severity)
    if not comparison.separators:
        settings = [own for own in desk.settings(call.link, call, _UNMEASURED) if _may_be_reached(desk, own, call)]
        candidates = [
            *(pinning.as_candidate(desk.rows, own) for own in settings[:_MOST_SETTINGS]),
            *verdict.cause.rivals,
        ]
        return replace(verdict, candidates=[*_by_the_path(call), *candidates])
    lead, *others = comparison.separators
    is_likely = comparison.is_clear and not others
    candidates = [_cause_of(one).as_rival(one.words) for one in comparison.separators]
    # A large token is both a name and a size. The limit on the size must not drop out because the name comes first.
    limits = [own for one in others for own in desk.settings(call.link, call, one.bounds or ()) if own.ends]
    candidates += [pinning.as_candidate(desk.rows, own) for own in list(dict.fromkeys(limits))[:_MOST_SETTINGS]]
    if not comparison.is_clear:
        candidates.append(rival(verdict.cause, "that is chance", "see whether it holds as more calls are made"))
    summary = _told(verdict)
    verdict = replace(
        verdict,
        cause=_cause_of(lead),
        summary=sentence(f"{summary}: {'' if is_likely else 'so far '}{lead.words}"),
        evidence=[f"compared with {counted(comparison.successes, 'call')} that succeeded", *verdict.evidence],
        confidence="likely" if is_likely else "possible",
        candidates=[] if is_likely else candidates,
        severity="warning" if is_likely else verdict.severity,
    )
    if not lead.bounds:
        return verdict
    # Open calls that make others wait, and do not refuse them, hold all the workers.
    held = {"workers": (-1.0, -1.0)} if call.at_deadline and "open-calls" in lead.bounds else {}
    # A setting that shows nothing on the wire makes calls wait. It cannot have ended this one.
    if held or any(own.ends for own in desk.settings(call.link, call, lead.bounds)):
        verdict = desk.pin(verdict, call.link, call, held or lead.bounds)
    return replace(verdict, disproof=outgrown(lead.name, lead.bounds[lead.name][1], call.route))


def _told(verdict: Verdict) -> str:
    return verdict.summary.removesuffix(".").removesuffix("; the cause is open")


def outgrown(measure: str, value: float, route: str) -> Callable[[AboutCall], str | None]:
    """What withdraws the claim that calls fail from this value on."""
    if measure in CROWDS:
        value += value // 2  # some of the calls that are open here have already ended at the server

    def disproof(call: AboutCall) -> str | None:
        if isinstance(call, Succeeded) and call.route == route:
            reading = readings_of(call, measure).get(measure, 0)
            if reading >= value:
                return f"a call has since succeeded {MEASURES[measure].tell(reading)}, so there is no such limit now"
        return None

    return disproof


def _by_the_path(call: Failed) -> list[Candidate]:
    """A server that is merely slow mostly still sends something, such as a PING or a window update."""
    silence = call.opened_at - call.link.upstream.last_byte_at
    if call.ending.by != "client" or not call.at_deadline or silence < 0:
        return []
    if silence < _QUIET:
        return [rival("network-stalled", "the network passed nothing in that time", "ping the server's machine")]
    summary = f"a balancer or NAT has forgotten the connection, which had been quiet for {format_duration(silence)}"
    return [rival("idle-connection-cut", summary, "if a new connection works, set the client's keepalive time lower")]


def _may_be_reached(desk: Desk, setting: Setting, call: Failed) -> bool:
    """Other clients count toward a limit too, but one that is far from what was seen here is only a guess."""
    readings, default = readings_of(call, *setting.measures), pinning.default_of(setting) or 0
    listener = call.link.listener.name
    return bool(setting.ends) and all(
        value >= max(2, default / 2) and value > desk.samples.furthest(listener, name, call.at)
        for name, value in readings.items()
    )


def _cause_of(separator: Separator) -> Cause:
    return _NAMED[_BY_SEPARATOR[separator.name]]


def _queued(verdict: Verdict, call: Failed, queue: Queue) -> Verdict:
    batch = "one" if queue.at_once == 1 else queue.at_once
    summary = (
        f"{call.link.server} finishes calls {batch} at a time, every {format_duration(round(queue.every, 2))}, so "
        f"those at the back of the queue miss their deadline of {format_duration(call.timeout)}"
    )
    evidence = [f"{counted(queue.turns, 'time')}, calls that were already waiting finished one turn after the last"]
    if call.link.client.ping_answered_at > call.opened_at and not call.link.client.unanswered_ping_at:
        evidence.append("PINGs were answered meanwhile, so the network is not what is slow")
    return SERVER_QUEUE.seen(summary, [*evidence, *verdict.evidence], "likely" if queue.turns > 1 else "possible")
