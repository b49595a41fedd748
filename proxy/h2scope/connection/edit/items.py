"""What can wait in a lane."""

from collections.abc import Callable
from dataclasses import dataclass

from h2scope.connection.edit.holds import Pause
from h2scope.wire.headers import Head

# What a queued item is taken to cost besides its payload, so that empty ones are bounded too.
ITEM_OVERHEAD = 128


@dataclass(slots=True)
class Data:
    payload: bytes
    end: bool = False
    # The frame as it came, while nothing about it has changed.
    frame: bytes | None = None
    # The rule that made it.
    rule: str | None = None


@dataclass(slots=True)
class Block:
    head: Head
    end: bool
    # The frames as they came. They are valid only while every block before them went out as it came.
    frames: bytes | None = None
    rule: str | None = None


@dataclass(slots=True)
class Step:
    """Holds up all that is behind it for the pause, then does the action."""

    pause: Pause | None = None
    action: Callable[[], None] | None = None


Item = Data | Block | Step
