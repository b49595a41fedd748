"""Rules that load, and will most likely never fire. They are armed all the same, with a warning.

Each doubt completes a sentence that begins with the rule's name.
"""

import fnmatch
import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice

from h2scope.rules.faults.base import MESSAGE_MOMENTS, TIMED_MOMENTS
from h2scope.rules.matching import compile_globs
from h2scope.rules.model import Match, RuleSpec
from h2scope.state.units import format_duration
from h2scope.wire.shapes import Shape, Shapes

_WILDCARD = re.compile(r"[*?\[]")
_BARE_METHOD = re.compile(r"/[A-Z][^/]*")
# The moments that come only once to what the counters are kept for.
_ONCE = {"stream": ("request", "response", "trailers", "age", "now"), "connection": ("connect", "connection_age")}
_OF_THE_RESPONSE = ("response", "response_message", "trailers")
_NEEDS = ("bytes", "http", "h2")
# Of doubts, and of the rules and globs that are compared. Traffic waits while a running proxy looks for them.
_MOST = 20


def find_doubts(
    rules: Sequence[RuleSpec], new: Collection[str], shapes: Shapes, methods: Collection[str], lifetime: float
) -> list[tuple[str, str]]:
    """Names of `new` rules, each with a doubt. `rules` are all that are armed, in order."""
    takers = list(islice(((place, rule) for place, rule in enumerate(rules) if _always_fires(rule)), _MOST))
    dry_runs = {rule.name for rule in rules if rule.dry_run}

    def doubts_of(place: int, rule: RuleSpec) -> Iterator[str | None]:
        yield from (_unknown_method(glob, methods) for glob in rule.match.method[:_MOST])
        yield from _keys_on_request(rule, shapes)
        yield from _never_counted(rule)
        yield _shadowed(rule, place, takers)
        yield outlives(rule, lifetime)
        if rule.after and rule.after.rule in dry_runs:
            yield f"never fires: it waits for {rule.after.rule!r}, and a dry run starts no other rule"

    placed = ((place, rule) for place, rule in enumerate(rules) if rule.name in new)
    return list(
        islice(((rule.name, doubt) for place, rule in placed for doubt in doubts_of(place, rule) if doubt), _MOST)
    )


def outlives(rule: RuleSpec, lifetime: float) -> str | None:
    if rule.after is None or rule.for_ is not None or rule.after.seconds < lifetime:
        return None
    wait, most = format_duration(rule.after.seconds), format_duration(lifetime)
    return (
        f"never fires if it is added through the API: it waits {wait}, and expires there after {most}; give it a `for`"
    )


def _unknown_method(glob: str, methods: Collection[str]) -> str | None:
    """Any service may be behind the proxy, so this doubts only what is no gRPC method, or is nearly a known one."""
    pattern = compile_globs([glob])
    if any(pattern.match(method) for method in methods):
        return None
    is_literal = not _WILDCARD.search(glob)
    endings = [method for method in methods if method.lower().endswith((glob.lower(), "." + glob[1:].lower()))]
    if is_literal and _BARE_METHOD.fullmatch(glob):
        example = endings[0] if endings else f"/package.Service{glob}"
        return f"cannot match a gRPC call with the method {glob[1:]!r}; write it in full, as {example}, or as '*{glob}'"
    packages = tuple({method.partition(".")[0] + "." for method in methods})
    if not (endings or glob.lower().startswith(packages)):
        return None
    service = [method for method in methods if method.rpartition("/")[0] == glob.rpartition("/")[0]]
    if service and not endings:
        hint = f"that service has {', '.join(method.rpartition('/')[2] for method in service)}"
    else:
        hint = f"did you mean {(endings or get_close_matches(glob, methods, 1, 0))[0]}?"
    return f"matches no known method with {glob!r}; {hint}"


def _keys_on_request(rule: RuleSpec, shapes: Shapes) -> Iterator[str]:
    if not rule.match.key or rule.at.name != "response_message":
        return
    wanted = compile_globs(rule.match.method or ["*"])
    switches = [
        _switch_for_keys(*both) for method, both in shapes.items() if wanted.match(method) and both[1].has_keys()
    ]
    if switches and all(switches):
        yield (
            f"reads `key` in a response that names a key only if the request sets `{switches[0]}`; "
            "to match the request's key, write `request: {key: ...}` under `match`"
        )


def _switch_for_keys(request: Shape, response: Shape) -> str | None:
    """The request's flag without which the response has no key, as `prev_kv` is for `prev_kvs`."""
    flags = [name for name, field in request.fields.items() if field.kind == "bool"]
    holders = [name for name, field in response.fields.items() if Shape(only=field).has_keys()]
    return next((flag for flag in flags if all(holder.startswith(flag) for holder in holders)), None)


def _never_counted(rule: RuleSpec) -> Iterator[str]:
    if rule.probability == 0:
        yield "never fires: its `probability` is 0"
    if rule.at.name in _ONCE.get(rule.per, ()) and (rule.skip or rule.every > 1):
        yield f"never fires: it lets the first match on each {rule.per} pass, and `{rule.at.name}` comes only once"


def _shadowed(rule: RuleSpec, place: int, takers: list[tuple[int, RuleSpec]]) -> str | None:
    for their_place, other in takers:
        same_moment = other.at == rule.at and rule.at.name not in ("now", *TIMED_MOMENTS)
        if their_place < place and same_moment and _covers(other, rule):
            return (
                f"never fires while {other.name!r} is armed: that rule comes first and takes every match, and only one "
                "rule fires at a moment; put both faults in one `do`, or put this rule first"
            )
        ends_at_request = other.at.name == "request" and other.do[0].ends
        if ends_at_request and rule.at.name in (*_OF_THE_RESPONSE, *MESSAGE_MOMENTS) and _covers(other, rule):
            return f"never fires on a new call while {other.name!r} is armed: that rule ends the call at its request"
    return None


def _always_fires(rule: RuleSpec) -> bool:
    is_limited = rule.after or rule.for_ or rule.times or rule.skip or rule.every > 1 or rule.probability < 1
    may_not_suit = any(fault.method or fault.writes() for fault in rule.do)
    return not (is_limited or rule.dry_run or may_not_suit)


def _covers(wide: RuleSpec, narrow: RuleSpec) -> bool:
    """Whether all that `narrow` matches is sure to match `wide`."""
    if _NEEDS.index(wide.needs) > _NEEDS.index(narrow.needs) and not narrow.match.method:
        return False
    for key in Match.__struct_fields__:
        theirs, ours = getattr(wide.match, key), getattr(narrow.match, key)
        if not theirs or theirs == ours:
            continue
        if key not in ("method", "path", "listener") or not ours or len(ours) * len(theirs) > _MOST * _MOST:
            return False
        if not all(_includes(theirs, glob) for glob in ours):
            return False
    return True


def _includes(globs: list[str], glob: str) -> bool:
    """A `*` in `glob` can be matched as text, since only a `*` of the others matches it."""
    plain = [other for other in globs if not set(other) & set("?[")]
    return glob in globs or ("[" not in glob and any(fnmatch.fnmatchcase(glob, other) for other in plain))
