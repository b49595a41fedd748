"""gRPC calls that were answered by a web server."""

import math
from collections.abc import Iterable

from h2scope.diagnosis.calls.spells import FailingCalls
from h2scope.diagnosis.calls.timeouts import MISSING_TRAILERS
from h2scope.diagnosis.cause import Cause, Outcome, Resolved
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.judge import GATEWAY_ERRORS
from h2scope.diagnosis.outages import RESTART_TAKES, Outages
from h2scope.diagnosis.reaching import BACKEND_DOWN, NOT_GRPC, UPSTREAM_DOWN
from h2scope.diagnosis.signs import Sign, ends
from h2scope.state.observations import Failed, Tick


def _answered(*statuses: int, by_a_proxy: bool = False) -> Sign[Failed]:
    return ends(
        "http", "end_stream", http=statuses, also=lambda call: call.grpc and (call.link.product or not by_a_proxy)
    )


def _summary(call: Failed) -> str:
    status, content = call.ending.http_status, call.content_type or "no content type"
    answer = (
        f"a web page ({content}) and no gRPC status"
        if status == 200
        else f"HTTP {status:03} ({content}) instead of gRPC"
    )
    return f"{call.sender} answered {call.method} with {answer}"


class DeadBackends(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._outages = Outages(desk, "behind", lambda listener, _: listener.successes.latest)
        # By listener: when it last happened, and how often calls have succeeded in between.
        self._failures: dict[str, tuple[float, int]] = {}

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        if not _GATEWAY_ERROR(call):
            return None
        listener, worked_at = call.link.listener.name, call.link.listener.successes.latest
        before, alternations = self._failures.get(listener, (-math.inf, 0))
        alternations = (alternations + (worked_at > before)) * (call.at - before < RESTART_TAKES)
        self._failures[listener] = (call.at, alternations)
        if alternations and call.at - worked_at < RESTART_TAKES and call.ending.rule is None:
            why = "calls succeed between the failures, so the server behind the proxy is not down"
            withdrawal = Resolved(UPSTREAM_DOWN, listener, "behind", why)
            return [*(self.desk.detector(FailingCalls).explain(call) or ()), withdrawal]
        summary = f"{call.sender} answers {call.ending}: it is up, but cannot reach the server behind it"
        verdict = BACKEND_DOWN.seen(summary, call.lines(), conn=call.link.id, rule=call.ending.rule)
        return [self._outages.failed(call.link.listener.name, verdict, call.at)]

    @sees(Tick)
    def sweep(self, tick: Tick) -> Iterable[Outcome]:
        return self._outages.sweep(tick.at)

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterable[Outcome]:
        if (call := seen.facts.grpc) and call.outcome in ("http", "status"):
            yield from self._outages.probed(seen.wish.listener, call.http_status in GATEWAY_ERRORS, seen.at)


_GATEWAY_ERROR = _answered(*GATEWAY_ERRORS)
# fmt: off
ROWS = [
    Cause("web-page", MISSING_TRAILERS,
        "The call reached a web page. Route this path to the gRPC server ({pass-grpc}), or check the port.",
        when=_answered(200), summary=_summary, confidence="certain", is_fallback=True, key="page"),
    Cause("refused-by-gateway", NOT_GRPC,
        "A proxy or gateway turned the call down before it reached gRPC. Check its access rules and rate limits.",
        when=_answered(401, 403, 429), summary=_summary, confidence="certain", is_fallback=True,
        key="{ending.http_status}"),
    # The backend's own 404, or its SETTINGS frame taken for a response.
    Cause("http1-to-backend", NOT_GRPC,
        "The proxy may be passing the call on in HTTP/1. Use HTTP/2 to the backend ({h2-backend}), and check that a "
        "route matches the method.",
        when=_answered(0, 404, by_a_proxy=True), summary=_summary, confidence="certain", is_fallback=True,
        key="{ending.http_status}"),
    Cause("http-answer", NOT_GRPC, when=_answered(), summary=_summary, confidence="certain", is_fallback=True,
        key="{ending.http_status}"),
]
