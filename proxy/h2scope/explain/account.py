"""The account: what happened, in order, and what the inputs cannot show."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from h2scope import events
from h2scope.events import Confidence, Finding
from h2scope.explain import milestones
from h2scope.explain.blame import Blame, Judge
from h2scope.explain.causes import Linker
from h2scope.explain.digest import Digest, FailureGroup
from h2scope.explain.findings import SeenFinding, seconds_or
from h2scope.explain.hop_faults import LOG_CALLS_ADVICE, add_hop_faults, clock_gap
from h2scope.explain.paths import Hop, PathFinder, align_clocks
from h2scope.explain.witnesses import MOST_WITNESSES, Vantage, Witness
from h2scope.explain.wording import counted
from h2scope.wire import codes

_NEED_NO_CLIENT = {"no-client", "proxy-stalled"}


class Input(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    kind: str
    events: int
    unreadable_lines: int = 0
    packets: int = 0
    connections: int = 0


class Path(msgspec.Struct, kw_only=True):
    front: str
    back: str
    # How far the back's clock is ahead.
    skew_s: float
    summary: str


class Origin(msgspec.Struct, kw_only=True):
    """Where some of a line's failures were made: `front`, `hop`, `back` or `unknown`."""

    made_by: str
    count: int
    confidence: Confidence
    summary: str


class Line(msgspec.Struct, kw_only=True):
    first: str
    last: str
    seen_by: str
    count: int
    what: str
    origins: list[Origin] = []


class Account(msgspec.Struct, kw_only=True):
    """`findings` has each incident in order, a cause ahead of its consequences."""

    inputs: list[Input]
    first: str | None
    last: str | None
    paths: list[Path]
    findings: list[Finding]
    # Those that later traffic contradicted. They are no incidents.
    withdrawn: list[Finding]
    # By a finding's id, the proxy and listener or the captured server that it is about.
    seen_by: dict[str, str]
    timeline: list[Line]
    failed_calls: int
    routine: dict[str, int]
    # The proxies whose logs show that no client connected.
    no_client: list[str]
    notes: list[str]


def make_account(digest: Digest, inputs: list[Input], notes: list[str]) -> Account:
    digest.finish()
    witnesses = digest.witnesses
    finder, hops = PathFinder(digest), []
    if len(witnesses.vantages) > 1:
        digest.calls.index()
        hops = finder.hops()
    align_clocks(hops)
    judge = Judge(digest, hops)
    blames = judge.blames()
    linker = Linker(digest, judge, hops, blames)
    linker.link(add_hop_faults(digest, blames))
    unused = [witness for witness in witnesses.all if _had_no_client(digest, witness)]
    notes = [
        *notes,
        *_notes_on_unused(digest, unused),
        *_notes_on_inputs(digest),
        *_notes_on_hops(digest, hops, blames, finder.confused),
    ]
    if finder.untried_pairs:
        notes.append(f"{counted(finder.untried_pairs, 'pair')} of proxies went uncompared; give fewer logs at once.")
    return Account(
        inputs=inputs,
        first=min((corrected(witness, witness.first) for witness in witnesses.all), default=None),
        last=max((corrected(witness, witness.last) for witness in witnesses.all), default=None),
        paths=[_path(hop) for hop in hops],
        findings=_in_order(digest.findings),
        withdrawn=_in_order(digest.withdrawn),
        seen_by={
            name: _place(seen.witness, seen.vantage) for name, seen in (digest.findings | digest.withdrawn).items()
        },
        timeline=sorted(_lines(digest, blames), key=lambda line: line.first),
        failed_calls=sum(group.calls.count for group in digest.failures.values()) + digest.left_out["failed call"],
        routine=dict((digest.routine + Counter({"successful call": digest.successes})).most_common()),
        no_client=[witness.label for witness in unused],
        notes=notes,
    )


def corrected(witness: Witness, at: float) -> str:
    """A time of this witness's, by the account's clock."""
    return events.timestamp(at - witness.skew)


def _place(witness: Witness, vantage: Vantage | None) -> str:
    return vantage.label if vantage else witness.label or witness.name


def _in_order(seen: dict[str, SeenFinding]) -> list[Finding]:
    """By the time of each incident's first sign, since a cause is often found out after its consequence."""
    for one in seen.values():
        one.finding.first_seen = corrected(one.witness, one.first)
        if one.finding.last_seen:
            last_seen = min(max(one.first, seconds_or(one.finding.last_seen, one.last)), one.last)
            one.finding.last_seen = corrected(one.witness, last_seen)
        one.finding.time = corrected(one.witness, one.last)
        one.finding.proxy = one.witness.label or one.witness.name
    findings = sorted((one.finding for one in seen.values()), key=lambda finding: finding.first_seen)
    consequences = defaultdict(list)
    for finding in findings:
        consequences[finding.caused_by].append(finding)
    ordered: dict[str, Finding] = {}
    for finding in findings:
        climbed = {finding.id}
        while finding.caused_by in seen and finding.caused_by not in climbed:
            finding = seen[finding.caused_by].finding
            climbed.add(finding.id)
        stack = [finding]
        while stack:
            finding = stack.pop()
            if finding.id not in ordered:
                ordered[finding.id] = finding
                stack += reversed(consequences[finding.id])
    return list(ordered.values())


def _path(hop: Hop) -> Path:
    between = "" if hop.is_direct else f"a hop ({hop.server}) -> " if hop.server else "a hop -> "
    server = "" if hop.back.witness.is_capture else f" -> {hop.back.upstream or 'the server'}"
    summary = f"clients -> {hop.front.label} -> {between}{hop.back.label}{server}"
    if hop.doubt:
        summary = f"possibly {summary}"
    if abs(hop.offset) >= 0.1:
        summary += f". The clock of {hop.back.label} is {clock_gap(hop)}; the times here allow for that"
    return Path(front=hop.front.label, back=hop.back.label, skew_s=round(hop.offset, 3), summary=summary + ".")


def _lines(digest: Digest, blames: dict[FailureGroup, list[Blame]]) -> Iterator[Line]:
    for group in digest.failures.values():
        outcome, vantage = group.outcome, group.vantage
        what = f"{group.method}: {outcome} from {milestones.sender(outcome.by, outcome.rule)}"
        if outcome.how == "trailers" and group.message:
            what += f' "{group.message}"'
        elif outcome.status == codes.DEADLINE_EXCEEDED and outcome.by == "client":
            what += ", at its deadline"
        first, last = corrected(vantage.witness, group.first), corrected(vantage.witness, group.last)
        origins = list(_origins(digest, blames.get(group, [])))
        yield Line(first=first, last=last, seen_by=vantage.label, count=group.calls.count, what=what, origins=origins)
    for (witness, place, text), milestone in digest.milestones.items():
        first, last = corrected(witness, milestone.first), corrected(witness, milestone.last)
        yield Line(first=first, last=last, seen_by=_place(witness, place), count=milestone.count, what=text)
    for witness in digest.witnesses.all:
        if len(witness.runs) > 1:
            first, last = (corrected(witness, witness.runs[index].start) for index in (1, -1))
            count = len(witness.runs) - 1
            yield Line(first=first, last=last, seen_by=witness.label, count=count, what="the proxy started again")


def _origins(digest: Digest, blames: list[Blame]) -> Iterator[Origin]:
    alike = Counter((blame.maker, blame.confidence, _origin(digest, blame)) for blame in blames)
    for (maker, confidence, summary), count in alike.most_common():
        yield Origin(made_by=maker, count=count, confidence=confidence, summary=summary)


def _origin(digest: Digest, blame: Blame) -> str:
    front, back = blame.hop.front.label, blame.hop.back.label
    ahead, behind = (call and digest.calls.outcomes[call.outcome] for call in (blame.front, blame.back))
    if blame.maker == "unknown":
        return f"cannot tell which side made it: {blame.doubt or f'{back} stopped seeing the call'}"
    if blame.trouble and blame.trouble.finding:
        return f"no fault of the hop's is shown: {blame.doubt}"
    if blame.maker == "hop":
        verb = {"changed": "changed", "withheld": "its ending was withheld"}.get(blame.deed or "", "made")
        return f"{verb} by the hop between {front} and {back}" + ("" if behind else f", since {back} has no such call")
    if blame.maker == "front" and ahead:
        if ahead.rule and ahead.by != "proxy":
            return f"brought about by rule `{ahead.rule}` at {front}, not by the hop"
        return f"made by {milestones.sender(ahead.by, ahead.rule)} at {front}, not by the hop"
    if not behind or not ahead:
        return f"made behind {back}, not by the hop: {blame.doubt}"
    if behind.by == "client":
        cause = f"rule `{behind.rule}` at {back}" if behind.rule else f"a GOAWAY from behind {back}"
        return f"the hop's answer to {cause}"
    maker = f"by {milestones.sender('proxy', behind.rule)} at {back}" if behind.by == "proxy" else f"behind {back}"
    reworded = f", as {behind}" if str(behind) != str(ahead) else ""
    return f"made {maker}{reworded}; the hop only passed it on"


def _had_no_client(digest: Digest, witness: Witness) -> bool:
    if witness.had_clients or witness.damage or not all(run.is_whole and not run.dropped for run in witness.runs):
        return False
    # Without the count at its end, a finding about traffic shows that the traffic was filtered out.
    kinds = {seen.finding.kind for seen in digest.findings.values() if seen.witness is witness}
    return kinds <= _NEED_NO_CLIENT or all(run.stopped_at is not None for run in witness.runs)


def _notes_on_unused(digest: Digest, unused: list[Witness]) -> Iterator[str]:
    told = {seen.witness for seen in digest.findings.values() if seen.finding.kind == "no-client"}
    for witness in unused:
        if witness not in told:
            where = ", ".join([vantage.listen for vantage in witness.vantages.values()][:8])
            so_far = "" if witness.runs[-1].stopped_at is not None else ", as far as its log goes"
            yield (
                f"No client connected to {witness.label} ({where}){so_far}. Check the address that the client dials. "
                "If grpc_proxy, https_proxy or http_proxy is set for the client, in lower or upper case, it may be "
                "dialling that proxy instead."
            )


def _notes_on_inputs(digest: Digest) -> Iterator[str]:
    witnesses = digest.witnesses
    for witness in witnesses.all:
        if dropped := sum(run.dropped for run in witness.runs):
            yield f"{witness.label} dropped {counted(dropped, 'event')} from its log, so counts are too low."
    for name in sorted(witnesses.shared_names):
        yield f"Two proxies in one file are both named {name}. If their lines are mixed, give each its own --name."
    if witnesses.overflowed:
        yield f"There are too many proxies or listeners (the most is {MOST_WITNESSES}); the last ones were skipped."
    for what, count in digest.left_out.items():
        yield f"Too many different things happened: {counted(count, what)} could not be included."
    blind = [vantage.label for vantage in witnesses.vantages if vantage.blind and not vantage.witness.is_capture]
    if blind:
        yield f"Some connections through {', '.join(blind[:8])} could not be seen into, so their failures are not here."


def _notes_on_hops(
    digest: Digest, hops: list[Hop], blames: dict[FailureGroup, list[Blame]], confused: set[Vantage]
) -> Iterator[str]:
    sampled: Counter[str] = Counter()
    for group, judged in blames.items():
        if group.calls.count > len(group.calls.items) or group.outcome.by == "upstream":
            sampled.update(checked=len(judged), all=group.calls.count)
    if sampled["checked"] < sampled["all"]:
        yield f"An even sample of {sampled['checked']:,} failures in {sampled['all']:,} was looked up across the hop."
    if any(blame.log_calls_would_help for judged in blames.values() for blame in judged):
        yield f"Which side made each failure is not certain. {LOG_CALLS_ADVICE}"
    if confused:
        names = sorted(vantage.label for vantage in confused)
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        yield (
            f"The calls at {', '.join(names[:8])}{more} are too alike to tell which route each took, so these were not "
            "paired and no hop is blamed for their failures. To tell them apart, run the proxies with --log-calls and "
            "send a few calls through one route at a time."
        )
    placed = confused | {vantage for hop in hops for vantage in (hop.front, hop.back)}
    unplaced = [group.outcome for group in digest.failures.values() if group.vantage not in placed]
    witnesses = digest.witnesses.all
    if len(witnesses) > 1 and any(outcome.by != "proxy" for outcome in unplaced):
        complete = all(witness.runs[-1].logs_calls for witness in witnesses)
        yield (
            "Some failures could not be followed from one input into another, so it is open whether a hop made them."
            + ("" if complete else " If there is one between these proxies, --log-calls on both would settle it.")
        )
    elif any(outcome.by == "upstream" and outcome.how != "trailers" for outcome in unplaced):
        yield (
            '"The upstream" is only the next hop. If that is a mesh or a load balancer, add a log or a capture from '
            "behind it to learn which side made these failures."
        )
