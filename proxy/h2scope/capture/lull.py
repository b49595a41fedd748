"""What time it is by a capture's clock while no packet comes.

That clock can be another host's, so only differences of the local one are used. A packet is seen some time after it
passed, so the timers stay behind: they must not find a call unanswered whose answer is still in the pipe.
"""

# tcpdump and dumpcap take packets from the kernel up to a second late.
GRACE = 2.0
# Data is soon acknowledged or sent again. If the input stops right after some, the pipe has more likely stalled.
GRACE_AFTER_DATA = 7.0
# A pipe that has stalled is expected to do so again, for this long and up to this length.
_MEMORY, _LONGEST_DELAY = 600.0, 60.0
# A longer time between two looks at the input means that this process stood still, and perhaps the pipe with it.
_LONGEST_LOOK = 1.0


class Lull:
    def __init__(self, origin: float, local: float) -> None:
        # The time of the latest packet, and when it was read.
        self._packet_at, self._read_at = origin, local
        self._looked_at = local
        self._wait_until = local
        self._grace = GRACE
        self._delay, self._delay_at = 0.0, local
        # How far the timers have been let go.
        self._timed_to = 0.0

    def now(self, local: float) -> float:
        return self._packet_at + self.seconds(local)

    def seconds(self, local: float) -> float:
        return local - self._read_at

    def overrun(self, packet_at: float, local: float) -> float:
        """For the first packet of a read: how far the timers had gone past it."""
        overrun = self._timed_to - packet_at
        self._timed_to = 0.0
        delay = min(self.now(local) - packet_at, self._looked_at - self._read_at, _LONGEST_DELAY)
        if delay > self._delay or local - self._delay_at > _MEMORY:
            self._delay, self._delay_at = max(0.0, delay), local
        return max(0.0, overrun)

    def heard(self, packet_at: float, had_data: bool, local: float) -> None:
        """For the last packet of a read."""
        self._packet_at, self._read_at, self._looked_at = packet_at, local, local
        self._grace = GRACE_AFTER_DATA if had_data else GRACE

    def timers(self, local: float) -> float:
        """The input has just been found empty. Returns the time up to which no packet is still to come, or 0."""
        if local - self._looked_at > _LONGEST_LOOK:
            self._wait_until = local + self._grace
        self._looked_at = local
        behind = max(self._grace, self._delay + GRACE / 2)
        if local < self._wait_until or self.seconds(local) <= behind:
            return 0.0
        self._timed_to = self.now(local) - behind
        return self._timed_to
