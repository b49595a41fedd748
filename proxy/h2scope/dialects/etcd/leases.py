"""Follows each lease from its grant, through its renewals, to the moment when etcd says that it is gone."""

from __future__ import annotations

from typing import Any

from h2scope import events
from h2scope.dialects.etcd import clusters
from h2scope.dialects.etcd.calls import CallReader
from h2scope.dialects.etcd.errors import LEASE_NOT_FOUND
from h2scope.state.cluster import Cluster, KeepAliveStream, Lease, lease_name
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Ending, Stream
from h2scope.wire import codes
from h2scope.wire.message import Message

# etcd refuses to grant more.
LONGEST_TTL = 9_000_000_000
# A lease is remembered for this long after it ran out, since its holder may only then come back to renew it.
REMEMBER_SECONDS = 900.0
# TTLs are whole seconds, and an answer is seen a little after etcd made it.
SLACK_SECONDS = 1.0
# A new leader adds its election timeout (50 s at most) to every lease, and spreads out those that expire together.
NEW_LEADER_SECONDS = 120


class GrantReader(CallReader):
    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease_id, ttl = response.signed(2), response.signed(3)
        if ttl <= 0:
            return
        clusters.add_detail(stream, "lease", lease_name(lease_id))
        # A client may choose the id, and so use one again.
        cluster.leases.pop(lease_id, None)
        lease = _find_lease(self.scope, link, cluster, lease_id, now)
        lease.ttl = ttl
        lease.term = cluster.term
        lease.expires_at = now + ttl
        self.scope.emit(events.Lease(action="granted", lease=lease_name(lease_id), ttl_s=ttl), now, link, stream)


class RevokeReader(CallReader):
    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        stream.notes = request.signed(1)
        clusters.add_detail(stream, "lease", lease_name(stream.notes))
        if lease := _known_lease(link, stream.notes):
            lease.revoking = True

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        if stream.notes is not None:
            lease = _find_lease(self.scope, link, cluster, stream.notes, now)
            _note_gone(self.scope, link, stream, lease, now, revoked=True)

    def ended(self, link: Any, stream: Stream, ending: Ending) -> None:
        super().ended(link, stream, ending)
        lease = None if stream.notes is None else _known_lease(link, stream.notes)
        if lease is None:
            return
        if ending.message == LEASE_NOT_FOUND and ending.by == "upstream":
            _note_gone(self.scope, link, stream, lease, ending.at, revoked=_is_too_soon_to_expire(lease, ending.at))
        lease.revoking = False


class KeepAliveReader(CallReader):
    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        carrier = _carrier_of(link, stream)
        lease = _known_lease(link, request.signed(1))
        if lease is None or lease.gone_at is not None:
            return
        if lease.stream is None or not (lease.stream.failed or is_unanswered(lease) or now > lease.expires_at):
            lease.stream = carrier
            lease.asked_at = now

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease = _find_lease(self.scope, link, cluster, response.signed(2), now)
        ttl = response.signed(3)
        clusters.add_detail(stream, "lease", lease_name(lease.id))
        if ttl <= 0:
            revoked = lease.revoking or _is_too_soon_to_expire(lease, now)
            _note_gone(self.scope, link, stream, lease, now, revoked)
            return
        if now > lease.expires_at:
            # Its id may have been granted anew elsewhere. A renewal always names the whole grant.
            lease.ttl = 0
        if _check_ttl(self.scope, link, stream, cluster, lease, ttl, now):
            lease.ttl = ttl
        lease.term = cluster.term
        lease.renewals += 1
        lease.renewed_at = now
        lease.expires_at = now + lease.ttl
        lease.asked_at = lease.gone_at = None
        lease.stream = _carrier_of(link, stream)

    def ended(self, link: Any, stream: Stream, ending: Ending) -> None:
        super().ended(link, stream, ending)
        carrier = _carrier_of(link, stream)
        carrier.ending = ending
        carrier.failed = (
            ending.by != "client" and ending.request_open and ending.status != codes.OK and ending.how != "unseen"
        )


class TimeToLiveReader(CallReader):
    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease_id, ttl, granted = response.signed(2), response.signed(3), response.signed(4)
        clusters.add_detail(stream, "lease", lease_name(lease_id))
        if not granted and ttl < 0:
            if lease := cluster.leases.get(lease_id):
                _note_gone(self.scope, link, stream, lease, now, lease.revoking or _is_too_soon_to_expire(lease, now))
            return
        lease = _find_lease(self.scope, link, cluster, lease_id, now)
        lease.ttl = granted or lease.ttl
        if _check_ttl(self.scope, link, stream, cluster, lease, ttl, now):
            lease.expires_at = max(lease.expires_at, now + ttl)


def is_unanswered(lease: Lease) -> bool:
    """A renewal awaits its answer. One that was merely in flight when its client left does not count."""
    if lease.asked_at is None or lease.stream is None:
        return False
    ending = lease.stream.ending
    if ending is None or lease.stream.failed:
        return True
    return ending.how != "unseen" and ending.at - lease.asked_at > SLACK_SECONDS


def _carrier_of(link: Link, stream: Stream) -> KeepAliveStream:
    carrier: KeepAliveStream = stream.notes or KeepAliveStream(link.listener.name, link.id, stream.id)
    stream.notes = carrier
    return carrier


def _is_too_soon_to_expire(lease: Lease, now: float) -> bool:
    return now < lease.expires_at - SLACK_SECONDS


def _check_ttl(scope: Scope, link: Link, stream: Stream, cluster: Cluster, lease: Lease, ttl: int, now: float) -> bool:
    """Whether the lease can have so long to live. If not, an event says so."""
    if ttl <= (lease.ttl or LONGEST_TTL) + (0 if lease.term == cluster.term else NEW_LEADER_SECONDS):
        return True
    event = events.Lease(action="invalid_ttl", lease=lease_name(lease.id), ttl_s=ttl, granted_s=lease.ttl or None)
    scope.emit(event, now, link, stream)
    return False


def _note_gone(scope: Scope, link: Link, stream: Stream, lease: Lease, now: float, revoked: bool) -> None:
    if lease.gone_at is None:
        lease.gone_at = now
        lease.expires_at = min(lease.expires_at, now)
        name = lease_name(lease.id)
        event = events.Lease(action="revoked" if revoked else "expired", lease=name, ttl_s=lease.ttl or None)
        scope.emit(event, now, link, stream)


def _known_lease(link: Link, lease_id: int) -> Lease | None:
    member = clusters.member_of(link)
    return member.cluster.leases.get(lease_id) if member else None


def _find_lease(scope: Scope, link: Link, cluster: Cluster, lease_id: int, now: float) -> Lease:
    leases = cluster.leases
    if lease_id in leases:
        leases.move_to_end(lease_id)
        return leases[lease_id]
    # Two go for each that comes, so the table shrinks again after a burst.
    for _ in range(min(2, len(leases))):
        if now - next(iter(leases.values())).expires_at > REMEMBER_SECONDS:
            leases.popitem(last=False)
    if len(leases) >= scope.limits.leases:
        _, oldest = leases.popitem(last=False)
        if oldest.expires_at > now:
            scope.passed_limit("leases", "forgot the lease that was used longest ago", now, link)
    lease = leases[lease_id] = Lease(lease_id, now)
    return lease
