"""A lease's TTL that cannot be true, and the leader change that goes with it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from h2scope.diagnosis.cause import Cause, Kind, Verdict
from h2scope.diagnosis.detector import Detector, sees
from h2scope.state.units import format_duration
from h2scope.systems.etcd.observations import ImpossibleTtl, TermChanged
from h2scope.systems.etcd.state import TermChange, lease_name

# The largest int64, in nanoseconds: how a leader that stepped down marks a lease.
NEVER_EXPIRES = 9_223_372_036
NEARBY_SECONDS = 60.0

# fmt: off
TTL_INVALID = Kind("lease-ttl-invalid", "error",
    "etcd gave a lease a TTL above its grant. See [the incident](incidents/bogus-lease-ttl.md).",
    "A leader that has just stepped down marks its leases as never expiring, and etcd before 3.4.32 and 3.5.14 can "
    "still answer from that state (etcd-io/etcd#17506). The lease itself is unharmed. Upgrade etcd, which then answers "
    "`leader changed`. Until then, have clients ask again when TTL is above grantedTTL.")
OTHER_TTL = Cause("lease-ttl-unexplained", TTL_INVALID,
    "This is not the value of etcd's known defect (9223372036, fixed in 3.4.32 and 3.5.14). Check whether the lease's "
    "id was granted again, or something in between changes answers. Have clients ask again when TTL is above "
    "grantedTTL.")
# fmt: on


class InvalidTtl(Detector):
    # The answer usually comes just ahead of the first one from the new term.
    _latest: ImpossibleTtl | None = None

    @sees(ImpossibleTtl)
    def sighted(self, seen: ImpossibleTtl) -> Iterator[Verdict]:
        self._latest = seen
        yield _verdict(seen, _nearest(seen, seen.member.cluster.term_changes))

    @sees(TermChanged)
    def term_changed(self, seen: TermChanged) -> Iterator[Verdict]:
        if (latest := self._latest) and latest.member.cluster.id == seen.cluster.id:
            change = _nearest(latest, seen.cluster.term_changes)
            if change is not None and change.at == seen.at > latest.at:
                self._latest = None
                yield replace(_verdict(latest, change), count=0, is_news=True)


def _nearest(seen: ImpossibleTtl, changes: Sequence[TermChange]) -> TermChange | None:
    nearby = [change for change in changes if abs(change.at - seen.at) < NEARBY_SECONDS]
    return min(nearby, key=lambda change: abs(change.at - seen.at), default=None)


def _verdict(seen: ImpossibleTtl, change: TermChange | None) -> Verdict:
    limit = f"its grant of {seen.lease.ttl}s" if seen.lease.ttl else "any grant"
    summary = f"lease {lease_name(seen.lease.id)} was said to have {seen.ttl}s left, which is more than {limit}"
    evidence = [f"{seen.method} was answered with TTL {seen.ttl} and no error"]
    if seen.rule is None:
        evidence[0] += f", by member {seen.member.name}" + (seen.member.version and f" (etcd {seen.member.version})")
    if seen.ttl == NEVER_EXPIRES:
        evidence.append("that is the largest int64 as nanoseconds, etcd's mark for a lease that it no longer times")
    if change is None:
        evidence.append("no leader change has been seen here")
    else:
        gap = change.at - seen.at
        when = f"{format_duration(abs(gap))} {'later' if gap > 0 else 'earlier'}" if gap else "at that moment"
        summary += f". The leader changed {when}"
        evidence.append(f"the leader changed: the term went from {change.previous} to {change.term} {when}")
    cause = TTL_INVALID if seen.ttl == NEVER_EXPIRES else OTHER_TTL
    return cause.seen(summary, evidence, "certain", listener=seen.place.listener, conn=seen.place.conn, rule=seen.rule)
