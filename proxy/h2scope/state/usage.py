"""Counts every call: for `top`, for the log's `load` events, and for diagnosis.

A call only adds to a `Tab`, which is found once for a run of like calls. About once a second the tabs are sorted into
the tables.
"""

from typing import Final

from h2scope.events import Load
from h2scope.state.callers import Caller
from h2scope.state.ledger import Counts, Ledger
from h2scope.state.link import Link
from h2scope.state.load import LARGE, PING, Activity, Doing, LongCall, Timing
from h2scope.state.observations import Loaded
from h2scope.state.stream import Stream
from h2scope.wire.codes import UNKNOWN_METHOD
from h2scope.wire.grpc import PREFIX_SIZE

UNINSPECTED: Final = "(not inspected)"
_MOST_TABS: Final = 256
_MOST_TIMINGS: Final = 1024
_MOST_DOINGS: Final = 1024
_DOINGS_SHOWN: Final = 32
_MOST_PAUSES: Final = 32
_ROWS_LOGGED: Final = 50

# By listener, client, method and prefix.
Watching = dict[tuple[str, Caller, str, str], int]


class Tab:
    def __init__(self, link: Link, stream: Stream, prefix: str, timing: Timing) -> None:
        self.counts = Counts()
        self.large = 0
        self.conn = link.id
        self.caller = stream.caller
        self.route = stream.route
        self.prefix = prefix
        self.extent = stream.extent
        self.lasts = stream.long_lived
        self.timing = timing


class Usage:
    def __init__(self, most_rows: int, shows_prefixes: bool) -> None:
        self.shows_prefixes = shows_prefixes
        self.watching: Watching = {}
        self._most_rows = most_rows
        self._tabs: dict[object, Tab] = {}
        self._latest: Tab | None = None
        # Since the last round.
        self._timings: dict[object, Timing] = {}
        self._doings: dict[tuple[str, Activity], Doing] = {}
        self._sums: dict[str, Counts] = {}
        self._pauses: list[tuple[float, float]] = []
        # By listener: since the last `load` event, and before it.
        self._recent: dict[str, Ledger] = {}
        self._earlier: dict[str, Ledger] = {}

    def count(self, link: Link, stream: Stream, failed: bool, now: float) -> None:
        tab = self._tab_of(link, stream, stream.prefix)
        counts = tab.counts
        counts.calls += 1
        counts.errors += 1 if failed else 0
        if stream.is_inferred():
            counts.calls_inferred += 1
            stream.route.inferred += 1
        self._add_bytes(tab, link, stream)
        link.listener.ended_calls += 1
        if stream.is_short():
            size = stream.request.bytes + stream.response.bytes
            counts.seconds += now - stream.opened_at
            tab.large += 1 if size >= (LARGE // 4 if stream.extent else LARGE) else 0
            if not failed:
                tab.timing.bytes += size
                if tab.timing.time(stream.opened_at, now):
                    tab.timing.keep(_long_call(link, stream, size, now))
        elif stream.method == UNKNOWN_METHOD and stream.is_one_exchange():
            counts.seconds += now - stream.opened_at  # it may be meant to wait, so it says nothing of the server

    def catch_up(self, link: Link, streams: list[Stream]) -> None:
        """A stream that lasts is counted as its bytes pass."""
        for stream in streams:
            if stream.request.bytes > stream.request.counted or stream.response.bytes > stream.response.counted:
                self._add_bytes(self._tab_of(link, stream, stream.prefix), link, stream)

    def catch_up_blind(self, link: Link) -> None:
        client, upstream = link.client, link.upstream
        if link.inspection == "full" or not client.speaks:
            return
        counts = Counts()
        counts.request_bytes, counts.response_bytes = client.bytes - client.counted, upstream.bytes - upstream.counted
        client.counted, upstream.counted = client.bytes, upstream.bytes
        if counts.weight():
            counts.address = client.address
            self._add(self._recent, link.listener.name, link.caller, UNINSPECTED, UNINSPECTED, counts)

    def note_part(self, link: Link, stream: Stream, prefix: str) -> None:
        """The latest message of a response is about this prefix, which need not be that of its call."""
        if prefix != stream.prefix:
            size = PREFIX_SIZE + stream.response.message_size
            self._tab_of(link, stream, prefix).counts.response_bytes += size
            stream.response.counted += size

    def open_watch(self, link: Link, stream: Stream, prefix: str) -> None:
        tab = self._tab_of(link, stream, prefix)
        tab.counts.watches_opened += 1
        tab.counts.address, tab.conn = link.client.address, link.id
        self._change_watches(link, stream, prefix, 1)

    def close_watch(self, link: Link, stream: Stream, prefix: str) -> None:
        self._change_watches(link, stream, prefix, -1)

    def close_watches(self, link: Link, stream: Stream) -> None:
        for prefix, count in list((stream.watches or {}).items()):
            self._change_watches(link, stream, prefix, -count)
        stream.watches = None

    def time_ping(self, link: Link, sent_at: float, now: float) -> None:
        timing = self._timing_of(link, "PING", PING)
        if timing.time(sent_at, now):
            timing.keep(LongCall(sent_at, now, link.id, None, link.rule, link.caller))

    def note_pause(self, since: float, until: float) -> None:
        """The proxy itself kept traffic waiting."""
        self._pauses = [*self._pauses[-_MOST_PAUSES:], (since, until)]

    def take_round(self, now: float) -> Loaded | None:
        self._sort_tabs()
        if not self._timings:
            return None
        heaviest = sorted(self._doings.items(), key=lambda item: -item[1].counts.weight())[:_DOINGS_SHOWN]
        seen = Loaded(list(self._timings.values()), dict(heaviest), self._sums, self._pauses, at=now)
        self._timings, self._doings, self._sums = {}, {}, {}
        return seen

    def take_loads(self, since: str, watching: Watching) -> list[Load]:
        """One for each listener that has had any load since this was last called. They are not yet stamped."""
        self._sort_tabs()
        loads = []
        for name, recent in self._recent.items():
            self._ledger(self._earlier, name).absorb(recent)
        for name, recent in self._with_watches(self._recent, watching).items():
            clients, methods = recent.clients.as_record(_ROWS_LOGGED), recent.methods.as_record(_ROWS_LOGGED)
            prefixes = recent.prefixes.as_record(_ROWS_LOGGED) if self.shows_prefixes else None
            loads.append(Load(listener=name, since=since, clients=clients, methods=methods, prefixes=prefixes))
        self._recent = {}
        return loads

    def ledgers(self, listener: str | None) -> list[Ledger]:
        """Together they hold all that was counted since the start, on this listener or on all."""
        self._sort_tabs()
        books = (self._earlier, self._recent, self._with_watches({}, self.watching))
        return [ledger for book in books for name, ledger in book.items() if listener in (None, name)]

    def _tab_of(self, link: Link, stream: Stream, prefix: str) -> Tab:
        tab = self._latest
        if (
            tab is not None
            and tab.caller is stream.caller
            and tab.route is stream.route
            and tab.lasts == stream.long_lived
            and tab.timing.node == link.node
            and tab.prefix == prefix
            and tab.extent == stream.extent
            and tab.timing.work == stream.work
        ):
            return tab
        key = (stream.caller, stream.route, stream.long_lived, link.node, prefix, stream.extent, stream.work)
        tab = self._tabs.get(key)
        if tab is None:
            if len(self._tabs) >= _MOST_TABS:
                self._sort_tabs()
            tab = self._tabs[key] = Tab(link, stream, prefix, self._timing_of(link, stream.route.name, stream.work))
        tab.caller = stream.caller
        self._latest = tab
        return tab

    def _timing_of(self, link: Link, method: str, work: str) -> Timing:
        key = (link.listener.name, link.node, method, work)
        timing = self._timings.get(key)
        if timing is None:
            timing = Timing(link.listener.name, link.node, method, work)
            if len(self._timings) < _MOST_TIMINGS:
                self._timings[key] = timing
        return timing

    def _add_bytes(self, tab: Tab, link: Link, stream: Stream) -> None:
        request, response, counts = stream.request, stream.response, tab.counts
        counts.address, tab.conn = link.client.address, link.id
        counts.request_bytes += request.bytes - request.counted
        request.counted = request.bytes
        if response.bytes > response.counted:
            counts.response_bytes += response.bytes - response.counted
            response.counted = response.bytes

    def _change_watches(self, link: Link, stream: Stream, prefix: str, change: int) -> None:
        own = stream.watches = stream.watches or {}
        key = (link.listener.name, stream.caller, stream.route.name, prefix)
        own[prefix] = own.get(prefix, 0) + change
        self.watching[key] = self.watching.get(key, 0) + change
        if own[prefix] <= 0:
            del own[prefix]
        if self.watching[key] <= 0:
            del self.watching[key]

    def _sort_tabs(self) -> None:
        for tab in self._tabs.values():
            listener, route, counts = tab.timing.listener, tab.route, tab.counts
            self._add(self._recent, listener, tab.caller, route.name, tab.prefix, counts)
            self._sums.setdefault(listener, Counts()).add(counts)
            what = Activity(tab.caller, route.name, tab.extent, tab.timing.work, route.system, route.creates, tab.lasts)
            key = (listener, what)
            doing = self._doings.get(key)
            if doing is None and (len(self._doings) < _MOST_DOINGS or tab.large):
                doing = self._doings[key] = Doing()
            if doing is not None:
                doing.counts.add(counts)
                doing.large, doing.conn = doing.large + tab.large, tab.conn
                doing.add_prefix(tab.prefix, counts.weight())
        self._tabs = {}
        self._latest = None

    def _with_watches(self, book: dict[str, Ledger], watching: Watching) -> dict[str, Ledger]:
        counts = Counts()
        for (listener, caller, method, prefix), count in watching.items():
            counts.watches = count
            self._add(book, listener, caller, method, prefix, counts)
        return book

    def _add(
        self, book: dict[str, Ledger], listener: str, caller: Caller, method: str, prefix: str, counts: Counts
    ) -> None:
        self._ledger(book, listener).add(caller, method, prefix if self.shows_prefixes else None, counts)

    def _ledger(self, book: dict[str, Ledger], listener: str) -> Ledger:
        ledger = book.get(listener)
        if ledger is None:
            ledger = book[listener] = Ledger(self._most_rows)
        return ledger


def _long_call(link: Link, stream: Stream, size: int, now: float) -> LongCall:
    receiving = now - stream.answered_at if stream.response.started else 0.0
    starved = min(receiving, stream.starved + link.starved - stream.link_starved)
    return LongCall(
        stream.opened_at, now, link.id, stream.id, stream.rule or link.rule, stream.caller, stream.prefix, size,
        stream.request.last_at - stream.opened_at, receiving, starved,
        link.listener.ended_calls - 1 - stream.ended_before,
    )  # fmt: skip
