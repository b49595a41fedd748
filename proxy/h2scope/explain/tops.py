"""The tables of `h2scope top`, as far as the inputs hold them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import msgspec

from h2scope import events
from h2scope.explain.digest import Digest
from h2scope.explain.loads import FEWEST_ROWS, MOST_ROWS, Book, Span, Sum
from h2scope.explain.paths import Layout
from h2scope.explain.posts import Post, posts_of, side_by_side
from h2scope.explain.recount import Recounted, Uncovered
from h2scope.explain.wording import counted
from h2scope.outputs.top import GROUPINGS, NO_PREFIXES, By, Top, top_of
from h2scope.state.ledger import Ledger, ledger_of
from h2scope.state.units import LATEST_TIME

ROWS_TOLD = 50
MOST_TABLES = 50
# A call's end is worked out from its start and its duration, and each is rounded.
_ROUNDING = 7e-7
_UNTOLD_TAIL = 1.0

_FROM_CLOSES = (
    "Some of this comes from a log with no `load` event and without --log-calls. A client's calls and bytes are then "
    "those of the connections that opened and closed in this time, with their framing. Methods and times cover only "
    "the calls that did not end well."
)
_NO_WATCHES = "Open watches are not counted, since no `load` event was written in this time."
_CUT_STREAMS = "The bytes of streams that began before this time are left out."


class LoadSeen(msgspec.Struct, kw_only=True):
    """The load on some listeners that share no call. Each of `tables` is what `h2scope top --json` would print."""

    seen_by: list[str]
    tables: dict[By, Top]
    # They could not be cut to the window, and cover more.
    beyond_window: bool
    notes: list[str]


@dataclass
class _Portion:
    """What one post adds."""

    ledgers: list[Ledger] = field(default_factory=list)
    # By the account's clock, once it is complete.
    spans: list[Span] = field(default_factory=list)
    has_prefixes: bool = False
    beyond_window: bool = False
    notes: list[str] = field(default_factory=list)

    def take(self, own: Sum) -> None:
        self.ledgers.append(own.ledger)
        self.spans += own.spans.values()


def tops_of(digest: Digest, layout: Layout) -> list[LoadSeen]:
    posts = posts_of(digest.witnesses.vantages, layout)
    gaps = [list(_gaps(digest, post, number)) for number, post in enumerate(posts)]
    rows = max(FEWEST_ROWS, min(MOST_ROWS, 8 * MOST_ROWS // max(1, len(posts))))
    may_repeat = any(len(post.copies) > 1 or post.vantage.may_repeat for post in posts)
    recounted = digest.recount.in_gaps(list(chain.from_iterable(gaps)), rows, may_repeat)
    portions = {post: _portion(digest, post, gaps[at], recounted.get(at)) for at, post in enumerate(posts)}
    told: list[LoadSeen] = []
    notes = []
    for group in side_by_side([post for post in posts if portions[post].spans]):
        ahead = {own for post in group for own in post.ahead}
        if all(post.ahead for post in group) and _adds_nothing(*([portions[one] for one in s] for s in (group, ahead))):
            notes.append(f"The load at {_names(group)} is left out: it lies behind {_names(ahead)}, and is no greater.")
        else:
            told.append(_load_seen(group, [portions[post] for post in group]))
    if len(told) > 1:
        notes.append("Loads that may hold the same calls are not added up, so each has its own tables.")
    if len(told) > MOST_TABLES:
        notes.append(f"{counted(len(told) - MOST_TABLES, 'more load')} had no room; give fewer logs at once.")
    for first in told[:1]:
        first.notes += notes[-ROWS_TOLD:]
    return told[:MOST_TABLES]


def _adds_nothing(behind: list[_Portion], ahead: list[_Portion]) -> bool:
    """Other clients may reach a proxy without passing the one in front."""
    own, others = (
        top_of([ledger.clients for one in some for ledger in one.ledgers], "client", "", "", 0).total
        for some in (behind, ahead)
    )
    shows_more = any(one.has_prefixes for one in behind) and not all(one.has_prefixes for one in ahead)
    return (
        own.calls <= others.calls and own.bytes <= others.bytes and any(one.spans for one in ahead) and not shows_more
    )


def _names(posts: Iterable[Post]) -> str:
    names = sorted(post.vantage.label for post in posts)
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def _books(digest: Digest, post: Post) -> list[Book]:
    return [book for vantage in post.copies if (book := digest.loads.books.get(vantage))]


def _gaps(digest: Digest, post: Post, number: int) -> Iterator[Uncovered]:
    """Where a run logs no successes, its `load` events say more than its calls could, and are used alone."""
    covered = sorted(span for book in _books(digest, post) for span in book.inside.spans.values())
    runs = [(vantage, run, end) for vantage in post.copies for run, end in vantage.witness.runs_with_ends()]
    loaded = [(run.start, end) for vantage, run, end in runs if run.number in digest.loads.runs[vantage]]
    for vantage, run, end in runs:
        if not run.logs_calls and any(start < end and run.start < stop for start, stop in loaded):
            continue
        window = vantage.witness.window
        since = max(run.start if run.is_whole else 0.0, window.since) - _ROUNDING
        until = min(end, window.until) + _ROUNDING
        for first, last in covered:
            if since < (stop := min(first - _ROUNDING, until)):
                yield Uncovered(number, vantage.id, since, stop, run.logs_calls)
            # What ends at the very moment of a `load` event is in the next one, unless that is the last.
            since = max(since, last + (_ROUNDING if last >= end - _ROUNDING else -_ROUNDING))
        if since < until:
            yield Uncovered(number, vantage.id, since, until, run.logs_calls)


def _portion(digest: Digest, post: Post, gaps: list[Uncovered], recounted: Recounted | None) -> _Portion:
    books, skew = _books(digest, post), post.vantage.witness.skew
    portion = _Portion(has_prefixes=any(book.shows_prefixes for book in books))
    for book in books:
        portion.take(book.inside)
    if recounted and (recounted.from_calls or recounted.from_closes):
        first = min(recounted.earliest, *(one.witness.first for one in post.copies))
        portion.ledgers.append(recounted.ledger)
        portion.spans += [(max(gap.since + _ROUNDING, first), gap.until - _ROUNDING) for gap in gaps]
        portion.has_prefixes |= recounted.has_prefixes
        portion.notes += [_FROM_CLOSES] * recounted.from_closes + [_CUT_STREAMS] * recounted.has_cut_streams
    if not any(gap.is_whole for gap in gaps):
        _mind_the_edges(portion, post, [book.on_the_edge for book in books if book.on_the_edge.spans])
    latest = max(books, key=lambda book: book.watched_at, default=None)
    if latest and latest.watching:
        portion.ledgers.append(ledger_of(latest.watching))
    else:
        portion.notes.append(_NO_WATCHES)
    portion.spans = [(since - skew, until - skew) for since, until in portion.spans]
    return portion


def _mind_the_edges(portion: _Portion, post: Post, edges: list[Sum]) -> None:
    """For a log without its calls, whose intervals cannot be cut to fit."""
    witness = max((one.witness for one in post.copies), key=lambda witness: witness.last)
    writes = "a proxy writes its load only once a minute"
    if edges and not portion.spans:
        for edge in edges:
            portion.take(edge)
        portion.beyond_window = True
        portion.notes.append(
            f"These counts reach outside the window: {writes}, and no whole interval lies inside. With --log-calls "
            "they would be the window's alone."
        )
    elif edges:
        portion.notes.append(f"This leaves out the edges of the window, since {writes}.")
    elif portion.spans and witness.runs[-1].stopped_at is None:
        end = max(last for _, last in portion.spans)
        if end < min(witness.last, witness.window.until) - _UNTOLD_TAIL:
            portion.notes.append(f"This leaves out the end of the log, since {writes}.")


def _load_seen(posts: list[Post], portions: list[_Portion]) -> LoadSeen:
    times = [at for portion in portions for span in portion.spans for at in span]
    since, until = _told(min(times)), _told(max(times))
    notes = list(dict.fromkeys(note for portion in portions for note in portion.notes))[:ROWS_TOLD]
    tables: dict[By, Top] = {}
    for by in GROUPINGS:
        own = [portion for portion in portions if by != "prefix" or portion.has_prefixes]
        tables[by] = top_of([one.table(by) for portion in own for one in portion.ledgers], by, since, until, ROWS_TOLD)
        if len(own) < len(portions):
            tables[by].notes.append(NO_PREFIXES)
    beyond = any(portion.beyond_window for portion in portions)
    return LoadSeen(seen_by=[post.vantage.label for post in posts], tables=tables, beyond_window=beyond, notes=notes)


def _told(at: float) -> str:
    return events.timestamp(min(max(at, 0.0), LATEST_TIME))
