"""What the operating system and OpenSSL report, in the same terms for the relay and the probe."""

import os
import socket
import ssl

from h2scope.events import Side, TlsFacts
from h2scope.wire import tls
from h2scope.wire.certificates import describe_certificate


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and not isinstance(error, socket.gaierror) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)


def note_success(facts: TlsFacts, session: ssl.SSLObject) -> None:
    facts.negotiated = True
    facts.version = session.version()
    facts.alpn = session.selected_alpn_protocol()
    if der := session.getpeercert(binary_form=True):
        facts.certificate = describe_certificate(der)


def note_failure(facts: TlsFacts, side: Side, error: ssl.SSLError) -> str:
    """Returns it in words."""
    facts.error = tls.reason_of(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        facts.verify_error, facts.verify_code = error.verify_message, error.verify_code
        return f"TLS: its certificate did not verify: {error.verify_message}"
    if (alert := tls.alert_in_reason(facts.error)) is not None:
        facts.alert, facts.alert_value, facts.alert_from = tls.alert_name(alert), alert, side
        return f"TLS: it sent the alert {facts.alert}"
    return "TLS: " + facts.error.lower().replace("_", " ")
