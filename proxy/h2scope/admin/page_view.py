"""All that the live page draws, apart from what is open: its cards, its counts and its marks."""

from collections.abc import Iterable, Iterator

from h2scope.admin.context import AdminContext
from h2scope.admin.feed import entries_after
from h2scope.admin.messages import list_items, to_json
from h2scope.events import Finding
from h2scope.page.cards import Card, card_of, gravest_first
from h2scope.page.view import View

# The page shows the load as a table, and not as a mark each minute.
_LOAD = b'{"event":"load"'


def view_json(context: AdminContext, started: float, after: int) -> Iterator[bytes]:
    """Of the counts and the marks, only what is new since the event with the number `after`."""
    view = View(context.history, is_capture=context.capture is not None)
    # Taken together, or an event that came in between would be sent twice, or counted in only some places.
    totals, batches = view.totals(), entries_after(context.history, after)
    routes = [route for own in context.scope.listeners.values() for route in own.routes.values()]
    calls = sum(sum(route.outcomes) + route.unseen for route in routes)
    lists: dict[str, Iterable[object]] = {
        "marks": (view.mark(entry) for batch in batches for entry in batch if not entry[1].startswith(_LOAD)),
        "series": view.series(after),
        "tallies": view.tallies(after),
        "cards": _cards(context.diagnosis.findings(), context.scope.name, view),
    }
    yield to_json({"started": context.scope.timestamp(started), "calls": calls, **totals})[:-1]
    for name, items in lists.items():
        yield b',"%b":[' % name.encode()
        yield from list_items([to_json(item)] for item in items)
        yield b"]"
    yield b"}"


def _cards(findings: list[Finding], proxy: str, view: View) -> Iterator[Card]:
    by_id = {finding.id: finding for finding in findings}
    # A consequence that has outlived its cause stands by itself.
    for state in ("open", "resolved"):
        for finding, is_nested in gravest_first(one for one in findings if one.state == state):
            place = view.place(proxy, finding.listener)
            card = card_of(finding, by_id.get(finding.caused_by or ""), place, lambda conn, at: str(conn))
            card.is_nested = is_nested and card.follows is not None
            yield card
