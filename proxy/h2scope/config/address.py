"""Addresses: `host:port`, `[v6]:port`, `unix:PATH`, a bare port, or a URL."""

import ipaddress
from dataclasses import dataclass

_SCHEMES = {"http": False, "https": True, "unix": False, "unixs": True}


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0
    # A Unix socket's path, in place of host and port.
    path: str | None = None
    # What a URL's scheme said about TLS; None without one.
    tls: bool | None = None

    def __str__(self) -> str:
        if self.path is not None:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Reachable from this machine only."""
        if self.path is not None or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def parse_address(text: str) -> Address:
    """Raises `ValueError` in words for the user."""
    rest, tls = text.strip(), None
    if "\0" in rest:
        raise ValueError(f"{text!r} is not an address")
    scheme, colon, after = rest.partition(":")
    scheme = scheme.lower()
    if colon and scheme in ("unix", "unixs"):
        path = after.removeprefix("//")
        if not path:
            raise ValueError(f"{text!r} names no socket; write unix:/path/to/socket")
        return Address(path=path, tls=True if scheme == "unixs" else None)
    if after.startswith("//"):
        if scheme not in _SCHEMES:
            raise ValueError(f"{text!r} has the scheme {scheme!r}; use http://, https://, unix: or none")
        rest, tls = after[2:].rstrip("/"), _SCHEMES[scheme]
    if "@" in rest:
        raise ValueError("an address must not hold a user name or password")
    if "," in rest:
        raise ValueError(f"{text!r} is a list; give one address (a config file takes one listener a member)")

    host, _, port = rest.rpartition(":")
    if not (port.isascii() and port.isdigit()):
        raise ValueError(f"{text!r} does not end in a port; write host:port, [v6]:port or unix:PATH")
    if len(port) > 5 or int(port) > 65535:
        raise ValueError(f"{text!r} has a port above 65535")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        raise ValueError(f"{text!r} needs brackets round its IPv6 address, like [::1]:2379")
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name") from None
    return Address(host or "127.0.0.1", int(port), tls=tls)
