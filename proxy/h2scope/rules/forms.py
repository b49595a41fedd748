"""How the values in a rule are written."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from h2scope.state.units import written_as
from h2scope.wire import codes, frames


class Model(msgspec.Struct, kw_only=True, frozen=True):
    # Keys that people will try, and why they are refused.
    refused: ClassVar[dict[str, str]] = {}


def _number(text: str, highest: int) -> int | None:
    if not re.fullmatch(r"[0-9]{1,12}|0[xX][0-9a-fA-F]{1,10}", text):
        return None
    number = int(text, 16 if text[:2].lower() == "0x" else 10)
    if number > highest:
        raise ValueError(f"{text} is above the highest possible value, {highest}")
    return number


def _named_code(what: str, names: Sequence[str], highest: int) -> Meta:
    by_spelling = {name.replace("_", ""): number for number, name in enumerate(names)}
    # Go spells it with one L.
    by_spelling |= {"CANCELED": codes.CANCELLED} if "CANCELLED" in names else {}

    def parse(text: str) -> int:
        spelling = re.sub(r"[-_ ]", "", text.upper())
        if spelling in by_spelling:
            return by_spelling[spelling]
        # The log's name for a code that has none.
        if (number := _number(text.strip().upper().removeprefix("UNKNOWN_"), highest)) is not None:
            return number
        nearest = get_close_matches(text.upper(), names, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose a number or one of {', '.join(names)}"
        raise ValueError(f"{text!r} is not {what}; {hint}")

    spellings = [*names, *(name.lower() for name in names)]
    return written_as(parse, {"anyOf": [{"enum": spellings}, {"type": "integer", "minimum": 0, "maximum": highest}]})


def _last_stream(text: str) -> int | str:
    if text.lower() in ("current", "previous"):
        return text.lower()
    if (number := _number(text, frames.MAX_STREAM_ID)) is None:
        raise ValueError(f"{text!r} is not a stream id, `current` or `previous`")
    return number


def _hex(text: str) -> bytes:
    try:
        if data := bytes.fromhex(text.lower().removeprefix("0x")):
            return data
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not hexadecimal bytes; write two digits a byte, like '03'")


def _path_glob(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty; use '*' to match everything")
    return text.strip() if text.strip().startswith(("/", "*")) else "/" + text.strip()


def _client(text: str) -> str:
    if "/" in text and not text.startswith("unix:"):
        ipaddress.ip_network(text, strict=False)
    return text


def _probability(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise ValueError(f"{text!r} is not a probability; write it between 0 and 1, or like 25%")
    return value


def _text_as(parse: Callable[[str], Any], *types: str) -> Meta:
    return written_as(parse, {"type": list(types)})


ErrorCode = Annotated[int, _named_code("an HTTP/2 error code", codes.ERROR_NAMES, 0xFFFFFFFF)]
StatusCode = Annotated[int, _named_code("a gRPC status", codes.STATUS_NAMES, 999_999_999)]
LastStream = Annotated[
    Any, written_as(_last_stream, {"anyOf": [{"enum": ["current", "previous"]}, {"type": "integer"}]})
]
PathGlob = Annotated[str, _text_as(_path_glob, "string")]
Positive = Annotated[int, Meta(ge=1)]
SettingValue = Annotated[int, Meta(ge=0, le=0xFFFFFFFF)]
ClientPattern = Annotated[str, _text_as(_client, "string")]
Probability = Annotated[float, _text_as(_probability, "number", "string")]
HexBytes = Annotated[bytes, _text_as(_hex, "string", "integer")]
Directions = Literal["client", "upstream", "both"]
