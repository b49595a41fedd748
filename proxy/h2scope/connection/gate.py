"""The way out toward one side. Every byte passes a `Gate`; byte-level faults put a `Shaper` in front of it."""

from h2scope.connection.edit.shaper import Shaper


class Gate:
    def __init__(self) -> None:
        self.shaper: Shaper | None = None
        self._ready: list[bytes] = []
        self._shut = False

    def push(self, data: bytes, now: float) -> None:
        if self._shut or not data:
            return
        shaper = self.shaper
        if shaper is None:
            self._ready.append(data)
        else:
            shaper.push(data, now)
            self.advance(now)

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
            if shaper.spent():
                self.shaper = None

    def full(self) -> bool:
        """The sender should not be read until a fault lets some of its bytes go."""
        return self.shaper is not None and self.shaper.full()

    def shut(self) -> None:
        """What is ready still goes; nothing else will."""
        self._shut = True
        self.shaper = None
