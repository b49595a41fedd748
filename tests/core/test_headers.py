"""HPACK decoding, beside the `hpack` library's."""

import random

import hpack
import pytest

from h2scope.state.limits import InspectionError, LimitExceeded, Limits
from h2scope.wire import huffman
from h2scope.wire.headers import HeaderDecoder


@pytest.mark.parametrize("has_jh2", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_fields_are_read_as_they_were_sent_while_the_table_changes_size(seed, has_jh2, monkeypatch):
    if not has_jh2:
        monkeypatch.setattr(huffman, "_DECODER", None)
    rng, encoder, decoder = random.Random(seed), hpack.Encoder(), HeaderDecoder(Limits())
    texts = [rng.randbytes(rng.choice([0, 1, 9, 30, 300])) for _ in range(30)]
    names = [b":path", b"grpc-timeout", b"x-one", b"\0odd"]
    for _ in range(300):
        if rng.random() < 0.05:
            encoder.header_table_size = rng.choice([0, 40, 256, 4096, 20_000])
        sent = [(rng.choice(names), rng.choice(texts), rng.random() < 0.1) for _ in range(rng.randrange(6))]
        for _ in range(rng.choice([1, 3])):
            fields = decoder.decode(encoder.encode(sent, huffman=rng.random() < 0.7)).fields
            assert [field[:2] for field in fields] == [field[:2] for field in sent]


def test_a_short_string_is_read_or_refused_as_the_library_does():
    rng, refused = random.Random(0), 0
    for _ in range(5000):
        code = bytes(rng.choice([rng.randrange(256), 0xFF]) for _ in range(rng.randrange(7)))
        block = b"\0\x01x" + bytes([0x80 + len(code)]) + code
        try:
            [(name, value)] = hpack.Decoder().decode(block, raw=True)
        except hpack.HPACKDecodingError:
            refused += 1
            with pytest.raises(InspectionError):
                HeaderDecoder(Limits()).decode(block)
        else:
            assert HeaderDecoder(Limits()).decode(block).fields == [(name, value, False)]
    assert 1000 < refused < 4000


def test_only_a_field_that_was_sent_as_never_indexed_is_marked():
    fields = HeaderDecoder(Limits()).decode(b"\x10\x01a\x01b\x00\x01a\x01b\x40\x01a\x01b\xbe").fields
    assert [secret for _, _, secret in fields] == [True, False, False, False]


@pytest.mark.parametrize(
    "block",
    [
        b"\x06",
        b"\x00\x05a",
        b"\xff",
        b"\x80",
        b"\x3f" + b"\xff" * 9,
        b"\xff\x7f",
        b"\x00\x01x\xe4" + b"\xff" * 100,
        b"\x40\x01a\x01b\x20\xbe",  # the entry has been evicted
        b"\x3f\x02\x40\x01a\x01b\xbe",  # it never fitted
    ],
)
def test_a_broken_block_is_an_error_and_prints_nothing(block, capfd):
    with pytest.raises(InspectionError):
        HeaderDecoder(Limits()).decode(block)
    assert capfd.readouterr().err == ""


def test_a_small_block_that_repeats_a_large_entry_meets_the_limit():
    decoder = HeaderDecoder(Limits(header_bytes=100_000))
    decoder.decode(hpack.Encoder().encode([("x", "v" * 3000)]))
    assert len(decoder.decode(b"\xbe" * 32).fields) == 32
    with pytest.raises(LimitExceeded, match="header_bytes"):
        decoder.decode(b"\xbe" * 33)
