"""Tells a server that takes no more connections from one that is dead: the old connections still work."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from h2scope.diagnosis.cause import Cause, Kind, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.events import Confidence
from h2scope.state.observations import AboutLink, Closed, SeenLink, StillOpen, Succeeded
from h2scope.state.units import counted

# With this many open, a limit is the first thing to suspect; with fewer than `_FEW` it is hardly the only one.
_MANY = 50
_FEW = 8
# An answer this soon after a connection was turned away may have been on its way before.
_IN_FLIGHT = 0.05
_SAME_BURST = 2.0
# A server may need this long to answer a waiting connection once an old one has made room.
_TO_TAKE_THE_NEXT = 1.0

# fmt: off
CONNECTION_LIMIT = Kind("connection-limit", "error",
    "New connections are closed or never answered, while the old ones stay open. It is `likely` when the old ones go "
    "on getting answers.",
    "Have clients share a few connections and close the rest, or raise the limit ({connection-limit}). All of "
    "h2scope's clients have its address, which counts for a limit by address.", lasts=60.0, count=0, rivals=[
        rival("connection-limit", "it is at its limit on connections or file descriptors",
            "close some connections, and dial again"),
        rival("upstream-frozen", "it is stopped or shutting down", "make a call on one of the old connections")])
NO_DESCRIPTORS = Cause("upstream-out-of-descriptors", CONNECTION_LIMIT,
    "A server leaves connections unanswered like this when it is out of file descriptors, or at its own cap on "
    "connections. Have the client reuse one channel and close what it opens; then raise the server's limit on open "
    "files (ulimit -n, LimitNOFILE) if it needs that many.", rivals=CONNECTION_LIMIT.rivals)
# fmt: on


class _Served(NamedTuple):
    client: str
    opened_at: float
    answered_at: float
    heard_at: float
    is_idle: bool
    protocol: str


class Crowds(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # By listener and id, the open connections on which the upstream has spoken.
        self._served: dict[str, dict[int, _Served]] = defaultdict(dict)
        # By listener: the latest of those to close, and when it did.
        self._just_left: dict[str, tuple[float, _Served]] = {}
        self._newest_served_at: dict[str, float] = defaultdict(float)
        self._turned_away_at: dict[str, float] = {}
        self._closing_since: dict[str, float] = defaultdict(float)
        self._weighed: dict[str, tuple[float, Verdict | None]] = {}

    @sees(StillOpen, Succeeded, Closed)
    def count(self, seen: AboutLink) -> Iterator[Resolved]:
        link, listener = seen.link, seen.link.listener.name
        if isinstance(seen, Closed):
            if left := self._served[listener].pop(link.id, None):
                self._just_left[listener] = (seen.at, left)
        elif link.upstream.bytes:
            client = link.client.address.rpartition(":")[0] + (link.client.software and f" ({link.client.software})")
            is_idle = not (link.open_calls or link.has_gaps) and link.client.speaks != "tls"
            self._served[listener][link.id] = _Served(
                client, link.opened_at, link.upstream.first_byte_at, link.upstream.last_byte_at, is_idle, link.protocol
            )
        if link.served or (link.client.speaks == "tls" and link.upstream.bytes):
            self._newest_served_at[listener] = max(self._newest_served_at[listener], link.opened_at)
            if link.opened_at >= self._turned_away_at.get(listener, float("inf")):
                del self._turned_away_at[listener]
                yield Resolved(CONNECTION_LIMIT, listener, "")

    def limit(self, listener: str, since: float, is_closed: bool, link: SeenLink | None = None) -> Verdict | None:
        """For a connection that was opened at `since` and was closed, or has had no answer. Weighed once a moment."""
        if link is not None and is_closed and link.protocol != "tls":
            since = self._first_close(listener, link)
        at, verdict = self._weighed.get(listener, (-1.0, None))
        if not 0 <= self.desk.now - at < 0.5:
            verdict = self._weigh(listener, since, is_closed, link)
            self._weighed[listener] = (self.desk.now, verdict)
        if verdict is not None:
            self._turned_away_at[listener] = self.desk.now
        return verdict

    def _first_close(self, listener: str, link: SeenLink) -> float:
        """A close is judged at once, so what the old connections have done counts from the first of a series."""
        if not any(one.protocol == link.protocol for one in self._served[listener].values()):
            return link.opened_at
        if self._closing_since[listener] <= self._newest_served_at[listener]:
            self._closing_since[listener] = link.opened_at
        return self._closing_since[listener]

    def _weigh(self, listener: str, since: float, is_closed: bool, link: SeenLink | None) -> Verdict | None:
        known, everyone = self.desk.listeners[listener], list(self._served[listener].values())
        if not (everyone or is_closed) and listener in self._just_left:
            left_at, last = self._just_left[listener]
            if self.desk.now - left_at < _TO_TAKE_THE_NEXT:
                everyone = [last]
        # Those that waited as well were no older: a server that has just started is working through them.
        served = [one for one in everyone if one.answered_at < since + _SAME_BURST]
        heard_at = max((one.heard_at for one in served), default=0.0)
        old_ones_work = bool(served) and max(heard_at, known.successes.latest) > since + _IN_FLIGHT
        held = len(served) if link is None or not is_closed else link.crowd - 1
        if self._newest_served_at[listener] > since or not (old_ones_work or held >= _MANY):
            return None
        deed = "closes new connections without a byte" if is_closed else "answers no new connection"
        fate = f"{'goes' if held == 1 else 'go'} on working" if old_ones_work else "stay open"
        summary = f"the upstream {known.upstream} {deed}, while {counted(held, 'older one')} {fate}"
        evidence = ["it has answered on an older connection since"] * old_ones_work
        for client, idle in Counter(one.client for one in served if one.is_idle).most_common(1):
            if idle >= _FEW:
                summary += f"; the client {client} holds {idle} idle connections"
        evidence.append(f"{known.open_links} connections are open through this listener")
        confidence: Confidence = "likely" if old_ones_work and held >= _FEW else "possible"
        verdict = (CONNECTION_LIMIT if is_closed else NO_DESCRIPTORS).seen(summary, evidence, confidence)
        # An unanswered connection names no product, but the older ones may have.
        lineup = self.findings.lineup
        if link is not None and (is_closed or lineup.upstream(listener) != lineup.upstream(listener, with_hop=False)):
            verdict = self.desk.pin(verdict, link, link, {"connections": (held - 1, held + 1)})
        return replace(verdict, listener=listener)
