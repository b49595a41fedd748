"""Rules that change while traffic runs: by file, by command, and from a log."""

import os

import grpc
import pytest

from h2scope.config.rules import parse_rules
from h2scope.rules.book import API_LIFETIME
from h2scope.rules.from_events import rule_file_text, rule_text
from tests.support import recordings
from tests.support.cli import h2scope
from tests.support.etcd_client import EtcdClient
from tests.support.grpc_client import Client
from tests.support.grpc_service import CHAT, ECHO
from tests.support.hops import Nginx
from tests.support.playback import Playback
from tests.support.strict_peer import OK, Conversation
from tests.support.waiting import wait_until

pytestmark = pytest.mark.scene

ONCE = f"  - {{name: once, match: {{method: {ECHO}}}, times: 1, do: {{status: {{code: ABORTED}}}}}}\n"
CUT_CHATS = f"  - {{name: cut, match: {{method: {CHAT}}}, at: now, do: {{rst_stream: {{code: 11}}}}}}\n"


def echo(client):
    return client.channel.unary_unary(ECHO).future(b"", timeout=20).code().name


def open_chat(client, start):
    chat = start(client.duplex(CHAT))
    chat.send(b"")
    chat.receive()
    return chat


def test_a_configmap_swap_a_bad_edit_and_unchanged_counters(service, run_proxy, start, tmp_path):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "rules.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        os.replace(tmp_path / "..new", tmp_path / "..data")

    publish("v1", "rules:\n" + ONCE)
    (tmp_path / "rules.yaml").symlink_to("..data/rules.yaml")
    proxy = run_proxy("--upstream", service.address, "--rules", tmp_path / "rules.yaml")
    client = start(Client(proxy.address))
    chat = open_chat(client, start)
    assert echo(client) == "ABORTED"

    publish("v2", "rules:\n" + ONCE.replace("times", "tiems"))
    assert "rules.yaml:2: unknown key 'tiems'" in proxy.wait_for("rules", action="rejected")["error"]
    assert proxy.metrics().value("h2scope_rules_armed") == 1

    publish("v3", "rules:\n" + CUT_CHATS + ONCE)
    assert chat.call.code().name == "RESOURCE_EXHAUSTED"
    assert echo(client) == "OK"

    (tmp_path / "rules.yaml").write_text("rules:\n" + ONCE.replace("times: 1", "times: 2"))
    proxy.wait_for("rules", action="loaded", rules=["once"], armed=1)
    wait_until(lambda: len(proxy.events("rules", action="loaded")) == 3)
    assert [echo(client) for _ in range(3)] == ["ABORTED", "ABORTED", "OK"]
    assert "--faults api" in h2scope("rules", "clear", "--admin", proxy.admin).stderr


def test_add_list_remove_and_clear(service, run_proxy, start, tmp_path):
    proxy = run_proxy("--upstream", service.address, "--faults", "api", "--name", "edge-1")
    client = start(Client(proxy.address))
    chat = open_chat(client, start)

    def rules(*args):
        result = h2scope("rules", *args, "--admin", proxy.admin)
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    (tmp_path / "mine.yaml").write_text("rules:\n" + ONCE + CUT_CHATS, "utf-16")
    status, said = rules("add", tmp_path / "mine.yaml")
    assert status == 0 and f"Proxy edge-1 at {proxy.admin}" in said and "Added: once, cut" in said
    assert (chat.call.code().name, echo(client), echo(client)) == ("RESOURCE_EXHAUSTED", "ABORTED", "OK")
    assert "once request status 2 1 spent" in rules("list")[1]
    assert "Removed: once" in rules("remove", "once")[1]
    assert rules("remove", "once")[0] == 2
    assert "Removed: cut It has no rules." in rules("clear")[1]
    proxy.stop()
    assert rules("list")[0] == 2


def test_an_api_rule_without_for_expires_after_ten_minutes():
    playback = Playback()
    playback.rules.add(
        parse_rules(b"rules: [{name: a, do: close}, {name: b, for: 1h, do: close}]", "api"), playback.now
    )
    playback.wait(API_LIFETIME + 1)
    assert API_LIFETIME == 600 and [armed.name for armed in playback.rules.rules] == ["b"]


def test_a_real_failure_is_replayed_against_a_healthy_server(etcd, run_proxy, start, tmp_path):
    def symptom(proxy):
        with (
            EtcdClient(proxy.address) as client,
            client.watch("quiet") as watch,
            pytest.raises(grpc.RpcError) as failure,
        ):
            watch.response()
        return (
            failure.value.code(),
            failure.value.details(),
            round(proxy.wait_for("rst_stream", routine=False)["age_s"]),
        )

    nginx = start(Nginx(etcd.address, location="grpc_read_timeout 2s;"))
    production = run_proxy("--upstream", nginx.address, "--log", tmp_path / "events.jsonl")
    original = symptom(production)
    production.stop()

    written = h2scope("rules", "from-log", tmp_path / "events.jsonl", check=True).stdout
    assert "idle:" in written and "# The upstream reset /etcdserverpb.Watch/Watch with INTERNAL_ERROR" in written
    (tmp_path / "replay.yaml").write_text(written)
    assert symptom(run_proxy("--upstream", etcd.address, "--rules", tmp_path / "replay.yaml")) == original


def late_reset(talk, served):
    talk.settle(3).server.send_reset(served, 2)


def reset_of_a_busy_stream(talk, served):
    for _ in range(50):
        talk.settle(0.1).answer(served, b"event")
    talk.server.send_reset(served, 99)


def reset_at_goaway(talk, served):
    talk.answer(served, b"created")
    talk.settle(5).client.send_goaway(0)
    talk.settle().server.send_reset(served, 5)


def goaway_and_close(talk, served):
    talk.answer(served, b"created")
    talk.settle(4).server.send_goaway(1, 11, b'too_many_pings\n"# \x1b')
    talk.settle(2).wire.close("upstream")


def cut(talk, served):
    talk.answer(served, b"created")
    talk.settle(60).wire.close("upstream", "reset")


def no_leader(talk, served):
    talk.settle(7).answer(served, trailers=[("grpc-status", "14"), ("grpc-message", "etcdserver: no leader")])


def gateway_timeout(talk, served):
    talk.settle(2).server.send_headers(served, [(":status", "504")], end=True)


def no_trailers(talk, served):
    talk.answer(served, b"reply")
    talk.server.send_data(served, b"", end=True)


FAILURES = {
    late_reset: lambda talk, served: None,
    reset_of_a_busy_stream: lambda talk, served: [talk.settle(0.1).answer(served, b"event") for _ in range(70)],
    reset_at_goaway: lambda talk, served: (talk.answer(served, b"created"), talk.settle(5).client.send_goaway(0)),
    goaway_and_close: lambda talk, served: talk.answer(served, b"created"),
    cut: lambda talk, served: talk.answer(served, b"created"),
    no_leader: lambda talk, served: None,
    gateway_timeout: lambda talk, served: None,
    no_trailers: lambda talk, served: talk.answer(served, b"reply", trailers=OK),
}


@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: failure.__name__)
def test_each_kind_of_failure_replays_at_the_same_moment(failure):
    def experience(playback, behaviour):
        talk = Conversation(playback).settle()
        stream, served = talk.call("/odd[name]/*Watch", b"", end=failure is no_trailers)
        behaviour(talk, served)
        talk.settle().settle(100)
        closed = talk.wire.closed("client")
        talk.wire.close("client")
        [call] = playback.events("call")
        goaways = [(each.error_code, each.additional_data) for each in talk.client.goaways]
        return (
            call.status,
            call.ended,
            call.code,
            round(call.duration_s),
            stream.header("grpc-message"),
            goaways,
            closed,
        )

    production, replay = Playback(), Playback()
    original = experience(production, failure)
    replay.load(rule_file_text(production.log, "log"), API_LIFETIME)
    assert len(replay.rules.rules) == 1
    assert experience(replay, FAILURES[failure]) == original
    assert "rules: []" in rule_file_text(replay.log, "log")


def test_what_cannot_be_expressed_is_listed_and_the_routine_is_skipped():
    talk = Conversation(Playback()).settle()
    for code in (8, 11):
        talk.client.send_reset(talk.call()[0], code)
    talk.settle()
    text = rule_file_text(talk.playback.log, "log")
    assert "#   1 x RST_STREAM ENHANCE_YOUR_CALM from the client" in text and "rules: []" in text
    assert [rule_text(event) for event in talk.playback.events("rst_stream")] == [None, None]


def test_the_real_mesh_defect_becomes_a_rule_at_the_clients_goaway():
    playback = Playback()
    playback.play(recordings.load("mesh/defect-front").steps)
    rules = parse_rules(rule_file_text(playback.log, "log").encode(), "replay").rules
    assert ("client_goaway", 5) in [(rule.at.name, getattr(rule.do[-1], "code", None)) for rule in rules]
