"""Counts of events, for metrics and the closing summary. They are kept apart from any sink, so they stay exact."""

from bisect import bisect_left
from collections import Counter, deque

from h2scope import events
from h2scope.wire import codes

LAG_BUCKETS = (0.001, 0.005, 0.02, 0.1, 0.5, 2.5)
# Codes without a name share one label, since a peer chooses them.
CODE_LABELS = (*codes.ERROR_NAMES, "UNKNOWN")
WORK_KINDS = ("reads", "endings", "setups", "closes")
_PAUSE_MEMORY = 60


class Tally:
    def __init__(self) -> None:
        # By (listener, sender, code, routine).
        self.resets: Counter[tuple[str, str, str, bool]] = Counter()
        self.goaways: Counter[tuple[str, str, str, bool]] = Counter()
        # By (listener, sender, how, routine).
        self.closes: Counter[tuple[str, str, str, bool]] = Counter()
        self.inspections_lost: Counter[str] = Counter()
        # In a capture, by (listener, sender).
        self.gaps: Counter[tuple[str, str]] = Counter()
        self.lost_bytes: Counter[tuple[str, str]] = Counter()
        self.lags = [0] * (len(LAG_BUCKETS) + 1)
        self.lag_sum = 0.0
        # The longest pause in each of the last seconds.
        self.pauses: deque[float] = deque([0.0], _PAUSE_MEMORY)
        # Likewise, the longest wait for a turn, by the kind of work.
        self.waits: deque[dict[str, float]] = deque([{}], _PAUSE_MEMORY)

    def add(self, event: events.Event) -> None:
        listener = event.listener or ""
        if isinstance(event, (events.RstStream, events.Goaway)):
            counts = self.resets if isinstance(event, events.RstStream) else self.goaways
            code = CODE_LABELS[min(event.code_value, len(CODE_LABELS) - 1)]
            counts[listener, event.from_, code, event.routine] += 1
        elif isinstance(event, events.ConnectionClose):
            self.closes[listener, event.from_, event.how, event.routine] += 1
        elif isinstance(event, events.InspectionLost):
            self.inspections_lost[listener] += 1
        elif isinstance(event, events.PacketsLost) and event.from_ is not None:
            self.gaps[listener, event.from_] += 1
            self.lost_bytes[listener, event.from_] += event.bytes

    def add_lag(self, seconds: float) -> None:
        self.lags[bisect_left(LAG_BUCKETS, seconds)] += 1
        self.lag_sum += seconds
