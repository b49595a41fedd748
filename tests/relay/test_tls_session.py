"""Reading TLS records from memory."""

import contextlib
import ssl

import pytest

from h2scope.relay.tls_session import TlsSession

OLDER_CIPHERS = ["ECDHE-ECDSA-AES128-GCM-SHA256", "ECDHE-ECDSA-CHACHA20-POLY1305", "ECDHE-ECDSA-AES256-SHA384"]


@pytest.mark.parametrize("cipher", [None, *OLDER_CIPHERS])
@pytest.mark.parametrize("piece", [7, 500, 1 << 20])
def test_each_record_is_read_as_soon_as_it_is_whole(certs, cipher, piece):
    context = certs.client_context()
    if cipher:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(cipher)
    reader, writer = TlsSession(context, "localhost"), TlsSession(certs.server_context(), None)
    for sender, receiver in [(reader, writer), (writer, reader)] * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            sender.shake_hands()
        receiver.incoming.write(sender.outgoing.read())
    for sizes in ([1], [13] * 50, [447, 448, 449], [448], [9000, 1, 20_000, 13], [896, 448]):
        contents = [bytes([number]) * size for number, size in enumerate(sizes)]
        records = b"".join(map(writer.encrypt, contents))
        read = [reader.decrypt(records[at : at + piece]) for at in range(0, len(records), piece)]
        assert b"".join(read) == b"".join(contents)
    assert (reader.error, reader.peer_closed) == (None, False)
