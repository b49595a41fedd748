"""What is wrong with a request's headers, by RFC 9113 and by gRPC's protocol. No value that can be a secret is told."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from h2scope.wire.text import wire_text

_PSEUDO = (b":method", b":scheme", b":path", b":authority", b":protocol")
_CONNECTION_HEADERS = (b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade")
_NAME = re.compile(rb":?[!#$%&'*+.^_`|~0-9a-z-]+")
_BAD_VALUE = re.compile(rb"[\0\r\n]|\A[ \t]|[ \t]\Z")
_GRPC_NAME = re.compile(rb":?[0-9a-z_.-]+")
_GRPC_VALUE = re.compile(rb"[ -~]*")
_BASE64 = re.compile(rb"[A-Za-z0-9+/=, ]*")
_GRPC_PATH = re.compile(rb"/[^/?]+/[^/?]+")
_TIMEOUT = re.compile(rb"[0-9]{1,8}[HMSmun]")
_MOST = 4


class Flaw(NamedTuple):
    name: str
    header: str
    # What the client sends, and what is wrong with that.
    words: str
    # Many servers let it pass.
    is_minor: bool = False


def flaws_of(fields: Sequence[tuple[bytes, bytes, bool]], is_grpc: bool) -> tuple[Flaw, ...]:
    """Of an HTTP/2 request, the gravest first."""
    found = [*_against_http2(fields), *(_against_grpc(fields) if is_grpc else ())]
    return tuple(sorted(found, key=lambda flaw: flaw.is_minor)[:_MOST])


def _against_http2(fields: Sequence[tuple[bytes, bytes, bool]]) -> Iterator[Flaw]:
    values, after_regular = {name: value for name, value, _ in fields}, False
    for name, value, _ in fields:
        shown = wire_text(name, 64)
        if name.endswith(b"-bin") and value.startswith(b"\0"):
            pass  # raw bytes, which two peers on gRPC's C core agree to send
        elif name in _CONNECTION_HEADERS:
            yield Flaw("forbidden-header", shown, f"header `{shown}`, which HTTP/2 forbids")
        elif name == b"te" and value != b"trailers":
            yield Flaw("forbidden-header", shown, "header `te`, in which HTTP/2 forbids any value but `trailers`")
        elif not _NAME.fullmatch(name):
            why = "has capitals" if _NAME.fullmatch(name.lower()) else "has a character that no name may have"
            yield Flaw("bad-header-name", shown, f"header `{shown}`, which HTTP/2 forbids: its name {why}")
        elif _BAD_VALUE.search(value):
            why = "has a line break or a NUL, or white space at an end"
            yield Flaw("bad-header-value", shown, f"header `{shown}`, whose value {why}")
        elif name.startswith(b":") and (after_regular or name not in _PSEUDO):
            why = "comes after ordinary headers" if name in _PSEUDO else "no request may have"
            yield Flaw("bad-pseudo-header", shown, f"pseudo-header `{shown}`, which {why}")
        after_regular = after_regular or not name.startswith(b":")
    counts = Counter(name for name, _, _ in fields)
    for name in _PSEUDO:
        is_needed = name in _PSEUDO[:3] and values.get(b":method") != b"CONNECT"
        if counts[name] > 1 or (is_needed and not values.get(name)):
            words = f"request, which has {'more than one' if counts[name] > 1 else 'no'} `{name.decode()}`"
            yield Flaw("bad-pseudo-header", name.decode(), words)
    if values.get(b":path", b"/")[:1] not in (b"/", b"*", b""):
        yield Flaw("bad-path", ":path", "`:path`, which does not begin with a slash")
    yield from _against_authority(values.get(b":authority"), values.get(b"host"))


def _against_authority(authority: bytes | None, host: bytes | None) -> Iterator[Flaw]:
    if not (authority or host):
        yield Flaw("bad-authority", ":authority", "request, which has no `:authority`", is_minor=True)
    elif authority and (b"@" in authority or b" " in authority):
        yield Flaw("bad-authority", ":authority", ":authority, which holds a user name or a space")
    elif authority and (b"/" in authority or b"%" in authority):
        words = f":authority, which is a path and not a host name ({wire_text(authority, 100)})"
        yield Flaw("authority-is-a-path", ":authority", words)
    elif authority and host and authority.lower() != host.lower():
        yield Flaw("bad-authority", "host", "header `host`, which differs from its `:authority`", is_minor=True)


def _against_grpc(fields: Sequence[tuple[bytes, bytes, bool]]) -> Iterator[Flaw]:
    values = {name: value for name, value, _ in fields}
    if values.get(b":method", b"POST") != b"POST":
        yield Flaw("not-a-post", ":method", f"method {wire_text(values[b':method'], 16)}, where gRPC requires POST")
    if (path := values.get(b":path", b"")).startswith(b"/") and not _GRPC_PATH.fullmatch(path):
        yield Flaw("bad-path", ":path", "`:path`, which is not of the form /package.Service/Method")
    if b"te" not in values:
        yield Flaw("te-missing", "te", "request, which lacks the header `te: trailers`", is_minor=True)
    if not _TIMEOUT.fullmatch(timeout := values.get(b"grpc-timeout", b"1S")):
        words = f"`grpc-timeout` of `{wire_text(timeout, 24)}`, which is not up to eight digits and a unit"
        yield Flaw("bad-grpc-timeout", "grpc-timeout", words)
    for name, value, _ in fields:
        shown = wire_text(name, 64)
        if _BAD_VALUE.search(value) or not _NAME.fullmatch(name):
            continue
        if not _GRPC_NAME.fullmatch(name):
            yield Flaw("bad-header-name", shown, f"header `{shown}`, whose name gRPC does not allow", is_minor=True)
        elif name.endswith(b"-bin") and not _BASE64.fullmatch(value):
            yield Flaw("bad-header-value", shown, f"header `{shown}`, whose value is not base64")
        elif not _GRPC_VALUE.fullmatch(value):
            yield Flaw("bad-header-value", shown, f"header `{shown}`, whose value is not ASCII", is_minor=True)
