"""Undoes HPACK's Huffman code."""

from typing import Any, Final

from hpack.huffman_table import HUFFMAN_COMPLETE, HUFFMAN_EMIT_SYMBOL, HUFFMAN_FAIL, HUFFMAN_TABLE

from h2scope.state.limits import InspectionError

NOT_HPACK: Final = "a header block is not valid HPACK"
# For a shorter string, the call into jh2 costs more than the work.
_LONG: Final = 64

# hpack's state machine, by the state and the next four bits.
_STATES: Final = bytes([row[0] for row in HUFFMAN_TABLE])
_FLAGS: Final = bytes([row[1] for row in HUFFMAN_TABLE])
_SYMBOLS: Final = bytes([row[2] for row in HUFFMAN_TABLE])
_EMITS: Final[int] = HUFFMAN_EMIT_SYMBOL
_FAILS: Final[int] = HUFFMAN_FAIL
_MAY_END: Final[int] = HUFFMAN_COMPLETE


def _compiled_decoder() -> Any:
    """It is private, and missing on some platforms."""
    try:
        from jh2._hazmat import Decoder
    except ImportError:
        return None
    return Decoder


_DECODER: Final = _compiled_decoder()


def decode_string(block: bytes, length_at: int, start: int, end: int) -> bytes:
    if end - start < _LONG or _DECODER is None:
        return _decode_here(block, start, end)
    try:
        # jh2 reads only whole blocks, so the string is made the value of a field. No code is shorter than five bits.
        text: bytes = _DECODER(64 + 2 * (end - start)).decode(b"\0\x01x" + block[length_at:end], True)[0][1]
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # its panics are no Exception
        raise InspectionError(NOT_HPACK) from None
    return text


def _decode_here(block: bytes, start: int, end: int) -> bytes:
    # Four bits complete at most one symbol. Compiled, a store into this is far cheaper than appending to a list.
    symbols, count = bytearray(2 * (end - start)), 0
    state, flags = 0, _MAY_END
    for step in range(2 * start, 2 * end):
        row = 16 * state + (block[step >> 1] & 0x0F if step & 1 else block[step >> 1] >> 4)
        state, flags = _STATES[row], _FLAGS[row]
        if flags & _FAILS:
            raise InspectionError(NOT_HPACK)
        if flags & _EMITS:
            symbols[count] = _SYMBOLS[row]
            count += 1
    if not flags & _MAY_END:
        raise InspectionError(NOT_HPACK)
    return bytes(symbols)[:count]
