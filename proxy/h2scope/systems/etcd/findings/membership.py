"""The member lists that clients fetch, and what the proxy's own listeners show of each member.

It dials no address that it has learned from the wire.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from h2scope.diagnosis.cause import Kind, Outcome, Resolved, rival
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.health import FROZEN, NO_LEADER
from h2scope.diagnosis.reaching import UPSTREAM_DOWN
from h2scope.state.observations import Failed, SeenListener, Tick
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import quorum
from h2scope.systems.etcd.observations import Roster, SeenCluster

_FRESH = 5.0
_OUT_OF_REACH = {UPSTREAM_DOWN: "cannot connect to it", FROZEN: "gets no answer from it"}

# fmt: off
BYPASS = Kind("proxy-bypass", "info",
    "A client fetched an etcd member list whose addresses lead around the proxy.",
    "A client that dials the listed addresses (etcdctl with --cluster, Go's client with AutoSyncInterval) leaves the "
    "proxy, and its calls are then neither seen nor faulted. Other clients are not affected. To keep them all, turn "
    "that off, or put each member's proxy in its --advertise-client-urls.", needs="a proxy",
    rivals=[
        rival("proxy-bypass", "the client goes on to dial the listed addresses",
            "see whether its calls stop appearing here while it keeps working"),
        rival("list-only-read", "the client only reads the list", "see whether its calls keep appearing here")])
_TOO_SOON = rival("members-just-connected", "all are up, but one has been connected for less than 5 s",
    "try the change again")
# fmt: on


class Membership(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.roster = Roster(at=0.0)
        self._judged_at: dict[str, float] = {}

    def presences(self) -> dict[int, quorum.Presence]:
        known: dict[int, quorum.Presence] = {}
        for listener, member in self.roster.by_listener.items():
            if self.desk.now - member.seen_at < _FRESH:
                known[member.id] = quorum.ANSWERS
            for kind, why in _OUT_OF_REACH.items():
                if (finding := self.findings.find(kind, listener)) and not finding.injected:
                    known[member.id] = quorum.Presence("unreachable", f"listener {listener} {why}")
        return known

    def seats(self, listener: str) -> list[quorum.Seat]:
        """The voters in the latest member list of the cluster that answers there."""
        member = self.roster.by_listener.get(listener)
        return quorum.seats_of(member.cluster.listed, self.presences()) if member else []

    @sees(Roster)
    def remember(self, roster: Roster) -> None:
        self.roster = roster

    @explains(Failed)
    def refused_change(self, call: Failed) -> Answer:
        if call.message not in (errors.UNHEALTHY_CLUSTER, errors.TOO_FEW_STARTED):
            return None
        seats = self.seats(call.link.listener.name)
        evidence = [f"{call.method} ended with `{call.message}`", *(quorum.roll_call(seats) if seats else [])]
        summary = "etcd refuses to change its members, because not enough of them are in touch for that to be safe."
        more = {"key": "refusal", "count": 1, "verbatim": True, "candidates": [*quorum.open_causes(seats), _TOO_SOON]}
        return [quorum.SPARE_MEMBERS_GONE.seen(summary, evidence, None, **more)]

    @sees(Tick)
    def judge_lists(self, tick: Tick) -> Iterator[Outcome]:
        for cluster in {member.cluster.id: member.cluster for member in self.roster.members}.values():
            for listener, listed_at in cluster.listed_at.items():
                if listed_at > self._judged_at.get(listener, -math.inf):
                    self._judged_at[listener] = listed_at
                    yield _bypass(listener, cluster, tick)
                    if not self.findings.find(NO_LEADER, listener):
                        yield self._unstarted(listener, cluster)

    def _unstarted(self, listener: str, cluster: SeenCluster) -> Outcome:
        """Only a note, since every new member is in this state for a moment."""
        seats = quorum.seats_of(cluster.listed, self.presences())
        verdict = quorum.with_leader(seats) if any(not seat.name for seat in seats) else None
        return (
            replace(verdict, severity="info", listener=listener)
            if verdict
            else Resolved(quorum.STALE_MEMBERS, listener, "")
        )


def _bypass(listener: str, cluster: SeenCluster, tick: Tick) -> Outcome:
    urls = [url for member in cluster.listed for url in member.client_urls]
    around = [url for url in urls if not any(_may_lead_to(url, own) for own in tick.listeners)]
    if not around:
        return Resolved(BYPASS, listener)
    summary = "a client fetched etcd's member list, whose addresses lead around the proxy"
    listens = f"this proxy listens on {', '.join(own.listen for own in tick.listeners)}"
    evidence = [f"the list names {', '.join(around[: quorum.MOST_LINES])}", listens]
    return BYPASS.seen(summary, evidence, "possible", listener=listener)


def _may_lead_to(url: str, listener: SeenListener) -> bool:
    """Other members' proxies, and this one under another name, are known only by their port."""
    try:
        address = urlsplit(url).netloc
    except ValueError:
        return False
    port, listen_port, upstream_port = (
        text.rpartition(":")[2] for text in (address, listener.listen, listener.upstream)
    )
    return address == listener.listen or (port == listen_port and port != upstream_port)
