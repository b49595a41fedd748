"""What a probe's facts say about an etcd member and its cluster."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from h2scope.diagnosis import health
from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.checklist import why_unreachable
from h2scope.diagnosis.facts import ListedMember, Page, ProbeFacts, Rpc
from h2scope.diagnosis.signs import said
from h2scope.state.units import format_duration
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import advertised, alarms, cluster, joining, quorum, vitals
from h2scope.systems.etcd.findings.quorum import ANSWERS, Presence
from h2scope.systems.etcd.http import v2_error
from h2scope.systems.etcd.state import hex_id
from h2scope.systems.etcd.survey import EtcdStatus, survey_of
from h2scope.wire import codes

# fmt: off
_STUCK_DISK = rival("etcd-slow-disk", "a sync to its disk is taking very long",
    "look for `slow fdatasync` in its log, and at the disk with `iostat -x`")
_BLOCKED_LOG = rival("log-blocked", "nothing reads its log output", "see whether its log has stopped growing")
_STARVED = rival("etcd-starved", "it is short of CPU or memory, or busy with an expensive request",
    "check the load of its machine, and look for `took too long` in its log")
_HOP = rival("hop-in-the-way", "a proxy answers the PINGs, and the server behind it is stopped or cut off",
    "probe the server's own port")
LEADERLESS = Cause("etcd-no-leader", health.NO_LEADER, follows=[quorum.STALE_MEMBERS, vitals.SLOW_DISK])
READS_TIME_OUT = Cause("etcd-reads-time-out", LEADERLESS,
    "Probe again; `h2scope probe --cluster` asks every member.", confidence="possible", count=0,
    rivals=[
        rival("etcd-no-leader", "it was cut off from its quorum in the last seconds",
            "probe again: it will then name no leader"),
        rival("etcd-slow-leader", "the leader, or the network to it, is very slow",
            "`h2scope probe --cluster` reads each member's metrics"),
        _STUCK_DISK, _STARVED])
STALLED = Cause("etcd-stalled", health.HUNG,
    "It runs and keeps its deadlines, but does not get its work done. Its log and its machine show what it waits for.",
    confidence="possible", count=0, rivals=[_STUCK_DISK, _BLOCKED_LOG, _STARVED])
LEARNER = Kind("etcd-learner", "error",
    "The endpoint is an etcd learner, which copies the data but serves almost nothing. From `h2scope probe` this is "
    "only `info`.",
    "A learner answers only Status and serializable reads. Give clients the voting members as their endpoints, or make "
    "this one a voter with `etcdctl member promote`. Nothing is wrong with the member.", confidence="certain",
    when=said(errors.NOT_FOR_LEARNER), summary="{sender} refused {method}: this member is a learner", confirmed=True)
# fmt: on


def judge_etcd(facts: ProbeFacts, known: Mapping[int, Presence]) -> list[Verdict]:
    """`known` is what a running proxy has learned of the other members, by their ids, from its other listeners."""
    etcd, strays = survey_of(facts), joining.judge_strays(facts)
    if etcd.never_joined and strays:  # its missing leader follows from that, and its list says nothing of the others
        return list(strays.values())
    others = [member for member in etcd.members if member.id != etcd.node and member.id not in strays]
    probed = {member.id: found for member in others if (found := _presence(facts, member))}
    presences = {**known, **probed, etcd.node: ANSWERS}
    presences |= dict.fromkeys(strays, Presence("unreachable", "it belongs to another cluster"))
    seats = quorum.seats_of(etcd.members, presences)
    gone = {seat.id for seat in seats if seat.missing}
    verdicts, works = _judge_server(facts, gone), etcd.works
    for member in others:
        if (probe := facts.members.get(member.id)) and _is_itself(probe, member):
            works = works or survey_of(probe).works
            for verdict in _judge_server(probe, gone):
                if not any(verdict.kind is earlier.kind is health.NO_LEADER for earlier in verdicts):
                    summary = f"{verdict.summary.removesuffix('.')} (member {member.label})."
                    verdicts.append(replace(verdict, summary=summary, key=verdict.key + hex_id(member.id)))
    verdicts += alarms.judge_alarms(facts)
    verdicts += _compare_views([facts, *filter(None, (_own_view(facts, member) for member in others))])
    verdicts += joining.judge_urls(facts, {member for member, own in presences.items() if own is ANSWERS})
    if not (facts.by_proxy or facts.whole_cluster or etcd.peer_cluster_id):
        verdicts += advertised.judge_addresses([url for own in etcd.members for url in own.client_urls], facts.target)
    if etcd.is_learner:
        summary = f"the etcd member behind {facts.target} is a learner, and refuses most calls"
        seen = "Status says that it is a learner" if etcd.status and etcd.status.learner else f"a read got {etcd.read}"
        verdicts.append(LEARNER.seen(summary, [f"probe: {seen}"], severity="info", count=0))
    # If each of them has a listener, the cluster's incident tells of them.
    stale, is_told = None, bool(gone) and gone <= known.keys()
    if works and not is_told and gone - strays.keys():
        stale = quorum.with_leader(seats)
    elif (
        not (works or is_told)
        and any(verdict.kind is health.NO_LEADER for verdict in verdicts)
        and not etcd.never_joined
    ):
        # Late reads alone are no reason to suspect members that nothing is known against.
        is_admitted = any(verdict.cause is LEADERLESS for verdict in verdicts)
        stale = quorum.without_leader(seats) if gone or is_admitted else None
    if stale and (peers := vitals.failed_gauges(etcd).get("peers")):
        stale = replace(stale, evidence=[*stale.evidence, peers])
    return [*strays.values(), *([stale] if stale else []), *verdicts]


def _judge_server(facts: ProbeFacts, gone: Collection[int]) -> list[Verdict]:
    etcd = survey_of(facts)
    measured, state = list(vitals.judge_resources(facts, etcd)), _judge_state(facts)
    if any(verdict.kind is vitals.SLOW_DISK and verdict.severity == "error" for verdict in measured):
        # That accounts for late answers and for failed writes.
        return [*measured, *(verdict for verdict in state if verdict.cause is LEADERLESS)]
    return [*measured, *(state or vitals.judge_strain(facts, etcd, gone))]


def _judge_state(facts: ProbeFacts) -> list[Verdict]:
    etcd, member = survey_of(facts), f"the etcd member behind {facts.target}"
    if frozen := health.frozen(facts, etcd.read):
        return frozen
    if etcd.works:
        late = [f"probe: a linearizable read worked, but {what} got {call}" for what, call in etcd.late_calls()]
        return [_stalled(facts, "serves reads, but cannot finish a request through its Raft log", late)] if late else []
    if error := v2_error(etcd.v2_read.body.encode()) if etcd.v2_read else None:
        verdict = LEADERLESS.seen(
            f"{member} cannot reach a quorum", [f"probe: a v2 quorum read got {error.describe()}"], count=0
        )
        return [verdict] if error.code in (errors.V2_RAFT_INTERNAL, errors.V2_LEADER_ELECTION) else []
    # Only a probe that went on to the reads has waited for longer than an election takes.
    if (read := etcd.read) is None:
        return []
    status = [f"probe: {_describe_status(etcd.status)}"] if etcd.status else []
    tried, checked = f"probe: {_describe_read(read)}", _describe_health(etcd.health)
    admitted = status if etcd.status and not etcd.status.leader else []
    if etcd.leader_read is not None and etcd.leader_read.message == errors.NO_LEADER:
        admitted = [*admitted, f"probe: a read that requires a leader got `{errors.NO_LEADER}`"]
    if admitted and etcd.never_joined:
        evidence = [*admitted, f"probe: it lists {len(etcd.members)} members, and none has ever announced itself to it"]
        return [joining.NEVER_JOINED.seen(f"{member} has no leader, and has never been part of a cluster", evidence)]
    if admitted:
        return [LEADERLESS.seen(f"{member} has no leader", [*admitted, tried, *checked], "certain", count=0)]
    if read.outcome == "silent":
        if etcd.status_call is not None and etcd.status_call.outcome == "silent":
            status = [f"probe: Status had no answer in {format_duration(etcd.status_call.seconds)}"]
        summary = f"{facts.target} answers PINGs, but calls outlive their own deadline without an answer."
        evidence = [tried, "probe: a PING on the same connection was then answered", *status, *checked]
        return [health.HUNG.seen(summary, evidence, verbatim=True)]
    if read.seconds < read.timeout * 0.9 or read.outcome not in ("status", "reset"):
        return []
    # The deadline was enforced, by a member that is cut off and does not know yet, or by a hop before a hung one.
    if etcd.status is None:
        summary = f"{facts.target} answers PINGs, but neither Status nor a read."
        return [
            health.HUNG.seen(
                summary, [tried, *checked], "possible", verbatim=True, candidates=[_HOP, _BLOCKED_LOG, _STUCK_DISK]
            )
        ]
    return [_stalled(facts, "names a leader, but cannot finish a linearizable read", [tried, *checked, *status])]


def _stalled(facts: ProbeFacts, state: str, evidence: list[str]) -> Verdict:
    etcd = survey_of(facts)
    evidence += [f"probe: /metrics: {own.detail}" for own in etcd.gauges() if own.name in ("disk", "proposals")]
    is_alone = sum(not member.learner for member in etcd.members) == 1
    if is_alone:
        evidence.append("probe: it is the only voting member, so it waits for no other")
    return (STALLED if is_alone else READS_TIME_OUT).seen(f"the etcd member behind {facts.target} {state}", evidence)


def _own_view(facts: ProbeFacts, member: ListedMember) -> ProbeFacts | None:
    """Its client URL, or else its peer URL, if that says which cluster it is in. One that differs comes first."""
    own = survey_of(facts).cluster_id
    probes = (facts.members.get(member.id), facts.peers.get(member.id))
    views = [probe for probe in probes if probe and survey_of(probe).cluster_id]
    return min(views, key=lambda probe: survey_of(probe).cluster_id == own, default=None)


def _compare_views(probes: list[ProbeFacts]) -> list[Verdict]:
    ids = {probe.target: own for probe in probes if (own := survey_of(probe).cluster_id)}
    if len(set(ids.values())) > 1:
        evidence = [f"{target} belongs to cluster {hex_id(own)}" for target, own in ids.items()]
        return [
            cluster.TWO_CLUSTERS.seen("the listed addresses lead to different clusters", evidence[: quorum.MOST_LINES])
        ]
    views = [(probe, status) for probe in probes if (status := survey_of(probe).status)]
    # An election between two of our questions also shows two leaders, but then every member serves reads.
    led = [(probe, status) for probe, status in views if status.leader]
    latest = max((status.term for _, status in led), default=0)
    if not any(status.term < latest and _fails_reads(probe) for probe, status in led):
        return []
    evidence = [f"{probe.target}: {_describe_status(status)}" for probe, status in views[: quorum.MOST_LINES]]
    return [cluster.SPLIT_VIEW.seen("the members disagree about who leads, and in which term", evidence)]


def _fails_reads(probe: ProbeFacts) -> bool:
    etcd = survey_of(probe)
    return etcd.read is not None and not (etcd.works or etcd.is_learner)


def _is_itself(probe: ProbeFacts, member: ListedMember) -> bool:
    """A list that names localhost, or a reused address, leads to some other member."""
    return survey_of(probe).node in (0, member.id)


def _presence(facts: ProbeFacts, member: ListedMember) -> Presence | None:
    """None if it was not probed."""
    probes = [probe for probe in (facts.members.get(member.id), facts.peers.get(member.id)) if probe]
    if not probes:
        return None
    own = survey_of(facts)
    if any(survey_of(probe) is probe.survey and _is_itself(probe, member) for probe in probes):
        return ANSWERS
    if own.vitals and own.vitals.is_connected(member.id) and not probes[0].silent:
        return ANSWERS
    if why := why_unreachable(probes[0]):
        # If the member that answered is refused at its own URLs too, the list means nothing from this machine.
        itself = [probe for probe in (facts.members.get(own.node), facts.peers.get(own.node)) if probe]
        list_holds = not itself or any(probe.connected for probe in itself)
        return Presence(
            "unreachable", why, list_holds and all("refused" in (one.connect_error or "") for one in probes)
        )
    if not _is_itself(probes[0], member):
        return Presence("unreachable", "another member answers at that address")
    return Presence("unchecked", "its port is open, but etcd could not be asked there")


def _describe_status(status: EtcdStatus) -> str:
    leader = "no leader" if not status.leader else f"{hex_id(status.leader)} as leader"
    if status.leader == status.member_id:
        leader = "itself as leader"
    return f"Status of member {hex_id(status.member_id)} (etcd {status.version}) names {leader} in term {status.term}"


def _describe_read(read: Rpc) -> str:
    asked = f"a linearizable Range with a grpc-timeout of {format_duration(read.timeout)}"
    took = format_duration(read.seconds)
    if read.outcome == "status":
        return f"{asked} got {codes.status_name(read.status)} `{read.message}` after {took}"
    return f"{asked} had no answer after {took}"


def _describe_health(page: Page | None) -> list[str]:
    if page is None or page.outcome == "closed":
        return []
    if page.outcome == "silent":
        return [f"probe: /health had no answer in {format_duration(page.seconds)}"]
    return [f"probe: /health {'still ' * (page.status == 200)}answers {page.status}"]
