"""Decides, for one connection, which rule fires at which moment."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from h2scope.connection.calls import Calls
from h2scope.connection.edit.controls import Controls
from h2scope.connection.edit.editor import Editor
from h2scope.connection.edit.firing import Firing
from h2scope.connection.edit.holds import NEVER
from h2scope.connection.edit.items import Step
from h2scope.connection.edit.lane import Lane
from h2scope.connection.edit.message_rules import MessageRules
from h2scope.connection.edit.message_stage import MessageStage
from h2scope.connection.edit.outbound import Outbound
from h2scope.connection.edit.plans import Plan, Planner, can_fire
from h2scope.connection.gate import Gate
from h2scope.connection.http1 import Http1Session
from h2scope.connection.scanner import FrameScanner
from h2scope.events import Side
from h2scope.rules.armed import ArmedRule, Counter
from h2scope.rules.book import RuleBook
from h2scope.rules.faults.base import MESSAGE_MOMENTS, MOMENTS, BaseFault
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.wire.headers import Head

# How long a client's first bytes are held for a rule that must know what they are.
_OPENING_PATIENCE = 1.0
# Timed rules look at a connection's streams at most this often.
_TIMER_GRAIN = 0.005
_FRAME_MOMENTS = frozenset(("request", "response", "trailers", *MESSAGE_MOMENTS))
_CLOCK_MOMENTS = ("now", "age", "idle")


class Injector:
    def __init__(
        self, scope: Scope, link: Link, book: RuleBook, calls: Calls, to_upstream: Gate, to_client: Gate, new: bool
    ) -> None:
        self.now = 0.0
        self.deadline = NEVER
        self.editor: Editor | None = None
        self.closing: Literal["fin", "reset"] | None = None
        # No rule is armed and nothing that one did is still in force.
        self.spent = False
        # Stands for the rules that can apply here, and is replaced whenever they change.
        self.rule_set = object()
        self._scope = scope
        self._link = link
        self._book = book
        self._calls = calls
        self._gates: dict[Side, Gate] = {"upstream": to_upstream, "client": to_client}
        self._controls = Controls(calls.interpreter, link, self._gates, self._clock)
        self._planner = Planner(book, link)
        self._sources: tuple[FrameScanner, FrameScanner] | None = None
        self._connecting = new
        self._generation = -1
        self._timers_generation = -1
        self._check_at = NEVER
        self._counters: dict[ArmedRule, Counter] = {}
        # For each timed rule, the start of the span on which it last had its chance with the connection.
        self._had_chance: dict[ArmedRule, float] = {}

    def follow(self, requests: FrameScanner | None, responses: FrameScanner | None, http1: Http1Session | None) -> None:
        self._sources = (requests, responses) if requests and responses else None
        self._controls.http1 = http1
        if http1 is not None:
            http1.plan, http1.at_moment = self.plan, self._at_http1_moment
        if self._sources is None:
            self._use_editor(None)
        self._generation = -1

    def waits_for_protocol(self) -> bool:
        return self._connecting

    def protocol_known(self) -> None:
        self._refresh()
        self._controls.note_prepended()
        if self._connecting:
            self._connect()
        self._watch_shaped_responses()

    def plan(self, stream: Stream, head: Head) -> None:
        """A stream has opened, and its head has not been passed on yet."""
        had_editor = self.editor is not None
        if self._book.awaiting_traffic:
            self._book.saw_traffic(self.now)
        if self._generation != self._book.generation:
            self._refresh(but=stream)
        if rules := self._planner.for_request(stream.path, head):
            self._adopt(stream, rules)
        else:
            head.clear_of = self.rule_set
        if self.editor is not None and not had_editor:
            self.editor.last_forwarded = max(0, stream.id - 2)

    def advance(self, now: float) -> None:
        """After each read, at the deadline, and when the rules change."""
        self.now = now
        if self._connecting and self._book.awaiting_traffic:
            self._book.saw_traffic(now)
        changed = self._timers_generation != self._book.generation
        controls = self._controls
        if not (changed or self._connecting or self.editor or controls.has_acted or now >= self._check_at):
            self.deadline = self._check_at
            return
        self._timers_generation = self._book.generation
        if self._generation != self._book.generation:
            self._refresh()
        if self._connecting:
            self._connect_when_ready()
        if now >= self._check_at:
            self._check_clocks()
        controls.run_timers(changed)
        self._watch_shaped_responses()
        deadline = NEVER if self.editor is None else self.editor.settle()
        for gate in self._gates.values():
            gate.advance(now)
            if gate.shaper is not None:
                deadline = min(deadline, gate.shaper.deadline)
                if gate.shaper.cut is not None and gate.shaper.cut.bytes_left == 0:
                    controls.close(gate.shaper.cut.how)
        self._close_if_drained()
        if self._connecting and self._link.client.bytes:
            deadline = min(deadline, self._link.client.first_byte_at + _OPENING_PATIENCE)
        self.deadline = min(deadline, self._check_at, controls.next_timer())
        self.closing = controls.closing
        self.spent = not self._book.armed and self.deadline == NEVER and self._leaves_no_trace()

    def holds(self, toward: Side) -> bool:
        """Whether a close toward this side has to wait."""
        shaper = self._gates[toward].shaper
        if shaper is not None and (shaper.holding() or shaper.silent()):
            return True
        return self.editor is not None and self.editor.toward(toward).holding()

    def side_closed(self, side: Side) -> None:
        if self.editor is not None:
            self.editor.side_closed(side)

    def dispose(self) -> None:
        self._use_editor(None)
        self._sources = None
        self._controls.dispose()
        del self._controls

    def at_request(self, stream: Stream, forward: Callable[[], None]) -> None:
        firing = self._fire_on(stream, "request", "upstream")
        if firing is None or self.editor is None:
            forward()
        elif firing.armed.rule.withholds(stream.id):
            self.editor.up.mute(stream.id)
            firing.start()
        else:
            # HEADERS cannot wait: a higher stream id would overtake them. The body waits, or else the response.
            firing.toward, firing.in_lane = ("client" if stream.request.ended else "upstream"), True
            steps = firing.steps()
            while steps and not _needs_frames(steps[0][0], True) and steps[0][1].pause is None:
                self._controls.run([steps.pop(0)[1]])
            forward()
            out = self.editor.toward(firing.toward)
            lane = out.lane(stream)
            for _, step in steps:
                out.enqueue(lane, step)
            out.pump(lane)

    def at_headers(self, moment: str, lane: Lane) -> None:
        firing = self._fire_on(lane.stream, moment, "client")
        if firing is not None and self.editor is not None:
            firing.in_lane = True
            for _, step in firing.steps():
                self.editor.down.enqueue(lane, step)

    def message_stage(self, lane: Lane) -> MessageStage | None:
        rules = MessageRules(self._controls, self._planner, lane, self._fire)
        if not lane.stream.grpc or not (rules.candidates() or rules.awaiting_request()):
            return None
        return MessageStage(lane.sender_position(), self._scope.limits.message_bytes, rules)

    def at_client_goaway(self, forward: Callable[[], None]) -> None:
        firing = self._fire_on_connection(self._planner.at("client_goaway"))
        if firing is None:
            forward()
            return
        firing.toward, firing.in_lane = "upstream", True
        steps = [step for _, step in firing.steps()]
        self._controls.run(steps if firing.fate.keep == 0 else [*steps, Step(action=forward)])

    def may_edit(self, stream: Stream, moment: str) -> bool:
        rules = filter(can_fire, self._planner.candidates(stream, moment))
        return stream.grpc and any(fault.subject == "message" for armed in rules for fault in armed.rule.do)

    def _at_http1_moment(self, moment: str, stream: Stream) -> None:
        firing = self._fire_on(stream, moment, "upstream" if moment == "request" else "client")
        if firing is not None and self._controls.http1 is not None:
            if any(fault.replaces_response for fault in firing.armed.rule.do):
                self._controls.http1.withhold(stream)
            firing.start()

    def _clock(self) -> float:
        return self.now

    def _refresh(self, but: Stream | None = None) -> None:
        """The rules or the protocol changed: work out again which can apply, to open streams too."""
        self._generation = self._book.generation
        self._planner.refresh(self.now)
        self.rule_set = object()
        self._counters = {armed: counter for armed, counter in self._counters.items() if not armed.over}
        self._had_chance = {armed: span for armed, span in self._had_chance.items() if not armed.over}
        self._check_at = self.now if self._planner.timed else NEVER
        if self._planner.at("client_goaway"):
            self._need_editor()
        for stream in self._link.streams.values():
            if stream is not but:
                self._adopt(stream, self._planner.for_open_stream(stream))

    def _adopt(self, stream: Stream, rules: Sequence[ArmedRule]) -> None:
        self._planner.adopt(stream, rules)
        for armed in rules:
            if armed.moment in _FRAME_MOMENTS or armed.matcher.reads_request:
                self._need_editor()
            if armed.moment not in _FRAME_MOMENTS and armed.moment != "now":
                self._check_at = min(self._check_at, stream.opened_at + armed.rule.at.seconds)

    def _need_editor(self) -> None:
        if self.editor is None and self._sources is not None:
            link, calls = self._link, self._calls
            up = Outbound(link, True, calls, self._gates["upstream"], self._sources[0], self._clock)
            down = Outbound(link, False, calls, self._gates["client"], self._sources[1], self._clock)
            self._use_editor(Editor(link, calls, self, up, down, self._scope.limits.held_bytes))

    def _use_editor(self, editor: Editor | None) -> None:
        if self.editor is not None:
            self.editor.dispose()
        self.editor = editor
        self._controls.editor = editor

    def _watch_shaped_responses(self) -> None:
        """Only an editor can tell which frames have left a gate that holds bytes back."""
        if self._gates["client"].shaper is not None:
            self._need_editor()

    def _close_if_drained(self) -> None:
        editor = self.editor
        if editor is not None and editor.close_when_drained and not self._link.streams and not self.holds("client"):
            editor.close_when_drained = False
            self._controls.close("fin")

    def _leaves_no_trace(self) -> bool:
        if any(gate.shaper is not None for gate in self._gates.values()):
            return False
        return self.editor is None or self.editor.idle()

    def _connect_when_ready(self) -> None:
        client = self._link.client
        if not self._planner.connect_needs_protocol() or (
            client.bytes and self.now >= client.first_byte_at + _OPENING_PATIENCE
        ):
            self._connect()

    def _connect(self) -> None:
        self._connecting = False
        if firing := self._fire_on_connection(self._planner.at("connect")):
            firing.start()

    def _check_clocks(self) -> None:
        now, link = self.now, self._link
        self._check_at = NEVER
        mid_frame = self._sources is not None and any(source.mid_frame() for source in self._sources)
        if mid_frame and any(armed.needs != "bytes" for armed in self._planner.timed):
            # The frame under way could be the one that ends the stream. With an editor, it is the last such frame.
            self._need_editor()
            self._check_at = now + _TIMER_GRAIN
            return
        for armed in self._planner.timed:
            if not armed.is_live(now):
                continue
            whole = MOMENTS[armed.moment] == "connection" or self._planner.takes_connection_as_stream(armed)
            due = whole and self._due(armed, self._had_chance, link.opened_at, self._active_at(armed))
            if due and (firing := self._fire_on_connection([armed])):
                firing.start()
        hit: set[ArmedRule] = set()
        for stream in list(link.streams.values()):
            if (plan := self._planner.plans.get(stream.id)) and self._controls.closing is None:
                self._check_stream(stream, plan, hit)
        self._check_at = max(self._check_at, now + _TIMER_GRAIN)

    def _check_stream(self, stream: Stream, plan: Plan, hit: set[ArmedRule]) -> None:
        """`hit`: the rules that have just struck the whole connection, once for all the streams that are due."""
        active_at = max(stream.request.last_at, stream.response.last_at)
        due = [
            armed
            for armed in plan.rules
            if armed.moment in _CLOCK_MOMENTS
            and armed.is_live(self.now)
            and self._due(armed, plan.had_chance, stream.opened_at, active_at)
            and plan.admits(armed, stream)
        ]
        for moment in _CLOCK_MOMENTS:
            candidates = [armed for armed in due if armed.moment == moment and armed not in hit]
            if self._controls.is_open(stream.id) and (firing := self._fire(candidates, stream)):
                if all(fault.subject == "connection" and not fault.narrows for fault in firing.armed.rule.do):
                    hit.add(firing.armed)
                firing.start()

    def _active_at(self, armed: ArmedRule) -> float:
        link = self._link
        counts_calls = link.inspection == "full" and armed.moment != "socket_idle"
        return link.last_call_at if counts_calls else self.now - link.silence(self.now)

    def _due(self, armed: ArmedRule, had_chance: dict[ArmedRule, float], opened_at: float, active_at: float) -> bool:
        """Each rule gets one chance on a subject, and an idle rule one for each silence."""
        idle = armed.moment.endswith("idle")
        since = active_at if idle else opened_at
        if armed.moment == "now":
            due_at = self.now if opened_at <= armed.live_from else NEVER
        else:
            due_at = since + armed.rule.at.seconds
        if armed in had_chance and (not idle or had_chance[armed] >= since - 1e-6):
            due_at = self.now + max(armed.rule.at.seconds, _TIMER_GRAIN) if idle else NEVER
        if due_at > self.now:
            self._check_at = min(self._check_at, due_at)
            return False
        had_chance[armed] = since
        if idle:
            self._check_at = min(self._check_at, self.now + armed.rule.at.seconds)
        return True

    def _fire_on(self, stream: Stream, moment: str, toward: Side) -> Firing | None:
        if self._generation != self._book.generation:
            self._refresh()
        firing = self._fire(self._planner.candidates(stream, moment), stream)
        if firing is not None:
            firing.toward = toward
        return firing

    def _fire_on_connection(self, rules: Iterable[ArmedRule]) -> Firing | None:
        for armed in rules:
            streams = tuple(stream for stream in self._link.streams.values() if armed in self._planner.rules_of(stream))
            only_streams = armed.rule.match.picks_streams or all(fault.subject == "stream" for fault in armed.rule.do)
            if (streams or not only_streams) and (firing := self._fire([armed], None, streams)):
                return firing
        return None

    def _fire(
        self, rules: Iterable[ArmedRule], stream: Stream | None, streams: tuple[Stream, ...] = ()
    ) -> Firing | None:
        """The first of the rules that fires. One on a dry run only logs, and the others still get their turn."""
        for armed in rules:
            if self._controls.closing is not None or not armed.is_live(self.now):
                continue
            if armed.rule.per == "rule":
                counter = armed.counter
            else:
                counters = (
                    self._planner.plans[stream.id].counters if armed.rule.per == "stream" and stream else self._counters
                )
                counter = counters.setdefault(armed, Counter())
            if not armed.decide(counter):
                continue
            firing = Firing(self._controls, armed, stream, streams)
            if not armed.rule.dry_run and any(_needs_frames(fault, stream is not None) for fault in armed.rule.do):
                self._need_editor()
            firing.announce(self._book)
            self._book.fired(armed, self.now)
            if not armed.rule.dry_run:
                return firing
        return None


def _needs_frames(fault: BaseFault, on_stream: bool) -> bool:
    return fault.needs != "bytes" or fault.prefers_frames or (fault.narrows and on_stream)
