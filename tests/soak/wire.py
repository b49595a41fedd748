"""The proxy's counters of RST_STREAM and GOAWAY, against tshark's own reading of a capture.

A frame can reach a socket that the proxy has closed, or is about to. On the clients' side the log says how many bytes
were read, so it is known whether such a frame was seen. On the upstream's side it may or may not have been.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from tests.soak.chaos import INJECTED_CODES
from tests.soak.traffic import HEADER_LIST_MARK
from tests.support import net
from tests.support.capture import Capture
from tests.support.prometheus import Metrics

_KINDS = ("rst_stream", "goaway")
_CROSSING_S = 1
_FIN, _RST = 1, 4
_REFUSED_STREAM = 7


@dataclass
class Tally:
    counted: int
    certain: int = 0
    doubtful: int = 0
    unread: int = 0

    @property
    def agrees(self) -> bool:
        return self.certain <= self.counted <= self.certain + self.doubtful

    def __str__(self) -> str:
        text = f"counted {self.counted}, tshark {self.certain}"
        if self.doubtful:
            text += f", and {self.doubtful} more as the proxy closed"
        return text + (f", and {self.unread} more after it closed" if self.unread else "")


@dataclass
class _Flow:
    """One TCP connection. A frame is its kind, its sender, its time and the offset of its packet's end."""

    client_port: int | None
    relayed: bool = False
    closing: bool = False
    closed_by_proxy_at: float = float("inf")
    frames: list[tuple[str, str, float, int]] = field(default_factory=list)


def compare(
    capture: Capture, listeners: dict[int, str], metrics: Metrics, closes: list[dict[str, Any]]
) -> dict[tuple[str, str], Tally]:
    """By kind and sender. `capture` holds both legs of `listeners`, and `closes` are the events of those."""

    def counted(kind: str, sender: str) -> int:
        selections = [{"code": name} for name in INJECTED_CODES.values()] if sender == "proxy" else [{}]
        selections = [{"listener": name, **labels} for labels in selections for name in listeners.values()]
        return int(sum(metrics.value(f"h2scope_{kind}_total", from_=sender, **labels) for labels in selections))

    tallies = {(k, sender): Tally(counted(k, sender)) for k in _KINDS for sender in ("client", "upstream", "proxy")}
    bytes_read: dict[int, deque[int]] = defaultdict(deque)  # in order, since ports get used again
    for close in sorted(closes, key=lambda close: close["conn"]):
        bytes_read[net.split(close["client"])[1]].append(close["client_bytes"])
    for flow in _flows(capture, set(listeners)):
        read = bytes_read[flow.client_port].popleft() if flow.client_port else 0
        for kind, sender, time, offset in flow.frames if flow.relayed else []:
            crossed = time > flow.closed_by_proxy_at - _CROSSING_S
            if crossed and sender == "upstream":
                tallies[kind, sender].doubtful += 1
            elif crossed and sender == "client" and offset > read:
                tallies[kind, sender].unread += 1
            else:
                tallies[kind, sender].certain += 1
    return tallies


def _flows(capture: Capture, listener_ports: set[int]) -> list[_Flow]:
    member_ports = set(capture.ports) - listener_ports
    wanted = f"http2.type in {{3,7}} or http2.settings.max_header_list_size == {HEADER_LIST_MARK}"
    rows = capture.fields(
        f"{wanted} or tcp.flags.reset == 1 or tcp.flags.fin == 1",
        *("tcp.stream", "tcp.srcport", "tcp.dstport", "tcp.seq", "tcp.len", "tcp.flags", "frame.time_relative"),
        *("http2.settings.max_header_list_size", "http2.rst_stream.error", "http2.goaway.error"),
        timeout=3600,
    )
    flows: dict[int, _Flow] = {}
    for row in rows:
        number, source, destination, sequence, length, flags = (int(value, 0) for value in row[:6])
        time, list_sizes, *codes = row[6:]
        to_client = source in listener_ports
        sender = "client" if destination in listener_ports else "upstream" if source in member_ports else "proxy"
        flow = flows.setdefault(number, _Flow(destination if to_client else source if sender == "client" else None))
        flow.relayed |= str(HEADER_LIST_MARK) in list_sizes.split(",")
        if flags & (_FIN | _RST):
            if sender == "proxy" and (flags & _RST or not flow.closing):
                flow.closed_by_proxy_at = min(flow.closed_by_proxy_at, float(time))
            flow.closing = True
        for kind, found in zip(_KINDS, codes, strict=True):
            for code in map(int, filter(None, found.split(","))):
                # The proxy's frames are mostly relayed ones, and grpcio has its own use for REFUSED_STREAM.
                if sender != "proxy" or (code in INJECTED_CODES and (to_client or code != _REFUSED_STREAM)):
                    flow.frames.append((kind, sender, float(time), sequence + length - 1))
    return [flows[number] for number in sorted(flows)]
