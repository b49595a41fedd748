"""The account, for people."""

import textwrap
from collections.abc import Iterator

from h2scope.explain.account import Account, Input, Line
from h2scope.explain.wording import counted
from h2scope.outputs.terminal import paint, render_finding
from h2scope.wire.text import printable

MOST_IN_FULL = 12
MOST_LINES = 40
_INDENT = "   "


class Renderer:
    def __init__(self, account: Account, colour: bool, width: int) -> None:
        self._account = account
        self._colour = colour
        self._width = width
        self._one_day = (account.first or "")[:10] == (account.last or "")[:10]
        places = {line.seen_by for line in account.timeline} | set(account.seen_by.values())
        self._many_places = len(places) > 1 or bool(account.paths)

    def text(self) -> str:
        sections = (
            self._header(),
            self._incidents(),
            self._withdrawn(),
            self._timeline(),
            self._routine(),
            self._notes(),
        )
        return "\n\n".join(text for section in sections if (text := "\n".join(section)))

    def _header(self) -> Iterator[str]:
        account = self._account
        for source in account.inputs[:MOST_IN_FULL]:
            yield from self._wrapped(f"{source.name}: {_contents(source)}")
        if rest := account.inputs[MOST_IN_FULL:]:
            yield f"and {counted(len(rest), 'more file')}: {counted(sum(source.events for source in rest), 'event')}"
        if account.first and account.last:
            until = account.last[11:19] if self._one_day else account.last[:19].replace("T", " ")
            yield f"From {account.first[:19].replace('T', ' ')} to {until} UTC."
        for path in account.paths[:MOST_LINES]:
            yield from self._wrapped(f"Path: {path.summary}")

    def _incidents(self) -> Iterator[str]:
        findings = self._account.findings
        by_id = {finding.id: finding for finding in findings}
        causes = {finding.caused_by for finding in findings if finding.severity != "info"}
        serious = [finding for finding in findings if finding.severity != "info" or finding.id in causes]
        if not serious and self._account.no_client:
            yield from map(self._bold, self._wrapped(f"No client connected to {', '.join(self._account.no_client)}."))
        if not serious and (
            not self._account.no_client or "connection" in self._account.routine or self._account.failed_calls
        ):
            but = ", but see the notes for what is not covered" if self._account.notes else ""
            but = (
                ", but the findings below may be what you are looking for"
                if any(one.kind != "not-inspected" for one in findings)
                else but
            )
            failures = f" Failed calls seen: {failed:,}." if (failed := self._account.failed_calls) else ""
            yield self._bold(f"No incident was diagnosed{but}.") + failures
        in_full = {finding.id for finding in sorted(serious, key=lambda f: f.severity != "error")[:MOST_IN_FULL]}
        number, shown = 0, set()
        for finding in serious:
            if finding.id not in in_full:
                continue
            where = f" at {self._account.seen_by[finding.id]}" if self._many_places else ""
            if number:
                yield ""
            if finding.caused_by in shown:
                heading = f"{_INDENT}{by_id[finding.caused_by or ''].kind} led to this,"
            else:
                number += 1
                heading = f"Incident {number},"
            shown.add(finding.id)
            yield self._bold(printable(f"{heading} from {self._time(finding.first_seen)}{where}"))
            yield textwrap.indent(render_finding(finding, self._colour, self._width - len(_INDENT)), _INDENT)
        if others := [finding for finding in findings if finding.id not in shown]:
            yield ""
            yield self._bold("Other findings")
            others.sort(key=lambda finding: finding.severity == "info")
            for finding in others[:MOST_LINES]:
                over = ", resolved" if finding.state == "resolved" else ""
                what = f"{finding.severity} {finding.kind} ({finding.confidence}{over}): {finding.summary}"
                yield from self._row(finding.first_seen, self._account.seen_by[finding.id], finding.count, what)
                for candidate in finding.candidates:
                    yield from self._wrapped(f"Candidate: {candidate.summary} {candidate.check}", " " * 6, " " * 9)
                yield from self._wrapped(f"Next: {finding.advice}", " " * 6, " " * 9)
            yield from _more(len(others), "finding")

    def _withdrawn(self) -> Iterator[str]:
        findings = self._account.withdrawn
        if findings:
            yield self._bold("Withdrawn findings")
        for finding in findings[:MOST_LINES]:
            place = self._account.seen_by[finding.id]
            yield from self._row(finding.first_seen, place, 1, f"{finding.kind}: {finding.withdrawn}")
        yield from _more(len(findings), "finding")

    def _timeline(self) -> Iterator[str]:
        lines = self._account.timeline
        if lines:
            yield self._bold("What was seen, in order")
        for line in _most_telling(lines):
            until = f" (until {self._time(line.last)})" if line.last[:19] != line.first[:19] else ""
            yield from self._row(line.first, line.seen_by, line.count, line.what + until)
            for origin in line.origins:
                checked = sum(origin.count for origin in line.origins)
                among = "them" if checked == line.count else f"the {checked:,} looked up"
                share = f"{origin.count:,} of {among}: " if origin.count != line.count else ""
                sure = "" if origin.made_by == "unknown" else f" ({origin.confidence})"
                yield from self._wrapped(f"-> {share}{origin.summary}{sure}", " " * 6, " " * 9)
        yield from _more(len(lines), "line")

    def _routine(self) -> Iterator[str]:
        if routine := self._account.routine:
            counts = ", ".join(counted(count, what) for what, count in routine.items())
            yield from self._wrapped(f"Routine, and left out: {counts}.")

    def _notes(self) -> Iterator[str]:
        notes = self._account.notes
        if notes:
            yield self._bold("Notes")
        for note in notes[:MOST_LINES]:
            yield from self._wrapped(note, " - ")
        yield from _more(len(notes), "note")

    def _row(self, time: str, place: str, count: int, what: str) -> list[str]:
        where = f"{place}  " if self._many_places else ""
        times = f"{count:,}x " if count > 1 else ""
        return self._wrapped(f"{self._time(time)}  {where}{times}{what}", _INDENT, " " * 9)

    def _time(self, time: str) -> str:
        return time[11:23] if self._one_day else time[5:23].replace("T", " ")

    def _wrapped(self, text: str, first: str = "", later: str = _INDENT) -> list[str]:
        return textwrap.wrap(
            printable(text),
            self._width,
            initial_indent=first,
            subsequent_indent=later,
            break_long_words=False,
            break_on_hyphens=False,
        )

    def _bold(self, text: str) -> str:
        return paint(text, "bold", self._colour)


def _contents(source: Input) -> str:
    if source.kind == "capture":
        return f"{counted(source.packets, 'packet')}, {counted(source.connections, 'connection')}"
    return counted(source.events, "event")


def _most_telling(lines: list[Line]) -> list[Line]:
    """The earliest, where causes are; then the most frequent."""
    early = MOST_LINES // 2
    by_count = sorted(range(early, len(lines)), key=lambda index: -lines[index].count)
    return lines[:early] + [lines[index] for index in sorted(by_count[: MOST_LINES - early])]


def _more(count: int, noun: str) -> Iterator[str]:
    if count > MOST_LINES:
        yield f"{_INDENT}and {counted(count - MOST_LINES, 'more ' + noun)}; --json has them all"
