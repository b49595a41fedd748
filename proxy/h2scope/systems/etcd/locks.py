"""A client claims a lock in one Txn: it puts its own key, and reads the oldest under that prefix, the holder's."""

import re

from h2scope.state.link import Link
from h2scope.state.scope import Scope
from h2scope.state.stream import Stream
from h2scope.systems.etcd.observations import HolderWithoutLease
from h2scope.wire.message import Message

# Such a key ends with the id of the lease that it was made with.
_CLAIM = re.compile(r".*/[0-9a-f]{12,16}")


def read_claim(scope: Scope, link: Link, stream: Stream, response: Message, now: float) -> None:
    results = response.messages(3)
    if not response.intact or len(results) != 2 or not results[0].has(2):
        return
    ranged = results[1].message(1)
    holder, claims = ranged.message(2), ranged.unsigned(4)
    if claims > 1 and len(ranged.messages(2)) == 1 and not holder.unsigned(6) and _CLAIM.fullmatch(holder.text(1)):
        key = holder.text(1) if scope.log_keys else None
        scope.observe(HolderWithoutLease(key, holder.unsigned(2), claims - 1, at=now, place=link.place(stream)))
