"""Leases that are about to run out, and those that did."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from h2scope import events
from h2scope.diagnosis.detector import Detector
from h2scope.diagnosis.etcd.kinds import SERVER_TROUBLE
from h2scope.diagnosis.store import FindingStore
from h2scope.diagnosis.verdict import Outcome, ProbeWish, Resolved, Verdict
from h2scope.dialects.etcd.clusters import member_of
from h2scope.dialects.etcd.leases import SLACK_SECONDS, KeepAliveReader, is_unanswered
from h2scope.state.cluster import KeepAliveStream, Lease, lease_name
from h2scope.state.scope import Notice, Scope
from h2scope.state.stream import Ending
from h2scope.state.units import format_duration
from h2scope.wire import codes
from h2scope.wire.protobuf import signed

# A lease that should have run out stays a worry for this long, in case etcd says what became of it.
LINGER_SECONDS = 10.0
_SLICE = 1000

# listener, rule
_Group = tuple[str, str | None]


class LeaseAtRisk(Detector):
    """Clients renew after a third of the TTL. By half of it, a renewal that was tried must have got through.

    A client that merely stops renewing may mean to, so that alone is no risk.
    """

    def __init__(self, scope: Scope, findings: FindingStore, may_probe: bool) -> None:
        super().__init__(scope, findings, may_probe)
        self._reported: dict[_Group, set[Lease]] = {}

    def sweep(self, now: float) -> Iterator[Outcome | None]:
        at_risk: dict[_Group, set[Lease]] = {}
        for cluster in list(self.scope.clusters.values()):
            for index, lease in enumerate(list(cluster.leases.values()), 1):
                carrier = lease.stream
                if carrier and _is_running_out(lease, carrier, now):
                    rule = _rule_on(self.scope, carrier)
                    if _is_interrupted(lease, carrier, rule, now):
                        at_risk.setdefault((carrier.listener, rule), set()).add(lease)
                if index % _SLICE == 0:
                    yield None
        for listener in {listener for listener, _ in self._reported} - {listener for listener, _ in at_risk}:
            yield Resolved("lease-at-risk", listener)
        for group, leases in at_risk.items():
            verdict = self._verdict(group, leases, now)
            yield verdict
            if verdict.count and not (verdict.rule or verdict.caused_by):
                yield ProbeWish(self.scope.listeners[group[0]], "a lease's renewals went unanswered", deep=True)
        self._reported = at_risk

    def _verdict(self, group: _Group, leases: set[Lease], now: float) -> Verdict:
        lease = min(leases, key=lambda lease: (lease.expires_at < now, lease.expires_at, lease.id))
        left = lease.expires_at - now
        outlook = f"runs out in {format_duration(left)}" if left > 0 else "may have run out"
        evidence = _history(lease, now)
        if len(leases) > 1:
            evidence.append(f"{len(leases)} leases are at risk here")
        return Verdict(
            "lease-at-risk",
            f"Lease {lease_name(lease.id)} {outlook}, and no renewal is getting through.",
            evidence,
            count=len(leases - self._reported.get(group, set())),
            listener=group[0],
            conn=lease.stream.link_id if lease.stream else None,
            rule=group[1],
            caused_by=_explanation(self.findings, lease) or self._server_trouble(*group),
        )

    def _server_trouble(self, listener: str, rule: str | None) -> str | None:
        """Looked up at every sweep, since the probe that finds it ends after the warning was written."""
        causes = (self.findings.find(kind, listener) for kind in SERVER_TROUBLE)
        return next((cause.id for cause in causes if cause and cause.injected == (rule is not None)), None)


class LeaseLost(Detector):
    """Only etcd's own word counts: a lease that looks overdue from here may have been renewed elsewhere."""

    def on_event(self, notice: Notice) -> Iterable[Outcome]:
        event, link, stream = notice.event, notice.link, notice.stream
        if not isinstance(event, events.Lease) or event.action != "expired" or link is None or stream is None:
            return
        member = member_of(link)
        if member and (lease := member.cluster.leases.get(signed(int(event.lease, 16)))):
            yield from self._lost(lease, isinstance(stream.route.reader, KeepAliveReader), notice.at)

    def _lost(self, lease: Lease, renewing: bool, now: float) -> Iterator[Verdict]:
        name, carrier = lease_name(lease.id), lease.stream
        said = "a renewal" if renewing else "a question about it"
        evidence = [*_history(lease, now), f"etcd then answered {said}: the lease does not exist"]
        lost = Verdict("lease-lost", "", evidence)
        rule = _rule_on(self.scope, carrier) if carrier else None
        if carrier is not None and _is_interrupted(lease, carrier, rule, now):
            cause = "its keep-alive stream failed" if carrier.failed else "its renewals stopped getting through"
            yield replace(
                lost,
                summary=f"Lease {name} was lost after {cause}.",
                listener=carrier.listener,
                rule=rule,
                caused_by=_explanation(self.findings, lease),
            )
        elif renewing and _was_kept_alive(lease):
            summary = f"Lease {name} ran out between two renewals, {format_duration(now - lease.renewed_at)} apart."
            yield replace(lost, summary=summary, key="client", case="client", severity="warning")
        elif renewing:
            summary = f"A client tried to renew lease {name}, which had expired or been revoked."
            yield replace(lost, summary=summary, key="unknown", case="unknown", severity="info", confidence="certain")


def _is_running_out(lease: Lease, carrier: KeepAliveStream, now: float) -> bool:
    left = lease.expires_at - now
    if left > lease.ttl / 2 or lease.gone_at is not None or lease.revoking or not lease.ttl:
        return False
    if carrier.ending is not None and carrier.ending.how == "unseen":
        return False  # its connection went blind, and renewals may be passing unread
    # Without a leader nothing expires, so a renewal that still waits may yet save it.
    return left > -LINGER_SECONDS or (carrier.ending is None and lease.asked_at is not None)


def _is_interrupted(lease: Lease, carrier: KeepAliveStream, rule: str | None, now: float) -> bool:
    """Something other than its client stopped the renewals, while the lease could still have been saved."""
    deadline, ending = lease.renewed_at + lease.ttl, carrier.ending
    if ending is not None and carrier.failed and ending.at < deadline:
        return True
    # A renewal that a rule drops or holds back is never seen.
    if rule is not None and (ending is None or ending.at > deadline - lease.ttl / 2):
        return True
    asked_at = lease.asked_at
    overdue = asked_at is not None and asked_at < deadline and now - asked_at >= min(SLACK_SECONDS, lease.ttl / 6)
    return overdue and is_unanswered(lease)


def _was_kept_alive(lease: Lease) -> bool:
    """Its client never let go of it. A single renewal on a call that was then cancelled is a one-off."""
    if lease.stream is None or not lease.renewals:
        return False
    ending = lease.stream.ending
    return ending is None or (ending.how != "trailers" and lease.renewals > 1)


def _history(lease: Lease, now: float) -> list[str]:
    if not lease.term:
        return ["neither its grant nor a renewal was seen here"]
    last = "last renewed" if lease.renewals else "granted"
    lines = [f"its TTL is {lease.ttl}s, and it was {last} here {format_duration(now - lease.renewed_at)} ago"]
    carrier = lease.stream
    if carrier is None:
        return lines
    where = f"stream {carrier.stream_id} of connection {carrier.link_id}"
    if lease.asked_at is not None and lease.asked_at < now and is_unanswered(lease):
        lines.append(f"a renewal sent {format_duration(now - lease.asked_at)} ago had no answer in time")
    if carrier.ending is not None:
        ago = format_duration(now - carrier.ending.at)
        lines.append(f"its keep-alive, {where}, {_describe(carrier.ending)} {ago} ago")
    else:
        lines.append(f"its keep-alive, {where}, is still open")
    return lines


def _describe(ending: Ending) -> str:
    by = {"client": "the client", "upstream": "the next hop", "proxy": "h2scope"}[ending.by]
    if ending.how == "rst_stream":
        return f"was reset with {codes.error_name(ending.code or 0)} by {by}"
    if ending.status == codes.OK:
        return "was closed by the client"
    if ending.how == "trailers":
        return f"ended with {codes.status_name(ending.status)}" + (f" `{ending.message}`" if ending.message else "")
    return f"was cut when {by} closed the connection" if ending.how == "cut" else f"was ended by {by}"


def _explanation(findings: FindingStore, lease: Lease) -> str | None:
    carrier = lease.stream
    finding = findings.explaining(carrier.link_id, carrier.stream_id) if carrier and carrier.ending else None
    # What was said of a lease on that stream does not explain the stream's end.
    return None if finding is None or finding.startswith("lease-") else finding


def _rule_on(scope: Scope, carrier: KeepAliveStream) -> str | None:
    if carrier.ending is not None:
        return carrier.ending.rule
    link = scope.links.get(carrier.link_id)
    stream = link.streams.get(carrier.stream_id) if link else None
    return stream.rule or link.rule if link and stream else None
