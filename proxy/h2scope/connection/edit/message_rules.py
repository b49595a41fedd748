"""The rules' say on each message of one lane."""

from collections.abc import Callable, Iterable

from h2scope.connection.edit.controls import Controls
from h2scope.connection.edit.firing import Firing
from h2scope.connection.edit.lane import Lane
from h2scope.connection.edit.message_stage import Fate
from h2scope.connection.edit.plans import Planner, can_fire
from h2scope.rules.armed import ArmedRule
from h2scope.rules.faults.base import Sieve
from h2scope.state.stream import Stream
from h2scope.wire import frames, grpc

_MOST_SIEVES = 1000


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
        # What earlier faults do to the stream's later messages. They outlast their rules.
        self._sieves: list[Sieve] = []

    def candidates(self) -> list[ArmedRule]:
        moment = "request_message" if self._lane.from_client else "response_message"
        return [] if self._lane.doomed else self._planner.candidates(self._stream, moment)

    def awaiting_request(self) -> list[ArmedRule]:
        return self._planner.awaiting_request(self._stream) if self._lane.from_client else []

    def must_read(self) -> bool:
        now = self._clock()
        if self._sieves or self.awaiting_request():
            return True
        return any(armed.matcher.reads_messages and armed.is_live(now) for armed in self.candidates())

    def must_hold(self, start: bytes) -> bool:
        now, body = self._clock(), self._body(start)[0]
        rules = [*self.candidates(), *(armed for armed in self.awaiting_request() if armed.moment == "request_message")]
        return bool(self._sieves) or any(
            can_fire(armed) and armed.is_live(now) and not self._rules_out(armed, body) for armed in rules
        )

    def judge(self, message: bytes | None, passed: bool = False) -> Fate:
        body, whole = self._body(message) if message is not None else (None, False)
        if body is not None:
            if not self._passes_sieves(body):
                return Fate(keep=0)
            for armed in self.awaiting_request():
                if armed.matcher.requests[self._stream.path].matches(body):
                    self._planner.plans[self._stream.id].requested.add(armed)
        rules = (armed for armed in self.candidates() if not (passed and can_fire(armed)))
        firing = self._fire((armed for armed in rules if self._matches(armed, body, whole)), self._stream)
        if firing is None:
            return Fate()
        firing.toward, firing.in_lane = ("upstream" if self._lane.from_client else "client"), True
        fate = firing.fate
        fate.message, steps = body or b"", fate.before
        for fault, step in firing.steps():
            if fault.subject == "message":
                steps = fate.after
            else:
                steps.append(step)
        if fate.rewritten and body is not None:
            fate.replacement = self._rewritten(firing.armed, body)
        if fate.sieve is not None:
            self._sieves = [*self._sieves[1 - _MOST_SIEVES :], fate.sieve]
        self._lane.doomed = any(fault.ends for fault in firing.armed.rule.do)
        return fate

    def _passes_sieves(self, body: bytes) -> bool:
        answers = [(sieve, sieve(body)) for sieve in self._sieves]
        self._sieves = [sieve for sieve, answer in answers if answer is not None]
        return all(answer is not False for _, answer in answers)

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

    def _rules_out(self, armed: ArmedRule, start: bytes | None) -> bool:
        """Whether the start of a message shows that its key is not the rule's."""
        if not armed.rule.match.key or start is None:
            return False
        reading = armed.matcher.messages[self._stream.path]
        key = reading.kind.only_key(start)
        return key is not None and not key.startswith(reading.prefixes)

    def _matches(self, armed: ArmedRule, body: bytes | None, whole: bool) -> bool:
        if not armed.matcher.reads_messages:
            return True
        reading = armed.matcher.messages[self._stream.path]
        if body is None or not reading.matches(body) or not all(fault.suits(body) for fault in armed.rule.do):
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
