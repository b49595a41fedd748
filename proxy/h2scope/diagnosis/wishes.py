"""Spaces out the probes that detectors wish for."""

from dataclasses import dataclass

from h2scope.diagnosis.cause import ProbeWish

_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 60.0
# A probe whose result never came does not hold up the next one for ever.
_LOST_AFTER = 90.0


@dataclass
class _Turn:
    waiting: ProbeWish | None = None
    free_at: float = float("-inf")
    pause: float = _FIRST_PAUSE


class WishQueue:
    """For each listener and kind of probe: one at a time, with pauses that double for as long as wishes keep coming."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[str, bool, bool], _Turn] = {}
        self._granted: list[ProbeWish] = []

    def add(self, wish: ProbeWish, now: float) -> None:
        lane = self._lanes.setdefault((wish.listener, wish.deep, wish.takes_pulse), _Turn())
        if now > lane.free_at + _LONGEST_PAUSE:
            lane.pause = _FIRST_PAUSE
        lane.waiting = wish
        self.grant(now)

    def grant(self, now: float) -> None:
        for lane in self._lanes.values():
            if lane.waiting is not None and now >= lane.free_at:
                self._granted.append(lane.waiting)
                lane.waiting, lane.free_at = None, now + _LOST_AFTER

    def finished(self, wish: ProbeWish, now: float) -> None:
        """Its result also answers the wishes made while it ran."""
        lane = self._lanes.setdefault((wish.listener, wish.deep, wish.takes_pulse), _Turn())
        lane.waiting, lane.free_at = None, now + lane.pause
        lane.pause = min(lane.pause * 2, _LONGEST_PAUSE)

    def take(self) -> list[ProbeWish]:
        granted, self._granted = self._granted, []
        return granted
