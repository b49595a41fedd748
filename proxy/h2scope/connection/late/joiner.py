"""Finds its footing in a connection's bytes, at first and after each gap, and hands them to the ordinary readers."""

import re

from h2scope.connection.calls import Calls
from h2scope.connection.gate import Gate
from h2scope.connection.http1 import Http1Session, SwitchedProtocols
from h2scope.connection.http2 import FloodMeter, Http2Direction
from h2scope.connection.late.strays import BOUNDLESS, Strays, set_adrift
from h2scope.state.limits import InspectionError
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.wire.footing import Footing

UNRECOGNISED = "the capture missed its start, and no HTTP/2 or HTTP/1 was found in what followed"
REQUEST_LINE = re.compile(rb"(?:GET|PUT|POST|HEAD|DELETE|PATCH|OPTIONS) /[!-~]* HTTP/1\.[01]\r\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] [2-5][0-9][0-9] [ -~]*\r\n")
# Enough for three frames of the usual size, many times over.
_LONGEST_SEARCH = 1 << 20
_JUST_BEFORE = 1e-6


class Joiner:
    def __init__(self, scope: Scope, link: Link, calls: Calls, gates: tuple[Gate, Gate], now: float) -> None:
        """`gates` lead to the upstream and to the client."""
        self._scope = scope
        self._link = link
        self._calls = calls
        self._gates = gates
        self._strays = Strays(scope, link, calls, now)
        floods = FloodMeter(scope, link, now)
        # These two are by whether the client sends. A direction has a `Footing` until its frames are found.
        self._directions = {
            sends: Http2Direction(scope, link, sends, calls, floods, gates[not sends]) for sends in (True, False)
        }
        self._searches = {True: Footing(), False: Footing()}
        self._http1: Http1Session | None = None
        link.has_gaps = True
        for peer in (link.client, link.upstream):
            if link.joined_late and not peer.bytes:
                peer.last_byte_at = scope.watched_since - _JUST_BEFORE  # it has been silent for at least so long

    def take_over(self, requests: Http2Direction | None, responses: Http2Direction | None) -> None:
        """The readers that have followed the connection from its start."""
        for from_client, direction in ((True, requests), (False, responses)):
            if direction is not None:
                self._directions[from_client], direction.strays = direction, self._strays
                del self._searches[from_client]
        if requests is not None:
            self._strays.all_were_seen()

    def held_bytes(self) -> int:
        parts = (*self._directions.values(), *self._searches.values(), self._strays, self._http1)
        return sum(part.held_bytes() for part in parts if part is not None)

    def feed(self, from_client: bool, data: bytes, now: float) -> None:
        link = self._link
        first_line = REQUEST_LINE if from_client else _STATUS_LINE
        if self._http1 is None and link.client.speaks != "h2" and first_line.match(data):
            self._http1 = Http1Session(self._scope, link, self._calls, *self._gates)
            self._recognise("http1")
            if not from_client:
                self._http1.expect_answer_to(self._strays.adopt_http1(now))
        if from_client in self._searches and link.client.speaks != "http1":
            data = self._search(from_client, data, now)
        try:
            if self._http1 is not None:
                self._http1.feed(from_client, data, now)
            elif data and link.client.speaks == "h2":
                self._directions[from_client].feed(data, now)
        except SwitchedProtocols:
            raise
        except InspectionError:  # more likely a false footing than a peer's fault
            self._lose_place(from_client, now)

    def miss(self, from_client: bool, size: int | None, now: float) -> None:
        direction = self._directions[from_client]
        if from_client in self._searches or size is None or size > direction.payload_left():
            self._lose_place(from_client, now)
            return
        # It lies within one DATA frame, so no frame and no header is lost.
        if (stream := direction.passing_stream()) is not None:
            half = stream.request if from_client else stream.response
            if stream.grpc and (half.partial is not None or half.message_left < size):
                set_adrift(self._link, stream, from_client)
        direction.feed(bytes(size), now)

    def upstream_closed(self, now: float) -> None:
        if self._http1 is not None:
            self._http1.upstream_closed(now)

    def _search(self, from_client: bool, data: bytes, now: float) -> bytes:
        search = self._searches[from_client]
        skipped, data = search.skipped, search.add(data)
        if search.skipped > skipped and (self._link.client.speaks == "h2" or data):
            self._missed_frames(from_client, now)
        if data:
            del self._searches[from_client]
            direction = self._directions[from_client]
            direction.lose_place()
            direction.strays = self._strays
            self._recognise("h2")
        elif search.skipped > _LONGEST_SEARCH and not self._link.client.speaks:
            raise InspectionError(UNRECOGNISED)
        return data

    def _recognise(self, speaks: str) -> None:
        link = self._link
        if link.inspection != "full":
            link.inspection, link.protocol = "full", speaks
            self._forget_windows()
        for peer in (link.client, link.upstream):
            peer.speaks = speaks
            # Later SETTINGS are no product's mark.
            peer.opening_settings = peer.opening_settings or {}

    def _lose_place(self, from_client: bool, now: float) -> None:
        self._searches[from_client] = Footing()
        self._http1 = None
        self._missed_frames(from_client, now)

    def _missed_frames(self, from_client: bool, now: float) -> None:
        """They may have ended any call, answered a PING or opened a window."""
        self._strays.interrupt(from_client, now)
        self._link.listener.missed_at = now
        self._link.peer("upstream" if from_client else "client").unanswered_ping_at = 0.0
        self._link.prompted_at = self._link.starved_at = 0.0
        self._forget_windows()

    def _forget_windows(self) -> None:
        for peer in (self._link.client, self._link.upstream):
            peer.send_window = peer.initial_window = peer.acknowledged_window = BOUNDLESS
