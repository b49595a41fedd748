"""A listener's TLS contexts, reloaded when their files change."""

import os
import ssl
from datetime import datetime
from pathlib import Path

from h2scope.config.errors import ConfigError
from h2scope.config.model import ListenerConfig, Upstream
from h2scope.config.tls import client_context, read_certificate, server_context
from h2scope.events import Certificate, Certificates
from h2scope.relay.secrets import SecretsFile
from h2scope.state.listener import Listener


class Credentials:
    """One context a leg. Its ALPN list is set just before each use, which is safe since only one thread uses it."""

    def __init__(self, config: ListenerConfig, upstream: Upstream, listener: Listener) -> None:
        self.for_clients: ssl.SSLContext | None = None
        self.for_upstream: ssl.SSLContext | None = None
        self.lent: Certificate | None = None
        self._config = config
        self._upstream = upstream
        self._listener = listener
        names = (config.listen_cert, config.listen_key, config.listen_cacert, config.cacert, config.cert, config.key)
        self._files = [name for name in names if name]
        self._loaded = self._seen = self._fingerprint()
        self.secrets: SecretsFile | None = None
        if config.keylog and (config.listen_cert or upstream.tls):
            self.secrets = SecretsFile(config.keylog, config.name)
        self._load()

    def reload_if_changed(self) -> Certificates | None:
        """Waits until the files have stopped changing, since a certificate and its key are replaced one by one."""
        if self.secrets is not None:
            self.secrets.report_losses()
        before, self._seen = self._seen, self._fingerprint()
        if self._seen != before or self._seen == self._loaded:
            return None
        self._loaded = self._seen
        try:
            self._load()
        except ConfigError as error:
            return Certificates(listener=self._listener.name, action="rejected", error=str(error))
        return Certificates(listener=self._listener.name, action="reloaded")

    def note_expiry(self, role: str, certificate: Certificate | None) -> None:
        if certificate is not None:
            self._listener.certificate_expiry[role] = datetime.fromisoformat(certificate.not_after).timestamp()

    def _load(self) -> None:
        config = self._config
        for_clients = own = None
        if config.listen_cert and config.listen_key:
            cacert = Path(config.listen_cacert) if config.listen_cacert else None
            for_clients = server_context(Path(config.listen_cert), Path(config.listen_key), cacert)
            own = read_certificate(Path(config.listen_cert), "--listen-cert")
        for_upstream = client_context(self._upstream) if self._upstream.tls else None
        lent = read_certificate(self._upstream.cert, "--cert") if self._upstream.cert else None
        for context in (for_clients, for_upstream):
            if context is not None and self.secrets is not None:
                self.secrets.attach(context)
        self.for_clients, self.for_upstream, self.lent = for_clients, for_upstream, lent
        self._listener.certificates = {role: found for role, found in (("listener", own), ("client", lent)) if found}
        self.note_expiry("listener", own)
        self.note_expiry("client", lent)

    def _fingerprint(self) -> list[tuple[int, int, int] | None]:
        marks: list[tuple[int, int, int] | None] = []
        for name in self._files:
            try:
                found = os.stat(name)
                marks.append((found.st_ino, found.st_mtime_ns, found.st_size))
            except OSError:
                marks.append(None)
        return marks
