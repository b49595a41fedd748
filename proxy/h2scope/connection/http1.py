"""HTTP/1 on the same port, such as a health check or a JSON API. h11 reads a copy; the bytes pass as they came."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import h11

from h2scope.connection.calls import Calls
from h2scope.connection.gate import Gate
from h2scope.state.limits import InspectionError, LimitExceeded
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.wire.headers import Field, Head

# h11 copies what is left of its input whenever it is asked where a message ended.
_SLICE = 16_384
# As many bytes as take the effort of one HTTP/2 frame.
_HEAD_BYTES_AN_EFFORT = 32
_BODY_BYTES_AN_EFFORT = 256
_EXCHANGE_BYTES = 256


class SwitchedProtocols(InspectionError):
    """The peers agreed to leave HTTP/1, which is nobody's fault."""


@dataclass
class _RoundTrip:
    stream: Stream
    verb: bytes
    upgrade: bool
    # A fault keeps the request from the upstream, or the upstream's response from the client.
    request_withheld: bool = False
    response_withheld: bool = False
    upstream_done: bool = False
    # How much of the response has been written. A fault can keep that from the client for a while, or for good.
    begun: bool = False
    answered: bool = False
    # What a fault says in the response's place, with the rule's name.
    answer: tuple[Head, bytes, bytes, str] | None = None


class _Reader:
    """One direction: a parser for the current message, and the bytes that it has been given but not yet passed on."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.parser: h11.Connection | None = None
        self.in_body = False
        self.unparsed = b""
        self.forwarded = 0


class Http1Session:
    def __init__(self, scope: Scope, link: Link, calls: Calls, to_upstream: Gate, to_client: Gate) -> None:
        self._scope = scope
        self._link = link
        self._calls = calls
        self._requests = _Reader(to_upstream)
        self._responses = _Reader(to_client)
        self._exchanges: deque[_RoundTrip] = deque()
        self._sending: _RoundTrip | None = None
        self._now = 0.0
        # What `calls` is to be told of the response's bytes that are parsed and not yet pushed.
        self._untold: list[Callable[[float], None]] = []
        # Set while rules are armed. The first is told of each request, and the second of each moment.
        self.plan: Callable[[Stream, Head], None] | None = None
        self.at_moment: Callable[[str, Stream], None] | None = None

    def feed(self, from_client: bool, data: bytes, now: float, forwarded: int = 0) -> None:
        self._now = now
        reader = self._requests if from_client else self._responses
        reader.forwarded += forwarded
        for at in range(0, len(data), _SLICE):
            piece = data[at : at + _SLICE]
            reader.unparsed += piece
            try:
                self._parse(reader, piece)
            except Exception:
                reader.unparsed += data[at + _SLICE :]
                raise
        # Only a head that a rule may want waits for its end.
        if not self._withheld(reader) and (reader.in_body or self.plan is None):
            reader.gate.push(reader.unparsed[reader.forwarded :], now)
            reader.forwarded = len(reader.unparsed)

    def expect_answer_to(self, stream: Stream) -> None:
        """Its request passed unseen."""
        self._exchanges.append(_RoundTrip(stream, b"GET", False))

    def bytes_for(self, from_client: bool, effort: int) -> int:
        in_body = (self._requests if from_client else self._responses).in_body
        return effort * (_BODY_BYTES_AN_EFFORT if in_body else _HEAD_BYTES_AN_EFFORT)

    def held_bytes(self) -> int:
        """h11 has a copy of all that it has yet to parse."""
        unparsed = len(self._requests.unparsed) + len(self._responses.unparsed)
        return 2 * unparsed + len(self._exchanges) * _EXCHANGE_BYTES

    def give_up(self, from_client: bool, now: float) -> None:
        reader = self._requests if from_client else self._responses
        if not self._withheld(reader):
            reader.gate.push(reader.unparsed[reader.forwarded :], now)
        reader.unparsed, reader.forwarded = b"", 0

    def upstream_closed(self, now: float) -> None:
        """A response with no length ends here."""
        parser = self._responses.parser
        if parser is None or not self._responses.in_body:
            return
        self._now = now
        parser.receive_data(b"")
        try:
            if isinstance(parser.next_event(), h11.EndOfMessage):
                self._on_response_end()
        except h11.RemoteProtocolError:
            pass  # cut short: the close ends the call

    def owes_answers(self) -> bool:
        sending = self._sending is not None and self._sending.request_withheld
        return sending or any(exchange.response_withheld for exchange in self._exchanges)

    def withhold(self, stream: Stream) -> bool:
        """Keep the upstream's answer from the client, and the request from the upstream if it has not gone yet."""
        exchange = self._exchange_of(stream)
        if exchange is None or exchange.begun:
            return False
        exchange.response_withheld = True
        if exchange is self._sending and not self._requests.in_body:
            exchange.request_withheld = exchange.upstream_done = True
        return True

    def answer(self, stream: Stream, status: int, fields: list[Field], body: bytes, rule: str, now: float) -> None:
        exchange = self._exchange_of(stream)
        if exchange is None or not self.withhold(stream):
            return
        self._now = now
        lines = [b"HTTP/1.1 %d %s" % (status, _reason(status)), *(name + b": " + value for name, value, _ in fields)]
        body = b"" if exchange.verb == b"HEAD" else body
        head = Head([(b":status", b"%d" % status, False), *fields])
        exchange.answer = (head, b"\r\n".join(lines) + b"\r\n\r\n", body, rule)
        self._send_answers()

    def _parse(self, reader: _Reader, data: bytes) -> None:
        while data:
            if reader.parser is None:
                reader.parser = self._new_parser(reader)
            parser = reader.parser
            parser.receive_data(data)
            data = b""
            while reader.parser is parser and (event := self._next_event(parser)) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._on_request(event)
                elif isinstance(event, h11.Response | h11.InformationalResponse):
                    self._on_response(event)
                elif isinstance(event, h11.Data):
                    self._on_body(reader, bytes(event.data))
                    continue
                elif not isinstance(event, h11.EndOfMessage):
                    raise InspectionError("the HTTP/1 messages are out of step")
                self._pass_parsed(reader, len(parser.trailing_data[0]))
                reader.in_body = isinstance(event, h11.Request | h11.Response)
                if isinstance(event, h11.EndOfMessage):
                    data, reader.parser = parser.trailing_data[0], None
                    self._on_request_end() if reader is self._requests else self._on_response_end()
            if reader.parser is parser and reader.in_body:
                self._pass_parsed(reader, len(parser.trailing_data[0]))

    def _next_event(self, parser: h11.Connection) -> object:
        try:
            return parser.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise LimitExceeded("header_bytes") from None
            raise InspectionError("it is not valid HTTP/1") from None

    def _new_parser(self, reader: _Reader) -> h11.Connection:
        longest = self._scope.limits.header_bytes
        if reader is self._requests:
            return h11.Connection(h11.SERVER, longest)
        exchange = self._answering()
        if exchange is None:
            raise InspectionError("an HTTP/1 response came with no request")
        # How a response is framed depends on the request, so the parser is told of a like one.
        parser = h11.Connection(h11.CLIENT, longest)
        headers = [("host", "-"), *([("upgrade", "-")] if exchange.upgrade else [])]
        parser.send(h11.Request(method=exchange.verb, target="/", headers=headers))
        parser.send(h11.EndOfMessage())
        return parser

    def _pass_parsed(self, reader: _Reader, unread: int) -> None:
        parsed = len(reader.unparsed) - unread
        if not self._withheld(reader):
            reader.gate.push(reader.unparsed[reader.forwarded : parsed], self._now)
        reader.unparsed, reader.forwarded = reader.unparsed[parsed:], max(0, reader.forwarded - parsed)
        if reader is self._responses:
            untold, self._untold = self._untold, []
            for tell in untold:
                reader.gate.once_passed(tell, self._now)

    def _tell_once_pushed(self, tell: Callable[[float], None]) -> None:
        if self._untold or not self._responses.gate.is_clear():
            self._untold.append(tell)
        else:
            tell(self._now)

    def _on_body(self, reader: _Reader, data: bytes) -> None:
        tell = partial(self._calls.body, *self._subject(reader), data, 0, len(data))
        if reader is self._requests:
            tell(self._now)
        elif not self._withheld(reader):
            self._tell_once_pushed(tell)

    def _on_request(self, request: h11.Request) -> None:
        head = self._head([(b":method", request.method, False), (b":path", request.target, False)], request)
        head.grpc = False
        stream = self._calls.open(self._link.last_stream_id + 1, head, False, self._now)
        if len(self._exchanges) >= self._scope.limits.streams:
            raise LimitExceeded("streams")
        self._sending = _RoundTrip(stream, request.method, b"upgrade" in head.names)
        self._exchanges.append(self._sending)
        if self.plan is not None and self.at_moment is not None:
            self.plan(stream, head)
            if self._requests.forwarded == 0:
                self.at_moment("request", stream)

    def _on_request_end(self) -> None:
        assert self._sending is not None
        self._calls.end_half(self._sending.stream, True, self._now, None)
        self._sending = None

    def _on_response(self, response: h11.Response | h11.InformationalResponse) -> None:
        exchange = self._answering()
        assert exchange is not None
        switching = response.status_code == 101 or (exchange.verb == b"CONNECT" and response.status_code // 100 == 2)
        if response.status_code < 200 and not switching:
            return
        if self.at_moment is not None and self._responses.forwarded == 0 and not exchange.response_withheld:
            self.at_moment("response", exchange.stream)
        if not exchange.response_withheld:
            head = self._head([(b":status", b"%d" % response.status_code, False)], response)
            head.status = -1
            exchange.begun = True
            self._tell_once_pushed(partial(self._calls.headers, exchange.stream, False, head, switching, rule=None))
        if switching:
            raise SwitchedProtocols("the connection was upgraded from HTTP/1")

    def _on_response_end(self) -> None:
        exchange = self._answering()
        assert exchange is not None
        exchange.upstream_done = True
        self._responses.in_body = False
        if not exchange.response_withheld:
            self._end_response(exchange, None)
        self._send_answers()

    def _end_response(self, exchange: _RoundTrip, rule: str | None) -> None:
        exchange.begun = exchange.answered = True
        self._responses.gate.once_passed(partial(self._calls.end_half, exchange.stream, False, rule=rule), self._now)

    def _send_answers(self) -> None:
        """Responses go in the order of their requests, so an injected one waits for those before it."""
        for exchange in self._exchanges:
            if exchange.answer is not None:
                head, written, body, rule = exchange.answer
                exchange.answer = None
                gate, stream = self._responses.gate, exchange.stream
                gate.push(written + body, self._now)
                gate.once_passed(partial(self._calls.headers, stream, False, head, False, rule=rule), self._now)
                gate.once_passed(partial(self._calls.body, stream, False, body, 0, len(body)), self._now)
                self._end_response(exchange, rule)
            if not exchange.answered:
                break
        while self._exchanges and self._exchanges[0].upstream_done and self._exchanges[0].answered:
            self._exchanges.popleft()

    def _head(self, pseudo: list[Field], message: h11.Request | h11.Response | h11.InformationalResponse) -> Head:
        if len(message.headers) > self._scope.limits.header_fields:
            raise LimitExceeded("header_fields")
        self._link.last_call_at = self._now
        return Head(pseudo + [(name, value, False) for name, value in message.headers])

    def _answering(self) -> _RoundTrip | None:
        return next((exchange for exchange in self._exchanges if not exchange.upstream_done), None)

    def _exchange_of(self, stream: Stream) -> _RoundTrip | None:
        return next((exchange for exchange in self._exchanges if exchange.stream is stream), None)

    def _subject(self, reader: _Reader) -> tuple[Stream, bool]:
        exchange = self._sending if reader is self._requests else self._answering()
        assert exchange is not None
        return exchange.stream, reader is self._requests

    def _withheld(self, reader: _Reader) -> bool:
        if reader is self._requests:
            return self._sending is not None and self._sending.request_withheld
        exchange = self._answering()
        return exchange is not None and exchange.response_withheld


def _reason(status: int) -> bytes:
    return next((known.phrase for known in HTTPStatus if known == status), "Unknown").encode()
