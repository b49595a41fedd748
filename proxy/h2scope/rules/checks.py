"""Rules that are well formed and still cannot work. They are refused on loading, not left to stay silent."""

from collections.abc import Iterator, Mapping
from itertools import chain

from h2scope.rules.faults.base import MESSAGE_MOMENTS, MOMENTS
from h2scope.rules.matching import compile_globs, message_kinds, request_kinds
from h2scope.rules.model import LATER_MOMENTS, Match, RequestMatch, RuleSpec
from h2scope.wire.first_bytes import Speech
from h2scope.wire.shapes import Shape, Shapes

_READABLE = {"h2": ("h2",), "http": ("h2", "http1")}

# The key of the rule that is at fault, and what is wrong.
Problem = tuple[str, str]


def first_problem(rule: RuleSpec, shapes: Shapes, protocols: Mapping[str, Speech]) -> Problem | None:
    return next(
        chain(_check_sequence(rule), _check_moment(rule, protocols), _check_faults(rule), _check_fields(rule, shapes)),
        None,
    )


def _check_sequence(rule: RuleSpec) -> Iterator[Problem]:
    if not rule.do:
        yield "do", "`do` names no fault"
    for index, fault in enumerate(rule.do):
        yield from (("do", f"`{later.name}` {why}") for later in rule.do[index + 1 :] if (why := fault.bars(later)))


def _check_moment(rule: RuleSpec, protocols: Mapping[str, Speech]) -> Iterator[Problem]:
    moment, match = rule.at.name, rule.match
    for fault in rule.do:
        if moment not in fault.moments:
            yield "do", f"`{fault.name}` cannot work at `{moment}`; it works at {', '.join(fault.moments)}"
    if moment == "connect" and match.picks_streams:
        yield "match", "at `connect` there is no call yet, so only `listener`, `client` and `protocol` can match"
    later = ", ".join(("response_message", *LATER_MOMENTS))
    if (match.key or match.fields) and moment not in MESSAGE_MOMENTS:
        yield "match", f"`key` and `fields` read a message, so they need `at: request_message` or one of {later}"
    if match.request is not None and not (match.request.key or match.request.fields):
        yield "match", "`request` needs a `key` or `fields`"
    if match.request is not None and moment not in (*MESSAGE_MOMENTS, *LATER_MOMENTS):
        yield "match", f"`request` reads a call's request, so it needs `at: request_message` or one of {later}"
    if moment == "now" and not match.asks_only_for_header_names:
        problem = "`headers` only sees streams opened after arming, and `now` only those opened before"
        yield "match", f'{problem}; of those it knows only the names, so write the value as "*"'
    if rule.per == "stream" and MOMENTS[moment] == "connection":
        yield "per", f"`per: stream` cannot count at `{moment}`, which happens to a connection"
    if rule.after is not None and rule.after.rule == rule.name:
        yield "after", "a rule cannot wait for itself"
    if rule.for_ == 0:
        yield "for", "with `for: 0` the rule would never be live"
    for protocol in match.protocol:
        if rule.needs != "bytes" and protocols[protocol].speaks not in _READABLE[rule.needs]:
            wanted = "HTTP/2" if rule.needs == "h2" else "HTTP"
            problem = f"at `{moment}` this rule must read {wanted}, which `protocol: {protocol}` is not"
            yield "match", f"{problem}; use connection faults with `at: connect` or `now`"


def _check_faults(rule: RuleSpec) -> Iterator[Problem]:
    may_promise = rule.at.name in ("request", "connect") or rule.may_have_run
    for fault in rule.do:
        if not may_promise and (promise := fault.promise()):
            problem = f"{promise} promises that the call never ran, but at `{rule.at.name}` it has reached the upstream"
            yield "do", f"{problem} and could be applied twice; use `at: request`, or say `may_have_run: true`"
        yield from (("do", problem) for problem in fault.problems())


def _check_fields(rule: RuleSpec, shapes: Shapes) -> Iterator[Problem]:
    wanted = compile_globs(rule.match.method or ["*"])
    for fault in rule.do:
        if fault.method and not wanted.match(fault.method):
            yield "match", f"`{fault.name}` works only on {fault.method}"
    if rule.reads_messages:
        yield from _check_reading(rule, rule.match, message_kinds(rule, shapes), rule.at.name, rule.writes)
    if rule.match.request is not None:
        yield from _check_reading(rule, rule.match.request, request_kinds(shapes), "request", {})


def _check_reading(
    rule: RuleSpec, match: Match | RequestMatch, kinds: dict[str, Shape], what: str, writes: dict[str, str]
) -> Iterator[Problem]:
    wanted = compile_globs(rule.match.method or ["*"])
    problems = [_field_problem(shape, match, what, writes) for method, shape in kinds.items() if wanted.match(method)]
    if not problems:
        example = f", such as {next(iter(kinds))}" if kinds else ""
        yield "match", f"`key`, `fields` and `set` need a `method` whose messages are known{example}"
    if all(problems):
        yield from filter(None, problems)


def _field_problem(shape: Shape, match: Match | RequestMatch, what: str, writes: dict[str, str]) -> Problem | None:
    if match.key and not shape.has_keys():
        return "match", f"this method's {what.replace('_', ' ')} names no key"
    for place, values in (("match", match.fields), ("do", writes)):
        for path, text in values.items():
            try:
                shape.parse_value(path, text)
            except ValueError as error:
                return place, str(error)
    return None
