"""Which tests start an etcd of the default version, so that `make cases` can run them again on another."""

import inspect
from collections.abc import Iterator
from types import CodeType

import pytest

from tests.support.etcd import Etcd


def uses_etcd(item: pytest.Function) -> bool:
    """Follows the names in a test, its parameters and its fixtures, through whatever else is defined under tests/."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    # A parameter can name a fixture.
    names = [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]
    fixtures = [own.func for name in names for own in item.session._fixturemanager.getfixturedefs(name, item) or ()]
    waiting, seen = [item.function, *fixtures, *parameters], {}
    while waiting:
        thing = waiting.pop()
        if thing is Etcd:
            return True
        if id(thing) not in seen:
            seen[id(thing)] = thing
            waiting += _mentioned_by(thing)
    return False


def _mentioned_by(thing: object) -> list[object]:
    if isinstance(thing, dict):
        return list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing)
    if inspect.isclass(thing) and _is_ours(thing.__module__):
        return [*thing.__bases__, *vars(thing).values()]
    if not inspect.isfunction(thing) or not _is_ours(thing.__module__):
        return []
    function = inspect.unwrap(thing)
    names = set(_names_in(function.__code__))
    found = [function.__globals__.get(name) for name in names]
    modules = [module for module in found if inspect.ismodule(module) and _is_ours(module.__name__)]
    return found + [vars(module).get(name) for module in modules for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("tests.")
