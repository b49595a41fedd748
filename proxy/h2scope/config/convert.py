"""From a document's tree to a typed model, with errors that name the line."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec import inspect

from h2scope.config.document import Node
from h2scope.config.errors import ConfigError, did_you_mean
from h2scope.config.fields import type_of, unwrap

T = TypeVar("T")
# For a type with a written form of its own: (node, the key it stands under) -> value.
Hooks = Mapping[Any, Callable[[Node, str], Any]]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def convert(node: Node, model: type[T], name: str, hooks: Hooks | None = None) -> T:
    return cast("T", _value(node, type_of(cast("Any", model)), name, hooks or {}))


def _value(node: Node, kind: inspect.Type, name: str, hooks: Hooks) -> Any:
    kind, extra, nullable = unwrap(kind)
    # A forgotten value must not mean "no limit", or "do not verify".
    if node.value is None and nullable and not node.blank:
        return None
    if isinstance(kind, inspect.StructType):
        return hooks[kind.cls](node, name) if kind.cls in hooks else _struct(node, kind, name, hooks)
    if isinstance(kind, inspect.ListType):
        items = node.value if isinstance(node.value, list) else [] if node.value is None else [node]
        return [_value(item, kind.item_type, name, hooks) for item in items]
    if isinstance(kind, inspect.DictType):
        return {key: _value(item, kind.value_type, key, hooks) for key, item in mapping(node, name).items()}
    if not isinstance(node.value, str):
        shape = "empty" if node.value is None else "a list" if isinstance(node.value, list) else "a mapping"
        raise node.error(f"`{name}` takes one value, and this is {shape}")
    try:
        value = extra["parse"](node.value) if "parse" in extra else _scalar(node.value, kind)
        _check_range(value, kind, extra.get("show", str))
    except ValueError as error:
        raise node.error(str(error) if node.where.startswith(("--", "H2SCOPE_")) else f"`{name}`: {error}") from None
    if extra.get("path") and node.folder is not None and _is_near(node.folder, value, name):
        return str(node.folder / value)
    return value


def mapping(node: Node, name: str) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        raise node.error(f"`{name}` takes keys with values, not {'a list' if isinstance(node.value, list) else 'text'}")
    return node.value or {}


def unknown_key(node: Node, key: str, name: str, choices: list[str]) -> ConfigError:
    hint = did_you_mean(key, choices) if choices else "it takes none"
    return ConfigError(f"{node.key_places.get(key, node.where)}: unknown key {key!r} in {name}; {hint}")


def _struct(node: Node, kind: inspect.StructType, name: str, hooks: Hooks) -> Any:
    fields = {field.encode_name: field for field in kind.fields}
    refused = getattr(kind.cls, "refused", {})
    values = {}
    for written, child in mapping(node, name).items():
        # A config key may be spelt like its flag, and a SETTINGS name like the RFC's.
        key = written.replace("-", "_")
        key = key.lower() if refused else key
        if key in refused:
            raise child.error(f"`{key}`: {refused[key]}")
        if key not in fields:
            raise unknown_key(node, written, name, list(fields))
        if fields[key].name in values:
            raise child.error(f"the key {key!r} is repeated")
        values[fields[key].name] = _value(child, fields[key].type, key, hooks)
    for key, field in fields.items():
        if field.required and field.name not in values:
            raise node.error(f"{name} needs `{key}`")
    return kind.cls(**values)


def _scalar(text: str, kind: inspect.Type) -> Any:
    word = text.strip().lower()
    if isinstance(kind, inspect.BoolType):
        if word not in _BOOLEANS:
            raise ValueError(f"{text!r} is not true or false")
        return _BOOLEANS[word]
    if isinstance(kind, inspect.IntType):
        if not re.fullmatch(r"[-+]?[0-9](_?[0-9]){0,20}(\.0)?", word):
            raise ValueError(f"{text!r} is not a whole number")
        return int(word.removesuffix(".0"))
    if isinstance(kind, inspect.LiteralType):
        choices = {str(value): value for value in kind.values}
        # A YAML 1.1 tool that rewrites the file turns `off` into `false`.
        word = "off" if word == "false" and "off" in choices else word.removesuffix(".0")
        if word in choices:
            return choices[word]
        if kind.values == (1,):
            raise ValueError(f"this h2scope reads version 1, not {text!r}")
        raise ValueError(f"{text!r} is not allowed here; {did_you_mean(text, choices)}")
    return text


def _check_range(value: Any, kind: inspect.Type, show: Callable[[Any], str]) -> None:
    if not isinstance(kind, inspect.IntType | inspect.FloatType):
        return
    if kind.ge is not None and value < kind.ge:
        raise ValueError(f"it must be at least {show(kind.ge)}")
    if kind.gt is not None and value <= kind.gt:
        raise ValueError(f"it must be more than {show(kind.gt)}")
    if kind.le is not None and value > kind.le:
        raise ValueError(f"it must be at most {show(kind.le)}")


def _is_near(folder: Path, value: str, name: str) -> bool:
    """A bare word under `rules` is a built-in scenario, unless there is such a file."""
    return bool(value) and "\0" not in value and (name != "rules" or "/" in value or (folder / value).exists())
