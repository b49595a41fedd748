"""One short connection of a probe, with or without TLS."""

import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import trio

from h2scope.diagnosis.facts import Reply
from h2scope.events import TlsFacts
from h2scope.transport import note_failure, note_success, reason
from h2scope.wire import tls
from h2scope.wire.certificates import describe_certificate
from h2scope.wire.first_bytes import classify_upstream
from h2scope.wire.text import wire_text

_READ_SIZE = 16_384
_OPENING_SIZE = 512
_SERVER = re.compile(rb"\r\nserver: *([^\r]*)\r", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    """A resolved address. Every connection of a probe goes to the same one, so that its steps describe one server."""

    family: int
    sockaddr: Any
    # The name for SNI, verification and `:authority`.
    name: str
    authority: str
    patience: float

    def __str__(self) -> str:
        return self.sockaddr if isinstance(self.sockaddr, str) else str(self.sockaddr[0])


class Channel:
    """A failure reads as the end of the stream. What TLS had to say about it is in `tls`."""

    def __init__(self, endpoint: Endpoint, socket: trio.socket.SocketType) -> None:
        self.endpoint = endpoint
        self.tls: TlsFacts | None = None
        # Why it could not connect.
        self.error: str | None = None
        self._socket = socket
        self._opening = b""
        self._ended = False
        self._session: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    def reply(self) -> Reply:
        """What the peer's first bytes were: inside TLS once that is up."""
        if not self._opening:
            return "closed" if self._ended or self.error else "silent"
        spoken: dict[str | None, Reply] = {"h2": "h2", "http1": "http1", "tls": "tls"}
        return spoken.get(classify_upstream(self._opening), "opaque")

    def server(self) -> str:
        """The name that it gave itself, if it answered in HTTP/1."""
        found = _SERVER.search(self._opening) if self.reply() == "http1" else None
        return wire_text(found[1], 100) if found else ""

    async def send(self, data: bytes) -> None:
        if self._session is not None:
            try:
                self._session.write(data)
            except ssl.SSLError:
                return
            data = self._outgoing.read()
        await self._send_raw(data)

    async def receive(self) -> bytes:
        data = await (self._receive_raw() if self._session is None else self._receive_decrypted(self._session))
        self._note(data)
        return data

    async def start_tls(self, context: ssl.SSLContext, alpn: list[str]) -> bool:
        facts = self.tls = TlsFacts(mode="terminated", server_name=self.endpoint.name, alpn_offered=alpn)
        session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=self.endpoint.name)
        # OpenSSL will not show the certificate of a failed handshake, but before TLS 1.3 it travels in clear.
        records = tls.RecordReader()
        with trio.move_on_after(self.endpoint.patience):
            while not facts.negotiated and facts.error is None and not self._ended:
                try:
                    session.do_handshake()
                    note_success(facts, session)
                except ssl.SSLWantReadError:
                    await self._send_raw(self._outgoing.read())
                    data = await self._receive_raw()
                    self._note(data)
                    self._incoming.write(data)
                    for message in records.feed(data):
                        if isinstance(message, tls.PeerCertificate):
                            facts.certificate = describe_certificate(message.der)
                except ssl.SSLError as error:
                    note_failure(facts, "upstream", error)
            await self._send_raw(self._outgoing.read())
        if facts.negotiated:
            self._session, self._opening = session, b""
        return facts.negotiated

    def _note(self, data: bytes) -> None:
        self._opening += data[: _OPENING_SIZE - len(self._opening)]
        self._ended = not data

    async def _receive_decrypted(self, session: ssl.SSLObject) -> bytes:
        while True:
            try:
                return session.read(_READ_SIZE)
            except ssl.SSLWantReadError:
                if not (data := await self._receive_raw()):
                    return b""
                self._incoming.write(data)
            except ssl.SSLZeroReturnError:
                return b""
            except ssl.SSLError as error:
                assert self.tls is not None
                note_failure(self.tls, "upstream", error)
                return b""

    async def _send_raw(self, data: bytes) -> None:
        try:
            while data:
                data = data[await self._socket.send(data) :]
        except OSError:
            return  # whatever the peer said before it left is still there to be read

    async def _receive_raw(self) -> bytes:
        try:
            return await self._socket.recv(_READ_SIZE)
        except OSError:
            return b""


@asynccontextmanager
async def open_channel(endpoint: Endpoint) -> AsyncIterator[Channel]:
    with trio.socket.socket(endpoint.family) as socket:
        if endpoint.family != trio.socket.AF_UNIX:
            socket.setsockopt(trio.socket.IPPROTO_TCP, trio.socket.TCP_NODELAY, 1)
        channel = Channel(endpoint, socket)
        channel.error = f"no answer in {endpoint.patience:g}s"
        with trio.move_on_after(endpoint.patience):
            try:
                await socket.connect(endpoint.sockaddr)
                channel.error = None
            except OSError as error:
                channel.error = reason(error)
        yield channel
