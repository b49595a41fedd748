"""The pcap and pcapng file formats. No length in a file is trusted."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple

from h2scope.state.units import LATEST_TIME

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
_INTERFACE, _SIMPLE_PACKET, _STATISTICS, _SECRETS = 1, 3, 5, 10
_OLD_PACKET: Final = 2
_PACKET: Final = 6
_NEW_SECTION: Final = 0x0A0D0D0A
_TLS_KEY_LOG = 0x544C534B
_PCAP_HEADER_SIZE: Final = 24
_SMALLEST_BLOCK: Final = 12
_TICK_OPTION, _TIME_OFFSET_OPTION = 9, 14
_DROP_OPTIONS = (5, 7)
_LARGEST_RECORD: Final = 16 << 20
_MOST_INTERFACES = 4096
_SHORT_BLOCK = "a block is shorter than its fields"


class Packet(NamedTuple):
    at: float
    link_type: int
    data: bytes
    # How long it was before the snap length cut it.
    length: int


def _packet(at: float, link_type: int, data: bytes, length: int) -> Packet:
    """This takes a third of the time of calling the class."""
    return tuple.__new__(Packet, (at, link_type, data, length))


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
    """Gives packets up to the end or the first damage, which `damage` then describes.

    Either iterate over it, or hand each chunk to `take` as it comes and then call `end`.
    """

    def __init__(self, chunks: Iterable[bytes] = (), on_secrets: Callable[[bytes], None] | None = None) -> None:
        """`on_secrets` is given each TLS key log that a pcapng file holds."""
        self.packets = 0
        self.damage: str | None = None
        self._chunks = chunks
        self._on_secrets = on_secrets
        # The start of a record, and how many more bytes it needs before it is worth another look.
        self._pieces: list[bytes] = []
        self._missing = 0
        self._magic = b""
        self._link_type = -1
        self._order, self._is_little = "<", True
        self._at = 0.0
        self._interfaces: list[_Interface] = []
        self._dropped_before = 0

    @property
    def dropped(self) -> int:
        """The packets that the capturing program says it lost. Only pcapng records this."""
        return self._dropped_before + sum(interface.dropped for interface in self._interfaces)

    @property
    def is_in_a_record(self) -> bool:
        return bool(self._pieces)

    def __iter__(self) -> Iterator[Packet]:
        for chunk in self._chunks:
            yield from self.take(chunk)
            if self.damage:
                return
        self.end()

    def take(self, chunk: bytes) -> list[Packet]:
        """The packets that this chunk completes."""
        found: list[Packet] = []
        if self.damage or not chunk:
            return found
        self._pieces.append(chunk)
        self._missing -= len(chunk)
        if self._missing > 0:
            return found
        data, self._pieces = b"".join(self._pieces), []
        try:
            if not self._magic and len(data) >= 4:
                self._magic = data[:4]
            if not self._magic:
                at = 0
            elif self._magic == _SECTION:
                at = self._pcapng(data, found)
            elif self._magic in _PCAP_FORMS:
                at = self._pcap(data, found)
            else:
                raise _Damage("it begins as neither pcap nor pcapng")
            if at < len(data):
                self._pieces.append(data[at:])
        except _Damage as damage:
            self.damage = str(damage)
        except struct.error:
            self.damage = _SHORT_BLOCK
        self.packets += len(found)
        return found

    def end(self) -> None:
        if self._pieces and not self.damage:
            self.damage = "it stops in the middle of a record"

    def _pcap(self, data: bytes, found: list[Packet]) -> int:
        """Like `_pcapng`, it returns where the first incomplete record starts."""
        order, tick, header_size = _PCAP_FORMS[self._magic]
        unpack, size, at = struct.Struct(order + "IIII").unpack_from, len(data), 0
        magic = int.from_bytes(self._magic, "little" if order == "<" else "big")
        while at + header_size <= size:
            seconds, ticks, captured, length = unpack(data, at)
            # The file's header comes again if the capturing program is started again, and writes to the same pipe.
            if seconds == magic and (self._link_type < 0 or captured == length == 0):
                if at + _PCAP_HEADER_SIZE > size:
                    break
                self._link_type = struct.unpack_from(order + "20xI", data, at)[0] & 0xFFFF
                at += _PCAP_HEADER_SIZE
                continue
            if captured > _LARGEST_RECORD:
                raise _Damage("a record has an impossible length")
            end = at + header_size + captured
            if end > size:
                self._missing = end - size
                break
            found.append(_packet(seconds + ticks * tick, self._link_type, data[at + header_size : end], length))
            at = end
        return at

    def _pcapng(self, data: bytes, found: list[Packet]) -> int:
        at = 0
        while at + _SMALLEST_BLOCK <= len(data):
            kind = self._word(data, at)
            if kind == _NEW_SECTION:
                order = _BYTE_ORDERS.get(data[at + 8 : at + 12])
                if order is None:
                    raise _Damage("its pcapng header is not valid; was it copied as text, or through a terminal?")
                self._order, self._is_little = order, order == "<"
            size = self._word(data, at + 4)
            if not _SMALLEST_BLOCK <= size <= _LARGEST_RECORD:
                raise _Damage("a record has an impossible length")
            end = at + size
            if end > len(data):
                self._missing = end - len(data)
                break
            if self._word(data, end - 4) != size:
                raise _Damage("a block's two lengths differ")
            if kind in (_PACKET, _OLD_PACKET):
                found.append(self._timed_packet(data, at + 8, end - 4, kind))
            else:
                self._block(kind, data[at + 8 : end - 4], found)
            at = end
        return at

    def _word(self, data: bytes, at: int) -> int:
        if self._is_little:
            return data[at] | data[at + 1] << 8 | data[at + 2] << 16 | data[at + 3] << 24
        return data[at] << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]

    def _timed_packet(self, data: bytes, start: int, end: int, kind: int) -> Packet:
        if start + 20 > end:
            raise _Damage(_SHORT_BLOCK)
        number = self._word(data, start)
        if kind == _OLD_PACKET:
            number = number & 0xFFFF if self._is_little else number >> 16
        interface = self._interface(number)
        ticks = self._word(data, start + 4) << 32 | self._word(data, start + 8)
        self._at = ticks / interface.ticks_a_second + interface.time_offset
        if not 0 <= self._at < LATEST_TIME:
            raise _Damage("a packet has an impossible time")
        captured = data[start + 20 : min(end, start + 20 + self._word(data, start + 12))]
        return _packet(self._at, interface.link_type, captured, self._word(data, start + 16))

    def _block(self, kind: int, body: bytes, found: list[Packet]) -> None:
        order = self._order
        if kind == _SIMPLE_PACKET:
            (length,) = struct.unpack_from(order + "I", body)
            found.append(Packet(self._at, self._interface(0).link_type, body[4 : 4 + length], length))
        elif kind == _NEW_SECTION:
            self._dropped_before, self._interfaces = self.dropped, []
        elif kind == _INTERFACE:
            self._add_interface(order, body)
        elif kind == _STATISTICS:
            drops = [value for code, value in _options(order, body, 12) if code in _DROP_OPTIONS]
            interface = self._interface(struct.unpack_from(order + "I", body)[0])
            interface.dropped = sum(struct.unpack(order + "Q", value)[0] for value in drops)
        elif kind == _SECRETS and self._on_secrets is not None:
            form, length = struct.unpack_from(order + "II", body)
            if form == _TLS_KEY_LOG:
                self._on_secrets(body[8 : 8 + length])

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
