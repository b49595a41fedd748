"""What each path of the admin port answers."""

import re
import sys
from collections.abc import Callable, Collection
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from urllib.parse import unquote

import trio

from h2scope import events
from h2scope.admin import access, feed, page_view, tail, views
from h2scope.admin.context import AdminContext
from h2scope.admin.messages import Answer, Refused, Request, json_answer, object_with_list, to_json, whole_number
from h2scope.admin.pacer import Pacer
from h2scope.admin.renewals import Renewals
from h2scope.config.errors import ConfigError
from h2scope.config.rules import load_scenario, parse_rules, scenario_summaries
from h2scope.outputs.top import GROUPINGS, NO_PREFIXES, top_of
from h2scope.page.document import live_page
from h2scope.rules.book import RuleRefused
from h2scope.rules.from_events import rule_text

HTML = "text/html; charset=utf-8"
PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
ALL = sys.maxsize
_PARAMETERS = {
    "/api/connections": ("connections", "streams", "method", "also", "whole", "others"),
    "/api/history/([^/]+)/rule": ("call",),
    "/api/tail": tail.PARAMETERS,
    "/api/top": ("by", "rows", "listener"),
    **dict.fromkeys(("/api/events", "/api/history", "/api/renewals", "/api/view"), ("after",)),
}


def _check_parameters(request: Request, known: Collection[str]) -> None:
    """A filter that is ignored gives a wrong answer. Scrapers and health checks add parameters of their own."""
    for name in request.query if request.path.startswith("/api/") else ():
        if name not in known:
            takes = f"it takes {', '.join(known)}" if known else "it takes none"
            hint = "; /api/tail filters calls" if name in tail.PARAMETERS else ""
            raise Refused(400, f"{request.path[:80]} has no parameter {name[:40]!r}; {takes}{hint}")
    request.query = {name: value for name, value in request.query.items() if value}


class Routes:
    def __init__(self, context: AdminContext, pacer: Pacer, renewals: Renewals) -> None:
        self._context = context
        self._pacer = pacer
        self._renewals = renewals
        self._started = context.clock() if context.started is None else context.started
        # Read now: later there may be no descriptor left, or no file after an upgrade.
        self._page = live_page().encode()
        self._parsing = trio.CapacityLimiter(1)
        self._scrape = trio.Lock()
        paths: dict[str, dict[str, Callable[..., Any]]] = {
            "/": {"GET": self._get_page},
            "/metrics": {"GET": self._get_metrics},
            "/healthz": {"GET": self._get_health},
            "/api/rules": {"GET": self._get_rules, "POST": self._add_rules, "DELETE": self._clear_rules},
            "/api/rules/(.+)": {"DELETE": self._remove_rule},
            "/api/scenarios": {"GET": self._get_scenarios},
            "/api/scenarios/(.+)": {"POST": self._add_scenario},
            "/api/connections": {"GET": self._get_connections},
            "/api/connections/([^/]+)/streams/([^/]+)": {"GET": self._get_stream},
            "/api/findings": {"GET": self._get_findings},
            "/api/history": {"GET": self._get_history},
            "/api/history/([^/]+)/rule": {"GET": self._get_rule_of_event},
            "/api/renewals": {"GET": self._get_renewals},
            "/api/status": {"GET": self._get_status},
            "/api/tail": {"GET": self._get_tail},
            "/api/top": {"GET": self._get_top},
            "/api/view": {"GET": self._get_view},
            "/api/events": {"GET": self._get_events},
        }
        self._paths = {re.compile(path): handlers for path, handlers in paths.items()}

    def admit(self, request: Request) -> None:
        """Called before a body is read."""
        access.check_site(request, self._context.loopback)
        try:
            access.check_token(request, self._context.token, self._context.loopback)
        except Refused as refusal:
            # A browser cannot send a token with its first request. The page holds no data, and asks for the token.
            if request.path == "/" and refusal.answer.status == 401:
                refusal.answer.body, refusal.answer.content_type = self._page, HTML
            raise

    async def answer(self, request: Request) -> Answer:
        for path, handlers in self._paths.items():
            if match := path.fullmatch(request.path):
                if request.method not in handlers:
                    methods = ", ".join(handlers)
                    raise Refused(405, f"this path takes {methods}, not {request.method[:20]}", {"allow": methods})
                handler = handlers[request.method]
                _check_parameters(request, _PARAMETERS.get(path.pattern, ()) if request.method == "GET" else ())
                work = partial(handler, request, *map(unquote, match.groups()))
                # An async handler paces itself.
                answer: Answer = await (work() if iscoroutinefunction(handler) else self._pacer.run(work))
                return answer
        raise Refused(
            404,
            "no such path on h2scope's admin port; it has /, /metrics, /healthz, /api/rules, /api/connections, "
            "/api/findings, /api/top, /api/tail and /api/events",
        )

    def _get_page(self, request: Request) -> Answer:
        return Answer(self._page, HTML)

    async def _get_metrics(self, request: Request) -> Answer:
        async with self._scrape:
            return Answer(await self._context.render_metrics(), PROMETHEUS)

    def _get_health(self, request: Request) -> Answer:
        return Answer(b"ok\n", "text/plain; charset=utf-8")

    def _get_rules(self, request: Request) -> Answer:
        return self._rules_answer()

    async def _add_rules(self, request: Request) -> Answer:
        self._require_api()
        # `curl -d` joins a file's lines, which makes all of it part of its first comment.
        if not re.search(rb"^[ \t\r]*[^#\s]", request.body, re.MULTILINE):
            raise Refused(400, "the body holds no rules; with curl, send a file as --data-binary @FILE")
        try:
            # In a thread, which the traffic can interrupt: a large file takes seconds.
            rule_file = await trio.to_thread.run_sync(
                parse_rules, request.body, "api", limiter=self._parsing, abandon_on_cancel=True
            )
        except ConfigError as error:
            raise Refused(400, str(error)) from None
        return self._change_rules(partial(self._context.rules.add, rule_file))

    async def _get_scenarios(self, request: Request) -> Answer:
        summaries = await trio.to_thread.run_sync(scenario_summaries, limiter=self._parsing, abandon_on_cancel=True)
        return json_answer({"scenarios": [{"name": name, "summary": text} for name, text in summaries.items()]})

    async def _add_scenario(self, request: Request, name: str) -> Answer:
        self._require_api()
        try:
            rule_file = await trio.to_thread.run_sync(
                load_scenario, name, limiter=self._parsing, abandon_on_cancel=True
            )
        except ConfigError as error:
            raise Refused(404, str(error)) from None
        return self._change_rules(partial(self._context.rules.add, rule_file))

    def _clear_rules(self, request: Request) -> Answer:
        return self._change_rules(self._context.rules.clear)

    def _remove_rule(self, request: Request, name: str) -> Answer:
        def remove(now: float) -> list[str]:
            if not self._context.rules.remove(name, now):
                raise Refused(404, f"no rule is named {name[:80]!r}")
            return [name]

        return self._change_rules(remove)

    def _require_api(self) -> None:
        if self._context.capture:
            raise Refused(403, "this is `h2scope sniff`, which only reads a capture; faults need `h2scope run`")
        mode = self._context.rules.mode
        if mode != "api":
            raise Refused(403, f"this proxy runs with --faults {mode}; only --faults api lets the API change rules")

    def _change_rules(self, change: Callable[[float], list[str]]) -> Answer:
        self._require_api()
        try:
            names = change(self._context.clock())
        except RuleRefused as error:
            raise Refused(409, str(error)) from None
        self._context.changed()
        return self._rules_answer(changed=names)

    def _rules_answer(self, **more: object) -> Answer:
        context = self._context
        rules = context.rules.describe(context.clock())
        return json_answer({"proxy": context.scope.name, "faults": context.rules.mode, "rules": rules, **more})

    def _get_connections(self, request: Request) -> Answer:
        selection = views.Listing(
            connections=request.count("connections", ALL),
            streams=request.count("streams", ALL),
            method=request.query.get("method", "").lower(),
            also=request.ids("also"),
            whole=request.ids("whole"),
            counts_others=bool(request.count("others", 0)),
        )
        return Answer(views.connections_json(self._context.scope, selection, self._context.clock()))

    def _get_stream(self, request: Request, conn: str, stream_id: str) -> Answer:
        scope = self._context.scope
        link = scope.links.get(whole_number(conn, "a connection's id"))
        stream = link.streams.get(whole_number(stream_id, "a stream's id")) if link else None
        if link is None or stream is None:
            raise Refused(404, f"connection {conn} has no open stream {stream_id[:20]}")
        return json_answer(views.stream_in_full(scope, link, stream, self._context.clock()))

    def _get_findings(self, request: Request) -> Answer:
        findings = ([to_json(finding)] for finding in self._context.diagnosis.findings())
        return Answer(object_with_list({"proxy": self._context.scope.name}, "findings", findings))

    def _get_history(self, request: Request) -> Answer:
        return Answer(feed.history_json(self._context.history, request.count("after", 0)))

    def _get_rule_of_event(self, request: Request, number: str) -> Answer:
        event = self._context.history.get(whole_number(number, "an event's number"))
        if event is None:
            raise Refused(404, f"event {number} is not in the history")
        call = self._context.history.get(request.count("call", 0))
        cut = call if isinstance(call, events.Call) else None
        # A capture's listeners are addresses, which no proxy's are named after.
        has_names = len(self._context.scope.listeners) > 1 and not self._context.capture
        return json_answer({"rule": rule_text(event, cut, names_listener=has_names)})

    def _get_top(self, request: Request) -> Answer:
        scope, wanted = self._context.scope, request.query.get("by", "client")
        by = next((own for own in GROUPINGS if own == wanted), None)
        if by is None:
            raise Refused(400, f"by is one of {', '.join(GROUPINGS)}, not {wanted[:40]!r}")
        tables = [ledger.table(by) for ledger in scope.usage.ledgers(request.listener(scope.listeners))]
        times = scope.timestamp(self._started), scope.timestamp(self._context.clock())
        top = top_of(tables, by, *times, request.count("rows", ALL))
        top.proxy = scope.name
        top.notes += [NO_PREFIXES] * (by == "prefix" and not scope.usage.shows_prefixes)
        return json_answer(top)

    def _get_tail(self, request: Request) -> Answer:
        stream = tail.follow(self._context, self._pacer, tail.CallFilter(self._context.scope, request))
        return Answer(stream, "text/event-stream", headers={"connection": "close"})

    def _get_view(self, request: Request) -> Answer:
        return Answer(page_view.view_json(self._context, self._started, request.count("after", 0)))

    def _get_renewals(self, request: Request) -> Answer:
        return Answer(self._renewals.json(request.count("after", 0)))

    def _get_status(self, request: Request) -> Answer:
        context = self._context
        capture = context.capture() if context.capture else None
        return Answer(views.status_json(context.scope, context.dialects, self._started, context.clock(), capture))

    def _get_events(self, request: Request) -> Answer:
        last = self._context.history.last
        resumed = request.headers.get("last-event-id")
        place = whole_number(resumed, "Last-Event-ID") if resumed else request.count("after", last)
        # A place beyond the last event is from before a restart, so all that is held is new to this reader.
        stream = feed.follow(self._context, self._pacer, place if place <= last else 0)
        return Answer(stream, "text/event-stream", headers={"connection": "close"})
