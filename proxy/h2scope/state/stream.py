"""One call, and the route that counts it."""

from typing import Any, Final

from mypy_extensions import mypyc_attr

from h2scope.state.callers import Caller
from h2scope.state.endings import Ending
from h2scope.wire.keys import KeyFinder

DURATION_BUCKETS: Final = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0]
STATUS_COUNT: Final = 17
# Of one route's successes in a second, diagnosis is shown the first few, and some more if they stand out.
_FIRST_SAMPLES: Final = 8
_MOST_SAMPLES: Final = 24
_NO_NAMES: Final[list[bytes]] = []


class Route:
    """One method on one listener: what it is, and its counters."""

    def __init__(self, name: str, grpc: bool) -> None:
        self.name = name
        self.grpc = grpc
        # The system whose method it is. A working server of that system ends any short call within `gives_up_after`.
        self.system = ""
        self.gives_up_after = 0.0
        # It cannot succeed unless the server is in full working order.
        self.proves_health = False
        # Silence is normal here (a watch, a lock, a blocking query), and so is the client cancelling.
        self.long_lived = False
        # These are the defaults of a `Stream`'s; see there.
        self.work = ""
        self.is_watch = False
        # What each call leaves behind at the server, in the plural.
        self.creates = ""
        self.key_finder: KeyFinder | None = None
        # By gRPC status; for plain HTTP, by the first digit of its status (0 without one).
        self.outcomes: list[int] = [0] * STATUS_COUNT
        # The calls whose status a capture could not read, and those of them that plainly failed.
        self.unseen = 0
        self.unseen_failures = 0
        # Calls whose method a capture inferred.
        self.inferred = 0
        self.durations: list[int] = [0] * (len(DURATION_BUCKETS) + 1)
        self.duration_sum = 0.0
        self.last_ok_at = 0.0
        # Plain HTTP: the server has shown that it serves this API, so a 4xx from it is an ordinary answer.
        self.is_served = False
        self._sampled_since = -1.0
        self._samples = 0
        self._largest_request = 0
        self._largest_head = 0
        self._largest_response = 0
        self._largest_crowd = 0
        self._longest = 0.0

    def wants_sample(self, stream: "Stream", link_is_unsampled: bool, now: float) -> bool:
        """A limit or a timer is disproved by the success that went furthest, so those are not left to chance."""
        if now - self._sampled_since >= 1.0:
            self._sampled_since = now
            self._samples = self._largest_request = self._largest_head = self._largest_response = 0
            self._largest_crowd = 0
            self._longest = 0.0
        if self._samples >= _MOST_SAMPLES or not (
            self._samples < _FIRST_SAMPLES
            or link_is_unsampled
            or stream.request.bytes > self._largest_request
            or stream.request.header_bytes > self._largest_head
            or stream.response.bytes > self._largest_response
            or stream.crowd > self._largest_crowd
            or now - stream.opened_at > self._longest
        ):
            return False
        self._samples += 1
        self._largest_request = max(self._largest_request, stream.request.bytes)
        self._largest_head = max(self._largest_head, stream.request.header_bytes)
        self._largest_response = max(self._largest_response, stream.response.bytes)
        self._largest_crowd = max(self._largest_crowd, stream.crowd)
        self._longest = max(self._longest, now - stream.opened_at)
        return True

    def time_call(self, seconds: float) -> None:
        bucket = 0
        while bucket < len(DURATION_BUCKETS) and seconds > DURATION_BUCKETS[bucket]:
            bucket += 1
        self.durations[bucket] = self.durations[bucket] + 1
        self.duration_sum += seconds


@mypyc_attr(acyclic=True)
class Half:
    """One direction of a stream. The garbage collector does not see it, so it may hold only plain values."""

    __slots__ = (
        "bytes", "counted", "credit", "encoding", "ended", "flag", "header_bytes", "last_at", "message_left",
        "message_size", "messages", "opaque", "overran", "partial", "started",
    )  # fmt: skip

    def __init__(self, now: float) -> None:
        self.started = False
        self.ended = False
        # It sent DATA after its own END_STREAM.
        self.overran = False
        self.last_at = now
        self.bytes = 0
        # How many of them `Usage` has been told of.
        self.counted = 0
        self.messages = 0
        # The latest header block, decoded, as SETTINGS_MAX_HEADER_LIST_SIZE counts it.
        self.header_bytes = 0
        self.encoding = ""
        # Its content type is not gRPC's, so its DATA holds no messages.
        self.opaque = False
        # The sender's window is the receiver's initial window plus this.
        self.credit = 0
        # The latest message's announced size (of a plain HTTP request: its body's), and how much of it has yet to come.
        self.message_size = 0
        self.message_left = 0
        # The first byte of its prefix: 1 if it is compressed.
        self.flag = 0
        # A length prefix, or the start of a message that a reader wants, that is still incomplete.
        self.partial: bytearray | None = None


class Doubts:
    """What a capture did not see of a call, or only inferred."""

    def __init__(self) -> None:
        # It was open before its `opened_at`, or has had a gap: its clocks and its sizes are only lower bounds.
        self.joined_late = False
        self.method_inferred = False
        # The status's value was read, but that it is the status was inferred from its place.
        self.status_inferred = False
        # It has no deadline that could be read, but some of its headers could not be.
        self.deadline_unseen = False
        # Whether, in the request and in the response, the start of a message has yet to be found.
        self.request_adrift = False
        self.response_adrift = False


class Stream:
    __slots__ = (
        "accepts", "answered_at", "answers_at_once", "authority", "caller", "content_type", "crowd", "detail", "doubts",
        "ended_before", "ending", "extent", "grpc", "header_names", "http_status", "id", "in_flight", "is_watch",
        "kept", "key", "link_starved", "long_lived", "memo", "message", "method", "notes", "number", "opened_at",
        "path", "prefix", "request", "request_id", "response", "route", "rule", "siblings", "starved", "starved_at",
        "status", "timeout", "traceparent", "verb", "wants_body", "watches", "work",
    )  # fmt: skip

    def __init__(self, stream_id: int, route: Route, method: str, caller: Caller, now: float) -> None:
        self.id = stream_id
        self.caller = caller
        self.route = route
        # `method` is safe to print. `path` is for rules only: on plain HTTP it can name a key.
        self.method = method
        self.path = method
        self.grpc = route.grpc
        self.long_lived = route.long_lived
        # It is long-lived, but its response must begin right away.
        self.answers_at_once = False
        self.in_flight = False
        # What it needs of the server (see `load`), and its `Activity.extent`.
        self.work = route.work
        self.extent = ""
        # The call itself is one watch, as a blocking query is. Its open watches, by prefix.
        self.is_watch = route.is_watch
        self.watches: dict[str, int] | None = None
        # What may be shown of its first key. The key itself is kept only while `tail` follows some keys.
        self.prefix = ""
        self.key: bytes | None = None
        # Where its time goes: when the response began, and its listener's `ended_calls` when it opened.
        self.answered_at = 0.0
        self.ended_before = 0
        # Like those of its `Link`, for its own window; and the link's sum when the response began.
        self.starved_at = 0.0
        self.starved = 0.0
        self.link_starved = 0.0
        self.opened_at = now
        # Seconds from `grpc-timeout`; 0 without one.
        self.timeout = 0.0
        # Its place among its connection's calls; and, with itself, how many were open there and on the listener.
        self.number = 0
        self.siblings = 0
        self.crowd = 0
        self.authority = ""
        self.verb = b""
        self.header_names = _NO_NAMES
        self.traceparent = b""
        self.request_id = b""
        # Its share of `Link.kept`, leaving out incomplete messages.
        self.kept = 0
        self.request = Half(now)
        self.response = Half(now)
        self.http_status = 0
        # Of the response: `content-type` and `grpc-accept-encoding`.
        self.content_type = ""
        self.accepts = ""
        # `grpc-status` and `grpc-message`; -1 until they come.
        self.status = -1
        self.message = ""
        # Plain HTTP: a dialect is shown the start of an error's body, and with this of any.
        self.wants_body = False
        # Like `notes`, but it does not ask for the reader to be told when the call ends well.
        self.memo: object = None
        # A dialect's private notes, and what it adds to the call's event.
        self.notes: object = None
        self.detail: dict[str, Any] | None = None
        # The last rule that fired on it.
        self.rule: str | None = None
        # Set when the call ends, unless it ended well and nobody asked.
        self.ending: Ending | None = None
        # Only on a connection with gaps.
        self.doubts: Doubts | None = None

    def is_late(self) -> bool:
        return self.doubts is not None and self.doubts.joined_late

    def is_inferred(self) -> bool:
        return self.doubts is not None and self.doubts.method_inferred

    def is_short(self) -> bool:
        """Its duration says how fast the server is."""
        return not self.long_lived and self.is_one_exchange()

    def is_one_exchange(self) -> bool:
        return self.request.messages <= 1 and self.response.messages <= 1 and not self.is_late()

    def add_detail(self, name: str, value: object) -> None:
        self.detail = {**(self.detail or {}), name: value}
