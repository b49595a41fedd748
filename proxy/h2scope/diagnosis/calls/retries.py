"""A client that makes a failing call again and again, with no pause worth the name."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from h2scope.diagnosis.cause import Kind, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.observations import Concluded, Failed, Succeeded, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import counted, format_duration
from h2scope.wire import codes

# Calls a second, for each that was open at the same time. etcd's Go client, which does pause, makes up to 40.
_STORM_RATE = 50
_FEWEST_CALLS = 50
_SHORTEST = 0.3
# A rate is taken over this long at most, and a pause as long ends a series.
_WINDOW = 1.0
# A client that was busy anyway has to speed up by this much.
_SPEED_UP = 10
_BUSY_WITHIN = 5.0
# A retry is the same request. One that is refused at once may be cut short, or not be sent.
_MOST_SIZES = 3
_MOST_AT_ONCE = 256
_MOST_SERIES = 1000
# These answer one request, and say nothing against sending the next.
_ANSWERS = ("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "FAILED_PRECONDITION", "OUT_OF_RANGE")

# fmt: off
RETRY_STORM = Kind("retry-storm", "warning",
    "A client makes the same failing gRPC call 50 times a second or more, one after another. A client that was nearly "
    "as busy before the failures does not count. See [clients.md](clients.md).",
    "Retries at this rate load a server just when it is trying to recover. A correct client waits before each retry, "
    "doubles the wait each time up to some seconds, and varies it at random. Look for a loop in the application that "
    "calls again as soon as a call or a stream fails.", is_clients=True, lasts=60.0)
# fmt: on


@dataclass
class _Tries:
    """The failures of one method, with no success and no pause among them."""

    latest: Failed
    # The client's calls a second before it.
    usual_rate: float
    # When the latest of them ended, and how many were ever open together.
    ends: list[float] = field(default_factory=list)
    at_once: int = 1
    # Of the current window.
    since: float = 0.0
    count: int = 0
    failing: float = 0.0
    sizes: set[int] = field(default_factory=set)
    is_told: bool = False

    def add(self, call: Failed) -> None:
        if call.at - self.since > _WINDOW * self.at_once**0.5:
            self.since, self.count, self.failing, self.sizes = call.at, 0, 0.0, set()
        self.at_once = max(self.at_once, 1 + len(self.ends) - bisect_right(self.ends, call.opened_at))
        self.latest = call
        self.ends.append(call.at)
        del self.ends[:-_MOST_AT_ONCE]
        self.count += 1
        self.failing += min(call.age, call.at - self.since)
        if len(self.sizes) <= _MOST_SIZES:
            self.sizes.add(call.request.bytes)

    def is_storm(self) -> bool:
        seconds = self.latest.at - self.since
        if seconds < _SHORTEST or self.count < _FEWEST_CALLS or len(self.sizes) > _MOST_SIZES:
            return False
        return self.count / seconds >= max(_STORM_RATE * self.at_once, _SPEED_UP * self.usual_rate)

    def tell(self) -> Verdict:
        call, seconds = self.latest, self.latest.at - self.since
        pause = max(0.0, seconds * self.at_once - self.failing) / self.count
        together = f", with up to {self.at_once} open at a time" * (self.at_once > 1)
        evidence = [
            f"{counted(self.count, 'call')} in a row failed within {format_duration(seconds)}{together}",
            f"the client waited {format_duration(pause)} on average between a failure and its next try",
            f"the latest {call.ending.words('fate')}",
            f"the client is {call.link.caller}",
        ]
        return RETRY_STORM.seen(
            f"a client retries {call.method} {self.count / seconds:.0f} times a second, with no back-off",
            evidence, key=f"{call.link.caller} {call.route}", count=int(not self.is_told),
            **call.place._replace(stream=None)._asdict(),
        )  # fmt: skip


class Retries(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._series: dict[object, _Tries] = {}
        # By connection: how many calls it had made, at two moments that are a second or more apart.
        self._counts: Recent[list[tuple[float, int]]] = Recent(_MOST_SERIES)
        self._found: dict[object, Verdict] = {}

    @sees(Succeeded)
    def worked(self, call: Succeeded) -> None:
        first = (call.opened_at, call.number - 1) if call.link.joined_late else (call.link.opened_at, 0)
        counts = self._counts.get(call.link.id) or [first]
        if call.at - counts[-1][0] >= _WINDOW:
            counts = [counts[-1], (call.at, call.number)]
        self._counts.set(call.link.id, counts)
        if self._series:
            self._series.pop(_series_of(call), None)

    @sees(Failed)
    def failed(self, call: Failed) -> None:
        if not call.grpc or (codes.status_name(call.ending.status) in _ANSWERS and not call.long_lived):
            return
        if call.route == codes.UNKNOWN_METHOD or call.joined_late:  # it need not be the same call again
            return
        key = _series_of(call)
        series = self._series.get(key)
        if series is None or call.opened_at - series.latest.at > _WINDOW:
            if series is None and len(self._series) >= _MOST_SERIES:
                return
            series = self._series[key] = _Tries(call, self._usual_rate(call))
        series.add(call)
        if key not in self._found and series.is_storm():
            self._found[key], series.is_told = series.tell(), True

    @sees(Tick, Concluded)
    def tell(self, moment: Tick | Concluded) -> Iterator[Verdict]:
        """In a round, so that the finding is not taken for the cause of the call that revealed it."""
        found, self._found = self._found, {}
        self._series = {key: one for key, one in self._series.items() if moment.at - one.latest.at < _BUSY_WITHIN}
        yield from found.values()

    def _usual_rate(self, call: Failed) -> float:
        counts, worked_at = self._counts.get(call.link.id), call.link.listener.successes.by_route.get(call.route, 0.0)
        if not counts or call.long_lived or call.at - worked_at > _BUSY_WITHIN:
            return 0.0
        since, number = counts[0]
        return (call.number - 1 - number) / max(call.opened_at - since, _SHORTEST)


def _series_of(call: Failed | Succeeded) -> object:
    """Clients that look alike are told apart by their connections, unless each try comes on a new one."""
    return call.link.id if call.number > 1 else (call.place.listener, call.link.caller), call.route
