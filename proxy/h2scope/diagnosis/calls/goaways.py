"""What a GOAWAY with an error code was about."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from h2scope.diagnosis.calls.sizes import LARGE_HEADERS, METADATA_TOO_LARGE
from h2scope.diagnosis.calls.violations import ACCUSING_CODES
from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.signs import Sign, pattern_of
from h2scope.events import Sender
from h2scope.state.observations import SeenLink, SentGoaway
from h2scope.state.units import counted, format_duration
from h2scope.wire import codes

_RESET_WORDS = re.compile(r"reset|rst_?stream|\brst\b", re.IGNORECASE)
_MANY_RESETS = 100


@dataclass(frozen=True)
class Dismissal:
    """A GOAWAY with an error code, on a connection that had been working."""

    link: SeenLink
    by: Sender
    sent: SentGoaway
    # Those of the side that got it.
    ping_times: Sequence[float]
    largest_head: int

    @property
    def sender(self) -> str:
        return self.link.name_of(self.by)

    @property
    def pace(self) -> str:
        gaps = sorted(later - earlier for earlier, later in pairwise(self.ping_times))
        return f" every {format_duration(round(gaps[len(gaps) // 2], 2))}" if gaps else ""

    @property
    def readings(self) -> dict[str, float]:
        return {"request-headers": self.largest_head}

    @property
    def aside(self) -> str:
        return self.pace and f": the client sends them{self.pace}"

    @property
    def matters(self) -> bool:
        return bool(self.sent.open_streams or self.sent.rule or self.link.has_gaps)

    def lines(self) -> list[str]:
        return [goaway_line(self.link, self.sent), self.link.client_line]


def goaway_line(link: SeenLink, sent: SentGoaway) -> str:
    age = format_duration(sent.at - link.opened_at)
    count = f"{sent.open_streams} that the capture saw, and perhaps silent ones" if link.has_gaps else sent.open_streams
    return f"{sent}, last stream {sent.last_stream}, {age} into the connection; open streams: {count}"


def dismisses(code: str, *saying: str) -> Sign[Dismissal]:
    """The upstream sent GOAWAY with this error code, and with one of these in its debug text."""
    number, words = codes.ERROR_NAMES.index(code), pattern_of(saying)
    looks = f"GOAWAY {code} " + " or ".join(f"`{text}`" for text in saying)
    return Sign(
        Dismissal,
        lambda seen: seen.by == "upstream" and seen.sent.code == number and words.search(seen.sent.debug),
        saying,
        looks=looks.strip(),
    )


def _over_pings(seen: Dismissal) -> bool:
    return "too_many_pings" in seen.sent.debug.lower().replace(" ", "_")


def _ping_evidence(seen: Dismissal) -> list[str]:
    pings = f"the latest {counted(len(seen.ping_times), 'keepalive PING')} came{seen.pace or ' before it'}"
    return [*seen.lines(), *[pings] * bool(seen.ping_times)]


def _over_resets(seen: Dismissal) -> object:
    many = seen.link.client.resets + seen.link.upstream.resets >= _MANY_RESETS
    return seen.sent.code == codes.ENHANCE_YOUR_CALM and (many or _RESET_WORDS.search(seen.sent.debug))


def _reset_evidence(seen: Dismissal) -> list[str]:
    client, upstream = seen.link.client, seen.link.upstream
    return [*seen.lines(), f"the client sent {client.resets} RST_STREAM and the upstream {upstream.resets}"]


def _is_other(seen: Dismissal) -> bool:
    """A client that sends one is leaving, for reasons of its own."""
    return seen.by != "client" and seen.sent.code not in ACCUSING_CODES


# fmt: off
TOO_MANY_PINGS = Kind("too-many-pings", "error",
    "The server ended the connection with GOAWAY `too_many_pings`. The finding gives the client's interval.",
    "Raise the client's keepalive time ({keepalive-time}), or lower the server's floor ({ping-floor}). gRPC's default "
    "floor is 5 minutes.",
    when=Sign(Dismissal, lambda seen: _over_pings(seen) and seen.matters), evidence=_ping_evidence,
    confidence="certain", measures=["pings"],
    summary="{sender} ended the connection with {sent}, for keepalive PINGs that come too often{aside}")
CONNECTION_CUT = Kind("connection-cut", "warning",
    "A connection ended under open calls. It is `info` while it may be a restart or a reload. It is a `warning` the "
    "fourth time with no restart seen, when it repeats at one silence or age, or if the upstream still answers a "
    "probe.",
    "If the server did not restart or crash just then, look for a load balancer, sidecar or firewall that ends "
    "connections. Clients must resume their streams either way.", rivals=[
        rival("restart-or-reload", "the server restarted or crashed", "look at its uptime"),
        rival("connection-cut", "a balancer, sidecar or firewall ended the connection", "read its log at this time"),
        rival("connection-dropped-by-server", "the server dropped only this connection", "read its log at this time")])
ROWS = [
    Cause("pings-without-calls", TOO_MANY_PINGS,
        "Turn off PINGs without calls in the client ({idle-pings}). {never-idle-pings}",
        when=Sign(Dismissal, _over_pings), evidence=_ping_evidence, confidence="certain", key="idle",
        summary="the client sends keepalive PINGs{pace} with no call open, which {sender} does not allow"),
    Cause("metadata-over-proxy-buffer", METADATA_TOO_LARGE,
        "Shrink the metadata (often a token), or raise the proxy's buffer ({header-buffer}).",
        when=Sign(Dismissal, lambda seen: seen.by == "upstream" and seen.largest_head >= LARGE_HEADERS),
        summary="{sender} ended the whole connection on getting {largest_head:size} of request headers",
        measures=["request-headers"]),
    Cause("too-many-resets", CONNECTION_CUT,
        "A flood guard was tripped, perhaps by honest cancels. Cancel less often, or raise the limit ({reset-budget}).",
        when=Sign(Dismissal, _over_resets), evidence=_reset_evidence, key="resets", measures=["resets"],
        summary="{sender} ended the connection because it carried too many stream resets"),
]
SHED = Cause("goaway-calm", CONNECTION_CUT,
    "The sender is shedding load or enforcing a limit; its log says which. {memory-cap}",
    when=Sign(Dismissal, lambda seen: _is_other(seen) and seen.sent.code == codes.ENHANCE_YOUR_CALM),
    summary="{sender} ended the connection with {sent}", confidence="certain", key="{sent.code}")
DISMISSED = Cause("goaway-error", CONNECTION_CUT, "Read the sender's log at this time. {goaway-as-reset}",
    when=Sign(Dismissal, _is_other), summary=SHED.summary, confidence="certain", key=SHED.key)
