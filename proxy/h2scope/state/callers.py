"""Who a client is, across its connections."""

from functools import lru_cache
from typing import NamedTuple

from h2scope.events import TlsFacts


class Caller(NamedTuple):
    """Two programs on one host that have the same certificate and user agent cannot be told apart."""

    # Of its certificate, if the proxy saw one.
    subject: str
    # Its address without the port, which is new for each connection.
    host: str
    agent: str

    def __str__(self) -> str:
        return " ".join(filter(None, (self.subject, self.host, self.agent and f"({self.agent})")))


# The connections of one client then share an object, and are told to be alike at a glance.
_shared_caller = lru_cache(maxsize=256)(Caller)


def caller_of(address: str, tls: TlsFacts | None = None, agent: str = "", label: str = "") -> Caller:
    host, _, port = address.rpartition(":")
    certificate = tls and (tls.certificate if tls.mode == "terminated" else tls.client_certificate)
    return _shared_caller(
        certificate.subject if certificate else "", (host if host and port.isdigit() else address) + label, agent
    )
