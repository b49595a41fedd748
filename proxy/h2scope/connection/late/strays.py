"""The calls of a connection with gaps: those that are met in their middle, and those whose headers are incomplete."""

from collections import deque

from h2scope.connection import routine
from h2scope.connection.calls import Calls
from h2scope.connection.late import heads
from h2scope.connection.late.riddles import Riddles
from h2scope.connection.recall import STREAM_BYTES
from h2scope.state.limits import InspectionError
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Doubts, Stream
from h2scope.wire import codes, frames, grpc
from h2scope.wire.headers import Head

# A window whose size is unknown must never seem to be used up.
BOUNDLESS = 1 << 60
NO_ANSWER = "it ended without a result, and the capture cannot show the error"
ENDED_BY_SERVER = "the stream was ended, and the capture cannot show why"
_MOST_REMEMBERED = 4096
_MOST_SPANS = 64
_MOST_MARKS = 16
# A reset that only tidies up follows the end of its call within this time.
_TIDYING = 1.0


def set_adrift(link: Link, stream: Stream, from_client: bool) -> None:
    """Its messages are not followed until a DATA frame begins with one."""
    doubts = stream.doubts = stream.doubts or Doubts()
    half = stream.request if from_client else stream.response
    doubts.request_adrift |= from_client
    doubts.response_adrift |= not from_client
    link.kept -= len(half.partial or b"")
    half.opaque, half.partial, half.message_left = True, None, 0


class Strays:
    def __init__(self, scope: Scope, link: Link, calls: Calls, now: float) -> None:
        self._scope = scope
        self._link = link
        self._calls = calls
        self._riddles = Riddles(link, calls)
        self._answers = heads.Answers()
        # The ids of calls that may have opened unseen, as spans between two that did not. The last may be open.
        self._unseen_ids = deque([(0, frames.MAX_STREAM_ID + 1)], maxlen=_MOST_SPANS)
        self._met: dict[int, None] = {}
        # The calls that were open at a gap, and when the latest gap was.
        self._interrupted: dict[int, Stream] = {}
        self._gap_at = scope.watched_since
        # The unseen statuses that have ended calls with an answer.
        self._marks_of_success: deque[bytes] = deque(maxlen=_MOST_MARKS)

    def all_were_seen(self) -> None:
        self._unseen_ids.clear()

    def held_bytes(self) -> int:
        return len(self._interrupted) * STREAM_BYTES

    def interrupt(self, from_client: bool, now: float) -> None:
        """Any open call may have ended in a gap, so each is put aside until it shows itself again."""
        self._gap_at = now
        if from_client and not (self._unseen_ids and self._unseen_ids[-1][1] > frames.MAX_STREAM_ID):
            self._unseen_ids.append((self._link.last_stream_id, frames.MAX_STREAM_ID + 1))
        self._interrupted |= self._link.streams
        if len(self._interrupted) > _MOST_REMEMBERED:
            lasting = [stream for stream in self._interrupted.values() if stream.route.long_lived]
            self._interrupted = {stream.id: stream for stream in lasting[-_MOST_REMEMBERED // 2 :]}
        self._calls.end_all("unseen", "proxy", now, None)

    def meet_data(self, from_client: bool, stream_id: int, data: bytes, start: int, length: int, now: float) -> None:
        if not stream_id & 1:
            raise InspectionError("what was taken for a DATA frame is none")
        stream = self._link.streams.get(stream_id) or self._adopt(stream_id, now)
        if stream is None or (doubts := stream.doubts) is None or not stream.grpc:
            return
        is_adrift = doubts.request_adrift if from_client else doubts.response_adrift
        if is_adrift and grpc.begins_message(data, start, length):
            (stream.request if from_client else stream.response).opaque = False
            doubts.request_adrift &= not from_client
            doubts.response_adrift &= from_client

    def meet_reset(self, stream_id: int, code: int, now: float) -> None:
        may_be_tidying = routine.late_reset_is_routine(code) and now - self._gap_at < _TIDYING
        if stream_id not in self._link.streams and not may_be_tidying:
            self._adopt(stream_id, now)

    def headers(self, from_client: bool, stream_id: int, head: Head, ends: bool, now: float) -> None:
        if from_client and stream_id & 1 and stream_id > self._link.last_stream_id and (head.verb or not ends):
            self._open(stream_id, head, ends, now)
            return
        stream = self._link.streams.get(stream_id) or self._adopt(stream_id, now) or self._calls.find(stream_id)
        if stream is None:
            return
        if from_client:
            self._calls.headers(stream, True, head, ends, now, None)
            return
        self._link.carries_grpc |= ends and not head.http_status and stream.response.bytes > 0
        how = (ends, stream.grpc)
        if not isinstance(head.reading, tuple) or head.reading[0] != how:
            head.reading = (how, self._answers.read(head, *how))
        answer: heads.PartialAnswer = head.reading[1]
        head = answer.head
        if answer.is_status_inferred:
            stream.doubts = stream.doubts or Doubts()
            stream.doubts.status_inferred = True
        if head.status == codes.UNSEEN and not head.message and (failure := self._failure(stream, answer)):
            head = Head(head.fields)
            head.status, head.message, head.size = codes.UNSEEN, failure, 0
        self._calls.headers(stream, False, head, ends, now, None)
        if ends and stream.is_late():
            self._calls.recall.stop_lingering(stream_id)  # its request may have ended unseen
        elif stream.doubts is not None and stream.doubts.response_adrift:
            stream.response.opaque = True

    def adopt_http1(self, now: float) -> Stream:
        """A response has come, to a request that was not seen."""
        head = Head([])
        head.is_partial, head.software = True, self._link.client.software
        head.method = head.path = codes.UNKNOWN_METHOD
        head.route = self._calls.interpreter.route_of(self._link, codes.UNKNOWN_METHOD, False, now)
        stream = self._calls.open(self._link.last_stream_id + 1, head, True, now)
        stream.doubts = Doubts()
        stream.doubts.joined_late = stream.long_lived = True
        stream.opened_at = stream.request.last_at = stream.response.last_at = max(self._gap_at, self._link.opened_at)
        return stream

    def _failure(self, stream: Stream, answer: heads.PartialAnswer) -> str:
        """Why a call whose status is unknown has plainly not ended well, if so."""
        mark = answer.mark
        if stream.route.system and stream.route.long_lived and stream.request.messages and not stream.request.ended:
            return ENDED_BY_SERVER
        if stream.response.bytes and stream.is_short() and mark not in self._marks_of_success:
            self._marks_of_success.append(mark)
        if stream.response.bytes or not stream.grpc or mark in self._marks_of_success:
            return ""
        # Of other services, a stream may end well without a message. That it lacks headers too is how errors come.
        is_only_trailers = answer.head.http_status == 200
        lacks_its_answer = not stream.is_late() and bool(self._link.listener.system or self._marks_of_success)
        return NO_ANSWER if is_only_trailers or lacks_its_answer else ""

    def _open(self, stream_id: int, head: Head, ends: bool, now: float) -> None:
        link, calls = self._link, self._calls
        if self._unseen_ids and self._unseen_ids[-1][1] > frames.MAX_STREAM_ID:
            self._unseen_ids[-1] = (self._unseen_ids[-1][0], stream_id)
        if limit := calls.limit_reached():
            calls.pass_over(stream_id, limit, now)
            return
        if not isinstance(head.reading, heads.PartialRequest):
            head.reading = heads.read_request(head, link.client.software)
        known, mark = head.reading
        if mark is not None:
            self._riddles.name(known, mark, now)
        stream = calls.open(stream_id, known, ends, now)
        self._doubt(stream).deadline_unseen = known.is_partial and not known.timeout
        if mark is not None:
            self._riddles.pose(stream, mark)
        if stream.method == codes.UNKNOWN_METHOD:
            for from_client in (True, False):  # it may not be gRPC
                set_adrift(link, stream, from_client)
        calls.refuse_if_draining(stream, now)

    def _adopt(self, stream_id: int, now: float) -> Stream | None:
        """A frame has come for a call that is not open, as far as is known."""
        link, calls = self._link, self._calls
        before = self._interrupted.pop(stream_id, None)
        is_new = stream_id not in self._met and any(low < stream_id < high for low, high in self._unseen_ids)
        goaway = link.upstream.goaway
        has_ended = link.upstream.closed is not None or (goaway is not None and stream_id > goaway.last_stream)
        if not stream_id & 1 or not (before or is_new) or has_ended or calls.limit_reached():
            return None
        self._met[stream_id] = None
        if len(self._met) > _MOST_REMEMBERED:
            del self._met[next(iter(self._met))]
        head = Head([heads.GRPC_TYPE])
        head.is_partial, head.size, head.names, head.software = True, 0, [], link.client.software
        if before is None:
            self._riddles.name(head, None, now)
        else:
            head.route, head.method, head.path = before.route, before.method, before.path
        last_stream_id, count = link.last_stream_id, link.calls
        stream = calls.open(stream_id, head, before is not None and before.request.ended, now)
        link.last_stream_id, link.calls = max(last_stream_id, stream_id), count + (before is None)
        doubts = self._doubt(stream)
        doubts.joined_late, doubts.method_inferred = True, before is not None and before.is_inferred()
        since = stream.request.last_at = stream.response.last_at = max(self._gap_at, link.opened_at)
        stream.opened_at = since if before is None else before.opened_at
        stream.long_lived = stream.long_lived if before is None else before.long_lived
        stream.response.started, stream.http_status, stream.content_type = True, 200, head.content_type
        for from_client in (True, False):
            set_adrift(link, stream, from_client)
        if stream.method == codes.UNKNOWN_METHOD:
            self._riddles.pose(stream, None)
        return stream

    def _doubt(self, stream: Stream) -> Doubts:
        stream.request.credit = stream.response.credit = BOUNDLESS
        # Clients number their streams without leaving any out.
        stream.number = (stream.id + 1) // 2
        doubts = stream.doubts = Doubts()
        return doubts
