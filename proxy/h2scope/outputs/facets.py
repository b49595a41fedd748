"""What an event is counted as, and what it can be filtered by. The counts and the page's marks both come from here."""

import re
from functools import lru_cache
from typing import NamedTuple

from h2scope import events
from h2scope.diagnosis.facts import PROBE_AGENT

CLOSE_NAMES = {"fin": "FIN", "reset": "TCP reset", "error": "error"}
FAILED_CALL = "failed call"
_LONGEST_NAME = 160
_NAMES = ("rule", "action", "kind", "limit")
_TEXTS = ("message", "error", "debug", "reason")
_NUMBER = re.compile(r"\b[0-9a-f]*\d[0-9a-f]*")


class Facets(NamedTuple):
    # As the legend names it. Empty for what is not counted.
    sort: str = ""
    is_failure: bool = False
    # A reset that ends a call is the same failure as that call, and the histogram must not have it twice.
    in_histogram: bool = False
    injected: bool = False
    sender: str | None = None
    method: str | None = None
    codes: tuple[str, ...] = ()


_UNCOUNTED = Facets()


def facets_of(event: events.Event) -> Facets:
    if isinstance(event, events.Call):
        if event.routine and event.status == "OK":
            return Facets(sender=event.from_, method=event.method[:_LONGEST_NAME], codes=("OK",))
        if is_probes_question(event):
            return Facets(sender=event.from_, method=event.method[:_LONGEST_NAME], codes=(event.status,))
        status = f"HTTP {event.http_status}" if event.ended == "http" else event.status
        return _ending(event, "" if event.routine else FAILED_CALL, event.method, event.code, status)
    if isinstance(event, events.RstStream):
        return _ending(event, "reset", event.method, event.code, stands_alone=not ends_a_call(event))
    if isinstance(event, events.Goaway):
        return _ending(event, "GOAWAY", None, event.code)
    if isinstance(event, events.ConnectionClose):
        return _ending(event, "close", None, CLOSE_NAMES[event.how])
    if isinstance(event, events.Fault) and not event.dry_run:
        return Facets("injected fault", True, False, True, "proxy", event.method and event.method[:_LONGEST_NAME])
    if isinstance(event, events.Leader) and event.previous_term:
        return Facets("leader change", True)
    if isinstance(event, events.Watch) and event.compact_revision:
        return Facets("compacted watch", True, True, sender="upstream")
    if isinstance(event, events.Lease) and event.action in ("expired", "invalid_ttl"):
        return Facets("lost lease", True)
    if isinstance(event, events.InternalError) or (isinstance(event, events.Limit) and event.from_):
        return Facets(is_failure=True)
    return _UNCOUNTED


def _ending(
    event: events.Call | events.RstStream | events.Goaway | events.ConnectionClose,
    sort: str,
    method: str | None,
    *codes: str | None,
    stands_alone: bool = True,
) -> Facets:
    failed, names = not event.routine, tuple([code[:_LONGEST_NAME] for code in codes if code])
    method = method and method[:_LONGEST_NAME]
    return Facets(sort, failed, failed and stands_alone, event.rule is not None, event.from_, method, names)


def kind_of(event: events.Event, facets: Facets) -> int:
    """It is the same for failures that only repeat each other."""
    names = [getattr(event, name, None) for name in _NAMES]
    texts = [gist(text) for name in _TEXTS if (text := getattr(event, name, None))]
    return hash((type(event), event.proxy, event.listener, facets, *names, *texts))


def ends_a_call(reset: events.RstStream) -> bool:
    return not (reset.after_end or reset.after_trailers or reset.to == "upstream") and reset.age_s is not None


def is_probes_question(call: events.Call) -> bool:
    """A probe asks for services that few servers have, and a no is an answer."""
    return call.user_agent == PROBE_AGENT and call.status == "UNIMPLEMENTED" and call.from_ == "upstream"


def gist(text: str) -> str:
    """What tells one error text from another. Ids, sizes and times do not."""
    return _without_numbers(text[:_LONGEST_NAME])


@lru_cache(maxsize=256)
def _without_numbers(text: str) -> str:
    return _NUMBER.sub("", text)
