"""From logged failures to the rules that make them happen again."""

from __future__ import annotations

import glob
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import yaml

from h2scope import events
from h2scope.state.timers import AT_ONCE
from h2scope.state.units import format_duration
from h2scope.wire import codes
from h2scope.wire.text import printable

_AFTER_GOAWAY = 1.0
_MOST_RULES = 500
_REMEMBERED_GOAWAYS = 10_000


class Inexpressible(Exception):
    """A real failure that no rule can bring about."""


@dataclass(frozen=True)
class Rerun:
    what: str
    fault: str
    arguments: dict[str, Any]
    method: str | None = None
    moment: str = "request"
    # The timed moment's duration; or, at `request`, how long to hold the call first.
    seconds: float = 0.0
    grpc: bool = True

    def same_failure(self, other: Rerun) -> bool:
        def shape(rerun: Rerun) -> tuple[object, ...]:
            arguments = {key: key == "close_after" or value for key, value in rerun.arguments.items()}
            return rerun.fault, arguments, rerun.method, rerun.moment

        return shape(self) == shape(other) and math.isclose(self.seconds, other.seconds, rel_tol=0.1, abs_tol=0.1)

    def rule(self, name: str, times: int) -> dict[str, Any]:
        rule: dict[str, Any] = {"name": name}
        if self.method is not None:
            pattern = glob.escape(self.method)
            rule["match"] = {"method": pattern} if self.grpc else {"path": pattern + "*"}
        duration = format_duration(self.seconds)
        timed = self.moment.endswith(("age", "idle")) and self.moment != "response_message"
        rule["at"] = {self.moment: duration} if timed else self.moment
        rule["times"] = times
        fault = {self.fault: self.arguments}
        rule["do"] = [{"delay": {"duration": duration}}, fault] if self.seconds and not timed else fault
        return rule


def rule_text(event: events.Event) -> str | None:
    """A rule file for one event; None if it is routine or injected, or no rule can express it."""
    try:
        rerun = _rerun_of(event, alone=True)
    except Inexpressible:
        return None
    return "rules:\n" + _entry(rerun, 1, 1) if rerun else None


def rule_file_text(log: Iterable[events.Event], source: str) -> str:
    collector = _Collector()
    for event in log:
        collector.add(event)
    collector.finish()
    lines = [f"# Made from {printable(source)}. Each rule fires as often as its failure was logged."]
    if collector.skipped:
        lines.append(f"# Skipped: {collector.skipped} routine or injected events.")
    if collector.left_out:
        lines.append("# Could not be expressed as rules:")
        lines += [f"#   {count} x {printable(reason)}" for reason, count in collector.left_out.items()]
    lines += ["version: 1", "rules:" if collector.found else "rules: []"]
    for number, (rerun, times) in enumerate(collector.found, 1):
        lines.append(f"  # First at {printable(times[0])}" + (f", {len(times)} times." if len(times) > 1 else "."))
        lines.append(f"  # {printable(rerun.what)}\n{_entry(rerun, number, len(times))}".rstrip("\n"))
    return "\n".join(lines) + "\n"


class _Collector:
    def __init__(self) -> None:
        self.found: list[tuple[Rerun, list[str]]] = []
        self.left_out: Counter[str] = Counter()
        self.skipped = 0
        # A GOAWAY and the close after it are one failure, so each waits for its connection's end.
        self._goaways: dict[tuple[str, int | None], events.Goaway] = {}

    def add(self, event: events.Event) -> None:
        key = (event.proxy, event.conn)
        if isinstance(event, events.Ready):
            self.finish(event.proxy)
        elif isinstance(event, events.Goaway) and event.from_ == "upstream":
            if key not in self._goaways or (self._goaways[key].routine and not event.routine):
                self._goaways[key] = event
            if len(self._goaways) > _REMEMBERED_GOAWAYS:
                self._take(self._goaways.pop(next(iter(self._goaways))))
        elif isinstance(event, events.ConnectionClose) and key in self._goaways:
            self._take_pair(self._goaways.pop(key), event)
        else:
            self._take(event)

    def finish(self, proxy: str | None = None) -> None:
        for key in [key for key in self._goaways if proxy in (None, key[0])]:
            self._take(self._goaways.pop(key))

    def _take_pair(self, goaway: events.Goaway, close: events.ConnectionClose) -> None:
        if close.from_ != "upstream" or not close.streams_cut_count or close.rule:
            self._take(goaway)
            return
        rerun = _of_goaway(goaway)
        grace = format_duration(max(0.0, close.age_s - goaway.age_s))
        what = f"{rerun.what} It closed {grace} later, with calls open."
        self._keep(replace(rerun, what=what, arguments=rerun.arguments | {"close_after": grace}), goaway.time)

    def _take(self, event: events.Event) -> None:
        if getattr(event, "routine", False) or (getattr(event, "rule", None) and not isinstance(event, events.Fault)):
            self.skipped += 1
        try:
            if rerun := _rerun_of(event, alone=False):
                self._keep(rerun, event.time)
        except Inexpressible as reason:
            self.left_out[str(reason) if len(self.left_out) < _MOST_RULES else "other failures"] += 1

    def _keep(self, rerun: Rerun, time: str) -> None:
        for known, times in self.found:
            if known.same_failure(rerun):
                times.append(times[0])
                return
        if len(self.found) < _MOST_RULES:
            self.found.append((rerun, [time]))
        else:
            self.left_out[f"failures beyond the first {_MOST_RULES} kinds"] += 1


def _entry(rerun: Rerun, number: int, times: int) -> str:
    rule = rerun.rule(f"replay-{rerun.fault.replace('_', '-')}-{number}", times)
    text = yaml.safe_dump([rule], sort_keys=False, default_flow_style=None, width=10_000)
    return "".join(f"  {line}\n" if line else "\n" for line in text.splitlines())


def _rerun_of(event: events.Event, alone: bool) -> Rerun | None:
    """`alone`: the events around it are not at hand, so a call stands in for the frame that ended it."""
    if not isinstance(event, events.RstStream | events.Goaway | events.Call | events.ConnectionClose):
        return None
    if event.routine or event.rule or event.from_ == "proxy":
        return None
    if isinstance(event, events.Call):
        return _of_call(event, alone)
    if isinstance(event, events.ConnectionClose):
        return _of_close(event)
    if event.from_ == "client":
        if isinstance(event, events.RstStream) and event.code_value in (codes.CANCEL, codes.NO_ERROR):
            # Its call says whether a rule was behind the wait.
            return _unanswered(event.method, True) if alone else None
        raise Inexpressible(
            f"{event.event.upper()} {event.code} from the client: a rule cannot make a client send that"
        )
    return _of_goaway(event) if isinstance(event, events.Goaway) else _of_reset(event)


def _of_reset(event: events.RstStream) -> Rerun:
    if event.method is None or event.after_end or event.age_s is None:
        raise Inexpressible(f"RST_STREAM {event.code} on a stream that had ended, or was never seen")
    return _reset(event, event.method, event.age_s, event.code_value)


def _reset(event: events.RstStream | events.Call, method: str, age: float, code: int) -> Rerun:
    name = codes.error_name(code)
    rerun = _when(Rerun(f"The upstream reset {method} with {name}", "rst_stream", {"code": name}, method), event, age)
    if code == codes.REFUSED_STREAM and rerun.moment != "request":
        return replace(rerun, arguments=rerun.arguments | {"may_have_run": True})
    return rerun


def _of_call(call: events.Call, alone: bool) -> Rerun | None:
    if call.from_ == "client":
        return _unanswered(call.method, call.grpc) if call.status == "DEADLINE_EXCEEDED" else None
    ended = f"The upstream ended {call.method}"
    if call.ended == "trailers":
        rerun = Rerun(
            f"{ended} with {call.status}", "status", {"code": call.status, "message": call.message}, call.method
        )
    elif call.ended == "http" and (call.http_status or 0) >= 200:
        rerun = Rerun(f"{ended} with HTTP {call.http_status}", "http", {"status": call.http_status}, call.method)
        return replace(rerun, what=rerun.what + ".", seconds=_timer(call.duration_s), grpc=call.grpc)
    elif call.ended == "end_stream":
        rerun = Rerun(f"{ended} without trailers", "end_stream", {}, call.method)
    elif alone and call.ended == "rst_stream" and call.code_value is not None:
        return _reset(call, call.method, call.duration_s, call.code_value)
    else:
        return None
    return _when(rerun, call, call.duration_s)


def _unanswered(method: str | None, grpc: bool) -> Rerun:
    return Rerun(f"{method} had no answer by its deadline.", "stall", {"to": "client"}, method, grpc=grpc)


def _when(rerun: Rerun, event: events.RstStream | events.Call, age: float) -> Rerun:
    """Choose the moment, so that it also comes when the server is healthy and quick."""
    messages = event.response.messages if event.response else 0
    silence = min(event.request.silence_s, event.response.silence_s) if event.request and event.response else 0.0
    since_goaway = event.since_client_goaway_s
    if since_goaway is not None and since_goaway <= min(age, _AFTER_GOAWAY) and rerun.fault == "rst_stream":
        moment, seconds, words = "client_goaway", 0.0, "just after the client's GOAWAY"
    elif not event.response_started or (rerun.fault == "status" and not messages):
        moment, seconds = "request", _timer(age)
        words = f"after {format_duration(age)} without an answer" if seconds else "at once"
    elif silence >= AT_ONCE:
        moment, seconds, words = "idle", silence, f"after {format_duration(silence)} of silence"
    elif age >= AT_ONCE or (event.request_open and messages):
        moment, seconds, words = "age", age, f"when it was {format_duration(age)} old"
    else:
        moment, seconds, words = "trailers" if messages else "response_message", 0.0, "after its response had begun"
    return replace(rerun, what=f"{rerun.what} {words}.", moment=moment, seconds=seconds)


def _of_goaway(event: events.Goaway) -> Rerun:
    arguments: dict[str, Any] = {"code": event.code} | ({"debug": event.debug} if event.debug else {})
    rerun = Rerun(f"The upstream sent GOAWAY {event.code}", "goaway", arguments)
    refused = next((stream for stream in event.open_streams if stream.stream in event.refused_streams), None)
    if event.since_client_goaway_s is not None and event.since_client_goaway_s <= _AFTER_GOAWAY:
        return replace(rerun, what=f"{rerun.what} just after the client's.", moment="client_goaway")
    if refused is not None and refused.age_s < AT_ONCE:
        return replace(rerun, what=f"{rerun.what}, refusing {refused.method}.", method=refused.method)
    rerun = _on_connection(rerun, event.open_streams, event.silence_s, event.age_s)
    if rerun.moment == "request":
        return replace(rerun, arguments=arguments | {"last_stream": "current"})
    return rerun


def _of_close(event: events.ConnectionClose) -> Rerun | None:
    if any(tls is not None and (tls.error or tls.alert) for tls in (event.tls, event.upstream_tls)):
        raise Inexpressible("a failed TLS handshake: a rule cannot change certificates or alerts")
    if event.from_ != "upstream":
        return None
    rerun = Rerun("The upstream closed the connection", "close", {"how": "fin" if event.how == "fin" else "reset"})
    if event.upstream_bytes == 0:
        return replace(rerun, what="The upstream refused a connection, or closed it unanswered.", moment="connect")
    return _on_connection(rerun, event.streams_cut, event.silence_s, event.age_s)


def _on_connection(rerun: Rerun, streams: list[events.OpenStream], silence: float, age: float) -> Rerun:
    idle = silence >= AT_ONCE
    seconds = silence if idle else streams[0].age_s if streams else age
    words = f"after {format_duration(seconds)} of silence" if idle else f"after {format_duration(seconds)}"
    moment = "idle" if idle else "age"
    if not streams:
        return replace(rerun, what=f"{rerun.what} {words}.", moment=f"connection_{moment}", seconds=seconds)
    method = streams[0].method
    if seconds < AT_ONCE:
        return replace(rerun, what=f"{rerun.what} as {method} began.", method=method)
    return replace(
        rerun, what=f"{rerun.what} {words}, with {method} open.", method=method, moment=moment, seconds=seconds
    )


def _timer(seconds: float) -> float:
    return seconds if seconds >= AT_ONCE else 0.0
