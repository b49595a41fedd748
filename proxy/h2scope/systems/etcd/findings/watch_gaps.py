"""Weighs a watch that was resumed from a later revision than its client had reached."""

from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.events import Candidate
from h2scope.state.units import counted, format_duration
from h2scope.systems.etcd.findings import history
from h2scope.systems.etcd.findings.lapses import REDIALS_WITHIN, Lapse
from h2scope.systems.etcd.observations import WatchCreated

_MOST_LISTED = 8
# etcd sends a new watch its backlog within a tenth of a second.
_CATCHES_UP_WITHIN = 1.0

# fmt: off
WATCH_GAP = Kind("watch-gap", "error",
    "After its watch ended, a client watched the same keys again from a later revision than it had reached, and did "
    "not read them again. It is only `possible` if no event is known to have fallen in between, or if the second "
    "watch may be another client's. See [clients.md](clients.md).",
    "The client's view of these keys stays wrong until it reads them again, and it gets no error. A correct client "
    "resumes at the revision of the last event that it received, plus one. The revision in the answer to a create "
    "request says nothing of what was delivered. If that revision is compacted, it reads the keys, and watches from "
    "the revision of that read, plus one.", is_clients=True, needs="every method")
FROM_NOW = Cause("watch-resumed-from-now", WATCH_GAP,
    "The client's view of these keys stays wrong until it reads them again, and it gets no error. A correct client "
    "sets start_revision to the revision of the last event that it received, plus one. If its library cannot, it "
    "reads the keys again each time that it has created the watch.")
# fmt: on
_MISSED = rival(WATCH_GAP, "the client missed events", "compare what it holds with `etcdctl get`")
_NO_EVENT = rival(
    "watch-gap-empty", "only other keys changed in between", "`etcdctl watch --rev` from the first of them shows it"
)
_ANOTHER = rival(
    "watch-of-another-client",
    "the second watch is another program's, or a new run's, with the same address and user agent",
    "see which process holds each connection",
)
_ELSEWHERE = rival(
    "watch-moved", "the client watched at another member meanwhile", "see whether it has other endpoints than h2scope"
)


def is_lossless(lapse: Lapse, resume: WatchCreated) -> bool:
    return resume.watch.through <= lapse.through


def jumped_to_header(lapse: Lapse, resume: WatchCreated) -> bool:
    """It resumed just after the revision that only its own lapsed watch was told."""
    return resume.watch.start_revision == lapse.watch.created_revision + 1


def is_surely_same(lapse: Lapse, resume: WatchCreated) -> bool:
    return resume.place.conn == lapse.seen.place.conn or jumped_to_header(lapse, resume)


def weigh(lapse: Lapse, resume: WatchCreated, revisions: history.Revisions) -> Verdict | None:
    seen, watch, start = lapse.seen, lapse.watch, resume.watch.start_revision
    span = range(lapse.through + 1, resume.watch.through + 1)
    changes = list(revisions.between(seen.cluster, span))
    written = {change.revision for change in changes if watch.is_marked and watch.keys.digest in change.marks}
    missed = sorted(written | {revision for revision in watch.withheld if revision in span})
    skipped = _versions_skipped(lapse)
    if missed or skipped:
        proof, unknown = _proof(lapse, missed, skipped), 0
    else:
        first = max(span.start, _quiet_through(lapse) + 1)
        others = sum(watch.is_marked and change.is_exact and change.revision >= first for change in changes)
        unknown = span.stop - first - others
        if unknown <= 0 or (skipped == 0 and watch.keys.form == "key"):
            return None
        proof = [f"h2scope did not see which keys changed in {counted(unknown, 'revision')} of those"]
    rivals = [_NO_EVENT] * bool(unknown) + _doubts(lapse, resume)
    how = f"at revision {start}" if start else f"from now, which was revision {resume.watch.created_revision}"
    loss = "may have missed events" if rivals else "never got the events"
    evidence = [
        f"{lapse.name} had reached revision {lapse.through} when {seen.fate}",
        f"the same keys were watched again {format_duration(resume.at - seen.at)} later, {how}, with no Range of them",
        *["that is just after the revision in the answer that created the first"] * jumped_to_header(lapse, resume),
        *proof,
        f"the client is {seen.caller}",
    ]
    is_minor = _ELSEWHERE in rivals or (bool(unknown) and not _expects_an_event(lapse, unknown))
    return (WATCH_GAP if start else FROM_NOW).seen(
        f"a client resumed a watch {'too late' if start else 'from now'}, and {loss} "
        f"in {history.revisions_in(span.start, span.stop - 1)}",
        evidence, "possible" if rivals else "certain" if is_surely_same(lapse, resume) else "likely",
        candidates=[_MISSED, *rivals] * bool(rivals), key=str(seen.caller),
        severity=None if not rivals else "info" if is_minor else "warning",
        **resume.place._replace(rule=seen.place.rule)._asdict(),
    )  # fmt: skip


def _proof(lapse: Lapse, missed: list[int], skipped: int | None) -> list[str]:
    lines = []
    if missed:
        more = f" and {len(missed) - _MOST_LISTED} more" * (len(missed) > _MOST_LISTED)
        listed = ", ".join(map(str, missed[:_MOST_LISTED]))
        lines.append(f"never delivered: the watched keys changed at revision{'s' * (len(missed) > 1)} {listed}{more}")
    if skipped:
        last = lapse.watch.last_version
        lines.append(f"never delivered: for one key, the client got version {last} and then {last + skipped + 1}")
    return lines


def _versions_skipped(lapse: Lapse) -> int | None:
    """None if the key that the client last heard of has not changed since."""
    told = lapse.next_told
    if told is None or told.version <= lapse.watch.last_version or not lapse.watch.is_marked:
        return None
    return told.version - lapse.watch.last_version - 1


def _quiet_through(lapse: Lapse) -> int:
    """A watch that had caught up and heard nothing had most likely nothing to hear, while it lasted."""
    seen = lapse.seen
    has_caught_up = not lapse.watch.start_revision or seen.at - lapse.watch.created_at > _CATCHES_UP_WITHIN
    return max(seen.revision, lapse.watch.created_revision) if has_caught_up and not seen.is_cancelled else 0


def _expects_an_event(lapse: Lapse, revisions: int) -> bool:
    """By the share of the cluster's revisions that had been events of this watch."""
    watch = lapse.watch
    began = watch.start_revision - 1 if watch.start_revision else watch.created_revision
    lived = max(lapse.seen.revision, watch.through) - began
    return watch.responses * revisions >= max(1, lived) / 2


def _doubts(lapse: Lapse, resume: WatchCreated) -> list[Candidate]:
    seen, own = lapse.seen, lapse.own_link
    doubts = []
    if not is_surely_same(lapse, resume):
        is_moved = resume.place.listener != seen.place.listener
        is_redial = own.is_closed and not own.was_left and resume.link_opened_at >= seen.at
        doubts += [_ANOTHER] * (lapse.has_company or not (is_redial or is_moved))
    is_slow = resume.at - seen.at > REDIALS_WITHIN
    if resume.watch.start_revision and is_slow and not (lapse.is_all_in_sight or jumped_to_header(lapse, resume)):
        doubts.append(_ELSEWHERE)
    return doubts
