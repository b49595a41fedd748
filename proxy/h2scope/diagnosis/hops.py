"""What a hop does wrong by itself."""

import math

from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.diagnosis.signs import ends
from h2scope.state.observations import Closed, Failed
from h2scope.state.timers import AT_ONCE
from h2scope.state.units import counted, format_duration
from h2scope.wire import codes

# The defect acts within one round trip. Later than this, the GOAWAY is only a coincidence.
_SOON = 1.0


def _follows_goaway(call: Failed, within: float = _SOON) -> bool:
    link, ending, sent = call.link, call.ending, call.link.client.goaway
    if sent is None or sent.code != codes.NO_ERROR or call.opened_at > sent.at or call.request.overran:
        return False
    if link.upstream.goaway is not None and link.upstream.goaway.at < sent.at:
        return False  # the client only answered the upstream, which was already ending the connection
    is_rule_for_it = ending.by == "proxy" and ending.rule is not None and ending.rule == link.goaway_rule
    return call.at - sent.at <= within and (ending.by == "upstream" or is_rule_for_it)


def _summary(call: Failed) -> str:
    if call.ending.by == "proxy":
        return "a client's live streams were dropped when it sent a legal GOAWAY"
    return "the next hop dropped a client's live streams when the client sent a legal GOAWAY"


def _evidence(call: Failed) -> list[str]:
    link, ending, sent = call.link, call.ending, call.link.client.goaway
    assert sent is not None
    deed = "sent its own GOAWAY and " * bool(ending.how == "cut" and link.upstream.goaway) + ending.words("deed")
    lines = [
        f"the client sent GOAWAY NO_ERROR (last stream {sent.last_stream}) with "
        f"{counted(sent.open_streams, 'stream')} open, as it may",
        f"{format_duration(call.at - sent.at)} later {ending.sender} {deed} stream {call.id}, {call.method}",
        f"that is {link.server}, or a sidecar on the way to it; {call.system or 'a gRPC server'} keeps such streams",
    ]
    return [*lines[: 3 if ending.by == "upstream" else 2], link.client_line]


# fmt: off
DROPPED_STREAMS = Kind("goaway-dropped-streams", "error",
    "The client sent a legal GOAWAY on a connection that it still uses, and the next hop dropped its live streams. "
    "See [the incident](incidents/mesh-reset.md).",
    "A client's GOAWAY only refuses streams that the server would open (RFC 9113, 6.8), and "
    "{keeps-streams|a gRPC server} "
    "goes on serving the client's. Upgrade the mesh or proxy that is next in line, or have it pass "
    "this port as plain TCP. Until then, `--rules shield-client-goaway` keeps the GOAWAY from it. {avoid-goaway}")
# This very reset is the mark of that library, which names itself in no other way.
_KNOWN_DEFECT = (f"{DROPPED_STREAMS.advice} Rust's h2 crate before 0.4.14 has this defect, and linkerd2-proxy before "
    "v2.355.0 is built on it.")
ROWS = [
    Cause("streams-forgotten-at-goaway", DROPPED_STREAMS, _KNOWN_DEFECT, confidence="certain", summary=_summary,
        evidence=_evidence,
        when=ends("rst_stream", code="STREAM_CLOSED", also=_follows_goaway)),
    # A hop that forgot a stream says so only when the client next sends on it, which can be much later.
    Cause("streams-forgotten-after-goaway", DROPPED_STREAMS, _KNOWN_DEFECT, summary=_summary, evidence=_evidence,
        when=ends("rst_stream", by="upstream", code="STREAM_CLOSED", also=lambda call: _follows_goaway(call,
        math.inf))),
    Cause("streams-ended-at-goaway", DROPPED_STREAMS, summary=_summary, evidence=_evidence,
        when=ends("rst_stream", "cut", "goaway", also=lambda call: _follows_goaway(call, AT_ONCE))),
    Cause("streams-ended-near-goaway", DROPPED_STREAMS, summary=_summary, evidence=_evidence, confidence="possible",
        when=ends("rst_stream", "cut", "goaway", also=_follows_goaway), is_fallback=True, rivals=[
            rival(DROPPED_STREAMS, "the GOAWAY made it drop them",
                "see whether `--rules shield-client-goaway` cures it"),
            rival("unexplained-reset", "something else ended them just then", "read the upstream's log at this time")]),
]
HOP_FAULT = Kind("hop-fault", "error",
    "The hop between two proxies made or changed a failure. Only [`h2scope explain`](explain.md) finds this.",
    "Read the hop's own log and settings. If calls end at one age or silence, raise its timer ({hop-timers}). "
    "Otherwise upgrade it, or have it pass this port on as plain TCP.")
# fmt: on


class DroppedConnections(Detector):
    @explains(Closed)
    def closed(self, seen: Closed) -> Answer:
        """A close whose calls were explained here needs no second finding."""
        explained = [self.findings.explaining(seen.link.id, stream) for stream in seen.cut]
        return [] if explained and all(found and found.kind == DROPPED_STREAMS.name for found in explained) else None
