"""Tells what a connection speaks, and hands each side's bytes to the reader for that protocol."""

from typing import Final

from h2scope.connection.calls import Calls
from h2scope.connection.edit.injector import Injector
from h2scope.connection.gate import Gate
from h2scope.connection.http1 import Http1Session
from h2scope.connection.http2 import FloodMeter, Http2Direction
from h2scope.connection.late.joiner import Joiner
from h2scope.connection.tls_watch import TlsWatch
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.wire import first_bytes, frames
from h2scope.wire.footing import begins_with_frame

# Room for the longest PROXY header.
_LONGEST_OPENING: Final = 66_000
_HTTP2: Final = first_bytes.Opening("h2", "h2")
# Bytes of a protocol that is not yet known may be anything.
_OPENING_BYTES_AN_EFFORT: Final = 32


class Inspector:
    def __init__(self, scope: Scope, link: Link, calls: Calls, to_upstream: Gate, to_client: Gate) -> None:
        self._scope = scope
        self._link = link
        self._calls = calls
        self._to_upstream = to_upstream
        self._to_client = to_client
        self._injector: Injector | None = None
        self._requests: Http2Direction | None = None
        self._responses: Http2Direction | None = None
        self._http1: Http1Session | None = None
        self._tls: TlsWatch | None = None
        # Once bytes are missing, this has the readers of HTTP/2 and HTTP/1 in its care.
        self._joiner: Joiner | None = None
        # What a side has sent while its reader is not yet known; None from then on.
        self._client_opening: bytes | None = b""
        self._upstream_opening: bytes | None = b""
        self._opening_forwarded = 0

    def use(self, injector: Injector | None) -> None:
        self._injector = injector
        for direction in (self._requests, self._responses):
            if direction is not None:
                direction.injector = injector
        if self._http1 is not None:
            self._http1.plan = self._http1.at_moment = None
        if injector is not None:
            injector.follow(self._requests, self._responses, self._http1)

    def join_late(self, now: float) -> Joiner:
        self.stop(now)
        joiner = self._joiner = Joiner(self._scope, self._link, self._calls, (self._to_upstream, self._to_client), now)
        return joiner

    def miss(self, from_client: bool, size: int | None, now: float) -> bool:
        """False if the gap ends what was being read."""
        joiner = self._joiner
        if joiner is None:
            if self._link.client.speaks not in ("", "h2", "http1"):
                return self._tls is None
            if self._link.inspection != "full" and self._client_opening is None:
                return True
            requests, responses = self._requests, self._responses if self._upstream_opening is None else None
            self._requests = self._responses = None
            joiner = self.join_late(now)
            joiner.take_over(requests, responses)
        joiner.miss(from_client, size, now)
        return True

    def reach(self, from_client: bool, data: bytes, at: int, effort: int) -> int:
        direction = self._requests if from_client else self._responses
        if (self._client_opening if from_client else self._upstream_opening) is not None:
            return min(len(data), at + effort * _OPENING_BYTES_AN_EFFORT)
        if direction is not None:
            return direction.reach(data, at, effort)
        if self._http1 is not None:
            return min(len(data), at + self._http1.bytes_for(from_client, effort))
        return len(data)

    def is_passing(self, from_client: bool) -> bool:
        """Whether HTTP/2 is under way, this side is between frames, and all of them have been taken from its gate."""
        direction = self._requests if from_client else self._responses
        return direction is not None and self._upstream_opening is None and direction.is_at_rest()

    def held_bytes(self) -> int:
        held = 0 if self._joiner is None else self._joiner.held_bytes()
        if self._requests is not None:
            held += self._requests.held_bytes()
        if self._responses is not None:
            held += self._responses.held_bytes()
        if self._http1 is not None:
            held += self._http1.held_bytes()
        if self._tls is not None:
            held += self._tls.held_bytes()
        if self._client_opening is not None:
            held += len(self._client_opening)
        if self._upstream_opening is not None:
            held += len(self._upstream_opening)
        return held

    def forget_cached(self) -> None:
        for direction in (self._requests, self._responses):
            if direction is not None:
                direction.forget_cached()

    def from_client(self, data: bytes, now: float) -> None:
        if self._requests is not None:
            self._requests.feed(data, now)
        elif self._client_opening is not None:
            self._client_opening += data
            self.classify(len(self._client_opening) > _LONGEST_OPENING, now)
        else:
            self._pass(True, data, 0, now)

    def from_upstream(self, data: bytes, now: float) -> None:
        earlier = self._upstream_opening
        if earlier is None:
            self._pass(False, data, 0, now)
            return
        upstream = self._link.upstream
        if self._link.has_gaps and not earlier and self._requests is not None and _follows_settings(data):
            self.miss(False, None, now)
            self._pass(False, data, 0, now)
            return
        upstream.speaks = upstream.speaks or first_bytes.classify_upstream(upstream.opening) or ""
        if upstream.speaks and self._client_opening is None:
            self._start_upstream(earlier + data, len(earlier), now)
            return
        self._to_client.push(data, now)
        self._upstream_opening = earlier + data
        if len(earlier) > _LONGEST_OPENING:
            self.stop(now)

    def classify(self, final: bool, now: float) -> None:
        """Look at the client's first bytes again. With `final`, whatever is undecided is opaque."""
        data = self._client_opening
        if not data:
            return
        opening = _HTTP2 if data.startswith(frames.PREFACE) else self._calls.interpreter.classify(data, final)
        injector = self._injector
        if opening is None:
            if injector is None or not injector.waits_for_protocol():
                self._forward_opening(len(data), now)
            return
        self._choose_reader(opening, data, now)
        if injector is not None:
            self.use(injector)
            injector.protocol_known()
        start = opening.offset + (len(frames.PREFACE) if opening.speaks == "h2" else 0)
        self._forward_opening(start, now)
        if self._upstream_opening and opening.speaks == self._link.upstream.speaks == "h2":
            # Its SETTINGS came first, and the client's first bytes may already acknowledge them.
            self._start_upstream(self._upstream_opening, len(self._upstream_opening), now)
        # Only now: if reading those failed, `stop` must still find the client's bytes to forward.
        self._client_opening = None
        self._pass(True, data[start:], self._opening_forwarded - start, now)
        if self._upstream_opening and self._link.upstream.speaks:
            self._start_upstream(self._upstream_opening, len(self._upstream_opening), now)

    def side_closed(self, from_client: bool, now: float) -> None:
        """Nothing will complete a frame or head that is being held, so it goes as it is."""
        if from_client:
            self.classify(True, now)
        direction = self._requests if from_client else self._responses
        if direction is not None:
            direction.give_up()
        if self._joiner is not None and not from_client:
            self._joiner.upstream_closed(now)
        if self._http1 is not None:
            if not from_client:
                self._http1.upstream_closed(now)
            self._http1.give_up(from_client, now)

    def edited(self) -> bool:
        """Whether the two sides would no longer understand each other without the proxy's help."""
        if self._http1 is not None:
            return self._http1.owes_answers()
        injector = self._injector
        return injector is not None and injector.editor is not None and not injector.editor.transparent()

    def stop(self, now: float) -> None:
        """Forward all that is held, and from here on only forward."""
        if self._client_opening is not None:
            self._forward_opening(len(self._client_opening), now)
        for from_client, direction in ((True, self._requests), (False, self._responses)):
            if direction is not None:
                direction.give_up()
            if self._http1 is not None:
                self._http1.give_up(from_client, now)
        self._client_opening = self._upstream_opening = None
        self._requests = self._responses = None
        self._http1 = None
        self._tls = None
        self._joiner = None
        self.use(self._injector)

    def _choose_reader(self, opening: first_bytes.Opening, data: bytes, now: float) -> None:
        scope, link = self._scope, self._link
        link.client.speaks = opening.speaks
        link.protocol = opening.protocol
        link.prefixes += opening.prefixes
        if (
            opening.speaks == "opaque"
            and not opening.prefixes
            and (proxy_header := first_bytes.proxy_header_name(data))
        ):
            link.prefixes += (proxy_header,)
        if opening.speaks == "h2":
            floods = FloodMeter(scope, link, now)
            self._requests = Http2Direction(scope, link, True, self._calls, floods, self._to_upstream)
            self._responses = Http2Direction(scope, link, False, self._calls, floods, self._to_client)
            link.inspection = "full"
        elif opening.speaks == "http1":
            self._http1 = Http1Session(scope, link, self._calls, self._to_upstream, self._to_client)
            link.inspection = "full"
        elif opening.speaks == "tls":
            self._tls = TlsWatch()
            link.client.tls = link.client.tls or self._tls.facts
            link.inspection = "tls-only"

    def _start_upstream(self, data: bytes, forwarded: int, now: float) -> None:
        self._upstream_opening = None
        if self._link.upstream.speaks != "h2":
            self._responses = None
        self._pass(False, data, forwarded, now)

    def _forward_opening(self, until: int, now: float) -> None:
        if self._client_opening is not None and until > self._opening_forwarded:
            self._to_upstream.push(self._client_opening[self._opening_forwarded : until], now)
            self._opening_forwarded = until

    def _pass(self, from_client: bool, data: bytes, forwarded: int, now: float) -> None:
        direction = self._requests if from_client else self._responses
        if direction is not None:
            direction.feed(data, now, forwarded)
        elif self._joiner is not None:
            self._joiner.feed(from_client, data, now)
        elif self._http1 is not None and (from_client or self._link.upstream.speaks == "http1"):
            self._http1.feed(from_client, data, now, forwarded)
        else:
            (self._to_upstream if from_client else self._to_client).push(data[forwarded:] if forwarded else data, now)
            if self._tls is not None:
                self._tls.feed("client" if from_client else "upstream", data)


def _follows_settings(data: bytes) -> bool:
    """A server can send its SETTINGS before a capture that begins with the client's first bytes."""
    is_opening = first_bytes.classify_upstream(data) == "h2" and not data[4] & frames.ACK
    return not is_opening and begins_with_frame(data)
