"""The faults that send one of HTTP/2's control frames."""

from collections.abc import Iterator
from functools import cache, partial

from h2scope.events import Side
from h2scope.rules.faults.base import BaseFault, Target
from h2scope.rules.forms import ErrorCode, LastStream, SettingValue
from h2scope.state.units import Duration
from h2scope.wire import codes, frames

# How long gRPC servers wait for the PING between its two GOAWAYs.
_DRAIN_PING_TIMEOUT = 5.0
_LONGEST_DEBUG = 16_000


class SendGoaway(BaseFault, kw_only=True, frozen=True):
    """Send one GOAWAY, or gRPC's two-step drain."""

    name, needs = "goaway", "h2"
    main_argument = "code"
    code: ErrorCode = codes.NO_ERROR
    debug: str = ""
    last_stream: LastStream = None
    graceful: bool = False
    close_after: Duration | None = None
    to: Side = "client"
    may_have_run: bool = False

    def apply(self, target: Target) -> None:
        debug = self.debug.encode()
        drain = partial(target.drain, self.code, debug, then_close=self.close_after is None)
        if self.to == "upstream":
            target.goaway(self.to, self.code, debug, self.last_stream if isinstance(self.last_stream, int) else 0)
        elif self.graceful:
            drain_once = cache(lambda: drain(target.last_forwarded()))
            target.goaway(self.to, self.code, debug, frames.MAX_STREAM_ID)
            target.ping(self.to, drain_once)
            target.later(_DRAIN_PING_TIMEOUT, drain_once)
        else:
            drain(self._last_stream(target))
        if self.close_after == 0:
            target.close("fin")
        elif self.close_after is not None:
            target.later(self.close_after, partial(target.close, "fin"))
        target.refuse_if_withheld()

    def _last_stream(self, target: Target) -> int:
        wanted: int = self.last_stream
        if self.last_stream in (None, "current"):
            return target.last_forwarded()
        if self.last_stream == "previous":
            wanted = max(0, (target.stream_id or target.last_forwarded()) - 2)
        return (
            wanted if self.may_have_run or target.may_have_run else max(wanted, target.last_forwarded(still_open=True))
        )

    def withholds(self, stream_id: int) -> bool | None:
        if self.to != "client":
            return None
        if isinstance(self.last_stream, int):
            return self.last_stream < stream_id
        return not self.graceful and self.last_stream != "current"

    def promise(self) -> str | None:
        refuses = self.last_stream not in (None, "current", frames.MAX_STREAM_ID)
        return "this `last_stream`" if refuses and self.to == "client" and not self.may_have_run else None

    def problems(self) -> Iterator[str]:
        if self.graceful and (self.last_stream is not None or self.to != "client"):
            yield "a graceful `goaway` goes to the client and chooses its own `last_stream`"
        if len(self.debug.encode()) > _LONGEST_DEBUG:
            yield f"`debug` must fit one frame: at most {_LONGEST_DEBUG} bytes"


class Settings(BaseFault, kw_only=True, frozen=True):
    """Send a SETTINGS frame."""

    name, needs = "settings", "h2"
    refused = dict.fromkeys(
        ("header_table_size", "initial_window_size", "max_frame_size"),
        "it cannot be injected: the real peer would not keep to it, which would break every stream",
    )
    max_concurrent_streams: SettingValue | None = None
    max_header_list_size: SettingValue | None = None
    to: Side = "client"

    def apply(self, target: Target) -> None:
        named = {
            codes.MAX_CONCURRENT_STREAMS: self.max_concurrent_streams,
            codes.MAX_HEADER_LIST_SIZE: self.max_header_list_size,
        }
        target.settings(self.to, {key: value for key, value in named.items() if value is not None})

    def problems(self) -> Iterator[str]:
        if self.max_concurrent_streams is None and self.max_header_list_size is None:
            yield "`settings` names no setting; give max_concurrent_streams or max_header_list_size"


class Ping(BaseFault, kw_only=True, frozen=True):
    """Send a PING, and swallow its answer."""

    name, needs = "ping", "h2"
    to: Side = "client"

    def apply(self, target: Target) -> None:
        target.ping(self.to)
