"""How a product's timers and limits are written down; and the failures in which one names itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from h2scope.diagnosis import crowds, pinning
from h2scope.diagnosis.calls import capacity, failing, goaways, quotas, separators, sizes, timeouts
from h2scope.diagnosis.cause import Cause, Setting
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.diagnosis.measures import CLOCKS, COUNT, MEASURES, readings_of
from h2scope.diagnosis.signs import Sign
from h2scope.state.observations import Failed

_PARENTS: dict[str, Cause] = {
    **dict.fromkeys(CLOCKS, timeouts.STREAM_TIMEOUT),
    **dict.fromkeys(("connection-idle", "connection-age", "calls", "ping-answer", "resets"), goaways.CONNECTION_CUT),
    **dict.fromkeys(("request-total", "response-total"), quotas.STREAM_QUOTA),
    **dict.fromkeys(("request-message", "response-message"), sizes.MESSAGE_TOO_LARGE),
    **dict.fromkeys(("request-headers", "response-headers"), sizes.METADATA_TOO_LARGE),
    **dict.fromkeys(("streams", "open-calls"), capacity.STREAM_LIMIT),
    "connections": crowds.CONNECTION_LIMIT,
    "workers": separators.SERVER_QUEUE,
    "rate": failing.SHEDDING,
    "pings": goaways.TOO_MANY_PINGS,
    "other": failing.FAILING_CALLS,
}


def setting(
    name: str, option: str, measures: str, default: str, advice: str, *, ends: Sequence[Sign[Any]] = (),
    says: Sequence[Sign[Any]] = (), in_client: bool = False, parent: Cause | None = None, check: str = "", **more: Any,
) -> Setting:  # fmt: skip
    """A timer or a limit that is called `option` in its product's configuration.

    `measures` are names from `MEASURES`, with spaces between. `default` is a quantity in the unit of the first, or
    words such as `off`. It `ends` calls in ways that other causes share, so it is named only once its measure is seen
    to separate failures from successes. With a sign that it `says`, it names itself at once: by an error text, or by an
    ending that its product makes for nothing but its settings. Without signs it is known by its measure alone.
    """
    if unknown := set(measures.split()) - MEASURES.keys() or not measures:
        raise ValueError(f"the setting {name} measures {unknown}, which cannot be")
    if not re.fullmatch(r"[a-z0-9-]+", name):
        raise ValueError(f"the setting {name} needs a name of small letters, digits and hyphens")
    parent, check = parent or _PARENTS[measures.split()[0]], check or f"look up {option} in its configuration"
    more |= {"check": check, "in_client": in_client}
    return Setting(name, parent, advice, option, measures.split(), default, ends, says, **more)


class SelfNamed(Detector):
    @explains(Failed, goaways.Dismissal)
    def explain(self, seen: Failed | goaways.Dismissal) -> Answer:
        rows, lineup, link = self.desk.rows, self.findings.lineup, seen.link
        if seen.ending.rule if isinstance(seen, Failed) else seen.sent.rule:
            return None
        found = {False: lineup.upstream(link.listener.name), True: lineup.client(link.id)}
        absent = lineup.ruled_out(link.listener.name)
        named = [
            own
            for own in rows.settings
            if own.in_client or rows.owners[own] not in absent
            for sign in own.says
            if (sign.texts or rows.owners[own] in found[own.in_client]) and sign(seen)
        ]
        if not named:
            return None
        # Several products use the same words.
        named = list(dict.fromkeys([own for own in named if rows.owners[own] in found[own.in_client]] or named))
        lead, readings = named[0], {}
        if isinstance(seen, Failed):
            readings = readings_of(seen, *(name for own in named for name in own.measures))
            told = (name for name in lead.measures if name in readings and MEASURES[name].unit is not COUNT)
            value = next((f" {MEASURES[name].tell(readings[name])}," for name in told), "")
            said = seen.message and f' "{seen.message[:120]}"'
            summary = f"{seen.sender} ended {seen.method}{value} with {seen.ending}{said}"
        else:
            summary = f"{seen.sender} ended the connection with {seen.sent}"
        assert lead.parent is not None
        verdict = lead.parent.seen(summary, seen.lines(), lead.confidence, key=lead.name, severity=lead.severity)
        verdict = pinning.pinned(rows, verdict, named, pinning.around(readings), are_found=True)
        if isinstance(verdict.cause, Setting):
            whose = f"{rows.owners[verdict.cause]}'s {verdict.cause.option}"
            evidence = [*verdict.evidence, *_figures(verdict.cause, readings)]
            verdict = replace(
                verdict, summary=f"{verdict.summary.removesuffix('.')}: that is {whose}.", evidence=evidence
            )
        return [verdict]


def _figures(own: Setting, readings: Mapping[str, float]) -> list[str]:
    counts = [name for name in own.measures if readings.get(name, 0) > 1 and MEASURES[name].unit is COUNT]
    lines = [f"the call was made {MEASURES[name].tell(readings[name])}" for name in counts]
    return lines + [f"the default of that setting is {own.default}"] * own.default[:1].isdigit()
