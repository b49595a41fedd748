"""What a connection speaks, told from its first bytes however they are split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h2scope.wire import frames

_PROXY_V2 = b"\r\n\r\n\x00\r\nQUIT\n"
_PROXY_V1_LONGEST = 107
_VERBS = (b"GET ", b"PUT ", b"POST ", b"HEAD ", b"DELETE ", b"PATCH ", b"OPTIONS ", b"CONNECT ", b"TRACE ")
_TLS_HANDSHAKE = b"\x16\x03"


class Speech(NamedTuple):
    """A protocol: its name in words, the plain one that it carries, and whether a client ends its request with FIN."""

    spoken: str
    speaks: str = "opaque"
    half_closes: bool = False


PLAIN_PROTOCOLS = {
    "h2": Speech("plaintext HTTP/2", "h2"),
    "http1": Speech("plaintext HTTP/1", "http1"),
    "tls": Speech("TLS", "tls"),
    "opaque": Speech("an unknown protocol"),
}


@dataclass(frozen=True)
class Opening:
    """`speaks` (h2, http1, tls or opaque) begins at `offset`, after the `prefixes`. `protocol` names the whole."""

    speaks: str
    protocol: str
    prefixes: tuple[str, ...] = ()
    offset: int = 0

    def after(self, prefix: str, size: int, protocol: str | None = None) -> Opening:
        return Opening(self.speaks, protocol or self.protocol, (prefix, *self.prefixes), self.offset + size)


OPAQUE = Opening("opaque", "opaque")
# Knows a system's own protocols. It gives OPAQUE for any other, and None while more bytes could change that.
Recogniser = Callable[[bytes], Opening | None]


def classify_client(data: bytes, own: Sequence[Recogniser], final: bool = False) -> Opening | None:
    """None while more bytes could change the answer. With `final`, no more will come."""
    opening = _behind_proxy_header(data, own)
    return OPAQUE if opening is None and final else opening


def classify_upstream(data: bytes) -> str | None:
    """h2, http1, tls or opaque; None while that is open."""
    if data.startswith(b"HTTP/1."):
        return "http1"
    if data[:2] in (_TLS_HANDSHAKE, b"\x15\x03"):
        return "tls"
    if len(data) < frames.HEADER_SIZE:
        return None
    # A server that dislikes the preface may open with GOAWAY.
    is_h2 = data[0] == 0 and data[3] in (frames.SETTINGS, frames.GOAWAY) and frames.read_u31(data, 5) == 0
    return "h2" if is_h2 else "opaque"


def _behind_proxy_header(data: bytes, own: Sequence[Recogniser]) -> Opening | None:
    if _could_become(data, b"PROXY ", _PROXY_V2):
        return None
    if data.startswith(b"PROXY "):
        name, size = "proxy-v1", data.find(b"\r\n", 0, _PROXY_V1_LONGEST) + 2
        if size == 1:
            return None if len(data) < _PROXY_V1_LONGEST else OPAQUE
    elif data.startswith(_PROXY_V2):
        name, size = "proxy-v2", 16 + int.from_bytes(data[14:16], "big")
    else:
        return _recognised(data, own)
    rest = _recognised(data[size:], own)
    return rest and rest.after(name, size)


def proxy_header_name(data: bytes) -> str | None:
    """For a connection that ended before anything followed its PROXY header."""
    return "proxy-v1" if data.startswith(b"PROXY ") else "proxy-v2" if data.startswith(_PROXY_V2) else None


def _recognised(data: bytes, own: Sequence[Recogniser]) -> Opening | None:
    for recognise in own if data else ():
        if (opening := recognise(data)) != OPAQUE:
            return opening
    return classify_plain(data)


def classify_plain(data: bytes) -> Opening | None:
    for speaks, starts in (("h2", (frames.PREFACE,)), ("tls", (_TLS_HANDSHAKE,)), ("http1", _VERBS)):
        if data.startswith(starts):
            return Opening(speaks, speaks)
    return None if _could_become(data, frames.PREFACE, _TLS_HANDSHAKE, *_VERBS) else OPAQUE


def _could_become(data: bytes, *starts: bytes) -> bool:
    return any(len(data) < len(start) and start.startswith(data) for start in starts)
