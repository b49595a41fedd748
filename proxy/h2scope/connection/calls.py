"""The calls on one connection. Only this module opens, changes and ends a `Stream`.

It is shown HEADERS and DATA as the receiver gets them: straight from the scanner, or from the editor once a fault lets
them go. So a call's record always describes what the client experienced.
"""

from collections.abc import Iterator
from typing import Final

from msgspec import structs

from h2scope.connection import outcomes, reports
from h2scope.connection.dialect import HttpAnswer
from h2scope.connection.interpreter import Interpreter, path_of
from h2scope.connection.messages import MessageTracker
from h2scope.connection.observer import freeze_call, freeze_link
from h2scope.connection.recall import STREAM_BYTES, Recall
from h2scope.events import EndKind, Sender, Side
from h2scope.state.callers import caller_of
from h2scope.state.frame_ring import FROM_CLIENT
from h2scope.state.link import Link, Peer
from h2scope.state.observations import Ended, Failed, SeenLink, SentGoaway, Succeeded, WentAway
from h2scope.state.stream import Route, Stream
from h2scope.wire import codes, frames, grpc
from h2scope.wire.flaws import Flaw, flaws_of
from h2scope.wire.headers import Head
from h2scope.wire.paths import without_echoes

_HTTP_BODY_PEEK: Final = 1024
_NAME_OVERHEAD: Final = 40
_ENDED_AT_ONCE: Final = 8


class Calls:
    def __init__(self, interpreter: Interpreter, link: Link) -> None:
        self.interpreter = interpreter
        scope = self._scope = interpreter.scope
        self._link = link
        self._open = link.streams
        self._messages = MessageTracker(scope, link, interpreter.readers)
        self._most_streams: int = scope.limits.streams
        self._most_total: int = scope.limits.total_streams
        self.recall = Recall(link)
        # Of plain HTTP calls, until they end: the response's head and the start of its body.
        self._answers: dict[int, tuple[Head, bytearray]] = {}
        # Those of the latest request. Calls that have the same ones share the list.
        self._header_names: list[bytes] = []
        # The open call that was last looked for, since a call's frames mostly come one after another.
        self._latest: Stream | None = None

    def find(self, stream_id: int) -> Stream | None:
        stream = self._latest
        if stream is None or stream.id != stream_id:
            stream = self._latest = self._open.get(stream_id)
        return self.recall.find(stream_id) if stream is None else stream

    def is_live(self, stream_id: int) -> bool:
        """Whether either side may still send on it."""
        return stream_id in self._open or stream_id in self.recall.lingering

    def limit_reached(self) -> str:
        """The limit that one more call would pass, if any."""
        if len(self._open) + len(self.recall.lingering) >= self._most_streams:
            return "streams"
        return "total_streams" if self._scope.open_streams >= self._most_total else ""

    def pass_over(self, stream_id: int, limit: str, now: float) -> None:
        link = self._link
        link.unfollowed_from = link.unfollowed_from or stream_id
        link.last_stream_id = stream_id
        link.calls += 1
        self._scope.passed_limit(limit, "further calls are not followed, but their resets are logged", now, link)

    def open(self, stream_id: int, head: Head, ended: bool, now: float) -> Stream:
        link = self._link
        route = head.route
        if route is None:
            route = self._look_up(head, now)
        if link.calls == 0 or head.software != link.client.software:
            link.client.software = head.software
            link.caller = caller_of(link.client.address, link.client.tls, head.software, link.listener.client_label)
        stream = Stream(stream_id, route, head.method, link.caller, now)
        stream.path = head.path
        stream.timeout = head.timeout
        request = stream.request
        request.started = True
        request.ended = ended
        request.encoding = head.encoding
        request.header_bytes = head.size
        if not route.grpc:
            request.message_size = head.length
        own_bytes = len(head.path)
        if head.names is not self._header_names and head.names != self._header_names:
            self._header_names = head.names
            own_bytes += sum([len(name) + _NAME_OVERHEAD for name in head.names])
        if own_bytes > STREAM_BYTES:
            self._link.keep(stream, own_bytes)
        if self.limit_reached():
            self._link.keep(stream, STREAM_BYTES)
        stream.header_names = self._header_names
        stream.authority = head.authority
        stream.traceparent = head.traceparent
        stream.request_id = head.request_id
        self.recall.keep_head(stream_id, head)
        link.client.content_type = head.content_type
        link.last_stream_id = stream_id
        link.calls += 1
        link.listener.open_calls += 1
        self._open[stream_id] = self._latest = stream
        stream.number = link.calls
        stream.siblings = len(self._open)
        stream.crowd = link.listener.open_calls
        stream.ended_before = link.listener.ended_calls
        self._scope.open_streams += 1
        if not route.grpc:
            self._tell_http_request(stream, head, now)
        elif not route.long_lived:
            stream.in_flight = True
            self._scope.calls_in_flight += 1
        if stream.is_watch:
            self._scope.usage.open_watch(link, stream, stream.prefix)
        return stream

    def identify(self, stream: Stream, route: Route) -> None:
        """For an open gRPC call whose method was unknown."""
        stream.route = route
        stream.method = stream.path = route.name
        stream.long_lived, stream.work, stream.is_watch = route.long_lived, route.work, route.is_watch
        if stream.is_watch:
            self._scope.usage.open_watch(self._link, stream, stream.prefix)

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
                self._start_response(stream, head, now, rule)
            if head.status >= 0:
                stream.status = head.status
                stream.message = self._status_text(stream, head)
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
        link = self._link
        sender = link.client if from_client else link.upstream
        sender.send_window -= length
        if from_client and length > 0 and link.prompted_at == 0.0 and link.upstream.unanswered_ping_at == 0.0:
            link.prompted_at = now
        elif not from_client and sender.send_window <= 0:
            link.starved_at = now
        if sender.send_window < 0 and length > 0:
            self.violation(sender, "it sent DATA past the connection's flow-control window")
        if stream is None:
            return
        half = stream.request if from_client else stream.response
        half.credit -= length
        if half.ended:
            half.overran = True
            self.violation(sender, f"it sent DATA on stream {stream.id} after its own END_STREAM")
        receiver = link.upstream if from_client else link.client
        window = max(receiver.initial_window, receiver.acknowledged_window)
        if not from_client and window + half.credit <= 0:
            stream.starved_at = now
        if window + half.credit < 0 and length > 0 and len(receiver.unacknowledged) < 2:
            self.violation(sender, f"it sent DATA past the flow-control window of stream {stream.id}")

    def body(self, stream: Stream, from_client: bool, data: bytes, start: int, end: int, now: float) -> None:
        half = stream.request if from_client else stream.response
        if end > start and (from_client or stream.http_status < 400):
            half.last_at = now
        half.bytes += end - start
        if stream.grpc:
            if stream.ending is None and not half.opaque:
                self._messages.feed(stream, half, data, start, end, now)
                if stream.in_flight and not from_client and half.message_left == 0:
                    self._scope.reply_seconds += (now - stream.opened_at - self._scope.reply_seconds) / 16
                    self._land(stream)
        elif not from_client and stream.id in self._answers:
            peeked = self._answers[stream.id][1]
            if stream.http_status >= 400 or stream.wants_body:
                peeked += data[start : min(end, start + _HTTP_BODY_PEEK - len(peeked))]

    def offer(self, stream: Stream | None, from_client: bool, payload: bytes, now: float) -> None:
        """DATA on its way into the editor."""
        if stream is not None:
            self._messages.offer(stream, from_client, payload, now)

    def end_half(self, stream: Stream, from_client: bool, now: float, rule: str | None) -> None:
        if from_client:
            stream.request.ended = True
        else:
            stream.response.ended = True
            if stream.id in self._open:
                self._finish(stream, now, rule)
                return
        if stream.request.ended and stream.response.ended:
            self.recall.stop_lingering(stream.id)

    def reset(self, stream_id: int, by: Sender, code: int, now: float, rule: str | None) -> None:
        if stream_id in self._open:
            self.end(self._open[stream_id], "rst_stream", by, now, code, rule)
            return
        self.recall.stop_lingering(stream_id)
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
        if side == "upstream" and link.has_gaps:  # its calls were not met in the order of their ids
            refused = [self._open[number] for number in sorted(self._open) if number > sent.last_stream]
        elif side == "upstream":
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
        self._end_together(refused, "goaway", event.from_, now, sent.code, sent.rule, frozen)

    def end_all(self, how: EndKind, by: Sender, now: float, rule: str | None) -> None:
        if self._open:
            frozen = freeze_link(self.interpreter, self._link)
            self._end_together(list(self._open.values()), how, by, now, None, rule, frozen)
        if how == "unseen":
            self.recall.lingering = {}

    def end(self, stream: Stream, how: EndKind, by: Sender, now: float, code: int | None, rule: str | None) -> None:
        """Every ending but a good one that nobody asked to see."""
        self._conclude(stream, how, by, now, code, rule, None)

    def violation(self, peer: Peer, what: str) -> None:
        # With bytes missing, windows and settings are unknown, and a frame may have been misread.
        if not peer.violation and not self._link.has_gaps:
            peer.violation = what

    def _end_together(
        self, streams: list[Stream], how: EndKind, by: Sender, now: float, code: int | None, rule: str | None,
        frozen: SeenLink,
    ) -> None:  # fmt: skip
        """A crowd stops being open at once. Its calls are counted and logged later, so that no traffic waits."""
        if len(streams) <= _ENDED_AT_ONCE:
            for stream in streams:
                self._conclude(stream, how, by, now, code, rule, frozen)
            return
        link = self._link
        meanwhile = outcomes.ending_of(link, self.interpreter.library_of(link), streams[0], how, by, code, rule, now)
        for stream in streams:
            self._take_off(stream)
            stream.ending = meanwhile
        self.recall.add_crowd(streams)
        streams.reverse()
        self._scope.later(self._conclude_each(streams, how, by, now, code, rule, frozen))

    def _conclude_each(
        self, streams: list[Stream], how: EndKind, by: Sender, now: float, code: int | None, rule: str | None,
        frozen: SeenLink,
    ) -> Iterator[None]:  # fmt: skip
        while streams:
            stream = streams.pop()
            self._scope.open_streams -= 1
            self._tell_of_end(stream, how, by, now, code, rule, frozen)
            self.recall.slim(stream)
            yield

    def _conclude(
        self, stream: Stream, how: EndKind, by: Sender, now: float, code: int | None, rule: str | None,
        frozen: SeenLink | None,
    ) -> None:  # fmt: skip
        self._take_off(stream)
        self._scope.open_streams -= 1
        self._tell_of_end(stream, how, by, now, code, rule, frozen)
        self.recall.add(stream, how == "trailers" or how == "http" or how == "end_stream")

    def _tell_of_end(
        self, stream: Stream, how: EndKind, by: Sender, now: float, code: int | None, rule: str | None,
        frozen: SeenLink | None,
    ) -> None:  # fmt: skip
        """Calls that end together share one `frozen` link."""
        link, scope = self._link, self._scope
        if not stream.grpc:
            self._tell_http_response(stream, now)
        ending = outcomes.ending_of(link, self.interpreter.library_of(link), stream, how, by, code, rule, now)
        stream.ending = ending
        if how != "unseen":
            self._count(stream, ending.status, ending.routine, now)
        else:
            scope.usage.catch_up(link, [stream])
        if stream.watches is not None:
            scope.usage.close_watches(link, stream)
        reader = self.interpreter.readers.get(stream.route)
        if reader is not None:
            try:
                reader.ended(link, stream, ending)
            except Exception as error:
                scope.internal_error("dialect", error, now, link)
        went_wrong = not ending.went_well() and how != "unseen"
        if went_wrong or scope.log_calls:
            scope.emit(reports.call_event(scope, link, stream, ending), now, link)
        if scope.taps and how != "unseen":
            reports.tell_taps(scope, link, stream, ending)
        if went_wrong and ending.routine:
            frozen = frozen or freeze_link(self.interpreter, link)
            scope.observe(freeze_call(Ended, link, frozen, stream, now, (), ending=ending))
        elif went_wrong or (how == "http" and stream.http_status >= 400 and stream.message != ""):
            frozen = frozen or freeze_link(self.interpreter, link)
            scope.observe(freeze_call(Failed, link, frozen, stream, now, self._flaws(stream), ending=ending))

    def _flaws(self, stream: Stream | None) -> tuple[Flaw, ...]:
        head = self._request_of(stream) if stream is not None and self._link.client.speaks == "h2" else None
        return () if head is None or head.is_partial else flaws_of(head.fields, head.grpc)

    def _status_text(self, stream: Stream, answer: Head) -> str:
        if not answer.message:
            return ""
        head = self._request_of(stream)
        return without_echoes(answer.message, stream.path, stream.method, () if head is None else head.fields)

    def _request_of(self, stream: Stream) -> Head | None:
        return self.recall.head_of(stream.id)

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
        scope = self._scope
        is_plain = stream.status == codes.OK or (stream.status == codes.UNSEEN and stream.message == "")
        is_plain = is_plain and stream.grpc and stream.notes is None and stream.watches is None
        if is_plain and not scope.log_calls and not (scope.taps and reports.is_tapped(scope, self._link, stream, now)):
            self._take_off(stream)
            scope.open_streams -= 1
            self._count(stream, stream.status, True, now)
            self.recall.add(stream, True)
            return
        how: EndKind = "trailers" if stream.status >= 0 else "end_stream" if stream.grpc else "http"
        if how == "end_stream" and stream.method == codes.UNKNOWN_METHOD and stream.response.messages == 0:
            # It need not have been gRPC at all, unless it has no body either, on a connection that carries gRPC.
            how = how if self._link.carries_grpc and stream.response.bytes == 0 else "unseen"
        self.end(stream, how, "upstream" if rule is None else "proxy", now, None, rule)

    def _take_off(self, stream: Stream) -> None:
        del self._open[stream.id]
        self._latest = None
        self._link.listener.open_calls -= 1
        self._land(stream)

    def _land(self, stream: Stream) -> None:
        if stream.in_flight:
            stream.in_flight = False
            self._scope.calls_in_flight -= 1

    def _count(self, stream: Stream, status: int, is_routine: bool, now: float) -> None:
        route, link, may_have_failed = stream.route, self._link, False
        if status == codes.UNSEEN:
            may_have_failed = stream.response.bytes == 0 and stream.method != codes.UNKNOWN_METHOD
            route.unseen += 1
            route.unseen_failures += 0 if is_routine else 1
            status = codes.OK if is_routine else status
        elif not stream.grpc:
            route.outcomes[stream.http_status // 100] += 1
        else:
            outcome = status if status < len(route.outcomes) else codes.UNKNOWN
            route.outcomes[outcome] = route.outcomes[outcome] + 1
        # It is no error when the client ends a stream that never ends otherwise.
        self._scope.usage.count(link, stream, status != codes.OK and not (stream.long_lived and is_routine), now)
        if status == codes.OK and not may_have_failed and (stream.http_status < 400 or stream.message == ""):
            route.last_ok_at = now
            link.listener.successes = None
            if stream.http_status < 400:
                route.is_served = True
                if not stream.is_late() and route.wants_sample(stream, now - link.sampled_at >= 1.0, now):
                    link.sampled_at = now
                    frozen = freeze_link(self.interpreter, link)
                    self._scope.observe(freeze_call(Succeeded, link, frozen, stream, now, self._flaws(stream)))
        if stream.is_short():
            route.time_call(now - stream.opened_at)

    def _start_response(self, stream: Stream, head: Head, now: float, rule: str | None) -> None:
        stream.answered_at = now
        stream.link_starved = self._link.starved
        if stream.opened_at <= self._link.prompted_at <= stream.request.last_at:
            self._link.prompted_at = 0.0  # its PING would have come first, so there will be none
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
            stream.message = self._status_text(stream, head)
            self._answers[stream.id] = (head, bytearray())
            if head.size > STREAM_BYTES:
                self._link.keep(stream, head.size)

    def _look_up(self, head: Head, now: float) -> Route:
        route = self._link.listener.grpc_routes.get(head.target) if head.grpc else None
        if route is not None:
            head.path = head.method = route.name
        else:
            head.path = path_of(head.target)
            head.method = self.interpreter.method_of(head.path, head.grpc)
            route = self.interpreter.route_of(self._link, head.method, head.grpc, now)
            if head.grpc and route.name.encode() == head.target:
                self._link.listener.grpc_routes[head.target] = route
        head.route = route
        return route

    def _tell_http_request(self, stream: Stream, head: Head, now: float) -> None:
        stream.verb = head.verb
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
