"""Finding frames, and decoding header blocks, from anywhere in a stream."""

import random

import hpack
import pytest

from h2scope.state.limits import InspectionError, Limits
from h2scope.wire import frames
from h2scope.wire.footing import Footing
from h2scope.wire.header_table import UNSEEN_NAME, UNSEEN_VALUE
from h2scope.wire.headers import HeaderDecoder
from tests.support.protobuf import framed

FILLINGS = {
    "random": lambda rng, size: rng.randbytes(size),
    "zeros": lambda rng, size: bytes(size),
    "small numbers": lambda rng, size: b"".join(rng.randrange(300).to_bytes(4, "big") for _ in range(size // 4)),
    "stored resets": lambda rng, size: b"".join(frames.rst_stream(7, 2) + b"text" for _ in range(size // 17)),
}


@pytest.mark.parametrize("filling", FILLINGS)
def test_the_footing_is_always_the_start_of_a_real_frame(filling):
    for seed in range(60):
        rng = random.Random(seed)
        values = [FILLINGS[filling](rng, rng.choice([8, 200, 16_000])) for _ in range(40)]
        data = [frames.data_frame(5, framed(b"\n" + value), False) for value in values]
        written = [rng.choice([frames.rst_stream(9, 8), frame]) for frame in data]
        stream, footing = b"".join(written), Footing()
        cut = rng.randrange(len(stream) // 2)
        assert any(footing.add(stream[at : at + 1448]) for at in range(cut, len(stream), 1448))
        starts = [sum(map(len, written[:count])) for count in range(len(written))]
        assert cut + footing.skipped == next(start for start in starts if start >= cut), seed


def test_the_search_holds_little_of_bytes_that_are_no_frames():
    footing, rng = Footing(), random.Random(1)
    for _ in range(2000):
        assert not footing.add(rng.randbytes(1448))
        assert footing.held_bytes() < (1 << 20) + 2000


@pytest.mark.parametrize("seed", range(30))
def test_each_field_is_decoded_rightly_or_marked_as_unseen(seed):
    rng, encoder, decoder = random.Random(seed), hpack.Encoder(), HeaderDecoder(Limits())
    decoder.forget_table()
    names, start, meanings, read = [b":path", b"te", b"x-one", b"x-two"], rng.randrange(1, 100), {}, 0
    for turn in range(400):
        sent = [(name, b"v" * 20 + b"%d" % rng.randrange(40)) for name in rng.sample(names, 3)]
        block = encoder.encode(sent, huffman=turn % 2 == 0)
        if turn < start:
            continue
        for (name, value, _), true in zip(decoder.decode(block).fields, sent, strict=True):
            assert name == true[0] or (name.startswith(UNSEEN_NAME) and meanings.setdefault(name, true[0]) == true[0])
            assert value == true[1] or (value == UNSEEN_VALUE and meanings.setdefault((name,), true) == true)
            read += value == true[1]
    assert read > 800


@pytest.mark.parametrize("block", [b"\x80", b"\xff\xff\xff\x7f", b"\x40\x01a\x85\xff\xff\xff\xff\xff"])
def test_a_block_that_no_table_explains_is_refused(block):
    decoder = HeaderDecoder(Limits())
    decoder.forget_table()
    with pytest.raises(InspectionError):
        decoder.decode(block)
