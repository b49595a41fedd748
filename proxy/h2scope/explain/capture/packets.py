"""From a captured packet to its TCP segment. Checksums are ignored: offloading leaves them wrong."""

import ipaddress
import struct
from typing import NamedTuple

from h2scope.explain.capture.files import Packet

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# By link type: where its EtherType is (None if IP always follows), and the size of its header.
LINKS: dict[int, tuple[int | None, int]] = {
    0: (None, 4),  # loopback on BSD, macOS and Windows
    1: (12, 14),  # Ethernet, and loopback on Linux
    12: (None, 0),  # raw IP, as on a tunnel's interface
    14: (None, 0),
    101: (None, 0),
    108: (None, 4),  # loopback on OpenBSD
    113: (14, 16),  # -i any
    228: (None, 0),
    229: (None, 0),
    276: (0, 20),  # -i any, since libpcap 1.10
}
_ETHERNET = LINKS[1]
_IP_TYPES = (b"\x08\x00", b"\x86\xdd")
_VLAN_TYPES = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_TCP, _UDP = 6, 17
_IP_IN_IP = (4, 41)
_IPV6_EXTENSIONS = (0, 43, 60)
_VXLAN_PORTS, _GENEVE_PORT = (4789, 8472), 6081
_MOST_TUNNELS = 3

_IPV4_HEADER = struct.Struct("!BxH2xHxB2x4s4s")
_IPV6_HEADER = struct.Struct("!4xHBx16s16s")
_TCP_HEADER = struct.Struct("!HHIIBB")


class TcpEnd(NamedTuple):
    host: bytes
    port: int

    def __str__(self) -> str:
        host = ipaddress.ip_address(self.host)
        return f"[{host}]:{self.port}" if host.version == 6 else f"{host}:{self.port}"


class Segment(NamedTuple):
    source: TcpEnd
    target: TcpEnd
    seq: int
    ack: int
    flags: int
    data: bytes
    # The size of its data on the wire, which is more than `data` holds if the snap length cut it.
    size: int


def tcp_segment(packet: Packet) -> Segment | None:
    """None for anything else, for a fragment, and for headers that are cut or malformed."""
    try:
        at = _past_link(packet.data, 0, *LINKS[packet.link_type])
        for _ in range(_MOST_TUNNELS + 1):
            found = None if at is None else _past_ip(packet, at)
            if found is None:
                return None
            protocol, source, target, start, end = found
            if protocol == _TCP:
                return _segment(packet.data, source, target, start, end)
            at = _past_tunnel(packet.data, protocol, start)
    except (IndexError, struct.error):
        pass
    return None


def _past_link(data: bytes, start: int, type_at: int | None, size: int) -> int | None:
    at = start + size
    if type_at is None:
        return at
    ether_type = data[start + type_at : start + type_at + 2]
    while ether_type in _VLAN_TYPES:
        ether_type, at = data[at + 2 : at + 4], at + 4
    return at if ether_type in _IP_TYPES else None


def _past_ip(packet: Packet, at: int) -> tuple[int, bytes, bytes, int, int] | None:
    """The protocol, both addresses, and where the payload starts and ends on the wire."""
    data = packet.data
    version = data[at] >> 4
    if version == 4:
        first, length, fragment, protocol, source, target = _IPV4_HEADER.unpack_from(data, at)
        if fragment & 0x3FFF or first & 15 < 5:
            return None
        start, end = at + (first & 15) * 4, at + length
    elif version == 6:
        length, protocol, source, target = _IPV6_HEADER.unpack_from(data, at)
        start, end = at + 40, at + 40 + length
        while protocol in _IPV6_EXTENSIONS:
            protocol, start = data[start], start + 8 + data[start + 1] * 8
    else:
        return None
    # Segmentation offload leaves the length at 0.
    return protocol, source, target, start, end if length else max(packet.length, len(data))


def _past_tunnel(data: bytes, protocol: int, at: int) -> int | None:
    """Kubernetes' overlay networks wrap the traffic between nodes."""
    if protocol in _IP_IN_IP:
        return at
    port = int.from_bytes(data[at + 2 : at + 4], "big") if protocol == _UDP else 0
    if port in _VXLAN_PORTS:
        return _past_link(data, at + 16, *_ETHERNET)
    if port == _GENEVE_PORT:
        return _past_link(data, at + 16 + (data[at + 8] & 0x3F) * 4, *_ETHERNET)
    return None


def _segment(data: bytes, source: bytes, target: bytes, at: int, end: int) -> Segment | None:
    source_port, target_port, seq, ack, offset, flags = _TCP_HEADER.unpack_from(data, at)
    start = at + (offset >> 4) * 4
    if start < at + 20 or start > end:
        return None
    return Segment(
        TcpEnd(source, source_port), TcpEnd(target, target_port), seq, ack, flags, data[start:end], end - start
    )
