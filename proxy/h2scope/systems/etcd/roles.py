"""What `explore` needs to know of etcd's methods. Those that are not here only read."""

from h2scope.catalogue import Role
from h2scope.systems.etcd import api

_WRITE = Role(writes=True, blames=("write-repeated",))
_WRITES = {
    api.KV: ("Put", "DeleteRange", "Txn"),
    api.LEASE: ("LeaseGrant", "LeaseRevoke"),
    api.LOCK: ("Lock", "Unlock"),
    api.ELECTION: ("Campaign", "Proclaim", "Resign"),
}

ROLES = {service + name: _WRITE for service, names in _WRITES.items() for name in names} | {
    api.WATCH: Role(
        endless=True,
        news={"created": False},
        faults={"cancel a watch on {it} as compacted": "compact"},
        gap="watch-gap",
        stranger="watch-of-another-client",
        abandoned="watch-abandoned",
    ),
    api.LEASE + "LeaseKeepAlive": Role(endless=True, renews=True, blames=("lease-client-stopped",)),
    api.ELECTION + "Observe": Role(endless=True),
}
