"""The watches of one Watch call, from their creation to their end."""

from itertools import islice
from typing import NamedTuple

from h2scope.events import Watch
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.errors import COMPACTED
from h2scope.systems.etcd.observations import WatchCancelled
from h2scope.wire.message import Message

# When a stream ends, this many of its watches get an event; the call's own event counts them all.
MOST_ENDINGS = 100
STREAM_ENDED = "its stream ended"


class Wanted(NamedTuple):
    start_revision: int | None = None
    key: str | None = None


class Watches:
    """A Watch call's notes. etcd answers create requests in order, and only then names the watch."""

    __slots__ = ("open", "waiting")

    def __init__(self) -> None:
        self.waiting: list[Wanted] = []
        self.open: dict[int, Wanted] = {}

    def next_created(self) -> Wanted | None:
        return self.waiting.pop(0) if self.waiting else None


def read_request(clusters: Clusters, link: Link, stream: Stream, request: Message, now: float) -> None:
    notes, scope = _notes_of(stream), clusters.scope
    if request.has(1) and _has_room(scope, link, notes, now):
        create = request.message(1)
        notes.waiting.append(Wanted(create.signed(3) or None, create.text(1) if scope.log_keys else None))


def read_response(clusters: Clusters, link: Link, stream: Stream, response: Message, now: float) -> None:
    clusters.note_header(link, stream, response, now)
    notes = _notes_of(stream)
    watch_id = response.signed(2)
    revision = response.message(1).signed(3) or None
    created, cancelled = response.unsigned(3), response.unsigned(4)
    if not (created or cancelled):
        return
    request = notes.next_created() if created else notes.open.pop(watch_id, None)
    if cancelled:
        event = cancellation(stream, response, request or Wanted())
        if request is not None or event.by_server:
            clusters.scope.emit(event, now, link)
        if event.by_server:
            clusters.scope.observe(WatchCancelled.of(event, at=now, place=link.place(stream)))
    elif request is not None:
        notes.open[watch_id] = request
        event = Watch(action="created", stream=stream.id, watch_id=watch_id, revision=revision, **request._asdict())
        clusters.scope.emit(event, now, link)


def cancellation(stream: Stream, response: Message, request: Wanted) -> Watch:
    """etcd confirms a client's cancel with the same message that announces its own, but gives no reason."""
    compacted = response.signed(5)
    reason = response.text(6) or (COMPACTED if compacted else None)
    return Watch(
        action="ended",
        stream=stream.id,
        watch_id=response.signed(2),
        revision=response.message(1).signed(3) or None,
        compact_revision=compacted or None,
        reason=reason,
        by_server=reason is not None,
        **request._asdict(),
    )


def end_stream(clusters: Clusters, link: Link, stream: Stream, ending: Ending) -> None:
    notes = _notes_of(stream)
    member = clusters.member_of(link)
    stream.add_detail("watches", len(notes.open))
    if ending.how == "unseen":
        return
    for watch_id, request in islice(notes.open.items(), MOST_ENDINGS):
        event = Watch(
            action="ended",
            stream=stream.id,
            watch_id=watch_id,
            revision=member.revision if member else None,
            reason=STREAM_ENDED,
            **request._asdict(),
        )
        clusters.scope.emit(event, ending.at, link)
    stream.notes = None


def _notes_of(stream: Stream) -> Watches:
    if not isinstance(stream.notes, Watches):
        stream.notes = Watches()
    return stream.notes


def _has_room(scope: Scope, link: Link, notes: Watches, now: float) -> bool:
    if len(notes.waiting) + len(notes.open) < scope.limits.watches:
        return True
    scope.passed_limit("watches", "further watches on this stream are not followed", now, link)
    return False
