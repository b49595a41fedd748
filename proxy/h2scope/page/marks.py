"""How an event looks on the timeline: a shape for what it is, a tone for how bad, and a few words."""

import msgspec

from h2scope import events
from h2scope.outputs.facets import CLOSE_NAMES, Facets, facets_of, is_probes_question, kind_of
from h2scope.outputs.phrases import phrase_of

SEVERITY_TONES = {"error": "bad", "warning": "warn", "info": "info"}
_STYLE_TONES = {**SEVERITY_TONES, "quiet": "plain", "fault": "injected", "good": "good"}
_SHAPES = {"reset": "reset", "GOAWAY": "goaway", "close": "close", "lost lease": "status"}
_SHAPES_OF_EVENTS = {"fault": "fault", "leader": "leader"}
_SHAPES_OF_ENDINGS = {"rst_stream": "reset", "goaway": "goaway", "cut": "close"}
_ENDINGS = {"goaway": "refused by GOAWAY", "cut": "cut off", "end_stream": "no trailers", "unseen": "no end seen"}
_LANES = {"finding": "Findings", "lease": "etcd", "leader": "etcd"}
_TITLES = {"bug": "a bug in h2scope:", "fault": "injected:", "finding": "", "leader": ""}


class Viewpoint(msgspec.Struct, frozen=True):
    """Who saw something: a listener or a captured server, or else a whole proxy."""

    name: str
    proxy: str
    is_capture: bool = False


class Mark(msgspec.Struct, kw_only=True, omit_defaults=True):
    serial: int
    time: float
    event: events.Event
    place: Viewpoint
    # Its connection's key; or, for what concerns no single connection, the name of its row.
    connection: str | None = None
    lane: str | None = None
    # When its stream or connection began, if the event says so.
    began: float | None = None
    shape: str
    tone: str
    title: str
    text: str
    failure: bool = False
    # Failures of one kind only repeat each other.
    kind: int = 0
    sender: str | None = None
    codes: tuple[str, ...] = ()
    # What to call its stream.
    method: str | None = None


def mark_of(serial: int, event: events.Event, at: float, place: Viewpoint, connection: str | None) -> Mark:
    facets = facets_of(event)
    title, text, style = _words(event, facets)
    lane = _LANES.get(event.event) or (None if connection else "capture" if place.is_capture else "h2scope")
    if lane == "h2scope":
        place = Viewpoint(place.proxy, place.proxy)
    age = event.duration_s if isinstance(event, events.Call) else getattr(event, "age_s", None)
    return Mark(
        serial=serial,
        time=at,
        event=event,
        place=place,
        connection=None if lane else connection,
        lane=lane,
        began=at - age if age is not None and 0 <= age <= at else None,
        shape=_shape(event, facets),
        tone=_tone(event, facets) or _STYLE_TONES[style],
        title=title,
        text=text,
        failure=facets.is_failure,
        kind=kind_of(event, facets) & 0xFFFFFFFF if facets.is_failure else 0,
        sender=facets.sender,
        codes=facets.codes,
        method="an etcd watch" if isinstance(event, events.Watch) else getattr(event, "method", None),
    )


def _shape(event: events.Event, facets: Facets) -> str:
    if isinstance(event, events.Call):
        return _SHAPES_OF_ENDINGS.get(event.ended, "note" if event.ended == "unseen" else "status")
    if isinstance(event, events.Finding) and event.state == "open":
        return "status"
    return _SHAPES.get(facets.sort) or _SHAPES_OF_EVENTS.get(event.event, "note")


def _tone(event: events.Event, facets: Facets) -> str | None:
    if facets.injected:
        return "injected"
    if isinstance(event, events.Goaway) and facets.is_failure:
        return "warn"
    return "bad" if facets.is_failure and facets.sort in ("failed call", "reset", "close", "lost lease") else None


def _words(event: events.Event, facets: Facets) -> tuple[str, str, str]:
    """The title, and the text and style that the terminal gives it."""
    try:
        phrase = phrase_of(event)
    except (OverflowError, ValueError, IndexError):
        # A log can hold any number, and lists that the proxy never leaves empty.
        return event.event, "", "quiet"
    title, text = f"{_TITLES.get(phrase.label, phrase.label)} {phrase.code}".strip(), phrase.text.replace("  ", " · ")
    match event:
        case events.Call() if is_probes_question(event):
            return f"{event.status}, to a probe", text, "quiet"
        case events.Call():
            title = f"RST_STREAM {event.code}" if event.ended == "rst_stream" else "".join(facets.codes[-1:])
            title = _ENDINGS.get(event.ended, title)
        case events.ConnectionClose():
            title = f"closed: {CLOSE_NAMES[event.how]}"
        case events.Fault(dry_run=True):
            return f"dry run: {event.fault}", text, "quiet"
        case events.Finding(state="resolved"):
            title, text = f"{title} {'withdrawn' if event.withdrawn else 'resolved'}", event.withdrawn or event.summary
        case events.InspectionLost():
            title = "inspection lost"
        case events.Ready():
            title, text = "started", " · ".join(f"{one.listen} → {one.upstream}" for one in event.listeners)
            text = text if event.capture is None else f"following {event.capture}"
    return title, text, phrase.style
