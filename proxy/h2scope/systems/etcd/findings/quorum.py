"""The quorum arithmetic of a member list, given what is known of each member."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.facts import ListedMember
from h2scope.events import Candidate
from h2scope.systems.etcd.state import hex_id

MOST_LINES = 9
_CHECK_FIRST = (
    "Every listed voting member counts toward the quorum until it is removed, even if its machine is gone. But one "
    "that is unreachable from here may only be cut off, so check each on its own machine first, and start it if you "
    "can."
)
# fmt: off
STALE_MEMBERS = Kind("stale-members", "warning",
    "etcd lists members that are unreachable from here or never joined. It is an `error` when too few are left for a "
    "quorum, and only `possible` while they may be running. See [the incident](incidents/stale-members.md).",
    f"{_CHECK_FIRST} The others may still have a quorum among themselves, so change no member list yet, and take a "
    "backup before anything else.", count=0)
QUORUM_LOST = Cause("stale-members-quorum-lost", STALE_MEMBERS,
    "Every listed member was checked, and too few are running. Start the missing ones if you can, which loses no "
    "data. Without a quorum no member can be removed. Only if their own machines confirm that they are gone for good, "
    "take a backup of every survivor's data directory, then follow etcd's disaster recovery guide.", count=0)
SPARE_MEMBERS_GONE = Cause("stale-members-with-quorum", STALE_MEMBERS,
    f"{_CHECK_FIRST} If it is gone for good, take a snapshot as a backup, and remove it while the cluster still has "
    "its quorum, before adding its replacement.", confidence="possible", count=0)
_STOPPED = rival("member-stopped", "a member is not running", "check it on its own machine")
_OUT_OF_REACH = rival("out-of-reach", "a member runs, but the network or a wrong URL keeps it out of reach",
    "run `h2scope probe --cluster` on another member's machine")
STARTED_AS_NEW = rival("etcd-started-as-new",
    "a member was started with --initial-cluster-state new instead of existing, and has another cluster id",
    "`h2scope probe --cluster` compares the ids, and its log says `cluster ID mismatch`")
# fmt: on


@dataclass(frozen=True)
class Presence:
    state: Literal["answers", "unreachable", "unchecked"]
    why: str = ""
    # Its machine answered that nothing listens there, so it is not merely cut off.
    stopped: bool = False


ANSWERS = Presence("answers")
UNCHECKED = Presence("unchecked")


@dataclass(frozen=True)
class Seat:
    """A voting member. One that was added but never joined has no name."""

    id: int
    name: str
    urls: Sequence[str]
    presence: Presence

    @property
    def missing(self) -> bool:
        return self.presence.state == "unreachable" or not (self.name or self.presence is ANSWERS)

    def describe(self) -> str:
        who = f"{self.name or 'unnamed'} ({hex_id(self.id)})"
        where = f" at {self.urls[0]}" if self.urls else ""
        if self.presence.state == "unreachable":
            return f"{who}{where} is unreachable from here: {self.presence.why}"
        if self.missing:
            return f"{who}{where} was added but never joined"
        if self.presence.state == "unchecked":
            return f"{who}{where} was not checked" + (f": {self.presence.why}" if self.presence.why else "")
        return f"{who}{where} answers"


def seats_of(listed: Sequence[ListedMember], known: Mapping[int, Presence]) -> list[Seat]:
    voters = [member for member in listed if not member.learner]
    return [Seat(one.id, one.name, one.client_urls or one.peer_urls, known.get(one.id, UNCHECKED)) for one in voters]


def quorum_of(voters: int) -> int:
    return voters // 2 + 1


def roll_call(seats: Sequence[Seat]) -> list[str]:
    voters = len(seats)
    in_order = sorted(seats, key=lambda seat: (not seat.missing, seat.name))
    arithmetic = f"{voters} voting members are listed, so a quorum is {quorum_of(voters)} of {voters}"
    return [arithmetic, *(seat.describe() for seat in in_order[:MOST_LINES])]


def without_leader(seats: Sequence[Seat]) -> Verdict | None:
    """Whether the member list explains a missing leader. None if enough members answer."""
    needed, missing = quorum_of(len(seats)), sum(seat.missing for seat in seats)
    answering = sum(seat.presence.state == "answers" for seat in seats)
    if len(seats) < 2 or answering >= needed:
        return None
    left = len(seats) - missing
    evidence = roll_call(seats)
    if left < needed:
        summary = f"{_missing(seats)}, which leaves {left}; a quorum needs {needed}"
        if sum(not seat.presence.stopped and bool(seat.name) for seat in seats) >= needed:
            return STALE_MEMBERS.seen(summary, evidence, "possible", severity="error", candidates=open_causes(seats))
        all_checked = all(seat.presence.stopped or seat.presence is ANSWERS for seat in seats)
        return (QUORUM_LOST if all_checked else STALE_MEMBERS).seen(summary, evidence, severity="error")
    evidence.append("`h2scope probe --cluster` checks every listed member; nothing else dials their addresses")
    summary = f"A quorum needs {needed} of the {len(seats)} listed members, and only {answering} answered here"
    if missing:
        summary = f"{_missing(seats)}, so a quorum needs {'all' if needed == left else needed} of the other {left}"
    return STALE_MEMBERS.seen(summary, evidence, "possible", candidates=open_causes(seats))


def with_leader(seats: Sequence[Seat]) -> Verdict | None:
    """The members that a working cluster counts but cannot count on."""
    left = sum(not seat.missing for seat in seats)
    if left == len(seats):
        return None
    spare = left - quorum_of(len(seats))
    evidence = roll_call(seats)
    if spare < 0:
        summary = f"{_missing(seats)}, yet the cluster has a leader, so some of them are only out of reach"
        return SPARE_MEMBERS_GONE.seen(summary, evidence, severity="info", candidates=open_causes(seats))
    outlook = f"the quorum survives {spare} more failure{'s' * (spare > 1)}" if spare else "one more loses the quorum"
    return SPARE_MEMBERS_GONE.seen(f"{_missing(seats)}; {outlook}", evidence, candidates=open_causes(seats))


def open_causes(seats: Sequence[Seat]) -> list[Candidate]:
    unseen_newcomer = any(not seat.name and seat.presence.state == "unchecked" for seat in seats)
    return [_STOPPED, _OUT_OF_REACH, *([STARTED_AS_NEW] if unseen_newcomer else [])]


def _missing(seats: Sequence[Seat]) -> str:
    missing = [seat for seat in seats if seat.missing]
    verb = "is" if len(missing) == 1 else "are"
    unstarted = sum(not seat.name for seat in missing)
    if unstarted == len(missing):
        state = "never joined"
    else:
        state = f"{verb} unreachable from here" + " or never joined" * bool(unstarted)
    return f"{len(missing)} of {len(seats)} listed members {state}"
