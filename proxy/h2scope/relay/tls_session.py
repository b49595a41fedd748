"""TLS on one leg, driven through memory buffers. `trio.SSLStream` cannot half-close and loses alerts."""

import contextlib
import ssl
from typing import Any, Final

from h2scope.wire.tls import CERTIFICATE, HANDSHAKE

# A memory buffer never shrinks, and an idle connection keeps four. So each is only ever given this much.
_SLICE: Final = 8192
_LARGEST_RECORD: Final = 16_384
# Most records hold one small frame, and a buffer of this size is far cheaper to allocate.
_SMALL_READ: Final = 448
# What a record adds to its content with TLS 1.2's GCM. TLS 1.3 and ChaCha20 add less.
_RECORD_OVERHEAD: Final = 29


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
        context._msg_callback = self._overhear if context.verify_mode != ssl.CERT_NONE else None
        try:
            self.tls.context = context
            self.tls.do_handshake()
            self.shown = b""
        finally:
            context._msg_callback = None
            self.tls.context = context

    def _overhear(self, session: object, direction: str, version: object, content: int, kind: int, data: bytes) -> None:
        if direction == "read" and content == HANDSHAKE and kind == CERTIFICATE:
            self.shown = data

    def decrypt(self, data: bytes) -> bytes:
        """All that can be read. If the session ends, what came before that is still returned."""
        plain: list[bytes] = []
        at = 0
        while not self.peer_closed and self.error is None:
            self._read_dry(plain, self._feed(data if len(data) <= _SLICE else data[at : at + _SLICE]))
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

    def _read_dry(self, plain: list[bytes], left: int) -> None:
        """`left` estimates what is buffered, to spare asking after each record. If it is too high, a read raises."""
        try:
            size = _SMALL_READ
            while size > _SMALL_READ or left > 0 or self.incoming.pending:
                record: bytes = self._read(size)
                if not record:
                    self.peer_closed = True
                    return
                plain.append(record)
                left -= len(record) + _RECORD_OVERHEAD
                size = _LARGEST_RECORD if len(record) == _SMALL_READ else _SMALL_READ
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.peer_closed = True
        except ssl.SSLError as error:
            self.error = error
