"""The last bound on the memory of `explain` and `sniff`.

Each buffer and table has a limit of its own, but an input can fill all of them at once. So the process is measured
too.
"""

import os
import resource
import sys

from h2scope.state.limits import KIB, MIB

# With what the process takes at its start, and what ending a connection takes for a moment, this stays below 200 MiB.
MOST_GROWTH = 110 * MIB
_NOTABLE_GROWTH = MIB


class MemoryGauge:
    def __init__(self, most_growth: int = MOST_GROWTH) -> None:
        self._mark = self._first_mark = _resident_bytes() + most_growth

    def is_over(self) -> bool:
        """Freed memory is used again but seldom given back, so after the first time only further growth counts."""
        size = _resident_bytes()
        if size <= self._mark:
            return False
        self._mark = size + _NOTABLE_GROWTH
        return True

    def relieved(self) -> None:
        """Connections have been let go. If memory was given back, the mark falls with it, or it would creep up."""
        self._mark = max(self._first_mark, _resident_bytes() + _NOTABLE_GROWTH)


def _resident_bytes() -> int:
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 256).split()[1]) * resource.getpagesize()
        finally:
            os.close(descriptor)
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
