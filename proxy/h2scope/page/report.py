"""The page as one file, with its data inside."""

from collections.abc import Container, Iterator, Mapping

import msgspec

from h2scope import events
from h2scope.page.document import report_page
from h2scope.page.marks import Mark
from h2scope.page.view import View
from h2scope.rules.from_events import rule_text


def report_html(title: str, view: View, account: Mapping[str, object], shared: Container[str]) -> bytes:
    """`account` is what is told above the timeline. `shared` has the proxies whose rules must name a listener."""
    archive = view.archive
    marks = sorted(map(view.mark, archive.after(0, archive.held)), key=lambda mark: mark.time)
    drawn = {mark.connection for mark in marks}
    tallies = [one for one in view.tallies() if one.failed or one.injected or one.key in drawn]
    # Their ages count from the start of a capture, and would make a rule fire at the wrong moment.
    ageless = {tally.key for tally in tallies if tally.began_earlier}
    data = {
        **account,
        **view.totals(),
        "title": title,
        "marks": marks,
        "series": list(view.series()),
        "tallies": tallies,
        "rules": dict(_rules([mark for mark in marks if mark.failure and mark.connection not in ageless], shared)),
    }
    return report_page(title, msgspec.json.encode(data))


def _rules(failures: list[Mark], shared: Container[str]) -> Iterator[tuple[str, str]]:
    """By the event's number; for a close, also together with that of each call that it cut."""
    closes = {mark.connection: mark for mark in failures if isinstance(mark.event, events.ConnectionClose)}
    for mark in failures:
        event, close = mark.event, closes.get(mark.connection)
        names_listener = event.proxy in shared
        if close and isinstance(event, events.Call) and event.ended == "cut":
            key, text = f"{close.serial} {mark.serial}", rule_text(close.event, event, names_listener)
        else:
            key, text = str(mark.serial), rule_text(event, None, names_listener)
        if text:
            yield key, text
