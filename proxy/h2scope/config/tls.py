"""TLS contexts from certificate files, with errors that say which file is wrong and how."""

import re
import ssl
from collections.abc import Sequence
from pathlib import Path

from h2scope.config.errors import ConfigError
from h2scope.config.model import Upstream
from h2scope.events import Certificate
from h2scope.wire.certificates import describe_certificate

_PEM_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_LONGEST_FILE = 8 << 20


def client_context(upstream: Upstream, alpn: Sequence[str] = ()) -> ssl.SSLContext:
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT, alpn)
    if upstream.cacert:
        _trust(context, upstream.cacert, "--cacert")
    else:
        context.load_default_certs()
    if upstream.cert and upstream.key:
        _present(context, upstream.cert, "--cert", upstream.key, "--key")
    return context


def server_context(cert: Path, key: Path, cacert: Path | None, alpn: Sequence[str] = ()) -> ssl.SSLContext:
    context = _new_context(ssl.PROTOCOL_TLS_SERVER, alpn)
    _present(context, cert, "--listen-cert", key, "--listen-key")
    if cacert:
        _trust(context, cacert, "--listen-cacert")
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def read_certificate(path: Path, option: str) -> Certificate:
    """The first certificate in a PEM file."""
    found = _PEM_CERTIFICATE.search(_read(path, option))
    try:
        certificate = found and describe_certificate(ssl.PEM_cert_to_DER_cert(found[0]))
    except ValueError:
        certificate = None
    if not certificate:
        raise ConfigError(f"{option} {path} holds no PEM certificate")
    return certificate


def _new_context(protocol: ssl._SSLMethod, alpn: Sequence[str]) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.options |= ssl.OP_NO_RENEGOTIATION
    # As in Go, any certificate in the bundle is trusted, whether or not it is a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if alpn:
        context.set_alpn_protocols(list(alpn))
    return context


def _read(path: Path, option: str) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_LONGEST_FILE).decode("ascii", "ignore")
    except OSError as error:
        raise ConfigError(f"cannot read {option} {path}: {error.strerror}") from None


def _trust(context: ssl.SSLContext, bundle: Path, option: str) -> None:
    read_certificate(bundle, option)
    try:
        context.load_verify_locations(bundle)
    except OSError as error:
        raise ConfigError(f"cannot use {option} {bundle}: {_reason(error)}") from None


def _present(context: ssl.SSLContext, cert: Path, cert_option: str, key: Path, key_option: str) -> None:
    read_certificate(cert, cert_option)
    if "PRIVATE KEY-----" not in _read(key, key_option):
        raise ConfigError(f"{key_option} {key} holds no PEM private key")

    def refuse_to_prompt() -> str:
        raise ConfigError(f"{key_option} {key} is encrypted; give a key without a passphrase")

    try:
        context.load_cert_chain(cert, key, password=refuse_to_prompt)
    except OSError as error:
        if getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"{key_option} {key} does not match the certificate {cert}") from None
        raise ConfigError(f"cannot use {cert} with {key_option} {key}: {_reason(error)}") from None


def _reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return (error.reason or "the PEM data is damaged").lower().replace("_", " ")
    return error.strerror or "unreadable"
