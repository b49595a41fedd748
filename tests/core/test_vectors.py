"""The public http2jp test files. They are not ours, so they are read from a folder outside the project."""

import json
import os
from pathlib import Path

import pytest

from h2scope.state.limits import Limits
from h2scope.wire import frames
from h2scope.wire.headers import HeaderDecoder
from tests.support.playback import Playback
from tests.support.programs import ROOT

# A folder with `hpack/` and `frames/`; by default any `vectors` in a folder beside the checkout.
FOLDER = Path(os.environ.get("HTTP2_VECTORS") or next(ROOT.parent.glob("*/vectors"), "/nonexistent"))


def files(pattern):
    return sorted(FOLDER.glob(pattern)) or [pytest.param(None, marks=pytest.mark.skip("no http2jp vectors"))]


def name(path):
    return path and f"{path.parent.name}/{path.stem}"


@pytest.mark.parametrize("path", files("hpack/*/story_*.json"), ids=name)
def test_header_stories(path):
    decoder = HeaderDecoder(Limits())
    for case in json.loads(path.read_text())["cases"]:
        decoded = [
            {name.decode(): value.decode()} for name, value, _ in decoder.decode(bytes.fromhex(case["wire"])).fields
        ]
        assert decoded == case["headers"]


@pytest.mark.parametrize("side", ["client", "upstream"])
@pytest.mark.parametrize("path", files("frames/*/*.json"), ids=name)
def test_frames_are_read_and_relayed(path, side):
    case = json.loads(path.read_text())
    playback = Playback()
    wire = playback.connect()
    wire.send("client", frames.PREFACE + frames.settings({}))
    wire.send("upstream", frames.settings({}))
    window = wire.link.peer("upstream" if side == "client" else "client").send_window
    wire.send(side, bytes.fromhex(case["wire"]))
    assert wire.byte_exact()
    if case["error"]:
        return
    stated, payload = case["frame"], case["frame"]["frame_payload"]
    header = (stated["stream_identifier"], stated["type"], stated["flags"], stated["length"])
    if stated["type"] != frames.HEADERS or stated["flags"] & frames.END_HEADERS:
        assert wire.link.frames.headers()[-1][:4] == header
    if stated["type"] == frames.RST_STREAM:
        assert [(e.stream, e.code_value) for e in playback.events("rst_stream")] == [(header[0], payload["error_code"])]
    if stated["type"] == frames.GOAWAY:
        [goaway] = playback.events("goaway", from_=side)
        assert (goaway.last_stream, goaway.code_value, goaway.debug) == (
            payload["last_stream_id"],
            payload["error_code"],
            payload["additional_debug_data"],
        )
    if stated["type"] == frames.SETTINGS:
        assert wire.link.peer(side).settings == dict(map(tuple, payload["settings"]))
    if stated["type"] == frames.WINDOW_UPDATE and not header[0]:
        assert (
            wire.link.client.send_window + wire.link.upstream.send_window
            == 2 * window + payload["window_size_increment"]
        )
