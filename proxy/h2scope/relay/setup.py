"""From an accepted socket to two legs that are ready to relay: the dial, and the handshakes if the proxy ends TLS."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

import trio
from trio.lowlevel import wait_readable, wait_writable

from h2scope.config.model import ListenerConfig, Upstream
from h2scope.connection.core import Connection
from h2scope.events import CloseKind, Sender, TlsFacts
from h2scope.relay import sockets
from h2scope.relay.credentials import Credentials
from h2scope.relay.leg import Leg
from h2scope.relay.tls_session import TlsSession
from h2scope.state.link import OPENING_BYTES
from h2scope.transport import note_failure, note_success, reason
from h2scope.wire import first_bytes, tls
from h2scope.wire.certificates import describe_certificate

# How long a plaintext client has to show which protocol to ask a TLS upstream for.
_FIRST_BYTES_PATIENCE = 1.0
_LONGEST_OPENING = 200_000
_ALPN_OF = {"h2": ["h2"], "http1": ["http/1.1"]}


class SetupFailed(Exception):
    def __init__(self, by: Sender, how: CloseKind, why: str | None = None) -> None:
        self.by = by
        self.how = how
        self.why = why


@dataclass
class Setup:
    config: ListenerConfig
    target: Upstream
    credentials: Credentials
    dialer: sockets.Dialer
    connection: Connection
    client: Leg
    upstream: Leg | None = None

    def __post_init__(self) -> None:
        self._link = self.connection.link

    async def run(self) -> None:
        """Raises `SetupFailed`."""
        if self.credentials.for_clients is not None:
            await self._end_tls(self.credentials.for_clients)
        elif self.target.tls:
            await self._originate_tls()
        else:
            await self._dial()

    async def _dial(self) -> Leg:
        try:
            sock = await self.dialer.dial()
        except ConnectionResetError:
            self._link.connected = True
            raise SetupFailed("upstream", "reset") from None
        except OSError as error:
            by: Sender = "proxy" if error.errno in sockets.EXHAUSTED else "upstream"
            raise SetupFailed(by, "error", reason(error)) from None
        sockets.tune(sock, self.config.tcp_keepalive)
        self.upstream = Leg("upstream", sock)
        self.connection.connected(monotonic())
        return self.upstream

    async def _end_tls(self, context: ssl.SSLContext) -> None:
        """The upstream is offered the client's ALPN list, and the client is given the upstream's choice."""
        async with self._in_time(self.client):
            clear, records, hello = await self._read_client_hello()
        facts = self._link.client.tls = TlsFacts(
            mode="terminated", server_name=hello.server_name, alpn_offered=hello.alpn
        )
        offered = [name for name in hello.alpn if name.isascii() and 0 < len(name) < 256]
        upstream = await self._dial()
        # A system's own byte ahead of the hello announces TLS, so a plaintext upstream does not get it.
        announces_tls = any(not prefix.startswith("proxy-") for prefix in self._link.prefixes)
        upstream.write_raw(clear[:-1] if announces_tls and not self.target.tls else clear)
        if self.target.tls:
            chosen = await self._shake_hands_upstream(upstream, offered)
        else:
            chosen = next((name for name in (self.config.listen_alpn, "h2", "http/1.1") if name in offered), None)
        self.client.tls = session = TlsSession(context, None)
        session.incoming.write(records)
        await self._shake_hands(self.client, session, facts, context, [chosen] if chosen else [])

    async def _read_client_hello(self) -> tuple[bytes, bytes, tls.ClientHello]:
        """What came ahead of TLS, the records so far, and the hello in them."""
        data = b""
        while (opening := self.connection.interpreter.classify(data, len(data) > _LONGEST_OPENING)) is None:
            data += await self._read(self.client)
        if opening.speaks != "tls":
            self.connection.receive("client", data, monotonic())
            self.connection.data_to_send("upstream")  # it was only shown, to be named
            raise SetupFailed("proxy", "fin", "this listener ends TLS, and the client did not speak it")
        self._link.prefixes += opening.prefixes
        reader, records = tls.RecordReader(), data[opening.offset :]
        messages = reader.feed(records)
        while not messages and not reader.finished and len(records) < _LONGEST_OPENING:
            more = await self._read(self.client)
            messages, records = reader.feed(more), records + more
        hello = messages[0] if messages and isinstance(messages[0], tls.ClientHello) else tls.ClientHello(None, [], [])
        return data[: opening.offset], records, hello

    async def _originate_tls(self) -> None:
        upstream = await self._dial()
        with trio.move_on_after(_FIRST_BYTES_PATIENCE):
            await self._hear_client()
        if self._link.client.bytes == 0:
            # Perhaps the server speaks first. If the client does after all, the choice of no ALPN may be wrong.
            await self._shake_hands_upstream(upstream, [])
            if await self._upstream_speaks_first(upstream):
                return
            with trio.move_on_after(_FIRST_BYTES_PATIENCE):
                await self._hear_client()
            if self._link.client.speaks != "h2":
                return
            upstream.socket.close()
            self.upstream = None
            upstream = await self._dial()
        await self._shake_hands_upstream(upstream, _ALPN_OF.get(self._link.client.speaks, []))

    async def _hear_client(self) -> None:
        while not self._link.client.speaks and not self.connection.finished:
            await wait_readable(self.client.fd)
            if not self._has_more(self.client) and self._link.client.bytes:
                return  # the relay will find its close
            self.connection.receive("client", await self._read(self.client), monotonic())

    async def _upstream_speaks_first(self, upstream: Leg) -> bool:
        assert upstream.tls is not None
        plain = upstream.tls.decrypt(b"")
        while not (plain or upstream.tls.peer_closed or upstream.tls.error):
            if await _first_readable(self.client, upstream) is self.client:
                return False
            if not self._has_more(upstream):
                break
            plain = upstream.tls.decrypt(await self._read(upstream))
        self.connection.receive("upstream", plain, monotonic())
        return True

    async def _shake_hands_upstream(self, upstream: Leg, offered: list[str]) -> str | None:
        context, name = self.credentials.for_upstream, self.target.expected_name
        assert context is not None
        facts = self._link.upstream.tls = TlsFacts(mode="terminated", server_name=name, alpn_offered=offered)
        context.set_alpn_protocols(offered)
        upstream.tls = TlsSession(context, name)
        await self._shake_hands(upstream, upstream.tls, facts, context, offered)
        self.credentials.note_expiry("upstream", facts.certificate)
        return facts.alpn

    async def _shake_hands(
        self, leg: Leg, session: TlsSession, facts: TlsFacts, context: ssl.SSLContext, alpn: list[str]
    ) -> None:
        heard = b""
        async with self._in_time(leg):
            while not facts.negotiated:
                context.set_alpn_protocols(alpn)
                try:
                    session.shake_hands()
                    note_success(facts, session.tls)
                except ssl.SSLWantReadError:
                    pass
                except ssl.SSLError as error:
                    self._note_other_protocol(leg, heard)
                    if isinstance(error, ssl.SSLCertVerificationError) and session.shown:
                        facts.certificate = describe_certificate(tls.first_certificate(session.shown[4:]))
                    raise SetupFailed(leg.side, "error", note_failure(facts, leg.side, error)) from None
                finally:
                    leg.write_raw(session.outgoing.read())
                while leg.backlog:
                    await wait_writable(leg.fd)
                    leg.flush()
                if not facts.negotiated:
                    data = await self._read(leg)
                    heard = (heard + data)[:OPENING_BYTES]
                    session.incoming.write(data)

    def _note_other_protocol(self, leg: Leg, heard: bytes) -> None:
        speaks = first_bytes.classify_upstream(heard) or "opaque"
        if leg is self.upstream and heard and speaks != "tls":
            self._link.upstream.opening, self._link.upstream.speaks = heard, speaks

    @asynccontextmanager
    async def _in_time(self, leg: Leg) -> AsyncIterator[None]:
        with trio.move_on_after(self.config.handshake_timeout) as waiting:
            yield
        if waiting.cancelled_caught:
            if facts := self._link.peer(leg.side).tls:
                facts.error = "HANDSHAKE_TIMEOUT"
            raise SetupFailed(leg.side, "error", "TLS: the handshake timed out")

    async def _read(self, leg: Leg) -> bytes:
        how: CloseKind | None = None
        while how is None:
            try:
                if data := leg.socket.recv(8192):
                    return data
                how = "fin"
            except BlockingIOError:
                await wait_readable(leg.fd)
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


async def _first_readable(*legs: Leg) -> Leg:
    ready: list[Leg] = []

    async def wait(leg: Leg) -> None:
        await wait_readable(leg.fd)
        ready.append(leg)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for leg in legs:
            nursery.start_soon(wait, leg)
    return ready[0]
