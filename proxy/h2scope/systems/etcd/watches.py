"""The watches of one Watch call, from their creation to their end."""

from itertools import islice
from typing import Literal

from h2scope.events import Watch
from h2scope.state.endings import Ending, is_at_deadline
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.digests import digest_of, range_of
from h2scope.systems.etcd.errors import COMPACTED
from h2scope.systems.etcd.observations import (
    KeyTold,
    SeenWatch,
    WatchAsked,
    WatchCancelled,
    WatchCreated,
    WatchesLapsed,
)
from h2scope.systems.etcd.state import KnownWatch, Watches
from h2scope.systems.etcd.trail import Trail
from h2scope.wire.message import Message

# When a stream ends, this many of its watches get an event and are looked for again. The call's event counts them all.
MOST_ENDINGS = 100
_WATCH_BYTES = 600
STREAM_ENDED = "its stream ended"
_ALL_WATCHES = -1
_MOST_OFFERED = 16
# A resumed watch's first events can show what it missed.
_TELLING_RESPONSES = 16


def read_request(trail: Trail, link: Link, stream: Stream, request: Message, now: float) -> None:
    notes, scope = _notes_of(stream), trail.scope
    if request.has(2) and (cancelled := notes.open.get(request.message(2).signed(1))):
        cancelled.cancelling = True
    if not request.has(1):
        return
    create = request.message(1)
    keys = range_of(create.content(1), create.content(2))
    _tell_of_asking(trail, link, stream, keys.digest, now, is_pending=True)
    if _has_room(scope, link, notes, now):
        key = create.text(1) if scope.log_keys else None
        watch = KnownWatch(keys, create.signed(3), key, scope.prefix_of(create.content(1)))
        watch.is_marked = trail.marker.add(keys) and not create.has(5)
        notes.waiting.append(watch)
        # The first watch is part of an ordinary stream.
        before, notes.counted = notes.counted, (len(notes.waiting) + len(notes.open) - 1) * _WATCH_BYTES
        link.keep(stream, notes.counted - before)


def note_offered_request(trail: Trail, link: Link, stream: Stream, request: Message, now: float) -> None:
    """A client whose request a rule holds or drops has still tried."""
    if trail.followed and request.has(1):
        create = request.message(1)
        keys = range_of(create.content(1), create.content(2))
        _tell_of_asking(trail, link, stream, keys.digest, now, is_pending=stream.ending is None)


def note_offered_events(stream: Stream, response: Message) -> None:
    notes = stream.notes
    if isinstance(notes, Watches) and (watch := notes.open.get(response.signed(2))):
        revisions = [event.message(2).signed(3) for event in response.messages(11)]
        watch.offered = [revision for revision in watch.offered + revisions if revision > watch.delivered]
        del watch.offered[_MOST_OFFERED:]


def read_response(trail: Trail, link: Link, stream: Stream, response: Message, now: float) -> None:
    trail.clusters.note_header(link, stream, response, now)
    notes, watch_id, revision = _notes_of(stream), response.signed(2), response.message(1).signed(3)
    created, cancelled = response.unsigned(3), response.unsigned(4)
    if created or cancelled:
        notes.latest = None
        watch = (notes.waiting.pop(0) if notes.waiting else None) if created else notes.open.pop(watch_id, None)
        if cancelled:
            if watch is not None and not created:
                trail.scope.usage.close_watch(link, stream, watch.prefix)
            _note_cancelled(trail, link, stream, response, watch, now)
        elif watch is not None:
            watch.id, watch.created_at, watch.created_revision = watch_id, now, revision
            _note_created(trail, link, stream, watch, now)
    elif watch_id == _ALL_WATCHES:
        notes.progress, notes.progress_at = revision, now
    elif watch := notes.open.get(watch_id):
        trail.scope.usage.note_part(link, stream, watch.prefix)
        # More of the same revisions follow a fragment.
        notes.deliver(watch, 0 if response.unsigned(7) else revision)
        if response.has(11):
            _read_events(trail, link, stream, watch, response, now)


def end_stream(trail: Trail, link: Link, stream: Stream, ending: Ending) -> None:
    notes, member = _notes_of(stream), trail.clusters.member_of(link)
    if not stream.is_late():
        stream.add_detail("watches", len(notes.open))
    if ending.how == "unseen":
        return
    if notes.latest is not None and stream.response.message_left:
        notes.latest.delivered, notes.latest.last_version = notes.before_latest, 0
    ended = list(islice(notes.open.values(), MOST_ENDINGS))
    for watch in ended:
        event = _event("ended", stream, watch, member.revision if member else 0)
        event.reason = STREAM_ENDED
        trail.scope.emit(event, ending.at, link)
    lapsed = [] if _was_wished(link, stream, ending) else [watch for watch in ended if not watch.cancelling]
    if lapsed or trail.followed:
        _tell_of_lapse(trail, link, stream, lapsed, f"its stream {ending.words('fate')}", ending.at)
    stream.notes = None


def _was_wished(link: Link, stream: Stream, ending: Ending) -> bool:
    if link.closed_by == "client" or is_at_deadline(stream.timeout, ending.at - stream.opened_at):
        return True
    if ending.by == "client":
        # A hop in front can pass on a client's cancel with any code.
        return ending.routine or ending.rule is None
    return ending.routine and ending.by == "upstream" and stream.request.ended


def _note_created(trail: Trail, link: Link, stream: Stream, watch: KnownWatch, now: float) -> None:
    notes, usage = _notes_of(stream), trail.scope.usage
    if watch.id in notes.open:
        usage.close_watch(link, stream, notes.open[watch.id].prefix)
    notes.open[watch.id] = watch
    usage.open_watch(link, stream, watch.prefix)
    trail.scope.emit(_event("created", stream, watch, watch.created_revision), now, link)
    if watch.keys.digest in trail.followed:
        trail.tell_of_changes(now)
    facts = (_freeze(stream, watch), link.opened_at, trail.watched_again(watch.keys, now))
    cluster, place = _cluster_of(trail, link), link.place(stream)
    trail.scope.observe(WatchCreated(*facts, at=now, place=place, caller=stream.caller, cluster=cluster))


def _note_cancelled(
    trail: Trail, link: Link, stream: Stream, response: Message, watch: KnownWatch | None, now: float
) -> None:
    """etcd confirms a client's cancel with the same message that announces its own, but gives no reason."""
    event = _event("ended", stream, watch, response.message(1).signed(3))
    event.watch_id, event.compact_revision = response.signed(2), response.signed(5) or None
    event.reason = response.text(6) or (COMPACTED if event.compact_revision else None)
    event.by_server = event.reason is not None
    if watch is not None or event.by_server:
        trail.scope.emit(event, now, link)
    if event.by_server:
        asker = (stream.caller, watch.keys.digest if watch else 0)
        trail.scope.observe(WatchCancelled.of(event, asker=asker, at=now, place=link.place(stream)))
    if watch is not None and response.unsigned(3):
        _tell_of_asking(trail, link, stream, watch.keys.digest, now, is_pending=False)
    elif watch is not None and event.by_server and not watch.cancelling:
        _tell_of_lapse(trail, link, stream, [watch], f"etcd cancelled it with `{event.reason}`", now)


def _read_events(trail: Trail, link: Link, stream: Stream, watch: KnownWatch, response: Message, now: float) -> None:
    events, digest, cluster = response.messages(11), watch.keys.digest, _cluster_of(trail, link)
    watch.responses += 1
    for event in events:
        pair = event.message(2)
        watch.last_key, watch.last_version = digest_of(pair.content(1)), pair.signed(4) * response.intact
        if digest not in trail.followed:
            continue
        # Each of these is a time at which a key in the range changed.
        for revision in {pair.signed(2), pair.signed(3), event.message(3).signed(3)} - {0}:
            trail.note_event(cluster, revision, digest)
        if watch.responses <= _TELLING_RESPONSES and pair.signed(4):
            facts = (watch.id, digest, watch.last_key, pair.signed(4), pair.signed(3))
            trail.tell_of_changes(now)
            trail.scope.observe(
                KeyTold(*facts, at=now, place=link.place(stream), caller=stream.caller, cluster=cluster)
            )


def _tell_of_asking(trail: Trail, link: Link, stream: Stream, digest: int, now: float, is_pending: bool) -> None:
    if digest in trail.followed:
        cluster, place = _cluster_of(trail, link), link.place(stream)
        trail.scope.observe(WatchAsked(digest, is_pending, at=now, place=place, caller=stream.caller, cluster=cluster))


def _tell_of_lapse(trail: Trail, link: Link, stream: Stream, watches: list[KnownWatch], fate: str, now: float) -> None:
    member, unseen = trail.clusters.member_of(link), None
    if member and member.cluster.listed:
        unseen = sum(listed.id not in member.cluster.members for listed in member.cluster.listed)
    for watch in watches:
        trail.follow(watch.keys, now)
    trail.tell_of_changes(now)
    ending = stream.ending
    was_a_try = ending is not None and not (_notes_of(stream).open or _was_wished(link, stream, ending))
    lapsed = WatchesLapsed(
        [_freeze(stream, watch) for watch in watches], fate, ending is None, was_a_try,
        member.revision if member else 0, trail.may_have_missed_a_read(now), unseen, at=now, place=link.place(stream),
        caller=stream.caller, cluster=_cluster_of(trail, link),
    )  # fmt: skip
    trail.scope.observe(lapsed)


def _delivered(stream: Stream, watch: KnownWatch) -> int:
    notes = _notes_of(stream)
    return max(watch.delivered, notes.progress if 0 < watch.created_at <= notes.progress_at else 0)


def _freeze(stream: Stream, watch: KnownWatch) -> SeenWatch:
    before_start = watch.start_revision - 1 if watch.start_revision else watch.created_revision
    through = max(before_start, _delivered(stream, watch))
    return SeenWatch.of(watch, through=through, withheld=[one for one in watch.offered if one > through])


def _event(action: Literal["created", "ended"], stream: Stream, watch: KnownWatch | None, revision: int) -> Watch:
    event = Watch(action=action, stream=stream.id, watch_id=0, revision=revision or None)
    if watch is not None:
        event.watch_id, event.start_revision, event.key = watch.id, watch.start_revision or None, watch.key
        event.prefix = watch.prefix if watch.prefix and watch.prefix != watch.key else None
        event.delivered_revision = (_delivered(stream, watch) or None) if action == "ended" else None
    return event


def _cluster_of(trail: Trail, link: Link) -> int:
    member = trail.clusters.member_of(link)
    return member.cluster.id if member else 0


def _notes_of(stream: Stream) -> Watches:
    if not isinstance(stream.notes, Watches):
        stream.notes = Watches()
    return stream.notes


def _has_room(scope: Scope, link: Link, notes: Watches, now: float) -> bool:
    if len(notes.waiting) + len(notes.open) < scope.limits.watches:
        return True
    scope.passed_limit("watches", "further watches on this stream are not followed", now, link)
    return False
