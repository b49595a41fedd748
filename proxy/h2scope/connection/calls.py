"""The calls on one connection. Only this module opens, changes and ends a `Stream`.

It is shown HEADERS and DATA as the receiver gets them: straight from the scanner, or from the editor once a fault lets
them go. So a call's record always describes what the client experienced.
"""

from typing import Final

from msgspec import structs

from h2scope.connection import outcomes, reports
from h2scope.connection.dialect import HttpAnswer
from h2scope.connection.interpreter import Interpreter, path_of
from h2scope.connection.messages import MessageTracker
from h2scope.connection.observer import freeze_call, freeze_link
from h2scope.events import EndKind, Sender, Side
from h2scope.state.frame_ring import FROM_CLIENT
from h2scope.state.limits import LimitExceeded
from h2scope.state.link import Link, Peer
from h2scope.state.observations import Ended, Failed, SeenLink, SentGoaway, Succeeded, WentAway
from h2scope.state.stream import Route, Stream
from h2scope.wire import codes, frames, grpc
from h2scope.wire.flaws import Flaw, flaws_of
from h2scope.wire.headers import Head

_RECENT_STREAMS: Final = 256
_HTTP_BODY_PEEK: Final = 1024
# A request that is refused for its headers is refused at once, so only those of the latest streams are kept.
_KEPT_IDS: Final = 16
_LARGEST_KEPT_HEAD: Final = 8192


class Calls:
    def __init__(self, interpreter: Interpreter, link: Link) -> None:
        self.interpreter = interpreter
        scope = self._scope = interpreter.scope
        self._link = link
        self._open = link.streams
        self._messages = MessageTracker(scope, link, interpreter.readers)
        self._most_streams: int = scope.limits.streams
        self._most_total: int = scope.limits.total_streams
        # Ended calls, for the frames that follow an ending: those with a half still open, then two generations.
        self._lingering: dict[int, Stream] = {}
        self._recent: dict[int, Stream] = {}
        self._older: dict[int, Stream] = {}
        # Of plain HTTP calls, until they end: the response's head and the start of its body.
        self._answers: dict[int, tuple[Head, bytearray]] = {}
        self._grpc_routes: dict[bytes, Route] = {}
        # Those of the latest request. Calls that have the same ones share the list.
        self._header_names: list[bytes] = []
        self._heads: list[Head | None] = [None] * _KEPT_IDS

    def find(self, stream_id: int) -> Stream | None:
        stream = self._open.get(stream_id)
        if stream is not None:
            return stream
        return self._lingering.get(stream_id) or self._recent.get(stream_id) or self._older.get(stream_id)

    def is_live(self, stream_id: int) -> bool:
        """Whether either side may still send on it."""
        return stream_id in self._open or stream_id in self._lingering

    def forget_old(self) -> None:
        self._older = self._recent
        self._recent = {}

    def tidy(self, now: float) -> None:
        self.forget_old()
        if now - self._link.last_call_at > 1.0:
            self._heads = [None] * _KEPT_IDS

    def open(self, stream_id: int, head: Head, ended: bool, now: float) -> Stream:
        link = self._link
        if len(self._open) + len(self._lingering) >= self._most_streams:
            raise LimitExceeded("streams")
        if self._scope.open_streams >= self._most_total:
            raise LimitExceeded("total_streams")
        route = head.route
        if route is None:
            route = self._look_up(head, now)
        stream = Stream(stream_id, route, head.method, now)
        stream.path = head.path
        stream.timeout = head.timeout
        request = stream.request
        request.started = True
        request.ended = ended
        request.encoding = head.encoding
        request.header_bytes = head.size
        if not route.grpc:
            request.message_size = head.length
        if head.names is not self._header_names and head.names != self._header_names:
            self._header_names = head.names
        stream.header_names = self._header_names
        stream.authority = head.authority
        self._heads[stream_id % _KEPT_IDS] = head if head.size <= _LARGEST_KEPT_HEAD else None
        link.client.software = head.software
        link.client.content_type = head.content_type
        link.last_stream_id = stream_id
        link.calls += 1
        link.listener.open_calls += 1
        self._open[stream_id] = stream
        stream.number = link.calls
        stream.siblings = len(self._open)
        stream.crowd = link.listener.open_calls
        self._scope.open_streams += 1
        if not route.grpc:
            self._tell_http_request(stream, head, now)
        elif not route.long_lived:
            stream.in_flight = True
            self._scope.calls_in_flight += 1
        return stream

    def refuse_if_draining(self, stream: Stream, now: float) -> None:
        """For a call that was on its way when the GOAWAY was sent."""
        sent = self._link.upstream.goaway
        if sent is not None and stream.id > sent.last_stream:
            self.end(stream, "goaway", "upstream" if sent.rule is None else "proxy", now, sent.code, sent.rule)

    def headers(self, stream: Stream, from_client: bool, head: Head, ended: bool, now: float, rule: str | None) -> None:
        """Any header block but a request's first. `rule` marks one that a fault made."""
        half = stream.request if from_client else stream.response
        half.header_bytes = head.size
        if not from_client and stream.ending is None:
            if head.http_status >= 200 or head.http_status == 101 or not (half.started or head.http_status):
                self._start_response(stream, head, rule)
            if head.status >= 0:
                stream.status = head.status
                stream.message = head.message
            elif stream.grpc and half.started and stream.http_status != 200:
                # A gRPC client gives up on seeing this, without waiting for the body.
                self.end(stream, "http", "upstream" if rule is None else "proxy", now, None, rule)
        # What only ends a call, as an error page does, does not break its silence: a timer is known by that silence.
        if ended:
            self.end_half(stream, from_client, now, rule)
        elif stream.ending is None and (from_client or stream.http_status < 400):
            half.last_at = now

    def charge(self, stream: Stream | None, from_client: bool, length: int, now: float) -> None:
        """The start of a DATA frame of `length` bytes, padding included."""
        sender = self._link.client if from_client else self._link.upstream
        sender.send_window -= length
        if sender.send_window < 0 and length > 0:
            self.violation(sender, "it sent DATA past the connection's flow-control window")
        if stream is None:
            return
        half = stream.request if from_client else stream.response
        half.credit -= length
        if half.ended:
            half.overran = True
            self.violation(sender, f"it sent DATA on stream {stream.id} after its own END_STREAM")
        receiver = self._link.upstream if from_client else self._link.client
        window = max(receiver.initial_window, receiver.acknowledged_window)
        if window + half.credit < 0 and length > 0 and len(receiver.unacknowledged) < 2:
            self.violation(sender, f"it sent DATA past the flow-control window of stream {stream.id}")

    def body(self, stream: Stream, from_client: bool, data: bytes, start: int, end: int, now: float) -> None:
        half = stream.request if from_client else stream.response
        if end > start and (from_client or stream.http_status < 400):
            half.last_at = now
        half.bytes += end - start
        if stream.grpc:
            if stream.ending is None and (from_client or not half.opaque):
                self._messages.feed(stream, half, data, start, end, now)
                if stream.in_flight and not from_client and half.message_left == 0:
                    self._scope.reply_seconds += (now - stream.opened_at - self._scope.reply_seconds) / 16
                    self._land(stream)
        elif not from_client and stream.id in self._answers:
            peeked = self._answers[stream.id][1]
            if stream.http_status >= 400 or stream.wants_body:
                peeked += data[start : min(end, start + _HTTP_BODY_PEEK - len(peeked))]

    def end_half(self, stream: Stream, from_client: bool, now: float, rule: str | None) -> None:
        if from_client:
            stream.request.ended = True
        else:
            stream.response.ended = True
            if stream.id in self._open:
                self._finish(stream, now, rule)
                return
        if stream.request.ended and stream.response.ended and stream.id in self._lingering:
            self._remember(self._lingering.pop(stream.id))

    def reset(self, stream_id: int, by: Sender, code: int, now: float, rule: str | None) -> None:
        if stream_id in self._open:
            self.end(self._open[stream_id], "rst_stream", by, now, code, rule)
            return
        if stream_id in self._lingering:
            self._remember(self._lingering.pop(stream_id))
        stream = self.find(stream_id) if by == "client" and code == codes.ENHANCE_YOUR_CALM else None
        if stream is not None and stream.status == codes.OK:
            # The client turns down a response that had already passed in full.
            link = self._link
            ending = outcomes.ending_of(
                link, self.interpreter.library_of(link), stream, "rst_stream", by, code, rule, now
            )
            frozen = freeze_link(self.interpreter, link)
            self._scope.observe(freeze_call(Ended, link, frozen, stream, now, (), ending=ending))

    def report_reset(
        self, stream_id: int, by: Sender, code: int, now: float, rule: str | None, to: Side | None, tidying: bool
    ) -> None:
        """`tidying`: it only follows an ending that has happened or is on its way."""
        link, library = self._link, self.interpreter.library_of(self._link)
        event = reports.reset_event(link, library, stream_id, self.find(stream_id), by, code, now, rule, to, tidying)
        self._scope.emit(event, now, link)

    def goaway(self, side: Side, sent: SentGoaway, now: float) -> None:
        """`side` sent it, or a fault did in its name."""
        link = self._link
        refused: list[Stream] = []
        if side == "upstream":
            for stream in reversed(self._open.values()):
                if stream.id <= sent.last_stream:
                    break
                refused.append(stream)
            refused.reverse()
        event = reports.goaway_event(link, self.interpreter.library_of(link), side, sent, refused, now)
        self._scope.emit(event, now, link)
        before = link.peer(side).goaway
        # A drain may give its reason only in its first GOAWAY.
        debug = sent.debug or (before.debug if before is not None and before.code == sent.code else "")
        link.peer(side).goaway = structs.replace(sent, debug=debug)
        frozen = freeze_link(self.interpreter, link)
        latest = link.streams.get(link.last_stream_id)
        request = (self._flaws(latest), self._largest_head(latest, now))
        self._scope.observe(WentAway(side, sent, event.routine, *request, at=now, place=link.place(), link=frozen))
        for stream in refused:
            self.end(stream, "goaway", event.from_, now, sent.code, sent.rule, frozen)

    def end_all(self, how: EndKind, by: Sender, now: float, rule: str | None) -> None:
        frozen = freeze_link(self.interpreter, self._link) if self._open else None
        for stream in list(self._open.values()):
            self.end(stream, how, by, now, None, rule, frozen)

    def end(
        self, stream: Stream, how: EndKind, by: Sender, now: float, code: int | None, rule: str | None,
        frozen: SeenLink | None = None,
    ) -> None:  # fmt: skip
        """Every ending but a good one that nobody asked to see. Calls that end together share one `frozen` link."""
        link, scope = self._link, self._scope
        self._retire(stream, how == "trailers" or how == "http" or how == "end_stream")
        if not stream.grpc:
            self._tell_http_response(stream, now)
        ending = outcomes.ending_of(link, self.interpreter.library_of(link), stream, how, by, code, rule, now)
        stream.ending = ending
        if how != "unseen":
            self._count(stream, ending.status, now)
        reader = self.interpreter.readers.get(stream.route)
        if reader is not None:
            try:
                reader.ended(link, stream, ending)
            except Exception as error:
                scope.internal_error("dialect", error, now, link)
        went_wrong = ending.status != codes.OK and how != "unseen"
        if went_wrong or scope.log_calls:
            scope.emit(reports.call_event(scope, link, stream, ending), now, link)
        if went_wrong and ending.routine:
            frozen = frozen or freeze_link(self.interpreter, link)
            scope.observe(freeze_call(Ended, link, frozen, stream, now, (), ending=ending))
        elif went_wrong or (how == "http" and stream.http_status >= 400 and stream.message != ""):
            frozen = frozen or freeze_link(self.interpreter, link)
            scope.observe(freeze_call(Failed, link, frozen, stream, now, self._flaws(stream), ending=ending))

    def violation(self, peer: Peer, what: str) -> None:
        if not peer.violation:
            peer.violation = what

    def _flaws(self, stream: Stream | None) -> tuple[Flaw, ...]:
        if stream is None or self._link.client.speaks != "h2" or self._link.last_stream_id - stream.id >= _KEPT_IDS:
            return ()
        head = self._heads[stream.id % _KEPT_IDS]
        return () if head is None else flaws_of(head.fields, stream.grpc)

    def _largest_head(self, latest: Stream | None, now: float) -> int:
        """The size of the largest header block that the client sent just before, and that got no answer."""
        sizes: dict[int, int] = {}
        for stream, kind, _, length, origin, at in self._link.frames.headers():
            if kind in (frames.HEADERS, frames.CONTINUATION) and abs(now - at) < 1:
                sizes[stream] = sizes.get(stream, 0) + length if origin == FROM_CLIENT else 0
        if latest is not None and sizes.get(latest.id):
            sizes[latest.id] = latest.request.header_bytes
        return max(sizes.values(), default=0)

    def _finish(self, stream: Stream, now: float, rule: str | None) -> None:
        if stream.status == codes.OK and stream.grpc and stream.notes is None and not self._scope.log_calls:
            self._retire(stream, True)
            self._count(stream, codes.OK, now)
            return
        how: EndKind = "trailers" if stream.status >= 0 else "end_stream" if stream.grpc else "http"
        self.end(stream, how, "upstream" if rule is None else "proxy", now, None, rule)

    def _retire(self, stream: Stream, may_linger: bool) -> None:
        del self._open[stream.id]
        self._scope.open_streams -= 1
        self._link.listener.open_calls -= 1
        self._land(stream)
        if may_linger and not (stream.request.ended and stream.response.ended):
            self._lingering[stream.id] = stream
        else:
            self._remember(stream)

    def _land(self, stream: Stream) -> None:
        if stream.in_flight:
            stream.in_flight = False
            self._scope.calls_in_flight -= 1

    def _remember(self, stream: Stream) -> None:
        stream.request.partial = None
        stream.response.partial = None
        if len(self._recent) >= _RECENT_STREAMS:
            self.forget_old()
        self._recent[stream.id] = stream

    def _count(self, stream: Stream, status: int, now: float) -> None:
        route, link = stream.route, self._link
        if not stream.grpc:
            route.outcomes[stream.http_status // 100] += 1
        else:
            route.outcomes[status if status < len(route.outcomes) else codes.UNKNOWN] += 1
        if status == codes.OK and (stream.http_status < 400 or stream.message == ""):
            route.last_ok_at = now
            link.listener.successes = None
            if stream.http_status < 400:
                route.is_served = True
                if route.wants_sample(stream, now - link.sampled_at >= 1.0, now):
                    link.sampled_at = now
                    frozen = freeze_link(self.interpreter, link)
                    self._scope.observe(freeze_call(Succeeded, link, frozen, stream, now, self._flaws(stream)))
        if not stream.long_lived and stream.request.messages <= 1 and stream.response.messages <= 1:
            route.time_call(now - stream.opened_at)

    def _start_response(self, stream: Stream, head: Head, rule: str | None) -> None:
        response = stream.response
        response.started = True
        response.encoding = head.encoding
        response.opaque = not head.grpc
        stream.http_status = head.http_status
        stream.content_type = head.content_type
        stream.accepts = head.accepts
        if rule is None:
            upstream = self._link.upstream
            self._link.answered = True
            if head.software:
                upstream.software = head.software
            if head.via:
                upstream.via = head.via
        if not stream.grpc:
            stream.message = head.message
            self._answers[stream.id] = (head, bytearray())

    def _look_up(self, head: Head, now: float) -> Route:
        route = self._grpc_routes.get(head.target) if head.grpc else None
        if route is not None:
            head.path = head.method = route.name
        else:
            head.path = path_of(head.target)
            head.method = self.interpreter.method_of(head.path, head.grpc)
            route = self.interpreter.route_of(self._link, head.method, head.grpc, now)
            if head.grpc and route.name.encode() == head.target:
                self._grpc_routes[head.target] = route
        head.route = route
        return route

    def _tell_http_request(self, stream: Stream, head: Head, now: float) -> None:
        try:
            dialect = self.interpreter.dialect_of(stream.path)
            if dialect is not None:
                dialect.http_request(stream, head.target.partition(b"?")[2])
        except Exception as error:
            self._scope.internal_error("dialect", error, now, self._link)

    def _tell_http_response(self, stream: Stream, now: float) -> None:
        if stream.id not in self._answers:
            return
        head, body = self._answers.pop(stream.id)
        try:
            dialect = self.interpreter.dialect_of(stream.path)
            if dialect is not None:
                headers = {field[0]: field[1] for field in head.fields}
                # Most HTTP clients ask for gzip, and get even their errors in it.
                encoding = headers.get(b"content-encoding", b"").decode("latin-1")
                unzipped = grpc.unzip(bytes(body), encoding, _HTTP_BODY_PEEK)
                answer = HttpAnswer(stream.http_status, headers, bytes(body) if unzipped is None else unzipped[0])
                dialect.http_response(self._link, stream, answer, now)
        except Exception as error:
            self._scope.internal_error("dialect", error, now, self._link)
