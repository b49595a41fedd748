"""etcd's errors, which say more than their gRPC status does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from h2scope.diagnosis.calls import failing
from h2scope.diagnosis.cause import Also, Cause, rival
from h2scope.diagnosis.samples import USUAL_HEADER
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.observations import Failed

PREFIX = "etcdserver: "
NO_LEADER = "etcdserver: no leader"
LEADER_CHANGED = "etcdserver: leader changed"
TIMED_OUT = "etcdserver: request timed out"
LEADER_FAILED = "etcdserver: request timed out, possibly due to previous leader failure"
LEASE_NOT_FOUND = "etcdserver: requested lease not found"
UNHEALTHY_CLUSTER = "etcdserver: unhealthy cluster"
TOO_FEW_STARTED = "etcdserver: re-configuration failed due to not enough started members"
COMPACTED = "mvcc: required revision has been compacted"
NOT_FOR_LEARNER = "etcdserver: rpc not supported for learner"
TOO_LARGE = "etcdserver: request is too large"
TOO_MANY_OPERATIONS = "etcdserver: too many operations in txn request"
# How a write without a leader ends after 7 s, in place of TIMED_OUT; and any call whose `grpc-timeout` ran out in etcd.
DEADLINE = "context deadline exceeded"

V2_RAFT_INTERNAL = 300
V2_LEADER_ELECTION = 301


class Known(NamedTuple):
    """`meaning` goes into the call's event, and into the summary of the finding whose cause it `shows`."""

    # How it begins, after the prefix.
    text: str
    meaning: str
    # None for an ordinary answer, and for what a detector or a setting explains.
    shows: Cause | None = None


def _error(
    text: str, meaning: str, name: str, advice: str, *, parent: Cause = failing.FAILING_CALLS, on: Sequence[str] = (),
    aliases: Sequence[str] = (), unless: Callable[[Failed], object] = lambda _: False, **more: Any,
) -> Known:  # fmt: skip
    """`on` are the only methods for which it is trouble, and `aliases` are other texts with the same meaning."""
    methods = tuple(f"/{method}" for method in on)
    sign = ends(
        saying=[PREFIX + text, *aliases],
        also=lambda call: (not on or call.method.lower().endswith(methods)) and not unless(call),
    )
    return Known(text, meaning, Cause(f"etcd-{name}", parent, advice, when=sign, means=meaning, **more))


_READ_METRICS = "`h2scope probe` reads the member's disk and peer timings"
_CHECK_MEMBERS = "`h2scope probe --cluster` checks every member"
_OLD_REVISION = "revision of auth store is old"
# fmt: off
_CLUSTER = [
    Known("no leader", "this member knows no leader"),
    Known("leader changed", "the leader changed while the call waited; it is safe to retry"),
    _error("not leader", "only the leader serves this call, and this member is not the leader", "not-leader",
        "Send the call to the leader, which `etcdctl endpoint status --cluster` shows.", confirmed=True),
    _error("request timed out, possibly due to connection lost",
        "the member lost touch with its leader or its peers while the call waited; a write may still take effect",
        "peer-connection-lost", "Check that the members run, and the network between their peer URLs. "
        f"{_CHECK_MEMBERS}."),
    _error("request timed out, waiting for the applied index", "the member is slow to apply what was committed",
        "apply-behind", f"Look for a slow disk, too little CPU or very large requests. {_READ_METRICS}."),
    _error("request timed out, leader transfer", "the new leader did not take over in time", "transfer-timed-out",
        f"Check that the chosen member runs and has caught up, then move the leader again. {_CHECK_MEMBERS}."),
    # etcd says the same when the client's own deadline runs out, however short that is.
    _error("request timed out", "the cluster did not agree in time; a write may still take effect", "timed-out",
        "Find what holds the cluster up. Before you repeat a write, read whether it took effect.",
        unless=lambda call: call.at_deadline, rivals=[
            rival("etcd-timed-out", "a disk, or the network between the members, is slow", _READ_METRICS),
            rival("no-leader", "the member has no leader or no quorum", _CHECK_MEMBERS)]),
    _error("server stopped", "the member is shutting down, or was removed from the cluster", "stopped",
        "In a restart this passes. Give clients every member as an endpoint, and take out those that `etcdctl member "
        "list` no longer shows."),
    _error("not capable", "the cluster has not yet agreed on a version that serves this call", "not-capable",
        "A new cluster settles its version once its members have met. Start them all, and finish any upgrade."),
    _error("too many requests", "the member has committed far more than it has applied, often because its disk is slow",
        "too-many-requests", "etcd refuses writes while over 5,000 entries wait to be applied, and no flag raises "
        "that. Have clients back off, and look for a slow disk (etcd_disk_backend_commit_duration_seconds), too little "
        "CPU, or `apply request took too long` in its log.", severity="warning"),
    Known("mvcc: database space exceeded", "the quota is used up; compact, defragment, then disarm the NOSPACE alarm"),
    Known("corrupt cluster", "the members' data differs, and the CORRUPT alarm stops reads and writes"),
    Known(NOT_FOR_LEARNER.removeprefix(PREFIX), "this member is a learner; send clients to the voting members"),
    _error("cluster ID mismatch", "the member belongs to another cluster", "other-cluster",
        "Compare the cluster ids in `etcdctl endpoint status -w json`, and correct the address that leads elsewhere.",
        severity="warning"),
]
_DATA = [
    _error("mvcc: required revision has been compacted", "that revision is gone; read again at the current one",
        "revision-compacted", "The client must start again from the current revision. If long paged reads never "
        "finish, keep more history: raise --auto-compaction-retention, or have whatever compacts do so less often.",
        on=["range", "txn", "hashkv"], severity="info", confirmed=True),
    _error("mvcc: required revision is a future revision", "this member has not reached that revision, or was restored",
        "future-revision", "Have the client read the current revision again. After a restore, restart the clients that "
        "remember revisions; `etcdutl snapshot restore --bump-revision --mark-compacted` avoids that next time.",
        confirmed=True, rivals=[
            rival("etcd-future-revision", "the revision is wrong, or from before a restore or from another cluster",
                "compare it with the revision in `etcdctl endpoint status -w json`"),
            rival("etcd-member-behind", "this member lags behind the others", _CHECK_MEMBERS)]),
    _error("requested lease not found", "the lease has expired or was revoked, and its keys went with it",
        "lease-not-found", "Grant a new lease, and keep it alive or give it a longer TTL. If it was never granted, "
        "check the id: etcdctl prints ids in hexadecimal, and the API takes numbers.",
        on=["put", "txn", "lock", "campaign"], confirmed=True),
    Known("lease already exists", "a lease with the id that the client chose exists; the id 0 lets etcd choose"),
    _error("too large lease TTL", "the TTL is over 9,000,000,000 seconds", "lease-ttl-too-large",
        "Give the TTL in seconds. The client may be passing nanoseconds, or a point in time.", severity="warning",
        confirmed=True),
    Known(TOO_LARGE.removeprefix(PREFIX), "the request is over the member's --max-request-bytes"),
    Known(TOO_MANY_OPERATIONS.removeprefix(PREFIX), "the transaction is over the member's --max-txn-ops"),
    _error("duplicate key given in txn request", "one branch of the transaction changes the same key twice",
        "duplicate-key", "Write each key once in a transaction, and put no key inside a range that it deletes.",
        severity="warning", confirmed=True),
    _error("key is not provided", "the request's key is empty", "empty-key",
        "Give a key. To read every key, use one zero byte as both the key and the end of the range.", confirmed=True),
    Known("key not found", "a Put that keeps the old value or lease found no such key, or an operation was empty"),
    _error("value is provided", "the Put has both a value and ignore_value", "value-with-ignore",
        "Leave out one of the two.", confirmed=True),
    _error("lease is provided", "the Put has both a lease and ignore_lease", "lease-with-ignore",
        "Leave out one of the two.", confirmed=True),
    _error("invalid sort option", "the Range has a sort order or target that does not exist", "bad-sort",
        "Use the values of sort_order and sort_target in etcd's .proto file."),
    _error("invalid client api version", "the header client-api-version is not valid UTF-8", "bad-api-version",
        "Correct the client, or the proxy that changes that header."),
    Known("watch canceled", "the watch stream was ended, most often by its client"),
    Known("request cancel", "the caller went away before the call was done"),
]
LOGINS = [
    _error("invalid auth token", "the token has expired or comes from before a restart; authenticate again",
        "token-invalid", "Have the client log in again on this error, also before it adds a watch to an old stream. A "
        "simple token lapses after --auth-token-ttl (300 s) without use on a member. A JWT lapses after the `ttl` in "
        "--auth-token, and every member needs the same keys for it.", parent=failing.LOGIN, confirmed=True),
    _error(_OLD_REVISION, "users or roles changed after the token was issued; authenticate again", "token-outdated",
        "Have the client log in again on this error. Every change to a user or a role outdates all JWTs.",
        aliases=["auth: revision in header is old"], parent=failing.LOGIN, confirmed=True),
    _error("user name is empty", "authentication is on, and the call had neither a token nor a client certificate",
        "no-login", "Have the client log in (etcdctl: --user), or give it a certificate whose CN is a user and run "
        "etcd with --client-cert-auth. The JSON gateway needs the token in the Authorization header.",
        parent=failing.LOGIN, confirmed=True),
    _error("permission denied",
        "no role of the user covers this key or call",
        "permission-denied", "Grant one of the user's roles the whole range of keys (`etcdctl role grant-permission "
        "--prefix`): a grant is otherwise for one key, and `*` is no wildcard. Changes to members, users and roles "
        "need "
        "the root role. Without a token, the user is the CN of the certificate that etcd sees. {lent-identity}",
        parent=failing.LOGIN,
        confirmed=True),
]
_USERS = [
    _error("authentication failed", "the user does not exist, or the password is wrong", "wrong-password",
        "Check the name with `etcdctl user list`, and the password for a stray newline. `etcdctl user passwd` sets it.",
        severity="warning", confirmed=True),
    # Go's client asks on every start if it has a password, and carries on.
    _error("authentication is not enabled", "the client logs in, but this cluster has authentication off", "auth-off",
        "Take the user and password out of the client, or run `etcdctl auth enable`.", severity="info", confirmed=True),
    _error("root user does not exist", "authentication cannot be turned on without the user root", "no-root-user",
        "Run `etcdctl user add root` and `etcdctl user grant-role root root` first.", confirmed=True),
    _error("root user does not have root role", "authentication cannot be turned on until root has the role root",
        "no-root-role", "Run `etcdctl user grant-role root root` first.", confirmed=True),
    _error("invalid auth management", "the change would take root's access away, or names an invalid range of keys",
        "bad-auth-change", "Keep the user root and its role while authentication is on. In a permission, the end of "
        "the range must come after the key."),
    _error("role name is empty", "the request names no role", "empty-role", "Give the role's name.", confirmed=True),
    _error("permission not given", "the grant holds no permission", "empty-permission",
        "Give the permission's type and key."),
    Known("user name already exists", "that user exists already"),
    Known("user name not found", "there is no such user"),
    Known("role name already exists", "that role exists already"),
    Known("role name not found", "there is no such role"),
    Known("role is not granted to the user", "the user does not have the role that was to be revoked"),
    Known("permission is not granted to the role", "the role has no permission for exactly that range of keys"),
]
_MEMBERS = [
    Known("unhealthy cluster", "etcd refuses to change its members while it cannot reach some of them"),
    Known("re-configuration failed", "with this change too few started members would be left for a quorum"),
    _error("Peer URLs already exists", "a listed member already has that peer URL", "peer-url-taken",
        "`etcdctl member list` shows it. If an earlier attempt added it, start it with --initial-cluster-state "
        "existing. Otherwise choose another URL, or, if this machine replaces that member, remove the old entry first.",
        aliases=["etcdserver: member ID already exist"], severity="warning", confirmed=True),
    _error("given member URLs are invalid", "a peer URL is not of the form scheme://host:port", "bad-peer-url",
        "Give http or https, a host and a port, and no path.", severity="warning", confirmed=True),
    _error("member not found", "no listed member has that id", "no-such-member",
        "Take the id from `etcdctl member list`. It is hexadecimal there, and a number in the API.", confirmed=True),
    _error("can only promote a learner member which is in sync", "the learner has not caught up with the leader",
        "learner-behind", "Try again when it has. If it never does, check that it runs with --initial-cluster-state "
        "existing, and that the leader can reach its peer URL.", confirmed=True),
    _error("can only promote a learner member", "that member is a voter already", "not-a-learner",
        "Check the id in `etcdctl member list`.", confirmed=True),
    _error("too many learner members", "the cluster has as many learners as it allows", "too-many-learners",
        "Promote the present learner first. The limit is 1, and --max-learners raises it from etcd 3.6 on.",
        severity="warning", confirmed=True),
    _error("bad leader transferee", "the chosen member is a learner, or is not listed", "bad-transferee",
        "Choose a voting member from `etcdctl member list`.", confirmed=True),
    _error("invalid downgrade target version", "the target is not the minor version just below the cluster's",
        "bad-downgrade-target", "Downgrade one minor version at a time, and write it like 3.5.",
        aliases=["etcdserver: wrong downgrade target version format"], confirmed=True),
    _error("cluster version not found during downgrade", "the cluster has not settled its version yet",
        "no-cluster-version", "Start every member, and try again."),
    _error("cluster has a downgrade job in progress", "a downgrade is under way", "downgrading",
        "Finish it, or end it with `etcdctl downgrade cancel`."),
    Known("no inflight downgrade job", "there is no downgrade to cancel"),
]
# Of two that begin alike, the longer comes first.
ERRORS = [*_CLUSTER, *_DATA, *LOGINS, *_USERS, *_MEMBERS]
ROWS = [
    *(error.shows for error in ERRORS if error.shows),
    # etcd gives these the status INVALID_ARGUMENT or UNKNOWN.
    Also(failing.LOGIN, said(PREFIX + _OLD_REVISION, "auth: revision in header is old", PREFIX + "user name is empty")),
    Cause("etcd-user-without-password", failing.FAILING_CALLS,
        "Log in with a certificate whose CN is this user, or create the user again with a password.",
        when=said("password was given for no password user"), means="the user was created with --no-password",
        severity="warning"),
    Cause("etcd-cannot-sign-tokens", failing.FAILING_CALLS, "Add `priv-key` to this member's --auth-token.",
        when=said("token signing attempted with verify-only key"), severity="warning",
        means="this member has only the public key for JWTs, so it cannot log anyone in"),
    Cause("etcd-session-expired", failing.FAILING_CALLS,
        "Keep the lease alive while the lock is awaited, or give it a longer TTL.",
        when=said("mutex: session is expired"), means="the caller's lease ran out while it waited for the lock"),
    Cause("etcd-election-lost", failing.FAILING_CALLS,
        "Stop acting as the leader and campaign again. Keep the lease alive, or give it a longer TTL.",
        when=said("election: not leader"), means="the caller no longer leads this election"),
]
# fmt: on
CLIENT_HEADERS = Also(USUAL_HEADER, Sign(bytes, lambda name: name in (b"hasleader", b"client-api-version")))


def meaning_of(message: str) -> str | None:
    return next((error.meaning for error in ERRORS if message.startswith(PREFIX + error.text)), None)
