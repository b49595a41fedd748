"""What etcd's readers tell its detectors. The fields that are copied are described in `state`."""

from collections.abc import Mapping, Sequence

from h2scope.diagnosis.facts import ListedMember
from h2scope.state.callers import Caller
from h2scope.state.endings import Ending
from h2scope.state.observations import Observation, Place, Seen
from h2scope.systems.etcd.digests import KeyRange
from h2scope.systems.etcd.state import TermChange, hex_id, lease_name

# TTLs are whole seconds, and an answer is seen a little after etcd made it.
SLACK_SECONDS = 1.0


class SeenCluster(Seen, frozen=True):
    id: int
    term: int
    term_at: float
    term_rule: str | None
    term_changes: Sequence[TermChange]
    listed: Sequence[ListedMember]
    listed_at: Mapping[str, float]

    def name_of(self, member_id: int) -> str:
        """`m1 (8e9e05c52164694d)`, or the id alone until a member list has named it."""
        name = next((listed.name for listed in self.listed if listed.id == member_id), "")
        return f"{name} ({hex_id(member_id)})" if name else hex_id(member_id)


class SeenMember(Seen, frozen=True):
    id: int
    listener: str
    first_seen_at: float
    seen_at: float
    term: int
    revision: int
    rule: str | None
    status_at: float
    status_term: int
    leader: int
    version: str
    cluster: SeenCluster

    @property
    def name(self) -> str:
        return self.cluster.name_of(self.id)


class SeenLease(Seen, frozen=True):
    id: int
    ttl: int
    renewed_at: float
    term: int
    renewals: int
    expires_at: float
    asked_at: float | None
    tried_at: float
    # Of the call that renews it: whose it is, where, how it ended, whether that was a failure, and if an answer is due.
    caller: Caller | None
    carrier: Place | None
    ending: Ending | None
    failed: bool
    unanswered: bool
    # A capture has missed frames since its last renewal.
    has_gap: bool


class Roster(Observation, frozen=True):
    """Every member that has answered, and the latest on each listener: each round, and before an error of etcd's."""

    members: Sequence[SeenMember] = ()
    by_listener: Mapping[str, SeenMember] = {}


class TermChanged(Observation, frozen=True):
    cluster: SeenCluster
    listener: str | None


class RunningOut(Observation, frozen=True):
    """In a round: some of the leases that were being renewed, and have less than half of their TTL left."""

    leases: Sequence[SeenLease]

    def span(self) -> tuple[float, float]:
        return self.at, self.at


class LeaseExpired(Observation, frozen=True):
    lease: SeenLease
    # etcd said so in answer to a renewal.
    renewing: bool

    def span(self) -> tuple[float, float]:
        return self.lease.renewed_at, min(self.at, self.lease.renewed_at + self.lease.ttl)

    def harm(self) -> str:
        was_wanted = self.renewing or self.lease.renewals
        return f"etcd says that lease {lease_name(self.lease.id)} is gone, and so are its keys" if was_wanted else ""


class ImpossibleTtl(Observation, frozen=True):
    lease: SeenLease
    ttl: int
    method: str
    member: SeenMember
    # The rule that may have written the answer.
    rule: str | None


class WatchCancelled(Observation, frozen=True):
    """By etcd, without being asked to."""

    watch_id: int
    key: str | None
    prefix: str | None
    reason: str | None
    start_revision: int | None
    compact_revision: int | None
    # Its client and the digest of its keys, which stay the same on a new connection.
    asker: tuple[Caller, int]


def watched(key: str | None, prefix: str | None) -> str:
    """Words to follow "watch 3", as far as its key may be shown."""
    return f" on {key!r}" if key is not None else f" under {prefix}" if prefix else ""


class HolderWithoutLease(Observation, frozen=True):
    """A client has queued for a lock whose holder's key cannot expire."""

    key: str | None
    create_revision: int
    waiting: int


class SeenWatch(Seen, frozen=True):
    keys: KeyRange
    start_revision: int
    key: str | None
    prefix: str
    is_marked: bool
    id: int
    created_at: float
    created_revision: int
    responses: int
    last_key: int
    last_version: int
    # The client has had every event up to this revision.
    through: int
    # The revisions of later events that reached the proxy, and not the client.
    withheld: Sequence[int]


class AboutClient(Observation, frozen=True, kw_only=True):
    caller: Caller
    # 0 if no answer has named it yet.
    cluster: int


class WatchAsked(AboutClient, frozen=True):
    """For keys on which a watch has lately lapsed."""

    digest: int
    # Its answer is still to come.
    is_pending: bool


class WatchCreated(AboutClient, frozen=True):
    watch: SeenWatch
    link_opened_at: float
    # Since when reads of these keys have been looked for; infinite if they have not.
    followed_since: float


class WatchesLapsed(AboutClient, frozen=True):
    """They ended through no wish of their client's. While any keys are followed, every Watch call's end is one."""

    watches: Sequence[SeenWatch]
    # As a clause: `its stream was reset with CANCEL by the next hop`.
    fate: str
    # etcd cancelled the watch, and its stream goes on.
    is_cancelled: bool
    # The call failed before it had any watch.
    was_a_try: bool
    # The latest revision that had been seen then.
    revision: int
    # A Range has passed unread since.
    may_have_read: bool
    # How many members the cluster has that do not answer through this proxy; None without a member list.
    unseen_members: int | None


class KeyTold(AboutClient, frozen=True):
    """One of the first events of a watch on keys on which another has lately lapsed."""

    watch_id: int
    digest: int
    key: int
    version: int
    revision: int


class KeysRead(AboutClient, frozen=True):
    """A Range has succeeded while some watch had lapsed."""

    keys: KeyRange
    # The watched prefixes under which it began, as a later page of a list does.
    marks: Sequence[int]


class Change(Seen, frozen=True):
    cluster: int
    revision: int
    marks: Sequence[int]
    is_exact: bool


class Changes(Observation, frozen=True):
    """The writes that were seen since the last of these. It comes only while a detector may need them."""

    changes: Sequence[Change]


class SeenWrite(Seen, frozen=True):
    digest: int
    is_whole: bool
    before: int
    before_at: float
    revision: int
    sent_at: float
    place: Place
    ending: Ending | None
    # The upstream had begun an answer that was no error.
    was_answered: bool


class WriteSentAgain(AboutClient, frozen=True):
    """The client got no result for `first`, and etcd has applied `second`, which is the same."""

    method: str
    first: SeenWrite
    second: SeenWrite


class WriteRecurred(Observation, frozen=True):
    """A write that was sent again has come once more, with no failure to account for it."""

    digest: int
