"""One listener: accepts clients, sets each connection up, and hands it to the reactor."""

import socket
from time import monotonic

import trio

from h2scope.config.address import parse_address
from h2scope.config.load import upstream_of
from h2scope.config.model import ListenerConfig
from h2scope.connection.core import Connection
from h2scope.connection.interpreter import Interpreter
from h2scope.events import ListenerInfo
from h2scope.relay import sockets
from h2scope.relay.closing import close_now
from h2scope.relay.credentials import Credentials
from h2scope.relay.leg import Leg
from h2scope.relay.reactor import Reactor
from h2scope.relay.setup import Setup, SetupFailed
from h2scope.rules.book import RuleBook
from h2scope.transport import reason

_ACCEPTS_A_TURN = 8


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
        self._sockets: list[socket.socket] = []

    def bind(self) -> None:
        self._sockets = sockets.listen_on(parse_address(self.listener.listen), "--listen")
        self.listener.listen = sockets.address_text(self._sockets[0].getsockname())

    def unbind(self) -> None:
        for sock in self._sockets:
            sockets.stop_listening(sock)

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

    async def serve(self, reactor: Reactor, connections: trio.Nursery) -> None:
        """Accept until cancelled. Connections are set up in `connections`, so that they outlive this."""
        dialer = sockets.Dialer(self.upstream.address, self._config.connect_timeout, connections)
        try:
            async with trio.open_nursery() as nursery:
                for sock in self._sockets:
                    nursery.start_soon(self._accept, sock, reactor, dialer, connections)
        finally:
            self.unbind()

    async def _accept(
        self, sock: socket.socket, reactor: Reactor, dialer: sockets.Dialer, connections: trio.Nursery
    ) -> None:
        scope = self._scope
        while True:
            await trio.lowlevel.wait_readable(sock)
            for _ in range(_ACCEPTS_A_TURN):
                try:
                    accepted, address = sock.accept()
                except OSError as error:
                    if error.errno in sockets.EXHAUSTED:
                        scope.passed_limit("connections", f"new clients wait: {reason(error)}", monotonic())
                        reactor.nudge()
                        await trio.sleep(0.1)
                    break
                sockets.tune(accepted, self._config.tcp_keepalive)
                client = Leg("client", accepted)
                if len(scope.links) + reactor.closing // 2 >= scope.limits.connections:
                    scope.passed_limit("connections", "new clients are reset", monotonic())
                    close_now(client, reset=True)
                else:
                    link = scope.add_link(self.listener, sockets.address_text(address), monotonic())
                    connection = Connection(self._interpreter, link, self._rules)
                    connections.start_soon(self._set_up, connection, client, reactor, dialer)
            reactor.nudge()

    async def _set_up(self, connection: Connection, client: Leg, reactor: Reactor, dialer: sockets.Dialer) -> None:
        setup = Setup(self._config, self.upstream, self.credentials, dialer, connection, client)
        try:
            await setup.run()
            assert setup.upstream is not None
            reactor.add(connection, client, setup.upstream)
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
        except trio.Cancelled:
            connection.abort("reset", monotonic(), "h2scope is stopping")
            for leg in filter(None, (client, setup.upstream)):
                leg.socket.close()
            raise
        for leg in filter(None, (client, setup.upstream)):
            # A side whose handshake failed has an alert to read, which a reset could destroy.
            failed = connection.link.peer(leg.side).closed == "error"
            if failed:
                leg.shut_down(abruptly=True)
            reactor.close(leg, reset=not failed and connection.close_to_send(leg.side) != "fin")
        reactor.nudge()
