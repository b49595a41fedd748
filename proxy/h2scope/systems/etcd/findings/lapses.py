"""A watch that ended through no wish of its client's, and what is known of that client since."""

from __future__ import annotations

from dataclasses import dataclass, field

from h2scope.state.observations import SeenLink
from h2scope.systems.etcd.observations import KeysRead, KeyTold, SeenWatch, WatchCreated, WatchesLapsed, watched

# A client that closed its connection, and opens the next one later than this, is taken for a new run of the program.
REDIALS_WITHIN = 2.0


@dataclass
class Attendance:
    """One of a client's connections."""

    opened_at: float
    seen_at: float
    # When a call last succeeded on it.
    worked_at: float = 0.0
    is_closed: bool = False
    # The client closed it, or said that it would.
    was_left: bool = False

    def note(self, link: SeenLink, now: float) -> None:
        self.is_closed = link.closed_by is not None
        self.seen_at = link.closed_at if self.is_closed else now
        self.was_left = link.closed_by == "client" or link.client.goaway is not None


@dataclass
class Watcher:
    """All the programs that have one subject, host and user agent, while any watch of theirs has lapsed."""

    # By cluster and digest.
    lapses: dict[tuple[int, int], list[Lapse]] = field(default_factory=dict)
    links: dict[int, Attendance] = field(default_factory=dict)
    # By Watch call: the lapses whose keys were asked for on it.
    waiting: dict[object, set[Lapse]] = field(default_factory=dict)
    # When a Watch call last failed before it had a watch, which was a try for any of them.
    tried_at: float = 0.0
    # What was known of it in the latest round: when it was last seen, and whether it had left.
    judged: tuple[float, bool] = (0.0, False)

    def all(self) -> list[Lapse]:
        return [lapse for alike in self.lapses.values() for lapse in alike]

    def tidy(self, most_links: int) -> None:
        lapses = set(self.all())
        waiting = {lapse for lapse in lapses if lapse.is_waiting}
        self.waiting = {call: still for call, some in self.waiting.items() if (still := some & waiting)}
        if len(self.links) >= most_links:
            # Among so many, a new connection says nothing of any one client.
            for lapse in lapses:
                lapse.is_excused = lapse.is_excused or lapse.own_link.is_closed
            self.links = {lapse.seen.place.conn or 0: lapse.own_link for lapse in lapses}


@dataclass(eq=False)
class Lapse:
    seen: WatchesLapsed
    watch: SeenWatch
    # The client has had every event up to here, from this watch or from those that it continued.
    through: int
    watcher: Watcher
    # Nothing says that the client still wants these keys from this watch.
    is_excused: bool
    was_read: bool
    # When the client last asked for these keys, and whether it still waits for the answer.
    asked_at: float
    is_waiting: bool = False
    # A watch that seems to continue this one, from too late a revision; and its first event for the last key told.
    resume: WatchCreated | None = None
    next_told: KeyTold | None = None
    is_told: bool = False

    @property
    def own_link(self) -> Attendance:
        return self.watcher.links[self.seen.place.conn or 0]

    @property
    def tried_at(self) -> float:
        return max(self.asked_at, self.watcher.tried_at)

    @property
    def has_company(self) -> bool:
        """Another connection that looks like this client's was open already, so there may be several clients."""
        others = (link for link in self.watcher.links.values() if link is not self.own_link)
        return any(link.opened_at < self.seen.at < link.seen_at for link in others)

    @property
    def is_all_in_sight(self) -> bool:
        """The client cannot have moved its watch to a member that h2scope does not see, or this is a test."""
        return self.seen.unseen_members == 0 or self.seen.place.rule is not None

    @property
    def name(self) -> str:
        place, on_key = self.seen.place, watched(self.watch.key, self.watch.prefix)
        return f"watch {self.watch.id}{on_key} (stream {place.stream} of connection {place.conn})"

    def could_be_own(self, opened_at: float) -> bool:
        own = self.own_link
        return not (own.is_closed and own.was_left and opened_at > own.seen_at + REDIALS_WITHIN)

    def is_covered_by(self, read: KeysRead) -> bool:
        """Where digests cannot tell, the read is taken to cover it."""
        watched, keys = self.watch.keys, read.keys
        if keys.form == "key":
            return keys.digest == watched.digest
        if watched.digest in read.marks or keys.digest == watched.digest or keys.digest in watched.folders:
            return True
        if keys.form == "prefix" and (keys.digest in keys.folders or keys.length >= watched.length):
            return watched.form == "range"
        return True
