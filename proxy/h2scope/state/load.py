"""What diagnosis is shown of each second's load: how long the calls took, and who made them."""

from typing import Final, NamedTuple

from h2scope.state.callers import Caller
from h2scope.state.ledger import Counts

# What a call needs of its server, if the system tells: only the member's own data, the leader's word, or a commit.
LOCAL: Final = "local"
READ: Final = "read"
WRITE: Final = "write"
# Not a call: the round trip of a frame that the server's HTTP/2 library answers by itself.
PING: Final = "ping"

BUCKETS: Final = 20
QUICK: Final = 0.025
LARGE: Final = 256 * 1024
_FIRST_BUCKET: Final = 0.00025
_MOST_KEPT: Final = 64
_MOST_PREFIXES: Final = 16


class LongCall(NamedTuple):
    """A success that was not quick, and where its time went."""

    opened_at: float
    ended_at: float
    conn: int
    stream: int | None
    rule: str | None
    caller: Caller
    prefix: str = ""
    size: int = 0
    # Until the request was complete; from the start of the response on; and how much of that it had no window.
    sending: float = 0.0
    receiving: float = 0.0
    starved: float = 0.0
    # How many calls on its listener ended while it was open.
    overtaken: int = 0

    @property
    def seconds(self) -> float:
        return self.ended_at - self.opened_at


class Timing:
    """The successes of one kind at one server. Each bucket reaches twice as far as the one before."""

    def __init__(self, listener: str, node: int, method: str, work: str) -> None:
        self.listener = listener
        self.node = node
        self.method = method
        self.work = work
        self.calls = [0] * BUCKETS
        self.seconds = [0.0] * BUCKETS
        self.bytes = 0
        # When some of the quick ones ended, which shows that the server worked then.
        self.quick_at: list[float] = []
        # Of those that overlap, only the longest.
        self.long: list[LongCall] = []
        self._marked_at = -1.0
        self._long_until = -1.0
        self._long_seconds = 0.0

    def time(self, opened_at: float, now: float) -> bool:
        """True if it should be given to `keep`."""
        seconds = now - opened_at
        bucket = 0
        reach = _FIRST_BUCKET
        while seconds > reach and bucket < BUCKETS - 1:
            bucket += 1
            reach += reach
        self.calls[bucket] = self.calls[bucket] + 1
        self.seconds[bucket] = self.seconds[bucket] + seconds
        if seconds >= QUICK:
            return seconds > self._long_seconds if opened_at < self._long_until else len(self.long) < _MOST_KEPT
        if now - self._marked_at >= QUICK and len(self.quick_at) < _MOST_KEPT:
            self._marked_at = now
            self.quick_at.append(now)
        return False

    def keep(self, call: LongCall) -> None:
        while self.long and self.long[-1].ended_at > call.opened_at:
            self.long.pop()
        self.long.append(call)
        self._long_until = call.ended_at
        self._long_seconds = call.ended_at - call.opened_at


class Activity(NamedTuple):
    """One thing that one client does."""

    caller: Caller
    method: str
    # If nothing bounds what it asks for: its system's words for that, such as "with no limit".
    extent: str
    work: str
    system: str
    # What each call leaves behind at the server, such as a lease.
    creates: str
    lasts: bool


class Doing:
    def __init__(self) -> None:
        self.counts = Counts()
        # The calls of `LARGE` bytes or more, or of a quarter of that if nothing bounds them.
        self.large = 0
        self.conn = 0
        # The weights of the heaviest prefixes, which can fall short but are never too high.
        self.prefixes: dict[str, int] = {}

    def add_prefix(self, prefix: str, weight: int) -> None:
        prefixes = self.prefixes
        prefixes[prefix] = prefixes.get(prefix, 0) + weight
        if len(prefixes) > _MOST_PREFIXES:
            self.prefixes = dict(sorted(prefixes.items(), key=lambda item: -item[1])[: _MOST_PREFIXES // 2])
