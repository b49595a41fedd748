"""One function a parser. Each takes any bytes, and may only return or raise the error that the parser documents."""

import contextlib
import struct
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from jh2._hazmat import Decoder

from h2scope.builtin import CATALOGUE
from h2scope.capture.preamble import Preamble
from h2scope.capture.tls.ciphers import Tls13Keys
from h2scope.capture.tls.keylog import MASTER, KeyLog
from h2scope.capture.tls.records import RecordCutter
from h2scope.capture.tls.suites import SUITES
from h2scope.config.address import parse_address
from h2scope.config.errors import ConfigError
from h2scope.config.load import load_config
from h2scope.config.rules import SCENARIOS, parse_rules
from h2scope.explain.reading import Reading
from h2scope.rules.book import RuleBook, RuleRefused
from h2scope.rules.from_events import rule_file_text
from h2scope.state.limits import InspectionError, Limits
from h2scope.state.scope import Scope
from h2scope.state.units import parse_duration, parse_rate, parse_size
from h2scope.systems.etcd.api import METHODS
from h2scope.wire import first_bytes, frames, grpc, tls
from h2scope.wire.headers import HeaderDecoder, literal_block
from tests.support import pcap, recordings
from tests.support.certs import Certs
from tests.support.playback import Playback
from tests.support.programs import ROOT
from tests.support.strict_peer import GRPC_RESPONSE, request_headers
from tests.support.tls_capture import Explained, contexts, encrypted

SCRATCH = tempfile.TemporaryDirectory()
SEPARATOR = b"\xf0\x9f\x92\x94"
SIDES = ("client", "upstream")
READ_METHODS = [*METHODS, "/subscribe.StateChangeSubscription/Subscribe"]
FAULTS = [
    {"at": "request_message", "match": {"key": "job"}, "every": 2, "do": {"set": {"key": "k"}}},
    {"at": "response_message", "every": 5, "do": [{"delay": {"duration": "1ms"}}, "drop"]},
    {"at": "response", "every": 3, "do": {"http": {"status": 502}}},
    {"at": "request", "every": 4, "do": "rst_stream"},
    {"at": "client_goaway", "do": {"status": {"code": 14}}},
]


def _converse(data, *rules):
    """The input is reads, each beginning with a byte that says who sent it."""
    playback = Playback(*rules, log_calls=True)
    wire = playback.connect()
    for read in filter(None, data.split(SEPARATOR)):
        wire.send(SIDES[read[0] & 1], read[1:])
        playback.wait((read[0] >> 1) / 100)
    for side in SIDES:
        wire.close(side)
    playback.wait(1)
    assert not playback.scope.links and playback.scope.open_streams == playback.scope.calls_in_flight == 0
    parse_rules(rule_file_text(playback.log, "log").encode(), "replay")
    return wire


def connection(data):
    assert _converse(data).byte_exact()


def edited_connection(data):
    _converse(data, *FAULTS)


def messages(data):
    """Requests and responses of every method that a dialect reads."""
    playback = Playback(log_keys=True)
    wire = playback.connect()
    wire.send("client", frames.PREFACE + frames.settings({}))
    wire.send("upstream", frames.settings({}))
    method = READ_METHODS[sum(data[:1]) % len(READ_METHODS)]
    for side, headers in zip(SIDES, (request_headers(method), GRPC_RESPONSE), strict=True):
        block = literal_block([(name.encode(), value.encode(), False) for name, value in headers])
        wire.send(side, frames.header_frames(1, block, False, 16_384))
    for number, body in enumerate(data[1:].split(SEPARATOR)):
        wire.send(SIDES[number & 1], frames.data_frame(1, grpc.message(body), False))
    if kind := METHODS.get(method, (None, None))[1]:
        kind.keys(data)
        with contextlib.suppress(ValueError):
            value = kind.parse_value("header.raft_term", "9")
            rewritten = kind.rewrite(data, {"header.raft_term": value})
            assert set(kind.values(rewritten, "header.raft_term")) <= {value}
            assert kind.values(rewritten, "header.revision") == kind.values(data, "header.revision")
    wire.close("upstream", "reset")


def header_blocks(data):
    decoder, library = HeaderDecoder(Limits()), Decoder(Limits().header_bytes)
    library.max_allowed_table_size = Limits().header_table
    with contextlib.suppress(InspectionError):
        for block in data.split(SEPARATOR):
            fields = decoder.decode(block).fields
            assert fields == library.decode(block, True)
            assert HeaderDecoder(Limits()).decode(literal_block(fields)).fields == fields


def openings(data):
    classify = CATALOGUE.interpreter(Scope("")).classify
    whole = classify(data, final=True)
    assert all(classify(data[:size]) in (None, whole) for size in range(min(len(data), 130)))
    first_bytes.classify_upstream(data)
    tls.RecordReader().feed(data)


def small_values(data):
    assert grpc.parse_timeout(data) >= 0
    grpc.decode_status_text(data)
    grpc.unzip(data, "gzip", 100)
    for parse in (parse_duration, parse_size, parse_rate, parse_address):
        with contextlib.suppress(ValueError):
            parse(data.decode("utf-8", "replace"))


def rule_files(data):
    with contextlib.suppress(ConfigError, RuleRefused):
        RuleBook(Scope(""), "api", CATALOGUE.shapes).add(parse_rules(data, "rules.yaml"), 0.0)


def _as_file(data):
    (path := Path(SCRATCH.name, "input")).write_bytes(data)
    return str(path)


def config_files(data):
    with contextlib.suppress(ConfigError):
        load_config(_as_file(data), {}, {})


def logs(data):
    with contextlib.suppress(ConfigError):
        Reading().account_of([_as_file(data)])


def capture_files(data):
    logs(data)


def capture_streams(data):
    """What `sniff` takes for the capture does not depend on how a pipe cuts it."""
    found = []
    for size in (len(data) + 1, 7):
        with contextlib.suppress(ConfigError):
            preamble = Preamble("input")
            kept = b"".join(preamble.strip(data[at : at + size]) for at in range(0, len(data), size))
            preamble.end()
            assert kept == data[preamble.skipped :]
            found.append(kept)
    assert len(set(found)) <= 1


def late_join(data):
    """Reads as for `connection`. The second bit of a read's first byte puts a gap ahead of it."""
    playback = Playback(log_calls=True)
    wire = playback.connect()
    if sum(data[:1]) & 4:
        wire.connection.join_late(playback.now)
    for read in filter(None, data.split(SEPARATOR)):
        if read[0] & 2:
            wire.connection.miss(SIDES[read[0] & 1], 1 + (read[0] >> 3) ** 3, "a gap", playback.now)
        wire.send(SIDES[read[0] & 1], read[1:])
        playback.wait((read[0] >> 3) / 100)
    for side in SIDES:
        wire.close(side)
    playback.wait(1)
    assert not playback.scope.links and playback.scope.open_streams == playback.scope.calls_in_flight == 0
    assert not playback.scope.internal_errors


def key_logs(data):
    """The same file gives the same secrets, whether it is read at once or as it grows."""
    with contextlib.suppress(ConfigError):
        whole, growing = KeyLog([_as_file(data)]), KeyLog([_as_file(b"")])
        for size in (len(data) // 3, len(data) - 9, len(data)):
            _as_file(data[: max(size, 0)])
            growing.refresh()
        assert {random for random, _ in whole.newest_first(MASTER)} <= dict(growing.newest_first(MASTER)).keys()


def tls_records(data):
    """Reads as for `late_join`, as a capture. Its key log has the secrets of the first inputs."""
    steps, lost = [], set()
    for number, read in enumerate(filter(None, data.split(SEPARATOR))):
        steps.append(recordings.Step(number + (read[0] >> 3) / 32, 1, SIDES[read[0] & 1], read[1:], None))
        lost |= {steps[-1].time} if read[0] & 2 else set()
    steps += [recordings.Step(len(steps) + 1, 1, side, b"", "fin") for side in SIDES]
    tcp = [segment for segment in pcap.segments(steps) if segment.time not in lost]
    Explained(_as_file(pcap.pcap(tcp)), _KEYLOG)
    cutter, pieces = RecordCutter(), [data[at : at + 61] for at in range(0, len(data), 61)]
    assert list(RecordCutter().feed(data)) == [found for piece in pieces for found in cutter.feed(piece)]


def tls_contents(data):
    """Mutated ciphertext never opens. So here each read is sealed as it is, and its last byte is its content type."""
    keys, sealed, sequences = Tls13Keys(SUITES[0x1301], _SECRET), [], [0, 0]
    for read in filter(None, data.split(SEPARATOR)):
        header = b"\x17\x03\x03" + (len(read) + 15).to_bytes(2)
        nonce = (keys._iv ^ sequences[read[0] & 1]).to_bytes(12)
        sequences[read[0] & 1] += 1
        sealed.append(read[:1] + header + AESGCM(keys._key).encrypt(nonce, read[1:], header))
    tls_records(SEPARATOR.join([*_HELLOS[: 0 if sum(data[:1]) & 4 else 2], *sealed]))


def captures_with_secrets(data):
    with contextlib.suppress(ConfigError):
        Explained(_as_file(data))


def _hello(kind, rest):
    body = b"\x03\x03" + _SECRET + b"\0" + rest
    return bytes([kind - 1]) + b"\x16\x03\x03" + struct.pack("!HBxH", len(body) + 4, kind, len(body)) + body


_SECRET, _KEYLOG = bytes(range(32)), Path(SCRATCH.name, "keys")
_HELLOS = [_hello(1, b"\0\2\x13\1\1\0"), _hello(2, b"\x13\1\0" + b"\0\6\0\x2b\0\2\3\4")]
_KEYLOG.write_text("".join(f"{s}_TRAFFIC_SECRET_0 {_SECRET.hex()} {_SECRET.hex()}\n" for s in ("CLIENT", "SERVER")))


def _sessions():
    certs, steps = Certs(Path(SCRATCH.name, "certs")), recordings.load("consul/subscribe-aborted-191").steps[:12]
    ciphers = [None, *(f"ECDHE-ECDSA-{name}" for name in ("AES128-GCM-SHA256", "CHACHA20-POLY1305", "AES128-SHA"))]
    return [encrypted(steps, *contexts(certs, _KEYLOG, cipher)) for cipher in ciphers]


def _reads(steps, first=0, end=b""):
    return SEPARATOR.join(bytes([first | (step.side == "upstream")]) + step.data + end for step in steps)


def _captures_with_secrets():
    captures = [pcap.pcapng(pcap.segments(steps)) for steps in _sessions()]
    secrets = _KEYLOG.read_bytes()
    body = struct.pack("<4sI", b"KSLT", len(secrets)) + secrets + bytes(-len(secrets) % 4)
    size = struct.pack("<I", len(body) + 12)
    return [capture[:28] + struct.pack("<I", 10) + size + body + size + capture[28:] for capture in captures]


def _late_conversations():
    every = [steps for name in recordings.names() for steps in recordings.load(name).connections().values()]
    return [_reads(steps[4:40], 4) for steps in every if len(steps) > 8] + _conversations()[-3:]


def _conversations():
    every = [steps for name in recordings.names() for steps in recordings.load(name).connections().values()]
    found = [SEPARATOR.join(bytes([step.side == "upstream"]) + step.data for step in steps[:40]) for steps in every]
    answer = b'HTTP/1.1 500 X\r\nContent-Length: 17\r\nX-Etcd-Index: 0\r\n\r\n{"errorCode":300}'
    paths = (b"/v2/keys/a?wait=true", b"/v1/health/service/a?index=1&wait=2s", b"/health")
    return found + [b"\x00GET %s HTTP/1.1\r\nHost: a\r\n\r\n%s\x01%s" % (path, SEPARATOR, answer) for path in paths]


def _captures():
    tcp = pcap.segments(recordings.load("consul/subscribe-aborted-191").steps)
    return [pcap.pcap(tcp), pcap.pcapng(tcp)]


def _files(folder, pattern):
    return lambda: [path.read_bytes() for path in sorted(folder.glob(pattern))]


_HEADER = b"\x0a\x08\x08\x01\x10\x02\x18\x03\x20\x04"
# Each target, and where its first inputs come from.
TARGETS = {
    connection: _conversations,
    edited_connection: _conversations,
    messages: lambda: [
        bytes([n]) + b"\x08\x07" + SEPARATOR + _HEADER + b"\x10\x07\x18\x01" for n in range(len(READ_METHODS))
    ],
    header_blocks: lambda: [b"\x82\x40\x01a\x01b" + SEPARATOR + b"\x20\xbe"],
    openings: lambda: [conversation[1:].partition(SEPARATOR)[0] for conversation in _conversations()],
    small_values: lambda: [b"1m30s", b"64KiB/s", b"https://[::1]:2379", b"100m"],
    rule_files: lambda: _files(SCENARIOS, "*.yaml")() + _files(ROOT / "tests/config/stored", "rules*")(),
    config_files: _files(ROOT / "tests/config/stored", "config*"),
    logs: _files(ROOT / "tests/outputs", "*.jsonl"),
    capture_files: _captures,
    capture_streams: lambda: [b"Welcome\n" + capture[:200] for capture in _captures()],
    late_join: _late_conversations,
    key_logs: lambda: [b"# keys\r\nCLIENT_RANDOM %s %s\r\n" % (b"a1" * 32, b"B2" * 48) + _KEYLOG.read_bytes()[:400]],
    tls_records: lambda: list(map(_reads, _sessions())),
    tls_contents: lambda: [
        _reads(recordings.load("consul/subscribe-aborted-191").steps[:12], first, b"\x17") for first in (0, 4)
    ],
    captures_with_secrets: _captures_with_secrets,
}
