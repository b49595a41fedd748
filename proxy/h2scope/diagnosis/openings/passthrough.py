"""TLS that failed between the client and the upstream, as far as its clear parts and its sizes show."""

from dataclasses import replace

from h2scope.diagnosis import certificates
from h2scope.diagnosis.cause import Verdict
from h2scope.diagnosis.judge import judge_alert, judge_port
from h2scope.diagnosis.openings import suspects
from h2scope.diagnosis.openings.case import PROMPT, Case
from h2scope.diagnosis.openings.offers import compare_offer
from h2scope.diagnosis.tls import (
    ALPN_MISMATCH,
    CERT_EXPIRED,
    CERT_UNTRUSTED,
    CLIENT_CERT_REJECTED,
    HANDSHAKE_FAILED,
    LISTENER_NOT_NAMED,
    NAME_MISMATCH,
    WRONG_USAGE,
)
from h2scope.events import Certificate, Confidence, Severity, TlsFacts
from h2scope.state.observations import SeenLink

_EXPIRED, _UNKNOWN_CA = 45, 48
# Sizes under TLS 1.3, record headers included: an encrypted alert; the most that a client sends to break a handshake
# off; and the most that it sends to finish one and leave. With an HTTP/2 preface it would be 119 at least.
_ALERT = 24
_ALERT_AFTER_HELLO = _ALERT + len(b"\x14\x03\x03\x00\x01\x01")
_BREAKS_OFF = 40
_FINISHES_AND_LEAVES = 118
_WILDCARD_HOSTS = ("0.0.0.0", "::")


def explain_passthrough(case: Case) -> Verdict | None:
    link, tls = case.link, case.link.client.tls
    if tls is None or tls.mode != "passthrough" or link.closed_by in (None, "proxy"):
        return None
    if certificates.refuses_client_certificate(tls):
        shown = tls.client_certificate
        flaw = certificates.flaw_as_client(shown, case.desk.unix_time()) if shown else ", or the lack of one"
        summary = f"{case.server} refused the client's certificate{flaw}"
        evidence = [f"it sent the TLS alert {tls.alert} ({tls.alert_value})"]
        evidence += [*certificates.client_certificate_lines(shown), *case.exchange()]
        return CLIENT_CERT_REJECTED.seen(summary, evidence, "likely" if tls.alert_value == 40 else "certain")
    if tls.alert and (verdict := compare_offer(case, tls)):
        return verdict
    if tls.alert_from == "upstream":
        return judge_alert(tls, "the client", case.server)
    if not tls.negotiated or link.closed_at - link.opened_at >= PROMPT or not tls.turns:
        return None
    if link.closed_at < link.upstream.first_byte_at:
        return None  # the client gave up on a slow server, and never saw its certificate
    after_hello = link.client.bytes - tls.turns[0]
    # A client that had begun its request can act on the alert before the upstream's own close is read.
    sent_enough = after_hello > (_BREAKS_OFF if link.closed_by == "upstream" else _FINISHES_AND_LEAVES)
    if tls.turns[3:4] == [_ALERT] and sent_enough:
        return _refused_after_handshake(case, tls)
    client_left = link.closed_by == "client" or 0 < after_hello <= _BREAKS_OFF
    if not tls.alert and (after_hello > _FINISHES_AND_LEAVES or not client_left or "h2" not in tls.alpn_offered):
        return None
    facts = case.probe() if tls.certificate is None else None
    seen = facts.handshake.tls if facts and facts.handshake else tls
    finished = after_hello > _BREAKS_OFF and not tls.alert
    verdict = gave_up_on_certificate(case, tls, seen.certificate, case.server, finished)
    if finished and seen.certificate and (verdict is None or verdict.confidence == "possible"):
        return no_alpn(case, tls, seen.alpn) or verdict
    return verdict


def left_without_a_word(link: SeenLink) -> bool:
    tls = link.client.tls
    return tls is not None and not tls.alert and tls.turns[2:3] != [_ALERT_AFTER_HELLO]


def got_through(link: SeenLink) -> bool:
    """The client accepted the certificate, and went on to speak."""
    if (tls := link.client.tls) is None or not tls.negotiated:
        return False
    if tls.mode == "terminated" or link.is_decrypted:
        return link.client.bytes > 0
    return bool(tls.turns) and link.client.bytes - tls.turns[0] > _FINISHES_AND_LEAVES


def no_alpn(case: Case, tls: TlsFacts, selected: str | None) -> Verdict | None:
    """The client finished the handshake and left without a word."""
    if "h2" not in tls.alpn_offered or "http/1.1" in tls.alpn_offered or selected == "h2":
        return None
    summary = f"{case.server} did not select h2 by ALPN, and the client left after the handshake"
    evidence = [f"ALPN offered: {', '.join(tls.alpn_offered)}; selected: {selected or 'none'}", *case.exchange()]
    return ALPN_MISMATCH.seen(summary, evidence)


def gave_up_on_certificate(
    case: Case, tls: TlsFacts, certificate: Certificate | None, server: str, finished: bool
) -> Verdict | None:
    """The client left on seeing the certificate of `server`. Many send no alert, so the certificate has to say why."""
    link, alerted = case.link, tls.alert_from == "client"
    if not alerted and "h2" not in tls.alpn_offered:
        return None  # a port check
    if alerted and tls.alert_value not in certificates.CERTIFICATE_ALERTS:
        summary = f"the client broke off TLS with {server} with the alert {tls.alert}; the cause is open"
        return HANDSHAKE_FAILED.seen(summary, [link.client_line], key=tls.alert or "")
    left = "finished the handshake and left without a request" if finished else "broke off the handshake"
    evidence = [f"the client {f'sent the TLS alert {tls.alert}' if alerted else left}", link.client_line]
    evidence += certificates.certificate_lines(certificate)
    dates = certificate and certificates.out_of_date(certificate, case.desk.unix_time())
    key, is_ours = "client", link.listener.ends_tls
    if tls.alert_value == _EXPIRED or (dates and tls.alert_value != _UNKNOWN_CA):
        summary = f"the client refuses the certificate of {server}, which {dates or 'it finds out of date'}"
        return CERT_EXPIRED.seen(summary, evidence, "certain" if tls.alert_value == _EXPIRED else "likely", key=key)
    if tls.alert_value == _UNKNOWN_CA:
        summary = f"the client does not trust the issuer of the certificate of {server}"
        verdict = CERT_UNTRUSTED.seen(summary, evidence, "certain", key=key)
        return certificates.as_placeholder(case.desk.rows, verdict, certificate) if certificate else verdict
    if certificate and (name := _name_not_covered(case, tls, certificate)):
        summary = f"the client refuses the certificate of {server}, which is not valid for {name}"
        # In a capture, the client dialled the server itself.
        is_direct = is_ours or link.listener.listen == link.listener.upstream
        return (NAME_MISMATCH if is_direct else LISTENER_NOT_NAMED).seen(summary, evidence, key=key)
    if certificate and certificate.usages and "serverAuth" not in certificate.usages:
        summary = f"the client refuses the certificate of {server}, which lacks the usage serverAuth"
        return WRONG_USAGE.seen(summary, evidence, key=key)
    if certificate:
        evidence.append("its dates and names look right, which leaves its issuer")
    else:
        evidence.append(case.left_open())
    summary = f"the client left on seeing the certificate of {server}; it may not trust it"
    severity: Severity | None = "info" if finished and not alerted else None
    confidence: Confidence = (
        "likely" if certificate and (alerted or tls.turns[2:3] == [_ALERT_AFTER_HELLO]) else "possible"
    )
    others = [suspects.HEALTH_CHECK] if certificate else [suspects.WRONG_NAME, suspects.EXPIRED]
    candidates = [suspects.UNKNOWN_CA, *others] if confidence == "possible" else []
    return CERT_UNTRUSTED.seen(summary, evidence, confidence, key=key, severity=severity, candidates=candidates)


def _name_not_covered(case: Case, tls: TlsFacts, certificate: Certificate) -> str | None:
    """A client that names no server dialled an IP address, presumably the listener's."""
    name = tls.server_name or case.link.listener.listen.rpartition(":")[0].strip("[]")
    if tls.server_name or (certificates.is_address(name) and name not in _WILDCARD_HOSTS):
        return None if certificates.covers(certificate, name) else name
    return None if any(map(certificates.is_address, certificate.names)) else "any IP address"


def _refused_after_handshake(case: Case, tls: TlsFacts) -> Verdict | None:
    then = "closed" if case.link.closed_by == "upstream" else "the client left"
    evidence = [f"it answered the end of the handshake with {_ALERT} bytes, the size of an alert, and {then}"]
    evidence += case.exchange()
    facts = case.probe()
    is_private = bool(case.link.system)
    if facts is not None and facts.is_private and not is_private:
        probed = judge_port(facts, True, "the client", case.server)
        return probed and replace(probed, evidence=[*evidence, *probed.evidence], severity=None)
    # A port check that shakes hands and says goodbye is answered with a record of that size too.
    severity: Severity | None = None if is_private or tls.alpn_offered else "info"
    if facts is None or facts.handshake is None or not facts.speaks_tls or is_private:
        summary = f"{case.server} gave up right after the TLS handshake, perhaps over the client's certificate"
        candidates = [suspects.CLIENT_CERTIFICATE, suspects.UNSERVED_TYPE if is_private else suspects.RESTARTING]
        evidence.append(case.left_open())
        return CLIENT_CERT_REJECTED.seen(summary, evidence, "possible", severity=severity, candidates=candidates)
    if not facts.handshake.demands_certificate and not certificates.refuses_client_certificate(facts.handshake.tls):
        return None
    summary = f"{case.server} requires a client certificate, and refused the client's, or the lack of one"
    evidence.append("it refuses a probe that shows no certificate")
    return CLIENT_CERT_REJECTED.seen(summary, evidence, severity=severity)
