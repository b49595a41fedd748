"""/api/tail: the calls that a reader has asked for, as they end."""

import re
from collections.abc import AsyncGenerator
from fnmatch import translate

import trio

from h2scope import events
from h2scope.admin.context import AdminContext
from h2scope.admin.feed import HEARTBEAT_SECONDS
from h2scope.admin.messages import Refused, Request
from h2scope.admin.pacer import Pacer
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.state.taps import Tap
from h2scope.state.units import parse_duration

PARAMETERS = ("client", "method", "key", "slower_than", "listener")
_GATHER_SECONDS = 0.05
_LONGEST_GLOB = 200
_REMEMBERED = 4096
_WHOLE_SEGMENTS = "beyond what this proxy may show of a key (--key-depth), --key matches whole segments only"


class CallFilter:
    def __init__(self, scope: Scope, request: Request) -> None:
        query = request.query
        self._client, self._method = _glob(query.get("client"), "client"), _glob(query.get("method"), "method")
        self._listener = request.listener(scope.listeners)
        try:
            self._seconds = parse_duration(query.get("slower_than", "0"))
        except ValueError as error:
            raise Refused(400, f"slower_than: {error}") from None
        self.key = query["key"].encode(errors="surrogateescape") if "key" in query else None
        self._shows_keys = scope.log_keys
        self._fits: dict[tuple[object, ...], bool] = {}

    def note(self) -> str:
        return _WHOLE_SEGMENTS if self.key is not None and not (self._shows_keys or self.key.endswith(b"/")) else ""

    def __call__(self, link: Link, stream: Stream, now: float) -> bool:
        if self._seconds and (now - stream.opened_at <= self._seconds or not stream.is_short()):
            return False
        if self.key is not None and not self._has_key(stream, self.key):
            return False
        who = (link.id, stream.caller, stream.method)
        if (fits := self._fits.get(who)) is None:
            if len(self._fits) >= _REMEMBERED:
                self._fits.clear()
            fits = self._fits[who] = self._is_wanted(link, stream)
        return fits

    def _has_key(self, stream: Stream, wanted: bytes) -> bool:
        """A filter that took any start of a key would let its user spell out hidden keys, a letter at a time."""
        if stream.prefix.encode().startswith(wanted):
            return True
        key = stream.key
        if key is None or not key.startswith(wanted):
            return False
        is_whole = wanted.endswith(b"/") or key[len(wanted) : len(wanted) + 1] in (b"", b"/")
        return is_whole or (self._shows_keys and stream.grpc)

    def _is_wanted(self, link: Link, stream: Stream) -> bool:
        caller, method = stream.caller, stream.method
        parts = [value for part in caller.subject.split(",") for value in (part.strip(), part.partition("=")[2])]
        names = [str(caller), *caller, *parts, link.client.address, caller.agent.partition("/")[0]]
        return (
            self._listener in (None, link.listener.name)
            and (self._client is None or any(map(self._client.match, filter(None, names))))
            and (self._method is None or any(map(self._method.match, _names_of(method))))
        )


async def follow(context: AdminContext, pacer: Pacer, wanted: CallFilter) -> AsyncGenerator[bytes, None]:
    scope, tap = context.scope, Tap(wanted, wanted.key is not None)
    scope.set_taps([*scope.taps, tap])
    try:
        yield b": following%b\n\n" % (wanted.note() and f"; {wanted.note()}").encode()
        said_at = trio.current_time()
        while True:
            await trio.sleep(_GATHER_SECONDS)
            data = await pacer.run(lambda: _messages(context, tap))
            if data or trio.current_time() - said_at >= HEARTBEAT_SECONDS:
                yield data or b":\n\n"
                said_at = trio.current_time()
    finally:
        scope.set_taps([other for other in scope.taps if other is not tap])


def _messages(context: AdminContext, tap: Tap) -> bytes:
    lines, missed = tap.take()
    if missed:
        dropped = events.LogDropped(sink="/api/tail", count=missed)
        context.scope.stamp(dropped, context.clock())
        lines.append(events.encode(dropped))
    return b"data: %b\n\n" % b"\n\ndata: ".join(lines) if lines else b""


def _names_of(method: str) -> list[str]:
    """`/etcdserverpb.KV/Put` is also `KV/Put` and `Put`."""
    service, _, name = method.rpartition("/")
    return [method, method.removeprefix("/"), f"{service.rpartition('.')[2]}/{name}", name]


def _glob(text: str | None, name: str) -> re.Pattern[str] | None:
    if text is not None and len(text) > _LONGEST_GLOB:
        raise Refused(400, f"{name} is longer than {_LONGEST_GLOB} characters")
    # An IPv6 address is written in brackets, so they stand for themselves.
    return None if text is None else re.compile(translate(text.replace("[", "[[]")), re.IGNORECASE)
