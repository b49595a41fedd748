"""Connections that one side ended because its PING went unanswered."""

import re
from dataclasses import replace

from h2scope.diagnosis.calls.goaways import CONNECTION_CUT, goaway_line
from h2scope.diagnosis.cause import Cause, Verdict, rival
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains
from h2scope.diagnosis.health import FROZEN
from h2scope.diagnosis.pinning import around
from h2scope.diagnosis.signs import Sign
from h2scope.state.observations import AboutLink, Closed, Failed, SeenPeer, StillOpen, WentAway
from h2scope.state.recent import Recent
from h2scope.state.timers import TimerSpotter
from h2scope.state.units import format_duration
from h2scope.wire import codes

_SAYS_SO = re.compile(r"(ping|keepalive).*time.?out", re.IGNORECASE)
_SAME_WAIT = "see whether the next connection ends after the same wait"
# The start of advice, which goes on with the setting.
SERVER_PAUSED, CLIENT_PAUSED = (
    f"Find what held the answer up: a {side} that is paused or blocked, a network that drops packets, or a slow link "
    "that is full of data. If such delays are normal, raise"
    for side in ("server", "client")
)

# fmt: off
CLIENT_GAVE_UP = Cause("server-missed-ping", CONNECTION_CUT,
    f"{SERVER_PAUSED} the client's keepalive timeout.", key="client-keepalive", in_client=True, follows=[FROZEN],
    rivals=[rival("server-missed-ping", "the client's keepalive timeout ran out", _SAME_WAIT),
        rival("client-left", "the client left for a reason of its own", "read the client's log at this time")])
SERVER_GAVE_UP = Cause("client-missed-ping", CONNECTION_CUT,
    f"{CLIENT_PAUSED} the upstream's keepalive timeout.", key="server-keepalive", rivals=[
        rival("client-missed-ping", "the upstream's keepalive timeout ran out", _SAME_WAIT),
        rival("restart-or-reload", "the server restarted", "look at its uptime")])
# fmt: on


def gives_up(*saying: str) -> Sign[WentAway]:
    """For a setting: if its product sends GOAWAY when a PING goes unanswered, that has one of these debug texts."""
    looks = "GOAWAY " + " or ".join(f"`{text}`" for text in saying) if saying else "the connection ends"
    return Sign(WentAway, lambda seen: not saying or seen.sent.debug in saying, looks=f"{looks} after a PING")


class Keepalives(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._timers = TimerSpotter(desk.limits.findings)
        # By connection, so that its calls join the finding.
        self._verdicts: Recent[Verdict] = Recent(256)
        # By connection and side. Only its first step toward the end counts, since the PING of a drain is no keepalive.
        self._leaving: Recent[bool] = Recent(256)

    @explains(WentAway, Failed, StillOpen, Closed)
    def explain(self, seen: AboutLink) -> Answer:
        """A peer that is paused does not answer a close either, so the connection can stay half open."""
        link = seen.link
        if known := self._verdicts.get(link.id):
            return [replace(known, count=0)] if isinstance(seen, Failed) else None
        if isinstance(seen, WentAway):
            side, calls = None if seen.sent.rule else seen.side, seen.sent.open_streams
        else:
            calls = len(seen.cut) if isinstance(seen, Closed) else link.open_calls
            calls = seen.ending.how == "cut" if isinstance(seen, Failed) else calls
            side = link.closed_by if calls and link.closed_by != "proxy" else None
        if side is None:
            return None
        verdict = self._weigh(seen, link.client if side == "client" else link.upstream, calls)
        self._leaving.set((link.id, side), True)
        return [self._verdicts.set(link.id, verdict)] if verdict else None

    def _weigh(self, seen: AboutLink, asker: SeenPeer, calls: int) -> Verdict | None:
        link, sent, asked_at = seen.link, asker.goaway, asker.unanswered_ping_at
        if not asked_at:
            return None
        other = link.upstream if asker.side == "client" else link.client
        waited = (seen.at if isinstance(seen, WentAway) else link.closed_at) - asked_at
        is_sure = isinstance(seen, WentAway) and bool(_SAYS_SO.search(seen.sent.debug))
        evidence = [*([goaway_line(link, sent)] if sent else []), *seen.lines()]
        kept_sending = other.last_byte_at > asked_at + waited / 2
        if not is_sure:
            has_other_reason = self._leaving.get((link.id, asker.side)) or (sent and sent.code != codes.NO_ERROR)
            if not calls or has_other_reason or kept_sending:
                return None
            timer = self._timers.add((link.listener.name, asker.side), {"ping-answer": waited}, seen.at)
            if timer is None:
                return None
            if is_sure := timer.is_confirmed:
                evidence.insert(0, f"the same wait on {timer.occasions} separate occasions, which marks a timer")
        summary = (
            f"{link.name_of(asker.side)} ended the connection when {link.name_of(other.side)} had not answered its "
            f"PING for {format_duration(round(waited, 1))}"
        )
        quiet = format_duration(seen.at - other.last_byte_at)
        if kept_sending:
            summary += ": data kept arriving, so the answer was probably queued behind it"
        evidence.insert(0, f"the {other.side} had last sent something {quiet} before")
        cause = CLIENT_GAVE_UP if asker.side == "client" else SERVER_GAVE_UP
        verdict = cause.seen(summary, evidence, "likely" if is_sure else "possible", severity=None if calls else "info")
        return self.desk.pin(verdict, link, seen, around({"ping-answer": waited}))
