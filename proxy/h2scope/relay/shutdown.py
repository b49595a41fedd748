"""Ending the connections when the proxy stops: a call either finishes, or is logged as cut."""

from time import monotonic

import trio

from h2scope.relay.reactor import STOPPING, Reactor
from h2scope.state.link import Link
from h2scope.state.scope import Scope

# A busy client has no call open between two of its calls, so that alone does not show that it is done.
_QUIET = 0.25
_LOOK = 0.02
_LINKS_A_TURN = 1000
# For the calls that crossed our FIN to arrive, and then for the last bytes to leave.
_LAST_CALLS = 0.5
_LAST_BYTES = 1.0


async def finish_connections(scope: Scope, reactor: Reactor, drain: trio.CancelScope) -> None:
    with drain:
        while await _any_busy(list(scope.links.values())):
            await trio.sleep(_LOOK)
    pump = reactor.pump
    pump.end_all(lambda connection, now: connection.hang_up(now, STOPPING))
    await _work_off(reactor)
    with trio.move_on_after(_LAST_CALLS):
        while pump.pairs:
            await trio.sleep(_LOOK / 4)
    pump.end_all(lambda connection, now: connection.abort("fin", now, STOPPING))
    await _work_off(reactor)
    with trio.move_on_after(_LAST_BYTES):
        while reactor.closing:
            await trio.sleep(_LOOK / 4)


async def _work_off(reactor: Reactor) -> None:
    reactor.nudge()
    while reactor.pump.has_endings():
        await trio.lowlevel.checkpoint()


async def _any_busy(links: list[Link]) -> bool:
    for first in range(0, len(links), _LINKS_A_TURN):
        since = monotonic() - _QUIET
        if any(_is_busy(link, since) for link in links[first : first + _LINKS_A_TURN]):
            return True
        await trio.lowlevel.checkpoint()
    return False


def _is_busy(link: Link, since: float) -> bool:
    # Nobody can say whether a connection that is not inspected has a call under way.
    is_unseen = link.unfollowed_from > 0 or (link.inspection != "full" and link.client.bytes > 0)
    return bool(link.streams) or is_unseen or (link.calls > 0 and link.last_call_at > since)
