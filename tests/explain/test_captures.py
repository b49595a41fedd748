"""Captures made from the recordings, whole and spoilt in every way that real ones are."""

import gzip
import multiprocessing
import random
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from h2scope.capture.clock import CaptureClock
from h2scope.config.errors import ConfigError
from h2scope.diagnosis.engine import Diagnosis
from h2scope.events import timestamp
from h2scope.explain import memory, replay
from h2scope.explain.reading import Reading
from h2scope.explain.render import Renderer
from h2scope.explain.sources import Source
from h2scope.outputs.phrases import phrase_of
from h2scope.rules.from_events import rule_text
from h2scope.state.observations import Tick
from h2scope.wire import frames
from h2scope.wire.headers import literal_block
from tests.support import recordings
from tests.support.logs import START
from tests.support.pcap import ACK, FIN, LINKS, RST, SYN, V4, V6, Tcp, in_order_of_arrival, pcap, pcapng, segments
from tests.support.playback import Playback
from tests.support.recordings import Step
from tests.support.strict_peer import request_headers

STEPS = recordings.load("mesh/defect-front").steps
WHOLE = segments(STEPS)


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        paths = [tmp_path / f"{number}.pcap" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        found = []
        account, _ = Reading(on_captured=found.append, **options).account_of([str(path) for path in paths])
        assert [event for event in found if event.event == "internal_error"] == []
        return account, found

    return read


def frames_of(found):
    return [
        (event.conn, event.event, event.from_, event.code, getattr(event, "stream", None))
        for event in found
        if event.event in ("rst_stream", "goaway")
    ]


def story(account, found):
    calls = [(event.conn, event.stream, event.method, event.status) for event in found if event.event == "call"]
    return sorted(frames_of(found), key=str), sorted(calls), sorted(finding.kind for finding in account.findings)


def kinds(account):
    return {finding.kind for finding in account.findings if finding.severity != "info"}


def test_the_defective_mesh_is_diagnosed_from_a_capture(read):
    account, found = read(pcap(WHOLE))
    assert "goaway-dropped-streams" in kinds(account)
    assert (6, "rst_stream", "upstream", "STREAM_CLOSED", 1) in frames_of(found)
    assert (found[0].client, found[0].upstream) == ("10.0.0.1:40001", "10.0.0.2:2379")
    assert found[0].time == "2027-01-15T08:00:01.642050Z"


def test_consuls_streaming_incident_is_diagnosed_from_a_capture(read):
    account, _ = read(pcap(segments(recordings.load("consul/streaming-tls-byte-191").steps, port=8300)))
    assert kinds(account) == {"consul-tls-byte"}


@pytest.mark.parametrize(
    "name",
    ["mesh/fixed-front", "consul/streaming-fixed-192", "consul/subscribe-healthy-191", "consul/rpc-multiplex-v2-191"],
)
def test_healthy_traffic_raises_no_alarm(read, name):
    assert kinds(read(pcap(segments(recordings.load(name).steps)))[0]) == set()


@pytest.mark.parametrize("name", recordings.names())
def test_a_capture_gives_the_events_and_findings_of_a_proxy(read, name):
    steps = recordings.load(name).steps
    proxy = Playback()
    proxy.play(steps)
    for wire in proxy.wires:
        wire.connection.abandon(proxy.now)
    proxy.scope.log_load(proxy.now, {})
    proxy.settle()
    account, found = read(pcap(segments(steps, size=60_000)))

    def essence(logged):
        names = ("event", "conn", "from_", "stream", "method", "code", "status", "routine", "how", "protocol", "action")
        return [[getattr(event, name, None) for name in names] for event in logged if event.event != "finding"]

    assert essence(found) == essence(proxy.log)
    assert kinds(account) == {finding.kind for finding in proxy.findings() if finding.severity != "info"}


FORMS = {
    **{f"{link} {hosts[0]}": partial(pcap, WHOLE, link, hosts) for link in LINKS for hosts in (V4, V6)},
    "big-endian": lambda: pcap(WHOLE, order=">"),
    "nanoseconds": lambda: pcap(WHOLE, ticks=10**9),
    "a clock that starts at 0": lambda: pcap(WHOLE, start=0),
    "pcapng": lambda: pcapng(WHOLE),
    "big-endian pcapng": lambda: pcapng(WHOLE, V6, ">"),
    "pcapng sections": lambda: pcapng(WHOLE[:50]) + pcapng(WHOLE[50:], order=">"),
    "gzip": lambda: gzip.compress(pcapng(WHOLE)),
    "tiny segments": lambda: pcap(segments(STEPS, size=1)),
    "wrapping sequence numbers": lambda: pcap(segments(STEPS, first_seq=2**32 - 300)),
    "every packet twice": lambda: pcap([copy for segment in WHOLE for copy in (segment, segment)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_tells_the_same_story(read, form):
    account, found = read(FORMS[form]())
    assert story(account, found) == story(*read(pcap(WHOLE)))
    assert not [note for note in account.notes if ".pcap" in note]


@pytest.mark.parametrize("seed", range(20))
def test_retransmitted_and_reordered_segments_change_nothing(read, seed):
    rng = random.Random(seed)
    sent = []
    for segment in segments(STEPS, size=rng.choice([20, 90, 1448])):
        sent.append(segment)
        if segment.data and rng.random() < 0.3:
            skip = rng.randrange(len(segment.data))
            sent.append(replace(segment, seq=segment.seq + skip, data=segment.data[skip:]))
    shuffled = list(sent)
    for at in range(len(sent) - 4):
        window = shuffled[at : at + 4]
        if all(segment.data for segment in window) and sent[at + 3].time - sent[at].time < 0.01:
            shuffled[at : at + 4] = rng.sample(window, 4)
    assert shuffled != sent
    account, found = read(pcap(in_order_of_arrival(shuffled, sent)))
    assert story(account, found) == story(*read(pcap(WHOLE)))


def test_a_segment_that_the_network_lost_is_awaited(read):
    steps = [Step(0, 1, "client", frames.PREFACE + frames.settings({}), None)]
    steps += [Step(1, 1, "client", frames.goaway(0, code), None) for code in (1, 2)]
    *start, lost, later = segments(steps)
    account, found = read(pcap([*start, later, replace(lost, time=30)]))
    assert [event.code_value for event in found if event.event == "goaway"] == [1, 2]
    assert not any("gap" in note for note in account.notes)


BACK = segments(recordings.load("mesh/defect-back").steps)


def test_a_gap_is_said_and_hides_none_of_the_resets_after_it(read):
    missed = next(index for index, segment in enumerate(BACK) if segment.time > 3 and segment.data)
    account, found = read(pcap(BACK[:missed] + BACK[missed + 1 :]))
    whole, all_found = read(pcap(BACK))
    assert frames_of(found) == frames_of(all_found)
    methods = [[event.method for event in own if event.event == "rst_stream"] for own in (found, all_found)]
    assert all(method in (true, None) for method, true in zip(*methods, strict=True))
    assert methods[0][-1] == methods[1][-1]
    lost = [(event.from_, event.bytes) for event in found if event.event == "packets_lost"]
    assert lost == [(BACK[missed].side, len(BACK[missed].data))]
    assert any("1 of 1 connection had a gap" in note for note in account.notes)
    assert kinds(account) <= kinds(whole)


def test_a_start_in_mid_connection_is_said_and_hides_no_reset(read):
    account, found = read(pcap([segment for segment in BACK if segment.time > 1.9]))
    whole, all_found = read(pcap(BACK))
    assert frames_of(found) == frames_of(all_found)
    assert (found[0].upstream, found[0].joined_late) == ("10.0.0.2:2379", True)
    assert any("1 of 1 connection began before the capture did, so" in note for note in account.notes)
    assert kinds(account) <= kinds(whole)


@pytest.mark.parametrize("ending", [FIN, RST])
@pytest.mark.parametrize("sent", [b"", frames.data_frame(9, bytes(40), True)], ids=["silent", "a request"])
def test_a_connection_that_began_earlier_has_no_opening_and_no_age(read, ending, sent):
    packets = [
        Tcp(1, "client", 40000, 2379, 100, 500, ACK, sent),
        Tcp(1.001, "upstream", 40000, 2379, 500, 100 + len(sent), ACK | ending),
        Tcp(1.002, "client", 40000, 2379, 100 + len(sent), 501, ACK | FIN),
    ]
    account, found = read(pcap(packets))
    assert [finding.kind for finding in account.findings] == ["connection-cut"] * bool(sent)
    assert any("nothing that could be recognised" in note for note in account.notes) is not bool(sent)
    (close,) = (event for event in found if event.event == "connection_close")
    assert (close.joined_late, close.age_s, close.streams_cut_count, rule_text(close)) == (True, 0, bool(sent), None)
    assert close.routine is (ending == FIN and not sent)
    assert "after" not in phrase_of(close).text


@pytest.mark.parametrize("name", ["mesh/fixed-back", "mesh/fixed-front"])
def test_no_missed_packet_makes_healthy_traffic_look_ill(read, name):
    whole = segments(recordings.load(name).steps, acks=True)
    for missed in [index for index, segment in enumerate(whole) if segment.data][::3]:
        assert kinds(read(pcap(whole[:missed] + whole[missed + 1 :]))[0]) == set(), missed


def test_a_missed_handshake_hides_nothing(read):
    assert story(*read(pcap(BACK[3:]))) == story(*read(pcap(BACK)))


def test_a_short_snap_length_is_named(read):
    account, found = read(pcap(BACK, snap=96))
    assert any("short snap length" in note for note in account.notes)
    assert set() < set(frames_of(found)) <= set(frames_of(read(pcap(BACK))[1]))
    assert kinds(account) <= {"not-inspected"}


def test_one_direction_is_named(read):
    account, _ = read(pcap([segment for segment in WHOLE if segment.side == "client"]))
    assert any("only one direction" in note for note in account.notes)
    assert kinds(account) <= {"not-inspected"}


@pytest.mark.parametrize("skipped", [0, 6])
def test_tls_is_named(read, skipped):
    hello = recordings.load("consul/clienthello-to-plain-rpc-port-191").steps[0]
    steps = [hello] + [replace(hello, side=side, data=b"\x17\x03\x03\0\2ab") for side in ("upstream", "client") * 3]
    account, _ = read(pcap(segments(steps, port=8300)[skipped:]))
    assert any("used TLS, which hides calls" in note for note in account.notes)


def test_a_refused_and_an_unanswered_dial(read):
    refused = [Tcp(0, "client", 40001, 2379, 5, 0, SYN), Tcp(0, "upstream", 40001, 2379, 0, 6, RST | ACK)]
    unanswered = [Tcp(at, "client", 40002, 2381, 9, 0, SYN) for at in (1, 2, 4, 8)]
    account, found = read(pcap(refused + unanswered))
    errors = [event.error for event in found if event.event == "connection_close"]
    assert errors == ["Connection refused", "Connection timed out"]
    assert {finding.kind for finding in account.findings} == {"upstream-down"}


def test_ports_that_are_used_again_make_a_new_connection(read):
    first = [step for step in STEPS if step.conn == 1]
    again = segments([replace(step, time=step.time + 5) for step in first], first_seq=999_999)
    account, found = read(pcap(segments(first) + again))
    assert account.inputs[0].connections == 2
    assert [frame[1:] for frame in frames_of(found)] == [frame[1:] for frame in frames_of(found) if frame[0] == 1] * 2


def test_port_chooses_the_server(read):
    both = sorted(WHOLE + segments(STEPS, port=22), key=lambda segment: segment.time)
    assert story(*read(pcap(both), ports=[2379])) == story(*read(pcap(WHOLE)))
    assert any("no TCP connection on port 1" in note for note in read(pcap(both), ports=[1])[0].notes)


def test_calls_that_end_well_are_listed_on_request(read):
    assert "OK" not in {event.status for event in read(pcap(WHOLE))[1] if event.event == "call"}
    assert "OK" in {event.status for event in read(pcap(WHOLE), log_calls=True)[1] if event.event == "call"}


@pytest.mark.parametrize("skew", [0, 45])
def test_the_mesh_recordings_from_both_sides(read, skew):
    def both_sides(name):
        front, back = (recordings.load(f"mesh/{name}-{side}").steps for side in ("front", "back"))
        return read(pcap(segments(front, port=4140)), pcap(segments(back), start=START + skew))[0]

    defect, fixed = both_sides("defect"), both_sides("fixed")
    faults = {finding.id: finding for finding in defect.findings if finding.kind == "hop-fault"}
    assert any("the client got RST_STREAM STREAM_CLOSED" in fault.summary for fault in faults.values())
    assert any("with the end of its connection" in fault.summary for fault in faults.values())
    assert {origin.made_by for line in defect.timeline for origin in line.origins} <= {"hop", "front"}
    assert [path.skew_s for path in defect.paths + fixed.paths] == pytest.approx([skew, skew], abs=0.02)
    assert kinds(fixed) == set()
    roots = [finding.kind for finding in defect.findings if finding.severity != "info" and not finding.caused_by]
    assert roots == ["hop-fault"]


def test_a_cut_file_gives_what_precedes_the_cut(read):
    account, found = read(pcapng(WHOLE)[:-700])
    assert frames_of(found)[:10] == frames_of(read(pcap(WHOLE))[1])[:10]
    assert any("stops in the middle of a record" in note for note in account.notes)


def test_dropped_packets_and_unknown_links_are_said(read):
    assert any("dropped 12 packets" in note for note in read(pcapng(WHOLE, dropped=12))[0].notes)
    content = pcap(WHOLE)
    assert any("link type 105" in note for note in read(content[:20] + b"\x69\0\0\0" + content[24:])[0].notes)


def test_a_file_with_no_readable_packet_is_refused(read):
    with pytest.raises(ConfigError, match="damaged capture: a record has an impossible length"):
        read(pcap([]) + b"\xff" * 64)


@pytest.mark.parametrize("seed", range(40))
def test_damaged_files_never_raise(read, seed):
    rng = random.Random(seed)
    content = bytearray(rng.choice([pcap, pcapng])(WHOLE))
    for _ in range(rng.choice([1, 10, 200])):
        content[rng.randrange(400, len(content))] = rng.choice([0, 255, rng.randrange(256)])
    account, _ = read(bytes(content))
    assert account.inputs[0].packets > 0
    assert "\x1b" not in Renderer(account, colour=False, width=100).text()


@pytest.mark.parametrize("seed", range(40))
def test_impossible_tcp_never_raises(read, seed):
    rng = random.Random(seed)

    def spoilt(segment):
        field = rng.choice(["seq", "ack", "flags", "side", "time"])
        near = (getattr(segment, rng.choice(["seq", "ack"])) + rng.randint(-300, 300)) % 2**32
        values = {"flags": rng.randrange(32), "side": "client", "time": rng.uniform(0, 10 ** rng.randint(1, 9))}
        return replace(segment, **{field: values.get(field, rng.choice([near, rng.randrange(2**32)]))})

    account, found = read(pcap([spoilt(segment) if rng.random() < 0.1 else segment for segment in WHOLE]))
    assert account.inputs[0].packets == len(WHOLE)
    assert len(frames_of(found)) <= 2 * len(frames_of(read(pcap(WHOLE))[1]))


@pytest.mark.parametrize(
    "flood",
    [
        lambda n: Tcp(0, "client", 40000, 2379, 5000 + 1400 * n, 0, ACK if n else SYN, bytes(1399)),
        lambda n: Tcp(0, "client", 10000 + n % 100, 2379, 1400 * n, 0, ACK if n > 99 else SYN, bytes(1399)),
        lambda n: Tcp(0, "client", 10000 + n, 2379, 1, 0, SYN),
        lambda n: Tcp(0, "client", 40000, 10000 + n, 1, 0, SYN),
    ],
    ids=["a hole that never fills", "many such holes", "endless connections", "endless servers"],
)
def test_floods_take_bounded_memory(tmp_path, monkeypatch, flood):
    for name, value in {"HELD_BY_ONE": 1 << 18, "HELD_BY_ALL": 1 << 19, "MOST_FLOWS": 120, "MOST_SERVERS": 20}.items():
        monkeypatch.setattr(replay, name, value)
    path = tmp_path / "flood.pcap"
    path.write_bytes(pcap(flood(number) for number in range(4000)))
    tracemalloc.start()
    try:
        account, _ = Reading().account_of([str(path)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert account.inputs[0].packets == 4000
    assert peak < 3 << 20


def open_calls(count, then=b""):
    block = literal_block([(name.encode(), value.encode(), False) for name, value in request_headers("/a.B/C")])
    opening = frames.PREFACE + frames.settings({}) + frames.header_frames(1, block, False, 16_384)
    sent = (("client", opening), ("upstream", frames.settings({})), ("client", then))
    return segments([Step(0, conn, side, data, None) for conn in range(count) for side, data in sent], size=60_000)


@pytest.mark.parametrize("time", [-1e9, -30, 600, 1e9])
def test_one_damaged_time_changes_nothing(read, time):
    account, found = read(pcap([replace(one, time=time) if one is WHOLE[60] else one for one in WHOLE]))
    assert story(account, found) == story(*read(pcap(WHOLE)))
    assert found[-1].time == read(pcap(WHOLE))[1][-1].time
    assert any("time of 1 packet for damaged" in note for note in account.notes)


@pytest.mark.parametrize(
    "time", [lambda n: 2 * n, lambda n: n // 2 % 2 * 2e6, lambda n: n // 2 % 2 * 2e9], ids=["slow", "weeks", "decades"]
)
def test_work_grows_with_the_packets_and_not_with_the_time_that_they_span(read, monkeypatch, time):
    seen, examine = [], Diagnosis.examine
    monkeypatch.setattr(Diagnosis, "examine", lambda self, one: seen.append(type(one)) or examine(self, one))
    monkeypatch.setattr(replay, "FIRST_CREDIT", 0)
    tcp = open_calls(100) + [Tcp(time(number), "client", 5, 6, 0, 0, ACK) for number in range(2000)]
    account, _ = read(pcap(tcp + [replace(one, time=tcp[-1].time, flags=RST) for one in tcp[3:500:5]]))
    rounds = seen.count(Tick)
    assert 0 < rounds * 100 < 2 * len(tcp)
    assert account.failed_calls + account.routine["cancelled call"] == 100


def test_a_clock_that_jumps_for_ever_stays_within_the_calendar():
    clock = CaptureClock()
    for number in range(100_000):
        clock.move_to(number % 2 * 2e6)
    assert timestamp(1000 + clock.offset) > "1900"


def test_the_busiest_connections_are_let_go_when_memory_runs_short(read, monkeypatch):
    sizes = iter([0, 1 << 30])
    monkeypatch.setattr(memory, "_resident_bytes", lambda: next(sizes, 0))
    busy = [replace(one, client_port=999, time=1) for one in open_calls(1, frames.data_frame(1, bytes(50_000), False))]
    account, found = read(pcap(sorted(WHOLE + busy, key=lambda one: one.time)))
    assert any("the busiest connections (1) were not followed" in note for note in account.notes)
    assert [frame[1:] for frame in frames_of(found)] == [frame[1:] for frame in frames_of(read(pcap(WHOLE))[1])]


def resets_and_peak_memory(path):
    tracemalloc.start()
    entries = replay.Replay(Source(path), (), False, memory.MemoryGauge())
    return sum(entry.event.event == "rst_stream" for entry in entries), tracemalloc.get_traced_memory()[1]


def test_what_waited_behind_a_gap_is_given_out_bit_by_bit(tmp_path):
    *start, _, rest = segments(
        [Step(0, 1, "client", data, None) for data in (frames.PREFACE, b"lost", frames.rst_stream(1, 8) * 4500)],
        size=60_000,
    )
    (path := tmp_path / "gap.pcap").write_bytes(pcap([*start, rest]))
    # In a process of its own, since what earlier tests left running or growing would be counted too.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        resets, peak = pool.submit(resets_and_peak_memory, str(path)).result()
    assert resets == 4500 and peak < 1 << 20
