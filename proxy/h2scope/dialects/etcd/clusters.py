"""Keeps `Scope.clusters`: who answers, in which term, and who the members are."""

from __future__ import annotations

from h2scope.dialects.etcd.errors import meaning_of
from h2scope.events import Leader
from h2scope.state.cluster import RECENT_TERMS, Cluster, ListedMember, Member, TermChange, hex_id
from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Ending, Stream
from h2scope.wire.message import Message
from h2scope.wire.protobuf import varint_field

# Answers overtake each other, so for this long an older term is only a straggler.
STRAGGLER_SECONDS = 10.0
MOST_URLS = 8


def add_detail(stream: Stream, name: str, value: object) -> None:
    if stream.detail is None:
        stream.detail = {}
    stream.detail[name] = value


def describe_call(link: Link, stream: Stream, ending: Ending) -> None:
    if isinstance(link.notes, Member):
        add_detail(stream, "member", hex_id(link.notes.id))
    if meaning := meaning_of(ending.message):
        add_detail(stream, "meaning", meaning)


def member_of(link: Link) -> Member | None:
    """Who last answered on this link or, before any answer, on its listener."""
    return link.notes if isinstance(link.notes, Member) else link.listener.member


def read_header(scope: Scope, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
    note_header(scope, link, stream, Message(data, start, end), now)


def note_header(
    scope: Scope, link: Link, stream: Stream, response: Message, now: float, leader: int = 0
) -> Member | None:
    header = response.message(1)
    cluster_id, member_id, term = header.unsigned(1), header.unsigned(2), header.unsigned(4)
    if not (header.intact and cluster_id and member_id):
        return None
    cluster = find_cluster(scope, link, cluster_id, now)
    member = link.notes = link.listener.member = _find_member(scope, link, cluster, member_id, now)
    member.listener = link.listener.name
    if term < member.term:
        if not term or (now - member.seen_at < STRAGGLER_SECONDS and not (member.rule or stream.rule)):
            return member
        if stream.rule is None:
            # A member's term never falls. The cluster was rebuilt under the same ids, or a rule had forged the term.
            cluster.term = term
            cluster.term_rule = None
            cluster.term_changes.clear()
    note_term(scope, link, stream, cluster, term, now, member_id, leader)
    member.term = term
    member.rule = stream.rule
    member.seen_at = now
    member.revision = header.signed(3) or member.revision
    return member


def note_term(
    scope: Scope, link: Link, stream: Stream, cluster: Cluster, term: int, now: float, member: int = 0, leader: int = 0
) -> None:
    previous = cluster.term
    if term <= previous:
        return
    cluster.term = term
    cluster.term_at = now
    cluster.term_rule = stream.rule
    if previous:
        change = TermChange(cluster.seen_at, now, previous, term)
        cluster.term_changes = [*cluster.term_changes, change][-RECENT_TERMS:]
        event = Leader(
            term=term,
            previous_term=previous,
            cluster=hex_id(cluster.id),
            member=hex_id(member) if member else None,
            leader=hex_id(leader) if leader else None,
        )
        scope.emit(event, now, link, stream)


def find_cluster(scope: Scope, link: Link, cluster_id: int, now: float) -> Cluster:
    if cluster_id not in scope.clusters:
        if len(scope.clusters) >= scope.limits.members:
            del scope.clusters[min(scope.clusters.values(), key=lambda cluster: cluster.seen_at).id]
            scope.passed_limit("members", "forgot the etcd cluster that answered longest ago", now, link)
        scope.clusters[cluster_id] = Cluster(cluster_id)
    return scope.clusters[cluster_id]


def _find_member(scope: Scope, link: Link, cluster: Cluster, member_id: int, now: float) -> Member:
    if member_id not in cluster.members:
        if len(cluster.members) >= scope.limits.members:
            del cluster.members[min(cluster.members.values(), key=lambda member: member.seen_at).id]
            scope.passed_limit("members", "forgot the etcd member that answered longest ago", now, link)
        identity = varint_field(1, cluster.id) + varint_field(2, member_id)
        cluster.members[member_id] = Member(cluster, member_id, identity, now)
    return cluster.members[member_id]


def note_status(scope: Scope, link: Link, stream: Stream, status: Message, now: float) -> None:
    # Status takes its header and its leader at different moments; the leader belongs to the term in the body.
    term, leader = status.unsigned(6), status.unsigned(4)
    member = note_header(scope, link, stream, status, now, leader if term == status.message(1).unsigned(4) else 0)
    if member is not None and status.intact:
        member.status_at = now
        member.status_term = term
        member.leader = leader
        member.version = status.text(2)


def note_members(scope: Scope, link: Link, cluster: Cluster, entries: list[Message], now: float) -> None:
    if len(entries) > scope.limits.members:
        scope.passed_limit("members", "kept only the start of an etcd member list", now, link)
    cluster.listed = [
        ListedMember(
            id=entry.unsigned(1),
            name=entry.text(2),
            peer_urls=entry.texts(3)[:MOST_URLS],
            client_urls=entry.texts(4)[:MOST_URLS],
            learner=bool(entry.unsigned(5)),
        )
        for entry in entries[: scope.limits.members]
    ]
