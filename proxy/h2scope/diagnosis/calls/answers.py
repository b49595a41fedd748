"""gRPC calls that were answered by a web server, or by a proxy in its own name."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from h2scope.diagnosis import pinning
from h2scope.diagnosis.calls.spells import FailingCalls
from h2scope.diagnosis.calls.timeouts import MISSING_TRAILERS
from h2scope.diagnosis.cause import Cause, Outcome, ProbeWish, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.facts import Probed
from h2scope.diagnosis.judge import GATEWAY_ERRORS
from h2scope.diagnosis.outages import RESTART_TAKES, Outages
from h2scope.diagnosis.reaching import BACKEND_DOWN, NOT_GRPC, UPSTREAM_DOWN
from h2scope.diagnosis.signs import Sign, ends
from h2scope.events import Candidate
from h2scope.state.observations import AboutCall, Failed, Tick

_LIMITS = ("rate", "open-calls", "connections", "other")


def answered(*statuses: int, product: str = "", also: Callable[[Failed], object] = bool) -> Sign[Failed]:
    """A gRPC call got this HTTP status, and no gRPC status."""
    return ends("http", "end_stream", http=statuses, product=product, also=lambda call: call.grpc and also(call))


def in_place_of_grpc(call: Failed) -> str:
    status, content = call.ending.http_status, call.content_type or "no content type"
    answer = (
        f"a web page ({content}) and no gRPC status"
        if status == 200
        else f"HTTP {status:03} ({content}) instead of gRPC"
    )
    return f"{call.sender} answered {call.method} with {answer}"


def response_is_blocked(call: AboutCall) -> bool:
    """The client has left no window for it."""
    link = call.link
    return min(link.client.initial_window + call.response.credit, link.upstream.send_window) <= 0


def request_is_blocked(call: AboutCall) -> bool:
    link = call.link
    return min(link.upstream.initial_window + call.request.credit, link.client.send_window) <= 0


@dataclass
class _GatewayErrors:
    """What is known of the 502s and 503s on one listener."""

    latest: Failed
    # Calls have succeeded between them.
    alternate: bool = False
    # A probe's call, which is small and has a small answer, has since got the same status.
    hit_probe: bool = False
    probe_served_at: float = -math.inf


class DeadBackends(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._outages = Outages(desk, "behind", lambda listener, _: listener.successes.latest)
        self._errors: dict[str, _GatewayErrors] = {}

    @explains(Failed)
    def explain(self, call: Failed) -> Answer:
        if not _GATEWAY_ERROR(call):
            return None
        listener, is_real = call.link.listener.name, call.ending.rule is None
        if is_real and self.desk.rows.shows(IS_A_LIMIT, call):
            return self.desk.detector(FailingCalls).explain(call)
        errors = self._errors.get(listener)
        if errors is None or call.at - errors.latest.at >= RESTART_TAKES:
            errors = self._errors[listener] = _GatewayErrors(call)
        worked_at = max(call.link.listener.successes.latest, errors.probe_served_at)
        is_first = errors.latest is call
        errors.alternate |= not is_first and worked_at > errors.latest.at
        errors.latest = call
        if errors.alternate and call.at - worked_at < RESTART_TAKES and is_real:
            why = "calls succeed between the failures, so the server behind the proxy is not down"
            withdrawal = Resolved(UPSTREAM_DOWN, listener, "behind", why)
            return [*(self.desk.detector(FailingCalls).explain(call) or ()), withdrawal]
        outcomes: list[Outcome] = [self._outages.failed(listener, self._weigh(errors), call.at)]
        # A 503 may be a limit, which a probe would use up further.
        if is_first and is_real and call.ending.http_status == 502:
            outcomes.append(ProbeWish(listener, "a call got HTTP 502; does every call?"))
        return outcomes

    @sees(Tick)
    def sweep(self, tick: Tick) -> Iterator[Outcome]:
        return self._outages.sweep(tick.at)

    @sees(Probed)
    def probed(self, seen: Probed) -> Iterator[Outcome]:
        listener, call = seen.wish.listener, seen.facts.grpc
        if call is None or call.outcome not in ("http", "status"):
            return
        errors = self._errors.get(listener)
        if errors is not None:
            errors.hit_probe = call.http_status == errors.latest.ending.http_status
            if call.outcome == "status":
                errors.probe_served_at = seen.at
        if call.outcome == "http" and call.http_status not in GATEWAY_ERRORS:
            return  # the proxy has no route for the probe, which says nothing of the server
        for outcome in self._outages.probed(listener, call.http_status in GATEWAY_ERRORS, seen.at):
            if errors is not None and isinstance(outcome, Verdict):
                weighed = self._weigh(errors)
                yield replace(outcome, summary=weighed.summary, confidence=weighed.confidence,
                    candidates=weighed.candidates)  # fmt: skip
            else:
                yield outcome

    def _weigh(self, errors: _GatewayErrors) -> Verdict:
        call = errors.latest
        rivals = [] if call.ending.rule else list(self._rivals(call, errors.hit_probe))
        summary = f"{call.sender} answers {call.ending}: it is up, but cannot reach the server behind it"
        return BACKEND_DOWN.seen(
            summary + ", or fails the call for a reason of its own" * bool(rivals),
            call.lines(),
            "possible" if rivals else "likely",
            candidates=[BACKEND_DOWN.rivals[0], *rivals] if rivals else (),
            conn=call.link.id,
            rule=call.ending.rule,
        )

    def _rivals(self, call: Failed, hit_probe: bool) -> Iterator[Candidate]:
        rows, link = self.desk.rows, call.link
        # A proxy's reload ends its connections, so what has worked on this one was configured as it is now.
        if link.listener.successes.by_route.get(call.route, -math.inf) < link.opened_at:
            for cause, sign, guess in _MISMATCHES:
                if rows.shows(sign, call):
                    advice = rows.advice(cause, [link.product]).removesuffix(".")
                    yield rival(cause, guess, f"{cause.check}. If it fits: {advice}")
        measures = _LIMITS if hit_probe else (*_LIMITS, "response-headers")
        products = [link.product] if link.product else link.makers.suspects
        settings = [own for own in pinning.fitting(rows, products, call, measures) if own.ends]
        yield from (pinning.as_candidate(rows, own) for own in settings)
        if not (settings and link.product) and (call.ending.http_status == 503 or not hit_probe):
            yield BACKEND_DOWN.rivals[-1]


_GATEWAY_ERROR = answered(*GATEWAY_ERRORS)
# How a proxy answers when it and its server disagree about TLS. A product can add its own way.
MAY_BE_TLS = answered(502)
# A product can add the gateway errors that it does not give for a dead server.
IS_A_LIMIT = Sign(Failed, lambda _: False)
# The client gave up on a connection that the upstream had not yet taken.
NEVER_ACCEPTED = ends(by="client", also=lambda call: not call.link.upstream.bytes)
# fmt: off
BACKEND_TLS = Cause("backend-tls-mismatch", BACKEND_DOWN,
    "Make the proxy use TLS toward the server if the server expects it, and only then ({backend-tls}).",
    check="`h2scope probe` on the server's own port says whether it expects TLS")
HTTP1_TO_BACKEND = Cause("http1-to-backend", NOT_GRPC,
    "Use HTTP/2 from the proxy to the server ({h2-backend}), and check that the route for this method leads to the "
    "gRPC port.", check="`h2scope probe` on the address that the proxy dials says whether it serves gRPC",
    when=answered(404, also=lambda call: call.link.product), summary=in_place_of_grpc, confidence="possible",
    is_fallback=True, key="{ending.http_status}", rivals=[
        rival("http1-to-backend", "the proxy passes the call on in HTTP/1", "look up how it dials the server"),
        rival("no-route", "no route matches the call, or it leads to another server", "read the proxy's access log")])
_MISMATCHES = (
    (BACKEND_TLS, MAY_BE_TLS, "the proxy and the server disagree about TLS"),
    (HTTP1_TO_BACKEND, answered(502), "the proxy and the server do not both speak HTTP/2"),
)
ROWS = [
    Cause("web-page", MISSING_TRAILERS,
        "The call reached a web page. Route this path to the gRPC server ({pass-grpc}), or check the port.",
        when=answered(200), summary=in_place_of_grpc, confidence="certain", is_fallback=True, key="page"),
    Cause("refused-by-gateway", NOT_GRPC,
        "A proxy or gateway turned the call down before it reached gRPC. Check its access rules and rate limits "
        "({access-rules}).", when=answered(401, 403, 429), summary=in_place_of_grpc, confidence="certain",
        is_fallback=True, key="{ending.http_status}"),
    Cause("redirected", NOT_GRPC,
        "gRPC clients follow no redirect. If it leads to HTTPS, dial that port with TLS. Otherwise exempt gRPC's paths "
        "from the redirect or the login page ({redirect}).", when=answered(301, 302, 303, 307, 308),
        summary=in_place_of_grpc, confidence="certain", is_fallback=True, key="{ending.http_status}"),
    # The server's SETTINGS frame, which the proxy took for a response.
    Cause("http2-read-as-http1", HTTP1_TO_BACKEND,
        "The proxy passes the call on in HTTP/1. Use HTTP/2 to the server ({h2-backend}).",
        when=answered(0, also=lambda call: call.link.product), summary=in_place_of_grpc, is_fallback=True),
    Cause("http-answer", NOT_GRPC, when=answered(), summary=in_place_of_grpc, confidence="certain", is_fallback=True,
        key="{ending.http_status}"),
]
