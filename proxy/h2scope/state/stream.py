"""One call, and how it ended."""

from __future__ import annotations

from typing import Any, Final

from mypy_extensions import mypyc_attr

from h2scope.events import EndKind, Sender

DURATION_BUCKETS: Final = [0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0]
STATUS_COUNT: Final = 17


@mypyc_attr(allow_interpreted_subclasses=True)
class MessageReader:
    """Understands the gRPC messages of one method. A dialect subclasses it; one instance serves all such calls.

    It is shown `data[start:end]`: the start of a message of `size` bytes, unzipped, and cut to `request_bytes` or
    `response_bytes` (0: not shown at all). What it must remember of one call goes in `stream.notes`. `link` is the
    call's `Link`.
    """

    def __init__(self, request_bytes: int = 0, response_bytes: int = 0) -> None:
        self.request_bytes = request_bytes
        self.response_bytes = response_bytes

    def request(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        pass

    def response(self, link: Any, stream: Stream, data: bytes, start: int, end: int, size: int, now: float) -> None:
        pass

    def ended(self, link: Any, stream: Stream, ending: Ending) -> None:
        """Called before the call's event is made, if it failed, is logged, or has notes."""


class Route:
    """One method on one listener: what it is, and its counters."""

    def __init__(self, name: str, grpc: bool) -> None:
        self.name = name
        self.grpc = grpc
        self.reader: MessageReader | None = None
        # Silence is normal here (a watch, a lock, a blocking query), and so is the client cancelling.
        self.long_lived = False
        # By gRPC status; for plain HTTP, by the first digit of its status (0 without one).
        self.outcomes: list[int] = [0] * STATUS_COUNT
        self.durations: list[int] = [0] * (len(DURATION_BUCKETS) + 1)
        self.duration_sum = 0.0
        self.last_ok_at = 0.0

    def time_call(self, seconds: float) -> None:
        bucket = 0
        while bucket < len(DURATION_BUCKETS) and seconds > DURATION_BUCKETS[bucket]:
            bucket += 1
        self.durations[bucket] += 1
        self.duration_sum += seconds


class Half:
    """One direction of a stream."""

    __slots__ = (
        "bytes", "credit", "encoding", "ended", "header_bytes", "last_at", "message_left", "message_size",
        "messages", "opaque", "overran", "partial", "started",
    )  # fmt: skip

    def __init__(self, now: float) -> None:
        self.started = False
        self.ended = False
        # It sent DATA after its own END_STREAM.
        self.overran = False
        self.last_at = now
        self.bytes = 0
        self.messages = 0
        # The latest header block, decoded, as SETTINGS_MAX_HEADER_LIST_SIZE counts it.
        self.header_bytes = 0
        self.encoding = ""
        # Its content type is not gRPC's, so its DATA holds no messages.
        self.opaque = False
        # The sender's window is the receiver's initial window plus this.
        self.credit = 0
        # The latest message's announced size, and how much of it has yet to come.
        self.message_size = 0
        self.message_left = 0
        # A length prefix, or the start of a message that a reader wants, that is still incomplete.
        self.partial: bytearray | None = None


class Stream:
    __slots__ = (
        "content_type", "detail", "ending", "grpc", "http_status", "id", "in_flight", "long_lived", "message",
        "method", "notes", "opened_at", "path", "request", "response", "route", "rule", "status", "timeout",
    )  # fmt: skip

    def __init__(self, stream_id: int, route: Route, method: str, now: float) -> None:
        self.id = stream_id
        self.route = route
        # `method` is safe to print. `path` is for rules only: on plain HTTP it can name a key.
        self.method = method
        self.path = method
        self.grpc = route.grpc
        self.long_lived = route.long_lived
        self.in_flight = False
        self.opened_at = now
        # Seconds from `grpc-timeout`; 0 without one.
        self.timeout = 0.0
        self.request = Half(now)
        self.response = Half(now)
        self.http_status = 0
        self.content_type = ""
        # `grpc-status` and `grpc-message`; -1 until they come.
        self.status = -1
        self.message = ""
        # A dialect's private notes, and what it adds to the call's event.
        self.notes: Any = None
        self.detail: dict[str, Any] | None = None
        # The last rule that fired on it.
        self.rule: str | None = None
        # Set when the call ends, unless it ended well and nobody asked.
        self.ending: Ending | None = None


class Ending:
    """How a call ended. The stream's ages, silences, bytes and flags are frozen here, since frames may still come."""

    def __init__(
        self, stream: Stream, how: EndKind, by: Sender, now: float, code: int | None, rule: str | None
    ) -> None:
        self.how = how
        self.by = by
        self.at = now
        # The HTTP/2 error code of the reset or GOAWAY.
        self.code = code
        # The rule that ended the call or, before that, touched it or its connection.
        self.rule = rule
        self.status = stream.status
        self.message = stream.message
        self.routine = False
        self.age = now - stream.opened_at
        self.request_silence = now - stream.request.last_at
        self.response_silence = now - stream.response.last_at
        self.request_bytes = stream.request.bytes
        self.response_bytes = stream.response.bytes
        self.request_open = not stream.request.ended
        self.response_started = stream.response.started
        # Clients cancel a little early: they start their clock before the request is written.
        self.at_deadline = stream.timeout > 0 and self.age >= stream.timeout - min(0.25, stream.timeout * 0.25)
