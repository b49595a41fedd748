"""Locks that can never pass on by themselves."""

from h2scope.diagnosis.cause import Kind
from h2scope.diagnosis.signs import Sign
from h2scope.state.units import counted
from h2scope.systems.etcd.observations import HolderWithoutLease


def _evidence(seen: HolderWithoutLease) -> list[str]:
    name = f" {seen.key!r}" if seen.key is not None else ""
    return [
        f"the holder's key{name} was created at revision {seen.create_revision}",
        f"it has {counted(seen.waiting, 'claim')} behind it",
    ]


# fmt: off
WITHOUT_LEASE = Kind("lock-without-lease", "warning",
    "A client queues for an etcd lock, and the holder's key has no lease. If the holder has died, the lock never "
    "passes on.",
    "Find the holder: its key is the oldest under the lock's name. Only if it is dead, delete that key. A Put "
    "without the lease takes the lease off a key, so give it in every Put to that key.",
    when=Sign(HolderWithoutLease, lambda seen: True), evidence=_evidence, confidence="certain",
    summary="A client waits for a lock whose holder's key has no lease, and so will never expire.")
# fmt: on
