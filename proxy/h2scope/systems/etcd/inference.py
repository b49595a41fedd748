"""Which of etcd's methods could have sent these messages. A wrong method is worse than none."""

import re
from collections.abc import Callable
from typing import NamedTuple

from h2scope.connection.dialect import Glimpse, Glimpses, Guess
from h2scope.systems.etcd import api
from h2scope.wire.message import Message
from h2scope.wire.shapes import Field, Shape

_RANGE, _PUT, _DELETE = (api.KV + name for name in ("Range", "Put", "DeleteRange"))
_KEEP_ALIVE = api.LEASE + "LeaseKeepAlive"
_STREAMS = (api.WATCH, _KEEP_ALIVE, api.ELECTION + "Observe")
# The ids of clusters and members are hashes, and the ids that etcd gives to leases begin with part of one.
_LEAST_ID = 1 << 32
_LONGEST_NAME = 128
_LOCK_KEY = re.compile(rb"/-?[0-9a-f]+\Z")
# Bytes can pass for a message with one field by chance, but hardly for one with more.
_CLEAR_LEAD = 2
# A request that fits so well is etcd's, whoever answers it.
_PROOF = 6

_HEADER = api.METHODS[_PUT][1].fields["header"]
_TEXTS = {f"text{number}": Field(number, "bytes", repeated=True) for number in (1, 2, 3, 4)}
# The methods that `api` gives no shape: those on users and roles, and those that answer with a number.
_NAMELESS = (
    (Shape(**_TEXTS), Shape(header=_HEADER, texts=Field(2, "bytes", repeated=True))),
    (Shape(), Shape(header=_HEADER, number=Field(2, "uint"), other=Field(3, "uint"))),
    (Shape(action=Field(1, "uint"), version=Field(2, "bytes")), Shape(header=_HEADER, version=Field(2, "bytes"))),
)
_CANDIDATES = [
    *((method, shapes) for method, shapes in api.METHODS.items() if not method.startswith(api.AUTH)),
    *(("", shapes) for shapes in _NAMELESS),
]


class _Roundtrip(NamedTuple):
    """A message is empty if it was not seen."""

    asked: Message
    answer: Message
    has_request: bool
    has_answer: bool
    revision_before: int

    @property
    def revision(self) -> int:
        return self.answer.message(1).signed(3)

    @property
    def has_both(self) -> bool:
        return self.has_request and self.has_answer

    def lacks(self, *numbers: int) -> bool:
        """Whether its request is seen, and has not all of these fields."""
        return self.has_request and self.asked.intact and not all(map(self.asked.has, numbers))

    def answer_lacks(self, number: int) -> bool:
        return self.has_answer and self.answer.intact and not self.answer.has(number)


def _ends_a_prefix(pair: _Roundtrip) -> bool:
    key, end = pair.asked.content(1), pair.asked.content(2)
    return end == b"\0" or (len(end) > 1 and end > key and key.startswith(end[:-1]))


def _ends_no_range(pair: _Roundtrip) -> bool:
    key, end = pair.asked.content(1), pair.asked.content(2)
    return bool(end) and end != b"\0" and (end <= key or len(end) > len(key) + _LONGEST_NAME)


def _is_no_range(pair: _Roundtrip) -> bool:
    # A Range that finds keys counts them, and without an end it finds only the key that it names.
    found = pair.answer.message(2).content(1)
    is_another_key = pair.has_both and bool(found) and pair.lacks(2) and found != pair.asked.content(1)
    uncounted = (pair.answer.has(2) or pair.answer.has(3)) and pair.answer_lacks(4)
    return pair.lacks(1) or _ends_no_range(pair) or is_another_key or uncounted or pair.asked.unsigned(3) > _LEAST_ID


def _is_no_put(pair: _Roundtrip) -> bool:
    changed_nothing = pair.has_both and pair.revision <= pair.revision_before
    return (
        pair.lacks(1)
        or _ends_a_prefix(pair)
        or changed_nothing
        or (pair.answer.has(2) and pair.lacks(4))
        or _is_a_known_read(pair)
    )


def _is_a_known_read(pair: _Roundtrip) -> bool:
    """When nothing is found, only its key tells a Range from a DeleteRange. These are read so all day.

    One is the key of a health check. With the other, kube-apiserver asks for the current revision.
    """
    key = pair.asked.content(1)
    asks_for_revision = key.startswith(b"/registry/") and pair.asked.unsigned(3) == 1
    is_known = key.rpartition(b"/")[2] == b"health" or asks_for_revision
    return is_known and pair.lacks(2) and pair.has_both and pair.answer_lacks(2)


def _is_no_delete(pair: _Roundtrip) -> bool:
    return pair.lacks(1) or _ends_no_range(pair) or pair.answer.unsigned(2) > _LEAST_ID or _is_a_known_read(pair)


def _is_no_unlock(pair: _Roundtrip) -> bool:
    """A lock's key ends with its lease's id."""
    return pair.lacks(1) or (pair.has_request and pair.asked.intact and not _LOCK_KEY.search(pair.asked.content(1)))


def _is_no_leader(pair: _Roundtrip) -> bool:
    is_elsewhere = pair.has_both and not pair.answer.message(2).content(1).startswith(pair.asked.content(1) + b"/")
    return pair.lacks(1) or pair.answer_lacks(2) or is_elsewhere


def _is_no_grant(pair: _Roundtrip) -> bool:
    is_shorter = pair.has_both and pair.answer.signed(3) < pair.asked.signed(1)
    is_another = pair.has_both and pair.asked.has(2) and pair.asked.signed(2) != pair.answer.signed(2)
    is_not_etcds_choice = pair.has_both and not pair.asked.has(2) and pair.answer.unsigned(2) < _LEAST_ID
    too_long = pair.asked.unsigned(1) > _LEAST_ID * 4
    return too_long or is_shorter or is_another or is_not_etcds_choice or pair.answer_lacks(2) or pair.answer_lacks(3)


def _is_of_no_lease(pair: _Roundtrip) -> bool:
    is_another = pair.has_both and pair.asked.signed(1) != pair.answer.signed(2)
    # That id marks a progress report to all of a stream's watches.
    return pair.lacks(1) or pair.answer_lacks(2) or is_another or pair.answer.signed(2) == -1


def _is_no_change_of_members(pair: _Roundtrip) -> bool:
    return (pair.has_request and pair.asked.unsigned(1) < _LEAST_ID) or pair.answer_lacks(2)


def _is_not_nameless(pair: _Roundtrip) -> bool:
    """Users and roles have short names that are no paths, a hash has 32 bits, and a Downgrade gets a version."""
    name, second = pair.asked.content(1), pair.asked.content(2)
    is_downgrade = pair.asked.unsigned(1) > 0
    is_no_downgrade = is_downgrade and (pair.asked.unsigned(1) > 2 or pair.answer_lacks(2))
    is_no_name = name.startswith(b"/") or not name.isascii() or len(name + second) > _LONGEST_NAME
    return is_no_name or is_no_downgrade or _is_a_known_read(pair) or pair.answer.unsigned(2) >= _LEAST_ID


# What rules a method out, although its shapes fit.
_OBJECTIONS: dict[str, Callable[[_Roundtrip], bool]] = {
    "": _is_not_nameless,
    _RANGE: _is_no_range,
    _PUT: _is_no_put,
    _DELETE: _is_no_delete,
    api.KV + "Txn": lambda pair: pair.has_request and not any(map(pair.asked.has, (1, 2, 3))) and pair.answer_lacks(2),
    api.KV + "Compact": lambda pair: pair.asked.signed(1) > (pair.revision if pair.has_answer else _LEAST_ID << 8),
    api.WATCH: lambda pair: (pair.lacks(1) and pair.lacks(2) and pair.lacks(3)) or pair.answer.signed(2) > _LEAST_ID,
    api.LEASE + "LeaseGrant": _is_no_grant,
    api.LEASE + "LeaseRevoke": lambda pair: pair.lacks(1),
    _KEEP_ALIVE: lambda pair: _is_of_no_lease(pair) or pair.answer.signed(3) < 0,
    api.LEASE + "LeaseTimeToLive": lambda pair: _is_of_no_lease(pair) or (
        pair.answer_lacks(4) and pair.answer.signed(3) != -1
    ),
    api.CLUSTER + "MemberList": lambda pair: pair.answer_lacks(2),
    api.CLUSTER + "MemberAdd": lambda pair: pair.lacks(1) or pair.answer_lacks(3),
    api.CLUSTER + "MemberRemove": _is_no_change_of_members,
    api.CLUSTER + "MemberUpdate": lambda pair: _is_no_change_of_members(pair) or pair.lacks(2),
    api.CLUSTER + "MemberPromote": _is_no_change_of_members,
    api.MAINTENANCE + "Status": lambda pair: pair.answer_lacks(2) or pair.answer_lacks(3),
    api.MAINTENANCE + "HashKV": lambda pair: pair.answer_lacks(2) or pair.answer.unsigned(2) >= _LEAST_ID,
    # Its answer has no header.
    api.MAINTENANCE + "MoveLeader": lambda pair: pair.has_answer or pair.lacks(1),
    api.LOCK + "Lock": lambda pair: pair.lacks(1) or pair.answer_lacks(2),
    api.LOCK + "Unlock": _is_no_unlock,
    api.ELECTION + "Campaign": lambda pair: pair.lacks(1) or pair.answer_lacks(2),
    api.ELECTION + "Proclaim": lambda pair: pair.lacks(1),
    api.ELECTION + "Resign": lambda pair: pair.lacks(1),
    api.ELECTION + "Leader": _is_no_leader,
    api.ELECTION + "Observe": _is_no_leader,
}  # fmt: skip


def has_header(response: bytes) -> bool:
    """Every answer of etcd's begins with the ids of its cluster and member, and a term."""
    header = Message(response).content(1)
    ids = Message(header)
    assert isinstance(_HEADER.kind, Shape)
    fits = response.startswith(b"\x0a") and _HEADER.kind.accounts_for(header, True)
    return bool(fits) and min(ids.unsigned(1), ids.unsigned(2)) > _LEAST_ID and ids.has(4)


def guess(glimpses: Glimpses, is_etcd: bool) -> Guess | None:
    """`is_etcd`: the server is known to be one."""
    request, response = glimpses.request, glimpses.response
    if response is not None and not has_header(response.message):
        return None
    asked, answer = (Message(one.message if one else b"") for one in (request, response))
    for message, glimpse in ((asked, request), (answer, response)):
        message.intact &= glimpse is None or glimpse.is_whole
    pair = _Roundtrip(asked, answer, request is not None, response is not None, glimpses.progress)
    scores = [
        (method, fits[0] + fits[1])
        for method, shapes in _CANDIDATES
        if (method in _STREAMS or not glimpses.is_stream)
        and min(fits := [_fit(shapes[0], request), _fit(shapes[1], response)]) >= 0
        and not (method in _OBJECTIONS and _OBJECTIONS[method](pair))
    ]
    best = max((score for _, score in scores), default=-1)
    suspects = frozenset(method for method, score in scores if score > best - _CLEAR_LEAD)
    # Other services can share etcd's port, so a request counts alone only if it has some structure.
    if not suspects or (response is None and best < (_CLEAR_LEAD if is_etcd else _PROOF)):
        return None
    return Guess(suspects, _PUT if _is_like_a_put(pair) else "")


def _fit(shape: Shape, glimpse: Glimpse | None) -> int:
    count = 0 if glimpse is None else shape.accounts_for(*glimpse)
    return -1 if count is None else count


def _is_like_a_put(pair: _Roundtrip) -> bool:
    """It has the very next revision, and its second field looks nothing like its first."""
    key, value = pair.asked.content(1), pair.asked.content(2)
    return pair.has_both and pair.revision == pair.revision_before + 1 and bool(value) and key[:2] != value[:2]
