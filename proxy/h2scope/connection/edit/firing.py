"""A rule that has fired: its events, and its faults as steps in order."""

from dataclasses import dataclass, field
from functools import partial

from h2scope import events
from h2scope.connection.edit.controls import Controls
from h2scope.connection.edit.hit import Hit
from h2scope.connection.edit.holds import NEVER, Pause
from h2scope.connection.edit.items import Step
from h2scope.connection.edit.message_stage import Fate
from h2scope.rules.armed import ArmedRule
from h2scope.rules.book import RuleBook
from h2scope.rules.faults.base import BaseFault
from h2scope.state.observations import RuleFired
from h2scope.state.stream import Stream


@dataclass
class Firing:
    controls: Controls
    armed: ArmedRule
    # The stream whose moment it is; or, at a connection's moment, the open streams that match.
    stream: Stream | None = None
    streams: tuple[Stream, ...] = ()
    # Where the thing named was going, if the moment names one, and whether the steps run inside its lane.
    toward: events.Side | None = None
    in_lane: bool = False
    # What becomes of the message, or of the client's GOAWAY. It is known once `steps` has been called.
    fate: Fate = field(default_factory=Fate)

    def announce(self, book: RuleBook) -> None:
        """The events and counts are made at once, even for faults that wait their turn."""
        armed, stream, controls = self.armed, self.stream, self.controls
        for fault in armed.rule.do:
            event = events.Fault(
                rule=armed.name,
                fault=fault.name,
                stream=stream.id if stream else None,
                method=stream.method if stream else None,
                at=armed.moment,
                dry_run=armed.rule.dry_run,
            )
            controls.scope.emit(event, controls.clock(), controls.link)
            if not armed.rule.dry_run:
                book.count_fault(armed.name, fault.name)
        if not armed.rule.dry_run:
            controls.has_acted = True
            controls.scope.observe(RuleFired(armed.name, armed.moment in ("age", "idle"), at=controls.clock()))
            if armed.moment == "client_goaway":
                controls.link.goaway_rule = armed.name
            # Losing a GOAWAY does nothing to the open calls, so their later failures are not injected.
            spares_calls = all(fault.subject == "message" for fault in armed.rule.do)
            for touched in [stream] if stream else [] if spares_calls else self.streams:
                touched.rule = armed.name
            if controls.editor is not None:
                controls.editor.begin_editing()

    def steps(self) -> list[tuple[BaseFault, Step]]:
        """One step for each fault. A hold with a duration is followed by a step that waits it out."""
        steps: list[tuple[BaseFault, Step]] = []
        at, faults = self.controls.clock(), self.armed.rule.do
        for index, fault in enumerate(faults):
            seconds = fault.lasts(self.armed.random)
            waits_in_lane = self.in_lane and fault.only_waits(self.toward)
            if fault.subject == "message":
                fault.apply(self._hit(self.stream, at))
                steps.append((fault, Step()))
            elif not waits_in_lane:
                steps.append((fault, Step(action=partial(self._apply, fault, at + seconds))))
            if waits_in_lane or (0 < seconds < NEVER and index + 1 < len(faults)):
                at += seconds
                steps.append((fault, Step(pause=Pause(self.armed, at))))
        return steps

    def start(self) -> None:
        self.controls.run([step for _, step in self.steps()])

    def _apply(self, fault: BaseFault, until: float) -> None:
        link = self.controls.link
        if fault.needs == "h2" and self.controls.editor is None:
            return  # the connection went blind while the fault waited
        if fault.subject == "connection" and not (fault.narrows and self.stream):
            link.rule = self.armed.name
            fault.apply(self._hit(self.stream, until, whole_connection=True))
            return
        for stream in [self.stream] if self.stream else self.streams:
            if self.controls.is_open(stream.id):
                fault.apply(self._hit(stream, until))

    def _hit(self, stream: Stream | None, until: float, whole_connection: bool = False) -> Hit:
        return Hit(self.controls, self.armed, stream, whole_connection, self.toward, self.in_lane, until, self.fate)
