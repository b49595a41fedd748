"""A side that broke HTTP/2's rules, or was accused of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.detector import Answer, Desk, Detector, explains, sees
from h2scope.diagnosis.signs import Sign
from h2scope.events import Candidate, Sender
from h2scope.state.observations import AboutLink, Closed, Failed, SeenLink, SeenPeer, StillOpen
from h2scope.state.recent import Recent
from h2scope.state.timers import SHORTEST_TIMER
from h2scope.wire import codes
from h2scope.wire.flaws import Flaw

ACCUSING_CODES = (codes.PROTOCOL_ERROR, codes.FLOW_CONTROL_ERROR, codes.FRAME_SIZE_ERROR, codes.COMPRESSION_ERROR)


@dataclass(frozen=True)
class Accusation:
    """`by` sent a `frame` whose `code` blames the other side."""

    link: SeenLink
    by: Sender
    frame: str
    code: int
    # Of the request that it is about; for a whole connection, of the latest.
    flaws: Sequence[Flaw]
    evidence: list[str]

    @property
    def accused(self) -> SeenPeer:
        return self.link.upstream if self.by == "client" else self.link.client

    @property
    def accuser(self) -> str:
        return self.link.name_of(self.by)

    @property
    def blames_request(self) -> bool:
        return self.by != "client" and self.code == codes.PROTOCOL_ERROR

    def lines(self) -> list[str]:
        return self.evidence


def _broke(link: SeenLink, peer: SeenPeer) -> str:
    return f"{link.name_of(peer.side)} broke the rules of HTTP/2: {peer.violation}"


def _suspects(seen: Accusation) -> list[Candidate]:
    side, accuser = seen.accused.side, seen.link.client if seen.by == "client" else seen.link.upstream
    candidates = [
        rival("violation-alleged", f"the {side} has a bug that h2scope does not check for", "read the accuser's log"),
        rival("hop-fault", "a fault further on is passed along in this form", "run a second h2scope behind the hop"),
    ]
    table = accuser.settings.get(codes.HEADER_TABLE_SIZE, 4096)
    if seen.code == codes.COMPRESSION_ERROR and table < 4096:
        ignored = f"the {side} ignored the header table size of {table} bytes"
        candidates.insert(0, rival("header-table-ignored", ignored, "set the table's size back to 4096"))
    return candidates


# fmt: off
PROTOCOL_VIOLATION = Kind("protocol-violation", "error",
    "One side broke the rules of HTTP/2, or a request that was refused breaks those of gRPC. This is only `possible` "
    "if "
    "the other side says so and h2scope did not see it.",
    "Upgrade the HTTP/2 library or the proxy on the side named. A second h2scope on the far side of a hop shows "
    "whether the hop made it.")
ROWS = [
    Cause("violation-seen", PROTOCOL_VIOLATION, confidence="certain", key="{accused.side}", count=0,
        when=Sign(Accusation, lambda seen: seen.accused.violation), summary=lambda seen: _broke(seen.link,
        seen.accused),
        evidence=["the {by} answered with {frame}"]),
]
ALLEGED = Cause("violation-alleged", PROTOCOL_VIOLATION,
    "Read the log of the side that sent it, which says what it objects to. A second h2scope on the far side of a hop "
    "shows whether the hop made it.", confidence="possible", is_fallback=True)
# fmt: on


class Violations(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._said: Recent[bool] = Recent(desk.limits.connections)

    @explains(Failed)
    def accused(self, call: Failed) -> Answer:
        ending = call.ending
        if ending.how != "rst_stream" or ending.code not in ACCUSING_CODES:
            return None
        seen = Accusation(call.link, ending.by, str(ending), ending.code, call.flaws, call.lines())
        # Some proxies' timers say PROTOCOL_ERROR too.
        is_prompt = call.age < SHORTEST_TIMER or (seen.accused.violation and call.idle < 1)
        return self.desk.ask(seen) if is_prompt or ending.code != codes.PROTOCOL_ERROR else None

    @explains(Accusation)
    def alleged(self, seen: Accusation) -> Answer:
        summary = (
            f"{seen.accuser} sent {seen.frame}, which blames the {seen.accused.side}; h2scope saw no fault on this leg"
        )
        return [ALLEGED.seen(summary, seen.evidence, key=f"{seen.by} {seen.frame}", candidates=_suspects(seen))]

    @sees(StillOpen, Closed)
    def witnessed(self, seen: AboutLink) -> list[Verdict]:
        link = seen.link
        if not (link.client.violation or link.upstream.violation) or self._said.get(link.id):
            return []
        self._said.set(link.id, True)
        culprits = [peer for peer in (link.client, link.upstream) if peer.violation]
        return [
            PROTOCOL_VIOLATION.seen(_broke(link, peer), seen.lines(), "certain", key=peer.side, count=0)
            for peer in culprits
        ]
