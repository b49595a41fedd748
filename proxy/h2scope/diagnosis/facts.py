"""What a probe saw. `probe` fills these in and draws no conclusion; `judge` does that."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol

from h2scope.diagnosis.cause import Cause, ProbeWish, Verdict
from h2scope.events import Certificate, ProbeStep, Severity, TlsFacts
from h2scope.state.observations import Observation
from h2scope.state.units import format_duration
from h2scope.wire import codes
from h2scope.wire.message import Message

PROBE_AGENT = "h2scope-probe"

# What came back to our first bytes. `closed` is a FIN or a reset without a byte; `silent` is nothing at all in time.
Reply = Literal["h2", "http1", "tls", "opaque", "closed", "silent"]

_TOO_SOON_FOR_A_RESTART = 0.3
_NOT_SERVING = 2


@dataclass
class Handshake:
    """`reply` is `tls` if the port speaks it, even if only to refuse us."""

    reply: Reply
    tls: TlsFacts
    # The certificate passed verification. Nothing is sent over a session whose certificate did not.
    verified: bool = False
    # It refused a handshake that showed no client certificate. Known only where its own did not verify.
    demands_certificate: bool = False
    # It speaks HTTP/2 without TLS too.
    also_plaintext: bool = False


@dataclass
class Http2:
    reply: Reply
    over_tls: bool = False
    settings: dict[int, int] = field(default_factory=dict)
    # Seconds until a PING was answered; None if it was not.
    ping_s: float | None = None
    # The code and debug text of a GOAWAY that came in place of an answer.
    goaway: tuple[int, str] | None = None
    # The `server` header of an answer in HTTP/1.
    server: str = ""


class LoginKind(NamedTuple):
    variable: str
    what: str
    # It is NAME:PASSWORD, and not a token.
    is_pair: bool = False


class LoginResult(NamedTuple):
    kind: LoginKind
    # `limited`: it is valid, but lacks a permission.
    outcome: Literal["accepted", "limited", "refused", "untested"]
    detail: str

    @property
    def failed(self) -> bool:
        return self.outcome in ("limited", "refused")


def fits_a_header(token: str) -> bool:
    return bool(token) and all("!" <= char <= "~" for char in token)


class ProbeCall(NamedTuple):
    method: str
    message: bytes = b""
    # Seconds for `grpc-timeout`; 0 for none.
    timeout: float = 0.0
    metadata: tuple[tuple[str, str], ...] = ()
    # What it carries that the answer's text must not be allowed to repeat.
    secret: str = ""


@dataclass
class Rpc:
    """One unary call. `status` is gRPC's, or -1 if none came. `silent`: nothing came for all of `seconds`."""

    outcome: Literal["status", "http", "reset", "closed", "silent"]
    seconds: float
    status: int = -1
    message: str = ""
    body: bytes = b""
    http_status: int = 0
    # The HTTP/2 error code of a reset.
    code: int | None = None
    # From `server` and `via`.
    server: str = ""
    # The `grpc-timeout` that was sent; 0 for none.
    timeout: float = 0.0
    # For a silent call: whether a PING on its connection, sent after the wait, was answered.
    ping_answered: bool | None = None

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def is_unserved(self) -> bool:
        """As when a hop answers in place of a server that is gone. Envoy and Linkerd do that with a gRPC status."""
        return self.http_status in (502, 503) or self.status == codes.UNAVAILABLE

    @property
    def wants_login(self) -> bool:
        return self.status in (codes.INVALID_ARGUMENT, codes.PERMISSION_DENIED, codes.UNAUTHENTICATED)

    def __str__(self) -> str:
        took = format_duration(self.seconds)
        if self.outcome == "status":
            return codes.status_name(self.status) + (self.message and f' "{self.message}"') + f" in {took}"
        if self.outcome == "silent":
            timeout = f", past its grpc-timeout of {format_duration(self.timeout)}" if self.timeout else ""
            return f"no answer in {took}{timeout}; a PING was {'' if self.ping_answered else 'not '}answered"
        if self.outcome == "reset":
            return f"RST_STREAM {codes.error_name(self.code or 0)}"
        return (
            f"HTTP {self.http_status:03} without a gRPC status" if self.outcome == "http" else "the connection closed"
        )


@dataclass
class Page:
    """One HTTP/1 GET. Header names are in lower case, and `body` is only the start."""

    outcome: Literal["answered", "closed", "silent"]
    seconds: float
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: str = ""

    def __str__(self) -> str:
        if self.outcome == "answered":
            return f"HTTP {self.status} in {format_duration(self.seconds)}"
        return (
            "closed without an answer" if self.outcome == "closed" else f"no answer in {format_duration(self.seconds)}"
        )


@dataclass
class ProbeFacts:
    target: str
    # Unix time, to judge certificates by.
    at: float = 0.0
    # How we were told to connect. None: we were not told, and take the port as it is.
    wants_tls: bool | None = None
    expected_name: str = ""
    own_certificate: Certificate | None = None
    port: int = 0
    addresses: list[str] = field(default_factory=list)
    dns_error: str | None = None
    connect_error: str | None = None
    handshake: Handshake | None = None
    # Over TLS if the port speaks it, else in plaintext.
    http2: Http2 | None = None
    # grpc.health.v1.Health/Check: any gRPC status at all shows a gRPC server.
    grpc: Rpc | None = None
    # From gRPC's reflection; None where that is off. The methods are paths, such as `/shop.Cart/Add`. A service that
    # the server would not describe, or that came after the first 32, has none here.
    services: list[str] | None = None
    methods: list[str] = field(default_factory=list)
    # The health check again and again: when each was sent, in seconds from the probe's start, and how long it took.
    pulse: list[tuple[float, float]] = field(default_factory=list)
    # By path.
    pages: dict[str, Page] = field(default_factory=dict)
    # Whether it answered only once a PROXY header came first. None: not tried.
    needs_proxy_header: bool | None = None
    # The proxy that its headers or SETTINGS give away, and what the system that recognised the port found.
    product: str = ""
    survey: Survey | None = None
    # With `--cluster`: by id, the members that the survey lists and that have a client URL, this one included.
    members: dict[int, ProbeFacts] = field(default_factory=dict)
    # Likewise at their peer URLs, with a plain probe.
    peers: dict[int, ProbeFacts] = field(default_factory=dict)
    whole_cluster: bool = False
    # The running proxy made it.
    by_proxy: bool = False
    # None if no login was given.
    login: LoginResult | None = None
    # How long a step waited before calling the port silent.
    patience: float = 0.0
    steps: list[ProbeStep] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def connected(self) -> bool:
        return self.dns_error is None and self.connect_error is None

    @property
    def speaks_tls(self) -> bool:
        return self.handshake is not None and self.handshake.reply == "tls"

    @property
    def is_private(self) -> bool:
        return self.survey is not None and self.survey.is_private

    @property
    def speaks_grpc_or_hangs(self) -> bool:
        return self.grpc is not None and self.grpc.outcome in ("status", "silent")

    @property
    def not_serving(self) -> bool:
        """The health service says so of the server as a whole."""
        return self.grpc is not None and self.grpc.ok and Message(self.grpc.body).unsigned(1) == _NOT_SERVING

    @property
    def unavailable(self) -> bool:
        """The health call ended so. A known system has better ways to say how it is."""
        return self.grpc is not None and self.grpc.status == codes.UNAVAILABLE and self.survey is None

    def served_right_after(self, moment: float, now: float) -> bool:
        """A gRPC server answered this probe, which ended `now`, sooner after `moment` than any could restart."""
        if self.grpc is None or self.grpc.outcome != "status" or self.grpc.is_unserved or self.http2 is None:
            return False
        if self.grpc.status == codes.UNIMPLEMENTED and not self.grpc.message:
            return False  # as a proxy answers that has no route for the probe
        delay = now - self.seconds - moment
        return delay >= 0 and delay + (self.http2.ping_s or 0) + self.grpc.seconds < _TOO_SOON_FOR_A_RESTART

    @property
    def answers(self) -> bool:
        """In HTTP/2 or HTTP/1."""
        pages = (page.outcome == "answered" for page in self.pages.values())
        return (self.http2 is not None and self.http2.reply in ("h2", "http1")) or any(pages)

    @property
    def closes_on_everything(self) -> bool:
        mute = all(step is not None and step.reply == "closed" for step in (self.handshake, self.http2))
        return mute and not (self.answers or self.is_private or self.needs_proxy_header)

    @property
    def silent(self) -> bool:
        """It accepts connections, and then neither answers nor closes, whatever it is sent."""
        replies = [step.reply for step in (self.handshake, self.http2) if step is not None]
        outcomes = [page.outcome for page in self.pages.values()]
        return bool(replies) and all(reply == "silent" for reply in (*replies, *outcomes))


class Probed(Observation, frozen=True):
    """Every probe's result, whoever wished for it."""

    wish: ProbeWish
    facts: ProbeFacts

    def span(self) -> tuple[float, float]:
        return self.at - self.facts.seconds, self.at


class Asker(Protocol):
    """What a survey can send. All of it must only read."""

    facts: ProbeFacts
    deep: bool

    async def call(self, *calls: ProbeCall, wait: float) -> list[Rpc]:
        """Side by side. Only where `facts.grpc` is set."""

    async def get(
        self, path: str, wait: float | None = None, *, headers: Sequence[tuple[str, str]] = (), most: int = 0
    ) -> Page | None:
        """None where no request may be sent. `most` is for a page that is longer than usual."""

    def login(self, kind: LoginKind) -> str | None:
        """None if the user gave none, or if it must not travel over this connection."""

    async def look_at(self, path: str) -> Page | None:
        """The same, but only if the port speaks HTTP/1 at all. It is fetched once, and listed among the steps."""

    async def knock(self, data: bytes, size: int) -> bytes:
        """The start of the answer on a new connection: at least `size` bytes, if that many come."""

    async def pause(self, seconds: float) -> None: ...
    async def speaks_after(self, prefix: bytes, protocol: Literal["h2", "tls"]) -> bool: ...
    async def together(self, *steps: Callable[[Asker], Awaitable[None]]) -> None: ...


class ListedMember(NamedTuple):
    """A server that another names as a part of its cluster. One that was added but never joined has no name."""

    id: int
    name: str
    peer_urls: Sequence[str]
    client_urls: Sequence[str]
    learner: bool = False

    @property
    def label(self) -> str:
        return f"{self.name or 'unnamed'} ({self.id:x})"


class Survey:
    """One system's probe steps, and what they found. On recognising the port, it makes itself `facts.survey`."""

    # They are sent beside the first gRPC call, so that a server that hangs is waited for only once.
    first_calls: ClassVar[Sequence[ProbeCall]] = ()
    # The login that it can use, and the cause for one that is refused.
    login_kind: ClassVar[LoginKind | None] = None
    login_refused: Cause | None = None
    # The steps whose failure may be the fault of another member.
    about_others: ClassVar[Sequence[str]] = ()
    # What the port is, and how to connect to it if that is not as to any other.
    identity: str | None = None
    how_to_connect: str | None = None
    # It speaks only a protocol of the system's own.
    is_private = False
    # The cause for a gRPC client at this port, if the port is one of the system's that serve no gRPC.
    not_grpc: Cause | None = None
    # It is as it should be that this port serves no gRPC.
    needs_no_grpc = False
    members: Sequence[ListedMember] = ()

    @property
    def cluster_id(self) -> int:
        return 0

    @property
    def not_grpc_severity(self) -> Severity:
        """Nothing need be wrong with a port whose own clients speak plain HTTP."""
        return "info"

    @property
    def node(self) -> int:
        """The id of the server that answered."""
        return 0

    @property
    def works(self) -> bool:
        """It did real work for a deep probe."""
        return False

    @property
    def doubt(self) -> str:
        """After a plain probe: why a deep one is called for."""
        return ""

    def times_of_work(self) -> dict[str, float]:
        """How long a deep probe's successes took, by their kind of work (see `state.load`)."""
        return {}

    async def identify(self, ask: Asker, answers: list[Rpc]) -> None:
        """`answers` are those to `first_calls`; there are none if the port speaks no HTTP/2."""

    async def knock(self, ask: Asker) -> None:
        """For a port that has answered nothing so far."""

    def steps(self) -> Iterable[tuple[str, bool, str]]:
        """Lines of the checklist: a name, whether it passed, and what was found."""
        return ()

    def mismatch(self, server: str) -> Verdict | None:
        """For a private port: why ordinary clients get no answer there."""
        return None
