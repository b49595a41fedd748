"""What etcd's readers tell its detectors. The fields that are copied are described in `state`."""

from collections.abc import Mapping, Sequence

from h2scope.diagnosis.facts import ListedMember
from h2scope.state.endings import Ending
from h2scope.state.observations import Observation, Place, Seen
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
    # Of the call that renews it: where it is, how it ended, whether that was a failure, and whether an answer is due.
    carrier: Place | None
    ending: Ending | None
    failed: bool
    unanswered: bool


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
    reason: str | None
    start_revision: int | None
    compact_revision: int | None


class HolderWithoutLease(Observation, frozen=True):
    """A client has queued for a lock whose holder's key cannot expire."""

    key: str | None
    create_revision: int
    waiting: int
