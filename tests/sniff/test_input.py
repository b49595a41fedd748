"""A capture that comes in pieces, behind text, or late."""

import random
import struct

import pytest

from h2scope.capture.clock import CaptureClock
from h2scope.capture.files import CaptureFile, Packet
from h2scope.capture.lull import GRACE, GRACE_AFTER_DATA, Lull
from h2scope.capture.preamble import Preamble
from h2scope.config.errors import ConfigError
from tests.support import recordings
from tests.support.pcap import pcap, pcapng, segments

WHOLE = segments(recordings.load("mesh/defect-back").steps)
FORMS = {"pcap": pcap(WHOLE), "big-endian": pcap(WHOLE, order=">"), "pcapng": pcapng(WHOLE)}


def pieces(content, seed):
    rng, at = random.Random(seed), 0
    while at < len(content):
        yield content[at : (at := at + rng.choice([1, 2, 7, 100, 3000]))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("text", [b"", b"Defaulting debug container name to debugger-x7.\n\n"])
@pytest.mark.parametrize("form", FORMS)
def test_any_pieces_give_the_same_packets(form, text, seed):
    preamble, file = Preamble("it"), CaptureFile()
    packets = [packet for piece in pieces(text + FORMS[form], seed) for packet in file.take(preamble.strip(piece))]
    assert packets == list(CaptureFile([FORMS[form]])) and len(packets) == len(WHOLE)
    assert (preamble.skipped, file.is_in_a_record, file.damage) == (len(text), False, None)


def test_a_packet_is_given_with_its_last_byte():
    file, content = CaptureFile(), pcap(WHOLE[:1])
    assert file.take(content[:-1]) == [] and file.is_in_a_record
    assert len(file.take(content[-1:])) == 1 and not file.is_in_a_record


def test_tcpdump_can_be_started_again_on_the_same_pipe():
    file = CaptureFile(pieces(pcap(WHOLE[:9]) + pcap(WHOLE[9:], "any"), 0))
    assert [packet.link_type for packet in file] == [1] * 9 + [113] * (len(WHOLE) - 9) and file.damage is None


def test_only_tls_secrets_are_handed_on():
    def secrets(form, text):
        size = struct.pack("<I", 20 + len(text))
        return struct.pack("<I", 10) + size + struct.pack("<II", form, len(text)) + text + size

    found = []
    list(CaptureFile([pcapng([]) + secrets(0x57474B4C, b"wire") + secrets(0x544C534B, b"keys")], found.append))
    assert found == [b"keys"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "ended before a capture began"),
        (b"tcpdump: listening on any\r\n" + FORMS["pcap"], "through a terminal"),
        (FORMS["pcapng"].replace(b"\n", b"\r\n"), "through a terminal"),
        (b'{"event":"ready","v":1}\n', "is an h2scope log"),
        (b"09:11:17.669814 IP 10.0.0.1.40001 > 10.0.0.2.2379: Flags [S]\n", "give tcpdump -U -w -"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (b"CLIENT_RANDOM CANARY CANARY\n", "not a pcap or pcapng capture"),
        (FORMS["pcap"][30:], "not a pcap or pcapng capture"),
    ],
    ids=range(8),
)
def test_what_is_no_capture_is_named_and_not_quoted(content, said):
    preamble = Preamble("it")
    with pytest.raises(ConfigError, match=said) as caught:
        preamble.strip(content)
        preamble.end()
    assert "CANARY" not in str(caught.value)


def test_endless_text_is_refused_without_waiting_for_its_end():
    preamble = Preamble("it")
    with pytest.raises(ConfigError, match="not a pcap"):
        for _ in range(100):
            preamble.strip(b"y\n" * 512)


def test_only_a_packet_with_a_doubtful_time_waits_for_the_next():
    clock = CaptureClock()
    first, soon, late = (Packet(at, 1, b"", 0) for at in (100, 100.5, 130))
    assert clock.mended([first, soon, late]) == [first, soon]
    assert clock.release() == [late] and not clock.keeps_a_packet


def look(lull, since, until):
    """As a sniff does, five times a second. Returns how far the timers have got."""
    return [lull.timers(since + step / 5) for step in range(round((until - since) * 5) + 1)][-1]


@pytest.mark.parametrize(("had_data", "grace"), [(False, GRACE), (True, GRACE_AFTER_DATA)])
def test_timers_follow_the_captures_clock_at_a_distance(had_data, grace):
    lull = Lull(0, 50)
    lull.heard(9000, had_data, 50)
    assert look(lull, 50, 50 + grace) == 0
    assert look(lull, 50 + grace, 80) == pytest.approx(9030 - grace)
    assert lull.overrun(9029.5, 80) == 0


def test_a_pipe_that_has_stalled_is_given_as_long_again():
    lull = Lull(0, 0)
    lull.heard(100, False, 0)
    look(lull, 0, 12)
    assert lull.overrun(100.1, 12) == pytest.approx(12 - GRACE - 0.1)
    lull.heard(112, False, 12)
    assert look(lull, 12, 24) == 0
    assert look(lull, 24, 40) > 112


def test_a_pause_of_the_sniff_itself_is_no_silence_and_no_stall():
    lull = Lull(0, 0)
    lull.heard(100, False, 0)
    assert look(lull, 60, 61) == 0
    lull = Lull(0, 0)
    lull.heard(100, False, 0)
    assert lull.overrun(100.1, 60) == 0
    lull.heard(160, False, 60)
    assert look(lull, 60, 64) == pytest.approx(164 - GRACE)
