"""Says so when no client came, since an empty log would pass for a healthy one."""

import math
from collections.abc import Iterator

from h2scope.diagnosis.cause import Cause, Kind, Outcome, Resolved, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.observations import Concluded, Observation, Tick

_PATIENCE = 10.0
# A run that was shorter than this was only a try-out.
_SHORTEST_RUN = 2.0

# fmt: off
_ELSEWHERE = rival("no-client", "the client dials another address",
    "look at its endpoint, and try `h2scope probe` from its machine")
_NOT_TRIED = rival("no-client-yet", "no client has tried yet", "make the failing call again")
_DIVERTED = rival("client-uses-http-proxy", "a variable such as http_proxy sends the client to an HTTP proxy",
    "run `env | grep -i _proxy` where the client runs")
NO_CLIENT = Kind("no-client", "info",
    "No client has connected to any listener, 10 s after the start or by the end of the run.",
    "Point the client at h2scope's listener. If it already is, the failure lies before the connection: in the name "
    "that it resolves, a firewall, or an HTTP proxy that it is told to use.",
    needs="a proxy", confidence="possible", count=0, lasts=math.inf, rivals=[_ELSEWHERE, _DIVERTED, _NOT_TRIED])
DIVERTED = Cause("client-uses-http-proxy", NO_CLIENT,
    "gRPC clients send their connections to the proxy in that variable. Unset it for the client, or add this address "
    "to no_proxy.", confidence="possible", count=0, rivals=[_DIVERTED, _ELSEWHERE, _NOT_TRIED])
# fmt: on


class Absence(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._since = math.inf
        self._is_said = self._has_come = False

    @sees(Tick, Concluded)
    def look(self, seen: Observation) -> Iterator[Outcome]:
        listeners, variables = self.desk.listeners.values(), self.desk.proxy_variables
        if self._has_come or not listeners:
            return
        self._since, self._has_come = min(self._since, seen.at), any(own.connections for own in listeners)
        patience = _PATIENCE if isinstance(seen, Tick) else 0 if variables else _SHORTEST_RUN
        if self._has_come:
            yield Resolved(NO_CLIENT)
        elif seen.at - self._since >= patience and not self._is_said:
            self._is_said = True
            summary = f"no client has connected to {', '.join(own.listen for own in listeners)} at all"
            if variables:
                summary += (
                    f"; {' and '.join(variables)} is set in h2scope's own environment, and may be in the client's"
                )
            yield (DIVERTED if variables else NO_CLIENT).seen(summary, ["not even a TCP connection was accepted"])
