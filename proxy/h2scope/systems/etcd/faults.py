"""The faults that need to understand etcd's messages."""

from functools import partial

from h2scope.rules.faults.base import BaseFault, Target
from h2scope.rules.forms import Positive
from h2scope.systems.etcd import api
from h2scope.wire.protobuf import bytes_field

_RESPONSE = api.METHODS[api.WATCH][1]
_HEADER_FIELDS = ("header.cluster_id", "header.member_id", "header.raft_term")


class Compact(BaseFault, kw_only=True, frozen=True):
    """Cancel this etcd watch, as etcd does when the events that it needs have been compacted."""

    name, moments, subject, needs = "compact", ("response_message",), "message", "h2"
    method, main_argument = api.WATCH, "revision"
    revision: Positive | None = None

    def suits(self, message: bytes) -> bool:
        # A progress notification for the whole stream belongs to no watch.
        return _read(message, "watch_id") != -1 and not _read(message, "canceled")

    def apply(self, target: Target) -> None:
        message = target.message
        # etcd leaves the revision out of this message's header.
        fields = {path: value for path in (*_HEADER_FIELDS, "watch_id") if (value := _read(message, path))}
        fields |= {"canceled": True, "compact_revision": self.revision or _read(message, "header.revision") or 1}
        cancellation = _RESPONSE.rewrite(bytes_field(_RESPONSE.fields["header"].number, b""), fields)
        target.replace(*([message] if _read(message, "created") else []), cancellation)
        target.sift(partial(_passes, _read(message, "watch_id")))

    def bars(self, later: BaseFault) -> str | None:
        return "cannot follow `compact`" if later.subject == "message" else None


def _read(message: bytes, path: str) -> object:
    return next(iter(_RESPONSE.values(message, path)), 0)


def _passes(cancelled_id: object, message: bytes) -> bool | None:
    """The upstream goes on serving the watch, until the client cancels it too. Then its id is free again."""
    if _read(message, "watch_id") != cancelled_id:
        return True
    return None if _read(message, "canceled") or _read(message, "created") else False
