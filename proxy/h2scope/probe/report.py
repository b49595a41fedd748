"""What `h2scope probe` prints."""

import socket
import textwrap
from collections.abc import Callable, Iterator, Sequence

import msgspec

from h2scope import events
from h2scope.diagnosis.checklist import how_to_connect, identity, member_step
from h2scope.diagnosis.detector import Desk
from h2scope.diagnosis.facts import ListedMember, ProbeFacts
from h2scope.diagnosis.judge import judge
from h2scope.diagnosis.rows import Rows
from h2scope.events import Finding, ProbeStep
from h2scope.state.scope import Scope
from h2scope.wire.text import printable

# Given text and a colour's name.
Paint = Callable[[str, str], str]
_NAME_WIDTH = 13
_INDENT = " " * (len("  FAIL  ") + _NAME_WIDTH)


class MemberReport(msgspec.Struct):
    id: str
    name: str
    client_urls: Sequence[str]
    steps: list[ProbeStep]
    peer_urls: Sequence[str]
    # As the member itself gives it; None if it could not be asked.
    cluster_id: str | None
    # Its line in the list of members.
    ok: bool
    detail: str


class Report(msgspec.Struct):
    v: int
    target: str
    steps: list[ProbeStep]
    identity: str | None
    connect: str | None
    # With --cluster.
    members: list[MemberReport]
    findings: list[Finding]
    duration_s: float


def report_of(facts: ProbeFacts, rows: Rows, cluster: bool) -> Report:
    desk = Desk(Scope(socket.gethostname()), rows, may_probe=False)
    desk.note_probe(None, facts)
    for verdict in judge(facts, desk):
        desk.findings.add(verdict, facts.at)
    members = [_member_report(facts, own) for own in (facts.survey.members if cluster and facts.survey else ())]
    return Report(
        v=events.FORMAT_VERSION,
        target=facts.target,
        steps=facts.steps,
        identity=identity(facts),
        connect=how_to_connect(facts),
        members=members,
        findings=desk.findings.all(),
        duration_s=round(facts.seconds, 3),
    )


def checklist_lines(report: Report, paint: Paint, width: int) -> Iterator[str]:
    def line(step: ProbeStep) -> str:
        mark = paint("ok  ", "green") if step.ok else paint("FAIL", "red")
        detail = textwrap.wrap(printable(step.detail), max(30, width - len(_INDENT)), break_on_hyphens=False)
        return f"  {mark}  {printable(step.step):<{_NAME_WIDTH - 1}} " + f"\n{_INDENT}".join(detail)

    yield report.target
    yield from map(line, report.steps)
    if report.members:
        yield "\nMembers"
        yield from (line(ProbeStep(step=own.name or own.id, ok=own.ok, detail=own.detail)) for own in report.members)
    if report.identity or report.connect:
        yield ""
    if report.identity:
        yield f"This is {printable(report.identity)}."
    if report.connect:
        yield textwrap.fill(f"To connect: {printable(report.connect)}.", width, subsequent_indent="  ")


def _member_report(facts: ProbeFacts, member: ListedMember) -> MemberReport:
    client, peer, check = facts.members.get(member.id), facts.peers.get(member.id), member_step(facts, member)
    ids = (probe.survey.cluster_id for probe in (client, peer) if probe and probe.survey)
    return MemberReport(
        id=f"{member.id:x}",
        name=member.name,
        client_urls=member.client_urls,
        steps=client.steps if client else [],
        peer_urls=member.peer_urls,
        cluster_id=next((f"{own:x}" for own in ids if own), None),
        ok=check.ok,
        detail=check.detail,
    )
