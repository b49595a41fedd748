"""What each event says in a line."""

from dataclasses import dataclass

from h2scope import events
from h2scope.connection.routine import is_routine
from h2scope.state.endings import began_unseen
from h2scope.state.units import counted, format_duration, format_size
from h2scope.wire.codes import UNKNOWN_METHOD, UNSEEN_STATUS


@dataclass(frozen=True)
class Phrase:
    label: str
    style: str
    text: str
    sender: str = ""
    code: str = ""
    stream: int | None = None


def phrase_of(event: events.Event) -> Phrase:
    match event:
        case events.RstStream():
            return _reset(event)
        case events.Goaway():
            return _goaway(event)
        case events.Call():
            return _call(event)
        case events.ConnectionOpen():
            text = _join(f"{event.client} -> {event.upstream}", event.joined_late and "already open")
            return Phrase("open", "quiet", text, "client")
        case events.ConnectionClose():
            return _close(event)
        case events.Fault():
            text = _join(event.method, f"rule {event.rule}", f"at {event.at}", "dry run" if event.dry_run else None)
            return Phrase("fault", "fault", text, "proxy", event.fault, event.stream)
        case events.Finding():
            resolved = event.state == "resolved"
            text = "resolved" if resolved else f"{event.count} times now: " * (event.count > 1) + event.summary
            return Phrase("finding", "good" if resolved else event.severity, text, "", event.kind)
        case events.Lease():
            text = _join(f"lease {event.lease}", None if event.ttl_s is None else f"TTL {event.ttl_s}s")
            return Phrase("lease", "quiet" if is_routine(event) else "warning", text, "upstream", event.action)
        case events.Watch():
            revision = event.revision and f"revision {event.revision}"
            start = event.start_revision and f"from revision {event.start_revision}"
            delivered = event.delivered_revision and f"delivered to {event.delivered_revision}"
            text = _join(f"watch {event.watch_id}", event.key or event.prefix, start, delivered, revision, event.reason)
            style = "quiet" if is_routine(event) else "warning"
            return Phrase("watch", style, text, "upstream", event.action, event.stream)
        case events.Load():
            heaviest = next((f"most from {row.name}" for row in event.clients.rows), None)
            return Phrase("load", "quiet", _join(f"since {event.since[11:19]}", heaviest), "client")
        case events.Leader():
            previous = event.previous_term and f"was {event.previous_term}"
            text = _join(previous, event.leader and f"leader {event.leader}")
            return Phrase("leader", "info", text, "upstream", f"term {event.term}")
    return _own_doing(event)


def _own_doing(event: events.Event) -> Phrase:
    match event:
        case events.Probe():
            failed = next((step for step in event.steps if not step.ok), None)
            outcome = f"{failed.step}: {failed.detail}" if failed else f"all {len(event.steps)} steps passed"
            return Phrase("probe", "quiet", f"{event.target}  {outcome}", "proxy")
        case events.Rules():
            text = event.error or f"{event.source}: {', '.join(event.rules) or 'no rules'} ({event.armed} armed)"
            text = f"{event.rules[0]} {text}" if event.action == "blind" else text
            return Phrase("rules", "warning" if event.error else "fault", text, "proxy", event.action)
        case events.Limit():
            folded = event.folded and f"{counted(event.folded, 'routine event')} not logged"
            text = _join(f"over {event.value:.0f}: {event.effect}", folded)
            return Phrase("limit", "warning", text, event.from_ or "", event.limit)
        case events.InspectionLost():
            return Phrase("blind", "warning", event.reason, event.from_, "closed" if event.closed else "still relayed")
        case events.PacketsLost():
            amount = counted(event.packets, "packet") if event.packets else format_size(event.bytes)
            return Phrase("lost", "warning", event.reason, event.from_ or "", amount)
        case events.Certificates():
            text = event.error or "new connections use the new files"
            return Phrase("certs", "warning" if event.error else "info", text, "proxy", event.action)
        case events.InternalError():
            return Phrase("bug", "error", _join(event.where, *event.traceback[-1:]), "proxy", event.error)
        case events.LogDropped():
            routine = f" ({event.routine} routine)" * bool(event.routine)
            text = _join(f"{event.sink} lost {event.count} events{routine}", event.error)
            return Phrase("log", "warning", text, "proxy", "dropped")
    return Phrase(event.event, "quiet", "")


def _style(routine: bool, sender: str) -> str:
    return "quiet" if routine else "fault" if sender == "proxy" else "error"


def _reset(event: events.RstStream) -> Phrase:
    silence = min(event.request.silence_s, event.response.silence_s) if event.request and event.response else 0
    text = _join(
        _method(event),
        event.age_s is not None and f"after {format_duration(event.age_s)}",
        silence >= 0.5 and f"silent {'at least ' * event.joined_late}{format_duration(silence)}",
        event.rule and f"rule {event.rule} to {event.to}",
        event.reason and (f"routine: {event.reason}" if event.routine else event.reason),
        not event.routine and event.client_reports and f"client sees {event.client_reports}",
    )
    return Phrase("RST_STREAM", _style(event.routine, event.from_), text, event.from_, event.code, event.stream)


def _goaway(event: events.Goaway) -> Phrase:
    text = _join(
        event.debug and f'"{event.debug}"',
        f"last stream {event.last_stream}",
        # A capture that began late knows neither the age nor what was open.
        (event.open_count or event.age_s) and f"{event.open_count} open",
        event.refused_count and f"{event.refused_count} refused",
        event.rule and f"rule {event.rule} to {event.to}",
        event.routine and "routine",
    )
    return Phrase("GOAWAY", _style(event.routine, event.from_), text, event.from_, event.code)


def _call(event: events.Call) -> Phrase:
    age = "age unknown" if event.joined_late else f"after {format_duration(event.duration_s)}"
    text = _join(_method(event), age, event.message, event.status_inferred and "(status inferred)")
    status = "status unknown" if event.status == UNSEEN_STATUS else event.status
    return Phrase("call", "quiet" if event.routine else "warning", text, event.from_, status, event.stream)


def _method(event: events.Call | events.RstStream) -> str | None:
    if event.method == UNKNOWN_METHOD or (event.method is None and event.request is not None):
        return "method unknown"
    return event.method and event.method + " (inferred)" * event.method_inferred


def rejected_subject(event: events.Event) -> str:
    """Of a certificate that h2scope refused on a connection that has closed."""
    legs = (event.tls, event.upstream_tls) if isinstance(event, events.ConnectionClose) else ()
    return next((leg.certificate.subject for leg in legs if leg and leg.verify_error and leg.certificate), "")


def _close(event: events.ConnectionClose) -> Phrase:
    text = _join(
        event.error,
        rejected_subject(event),
        event.streams_cut_count and f"{event.streams_cut_count} cut off",
        event.protocol != "unknown" and event.protocol,
        counted(event.calls, "call") if event.inspection == "full" else "not inspected",
        f"{format_size(event.client_bytes)} up, {format_size(event.upstream_bytes)} down",
        not began_unseen(event) and f"after {format_duration(event.age_s)}",
    )
    return Phrase("close", _style(event.routine, event.from_), text, event.from_, event.how)


def _join(*parts: object) -> str:
    return "  ".join(str(part) for part in parts if part)
