"""From an accepted socket to two legs that are ready to relay: the dial, and the handshakes if the proxy ends TLS."""

import math
import socket
import ssl
from time import monotonic

from h2scope.config.model import ListenerConfig, Upstream
from h2scope.connection.core import Connection
from h2scope.events import CloseKind, Sender, TlsFacts
from h2scope.relay import sockets
from h2scope.relay.credentials import Credentials
from h2scope.relay.dialer import Dialer
from h2scope.relay.errands import TIMED_OUT, Allowance, Errand, Wait
from h2scope.relay.failures import LoopError, SetupFailed
from h2scope.relay.leg import Leg
from h2scope.relay.poller import WRITE
from h2scope.relay.tls_session import TlsSession
from h2scope.state.link import OPENING_BYTES
from h2scope.transport import note_failure, note_success, reason
from h2scope.wire import first_bytes, tls
from h2scope.wire.certificates import describe_certificate

# How long a plaintext client has to show which protocol to ask a TLS upstream for.
_FIRST_BYTES_PATIENCE = 1.0
_FIRST_BYTES = 1024
_LONGEST_OPENING = 200_000
_LONGEST_OPENING_WHEN_TIGHT = 8192
_ALPN_OF = {"h2": ["h2"], "http1": ["http/1.1"]}


class Setup:
    def __init__(
        self, config: ListenerConfig, target: Upstream, credentials: Credentials, dialer: Dialer,
        connection: Connection, client: Leg,
    ) -> None:  # fmt: skip
        self.config = config
        self.target = target
        self.credentials = credentials
        self.dialer = dialer
        self.connection = connection
        self.client = client
        self.upstream: Leg | None = None
        self._link = connection.link
        self._buffers = connection.scope.buffers

    def run(self) -> Errand[None]:
        """Raises `SetupFailed`."""
        if self.credentials.for_clients is not None:
            yield from self._end_tls(self.credentials.for_clients)
        elif self.target.tls:
            yield from self._originate_tls()
        else:
            yield from self._dial()

    def _dial(self) -> Errand[Leg]:
        try:
            sock = yield from self.dialer.dial()
        except ConnectionResetError:
            self._link.connected = True
            raise SetupFailed("upstream", "reset") from None
        except OSError as error:
            by: Sender = "proxy" if isinstance(error, LoopError) or error.errno in sockets.EXHAUSTED else "upstream"
            raise SetupFailed(by, "error", reason(error)) from None
        self.upstream = Leg("upstream", sock, self._buffers)
        self.connection.connected(monotonic())
        return self.upstream

    def _end_tls(self, context: ssl.SSLContext) -> Errand[None]:
        """The upstream is offered the client's ALPN list, and the client is given the upstream's choice."""
        clear, records, hello = yield from self._read_client_hello()
        facts = self._link.client.tls = TlsFacts(
            mode="terminated", server_name=hello.server_name, alpn_offered=hello.alpn
        )
        offered = [name for name in hello.alpn if name.isascii() and 0 < len(name) < 256]
        upstream = yield from self._dial()
        # A system's own byte ahead of the hello announces TLS, so a plaintext upstream does not get it.
        announces_tls = any(not prefix.startswith("proxy-") for prefix in self._link.prefixes)
        upstream.write_raw(clear[:-1] if announces_tls and not self.target.tls else clear)
        if self.target.tls:
            chosen = yield from self._shake_hands_upstream(upstream, offered)
        else:
            chosen = next((name for name in (self.config.listen_alpn, "h2", "http/1.1") if name in offered), None)
        self.client.tls = session = TlsSession(context, None)
        session.incoming.write(records)
        yield from self._shake_hands(self.client, session, facts, context, [chosen] if chosen else [])
        self.client.set_unread(b"")

    def _read_client_hello(self) -> Errand[tuple[bytes, bytes, tls.ClientHello]]:
        """What came ahead of TLS, the records so far, and the hello in them."""
        data, allowance = b"", Allowance(self.config.handshake_timeout)
        while (opening := self.connection.interpreter.classify(data, self._is_enough(data))) is None:
            data += yield from self._read(self.client, allowance)
            self.client.set_unread(data)
        if opening.speaks != "tls":
            self.connection.receive("client", data, monotonic())
            self.connection.data_to_send("upstream")  # it was only shown, to be named
            raise SetupFailed("proxy", "fin", "this listener ends TLS, and the client did not speak it")
        self._link.prefixes += opening.prefixes
        reader, records = tls.RecordReader(), data[opening.offset :]
        messages = reader.feed(records)
        while not messages and not reader.finished and not self._is_enough(records):
            more = yield from self._read(self.client, allowance)
            messages, records = reader.feed(more), records + more
            self.client.set_unread(records)
        hello = messages[0] if messages and isinstance(messages[0], tls.ClientHello) else tls.ClientHello(None, [], [])
        return data[: opening.offset], records, hello

    def _is_enough(self, opening: bytes) -> bool:
        if len(opening) > _LONGEST_OPENING_WHEN_TIGHT and self._buffers.is_tight():
            raise SetupFailed("proxy", "reset", "its TLS hello is very large, and the proxy's buffers are full")
        return len(opening) > _LONGEST_OPENING

    def _originate_tls(self) -> Errand[None]:
        upstream = yield from self._dial()
        yield from self._hear_client()
        if self._link.client.bytes == 0:
            # Perhaps the server speaks first. If the client does after all, the choice of no ALPN may be wrong.
            yield from self._shake_hands_upstream(upstream, [])
            if (yield from self._upstream_speaks_first(upstream)):
                return
            yield from self._hear_client()
            if self._link.client.speaks != "h2":
                return
            upstream.close()
            self.upstream = None
            upstream = yield from self._dial()
        yield from self._shake_hands_upstream(upstream, _ALPN_OF.get(self._link.client.speaks, []))

    def _hear_client(self) -> Errand[None]:
        allowance = Allowance(_FIRST_BYTES_PATIENCE)
        while not self._link.client.speaks and not self.connection.finished:
            timed_out = (yield Wait(allowance, (self.client.fd,))) == TIMED_OUT
            if not self._has_more(self.client) and (timed_out or self._link.client.bytes):
                return  # if it has closed, the relay will find that
            self.connection.receive(
                "client", (yield from self._read(self.client, allowance, _FIRST_BYTES)), monotonic()
            )

    def _upstream_speaks_first(self, upstream: Leg) -> Errand[bool]:
        assert upstream.tls is not None
        plain = upstream.tls.decrypt(b"")
        while not (plain or upstream.tls.peer_closed or upstream.tls.error):
            if (yield Wait(Allowance(math.inf), (self.client.fd, upstream.fd))) == self.client.fd:
                return False
            if not self._has_more(upstream):
                break
            plain = upstream.tls.decrypt((yield from self._read(upstream, Allowance(math.inf))))
        self.connection.receive("upstream", plain, monotonic())
        return True

    def _shake_hands_upstream(self, upstream: Leg, offered: list[str]) -> Errand[str | None]:
        context, name = self.credentials.for_upstream, self.target.expected_name
        assert context is not None
        facts = self._link.upstream.tls = TlsFacts(mode="terminated", server_name=name, alpn_offered=offered)
        context.set_alpn_protocols(offered)
        upstream.tls = TlsSession(context, name)
        yield from self._shake_hands(upstream, upstream.tls, facts, context, offered)
        self.credentials.note_expiry("upstream", facts.certificate)
        return facts.alpn

    def _shake_hands(
        self, leg: Leg, session: TlsSession, facts: TlsFacts, context: ssl.SSLContext, alpn: list[str]
    ) -> Errand[None]:
        heard, allowance = b"", Allowance(self.config.handshake_timeout)
        while not facts.negotiated:
            context.set_alpn_protocols(alpn)
            try:
                session.shake_hands()
                note_success(facts, session.tls)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                self._note_other_protocol(leg, heard)
                if session.shown:
                    facts.certificate = describe_certificate(tls.first_certificate(session.shown[4:]))
                raise SetupFailed(leg.side, "error", note_failure(facts, leg.side, error)) from None
            finally:
                leg.write_raw(session.outgoing.read())
            while leg.backlog:
                if (yield Wait(allowance, (leg.fd,), WRITE)) == TIMED_OUT:
                    raise self._too_slow(leg)
                leg.flush()
            if not facts.negotiated:
                data = yield from self._read(leg, allowance)
                heard = (heard + data)[:OPENING_BYTES]
                session.incoming.write(data)

    def _note_other_protocol(self, leg: Leg, heard: bytes) -> None:
        speaks = first_bytes.classify_upstream(heard) or "opaque"
        if leg is self.upstream and heard and speaks != "tls":
            self._link.upstream.opening, self._link.upstream.speaks = heard, speaks

    def _too_slow(self, leg: Leg) -> SetupFailed:
        if facts := self._link.peer(leg.side).tls:
            facts.error = "HANDSHAKE_TIMEOUT"
        return SetupFailed(leg.side, "error", "TLS: the handshake timed out")

    def _read(self, leg: Leg, allowance: Allowance, size: int = 8192) -> Errand[bytes]:
        """It waits first, even if there is data: so each step of a handshake takes a turn of its own."""
        how: CloseKind | None = None
        while how is None:
            if allowance.seconds <= 0 and not self._has_more(leg):
                raise self._too_slow(leg)
            yield Wait(allowance, (leg.fd,))
            try:
                if data := leg.socket.recv(size):
                    return data
                how = "fin"
            except BlockingIOError:
                pass
            except OSError:
                how = "reset"
        leg.at_end = True
        facts = self._link.peer(leg.side).tls
        if facts is None or facts.negotiated:
            raise SetupFailed(leg.side, how)
        facts.error = "UNEXPECTED_EOF_WHILE_READING"
        raise SetupFailed(leg.side, "error", "TLS: it closed the connection during the handshake")

    def _has_more(self, leg: Leg) -> bool:
        try:
            return bool(leg.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False
