"""The rules' say on each message of one lane."""

from collections.abc import Callable, Iterable

from h2scope.connection.edit.controls import Controls
from h2scope.connection.edit.firing import Firing
from h2scope.connection.edit.lane import Lane
from h2scope.connection.edit.message_stage import Fate
from h2scope.connection.edit.plans import Planner
from h2scope.rules.armed import ArmedRule
from h2scope.state.stream import Stream
from h2scope.wire import frames, grpc


class MessageRules:
    def __init__(
        self,
        controls: Controls,
        planner: Planner,
        lane: Lane,
        fire: Callable[[Iterable[ArmedRule], Stream], Firing | None],
    ) -> None:
        self._scope, self._link, self._clock = controls.scope, controls.link, controls.clock
        self._planner = planner
        self._lane = lane
        self._stream = lane.stream
        self._fire = fire

    def candidates(self) -> list[ArmedRule]:
        moment = "request_message" if self._lane.from_client else "response_message"
        return [] if self._lane.doomed else self._planner.candidates(self._stream, moment)

    def must_read(self) -> bool:
        now = self._clock()
        return any(armed.matcher.reads_messages and armed.is_live(now) for armed in self.candidates())

    def judge(self, message: bytes | None) -> Fate:
        body, whole = self._body(message) if message is not None else (None, False)
        firing = self._fire((armed for armed in self.candidates() if self._matches(armed, body, whole)), self._stream)
        if firing is None:
            return Fate()
        firing.toward, firing.in_lane = ("upstream" if self._lane.from_client else "client"), True
        fate = firing.fate
        steps = fate.before
        for fault, step in firing.steps():
            if fault.subject == "message":
                steps = fate.after
            else:
                steps.append(step)
        if fate.rewritten and body is not None:
            fate.replacement = self._rewritten(firing.armed, body)
        self._lane.doomed = any(fault.ends for fault in firing.armed.rule.do)
        return fate

    def _body(self, message: bytes) -> tuple[bytes | None, bool]:
        """The plain message or its start, and whether it is all of it."""
        body = message[grpc.PREFIX_SIZE :]
        whole = len(message) >= grpc.PREFIX_SIZE and len(body) == frames.read_u32(message, 1)
        if message[0]:
            unzipped = grpc.unzip(body, self._lane.encoding, self._scope.limits.message_bytes)
            if unzipped is None:
                return None, False
            body, whole = unzipped[0], whole and unzipped[1]
        return body, whole

    def _matches(self, armed: ArmedRule, body: bytes | None, whole: bool) -> bool:
        if not armed.matcher.reads_messages:
            return True
        reading = armed.matcher.messages[self._stream.path]
        if body is None or not reading.matches(body):
            return False
        if reading.writes and not whole:
            effect = "a message was too large for `set`, and passed unchanged"
            self._scope.passed_limit("message_bytes", effect, self._clock(), self._link)
            return False
        return not reading.writes or self._rewritten(armed, body) is not None

    def _rewritten(self, armed: ArmedRule, body: bytes) -> bytes | None:
        reading = armed.matcher.messages[self._stream.path]
        try:
            return grpc.message(reading.kind.rewrite(body, reading.writes))
        except ValueError:
            return None
