"""Consul's subscriptions that keep starting anew."""

from collections import deque

from h2scope.diagnosis.cause import Cause, Kind, Verdict
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.state.observations import Failed
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration
from h2scope.systems.consul.causes import SUBSCRIBE
from h2scope.wire import codes

_LOOP = 3
_LOOP_WITHIN = 120.0

# fmt: off
RESUBSCRIBING = Kind("consul-resubscribing", "warning",
    "One subscription of a Consul agent failed three times in two minutes. `caused_by` names a timer or cut behind it.",
    "Each new subscription can cost the server a whole snapshot. Look at what ends the calls: with ABORTED, ACL "
    "changes or snapshot restores; otherwise a timer or limit in a hop between agent and server.")
TOLD_ONCE = Cause("consul-told-to-resubscribe", RESUBSCRIBING,
    "Nothing to do unless it repeats: servers ask this after a snapshot restore or an ACL change.", severity="info")
# fmt: on


class Subscriptions(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # When each agent's subscription to each topic and key last failed.
        self._failures: Recent[deque[float]] = Recent(desk.limits.watches)

    @explains(Failed)
    def aborted(self, call: Failed) -> Answer:
        return [] if call.method == SUBSCRIBE and call.ending.status == codes.ABORTED else None

    @sees(Failed)
    def count(self, call: Failed) -> list[Verdict]:
        link, detail = call.link, call.detail
        if call.method != SUBSCRIBE or not detail or call.ending.status == codes.UNIMPLEMENTED:
            return []
        subject = f"{detail['topic']} {detail['key']}".strip()
        key = (link.listener.name, link.client.address.rpartition(":")[0], subject)
        times = self._failures.set(key, self._failures.get(key) or deque(maxlen=_LOOP))
        # Agents behind one address lose their subscriptions together; that is one failure.
        if not times or call.opened_at >= times[-1]:
            times.append(call.at)
        asked = f"it asked from index {detail['index']}; snapshot: {detail['snapshot']}; events: {detail['events']}"
        if len(times) == _LOOP and call.at - times[0] < _LOOP_WITHIN:
            summary = f"the Consul agent keeps subscribing to {subject} anew, as each call ends with {call.ending}"
            evidence = [f"{_LOOP} in a row within {format_duration(call.at - times[0])}", asked, *call.lines()]
            cause = self.findings.explaining(link.id, call.id)
            return [RESUBSCRIBING.seen(summary, evidence, "certain", caused_by=cause and cause.id)]
        summary = f"{call.sender} told the Consul agent to subscribe to {subject} anew"
        return (
            [TOLD_ONCE.seen(summary, [asked, *call.lines()], "certain")] if call.ending.status == codes.ABORTED else []
        )
