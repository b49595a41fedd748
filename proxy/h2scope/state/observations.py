"""What diagnosis is shown: copies of the live state, frozen at the moment that they describe.

Detectors run later than the traffic. Since they see nothing but these, in the order in which they were made, their
findings do not depend on how much later, nor on what else came in the same read. The fields that are copied are
described where they are written: in `link`, `listener` and `stream`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, Self

import msgspec

from h2scope.events import Certificate, CloseKind, Inspection, Sender, Side, TlsFacts
from h2scope.state.callers import Caller
from h2scope.state.endings import Ending, is_at_deadline
from h2scope.state.ledger import Counts
from h2scope.state.load import Activity, Doing, Timing
from h2scope.state.units import format_duration, format_size
from h2scope.wire import codes
from h2scope.wire.flaws import Flaw

# When a call or a connection opened, if that was before a capture saw it.
LONG_AGO = -math.inf
# How the error of a connection ends, if its upstream was the proxy itself.
LEADS_BACK = "leads back to this listener"


def seconds_since(then: float, now: float) -> float:
    """NaN since `LONG_AGO`. No comparison with it holds, so an unknown time supports no cause."""
    return math.nan if then == LONG_AGO else now - then


class Seen(msgspec.Struct, frozen=True, gc=False):
    @classmethod
    def of(cls, live: object, **given: object) -> Self:
        """Its last fields are `given`. The others are copied by name from `live`, which never changes them in place."""
        return cls(*_copier(cls.__struct_fields__, len(given))(live), **given)


@cache
def _copier(fields: tuple[str, ...], given: int) -> Callable[[object], Any]:
    return attrgetter(*fields[: len(fields) - given])


class SentGoaway(Seen, frozen=True):
    at: float
    code: int
    last_stream: int
    debug: str
    open_streams: int
    rule: str | None

    def __str__(self) -> str:
        return f"GOAWAY {codes.error_name(self.code)}" + (self.debug and f' "{self.debug}"')


class Successes(Seen, frozen=True):
    """When a call last ended well on one listener: of each route, of any, and of one that proves the server healthy."""

    by_route: Mapping[str, float]
    latest: float
    proof: float


class SeenListener(Seen, frozen=True):
    name: str
    listen: str
    upstream: str
    sidecar: str
    ends_tls: bool
    upstream_tls: bool
    has_client_cert: bool
    server_name: str | None
    connections: int
    open_links: int
    last_connected_at: float
    node: int
    system: str
    certificates: Mapping[str, Certificate]
    successes: Successes


class SeenPeer(Seen, frozen=True):
    side: Side
    address: str
    opening: bytes
    bytes: int
    speaks: str
    first_byte_at: float
    last_byte_at: float
    software: str
    via: str
    content_type: str
    settings: Mapping[int, int]
    initial_window: int
    send_window: int
    ping_times: Sequence[float]
    unanswered_ping_at: float
    ping_answered_at: float
    resets: int
    goaway: SentGoaway | None
    violation: str
    closed: CloseKind | None
    tls: TlsFacts | None

    @property
    def header_limit(self) -> int:
        return self.settings.get(codes.MAX_HEADER_LIST_SIZE, 0)


class Makers(NamedTuple):
    """The products at the ends of a connection, as far as their headers and opening SETTINGS give them away."""

    # The upstream is a proxy, or else a server built on a library.
    hop: str = ""
    server: str = ""
    # If it is neither: the products whose SETTINGS look like its own.
    suspects: tuple[str, ...] = ()
    client: str = ""
    # The product that the hop may just as well be.
    double: str = ""


class SeenLink(Seen, frozen=True):
    id: int
    caller: Caller
    opened_at: float
    crowd: int
    node: int
    connected: bool
    protocol: str
    prefixes: tuple[str, ...]
    inspection: Inspection
    has_gaps: bool
    calls: int
    last_stream_id: int
    rule: str | None
    goaway_rule: str | None
    closed_by: Sender | None
    closed_how: CloseKind | None
    closed_at: float
    silence_before_close: float
    error: str | None
    listener: SeenListener
    client: SeenPeer
    upstream: SeenPeer
    open_calls: int
    # The upstream has answered a call, or has acknowledged the client's SETTINGS.
    served: bool
    # The protocol in words; the system whose private one it is; and whether a client ends its request with FIN.
    spoken: str
    system: str
    half_closes: bool
    makers: Makers

    @property
    def joined_late(self) -> bool:
        return self.opened_at == LONG_AGO

    @property
    def product(self) -> str:
        return self.makers.hop

    def name_of(self, sender: str) -> str:
        """Never `the server`: the upstream may be a sidecar or a balancer."""
        if sender != "upstream":
            return "the client" if sender == "client" else "h2scope"
        named = self.product.lower() in f"{self.upstream.software} {self.upstream.via}".lower()
        either = " or ".join(filter(None, (self.product, self.makers.double)))
        product = either and f" ({either}{'' if named else ', by its SETTINGS'})"
        if self.listener.sidecar:
            return f"the sidecar {self.listener.sidecar}{product}"
        return f"the upstream {self.listener.upstream}{product}"

    @property
    def is_decrypted(self) -> bool:
        """A key log opened it, so the peers' bytes are those inside TLS."""
        return self.client.tls is not None and self.client.tls.decrypted and self.client.speaks != "tls"

    @property
    def upstream_left_first(self) -> bool:
        """Its GOAWAY or its close was its own choice. Many servers answer a client's goodbye with one."""
        left_at = self._left_at(self.upstream)
        return left_at < math.inf and left_at <= self._left_at(self.client)

    def _left_at(self, peer: SeenPeer) -> float:
        closed_at = self.closed_at if self.closed_by == peer.side else math.inf
        return min(closed_at, peer.goaway.at) if peer.goaway else closed_at

    @property
    def server(self) -> str:
        return self.name_of("upstream")

    @property
    def client_line(self) -> str:
        software = f" ({self.client.software})" if self.client.software else ""
        return f"connection {self.id}, from {self.client.address}{software}"


class SeenHalf(Seen, frozen=True):
    ended: bool
    overran: bool
    last_at: float
    bytes: int
    messages: int
    header_bytes: int
    encoding: str
    flag: int
    credit: int
    message_size: int
    message_left: int


class Place(NamedTuple):
    """What an observation is about, and the rule of ours that had touched it."""

    listener: str | None = None
    conn: int | None = None
    stream: int | None = None
    rule: str | None = None


class Observation(Seen, frozen=True, kw_only=True):
    at: float
    place: Place = Place()

    def lines(self) -> list[str]:
        """What it adds to the evidence of any finding."""
        return []

    def span(self) -> tuple[float, float] | None:
        """The time on which a verdict about it would rest. None if a stall of ours cannot have brought it about."""
        return None

    def harm(self) -> str:
        """What a client lost, if anything."""
        return ""


class Stalled(Observation, frozen=True):
    """h2scope itself did not run from `since` until now. It comes ahead of all that was read afterwards."""

    since: float
    open_links: int
    # Less than all of that time, if it was starved: it then ran in between.
    seconds: float


class Tick(Observation, frozen=True):
    """About once a second, after a round of what is open."""

    listeners: Sequence[SeenListener]


class Concluded(Observation, frozen=True):
    """Nothing more will be seen, so whatever was held back for more evidence is due."""

    listeners: Sequence[SeenListener] = ()


class Loaded(Observation, frozen=True):
    """Ahead of a `Tick`: the calls that ended since the one before. Nothing changes its parts any more."""

    timings: Sequence[Timing]
    # By listener: the heaviest things that clients did, and the sum of all.
    doings: Mapping[tuple[str, Activity], Doing]
    sums: Mapping[str, Counts]
    # The latest times in which h2scope itself kept traffic waiting.
    pauses: Sequence[tuple[float, float]]

    def span(self) -> tuple[float, float] | None:
        opened = [call.opened_at for timing in self.timings for call in timing.long]
        return (min(opened), self.at) if opened else None


class RuleFired(Observation, frozen=True):
    rule: str
    on_a_clock: bool


class AddressTried(Observation, frozen=True):
    """One of several addresses of the upstream's name. `error` is empty if it works, and `other` did work."""

    name: str
    address: str
    error: str
    other: str


class AboutLink(Observation, frozen=True, kw_only=True):
    link: SeenLink

    def lines(self) -> list[str]:
        return [self.link.client_line]

    def span(self) -> tuple[float, float] | None:
        return self.at, self.at


class StillOpen(AboutLink, frozen=True):
    """Each open connection: once a second, or every few when there are thousands."""

    # The method of its newest open call, and when that opened.
    newest: tuple[str, float] | None


class Closed(AboutLink, frozen=True):
    """It comes after the endings of the calls that were cut, the first hundred of which it lists."""

    cut: Sequence[int]


class LostSight(AboutLink, frozen=True):
    sender: Sender
    reason: str

    def span(self) -> None:
        return None


class WentAway(AboutLink, frozen=True):
    """`side` sent GOAWAY, or a fault did in its name."""

    side: Side
    sent: SentGoaway
    routine: bool
    # Of the client's latest request; and the size of the largest one that had just gone unanswered.
    flaws: Sequence[Flaw]
    largest_head: int


class AboutCall(AboutLink, frozen=True):
    id: int
    method: str
    grpc: bool
    long_lived: bool
    opened_at: float
    timeout: float
    number: int
    siblings: int
    crowd: int
    authority: str
    header_names: Sequence[bytes]
    content_type: str
    accepts: str
    prefix: str
    # What the server said, as opposed to the ending's message, which may be ours.
    message: str
    route: str
    system: str
    gives_up_after: float
    is_served: bool
    detail: Mapping[str, Any]
    request: SeenHalf
    response: SeenHalf
    # What is wrong with the request's headers, if the call ended soon enough for them to be at hand.
    flaws: Sequence[Flaw]
    # In a capture: what of it is only inferred, or was not seen.
    caveats: Sequence[str]
    # The same as `opened_at`, unless that was `LONG_AGO`.
    known_since: float

    def span(self) -> tuple[float, float]:
        return self.opened_at, self.at

    @property
    def joined_late(self) -> bool:
        return self.opened_at == LONG_AGO

    @property
    def age(self) -> float:
        return seconds_since(self.opened_at, self.at)

    @property
    def request_silence(self) -> float:
        return seconds_since(self.request.last_at, self.at)

    @property
    def response_silence(self) -> float:
        return seconds_since(self.response.last_at, self.at)

    @property
    def idle(self) -> float:
        return seconds_since(max(self.request.last_at, self.response.last_at), self.at)


class Waiting(AboutCall, frozen=True):
    """In a round: a call that should have been short and is over a second old, or one that has no window left."""

    # The method of a long-lived call on the same connection.
    beside: str


class Forsaken(AboutCall, frozen=True):
    """An HTTP/1 call whose client has just closed the connection. The server may yet answer it."""


class Succeeded(AboutCall, frozen=True):
    """One of a bounded sample of the calls that ended well."""


class Ended(AboutCall, frozen=True):
    """A call that did not end well. Unless that is routine, it is a `Failed`."""

    ending: Ending

    @property
    def at_deadline(self) -> bool:
        return is_at_deadline(self.timeout, self.age)

    def harm(self) -> str:
        """A deadline that passed before the request was read leaves only a cancel, which passes for routine."""
        gave_up = self.ending.by == "client" and self.timeout
        return self.lines()[0] if gave_up or not self.ending.routine else ""

    @property
    def sender(self) -> str:
        return self.link.name_of(self.ending.by)

    def lines(self) -> list[str]:
        said, upstream = f' "{self.message}"' if self.message else "", self.link.upstream
        request = f"{format_size(self.request.bytes)} ({'complete' if self.request.ended else 'still open'})"
        response = f"{format_size(self.response.bytes)}, last {format_duration(self.response_silence)} before"
        response = response if self.response.bytes else "only headers" if self.ending.answered else "nothing"
        announced = ", ".join(filter(None, (upstream.software, upstream.via)))
        sent = f"the client had sent {request}, last {format_duration(self.request_silence)} before"
        sent += f"; the upstream {response}"
        if self.joined_late:
            sent = f"its last message passed {format_duration(self.idle)} before"
        return [
            f"{self.method} (stream {self.id}) ended after {format_duration(self.age)} with {self.ending}{said}",
            sent,
            *self.caveats,
            *([f"its key is under {self.prefix}"] if self.prefix else []),
            self.link.client_line,
            *([f"the upstream calls itself {announced}"] if announced else []),
        ]


class Failed(Ended, frozen=True):
    """Also a plain HTTP call whose ordinary 4xx has a text that a row may know."""
