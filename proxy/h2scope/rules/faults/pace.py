"""The faults that hold bytes back, or let them through slowly."""

import math
from random import Random
from typing import Annotated, ClassVar

from msgspec import Meta

from h2scope.events import Side
from h2scope.rules.faults.base import ONCE_CONNECTED, BaseFault, Subject, Target
from h2scope.rules.forms import Directions
from h2scope.state.units import Duration, Rate, Size


class Delay(BaseFault, kw_only=True, frozen=True):
    """Hold it, then pass it on."""

    name, narrows = "delay", True
    main_argument = "duration"
    duration: Duration
    jitter: Duration = 0.0
    to: Directions | None = None

    def apply(self, target: Target) -> None:
        if target.stream_id:
            target.pause(self.to or target.toward or "client")
        elif target.moment != "client_goaway":
            target.lag(self.to or "client", self.lasts)

    def lasts(self, random: Random) -> float:
        return max(0.0, self.duration + (random.uniform(-self.jitter, self.jitter) if self.jitter else 0))

    def only_waits(self, toward: Side | None) -> bool:
        return self.to in (None, toward)


class Throttle(BaseFault, kw_only=True, frozen=True):
    """Limit bytes a second."""

    name, narrows = "throttle", True
    main_argument = "rate"
    rate: Annotated[Rate, Meta(ge=1)]
    to: Directions = "client"

    def apply(self, target: Target) -> None:
        target.slow(self.to, self.rate)


class Stall(BaseFault, kw_only=True, frozen=True):
    """The stream goes silent; PINGs still pass."""

    name, moments, needs = "stall", ONCE_CONNECTED, "http"
    main_argument = "duration"
    subject: ClassVar[Subject] = "stream"
    duration: Duration | None = None
    to: Directions = "client"

    def apply(self, target: Target) -> None:
        target.pause(self.to)

    def lasts(self, random: Random) -> float:
        return math.inf if self.duration is None else self.duration

    def bars(self, later: BaseFault) -> str | None:
        return f"can never run: it follows a `{self.name}` without a duration" if self.duration is None else None


class Blackhole(Stall, kw_only=True, frozen=True):
    """The connection goes silent, PINGs too."""

    name, moments, subject, needs = "blackhole", BaseFault.moments, "connection", "bytes"


class Fragment(BaseFault, kw_only=True, frozen=True):
    """Tiny or padded DATA frames; tiny writes on any other protocol."""

    name, narrows, prefers_frames = "fragment", True, True
    main_argument = "size"
    size: Annotated[Size, Meta(ge=1, le=16_384)] = 1
    padding: Annotated[Size, Meta(le=255)] = 0
    to: Directions = "client"

    def apply(self, target: Target) -> None:
        target.cut_up(self.to, self.size, self.padding)
