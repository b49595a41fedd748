"""From the shape of a failure to the setting behind it, among those of the products that were found."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from h2scope.diagnosis.cause import Setting, Verdict, rival
from h2scope.diagnosis.measures import MEASURES, SECONDS
from h2scope.diagnosis.rows import Rows
from h2scope.events import Candidate
from h2scope.state.timers import tolerance

# By measure: the values between which a limit must lie to have done this.
Bounds = Mapping[str, tuple[float, float]]
_MOST_CANDIDATES = 5


def around(readings: Mapping[str, float]) -> Bounds:
    """Timers fire late, hardly ever early. Any other limit is known only to have been reached."""
    return {
        name: (value - tolerance(value), value + 0.05) if MEASURES[name].unit is SECONDS else (value - 1, value)
        for name, value in readings.items()
    }


def fitting(
    rows: Rows, products: Collection[str], subject: object, measures: Collection[str], in_client: bool = False
) -> list[Setting]:
    """The settings of these products that limit one of these measures, and can end a call in this way."""

    def can_show(setting: Setting) -> bool:
        signs = [sign for sign in (*setting.ends, *setting.says) if isinstance(subject, sign.sees)]
        return not signs or any(sign(subject) for sign in signs)

    return [
        setting
        for setting in rows.settings
        if rows.owners[setting] in products
        and setting.in_client == in_client
        and any(name in measures for name in setting.measures)
        and can_show(setting)
    ]


def pinned(rows: Rows, verdict: Verdict, settings: Sequence[Setting], bounds: Bounds, are_found: bool) -> Verdict:
    """One setting becomes the cause. Several, or those of a product that is only suspected, become candidates."""
    at_default = [setting for setting in settings if _is_at_default(setting, bounds)]
    settings = at_default or settings
    if not settings:
        return verdict
    if len(settings) == 1 and are_found:
        (setting,) = settings
        line = [f"that fits the default of {rows.owners[setting]}'s {setting.option}, {setting.default}"]
        others = [other for other in verdict.candidates or verdict.cause.rivals if other.cause != verdict.cause.name]
        candidates = [as_candidate(rows, setting, is_lead=True), *others] if verdict.confidence == "possible" else []
        evidence = [*verdict.evidence, *line * bool(at_default)]
        return replace(verdict, cause=setting, evidence=evidence, candidates=candidates)
    candidates = [as_candidate(rows, setting) for setting in settings[:_MOST_CANDIDATES]]
    if verdict.confidence == "possible":
        candidates += [
            other for other in verdict.candidates or verdict.cause.rivals if other.cause != verdict.cause.name
        ]
    elif not are_found:
        candidates.append(rival(verdict.cause, "it is another product's", "find out what listens at the upstream"))
    return replace(verdict, candidates=candidates, confidence="possible")


def as_candidate(rows: Rows, setting: Setting, is_lead: bool = False) -> Candidate:
    """The finding itself gives the advice for its lead."""
    default = setting.default and f" (by default {setting.default})"
    summary = f"it is {rows.owners[setting]}'s {setting.option}{default}"
    advice = "" if is_lead else f". If it fits: {rows.advice(setting, ()).removesuffix('.')}"
    return rival(setting, summary, setting.check + advice)


def default_of(setting: Setting) -> float | None:
    """None if that is no number, as for one that is off."""
    try:
        return MEASURES[setting.measures[0]].unit.parse(setting.default)
    except ValueError:
        return None


def _is_at_default(setting: Setting, bounds: Bounds) -> bool:
    default = default_of(setting)
    ranges = [bounds[name] for name in setting.measures if name in bounds]
    return default is not None and any(low <= default <= high for low, high in ranges)
