"""What a fault is, and what a connection lets it do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from random import Random
from typing import ClassVar, Literal, Protocol

from h2scope.events import Side
from h2scope.rules.forms import Directions, Model
from h2scope.wire.headers import Field

Subject = Literal["connection", "stream", "message"]
MOMENTS: dict[str, Subject] = {
    **dict.fromkeys(("connect", "client_goaway", "connection_age", "connection_idle", "socket_idle"), "connection"),
    **dict.fromkeys(("request", "response", "trailers", "age", "idle", "now"), "stream"),
    **dict.fromkeys(("request_message", "response_message"), "message"),
}
TIMED_MOMENTS = ("age", "idle", "connection_age", "connection_idle", "socket_idle")
MESSAGE_MOMENTS = ("request_message", "response_message")
ONCE_CONNECTED = tuple(moment for moment in MOMENTS if moment != "connect")
FAULTS: dict[str, type[BaseFault]] = {}
# Is shown a stream's later messages. True passes one, False drops it, and None passes it and all that follow.
Sieve = Callable[[bytes], bool | None]


class Target(Protocol):
    """The stream, message or connection that a fault has hit. Each action leaves the rest of the connection sound."""

    moment: str
    # Where the thing that the moment names was going.
    toward: Side | None
    # The stream whose moment it is; 0 at a connection's moment.
    stream_id: int
    may_have_run: bool
    # For a fault with a `method`: the message of the moment, without its prefix. Of a large one, only the start.
    message: bytes

    def reset(self, code: int, to: Side) -> None: ...
    def finish(self, trailers: list[Field]) -> None: ...
    def serve(self, status: int, headers: list[Field], body: bytes) -> None: ...

    def pause(self, to: Directions) -> None: ...
    def lag(self, to: Directions, seconds: Callable[[Random], float]) -> None: ...
    def slow(self, to: Directions, rate: int) -> None: ...
    def cut_up(self, to: Directions, size: int, padding: int) -> None: ...

    def keep(self, size: int) -> None: ...
    def rewrite(self) -> None: ...
    def replace(self, *messages: bytes) -> None: ...
    def sift(self, sieve: Sieve) -> None: ...

    def ping(self, to: Side, then: Callable[[], None] | None = None) -> None: ...
    def settings(self, to: Side, values: dict[int, int]) -> None: ...
    def goaway(self, to: Side, code: int, debug: bytes, last_stream: int) -> None: ...
    def drain(self, code: int, debug: bytes, last_stream: int, then_close: bool) -> None: ...
    def refuse_if_withheld(self) -> None: ...
    def last_forwarded(self, still_open: bool = False) -> int: ...

    def prepend(self, data: bytes) -> None: ...
    def close(self, how: Literal["fin", "reset"], after_bytes: int = 0, to: Side = "client") -> None: ...
    def later(self, seconds: float, action: Callable[[], None]) -> None: ...


class BaseFault(Model, kw_only=True, frozen=True):
    """A subclass's fields are its arguments in a rule file, and its docstring is its description in the schema."""

    name: ClassVar[str]
    # The argument that can be written alone, as in `delay: 2s`.
    main_argument: ClassVar[str | None] = None
    # The one method whose messages it understands.
    method: ClassVar[str | None] = None
    moments: ClassVar[tuple[str, ...]] = tuple(MOMENTS)
    # The narrowest subject it can act on. A stream's moment has a connection too, and a message's has both.
    subject: ClassVar[Subject] = "connection"
    # At a stream's moment it acts on that stream, and leaves the rest of the connection alone.
    narrows: ClassVar[bool] = False
    # What the proxy must be able to read for it: bytes, http (either version) or h2.
    needs: ClassVar[str] = "bytes"
    # It can do without HTTP/2, but works on the frames where there are some.
    prefers_frames: ClassVar[bool] = False
    # After it there is no stream left.
    ends: ClassVar[bool] = False
    # It gives the whole response, so it comes too late once the real one has begun.
    replaces_response: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if cls.apply is BaseFault.apply or not set(cls.moments) <= set(MOMENTS):
            raise TypeError(f"the fault {cls.__name__} needs an `apply`, and moments that exist")
        FAULTS[cls.name] = cls

    def apply(self, target: Target) -> None:
        raise NotImplementedError

    def suits(self, message: bytes) -> bool:
        """For a fault with a `method`: whether it can act on this message. Others do not count as matches."""
        return True

    def lasts(self, random: Random) -> float:
        """How long it pauses its target, and so how long the rule's next fault waits."""
        return 0.0

    def only_waits(self, toward: Side | None) -> bool:
        """Whether, in the queue of something that goes `toward` a side, waiting there is all that it takes."""
        return False

    def withholds(self, stream_id: int) -> bool | None:
        """At `request`: whether the upstream must never see the call. None leaves that to the next fault."""
        return self.ends or None

    def writes(self) -> Mapping[str, str]:
        return {}

    def promise(self) -> str | None:
        """What in it tells the client that the call never ran."""
        return None

    def bars(self, later: BaseFault) -> str | None:
        """Why `later` cannot come after it in one rule."""
        return (
            f"can never run: `{self.name}` has ended the stream"
            if self.ends and later.subject != "connection"
            else None
        )

    def problems(self) -> Iterable[str]:
        """What is wrong with its arguments."""
        return ()
