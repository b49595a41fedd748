"""Leases that are about to run out, and those that did."""

from collections import defaultdict
from collections.abc import Iterator

from h2scope.diagnosis.cause import Cause, Kind, Outcome, ProbeWish, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.health import SERVER_TROUBLE
from h2scope.state.observations import AboutLink, Closed, Failed, StillOpen, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration
from h2scope.systems.etcd import api
from h2scope.systems.etcd.findings.lease_ttl import TTL_INVALID
from h2scope.systems.etcd.observations import SLACK_SECONDS, LeaseExpired, RunningOut, SeenLease
from h2scope.systems.etcd.state import lease_name
from h2scope.wire import codes

# By listener and rule, and then by id.
_AtRisk = dict[tuple[str, str | None], dict[int, SeenLease]]
_MOST_CLIENTS = 1000
# Of each client's failed tries, the latest are kept, this far apart.
_MOST_TRIES = 256
_TRIES_APART = 0.25

# fmt: off
LEASE_AT_RISK = Kind("lease-at-risk", "warning",
    "Half of an etcd lease's TTL has passed, and its renewals are not getting through. A client that simply stops "
    "renewing raises nothing. While a renewal has waited for under a third of the TTL and nothing else is wrong, it "
    "is `info`.",
    "When a lease runs out, its keys are deleted and its locks and elections pass to others. Mend what stops the "
    "renewals. A client should renew on a new stream, or at another member, once half the TTL has passed without an "
    "answer; if this one already has, by a way that avoids this proxy, the lease is safe.",
    follows=SERVER_TROUBLE, needs="every packet", is_real=True)
ANSWER_DUE = Cause("lease-answer-due", LEASE_AT_RISK,
    "Nothing to do behind `etcd grpc-proxy`, which answers a renewal only when it next renews the lease itself. This "
    "becomes a warning if the answer takes over a third of the TTL.", severity="info", confidence="possible", rivals=[
        rival("lease-answer-due", "the upstream is a grpc-proxy", "see whether the answer comes in time"),
        rival("lease-at-risk", "the renewal is stuck", "`h2scope probe` on the upstream tells")])
LEASE_LOST = Kind("lease-lost", "error",
    "etcd itself says that a lease that was being renewed is gone. `caused_by` names what stopped the renewals, "
    "and the evidence says whether the client went on trying.",
    "Its keys are deleted, and any lock or leadership that it held has passed on; the holder must stop acting on it "
    "and take a new lease. Mend what stopped the renewals. A client survives that by renewing on a new stream once "
    "half the TTL has passed without an answer, or with a longer TTL.", follows=(*SERVER_TROUBLE, LEASE_AT_RISK),
    is_real=True)
CLIENT_STOPPED = Cause("lease-client-stopped", LEASE_LOST,
    "Its keys are deleted, and any lock or leadership that it held has passed on; the holder must stop acting on it "
    "and take a new lease. A correct client opens a new keep-alive stream as soon as one ends, even with status OK, "
    "and goes on trying until the TTL has passed. Check the library's retry delay and any circuit breaker against the "
    "TTL.", is_clients=True)
RENEWED_LATE = Cause("lease-renewed-too-late", LEASE_LOST,
    "Its keys are deleted, and any lock or leadership that it held has passed on. The renewals stopped on the client's "
    "side of this proxy: look for a pause in the client (garbage collection, a blocked event loop, CPU throttling) or "
    "a hop in front, or use a longer TTL.", severity="warning", key="client")
ALREADY_GONE = Cause("lease-already-gone", LEASE_LOST,
    "Nothing is wrong if it was revoked or left to expire on purpose. Otherwise its holder must take a new lease.",
    severity="info", confidence="certain", key="unknown")
GONE_UNSEEN = Cause("lease-gone-in-a-gap", LEASE_LOST,
    "Unless it was revoked on purpose, its holder must take a new lease. Capture without loss to see why it went.",
    severity="warning", confidence="possible", key="gap", rivals=[
        rival("lease-lost", "its renewals stopped, or did not get through", "read the client's log at this time"),
        rival("lease-already-gone", "it was revoked in the packets that are missing", "read the client's log too")])
# fmt: on


class Leases(Detector):
    """Clients renew after a third of the TTL. By half of it, a renewal that was tried must have got through."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._at_risk: _AtRisk = defaultdict(dict)
        self._reported: _AtRisk = {}
        # The listeners whose upstream has answered a renewal late, but within its turn, with nothing else wrong.
        self._unhurried: set[str] = set()
        # By client, or by host where no call says more: its tries that did not get as far as naming a lease.
        self._tries: Recent[list[float]] = Recent(_MOST_CLIENTS)

    @sees(Failed, StillOpen, Closed)
    def note_try(self, seen: AboutLink) -> None:
        link = seen.link
        if isinstance(seen, Failed) and seen.method == api.LEASE + "LeaseKeepAlive":
            who, at = link.caller, seen.opened_at
        elif not link.served:
            who, at = link.caller._replace(subject="", agent=""), seen.at
        else:
            return
        tries = self._tries.get(who) or []
        is_close = len(tries) > 1 and at - tries[-2] < _TRIES_APART
        self._tries.set(who, [*tries[-_MOST_TRIES : len(tries) - is_close], at])

    @sees(RunningOut)
    def gather(self, seen: RunningOut) -> None:
        for lease in seen.leases:
            if not (lease.carrier and _is_interrupted(lease, seen.at)):
                continue
            if not (lease.carrier.listener in self._unhurried and _awaits_its_turn(lease, seen.at)):
                self._at_risk[lease.carrier.listener or "", lease.carrier.rule][lease.id] = lease

    @sees(Tick)
    def warn(self, tick: Tick) -> Iterator[Outcome]:
        before, self._reported, self._at_risk = self._reported, self._at_risk, defaultdict(dict)
        for listener in sorted({listener for listener, _ in before} - {listener for listener, _ in self._reported}):
            found = self.findings.find(LEASE_AT_RISK, listener)
            if found and found.cause == ANSWER_DUE.name:
                self._unhurried.add(listener)
            yield Resolved(LEASE_AT_RISK, listener)
        for (listener, rule), leases in self._reported.items():
            stuck = [lease for lease in leases.values() if not _awaits_its_turn(lease, tick.at)]
            lease = min(stuck or leases.values(), key=lambda one: (one.expires_at < tick.at, one.expires_at, one.id))
            left = lease.expires_at - tick.at
            outlook = f"runs out in {format_duration(left)}" if left > 0 else "may have run out"
            summary = f"lease {lease_name(lease.id)} {outlook}, and no renewal is getting through"
            evidence = [*_history(lease, tick.at), *self._effort(lease, tick.at)]
            evidence += [f"{len(leases)} leases are at risk here"] * (len(leases) > 1)
            new = len(leases.keys() - before.get((listener, rule), {}).keys())
            # Looked up at every round, since the probe that finds it ends after the warning was written.
            cause = self._explanation(lease) or self.findings.first_open(SERVER_TROUBLE, listener, rule is not None)
            conn = lease.carrier and lease.carrier.conn
            row: Cause = LEASE_AT_RISK
            if not (cause or stuck):
                row, summary = (
                    ANSWER_DUE,
                    f"lease {lease_name(lease.id)} {outlook}, and its renewal is not answered yet",
                )
            yield row.seen(summary, evidence, count=new, listener=listener, conn=conn, rule=rule, caused_by=cause)
            if new and not (rule or cause):
                yield ProbeWish(listener, "a lease's renewals went unanswered", deep=True)

    @sees(LeaseExpired)
    def lost(self, seen: LeaseExpired) -> Iterator[Verdict]:
        """Only etcd's own word counts: a lease that looks overdue from here may have been renewed elsewhere."""
        lease, name, said = (
            seen.lease,
            lease_name(seen.lease.id),
            "a renewal" if seen.renewing else "a question about it",
        )
        gone = f"etcd then answered {said}: the lease does not exist"
        evidence = [*_history(lease, seen.at), *self._effort(lease, seen.at), gone]
        if lease.has_gap:
            evidence = [gone, "the capture has missed packets since its last renewal was seen"]
            yield GONE_UNSEEN.seen(f"lease {name} is gone, although it had been kept alive", evidence)
        elif (carrier := lease.carrier) and _is_interrupted(lease, seen.at):
            why = "its keep-alive stream failed" if lease.failed else "its renewals stopped getting through"
            has_stopped = self._has_stopped(lease, seen.at)
            summary = f"lease {name} was lost after {why}" + ", and its client stopped trying" * has_stopped
            row, cause = CLIENT_STOPPED if has_stopped else LEASE_LOST, self._explanation(lease)
            yield row.seen(summary, evidence, listener=carrier.listener, rule=carrier.rule, caused_by=cause)
        elif seen.renewing and _was_kept_alive(lease):
            gap = format_duration(seen.at - lease.renewed_at)
            yield RENEWED_LATE.seen(f"lease {name} ran out between two renewals, {gap} apart", evidence)
        elif seen.renewing:
            yield ALREADY_GONE.seen(
                f"a client tried to renew lease {name}, which had expired or been revoked", evidence
            )

    def _last_try(self, lease: SeenLease) -> float:
        """The latest that could still have saved it."""
        deadline, caller = lease.renewed_at + lease.ttl, lease.caller
        clients = (caller, caller._replace(subject="", agent="")) if caller else ()
        return max([lease.tried_at, *(at for who in clients for at in self._tries.get(who) or () if at < deadline)])

    def _has_stopped(self, lease: SeenLease, now: float) -> bool:
        """It let a whole turn pass, although it knew that its stream had failed."""
        if lease.ending is None or not lease.failed or self._last_try(lease) > lease.ending.at:
            return False
        return min(now, lease.renewed_at + lease.ttl) - lease.ending.at > max(lease.ttl / 3, SLACK_SECONDS)

    def _effort(self, lease: SeenLease, now: float) -> list[str]:
        """Whether the client went on trying."""
        if not (lease.term and _is_interrupted(lease, now)):
            return []
        until, tried_at = min(now, lease.renewed_at + lease.ttl), self._last_try(lease)
        troubled_at = lease.ending.at if lease.ending and lease.failed else lease.asked_at or lease.renewed_at
        if tried_at > troubled_at and until - tried_at > lease.ttl / 2:
            return [f"the client tried again at first, and then not for {format_duration(until - tried_at)}"]
        if tried_at > troubled_at:
            return [f"the client went on trying: its last try in time was {format_duration(now - tried_at)} ago"]
        verdict = "stopped trying: it made no" if self._has_stopped(lease, now) else "made no further"
        return [f"the client {verdict} try here in the {format_duration(until - troubled_at)} that followed"]

    def _explanation(self, lease: SeenLease) -> str | None:
        carrier = lease.carrier
        found = self.findings.explaining(carrier.conn, carrier.stream) if carrier and lease.ending else None
        # What was said of a lease on that stream does not explain the stream's end.
        return found.id if found and found.kind not in (LEASE_LOST.name, TTL_INVALID.name) else None


def _is_interrupted(lease: SeenLease, now: float) -> bool:
    """Something other than its client stopped the renewals, while the lease could still have been saved."""
    deadline, ending, asked_at = lease.renewed_at + lease.ttl, lease.ending, lease.asked_at
    if ending is not None and lease.failed and ending.at < deadline:
        return True
    # A renewal that a rule drops or holds back is never seen.
    if lease.carrier and lease.carrier.rule and (ending is None or ending.at > deadline - lease.ttl / 2):
        return True
    overdue = asked_at is not None and asked_at < deadline and now - asked_at >= min(SLACK_SECONDS, lease.ttl / 6)
    return overdue and lease.unanswered


def _awaits_its_turn(lease: SeenLease, now: float) -> bool:
    """grpc-proxy renews after each third of the TTL, and holds its clients' renewals until then."""
    if lease.asked_at is None or lease.ending or not lease.carrier or lease.carrier.rule:
        return False
    return now - lease.asked_at < lease.ttl / 3 + SLACK_SECONDS and now < lease.expires_at


def _was_kept_alive(lease: SeenLease) -> bool:
    """Its client never let go of it. A single renewal on a call that was then cancelled is a one-off."""
    if lease.carrier is None or not lease.renewals:
        return False
    return lease.ending is None or (lease.ending.how != "trailers" and lease.renewals > 1)


def _history(lease: SeenLease, now: float) -> list[str]:
    if not lease.term:
        return ["neither its grant nor a renewal was seen here"]
    last = "last renewed" if lease.renewals else "granted"
    lines = [f"its TTL is {lease.ttl}s, and it was {last} here {format_duration(now - lease.renewed_at)} ago"]
    if lease.carrier is None:
        return lines
    if lease.asked_at is not None and lease.asked_at < now and lease.unanswered:
        lines.append(f"a renewal sent {format_duration(now - lease.asked_at)} ago had no answer in time")
    fate = "is still open"
    if ending := lease.ending:
        fate = "was closed by the client" if ending.status == codes.OK and not lease.failed else ending.words("fate")
        fate += f" {format_duration(now - ending.at)} ago"
    return [*lines, f"its keep-alive, stream {lease.carrier.stream} of connection {lease.carrier.conn}, {fate}"]
