"""Small pieces of the account's sentences."""

from h2scope.state.units import format_duration

_LONGEST_QUOTE = 160


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def short(text: str) -> str:
    """Text from a log, cut to a length that is safe to keep many of."""
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


def span(seconds: float) -> str:
    return format_duration(min(abs(seconds), 1e12))


def dated(time: str) -> str:
    """An RFC 3339 time, to the second."""
    return time[:19].replace("T", " ")
