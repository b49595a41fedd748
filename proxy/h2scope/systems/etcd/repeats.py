"""Remembers each write whose client got no result, to see whether it is sent again."""

from typing import NamedTuple

from h2scope.state.callers import Caller
from h2scope.state.endings import Ending
from h2scope.state.frame_ring import FROM_UPSTREAM
from h2scope.state.link import Link
from h2scope.state.observations import Place
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.errors import PREFIX
from h2scope.systems.etcd.observations import SeenWrite, WriteRecurred, WriteSentAgain
from h2scope.systems.etcd.state import Write
from h2scope.wire import codes, frames

# The same write, any later than this, is no retry.
RETRIED_WITHIN = 30.0
# After a retry, it is looked for this much longer, in case it is a heartbeat.
_RECURS_WITHIN = 300.0
_MOST_LOST = 2000
# etcd's errors that leave open whether the write was applied. With any other of its own, it was not.
_UNDECIDED = ("timed out", "deadline exceeded", "canceled", "leader changed", "server stopped")


class Attempt(NamedTuple):
    # Its answer can still reach the proxy after the call has ended.
    write: Write
    caller: Caller
    sent_at: float
    place: Place
    ending: Ending | None
    was_answered: bool

    def frozen(self) -> SeenWrite:
        return SeenWrite.of(
            self.write, sent_at=self.sent_at, place=self.place, ending=self.ending, was_answered=self.was_answered
        )


class Lost(NamedTuple):
    # None once it has been sent again.
    attempt: Attempt | None
    at: float


class LostWrites:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # By digest, oldest first.
        self.lost: dict[int, Lost] = {}

    def failed(self, link: Link, stream: Stream, write: Write, ending: Ending) -> None:
        if ending.how == "unseen" or write.revision < 0 or (not write.revision and _was_refused(ending)):
            return
        was_answered = bool(write.revision) or _has_begun_to_answer(link, stream, ending)
        attempt = Attempt(write, stream.caller, stream.opened_at, link.place(stream), ending, was_answered)
        earlier = self._retried_by(attempt)
        if earlier is not None and was_answered:
            self._tell(earlier, attempt, stream.method, ending.at)
        if earlier is None and write.is_habit:
            return
        # Of several that are lost in a row, the one that is known to have been applied is the one to remember.
        kept = earlier if earlier is not None and not was_answered else attempt
        self.lost.pop(write.digest, None)
        self.lost[write.digest] = Lost(kept, ending.at)
        if len(self.lost) > _MOST_LOST:
            del self.lost[next(iter(self.lost))]

    def answered(self, link: Link, stream: Stream, write: Write, now: float) -> None:
        attempt = Attempt(write, stream.caller, stream.opened_at, link.place(stream), None, True)
        if self.lost[write.digest].attempt is None:
            del self.lost[write.digest]
            self._scope.observe(WriteRecurred(write.digest, at=now))
        elif (earlier := self._retried_by(attempt)) is not None:
            self.lost[write.digest] = Lost(None, now)
            if write.revision > 0:
                self._tell(earlier, attempt, stream.method, now)

    def forget_old(self, now: float) -> None:
        self.lost = {digest: lost for digest, lost in self.lost.items() if now - lost.at < _RECURS_WITHIN}

    def _retried_by(self, attempt: Attempt) -> Attempt | None:
        earlier, lost_at = self.lost.get(attempt.write.digest, (None, 0.0))
        is_retry = earlier is not None and earlier.caller == attempt.caller
        return earlier if is_retry and 0 <= attempt.sent_at - lost_at < RETRIED_WITHIN else None

    def _tell(self, first: Attempt, second: Attempt, method: str, now: float) -> None:
        if first.write.revision >= 0 and (first.write.cluster or second.write.cluster or first.write.before):
            cluster, place = second.write.cluster or first.write.cluster, second.place._replace(rule=first.place.rule)
            both = (first.frozen(), second.frozen())
            self._scope.observe(
                WriteSentAgain(method, *both, at=now, place=place, caller=first.caller, cluster=cluster)
            )


def _was_refused(ending: Ending) -> bool:
    """A rule only imitates a refusal."""
    if ending.by != "upstream":
        return False
    if ending.how == "trailers" and ending.message.startswith(PREFIX):
        return not any(words in ending.message for words in _UNDECIDED)
    return ending.how == "goaway" or ending.code == codes.REFUSED_STREAM


def _has_begun_to_answer(link: Link, stream: Stream, ending: Ending) -> bool:
    """etcd sends a unary call's headers once it has a result, and an error as trailers alone."""
    if ending.by == "upstream" and ending.how in ("trailers", "http"):
        return False
    return any(
        (kind, origin) == (frames.HEADERS, FROM_UPSTREAM) and not flags & frames.END_STREAM
        for _, kind, flags, _, origin, _ in link.frames.headers(stream.id)
    )
