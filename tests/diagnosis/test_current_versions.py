"""What is known only from the source of current releases, on scripted traffic."""

import pytest
from hyperframe.frame import GoAwayFrame, SettingsFrame

from h2scope.wire import codes
from h2scope.wire.frames import PREFACE
from tests.support.scene import Http2Wire, Scene

HYPER = {codes.INITIAL_WINDOW_SIZE: 1 << 20, codes.MAX_FRAME_SIZE: 16384, codes.MAX_HEADER_LIST_SIZE: 16384}
LIMITS = {
    "too_many_resets": "max_pending_accept_reset_streams",
    "too_many_internal_resets": "max_local_error_reset_streams",
}


@pytest.mark.parametrize("settings", [HYPER, {}], ids=["recognised", "unrecognised"])
@pytest.mark.parametrize("debug", LIMITS)
def test_each_of_hyper_s_reset_guards_has_its_own_limit(debug, settings):
    scene = Scene(may_probe=False)
    wire = scene.dial(settings=False)
    wire.send("upstream", SettingsFrame(settings=settings).serialize())
    wire.unary("/a.B/C")
    for _ in range(21):
        wire.start("/a.B/C").reset("client", codes.CANCEL)
    goaway = GoAwayFrame(last_stream_id=43, error_code=codes.ENHANCE_YOUR_CALM, additional_data=debug.encode())
    wire.send("upstream", goaway.serialize())
    advice = scene.finding("connection-cut").advice
    assert [limit for limit in LIMITS.values() if limit in advice] == [LIMITS[debug]]


def refused_by_consul(type_byte):
    scene = Scene(may_probe=False)
    Http2Wire(scene, wire := scene.connect()).send("client", type_byte + PREFACE)
    wire.close("upstream")
    wire.close("client")
    [finding] = scene.diagnosis.findings()
    return finding


def test_grpc_between_consul_servers_is_not_taken_for_streaming():
    assert refused_by_consul(b"\x08").kind == "consul-streaming-off"
    finding = refused_by_consul(b"\x09")
    assert finding.confidence == "possible" and "streaming" not in repr(finding)


def test_advice_says_where_consul_s_tls_keys_are_now():
    advice = refused_by_consul(b"\x09").advice
    assert all(key in advice for key in ("verify_outgoing", "tls.defaults", "tls.internal_rpc"))
