"""Connections that show h2scope nothing: encrypted, foreign, or silent."""

import math

from h2scope.diagnosis.cause import Cause, Verdict
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.reaching import NOT_INSPECTED, SILENT_CLIENT, UNKNOWN_PROTOCOL
from h2scope.diagnosis.signs import Sign
from h2scope.state.observations import AboutLink, Closed, LostSight, StillOpen
from h2scope.state.units import format_duration

_LONG_SILENCE = 3.0
_SAID_EVERY = 10.0

# fmt: off
LOST_TRACK = Cause("lost-track", NOT_INSPECTED,
    "New connections are inspected again. If a limit was passed, raise it under `limits`.",
    when=Sign(LostSight, lambda seen: seen.link.upstream.speaks in ("", seen.link.client.speaks)),
    summary="h2scope lost track of a connection, and passes its bytes on without seeing its calls",
    evidence=["the {sender}'s side: {reason}"], confidence="certain", key="lost")
# fmt: on


class Visibility(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._unread: set[tuple[str, str]] = set()
        self._silent_at: dict[tuple[str, bool], float] = {}

    @sees(StillOpen, Closed)
    def unread(self, seen: AboutLink) -> list[Verdict]:
        """So that a quiet log is not taken for healthy traffic. Said once for each listener and reason."""
        link, tls = seen.link, seen.link.client.tls
        if link.inspection == "full" or not link.upstream.bytes or link.client.speaks not in ("tls", "opaque"):
            return []
        is_tls, said = link.client.speaks == "tls", (link.listener.name, link.system or link.client.speaks)
        if said in self._unread or (is_tls and not (tls and tls.negotiated)):
            return []
        if is_tls and tls and (tls.decrypted or tls.key_error):
            return []  # a key log was tried on it, and any failure of that has been told
        self._unread.add(said)
        summary = f"{'TLS' if is_tls else link.spoken} passes through unread, so h2scope sees no calls, resets or "
        evidence = seen.lines()
        if is_tls and tls and tls.version:
            evidence.append(f"{tls.version}; ALPN offered: {', '.join(tls.alpn_offered) or 'none'}")
        cause = self.desk.rows.closest(NOT_INSPECTED, seen)[0] if is_tls or link.system else UNKNOWN_PROTOCOL
        return [cause.seen(f"{summary}GOAWAYs on those connections", evidence, "certain", key=said[1], lasts=math.inf)]

    @sees(StillOpen, Closed)
    def silent(self, seen: AboutLink) -> list[Verdict]:
        link, client = seen.link, seen.link.client
        now = link.closed_at if link.closed_by else seen.at
        silence = (client.first_byte_at if client.bytes else now) - link.opened_at
        if silence < _LONG_SILENCE or not link.connected or client.tls is not None:
            return []
        # A gRPC client speaks at once, so something held this one up. An HTTP/1 client may just have dialled ahead.
        held_up = client.speaks == "h2" and now - client.first_byte_at < _SAID_EVERY
        said = (link.listener.name, held_up)
        if (client.bytes and not held_up) or now - self._silent_at.get(said, -math.inf) < _SAID_EVERY:
            return []
        self._silent_at[said] = now
        evidence = [link.client_line, f"the upstream {'spoke first' if link.upstream.bytes else 'sent nothing either'}"]
        if held_up:
            summary = f"the client's first bytes came {format_duration(silence)} after it connected"
            return [SILENT_CLIENT.seen(summary, evidence, key="late", severity="warning")]
        summary = f"a client connected and has sent nothing for {format_duration(silence)}"
        return [SILENT_CLIENT.seen(summary, evidence, "certain", count=0, lasts=3 * _SAID_EVERY)]
