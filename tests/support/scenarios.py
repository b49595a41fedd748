"""The shipped scenarios, for tests that cannot wait for their timers."""

import re

from h2scope.config.rules import SCENARIOS
from h2scope.state.units import parse_duration


def hurried(name: str, times: int = 100) -> str:
    """The scenario, with its timers run so many times as fast."""
    text = (SCENARIOS / f"{name}.yaml").read_text()
    return re.sub(r": (\d+s)\b", lambda found: f": {parse_duration(found[1]) / times}s", text)
