"""All that one proxy process, or one capture file, knows; and the queue of what it has to say."""

import traceback
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from h2scope import events
from h2scope.events import Event, InternalError, Limit, Load, Sender
from h2scope.state.buffers import Buffers
from h2scope.state.limits import Limits
from h2scope.state.link import Link
from h2scope.state.listener import Listener
from h2scope.state.observations import Observation
from h2scope.state.stream import Stream
from h2scope.state.taps import Tap
from h2scope.state.usage import Usage, Watching
from h2scope.wire.keys import key_prefix
from h2scope.wire.text import wire_text

REPEAT_INTERVAL = 10.0
LOAD_INTERVAL = 60.0


class Notice(NamedTuple):
    event: Event
    at: float


class Later(NamedTuple):
    """More notices than can be made at once. Each step makes a few, and they belong at this place in the queue."""

    steps: Iterator[None]


class Scope:
    def __init__(
        self, name: str, limits: Limits | None = None, log_calls: bool = False, log_keys: bool = False,
        key_depth: int = 0,
    ) -> None:  # fmt: skip
        self.name = name
        self.limits = limits or Limits()
        self.log_calls = log_calls
        self.log_keys = log_keys
        self.key_depth = key_depth
        self.usage = Usage(self.limits.top_rows, log_keys or key_depth > 0)
        self.taps: list[Tap] = []
        self.keeps_keys = False
        # Added to the `now` that is passed around, this gives Unix time.
        self.clock_offset = 0.0
        # Those in our own environment that send clients to an HTTP proxy: only the names, as a value can hold a login.
        self.proxy_variables: list[str] = []
        self.listeners: dict[str, Listener] = {}
        self.links: dict[int, Link] = {}
        self.buffers = Buffers(self.limits.total_buffer_bytes)
        self.open_streams = 0
        # The short gRPC calls among them that have yet to get a whole reply.
        self.calls_in_flight = 0
        # A moving average of how long those wait for it.
        self.reply_seconds = 0.0
        self.limits_passed: dict[str, int] = {}
        self.internal_errors = 0
        # Filled while bytes are scanned and emptied after they are written: for the outputs, and for diagnosis.
        self.notices: list[Notice | Observation | Later] = []
        # When the time that the next `load` events will cover began; None before the first connection.
        self._loaded_at: float | None = None
        # In a capture: a connection that is met for the first time has been silent since then.
        self.watched_since = 0.0
        # When it was last found to lack packets.
        self.lost_packets_at = 0.0
        self._last_link_id = 0
        # The latest second that was written out, up to its decimal point.
        self._second = 0
        self._second_text = events.timestamp(0)[:-7]
        self._said_at: dict[str, float] = {}

    def add_listener(self, name: str, listen: str, upstream: str) -> Listener:
        listener = self.listeners[name] = Listener(name, listen, upstream)
        return listener

    def add_link(self, listener: Listener, client_address: str, now: float) -> Link:
        self._last_link_id += 1
        self.watched_since = self.watched_since or now
        self._loaded_at = now if self._loaded_at is None else self._loaded_at
        listener.connections += 1
        listener.open_links += 1
        link = self.links[self._last_link_id] = Link(self._last_link_id, listener, client_address, now)
        return link

    def set_taps(self, taps: list[Tap]) -> None:
        self.taps = taps
        self.keeps_keys = True in [tap.needs_keys for tap in taps]

    def reads_keys(self) -> bool:
        return self.usage.shows_prefixes or self.keeps_keys

    def prefix_of(self, key: bytes) -> str:
        """What may be shown of an etcd key in a table."""
        return wire_text(key, 200) if self.log_keys and not self.key_depth else key_prefix(key, self.key_depth)

    def note_key(self, stream: Stream, key: bytes) -> None:
        """--log-keys does not cover a key in a URL, which can be one of Consul's."""
        stream.prefix = self.prefix_of(key) if stream.grpc else key_prefix(key, self.key_depth)
        if self.keeps_keys:
            stream.key = key
        if self.log_keys and stream.grpc:
            stream.add_detail("key", wire_text(key))

    def log_load(self, now: float, at_the_end: Watching | None = None) -> None:
        """It says nothing until the interval is over, or until it is given the watches that were open at the end."""
        if at_the_end is not None:
            self.notices += [Notice(load, now) for load in self.take_loads(now, at_the_end)]
        elif self._loaded_at is not None and now - self._loaded_at >= LOAD_INTERVAL:
            self.log_load(now, self.usage.watching)

    def take_loads(self, now: float, watching: Watching) -> list[Load]:
        loads = [] if self._loaded_at is None else self.usage.take_loads(self.timestamp(self._loaded_at), watching)
        self._loaded_at = now
        for load in loads:
            self.stamp(load, now)
        return loads

    def timestamp(self, now: float) -> str:
        second, micros = divmod(round((now + self.clock_offset) * 1e6), 1_000_000)
        if second != self._second:
            self._second, self._second_text = second, events.timestamp(second)[:-7]
        return self._second_text + str(1_000_000 + micros)[1:] + "Z"

    def stamp(self, event: Event, now: float, link: Link | None = None) -> None:
        event.v = events.FORMAT_VERSION
        event.time = self.timestamp(now)
        event.proxy = self.name
        if link is not None:
            event.listener = link.listener.name
            event.conn = link.id

    def emit(self, event: Event, now: float, link: Link | None = None) -> None:
        self.stamp(event, now, link)
        self.notices.append(Notice(event, now))

    def observe(self, observation: Observation) -> None:
        self.notices.append(observation)

    def later(self, steps: Iterator[None]) -> None:
        self.notices.append(Later(steps))

    def take_queue(self) -> list[Notice | Observation | Later]:
        notices, self.notices = self.notices, []
        return notices

    def take_notices(self) -> list[Notice | Observation]:
        """For a caller that keeps no traffic waiting: all that was left for later is done now."""
        found: list[Notice | Observation] = []
        for notice in self.take_queue():
            if isinstance(notice, Later):
                for _ in notice.steps:
                    pass
                found += self.take_notices()
            else:
                found.append(notice)
        return found

    def passed_limit(
        self, limit: str, effect: str, now: float, link: Link | None = None, sender: Sender | None = None
    ) -> None:
        """Count it. With a `sender` it cost a connection something and is always said; else once in a while."""
        self.limits_passed[limit] = self.limits_passed.get(limit, 0) + 1
        if sender is not None or self._due(limit, now):
            self.emit(Limit(limit=limit, value=getattr(self.limits, limit), effect=effect, from_=sender), now, link)

    def internal_error(self, where: str, error: BaseException, now: float, link: Link | None = None) -> None:
        """Report a bug of ours. The exception's text is left out: it could quote bytes from the wire."""
        self.internal_errors += 1
        if self._due(where, now):
            frames = traceback.extract_tb(error.__traceback__)[-8:]
            places = [f"{PurePath(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames]
            self.emit(InternalError(where=where, error=type(error).__name__, traceback=places), now, link)

    def _due(self, topic: str, now: float) -> bool:
        if topic in self._said_at and now - self._said_at[topic] < REPEAT_INTERVAL:
            return False
        self._said_at[topic] = now
        return True
