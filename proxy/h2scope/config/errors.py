"""The error for anything that the user gave and can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(Exception):
    """Its text is one line that names the cause. The command line prints it and exits with status 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A clause to end an error with: the nearest choice, or all of them."""
    by_spelling = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower().replace("-", "_"), by_spelling, n=1)
    if nearest:
        return f"did you mean {by_spelling[nearest[0]]!r}?"
    return f"choose from {', '.join(by_spelling.values())}"
