"""The detectors on a fake clock: long timers, peers that no library imitates, and what must not be concluded."""

import random
from dataclasses import replace

import pytest
from hyperframe.frame import HeadersFrame, SettingsFrame

from h2scope.diagnosis.facts import Handshake, Http2, ProbeFacts, Rpc
from h2scope.events import TlsFacts
from h2scope.systems.etcd.survey import EtcdStatus, EtcdSurvey
from h2scope.wire import codes, frames, grpc
from tests.support import scripted
from tests.support.etcd_client import RANGE, WATCH
from tests.support.scene import Http2Wire, Scene

pytestmark = pytest.mark.scene

CALL = "/shop.Cart/Add"
TLS_PORT = ProbeFacts("a:2379", handshake=Handshake("tls", TlsFacts(mode="terminated")))
WORKING_PORT = ProbeFacts("a:2379", http2=Http2("h2"), grpc=Rpc("status", 0.0, status=0))
DEAD_BACKEND = ProbeFacts("a:2379", http2=Http2("h2"), grpc=Rpc("http", 0.0, http_status=502))
CLOSED_PORT = ProbeFacts("a:2379", connect_error="Connection refused")


def kinds(scene):
    return [finding.kind for finding in scene.diagnosis.findings()]


def answer_probe(scene, facts):
    (wish,) = scene.diagnosis.take_wishes()
    scene.probed(wish, facts)


def reset_after(scene, seconds, wire=None):
    call = (wire or scene.dial()).start(CALL).ask({}).answer(b"")
    scene.wait(seconds)
    call.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(1.5)


def hang_up_mutely(scene):
    scene.dial(settings=False).close("upstream")


def refuse_dial(scene):
    scene.connect(error="Connection refused")


def cut_after(scene, seconds):
    wire = scene.dial()
    wire.start(CALL).ask({}).answer(b"")
    scene.wait(seconds)
    wire.close("upstream")


def test_one_round_silence_is_only_possibly_a_timer_and_two_make_it_likely():
    scene = Scene()
    reset_after(scene, 60.02)
    assert scene.finding("stream-timeout").confidence == "possible"
    reset_after(scene, 60.01)
    finding = scene.finding("stream-timeout")
    assert (finding.confidence, finding.count) == ("likely", 2)
    assert "after 60s of silence" in finding.summary


def test_a_finding_names_its_cause_its_call_and_its_latest_sighting():
    scene = Scene()
    wire = scene.dial()
    for _ in range(2):
        wire.fail(CALL, "who are you?", status=16, after=10)
        wire.read()
    scene.wait(600)
    finding = scene.events("finding")[-1]
    assert (finding.state, finding.cause, finding.stream) == ("resolved", "login-refused", 5)
    assert (finding.first_seen, finding.last_seen) == (scene.scope.timestamp(1010), scene.scope.timestamp(1020))


@pytest.mark.parametrize(("size", "expected"), [(20_000, "metadata-too-large"), (200, "failing-calls")])
def test_a_client_refuses_trailers_before_all_of_them_have_passed(size, expected):
    scene = Scene()
    wire = scene.dial()
    wire.send("client", SettingsFrame(settings={codes.MAX_HEADER_LIST_SIZE: 16384}).serialize())
    call = wire.start(CALL).ask({}, end=True)
    wire.send("upstream", HeadersFrame(call.id, bytes(size), flags=["END_HEADERS", "END_STREAM"]).serialize()[:-100])
    call.reset("client", codes.ENHANCE_YOUR_CALM)
    assert kinds(scene) == [expected]


def test_timer_with_an_odd_value_is_found_when_it_repeats():
    scene = Scene()
    reset_after(scene, 37.3)
    assert kinds(scene) == ["failing-calls"]
    reset_after(scene, 37.3)
    assert "37.3s of silence" in scene.finding("stream-timeout").summary
    assert scene.finding("stream-timeout").confidence == "possible"
    reset_after(scene, 37.3)
    assert scene.finding("stream-timeout").confidence == "likely"
    assert scene.finding("failing-calls").state == "resolved"


def test_streams_that_end_together_prove_no_timer():
    scene = Scene()
    wire = scene.dial()
    calls = [wire.start(CALL).ask({}).answer(b"") for _ in range(10)]
    scene.wait(37.3)
    for call in calls:
        call.reset("upstream", codes.INTERNAL_ERROR)
    assert kinds(scene) == ["failing-calls"]


@pytest.mark.parametrize("seed", range(10))
def test_resets_at_random_ages_are_never_likely_a_timer(seed):
    scene, randomness = Scene(), random.Random(seed)
    wire = scene.dial()
    for _ in range(60):
        reset_after(scene, randomness.uniform(0.1, 20), wire)
    assert not [
        found for found in scene.events("finding") if (found.kind, found.confidence) == ("stream-timeout", "likely")
    ]


def test_a_silent_call_that_meets_an_age_limit_is_not_said_to_be_busy():
    scene = Scene()
    call = scene.dial().start(CALL).ask({}, end=True)
    for _ in range(4):
        scene.wait(7.5)
        call.answer(b"")
    call.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(3)
    assert "at the age of 30s, though it was not idle" in scene.finding("stream-timeout").summary
    reset_after(scene, 30)
    assert scene.finding("stream-timeout").summary.endswith("at the age of 30s.")


def test_timer_on_the_clients_silence_is_told_from_one_on_age():
    scene = Scene()
    for busy_for in (3.3, 7.7):
        call = scene.dial().start(CALL)
        scene.wait(busy_for)
        call.ask({})
        for _ in range(4):
            scene.wait(7.5)
            call.answer(b"")
        call.reset("upstream", codes.INTERNAL_ERROR)
    assert "after 30s without a byte from the client" in scene.finding("stream-timeout").summary


def test_behind_a_proxy_its_timer_is_only_a_note():
    scene = Scene()
    for _ in range(3):
        call = scene.dial().start(WATCH).ask({}).answer(b"")
        scene.wait(60)
        call.reset("client", codes.CANCEL)
    assert scene.finding("stream-timeout").severity == "info"


def test_server_that_stops_after_a_round_silence_is_no_timer():
    scene = Scene()
    wire = scene.dial()
    call = wire.start(WATCH).ask({}).answer(b"")
    scene.wait(5)
    wire.send("upstream", frames.data_frame(call.id, b"", True) + frames.rst_stream(call.id, 0) + frames.goaway(1, 0))
    scene.wait(2)
    assert (kinds(scene), scene.alarms) == (["connection-cut"], set())


def test_the_endings_of_several_restarts_do_not_add_up_to_a_timer():
    scene = Scene()
    for restart in range(3):
        wire = scene.dial()
        call = wire.start(WATCH).ask({}).answer(b"")
        scene.wait(3 + 17 * restart)
        call.ask({})
        scene.wait(7.3 - restart)
        call.answer(b"")
        scene.wait(1 + restart)
        wire.send("upstream", frames.data_frame(call.id, b"", True))
        wire.goaway("upstream", call.id)
        wire.close("upstream")
        scene.wait(60)
    assert {finding.kind for finding in scene.events("finding")} == {"connection-cut"}


@pytest.mark.parametrize("phase", [0.1, 0.7])
def test_a_doubt_that_is_settled_late_does_not_undo_the_timer_that_the_next_call_confirmed(phase):
    scene = Scene()
    wire = scene.dial(settings=False)
    wire.send("upstream", SettingsFrame(settings={5: 1 << 20, 3: 250, 6: 1048896}).serialize())
    scene.wait(phase)
    for _ in range(2):
        call = wire.start(CALL).ask({}, end=True)
        for _ in range(20):
            call.answer(b"")
            scene.wait(0.05)
        call.reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(2)
    finding = scene.finding("stream-timeout")
    assert [one.cause for one in finding.candidates] == ["traefik-write-timeout", "stream-age-limit"]
    assert finding.count == 2


def test_unknown_failure_says_what_the_calls_have_in_common():
    scene = Scene()
    wire = scene.dial()
    for stream in range(101, 113, 4):
        wire.send("client", scripted.request(RANGE, stream) + scripted.request(CALL, stream + 2, tenant="canary"))
        wire.send("upstream", scripted.status(stream, 0) + scripted.response(stream + 2, bytes(1019)))
        wire.send("upstream", frames.rst_stream(stream + 2, 0x77))
        scene.wait(0.01)
    finding = scene.finding("failing-calls")
    assert "UNKNOWN_119: so far only calls with the metadata `tenant` fail" in finding.summary
    assert [one.cause for one in finding.candidates][:2] == ["only-some-metadata", "only-large-responses"]
    assert "all after exactly 1KiB of response; all with the metadata tenant" in finding.evidence[1]
    assert finding.evidence[2] == f"failing: {CALL}; other methods succeed"


def test_unavailable_is_an_alarm_only_once_it_outlasts_a_restart():
    scene = Scene()
    wire = scene.dial()
    for _ in range(50):
        wire.fail(CALL, "stopping", after=0.1)
    assert not scene.alarms
    wire.fail(CALL, "stopping", after=5)
    assert scene.alarms == {"failing-calls"}


def test_restarts_never_add_up_to_an_alarm():
    scene = Scene()
    for _ in range(6):
        cut_after(scene, 30)
        answer_probe(scene, CLOSED_PORT)
        scene.wait(200)
    assert not scene.alarms


def test_cut_is_an_alarm_if_the_upstream_never_went_away():
    scene = Scene()
    cut_after(scene, 7.3)
    assert not scene.alarms
    answer_probe(scene, WORKING_PORT)
    assert scene.alarms == {"connection-cut"}


def test_reset_in_reply_to_the_first_write_after_a_long_silence():
    scene = Scene()
    wire = scene.dial()
    wire.read()
    scene.wait(400)
    wire.start(RANGE).ask({}, end=True)
    wire.tell("closed", "upstream", "reset")
    assert scene.alarms == {"connection-cut"}
    assert "as soon as the client wrote after 6m40s of silence" in scene.finding("connection-cut").summary


def test_stream_ids_running_out():
    scene = Scene()
    scene.dial().send("client", scripted.request(CALL, frames.MAX_STREAM_ID - 2000))
    scene.wait(1)
    assert "1000 stream ids left" in scene.finding("stream-limit").summary


def test_full_slots_that_keep_turning_over_are_no_finding():
    scene = Scene()
    wire = scene.dial()
    wire.send("upstream", frames.settings({codes.MAX_CONCURRENT_STREAMS: 1}))
    for _ in range(30):
        call = wire.start(CALL).ask({}, end=True)
        scene.wait(0.2)
        call.finish()
    assert not kinds(scene)


def test_data_past_the_window_names_the_sender():
    scene = Scene()
    call = scene.dial().start(CALL).ask({}, end=True).answer(bytes(70_000))
    call.reset("client", codes.FLOW_CONTROL_ERROR)
    scene.wait(1)
    finding = scene.finding("protocol-violation")
    assert (kinds(scene), finding.confidence) == (["protocol-violation"], "certain")
    assert finding.summary.startswith("The upstream a:2379 broke")


def test_window_that_is_never_returned_stalls_and_resolves():
    scene = Scene()
    wire = scene.dial()
    call = wire.start(CALL).ask({}, end=True)
    message = grpc.message(bytes(100_000))[:65_535]
    pieces = (frames.data_frame(call.id, message[at : at + 16_384], False) for at in range(0, 65_535, 16_384))
    wire.send("upstream", scripted.response(call.id) + b"".join(pieces))
    scene.wait(5)
    assert "miscounts windows" in scene.finding("flow-stall").advice
    wire.send("client", frames.window_update(0, 1000) + frames.window_update(call.id, 1000))
    scene.wait(40)
    assert scene.finding("flow-stall").state == "resolved"


def test_large_read_beside_a_watch_is_a_note():
    scene = Scene()
    wire = scene.dial()
    wire.start(WATCH).ask({})
    call = wire.start(RANGE).ask({}, end=True)
    wire.send("upstream", scripted.response(call.id) + frames.data_frame(call.id, b"\0\0\xa0\0\0", False))
    scene.wait(2)
    finding = scene.finding("flow-stall")
    assert finding.severity == "info"
    assert f"10MiB response to {RANGE} shares its connection with {WATCH}" in finding.summary


def test_envoys_route_timeout_is_taken_at_its_word():
    scene = Scene()
    scene.dial().fail(CALL, "upstream request timeout", after=15)
    assert scene.finding("stream-timeout").confidence == "likely"


def test_client_that_a_mesh_holds_up():
    scene = Scene()
    wire = Http2Wire(scene, scene.connect())
    scene.wait(10)
    assert (kinds(scene), scene.alarms) == (["silent-client"], set())
    wire.send("client", scripted.opening())
    wire.send("upstream", frames.settings({}))
    scene.wait(1)
    assert scene.alarms == {"silent-client"}


@pytest.mark.parametrize(
    ("alpn", "answer", "kind"),
    [
        (["h2"], b"HTTP/1.1 400 Bad Request\r\n\r\n", "tls-to-plaintext"),
        (["req_fw_sb-act_v1"], b"\x15\x03\x03\x00\x02\x02\x50", "alpn-mismatch"),
        (["h2"], b"\x15\x03\x03\x00\x02\x02\x46", "tls-handshake-failed"),
        (["h2"], b"\x15\x03\x03\x00\x02\x02\x2a", "client-cert-rejected"),
    ],
    ids=["mesh-guesses-http", "vault-cluster-port", "old-tls", "no-client-certificate"],
)
def test_answers_to_a_tls_hello(alpn, answer, kind):
    scene = Scene(may_probe=False)
    wire = Http2Wire(scene, scene.connect())
    wire.send("client", scripted.client_hello(alpn))
    wire.send("upstream", answer)
    wire.close("upstream")
    assert kinds(scene) == [kind]


def test_mute_closes_wait_for_one_probe_and_fold():
    scene = Scene()
    for _ in range(100):
        hang_up_mutely(scene)
    assert not kinds(scene)
    answer_probe(scene, TLS_PORT)
    scene.wait(10)
    hang_up_mutely(scene)
    assert (kinds(scene), scene.finding("plaintext-to-tls").count) == (["plaintext-to-tls"], 101)
    assert not scene.diagnosis.take_wishes()


def test_probe_that_never_returns_does_not_hide_the_failure():
    scene = Scene()
    hang_up_mutely(scene)
    scene.wait(11)
    assert scene.finding("plaintext-to-tls").confidence == "possible"


def test_mute_close_of_a_port_that_just_worked_is_no_mismatch():
    scene = Scene(may_probe=False)
    scene.dial().close("client")
    hang_up_mutely(scene)
    assert (kinds(scene), scene.alarms) == (["upstream-down"], set())


def test_outage_without_probes_becomes_an_error_when_dials_keep_failing():
    scene = Scene(may_probe=False)
    for _ in range(7):
        refuse_dial(scene)
        scene.wait(1)
    assert not scene.alarms
    scene.wait(2)
    refuse_dial(scene)
    assert scene.finding("upstream-down").severity == "error"
    scene.wait(1)
    scene.connect()
    scene.wait(1)
    assert scene.finding("upstream-down").state == "resolved"


def test_outage_that_ended_unseen_is_resolved_by_the_probe():
    scene = Scene()
    refuse_dial(scene)
    scene.wait(9)
    answer_probe(scene, WORKING_PORT)
    assert (scene.finding("upstream-down").state, scene.alarms) == ("resolved", set())


@pytest.mark.parametrize(
    ("facts", "expected"),
    [(WORKING_PORT, ("stream-timeout", "warning")), (DEAD_BACKEND, ("connection-cut", "info"))],
    ids=["timer", "restart"],
)
def test_probe_tells_a_proxys_timer_from_its_backends_restart(facts, expected):
    scene = Scene()
    wire = scene.dial()
    call = wire.start(CALL).ask({})
    wire.headers("upstream", call.id, {":status": "200", "content-type": "application/grpc", "server": "nginx"})
    scene.wait(60)
    call.reset("upstream", codes.INTERNAL_ERROR)
    answer_probe(scene, facts)
    scene.wait(5)
    assert [(found.kind, found.severity) for found in scene.diagnosis.findings()] == [expected]


def test_restart_of_one_member_behind_a_balancer_is_no_alarm():
    scene = Scene()
    scene.dial().read(member=1)
    cut_after(scene, 60)
    answer_probe(scene, replace(WORKING_PORT, survey=EtcdSurvey(status=EtcdStatus(member_id=2, leader=2))))
    assert not scene.alarms
    assert "as on a restart" in scene.events("finding")[-1].summary


def test_end_of_a_run_brings_out_what_was_held_back():
    scene = Scene()
    hang_up_mutely(scene)
    call = scene.dial().start(CALL).ask({}).answer(b"")
    scene.wait(60)
    call.reset("upstream", codes.INTERNAL_ERROR)
    hang_up_mutely(scene)
    scene.conclude()
    assert {"stream-timeout", "upstream-down"} <= {event.kind for event in scene.events("finding")}


def test_calls_cut_by_the_proxys_own_stop_are_no_finding():
    scene = Scene()
    wire = scene.dial()
    wire.start(WATCH)
    wire.tell("abort", "fin", why="h2scope is stopping")
    assert not kinds(scene)


@pytest.mark.parametrize(
    ("probe", "state"), [(Rpc("http", 0.0, http_status=404), "open"), (WORKING_PORT.grpc, "resolved")]
)
def test_a_probe_that_has_no_route_does_not_show_that_the_backend_is_back(probe, state):
    scene = Scene()
    wire = scene.dial()
    wire.headers("upstream", wire.start(CALL).ask({}, end=True).id, [(":status", "502")], end=True)
    answer_probe(scene, ProbeFacts("a:2379", http2=Http2("h2"), grpc=probe))
    scene.wait(1)
    assert scene.finding("upstream-down").state == state
