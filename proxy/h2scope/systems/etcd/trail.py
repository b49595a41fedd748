"""What clients have lately written and read, kept as digests. It is the proof of what a watch missed."""

import math
from collections import deque
from typing import Final

from h2scope.state.callers import Caller
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.stream import Stream
from h2scope.systems.etcd import api
from h2scope.systems.etcd.clusters import Clusters
from h2scope.systems.etcd.digests import KeyRange, Marker, digest_of, range_of
from h2scope.systems.etcd.observations import Change, Changes, KeysRead
from h2scope.systems.etcd.repeats import LostWrites
from h2scope.systems.etcd.state import Write
from h2scope.wire.protobuf import Fields

# Keys are followed for this long after a watch on them lapsed. Once one is created again, it is for less.
FOLLOWED_SECONDS: Final = 600.0
_AFTER_A_LAPSE: Final = 30.0
_AFTER_A_RETURN: Final = 10.0
_MOST_FOLLOWED: Final = 10_000
_RECENT_WRITES: Final = 2048
_KEY: Final = 1
_RANGE_END: Final = 2
_COUNT_ONLY: Final = 9


class Followed:
    def __init__(self, now: float) -> None:
        self.since = now
        self.lapsed_at = now
        self.until = now


class Trail:
    def __init__(self, clusters: Clusters) -> None:
        self.clusters = clusters
        self.scope = clusters.scope
        self.marker = Marker()
        self.repeats = LostWrites(clusters.scope)
        # By digest, the ranges on which a watch has lately lapsed.
        self.followed: dict[int, Followed] = {}
        # The reads that a detector has been told of since the latest lapse.
        self._told_reads: set[tuple[Caller, int]] = set()
        # The writes that no detector has been told of.
        self._untold: deque[Write] = deque(maxlen=_RECENT_WRITES)
        # The digests of the latest writes that succeeded, in two generations.
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def has_succeeded(self, digest: int) -> bool:
        return digest in self._recent or digest in self._older

    def answered(self, link: Link, stream: Stream, write: Write, now: float) -> None:
        if write.revision > 0:
            self._untold.append(write)
        if write.digest == 0:
            return
        if len(self._recent) >= _RECENT_WRITES:
            self._older = self._recent
            self._recent = set()
        self._recent.add(write.digest)
        if write.digest in self.repeats.lost:
            self.tell_of_changes(now)
            self.repeats.answered(link, stream, write, now)

    def note_event(self, cluster: int, revision: int, digest: int) -> None:
        """A watch on this range has shown that one of its keys changed then."""
        write = Write(0, False)
        write.cluster, write.revision, write.marks = cluster, revision, [digest]
        self._untold.append(write)

    def tell_of_changes(self, now: float) -> None:
        if self._untold:
            changes = [Change(one.cluster, one.revision, one.marks, one.is_exact) for one in self._untold]
            self.scope.observe(Changes(changes, at=now))
            self._untold.clear()

    def may_have_missed_a_read(self, since: float) -> bool:
        """When many calls end together, their endings are looked at a little later."""
        routes = [listener.routes.get(api.KV + "Range") for listener in self.scope.listeners.values()]
        return any(route is not None and route.last_ok_at > since for route in routes)

    def follow(self, keys: KeyRange, now: float) -> None:
        followed = self.followed.pop(keys.digest, None) or Followed(now)
        followed.lapsed_at, followed.until = now, now + FOLLOWED_SECONDS
        self.followed[keys.digest] = followed
        self._told_reads.clear()
        if len(self.followed) > _MOST_FOLLOWED:
            del self.followed[next(iter(self.followed))]

    def watched_again(self, keys: KeyRange, now: float) -> float:
        """Returns since when these keys have been followed."""
        followed = self.followed.get(keys.digest)
        if followed is None:
            return math.inf
        followed.until = max(followed.lapsed_at + _AFTER_A_LAPSE, min(followed.until, now + _AFTER_A_RETURN))
        return followed.since

    def make_round(self, now: float) -> None:
        if self.followed or self.repeats.lost:
            self.tell_of_changes(now)
        self.followed = {digest: one for digest, one in self.followed.items() if now < one.until}
        self.repeats.forget_old(now)

    def note_read(self, stream: Stream, request: Fields) -> None:
        """Of a Range, while keys are followed. One that could make up for a lapse goes in the call's notes."""
        key = end = b""
        while request.next():
            if request.number == _KEY:
                key = request.content()
            elif request.number == _RANGE_END:
                end = request.content()
            elif request.number == _COUNT_ONLY and request.value != 0:
                return
        if not key or not (end or digest_of(key) in self.followed):
            return
        keys, earlier = range_of(key, end), stream.notes
        if (stream.caller, keys.digest) not in self._told_reads:
            stream.notes = [*(earlier if isinstance(earlier, list) else []), (keys, self.marker.marks(key))]

    def tell_of_reads(self, link: Link, stream: Stream, ending: Ending) -> None:
        reads, member = stream.notes, self.clusters.member_of(link)
        if not isinstance(reads, list) or member is None or not ending.went_well():
            return
        for keys, marks in reads:
            if len(self._told_reads) < _MOST_FOLLOWED:
                self._told_reads.add((stream.caller, keys.digest))
            self.scope.observe(KeysRead(keys, marks, at=ending.at, caller=stream.caller, cluster=member.cluster.id))
