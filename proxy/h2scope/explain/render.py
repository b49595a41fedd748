"""The account, for people."""

import textwrap
from collections.abc import Iterable, Iterator

from h2scope.events import Finding
from h2scope.explain import telling
from h2scope.explain.account import Account, Line
from h2scope.explain.telling import MOST_IN_FULL
from h2scope.explain.wording import counted
from h2scope.outputs.terminal import paint, render_finding
from h2scope.outputs.top import remarks_on, table_lines
from h2scope.wire.text import printable

MOST_LINES = 40
_MOST_LOADS, _ROWS_OF_A_LOAD = 4, 5
_INDENT = "   "


class Renderer:
    def __init__(self, account: Account, colour: bool, width: int) -> None:
        self._account = account
        self._colour = colour
        self._width = width
        # A finding or a load can have begun long before a window.
        earlier = [one.first_seen for one in account.findings + account.withdrawn] if account.window else []
        earlier += [load.tables["client"].since for load in account.top]
        self._one_day = len({time[:10] for time in (account.first, account.last, *earlier) if time}) <= 1
        places = {line.seen_by for line in account.timeline} | set(account.seen_by.values())
        self._many_places = len(places) > 1 or bool(account.paths)

    def text(self) -> str:
        sections = (
            self._header(),
            self._incidents(),
            self._withdrawn(),
            self._timeline(),
            self._routine(),
            self._loads(),
            self._notes(),
        )
        return "\n\n".join(text for section in sections if (text := "\n".join(section)))

    def _header(self) -> Iterator[str]:
        account = self._account
        for source in account.inputs[:MOST_IN_FULL]:
            yield from self._wrapped(telling.contents(source))
        if rest := account.inputs[MOST_IN_FULL:]:
            yield f"and {counted(len(rest), 'more file')}: {counted(sum(source.events for source in rest), 'event')}"
        if account.window:
            yield from self._wrapped(account.window.summary)
        elif account.first and account.last:
            until = account.last[11:19] if self._one_day else account.last[:19].replace("T", " ")
            yield f"From {account.first[:19].replace('T', ' ')} to {until} UTC."
        for path in account.paths[:MOST_LINES]:
            yield from self._wrapped(f"Path: {path.summary}")

    def _incidents(self) -> Iterator[str]:
        for line in telling.headline(self._account):
            yield from map(self._bold, self._wrapped(line))
        incidents, others = telling.incidents(self._account)
        for place, (finding, heading, is_nested) in enumerate(incidents):
            where = f" at {self._account.seen_by[finding.id]}" if self._many_places else ""
            if place:
                yield ""
            yield self._bold(printable(f"{_INDENT * is_nested}{heading}, from {self._time(finding.first_seen)}{where}"))
            yield textwrap.indent(render_finding(finding, self._colour, self._width - len(_INDENT)), _INDENT)
            yield from self._about(finding)
        if others:
            yield ""
            yield self._bold("Other findings")
            for finding in others[:MOST_LINES]:
                over = ", resolved" if finding.state == "resolved" else ""
                what = f"{finding.severity} {finding.kind} ({finding.confidence}{over}): {finding.summary}"
                yield from self._row(finding.first_seen, self._account.seen_by[finding.id], finding.count, what)
                for candidate in finding.candidates:
                    yield from self._wrapped(f"Candidate: {candidate.summary} {candidate.check}", " " * 6, " " * 9)
                yield from self._wrapped(f"Next: {finding.advice}", " " * 6, " " * 9)
                yield from self._about(finding)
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
            yield from self._remarks(telling.remarks(line))
            yield from self._aside(telling.first_call(line))
        yield from _more(len(lines), "line")

    def _routine(self) -> Iterator[str]:
        yield from self._wrapped(telling.routine(self._account))

    def _loads(self) -> Iterator[str]:
        loads = self._account.top
        yield from self._wrapped(telling.no_load(self._account))
        for place, load in enumerate(loads[:_MOST_LOADS]):
            tables = [top for top in load.tables.values() if top.rows or top.other]
            since, until = (
                self._time(time)[:-4] for time in (load.tables["client"].since, load.tables["client"].until)
            )
            if place:
                yield ""
            title = f"{telling.load_title(self._account, load)}, heaviest first, from {since} to {until}"
            yield from map(self._bold, self._wrapped(title))
            for top in tables:
                yield from (_INDENT + line for line in table_lines(top, self._width - len(_INDENT), _ROWS_OF_A_LOAD))
            remarks = dict.fromkeys(remark for top in tables for remark in remarks_on(top, _ROWS_OF_A_LOAD))
            for remark in [*remarks, *load.notes]:
                yield from self._wrapped(remark, _INDENT)
        if len(loads) > _MOST_LOADS:
            yield f"and the load at {counted(len(loads) - _MOST_LOADS, 'more place')}; --json has them all"

    def _about(self, finding: Finding) -> Iterator[str]:
        yield from self._remarks(telling.made_by(self._account, finding))
        for aside in telling.asides(self._account, finding):
            yield from self._aside(aside)

    def _aside(self, text: str) -> list[str]:
        return self._wrapped(text, " " * 6, " " * 9)

    def _remarks(self, remarks: Iterable[str]) -> Iterator[str]:
        for remark in remarks:
            yield from self._wrapped(f"-> {remark}", " " * 6, " " * 9)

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


def _most_telling(lines: list[Line]) -> list[Line]:
    """The earliest, where causes are; then the most frequent."""
    early = MOST_LINES // 2
    by_count = sorted(range(early, len(lines)), key=lambda index: -lines[index].count)
    return lines[:early] + [lines[index] for index in sorted(by_count[: MOST_LINES - early])]


def _more(count: int, noun: str) -> Iterator[str]:
    if count > MOST_LINES:
        yield f"{_INDENT}and {counted(count - MOST_LINES, 'more ' + noun)}; --json has them all"
