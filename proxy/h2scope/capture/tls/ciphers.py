"""The keys of one direction, and how they open a record (RFC 5246, 5288, 6655, 7366, 7905 and 8446)."""

from abc import ABC, abstractmethod
from functools import cached_property
from hmac import compare_digest
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESCCM, AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from h2scope.capture.tls.records import HEADER_SIZE
from h2scope.capture.tls.suites import Suite
from h2scope.events import Side
from h2scope.wire.tls import ServerHello

LAST_SEQUENCE = (1 << 64) - 1
_BLOCK = 16
_NONCE = 12
_EXPLICIT_NONCE = 8
_ANY_NONCE = bytes(_NONCE)
_FIRST_COUNTER = b"\0\0\0\1"


class Content(NamedTuple):
    kind: int
    data: bytes


class RecordKeys(ABC):
    @abstractmethod
    def open(self, record: bytes, sequence: int) -> Content | None:
        """None unless the record is authentic under these keys and this sequence number."""

    def tell_sequence(self, record: bytes) -> int | None:
        """What the record itself suggests. Only `open` proves it."""
        return None


class Tls13Keys(RecordKeys):
    def __init__(self, suite: Suite, secret: bytes) -> None:
        self.suite = suite
        self._secret = secret
        self._key = self._expand(b"key", suite.key_size)
        self._aead = _aead(suite, self._key)

    @cached_property
    def updated(self) -> "Tls13Keys":
        """The keys after a KeyUpdate."""
        return Tls13Keys(self.suite, self._expand(b"traffic upd", self.suite.hash.digest_size))

    def open(self, record: bytes, sequence: int) -> Content | None:
        nonce = (self._iv ^ sequence).to_bytes(_NONCE)
        try:
            inner = self._aead.decrypt(nonce, record[HEADER_SIZE:], record[:HEADER_SIZE]).rstrip(b"\0")
        except InvalidTag:
            return None
        return Content(inner[-1], inner[:-1]) if inner else Content(0, b"")

    def tell_sequence(self, record: bytes) -> int | None:
        """A GCM tag is a hash of the ciphertext, masked with the encrypted nonce.

        Sealing the same ciphertext under a nonce of our own gives the same hash under a known mask. That uncovers the
        record's mask, which decrypts to its nonce.
        """
        if self.suite.mode != "GCM" or len(record) < HEADER_SIZE + _BLOCK:
            return None
        header, ciphertext, tag = record[:HEADER_SIZE], record[HEADER_SIZE:-_BLOCK], record[-_BLOCK:]
        plain = self._aead.encrypt(_ANY_NONCE, ciphertext, None)[:-_BLOCK]
        own_tag = self._aead.encrypt(_ANY_NONCE, plain, header)[-_BLOCK:]
        # The hash of nothing is zero.
        own_mask = self._aead.encrypt(_ANY_NONCE, b"", None)
        mask = int.from_bytes(tag) ^ int.from_bytes(own_tag) ^ int.from_bytes(own_mask)
        block = Cipher(algorithms.AES(self._key), modes.ECB()).decryptor().update(mask.to_bytes(_BLOCK))
        if not block.endswith(_FIRST_COUNTER):
            return None
        sequence = int.from_bytes(block[:_NONCE]) ^ self._iv
        return sequence if sequence <= LAST_SEQUENCE else None

    @cached_property
    def _iv(self) -> int:
        return int.from_bytes(self._expand(b"iv", _NONCE))

    def _expand(self, label: bytes, size: int) -> bytes:
        info = size.to_bytes(2) + bytes([len(label) + 6]) + b"tls13 " + label + b"\0"
        return HKDFExpand(self.suite.hash, size, info).derive(self._secret)


class _AeadKeys(RecordKeys):
    def __init__(self, suite: Suite, key: bytes, iv: bytes) -> None:
        self._aead = _aead(suite, key)
        self._iv = iv
        self._start = HEADER_SIZE + _NONCE - len(iv)
        self._tag_size = suite.tag_size
        # How far the sender's nonces are ahead of its sequence numbers. Most count them up, some from a random start.
        self._lead = 0

    def open(self, record: bytes, sequence: int) -> Content | None:
        explicit, size = record[HEADER_SIZE : self._start], len(record) - self._start - self._tag_size
        if size < 0:
            return None
        nonce = self._iv + explicit if explicit else (int.from_bytes(self._iv) ^ sequence).to_bytes(_NONCE)
        try:
            data = self._aead.decrypt(nonce, record[self._start :], _pseudo_header(record, sequence, size))
        except InvalidTag:
            return None
        self._lead = int.from_bytes(explicit) - sequence
        return Content(record[0], data)

    def tell_sequence(self, record: bytes) -> int | None:
        explicit = record[HEADER_SIZE : self._start]
        return (int.from_bytes(explicit) - self._lead) & LAST_SEQUENCE if explicit else None


class _CbcKeys(RecordKeys):
    def __init__(self, suite: Suite, key: bytes, mac_key: bytes, encrypts_then_macs: bool) -> None:
        self._aes = algorithms.AES(key)
        self._digest = suite.mac
        self._mac_key = mac_key
        self._encrypts_then_macs = encrypts_then_macs

    def open(self, record: bytes, sequence: int) -> Content | None:
        body, mac_size = record[HEADER_SIZE:], self._digest.digest_size
        if self._encrypts_then_macs:
            signed, mac = body[:-mac_size], body[-mac_size:]
            data = self._decrypt(signed)
        else:
            plain = self._decrypt(body) or b""
            data = signed = plain[:-mac_size]
            mac = plain[-mac_size:]
        expected = _hmac(self._mac_key, self._digest, _pseudo_header(record, sequence, len(signed)) + signed)
        return Content(record[0], data) if data is not None and compare_digest(mac, expected) else None

    def _decrypt(self, body: bytes) -> bytes | None:
        if len(body) < 2 * _BLOCK or len(body) % _BLOCK:
            return None
        padded = Cipher(self._aes, modes.CBC(body[:_BLOCK])).decryptor().update(body[_BLOCK:])
        padding = padded[-1:] * (padded[-1] + 1)
        return padded[: -len(padding)] if padded.endswith(padding) else None


def tls12_keys(suite: Suite, master: bytes, client_random: bytes, hello: ServerHello, side: Side) -> RecordKeys:
    mac_size = suite.mac.digest_size if suite.mode == "CBC" else 0
    iv_size = _NONCE if suite.mode == "CHACHA20" else _NONCE - _EXPLICIT_NONCE
    sizes = (mac_size, suite.key_size, iv_size)
    block = _prf(master, suite.hash, b"key expansion" + hello.random + client_random, 2 * sum(sizes))
    parts = []
    for size in sizes:
        parts.append(block[:size] if side == "client" else block[size : 2 * size])
        block = block[2 * size :]
    mac_key, key, iv = parts
    return _CbcKeys(suite, key, mac_key, hello.encrypts_then_macs) if mac_size else _AeadKeys(suite, key, iv)


def _aead(suite: Suite, key: bytes) -> AESGCM | AESCCM | ChaCha20Poly1305:
    if suite.mode == "CCM":
        return AESCCM(key, suite.tag_size)
    return AESGCM(key) if suite.mode == "GCM" else ChaCha20Poly1305(key)


def _pseudo_header(record: bytes, sequence: int, size: int) -> bytes:
    return sequence.to_bytes(8) + record[:3] + size.to_bytes(2)


def _prf(secret: bytes, digest: hashes.HashAlgorithm, seed: bytes, size: int) -> bytes:
    output, link = b"", seed
    while len(output) < size:
        link = _hmac(secret, digest, link)
        output += _hmac(secret, digest, link + seed)
    return output


def _hmac(key: bytes, digest: hashes.HashAlgorithm, data: bytes) -> bytes:
    signer = hmac.HMAC(key, digest)
    signer.update(data)
    return signer.finalize()
