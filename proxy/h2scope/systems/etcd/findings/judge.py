"""What a probe's facts say about an etcd member and its cluster."""

from collections.abc import Mapping
from dataclasses import replace

from h2scope.diagnosis import health
from h2scope.diagnosis.cause import Cause, Kind, Verdict
from h2scope.diagnosis.facts import Page, ProbeFacts, Rpc
from h2scope.state.units import format_duration
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import cluster, quorum
from h2scope.systems.etcd.findings.quorum import ANSWERS, Presence
from h2scope.systems.etcd.http import v2_error
from h2scope.systems.etcd.state import hex_id
from h2scope.systems.etcd.survey import EtcdStatus, EtcdSurvey
from h2scope.wire import codes

# fmt: off
LEADERLESS = Cause("etcd-no-leader", health.NO_LEADER, follows=[quorum.STALE_MEMBERS])
READS_TIME_OUT = Cause("etcd-reads-time-out", LEADERLESS,
    "It may have lost its quorum in the last seconds, or have a very slow disk or network. Probe again; `h2scope probe "
    "--cluster` asks every member.", confidence="possible", count=0)
ALARM = Kind("etcd-alarm", "error",
    "A probe found that etcd's Status lists an alarm. An alarm holds for the whole cluster until it is disarmed, and "
    "etcd refuses writes meanwhile.", "`etcdctl alarm list` shows it. Mend its cause, then `etcdctl alarm disarm`.",
    confidence="certain", count=0)
ALARMS = [Cause(f"etcd-alarm-{name.lower()}", ALARM, advice) for name, advice in errors.ALARM_ADVICE.items()]
# fmt: on


def judge_etcd(facts: ProbeFacts, known: Mapping[int, Presence]) -> list[Verdict]:
    """`known` is what a running proxy has learned of the other members, by their ids, from its other listeners."""
    verdicts, etcd = _judge_server(facts), _survey(facts)
    others = {member_id: probe for member_id, probe in facts.members.items() if member_id != etcd.node}
    # A list that names localhost, or a reused address, leads to some other member.
    themselves = {member_id: probe for member_id, probe in others.items() if _survey(probe).node in (0, member_id)}
    for member in etcd.members:
        for verdict in _judge_server(themselves[member.id]) if member.id in themselves else ():
            if not any(verdict.kind is earlier.kind is health.NO_LEADER for earlier in verdicts):
                summary = f"{verdict.summary.removesuffix('.')} (member {member.name})."
                verdicts.append(replace(verdict, summary=summary, key=hex_id(member.id)))
    verdicts += _judge_alarms(facts)
    verdicts += _compare_views([facts, *(others[member.id] for member in etcd.members if member.id in others)])
    probed = {member_id: _presence(probe, member_id in themselves) for member_id, probe in others.items()}
    seats, stale = quorum.seats_of(etcd.members, {**known, **probed, etcd.node: ANSWERS}), None
    if any(_survey(probe).works for probe in (facts, *themselves.values())):
        stale = quorum.with_leader(seats)
    elif any(verdict.kind is health.NO_LEADER for verdict in verdicts):
        stale = quorum.without_leader(seats)
    return [stale, *verdicts] if stale else verdicts


def _survey(facts: ProbeFacts) -> EtcdSurvey:
    return facts.survey if isinstance(facts.survey, EtcdSurvey) else EtcdSurvey()


def _judge_server(facts: ProbeFacts) -> list[Verdict]:
    etcd, member = _survey(facts), f"the etcd member behind {facts.target}"
    if (frozen := health.frozen(facts, etcd.read)) or etcd.works:
        return frozen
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
        return [health.HUNG.seen(summary, [tried, *checked], "possible", verbatim=True)]
    return [
        READS_TIME_OUT.seen(
            f"{member} names a leader, but cannot finish a linearizable read", [tried, *checked, *status]
        )
    ]


def _judge_alarms(facts: ProbeFacts) -> list[Verdict]:
    status = _survey(facts).status
    listed = [error.strip() for error in status.errors if "alarm:" in error] if status else []
    if not listed:
        return []
    # CORRUPT sorts first, and must win: the advice for NOSPACE would disarm it too.
    name = min(error.rpartition("alarm:")[2] for error in listed)
    cause = dict(zip(errors.ALARM_ADVICE, ALARMS, strict=True)).get(name, ALARM)
    summary = f"the etcd cluster behind {facts.target} has the alarm {name}, and refuses writes"
    return [cause.seen(summary, [f"probe: Status lists `{error}`" for error in listed], "certain", count=0)]


def _compare_views(probes: list[ProbeFacts]) -> list[Verdict]:
    views = [(probe, status) for probe in probes if (status := _survey(probe).status)]
    if len({status.cluster_id for _, status in views}) > 1:
        evidence = [f"{probe.target} belongs to cluster {hex_id(status.cluster_id)}" for probe, status in views]
        return [
            cluster.TWO_CLUSTERS.seen("the listed addresses lead to different clusters", evidence[: quorum.MOST_LINES])
        ]
    # An election between two of our questions also shows two leaders, but then every member serves reads.
    led = [(probe, status) for probe, status in views if status.leader]
    latest = max((status.term for _, status in led), default=0)
    if not any(status.term < latest and not _survey(probe).works for probe, status in led):
        return []
    evidence = [f"{probe.target}: {_describe_status(status)}" for probe, status in views[: quorum.MOST_LINES]]
    return [cluster.SPLIT_VIEW.seen("the members disagree about who leads, and in which term", evidence)]


def _presence(probe: ProbeFacts, is_itself: bool) -> Presence:
    if not probe.connected:
        return Presence("unreachable", probe.dns_error or probe.connect_error or "")
    if probe.silent:
        return Presence("unreachable", "it accepts connections and says nothing")
    if not is_itself:
        return Presence("unreachable", "another member answers at that address")
    is_etcd = isinstance(probe.survey, EtcdSurvey)
    return ANSWERS if is_etcd else Presence("unchecked", "its port is open, but etcd could not be asked there")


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
