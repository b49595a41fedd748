"""What can be learnt from TLS that passes through."""

from h2scope.events import Side, TlsFacts
from h2scope.wire import tls
from h2scope.wire.certificates import describe_certificate

_TURNS = 4


def note_message(facts: TlsFacts, side: Side, message: tls.Message) -> None:
    if isinstance(message, tls.ClientHello):
        facts.server_name, facts.alpn_offered = message.server_name, message.alpn
        facts.versions_offered = message.versions
    elif isinstance(message, tls.ServerHello):
        facts.version, facts.alpn, facts.negotiated = message.version, message.alpn, True
    elif isinstance(message, tls.EncryptedExtensions):
        facts.alpn = message.alpn
    elif isinstance(message, tls.PeerCertificate):
        if side == "upstream":
            facts.certificate = describe_certificate(message.der)
        else:
            facts.client_certificate = describe_certificate(message.der)
    elif message.value and facts.alert is None:
        facts.alert, facts.alert_value, facts.alert_from = tls.alert_name(message.value), message.value, side


class TlsWatch:
    def __init__(self) -> None:
        self.facts = TlsFacts(mode="passthrough")
        self._readers = {"client": tls.RecordReader(), "upstream": tls.RecordReader()}
        self._turn = 0
        self._fed = {"client": 0, "upstream": 0}

    def held_bytes(self) -> int:
        """At most. A reader keeps nothing once the handshake is no longer in clear."""
        return sum(size for side, size in self._fed.items() if not self._readers[side].finished)

    def feed(self, side: Side, data: bytes) -> None:
        self._count_turn(side, len(data))
        self._fed[side] += len(data)
        for message in self._readers[side].feed(data):
            note_message(self.facts, side, message)

    def _count_turn(self, side: Side, size: int) -> None:
        if self._turn % 2 != (side == "upstream"):
            self._turn += 1
        if self._turn < _TURNS:
            turns = self.facts.turns
            turns += [0] * (self._turn + 1 - len(turns))
            turns[self._turn] += size
