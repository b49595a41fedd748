"""The model's fields as flags and variables."""

from dataclasses import dataclass

import msgspec
from msgspec import inspect

from h2scope.config.fields import type_of, unwrap
from h2scope.config.model import Config
from h2scope.state.limits import Limits
from h2scope.state.units import parse_duration, parse_size

_METAVARS = {parse_duration: "TIME", parse_size: "SIZE"}


@dataclass(frozen=True)
class Option:
    # The config key; a limit's is `limit_NAME` here and `limits: {NAME: ...}` in a file.
    name: str
    help: str
    metavar: str
    default: str | None
    is_switch: bool
    repeatable: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "H2SCOPE_" + self.name.upper()

    @property
    def limit(self) -> str | None:
        return self.name.removeprefix("limit_") if self.name.startswith("limit_") else None


def run_options() -> list[Option]:
    return [*_options_of(Config, ""), *_options_of(Limits, "limit_")]


def _options_of(model: type, prefix: str) -> list[Option]:
    struct = type_of(model)
    assert isinstance(struct, inspect.StructType)
    options = []
    for field in struct.fields:
        kind, extra, _ = unwrap(field.type)
        if "description" not in extra:
            continue
        is_switch, repeatable = isinstance(kind, inspect.BoolType), isinstance(kind, inspect.ListType)
        if isinstance(kind, inspect.LiteralType):
            metavar = "|".join(sorted(map(str, kind.values), reverse=True))
        elif extra.get("path") or repeatable:
            metavar = "FILE"
        elif "parse" in extra:
            metavar = _METAVARS.get(extra["parse"], "ADDR")
        else:
            metavar = "N" if isinstance(kind, inspect.IntType) else "TEXT"
        has_default = field.default not in (None, msgspec.NODEFAULT) and not is_switch
        default = extra.get("show", str)(field.default) if has_default else None
        options.append(Option(prefix + field.name, extra["description"], metavar, default, is_switch, repeatable))
    return options
