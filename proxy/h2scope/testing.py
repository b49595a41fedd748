"""The pytest fixture `h2scope_proxy`, and the same for wider scopes. Installing h2scope registers them.

Every pytest run loads this module, so it imports nothing else of h2scope's and uses only what pytest 6.0 has.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from h2scope.api import Proxy, Rule

__all__ = ["ProxyFactory", "h2scope_proxy", "h2scope_proxy_class", "h2scope_proxy_module", "h2scope_proxy_session"]

_REPORTED_EVENTS = 50
# An attribute of the run's config, since pytest 6 has no stash.
_FACTORIES = "_h2scope_factories"


class ProxyFactory:
    """Call it with `Proxy`'s arguments to get a running proxy, which stops when the fixture's scope ends."""

    def __init__(self, stack: ExitStack, is_shared: bool = False) -> None:
        self._stack = stack
        self.proxies: list[Proxy] = []
        self._is_shared = is_shared
        # Of a shared one: the rules that are no longer, or never were, a single test's.
        self._settled: set[Rule] = set()

    def __call__(self, upstream: str, **options: Any) -> Proxy:
        from h2scope.api import Proxy

        proxy = self._stack.enter_context(Proxy(upstream, **options))
        self.proxies.append(proxy)
        if self._is_shared:
            self._settled.update(proxy.rules)
        return proxy

    def _rules(self) -> set[Rule]:
        return {rule for proxy in self.proxies for rule in proxy.rules}

    def _rules_of_the_test(self) -> list[tuple[Proxy, Rule]]:
        return [(proxy, rule) for proxy in self.proxies for rule in proxy.rules if rule not in self._settled]

    def _end_test(self) -> None:
        for proxy, rule in self._rules_of_the_test():
            from h2scope.api import ConfigError

            self._settled.add(rule)
            if rule.is_armed:
                with suppress(ConfigError):  # it expired just now
                    proxy.remove_rule(rule)
        for proxy in self.proxies:
            proxy.clear_events()


def _factories(config: Any) -> list[ProxyFactory]:
    return vars(config).setdefault(_FACTORIES, [])  # type: ignore[no-any-return]


def _provide(request: pytest.FixtureRequest) -> Iterator[ProxyFactory]:
    with ExitStack() as stack:
        factory = ProxyFactory(stack, request.scope != "function")
        _factories(request.config).append(factory)
        stack.callback(_factories(request.config).remove, factory)
        yield factory


@pytest.fixture
def h2scope_proxy(request: pytest.FixtureRequest) -> Iterator[ProxyFactory]:
    """Starts h2scope proxies. The test fails if a rule that is not `optional` never fired."""
    yield from _provide(request)


@pytest.fixture(scope="class")
def h2scope_proxy_class(request: pytest.FixtureRequest) -> Iterator[ProxyFactory]:
    """Starts h2scope proxies for a whole class. A test's own rules and events go when it ends."""
    yield from _provide(request)


@pytest.fixture(scope="module")
def h2scope_proxy_module(request: pytest.FixtureRequest) -> Iterator[ProxyFactory]:
    """Starts h2scope proxies for a whole module. A test's own rules and events go when it ends."""
    yield from _provide(request)


@pytest.fixture(scope="session")
def h2scope_proxy_session(request: pytest.FixtureRequest) -> Iterator[ProxyFactory]:
    """Starts h2scope proxies for the whole run. A test's own rules and events go when it ends."""
    yield from _provide(request)


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
    """A rule that a wider fixture arms is meant for all the tests that use it."""
    factories = _factories(request.config) if fixturedef.scope != "function" else []
    before = {rule for factory in factories for rule in factory._rules()}
    yield
    for factory in factories:
        factory._settled |= factory._rules() - before


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after a test that has not failed. At teardown, a failure would be reported as an error of the fixture."""
    silent = [
        f"the rule {rule.name!r} never fired (it matched {rule.matched} times)"
        + (f": it {rule.note}" if rule.note else "")
        for factory in _factories(item.config)
        for _, rule in factory._rules_of_the_test()
        if not rule.fired and not rule.optional
    ]
    if silent:
        pytest.fail("; ".join(silent) + ". Mark a rule `optional` if that is expected.", pytrace=False)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    for factory in _factories(item.config):
        for proxy in factory.proxies if report.failed else ():
            if account := _account_of(proxy):
                report.sections.append((f"h2scope at {proxy.address}", account))
        # After every fixture of the test has ended, since those can still make calls.
        if report.when == "teardown":
            factory._end_test()


def _account_of(proxy: Proxy) -> str:
    from h2scope.api import describe

    events = [event for event in proxy.events() if event.event != "ready"]
    left_out = len(events) - _REPORTED_EVENTS
    lines = [f"({left_out} earlier events are left out)"] if left_out > 0 else []
    lines += [describe(event).rstrip() for event in events[-_REPORTED_EVENTS:]]
    lines += [f"rule {rule.name}: matched {rule.matched}, fired {rule.fired}" for rule in proxy.rules if rule.is_armed]
    return "\n".join(lines)
