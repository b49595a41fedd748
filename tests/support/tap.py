"""A capture of our own loopback ports that needs no process: the kernel keeps the packets until they are asked for."""

import ctypes
import functools
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tests.support import programs
from tests.support.waiting import wait_until

_SO_ATTACH_FILTER, _SO_TIMESTAMP, _SO_RCVBUFFORCE = 26, 29, 33
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_IPV4, _RAW_IP = 0x0800, 101
_ROOM, _WHOLE = 256 << 20, 1 << 18


class Tapped(NamedTuple):
    at: float
    # From its IPv4 header on.
    data: bytes

    @property
    def ports(self) -> tuple[int, int]:
        return struct.unpack_from("!HH", self.data, (self.data[0] & 15) * 4)


class Tap:
    """Of TCP over IPv4, to or from `ports`."""

    def __init__(self, ports: Collection[int]) -> None:
        try:
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        except (PermissionError, AttributeError):
            raise programs.MissingPeer("the right to capture packets") from None
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _ROOM)
        except PermissionError:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _ROOM)
        _start_the_stamps()
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _filter(ports)))
        program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._socket.setblocking(False)
        self._socket.bind(("lo", _IPV4))

    def packets(self) -> Iterator[Tapped]:
        """Those since the last call."""
        while True:
            try:
                data, notes, _, _ = self._socket.recvmsg(_WHOLE, 64)
            except BlockingIOError:
                return
            yield Tapped(_stamp(notes), data)

    def dropped(self) -> int:
        return struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]

    def close(self) -> None:
        self._socket.close()


def _stamp(notes: list[tuple[int, int, bytes]]) -> float:
    seconds, microseconds = struct.unpack("ll", notes[0][2])
    return seconds + microseconds / 1e6


@functools.cache
def _start_the_stamps() -> socket.socket:
    """The kernel stamps packets only while some socket wants that, and begins late. Until then it stamps each read."""
    keeper = socket.socket(type=socket.SOCK_DGRAM)
    keeper.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
    keeper.bind(("127.0.0.1", 0))

    def is_stamped_on_arrival() -> bool:
        keeper.sendto(b"?", keeper.getsockname())
        time.sleep(0.001)  # so that the two times differ
        read_at = time.time()
        return _stamp(keeper.recvmsg(1, 64)[1]) < read_at - 0.0005

    wait_until(is_stamped_on_arrival)
    return keeper


def _filter(ports: Collection[int]) -> list[tuple[int, int, int, int]]:
    """In classic BPF, each step is an operation, where to jump if it is true and if it is false, and an operand."""
    load_byte, load_header_size, load_port, if_equal, keep = 0x30, 0xB1, 0x48, 0x15, 0x06
    steps = [(load_byte, 0, 0, 9), (if_equal, 1, 0, socket.IPPROTO_TCP), (keep, 0, 0, 0), (load_header_size, 0, 0, 0)]
    for offset in (0, 2):
        steps.append((load_port, 0, 0, offset))
        for port in ports:
            steps += [(if_equal, 0, 1, port), (keep, 0, 0, _WHOLE)]
    return [*steps, (keep, 0, 0, 0)]


def as_pcap(packets: Iterable[Tapped]) -> bytes:
    parts = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, _WHOLE, _RAW_IP)]
    for at, data in packets:
        parts += [struct.pack("<IIII", *divmod(round(at * 1e6), 10**6), len(data), len(data)), data]
    return b"".join(parts)
