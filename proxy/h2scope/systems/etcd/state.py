"""What the responses of one etcd cluster have shown. Every listener that reaches the cluster adds to one record."""

from __future__ import annotations

from collections import OrderedDict
from typing import Final, NamedTuple

from h2scope.diagnosis.facts import ListedMember
from h2scope.state.callers import Caller
from h2scope.state.endings import Ending
from h2scope.systems.etcd.digests import KeyRange, digest_of
from h2scope.wire.protobuf import Fields

RECENT_TERMS: Final = 16


def hex_id(value: int) -> str:
    """A member or a cluster, as etcdctl prints it."""
    return f"{value:x}"


def lease_name(lease_id: int) -> str:
    return f"{lease_id & 0xFFFFFFFFFFFFFFFF:016x}"


class TermChange(NamedTuple):
    """It happened some time between `since` and `at`."""

    since: float
    at: float
    previous: int
    term: int


class Member:
    """A member that has answered through the proxy."""

    def __init__(self, cluster: Cluster, member_id: int, identity: bytes, now: float) -> None:
        self.cluster = cluster
        self.id = member_id
        # The two ids as every response header of this member begins, so that they need not be decoded again.
        self.identity = identity
        self.listener = ""
        self.first_seen_at = now
        self.seen_at = 0.0
        self.term = 0
        self.revision = 0
        # The rule that had touched the answer that these come from, and may have rewritten it.
        self.rule: str | None = None
        # From its latest Status. `leader` is 0 when it knows none.
        self.status_at = 0.0
        self.status_term = 0
        self.leader = 0
        self.version = ""


class KeepAliveStream:
    """What a lease must remember of the call that renews it, after that call is gone."""

    def __init__(self, listener: str, link_id: int, stream_id: int, caller: Caller) -> None:
        self.listener = listener
        self.caller = caller
        self.link_id = link_id
        self.stream_id = stream_id
        self.ending: Ending | None = None
        # It ended, and not because the client was done with it.
        self.failed = False


class KnownLease:
    __slots__ = (
        "asked_at", "expires_at", "gone_at", "id", "renewals", "renewed_at", "revoking", "stream", "term", "tried_at",
        "ttl",
    )  # fmt: skip

    def __init__(self, lease_id: int, now: float) -> None:
        self.id = lease_id
        # As granted; 0 while unknown.
        self.ttl = 0
        # The grant or the latest renewal that was answered here, and its term (0: neither was seen).
        self.renewed_at = now
        self.term = 0
        self.renewals = 0
        # The earliest that it can expire. A leader change, or a renewal that goes another way, makes it later.
        self.expires_at = now
        # When the oldest renewal without an answer was sent.
        self.asked_at: float | None = None
        # When the latest renewal was sent that could still have saved it.
        self.tried_at = 0.0
        # The call that renews it. One that failed, or let it run out, stays until another gets a renewal through.
        self.stream: KeepAliveStream | None = None
        self.revoking = False
        # When etcd said that it no longer exists.
        self.gone_at: float | None = None


class KnownWatch:
    def __init__(self, keys: KeyRange, start_revision: int, key: str | None, prefix: str) -> None:
        self.keys = keys
        # 0: from now.
        self.start_revision = start_revision
        # Only with --log-keys.
        self.key = key
        self.prefix = prefix
        # A write's marks show whether this watch gets an event for it.
        self.is_marked = False
        self.id = 0
        self.created_at = 0.0
        # The revision in the answer that created it.
        self.created_revision = 0
        # That of its latest response, which says that all events up to there have been sent; 0 if it has had none.
        self.delivered = 0
        self.responses = 0
        # The latest key that it told of, as a digest, and that key's version; 0 if unknown.
        self.last_key = 0
        self.last_version = 0
        # The latest revisions of events that reached the proxy while a rule could have kept them from the client.
        self.offered: list[int] = []
        self.cancelling = False

    def note_events(self, events: Fields, is_whole: bool) -> None:
        """`events` is at the first of them."""
        self.responses += 1
        self.last_key = self.last_version = 0
        event = events.nested()
        while is_whole and events.next():
            event = events.nested()
        # A deletion begins with its type, and has no version.
        if is_whole and event.next() and event.number == 2:
            pair = event.nested()
            while pair.next() and pair.number <= 4:
                if pair.number == 1:
                    self.last_key = digest_of(pair.content())
                elif pair.number == 4:
                    self.last_version = pair.value


class Watches:
    """A Watch call's notes. etcd answers create requests in order, and only then names the watch."""

    def __init__(self) -> None:
        self.waiting: list[KnownWatch] = []
        self.open: dict[int, KnownWatch] = {}
        # How many bytes its connection has been charged for them.
        self.counted = 0
        # The latest progress report for all of them, and when it came.
        self.progress = 0
        self.progress_at = 0.0
        # The watch of the latest response, and what it had been delivered before: a message can be cut short.
        self.latest: KnownWatch | None = None
        self.before_latest = 0

    def find(self, watch_id: int) -> KnownWatch | None:
        """With thousands of streams, a look in each one's table misses the processor's cache."""
        latest = self.latest
        return latest if latest is not None and latest.id == watch_id else self.open.get(watch_id)

    def deliver(self, watch: KnownWatch, revision: int) -> None:
        self.latest = watch
        self.before_latest = watch.delivered
        watch.delivered = max(watch.delivered, revision)


class Write:
    """A Put, a DeleteRange or a Txn that is under way."""

    def __init__(self, digest: int, is_whole: bool) -> None:
        # Of the request, or of its start and its size. 0 if it has a guard, and so is safe to send again.
        self.digest = digest
        self.is_whole = is_whole
        # The same request had succeeded before, as a heartbeat's has.
        self.is_habit = False
        # The latest revision that had been seen when it was sent, and when.
        self.before = 0
        self.before_at = 0.0
        # Those of the keys that it writes, and whether it can have changed no other.
        self.marks: list[int] = []
        self.is_exact = False
        self.cluster = 0
        # In etcd's answer, once that has reached the proxy; -1 if it says that nothing was changed.
        self.revision = 0


class Cluster:
    def __init__(self, cluster_id: int) -> None:
        self.id = cluster_id
        self.term = 0
        self.term_at = 0.0
        self.term_rule: str | None = None
        # The latest few, oldest first.
        self.term_changes: list[TermChange] = []
        self.members: dict[int, Member] = {}
        # The latest member list, and by listener when a client last asked for it.
        self.listed: list[ListedMember] = []
        self.listed_at: dict[str, float] = {}
        # The one that was used longest ago comes first.
        self.leases: OrderedDict[int, KnownLease] = OrderedDict()
        self.v2_seen_at = 0.0

    @property
    def seen_at(self) -> float:
        return max([self.v2_seen_at] + [member.seen_at for member in self.members.values()])
