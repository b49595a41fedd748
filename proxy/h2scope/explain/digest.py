"""One pass over the events, keeping a bounded summary of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msgspec.structs import astuple

from h2scope import events
from h2scope.diagnosis import stalls
from h2scope.events import Call, ConnectionClose, ConnectionOpen, Finding, Goaway, RstStream
from h2scope.explain import milestones
from h2scope.explain.calls import LARGEST_COUNT, CallTable, LoggedEnding, SeenCall, kept_id, went_well
from h2scope.explain.findings import LONGEST_TEXT, FindingTable, SeenFinding, seconds_or
from h2scope.explain.loads import Loads
from h2scope.explain.logs import Entry
from h2scope.explain.recount import Recount
from h2scope.explain.resets import call_ended_by, ends_a_known_call
from h2scope.explain.sightings import Reach, Sightings
from h2scope.explain.window import ALWAYS, Stretch
from h2scope.explain.witnesses import Mishap, Vantage, Witness, Witnesses
from h2scope.explain.wording import short
from h2scope.outputs.facets import gist, is_probes_question
from h2scope.state.units import LATEST_TIME
from h2scope.wire import codes
from h2scope.wire.codes import UNKNOWN_METHOD

MOST_FAILURE_GROUPS = 400
MOST_MILESTONES = 1000
MOST_TEXTS = 8
_FAILURES_SAMPLED = 256
_OTHERS_SAMPLED = 64
_REMEMBERED_CONNECTIONS = 10_000
# A hop that closes a connection this soon after the server's GOAWAY is obeying it.
_GOAWAY_ECHO = 1.0
_LONGEST_CALL = 1e9
_MOST_LANES = 2000
_MOST_STALLS = 256
_RESETS_AWAITING = 32
_SUCCESS = LoggedEnding("trailers", "upstream", codes.OK, None, 0, True, None, answered=True)
_STATUSES = {name: status for status, name in enumerate(codes.STATUS_NAMES)} | {codes.UNSEEN_STATUS: codes.UNSEEN}

K = TypeVar("K")
T = TypeVar("T")


class Sample(Generic[T]):
    """All of a few items; of many, at most `size`, evenly spread."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self.count = 0
        self._size = size
        self.step = 1

    def add(self, item: T) -> None:
        if self.count % self.step == 0:
            self.items.append(item)
            if len(self.items) > self._size:
                self.items, self.step = self.items[::2], self.step * 2
        self.count += 1


@dataclass
class Text:
    """The first of the messages that differ only in their numbers."""

    first: str
    count: int = 0
    varies: bool = False


@dataclass(eq=False)
class FailureGroup:
    """The failed calls of one method that ended alike at one vantage."""

    vantage: Vantage
    method: str
    outcome: LoggedEnding
    first: float
    last: float
    # By their gist, the first few different texts.
    texts: dict[str, Text] = field(default_factory=dict)
    calls: Sample[SeenCall] = field(default_factory=lambda: Sample(_FAILURES_SAMPLED))

    @property
    def message(self) -> str:
        """If they all have the same."""
        text, *others = self.texts.values()
        return "" if others or text.varies else text.first


@dataclass
class Milestone:
    """The repeats of anything else that is worth a line."""

    first: float
    last: float
    count: int = 0


@dataclass(slots=True)
class _FastPath:
    """What all the successes of one method at one vantage have in common."""

    witness: Witness
    vantage: Vantage
    method: int
    sample: Sample[SeenCall]


class Digest:
    """What lies outside a witness's window is followed like the rest, but is neither counted nor told."""

    def __init__(
        self, on_inferred: Callable[[Entry, Witness], None] | None = None, windows: Sequence[Stretch] = ()
    ) -> None:
        """`on_inferred` is told of each call that only a reset shows."""
        self._on_inferred = on_inferred
        self.witnesses = Witnesses(windows)
        self.sightings = Sightings() if windows else None
        self.reaches: dict[str, Reach] = {}
        self.calls = CallTable()
        self.loads, self.recount = Loads(), Recount(self.calls)
        self._finding_table = FindingTable()
        self.findings = self._finding_table.by_id
        self.failures: dict[tuple[int, int, int], FailureGroup] = {}
        self.other_calls: dict[int, Sample[SeenCall]] = defaultdict(lambda: Sample(_OTHERS_SAMPLED))
        self.withdrawn: dict[str, SeenFinding] = {}
        # By who saw it, where, and its line.
        self.milestones: dict[tuple[Witness, Vantage | None, str], Milestone] = {}
        self.routine: Counter[str] = Counter()
        self.successes = 0
        # What there was no room for.
        self.left_out: Counter[str] = Counter()
        self._success = self.calls.outcome_id(_SUCCESS)
        self._lanes: dict[tuple[bytes, str, str | None, str], _FastPath] = {}
        self._addresses: dict[tuple[int, int | None], str] = {}
        self._goaways: dict[tuple[int, int | None], float] = {}
        # The latest connections to have had a GOAWAY or a close, and the open ones that a rule has silenced.
        self._ending: dict[tuple[int, int | None], None] = {}
        self._silenced: dict[tuple[int, int | None], Mishap] = {}
        # The faults on calls that have not been logged. A call that then ends well may never be.
        self._touched: dict[tuple[Vantage, int | None, int], Mishap] = {}
        self._probe_calls: dict[tuple[Witness, int | None, int | None], float] = {}
        # A reset is told by the `call` that follows it. In a log that was filtered, none may.
        self._resets: dict[tuple[Vantage, int | None, int], tuple[Call, float]] = {}

    def add(self, entry: Entry) -> Witness | None:
        """Returns who saw it."""
        event, at = entry.event, entry.at
        if type(event) is Call and event.status == "OK" and event.ended == "trailers" and event.rule is None:
            lane = self._lanes.get((entry.container, event.proxy, event.listener, event.method))
            if lane is not None and not event.joined_late and self._add_success(lane, event, at):
                return lane.witness
        elif type(event) is events.Ready:
            self._lanes.clear()
        witness = self.witnesses.of(entry)
        if witness is None:
            return None
        vantage, counts = witness.vantages.get(event.listener or ""), witness.counts(at)
        if event.conn is not None:
            witness.had_clients = True
            vantage = vantage or self.witnesses.vantage(witness, event.listener)
        if vantage is not None and isinstance(event, Call):
            if self._resets:
                self._resets.pop((vantage, event.conn, event.stream), None)
            self._touched.pop((vantage, event.conn, event.stream), None)
            if is_probes_question(event):
                self.routine["probe call"] += counts
                _remember(self._probe_calls, (witness, event.conn, event.stream), at)
                return witness
            self._add_call(vantage, event, at)
            if event.status == "OK" and event.routine and event.method != UNKNOWN_METHOD:
                self._open_lane(entry.container, event, vantage)
        elif isinstance(event, events.Load):
            self._add_load(witness, event, at)
        elif isinstance(event, Finding):
            # Older logs have findings about a probe's calls.
            if self._probe_calls.get((witness, event.conn, event.stream), -1.0) < witness.runs[-1].start:
                self.add_finding(event, witness, at)
        elif vantage is not None and isinstance(event, RstStream) and ends_a_known_call(event):
            self._resets[vantage, event.conn, event.stream] = (call_ended_by(event), at)
            self._settle_resets(_RESETS_AWAITING)
            if event.routine:
                self.routine["reset"] += counts
        else:
            self._add_other(witness, vantage, event, at)
        return witness

    def begin_file(self, name: str, is_capture: bool) -> None:
        self._lanes.clear()
        self.witnesses.begin_file(name, is_capture)

    def finish(self) -> None:
        self._settle_resets(0)
        self.witnesses.give_labels()
        for (vantage, _, _), trouble in self._touched.items():
            vantage.troubles.append(trouble)
        if self.sightings:
            self.reaches = self.sightings.settle(self.findings)
        self.withdrawn = {name: seen for name, seen in self.findings.items() if seen.finding.withdrawn}
        for seen in list(self.findings.values()):
            if seen.finding.caused_by in self.withdrawn:
                seen.finding.caused_by = None
            if seen.finding.withdrawn:
                del self.findings[seen.finding.id]

    def add_finding(self, finding: Finding, witness: Witness, at: float) -> None:
        if self.sightings:
            narrowed = self.sightings.narrowed(finding, witness, at, self.findings.get(short(finding.id)))
            if narrowed is None:
                return
            finding = narrowed
        seen, finding = self._finding_table.admit(finding, witness, at, self.left_out)
        if seen is None:
            return
        if finding.kind == stalls.PROXY_STALLED.name:
            _note_stall(seen, finding, at)
        vantage = seen.vantage
        seen.add(finding, at, vantage is not None and (vantage.id, finding.conn) in self._ending)

    def add_last_count(self, finding: Finding, witness: Witness) -> None:
        """Of a capture's finding, at the capture's end."""
        if self.sightings:
            self.add_finding(finding, witness, max(witness.last, seconds_or(finding.last_seen, 0.0)))
        elif seen := self.findings.get(finding.id):
            self.add_finding(finding, witness, seen.last)

    def _open_lane(self, container: bytes, call: Call, vantage: Vantage) -> None:
        if len(self._lanes) < _MOST_LANES and len(call.proxy + call.method + (call.listener or "")) < LONGEST_TEXT:
            method = self.calls.method_id(call.method)
            lane = _FastPath(vantage.witness, vantage, method, self.other_calls[vantage.id])
            self._lanes[container, call.proxy, call.listener, call.method] = lane

    def _add_success(self, lane: _FastPath, call: Call, at: float) -> bool:
        """A short cut past `_add_call` for nearly every line of a large log. False for one with odd numbers."""
        duration, conn, asked, answered = call.duration_s, call.conn or 0, call.request.bytes, call.response.bytes
        if not (0 <= duration < _LONGEST_CALL and 0 <= conn | call.stream | asked | answered <= LARGEST_COUNT):
            return False
        start, vantage = at - duration, lane.vantage.id
        lane.vantage.note_order(at, conn, call.stream)
        row = (
            vantage, lane.method, 1, start, duration, asked, answered, self._success, conn, call.stream, 0, 0,
            self._caller(vantage, call), kept_id(call.trace_id), kept_id(call.request_id),
            self.calls.prefix_id(call.detail) if call.detail else 0, _lasts(call),
        )  # fmt: skip
        self.calls.add(row)
        sample = lane.sample
        if sample.count % sample.step:
            sample.count += 1
        else:
            sample.add(SeenCall(*row))
        if lane.witness.window is ALWAYS or lane.witness.counts(at):
            self.successes += 1
        if at > lane.witness.last:
            lane.witness.last = at
        return True

    def _add_call(self, vantage: Vantage, call: Call, at: float) -> None:
        calls, request, response, duration = self.calls, call.request, call.response, call.duration_s
        ok = went_well(call)
        if call.joined_late or call.method == UNKNOWN_METHOD:
            calls.blurred.add(vantage.id)
        if not 0 <= duration < _LONGEST_CALL:
            duration = 0.0
        seen = SeenCall(
            vantage.id,
            calls.method_id(call.method),
            1 if ok else 0,
            at - duration,
            duration,
            request.bytes & LARGEST_COUNT,
            response.bytes & LARGEST_COUNT,
            calls.outcome_id(self._outcome(vantage, call, at)),
            (call.conn or 0) & LARGEST_COUNT,
            call.stream & LARGEST_COUNT,
            0 if ok else min(request.silence_s, response.silence_s),
            int(not ok and (not call.response_started or request.silence_s <= response.silence_s)),
            self._caller(vantage.id, call),
            kept_id(call.trace_id),
            kept_id(call.request_id),
            calls.prefix_id(call.detail),
            _lasts(call),
        )
        calls.add(astuple(seen))
        vantage.note_order(at, seen.conn, seen.stream)
        if call.server and vantage.server is None:
            vantage.server = short(call.server)
        counts = vantage.witness.counts(at)
        if not call.routine:
            if counts:
                self._add_failure(vantage, seen, call.message, at)
            return
        self.other_calls[vantage.id].add(seen)
        if ok and call.status != "OK":
            self.routine["unknown-status call"] += counts
        elif ok:
            vantage.witness.runs[-1].logs_calls = True
            self.successes += counts
        elif call.ended != "unseen":
            self.routine["cancelled call"] += counts

    def _caller(self, vantage: int, call: Call) -> int:
        """In older logs, only a connection's own events have its address."""
        address = call.client or self._addresses.get((vantage, call.conn))
        return self.calls.caller_id(address, call.client_subject, call.user_agent)

    def _outcome(self, vantage: Vantage, call: Call, at: float) -> LoggedEnding:
        ok, by, ended = went_well(call), call.from_, call.ended
        if call.routine and not ok and by == "upstream":
            # The client had hung up or closed, and the server's last words only echo that.
            by, ended = "client", ended if call.status == "CANCELLED" else "cut"
        after_goaway = not ok and at <= self._goaways.get((vantage.id, call.conn), -1.0)
        status, answered = _STATUSES.get(call.status, codes.UNKNOWN), call.response_started
        facts = (ended, by, status, call.code_value, call.http_status or 0, call.routine, call.rule, answered)
        return LoggedEnding(
            *facts,
            after_goaway=after_goaway,
            joined_late=call.joined_late,
            method_inferred=call.method_inferred,
            status_inferred=call.status_inferred,
        )

    def _add_failure(self, vantage: Vantage, call: SeenCall, message: str, at: float) -> None:
        key = (vantage.id, call.method, call.outcome)
        group = self.failures.get(key)
        if group is None:
            if len(self.failures) >= MOST_FAILURE_GROUPS:
                self.left_out["failed call"] += 1
                return
            method, outcome = self.calls.methods[call.method], self.calls.outcomes[call.outcome]
            group = self.failures[key] = FailureGroup(vantage, method, outcome, at, at)
        likeness, message = gist(message), short(message)
        if likeness not in group.texts and len(group.texts) < MOST_TEXTS:
            group.texts[likeness] = Text(message)
        if text := group.texts.get(likeness):
            text.count, text.varies = text.count + 1, text.varies or message != text.first
        group.first, group.last = min(group.first, at), max(group.last, at)
        group.calls.add(call)

    def _settle_resets(self, keep: int) -> None:
        while len(self._resets) > keep:
            key = next(iter(self._resets))
            call, at = self._resets.pop(key)
            self._add_call(key[0], call, at)
            if self._on_inferred and at in key[0].witness.window:
                self._on_inferred(Entry(call, at), key[0].witness)

    def _add_load(self, witness: Witness, load: events.Load, at: float) -> None:
        witness.had_clients = True
        if vantage := self.witnesses.vantage(witness, load.listener):
            self.loads.add(load, vantage, at)

    def _add_other(self, witness: Witness, vantage: Vantage | None, event: events.Event, at: float) -> None:
        if vantage is not None:
            self._note_connection(vantage, event, at)
        if isinstance(event, events.Stopped):
            witness.runs[-1].stopped_at = at
            witness.had_clients |= event.connections > 0
            for load in event.load:
                self._add_load(witness, load, at)
        elif isinstance(event, events.LogDropped):
            witness.runs[-1].dropped += max(event.count, 1)
            witness.runs[-1].dropped_routine += max(min(event.routine, event.count), 0)
        elif isinstance(event, events.Limit):
            witness.runs[-1].folded += max(event.folded, 0)
        elif isinstance(event, events.PacketsLost):
            witness.gaps += event.bytes > 0
            witness.missed_bytes += max(event.bytes, 0)
            witness.dropped_packets += max(event.packets, 0)
        if at not in witness.window:
            return
        if noise := milestones.as_noise(event):
            self.routine[noise] += 1
        elif not _is_told_by_its_calls(event) and (text := milestones.describe(event)):
            key = (witness, vantage, text)
            if key not in self.milestones and len(self.milestones) >= MOST_MILESTONES:
                self.left_out["other event"] += 1
                return
            milestone = self.milestones.setdefault(key, Milestone(at, at))
            milestone.first, milestone.last = min(milestone.first, at), max(milestone.last, at)
            milestone.count += 1

    def _note_connection(self, vantage: Vantage, event: events.Event, at: float) -> None:
        key = (vantage.id, event.conn)
        if isinstance(event, ConnectionClose | Goaway):
            _remember(self._ending, key, None)
        if isinstance(event, ConnectionOpen):
            vantage.upstream = vantage.upstream or short(event.upstream)
            vantage.opened.append(at)
            vantage.witness.late_connections += event.joined_late
            self._ending.pop(key, None)
            _remember(self._addresses, key, short(event.client))
        elif isinstance(event, events.InspectionLost):
            vantage.blind = True
        elif isinstance(event, ConnectionClose):
            self.recount.add_close(vantage.id, event, at)
            vantage.blind |= event.inspection != "full" and event.client_bytes > 0 and event.upstream_bytes > 0
            if event.from_ != "client" and not event.routine:
                never_answered = not (event.upstream_bytes or event.joined_late) and 0 <= event.age_s < _LONGEST_CALL
                trouble = _add_trouble(vantage, event, at - event.age_s if never_answered else at, at)
                trouble.is_prompt = event.from_ == "proxy" and not event.streams_cut_count and not never_answered
            self._goaways.pop(key, None)
            if silenced := self._silenced.pop(key, None):
                silenced.until = at
        elif isinstance(event, Goaway) and (event.from_ == "upstream" or event.to == "client"):
            _remember(self._goaways, key, LATEST_TIME if event.code_value else at + _GOAWAY_ECHO)
            _add_trouble(vantage, event, at, at)
        elif isinstance(event, events.Fault) and not event.dry_run:
            if event.fault == "blackhole":
                _remember(self._silenced, key, _add_trouble(vantage, event, at, LATEST_TIME))
            elif event.stream and event.method:
                trouble = Mishap(at, at, milestones.describe(event) or "", short(event.rule), short(event.method))
                _remember(self._touched, (vantage, event.conn, event.stream), trouble)


def _lasts(call: Call) -> int:
    if call.joined_late:
        return 1
    if call.request_open or call.request.messages > 1 or call.response.messages > 1 or "blocking" in call.detail:
        return 1
    # Only a stream is let go after an answer.
    return 1 if call.status != "OK" and call.routine and call.response.messages else 0


def _remember(table: dict[K, T], key: K, value: T) -> None:
    table[key] = value
    if len(table) > _REMEMBERED_CONNECTIONS:
        del table[next(iter(table))]


def _add_trouble(
    vantage: Vantage, event: ConnectionClose | Goaway | events.Fault, since: float, until: float
) -> Mishap:
    vantage.troubles.append(Mishap(since, until, milestones.describe(event) or "", event.rule and short(event.rule)))
    return vantage.troubles[-1]


def _note_stall(seen: SeenFinding, finding: Finding, at: float) -> None:
    """It is told when it has ended, and again with each failure that came with it."""
    known, length = seen.witness.stalls, stalls.length_told(finding.summary)
    end = min(seconds_or(finding.last_seen, at), at)
    is_repeat = known and finding.summary == seen.finding.summary and end <= known[-1].until + length
    if length and len(known) < _MOST_STALLS and not is_repeat:
        what = "itself stood still at that time"
        known.append(Mishap(end - length, end + stalls.CATCHING_UP, what, None, finding=finding.id))
        seen.first = min(seen.first, end - length)


def _is_told_by_its_calls(event: events.Event) -> bool:
    return isinstance(event, ConnectionClose) and event.streams_cut_count > 0 and event.how == "fin"
