"""The pcap and pcapng file formats. No length in a file is trusted."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from h2scope.explain.logs import LATEST_TIME

# Byte order, seconds a tick, and the size of a record's header.
_PCAP_FORMS = {
    b"\xd4\xc3\xb2\xa1": ("<", 1e-6, 16),
    b"\xa1\xb2\xc3\xd4": (">", 1e-6, 16),
    b"\x4d\x3c\xb2\xa1": ("<", 1e-9, 16),
    b"\xa1\xb2\x3c\x4d": (">", 1e-9, 16),
    b"\x34\xcd\xb2\xa1": ("<", 1e-6, 24),
    b"\xa1\xb2\xcd\x34": (">", 1e-6, 24),
}
_SECTION = b"\x0a\x0d\x0d\x0a"
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _STATISTICS, _PACKET = 1, 2, 3, 5, 6
_TICK_OPTION, _TIME_OFFSET_OPTION = 9, 14
_DROP_OPTIONS = (5, 7)
_LARGEST_RECORD = 16 << 20
_MOST_INTERFACES = 4096


class Packet(NamedTuple):
    at: float
    link_type: int
    data: bytes
    # How long it was before the snap length cut it.
    length: int


@dataclass
class _Interface:
    link_type: int
    ticks_a_second: int = 1_000_000
    time_offset: int = 0
    dropped: int = 0


class _Damage(Exception):
    pass


def is_capture(head: bytes) -> bool:
    return head[:4] in _PCAP_FORMS or head[:4] == _SECTION


class CaptureFile:
    """Gives packets up to the end or the first damage, which `damage` then describes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.packets = 0
        self.damage: str | None = None
        self._chunks = chunks
        self._buffer = b""
        self._at = 0
        self._interfaces: list[_Interface] = []
        self._dropped_before = 0

    @property
    def dropped(self) -> int:
        """The packets that the capturing program says it lost. Only pcapng records this."""
        return self._dropped_before + sum(interface.dropped for interface in self._interfaces)

    def __iter__(self) -> Iterator[Packet]:
        try:
            magic = self._take(4)
            for packet in self._pcapng() if magic == _SECTION else self._pcap(*_PCAP_FORMS[magic]):
                self.packets += 1
                yield packet
        except _Damage as damage:
            self.damage = str(damage)
        except struct.error:
            self.damage = "a block is shorter than its fields"

    def _has(self, size: int) -> bool:
        missing = size - (len(self._buffer) - self._at)
        if missing > 0:
            pieces = [self._buffer[self._at :]]
            while missing > 0 and (chunk := next(self._chunks, None)) is not None:
                pieces.append(chunk)
                missing -= len(chunk)
            self._buffer, self._at = b"".join(pieces), 0
        return missing <= 0

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_RECORD:
            raise _Damage("a record has an impossible length")
        if not self._has(size):
            raise _Damage("it stops in the middle of a record")
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _pcap(self, order: str, tick: float, header_size: int) -> Iterator[Packet]:
        link_type = struct.unpack(order + "16xI", self._take(20))[0] & 0xFFFF
        header = struct.Struct(order + "IIII")
        while self._has(1):
            seconds, ticks, captured, length = header.unpack_from(self._take(header_size))
            yield Packet(seconds + ticks * tick, link_type, self._take(captured), length)

    def _pcapng(self) -> Iterator[Packet]:
        order, at = self._section(), 0.0
        while self._has(1):
            start = self._take(4)
            if start == _SECTION:
                order = self._section()
                continue
            kind, size = struct.unpack(order + "II", start + self._take(4))
            body = self._block_body(order, size, 8)
            if kind in (_PACKET, _OLD_PACKET):
                layout = "IIIII" if kind == _PACKET else "H2xIIII"
                number, high, low, captured, length = struct.unpack_from(order + layout, body)
                interface = self._interface(number)
                at = (high << 32 | low) / interface.ticks_a_second + interface.time_offset
                if not 0 <= at < LATEST_TIME:
                    raise _Damage("a packet has an impossible time")
                yield Packet(at, interface.link_type, body[20 : 20 + captured], length)
            elif kind == _SIMPLE_PACKET:
                (length,) = struct.unpack_from(order + "I", body)
                yield Packet(at, self._interface(0).link_type, body[4 : 4 + length], length)
            elif kind == _INTERFACE:
                self._add_interface(order, body)
            elif kind == _STATISTICS:
                drops = [value for code, value in _options(order, body, 12) if code in _DROP_OPTIONS]
                interface = self._interface(struct.unpack_from(order + "I", body)[0])
                interface.dropped = sum(struct.unpack(order + "Q", value)[0] for value in drops)

    def _section(self) -> str:
        start = self._take(8)
        order = _BYTE_ORDERS.get(start[4:])
        if order is None:
            raise _Damage("its pcapng header is not valid; was it copied as text, or through a terminal?")
        self._block_body(order, struct.unpack_from(order + "I", start)[0], 12)
        self._dropped_before, self._interfaces = self.dropped, []
        return order

    def _block_body(self, order: str, size: int, already_read: int) -> bytes:
        body = self._take(size - already_read - 4)
        if struct.unpack(order + "I", self._take(4))[0] != size:
            raise _Damage("a block's two lengths differ")
        return body

    def _add_interface(self, order: str, body: bytes) -> None:
        if len(self._interfaces) >= _MOST_INTERFACES:
            raise _Damage(f"it has more than {_MOST_INTERFACES} interfaces")
        interface = _Interface(struct.unpack_from(order + "H", body)[0])
        for code, value in _options(order, body, 8):
            if code == _TICK_OPTION and value:
                interface.ticks_a_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == _TIME_OFFSET_OPTION:
                (interface.time_offset,) = struct.unpack(order + "q", value)
        self._interfaces.append(interface)

    def _interface(self, number: int) -> _Interface:
        if number >= len(self._interfaces):
            raise _Damage("a packet names an interface that the file does not describe")
        return self._interfaces[number]


def _options(order: str, body: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    while at + 4 <= len(body):
        code, size = struct.unpack_from(order + "HH", body, at)
        if code == 0:
            return
        yield code, body[at + 4 : at + 4 + size]
        at += 4 + (size + 3) // 4 * 4
