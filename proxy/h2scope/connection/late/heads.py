"""What can be made of a header block in which some fields refer to table entries that were added unseen."""

import re
from itertools import pairwise
from typing import NamedTuple

from h2scope.wire import codes, grpc
from h2scope.wire.header_table import UNSEEN_NAME, UNSEEN_VALUE
from h2scope.wire.headers import Field, Head

GRPC_TYPE: Field = (b"content-type", b"application/grpc", False)
_NOTHING: Field = (b"", b"", False)
_PSEUDO_HEADERS = 4
_MOST_NAMES = 64
# A value that gives its header's name away. A timeout is not taken from something as common as `5m`.
_TELLING_VALUES = (
    (b"grpc-timeout", re.compile(rb"[0-9]{3,8}[mun]|[0-9]{1,8}S")),
    (b"traceparent", re.compile(rb"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")),
)
_GRPC_PATH = re.compile(rb"/(?:\w+\.)+[A-Z]\w*/[A-Za-z]\w*")
_STATUS = re.compile(rb"[0-9]|1[0-6]")
_SENTENCE = re.compile(rb"[ -~]*?[A-Za-z:](?: |%20)[a-z][ -~]*")


class PartialRequest(NamedTuple):
    head: Head
    # If its path is unknown: the unseen entries among which it is. Requests that share them have the same method.
    mark: tuple[bytes, ...] | None


class PartialAnswer(NamedTuple):
    head: Head
    is_status_inferred: bool = False
    # If its status is unknown: the unseen entry that probably holds it.
    mark: bytes = b""


def _is_known(field: Field) -> bool:
    return not field[0].startswith(UNSEEN_NAME)


def _partial(fields: list[Field]) -> Head:
    head = Head(fields)
    head.is_partial, head.size, head.names = True, 0, []
    return head


def read_request(head: Head, software: str) -> PartialRequest:
    """`software` is the connection's latest user agent. A request with neither a path nor a type is taken for gRPC."""
    if all(map(_is_known, head.fields)):
        return PartialRequest(head, None)
    fields = [field for field in head.fields if _is_known(field)]
    for name, value, _ in head.fields:
        if name.startswith(UNSEEN_NAME):
            fields += [(told, value, False) for told, form in _TELLING_VALUES if form.fullmatch(value)]
    is_grpc = not head.content_type and head.verb in (b"POST", b"")
    if is_grpc and (not head.target or _GRPC_PATH.fullmatch(head.target)):
        fields.append(GRPC_TYPE)
    known = _partial(fields)
    known.software = known.software or software
    mark = tuple(field[0] for field in head.fields[:_PSEUDO_HEADERS] if not _is_known(field))
    return PartialRequest(known, None if head.target else mark)


class Answers:
    """Of one connection. A sender names a new value by an old entry's name, so such names have to be inferred."""

    def __init__(self) -> None:
        # The unseen names that came in heads of responses. None of them is that of the status.
        self._ordinary: set[bytes] = set()

    def read(self, head: Head, ends: bool, is_grpc: bool) -> PartialAnswer:
        unseen = [field for field in head.fields if not _is_known(field)]
        if not unseen:
            return PartialAnswer(head)
        fields = [field for field in head.fields if _is_known(field)]
        if is_grpc and not head.content_type and head.http_status in (0, 200):
            fields.append(GRPC_TYPE)
        known = _partial(fields)
        if head.http_status and not ends:
            if len(self._ordinary) > _MOST_NAMES:
                self._ordinary.clear()
            self._ordinary.update(field[0] for field in unseen)
            return PartialAnswer(known)
        if head.http_status and not (is_grpc and head.http_status == 200):
            return PartialAnswer(known)
        # Without `ends`, it is the HTTP status that is unseen.
        known.status = head.status if head.status >= 0 else codes.UNSEEN
        return self._read_trailers(head, known) if ends and is_grpc else PartialAnswer(known)

    def _read_trailers(self, head: Head, known: Head) -> PartialAnswer:
        place = self._place_of_status(head)
        status, message = [*head.fields[place:], _NOTHING, _NOTHING][:2]
        is_inferred = self._is_new_value(status) and _STATUS.fullmatch(status[1]) is not None
        if is_inferred:
            known.status = int(status[1])
        # Any other trailer may hold a secret, so without a status of failure only plain words pass for a message.
        has_failed = known.status not in (codes.OK, codes.UNSEEN)
        if not known.message and self._is_new_value(message) and (has_failed or _SENTENCE.fullmatch(message[1])):
            known.message = "" if known.status == codes.OK else grpc.decode_status_text(message[1])
        return PartialAnswer(known, is_inferred, status[0] if known.status == codes.UNSEEN else b"")

    def _place_of_status(self, head: Head) -> int:
        """Servers send it ahead of other trailers, and its message next. With no body, the usual head comes first."""
        fields, first = head.fields, 2 if head.http_status else 0
        for place, (field, after) in enumerate(pairwise([*fields, _NOTHING])):
            is_error = self._is_new_value(field) and _STATUS.fullmatch(field[1]) and _SENTENCE.fullmatch(after[1])
            if field[0] == b"grpc-status" or (is_error and head.status < 0):
                return place
        return next((place for place in range(first, len(fields)) if fields[place][0] not in self._ordinary), first)

    def _is_new_value(self, field: Field) -> bool:
        return not _is_known(field) and field[1] != UNSEEN_VALUE and field[0] not in self._ordinary
