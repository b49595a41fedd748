"""A proxy for synchronous Python, such as a test suite. It runs in a thread of its own.

with Proxy("127.0.0.1:2379") as proxy:
    proxy.add_rule(match={"method": "/etcdserverpb.KV/Range"}, times=1, do={"rst_stream": {"code": "CANCEL"}})
    ...  # point a client at proxy.address
    reset = proxy.wait_for(RstStream, code="CANCEL")
"""

import asyncio
import json
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice
from os import PathLike, fspath
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar, overload

import trio

from h2scope.app.app import App
from h2scope.config.errors import ConfigError, did_you_mean
from h2scope.config.load import load_config
from h2scope.config.options import run_options
from h2scope.config.rules import load_rules, parse_rules
from h2scope.events import EVENT_TYPES, Event, Finding
from h2scope.outputs.terminal import Terminal
from h2scope.rules.armed import ArmedRule
from h2scope.rules.book import RuleRefused
from h2scope.rules.model import RuleFile

__all__ = ["ConfigError", "EventTimeout", "Proxy", "Rule", "describe"]

E = TypeVar("E", bound=Event)
T = TypeVar("T")
_KEPT_EVENTS = 100_000


class EventTimeout(TimeoutError, AssertionError):
    """The event did not come. Its text lists the latest ones that did."""


def describe(event: Event, *, colour: bool = False, width: int = 120) -> str:
    """The event as `h2scope run` shows it on a terminal."""
    return Terminal(colour, width).render(event)


class Rule:
    """A rule that was armed. Its counts stay readable after it is removed."""

    def __init__(self, armed: ArmedRule, optional: bool) -> None:
        self._armed = armed
        self.name = armed.name
        self.optional = optional or armed.rule.optional

    @property
    def matched(self) -> int:
        return self._armed.matched

    @property
    def fired(self) -> int:
        return self._armed.fired

    @property
    def note(self) -> str | None:
        """Why it may never fire."""
        return self._armed.note

    @property
    def is_armed(self) -> bool:
        return not self._armed.over

    def __repr__(self) -> str:
        return f"<Rule {self.name} matched={self.matched} fired={self.fired}>"


class Proxy:
    """`options` are those of `h2scope run`, with underscores: `cacert="ca.pem"`, `log_calls=True`.

    Unlike the command, it listens on a free loopback port, takes rules, has no admin port, prints nothing, and does not
    wait for open calls when it stops.
    """

    def __init__(self, upstream: str, *, listen: str = "127.0.0.1:0", **options: object) -> None:
        defaults = {"upstream": upstream, "listen": listen, "faults": "api", "admin": "off", "drain_time": "0"}
        self._config = load_config(None, _as_flags(defaults | options), {})
        self._app: App | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._thread: threading.Thread | None = None
        self._crash: BaseException | None = None
        self._events: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._events_seen = 0
        self._news = threading.Condition()
        self._rule_numbers = count(1)
        self._rules: list[Rule] = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop()

    def start(self) -> Self:
        """Returns once clients can connect. Raises `ConfigError`."""
        if self._app is not None:
            return self
        self._app = app = App(self._config)
        app.observers.append(self._keep)
        self._rules += [Rule(armed, False) for armed in app.rules.rules]
        started = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(app, started), name="h2scope", daemon=True)
        self._thread.start()
        started.wait()
        self._raise_crash()
        return self

    def stop(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._on_loop(self._running.stop)
            self._thread.join()
        self._raise_crash()

    @property
    def address(self) -> str:
        """Where clients connect, as `host:port` or `unix:PATH`."""
        return self._running.ready.listeners[0].listen

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @property
    def admin_address(self) -> str | None:
        return self._running.ready.admin

    @property
    def rules(self) -> list[Rule]:
        """Every rule that was ever armed here."""
        return list(self._rules)

    def add_rule(self, rule: Mapping[str, Any] | None = None, /, **keys: Any) -> Rule:
        """Arm one rule, written as in a rule file (`for_` stands for `for`). It is in force when this returns."""
        written = {**(rule or {}), **{key.removesuffix("_"): value for key, value in keys.items()}}
        written.setdefault("name", f"rule-{next(self._rule_numbers)}")
        return self.add_rules({"rules": [written]})[0]

    def add_rules(self, rules: str | PathLike[str] | Mapping[str, Any], *, optional: bool = False) -> list[Rule]:
        """Arm a rule file: its path, a built-in scenario's name, its text (of several lines), or its content."""
        if isinstance(rules, Mapping):
            rule_file = parse_rules(json.dumps(rules, ensure_ascii=False).encode(), "rules")
        elif isinstance(rules, str) and "\n" in rules:
            rule_file = parse_rules(rules.encode(), "rules")
        else:
            rule_file = load_rules(fspath(rules))
        added = [Rule(armed, optional) for armed in self._change_rules(lambda app: _arm(app, rule_file))]
        self._rules += added
        return added

    def remove_rule(self, rule: Rule | str) -> None:
        """What the rule was holding back is passed on, in order."""
        name = rule if isinstance(rule, str) else rule.name
        if not self._change_rules(lambda app: app.rules.remove(name, monotonic())):
            raise ConfigError(f"there is no rule named {name!r}")

    def clear_rules(self) -> None:
        self._change_rules(lambda app: app.rules.clear(monotonic()))

    @overload
    def events(self, kind: type[E], /, **fields: object) -> list[E]: ...
    @overload
    def events(self, kind: str | None = None, /, **fields: object) -> list[Event]: ...
    def events(self, kind: type[Event] | str | None = None, /, **fields: object) -> list[Any]:
        """The events so far that are of this kind and have these values. A callable value is a test of the field."""
        matches = _matcher(kind, fields)
        self._on_loop(self._running.dispatch)
        with self._news:
            return list(filter(matches, self._events))

    @overload
    def wait_for(self, kind: type[E], /, *, timeout: float = 10, nth: int = 1, **fields: object) -> E: ...
    @overload
    def wait_for(self, kind: str, /, *, timeout: float = 10, nth: int = 1, **fields: object) -> Event: ...
    def wait_for(self, kind: type[Event] | str, /, *, timeout: float = 10, nth: int = 1, **fields: object) -> Any:
        """The first such event, or the `nth`, whether it has come already or comes within `timeout` seconds."""
        return self._wait(kind, timeout, nth, fields, threading.Event())

    @overload
    async def wait_for_async(self, kind: type[E], /, *, timeout: float = 10, nth: int = 1, **fields: object) -> E: ...
    @overload
    async def wait_for_async(self, kind: str, /, *, timeout: float = 10, nth: int = 1, **fields: object) -> Event: ...
    async def wait_for_async(
        self, kind: type[Event] | str, /, *, timeout: float = 10, nth: int = 1, **fields: object
    ) -> Any:
        """`wait_for`, for asyncio: other tasks run meanwhile, and it can be cancelled."""
        given_up = threading.Event()
        # A thread of its own: many waits must not use up the loop's executor, which its name look-ups need.
        waiter = ThreadPoolExecutor(1, "h2scope-wait")
        try:
            return await asyncio.wrap_future(waiter.submit(self._wait, kind, timeout, nth, fields, given_up))
        finally:
            with self._news:
                given_up.set()
                self._news.notify_all()
            waiter.shutdown(wait=False)

    def clear_events(self) -> None:
        """Forget the events so far, so that `events` and `wait_for` see only later ones."""
        self._on_loop(self._running.dispatch)
        with self._news:
            self._events.clear()

    def findings(self) -> list[Finding]:
        """Each finding once, as it stands now."""
        return self._on_loop(self._running.diagnosis.findings)

    def _wait(
        self, kind: type[Event] | str, timeout: float, nth: int, fields: Mapping[str, object], given_up: threading.Event
    ) -> Event | None:
        matches = _matcher(kind, fields)
        deadline = monotonic() + timeout
        found: list[Event] = []
        looked_at = 0
        while True:
            with self._news:
                if given_up.is_set():
                    return None
                if self._events_seen == looked_at and not self._news.wait(deadline - monotonic()):
                    break
                fresh = list(islice(reversed(self._events), self._events_seen - looked_at))
                looked_at = self._events_seen
            found += filter(matches, reversed(fresh))
            if len(found) >= nth:
                return found[nth - 1]
            if monotonic() >= deadline:
                break
        name = kind if isinstance(kind, str) else kind.__name__
        latest = "\n".join(map(describe, self.events()[-15:]))
        raise EventTimeout(
            f"found {len(found)} of {nth} {name} with {fields} in {timeout}s. The latest events:\n{latest}"
        )

    @property
    def _running(self) -> App:
        if self._app is None:
            raise RuntimeError("the proxy has not been started; use `with Proxy(...)` or call start()")
        return self._app

    def _run(self, app: App, started: threading.Event) -> None:
        async def main() -> None:
            self._token = trio.lowlevel.current_trio_token()
            async with trio.open_nursery() as nursery:
                await nursery.start(app.run)
                started.set()

        try:
            trio.run(main)
        except BaseException as error:
            self._crash = error
        finally:
            started.set()

    def _raise_crash(self) -> None:
        crash, self._crash = self._crash, None
        if crash is not None:
            raise RuntimeError("the proxy's thread failed") from crash

    def _keep(self, event: Event) -> None:
        with self._news:
            self._events.append(event)
            self._events_seen += 1
            self._news.notify_all()

    def _on_loop(self, action: Callable[[], T]) -> T:
        """Once the proxy has stopped, nothing else touches its state and the action runs here."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        try:
            assert self._token is not None
            self._token.run_sync_soon(run)
        except trio.RunFinishedError:
            run()
        return outcome.result()

    def _change_rules(self, change: Callable[[App], T]) -> T:
        app = self._running

        def apply() -> T:
            result = change(app)
            app.rules_changed()
            return result

        try:
            return self._on_loop(apply)
        except RuleRefused as refusal:
            raise ConfigError(str(refusal)) from None


def _arm(app: App, rule_file: RuleFile) -> list[ArmedRule]:
    names = app.rules.add(rule_file, monotonic(), lifetime=math.inf)
    return [armed for name in names if (armed := app.rules.find(name))]


def _as_flags(options: Mapping[str, object]) -> dict[str, Any]:
    known = {option.name: option for option in run_options()}
    flags: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known:
            raise ConfigError(f"unknown option {name!r}; {did_you_mean(name, known)}")
        if known[name].repeatable:
            flags[name] = [str(item) for item in (value if isinstance(value, list | tuple) else [value]) if item]
        elif value is not None:
            flags[name] = str(value)
    return flags


def _matcher(kind: type[Event] | str | None, fields: Mapping[str, object]) -> Callable[[Event], bool]:
    """A misspelt kind or field is an error: it would make `assert not proxy.events(...)` pass by accident."""
    if isinstance(kind, str) and kind not in EVENT_TYPES:
        raise ValueError(f"there is no event {kind!r}; {did_you_mean(kind, EVENT_TYPES)}")
    wanted = EVENT_TYPES[kind] if isinstance(kind, str) else kind or Event
    kinds = EVENT_TYPES.values() if wanted is Event else [wanted]
    names = {name for each in kinds for name in each.__struct_fields__}
    tests = {"from_" if name == "from" else name: value for name, value in fields.items()}
    for name in tests.keys() - names:
        raise ValueError(f"{wanted.__name__} has no field {name!r}; {did_you_mean(name, sorted(names))}")

    def matches(event: Event) -> bool:
        return isinstance(event, wanted) and all(
            hasattr(event, name) and (test(getattr(event, name)) if callable(test) else getattr(event, name) == test)
            for name, test in tests.items()
        )

    return matches
