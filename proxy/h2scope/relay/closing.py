"""Closing a socket without losing what was written to it, and without waiting for a peer that is gone."""

import contextlib
import fcntl
import socket
import struct
import sys
import termios

from h2scope.relay.errands import TIMED_OUT, Allowance, Errand, Wait
from h2scope.relay.leg import RESET_PATIENCE, Leg
from h2scope.relay.poller import WRITE

# How long a peer may take nothing before what is left for it is given up.
_STALLED = 30.0
_LAST_WORDS = 2.0
_FIRST_LOOK = 0.01
_SO_NWRITE = 0x1024  # macOS has this in place of TIOCOUTQ
_NO_LINGER = struct.pack("ii", 1, 0)


def close_now(leg: Leg, reset: bool) -> bool:
    """False if that could lose data. A reset discards what is unsent, and so does closing with data unread."""
    if leg.write_error is None and (leg.backlog or (_unacknowledged(leg) if reset else not leg.at_end)):
        return False
    _close(leg, reset)
    return True


def close_gently(leg: Leg, reset: bool) -> Errand[None]:
    try:
        while leg.backlog:
            left = _unacknowledged(leg)
            timed_out = (yield Wait(Allowance(RESET_PATIENCE if reset else _STALLED), (leg.fd,), WRITE)) == TIMED_OUT
            # A socket counts as writable only once much of its buffer is free, so a slow peer may well be reading.
            if timed_out and _unacknowledged(leg) >= left:
                reset = True
                return
            leg.flush()
        if reset:
            yield from _await_delivery(leg)
        elif not leg.at_end:
            leg.shut_down(abruptly=False)
            yield from _discard_input(leg)
    finally:
        _close(leg, reset)


def _await_delivery(leg: Leg) -> Errand[None]:
    """No event says that all has been acknowledged, so this looks, and ever less often while nothing moves."""
    left, pause = _unacknowledged(leg), _FIRST_LOOK
    while left and pause < RESET_PATIENCE:
        yield Wait(Allowance(pause))
        before, left = left, _unacknowledged(leg)
        pause = _FIRST_LOOK if left < before else 2 * pause


def _discard_input(leg: Leg) -> Errand[None]:
    for _ in range(round(_STALLED / _LAST_WORDS)):
        allowance = Allowance(_LAST_WORDS)
        while allowance.seconds > 0:
            yield Wait(allowance, (leg.fd,))
            try:
                if not leg.recv(65_536):
                    return
                allowance.seconds -= _FIRST_LOOK  # or a peer that never pauses would never use it up
            except BlockingIOError:
                pass
            except OSError:
                return
        if not _unacknowledged(leg):
            return


def _unacknowledged(leg: Leg) -> int:
    """Bytes that may still reach the peer. Where the system does not say, there may be some."""
    try:
        # Raises once the connection has been reset. Its count then stays above 0 for ever.
        if not isinstance(leg.socket.getpeername(), tuple):
            return 0  # a Unix socket's writes are in the peer's buffer at once
    except OSError:
        return 0
    try:
        if sys.platform == "darwin":
            return leg.socket.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        return int(struct.unpack("i", fcntl.ioctl(leg.fd, termios.TIOCOUTQ, bytes(4)))[0])
    except OSError:
        return 1


def _close(leg: Leg, reset: bool) -> None:
    if reset:
        with contextlib.suppress(OSError):
            leg.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    leg.close()
