"""One listening address and its upstream: how it is set up, and its counters."""

from typing import Final

from h2scope.events import Certificate
from h2scope.state.observations import Successes
from h2scope.state.stream import Route

_CLOSES_SHOWN_A_SECOND: Final = 50


class Listener:
    def __init__(self, name: str, listen: str, upstream: str) -> None:
        self.name = name
        self.listen = listen
        self.upstream = upstream
        # In a capture: the address that answers in the upstream's place, since connections are redirected to it.
        self.sidecar = ""
        # Added to the host of each of its clients, if they are known to be other programs than those of the rest.
        self.client_label = ""
        self.ends_tls = False
        self.upstream_tls = False
        self.has_client_cert = False
        self.server_name: str | None = None
        # When the certificates in use expire, in Unix seconds, by role: listener, client, upstream.
        self.certificate_expiry: dict[str, float] = {}
        # The proxy's own, by role: listener, client.
        self.certificates: dict[str, Certificate] = {}
        self.routes: dict[str, Route] = {}
        # Those of gRPC again, by their `:path` as it is sent.
        self.grpc_routes: dict[bytes, Route] = {}
        self.connections = 0
        self.open_links = 0
        self.open_calls = 0
        self.ended_calls = 0
        # Of the connections that have closed; the open ones count their own.
        self.client_bytes = 0
        self.upstream_bytes = 0
        self.last_connected_at = 0.0
        # When a capture last missed frames on one of its connections, and last had bytes from its server.
        self.missed_at = 0.0
        self.heard_at = 0.0
        # The id of the server that last answered here, if its system tells; else 0.
        self.node = 0
        # The system whose API clients have called here.
        self.system = ""
        # Made from the routes when it is wanted, and dropped at the next success.
        self.successes: Successes | None = None
        self._closes_since = -1.0
        self._closes = 0

    def wants_uneventful_close(self, now: float) -> bool:
        """Like successes, connections on which all went well are only sampled for diagnosis."""
        if now - self._closes_since >= 1.0:
            self._closes_since = now
            self._closes = 0
        self._closes += 1
        return self._closes <= _CLOSES_SHOWN_A_SECOND
