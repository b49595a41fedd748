"""The faults that change one gRPC message."""

from collections.abc import Iterator

from h2scope.rules.faults.base import MESSAGE_MOMENTS, BaseFault, Target
from h2scope.state.units import Size
from h2scope.wire import grpc


class Drop(BaseFault, kw_only=True, frozen=True):
    """Lose this message, or the client's GOAWAY."""

    name, moments, subject, needs = "drop", (*MESSAGE_MOMENTS, "client_goaway"), "message", "h2"

    def apply(self, target: Target) -> None:
        target.keep(0)

    def bars(self, later: BaseFault) -> str | None:
        return "can never run: the message was dropped" if later.subject == "message" else None


class Truncate(BaseFault, kw_only=True, frozen=True):
    """Pass only the length prefix and the start of this message."""

    name, moments, subject, needs = "truncate", MESSAGE_MOMENTS, "message", "h2"
    main_argument = "bytes"
    bytes: Size

    def apply(self, target: Target) -> None:
        target.keep(grpc.PREFIX_SIZE + self.bytes)

    def bars(self, later: BaseFault) -> str | None:
        return "cannot follow `truncate`" if later.subject == "message" else None


class Set(BaseFault, kw_only=True, frozen=True):
    """Rewrite scalar fields of a message whose layout is known."""

    name, moments, subject, needs = "set", MESSAGE_MOMENTS, "message", "h2"
    # In a rule file the fields stand directly under `set`.
    values: dict[str, str]

    def apply(self, target: Target) -> None:
        target.rewrite()

    def writes(self) -> dict[str, str]:
        return self.values

    def problems(self) -> Iterator[str]:
        if not self.values:
            yield "`set` names no field"
