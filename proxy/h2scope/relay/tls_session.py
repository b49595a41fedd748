"""TLS on one leg, driven through memory buffers. `trio.SSLStream` cannot half-close and loses alerts."""

import contextlib
import ssl
from typing import Any, Final

from h2scope.wire.tls import CERTIFICATE, HANDSHAKE

# A memory buffer never shrinks, and an idle connection keeps four. So each is only ever given this much.
_SLICE: Final = 8192
_LARGEST_RECORD: Final = 16_384
_RECORD_HEADER: Final = 5
# A record is longer than its content by more than this, whatever the cipher.
_LEAST_OVERHEAD: Final = 15
# From the base class, since `SSLContext`'s own makes three enums of every message.
_MESSAGE_HOOK: Final[Any] = getattr(ssl.SSLContext.__base__, "_msg_callback", None)


class TlsSession:
    def __init__(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname is None, server_hostname)
        # The peer sent close_notify, or something that ended the session.
        self.peer_closed = False
        self.error: ssl.SSLError | None = None
        # The peer's Certificate message, until the handshake succeeds. Nothing in it has been verified.
        self.shown = b""
        # `SSLObject`'s methods only forward to this, and the extra call shows when there are several records a call.
        engine: Any = getattr(self.tls, "_sslobj", self.tls)
        self._read: Any = engine.read
        self._write: Any = engine.write
        self._feed: Any = self.incoming.write
        self._drain: Any = self.outgoing.read

    def shake_hands(self) -> None:
        """One step of the handshake, which raises as `do_handshake` does.

        `ssl` discards a certificate that fails verification, so a copy is taken from its message callback. That hook
        only observes. It is private, and where it is missing the certificate is just not shown. Assigning the context
        applies the hook to this session, or removes it, so that relayed records never pay for it.
        """
        context: Any = self.tls.context
        if _MESSAGE_HOOK is None or context.verify_mode == ssl.CERT_NONE:
            self.tls.do_handshake()
            return
        _MESSAGE_HOOK.__set__(context, self._overhear)
        try:
            self.tls.context = context
            self.tls.do_handshake()
            self.shown = b""
        finally:
            _MESSAGE_HOOK.__set__(context, None)
            self.tls.context = context

    def _overhear(self, session: object, direction: str, version: object, content: int, kind: int, data: bytes) -> None:
        if direction == "read" and content == HANDSHAKE and kind == CERTIFICATE:
            self.shown = data

    def decrypt(self, data: bytes) -> bytes:
        """All that can be read. If the session ends, what came before that is still returned."""
        plain: list[bytes] = []
        at = 0
        while not self.peer_closed and self.error is None:
            piece = data if len(data) <= _SLICE else data[at : at + _SLICE]
            self._feed(piece)
            self._read_dry(plain, piece)
            at += _SLICE
            if at >= len(data):
                break
        return plain[0] if len(plain) == 1 else b"".join(plain)

    def encrypt(self, data: bytes) -> bytes:
        if len(data) > _SLICE:
            return b"".join([self.encrypt(data[at : at + _SLICE]) for at in range(0, len(data), _SLICE)])
        self._write(data)
        record: bytes = self._drain()
        return record

    def close_notify(self) -> bytes:
        # It then asks for the peer's close_notify, which a half-close does not wait for.
        with contextlib.suppress(ssl.SSLError):
            self.tls.unwrap()
        return self.outgoing.read()

    def _read_dry(self, plain: list[bytes], fed: bytes) -> None:
        """Most records hold one small frame, and a buffer of just their size is the cheapest.

        The sizes are guessed from `fed`. If it begins inside a record they are wrong, which only costs time.
        """
        at, has_rest = 0, False
        try:
            while has_rest or at < len(fed) or self.incoming.pending:
                size = _LARGEST_RECORD
                if has_rest or at + _RECORD_HEADER > len(fed):
                    at = len(fed)
                else:
                    length = fed[at + 3] * 256 + fed[at + 4]
                    at += _RECORD_HEADER + length
                    size = min(size, max(1, length - _LEAST_OVERHEAD))
                record: bytes = self._read(size)
                if not record:
                    self.peer_closed = True
                    return
                plain.append(record)
                has_rest = len(record) == size < _LARGEST_RECORD
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.peer_closed = True
        except ssl.SSLError as error:
            self.error = error
