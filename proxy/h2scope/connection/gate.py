"""The way out toward one side. Every byte passes a `Gate`; byte-level faults put a `Shaper` in front of it."""

from collections.abc import Callable

from h2scope.connection.edit.order import Order
from h2scope.connection.edit.shaper import Shaper


class Gate:
    def __init__(self) -> None:
        self.shaper: Shaper | None = None
        # Set while an editor takes frames and has changed none.
        self.order: Order | None = None
        # What is pushed meanwhile has already gone round it.
        self.is_bypassed = False
        self._ready: list[bytes] = []
        self._shut = False

    def push(self, data: bytes, now: float) -> None:
        if self.is_bypassed:
            return
        order = self.order
        if order is not None:
            data = order.write(data)
        if self._shut or not data:
            return
        shaper = self.shaper
        if shaper is None:
            self._ready.append(data)
        else:
            shaper.push(data, now)
            self.advance(now)

    def end_order(self, with_unwritten: bool, now: float) -> None:
        """Let go of what waited for its turn, and `with_unwritten` also of the frames that it waited for."""
        order, self.order = self.order, None
        if order is not None:
            self.push(order.rest(with_unwritten), now)

    def take(self) -> bytes:
        ready = self._ready
        if not ready:
            return b""
        if len(ready) == 1:
            return ready.pop()
        self._ready = []
        return b"".join(ready)

    def shape(self) -> Shaper:
        if self.shaper is None:
            self.shaper = Shaper()
        return self.shaper

    def advance(self, now: float) -> None:
        shaper = self.shaper
        if shaper is not None:
            self._ready += shaper.release(now)
            shaper.tell_passed(now)
            if shaper.spent():
                self.shaper = None

    def is_clear(self) -> bool:
        """Whether what is pushed goes out at once."""
        return self.shaper is None and not self._shut

    def is_idle(self) -> bool:
        """Whether bytes that went round it would arrive just as if they had been pushed."""
        return self.is_clear() and self.order is None and not self._ready

    def once_passed(self, action: Callable[[float], None], now: float) -> None:
        """Call it, with the time, once all that has been pushed has gone out. A shut gate never does."""
        if self.shaper is not None and self.shaper.holding():
            self.shaper.once_passed(action)
        elif not self._shut:
            action(now)

    def shaped_bytes(self) -> int:
        return 0 if self.shaper is None else self.shaper.queued

    def full(self) -> bool:
        """The sender should not be read until a fault lets some of its bytes go."""
        return self.shaper is not None and self.shaper.full()

    def seal(self) -> None:
        """What has been pushed still goes, in its time; nothing else will."""
        self._shut = True

    def shut(self) -> None:
        """What is ready still goes; nothing else will."""
        self.seal()
        self.shaper = None
