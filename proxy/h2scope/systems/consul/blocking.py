"""Blocking queries whose client will not wait as long as it has asked Consul to."""

from h2scope.diagnosis.calls.failing import FAILING_CALLS
from h2scope.diagnosis.calls.impatience import Abandoned
from h2scope.diagnosis.cause import Cause, rival
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.state.timers import tolerance
from h2scope.state.units import format_duration

# Consul adds up to this share to every wait, so that many clients do not all wake at once.
_JITTER = 1 / 16

# fmt: off
TOO_SHORT = Cause("consul-wait-over-read-timeout", FAILING_CALLS,
    "Set the read timeout of the client, and of any proxy in front, above `wait` and a sixteenth; or lower `wait`, "
    "which is 5m if it is not given.", key="blocking", confirmed=True, rivals=[
        rival("consul-wait-over-read-timeout", "the client's read timeout is too short for its `wait`",
            "see whether it leaves the next query after the same time"),
        rival("client-left", "the client stopped just then", "read its log at this time")])
# fmt: on


class BlockingQueries(Detector):
    @explains(Abandoned)
    def explain(self, seen: Abandoned) -> Answer:
        wait = seen.call.detail.get("wait_s")
        if not wait or seen.waited > wait * (1 + _JITTER) + tolerance(wait):
            return None
        if seen.timer is None and abs(seen.waited - wait) > tolerance(wait):
            return None
        summary = (
            f"{seen.summary}, but it had asked Consul to wait {format_duration(wait)}, and Consul may take "
            f"{format_duration(wait * (1 + _JITTER))}"
        )
        if seen.timer is None:
            return [TOO_SHORT.seen(summary, seen.lines(), "possible", severity="info")]
        return [TOO_SHORT.seen(summary, seen.lines())]
