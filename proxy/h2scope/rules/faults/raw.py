"""The faults that act on the socket, whatever it carries."""

from typing import Literal

from h2scope.events import Side
from h2scope.rules.faults.base import BaseFault, Target
from h2scope.rules.forms import HexBytes
from h2scope.state.units import Size


class CloseConnection(BaseFault, kw_only=True, frozen=True):
    """End the connection."""

    name = "close"
    main_argument = "how"
    how: Literal["fin", "reset"] = "fin"
    after_bytes: Size | None = None
    to: Side = "client"

    def apply(self, target: Target) -> None:
        target.close(self.how, self.after_bytes or 0, self.to)

    def withholds(self, stream_id: int) -> bool | None:
        return None if self.after_bytes else True

    def bars(self, later: BaseFault) -> str | None:
        return "can never run: it follows `close`" if self.after_bytes is None else None


class Prepend(BaseFault, kw_only=True, frozen=True):
    """Send bytes ahead of the client's first."""

    name, moments = "prepend", ("connect",)
    main_argument = "hex"
    hex: HexBytes

    def apply(self, target: Target) -> None:
        target.prepend(self.hex)
