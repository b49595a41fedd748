"""Real TLS 1.3 bytes that pass through, with either side's close read first."""

import contextlib
import ssl

import pytest

from h2scope.wire.frames import PREFACE
from tests.support import scripted
from tests.support.playback import Playback, other


def findings_of(certs, verify_mode, closes_first):
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certs.server.cert, certs.server.key)
    serving.verify_mode = verify_mode
    dialling = ssl.create_default_context(cafile=certs.ca)
    for context in (serving, dialling):
        context.set_alpn_protocols(["h2"])
    up, down, playback = ssl.MemoryBIO(), ssl.MemoryBIO(), Playback()
    to_server, to_client, wire = ssl.MemoryBIO(), ssl.MemoryBIO(), playback.connect()
    client = dialling.wrap_bio(to_client, up, server_hostname="localhost")
    server = serving.wrap_bio(to_server, down, server_side=True)
    for _ in range(2):
        for side, session, sent, arrives in (("client", client, up, to_server), ("upstream", server, down, to_client)):
            with contextlib.suppress(ssl.SSLError):
                session.do_handshake()
                session.write(PREFACE + scripted.request("/shop.Cart/Add", 1))
            arrives.write(data := sent.read())
            wire.send(side, data)
    wire.close(closes_first)
    wire.close(other(closes_first))
    return {finding.kind for finding in playback.findings()} - {"not-inspected"}


@pytest.mark.parametrize("closes_first", ["upstream", "client"])
def test_a_refused_client_is_named_whoever_closes_first(certs, closes_first):
    assert findings_of(certs, ssl.CERT_REQUIRED, closes_first) == {"client-cert-rejected"}
    assert findings_of(certs, ssl.CERT_NONE, closes_first) == set()
