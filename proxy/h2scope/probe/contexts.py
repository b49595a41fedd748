"""The TLS contexts of one probe."""

import importlib
import ssl
from dataclasses import replace

import trio

from h2scope.config.model import Upstream
from h2scope.config.tls import client_context, read_certificate
from h2scope.events import Certificate


async def verifying(upstream: Upstream, alpn: list[str]) -> ssl.SSLContext:
    """Made in a thread: files can be slow, and the system's bundle takes tens of milliseconds to load."""
    return await trio.to_thread.run_sync(client_context, upstream, alpn, abandon_on_cancel=True)


async def own_certificate(upstream: Upstream) -> Certificate | None:
    if upstream.cert is None:
        return None
    return await trio.to_thread.run_sync(read_certificate, upstream.cert, "--cert", abandon_on_cancel=True)


async def load_certificate_parser() -> None:
    """Importing it on the event loop would pause the traffic."""
    await trio.to_thread.run_sync(importlib.import_module, "cryptography.x509", abandon_on_cancel=True)


def onlooker(alpn: list[str]) -> ssl.SSLContext:
    """Accepts any certificate and shows none. Only to look at a handshake: nothing may be sent over it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if alpn:
        context.set_alpn_protocols(alpn)
    return context


def for_member(upstream: Upstream, member: Upstream) -> Upstream:
    """Another member of the same cluster, with the same credentials if it speaks TLS."""
    return replace(upstream, address=member.address, tls=True) if member.tls else member
