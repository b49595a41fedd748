"""A capture of TLS with its key log must tell the same story as the plaintext that it carries."""

import random
import re
import ssl
from dataclasses import replace

import pytest

from h2scope import events
from h2scope.capture.tls import effort
from h2scope.capture.tls.suites import SUITES
from h2scope.capture.tls.wiring import TappedReassembly
from h2scope.wire import frames
from h2scope.wire.headers import literal_block
from tests.support import recordings
from tests.support.pcap import segments
from tests.support.recordings import Step
from tests.support.strict_peer import GRPC_RESPONSE, request_headers
from tests.support.tls_capture import TlsPair, behind, contexts, encrypted

MESH = recordings.load("mesh/defect-front").steps
GCM, CHACHA, CBC = (f"ECDHE-ECDSA-{name}" for name in ("AES128-GCM-SHA256", "CHACHA20-POLY1305", "AES128-SHA"))
CIPHERS = [
    None, GCM, CHACHA, CBC,
    *(f"ECDHE-ECDSA-AES{name}" for name in ("256-GCM-SHA384", "128-CCM", "256-CCM8", "128-SHA256", "256-SHA384")),
]  # fmt: skip
NO_ENCRYPT_THEN_MAC = 1 << 19
METHOD = "/a.B/C"


def block(headers):
    return literal_block([(name.encode(), value.encode(), False) for name, value in headers])


def conversation(calls=30, conn=1):
    """The server resets every call."""
    said = [("client", frames.PREFACE + frames.settings({})), ("upstream", frames.settings({}))]
    for stream in range(1, 2 * calls, 2):
        request = frames.header_frames(stream, block(request_headers(METHOD)), False, 16_384)
        response = frames.header_frames(stream, block(GRPC_RESPONSE), False, 16_384)
        said += [("client", request + frames.data_frame(stream, bytes(5), True))]
        said += [("upstream", response + frames.data_frame(stream, bytes(5), False) + frames.rst_stream(stream, 2))]
    steps = [Step(conn + number / 100, conn, side, data, None) for number, (side, data) in enumerate(said)]
    return [*steps, *(Step(steps[-1].time, conn, side, b"", "fin") for side in ("client", "upstream"))]


def resets(explained):
    return [event.stream for event in explained.of("rst_stream")]


def tls_of(explained):
    return explained.of("connection_close")[-1].tls


def counted_methods(explained):
    return sorted({row.name for load in explained.account.top for row in load.tables["method"].rows})


def but_for_keys(explained):
    """All that must be as it is without a key log."""
    closes = [(close.from_, close.how, close.tls.turns, close.tls.alert) for close in explained.of("connection_close")]
    return explained.calls, explained.frames, set(explained.kinds), closes


@pytest.mark.parametrize("cipher", CIPHERS)
def test_every_cipher_tells_the_story_of_the_plaintext(explain, certs, keylog, cipher):
    opened = explain(segments(encrypted(MESH, *contexts(certs, keylog, cipher))), keylog)
    assert opened.story == explain(segments(MESH)).story
    assert "goaway-dropped-streams" in opened.kinds and "TLS" not in opened.notes
    assert len(opened.of("connection_open")) == len({step.conn for step in MESH})


def test_cbc_without_encrypt_then_mac(explain, certs, keylog):
    client, server = contexts(certs, keylog, CBC)
    client.options |= NO_ENCRYPT_THEN_MAC
    assert len(resets(explain(segments(encrypted(conversation(), client, server)), keylog))) == 30


def test_the_suites_have_the_numbers_and_the_strength_that_openssl_gives_them():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_ciphers("ALL:@SECLEVEL=0")
    shared = [(SUITES[own["id"] & 0xFFFF], own) for own in context.get_ciphers() if own["id"] & 0xFFFF in SUITES]
    assert len(shared) > 50
    for suite, own in shared:
        if suite.mode:
            assert suite.mode.lower() in own["symmetric"] and suite.key_size * 8 == own["alg_bits"], suite.name
            assert (suite.tag_size == 8) == own["name"].endswith(("CCM8", "CCM_8_SHA256"))
            assert suite.mode != "CBC" or suite.mac.name == own["digest"]


@pytest.mark.parametrize("cipher", [None, GCM])
@pytest.mark.parametrize("size", [1, 7, 60_000])
def test_records_may_be_cut_anywhere(explain, certs, keylog, cipher, size):
    steps = encrypted(conversation(3), *contexts(certs, keylog, cipher))
    assert resets(explain(segments(steps, size=size), keylog)) == [1, 3, 5]


@pytest.mark.parametrize(("outer", "inner"), [(b"PROXY TCP4 1.1.1.1 2.2.2.2 1 2\r\n", b""), (b"\x03", b"\x08")])
def test_tls_behind_a_proxy_header_or_consuls_type_byte(explain, certs, keylog, outer, inner):
    plain = behind(inner, conversation(3))
    steps = behind(outer, encrypted(plain, *contexts(certs, keylog)))
    assert explain(segments(steps, size=5), keylog).story == explain(segments(plain)).story


@pytest.mark.parametrize("cipher", [None, GCM])
def test_the_handshakes_facts_are_known_and_no_secret_is_shown(explain, certs, keylog, cipher):
    ends = contexts(certs, keylog, cipher, certs.client, mutual=True)
    opened = explain(segments(encrypted(conversation(3), *ends)), keylog)
    tls = tls_of(opened)
    assert (tls.decrypted, tls.key_error, tls.alpn, tls.server_name) == (True, None, "h2", "localhost")
    assert tls.cipher == ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256" if cipher else "TLS_AES_256_GCM_SHA384")
    assert "CN=server" in tls.certificate.subject and "CN=client" in tls.client_certificate.subject
    shown = b"".join(map(events.encode, opened.events)).decode() + repr(opened.account)
    assert not [secret for secret in re.findall(r"(?m)[0-9a-f]{64,}$", keylog.read_text()) if secret[:16] in shown]


@pytest.mark.parametrize("cipher", [None, GCM])
@pytest.mark.parametrize("is_logged", [True, False])
def test_a_resumed_session(explain, certs, keylog, cipher, is_logged):
    ends, steps, session = contexts(certs, keylog, cipher), [], None
    for conn in (1, 2):
        first_lines = keylog.read_bytes()
        pair = TlsPair(*ends, conversation(3, conn)[0], session)
        for step in conversation(3, conn):
            pair.send(step)
        pair.ends["client"].read()
        steps, session = steps + pair.steps, pair.ends["client"].session
    assert pair.ends["client"].session_reused
    if not is_logged:
        keylog.write_bytes(first_lines)
    # Only TLS 1.2 keeps its secret when it resumes.
    assert resets(explain(segments(steps), keylog)) == [1, 3, 5] * (2 if is_logged or cipher else 1)


def test_traffic_secrets_are_enough(explain, certs, keylog):
    steps = encrypted(conversation(3), *contexts(certs, keylog))
    keylog.write_text("".join(line for line in keylog.read_text().splitlines(True) if "HANDSHAKE" not in line))
    opened = explain(segments(steps), keylog)
    assert opened.story == explain(segments(conversation(3))).story and tls_of(opened).certificate is None


def test_a_refused_client_certificate_is_named_by_its_alert(explain, certs, keylog):
    hello, answer = conversation()[:2]
    talk = [hello, replace(answer, close="fin"), replace(hello, data=b"", close="fin")]
    steps = encrypted(talk, *contexts(certs, keylog, identity=certs.other_ca.client, mutual=True))
    steps[-2] = replace(steps[-2], data=b"")
    opened = explain(segments(steps), keylog)
    (finding,) = opened.account.findings
    assert (tls_of(opened).alert, finding.kind, finding.confidence) == ("unknown_ca", "client-cert-rejected", "certain")


def test_a_client_that_refuses_the_server_is_named_by_its_alert(explain, certs, keylog):
    client, server = contexts(certs, keylog)[0], certs.server_context(certs.expired)
    steps = TlsPair(client, server, conversation()[0]).steps + conversation()[-2:]
    opened = explain(segments(steps), keylog)
    assert (tls_of(opened).alert, tls_of(opened).key_error) == ("certificate_expired", None)
    assert [finding.confidence for finding in opened.account.findings if finding.kind == "cert-expired"] == ["certain"]


def spoilt(text, label=""):
    return re.sub(rf"(?m)^(\w*{label}\w* \w+ )\w{{8}}", r"\g<1>00000000", text)


@pytest.mark.parametrize(
    ("cipher", "change", "reason", "note"),
    [
        (None, lambda text: "", "has no SERVER_TRAFFIC_SECRET_0 line", "has no secret for"),
        (GCM, lambda text: "", "has no CLIENT_RANDOM line", "has no secret for"),
        (None, spoilt, "does not open the server's records", "is wrong"),
        (None, lambda text: spoilt(text, "CLIENT_TRAFFIC_SECRET"), "does not open the client's records", "is wrong"),
        (CBC, spoilt, "does not open the client's records", "is wrong"),
        ("ECDHE-ECDSA-ARIA128-GCM-SHA256", str, "TLS_ECDHE_ECDSA_WITH_ARIA_128_GCM_SHA256", "cannot decrypt"),
    ],
)
def test_what_stays_shut_is_named_and_is_otherwise_as_without_keys(
    explain, certs, keylog, cipher, change, reason, note
):
    tcp = segments(encrypted(conversation(), *contexts(certs, keylog, cipher)))
    keylog.write_text(change(keylog.read_text()))
    shut = explain(tcp, keylog)
    (lost,) = shut.of("inspection_lost")
    assert reason in lost.reason and reason in tls_of(shut).key_error and note in shut.notes
    assert not tls_of(shut).decrypted and "--listen-cert" not in shut.notes
    assert but_for_keys(shut) == but_for_keys(explain(tcp))


@pytest.mark.parametrize("cipher", [None, GCM, CHACHA, CBC])
@pytest.mark.parametrize("size", [50, 1448])
def test_it_goes_on_after_lost_packets(explain, certs, keylog, cipher, size):
    tcp = segments(encrypted(conversation(), *contexts(certs, keylog, cipher)), size=size)
    lost = [one for one in tcp if 1.215 < one.time < 1.295][1:]
    opened = explain([one for one in tcp if one not in lost], keylog)
    assert resets(opened) == [*range(1, 20, 2), *range(29, 60, 2)]
    assert sum(event.bytes for event in opened.of("packets_lost")) == sum(len(one.data) for one in lost)
    assert tls_of(opened).key_error is None and "had a gap" in opened.notes


@pytest.mark.parametrize("cipher", [None, CHACHA])
def test_it_goes_on_after_any_one_lost_packet(explain, certs, keylog, cipher):
    tcp = segments(encrypted(conversation(8), *contexts(certs, keylog, cipher)), size=300)
    hellos = [next(one for one in tcp if one.data and one.side == side) for side in ("client", "upstream")]
    for lost in [one for one in tcp if one.data and one.time < 1.08 and not (cipher and one in hellos)]:
        opened = explain([one for one in tcp if one is not lost], keylog)
        if not cipher or "handshake was not captured" not in opened.notes:
            assert resets(opened)[-3:] == [11, 13, 15], tcp.index(lost)
        assert "is wrong" not in opened.notes


@pytest.mark.parametrize("cipher", [None, CHACHA])
def test_a_gap_inside_a_large_message_invents_nothing(explain, certs, keylog, cipher):
    steps, rng = conversation(6), random.Random(1)
    large = b"".join(frames.data_frame(5, rng.randbytes(16_000), False) for _ in range(8))
    steps[7] = replace(steps[7], data=steps[7].data[:-13] + large + steps[7].data[-13:])
    tcp = segments(encrypted(steps, *contexts(certs, keylog, cipher)))
    inside = [one for one in tcp if one.time == steps[7].time][1:50]
    for _ in range(5):
        lost = rng.sample(inside, 3)
        opened = explain([one for one in tcp if one not in lost], keylog)
        assert resets(opened) == [1, 3, 5, 7, 9, 11] and opened.of("inspection_lost") == []


def test_a_damaged_record_is_a_gap(explain, certs, keylog):
    steps = encrypted(conversation(), *contexts(certs, keylog))
    at = next(number for number, step in enumerate(steps) if step.time > 1.2 and step.side == "upstream")
    steps[at] = replace(steps[at], data=steps[at].data[:-4] + bytes(4))
    assert set(range(1, 60, 2)) - set(resets(explain(segments(steps), keylog))) == {19}


def among_others(keylog, count):
    lines = [f"{side}_TRAFFIC_SECRET_0 {n:064x} {n:096x}\n" for n in range(count) for side in ("CLIENT", "SERVER")]
    keylog.write_text(keylog.read_text() + "".join(lines))


@pytest.mark.parametrize("size", [40, 1448])
def test_tls_13_is_joined_late(explain, certs, keylog, size):
    tcp = segments(encrypted(conversation(), *contexts(certs, keylog)), size=size)
    among_others(keylog, 200)
    opened = explain([one for one in tcp if one.time > 1.195][1:], keylog)
    assert resets(opened)[-20:] == list(range(21, 60, 2)) and opened.calls[-1][2] == METHOD
    assert tls_of(opened).decrypted and opened.of("connection_close")[0].joined_late
    assert opened.of("inspection_lost") == [] and "TLS" not in opened.notes and "gap" not in opened.notes


def test_tls_12_joined_late_says_why_it_stays_shut(explain, certs, keylog):
    tcp = segments(encrypted(conversation(), *contexts(certs, keylog, GCM)))
    shut = explain([one for one in tcp if one.time > 1.195], keylog)
    assert shut.calls == [] and "handshake was not captured" in shut.notes and "AES-GCM" in tls_of(shut).key_error


def test_a_search_is_bounded(explain, certs, keylog, monkeypatch):
    monkeypatch.setattr(effort, "_MOST", 100)
    tcp = segments(encrypted(conversation(), *contexts(certs, keylog)))
    among_others(keylog, 500)
    assert "too long to search" in tls_of(explain([one for one in tcp if one.time > 1.195], keylog)).key_error


@pytest.mark.parametrize("late", [False, True])
def test_a_key_log_changes_nothing_for_plaintext(explain, certs, keylog, late):
    encrypted(conversation(1), *contexts(certs, keylog))
    tcp = segments(MESH)[40 * late :]
    with_keys, without = explain(tcp, keylog), explain(tcp)
    assert (with_keys.story, with_keys.notes) == (without.story, without.notes)


@pytest.mark.parametrize("cipher", [None, GCM])
@pytest.mark.parametrize(("delay", "first_reset"), [(2, 1), (12, 25)])
def test_a_secret_may_come_after_its_packets(explain, certs, keylog, monkeypatch, cipher, delay, first_reset):
    """Soon enough, nothing is lost. Later, the connection is joined from there."""
    slow = [replace(step, time=(step.time - 1) * 50) for step in conversation()]
    tcp = segments(encrypted(slow, *contexts(certs, keylog, cipher)))
    secrets, add, times = keylog.read_bytes(), TappedReassembly.add, []
    keylog.write_bytes(b"")

    def add_and_write(reassembly, side, segment, now):
        times.append(now)
        if now - times[0] >= delay:
            keylog.write_bytes(secrets)
        return add(reassembly, side, segment, now)

    monkeypatch.setattr(TappedReassembly, "add", add_and_write)
    opened = explain(tcp, keylog)
    assert resets(opened)[0] <= first_reset and resets(opened)[-1] == 59 and tls_of(opened).key_error is None
    assert "has no secret" not in opened.notes and opened.of("call")[-1].duration_s == 0.5
    if first_reset == 1:
        assert "not-inspected" not in opened.kinds and counted_methods(opened) == [METHOD]


@pytest.mark.parametrize("cipher", [None, GCM])
@pytest.mark.parametrize("has_key", [True, False])
def test_a_slow_handshake_counts_as_unread_only_if_it_stays_shut(explain, certs, keylog, tmp_path, cipher, has_key):
    encrypted(conversation(1), *contexts(certs, keylog, cipher))
    steps = encrypted(conversation(3), *contexts(certs, keylog if has_key else tmp_path / "lost", cipher))
    slow = explain(segments([replace(step, time=number * 1.2) for number, step in enumerate(steps)]), keylog)
    assert counted_methods(slow) == [METHOD if has_key else "(not inspected)"]
    assert [one.summary for one in slow.account.findings if one.kind == "not-inspected"] == [
        one.summary for one in explain(segments(steps), keylog).account.findings if one.kind == "not-inspected"
    ]


@pytest.mark.parametrize("cipher", [None, GCM])
@pytest.mark.parametrize("closer", ["client", "upstream"])
@pytest.mark.parametrize("prefix", [b"", b"PROXY TCP4 1.1.1.1 2.2.2.2 1 2\r\n"])
def test_a_brief_connection_that_was_opened_is_not_judged_by_its_sizes(explain, certs, keylog, cipher, closer, prefix):
    greetings = conversation(0)[:2]
    sides = sorted(("client", "upstream"), key=lambda side: side != closer)
    plain = [*greetings, *(replace(greetings[-1], side=side, data=b"", close="fin") for side in sides)]
    steps = behind(prefix, encrypted(plain, *contexts(certs, keylog, cipher)))
    assert explain(segments(steps), keylog).kinds == explain(segments(plain)).kinds


def test_a_missing_key_is_told_once_and_not_as_a_matter_for_a_proxy(explain, certs, keylog, tmp_path):
    steps = encrypted(conversation(3), *contexts(certs, tmp_path / "lost"))
    encrypted(conversation(1), *contexts(certs, keylog))
    (finding,) = explain(segments(steps), keylog).account.findings
    assert "its TLS key is missing" in finding.summary


@pytest.mark.parametrize("label", ["SERVER_TRAFFIC", "CLIENT_TRAFFIC"])
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_one_good_secret_of_two_raises_no_alarm(explain, certs, keylog, label, is_spoilt):
    steps = conversation(3)
    steps[-2:] = steps[:-3:-1]  # the server closes first
    tcp, lines = segments(encrypted(steps, *contexts(certs, keylog))), keylog.read_text()
    keylog.write_text(spoilt(lines, label) if is_spoilt else re.sub(rf"(?m)^{label}.*\n", "", lines))
    opened = explain(tcp, keylog)
    assert opened.kinds == ["not-inspected"] and len(opened.of("inspection_lost")) == 1
    assert opened.of("connection_close")[0].upstream_bytes > 200


@pytest.mark.parametrize("cipher", [None, GCM])
def test_a_gap_in_a_handshake_hides_no_call(explain, certs, keylog, cipher):
    ends = contexts(certs, keylog, cipher, certs.client, mutual=True)
    tcp = segments(encrypted(conversation(3), *ends), size=200)
    lost = [one for one in tcp if one.data and one.side == "upstream"][2]
    opened = explain([one for one in tcp if one is not lost], keylog)
    assert resets(opened) == [1, 3, 5]
    assert opened.of("inspection_lost") == [] and "began before" not in opened.notes


def test_a_server_that_hangs_up_inside_tls_is_not_said_to_want_tls(explain, certs, keylog):
    hello = conversation()[0]
    plain = [hello, *(replace(hello, side=side, data=b"", close="fin") for side in ("upstream", "client"))]
    (finding,) = explain(segments(encrypted(plain, *contexts(certs, keylog))), keylog).account.findings
    assert finding.cause == "closes-without-a-byte" and "plaintext" not in repr(finding)
