"""From logged failures to the rules that make them happen again."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import yaml

from h2scope import events
from h2scope.rules.rerun import Rerun
from h2scope.rules.timeline import LONGEST_QUIET, MOST_STREAKS, Streak, Timeline
from h2scope.state.endings import began_unseen
from h2scope.state.timers import AT_ONCE
from h2scope.state.units import format_duration
from h2scope.wire import codes
from h2scope.wire.text import printable

_AFTER_GOAWAY = 1.0
_MOST_REASONS = 500
_REMEMBERED_GOAWAYS = 10_000


class Inexpressible(Exception):
    """A real failure that no rule can bring about."""


def rule_text(event: events.Event, cut: events.Call | None = None, names_listener: bool = False) -> str | None:
    """A rule file for one event; None if it is routine or injected, or no rule can express it.

    `cut` is a call that was lost with a close. The rule is named after the event, so that it replaces no other.
    """
    try:
        rerun = _rerun_of(event, alone=True, cut=cut)
    except Inexpressible:
        return None
    mark = zlib.crc32(events.encode(cut or event))
    if rerun and names_listener:
        rerun = replace(rerun, listener=event.listener)
    return "rules:\n" + _entry(rerun, f"{mark:08x}", {"times": 1}) if rerun else None


def rule_file_text(log: Iterable[events.Event], source: str) -> str:
    collector = _Collector()
    for event in log:
        collector.add(event)
    collector.finish()
    schedule, is_shortened = collector.timeline.schedule()
    lines = [f"# Made from {printable(source)}. Times count from the first connection or call, as they did in the log."]
    if is_shortened:
        lines.append(f"# Each longer time without a failure is shortened to {format_duration(LONGEST_QUIET)}.")
    if collector.skipped:
        lines.append(f"# Skipped: {collector.skipped} routine or injected events.")
    if collector.left_out:
        lines.append("# Could not be expressed as rules:")
        lines += [f"#   {count} x {printable(reason)}" for reason, count in collector.left_out.items()]
    lines += ["version: 1", "rules:" if schedule else "rules: []"]
    for number, (streak, counters) in enumerate(schedule, 1):
        lines.append(
            f"  # First at {printable(streak.first)}" + (f", {streak.times} times." if streak.times > 1 else ".")
        )
        lines.append(f"  # {printable(streak.rerun.what)}\n{_entry(streak.rerun, str(number), counters)}".rstrip("\n"))
    return "\n".join(lines) + "\n"


class _Collector:
    def __init__(self) -> None:
        self.timeline = Timeline()
        self.left_out: Counter[str] = Counter()
        self.skipped = 0
        # A GOAWAY and the close after it are one failure, so each waits for its connection's end.
        self._goaways: dict[tuple[str, int | None], events.Goaway] = {}
        # The calls that a close cuts are logged just before it.
        self._first_cut: events.Call | None = None

    def add(self, event: events.Event) -> None:
        key, cut = (event.proxy, event.conn), self._first_cut
        self.timeline.note(event)
        if isinstance(event, events.Call) and event.ended == "cut" and not (cut and (cut.proxy, cut.conn) == key):
            self._first_cut = event
        if isinstance(event, events.Ready):
            self.finish(event.proxy)
        elif isinstance(event, events.Goaway) and event.from_ == "upstream":
            if key not in self._goaways or (self._goaways[key].routine and not event.routine):
                self._goaways[key] = event
            if len(self._goaways) > _REMEMBERED_GOAWAYS:
                self._take(self._goaways.pop(next(iter(self._goaways))))
        elif isinstance(event, events.ConnectionClose) and key in self._goaways:
            self.timeline.note_close(event, self._take_pair(self._goaways.pop(key), event))
        elif isinstance(event, events.ConnectionClose):
            self.timeline.note_close(event, self._take(event))
        else:
            self._take(event)

    def finish(self, proxy: str | None = None) -> None:
        for key in [key for key in self._goaways if proxy in (None, key[0])]:
            self._take(self._goaways.pop(key))

    def _take_pair(self, goaway: events.Goaway, close: events.ConnectionClose) -> Streak | None:
        if close.from_ != "upstream" or not close.streams_cut_count or close.rule:
            self._take(goaway)
            return None
        try:
            rerun = _of_goaway(goaway)
        except Inexpressible:
            self._take(goaway)
            return None
        grace = format_duration(max(0.0, close.age_s - goaway.age_s))
        what = f"{rerun.what} It closed {grace} later, with calls open."
        return self._keep(replace(rerun, what=what, arguments=rerun.arguments | {"close_after": grace}), goaway)

    def _take(self, event: events.Event) -> Streak | None:
        if getattr(event, "routine", False) or (getattr(event, "rule", None) and not isinstance(event, events.Fault)):
            self.skipped += 1
        try:
            if rerun := _rerun_of(event, alone=False, cut=self._first_cut):
                return self._keep(rerun, event)
        except Inexpressible as reason:
            self.left_out[str(reason) if len(self.left_out) < _MOST_REASONS else "other failures"] += 1
        return None

    def _keep(self, rerun: Rerun, event: events.Event) -> Streak | None:
        streak = self.timeline.add(rerun, event)
        if streak is None:
            self.left_out[f"failures beyond the first {MOST_STREAKS} rules"] += 1
        return streak


def _entry(rerun: Rerun, suffix: str, counters: dict[str, Any]) -> str:
    return f"  - name: replay-{rerun.fault.replace('_', '-')}-{suffix}\n" + _as_yaml(json.dumps(rerun.rule(counters)))


@lru_cache(maxsize=64)
def _as_yaml(rule: str) -> str:
    """A report has thousands of rules that differ only in their names, and writing YAML is slow."""
    text = yaml.safe_dump(json.loads(rule), sort_keys=False, default_flow_style=None, width=10_000)
    return "".join(f"    {line}\n" if line else "\n" for line in text.splitlines())


def _rerun_of(event: events.Event, alone: bool, cut: events.Call | None) -> Rerun | None:
    """`alone`: the events around it are not at hand, so a call stands in for the frame that ended it."""
    if not isinstance(event, events.RstStream | events.Goaway | events.Call | events.ConnectionClose):
        return None
    if event.routine or event.rule or event.from_ == "proxy":
        return None
    if isinstance(event, events.Call):
        return _of_call(event, alone)
    if isinstance(event, events.ConnectionClose):
        return _of_close(event, cut)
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
        # A write that had no answer may not have been applied, and the replay must not show it to a watcher.
        to = "client" if call.response_started or alone else "both"
        return _unanswered(call.method, call.grpc, to) if call.status == "DEADLINE_EXCEEDED" else None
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
    elif alone and call.ended == "cut":
        # After a FIN, the close is logged only once the client has hung up too.
        return _under_call(Rerun("The upstream closed the connection", "close", {"how": "fin"}), call)
    elif alone and call.ended == "rst_stream" and call.code_value is not None:
        return _reset(call, call.method, call.duration_s, call.code_value)
    else:
        return None
    return _when(rerun, call, call.duration_s)


def _unanswered(method: str | None, grpc: bool, to: str = "client") -> Rerun:
    return Rerun(f"{method} had no answer by its deadline.", "stall", {"to": to}, method, grpc=grpc)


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
    if not event.age_s and not event.open_streams:
        raise Inexpressible(f"GOAWAY {event.code} on a connection whose age is not known")
    rerun = _on_connection(rerun, event.open_streams, event.silence_s, event.age_s)
    if rerun.moment == "request":
        return replace(rerun, arguments=arguments | {"last_stream": "current"})
    return rerun


def _of_close(event: events.ConnectionClose, cut: events.Call | None) -> Rerun | None:
    if any(tls is not None and (tls.error or tls.alert) for tls in (event.tls, event.upstream_tls)):
        raise Inexpressible("a failed TLS handshake: a rule cannot change certificates or alerts")
    if event.from_ != "upstream":
        return None
    rerun = Rerun("The upstream closed the connection", "close", {"how": "fin" if event.how == "fin" else "reset"})
    if began_unseen(event):
        raise Inexpressible("the close of a connection whose beginning was not seen")
    if event.upstream_bytes == 0:
        return replace(rerun, what="The upstream refused a connection, or closed it unanswered.", moment="connect")
    if cut and event.streams_cut and (cut.proxy, cut.conn) == (event.proxy, event.conn):
        return _under_call(rerun, cut)
    return _on_connection(rerun, event.streams_cut, event.silence_s, event.age_s)


def _under_call(rerun: Rerun, cut: events.Call) -> Rerun:
    """PINGs break the connection's silence. A rule's `idle` is the call's own."""
    stream = events.OpenStream(stream=cut.stream, method=cut.method, age_s=cut.duration_s)
    return _on_connection(rerun, [stream], min(cut.request.silence_s, cut.response.silence_s), cut.duration_s)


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
