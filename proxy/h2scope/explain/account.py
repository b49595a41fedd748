"""The account: what happened, in order, and what the inputs cannot show."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from h2scope import events
from h2scope.events import Confidence, Finding, Occurrence
from h2scope.explain import milestones
from h2scope.explain.blame import Blame, Judge
from h2scope.explain.causes import Linker
from h2scope.explain.digest import Digest, FailureGroup
from h2scope.explain.findings import SeenFinding, seconds_or
from h2scope.explain.hop_faults import add_hop_faults, clock_gap, log_calls_advice
from h2scope.explain.naming import NamedCall, named
from h2scope.explain.paths import Hop, Layout
from h2scope.explain.sightings import Reach
from h2scope.explain.tops import LoadSeen, tops_of
from h2scope.explain.window import ALWAYS, Window
from h2scope.explain.witnesses import MOST_WITNESSES, Vantage, Witness
from h2scope.explain.wording import counted, dated
from h2scope.page.cards import causes_first
from h2scope.state.units import LATEST_TIME
from h2scope.wire import codes

_NEED_NO_CLIENT = {"no-client", "proxy-stalled"}
_MOST_EARLIER = 8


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


class Said(msgspec.Struct):
    """`text` stands for all those that differ from it only in their numbers."""

    text: str
    count: int


class Line(msgspec.Struct, kw_only=True):
    first: str
    last: str
    seen_by: str
    count: int
    what: str
    origins: list[Origin] = []
    # Only if its calls ended with different texts.
    messages: list[Said] = []
    # Only if it is about calls.
    first_call: NamedCall | None = None


class Account(msgspec.Struct, kw_only=True):
    """`findings` has each incident in order, a cause ahead of its consequences."""

    inputs: list[Input]
    first: str | None
    last: str | None
    # With one, all else is of the window alone, apart from `inputs`, `paths`, `no_client` and the notes on inputs.
    window: Window | None
    # By a finding's id, if it was also seen outside the window.
    beyond_window: dict[str, Reach]
    paths: list[Path]
    findings: list[Finding]
    # Those that later traffic contradicted. They are no incidents.
    withdrawn: list[Finding]
    # By a finding's id, the proxy and listener or the captured server that it is about.
    seen_by: dict[str, str]
    # By a finding's id, which side of a hop made the failures that it names.
    origins: dict[str, list[Origin]]
    # By a finding's id, the call that its words describe, if the input holds it.
    calls: dict[str, NamedCall]
    timeline: list[Line]
    # Who asked what of the server: one for each set of listeners whose loads can be added up.
    top: list[LoadSeen]
    failed_calls: int
    # By the proxy and listener or the captured server that saw them.
    failed_calls_by: dict[str, int]
    # Some of those places may lie on one path.
    may_count_twice: bool
    routine: dict[str, int]
    # The proxies whose logs show that no client connected.
    no_client: list[str]
    notes: list[str]


def make_account(
    digest: Digest, layout: Layout, inputs: list[Input], notes: list[str], window: Window | None
) -> Account:
    """Of a digest that is finished."""
    witnesses, hops = digest.witnesses, layout.hops
    judge = Judge(digest, hops)
    blames = judge.blames()
    linker = Linker(digest, judge, hops, blames)
    linker.link(add_hop_faults(digest, blames))
    unused = [witness for witness in witnesses.all if _had_no_client(digest, witness)]
    notes = [
        *_notes_on_earlier_findings(digest),
        *notes,
        *_notes_on_unused(digest, unused),
        *_notes_on_inputs(digest),
        *_notes_on_hops(digest, hops, blames, layout.confused),
    ]
    if layout.untried_pairs:
        notes.append(f"{counted(layout.untried_pairs, 'pair')} of proxies went uncompared; give fewer logs at once.")
    failed: Counter[Vantage] = Counter()
    for group in digest.failures.values():
        failed[group.vantage] += group.calls.count
    times = [corrected(witness, at) for witness in witnesses.all for at in witness.span or ()]
    return Account(
        inputs=inputs,
        first=min(times, default=None),
        last=max(times, default=None),
        window=window,
        beyond_window=digest.reaches,
        paths=[_path(hop) for hop in hops],
        findings=_in_order(digest.findings),
        withdrawn=_in_order(digest.withdrawn),
        seen_by={
            name: _place(seen.witness, seen.vantage) for name, seen in (digest.findings | digest.withdrawn).items()
        },
        origins={seen.finding.id: list(_origins(digest, own)) for seen, own in linker.blames_of.items() if own},
        calls=dict(_calls_of_findings(digest)),
        timeline=sorted(_lines(digest, blames), key=lambda line: line.first),
        top=tops_of(digest, layout),
        failed_calls=sum(group.calls.count for group in digest.failures.values()) + digest.left_out["failed call"],
        failed_calls_by={vantage.label: count for vantage, count in failed.most_common()},
        may_count_twice=len({vantage.witness for vantage in failed}) > 1 or (len(failed) > 1 and bool(hops)),
        routine=dict((digest.routine + Counter({"successful call": digest.successes})).most_common()),
        no_client=[witness.label for witness in unused if not witness.is_sniffed],
        notes=notes,
    )


def corrected(witness: Witness, at: float) -> str:
    """A time of this witness's, by the account's clock."""
    return events.timestamp(min(max(at - witness.skew, 0.0), LATEST_TIME))


def _place(witness: Witness, vantage: Vantage | None) -> str:
    return vantage.label if vantage else witness.label or witness.name


def _in_order(seen: dict[str, SeenFinding]) -> list[Finding]:
    """By the time of each incident's first sign, since a cause is often found out after its consequence."""
    for one in seen.values():
        one.finding.first_seen = corrected(one.witness, one.first)
        if one.finding.last_seen:
            last_seen = min(max(one.first, seconds_or(one.finding.last_seen, one.last)), one.last)
            one.finding.last_seen = corrected(one.witness, last_seen)
        one.finding.occurrences = [
            Occurrence(time=corrected(one.witness, at), conn=conn or 0, stream=stream)
            for at, conn, stream in one.occurred
        ]
        one.finding.time = corrected(one.witness, one.last)
        one.finding.proxy = one.witness.label or one.witness.name
    findings = sorted((one.finding for one in seen.values()), key=lambda finding: finding.first_seen)
    return [finding for finding, _ in causes_first(findings)]


def _calls_of_findings(digest: Digest) -> Iterator[tuple[str, NamedCall]]:
    """A `hop-fault` names its calls in its evidence."""
    wanted: dict[tuple[int, int | None, int | None], list[SeenFinding]] = defaultdict(list)
    for seen in digest.findings.values():
        if seen.vantage and seen.finding.conn and seen.finding.stream and seen.finding.kind != "hop-fault":
            wanted[seen.vantage.id, seen.finding.conn, seen.finding.stream].append(seen)
    for call in digest.calls.named(wanted) if wanted else ():
        for seen in wanted[call.vantage, call.conn, call.stream]:
            # Connections are numbered anew in each run.
            if _run_of(seen.witness, call.end) == _run_of(seen.witness, seen.last):
                yield seen.finding.id, named(digest.calls, call)


def _run_of(witness: Witness, at: float) -> int:
    return sum(run.start <= at for run in witness.runs[1:])


def _path(hop: Hop) -> Path:
    what = "a sidecar" if hop.is_sidecar else "a hop"
    between = "" if hop.is_direct else f"{what} ({hop.server}) -> " if hop.server else f"{what} -> "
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
        method = digest.calls.method_of(group.calls.items[0])
        what = f"{method}: {outcome} from {milestones.sender(outcome.by, outcome.rule)}"
        texts = list(group.texts.values()) if outcome.how == "trailers" and not group.message else []
        if outcome.how == "trailers" and group.message:
            # Those of an unknown status are h2scope's own words.
            what += f": {group.message}" if outcome.status == codes.UNSEEN else f' "{group.message}"'
        elif outcome.status == codes.DEADLINE_EXCEEDED and outcome.by == "client":
            what += ", at its deadline"
        first, last = corrected(vantage.witness, group.first), corrected(vantage.witness, group.last)
        origins = list(_origins(digest, blames.get(group, [])))
        said = [Said(text.first, text.count) for text in texts] if any(text.first for text in texts) else []
        count, call = group.calls.count, named(digest.calls, group.calls.items[0])
        yield Line(
            first=first,
            last=last,
            seen_by=vantage.label,
            count=count,
            what=what,
            origins=origins,
            messages=said,
            first_call=call,
        )
    for (witness, place, text), milestone in digest.milestones.items():
        first, last = corrected(witness, milestone.first), corrected(witness, milestone.last)
        yield Line(first=first, last=last, seen_by=_place(witness, place), count=milestone.count, what=text)
    for witness in digest.witnesses.all:
        if starts := [run.start for run in witness.runs[1:] if run.start in witness.window]:
            first, last, count = corrected(witness, starts[0]), corrected(witness, starts[-1]), len(starts)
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
        verb = "held up" if ahead and ahead.by == "client" and not behind else verb
        return f"{verb} by the {blame.hop.name}" + ("" if behind else f", since {back} has no such call")
    if blame.waited_behind:
        return f"the client gave up; the hop had passed the call on, and no answer had come at {back} either"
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
    reworded = f", as {behind}" if behind.words("noun") != ahead.words("noun") else ""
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
        if witness.is_sniffed:
            yield (
                "The capture that `sniff` followed held no connection, so it says nothing about any server's health. "
                "Check its interface and its filter."
            )
        elif witness not in told:
            where = ", ".join([vantage.listen for vantage in witness.vantages.values()][:8])
            so_far = "" if witness.runs[-1].stopped_at is not None else ", as far as its log goes"
            yield (
                f"No client connected to {witness.label} ({where}){so_far}. Check the address that the client dials. "
                "If grpc_proxy, https_proxy or http_proxy is set for the client, in lower or upper case, it may be "
                "dialling that proxy instead."
            )


def _notes_on_earlier_findings(digest: Digest) -> Iterator[str]:
    standing = digest.sightings.still_open(digest.findings) if digest.sightings else []
    grave = [seen for seen in standing if seen.finding.severity != "info"]
    for seen in grave[:_MOST_EARLIER]:
        finding, last = seen.finding, corrected(seen.witness, seconds_or(seen.finding.last_seen, seen.first))
        yield (
            f"The {finding.severity} {finding.kind} at {_place(seen.witness, seen.vantage)} had not ended when the "
            f"window began, but the log does not show it again inside. It was last seen at {dated(last)} UTC."
        )
    if len(grave) > _MOST_EARLIER:
        yield f"The same holds for {counted(len(grave) - _MOST_EARLIER, 'more finding')}."


def _notes_on_inputs(digest: Digest) -> Iterator[str]:
    witnesses = digest.witnesses
    for witness in witnesses.all:
        # A loss is told some time after it happened, so it cannot be placed in or outside a window.
        log, are = ("its log", "are") if witness.window is ALWAYS else ("its whole log", "may be")
        if dropped := sum(run.dropped for run in witness.runs):
            lost, routine = counted(dropped, "event"), sum(run.dropped_routine for run in witness.runs)
            if routine == dropped:
                yield f"{witness.label} dropped {lost} from {log}, all routine, so only routine counts {are} too low."
            else:
                share = f" ({routine:,} of them routine)" * bool(routine)
                yield f"{witness.label} dropped {lost} from {log}{share}, so counts {are} too low."
        if folded := sum(run.folded for run in witness.runs):
            yield (
                f"In a flood, {witness.label} counted {counted(folded, 'routine event')} and did not log them, so "
                f"routine counts {are} too low."
            )
        if witness.is_sniffed:
            yield from _notes_on_sniffing(witness)
    for name in sorted(witnesses.shared_names):
        yield f"Two proxies in one file are both named {name}. If their lines are mixed, give each its own --name."
    if witnesses.overflowed:
        yield f"There are too many proxies or listeners (the most is {MOST_WITNESSES}); the last ones were skipped."
    for what, count in digest.left_out.items():
        yield f"Too many different things happened: {counted(count, what)} could not be included."
    # A capture file has notes of its own on that.
    logged = [vantage for vantage in witnesses.vantages if vantage.witness.is_sniffed or not vantage.witness.is_capture]
    blind = [vantage.label for vantage in logged if vantage.blind]
    if blind:
        yield f"Some connections through {', '.join(blind[:8])} could not be seen into, so their failures are not here."


def _notes_on_sniffing(witness: Witness) -> Iterator[str]:
    capture = f"The capture of {witness.label}" if witness.label else "The capture"
    if witness.late_connections:
        yield (
            f"{capture} joined {counted(witness.late_connections, 'connection')} late. Calls that were already open "
            "are older than they seem, and a method may be inferred or unknown."
        )
    if witness.gaps:
        yield (
            f"{capture} lacks {counted(witness.missed_bytes, 'byte')} in {counted(witness.gaps, 'gap')}, so some calls "
            "and failures may be missing. Capture with a larger buffer (tcpdump -B 65536) and a narrower filter."
        )
    if witness.dropped_packets:
        yield f"{capture} lacks {counted(witness.dropped_packets, 'packet')} that the capturing program dropped."


def _notes_on_hops(
    digest: Digest, hops: list[Hop], blames: dict[FailureGroup, list[Blame]], confused: set[Vantage]
) -> Iterator[str]:
    sampled: Counter[str] = Counter()
    for group, judged in blames.items():
        if group.calls.count > len(group.calls.items) or group.outcome.by == "upstream":
            sampled.update(checked=len(judged), all=group.calls.count)
    if sampled["checked"] < sampled["all"]:
        yield f"An even sample of {sampled['checked']:,} failures in {sampled['all']:,} was looked up across the hop."
    if hop := next((one.hop for judged in blames.values() for one in judged if one.log_calls_would_help), None):
        yield f"Which side made each failure is not certain. {log_calls_advice(hop)}"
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
