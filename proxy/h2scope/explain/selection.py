"""The events for a report, and the account in the form that the report draws."""

import os
from bisect import bisect_right
from functools import partial
from itertools import chain

from msgspec.structs import replace

from h2scope import events
from h2scope.events import Call, ConnectionClose, ConnectionOpen, Finding, InspectionLost, Load, Ready, Stopped
from h2scope.explain import telling
from h2scope.explain.account import Account, corrected
from h2scope.explain.logs import Entry
from h2scope.explain.witnesses import Witness
from h2scope.explain.wording import short
from h2scope.outputs import history
from h2scope.outputs.facets import facets_of
from h2scope.page.cards import Card, card_of
from h2scope.page.marks import Mark, Viewpoint, mark_of
from h2scope.page.report import report_html
from h2scope.page.view import View
from h2scope.state.limits import MIB

# Small enough to attach to a bug report, and for a browser to open at once.
EVENT_BYTES = 4 * MIB
# A corrected time is rounded, and must still fall in its own run.
_ROUNDING = 1e-5
_MOST_EARLIER = 4096


class Selection(View):
    """Until all is read, a witness has no label and its clock no correction. Its id stands in for both."""

    def __init__(self) -> None:
        super().__init__(history.Archive(EVENT_BYTES))
        self._witnesses: list[Witness] = []
        self._folder = ""
        # By witness and connection, what came before the window and still held when it began.
        self._earlier: dict[int, dict[int | None, list[Entry]]] = {}

    def add(self, entry: Entry, witness: Witness) -> None:
        if isinstance(entry.event, Load):
            return
        if isinstance(entry.event, Stopped):
            entry = replace(entry, event=replace(entry.event, load=[]))
        part = witness.window.part(entry.at)
        if part == "before":
            self._remember(entry, self._earlier.setdefault(witness.id, {}))
        elif part == "inside":
            earlier = self._earlier.pop(witness.id, {})
            for own in () if isinstance(entry.event, Ready) else chain.from_iterable(earlier.values()):
                self._keep(own, witness)
            self._keep(entry, witness)

    def _remember(self, entry: Entry, earlier: dict[int | None, list[Entry]]) -> None:
        event = entry.event
        if isinstance(event, Ready):
            earlier.clear()
        if isinstance(event, ConnectionClose):
            earlier.pop(event.conn, None)
        elif isinstance(event, InspectionLost) and event.conn in earlier:
            earlier[event.conn][1:] = [entry]
        elif isinstance(event, Ready | ConnectionOpen | InspectionLost):
            earlier[event.conn] = [entry]
            if len(earlier) > _MOST_EARLIER:
                del earlier[next(conn for conn in earlier if conn is not None)]

    def _keep(self, entry: Entry, witness: Witness) -> None:
        run = str(witness.runs[-1].number)
        self.archive.keep(replace(entry.event, proxy=str(witness.id), time=f"{entry.at} {run}"), entry.at, run)

    def count(self, entry: Entry, witness: Witness) -> None:
        """An event that the account infers, and that the input does not hold."""
        event = replace(entry.event, proxy=str(witness.id))
        self.archive.census.add(self.archive.last, event, facets_of(event), entry.at, str(witness.runs[-1].number))

    def place(self, proxy: str, listener: str | None) -> Viewpoint:
        witness = self._witnesses[int(proxy)]
        vantage, whole = witness.vantages.get(short(listener or "")), witness.label or witness.name
        names = (name.replace(self._folder, "") for name in (vantage.label if vantage else whole, whole))
        return Viewpoint(next(names), next(names), witness.is_capture)

    def key(self, proxy: str, run: str, conn: int) -> str:
        return f"{conn}:{proxy}:{run}"

    def skew(self, proxy: str) -> float:
        return self._witnesses[int(proxy)].skew

    def mark(self, entry: history.Entry) -> Mark:
        event = events.decode(entry[1])
        proxy, (time, run) = event.proxy, event.time.split()
        witness, at = self._witnesses[int(proxy)], float(time)
        event.proxy, event.time = witness.label or witness.name, corrected(witness, at)
        if isinstance(event, Call) and witness.skew and 0 <= event.duration_s <= at:
            event.started = corrected(witness, at - event.duration_s)
        key = None if event.conn is None else self.key(proxy, run, event.conn)
        return mark_of(entry[0], event, at - witness.skew, self.place(proxy, event.listener), key)

    def html(self, account: Account, witnesses: list[Witness]) -> bytes:
        self._witnesses = witnesses
        folders = [os.path.dirname(source.name) for source in account.inputs]
        # A proxy can be known by its file's name. The folder that all files share would only crowd the rows.
        folder = os.path.commonpath(folders) if len({os.path.isabs(one) for one in folders}) == 1 else ""
        self._folder = folder + os.sep if folder.strip(os.sep) else ""
        names = [os.path.basename(source.name) for source in account.inputs]
        title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        incidents, others = telling.incidents(account)
        card = partial(self._card, account, {finding.id: finding for finding in account.findings})
        told = {
            "first": account.first,
            "until": account.last or (account.window and (account.window.until or account.window.since)),
            "window": account.window,
            "failed_calls": account.failed_calls,
            "failed_calls_by": account.failed_calls_by if account.may_count_twice else {},
            "counted_twice": telling.counted_twice(account),
            "inputs": [telling.contents(source) for source in account.inputs],
            "paths": [way.summary for way in account.paths],
            "headline": telling.headline(account),
            "incidents": [
                replace(card(one.finding), heading=one.heading, is_nested=one.is_nested) for one in incidents
            ],
            "others": list(map(card, others)),
            "withdrawn": list(map(card, account.withdrawn)),
            "lines": [
                {"line": line, "remarks": list(telling.remarks(line)), "call": telling.first_call(line)}
                for line in account.timeline
            ],
            "loads": [
                {"title": telling.load_title(account, load), "tables": load.tables, "notes": load.notes}
                for load in account.top
            ],
            "no_load": telling.no_load(account),
            "routine": telling.routine(account),
            "notes": account.notes,
            "ends": {
                self.place(str(one.id), None).proxy: min(one.last, one.window.until) - one.skew for one in witnesses
            },
            "runs": {
                f"{one.id}:{run.number}": f"run {run.number + 1}"
                for one in witnesses
                if len(one.runs) > 1
                for run in one.runs
            },
        }
        shared = {one.label or one.name for one in witnesses if _may_have_several_listeners(one)}
        return report_html(title, self, told, shared)

    def _card(self, account: Account, by_id: dict[str, Finding], finding: Finding) -> Card:
        witness = next(one for one in self._witnesses if (one.label or one.name) == finding.proxy)

        def key_of(conn: int, at: float) -> str:
            index = bisect_right(witness.runs, at + witness.skew + _ROUNDING, key=lambda run: run.start)
            return self.key(str(witness.id), str(witness.runs[max(0, index - 1)].number), conn)

        card = card_of(
            finding, by_id.get(finding.caused_by or ""), self.place(str(witness.id), finding.listener), key_of
        )
        return replace(card, made_by=telling.made_by(account, finding), asides=telling.asides(account, finding))


def _may_have_several_listeners(witness: Witness) -> bool:
    """Only a proxy's start lists them all. A captured server's address is no listener's name."""
    return not witness.is_capture and (len(witness.vantages) > 1 or not any(run.is_whole for run in witness.runs))
