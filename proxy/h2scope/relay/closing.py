"""Closing a socket without losing what was written to it."""

import contextlib
import fcntl
import socket
import struct
import termios

import trio

from h2scope.relay.leg import Leg

# How long a peer may take nothing before what is left for it is given up.
_STALLED = 30.0
_LAST_WORDS = 2.0


def close_now(leg: Leg, reset: bool) -> bool:
    """False if that could lose data. A reset discards what is unsent, and so does closing with data unread."""
    if leg.write_error is None and (leg.backlog or (_unacknowledged(leg) if reset else not leg.at_end)):
        return False
    _close(leg, reset)
    return True


async def close_gently(leg: Leg, reset: bool) -> None:
    try:
        while leg.backlog:
            with trio.move_on_after(_STALLED) as waiting:
                await trio.lowlevel.wait_writable(leg.fd)
            if waiting.cancelled_caught:
                reset = True
                return
            leg.flush()
        with trio.move_on_after(_STALLED), contextlib.suppress(OSError):
            if reset:
                while _unacknowledged(leg) and not leg.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    await trio.sleep(0.01)
            elif not leg.at_end:
                leg.shut_down(abruptly=False)
                await _discard_input(leg)
    finally:
        _close(leg, reset)


async def _discard_input(leg: Leg) -> None:
    while True:
        with trio.move_on_after(_LAST_WORDS):
            while True:
                await trio.lowlevel.wait_readable(leg.fd)
                with contextlib.suppress(BlockingIOError):
                    if not leg.recv(65_536):
                        return
        if not _unacknowledged(leg):
            return


def _unacknowledged(leg: Leg) -> bool:
    if leg.socket.family == socket.AF_UNIX:
        return False
    try:
        return bool(struct.unpack("i", fcntl.ioctl(leg.fd, termios.TIOCOUTQ, bytes(4)))[0])
    except OSError:
        return False


def _close(leg: Leg, reset: bool) -> None:
    with contextlib.suppress(OSError):
        if reset:
            leg.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    leg.socket.close()
