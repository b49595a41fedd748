"""Events other than calls and findings: which are noise, and a line for each of the rest.

Equal lines fold into one with a count, so they leave out what differs every time, such as stream ids and ages.
"""

from h2scope import events
from h2scope.capture.blindness import Blindness
from h2scope.connection.routine import is_routine
from h2scope.events import Event, Sender
from h2scope.explain.wording import short
from h2scope.state.endings import began_unseen

_NOISE = {
    "connection_open": "connection",
    "connection_close": "orderly close",
    "rst_stream": "reset",
    "goaway": "GOAWAY",
}
_LEASES = {
    "granted": "was granted",
    "revoked": "was revoked",
    "expired": "expired",
    "invalid_ttl": "was answered with an impossible TTL",
}


def as_noise(event: Event) -> str | None:
    """What to count a routine event as."""
    if not is_routine(event):
        return None
    return _NOISE.get(event.event) or (event.event if isinstance(event, events.Probe) else f"{event.event} event")


def sender(side: Sender, rule: str | None) -> str:
    return f"rule `{short(rule)}`" if side == "proxy" and rule else f"the {side}"


def describe(event: Event) -> str | None:
    match event:
        case events.RstStream():
            method = short(event.method or "") + " (inferred)" * event.method_inferred
            on = f"after the end of {method}" if method else "on a stream whose call is unknown"
            return f"RST_STREAM {short(event.code)} from {sender(event.from_, event.rule)}, {on}"
        case events.Goaway():
            debug = f' "{short(event.debug)}"' if event.debug else ""
            refusing = ", refusing calls" if event.refused_count else ""
            return f"GOAWAY {short(event.code)}{debug} from {sender(event.from_, event.rule)}{refusing}"
        case events.ConnectionClose():
            return _close(event)
        case events.Fault():
            verb = "would have injected" if event.dry_run else "injected"
            on = f" on {short(event.method)}" if event.method else ""
            return f"rule `{short(event.rule)}` {verb} {short(event.fault)}{on}"
        case events.Lease():
            return f"a lease {_LEASES[event.action]}"
        case events.Watch():
            return "a watch ended because its revision was compacted" if event.compact_revision else None
        case events.Certificates():
            return f"new certificates were {event.action}" + (f": {short(event.error)}" if event.error else "")
        case events.Leader():
            return f"etcd began term {short(str(event.term))}" if event.previous_term else None
        case events.Rules():
            more = f" and {len(event.rules) - 10} more" if len(event.rules) > 10 else ""
            return f"rules {event.action}: {short(event.error or ', '.join(event.rules[:10]) or event.source)}{more}"
        case events.Limit():
            return f"the limit `{short(event.limit)}` was passed: {short(event.effect)}"
        case events.InspectionLost():
            return f"a connection's calls were hidden from here on: {short(event.reason)}"
        case events.PacketsLost():
            whose = f" from the {event.from_}" if event.from_ else ""
            why = "" if event.reason == Blindness.GAP.value else f": {short(event.reason)}"
            return f"the capture lacks packets{whose}{why}"
        case events.InternalError():
            return f"h2scope had an internal error in {short(event.where)} ({short(event.error)})"
    return None


def _close(event: events.ConnectionClose) -> str:
    verb = "closed" if event.how == "fin" else "reset"
    if event.how == "error" and event.from_ != "proxy":
        text = f"a connection failed on the {event.from_}'s side"
    else:
        text = f"{sender(event.from_, event.rule)} {verb} a connection"
    if event.streams_cut_count > 0:
        text += " with calls open"
    elif event.client_bytes and not event.upstream_bytes and not began_unseen(event):
        text += " before any answer"
    return text + (f": {short(event.error)}" if event.error else "")
