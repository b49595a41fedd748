"""Follows each lapsed watch until its client creates it again, or is seen to go on without it."""

from collections.abc import Iterator

from h2scope.diagnosis.cause import Kind, Outcome, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.callers import Caller
from h2scope.state.observations import AboutLink, Closed, Concluded, LostSight, StillOpen, Succeeded, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import format_duration
from h2scope.systems.etcd.findings import history, watch_gaps
from h2scope.systems.etcd.findings.lapses import Attendance, Lapse, Watcher
from h2scope.systems.etcd.observations import KeysRead, KeyTold, SeenWatch, WatchAsked, WatchCreated, WatchesLapsed
from h2scope.systems.etcd.trail import FOLLOWED_SECONDS

# A client that has gone on for this long without its watch has abandoned it. The slowest library tried takes 6 s.
ABANDONED_AFTER = 10.0
# When it leaves sooner, or the run ends: from here on it is likely, and from here on possible.
_LIKELY_AFTER = 7.0
_POSSIBLE_AFTER = 3.0
# After a resume, a client has this long to read the keys; and the lapse's own client to show that it was another's.
_READS_WITHIN = 1.5
_RETURNS_WITHIN = 8.0
# A watch that etcd cancels this soon was refused, and one made this soon before another's end took its place.
_AT_ONCE = 1.0
_MOST_LAPSES = 2000
_MOST_OF_A_CLIENT = 256
_MOST_ALIKE = 50
_MOST_LINKS = 50
_WEIGHED_A_ROUND = 20

# fmt: off
WATCH_ABANDONED = Kind("watch-abandoned", "warning",
    "A watch ended through no wish of its client's, and the client went on for 10 s without trying to create it "
    "again. When the client leaves or the run ends, 3 s make it `possible`. It is withdrawn if the watch comes back. "
    "See [clients.md](clients.md).",
    "The client hears of no more changes to these keys. A correct client treats every end of a watch as a failure, "
    "even one with status OK: it creates the watch again at the revision of its last event plus one, or it stops with "
    "an error.", is_clients=True, needs="every method")
# fmt: on
_GAVE_UP = rival(WATCH_ABANDONED, "the client never watches again", "change a watched key, and see if it reacts")
_BACKS_OFF = rival("watch-backing-off", "the client was still waiting to try again", "let it run for 10 s more")
_MOVED = rival(
    "watch-moved", "the client now watches at another member", "see whether it has other endpoints than h2scope"
)
_LEFT = rival(
    "watch-client-left",
    "the client has exited, and another with the same address and user agent goes on",
    "see whether its process still runs",
)


class Watchers(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._watchers: dict[Caller, Watcher] = {}
        self._count = 0
        # By connection, stream and watch id: how far the watches that it continues had got.
        self._inherited: Recent[int] = Recent(_MOST_LAPSES)
        # By client, cluster and digest: when the latest watch was created.
        self._newest: Recent[float] = Recent(_MOST_LAPSES)

    @sees(WatchesLapsed)
    def lapsed(self, seen: WatchesLapsed) -> None:
        if (watcher := self._watchers.get(seen.caller)) is not None:
            watcher.tried_at = seen.at if seen.was_a_try else watcher.tried_at
            for lapse in watcher.waiting.pop(seen.place[:3], ()):
                lapse.asked_at, lapse.is_waiting = seen.at, False
        for watch in seen.watches:
            self._keep(seen, watch)

    def _keep(self, seen: WatchesLapsed, watch: SeenWatch) -> None:
        watcher, key = self._watchers.get(seen.caller) or Watcher(), (seen.cluster, watch.keys.digest)
        alike = watcher.lapses.get(key, [])
        if self._count >= _MOST_LAPSES or len(watcher.lapses) >= _MOST_OF_A_CLIENT or len(alike) >= _MOST_ALIKE:
            # Its return would be taken for that of one of these.
            for lapse in alike:
                lapse.is_excused = lapse.was_read = True
            return
        conn = seen.place.conn or 0
        inherited = self._inherited.get((conn, seen.place.stream, watch.id))
        newest = self._newest.get((seen.caller, *key))
        is_replaced = newest is not None and seen.at - newest < _AT_ONCE < newest - watch.created_at
        was_refused = seen.is_cancelled and seen.at - watch.created_at < _AT_ONCE and not watch.responses
        is_excused = is_replaced or (was_refused and inherited is None)
        lapse = Lapse(seen, watch, max(watch.through, inherited or 0), watcher, is_excused, seen.may_have_read, seen.at)
        watcher.links.setdefault(conn, Attendance(watch.created_at, seen.at))
        watcher.lapses[key] = [*alike, lapse]
        self._watchers[seen.caller] = watcher
        self._count += 1

    @sees(WatchAsked)
    def asked(self, seen: WatchAsked) -> None:
        for lapse in self._alike(seen.caller, seen.cluster, seen.digest):
            if seen.is_pending and not lapse.is_waiting:
                lapse.watcher.waiting.setdefault(seen.place[:3], set()).add(lapse)
            lapse.asked_at, lapse.is_waiting = seen.at, seen.is_pending

    @sees(WatchCreated)
    def created(self, seen: WatchCreated) -> Iterator[Resolved]:
        self._newest.set((seen.caller, seen.cluster, seen.watch.keys.digest), seen.at)
        alike = self._alike(seen.caller, seen.cluster, seen.watch.keys.digest)
        for lapse in alike:
            lapse.is_waiting = False
        fitting = [lapse for lapse in alike if lapse.resume is None or watch_gaps.is_lossless(lapse, seen)]
        if not fitting:
            return
        lapse = max(fitting, key=lambda lapse: _fit(lapse, seen))
        self._inherited.set((seen.place.conn, seen.place.stream, seen.watch.id), lapse.through)
        is_own = watch_gaps.is_surely_same(lapse, seen) or lapse.could_be_own(seen.link_opened_at)
        is_judged = is_own and seen.followed_since <= lapse.seen.at and not lapse.was_read
        if is_judged and not watch_gaps.is_lossless(lapse, seen):
            lapse.resume = seen
        else:
            self._forget(lapse)
        if lapse.is_told and is_own and not any(one.is_told and one is not lapse for one in lapse.watcher.all()):
            reason = f"the client created the watch again after {format_duration(seen.at - lapse.seen.at)}"
            yield Resolved(WATCH_ABANDONED, lapse.seen.place.listener, str(seen.caller), reason)
        lapse.is_told = False

    @sees(KeyTold)
    def told(self, seen: KeyTold) -> None:
        for lapse in self._alike(seen.caller, seen.cluster, seen.digest):
            is_its = lapse.resume and (lapse.resume.place[:3], lapse.resume.watch.id) == (seen.place[:3], seen.watch_id)
            if is_its and lapse.next_told is None and lapse.watch.last_version and seen.key == lapse.watch.last_key:
                lapse.next_told = seen

    @sees(KeysRead)
    def read(self, seen: KeysRead) -> None:
        for lapse in self._watchers[seen.caller].all() if seen.caller in self._watchers else ():
            lapse.was_read = lapse.was_read or (lapse.seen.cluster == seen.cluster and lapse.is_covered_by(seen))

    @sees(StillOpen, Succeeded, Closed, LostSight)
    def present(self, seen: AboutLink) -> None:
        link = seen.link
        if (watcher := self._watchers.get(link.caller)) is None or not link.served:
            return
        if isinstance(seen, LostSight) or link.inspection != "full":
            # Its calls pass unread, so it may be doing all that it should.
            for lapse in watcher.all():
                self._forget(lapse)
        elif link.id in watcher.links or len(watcher.links) < _MOST_LINKS:
            attendance = watcher.links.setdefault(link.id, Attendance(link.opened_at, seen.at))
            attendance.note(link, seen.at)
            attendance.worked_at = seen.at if isinstance(seen, Succeeded) else attendance.worked_at

    @sees(Tick, Concluded)
    def judge(self, moment: Tick | Concluded) -> Iterator[Outcome]:
        is_last, weighed = isinstance(moment, Concluded), 0
        for watcher in list(self._watchers.values()):
            seen_at = max(link.seen_at for link in watcher.links.values())
            has_left = is_last or moment.at - seen_at > _RETURNS_WITHIN
            is_news, watcher.judged = (seen_at, has_left) != watcher.judged, (seen_at, has_left)
            for lapse in watcher.all():
                if lapse.resume is None:
                    yield from self._if_abandoned(lapse, has_left) if is_news else ()
                    if moment.at - lapse.seen.at > FOLLOWED_SECONDS:
                        self._forget(lapse)
                elif is_last or weighed < _WEIGHED_A_ROUND:
                    weighed += moment.at - lapse.resume.at > _READS_WITHIN
                    yield from self._if_gap(lapse, lapse.resume, moment.at, is_last)
            watcher.tidy(_MOST_LINKS)

    def _if_gap(self, lapse: Lapse, resume: WatchCreated, now: float, is_last: bool) -> Iterator[Verdict]:
        """What is only possible waits for the new watch's first events, and for a better claim on the lapse."""
        if not is_last and now - resume.at <= _READS_WITHIN:
            return
        verdict = None if lapse.was_read else watch_gaps.weigh(lapse, resume, self.desk.detector(history.Revisions))
        if is_last or now - resume.at > _RETURNS_WITHIN or (verdict is not None and not verdict.candidates):
            self._forget(lapse)
            yield from [verdict] if verdict else []

    def _if_abandoned(self, lapse: Lapse, has_left: bool) -> Iterator[Verdict]:
        if lapse.is_told or lapse.is_excused or lapse.is_waiting:
            return
        seen, own = lapse.seen, lapse.own_link
        later = (link for link in lapse.watcher.links.values() if link is not own and link.opened_at >= seen.at)
        successor = min(later, key=lambda link: link.opened_at, default=None)
        is_gone = own.is_closed or own.was_left
        links = [own, successor] if successor and is_gone and lapse.could_be_own(successor.opened_at) else [own]
        lived, link = max(
            ((link.seen_at - max(link.opened_at, lapse.tried_at), link) for link in links), key=lambda both: both[0]
        )
        # A client that has been trying for a while has most likely lengthened its pauses.
        if lived < max(_POSSIBLE_AFTER if has_left else ABANDONED_AFTER, 2 * (lapse.tried_at - seen.at)):
            return
        lapse.is_told = True
        rivals = [_BACKS_OFF] * (lived < _LIKELY_AFTER) + [_MOVED] * (not lapse.is_all_in_sight)
        rivals += [_LEFT] * (link is not own and lapse.has_company)
        kept = "kept its connection open" if link is own else "held a new connection open"
        worked = ", and other calls succeeded on it" * (link.worked_at > lapse.tried_at)
        since = "its last try" if lapse.tried_at > seen.at else "that"
        evidence = [
            f"{lapse.name} had reached revision {lapse.through} when {seen.fate}",
            f"the client {kept} for {format_duration(lived)} after {since}{worked}",
            *self._missed(lapse),
            f"the client is {seen.caller}",
        ]
        yield WATCH_ABANDONED.seen(
            f"a client's watch ended, and it went on for {format_duration(lived)} without watching again"
            + " here" * (_MOVED in rivals),
            evidence, candidates=[_GAVE_UP, *rivals] * bool(rivals), key=str(seen.caller),
            severity="info" if seen.unseen_members and _MOVED in rivals else None,
            **seen.place._replace(stream=None)._asdict(),
        )  # fmt: skip

    def _missed(self, lapse: Lapse) -> list[str]:
        revisions, watch = self.desk.detector(history.Revisions), lapse.watch
        changes = revisions.between(lapse.seen.cluster, range(lapse.through + 1, lapse.through + 200))
        written = [change.revision for change in changes if watch.is_marked and watch.keys.digest in change.marks]
        first = min([*watch.withheld, *written], default=0)
        return [f"never delivered: the watched keys changed at revision {first}"] * bool(first)

    def _alike(self, caller: Caller, cluster: int, digest: int) -> list[Lapse]:
        """A new listener has yet to name its cluster when a watch is asked for."""
        lapses = self._watchers[caller].lapses if caller in self._watchers else {}
        if cluster:
            return list(lapses.get((cluster, digest), ()))
        return [lapse for (_, own), alike in lapses.items() if own == digest for lapse in alike]

    def _forget(self, lapse: Lapse) -> None:
        watcher, key = lapse.watcher, (lapse.seen.cluster, lapse.watch.keys.digest)
        watcher.lapses[key].remove(lapse)
        self._count -= 1
        if not watcher.lapses[key]:
            del watcher.lapses[key]
        if not watcher.lapses:
            del self._watchers[lapse.seen.caller]


def _fit(lapse: Lapse, watch: WatchCreated) -> tuple[bool, bool, bool, int]:
    """Of several lapses on the same keys, a new watch continues the one that makes its client look best."""
    is_same, distance = watch_gaps.is_surely_same(lapse, watch), abs(watch.watch.through - lapse.through)
    return watch_gaps.is_lossless(lapse, watch), is_same, lapse.resume is None, -distance
