"""One listener: accepts clients, sets each connection up, and hands it to the reactor."""

import contextlib
import math
import socket
import threading
from collections.abc import Sequence
from time import monotonic

from h2scope.config.address import parse_address
from h2scope.config.errors import ConfigError
from h2scope.config.load import upstream_of
from h2scope.config.model import ListenerConfig
from h2scope.connection.core import Connection
from h2scope.connection.interpreter import Interpreter
from h2scope.events import ListenerInfo
from h2scope.relay import sockets
from h2scope.relay.closing import close_now
from h2scope.relay.credentials import Credentials
from h2scope.relay.dialer import Dialer
from h2scope.relay.errands import Allowance, Errand, Wait
from h2scope.relay.failures import SetupFailed
from h2scope.relay.leg import Leg
from h2scope.relay.reactor import STOPPING, Reactor
from h2scope.relay.resolver import Resolver
from h2scope.relay.setup import Setup
from h2scope.relay.turns import WorkLine
from h2scope.rules.book import RuleBook
from h2scope.transport import reason

_ACCEPTS_A_TURN = 8
_OUT_OF_DESCRIPTORS = 0.1
_LOOK_UP_AT_START = 1.0


class Server:
    def __init__(self, interpreter: Interpreter, rules: RuleBook, config: ListenerConfig) -> None:
        assert config.listen is not None
        scope = interpreter.scope
        self.upstream = upstream_of(config)
        self.listener = listener = scope.add_listener(config.name, config.listen, str(self.upstream.address))
        listener.ends_tls = bool(config.listen_cert)
        listener.upstream_tls = self.upstream.tls
        listener.has_client_cert = bool(config.cert)
        listener.server_name = config.server_name
        self.credentials = Credentials(config, self.upstream, listener)
        self._scope = scope
        self._interpreter = interpreter
        self._rules = rules
        self._config = config
        self._resolver = Resolver(self.upstream.address, config.connect_timeout)
        self._sockets: list[socket.socket] = []
        self._port = 0
        # Every listener of this process, with this one.
        self._servers: Sequence[Server] = ()
        # A storm on one listener does not keep the clients of another from connecting.
        self._line = WorkLine("setups")
        self._accepting: list[int] = []

    def bind(self) -> None:
        self._sockets = sockets.listen_on(parse_address(self.listener.listen), "--listen")
        self.listener.listen = sockets.address_text(self._sockets[0].getsockname())
        self._port = parse_address(self.listener.listen).port
        for sock in self._sockets:
            sockets.tune(sock, sockets.tcp_options(self._config.tcp_keepalive))

    def unbind(self) -> None:
        self._stop_listening()
        if self.credentials.secrets is not None:
            self.credentials.secrets.flush()

    def _stop_listening(self) -> None:
        while self._sockets:
            sockets.stop_listening(self._sockets.pop())

    def refuse_a_loop(self, servers: Sequence["Server"]) -> None:
        """Once all are bound. A name that is slow to resolve, or changes later, is caught when it is dialled."""
        self._servers = servers
        resolver = self._resolver
        if resolver.is_name and any(server._port == resolver.address.port for server in servers):
            thread = threading.Thread(target=self._look_up_quietly, daemon=True)
            thread.start()
            thread.join(_LOOK_UP_AT_START)
        if resolver.endpoints and all(map(self._leads_back, resolver.endpoints)):
            raise ConfigError(f"the upstream {resolver.address} leads back to {self.listener.listen}, which would loop")

    def info(self) -> ListenerInfo:
        listener, lent = self.listener, self.credentials.lent
        return ListenerInfo(
            name=listener.name,
            listen=listener.listen,
            upstream=listener.upstream,
            ends_tls=listener.ends_tls,
            upstream_tls=listener.upstream_tls,
            lends_identity=lent.subject if lent else None,
        )

    def serve(self, reactor: Reactor) -> None:
        dialer = Dialer(self._scope, self._config, self._resolver, self._leads_back, reactor, self._line)
        start = reactor.pump.errands.start
        self._accepting = [start(self._accept(sock, reactor, dialer), self._line) for sock in self._sockets]

    def stop_accepting(self, reactor: Reactor) -> None:
        for number in self._accepting:
            reactor.pump.errands.cancel(number)
        self._stop_listening()

    def _look_up_quietly(self) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            self._resolver.look_up_now()

    def _leads_back(self, endpoint: sockets.Endpoint, passed: tuple["Server", ...] = ()) -> bool:
        """One listener may well be the upstream of another, so this follows them as far as they go."""
        port = 0 if isinstance(endpoint[1], str) else endpoint[1][1]
        for server in self._servers:
            if server._port == port and any(sockets.reaches(endpoint, sock) for sock in server._sockets):
                onward = () if server in passed else server._resolver.endpoints
                return server is self or any(self._leads_back(each, (*passed, server)) for each in onward)
        return False

    def _accept(self, sock: socket.socket, reactor: Reactor, dialer: Dialer) -> Errand[None]:
        scope, family, readable = self._scope, int(sock.family), Wait(Allowance(math.inf), (sock.fileno(),))
        while True:
            yield readable
            for _ in range(_ACCEPTS_A_TURN):
                try:
                    accepted, address = sockets.accept(sock, family)
                except OSError as error:
                    if error.errno in sockets.EXHAUSTED:
                        scope.passed_limit("connections", f"new clients wait: {reason(error)}", monotonic())
                        yield Wait(Allowance(_OUT_OF_DESCRIPTORS))
                    break
                try:
                    self._admit(accepted, address, reactor, dialer)
                except Exception as error:
                    scope.internal_error("accept", error, monotonic())

    def _admit(self, accepted: sockets.Socket, address: str, reactor: Reactor, dialer: Dialer) -> None:
        scope = self._scope
        client = Leg("client", accepted, scope.buffers)
        if len(scope.links) + reactor.closing // 2 >= scope.limits.connections:
            scope.passed_limit("connections", "new clients are reset", monotonic())
            close_now(client, reset=True)
        else:
            connection = Connection(self._interpreter, scope.add_link(self.listener, address, monotonic()), self._rules)
            reactor.pump.errands.start(self._set_up(connection, client, reactor, dialer), self._line)

    def _set_up(self, connection: Connection, client: Leg, reactor: Reactor, dialer: Dialer) -> Errand[None]:
        setup = Setup(self._config, self.upstream, self.credentials, dialer, connection, client)
        try:
            yield from setup.run()
            assert setup.upstream is not None
            reactor.pump.add(connection, client, setup.upstream, monotonic())
            return
        except SetupFailed as failure:
            if failure.by == "proxy":
                connection.abort(failure.how, monotonic(), failure.why)
            else:
                connection.closed(failure.by, failure.how, monotonic(), failure.why)
                connection.abandon(monotonic())
        except Exception as error:
            self._scope.internal_error("setup", error, monotonic(), connection.link)
            connection.abort("reset", monotonic(), "an internal error")
        except GeneratorExit:
            connection.abort("reset", monotonic(), STOPPING)
            for leg in filter(None, (client, setup.upstream)):
                leg.close()
            raise
        for leg in filter(None, (client, setup.upstream)):
            # A side whose handshake failed has an alert to read, which a reset could destroy.
            failed = connection.link.peer(leg.side).closed == "error"
            if failed:
                leg.shut_down(abruptly=True)
            reactor.close(leg, reset=not failed and connection.close_to_send(leg.side) != "fin")
