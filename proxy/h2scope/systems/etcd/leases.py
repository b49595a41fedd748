"""Follows each lease from its grant, through its renewals, to the moment when etcd says that it is gone."""

from collections.abc import Iterator
from itertools import islice

from h2scope import events
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.observations import Place
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.calls import CallReader
from h2scope.systems.etcd.clusters import Clusters, freeze_member
from h2scope.systems.etcd.errors import LEASE_NOT_FOUND
from h2scope.systems.etcd.observations import SLACK_SECONDS, ImpossibleTtl, LeaseExpired, RunningOut, SeenLease
from h2scope.systems.etcd.state import Cluster, KeepAliveStream, KnownLease, lease_name
from h2scope.wire.message import Message

# etcd refuses to grant more.
LONGEST_TTL = 9_000_000_000
# A lease is remembered for this long after it ran out, since its holder may only then come back to renew it.
REMEMBER_SECONDS = 900.0
# A new leader adds its election timeout (50 s at most) to every lease, and spreads out those that expire together.
NEW_LEADER_SECONDS = 120
# A lease that should have run out stays a worry for this long, in case etcd says what became of it.
LINGER_SECONDS = 10.0
_LEASES_A_SLICE = 300
_LEASES_SAMPLED = 100


class GrantReader(CallReader):
    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease_id, ttl = response.signed(2), response.signed(3)
        if ttl <= 0:
            return
        stream.add_detail("lease", lease_name(lease_id))
        # A client may choose the id, and so use one again.
        cluster.leases.pop(lease_id, None)
        lease = _find_lease(self.scope, link, cluster, lease_id, now)
        lease.ttl = ttl
        lease.term = cluster.term
        lease.expires_at = now + ttl
        self.scope.emit(events.Lease(action="granted", lease=lease_name(lease_id), ttl_s=ttl), now, link)


class RevokeReader(CallReader):
    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        lease_id = stream.notes = request.signed(1)
        stream.add_detail("lease", lease_name(lease_id))
        if lease := _known_lease(self.clusters, link, lease_id):
            lease.revoking = True

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        if isinstance(stream.notes, int):
            lease = _find_lease(self.scope, link, cluster, stream.notes, now)
            _note_gone(self.scope, link, stream, lease, now, revoked=True)

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        super().ended(link, stream, ending)
        lease = _known_lease(self.clusters, link, stream.notes) if isinstance(stream.notes, int) else None
        if lease is None:
            return
        if ending.message == LEASE_NOT_FOUND and ending.by == "upstream":
            _note_gone(self.scope, link, stream, lease, ending.at, revoked=_is_too_soon_to_expire(lease, ending.at))
        lease.revoking = False


class KeepAliveReader(CallReader):
    def asked(self, link: Link, stream: Stream, request: Message, now: float) -> None:
        carrier = _carrier_of(link, stream)
        lease = _known_lease(self.clusters, link, request.signed(1))
        if lease is None or lease.gone_at is not None:
            return
        _note_try(lease, now)
        if lease.stream is None or not (lease.stream.failed or is_unanswered(lease) or now > lease.expires_at):
            lease.stream = carrier
            lease.asked_at = now

    def offered(self, link: Link, stream: Stream, from_client: bool, message: bytes, now: float) -> None:
        if from_client and (lease := _known_lease(self.clusters, link, Message(message).signed(1))):
            _note_try(lease, now)

    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease = _find_lease(self.scope, link, cluster, response.signed(2), now)
        ttl, carrier = response.signed(3), _carrier_of(link, stream)
        stream.add_detail("lease", lease_name(lease.id))
        if ttl <= 0:
            revoked = lease.revoking or _is_too_soon_to_expire(lease, now)
            _note_gone(self.scope, link, stream, lease, now, revoked)
            return
        if now > lease.expires_at:
            # Its id may have been granted anew elsewhere. A renewal always names the whole grant.
            lease.ttl = 0
        if _check_ttl(self.clusters, link, stream, cluster, lease, ttl, now):
            lease.ttl = ttl
        lease.term = cluster.term
        lease.renewals += 1
        lease.renewed_at = now
        lease.expires_at = now + lease.ttl
        lease.asked_at = lease.gone_at = None
        lease.stream = carrier

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        super().ended(link, stream, ending)
        carrier = _carrier_of(link, stream)
        carrier.ending = ending
        # Even OK is a failure while the client still means to renew.
        carrier.failed = ending.by != "client" and not stream.request.ended and ending.how != "unseen"


class TimeToLiveReader(CallReader):
    def answered(self, link: Link, stream: Stream, cluster: Cluster, response: Message, now: float) -> None:
        lease_id, ttl, granted = response.signed(2), response.signed(3), response.signed(4)
        stream.add_detail("lease", lease_name(lease_id))
        if not granted and ttl < 0:
            if lease := cluster.leases.get(lease_id):
                _note_gone(self.scope, link, stream, lease, now, lease.revoking or _is_too_soon_to_expire(lease, now))
            return
        lease = _find_lease(self.scope, link, cluster, lease_id, now)
        lease.ttl = granted or lease.ttl
        if _check_ttl(self.clusters, link, stream, cluster, lease, ttl, now):
            lease.expires_at = max(lease.expires_at, now + ttl)


def look_for_running_out(scope: Scope, cluster: Cluster, now: float) -> Iterator[None]:
    leases = list(cluster.leases.values())
    for first in range(0, len(leases), _LEASES_A_SLICE):
        if some := [
            _freeze(scope, one) for one in leases[first : first + _LEASES_A_SLICE] if _is_running_out(one, now)
        ]:
            scope.observe(RunningOut(some, at=now))
        yield


def renewals(cluster: Cluster, since: float) -> Iterator[tuple[float, dict[str, object]]]:
    """The latest on each stream, among the leases that were used last."""
    seen = set()
    for lease in islice(reversed(cluster.leases.values()), _LEASES_SAMPLED):
        if (carrier := lease.stream) and lease.renewals and lease.renewed_at > since and carrier not in seen:
            seen.add(carrier)
            where = {"conn": carrier.link_id, "stream": carrier.stream_id}
            yield lease.renewed_at, {**where, "lease": lease_name(lease.id), "ttl_s": lease.ttl}


def _is_running_out(lease: KnownLease, now: float) -> bool:
    left, carrier = lease.expires_at - now, lease.stream
    if carrier is None or left > lease.ttl / 2 or lease.gone_at is not None or lease.revoking or not lease.ttl:
        return False
    if carrier.ending is not None and carrier.ending.how == "unseen":
        return False  # its connection went blind, and renewals may be passing unread
    # Without a leader nothing expires, so a renewal that still waits may yet save it.
    return left > -LINGER_SECONDS or (carrier.ending is None and lease.asked_at is not None)


def _freeze(scope: Scope, lease: KnownLease) -> SeenLease:
    if (carrier := lease.stream) is None:
        return SeenLease.of(
            lease, caller=None, carrier=None, ending=None, failed=False, unanswered=False, has_gap=False
        )
    listener = scope.listeners.get(carrier.listener)
    link, ending = scope.links.get(carrier.link_id), carrier.ending
    stream = link.streams.get(carrier.stream_id) if link else None
    rule = ending.rule if ending else link.place(stream).rule if link and stream else None
    place = Place(carrier.listener, carrier.link_id, carrier.stream_id, rule)
    return SeenLease.of(
        lease, caller=carrier.caller, carrier=place, ending=ending, failed=carrier.failed,
        unanswered=is_unanswered(lease), has_gap=listener is not None and listener.missed_at >= lease.renewed_at,
    )  # fmt: skip


def is_unanswered(lease: KnownLease) -> bool:
    """A renewal awaits its answer. One that was merely in flight when its client left does not count."""
    if lease.asked_at is None or lease.stream is None:
        return False
    ending = lease.stream.ending
    if ending is None or lease.stream.failed:
        return True
    return ending.how != "unseen" and ending.at - lease.asked_at > SLACK_SECONDS


def _note_try(lease: KnownLease, now: float) -> None:
    if now < lease.renewed_at + lease.ttl:
        lease.tried_at = now


def _carrier_of(link: Link, stream: Stream) -> KeepAliveStream:
    if not isinstance(stream.notes, KeepAliveStream):
        stream.notes = KeepAliveStream(link.listener.name, link.id, stream.id, stream.caller)
    return stream.notes


def _is_too_soon_to_expire(lease: KnownLease, now: float) -> bool:
    return now < lease.expires_at - SLACK_SECONDS


def _check_ttl(
    clusters: Clusters, link: Link, stream: Stream, cluster: Cluster, lease: KnownLease, ttl: int, now: float
) -> bool:
    """Whether the lease can have so long to live. If not, an event says so."""
    if ttl <= (lease.ttl or LONGEST_TTL) + (0 if lease.term == cluster.term else NEW_LEADER_SECONDS):
        return True
    event = events.Lease(action="invalid_ttl", lease=lease_name(lease.id), ttl_s=ttl, granted_s=lease.ttl or None)
    clusters.scope.emit(event, now, link)
    if member := clusters.member_of(link):
        facts = (_freeze(clusters.scope, lease), ttl, stream.method, freeze_member(member), stream.rule)
        clusters.scope.observe(ImpossibleTtl(*facts, at=now, place=link.place(stream)))
    return False


def _note_gone(scope: Scope, link: Link, stream: Stream, lease: KnownLease, now: float, revoked: bool) -> None:
    if lease.gone_at is None:
        lease.gone_at = now
        lease.expires_at = min(lease.expires_at, now)
        name = lease_name(lease.id)
        event = events.Lease(action="revoked" if revoked else "expired", lease=name, ttl_s=lease.ttl or None)
        scope.emit(event, now, link)
        if not revoked:
            renewing = isinstance(stream.notes, KeepAliveStream)
            scope.observe(LeaseExpired(_freeze(scope, lease), renewing, at=now, place=link.place(stream)))


def _known_lease(clusters: Clusters, link: Link, lease_id: int) -> KnownLease | None:
    member = clusters.member_of(link)
    return member.cluster.leases.get(lease_id) if member else None


def _find_lease(scope: Scope, link: Link, cluster: Cluster, lease_id: int, now: float) -> KnownLease:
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
    lease = leases[lease_id] = KnownLease(lease_id, now)
    return lease
