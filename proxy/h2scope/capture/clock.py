"""A capture's times, which can step or be damaged, as a clock that only goes forward."""

from typing import Final

from h2scope.capture.files import Packet

# The core takes a time of 0 for "never", and a capture's clock can begin there.
_EPOCH_SHIFT = 1000.0
# Packets of different interfaces are out of order by less than this.
_JITTER: Final = 1.0
_LONGEST_SILENCE: Final = 30 * 86_400.0
# Beyond this, the start of a call could no longer be written as a date.
_LONGEST_CAPTURE: Final = 1e9


class CaptureClock:
    def __init__(self) -> None:
        # 0 until the first packet.
        self.now = 0.0
        # Added to `now`, this gives the capture's own time. Until the first packet, it can be set to choose a `now`.
        self.offset = -_EPOCH_SHIFT
        self.steps = 0
        self.damaged = 0
        self._start = 0.0
        self._before = -1.0
        self._kept: Packet | None = None

    @property
    def keeps_a_packet(self) -> bool:
        return self._kept is not None

    def mended(self, packets: list[Packet]) -> list[Packet]:
        """A time that does not lie between those of its neighbours is replaced by the one before it.

        So a packet that is far from the one before is kept back, until the next one comes or `release` is called.
        """
        sound: list[Packet] = []
        before, kept = self._before, self._kept
        for packet in packets:
            at = packet.at
            if kept is not None:
                if before <= at + _JITTER and not before - _JITTER <= kept.at <= at + _JITTER:
                    self.damaged += 1
                    kept = kept._replace(at=before)
                sound.append(kept)
                before, kept = kept.at, None
            if before < 0 or before - _JITTER <= at <= before + _JITTER:
                sound.append(packet)
                before = at
            else:
                kept = packet
        self._before, self._kept = before, kept
        return sound

    def release(self) -> list[Packet]:
        kept, self._kept = self._kept, None
        if kept is None:
            return []
        self._before = kept.at
        return [kept]

    def move_to(self, at: float) -> None:
        """No time passes in a step."""
        now = at - self.offset
        if not self.now:
            self.now = self._start = now
        elif self.now - _JITTER <= now <= min(self.now + _LONGEST_SILENCE, self._start + _LONGEST_CAPTURE):
            self.now = max(self.now, now)
        else:
            self.steps += 1
            self.offset = at - self.now
