"""Plain HTTP clients that give up on a timer. They send no deadline, and their leaving passes for routine."""

from typing import NamedTuple

from h2scope.diagnosis.calls.failing import FAILING_CALLS
from h2scope.diagnosis.cause import Cause, Outcome, ProbeWish, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.observations import AboutCall, Ended, Forsaken
from h2scope.state.timers import SHORTEST_TIMER, Timer, TimerSpotter
from h2scope.state.units import format_duration

# fmt: off
GAVE_UP = Cause("client-read-timeout", FAILING_CALLS,
    "Find out what was slow: the request reached the upstream, and no answer came before the client left. `h2scope "
    "probe` checks the server. If the work takes that long, raise the client's read timeout.", key="client-timeout",
    confidence="possible", rivals=[
        rival("client-read-timeout", "the work takes longer than the client waits", "make one call with curl"),
        rival("timer-in-front", "a proxy in front of h2scope has this timer", "look for that value in its settings"),
        rival("upstream-hung", "the server does no work at all", "`h2scope probe` on the upstream tells")])
# fmt: on


class Abandoned(NamedTuple):
    """A question for the systems: the client left this call unanswered after `waited`. Is that a known mistake?"""

    call: AboutCall
    waited: float
    timer: Timer | None

    @property
    def summary(self) -> str:
        return f"the client gave up on {self.call.method} after {format_duration(round(self.waited, 1))}"

    def lines(self) -> list[str]:
        again = [f"the same on {self.timer.occasions} separate occasions, which marks a timer"] if self.timer else []
        return [*again, self.call.link.client_line]


class Impatience(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._timers = TimerSpotter(desk.limits.findings)

    @sees(Ended, Forsaken)
    def left(self, call: AboutCall) -> list[Outcome]:
        link, waited = call.link, call.age
        if isinstance(call, Ended) and (call.ending.by != "client" or link.client.speaks == "http1"):
            return []
        if call.grpc or waited < SHORTEST_TIMER or call.response.header_bytes or not call.request.ended:
            return []
        timer = self._timers.add((link.listener.name, call.route), {"age": waited}, call.at)
        seen = Abandoned(call, waited, timer if timer and timer.is_confirmed else None)
        if known := self.desk.verdicts(seen):
            return [*known]
        if seen.timer is None or call.long_lived:
            return []
        wishes = [ProbeWish(link.listener.name, "clients give up on their calls", deep=True)] * (not call.place.rule)
        return [GAVE_UP.seen(f"{seen.summary} without an answer, as it does each time", seen.lines()), *wishes]
