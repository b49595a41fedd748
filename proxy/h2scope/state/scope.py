"""All that one proxy process, or one capture file, knows; and the queue of what it has to say."""

import traceback
from pathlib import PurePath
from typing import NamedTuple

from h2scope import events
from h2scope.events import Event, InternalError, Limit, Sender
from h2scope.state.limits import Limits
from h2scope.state.link import Link
from h2scope.state.listener import Listener
from h2scope.state.observations import Observation

REPEAT_INTERVAL = 10.0


class Notice(NamedTuple):
    event: Event
    at: float


class Scope:
    def __init__(
        self, name: str, limits: Limits | None = None, log_calls: bool = False, log_keys: bool = False
    ) -> None:
        self.name = name
        self.limits = limits or Limits()
        self.log_calls = log_calls
        self.log_keys = log_keys
        # Added to the `now` that is passed around, this gives Unix time.
        self.clock_offset = 0.0
        # Those in our own environment that send clients to an HTTP proxy: only the names, as a value can hold a login.
        self.proxy_variables: list[str] = []
        self.listeners: dict[str, Listener] = {}
        self.links: dict[int, Link] = {}
        self.open_streams = 0
        # The short gRPC calls among them that have yet to get a whole reply.
        self.calls_in_flight = 0
        # A moving average of how long those wait for it.
        self.reply_seconds = 0.0
        self.limits_passed: dict[str, int] = {}
        self.internal_errors = 0
        # Filled while bytes are scanned and emptied after they are written: for the outputs, and for diagnosis.
        self.notices: list[Notice | Observation] = []
        self._last_link_id = 0
        self._said_at: dict[str, float] = {}

    def add_listener(self, name: str, listen: str, upstream: str) -> Listener:
        listener = self.listeners[name] = Listener(name, listen, upstream)
        return listener

    def add_link(self, listener: Listener, client_address: str, now: float) -> Link:
        self._last_link_id += 1
        listener.connections += 1
        listener.open_links += 1
        link = self.links[self._last_link_id] = Link(self._last_link_id, listener, client_address, now)
        return link

    def timestamp(self, now: float) -> str:
        return events.timestamp(now + self.clock_offset)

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

    def take_notices(self) -> list[Notice | Observation]:
        notices, self.notices = self.notices, []
        return notices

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
