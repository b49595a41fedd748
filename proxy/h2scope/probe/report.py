"""What `h2scope probe` prints."""

import socket
import textwrap
from collections.abc import Callable, Iterator, Sequence

import msgspec

from h2scope import events
from h2scope.diagnosis.checklist import how_to_connect, identity
from h2scope.diagnosis.detector import Desk
from h2scope.diagnosis.facts import ProbeFacts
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
    for verdict in judge(facts, desk):
        desk.findings.add(verdict, facts.at)
    members = [
        MemberReport(
            f"{own.id:x}", own.name, own.client_urls, facts.members[own.id].steps if own.id in facts.members else []
        )
        for own in (facts.survey.members if cluster and facts.survey else ())
    ]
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
        yield from (line(_member_step(member)) for member in report.members)
    if report.identity or report.connect:
        yield ""
    if report.identity:
        yield f"This is {printable(report.identity)}."
    if report.connect:
        yield textwrap.fill(f"To connect: {printable(report.connect)}.", width, subsequent_indent="  ")


def _member_step(member: MemberReport) -> ProbeStep:
    name, urls = member.name or member.id, ", ".join(member.client_urls)
    if not member.steps:
        return ProbeStep(step=name, ok=False, detail=f"{urls or 'no client URL'}: not checked")
    failed = next((step for step in member.steps if not step.ok), None)
    shown = failed or next((step for step in member.steps if step.step == "status"), member.steps[-1])
    detail = f"{shown.step}: {shown.detail}" if failed else shown.detail
    return ProbeStep(step=name, ok=failed is None, detail=f"{urls}  {detail}")
