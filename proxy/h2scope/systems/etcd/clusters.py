"""Keeps the clusters: who answers, in which term, and who the members are."""

from h2scope.diagnosis.facts import ListedMember
from h2scope.events import Leader
from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.errors import meaning_of
from h2scope.systems.etcd.observations import Roster, SeenCluster, SeenMember, TermChanged
from h2scope.systems.etcd.state import RECENT_TERMS, Cluster, Member, TermChange, hex_id
from h2scope.wire.message import Message
from h2scope.wire.protobuf import varint_field

# Answers overtake each other, so for this long an older term is only a straggler.
STRAGGLER_SECONDS = 10.0
MOST_URLS = 8
_ROSTER_FRESH = 0.1


def listed_members(entries: list[Message]) -> list[ListedMember]:
    """An entry without an id is no member: `etcd grpc-proxy` lists itself so, in place of the members."""
    return [
        ListedMember(
            one.unsigned(1), one.text(2), one.texts(3)[:MOST_URLS], one.texts(4)[:MOST_URLS], bool(one.unsigned(5))
        )
        for one in entries
        if one.unsigned(1)
    ]


def freeze_member(member: Member) -> SeenMember:
    return SeenMember.of(member, cluster=SeenCluster.of(member.cluster))


class Clusters:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.by_id: dict[int, Cluster] = {}
        # Who last answered on each listener. Who last answered on a link is in its `notes`.
        self.by_listener: dict[str, Member] = {}
        self._error_at = 0.0

    def member_of(self, link: Link) -> Member | None:
        return link.notes if isinstance(link.notes, Member) else self.by_listener.get(link.listener.name)

    def describe_call(self, link: Link, stream: Stream, ending: Ending) -> None:
        if isinstance(link.notes, Member):
            stream.add_detail("member", hex_id(link.notes.id))
        if ending.message and (meaning := meaning_of(ending.message)):
            stream.add_detail("meaning", meaning)
            if ending.at - self._error_at > _ROSTER_FRESH:
                self._error_at = ending.at
                self.call_the_roll(ending.at)

    def call_the_roll(self, now: float) -> None:
        members = [freeze_member(member) for cluster in self.by_id.values() for member in cluster.members.values()]
        self.scope.observe(
            Roster(members, {name: freeze_member(own) for name, own in self.by_listener.items()}, at=now)
        )

    def note_header(self, link: Link, stream: Stream, response: Message, now: float, leader: int = 0) -> Member | None:
        header = response.message(1)
        cluster_id, member_id, term = header.unsigned(1), header.unsigned(2), header.unsigned(4)
        if not (header.intact and cluster_id and member_id):
            return None
        cluster = self.find(link, cluster_id, now)
        member = link.notes = self.by_listener[link.listener.name] = self._find_member(link, cluster, member_id, now)
        member.listener, link.node, link.listener.node = link.listener.name, member_id, member_id
        if term < member.term:
            if not term or (now - member.seen_at < STRAGGLER_SECONDS and not (member.rule or stream.rule)):
                return member
            if stream.rule is None:
                # A member's term never falls. The cluster was rebuilt under the same ids, or a rule had forged it.
                cluster.term, cluster.term_rule, cluster.term_changes = term, None, []
        self.note_term(link, stream, cluster, term, now, member_id, leader)
        member.term, member.rule, member.seen_at = term, stream.rule, now
        member.revision = header.signed(3) or member.revision
        return member

    def note_term(
        self, link: Link, stream: Stream, cluster: Cluster, term: int, now: float, member: int = 0, leader: int = 0
    ) -> None:
        previous = cluster.term
        if term <= previous:
            return
        cluster.term, cluster.term_at, cluster.term_rule = term, now, stream.rule
        if previous:
            change = TermChange(cluster.seen_at, now, previous, term)
            cluster.term_changes = [*cluster.term_changes, change][-RECENT_TERMS:]
            event = Leader(term=term, previous_term=previous, cluster=hex_id(cluster.id))
            event.member, event.leader = hex_id(member) if member else None, hex_id(leader) if leader else None
            self.scope.emit(event, now, link)
            listener = min((member.listener for member in cluster.members.values()), default=None)
            self.scope.observe(TermChanged(SeenCluster.of(cluster), listener, at=now, place=link.place(stream)))

    def note_status(self, link: Link, stream: Stream, status: Message, now: float) -> None:
        # Status takes its header and its leader at different moments; the leader belongs to the term in the body.
        term, leader = status.unsigned(6), status.unsigned(4)
        member = self.note_header(link, stream, status, now, leader if term == status.message(1).unsigned(4) else 0)
        if member is not None and status.intact:
            member.status_at, member.status_term, member.leader, member.version = now, term, leader, status.text(2)

    def note_members(self, link: Link, cluster: Cluster, entries: list[Message], now: float) -> None:
        if len(entries) > self.scope.limits.members:
            self.scope.passed_limit("members", "kept only the start of an etcd member list", now, link)
        cluster.listed = listed_members(entries[: self.scope.limits.members]) or cluster.listed

    def find(self, link: Link, cluster_id: int, now: float) -> Cluster:
        if cluster_id not in self.by_id:
            if len(self.by_id) >= self.scope.limits.members:
                del self.by_id[min(self.by_id.values(), key=lambda cluster: cluster.seen_at).id]
                self.scope.passed_limit("members", "forgot the etcd cluster that answered longest ago", now, link)
            self.by_id[cluster_id] = Cluster(cluster_id)
        return self.by_id[cluster_id]

    def _find_member(self, link: Link, cluster: Cluster, member_id: int, now: float) -> Member:
        if member_id not in cluster.members:
            if len(cluster.members) >= self.scope.limits.members:
                del cluster.members[min(cluster.members.values(), key=lambda member: member.seen_at).id]
                self.scope.passed_limit("members", "forgot the etcd member that answered longest ago", now, link)
            identity = varint_field(1, cluster.id) + varint_field(2, member_id)
            cluster.members[member_id] = Member(cluster, member_id, identity, now)
        return cluster.members[member_id]
