"""On Consul's RPC port, a type byte says what a connection will carry."""

import re

from h2scope.wire.first_bytes import OPAQUE, Opening, Speech, classify_plain

PROTOCOLS = {
    "consul-grpc": Speech("Consul's gRPC (type byte 08 or 09)", "h2"),
    "consul-tls": Speech("Consul's TLS (type byte 03)", "tls"),
    "consul-yamux": Speech("Consul's yamux (type byte 04)"),
    "consul-raft": Speech("Consul's Raft (type byte 01)"),
    "consul-snapshot": Speech("a Consul snapshot request (type byte 05)", half_closes=True),
    "consul-rpc": Speech("Consul's RPC (type byte 00)"),
}
# Binary protocols often begin with a small number, so a type byte counts only if what Consul would send follows it:
# a msgpack map, a Raft message type and its map, or a yamux header.
_MAP = rb"[\x80-\x8f\xde]"
_BODIES = {
    0: ("consul-rpc", 1, re.compile(_MAP)),
    1: ("consul-raft", 2, re.compile(rb"[\x00-\x04]" + _MAP)),
    4: ("consul-yamux", 4, re.compile(rb"\x00[\x00-\x03]\x00[\x00-\x0f]")),
    5: ("consul-snapshot", 1, re.compile(_MAP)),
}
# 08 is for agents. With 09, one server forwards to another.
_GRPC = (8, 9)
_TLS = (3, 7)


def recognise(data: bytes, behind_tls_byte: bool = False) -> Opening | None:
    if not data:
        return None
    first, body = data[0], data[1:]
    prefix = f"consul-{first:02x}"
    if first in _BODIES:
        protocol, needed, pattern = _BODIES[first]
        if len(body) < needed:
            return None
        return OPAQUE.after(prefix, 1, protocol) if pattern.match(body) else OPAQUE
    if first in _GRPC:
        rest = classify_plain(body)
        return rest and (rest.after(prefix, 1, "consul-grpc") if rest.speaks == "h2" else OPAQUE)
    if behind_tls_byte:
        return classify_plain(data)
    rest = recognise(body, behind_tls_byte=True) if first in _TLS else OPAQUE
    if rest is None or rest == OPAQUE:
        return rest
    return rest.after(prefix, 1, "consul-tls" if rest.speaks == "tls" else None)
