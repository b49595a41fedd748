"""Capture files written to order, from a recording or from scripted bytes."""

import ipaddress
import struct
from dataclasses import dataclass, replace

from tests.support.logs import START

FIN, SYN, RST, ACK = 1, 2, 4, 16
V4, V6 = ("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")


@dataclass(frozen=True)
class Tcp:
    time: float
    side: str
    client_port: int
    server_port: int
    seq: int
    ack: int
    flags: int
    data: bytes = b""


def segments(steps, port=2379, size=1448, first_seq=1000, acks=False):
    """Each step's bytes in segments of `size`, after a handshake for each connection."""
    found, positions = [], {}

    def send(step, side, flags, data=b""):
        position = positions[step.conn]
        other = "client" if side == "upstream" else "upstream"
        ack = position[other] % 2**32 if flags & ACK else 0
        found.append(Tcp(step.time, side, 40000 + step.conn, port, position[side] % 2**32, ack, flags, data))
        position[side] += len(data) + bool(flags & (SYN | FIN))

    for step in steps:
        if step.conn not in positions:
            positions[step.conn] = {"client": first_seq, "upstream": first_seq + 77}
            send(step, "client", SYN)
            send(step, "upstream", SYN | ACK)
            send(step, "client", ACK)
        for at in range(0, len(step.data), size):
            send(step, step.side, ACK, step.data[at : at + size])
        if acks and step.data:
            send(step, "client" if step.side == "upstream" else "upstream", ACK)
        if step.close:
            send(step, step.side, ACK | (FIN if step.close == "fin" else RST))
    return found


def in_order_of_arrival(shuffled, original):
    """A capture's times rise, whatever order its packets came in."""
    return [replace(segment, time=slot.time) for segment, slot in zip(shuffled, original, strict=True)]


def ip(protocol, source, target, payload):
    source, target = ipaddress.ip_address(source).packed, ipaddress.ip_address(target).packed
    if len(source) == 16:
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + source + target + payload
    return struct.pack("!BxHHHBBH", 0x45, 20 + len(payload), 0, 0x4000, 64, protocol, 0) + source + target + payload


def ip_packet(segment, hosts):
    ports, order = (segment.client_port, segment.server_port), 1 if segment.side == "client" else -1
    header = struct.pack("!HHIIBBHI", *ports[::order], segment.seq, segment.ack, 0x50, segment.flags, 65535, 0)
    return ip(6, *hosts[::order], header + segment.data)


def ether_type(packet):
    return b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"


def ethernet(packet):
    return (bytes(12) + ether_type(packet) + packet).ljust(60, b"\0")


def in_udp(port, header, packet):
    payload = header + ethernet(packet)
    return ethernet(ip(17, "10.9.0.1", "10.9.0.2", struct.pack("!HHHH", 5555, port, 8 + len(payload), 0) + payload))


LINKS = {
    "ethernet": (1, ethernet),
    "vlan": (1, lambda packet: bytes(12) + b"\x81\x00\x00\x07" + ether_type(packet) + packet),
    "bsd loopback": (0, lambda packet: b"\x02\0\0\0" + packet),
    "raw": (101, lambda packet: packet),
    "any": (113, lambda packet: bytes(14) + ether_type(packet) + packet),
    "any v2": (276, lambda packet: ether_type(packet) + bytes(18) + packet),
    "ip in ip": (1, lambda packet: ethernet(ip(4 if packet[0] >> 4 == 4 else 41, "10.9.0.1", "10.9.0.2", packet))),
    "vxlan": (1, lambda packet: in_udp(8472, b"\x08" + bytes(7), packet)),
    "geneve": (1, lambda packet: in_udp(6081, b"\x01" + bytes(11), packet)),
}


def pcap(tcp, link="ethernet", hosts=V4, order="<", ticks=10**6, snap=262144, start=START):
    link_type, wrap = LINKS[link]
    parts = [struct.pack(order + "IHHiIII", 0xA1B2C3D4 if ticks == 10**6 else 0xA1B23C4D, 2, 4, 0, 0, snap, link_type)]
    for segment in tcp:
        frame = wrap(ip_packet(segment, hosts))
        seconds, rest = divmod(round(segment.time * ticks), ticks)
        parts += [struct.pack(order + "IIII", int(start) + seconds, rest, len(frame[:snap]), len(frame)), frame[:snap]]
    return b"".join(parts)


def pcapng(tcp, hosts=V4, order="<", dropped=0):
    """Two interfaces, of different link types and clock resolutions, take turns."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        size = struct.pack(order + "I", len(body) + 12)
        return struct.pack(order + "I", kind) + size + body + size

    interfaces = [(*LINKS["ethernet"], 6), (*LINKS["any"], 9)]
    parts = [block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1)), block(4, bytes(4))]
    parts += [block(1, struct.pack(order + "HHIHHB3x", kind, 0, 0, 9, 1, digits)) for kind, _, digits in interfaces]
    for number, segment in enumerate(tcp):
        _, wrap, digits = interfaces[number % 2]
        frame, ticks = wrap(ip_packet(segment, hosts)), int(START) * 10**digits + round(segment.time * 10**digits)
        header = struct.pack(order + "IIIII", number % 2, *divmod(ticks, 2**32), len(frame), len(frame))
        parts.append(block(6, header + frame))
    parts.append(block(5, struct.pack(order + "IIIHHQ", 0, 0, 0, 5, 8, dropped)))
    return b"".join(parts)
