"""Reads rule files, and finds the built-in scenarios by name."""

import re
from pathlib import Path

import msgspec

from h2scope.builtin import CATALOGUE
from h2scope.config.convert import convert, mapping, unknown_key
from h2scope.config.document import Node, parse_document, read_file
from h2scope.config.errors import ConfigError, did_you_mean
from h2scope.rules import model
from h2scope.rules.checks import first_problem
from h2scope.rules.faults.base import FAULTS, MOMENTS, TIMED_MOMENTS, BaseFault
from h2scope.rules.faults.messages import Set
from h2scope.state.units import Duration

_PACKAGE = Path(__file__).parent.parent
# A build copies rules/ into the package. An editable install reads them where they are.
SCENARIOS = _PACKAGE / "scenarios" if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent.parent / "rules"
_NAME = re.compile(r"[^\s/][^/]{0,99}")


def scenario_names() -> list[str]:
    return sorted(path.stem for path in SCENARIOS.glob("*.yaml"))


def scenario_summaries() -> dict[str, str]:
    """By name, the comment that each begins with."""
    return {name: _scenario(name).read_text().partition("\n")[0].lstrip("# ") for name in scenario_names()}


def load_scenario(name: str) -> model.RuleFile:
    """Never a file of that name, so the name may come from the network."""
    if name not in scenario_names():
        raise ConfigError(f"there is no scenario named {name[:80]!r}; {did_you_mean(name[:80], scenario_names())}")
    return parse_rules(read_file(_scenario(name)), name)


def _scenario(name: str) -> Path:
    return SCENARIOS / f"{name}.yaml"


def locate_rules(name: str | Path) -> Path:
    """A file, or else the built-in scenario of that name."""
    path = Path(name)
    try:
        if path.exists() or path.parent != Path():
            return path
    except (OSError, ValueError):
        return path
    bare = path.name.removesuffix(".yaml")
    if bare not in scenario_names():
        raise ConfigError(
            f"there is no rule file or scenario named {str(name)!r}; {did_you_mean(bare, scenario_names())}"
        )
    return _scenario(bare)


def load_rules(name: str | Path) -> model.RuleFile:
    return parse_rules(read_file(locate_rules(name)), str(name))


def rules_as_json(name: str | Path) -> bytes:
    """For the admin API. It is checked here, so that errors name its lines and default names its file."""
    content = read_file(locate_rules(name))
    rules = parse_rules(content, str(name)).rules
    document = parse_document(content, str(name)).plain() or {}
    written = document.get("rules") or []
    written = written if isinstance(written, list) else [written]
    document["rules"] = [entry | {"name": rule.name} for entry, rule in zip(written, rules, strict=True)]
    return msgspec.json.encode(document)


def parse_rules(content: bytes, source: str) -> model.RuleFile:
    root = parse_document(content, source)
    if root.value is None:
        return model.RuleFile(rules=[])
    if isinstance(root.value, list):
        raise root.error("a rule file begins with `rules:`, and its list of rules comes under that")
    rule_file = convert(root, model.RuleFile, "the rule file", {model.RuleSpec: _rule})
    listed = root.value["rules"]
    nodes = listed.value if isinstance(listed.value, list) else [listed]
    rules: dict[str, model.RuleSpec] = {}
    for number, (rule, node) in enumerate(zip(rule_file.rules, nodes, strict=False), 1):
        rule = msgspec.structs.replace(rule, name=rule.name or _default_name(rule, source, number))
        if rule.name in rules:
            raise node.error(f"the rule name {rule.name!r} is used twice")
        if problem := first_problem(rule, CATALOGUE.shapes, CATALOGUE.protocols):
            raise ConfigError(f"{node.key_places.get(problem[0], node.where)}: rule {rule.name!r}: {problem[1]}")
        rules[rule.name] = rule
    return msgspec.structs.replace(rule_file, rules=list(rules.values()))


def _default_name(rule: model.RuleSpec, source: str, number: int) -> str:
    return f"{Path(source).stem or 'rule'}-{rule.do[0].name if rule.do else 'rule'}-{number}"


def _rule(node: Node, _: str) -> model.RuleSpec:
    hooks = {model.Moment: _moment, model.After: _after, BaseFault: _fault}
    rule = convert(node, model.RuleSpec, "a rule", hooks)
    if rule.name and not (_NAME.fullmatch(rule.name) and rule.name.isprintable()):
        raise node.value["name"].error("a rule's name is at most 100 printable characters, with no slash")
    # An emptied list must not come to mean "everything".
    for key, child in mapping(node.value["match"], "match").items() if "match" in node.value else ():
        if child.value in (None, [], {}):
            raise child.error(f"`{key}` is empty; leave it out to match everything")
    match = rule.match
    if rule.at.name in model.LATER_MOMENTS and (match.key or match.fields) and match.request is None:
        # These moments have no message of their own, so it is the request that is meant.
        request = model.RequestMatch(key=match.key, fields=match.fields)
        return msgspec.structs.replace(rule, match=msgspec.structs.replace(match, key=[], fields={}, request=request))
    return rule


def _only_key(node: Node, name: str, hint: str) -> tuple[str, Node]:
    if isinstance(node.value, str):
        return node.value.strip(), Node(None, node.where)
    entries = mapping(node, name)
    if len(entries) != 1:
        raise node.error(hint)
    return next(iter(entries.items()))


def _moment(node: Node, name: str) -> model.Moment:
    written, argument = _only_key(node, name, "`at` takes one moment, such as `request` or `{age: 30s}`")
    moment = written.lower()
    if moment not in MOMENTS:
        raise node.error(f"{written!r} is not a moment; {did_you_mean(written, MOMENTS)}")
    if (moment in TIMED_MOMENTS) != (argument.value is not None):
        form = f"{{{moment}: 30s}}" if moment in TIMED_MOMENTS else moment
        raise node.error(f"write this moment as `at: {form}`")
    seconds = convert(argument, Duration, moment) if moment in TIMED_MOMENTS else 0.0
    if moment.endswith("idle") and seconds == 0:
        raise node.error(f"`{moment}` must be more than 0s")
    return model.Moment(name=moment, seconds=seconds)


def _after(node: Node, name: str) -> model.After:
    if isinstance(node.value, str):
        return model.After(seconds=convert(node, Duration, name))
    entries = mapping(node, name)
    for key in entries:
        if key not in ("rule", "delay", "traffic"):
            raise unknown_key(node, key, "after", ["rule", "delay", "traffic"])
    if set(entries) == {"traffic"}:
        return model.After(seconds=convert(entries["traffic"], Duration, "traffic"), traffic=True)
    if "rule" not in entries or "traffic" in entries:
        raise node.error("`after` takes a duration, `{rule: NAME}`, `{rule: NAME, delay: 2s}` or `{traffic: 2s}`")
    seconds = convert(entries["delay"], Duration, "delay") if "delay" in entries else 0.0
    return model.After(seconds=seconds, rule=convert(entries["rule"], str, "rule"))


def _fault(node: Node, name: str) -> BaseFault:
    hint = "each entry of `do` is one fault; for several, write a list, and indent a fault's arguments under it"
    written, arguments = _only_key(node, name, hint)
    fault = FAULTS.get(written.lower().replace("-", "_"))
    if fault is None:
        where = node.key_places.get(written, node.where)
        raise ConfigError(f"{where}: {written!r} is not a fault; {did_you_mean(written, FAULTS)}")
    if isinstance(arguments.value, str) and fault.main_argument:
        arguments = Node({fault.main_argument: arguments}, arguments.where)
    elif isinstance(arguments.value, str | list):
        raise arguments.error(f"`{fault.name}` {_how_to_write(fault)}")
    if fault is Set:
        return Set(values=_field_values(arguments, ""))
    return convert(arguments, fault, f"`{fault.name}`")


def _how_to_write(fault: type[BaseFault]) -> str:
    if fault is Set:
        return "takes fields with values, as in `set: {TTL: 5}`"
    names = [field.encode_name for field in msgspec.structs.fields(fault)]
    if not names:
        return f"takes no arguments; write `do: {fault.name}`"
    return f"takes keys with values, as in `{fault.name}: {{{names[0]}: ...}}`; its keys are {', '.join(names)}"


def _field_values(node: Node, prefix: str) -> dict[str, str]:
    """`header: {raft_term: 9}` is the same as `header.raft_term: 9`."""
    values: dict[str, str] = {}
    for key, child in mapping(node, "set").items():
        if isinstance(child.value, dict):
            found = _field_values(child, f"{prefix}{key}.")
        else:
            found = {prefix + key: convert(child, str, key)}
        if repeated := found.keys() & values.keys():
            raise child.error(f"the field {repeated.pop()!r} is repeated")
        values |= found
    return values
