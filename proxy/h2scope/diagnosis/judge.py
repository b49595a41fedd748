"""What a probe's facts mean, for `h2scope probe` and the running proxy alike."""

from dataclasses import replace

from h2scope.diagnosis import probing
from h2scope.diagnosis.cause import Verdict, rival
from h2scope.diagnosis.certificates import (
    as_placeholder,
    certificate_lines,
    own_certificate_refused,
    refuses_client_certificate,
    unverified,
)
from h2scope.diagnosis.checklist import REPLIES
from h2scope.diagnosis.detector import Desk
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.reaching import (
    BACKEND_DOWN,
    CLOSES_MUTELY,
    NO_PROXY_HEADER,
    NO_SUCH_NAME,
    NOT_GRPC,
    UPSTREAM_DOWN,
)
from h2scope.diagnosis.tls import ALPN_MISMATCH, HANDSHAKE_FAILED, PLAINTEXT_TO_TLS, PRIVATE_ALPN, TLS_TO_PLAINTEXT
from h2scope.events import Confidence, TlsFacts
from h2scope.wire import codes

GATEWAY_ERRORS = (502, 503)
_COMMON_ALPN = {"h2", "http/1.1", "http/1.0", "grpc-exp"}
_INTERNAL_ERROR, _NO_APPLICATION_PROTOCOL = 80, 120
_WANTS_LOGIN = (401, 403)

# fmt: off
_NOT_JOINED = rival("member-not-joined",
    "it is a member of a cluster, and serves no client until it has joined or found a leader",
    "probe its peer port, or another member, with --cluster")
_UNSERVED_RIVALS = [
    rival(BACKEND_DOWN, "it is a proxy with no working server behind it", "probe that server's own port"),
    rival("turned-away", "it turns requests away, at a rate limit or for maintenance", "read its error log")]
_GUARD_RIVALS = [
    rival("login-required", "a gateway wants a login before it passes calls on",
        "probe it with a token in H2SCOPE_BEARER_TOKEN"),
    rival(NOT_GRPC, "it is a web server that serves no gRPC, or none to this address", "check the port and its rules")]
_WEB_RIVALS = [
    rival("http1-to-backend", "it is a proxy that passes calls on in HTTP/1",
        "make it use HTTP/2 (h2c) toward the server"),
    rival("no-route", "it is a proxy that routes only some names or paths to gRPC",
        "put h2scope between it and a real client, whose calls the probe cannot imitate"),
    rival(NOT_GRPC, "it is a web server without gRPC", "check the port")]
_STRANGER_RIVALS = [
    rival(NOT_GRPC, "the port belongs to another program", "see which process listens there, with `ss -ltnp`"),
    rival("opening-refused", "it serves gRPC, but turned this connection away", "probe again, and read its log")]
# fmt: on


def judge(facts: ProbeFacts, desk: Desk) -> list[Verdict]:
    """Cause before consequence. Every step that failed is accounted for."""
    # Told nothing, the probe takes the port as it is, provided that it can verify it.
    verified = facts.handshake is not None and facts.handshake.verified and not facts.handshake.also_plaintext
    uses_tls = verified if facts.wants_tls is None else facts.wants_tls
    if problem := judge_port(facts, uses_tls, "the probe", facts.target) or _judge_tls(facts, desk):
        verdicts = [problem]
    else:
        verdicts = [*_judge_login(facts), *_judge_alpn(facts)]
        answer = _judge_answer(facts)
        verdicts += desk.verdicts(facts) if facts.survey or not answer else []
        is_a_hops = any(own.cause.parent is BACKEND_DOWN for own in verdicts)
        verdicts += [answer] if answer else [] if is_a_hops else _judge_health(facts)
    if facts.silent:
        verdicts = [replace(own, candidates=[*own.cause.rivals, _NOT_JOINED]) for own in verdicts]
    return [*verdicts, *probing.unaccounted(facts, verdicts)]


def judge_port(facts: ProbeFacts, uses_tls: bool, client: str, server: str) -> Verdict | None:
    """Why a gRPC client that does or does not use TLS gets no answer from this port, if the facts show it."""
    if facts.dns_error is not None:
        summary = f"the name of {server} does not resolve"
        return NO_SUCH_NAME.seen(summary, [f"DNS: {facts.dns_error}"], "certain")
    if facts.connect_error is not None:
        evidence = [f"connecting to {', '.join(facts.addresses) or facts.target}: {facts.connect_error}"]
        return UPSTREAM_DOWN.seen(f"{server} accepts no connection", evidence, "certain")
    if facts.survey is not None and facts.survey.is_private:
        return facts.survey.mismatch(server)
    if facts.needs_proxy_header:
        summary = f"{server} requires a PROXY protocol header, and {client} sends none"
        evidence = ["a probe was turned away without the header, and answered with it"]
        return NO_PROXY_HEADER.seen(summary, evidence, "certain")
    handshake = facts.handshake
    if not uses_tls and handshake is not None and facts.speaks_tls and not handshake.also_plaintext:
        summary = f"{server} expects TLS, but {client} spoke plaintext"
        evidence = ["a probe's TLS hello was answered in TLS", *certificate_lines(handshake.tls.certificate)]
        return PLAINTEXT_TO_TLS.seen(summary, evidence, "certain")
    if uses_tls and not facts.speaks_tls and facts.answers:
        summary = f"{server} speaks plaintext, but {client} began TLS"
        spoken = "HTTP/2" if facts.http2 and facts.http2.reply == "h2" else "HTTP/1"
        evidence = [f"a probe got no TLS handshake, but was answered in plaintext {spoken}"]
        return TLS_TO_PLAINTEXT.seen(summary, evidence, "certain")
    if facts.closes_on_everything:
        summary = f"{server} accepts connections and closes them without a byte, whatever they say"
        evidence = ["a probe got no byte in HTTP/2, HTTP/1 or TLS"]
        return CLOSES_MUTELY.seen(summary, evidence)
    return None


def judge_alert(tls: TlsFacts, client: str, server: str) -> Verdict:
    """`server` ended the handshake with an alert that is not about a certificate."""
    offered = ", ".join(tls.alpn_offered) or "none"
    evidence = [f"it sent the TLS alert {tls.alert} ({tls.alert_value})", f"ALPN protocols offered: {offered}"]
    if tls.server_name:
        evidence.append(f"server name asked for: {tls.server_name}")
    is_private = bool(tls.alpn_offered) and _COMMON_ALPN.isdisjoint(tls.alpn_offered)
    if tls.alert_value == _NO_APPLICATION_PROTOCOL or (is_private and tls.alert_value == _INTERNAL_ERROR):
        summary = f"{server} speaks none of the protocols that {client} offered ({offered})"
        confidence: Confidence = "certain" if tls.alert_value == _NO_APPLICATION_PROTOCOL else "likely"
        return (PRIVATE_ALPN if is_private else ALPN_MISMATCH).seen(summary, evidence, confidence)
    summary = f"{server} refused the TLS handshake with the alert {tls.alert}; the cause is open"
    return HANDSHAKE_FAILED.seen(summary, evidence, key=tls.alert or "")


def _judge_tls(facts: ProbeFacts, desk: Desk) -> Verdict | None:
    if facts.handshake is None or not facts.speaks_tls or facts.handshake.also_plaintext:
        return None
    tls, own = facts.handshake.tls, facts.own_certificate
    if tls.verify_code is not None:
        return as_placeholder(desk.rows, unverified(tls, facts.target, facts.expected_name, facts.at), tls.certificate)
    if refuses_client_certificate(tls):
        return own_certificate_refused(tls, facts.target, own is not None, own, facts.at)
    if tls.alert is not None:
        return judge_alert(tls, "the probe", facts.target)
    if not tls.negotiated:
        summary = f"{facts.target} began a TLS handshake that did not finish; the cause is open"
        return HANDSHAKE_FAILED.seen(summary, [tls.error or "it closed or fell silent"])
    return None


def _judge_answer(facts: ProbeFacts) -> Verdict | None:
    http2, call, survey, server = facts.http2, facts.grpc, facts.survey, facts.target
    if http2 is None or facts.silent or (survey and not survey.not_grpc) or facts.speaks_grpc_or_hangs:
        return None
    if call is not None and call.outcome == "http":
        evidence = [f"a gRPC call got HTTP {call.http_status:03} and no gRPC status", *filter(None, [call.server])]
        if call.http_status == 503:
            summary = f"{server} says that the service is unavailable"
            return BACKEND_DOWN.seen(summary, evidence, "possible", candidates=_UNSERVED_RIVALS)
        if call.http_status in GATEWAY_ERRORS:
            return BACKEND_DOWN.seen(f"{server} is a proxy that cannot reach the server behind it", evidence)
        if call.http_status in (404, 500) and not survey:
            summary = f"{server} speaks HTTP/2, but answers a gRPC call as a web server does"
            return NOT_GRPC.seen(summary, evidence, "possible", candidates=_WEB_RIVALS)
        if call.http_status in _WANTS_LOGIN and not survey:
            if facts.login and facts.login.outcome == "refused":
                return None
            return NOT_GRPC.seen(f"{server} lets no gRPC call in", evidence, "possible", candidates=_GUARD_RIVALS)
    elif call is not None:
        ended = f"RST_STREAM {codes.error_name(call.code)}" if call.code is not None else "a closed connection"
        evidence = [f"a gRPC call was answered with {ended}"]
    elif http2.goaway is not None:
        evidence = [f'the HTTP/2 preface got GOAWAY {codes.error_name(http2.goaway[0])} "{http2.goaway[1]}"']
    else:
        evidence = [f"to the HTTP/2 preface it {REPLIES[http2.reply]}"]
    if survey and survey.not_grpc:
        summary = f"{server} is {survey.identity}, which serves no gRPC"
        # A proxy in front may be meant for plain HTTP alone.
        severity = "info" if facts.product else survey.not_grpc_severity
        return survey.not_grpc.seen(summary, evidence, "certain", severity=severity)
    if _drops_requests(facts):
        evidence += [f"GET {path} was {page}" for path, page in facts.pages.items() if not call]
        summary = f"{server} speaks HTTP, but drops well-formed requests without an answer"
        return probing.DROPS_REQUESTS.seen(summary, evidence)
    if facts.handshake is not None and facts.handshake.tls.alpn == "http/1.1":
        summary = f"{server} selects HTTP/1.1 by ALPN, and will not speak HTTP/2"
        return ALPN_MISMATCH.seen(summary, evidence, "certain")
    if http2.reply == "http1" or (call is not None and call.outcome == "http") or _serves_pages(facts):
        return NOT_GRPC.seen(f"{server} does not answer gRPC", evidence, "certain")
    return NOT_GRPC.seen(f"{server} does not answer gRPC", evidence, "possible", candidates=_STRANGER_RIVALS)


def _serves_pages(facts: ProbeFacts) -> bool:
    return any(page.status for page in facts.pages.values())


def _drops_requests(facts: ProbeFacts) -> bool:
    if facts.grpc is not None:
        return facts.grpc.outcome in ("reset", "closed") and not _serves_pages(facts)
    outcomes = {page.outcome for page in facts.pages.values()}
    return facts.http2 is not None and facts.http2.reply == "http1" and outcomes == {"closed"}


def _judge_login(facts: ProbeFacts) -> list[Verdict]:
    if (login := facts.login) is None or not login.failed:
        return []
    cause = (facts.survey and facts.survey.login_refused) or probing.LOGIN_REFUSED
    if login.outcome == "refused":
        return [cause.seen(f"{facts.target} refuses the login in {login.kind.variable}", [login.detail])]
    summary = f"{facts.target} does not let the login in {login.kind.variable} do all that the probe asks"
    return [cause.seen(summary, [login.detail], severity="warning")]


def _judge_health(facts: ProbeFacts) -> list[Verdict]:
    asked = "grpc.health.v1.Health/Check, for the server as a whole, got"
    if facts.not_serving:
        return [probing.NOT_SERVING.seen(f"{facts.target} says that it is not serving", [f"{asked} NOT_SERVING"])]
    if facts.unavailable:
        return [probing.UNAVAILABLE.seen(f"{facts.target} says that it is unavailable", [f"{asked} {facts.grpc}"])]
    return []


def _judge_alpn(facts: ProbeFacts) -> list[Verdict]:
    if facts.handshake is None or facts.handshake.tls.alpn or not (facts.grpc and facts.http2 and facts.http2.over_tls):
        return []
    summary = f"{facts.target} speaks HTTP/2 over TLS but selects no ALPN protocol, which many clients refuse"
    return [ALPN_MISMATCH.seen(summary, ["offered h2; none selected"], "certain", severity="warning")]
