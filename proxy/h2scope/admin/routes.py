"""What each path of the admin port answers."""

import re
import sys
from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any
from urllib.parse import unquote

import trio

from h2scope.admin import access, feed, views
from h2scope.admin.context import AdminContext
from h2scope.admin.messages import Answer, Refused, Request, json_answer, object_with_list, to_json, whole_number
from h2scope.admin.pacer import Pacer
from h2scope.admin.renewals import Renewals
from h2scope.config.errors import ConfigError
from h2scope.config.rules import parse_rules
from h2scope.page.document import live_page
from h2scope.rules.book import RuleRefused
from h2scope.rules.from_events import rule_text

HTML = "text/html; charset=utf-8"
PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
ALL = sys.maxsize


class Routes:
    def __init__(self, context: AdminContext, pacer: Pacer, renewals: Renewals) -> None:
        self._context = context
        self._pacer = pacer
        self._renewals = renewals
        self._started = context.clock()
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
            "/api/connections": {"GET": self._get_connections},
            "/api/connections/([^/]+)/streams/([^/]+)": {"GET": self._get_stream},
            "/api/findings": {"GET": self._get_findings},
            "/api/history": {"GET": self._get_history},
            "/api/history/([^/]+)/rule": {"GET": self._get_rule_of_event},
            "/api/renewals": {"GET": self._get_renewals},
            "/api/status": {"GET": self._get_status},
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
                work = partial(handler, request, *map(unquote, match.groups()))
                # An async handler paces itself.
                answer: Answer = await (work() if iscoroutinefunction(handler) else self._pacer.run(work))
                return answer
        raise Refused(
            404,
            "no such path on h2scope's admin port; it has /, /metrics, /healthz, /api/rules, /api/connections, "
            "/api/findings and /api/events",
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

    def _clear_rules(self, request: Request) -> Answer:
        return self._change_rules(self._context.rules.clear)

    def _remove_rule(self, request: Request, name: str) -> Answer:
        def remove(now: float) -> list[str]:
            if not self._context.rules.remove(name, now):
                raise Refused(404, f"no rule is named {name[:80]!r}")
            return [name]

        return self._change_rules(remove)

    def _require_api(self) -> None:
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
        return json_answer({"rule": rule_text(event)})

    def _get_renewals(self, request: Request) -> Answer:
        return Answer(self._renewals.json(request.count("after", 0)))

    def _get_status(self, request: Request) -> Answer:
        context = self._context
        return Answer(views.status_json(context.scope, context.dialects, self._started, context.clock()))

    def _get_events(self, request: Request) -> Answer:
        last = self._context.history.last
        resumed = request.headers.get("last-event-id")
        place = whole_number(resumed, "Last-Event-ID") if resumed else request.count("after", last)
        # A place beyond the last event is from before a restart, so all that is held is new to this reader.
        events = feed.follow(self._context, self._pacer, place if place <= last else 0)
        return Answer(events, "text/event-stream", headers={"connection": "close"})
