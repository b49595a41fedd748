"""Compares failures with what still works, and finds what separates them. It knows no product and no cause."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import comb
from typing import NamedTuple

from h2scope.diagnosis.measures import CLOCKS, MEASURES, readings_of
from h2scope.state.observations import AboutCall, Failed, seconds_since
from h2scope.state.timers import AT_ONCE, SHORTEST_TIMER, tolerance
from h2scope.wire.codes import UNKNOWN_METHOD

# The measures that can have a limit, and the least value at which anybody would set it.
_LIMITED = {
    "request-message": 1000,
    "request-headers": 2000,
    "response-message": 1000,
    "streams": 2,
    "open-calls": 2,
    "connections": 4,
}
_THRESHOLD_WORDS = {
    "request-message": "only requests of {high} or more fail, and those of up to {low} succeed",
    "request-headers": "only calls with {high} of headers or more fail, and those with up to {low} succeed",
    "response-message": "only responses of {high} or more fail, and those of up to {low} succeed",
    "streams": "calls fail only beyond {low} open at once on a connection",
    "open-calls": "calls fail only beyond {low} open at once",
    "connections": "calls fail only on connections beyond the first {low}",
}
_LABEL_WORDS = {
    "encoding": "only calls with the encoding {} fail",
    "authority": "only calls to the authority {} fail",
    "method": "only {} fails, and other methods succeed",
    "member": "only calls to the member {} fail",
    "client": "only calls from {} fail",
    "software": "only calls from {} fail",
    "connection": "only calls on connection {} fail",
}
# These differ between any two moments, so they tell nothing unless failures and successes alternate.
_CIRCUMSTANTIAL = ("method", "member", "client", "software", "connection", "connections")
# At most one in this many would fall apart so cleanly by chance.
_ODDS = 20
# Any two calls differ in something. Among fewer than these, only a size or a count is worth telling.
_FEWEST = 4
_MANY = 8
_OCCASIONS = 3
_LEAST_RATE = 5
CROWDS = ("streams", "open-calls")
_NEED_ALL_SEEN = (*CROWDS, "header", "request-headers", "response-headers", "encoding")
_STREAMING = 3
_SMALL_MESSAGE = 64 * 1024


class Traits(NamedTuple):
    """All that is kept of a call."""

    at: float
    opened_at: float
    readings: Mapping[str, float]
    labels: Mapping[str, str]
    headers: frozenset[bytes]
    # The totals that were still growing when it ended, each with the size of a step.
    growing: Mapping[str, int]
    # A capture missed some of its connection, so its headers and the calls beside it are not all known.
    is_partial: bool = False
    at_deadline: bool = False

    @classmethod
    def of(cls, call: AboutCall, headers: frozenset[bytes]) -> "Traits":
        link = call.link
        labels = {
            "encoding": call.request.encoding or "identity",
            "authority": call.authority,
            "method": "" if call.route == UNKNOWN_METHOD else call.route,
            "member": f"{link.node:x}" if link.node else "",
            "client": link.client.address.rpartition(":")[0],
            "software": link.client.software,
            "connection": str(link.id),
        }
        growing = {
            name: half.message_size + 5
            for name, half in (("request-total", call.request), ("response-total", call.response))
            if half.messages >= _STREAMING
            and not call.joined_late
            and half.bytes >= _LIMITED["request-message"]
            and call.at - half.last_at < AT_ONCE
        }
        at_deadline = isinstance(call, Failed) and call.at_deadline
        return cls(call.at, call.opened_at, readings_of(call), labels, headers, growing, not call.siblings, at_deadline)

    @property
    def age(self) -> float:
        return seconds_since(self.opened_at, self.at)


class Separator(NamedTuple):
    """`name` is a measure, a label or `header`. For a measure, the limit lies within `bounds`."""

    name: str
    words: str
    bounds: Mapping[str, tuple[float, float]] = {}


class Queue(NamedTuple):
    at_once: int
    every: float
    # How many times the next calls were seen to wait for those before them.
    turns: int


class Comparison(NamedTuple):
    separators: Sequence[Separator] = ()
    # Calls succeeded between the failures, so the server was up all along.
    alternate: bool = False
    # There are too many of both for the separators to be chance.
    is_clear: bool = False
    successes: int = 0
    queue: Queue | None = None
    # The least time that a success of the same method took; 0 without one.
    fastest: float = 0.0
    # The age at which every failure ended, if no success got older; otherwise 0.
    same_age: float = 0.0
    # The headers that all the successes have too.
    usual_headers: frozenset[bytes] = frozenset()


def contrast(failures: Sequence[Traits], successes: Sequence[Traits]) -> Comparison:
    """`failures` ended alike, and both are in order of time. Like is compared with like: the same methods, if any."""
    methods = {one.labels["method"] for one in failures}
    peers = [one for one in successes if one.labels["method"] in methods] or successes
    if not peers:
        return Comparison(same_age=_same_age(failures, ()))
    first, last = failures[0], failures[-1]
    between = [one for one in peers if one.at > first.at and one.opened_at < last.at]
    found = [*_by_header(failures, peers), *_by_threshold(failures, peers), *_by_label(failures, between or peers)]
    if any(one.is_partial for one in (*failures, *peers)):
        found = [one for one in found if one.name not in _NEED_ALL_SEEN]
    if any(one.name in CROWDS for one in found) and _had_room(failures, peers):
        found = [one for one in found if one.name not in CROWDS]
    found = [one for one in found if between or one.name not in _CIRCUMSTANTIAL]
    if between and not found:
        found = list(_by_connections(failures, [one for one in peers if one.at > first.at]))
    if len(failures) + len(peers) < _FEWEST:
        found = [one for one in found if one.bounds]
    fastest = min((one.age for one in peers if one.labels["method"] in methods), default=0.0)
    is_clear = bool(between) and len(failures) > 1 and comb(len(failures) + len(peers), len(peers)) >= _ODDS
    found += _by_rate(failures, peers, found)
    if peers is successes and found and len(methods) == 1 and all(one.name in CROWDS for one in found):
        found.append(Separator("method", f"only {min(methods)} fails, and it has not been seen to succeed"))
    queue, usual = _queue(last, peers), frozenset.intersection(*(one.headers for one in peers))
    return Comparison(found, bool(between), is_clear, len(peers), queue, fastest, _same_age(failures, peers), usual)


def same_total(failures: Sequence[Traits]) -> tuple[str, list[Traits]] | None:
    """A total that was growing when the latest call died, and the failures that died at the same value of it."""
    latest = failures[-1]
    agreeing = {
        name: [
            one
            for one in failures
            if name in one.growing
            and abs(one.readings[name] - latest.readings[name]) <= max(3 * step, latest.readings[name] / 10)
        ]
        for name, step in latest.growing.items()
    }
    return max(agreeing.items(), key=lambda pair: len(pair[1]), default=None)


def clocks_differ(failures: Sequence[Traits]) -> bool:
    """No timer can have ended them all."""
    readings = ([one.readings.get(clock, 0) for one in failures] for clock in CLOCKS)
    return all(max(own) - min(own) > 2 * tolerance(max(own)) or max(own) < SHORTEST_TIMER for own in readings)


def passed_round_size(total: float, step: int) -> int:
    """The size that somebody might have configured and that this total has only just passed, or 0."""
    sizes = (
        factor * unit for unit in (1 << 10, 1 << 20, 1 << 30) for factor in (*(1 << n for n in range(10)), 10, 100)
    )
    return next((size for size in sizes if size < total <= size + max(3 * step, size / 16)), 0)


def _by_threshold(failures: Sequence[Traits], successes: Sequence[Traits]) -> Iterator[Separator]:
    found: dict[str, tuple[float, float]] = {}
    for name, floor in _LIMITED.items():
        low = max(one.readings.get(name, 0) for one in successes)
        high = min(one.readings.get(name, 0) for one in failures)
        if name in CROWDS and high <= low and _is_rarely_reached(name, high, failures, successes):
            low = high - 1
        if high > low and high >= floor:
            found[name] = (low, high)
    # On a single connection these two are the same count.
    twins = {name: found.pop(name) for name in ["streams"] if name in found and found[name] == found.get("open-calls")}
    for name, (low, high) in found.items():
        show = MEASURES[name].unit.show
        words = _THRESHOLD_WORDS[name].format(low=show(low), high=show(high))
        if show(low) == show(high):
            words = _THRESHOLD_WORDS[name].format(low=f"{low:.0f}B", high=f"{high:.0f}B")
        yield Separator(name, words, {name: (low, high), **(twins if name == "open-calls" else {})})


def _is_rarely_reached(name: str, value: float, failures: Sequence[Traits], successes: Sequence[Traits]) -> bool:
    """A call that the server has just refused or finished is still open here, so a few successes seem over a limit."""
    beyond = sum(one.readings.get(name, 0) >= value for one in successes)
    are_refused = len(failures) >= _MANY and all(one.age < AT_ONCE for one in failures)
    is_spread = failures[-1].at - failures[0].at > 1
    return are_refused and is_spread and value >= _LEAST_RATE and beyond * 4 <= len(successes)


def _had_room(failures: Sequence[Traits], successes: Sequence[Traits]) -> bool:
    """Calls that wait for a place move up when one ahead of them ends, and each of these had the time to finish."""
    slowest = max(one.age for one in successes)
    return all(
        own.at_deadline and any(one.opened_at <= own.opened_at < one.at < own.at - slowest for one in successes)
        for own in failures
    )


def _by_rate(failures: Sequence[Traits], successes: Sequence[Traits], found: Sequence[Separator]) -> list[Separator]:
    """In a burst, the calls that are open at once are also those that were made within a second."""
    low = max((one.bounds[one.name][0] for one in found if one.name in CROWDS), default=0)
    if low < _LEAST_RATE:
        return []
    busiest = max(sum(0 <= own.opened_at - one.opened_at < 1 for one in successes) for own in failures)
    # Only some calls are sampled; and a quota can let twice its size pass around the turn of a second.
    if not min(low, _MANY) <= busiest <= 2 * low:
        return []
    return [Separator("rate", f"calls fail only beyond about {low:.0f} in a short time")]


def _same_age(failures: Sequence[Traits], successes: Sequence[Traits]) -> float:
    ages = [one.age for one in failures]
    age, slack = min(ages), tolerance(min(ages))
    occasions = 1 + sum(later.at - earlier.at > 2 * slack for earlier, later in pairwise(failures))
    is_spread = occasions >= _OCCASIONS or (len(failures) >= _MANY and failures[-1].at - failures[0].at > age)
    is_timer = is_spread and age >= SHORTEST_TIMER and all(one - age <= slack for one in ages)
    return age if is_timer and all(one.age < age for one in successes) else 0.0


def _by_header(failures: Sequence[Traits], successes: Sequence[Traits]) -> Iterator[Separator]:
    for manner, these, those in (("with", failures, successes), ("without", successes, failures)):
        own = frozenset.intersection(*(one.headers for one in these)).difference(*(one.headers for one in those))
        if own:
            names = b", ".join(name[:40] for name in sorted(own)[:4]).decode("ascii", "replace")
            yield Separator("header", f"only calls {manner} the metadata `{names}` fail")


def _by_label(failures: Sequence[Traits], successes: Sequence[Traits]) -> Iterator[Separator]:
    is_somebody_named = False
    for name, words in _LABEL_WORDS.items():
        failing, working = ({one.labels[name] for one in calls} for calls in (failures, successes))
        if len(failing) > (3 if name == "method" else 1) or failing & working or "" in failing | working:
            continue
        # One client is also one program on one connection, and the first of these says the most.
        is_somebody = name in ("member", "client", "software", "connection")
        if not (is_somebody and is_somebody_named):
            yield Separator(name, words.format(" and ".join(sorted(failing))))
        is_somebody_named |= is_somebody


def _by_connections(failures: Sequence[Traits], successes: Sequence[Traits]) -> Iterator[Separator]:
    """Only a second call on a connection shows that it keeps to its outcome. Each could have gone either way."""
    failing, working = ({one.labels["connection"] for one in calls} for calls in (failures, successes))
    repeats = min(len(failures) - len(failing), len(successes) - len(working))
    if not failing & working and 2**repeats >= _ODDS:
        words = f"the same calls always fail on {len(failing)} connections, and always succeed on {len(working)} more"
        yield Separator("some-connections", words)


def _queue(failure: Traits, successes: Sequence[Traits]) -> Queue | None:
    """Calls that waited together, and finished in turns that each took as long as one call alone."""
    alone = min(one.age for one in successes)
    small = ("request-message", "response-message")
    turns: list[list[Traits]] = []
    for one in successes:
        if one.at >= failure.opened_at - failure.age and all(one.readings.get(n, 0) < _SMALL_MESSAGE for n in small):
            if not turns or one.at - turns[-1][-1].at > alone / 2:
                turns.append([])
            turns[-1].append(one)
    waited = [
        later
        for earlier, later in pairwise(turns)
        if abs(later[0].at - earlier[0].at - alone) < alone * 0.3 and min(one.age for one in later) > alone * 1.5
    ]
    # One gap of that length is chance, unless it is the queue's first.
    if len(waited) == 1 and min(one.age for one in waited[0]) > alone * 2.5:
        return None
    is_slow_enough = alone * 100 > failure.age
    return Queue(max(map(len, waited)), alone, len(waited)) if waited and is_slow_enough else None
