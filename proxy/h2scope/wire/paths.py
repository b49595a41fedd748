"""What may be told of a URL path. Any segment can be a key or a token, so only known and very short words are kept."""

import re
from collections.abc import Collection, Sequence

HIDDEN = "*"
_COMMON_WORDS = frozenset((
    ".well-known", "actuator", "config", "favicon.ico", "graphql", "health", "healthcheck", "healthy", "healthz",
    "index.html", "liveness", "members", "metrics", "openapi", "prometheus", "readiness", "readyz", "robots.txt",
    "service", "status", "stream", "version", "-",
))  # fmt: skip
# A word that is too short to be a secret, or the version of an API.
_HARMLESS = re.compile(r"[a-z]{0,5}|v[0-9]{1,2}(?:(?:alpha|beta)[0-9]?)?")
_GRPC_METHOD = re.compile(r"(?:[a-z][a-z0-9_]*\.)+[A-Z][A-Za-z0-9_]*/[A-Z][A-Za-z0-9_]*")
# A method that was written with a dot in place of its slash, or a service alone.
_DOTTED_NAME = re.compile(r"/?(?:[a-z][a-z0-9_]*\.)+[A-Z][A-Za-z]*(?:\.[A-Z][A-Za-z]*)?/?")
_CREDENTIAL = re.compile(rb"auth(?!ority)|token|key|secret|cookie|pass|credential|session|jwt|signature|-bin$")
_WORD = re.compile(r"[^\s,;=&]{6,}")
_SCHEMES = ("bearer", "digest", "negotiate")
_MOST_WORDS, _LONGEST_VALUE = 64, 4096


def keep_known(path: str, words: Collection[str] = _COMMON_WORDS) -> str:
    return "/".join(own if own in words or _HARMLESS.fullmatch(own) else HIDDEN for own in path.split("/"))


def http_name(path: str) -> str:
    """For a path that no system knows."""
    return keep_known("/".join(path.split("/", 3)[:3])) if path.startswith("/") else "/"


def grpc_name(path: str) -> str:
    """A service and a method are names. More than that is a prefix or a suffix, as a gateway can ask for."""
    slashes = path.strip("/").count("/")
    if slashes == 1 or _DOTTED_NAME.fullmatch(path):
        return path
    if slashes == 0:
        return keep_known(path)
    prefix, service, method = path.rsplit("/", 2)
    return f"{keep_known(prefix)}/{service}/{method}" if _GRPC_METHOD.fullmatch(f"{service}/{method}") else _named(path)


def without_echoes(text: str, path: str, name: str, fields: Sequence[tuple[bytes, bytes, bool]]) -> str:
    """A server's error text, less what it repeats of the request's hidden segments, query and credentials."""
    for segment in sorted(set(path.split("/")) - set(name.split("/")) - {""}, key=len, reverse=True)[:_MOST_WORDS]:
        if segment in text:
            text = re.sub(rf"(?<=/){re.escape(segment)}(?!\w)|(?<!\w){re.escape(segment)}(?=/)", HIDDEN, text)
    values = [
        value.partition(b"?")[2] if header == b":path" else value
        for header, value, _ in fields
        if header == b":path" or _CREDENTIAL.search(header)
    ]
    words = _WORD.findall(b" ".join(values)[:_LONGEST_VALUE].decode("latin-1"))
    for word in sorted(words[:_MOST_WORDS], key=len, reverse=True):
        if word.lower() not in _SCHEMES:
            text = text.replace(word, HIDDEN)
    return text


def _named(path: str) -> str:
    found = _GRPC_METHOD.match(path, 1)
    return f"/{found[0]}/{HIDDEN}" if found and path[found.end() :].startswith("/") else http_name(path)
