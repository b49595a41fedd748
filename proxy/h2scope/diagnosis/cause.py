"""The rows that hold what is known, and what can be said with them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from string import Formatter
from typing import Any, NamedTuple, get_args, get_type_hints

from h2scope.diagnosis.occurrences import Occurred
from h2scope.diagnosis.signs import Sign
from h2scope.events import Candidate, Confidence, Finding, Severity
from h2scope.state.observations import AboutCall
from h2scope.state.units import format_duration, format_size


class Cause:
    """One reason for a finding. What it leaves out, it has from its `parent`, and in the end from its `Kind`.

    With `when` and a `summary` it stands alone, and the engine raises it. With only `when` it is a closer description
    of its parent, which takes the parent's place where the sign shows. With neither, a detector raises it.

    `summary`, `means`, `evidence` and `key` can name the observation's fields: `{method}`, `{request.bytes:size}`.
    `advice` can name a topic, such as `{idle-timeout}`, which is filled with the hints of the products that were found.
    Without any it is left out, with its brackets, or becomes what follows a bar: `{keeps-streams|a gRPC server}`.
    """

    kind: Kind

    def __init__(
        self, name: str, parent: Cause | None, advice: str = "", *, when: Sign[Any] | None = None,
        summary: str | Callable[[Any], str] = "", evidence: Sequence[str] | Callable[[Any], list[str]] = (),
        severity: Severity | None = None, confidence: Confidence = "likely", key: str = "", count: int = 1,
        lasts: float = 0.0, follows: Sequence[Kind] = (), refinable: bool = False, rivals: Sequence[Candidate] = (),
        means: str = "", check: str = "", measures: Sequence[str] = (), is_fallback: bool = False,
        confirmed: bool = False, passes: bool = False, in_client: bool = False, is_clients: bool = False,
    ) -> None:  # fmt: skip
        self.name, self.parent, self.when, self.summary, self.evidence = name, parent, when, summary, evidence
        self.confidence, self.count, self.refinable = confidence, count, refinable
        self.advice: str = advice or (parent.advice if parent else "")
        # None: that of its kind, unless a detector grades it.
        self.severity: Severity | None = severity or (parent.severity if parent else None)
        # Sightings with the same kind and key fold into one finding, which resolves `lasts` seconds after the latest.
        self.key: str = key or (parent.key if parent else "")
        self.lasts: float = lasts or (parent.lasts if parent else 300.0)
        # An open finding of one of these kinds on the same listener is taken for what caused it.
        self.follows: Sequence[Kind] = follows or (parent.follows if parent else ())
        # The candidates of a `possible` finding, unless its detector knows better ones.
        self.rivals = rivals
        # Of a closer description: the clause that it adds to its parent's summary.
        self.means = means
        # How to tell whether it is this cause, for when it is a candidate.
        self.check: str = check or (parent.check if parent else "read the sender's log at this time")
        # What it is a limit of. A product's setting for that takes its place.
        self.measures = measures
        # That limit is the client's, and not the upstream's.
        self.in_client = in_client
        # It says only that nothing closer fits, so it is no rival of any other.
        self.is_fallback = is_fallback
        # A case in tests/cases/ has seen the real program do this. A product's other rows are from its source.
        self.confirmed = confirmed
        # Clients get over it by themselves, whatever its status, so it matters only if it goes on.
        self.passes = passes
        # It is a bug in the client, which a rule can only expose. Removing the rule does not mend it.
        self.is_clients: bool = is_clients or (parent is not None and parent.is_clients)
        if parent is not None:
            self.kind = parent.kind
        self._check()

    def seen(self, summary: str, evidence: Sequence[str], confidence: Confidence | None = None, **more: Any) -> Verdict:
        """`summary` is made a sentence, unless it is given as `verbatim`. `more` are fields of the verdict."""
        summary = summary if more.pop("verbatim", False) else sentence(summary)
        own: dict[str, Any] = {"key": self.key, "severity": self.severity, "count": self.count}
        return Verdict(self, summary, evidence, confidence or self.confidence, **own | more)

    def meaning_of(self, subject: Any) -> str:
        return _filled(self.means, subject)

    def as_rival(self, summary: str) -> Candidate:
        return rival(self, summary.removesuffix("."), self.check)

    def tell(self, subject: Any) -> Verdict:
        fill = partial(_filled, subject=subject)
        summary = self.summary(subject) if callable(self.summary) else fill(self.summary)
        evidence = self.evidence(subject) if callable(self.evidence) else [*map(fill, self.evidence), *subject.lines()]
        is_whole = isinstance(self.summary, str) and self.summary.endswith(".")
        return self.seen(summary, evidence, key=fill(self.key), verbatim=is_whole)

    def _check(self) -> None:
        if self.severity not in (None, *get_args(Severity)) or self.confidence not in get_args(Confidence):
            raise ValueError(f"the cause {self.name} has a severity or a confidence that does not exist")
        if self.summary and not self.when:
            raise ValueError(f"the cause {self.name} has a summary, but no sign")
        for template in (self.summary, self.means, self.key, *([] if callable(self.evidence) else self.evidence)):
            for _, path, form, _ in Formatter().parse(template) if isinstance(template, str) else ():
                if path and not (self.when and _has(self.when.sees, path) and form in _FORMS):
                    field = f"{{{path}{form and ':'}{form}}}"
                    raise ValueError(f"the cause {self.name} names {field}, which its observation cannot give")


class Kind(Cause):
    """A `kind` of finding, which is also its most general cause. `meaning` is its entry in the manual."""

    def __init__(
        self, name: str, severity: Severity, meaning: str, advice: str, *, needs: str = "", is_real: bool = False,
        **more: Any,
    ) -> None:  # fmt: skip
        super().__init__(name, None, advice, **more)
        self.kind, self.usual_severity, self.meaning = self, severity, meaning
        # What a capture may lack for it: "a proxy", or "every packet" if it rests on something not having happened,
        # or "every method" if a call of an unknown method could also be that.
        self.needs = needs
        # It is real even if a rule brought it about, as a lost lease is. A rule only imitates the others.
        self.is_real = is_real or self.is_clients


class Setting(Cause):
    """A product's timer or limit. `diagnosis.settings.setting` makes one, and describes its fields."""

    def __init__(
        self, name: str, parent: Cause, advice: str, option: str, measures: Sequence[str], default: str,
        ends: Sequence[Sign[Any]], says: Sequence[Sign[Any]], **more: Any,
    ) -> None:  # fmt: skip
        super().__init__(name, parent, advice, **more)
        self.option, self.measures, self.default = option, measures, default
        self.ends, self.says = ends, says


class Also(NamedTuple):
    """A product's own sign of a general cause, or its own form of a general sign."""

    shows: Cause | Sign[Any]
    when: Sign[Any]


_FORMS: dict[str, Callable[[Any], str]] = {"": str, "size": format_size, "duration": format_duration}
_fields_of = cache(get_type_hints)


def _has(owner: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    getter = getattr(getattr(owner, name, None), "fget", None)
    kind = get_type_hints(getter)["return"] if getter else _fields_of(owner).get(name)
    return kind is not None and (not rest or _has(kind, rest))


def _filled(template: str, subject: object) -> str:
    parts = Formatter().parse(template)
    return "".join(
        text + (_FORMS[form or ""](attrgetter(path)(subject)) if path else "") for text, path, form, _ in parts
    )


def rival(cause: Cause | str, summary: str, check: str) -> Candidate:
    """`cause` is a row, or a name for what has none. The other two are clauses, which are made sentences."""
    name = cause if isinstance(cause, str) else cause.name
    return Candidate(cause=name, summary=sentence(summary), check=sentence(check))


def sentence(text: str) -> str:
    return (
        f"{text}."
        if text.startswith(("h2scope", "etcd ", "etcd'", "nginx", "gRPC", "grpc"))
        else f"{text[0].upper()}{text[1:]}."
    )


@dataclass(frozen=True)
class Verdict:
    """One sighting. The engine fills in `listener`, `conn`, `stream` and `rule` from what was being looked at."""

    cause: Cause
    summary: str
    evidence: Sequence[str]
    confidence: Confidence
    key: str
    # In place of its kind's.
    severity: Severity | None
    # How many occurrences this adds. 0 restates a condition that goes on; a finding counts at least 1.
    count: int
    lasts: float | None = None
    # It adds evidence that must be written although the count stays the same.
    is_news: bool = False
    listener: str | None = None
    conn: int | None = None
    stream: int | None = None
    # The rule of ours that brought it about, which makes the finding `injected`.
    rule: str | None = None
    # The id of the finding that this follows from. If that one is injected, so is this.
    caused_by: str | None = None
    # The causes that are not ruled out, this one included. With any, the finding is only `possible`.
    candidates: Sequence[Candidate] = ()
    # The products whose hints its advice may give. The store adds those that were found on its listener.
    products: Collection[str] = ()
    # It is shown every later call on its listener, and gives the reason if that call withdraws the finding.
    disproof: Callable[[AboutCall], str | None] | None = None
    # It weighs the finding's evidence anew, so its words replace the old ones even if they are weaker.
    revises: bool = False
    # It leads an incident. This is shown every other finding, with when that was last seen, and says which follow from
    # it. Those are no graver than the incident, unless their kind `is_real`.
    takes_in: Callable[[Finding, float], bool] | None = None
    # If it was held back or is told again: when and where its failures happened, oldest first.
    occurred: Sequence[Occurred] = ()

    @property
    def kind(self) -> Kind:
        return self.cause.kind


class Resolved(NamedTuple):
    """The trouble is over. Without a `key`, for every finding of this kind on the listener."""

    kind: Kind
    listener: str | None = None
    key: str | None = None
    # If it was never there: the evidence that withdraws the finding.
    withdrawn: str | None = None


class ProbeWish(NamedTuple):
    """A `deep` probe tests the server's work and may wait some ten seconds; a plain one stops at what the port is."""

    listener: str
    reason: str
    deep: bool = False
    # It goes on asking for some seconds, to see whether the server stands still now and then.
    takes_pulse: bool = False


Outcome = Verdict | Resolved | ProbeWish
