"""Wireshark's own sample captures. They are not ours, so they are read from a folder outside the project."""

import os
from collections import defaultdict
from pathlib import Path

import pytest

from h2scope.capture.flow import Flow
from h2scope.connection.core import Connection
from h2scope.state.frame_ring import FROM_CLIENT, FrameRing
from tests.support import programs
from tests.support.tls_capture import Explained

# The folder `test` of Wireshark's source, with `captures/` and `keys/`.
FOLDER = Path(os.environ.get("WIRESHARK_SAMPLES", "/nonexistent"))
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="WIRESHARK_SAMPLES names no folder")
IN_ORDER = "-otcp.reassemble_out_of_order:TRUE"

# For each capture: its key log, and where tshark is to expect HTTP/2 or TLS.
HTTP2 = {
    "grpc_person_search_json_with_image.pcapng.gz": (None, "50052,http2"),
    "grpc_person_search_protobuf_with_image.pcapng.gz": (None, "50051,http2"),
    "grpc_person_search_protobuf_with_image-missing_headers.pcapng.gz": (None, "50051,http2"),
    "grpc_stream_reassembly_sample.pcapng.gz": (None, "44363-50051,http2"),
    "grpc_web.pcapng.gz": (None, "57228,http2"),
    "http2-brotli.pcapng": (None, "443,tls"),
    "http2-data-reassembly.pcap": ("http2-data-reassembly.keys", "8443,tls"),
    "http2_follow_multistream.pcapng": (None, "443,tls"),
}
# For these, tshark makes a key log from the pre-shared key that Wireshark's tests give.
PSK = "ca19e028a8a372ad2d325f950fcaceed"
TLS = {
    "http2-brotli.pcapng": None,
    "http2-data-reassembly.pcap": "http2-data-reassembly.keys",
    "http2_follow_multistream.pcapng": None,
    "tls12-aes128ccm.pcap": PSK,
    "tls12-aes256gcm.pcap": PSK,
    "tls12-chacha20poly1305.pcap": "tls12-chacha20poly1305.keys",
    "tls12-dsb.pcapng": None,
    "tls13-rfc8446.pcap": "tls13-rfc8446.keys",
}


def tshark(name, keylog, *args):
    keys = ["-o", f"tls.keylog_file:{FOLDER / 'keys' / keylog}"] if keylog else []
    return programs.run("tshark", "-n", "-r", FOLDER / "captures" / name, *keys, IN_ORDER, *args).stdout


def explain(name, keylog):
    return Explained(FOLDER / "captures" / name, *([FOLDER / "keys" / keylog] if keylog else []))


def port_of(address):
    return int(address.rpartition(":")[2])


def way(link, from_client):
    return (port_of(link.client.address), port_of(link.upstream.address))[:: 1 if from_client else -1]


@pytest.mark.parametrize("name", HTTP2)
def test_the_frames_are_those_that_tshark_gives(name, monkeypatch):
    (keylog, port), ours, theirs, links = HTTP2[name], defaultdict(list), defaultdict(list), {}
    fields = ["tcp.srcport", "tcp.dstport", "http2.streamid", "http2.type", "http2.flags", "http2.length"]
    rows = tshark(name, keylog, f"-dtcp.port=={port}", "-Yhttp2.type", "-Tfields", *(f"-e{field}" for field in fields))
    for row in rows.splitlines():
        (source,), (target,), *columns = ([int(word, 0) for word in column.split(",")] for column in row.split("\t"))
        theirs[source, target] += zip(*columns, strict=True)
    begin, add = Connection.__init__, FrameRing.add

    def note_link(connection, interpreter, link):
        links[link.frames] = link
        begin(connection, interpreter, link)

    def note_frame(ring, stream, kind, flags, length, origin, now):
        ours[way(links[ring], origin == FROM_CLIENT)].append((stream, kind, flags, length))
        add(ring, stream, kind, flags, length, origin, now)

    monkeypatch.setattr(Connection, "__init__", note_link)
    monkeypatch.setattr(FrameRing, "add", note_frame)
    explain(name, keylog)
    if name == "grpc_stream_reassembly_sample.pcapng.gz":
        # It ends inside this DATA frame. h2scope counts a frame from its header, and tshark once it is whole.
        assert ours[63646, 50051].pop() == (3, 0, 0, 15968)
    assert theirs and ours == theirs


@pytest.mark.parametrize("name", TLS)
def test_the_plaintext_is_what_tshark_gives(name, monkeypatch, tmp_path):
    keylog, ours, theirs, receive = TLS[name], defaultdict(bytes), defaultdict(bytes), Flow._receive
    if keylog == PSK:
        tshark(name, None, f"-otls.psk:{PSK}", "--export-tls-session-keys", keylog := tmp_path / "keys")
    for stream in set(tshark(name, keylog, "-Ytls", "-dtcp.port==4433-8443,tls", "-Tfields", "-etcp.stream").split()):
        lines = tshark(name, keylog, "-q", "-dtcp.port==4433-8443,tls", f"-zfollow,tls,raw,{stream}").splitlines()
        for line in lines[6:-1]:
            theirs[stream, line.startswith("\t")] += bytes.fromhex(line)

    def note_plaintext(flow, piece):
        if flow._tap is not None and flow._tap.is_open:
            ours[flow, piece.side] += piece.data
        return receive(flow, piece)

    monkeypatch.setattr(Flow, "_receive", note_plaintext)
    explain(name, keylog)
    assert theirs and sorted(ours.values()) == sorted(theirs.values())


@pytest.mark.parametrize(
    ("name", "keylog", "version"),
    [
        ("dhe1.pcapng.gz", "dhe1_keylog.dat", "TLSv1"),
        ("tls13-20-chacha20poly1305.pcap", "tls13-20-chacha20poly1305.keys", "0x7f14"),
    ],
)
def test_an_old_version_and_a_draft_are_named(name, keylog, version):
    assert f"its version, {version}, is not supported" in explain(name, keylog).of("inspection_lost")[0].reason
