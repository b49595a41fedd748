"""The parts of TLS that travel in clear: hellos, alerts, and before TLS 1.3 the certificates."""

import re
from dataclasses import dataclass, field

from h2scope.wire.text import wire_text

CHANGE_CIPHER_SPEC, ALERT, HANDSHAKE, APPLICATION_DATA = 20, 21, 22, 23
_CLIENT_HELLO, _SERVER_HELLO, _ENCRYPTED_EXTENSIONS, CERTIFICATE = 1, 2, 8, 11
_SERVER_NAME, _ALPN, _ENCRYPT_THEN_MAC, _EARLY_DATA, _SUPPORTED_VERSIONS = 0, 16, 22, 42, 43
_LONGEST_HANDSHAKE = 128 * 1024
_VERSIONS = {0x0301: "TLSv1", 0x0302: "TLSv1.1", 0x0303: "TLSv1.2", 0x0304: "TLSv1.3"}

ALERT_NAMES = {
    0: "close_notify", 10: "unexpected_message", 20: "bad_record_mac", 22: "record_overflow", 40: "handshake_failure",
    42: "bad_certificate", 43: "unsupported_certificate", 44: "certificate_revoked", 45: "certificate_expired",
    46: "certificate_unknown", 47: "illegal_parameter", 48: "unknown_ca", 49: "access_denied", 50: "decode_error",
    51: "decrypt_error", 70: "protocol_version", 71: "insufficient_security", 80: "internal_error",
    86: "inappropriate_fallback", 90: "user_canceled", 109: "missing_extension", 110: "unsupported_extension",
    112: "unrecognized_name", 116: "certificate_required", 120: "no_application_protocol",
}  # fmt: skip


@dataclass(frozen=True)
class ClientHello:
    server_name: str | None
    alpn: list[str]
    # Without the extension that lists them, only the newest that it speaks.
    versions: list[str]
    random: bytes = field(default=b"", compare=False)
    offers_early_data: bool = False


@dataclass(frozen=True)
class ServerHello:
    version: str
    # TLS 1.3 encrypts the server's choice, so there None says nothing.
    alpn: str | None
    random: bytes = field(default=b"", compare=False)
    suite: int = field(default=0, compare=False)
    compresses: bool = False
    encrypts_then_macs: bool = False


@dataclass(frozen=True)
class EncryptedExtensions:
    alpn: str | None
    accepts_early_data: bool


@dataclass(frozen=True)
class PeerCertificate:
    der: bytes


@dataclass(frozen=True)
class Alert:
    value: int


Message = ClientHello | ServerHello | EncryptedExtensions | PeerCertificate | Alert


def alert_name(value: int) -> str:
    return ALERT_NAMES.get(value, f"alert_{value}")


def reason_of(error: Exception) -> str:
    """OpenSSL's reason for an `ssl.SSLError`. Python has no name for some alerts, and leaves them in the text."""
    in_text = re.search(r"(tlsv1|sslv3)\w* alert [a-z ]*[a-z]", str(error))
    return getattr(error, "reason", None) or (in_text[0].upper().replace(" ", "_") if in_text else type(error).__name__)


def alert_in_reason(reason: str) -> int | None:
    """The alert behind an OpenSSL reason such as TLSV1_ALERT_UNKNOWN_CA: one that the peer sent."""
    if not reason.startswith(("TLSV1", "SSLV3")):
        return None
    return next((value for value, name in ALERT_NAMES.items() if reason.lower().endswith("_" + name)), None)


class HandshakeReader:
    """Joins one direction's handshake messages, which can begin and end anywhere in a record."""

    def __init__(self) -> None:
        self.held = b""

    @property
    def is_overlong(self) -> bool:
        return len(self.held) > _LONGEST_HANDSHAKE

    def feed(self, body: bytes) -> list[Message]:
        messages: list[Message] = []
        if self.is_overlong:
            return messages
        self.held += body
        while len(self.held) >= (end := 4 + int.from_bytes(self.held[1:4], "big")):
            if message := _parse_handshake(self.held[0], self.held[4:end]):
                messages.append(message)
            self.held = self.held[end:]
        return messages


class RecordReader:
    """Reads one direction until it is encrypted or makes no sense; then it is `finished`."""

    def __init__(self) -> None:
        self.finished = False
        self._records = b""
        self._handshake = HandshakeReader()
        self._changed_cipher = False

    def feed(self, data: bytes) -> list[Message]:
        messages: list[Message] = []
        if self.finished:
            return messages
        records, at = self._records + data, 0
        while len(records) - at >= 5 and not self.finished:
            kind, end = records[at], at + 5 + int.from_bytes(records[at + 3 : at + 5], "big")
            if kind not in (CHANGE_CIPHER_SPEC, ALERT, HANDSHAKE) or records[at + 1] != 3:
                self.finished = True
            elif end > len(records):
                break
            else:
                self._read_record(kind, records[at + 5 : end], messages)
                at = end
        self._records = b"" if self.finished else records[at:]
        return messages

    def _read_record(self, kind: int, body: bytes, messages: list[Message]) -> None:
        if kind == CHANGE_CIPHER_SPEC:
            # Under TLS 1.3 this is a dummy, and an alert in clear can still follow it.
            self._changed_cipher = True
        elif kind == ALERT:
            if len(body) == 2:
                messages.append(Alert(body[1]))
            self.finished = len(body) != 2 or body[0] != 1
        elif not self._changed_cipher:
            messages += self._handshake.feed(body)
            self.finished = self._handshake.is_overlong
        if self.finished:
            self._handshake.held = b""


class _Cursor:
    """Reads past the end give empty values, so a malformed hello says little and raises nothing."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        return self._data[self._at - size : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big")

    def vector(self, length_size: int) -> bytes:
        return self.take(self.number(length_size))


def first_certificate(body: bytes) -> bytes:
    """The sender's own, from the body of a Certificate message of any version."""
    cursor = _Cursor(body)
    # Before TLS 1.3 the list fills the message. Since then, a request context comes first.
    if int.from_bytes(body[:3], "big") != len(body) - 3:
        cursor.vector(1)
    return _Cursor(cursor.vector(3)).vector(3)


def _parse_handshake(kind: int, body: bytes) -> Message | None:
    cursor = _Cursor(body)
    if kind == CERTIFICATE:
        der = first_certificate(body)
        return PeerCertificate(der) if der else None
    if kind == _ENCRYPTED_EXTENSIONS:
        extensions = _extensions(cursor)
        return EncryptedExtensions(next(iter(_alpn(extensions)), None), _EARLY_DATA in extensions)
    if kind not in (_CLIENT_HELLO, _SERVER_HELLO):
        return None
    version, random = cursor.number(2), cursor.take(32)
    cursor.vector(1)  # session id
    if kind == _CLIENT_HELLO:
        cursor.vector(2)  # cipher suites
        cursor.vector(1)  # compression methods
        extensions = _extensions(cursor)
        name = wire_text(_Cursor(extensions.get(_SERVER_NAME, b"")[3:]).vector(2), 255) or None
        listed = _Cursor(extensions.get(_SUPPORTED_VERSIONS, b"")[1:])
        offered = {listed.number(2) for _ in range(16)} & _VERSIONS.keys() or {version}
        versions = [_VERSIONS[number] for number in sorted(offered) if number in _VERSIONS]
        return ClientHello(name, _alpn(extensions), versions, random, _EARLY_DATA in extensions)
    suite, compresses, extensions = cursor.number(2), bool(cursor.number(1)), _extensions(cursor)
    version = _Cursor(extensions.get(_SUPPORTED_VERSIONS, b"")).number(2) or version
    named, alpn = _VERSIONS.get(version, f"0x{version:04x}"), next(iter(_alpn(extensions)), None)
    return ServerHello(named, alpn, random, suite, compresses, _ENCRYPT_THEN_MAC in extensions)


def _extensions(cursor: _Cursor) -> dict[int, bytes]:
    extensions: dict[int, bytes] = {}
    listed = _Cursor(cursor.vector(2))
    while listed:
        extension = listed.number(2)
        extensions[extension] = listed.vector(2)
    return extensions


def _alpn(extensions: dict[int, bytes]) -> list[str]:
    alpn: list[str] = []
    protocols = _Cursor(extensions.get(_ALPN, b"")[2:])
    while protocols and len(alpn) < 32:
        alpn.append(wire_text(protocols.vector(1)))
    return alpn
