"""The two sides began in different protocols, or the upstream would not say why it hung up."""

from dataclasses import replace

from h2scope.diagnosis.calls import violations
from h2scope.diagnosis.calls.goaways import CONNECTION_CUT
from h2scope.diagnosis.cause import Cause, Verdict
from h2scope.diagnosis.checklist import identity
from h2scope.diagnosis.crowds import Crowds
from h2scope.diagnosis.judge import judge_port
from h2scope.diagnosis.openings import suspects
from h2scope.diagnosis.openings.case import (
    PROMPT,
    Case,
    MutePort,
    choked_on_proxy_header,
    closed_mutely,
    turned_away,
    wants_https,
)
from h2scope.diagnosis.reaching import (
    CLOSES_MUTELY,
    HTTP1_CLIENT,
    NEEDS_UPSTREAM_TLS,
    NO_PROXY_HEADER,
    NOT_GRPC,
    PROXY_PROTOCOL,
)
from h2scope.diagnosis.tls import PERHAPS_A_PLAIN_PORT, PERHAPS_A_TLS_PORT, PLAINTEXT_TO_TLS, TLS_TO_PLAINTEXT
from h2scope.events import Candidate
from h2scope.state.units import format_duration
from h2scope.wire.first_bytes import PLAIN_PROTOCOLS

# fmt: off
NEW_CONNECTION_CUT = Cause("new-connection-closed", CONNECTION_CUT,
    "If it repeats, check the limit on connections ({connection-limit}). All of h2scope's clients share its address.",
    severity="info", confidence="possible", key="new")
GRPC_WEB_CLIENT = Cause("grpc-web-at-grpc-port", NOT_GRPC,
    "This port serves plain gRPC. Put a gRPC-Web gateway in front of it, or use a plain gRPC client.", key="web")
DOWNGRADED = Cause("downgraded-to-http1", NOT_GRPC,
    "gRPC needs HTTP/2 all the way. Make the proxy in front pass these calls on as gRPC, and not as HTTP/1.",
    key="downgraded")
# fmt: on


def explain_proxy_header(case: Case) -> Verdict | None:
    link = case.link
    if choked_on_proxy_header(link):
        version = link.prefixes[0].removeprefix("proxy-")
        summary = f"the client puts a PROXY protocol header first, and {case.server} does not expect one"
        evidence = [f"the connection began with a PROXY {version} header, and nothing on it was served"]
        return PROXY_PROTOCOL.seen(summary, [*evidence, *case.exchange()], key="unexpected")
    if not turned_away(link):
        return None
    evidence = ["the preface was answered at once with GOAWAY PROTOCOL_ERROR, last stream 0", *case.exchange()]
    facts = case.probe()
    if facts is not None and facts.needs_proxy_header:
        return _as_probed(case, evidence)
    if facts is not None:
        summary = f"{case.server} rejects how the client opens HTTP/2; the cause is open"
        return violations.PROTOCOL_VIOLATION.seen(
            summary,
            [*evidence, "a PROXY header does not cure it"],
            candidates=[suspects.BAD_OPENING, suspects.RESTARTING],
        )
    summary = f"{case.server} rejects a valid HTTP/2 preface, perhaps for want of a PROXY protocol header"
    candidates = [suspects.PROXY_HEADER, suspects.BAD_OPENING]
    return NO_PROXY_HEADER.seen(summary, [*evidence, case.left_open()], "possible", candidates=candidates)


def explain_wrong_answer(case: Case) -> Verdict | None:
    client, upstream = case.link.client, case.link.upstream
    if wants_https(case.link):
        evidence = ["it answered 400 `Client sent an HTTP request to an HTTPS server`", *case.exchange()]
        return _plaintext_to_tls(case, evidence)
    if client.speaks in ("", "opaque", upstream.speaks) or not upstream.speaks:
        return None
    answer = PLAIN_PROTOCOLS[upstream.speaks].spoken
    if upstream.speaks == "http1" and upstream.opening[9:12].isdigit():
        answer += f", status {upstream.opening[9:12].decode()}"
    evidence = [f"the upstream answered in {answer}", *case.exchange()]
    if client.speaks == "tls":
        summary = f"{case.server} speaks plaintext, but the client began TLS"
        return TLS_TO_PLAINTEXT.seen(summary, evidence, "certain")
    if upstream.speaks == "tls":
        return _plaintext_to_tls(case, evidence)
    if client.speaks == "http1":
        summary = f"a client spoke HTTP/1 to {case.server}, which answers in {answer}"
        if client.content_type.startswith("application/grpc"):
            cause = GRPC_WEB_CLIENT if client.content_type.startswith("application/grpc-web") else DOWNGRADED
            return cause.seen(f"{summary}; it sent {client.content_type}", evidence, "certain")
        return HTTP1_CLIENT.seen(summary, evidence, "certain")
    return _as_probed(case, evidence) or _not_http2(case, evidence)


def explain_mute_close(case: Case) -> Verdict | None:
    link = case.link
    if not closed_mutely(link) or (link.upstream.tls is not None and not link.upstream.tls.negotiated):
        return None
    evidence = case.exchange()
    waited = link.closed_at - max(link.opened_at, link.client.first_byte_at)
    if waited >= PROMPT or (not link.client.speaks and waited >= 1) or link.protocol == "opaque":
        return None  # a timer, or a protocol whose manners we do not know
    if limit := case.desk.detector(Crowds).limit(link.listener.name, link.opened_at, True, link):
        return limit
    if verdict := _as_probed(case, evidence):
        return verdict
    if (facts := case.probe()) is not None and (facts.answers or facts.speaks_tls or facts.is_private):
        return _hung_up_on_this_client(case, evidence)
    if link.protocol in case.answered or not link.client.speaks or link.is_decrypted:
        summary = f"{case.server} accepts connections and closes them without a byte; the cause is open"
        return CLOSES_MUTELY.seen(summary, [*evidence, case.left_open()])
    summary = f"{case.server} hangs up on {case.spoken} without a byte; the cause is open"
    ports: list[Candidate] = []
    if guesses := case.desk.verdicts(MutePort(case, evidence, ports)):
        return guesses[0]
    is_tls = link.client.speaks == "tls"
    if other := ({"h2", "http1"} if is_tls else {"tls"}) & case.answered:
        summary = (
            f"{case.server} hangs up on {case.spoken}, but answers {PLAIN_PROTOCOLS[min(other)].spoken} from others"
        )
        return (TLS_TO_PLAINTEXT if is_tls else PLAINTEXT_TO_TLS).seen(summary, evidence)
    cause, first = (PERHAPS_A_PLAIN_PORT, suspects.PLAIN_PORT) if is_tls else (PERHAPS_A_TLS_PORT, suspects.TLS_PORT)
    candidates = [first, suspects.DEAD_BACKEND, *ports, suspects.PROXY_HEADER]
    return cause.seen(summary, [*evidence, case.left_open()], candidates=candidates)


def _as_probed(case: Case, evidence: list[str]) -> Verdict | None:
    link, facts = case.link, case.probe()
    uses_tls = link.client.speaks == "tls" or link.listener.upstream_tls
    verdict = facts and judge_port(facts, uses_tls, "the client", case.server)
    if not verdict or (facts and facts.is_private and link.system):
        return None
    if verdict.kind is PLAINTEXT_TO_TLS and link.listener.ends_tls:
        summary = f"h2scope ends the client's TLS and goes on in plaintext, but {case.server} expects TLS"
        verdict = NEEDS_UPSTREAM_TLS.seen(summary, verdict.evidence, verdict.confidence)
    return replace(verdict, evidence=[*evidence, *verdict.evidence], severity=None)


def _plaintext_to_tls(case: Case, evidence: list[str]) -> Verdict:
    summary = f"{case.server} expects TLS, but the client spoke plaintext"
    return PLAINTEXT_TO_TLS.seen(summary, evidence, "certain")


def _not_http2(case: Case, evidence: list[str]) -> Verdict:
    facts = case.probe()
    candidates = [suspects.WRONG_PORT, suspects.TLS_PORT] if facts is None and not case.link.is_decrypted else []
    if facts is None:
        evidence.append(case.left_open())
    elif what := identity(facts):
        evidence.append(f"a probe found {what}")
    summary = f"{case.server} does not answer in HTTP/2, so it cannot carry gRPC"
    return ((facts and facts.survey and facts.survey.not_grpc) or NOT_GRPC).seen(
        summary, evidence, "certain", candidates=candidates
    )


def _hung_up_on_this_client(case: Case, evidence: list[str]) -> Verdict:
    link, facts = case.link, case.probe()
    if link.client.speaks == "h2" and facts and facts.http2 and facts.http2.reply != "h2":
        return _not_http2(case, evidence)
    took = format_duration(link.closed_at - link.opened_at)
    summary = f"{case.server} closed a new connection after {took} without a byte, though it answers a probe"
    candidates = [suspects.TOO_MANY, suspects.RESTARTING, suspects.DEAD_BACKEND]
    return NEW_CONNECTION_CUT.seen(summary, evidence, candidates=candidates)
