"""The messages of etcd's gRPC API, with the field names of its .proto files.

Passwords and tokens are left out, so that no rule can be used to guess one.
"""

from h2scope.wire.shapes import Field, Shape

KV = "/etcdserverpb.KV/"
LEASE = "/etcdserverpb.Lease/"
CLUSTER = "/etcdserverpb.Cluster/"
MAINTENANCE = "/etcdserverpb.Maintenance/"
AUTH = "/etcdserverpb.Auth/"
LOCK = "/v3lockpb.Lock/"
ELECTION = "/v3electionpb.Election/"
WATCH = "/etcdserverpb.Watch/Watch"
PACKAGES = ("/etcdserverpb.", "/v3lockpb.", "/v3electionpb.")

_HEADER = Shape(
    cluster_id=Field(1, "id"), member_id=Field(2, "id"), revision=Field(3, "int"), raft_term=Field(4, "uint")
)


def _response(**fields: Field) -> Shape:
    return Shape(header=Field(1, _HEADER), **fields)


_KEY_VALUE = Shape(
    key=Field(1, "key"),
    create_revision=Field(2, "int"),
    mod_revision=Field(3, "int"),
    version=Field(4, "int"),
    value=Field(5, "bytes"),
    lease=Field(6, "signed_id"),
)
_RANGE = Shape(
    key=Field(1, "key"),
    range_end=Field(2, "bytes"),
    limit=Field(3, "int"),
    revision=Field(4, "int"),
    sort_order=Field(5, ("NONE", "ASCEND", "DESCEND")),
    sort_target=Field(6, ("KEY", "VERSION", "CREATE", "MOD", "VALUE")),
    serializable=Field(7, "bool"),
    keys_only=Field(8, "bool"),
    count_only=Field(9, "bool"),
    min_mod_revision=Field(10, "int"),
    max_mod_revision=Field(11, "int"),
    min_create_revision=Field(12, "int"),
    max_create_revision=Field(13, "int"),
)
_RANGED = _response(kvs=Field(2, _KEY_VALUE, repeated=True), more=Field(3, "bool"), count=Field(4, "int"))
_PUT = Shape(
    key=Field(1, "key"),
    value=Field(2, "bytes"),
    lease=Field(3, "signed_id"),
    prev_kv=Field(4, "bool"),
    ignore_value=Field(5, "bool"),
    ignore_lease=Field(6, "bool"),
)
_PUT_DONE = _response(prev_kv=Field(2, _KEY_VALUE))
_DELETE = Shape(key=Field(1, "key"), range_end=Field(2, "bytes"), prev_kv=Field(3, "bool"))
_DELETED = _response(deleted=Field(2, "int"), prev_kvs=Field(3, _KEY_VALUE, repeated=True))

_COMPARE = Shape(
    result=Field(1, ("EQUAL", "GREATER", "LESS", "NOT_EQUAL")),
    target=Field(2, ("VERSION", "CREATE", "MOD", "VALUE", "LEASE")),
    key=Field(3, "key"),
    version=Field(4, "int"),
    create_revision=Field(5, "int"),
    mod_revision=Field(6, "int"),
    value=Field(7, "bytes"),
    lease=Field(8, "signed_id"),
    range_end=Field(64, "bytes"),
)
_OPERATION = Shape(request_range=Field(1, _RANGE), request_put=Field(2, _PUT), request_delete_range=Field(3, _DELETE))
_RESULT = Shape(
    response_range=Field(1, _RANGED), response_put=Field(2, _PUT_DONE), response_delete_range=Field(3, _DELETED)
)
_TXN = Shape(
    compare=Field(1, _COMPARE, repeated=True),
    success=Field(2, _OPERATION, repeated=True),
    failure=Field(3, _OPERATION, repeated=True),
)
_TXN_DONE = _response(succeeded=Field(2, "bool"), responses=Field(3, _RESULT, repeated=True))
_OPERATION.fields["request_txn"] = Field(4, _TXN)
_RESULT.fields["response_txn"] = Field(4, _TXN_DONE)

_WATCH_CREATE = Shape(
    key=Field(1, "key"),
    range_end=Field(2, "bytes"),
    start_revision=Field(3, "int"),
    progress_notify=Field(4, "bool"),
    filters=Field(5, "bytes"),
    prev_kv=Field(6, "bool"),
    watch_id=Field(7, "int"),
    fragment=Field(8, "bool"),
)
_WATCH = Shape(
    create_request=Field(1, _WATCH_CREATE),
    cancel_request=Field(2, Shape(watch_id=Field(1, "int"))),
    progress_request=Field(3, Shape()),
)
_EVENT = Shape(type=Field(1, ("PUT", "DELETE")), kv=Field(2, _KEY_VALUE), prev_kv=Field(3, _KEY_VALUE))
_WATCHED = _response(
    watch_id=Field(2, "int"),
    created=Field(3, "bool"),
    canceled=Field(4, "bool"),
    compact_revision=Field(5, "int"),
    cancel_reason=Field(6, "bytes"),
    fragment=Field(7, "bool"),
    events=Field(11, _EVENT, repeated=True),
)

_LEASE_ID = Shape(ID=Field(1, "signed_id"))
_LEASE_TTL = {"ID": Field(2, "signed_id"), "TTL": Field(3, "int")}

_MEMBER = Shape(
    ID=Field(1, "id"),
    name=Field(2, "bytes"),
    peerURLs=Field(3, "bytes", repeated=True),
    clientURLs=Field(4, "bytes", repeated=True),
    isLearner=Field(5, "bool"),
)
_MEMBER_ID = Shape(ID=Field(1, "id"))
_MEMBERS = _response(members=Field(2, _MEMBER, repeated=True))

_STATUS = _response(
    version=Field(2, "bytes"),
    dbSize=Field(3, "int"),
    leader=Field(4, "id"),
    raftIndex=Field(5, "uint"),
    raftTerm=Field(6, "uint"),
    raftAppliedIndex=Field(7, "uint"),
    errors=Field(8, "bytes", repeated=True),
    dbSizeInUse=Field(9, "int"),
    isLearner=Field(10, "bool"),
    storageVersion=Field(11, "bytes"),
    dbSizeQuota=Field(12, "int"),
    downgradeInfo=Field(13, "bytes"),
)
_ALARMS = ("NONE", "NOSPACE", "CORRUPT")
_ALARM = Shape(action=Field(1, ("GET", "ACTIVATE", "DEACTIVATE")), memberID=Field(2, "id"), alarm=Field(3, _ALARMS))
_RAISED_ALARM = Shape(memberID=Field(1, "id"), alarm=Field(2, _ALARMS))

_NAME = Shape(name=Field(1, "key"))
_LEADER_KEY = Shape(name=Field(1, "bytes"), key=Field(2, "key"), rev=Field(3, "int"), lease=Field(4, "signed_id"))
_ELECTED = _response(kv=Field(2, _KEY_VALUE))

# By method: its request and its response.
METHODS: dict[str, tuple[Shape, Shape]] = {
    KV + "Range": (_RANGE, _RANGED),
    KV + "Put": (_PUT, _PUT_DONE),
    KV + "DeleteRange": (_DELETE, _DELETED),
    KV + "Txn": (_TXN, _TXN_DONE),
    KV + "Compact": (Shape(revision=Field(1, "int"), physical=Field(2, "bool")), _response()),
    WATCH: (_WATCH, _WATCHED),
    LEASE + "LeaseGrant": (
        Shape(TTL=Field(1, "int"), ID=Field(2, "signed_id")),
        _response(**_LEASE_TTL, error=Field(4, "bytes")),
    ),
    LEASE + "LeaseRevoke": (_LEASE_ID, _response()),
    LEASE + "LeaseKeepAlive": (_LEASE_ID, _response(**_LEASE_TTL)),
    LEASE + "LeaseTimeToLive": (
        Shape(ID=Field(1, "signed_id"), keys=Field(2, "bool")),
        _response(**_LEASE_TTL, grantedTTL=Field(4, "int"), keys=Field(5, "key", repeated=True)),
    ),
    LEASE + "LeaseLeases": (Shape(), _response(leases=Field(2, _LEASE_ID, repeated=True))),
    CLUSTER + "MemberList": (Shape(linearizable=Field(1, "bool")), _MEMBERS),
    CLUSTER + "MemberAdd": (
        Shape(peerURLs=Field(1, "bytes", repeated=True), isLearner=Field(2, "bool")),
        _response(member=Field(2, _MEMBER), members=Field(3, _MEMBER, repeated=True)),
    ),
    CLUSTER + "MemberRemove": (_MEMBER_ID, _MEMBERS),
    CLUSTER + "MemberUpdate": (Shape(ID=Field(1, "id"), peerURLs=Field(2, "bytes", repeated=True)), _MEMBERS),
    CLUSTER + "MemberPromote": (_MEMBER_ID, _MEMBERS),
    MAINTENANCE + "Status": (Shape(), _STATUS),
    MAINTENANCE + "Alarm": (_ALARM, _response(alarms=Field(2, _RAISED_ALARM, repeated=True))),
    MAINTENANCE + "HashKV": (
        Shape(revision=Field(1, "int")),
        _response(hash=Field(2, "uint"), compact_revision=Field(3, "int"), hash_revision=Field(4, "int")),
    ),
    MAINTENANCE + "MoveLeader": (Shape(targetID=Field(1, "id")), _response()),
    AUTH + "Authenticate": (Shape(name=Field(1, "bytes")), _response()),
    LOCK + "Lock": (Shape(name=Field(1, "key"), lease=Field(2, "signed_id")), _response(key=Field(2, "key"))),
    LOCK + "Unlock": (Shape(key=Field(1, "key")), _response()),
    ELECTION + "Campaign": (
        Shape(name=Field(1, "key"), lease=Field(2, "signed_id"), value=Field(3, "bytes")),
        _response(leader=Field(2, _LEADER_KEY)),
    ),
    ELECTION + "Proclaim": (Shape(leader=Field(1, _LEADER_KEY), value=Field(2, "bytes")), _response()),
    ELECTION + "Leader": (_NAME, _ELECTED),
    ELECTION + "Observe": (_NAME, _ELECTED),
    ELECTION + "Resign": (Shape(leader=Field(1, _LEADER_KEY)), _response()),
}

ALL_METHODS = (
    *METHODS,
    *(MAINTENANCE + name for name in ("Defragment", "Hash", "Snapshot", "Downgrade")),
    *(AUTH + "Auth" + name for name in ("Enable", "Disable", "Status")),
    *(AUTH + "User" + name for name in ("Add", "Get", "List", "Delete", "ChangePassword", "GrantRole", "RevokeRole")),
    *(AUTH + "Role" + name for name in ("Add", "Get", "List", "Delete", "GrantPermission", "RevokePermission")),
)

# These wait for something other than the server's own speed, or work through the whole database.
LONG_LIVED = frozenset(
    {
        WATCH,
        LEASE + "LeaseKeepAlive",
        LOCK + "Lock",
        ELECTION + "Campaign",
        ELECTION + "Observe",
        MAINTENANCE + "Snapshot",
        MAINTENANCE + "Defragment",
        MAINTENANCE + "Hash",
        MAINTENANCE + "HashKV",
    }
)
