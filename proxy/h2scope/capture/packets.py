"""From a captured packet to its TCP segment. Checksums are ignored: offloading leaves them wrong."""

import ipaddress
from typing import Final, NamedTuple

from h2scope.capture.files import Packet

FIN: Final = 0x01
SYN: Final = 0x02
RST: Final = 0x04
ACK: Final = 0x10

# By link type: where its EtherType is (None if IP always follows), and the size of its header.
LINKS: Final[dict[int, tuple[int | None, int]]] = {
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
_IPV4_TYPE: Final = 0x0800
_IPV6_TYPE: Final = 0x86DD
_VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
_TCP: Final = 6
_UDP: Final = 17
_IP_IN_IP = (4, 41)
_IPV6_EXTENSIONS = (0, 43, 60)
_VXLAN_PORTS, _GENEVE_PORT = (4789, 8472), 6081
_MOST_TUNNELS: Final = 3
_MOST_ENDS: Final = 1024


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


# By both addresses and both ports, as they are on the wire. Finding the ends again is quicker than making them.
_ENDS: Final[dict[bytes, tuple[TcpEnd, TcpEnd]]] = {}


def tcp_segment(packet: Packet) -> Segment | None:
    """None for anything else, for a fragment, and for headers that are cut or malformed."""
    _, link_type, data, length = packet
    type_at, size = LINKS[link_type]
    try:
        at = _past_link(data, 0, type_at, size)
        for _ in range(_MOST_TUNNELS + 1):
            if at < 0:
                return None
            protocol, addresses, start, end = _past_ip(data, at, length)
            if protocol == _TCP:
                return _segment(data, addresses, start, end)
            at = _past_tunnel(data, protocol, start)
    except IndexError:
        pass
    return None


def _segment(data: bytes, addresses: bytes, at: int, end: int) -> Segment | None:
    flags, start = data[at + 13], at + (data[at + 12] >> 4) * 4
    if start < at + 20 or start > end:
        return None
    way = addresses + data[at : at + 4]
    ends = _ENDS.get(way)
    if ends is None:
        if len(_ENDS) >= _MOST_ENDS:
            _ENDS.clear()
        half = len(addresses) // 2
        ends = TcpEnd(addresses[:half], _short(data, at)), TcpEnd(addresses[half:], _short(data, at + 2))
        _ENDS[way] = ends
    seq = _short(data, at + 4) << 16 | _short(data, at + 6)
    ack = _short(data, at + 8) << 16 | _short(data, at + 10)
    # This takes a third of the time of calling the class.
    return tuple.__new__(Segment, (ends[0], ends[1], seq, ack, flags, data[start:end], end - start))


def _short(data: bytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def _past_link(data: bytes, start: int, type_at: int | None, size: int) -> int:
    """Like `_past_tunnel`, it gives where an IP header begins, or -1."""
    at = start + size
    if type_at is None:
        return at
    ether_type = _short(data, start + type_at)
    while ether_type != _IPV4_TYPE and ether_type in _VLAN_TYPES:
        ether_type, at = _short(data, at + 2), at + 4
    return at if ether_type in (_IPV4_TYPE, _IPV6_TYPE) else -1


def _past_ip(data: bytes, at: int, packet_length: int) -> tuple[int, bytes, int, int]:
    """The protocol (-1 if it cannot be read), both addresses, and where the payload starts and ends on the wire."""
    first = data[at]
    if first >> 4 == 4 and first & 15 >= 5 and not _short(data, at + 6) & 0x3FFF:
        length, protocol, addresses = _short(data, at + 2), data[at + 9], data[at + 12 : at + 20]
        start, end = at + (first & 15) * 4, at + length
    elif first >> 4 == 6:
        length, protocol, addresses = _short(data, at + 4), data[at + 6], data[at + 8 : at + 40]
        start, end = at + 40, at + 40 + length
        while protocol in _IPV6_EXTENSIONS:
            protocol, start = data[start], start + 8 + data[start + 1] * 8
    else:
        return -1, b"", 0, 0
    # Segmentation offload leaves the length at 0.
    return protocol, addresses, start, end if length else max(packet_length, len(data))


def _past_tunnel(data: bytes, protocol: int, at: int) -> int:
    """Kubernetes' overlay networks wrap the traffic between nodes."""
    if protocol in _IP_IN_IP:
        return at
    port = _short(data, at + 2) if protocol == _UDP else 0
    if port in _VXLAN_PORTS:
        return _past_link(data, at + 16, *_ETHERNET)
    if port == _GENEVE_PORT:
        return _past_link(data, at + 16 + (data[at + 8] & 0x3F) * 4, *_ETHERNET)
    return -1
