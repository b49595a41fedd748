"""How a tap is fitted between a connection's reassembly and the core."""

from collections.abc import Iterator

from h2scope.capture.packets import Segment
from h2scope.capture.tcp import Reassembly
from h2scope.capture.tls.tap import Tapped, TlsTap
from h2scope.connection.core import Connection
from h2scope.connection.observer import freeze_link
from h2scope.events import InspectionLost, Side
from h2scope.state.observations import LostSight


class TappedReassembly:
    """Takes the place of a `Reassembly`, so that what waits for a secret is bounded like what waits for a packet."""

    def __init__(self, tcp: Reassembly, tap: TlsTap) -> None:
        self.tcp = tcp
        self.tap = tap

    @property
    def held(self) -> int:
        return self.tcp.held + self.tap.held

    def add(self, side: Side, segment: Segment, at: float) -> Iterator[Tapped]:
        return self.tap.feed(self.tcp.add(side, segment, at))

    def lacks_acknowledged_bytes(self) -> bool:
        return self.tap.held > 0 or self.tcp.lacks_acknowledged_bytes()

    def lacks_an_acknowledgement(self) -> bool:
        return self.tcp.lacks_an_acknowledgement()

    def overdue(self, now: float) -> Iterator[Tapped]:
        yield from self.tap.feed(self.tcp.overdue(now))
        yield from self.tap.overdue(now)


def tell_why_shut(connection: Connection, side: Side, reason: str, now: float) -> None:
    """Unlike `lose_sight`, this leaves the core watching the handshake, as it does without a key log."""
    link, scope = connection.link, connection.scope
    scope.emit(InspectionLost(from_=side, reason=reason, closed=False), now, link)
    scope.observe(LostSight(side, reason, at=now, place=link.place(), link=freeze_link(connection.interpreter, link)))
