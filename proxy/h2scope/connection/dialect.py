"""What a system can tell the core of its bytes. Every answer is optional."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Route, Stream
from h2scope.wire.first_bytes import OPAQUE, Opening, Speech
from h2scope.wire.shapes import Shapes


class HttpAnswer(NamedTuple):
    """A complete plain HTTP response. `body` is only its start, and only that of an error or a health check."""

    status: int
    headers: Mapping[bytes, bytes]
    body: bytes


class Glimpse(NamedTuple):
    """A message, or its start."""

    message: bytes
    is_whole: bool


class Glimpses(NamedTuple):
    """Of a call whose method is unknown: a request, a response, or the one with its answer."""

    request: Glimpse | None
    response: Glimpse | None
    # One side has sent more than one message; or else, the call was seen from its start.
    is_stream: bool
    is_first: bool
    # What `Dialect.progress` gave when the request was sent.
    progress: int


class Guess(NamedTuple):
    """All methods that fit, with "" for any that has no name here. A `hint` is believed once it keeps coming."""

    suspects: frozenset[str]
    hint: str = ""


class Dialect:
    """One instance serves a whole proxy or capture. It tells diagnosis what it learns through `scope.observe`."""

    name: ClassVar[str]
    # The messages whose fields rules can read and set.
    shapes: ClassVar[Shapes] = {}
    # Every method of its gRPC packages, so that a misspelt one in a rule can be pointed out.
    methods: ClassVar[tuple[str, ...]] = ()
    # The protocols that `recognise` names, and how the ALPN names of its private ones begin.
    protocols: ClassVar[Mapping[str, Speech]] = {}
    private_alpn: ClassVar[tuple[str, ...]] = ()

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def recognise(self, data: bytes) -> Opening | None:
        return OPAQUE

    def describe(self, route: Route) -> MessageReader | None:
        """Fill in a gRPC method that is seen for the first time, and give its reader."""
        return None

    def guess(self, link: Link, glimpses: Glimpses) -> Guess | None:
        """For a capture that missed a call's path. None unless the messages are known to be this system's."""
        return None

    def is_answer(self, message: bytes) -> bool:
        """Whether only a server of this system can have sent a message that begins so."""
        return False

    def progress(self, link: Link) -> int:
        """A number that this link's server raises with each write, as far as it has been seen."""
        return 0

    def http_route(self, path: str) -> str | None:
        """A name for this URL path that holds no key or token, if the path is this dialect's."""
        return None

    def http_request(self, stream: Stream, query: bytes) -> None:
        """A request on one of this dialect's routes. The query string can hold a token."""

    def http_response(self, link: Link, stream: Stream, answer: HttpAnswer, now: float) -> None:
        """Its answer, just before the call ends. May set `stream.message` and `stream.detail`."""

    def make_round(self, now: float) -> Iterable[None]:
        """About once a second. It yields after each millisecond of work, to let traffic pass."""
        return ()

    def gauges(self) -> Iterable[tuple[str, str, Mapping[str, float]]]:
        """For /metrics: a name, a description, and a value for each listener."""
        return ()

    def status(self) -> Mapping[str, object]:
        """More fields for /api/status."""
        return {}

    def renewals(self, since: float) -> Iterable[tuple[float, Mapping[str, object]]]:
        """For the page: when, and with what fields, something was renewed that happens too often to be an event."""
        return ()
