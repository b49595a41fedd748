"""TLS that failed on a leg where h2scope itself is one end."""

from dataclasses import replace

from msgspec.structs import replace as replace_record

from h2scope.diagnosis import certificates
from h2scope.diagnosis.cause import Verdict
from h2scope.diagnosis.judge import judge_alert, judge_port
from h2scope.diagnosis.openings import suspects
from h2scope.diagnosis.openings.case import PROMPT, Case
from h2scope.diagnosis.openings.passthrough import gave_up_on_certificate, no_alpn
from h2scope.diagnosis.reaching import CLOSES_MUTELY, NO_UPSTREAM_TLS, PROXY_PROTOCOL
from h2scope.diagnosis.tls import (
    ALPN_MISMATCH,
    DOUBLE_TLS,
    H2_NOT_OFFERED,
    HANDSHAKE_FAILED,
    OWN_DOUBLE_TLS,
    OWN_TLS_TO_PLAINTEXT,
    PLAINTEXT_TO_LISTENER,
    REJECTED_BY_LISTENER,
    TLS_TO_PLAINTEXT,
)
from h2scope.events import TlsFacts

_NOT_TLS = ("WRONG_VERSION_NUMBER", "PACKET_LENGTH_TOO_LONG", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL")


def explain_upstream_leg(case: Case) -> Verdict | None:
    link, tls = case.link, case.link.upstream.tls
    if tls is None or tls.mode != "terminated":
        return None
    listener = link.listener
    if tls.verify_code is not None:
        facts = case.probe() if tls.certificate is None else None
        if facts and facts.handshake:
            tls = replace_record(tls, certificate=facts.handshake.tls.certificate)
        name = tls.server_name or listener.upstream.rpartition(":")[0].strip("[]")
        name = facts.expected_name if facts else name
        verdict = certificates.unverified(tls, case.server, name, case.desk.unix_time())
        return certificates.as_placeholder(case.desk.rows, verdict, tls.certificate)
    if link.upstream.bytes:
        return _alpn_upstream(case, tls)
    if certificates.refuses_client_certificate(tls):
        own = listener.certificates.get("client")
        return certificates.own_certificate_refused(
            tls, case.server, listener.has_client_cert, own, case.desk.unix_time()
        )
    if tls.alert_from == "upstream":
        return judge_alert(tls, "the client", case.server)
    return _no_handshake(case, tls) if not tls.negotiated and link.closed_by == "upstream" else None


def explain_client_leg(case: Case) -> Verdict | None:
    link, tls = case.link, case.link.client.tls
    if not link.listener.ends_tls:
        return None
    own, listener = link.listener.certificates.get("listener"), f"h2scope's listener {link.listener.listen}"
    if (tls is None or not tls.negotiated) and link.client.speaks in ("h2", "http1", "opaque"):
        return _not_tls(case, listener)
    if tls is None or tls.mode != "terminated":
        return None
    if tls.verify_error or tls.error == "PEER_DID_NOT_RETURN_A_CERTIFICATE":
        whose = f"one for {tls.certificate.subject}" if tls.certificate and tls.certificate.subject else "one"
        problem = f"{whose} that failed verification: {tls.verify_error}" if tls.verify_error else "none"
        summary = f"{listener} requires a client certificate, and the client showed {problem}"
        evidence = [f"OpenSSL: {tls.error}", *certificates.client_certificate_lines(tls.certificate), link.client_line]
        return REJECTED_BY_LISTENER.seen(summary, evidence, "certain")
    if link.closed_by != "client" or link.client.bytes or link.closed_at - link.opened_at >= PROMPT:
        return None
    if tls.negotiated and not tls.alert and (verdict := no_alpn(case, tls, tls.alpn)):
        return verdict
    if tls.error and tls.alert_from != "client" and "EOF" not in tls.error and tls.error.isupper():
        summary = f"the client's TLS handshake with {listener} failed; the cause is open"
        evidence = [f"OpenSSL: {tls.error}", link.client_line]
        return HANDSHAKE_FAILED.seen(summary, evidence, key="listener")
    return gave_up_on_certificate(case, tls, own, listener, finished=tls.negotiated)


def explain_double_tls(case: Case) -> Verdict | None:
    link, listener = case.link, case.link.listener
    outer = link.client.tls if listener.ends_tls else link.upstream.tls
    if link.client.speaks != "tls" or outer is None or not outer.negotiated or link.upstream.speaks == "tls":
        return None
    if link.closed_by == "client" and not link.upstream.bytes:
        return None
    evidence = case.exchange()
    if listener.ends_tls:
        summary = "the client's traffic is encrypted twice: inside its TLS comes another TLS hello"
        return DOUBLE_TLS.seen(summary, ["the first decrypted bytes are 16 03", *evidence], "certain")
    summary = f"the client speaks TLS and h2scope wraps that in TLS again, which {case.server} cannot read"
    return OWN_DOUBLE_TLS.seen(summary, evidence, "certain")


def _not_tls(case: Case, listener: str) -> Verdict | None:
    link = case.link
    if link.prefixes and link.prefixes[0].startswith("proxy-"):
        summary = f"the client puts a PROXY protocol header first, but {listener} expects a TLS hello"
        return PROXY_PROTOCOL.seen(summary, [link.client_line], "certain", key="unexpected")
    if link.system or link.protocol == "opaque":
        return None
    summary = f"{listener} expects TLS, but the client spoke plaintext"
    evidence = [f"the client began with {link.spoken}", link.client_line]
    return PLAINTEXT_TO_LISTENER.seen(summary, evidence, "certain")


def _alpn_upstream(case: Case, tls: TlsFacts) -> Verdict | None:
    link = case.link
    if link.client.speaks != "h2" or link.upstream.speaks != "http1" or tls.alpn == "h2":
        return None
    evidence = [f"ALPN offered: {', '.join(tls.alpn_offered) or 'none'}; selected: {tls.alpn or 'none'}"]
    evidence += ["the HTTP/2 preface was answered in HTTP/1", *case.exchange()]
    if "h2" in tls.alpn_offered:
        return ALPN_MISMATCH.seen(f"{case.server} did not agree to HTTP/2", evidence, "certain")
    summary = f"the client speaks HTTP/2 without offering h2 by ALPN, so {case.server} takes it for HTTP/1"
    return H2_NOT_OFFERED.seen(summary, evidence, "certain")


def _no_handshake(case: Case, tls: TlsFacts) -> Verdict | None:
    link = case.link
    evidence = [f"h2scope's TLS hello got no handshake: {tls.error or link.error or 'closed'}", link.client_line]
    facts = None if tls.error in _NOT_TLS else case.probe()
    probed = facts and judge_port(facts, True, "h2scope", case.server)
    if probed and probed.kind is not TLS_TO_PLAINTEXT:
        return replace(probed, evidence=[*evidence, *probed.evidence], severity=None)
    if facts is not None and not probed:
        return None  # it shakes hands again, or is silent, which is the frozen server's finding
    if probed or tls.error in _NOT_TLS:
        evidence += probed.evidence if probed else []
        if link.listener.ends_tls:
            summary = f"{case.server} speaks plaintext, but the client and h2scope use TLS"
            return OWN_TLS_TO_PLAINTEXT.seen(summary, evidence, "certain")
        summary = f"h2scope was told to speak TLS to {case.server}, which speaks plaintext"
        return NO_UPSTREAM_TLS.seen(summary, evidence, "certain")
    summary = f"{case.server} does not answer h2scope's TLS hello; the cause is open"
    evidence.append(case.left_open())
    if case.answered or link.closed_at - link.opened_at >= PROMPT:
        return CLOSES_MUTELY.seen(summary, evidence)
    candidates = [suspects.PLAIN_PORT, suspects.RESTARTING, suspects.DEAD_BACKEND]
    return OWN_TLS_TO_PLAINTEXT.seen(summary, evidence, "possible", candidates=candidates)
