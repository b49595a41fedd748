"""Who saw each event. A name is not enough: two proxies on one host share theirs, and one proxy has many files."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field

from h2scope.events import Ready
from h2scope.explain.logs import Entry
from h2scope.explain.wording import short

MOST_WITNESSES = 500
MOST_VANTAGES = 1000
_REMEMBERED_RUNS = 200
_REMEMBERED_MOMENTS = 2000
_BLUR = 0.05


@dataclass
class Run:
    """From one start of a proxy to the next."""

    start: float
    logs_calls: bool = False
    stopped_at: float | None = None
    dropped: int = 0
    # The log holds its start.
    is_whole: bool = False


@dataclass(eq=False)
class Mishap:
    """What can end a call in front and leave none in this log: a connection that failed, or a rule that fired."""

    since: float
    until: float
    what: str
    rule: str | None
    # If it befell only one call.
    method: str | None = None
    # The id of the finding that tells of it.
    finding: str | None = None


@dataclass(eq=False)
class Witness:
    """A proxy, over all its runs and files; or a capture."""

    id: int
    name: str
    files: list[str]
    first: float
    last: float
    is_capture: bool = False
    # What the account calls it: its name, unless another has the same.
    label: str = ""
    runs: list[Run] = field(default_factory=list)
    vantages: dict[str, Vantage] = field(default_factory=dict)
    # How its files are damaged, if they are.
    damage: str | None = None
    # How far its clock is ahead of the one that the account uses.
    skew: float = 0.0
    # Something in its log shows that a client connected.
    had_clients: bool = False
    stalls: list[Mishap] = field(default_factory=list)

    def run_at(self, at: float) -> Run | None:
        """None if it was not running then, or its log begins later."""
        index = bisect_right(self.runs, at, key=lambda run: run.start)
        run = self.runs[index - 1] if index else None
        return run if run and (run.stopped_at is None or at <= run.stopped_at) else None

    def loss(self, at: float) -> str | None:
        """Why its account of that time may lack events."""
        run = self.run_at(at)
        return "it dropped events" if run and run.dropped else self.damage


@dataclass(eq=False)
class Vantage:
    """One listener of a witness: a place on the path from which calls are seen."""

    id: int
    witness: Witness
    listener: str
    listen: str = ""
    upstream: str = ""
    # How the upstream's responses name their sender.
    server: str | None = None
    opened: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_MOMENTS))
    troubles: deque[Mishap] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_MOMENTS))
    blind: bool = False

    @property
    def label(self) -> str:
        witness = self.witness
        if witness.is_capture:
            if witness.label and len(witness.vantages) == 1:
                return witness.label
            return f"{self.listener} in {witness.label}" if witness.label else self.listener
        return witness.label if len(witness.vantages) == 1 else f"{witness.label}/{self.listener}"

    def trouble_between(self, start: float, end: float, method: str, slack: float) -> Mishap | None:
        """The nearest within `slack`. What a rule did counts only if it fell in that very time."""

        def gap(trouble: Mishap) -> float:
            return max(trouble.since - end, start - trouble.until)

        found = (own for own in self.troubles if gap(own) <= (_BLUR if own.rule else slack))
        return min((own for own in found if own.method in (None, method)), key=gap, default=None)


class Witnesses:
    """Files must come in the order of their first events, so that a rotated log can go on where the last one ended."""

    def __init__(self) -> None:
        self.all: list[Witness] = []
        self.vantages: list[Vantage] = []
        self.overflowed = False
        # Names that two running proxies used in one file, where their events cannot be told apart for sure.
        self.shared_names: set[str] = set()
        self._file = ""
        self._is_capture = False
        self._in_file: dict[tuple[bytes, str], Witness] = {}

    def begin_file(self, name: str, is_capture: bool) -> None:
        self._file, self._is_capture, self._in_file = name, is_capture, {}

    def end_file(self, damage: str | None) -> None:
        for witness in self.all:
            if self._file in witness.files:
                witness.damage = witness.damage or damage

    def of(self, entry: Entry) -> Witness | None:
        """None when there are too many."""
        event, at = entry.event, entry.at
        key = (entry.container, event.proxy)
        witness = self._in_file.get(key)
        if witness is None or type(event) is Ready:
            witness = self._identify(entry, witness)
            if witness is None:
                return None
            if len(self._in_file) < MOST_WITNESSES and len(event.proxy) <= 4096:
                self._in_file[key] = witness
        if at > witness.last:
            witness.last = at
        elif at < witness.first:
            witness.first = at
        return witness

    def vantage(self, witness: Witness, listener: str | None) -> Vantage | None:
        name = short(listener or "")
        vantage = witness.vantages.get(name)
        if vantage is None:
            if len(self.vantages) >= MOST_VANTAGES:
                self.overflowed = True
                return None
            vantage = witness.vantages[name] = Vantage(len(self.vantages), witness, name)
            self.vantages.append(vantage)
        return vantage

    def give_labels(self) -> None:
        captures = sum(witness.is_capture for witness in self.all)
        for witness in self.all:
            namesakes = [other for other in self.all if other.name == witness.name]
            if witness.is_capture:
                witness.label = witness.name if captures > 1 else ""
            elif len(namesakes) == 1:
                witness.label = witness.name or witness.files[0]
            elif len({other.files[0] for other in namesakes}) == len(namesakes):
                witness.label = witness.files[0]
            else:
                witness.label = f"{witness.name}#{namesakes.index(witness) + 1}"

    def _identify(self, entry: Entry, current: Witness | None) -> Witness | None:
        event, at = entry.event, entry.at
        name = short(event.proxy)
        ready = event if isinstance(event, Ready) else None
        busy = set(self._in_file.values()) - {current}
        earlier = [
            witness
            for witness in self.all
            if witness.name == name and witness.last <= at and witness not in busy and not witness.is_capture
            if (_has_same_upstreams(witness, ready) if ready else witness.runs[-1].stopped_at is None)
        ]
        if ready and current and _has_same_listeners(current, ready):
            witness = current
        elif earlier and not self._is_capture:
            witness = max(earlier, key=lambda witness: witness.last)
            if self._file not in witness.files:
                witness.files.append(self._file)
        elif len(self.all) < MOST_WITNESSES:
            if current is not None and current.last <= at and current.runs[-1].stopped_at is None:
                self.shared_names.add(name)
            witness = Witness(len(self.all), name, [self._file], at, at, self._is_capture)
            self.all.append(witness)
        else:
            self.overflowed = True
            return None
        if ready or not witness.runs:
            # A clock can be set back between two runs.
            witness.runs = [run for run in witness.runs if run.start < at]
            witness.runs.append(Run(at, ready.log_calls if ready else self._is_capture, is_whole=bool(ready)))
            del witness.runs[:-_REMEMBERED_RUNS]
        for listener in ready.listeners if ready else ():
            if vantage := self.vantage(witness, listener.name):
                vantage.listen, vantage.upstream = short(listener.listen), short(listener.upstream)
        return witness


def _has_same_listeners(witness: Witness, ready: Ready) -> bool:
    known = {(vantage.listen, vantage.upstream) for vantage in witness.vantages.values()}
    return all((listener.listen, listener.upstream) in known for listener in ready.listeners)


def _has_same_upstreams(witness: Witness, ready: Ready) -> bool:
    known = {vantage.upstream for vantage in witness.vantages.values()} - {""}
    return not known or any(short(listener.upstream) in known for listener in ready.listeners)
