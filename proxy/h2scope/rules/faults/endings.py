"""The faults that end a call."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from h2scope.events import Side
from h2scope.rules.faults.base import ONCE_CONNECTED, BaseFault, Target
from h2scope.rules.forms import ErrorCode, StatusCode
from h2scope.wire import codes, grpc
from h2scope.wire.headers import Field

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_METADATA_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_BASE64 = re.compile(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}(==)?|[A-Za-z0-9+/]{3}=?)?")
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "upgrade", "keep-alive", "te")


class ResetStream(BaseFault, kw_only=True, frozen=True):
    """Reset the stream."""

    name, moments, subject, needs, ends = "rst_stream", ONCE_CONNECTED, "stream", "h2", True
    main_argument = "code"
    code: ErrorCode = codes.INTERNAL_ERROR
    to: Side = "client"
    may_have_run: bool = False

    def apply(self, target: Target) -> None:
        target.reset(self.code, self.to)

    def withholds(self, stream_id: int) -> bool:
        return self.to == "client"

    def promise(self) -> str | None:
        refuses = self.code == codes.REFUSED_STREAM and self.to == "client" and not self.may_have_run
        return "REFUSED_STREAM" if refuses else None


class Status(BaseFault, kw_only=True, frozen=True):
    """End the call with this gRPC status."""

    name, moments, subject, needs, ends = "status", ONCE_CONNECTED, "stream", "h2", True
    main_argument = "code"
    code: StatusCode
    message: str = ""
    trailers: dict[str, str] = {}

    def apply(self, target: Target) -> None:
        said = {"grpc-message": grpc.encode_status_text(self.message)} if self.message else {}
        target.finish(_fields({"grpc-status": str(self.code)} | said | self.trailers))

    def problems(self) -> Iterator[str]:
        yield from _header_problems(self.trailers)
        for name, value in self.trailers.items():
            if name.lower() in ("grpc-status", "grpc-message", "content-type"):
                yield f"the trailer {name!r} is one that the fault sets itself"
            if not _METADATA_NAME.fullmatch(name):
                yield f"the trailer {name!r} cannot be gRPC metadata, whose names have only letters, digits and _.-"
            if name.lower().endswith("-bin") and not _BASE64.fullmatch(value):
                yield f"the value of the trailer {name!r} must be base64, since its name ends in -bin"
            if not value.isascii():
                yield f"the value of the trailer {name!r} must be ASCII; gRPC sends other bytes as base64"


class Http(BaseFault, kw_only=True, frozen=True):
    """Answer as a web server would."""

    name, subject, needs, ends, replaces_response = "http", "stream", "http", True, True
    moments = ("request", "request_message", "response", "now", "age", "idle")
    main_argument = "status"
    status: Annotated[int, Meta(ge=200, le=999)]
    headers: dict[str, str] = {}
    body: str = ""

    def apply(self, target: Target) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        if self.body:
            headers.setdefault("content-type", "text/html" if self.body.lstrip().startswith("<") else "text/plain")
        if self.status not in (204, 304):
            headers["content-length"] = str(len(self.body.encode()))
        target.serve(self.status, _fields(headers), self.body.encode())

    def problems(self) -> Iterator[str]:
        yield from _header_problems(self.headers)
        if self.body and self.status in (204, 304):
            yield f"HTTP status {self.status} cannot have a body"


class EndStream(BaseFault, kw_only=True, frozen=True):
    """End the response without trailers."""

    name, moments, subject, needs, ends = "end_stream", ONCE_CONNECTED, "stream", "h2", True

    def apply(self, target: Target) -> None:
        target.finish([])


def _fields(headers: dict[str, str]) -> list[Field]:
    return [(name.lower().encode(), value.encode(), False) for name, value in headers.items()]


def _header_problems(headers: dict[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            yield f"{name!r} is not a valid HTTP header name"
        if not value.isprintable():
            yield f"the value of the header {name!r} has a line break or another character that cannot be printed"
        if name.lower() in _FRAMING_HEADERS:
            yield f"the header {name!r} belongs to the connection; the proxy sets it"
