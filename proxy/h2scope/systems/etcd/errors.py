"""etcd's errors, which say more than their gRPC status does."""

from typing import NamedTuple

from h2scope.diagnosis.calls.failing import FAILING_CALLS, LOGIN
from h2scope.diagnosis.calls.sizes import REQUEST_TOO_LARGE
from h2scope.diagnosis.cause import Also, Cause
from h2scope.diagnosis.samples import USUAL_HEADER
from h2scope.diagnosis.signs import Sign, said

PREFIX = "etcdserver: "
NO_LEADER = "etcdserver: no leader"
LEADER_CHANGED = "etcdserver: leader changed"
TIMED_OUT = "etcdserver: request timed out"
LEADER_FAILED = "etcdserver: request timed out, possibly due to previous leader failure"
LEASE_NOT_FOUND = "etcdserver: requested lease not found"
UNHEALTHY_CLUSTER = "etcdserver: unhealthy cluster"
TOO_FEW_STARTED = "etcdserver: re-configuration failed due to not enough started members"
COMPACTED = "mvcc: required revision has been compacted"
# How a write without a leader ends after 7 s, in place of TIMED_OUT; and any call whose `grpc-timeout` ran out in etcd.
DEADLINE = "context deadline exceeded"

V2_RAFT_INTERNAL = 300
V2_LEADER_ELECTION = 301

# By the alarm's name.
ALARM_ADVICE = {
    "NOSPACE": "etcd's NOSPACE alarm is on. Compact, defragment each member, then `etcdctl alarm disarm`; raise "
    "--quota-backend-bytes if the data is needed.",
    "CORRUPT": "etcd's CORRUPT alarm is on. `etcdctl alarm list` names the member whose data differs. Replace that "
    "member before `etcdctl alarm disarm`.",
}


class Known(NamedTuple):
    """`meaning` goes into the call's event. The error is a sign of the cause that it `shows`."""

    # How it begins, after the prefix.
    text: str
    meaning: str
    shows: Cause | None = None


# fmt: off
ERRORS = [
    Known("no leader", "this member knows no leader"),
    Known("leader changed", "the leader changed while the call waited; it is safe to retry"),
    Known("not leader", "only the leader serves this call, and this member is not the leader"),
    Known("request timed out", "the cluster did not agree in time; a write may still take effect"),
    Known("server stopped", "the member is shutting down, or was removed from the cluster"),
    Known("unhealthy cluster", "etcd refuses to change its members while it cannot reach some of them"),
    Known("re-configuration failed", "with this change too few started members would be left for a quorum"),
    Known("too many requests", "the member has committed far more than it has applied, often because its disk is slow"),
    Known("mvcc: database space exceeded", "the quota is used up; compact, defragment, then disarm the NOSPACE alarm",
        Cause("etcd-no-space", FAILING_CALLS, severity="warning", advice=ALARM_ADVICE["NOSPACE"])),
    Known("mvcc: required revision has been compacted", "that revision is gone; read again at the current one"),
    Known("mvcc: required revision is a future revision", "this member has not reached that revision, or was restored"),
    Known("corrupt cluster", "the members' data differs, and the CORRUPT alarm stops reads and writes",
        Cause("etcd-corrupt", FAILING_CALLS, severity="error", advice=ALARM_ADVICE["CORRUPT"])),
    Known("requested lease not found", "the lease has expired or was revoked, and its keys went with it"),
    Known("request is too large", "the request is over the member's --max-request-bytes", REQUEST_TOO_LARGE),
    Known("too many operations in txn request", "the transaction is over the member's --max-txn-ops"),
    Known("invalid auth token", "the token has expired or comes from before a restart; authenticate again", LOGIN),
    Known("revision of auth store is old",
        "users or roles changed after the token was issued; authenticate again", LOGIN),
    Known("user name is empty", "authentication is on, and the call had neither a token nor a client certificate",
        LOGIN),
    Known("permission denied",
        "the user lacks a role; without a token, the user is the CN of the certificate that etcd sees"),
    Known("rpc not supported for learner", "this member is a learner; send clients to the voting members"),
    Known("cluster ID mismatch", "the member belongs to another cluster"),
]
# fmt: on
ROWS = [Also(error.shows, said(PREFIX + error.text)) for error in ERRORS if error.shows]
CLIENT_HEADERS = Also(USUAL_HEADER, Sign(bytes, lambda name: name in (b"hasleader", b"client-api-version")))


def meaning_of(message: str) -> str | None:
    return next((error.meaning for error in ERRORS if message.startswith(PREFIX + error.text)), None)
