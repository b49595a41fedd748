"""Throwaway certificates, good and bad, as files."""

import datetime
import itertools
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import trustme

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Identity:
    """A certificate for both server and client use. `bundle` is key and certificate in one file, for HAProxy."""

    cert: Path
    key: Path
    bundle: Path
    ca: Path


class Certs:
    """A CA (`ca` is its file) and the identities that tests need."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.authority = trustme.CA()
        self.ca = directory / "ca.pem"
        self.authority.cert_pem.write_to_path(self.ca)
        self._serial = itertools.count()

    def issue(self, *names: str, common_name: str | None = None, **dates: datetime.datetime) -> Identity:
        """`dates` are `not_before` and `not_after`."""
        leaf = self.authority.issue_cert(*(names or LOOPBACK_NAMES), common_name=common_name, **dates)
        stem = f"{common_name or 'leaf'}-{next(self._serial)}"
        cert, key, bundle = (self.directory / f"{stem}.{suffix}" for suffix in ("crt", "key", "pem"))
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        leaf.private_key_and_cert_chain_pem.write_to_path(bundle)
        key.chmod(0o600)
        bundle.chmod(0o600)
        return Identity(cert, key, bundle, self.ca)

    @cached_property
    def server(self) -> Identity:
        return self.issue(common_name="server")

    @cached_property
    def client(self) -> Identity:
        return self.issue(common_name="client")

    @cached_property
    def other_name(self) -> Identity:
        return self.issue("other.test", common_name="other.test")

    @cached_property
    def expired(self) -> Identity:
        yesterday = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
        return self.issue(common_name="expired", not_after=yesterday)

    @cached_property
    def other_ca(self) -> "Certs":
        """An unrelated CA, with its own `server` and `client`."""
        return Certs(self.directory / "other-ca")

    def client_context(self, identity: Identity | None = None, alpn: Sequence[str] = ()) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        if identity:
            context.load_cert_chain(identity.cert, identity.key)
        if alpn:
            context.set_alpn_protocols(alpn)
        return context

    def server_context(
        self, identity: Identity | None = None, alpn: Sequence[str] = (), mutual: bool = False
    ) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.ca)
        context.load_cert_chain((identity or self.server).bundle)
        if mutual:
            context.verify_mode = ssl.CERT_REQUIRED
        if alpn:
            context.set_alpn_protocols(alpn)
        return context
