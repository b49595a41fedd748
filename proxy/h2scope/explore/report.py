"""The result of a search: as data, as text, and as one rule file for each bug."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import yaml

from h2scope.explore.experiments import RULE_NAME
from h2scope.explore.judge import ABANDONED, HANG, OUTWARD, STORM
from h2scope.explore.profile import Profile, short_name
from h2scope.explore.search import Job, Lead, Search
from h2scope.outputs.terminal import paint
from h2scope.state.units import counted, format_duration
from h2scope.wire.text import printable

_FILE_WIDTH = 118
_LISTED = 4


class Bug(msgspec.Struct, kw_only=True):
    kind: str
    summary: str
    evidence: list[str]
    # The path of its rule file, and the command that uses it.
    rules: str
    reproduce: str
    fault: str
    method: str | None
    advice: str
    shown: int
    runs: int
    other_faults: list[str]


class Property(msgspec.Struct):
    summary: str
    faults: list[str]


class Exploration(msgspec.Struct, kw_only=True):
    bugs: list[Bug] = []
    # Seen, but not often enough to be called bugs.
    unconfirmed: list[Bug] = []
    properties: list[Property] = []
    learned: str = ""
    notes: list[str] = []
    tried: list[str] = []
    untried: list[str] = []
    runs: int = 0
    duration_s: float = 0.0
    interrupted: bool = False
    # Why the command could not be explored.
    error: str | None = None


# From a rule file's path, and the seconds after which the command should be stopped if it must be.
Reproducer = Callable[[Path, int | None], str]


def conclude(search: Search, out: Path, reproducer: Reproducer) -> tuple[Exploration, dict[Path, str]]:
    """Also gives the text of each rule file."""
    search.review()
    result = Exploration(runs=search.runs, learned=learned(search.profile), notes=list(_notes(search)))
    files: dict[Path, str] = {}
    for (kind, method), lead in sorted(search.leads.items()):
        is_bug = search.is_bug(lead)
        if lead.best.shown < 2 and not lead.best.is_sound:
            continue  # it did not happen again
        shares_kind = sum(other == kind for other, _ in search.leads) > 1
        name = f"{kind}-{re.sub(r'[^A-Za-z0-9]+', '', short_name(method))[:40].lower()}" if shares_kind else kind
        folder = out if is_bug else out / "unconfirmed"
        while (path := folder / f"{name}.yaml") in files:
            name += "-too"
        bug = _bug(lead, path, reproducer(path, _stop_after(lead, search.profile)))
        (result.bugs if is_bug else result.unconfirmed).append(bug)
        files[path] = _rule_file(bug, lead, name)
    traits: dict[str, dict[str, None]] = {}
    for job in search.finished:
        if job.purpose == "try" and not job.is_cancelled and not (hearing := search.hearing(job)).defects():
            for trait in hearing.traits():
                traits.setdefault(trait, {})[job.experiment.words] = None
    result.properties = [Property(f"The command {trait}.", list(faults)) for trait, faults in traits.items()]
    tried = [job for job in search.finished if job.purpose == "try" and (job.defects or not job.is_cancelled)]
    result.tried = list(dict.fromkeys(job.experiment.words for job in tried if job.run.has_fired))
    result.untried = [experiment.words for experiment in search.untried()]
    missed = dict.fromkeys(job.experiment.words for job in tried if job.experiment.words not in result.tried)
    result.notes += [f"This fault never fired, since the command did not get there: {words}." for words in missed]
    return result, files


def learned(profile: Profile) -> str:
    habits = profile.habits.values()
    streams = [habit.name for habit in habits if habit.streams]
    calls = [habit.name for habit in habits if not habit.streams]
    parts = [f"keeps {_listed(streams)} open"] if streams else []
    parts += [f"calls {_listed(calls)}"] if calls else [] if streams else ["connects"]
    parts += [f"takes a lease of {profile.ttls[0]}s"] if profile.ttls else []
    parts += [f"exits after {format_duration(profile.duration)}" if profile.ends else "has not exited"]
    return f"The command {', '.join(parts[:-1])}{', and ' * (len(parts) > 1)}{parts[-1]}."


def progress(search: Search, job: Job) -> str:
    """One line for a run that has ended."""
    if job.clean is not None:
        return f"clean run: {'stopped' if job.run.status is None else f'status {job.run.status}'}"
    outcome = ", ".join(defect.kind for defect in job.defects)
    if not outcome and (job.is_cancelled or not job.run.has_fired):
        outcome = "stopped early" if job.is_cancelled else "never fired"
    outcome = outcome or ("not shown" if job.seeks else next(search.hearing(job).traits(), "no bug"))
    done = len(search.plan) - len(search.untried())
    step = f"try {done}/{len(search.plan)}" if job.purpose == "try" else job.purpose
    return f"{step}: {job.experiment.words}: {outcome}"


def render(result: Exploration, colour: bool, width: int) -> Iterator[str]:
    def wrapped(text: str, lead: str = "") -> list[str]:
        return _wrapped(text, lead, " " * len(lead), width)

    for title, style, bugs in (("BUG", "error", result.bugs), ("UNCONFIRMED", "warning", result.unconfirmed)):
        for bug in bugs:
            yield f"{paint(f'{title} {bug.kind}', style, colour)} (in {bug.shown} of {counted(bug.runs, 'run')})"
            yield from (paint(line, "bold", colour) for line in wrapped(bug.summary, "  "))
            for evidence in bug.evidence:
                yield from wrapped(evidence, "  - ")
            yield from wrapped(f"{_capital(bug.fault)}.", "  Fault: ")
            yield from wrapped(bug.advice, "  Next: ")
            yield f"  Reproduce: {printable(bug.reproduce)}"
            yield ""
    for trait in result.properties:
        more = f"; and {len(trait.faults) - 2} more" if len(trait.faults) > 2 else ""
        yield from wrapped(f"{trait.summary} Faults: {'; '.join(trait.faults[:2])}{more}.", "Not a bug: ")
    for note in result.notes:
        yield from wrapped(note, "Note: ")
    if result.untried:
        yield (
            "Interrupted before it could try these:" if result.interrupted else "No time to try these; raise --budget:"
        )
        for words in result.untried:
            yield from wrapped(words, "  - ")
    found = counted(len(result.bugs), "bug") if result.bugs else "No bug"
    of = f" of {len(result.tried) + len(result.untried)}" if result.untried else ""
    tried = f"{len(result.tried)}{of} fault{'s' * (bool(of) or len(result.tried) != 1)}"
    yield f"{found} found. Tried {tried} in {counted(result.runs, 'run')} and {format_duration(result.duration_s)}."


def _bug(lead: Lead, path: Path, reproduce: str) -> Bug:
    best = lead.best
    defect, fault = best.defect, best.experiment.words
    return Bug(
        kind=defect.kind,
        summary=defect.summary,
        evidence=[line.replace(f"rule `{RULE_NAME}", f"rule `{path.stem}") for line in defect.evidence],
        rules=str(path),
        reproduce=reproduce,
        fault=fault,
        method=defect.method or None,
        advice=defect.advice,
        shown=best.shown,
        runs=best.runs,
        other_faults=list(dict.fromkeys(claim.experiment.words for claim in lead.claims if claim is not best)),
    )


def _stop_after(lead: Lead, profile: Profile) -> int | None:
    best = lead.best
    # The machine may be busier then than it is now.
    seconds = math.ceil(3 * profile.start_up + 1.5 * best.seconds + 10)
    if best.defect.kind in OUTWARD and best.defect.kind != HANG:
        return None if profile.ends else 2 * seconds
    return seconds


def _rule_file(bug: Bug, lead: Lead, name: str) -> str:
    def comment(text: str, lead: str = "# ") -> list[str]:
        return _wrapped(text, lead, lead.replace("-", " "), _FILE_WIDTH)

    lines = comment(f"{bug.kind}: {bug.summary}")
    lines += [line for evidence in bug.evidence for line in comment(evidence, "# - ")]
    lines += ["#", *comment(bug.advice), "#"]
    lines += [f"# h2scope explore saw this in {bug.shown} of {counted(bug.runs, 'run')}. To see it again:"]
    lines += [f"#   {printable(bug.reproduce)}", "version: 1", "rules:"]
    experiment = lead.best.experiment
    for index, (blow, rule) in enumerate(zip(experiment.blows, experiment.rules(name), strict=True)):
        lines += comment(f"{'Then ' + blow.words(True) if index else _capital(blow.words(False))}.", "  # ")
        # Through JSON, so that equal values are not written as aliases.
        text = yaml.safe_dump([json.loads(json.dumps(rule))], sort_keys=False, default_flow_style=None, width=10_000)
        lines += [f"  {line}" for line in text.splitlines()]
    return "\n".join(lines) + "\n"


def _notes(search: Search) -> Iterator[str]:
    profile, habits = search.profile, search.profile.habits.values()
    if search.baseline.needs_solitude:
        yield "Runs side by side got in each other's way, so they were made one at a time. Put {id} in the keys."
    if profile.is_blind:
        yield (
            "The proxy cannot read this traffic, so only connections got faults. If it is TLS, end it at the proxy "
            "with --listen-cert and --listen-key."
        )
    for habit in habits:
        if habit.role.news and habit.streams and all(span.answers <= span.requests for span in habit.streams):
            yield f"No event came on {habit.name}, so none could be lost. Add a writer with --background."
    for kind, reason in search.dropped.items():
        findings = (finding for clean in search.baseline.runs for finding in clean.run.findings.values())
        same = [finding for finding in findings if finding.kind == kind]
        if kind in (*OUTWARD, ABANDONED, STORM) or any(habit.role.is_blamed(one) for habit in habits for one in same):
            yield f"`{kind}` was not counted as a bug, since {reason}{f': {same[0].summary}' if same else ''}."
    if early := search.cut_short():
        yield f"With {counted(len(early), 'fault')} there was no time to wait for the command's exit status."
    if (habits or profile.is_blind) and not profile.ends:
        yield f"A clean run had not exited after {format_duration(profile.duration)}, so no run waited for an exit."


def _listed(names: list[str]) -> str:
    names = [*names[:_LISTED], f"{len(names) - _LISTED} more"] if len(names) > _LISTED + 1 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _wrapped(text: str, lead: str, later: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=lead,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
