"""Infers the methods of gRPC calls whose path is a header that the capture did not see.

Each dialect says which of its methods could have sent a call's messages. Calls that refer to the same table entries
have the same method, so what they show adds up, and the answer is remembered for the later ones.
"""

from collections import Counter

from h2scope.connection.calls import Calls
from h2scope.connection.dialect import Glimpse, Glimpses
from h2scope.connection.reader import MessageReader
from h2scope.state.link import Link
from h2scope.state.stream import Route, Stream
from h2scope.wire.codes import UNKNOWN_METHOD
from h2scope.wire.headers import Head

_READ_BYTES = 16_000
_WEIGHED_BYTES = 1024
_MOST_RIDDLES = 256
# Weighing is slow, so a riddle that this many messages have not solved is shown only one in `_THEN_EVERY`.
_EAGER_TRIES, _THEN_EVERY = 64, 16
_HINTS_NEEDED = 3


class _Riddle:
    def __init__(self) -> None:
        self.suspects: frozenset[str] | None = None
        self.hints: Counter[str] = Counter()
        self.tries = 0
        self.method = ""


class _Posed:
    """In the `memo` of a call whose method is unknown."""

    def __init__(self, riddles: "Riddles", riddle: _Riddle) -> None:
        self.riddles = riddles
        self.riddle = riddle
        # Its latest request, for the reader of its method; and the node's progress, by its dialect, before that.
        self.request: Glimpse | None = None
        self.progress = 0
        self.is_stream = False


class Riddles:
    """Of one connection."""

    def __init__(self, link: Link, calls: Calls) -> None:
        self._link = link
        self._calls = calls
        self._interpreter = calls.interpreter
        self._by_mark: dict[tuple[bytes, ...], _Riddle] = {}

    def name(self, head: Head, mark: tuple[bytes, ...] | None, now: float) -> None:
        """Give a request with no path the route of its riddle's answer, or that of all unknown calls."""
        riddle = None if mark is None else self._by_mark.get(mark)
        method = (riddle and riddle.method) or UNKNOWN_METHOD
        if head.method != method:
            head.route, head.method, head.path = self._route(method, head.grpc, now), method, method

    def pose(self, stream: Stream, mark: tuple[bytes, ...] | None) -> None:
        assert stream.doubts is not None
        if stream.method != UNKNOWN_METHOD:
            stream.doubts.method_inferred = True
            return
        if len(self._by_mark) >= _MOST_RIDDLES and mark not in self._by_mark:
            del self._by_mark[next(iter(self._by_mark))]
        stream.memo = _Posed(self, self._by_mark.setdefault(mark, _Riddle()) if mark else _Riddle())
        # It may be a watch or a lock, whose silence means nothing.
        stream.long_lived = not stream.timeout

    def show(self, stream: Stream, posed: _Posed, from_client: bool, message: bytes, now: float) -> None:
        half, riddle = stream.request if from_client else stream.response, posed.riddle
        glimpse = Glimpse(message[:_WEIGHED_BYTES], min(len(message), _WEIGHED_BYTES) >= half.message_size)
        posed.is_stream |= half.messages > 1 or (from_client and stream.response.messages > 0)
        if from_client:
            # While a request waits behind a gap, other connections show what came after it.
            dialects = () if self._link.listener.heard_at > now else self._interpreter.dialects
            posed.progress = max((one.progress(self._link) for one in dialects), default=0)
            posed.request = Glimpse(message, len(message) >= half.message_size)
        riddle.tries += 1
        if not riddle.method and (riddle.tries < _EAGER_TRIES or riddle.tries % _THEN_EVERY < 2):
            is_pair = not (stream.is_late() or posed.is_stream)
            earlier = posed.request if is_pair else None
            request, response = (glimpse, None) if from_client else (earlier, glimpse)
            self._weigh(riddle, Glimpses(request, response, posed.is_stream, is_pair, posed.progress))
        if riddle.method:
            self._solve(stream, riddle.method, now)
            if not from_client:
                _pass_on(self._interpreter.readers.get(stream.route), self._link, stream, False, message, now)
            for other in list(self._link.streams.values()):
                if isinstance(other.memo, _Posed) and other.memo.riddle is riddle:
                    self._solve(other, riddle.method, now)

    def _weigh(self, riddle: _Riddle, glimpses: Glimpses) -> None:
        guesses = [guess for one in self._interpreter.dialects if (guess := one.guess(self._link, glimpses))]
        if len(guesses) != 1:
            return
        suspects, hint = guesses[0]
        riddle.suspects = suspects if riddle.suspects is None else riddle.suspects & suspects
        riddle.hints.update([hint] * (hint in riddle.suspects))
        if len(riddle.suspects) == 1:
            (riddle.method,) = riddle.suspects
        elif riddle.hints[hint] >= _HINTS_NEEDED:
            riddle.method = hint

    def _solve(self, stream: Stream, method: str, now: float) -> None:
        posed, stream.memo = stream.memo, None
        assert isinstance(posed, _Posed) and stream.doubts is not None
        self._calls.identify(stream, self._route(method, True, now))
        stream.doubts.method_inferred = True
        if posed.request is not None:
            message, scope, finder = posed.request.message, self._interpreter.scope, stream.route.key_finder
            if finder is not None and scope.reads_keys() and (key := finder.find(message, 0, len(message))):
                scope.note_key(stream, key)
            _pass_on(self._interpreter.readers.get(stream.route), self._link, stream, True, message, now)

    def _route(self, method: str, is_grpc: bool, now: float) -> Route:
        route = self._interpreter.route_of(self._link, method, is_grpc, now)
        if route.name == UNKNOWN_METHOD and route not in self._interpreter.readers:
            route.long_lived = True
            self._interpreter.readers[route] = _Eavesdropper(self._interpreter.readers)
        return route


class _Eavesdropper(MessageReader):
    """The reader of all calls whose method is unknown."""

    def __init__(self, readers: dict[Route, MessageReader]) -> None:
        super().__init__(_READ_BYTES, _WEIGHED_BYTES)
        self._readers = readers

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        self._hear(link, stream, True, data[start:end], now)

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        self._hear(link, stream, False, data[start:end], now)

    def _hear(self, link: Link, stream: Stream, from_client: bool, message: bytes, now: float) -> None:
        if isinstance(posed := stream.memo, _Posed):
            posed.riddles.show(stream, posed, from_client, message, now)
        elif stream.route.name != UNKNOWN_METHOD:  # an earlier message in the same frame has solved it
            _pass_on(self._readers.get(stream.route), link, stream, from_client, message, now)


def _pass_on(
    reader: MessageReader | None, link: Link, stream: Stream, from_client: bool, message: bytes, now: float
) -> None:
    if reader is not None and (wanted := reader.request_bytes if from_client else reader.response_bytes):
        (reader.request if from_client else reader.response)(link, stream, message, 0, min(wanted, len(message)), now)
