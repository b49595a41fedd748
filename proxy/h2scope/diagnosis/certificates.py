"""Why a certificate was turned down."""

import ipaddress
from dataclasses import replace

from h2scope.diagnosis.cause import Cause, Verdict
from h2scope.diagnosis.rows import Rows
from h2scope.diagnosis.tls import (
    CERT_EXPIRED,
    CERT_UNTRUSTED,
    NO_OWN_CERT,
    OWN_CERT_REJECTED,
    OWN_CERT_UNTRUSTED,
    OWN_NAME_MISMATCH,
    WRONG_USAGE,
)
from h2scope.events import Certificate, Confidence, TlsFacts, timestamp

# OpenSSL's verification results.
_NOT_YET_VALID, _EXPIRED, _WRONG_PURPOSE, _WRONG_NAME, _WRONG_ADDRESS = 9, 10, 26, 62, 64
CERTIFICATE_ALERTS = (42, 43, 44, 45, 46, 48, 49, 116)


def certificate_lines(certificate: Certificate | None, whose: str = "the certificate") -> list[str]:
    if certificate is None:
        return []
    return [
        f"{whose}: subject {certificate.subject or 'empty'}; issuer {certificate.issuer}",
        f"names: {', '.join(certificate.names) or 'none (a common name does not count)'}",
        f"valid from {certificate.not_before} to {certificate.not_after}; "
        f"usages: {', '.join(certificate.usages) or 'any'}",
    ]


def out_of_date(certificate: Certificate, at: float) -> str | None:
    now = timestamp(at)[:19]
    if now > certificate.not_after[:19]:
        return f"expired at {certificate.not_after}"
    return f"is not valid until {certificate.not_before}" if now < certificate.not_before[:19] else None


def flaw_as_client(certificate: Certificate | None, at: float) -> str:
    """A clause to follow its name, if the certificate itself shows why a server would refuse it."""
    if certificate and (dates := out_of_date(certificate, at)):
        return f", which {dates}"
    if certificate and certificate.usages and "clientAuth" not in certificate.usages:
        return ", which lacks the usage clientAuth"
    return ""


def client_certificate_lines(certificate: Certificate | None) -> list[str]:
    """Without its names, which a server does not check."""
    return certificate_lines(certificate, "the client's certificate")[::2]


def is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def covers(certificate: Certificate, name: str) -> bool:
    if is_address(name):
        return str(ipaddress.ip_address(name)) in certificate.names
    name = name.lower().rstrip(".")
    return any(own.lower() in (name, "*." + name.partition(".")[2]) for own in certificate.names)


def unverified(tls: TlsFacts, server: str, name: str, at: float) -> Verdict:
    """h2scope itself checked the certificate of `server`, expecting `name`, and it failed."""
    certificate = tls.certificate
    evidence = [f"verification failed: {tls.verify_error}", *certificate_lines(certificate)]
    dates = out_of_date(certificate, at) if certificate else None
    wrong_name = certificate is not None and not covers(certificate, name)
    if tls.verify_code in (_EXPIRED, _NOT_YET_VALID):
        cause: Cause = CERT_EXPIRED
        problem = dates or ("has an issuer that is out of date" if certificate else "is outside its dates")
        evidence.append(f"the clock here says {timestamp(at)[:19]}Z")
        dates = None
    elif tls.verify_code in (_WRONG_NAME, _WRONG_ADDRESS):
        cause, problem, wrong_name = OWN_NAME_MISMATCH, f"is not valid for {name}", False
    elif tls.verify_code == _WRONG_PURPOSE:
        cause, problem = WRONG_USAGE, "is not allowed to identify a server"
    else:
        cause, problem = OWN_CERT_UNTRUSTED, "does not chain to a CA that h2scope was given"
    # Verification stops at the first fault. Saying the others now saves a second round.
    if dates:
        evidence.append(f"besides, it {dates}")
    if wrong_name:
        evidence.append(f"besides, it is not valid for {name}")
    return cause.seen(f"the certificate of {server} {problem}", evidence, "certain", key="upstream")


def as_placeholder(rows: Rows, verdict: Verdict, certificate: Certificate | None) -> Verdict:
    """Some proxies make up a certificate for a name that they have none for. To trust that one would mend nothing."""
    cause = rows.closest(CERT_UNTRUSTED, certificate)[0]
    if cause is CERT_UNTRUSTED or verdict.confidence == "possible":
        return verdict
    return replace(verdict, cause=cause, summary=f"{verdict.summary.removesuffix('.')}: {cause.means}.")


def own_certificate_refused(tls: TlsFacts, server: str, has_one: bool, own: Certificate | None, at: float) -> Verdict:
    """`server` answered h2scope's client certificate, or the lack of one, with an alert."""
    evidence = [f"it sent the TLS alert {tls.alert} ({tls.alert_value})", *certificate_lines(own, "the one shown")]
    if tls.negotiated:
        evidence.append("under TLS 1.3 the handshake seems to succeed, and the refusal comes with the first read")
    if not has_one:
        problem = "requires a client certificate, and h2scope was given none"
    else:
        problem = f"refused h2scope's client certificate{flaw_as_client(own, at)}"
    confidence: Confidence = "certain" if tls.alert_value in CERTIFICATE_ALERTS else "likely"
    return (OWN_CERT_REJECTED if has_one else NO_OWN_CERT).seen(f"{server} {problem}", evidence, confidence)


def refuses_client_certificate(tls: TlsFacts) -> bool:
    """Before TLS 1.3, OpenSSL servers say only handshake_failure; but they say it after showing their own."""
    late_failure = tls.alert_value == 40 and (tls.certificate is not None or tls.negotiated)
    return tls.alert_from == "upstream" and (tls.alert_value in CERTIFICATE_ALERTS or late_failure)
