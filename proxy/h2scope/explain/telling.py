"""The order and the sentences in which an account is told. The terminal and the report share them."""

from collections.abc import Iterator
from typing import NamedTuple

from h2scope.events import Finding
from h2scope.explain.account import Account, Input, Line, Origin
from h2scope.explain.naming import NamedCall
from h2scope.explain.tops import LoadSeen
from h2scope.explain.window import Window
from h2scope.explain.wording import counted, dated

MOST_IN_FULL = 12


class Told(NamedTuple):
    finding: Finding
    heading: str
    # It belongs to the incident above.
    is_nested: bool


def incidents(account: Account) -> tuple[list[Told], list[Finding]]:
    """The findings that are told in full, and the others."""
    in_full = {one.id for one in sorted(_serious(account), key=lambda one: one.severity != "error")[:MOST_IN_FULL]}
    told: dict[str | None, Told] = {}
    number = 0
    for finding in (finding for finding in account.findings if finding.id in in_full):
        cause = told.get(finding.caused_by)
        number += cause is None
        heading = f"{cause.finding.kind} led to this" if cause else f"Incident {number}"
        told[finding.id] = Told(finding, heading, cause is not None)
    others = (finding for finding in account.findings if finding.id not in told)
    return list(told.values()), sorted(others, key=lambda finding: finding.severity == "info")


def in_order(account: Account) -> list[Finding]:
    told, others = incidents(account)
    return [*(one.finding for one in told), *others]


def _serious(account: Account) -> list[Finding]:
    causes = {finding.caused_by for finding in account.findings if finding.severity != "info"}
    return [finding for finding in account.findings if finding.severity != "info" or finding.id in causes]


def headline(account: Account) -> list[str]:
    """What to say when there is no incident."""
    if _serious(account):
        return []
    if account.window and not account.first and not account.findings:
        return [_nothing_in(account.window)]
    lines = [f"No client connected to {', '.join(account.no_client)}."] if account.no_client else []
    if not account.no_client or "connection" in account.routine or account.failed_calls:
        but = ", but see the notes for what is not covered" if account.notes else ""
        if any(one.kind != "not-inspected" for one in account.findings):
            but = ", but the findings below may be what you are looking for"
        failures = f" Failed calls seen: {account.failed_calls:,}." if account.failed_calls else ""
        but = " in this window" * bool(account.window) + but
        lines.append(f"No incident was diagnosed{but}.{failures} {counted_twice(account)}".rstrip())
    return lines


def _nothing_in(window: Window) -> str:
    first, last = window.first or "", window.last or ""
    if window.since and window.since > last:
        return "No event lies in this window: it begins after the input ends, so nothing is known of that time."
    if window.until and window.until < first:
        return "No event lies in this window: it ends before the input begins, so nothing is known of that time."
    return "No event lies in this window, though the input has events before and after it."


def beyond_window(account: Account, finding: Finding) -> list[str]:
    """How much of a finding is the window's, unless all of it is."""
    reach = account.beyond_window.get(finding.id)
    if reach is None:
        return []
    if reach.lasted:
        return [f"It began before the window, at {dated(finding.first_seen)} UTC, and lasted into it."]
    in_all = f"{counted(reach.count_in_all, 'time')} in all, first at {dated(finding.first_seen)} UTC"
    if not reach.most_inside:
        return [f"Not seen in the window, and shown as the cause of what was. It was seen {in_all}."]
    inside = f"{finding.count:,}" + f" to {reach.most_inside:,}" * (reach.most_inside > finding.count)
    return [
        f"Seen {in_all}, and {inside} of those in the window. Its words and evidence are not limited to the window."
    ]


def counted_twice(account: Account) -> str:
    if not account.may_count_twice:
        return ""
    places = [f"{count:,} at {place}" for place, count in account.failed_calls_by.items()]
    listed = ", ".join(places[:MOST_IN_FULL]) + ", and more elsewhere" * (len(places) > MOST_IN_FULL)
    return f"Failed calls are counted where they were seen: {listed}. A call seen at two places counts twice."


def contents(source: Input) -> str:
    if source.kind == "capture":
        return f"{source.name}: {counted(source.packets, 'packet')}, {counted(source.connections, 'connection')}"
    return f"{source.name}: {counted(source.events, 'event')}"


def no_load(account: Account) -> str:
    if account.top or "connection" not in account.routine or all(one.kind == "capture" for one in account.inputs):
        return ""
    return "The input holds no count of the load for this time. A proxy writes one once a minute, and when it stops."


def load_title(account: Account, load: LoadSeen) -> str:
    names = ", ".join(load.seen_by[:MOST_IN_FULL]) + " and more" * (len(load.seen_by) > MOST_IN_FULL)
    is_all = len(account.top) == len(load.seen_by) == 1 and len(account.inputs) == 1 and not account.paths
    return ("Load" if is_all else f"Load at {names}") + " (not only of the window)" * load.beyond_window


def routine(account: Account) -> str:
    counts = ", ".join(counted(count, what) for what, count in account.routine.items())
    return counts and f"Routine, and left out: {counts}."


def remarks(line: Line) -> Iterator[str]:
    """What its failures said, if they differ; and who made them."""
    for said in line.messages:
        yield (
            f'{said.count:,} of them said something like "{said.text}"'
            if said.text
            else f"{said.count:,} of them gave no text"
        )
    if line.messages and (rest := line.count - sum(said.count for said in line.messages)):
        yield f"{rest:,} of them said something else"
    yield from _shares(line.origins, line.count)


def asides(account: Account, finding: Finding) -> list[str]:
    """What the account adds to a finding, besides who made its failures."""
    call = account.calls.get(finding.id)
    return [f"The call: {call}"] * _says_more(call) + beyond_window(account, finding)


def first_call(line: Line) -> str:
    which = "The call" if line.count == 1 else "The first"
    return f"{which}: {line.first_call}" * _says_more(line.first_call)


def _says_more(call: NamedCall | None) -> bool:
    return bool(call and (call.client or call.trace_id or call.request_id))


def made_by(account: Account, finding: Finding) -> list[str]:
    origins = account.origins.get(finding.id, [])
    return list(_shares(origins, max(finding.count, sum(origin.count for origin in origins))))


def _shares(origins: list[Origin], total: int) -> Iterator[str]:
    checked = sum(origin.count for origin in origins)
    among = "them" if checked == total else f"the {checked:,} looked up"
    for origin in origins:
        share = f"{origin.count:,} of {among}: " if origin.count != total else ""
        yield f"{share}{origin.summary}" + ("" if origin.made_by == "unknown" else f" ({origin.confidence})")
