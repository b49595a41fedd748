"""One proxied connection: a client, the upstream, and what passed between them."""

from typing import Final

from h2scope.events import CloseKind, Inspection, Sender, Side, TlsFacts
from h2scope.state.callers import caller_of
from h2scope.state.frame_ring import FrameRing
from h2scope.state.listener import Listener
from h2scope.state.observations import Place, SentGoaway
from h2scope.state.stream import Stream

DEFAULT_WINDOW: Final = 65_535
DEFAULT_FRAME_SIZE: Final = 16_384
OPENING_BYTES: Final = 64
RECENT_PINGS: Final = 8


class Peer:
    """What one side has sent and announced."""

    def __init__(self, side: Side, address: str, now: float) -> None:
        self.side = side
        self.address = address
        self.bytes = 0
        # How many of them `Usage` has been told of, or need not be.
        self.counted = 0
        # Its first bytes, decrypted if the proxy ends TLS. They can hold a secret: name them, never print them.
        self.opening = b""
        # What they were: "" (nothing yet), h2, http1, tls or opaque.
        self.speaks = ""
        self.first_byte_at = 0.0
        self.last_byte_at = now
        self.tls: TlsFacts | None = None
        # From `user-agent` on the client; `server` and `via` on the upstream.
        self.software = ""
        self.via = ""
        # Of the client's latest request.
        self.content_type = ""
        self.opening_settings: dict[int, int] | None = None
        self.settings: dict[int, int] = {}
        # The window of a new stream toward this side, and what this side may still send on the connection.
        self.initial_window = DEFAULT_WINDOW
        self.send_window = DEFAULT_WINDOW
        self.largest_frame = DEFAULT_FRAME_SIZE
        # Its SETTINGS that the other side has yet to acknowledge (None for an injected one), and what that side has.
        self.unacknowledged: list[dict[int, int] | None] = []
        # How many more came before those, and are not remembered.
        self.forgotten_settings = 0
        self.acknowledged_window = DEFAULT_WINDOW
        self.acknowledged_frame_size = DEFAULT_FRAME_SIZE
        self.pings = 0
        # When it sent its latest PINGs, leaving out gRPC's bandwidth probes.
        self.ping_times: list[float] = []
        # When its oldest unanswered PING was sent (0: none), and when one was last answered.
        self.unanswered_ping_at = 0.0
        self.ping_answered_at = 0.0
        self.resets = 0
        # The latest GOAWAY from this side, or injected in its name.
        self.goaway: SentGoaway | None = None
        # The first rule of HTTP/2 that it broke.
        self.violation = ""
        self.closed: CloseKind | None = None


class Link:
    def __init__(self, link_id: int, listener: Listener, client_address: str, now: float) -> None:
        self.id = link_id
        self.listener = listener
        self.opened_at = now
        # How many connections its listener had then, with this one.
        self.crowd = listener.open_links
        self.client = Peer("client", client_address, now)
        self.upstream = Peer("upstream", listener.upstream, now)
        # Who made its latest call. A hop in front can put the calls of many on one connection.
        self.caller = caller_of(client_address, label=listener.client_label)
        # The upstream's socket was connected. If that failed, `error` says why.
        self.connected = False
        # What the client speaks: unknown (nothing yet), h2, http1, tls, opaque, or a protocol of one of the systems.
        self.protocol = "unknown"
        # What came ahead of that, in order: proxy-v1 or proxy-v2, and a system's own bytes.
        self.prefixes: tuple[str, ...] = ()
        self.inspection: Inspection = "blind"
        # In a capture: it was open before `opened_at`, when it was first seen; and that or later bytes are missing.
        self.joined_late = False
        self.has_gaps = False
        # Since then, a response has ended as only gRPC's do.
        self.carries_grpc = False
        # In a capture: a key log may yet open its TLS, so its bytes are not yet counted as unread.
        self.may_be_opened = False
        # The calls that have not ended, oldest first.
        self.streams: dict[int, Stream] = {}
        self.calls = 0
        self.last_stream_id = 0
        # The first stream that a limit kept from being followed; 0 if none.
        self.unfollowed_from = 0
        # What its open calls keep beyond their usual size, in bytes.
        self.kept = 0
        self.answered = False
        # When HEADERS or DATA last passed, either way.
        self.last_call_at = now
        # When a success on it was last shown to diagnosis.
        self.sampled_at = -1.0
        # Diagnosis has been shown it, and may have notes on it.
        self.was_frozen = False
        # The id of the server that last answered on it, if its system tells; else 0.
        self.node = 0
        # When the client sent the DATA that grpc-go, for one, answers with a PING of its own; 0 if there is none.
        self.prompted_at = 0.0
        # Since when the client has left the upstream no window on the connection (0: it has some); and the sum.
        self.starved_at = 0.0
        self.starved = 0.0
        self.frames = FrameRing()
        # A dialect's private notes.
        self.notes: object = None
        # The last rule that fired on the connection as a whole.
        self.rule: str | None = None
        # The last one that fired on the client's GOAWAY.
        self.goaway_rule: str | None = None
        # Who ended it first, how and when; None while both directions are open.
        self.closed_by: Sender | None = None
        self.closed_how: CloseKind | None = None
        self.closed_at = 0.0
        self.silence_before_close = 0.0
        self.error: str | None = None

    def peer(self, side: str) -> Peer:
        return self.client if side == "client" else self.upstream

    def is_unrecognised(self) -> bool:
        """It was joined late, and is not known to carry calls. Diagnosis would take what it saw for an opening."""
        return self.joined_late and self.client.speaks not in ("h2", "http1")

    def keep(self, stream: Stream, size: int) -> None:
        """Count memory that an open call takes, or gives back. Its end gives back the rest."""
        stream.kept += size
        self.kept += size

    def place(self, stream: Stream | None = None) -> Place:
        if stream is None:
            return Place(self.listener.name, self.id, None, self.rule)
        rule = stream.ending.rule if stream.ending else stream.rule or self.rule
        return Place(self.listener.name, self.id, stream.id, rule)

    def silence(self, now: float) -> float:
        return now - max(self.client.last_byte_at, self.upstream.last_byte_at)


class LinkTotals:
    def __init__(self) -> None:
        self.connections = 0
        self.streams = 0
        self.client_bytes = 0
        self.upstream_bytes = 0


def sum_links(links: list[Link]) -> dict[tuple[str, str], LinkTotals]:
    """By listener and inspection. Every scrape walks every connection, so this is among the compiled code."""
    found: dict[tuple[str, str], LinkTotals] = {}
    for link in links:
        key = (link.listener.name, link.inspection)
        totals = found.get(key)
        if totals is None:
            totals = found[key] = LinkTotals()
        totals.connections += 1
        totals.streams += len(link.streams)
        totals.client_bytes += link.client.bytes
        totals.upstream_bytes += link.upstream.bytes
    return found
