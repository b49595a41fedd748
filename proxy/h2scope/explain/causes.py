"""Ties together the findings that proxies on two sides of a hop made of the same trouble."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter

from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.explain.blame import Blame
from h2scope.explain.calls import SeenCall
from h2scope.explain.digest import Digest, SeenFinding
from h2scope.explain.paths import Hop
from h2scope.explain.witnesses import Vantage

# A proxy judges an ending at once, so the finding that it led to bears its time. A GOAWAY's close comes just after.
_SAME_INSTANT = 0.001
_SAME_CLOSE = 0.1
_SAME_MOMENT = 1.0
# With one of these behind it, a hop that gives up on a call is not the first cause.
_SERVER_TROUBLES = [kind.name for kind in SERVER_TROUBLE]
_end = attrgetter("end")


def link_hop_fault(digest: Digest, fault: SeenFinding, hop: Hop, blames: list[Blame]) -> None:
    """It becomes the cause of what each proxy had made of the same calls from its own side alone."""
    if trouble := _server_trouble(digest, hop, fault.first, fault.last):
        _link(fault, trouble)
    in_front = _made_of(digest, hop.front, (blame.front for blame in blames))
    for seen in in_front + _made_of(digest, hop.back, (blame.back for blame in blames)):
        cause = digest.findings.get(seen.finding.caused_by or "")
        # A mere suspicion leads no incident; and one defect can end calls in several ways.
        if fault.finding.confidence == "possible" or (cause and cause.finding.kind == "hop-fault"):
            _link(fault, seen)
        else:
            _link(seen, fault)


def link_across(digest: Digest, hop: Hop, blames: list[Blame]) -> None:
    """What came from behind the hop is the cause of what the front made of it."""
    passed_on = {blame.front: blame for blame in blames if blame.hop is hop and blame.maker == "back" and blame.front}
    by_end = sorted(passed_on, key=_end)
    for seen in _made_of(digest, hop.front, by_end):
        own = [passed_on[call] for call in _sources(seen, by_end)]
        behind = _made_of(digest, hop.back, (blame.back for blame in own))
        if cause := next(iter(behind), None) or _server_trouble(digest, hop, seen.first, seen.last):
            _link(seen, cause)
        if all(blame.back and digest.calls.outcomes[blame.back.outcome].rule for blame in own):
            seen.finding.injected = True
    # Both sides can see one consequence, such as a lost lease, where only the front saw its cause.
    explained = [seen for seen in _at(digest, hop.front) if seen.finding.caused_by in digest.findings]
    for echo in _at(digest, hop.back):
        for seen in explained:
            if seen.finding.kind == echo.finding.kind and abs(echo.first - hop.offset - seen.first) <= _SAME_MOMENT:
                cause = digest.findings[seen.finding.caused_by or ""]
                if cause.vantage is hop.front:
                    _link(echo, cause)


def _link(consequence: SeenFinding, cause: SeenFinding) -> None:
    if consequence.finding.caused_by is None and consequence is not cause:
        consequence.finding.caused_by = cause.finding.id
        consequence.finding.injected |= cause.finding.injected


def _at(digest: Digest, vantage: Vantage) -> list[SeenFinding]:
    return [seen for seen in digest.findings.values() if seen.vantage is vantage and seen.finding.kind != "hop-fault"]


def _made_of(digest: Digest, vantage: Vantage, calls: Iterable[SeenCall | None]) -> list[SeenFinding]:
    by_end = sorted((call for call in calls if call), key=_end)
    return [seen for seen in _at(digest, vantage) if _sources(seen, by_end)]


def _sources(seen: SeenFinding, by_end: list[SeenCall]) -> set[SeenCall]:
    """The calls that ended just when, and on the connection where, this finding was made."""
    found: set[SeenCall] = set()
    for at, conn in seen.moments:
        slack = _SAME_INSTANT if conn is None else _SAME_CLOSE
        near = by_end[bisect_left(by_end, at - slack, key=_end) : bisect_left(by_end, at + slack, key=_end)]
        found.update(call for call in near if conn in (None, call.conn))
    return found


def _server_trouble(digest: Digest, hop: Hop, start: float, end: float) -> SeenFinding | None:
    """One that the back had between these times of the front's."""
    for seen in _at(digest, hop.back):
        lasted = seen.finding.state == "open" or seen.last - hop.offset >= start
        if seen.finding.kind in _SERVER_TROUBLES and lasted and seen.first - hop.offset <= end + _SAME_MOMENT:
            return seen
    return None
