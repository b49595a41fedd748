"""What the responses of one etcd cluster have shown. Every listener that reaches the cluster adds to one record."""

from __future__ import annotations

from collections import OrderedDict
from typing import Final, NamedTuple

from h2scope.diagnosis.facts import ListedMember
from h2scope.state.endings import Ending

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

    def __init__(self, listener: str, link_id: int, stream_id: int) -> None:
        self.listener = listener
        self.link_id = link_id
        self.stream_id = stream_id
        self.ending: Ending | None = None
        # It ended, and not because the client was done with it.
        self.failed = False


class KnownLease:
    __slots__ = (
        "asked_at", "expires_at", "gone_at", "id", "renewals", "renewed_at", "revoking", "stream", "term", "ttl",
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
        # The call that renews it. One that failed, or let it run out, stays until another gets a renewal through.
        self.stream: KeepAliveStream | None = None
        self.revoking = False
        # When etcd said that it no longer exists.
        self.gone_at: float | None = None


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
