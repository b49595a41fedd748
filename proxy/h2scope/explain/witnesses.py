"""Who saw each event. A name is not enough: two proxies on one host share theirs, and one proxy has many files."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from h2scope.capture.redirects import FROM, VIA
from h2scope.events import Ready
from h2scope.explain.logs import Entry
from h2scope.explain.window import ALWAYS, Stretch
from h2scope.explain.wording import short

MOST_WITNESSES = 500
MOST_VANTAGES = 1000
_REMEMBERED_RUNS = 200
_REMEMBERED_MOMENTS = 2000
_MOMENTS_IN_ALL = 32 * _REMEMBERED_MOMENTS
_AT_ONCE = 256
_BLUR = 0.05
_CLOCK_ERROR = 0.02


@dataclass
class Run:
    """From one start of a proxy to the next."""

    start: float
    logs_calls: bool = False
    stopped_at: float | None = None
    dropped: int = 0
    # The log holds its start.
    is_whole: bool = False
    # How many of the dropped events were routine; and the routine events of floods, which were only counted.
    dropped_routine: int = 0
    folded: int = 0
    # Unique among its proxy's runs.
    number: int = 0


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
    # It is the proxy's own close of an idle connection, as when it stops, which explains no earlier failure.
    is_prompt: bool = False


@dataclass(eq=False)
class Witness:
    """A proxy, over all its runs and files; or a capture."""

    id: int
    name: str
    files: list[str]
    first: float
    last: float
    is_capture: bool = False
    # It is a capture as the log of `sniff` tells it.
    is_sniffed: bool = False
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
    # What a capture lacks: how often bytes were missed, how many, and the packets that its program dropped.
    gaps: int = 0
    missed_bytes: int = 0
    dropped_packets: int = 0
    late_connections: int = 0
    # By its own clock, the time whose events count; and the first and the last of those, if it is not all time.
    window: Stretch = ALWAYS
    counted: tuple[float, float] | None = None

    @property
    def span(self) -> tuple[float, float] | None:
        """Of its events that count, if any do."""
        return (self.first, self.last) if self.window is ALWAYS else self.counted

    def counts(self, at: float) -> bool:
        """Whether an event of this time is in the window, which it is then noted to hold."""
        if self.window is ALWAYS:
            return True
        if at not in self.window:
            return False
        first, last = self.counted or (at, at)
        self.counted = min(first, at), max(last, at)
        return True

    def run_at(self, at: float) -> Run | None:
        """None if it was not running then, or its log begins later."""
        index = bisect_right(self.runs, at, key=lambda run: run.start)
        run = self.runs[index - 1] if index else None
        return run if run and (run.stopped_at is None or at <= run.stopped_at) else None

    def runs_with_ends(self) -> list[tuple[Run, float]]:
        """A run that was killed is taken to have lasted until the next."""
        ends = [*(run.start for run in self.runs[1:]), self.last]
        return [
            (run, end if run.stopped_at is None else run.stopped_at) for run, end in zip(self.runs, ends, strict=True)
        ]

    def loss(self, at: float) -> str | None:
        """Why its account of that time may lack events."""
        run = self.run_at(at)
        if run and (run.dropped or run.folded):
            return "it dropped events"
        return self.damage or ("the capture lacks packets" if self.gaps or self.dropped_packets else None)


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
    # Its calls are not in order of time, or one came twice: as when overlapping copies are joined in one file.
    may_repeat: bool = False
    _latest_at: float = 0.0
    _latest_calls: set[tuple[int | None, int]] = field(default_factory=set)

    def note_order(self, at: float, conn: int | None, stream: int) -> None:
        if at > self._latest_at:
            self._latest_at, self._latest_calls = at, {(conn, stream)}
        elif at < self._latest_at or (conn, stream) in self._latest_calls or len(self._latest_calls) > _AT_ONCE:
            self.may_repeat = True
        else:
            self._latest_calls.add((conn, stream))

    @property
    def is_redirected(self) -> bool:
        """Its calls go into a sidecar, whatever server they are addressed to."""
        return self.witness.is_capture and VIA in self.listener

    @property
    def is_behind_a_sidecar(self) -> bool:
        return self.witness.is_capture and FROM in self.listener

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
        found = (own for own in found if not (own.is_prompt and own.since > end + _CLOCK_ERROR))
        return min((own for own in found if own.method in (None, method)), key=gap, default=None)


class Witnesses:
    """Files must come in the order of their first events, so that a rotated log can go on where the last one ended."""

    def __init__(self, windows: Sequence[Stretch] = ()) -> None:
        """`windows` has the window of each witness that is to come."""
        self._windows = windows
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
            self._share_room()
        return vantage

    def _share_room(self) -> None:
        room = min(_REMEMBERED_MOMENTS, _MOMENTS_IN_ALL >> (len(self.vantages) - 1).bit_length())
        for vantage in self.vantages:
            if vantage.troubles.maxlen != room:
                vantage.opened, vantage.troubles = deque(vantage.opened, room), deque(vantage.troubles, room)

    def give_labels(self) -> None:
        captures = sum(witness.is_capture for witness in self.all)
        for witness in self.all:
            namesakes = [other for other in self.all if other.name == witness.name]
            if witness.is_capture and captures == 1:
                witness.label = ""
            elif witness.is_capture and not witness.is_sniffed:
                witness.label = witness.name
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
        is_sniffed = ready is not None and ready.capture is not None
        busy = set(self._in_file.values()) - {current}
        earlier = [
            witness
            for witness in self.all
            if witness.name == name and witness.last <= at and witness not in busy
            if witness.is_sniffed or not witness.is_capture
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
            witness = Witness(len(self.all), name, [self._file], at, at, self._is_capture or is_sniffed, is_sniffed)
            witness.window = self._windows[witness.id] if self._windows else ALWAYS
            self.all.append(witness)
        else:
            self.overflowed = True
            return None
        if ready or not witness.runs:
            number = witness.runs[-1].number + 1 if witness.runs else 0
            # A clock can be set back between two runs.
            witness.runs = [run for run in witness.runs if run.start < at]
            logs_calls = ready.log_calls if ready else self._is_capture
            witness.runs.append(Run(at, logs_calls, is_whole=bool(ready), number=number))
            del witness.runs[:-_REMEMBERED_RUNS]
        for listener in ready.listeners if ready else ():
            if vantage := self.vantage(witness, listener.name):
                vantage.listen, vantage.upstream = short(listener.listen), short(listener.upstream)
        return witness


def _has_same_listeners(witness: Witness, ready: Ready) -> bool:
    known = {(vantage.listen, vantage.upstream) for vantage in witness.vantages.values()}
    is_alike = witness.is_sniffed == (ready.capture is not None)
    return is_alike and all((listener.listen, listener.upstream) in known for listener in ready.listeners)


def _has_same_upstreams(witness: Witness, ready: Ready) -> bool:
    if witness.is_sniffed or ready.capture is not None:
        # Nothing shows that two captures were made at one place.
        return False
    known = {vantage.upstream for vantage in witness.vantages.values()} - {""}
    return not known or any(short(listener.upstream) in known for listener in ready.listeners)
