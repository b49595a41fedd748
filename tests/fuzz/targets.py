"""One function a parser. Each takes any bytes, and may only return or raise the error that the parser documents."""

import contextlib
import tempfile
from pathlib import Path

from h2scope.builtin import CATALOGUE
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
from tests.support.playback import Playback
from tests.support.programs import ROOT
from tests.support.strict_peer import GRPC_RESPONSE, request_headers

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
    decoder = HeaderDecoder(Limits())
    with contextlib.suppress(InspectionError):
        for block in data.split(SEPARATOR):
            fields = decoder.decode(block).fields
            assert HeaderDecoder(Limits(), portable=True).decode(literal_block(fields)).fields == fields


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
}
