"""Which listeners lead to which members of which cluster."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.facts import ListedMember, Probed
from h2scope.systems.etcd.findings.cluster import alternate
from h2scope.systems.etcd.observations import Roster
from h2scope.systems.etcd.survey import survey_of


class Bench(NamedTuple):
    """The members of one cluster that each have a listener: their ids, by the listener's name."""

    cluster: int
    members: dict[str, int]
    # Empty until a client or a probe has fetched it.
    listed: Sequence[ListedMember]

    @property
    def size(self) -> int:
        """The voters, or failing a list the members that have a listener."""
        return sum(not one.learner for one in self.listed) or self.count(self.members)

    def count(self, listeners: Collection[str]) -> int:
        learners = {one.id for one in self.listed if one.learner}
        return len({self.members[name] for name in listeners} - learners)


class Seating(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # By listener, all those of its cluster.
        self.fellows: dict[str, Collection[str]] = {}
        # By listener, the cluster and the member. A balancer is no one member, and has 0.
        self._seats: dict[str, tuple[int, int]] = {}
        self._lists: dict[int, Sequence[ListedMember]] = {}

    def benches(self) -> Iterator[Bench]:
        """Of the clusters that have listeners for several members."""
        # A sidecar that is down says nothing of the member behind it.
        redirected = {name for name, listener in self.desk.listeners.items() if listener.sidecar}
        seats = sorted((name, seat) for name, seat in self._seats.items() if name not in redirected)
        for cluster in sorted({cluster for _, (cluster, _) in seats}):
            members = {name: member for name, (own, member) in seats if own == cluster and member}
            if len(set(members.values())) > 1:
                yield Bench(cluster, members, self._lists.get(cluster, ()))

    @sees(Roster)
    def answered(self, roster: Roster) -> None:
        for name, member in roster.by_listener.items():
            if member.rule is None:
                is_balancer = any(
                    one.listener == name and one.id != member.id and alternate(one, member) for one in roster.members
                )
                self._seat(name, member.cluster.id, 0 if is_balancer else member.id, member.cluster.listed)

    @sees(Probed)
    def probed(self, seen: Probed) -> None:
        etcd, name = survey_of(seen.facts), seen.wish.listener
        if etcd.node:
            _, member = self._seats.get(name, (0, etcd.node))
            self._seat(name, etcd.cluster_id, member and etcd.node, etcd.members)

    def _seat(self, name: str, cluster: int, member: int, listed: Sequence[ListedMember]) -> None:
        seats = self._seats | {name: (cluster, member)}
        # One that has been down since the start has never said who it is.
        for listener in self.desk.listeners.values():
            for one in listed:
                if any(url.partition("://")[2] == listener.upstream for url in one.client_urls):
                    seats.setdefault(listener.name, (cluster, one.id))
        clusters = {own for own, _ in seats.values()}
        lists = self._lists | ({cluster: listed} if listed else {})
        self._seats, self._lists = seats, {own: lists[own] for own in clusters & lists.keys()}
        known = {own: seat[0] for own, seat in seats.items() if own in self.desk.listeners}
        self.fellows.update({own: [other for other in known if known[other] == known[own]] for own in known})
