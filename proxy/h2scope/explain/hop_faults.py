"""The `hop-fault` findings, from the calls that were blamed on a hop."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from h2scope import events
from h2scope.builtin import CATALOGUE
from h2scope.diagnosis.cause import rival
from h2scope.diagnosis.hops import HOP_FAULT
from h2scope.diagnosis.occurrences import Occurred, extended
from h2scope.diagnosis.store import finding_of
from h2scope.explain.blame import SURENESS, Blame
from h2scope.explain.calls import REQUEST_ID, CallTable, SeenCall
from h2scope.explain.digest import Digest, FailureGroup
from h2scope.explain.findings import SeenFinding
from h2scope.explain.naming import named
from h2scope.explain.paths import Hop
from h2scope.explain.wording import counted, span
from h2scope.state.timers import timer_in
from h2scope.wire.codes import UNKNOWN_METHOD

# By the call in front: it can have been judged from both sides.
_Case = dict[SeenCall, Blame]
# The hop, whether the calls are missing behind it, and how they ended.
_Key = tuple[Hop, bool, str]


def add_hop_faults(digest: Digest, blames: dict[FailureGroup, list[Blame]]) -> Callable[[Blame], SeenFinding | None]:
    """Returns what gives the finding that a blame belongs to, if any."""
    cases: dict[_Key, _Case] = defaultdict(dict)
    unchecked: dict[Hop, int] = defaultdict(int)
    for group, judged in blames.items():
        for blame in judged:
            if blame.front and (key := _key(digest.calls, blame)):
                cases[key][blame.front] = blame
        if hop := next((blame.hop for blame in judged if blame.maker == "hop"), None):
            unchecked[hop] += group.calls.count - len(judged)
    faults: dict[_Key | None, SeenFinding] = {}
    for (hop, unseen, ending), case in sorted(cases.items(), key=lambda item: min(call.end for call in item[1])):
        if unseen and (hop, False, ending) in cases:
            continue
        unpaired = 0 if unseen else len(cases.get((hop, True, ending), ()))
        fault = faults[hop, unseen, ending] = _finding(digest, case, unpaired, unchecked[hop])
        digest.findings[fault.finding.id] = fault
    return lambda blame: faults.get(_key(digest.calls, blame))


def log_calls_advice(hop: Hop) -> str:
    is_sniffed = hop.front.witness.is_sniffed or hop.back.witness.is_sniffed
    who = "h2scope" if is_sniffed else "both proxies"
    return f"Run {who} with --log-calls and repeat the failure: that would settle it."


def _key(table: CallTable, blame: Blame) -> _Key | None:
    front = blame.front
    if front is None or blame.maker != "hop" or (front.ok and blame.deed == "made"):
        return None
    return (
        blame.hop,
        blame.deed == "unseen",
        "" if blame.deed == "withheld" else table.outcomes[front.outcome].words("noun"),
    )


def _finding(digest: Digest, case: _Case, unpaired: int, unchecked: int) -> SeenFinding:
    front, best = max(case.items(), key=lambda item: (SURENESS.index(item[1].confidence), -item[0].end))
    hop = best.hop
    methods = sorted({digest.calls.method_of(call) for call in case})
    evidence = list(_evidence(digest.calls, case, methods, front, best))
    if unpaired:
        evidence.append(f"{counted(unpaired, 'more call')} ended alike in front, with no match behind")
    if unchecked:
        evidence.append(
            f"this is an even sample; {counted(unchecked, 'more failure')} of the same kinds went unchecked"
        )
    if best.doubt:
        evidence.append(f"not certain: {best.doubt}")
    verdict = HOP_FAULT.seen(
        _summary(digest.calls, len(case), methods, front, best),
        evidence,
        best.confidence,
        severity="warning" if best.confidence == "possible" else None,
        count=len(case),
        listener=hop.front.listener,
        conn=front.conn,
        stream=front.stream,
        products={CATALOGUE.product_of(hop.server or "", {})} - {""},
        candidates=list(_candidates(best)) if best.confidence == "possible" else (),
        verbatim=True,
    )
    first, last = min(call.end for call in case), max(call.end for call in case)
    checksum = zlib.crc32(ascii((verdict.summary, first)).encode())
    finding = finding_of(verdict, CATALOGUE.rows, f"hop-fault-{checksum:08x}")
    finding.v = events.FORMAT_VERSION
    if best.log_calls_would_help:
        finding.advice += " " + log_calls_advice(hop)
    finding.last_seen = events.timestamp(last)
    occurred = extended([], sorted(Occurred(call.end, call.conn, call.stream) for call in case))
    return SeenFinding(finding, hop.front.witness, first, last, occurred=occurred)


def _candidates(blame: Blame) -> Iterator[events.Candidate]:
    hop = blame.hop
    front, back = hop.front.label, hop.back.label
    yield rival(HOP_FAULT, "the hop did it", "look for these calls in the hop's own log")
    if hop.doubt:
        yield rival(
            "unrelated-proxies",
            f"the calls at {front} and {back} only look alike, and the two are not on one path",
            f"check that {hop.front.upstream or 'the hop'} passes calls on to {hop.back.listen or back}"
            + (", and compare the two machines' clocks" if hop.rests_on_a_wrong_clock else ""),
        )
    if blame.back is None:
        yield rival(
            "another-server",
            f"the failure came from a server behind the hop, and is not in the log of {back}",
            "give `explain` a whole log, written with --log-calls, from every server behind the hop",
        )
    else:
        yield rival(
            "another-call",
            f"the call at {back} is a different one, and the real one was ended behind the hop",
            "repeat the failure a few times with little other traffic, and with --log-calls on both proxies",
        )


def _summary(table: CallTable, count: int, methods: list[str], front: SeenCall, blame: Blame) -> str:
    calls = counted(count, "call") + (f" to {methods[0]}" if len(methods) == 1 else "")
    hop, ending = blame.hop, table.outcomes[front.outcome]
    who = f"The {hop.name}" + (f" ({hop.server})" if hop.server else "")
    may = "may have " * (blame.confidence == "possible")
    if blame.back is None and ending.by == "client":
        return f"{who} {may}left the client waiting on {calls}, which did not come out at {hop.back.label}."
    if blame.back is None:
        return f"{who} {may}ended {calls} itself, with {ending}; {hop.back.label} logged no such call."
    behind = table.outcomes[blame.back.outcome]
    if blame.deed == "withheld":
        return f"{who} {may}left the client waiting on {calls} that had ended behind it with {behind}."
    if blame.deed == "changed":
        return f"{who} {may}changed the ending of {calls}: the server sent {behind}, and the client got {ending}."
    return f"{who} {may}ended {calls} with {ending}; the server behind it {'seems not to have' if may else 'did not'}."


def _evidence(table: CallTable, case: _Case, methods: list[str], front: SeenCall, blame: Blame) -> Iterator[str]:
    hop, back = blame.hop, blame.back
    yield f"in front, {hop.front.label} saw {_a_call(table, front)} {_story(table, front)}"
    if back is not None:
        yield f"behind, {hop.back.label} saw the same call {_story(table, back)}"
        if match := blame.match:
            name = "x-request-id" if match.kind == REQUEST_ID else "trace id"
            tries = f", and the hop had made {counted(len(match.retried), 'earlier attempt')}" * bool(match.retried)
            yield f"the two are paired by their {name}{tries}"
    if back is not None and not (table.is_late(front) or table.is_late(back)):
        yield (
            f"bytes sent and answered: {front.request_bytes:,} and {front.response_bytes:,} in front, "
            f"{back.request_bytes:,} and {back.response_bytes:,} behind"
        )
        if not table.outcomes[back.outcome].answered and back.duration >= 0.5:
            yield f"the server had not begun to answer after {span(back.duration)}, so the hop may have timed out"
    may_be_its_timer = table.outcomes[front.outcome].by != "client" and not any(map(table.is_late, case))
    for what, values in (("into a silence", [c.silence for c in case]), ("into the call", [c.duration for c in case])):
        if may_be_its_timer and (timer := timer_in(what, values)):
            yield f"it happened each time about {span(timer.seconds)} {what}, as a timer would do"
            break
    if len(methods) > 1:
        yield "methods: " + ", ".join(methods[:6]) + (", …" if len(methods) > 6 else "")
    if abs(hop.offset) >= 0.1:
        yield f"allowing for the clock of {hop.back.label} being {clock_gap(hop)}"


def clock_gap(hop: Hop) -> str:
    return f"about {span(hop.offset)} {'ahead' if hop.offset > 0 else 'behind'}"


def _a_call(table: CallTable, call: SeenCall) -> str:
    return "a call to " * (table.methods[call.method] == UNKNOWN_METHOD) + table.method_of(call)


def _story(table: CallTable, call: SeenCall) -> str:
    outcome, where = table.outcomes[call.outcome], f"({named(table, call)})"
    age = "an unknown time" if outcome.joined_late else span(call.duration)
    if outcome.how == "unseen":
        return f"{where} still open after {age}"
    return f"{where} end after {age} with {outcome} from its {outcome.by}"
