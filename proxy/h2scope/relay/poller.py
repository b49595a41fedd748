"""The sockets of all relayed connections behind one descriptor, which trio can wait on."""

import select
import selectors
from typing import Any, Final

READ: Final = 1
WRITE: Final = 4
ERROR: Final = 8
# The interest of a socket that is only watched for a hang-up. Only epoll can do that.
HANG_UP: Final = 16


class PortablePoller:
    """`select.epoll`'s interface, for systems without it."""

    def __init__(self) -> None:
        self._selector: Any = selectors.DefaultSelector()
        self.fileno = self._selector.fileno
        self.close = self._selector.close

    def register(self, fd: int, interest: int) -> None:
        if events := _selector_events(interest):
            self._selector.register(fd, events)

    def unregister(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def modify(self, fd: int, interest: int) -> None:
        self.unregister(fd)
        self.register(fd, interest)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, (READ if events & selectors.EVENT_READ else 0) | (WRITE if events & selectors.EVENT_WRITE else 0))
            for key, events in self._selector.select(timeout)
        ]


def _selector_events(interest: int) -> int:
    return (selectors.EVENT_READ if interest & READ else 0) | (selectors.EVENT_WRITE if interest & WRITE else 0)


def new_poller() -> Any:
    return select.epoll() if hasattr(select, "epoll") else PortablePoller()
