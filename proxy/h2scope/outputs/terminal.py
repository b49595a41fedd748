"""Events for people: one aligned line each, a block for a finding, and a summary at the end."""

import os
import re
import textwrap
from operator import attrgetter

from h2scope import events
from h2scope.outputs.phrases import Phrase, phrase_of
from h2scope.state.units import format_duration
from h2scope.version import describe_build
from h2scope.wire.text import printable

_STYLES = {"error": "1;31", "warning": "1;33", "info": "1;36", "fault": "1;35", "good": "32", "quiet": "2", "bold": "1"}
_INDENT = " " * 14
_PAINT = re.compile(r"\x1b\[[0-9;]*m")
_grade = attrgetter("severity", "confidence", "cause")
_words = attrgetter("kind", "severity", "confidence", "summary", "evidence", "advice")


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style and text else text


def render_finding(finding: events.Finding, colour: bool, width: int) -> str:
    marks = [finding.confidence, *(["injected"] if finding.injected else [])]
    marks += [f"{finding.count} times"] if finding.count > 1 else []
    marks += [f"follows from {finding.caused_by}"] if finding.caused_by else []
    marks += ["withdrawn" if finding.withdrawn else "resolved"] if finding.state == "resolved" else []
    title = paint(printable(f"{finding.severity.upper()} {finding.kind}"), finding.severity, colour)
    lines = [f"{title} {paint(printable('(' + ', '.join(marks) + ')'), 'quiet', colour)}"]
    lines += [paint(line, "bold", colour) for line in _wrap(finding.summary, "  ", width)]
    for evidence in finding.evidence:
        lines += _wrap(evidence, "  - ", width)
    if finding.withdrawn:
        return "\n".join(lines + _wrap(finding.withdrawn, "  Withdrawn: ", width))
    for candidate in finding.candidates:
        lines += _wrap(f"{candidate.summary} {candidate.check}", "  Candidate: ", width)
    lines += _wrap(finding.advice, "  Next: ", width)
    return "\n".join(lines)


class Terminal:
    def __init__(self, colour: bool, width: int) -> None:
        self._colour = colour
        self._width = max(60, width)
        self._several_listeners = False
        # Of a capture, whose servers become listeners as they are seen. It is filled until it has two.
        self._servers: set[str] | None = None
        # Findings that were shown in full. When one only grows, or another listener has the same, a line is enough.
        self._shown: dict[str, events.Finding] = {}

    def rows_of(self, text: str) -> int:
        """The terminal wraps a long line."""
        return sum(max(0, len(line) - 1) // self._width + 1 for line in _PAINT.sub("", text).split("\n"))

    def render(self, event: events.Event) -> str:
        if isinstance(event, events.Ready):
            return self._banner(event)
        if isinstance(event, events.Stopped):
            return self._summary(event)
        if isinstance(event, events.Finding) and self._is_news(event):
            block = render_finding(event, self._colour, self._width - len(_INDENT))
            return f"{self._clock(event.time)}  {textwrap.indent(block, _INDENT).lstrip(' ')}"
        phrase = phrase_of(event)
        place = "" if event.conn is None else f"#{event.conn}" + (f"/{phrase.stream}" if phrase.stream else "")
        return self.line(event.time, place, event.listener, phrase)

    def line(self, time: str, place: str, listener: str | None, phrase: Phrase) -> str:
        if self._servers is not None and listener and not self._several_listeners:
            self._servers.add(listener)
            self._several_listeners = len(self._servers) > 1
        quiet = phrase.style == "quiet"
        text = f"[{listener}] {phrase.text}" if self._several_listeners and listener else phrase.text
        columns = [
            (f"{phrase.label:<10}", phrase.style),
            (f"{place:<8}", "quiet"),
            (f"{phrase.sender:<8}", "quiet" if quiet else ""),
            (f"{phrase.code:<17}", phrase.style),
            (text, "quiet" if quiet else ""),
        ]
        painted = " ".join(paint(printable(column), style, self._colour) for column, style in columns)
        return f"{self._clock(time)}  {painted}".rstrip()

    def _clock(self, time: str) -> str:
        return paint(printable(time[11:23]), "quiet", self._colour)

    def _is_news(self, finding: events.Finding) -> bool:
        if finding.state == "resolved":
            self._shown.pop(finding.id, None)
            return False
        if len(self._shown) > 1000:
            self._shown.clear()
        before = self._shown.pop(finding.id, None)
        is_news = before is None or _grade(before) != _grade(finding)
        is_news = is_news and not any(_words(other) == _words(finding) for other in self._shown.values())
        self._shown[finding.id] = finding
        return is_news

    def _banner(self, ready: events.Ready) -> str:
        self._several_listeners = len(ready.listeners) > 1
        self._servers = None if ready.capture is None else set()
        rows = [] if ready.capture is None else [("capture", ready.capture)]
        for listener in ready.listeners:
            listen = listener.listen + (" (TLS)" if listener.ends_tls else "")
            upstream = listener.upstream + (" (TLS)" if listener.upstream_tls else "")
            rows.append((listener.name if self._several_listeners else "relay", f"{listen} -> {upstream}"))
            if listener.lends_identity:
                rows.append(("", f"the upstream sees every client as {listener.lends_identity}"))
        if ready.admin:
            where = ready.admin if ready.admin.startswith("unix:") else f"http://{ready.admin}/"
            rows.append(("page", f"{where}  (also /metrics and /healthz)"))
        rows += [("faults", ready.faults)] if ready.capture is None else []
        title = f"{describe_build(ready.version, ready.compiled)} is ready. Times are UTC; Ctrl-C stops it."
        return self._table(title, rows) + "\n"

    def _summary(self, stopped: events.Stopped) -> str:
        rows = [
            ("connections", f"{stopped.connections}"),
            ("calls", f"{stopped.calls} ({stopped.failed_calls} not OK)"),
            ("RST_STREAM", f"{stopped.resets} ({stopped.routine_resets} routine)"),
            ("GOAWAY", f"{stopped.goaways} ({stopped.routine_goaways} routine)"),
            *([("faults", f"{stopped.faults} injected")] if self._servers is None else []),
            ("findings", ", ".join(stopped.findings) or "none"),
        ]
        return "\n" + self._table(f"h2scope stopped after {format_duration(stopped.uptime_s)}.", rows)

    def _table(self, title: str, rows: list[tuple[str, str]]) -> str:
        widest = max(len(name) for name, _ in rows)
        lines = [
            f"  {paint(printable(name.ljust(widest)), 'quiet', self._colour)}  {printable(text)}" for name, text in rows
        ]
        return "\n".join([paint(title, "bold", self._colour), *lines])


def _wrap(text: str, lead: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        max(40, width),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
