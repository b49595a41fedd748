"""Quantities as people write them: `250ms`, `64KiB`."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

# Leaves room to add a clock's offset or a call's age to a time and still print it.
LATEST_TIME = 1e11
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_BYTES = {"b": 1, "kb": 1000, "kib": 1 << 10, "mb": 1000**2, "mib": 1 << 20, "gb": 1000**3, "gib": 1 << 30}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)"
_DURATION_PART = re.compile(_NUMBER + r"\s*(us|µs|ms|min|s|m|h|d)\s*")
_SIZE = re.compile(_NUMBER + r"\s*([a-z]*)")


def parse_duration(text: str) -> float:
    lowered = text.strip().lower()
    if lowered == "0":
        return 0.0
    if re.fullmatch(_NUMBER, lowered):
        raise ValueError(f"the duration {text!r} has no unit; write {lowered}s or {lowered}ms")
    if not lowered or _DURATION_PART.sub("", lowered):
        raise ValueError(f"{text!r} is not a duration; write it like 250ms, 1.5s or 2m30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(lowered))


def parse_size(text: str) -> int:
    """A bare whole number counts bytes."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or (match[2] or "b") not in _BYTES or (match[2] in ("", "b") and not match[1].isdigit()):
        raise ValueError(f"{text!r} is not a size; write it like 512B, 64KiB or 10MiB")
    return round(float(match[1]) * _BYTES[match[2] or "b"])


def parse_rate(text: str) -> int:
    try:
        return parse_size(text.strip().removesuffix("/s"))
    except ValueError:
        raise ValueError(f"{text!r} is not a rate in bytes; write it like 64KiB/s") from None


def format_duration(seconds: float) -> str:
    """Short, for people, and readable by `parse_duration`."""
    if seconds == 0:
        return "0s"
    if not math.isfinite(seconds):
        return "an unknown time"
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f}us"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g}ms"
    if seconds < 120:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return "".join(f"{count}{unit}" for count, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if count)


def format_size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{round(count / size, 1):g}{unit}"
    return f"{count}B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def written_as(parse: Callable[[str], Any], schema: dict[str, Any], show: Callable[[Any], str] = str) -> Meta:
    """Marks a field of a file's model whose value `parse` makes from text; `schema` describes that text."""
    return Meta(extra={"parse": parse, "schema": schema, "show": show})


_DURATION_TEXT = {"type": "string", "pattern": r"^(([0-9]+\.?[0-9]*|\.[0-9]+) ?(us|µs|ms|s|m|min|h|d) ?)+$"}
_SIZE_TEXT = {"type": ["string", "integer"], "pattern": r"^[0-9.]+ ?([kKmMgG]i?)?[bB]?(/s)?$"}

Duration = Annotated[float, written_as(parse_duration, {"anyOf": [_DURATION_TEXT, {"const": 0}]}, format_duration)]
Size = Annotated[int, written_as(parse_size, _SIZE_TEXT, format_size)]
Rate = Annotated[int, written_as(parse_rate, _SIZE_TEXT, format_size)]
