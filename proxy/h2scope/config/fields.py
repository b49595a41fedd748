"""Looking into the models' annotations."""

from functools import cache
from typing import Any

from msgspec import inspect


@cache
def type_of(model: Any) -> inspect.Type:
    return inspect.type_info(model)


def unwrap(kind: inspect.Type) -> tuple[inspect.Type, dict[str, Any], bool]:
    """The bare type, what its annotations add, and whether it may be null."""
    extra: dict[str, Any] = {}
    nullable = False
    while isinstance(kind, inspect.Metadata | inspect.UnionType):
        if isinstance(kind, inspect.Metadata):
            extra |= {**(kind.extra or {}), **(kind.extra_json_schema or {})}
            kind = kind.type
        else:
            nullable = kind.includes_none
            kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    if "protocol" in extra:
        from h2scope.builtin import CATALOGUE  # slow to import, and `--help` comes through here

        kind = inspect.LiteralType(tuple(sorted(CATALOGUE.protocols)))
    return kind, extra, nullable
