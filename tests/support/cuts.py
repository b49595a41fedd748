"""Real captures with packets taken out, and how what is read from them compares with the whole."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from h2scope import events
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from tests.support import pcap, programs


def segments_of(path, ports, size=1448):
    """As tshark reads them, and split as a real network would. Each has a time of its own."""
    names = ["frame.time_relative", "tcp.srcport", "tcp.dstport", "tcp.seq_raw", "tcp.ack_raw", "tcp.flags"]
    only_tcp = [f"-dtcp.port=={port},data" for port in ports] + ["-otcp.desegment_tcp_streams:false", "-Ytcp"]
    columns = [f"-e{name}" for name in (*names, "tcp.payload")]
    found, latest = [], 0.0
    for line in programs.run("tshark", "-n", "-r", path, *only_tcp, "-Tfields", *columns).stdout.splitlines():
        time, source, target, seq, ack, flags, payload = line.split("\t")
        ends = ("client", int(source), int(target)) if int(target) in ports else ("upstream", int(target), int(source))
        data = bytes.fromhex(payload)
        for at in range(0, len(data) or 1, size):
            latest = max(latest + 2e-6, round(float(time), 6))
            own = int(flags, 16) & ~(pcap.FIN if at + size < len(data) else 0)
            found.append(pcap.Tcp(latest, *ends, (int(seq) + at) % 2**32, int(ack), own, data[at : at + size]))
    return found


class Seen(NamedTuple):
    """What was read from some segments. A connection is known by its client's address."""

    events: list
    clients: dict
    findings: list
    text: str

    def frames(self):
        return Counter(
            (event.time, self.clients[event.conn], event.event, event.from_, event.code, *_particulars(event))
            for event in self.events
            if event.event in ("rst_stream", "goaway")
        )

    def calls(self):
        ended = (event for event in self.events if event.event == "call" and event.ended != "unseen")
        return {(self.clients[event.conn], event.stream): event for event in ended}

    def named(self):
        """Each mention of a call's method."""
        for event in self.events:
            listed = getattr(event, "open_streams", None) or getattr(event, "streams_cut", [])
            for one in [event] if event.event in ("call", "rst_stream") else listed:
                if one.method not in (None, "unknown"):
                    yield (self.clients[event.conn], one.stream), one.method

    def causes(self):
        return {finding.cause for finding in self.findings if finding.severity != "info"}


def read(segments, ports=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cut.pcap")).write_bytes(pcap.pcap(segments, **options))
        found = []
        ports = {one.server_port for one in segments} if ports is None else ports
        account, _ = Reading(ports=ports, log_calls=True, on_captured=found.append).account_of([str(path)])
    assert [event for event in found if event.event == "internal_error"] == []
    clients = {event.conn: event.client for event in found if event.event == "connection_open"}
    findings = list({event.id: event for event in found if event.event == "finding"}.values())
    standing = [finding for finding in findings if not finding.withdrawn]
    return Seen(found, clients, standing, Renderer(account, colour=False, width=120).text())


def time_of(segment):
    return events.timestamp(int(pcap.START) + round(segment.time, 6))


def without(segments, lost):
    return [one for index, one in enumerate(segments) if index not in lost]


def wrong_claims(whole, part):
    """What `part` says that is not so. It may say less."""
    methods, calls = dict(whole.named()), whole.calls()
    wrong = [("frame", frame[1:]) for frame in _untimed(part.frames()) - _untimed(whole.frames())]
    wrong += [("method", key, method) for key, method in part.named() if methods.get(key, method) != method]
    for key, call in part.calls().items():
        if (true := calls.get(key)) is None:
            continue
        # A client that gives up at a deadline which was not seen only looks as if it had cancelled.
        statuses = {true.status, "unknown", *["CANCELLED"] * (true.from_ == "client" and not call.timeout_s)}
        if call.status not in statuses or call.timeout_s not in (None, true.timeout_s):
            wrong.append(("status", key, call.status, true.status, call.timeout_s, true.timeout_s))
        # A server that ends a stream under its client is reported even if it said OK.
        if true.status == "OK" and not call.routine and not true.request_open:
            wrong.append(("failure", key, call.method, call.message))
        # What waited behind a gap gets the time of the gap's end.
        if call.duration_s > true.duration_s + 0.1 or (
            not call.joined_late and call.duration_s < true.duration_s - 0.1
        ):
            wrong.append(("age", key, call.duration_s, true.duration_s))
    return wrong


def missed_frames(whole, rest, part):
    """The resets and GOAWAYs of `rest`, the end of the whole capture, that `part` lacks."""
    # A frame that ends in a sender's first packet may have begun before it.
    firsts = {(one.client_port, one.side): time_of(one) for one in reversed(rest) if one.data}
    expected = Counter()
    for frame, count in whole.frames().items():
        first = firsts.get((int(frame[1].rpartition(":")[2]), frame[3]))
        expected[frame] = count * (first is not None and frame[0] > first)
    return list(_untimed(+expected) - _untimed(part.frames()))


def share_named(part):
    calls = [call for call in part.calls().values() if call.grpc]
    return sum(call.method != "unknown" for call in calls), len(calls)


def _untimed(frames):
    return Counter(frame[1:] for frame in frames.elements())


def _particulars(frame):
    return (frame.stream, "") if frame.event == "rst_stream" else (frame.last_stream, frame.debug)
