"""Listening and dialling."""

import contextlib
import errno
import os
import socket
import stat
from dataclasses import dataclass, field
from typing import Any

import trio

from h2scope.config.address import Address
from h2scope.config.errors import ConfigError
from h2scope.transport import reason

# The failures that are this process's or this machine's, not a peer's.
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_BACKLOG = 4096
# (family, socket address)
Endpoint = tuple[int, Any]


def listen_on(address: Address, option: str) -> list[socket.socket]:
    """One socket for each address that the name has, all on one port."""
    sockets: list[socket.socket] = []
    try:
        if address.path is not None:
            return [_listen_unix(address.path)]
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        endpoints = sorted({(family, endpoint) for family, _, _, _, endpoint in found})
        for family, (host, port, *rest) in endpoints:
            port = sockets[0].getsockname()[1] if sockets else port
            try:
                both = family == socket.AF_INET6 and host == "::"
                sockets.append(
                    socket.create_server((host, port, *rest), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
                )
            except OSError as error:
                # `localhost` can name ::1 on a machine without IPv6.
                if not sockets or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    except (OSError, ValueError) as error:
        for sock in sockets:
            sock.close()
        hint = f"; choose another with {option}" if getattr(error, "errno", None) == errno.EADDRINUSE else ""
        raise ConfigError(f"cannot listen on {address} ({option}): {reason(error).lower()}{hint}") from None
    for sock in sockets:
        sock.setblocking(False)
    return sockets


def stop_listening(sock: socket.socket) -> None:
    if sock.fileno() >= 0 and sock.family == socket.AF_UNIX:
        with contextlib.suppress(OSError):
            os.unlink(sock.getsockname())
    sock.close()


def address_text(endpoint: Any) -> str:
    if not isinstance(endpoint, tuple):
        return f"unix:{os.fsdecode(endpoint or '')}"
    return str(Address(endpoint[0].removeprefix("::ffff:"), endpoint[1]))


def tune(sock: socket.socket, keepalive: float) -> None:
    sock.setblocking(False)
    if sock.family == socket.AF_UNIX:
        return
    with contextlib.suppress(OSError):  # it may have been reset already; the first read will say so
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if keepalive:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            seconds = min(32_767, max(1, round(keepalive)))
            for name, value in (("TCP_KEEPIDLE", seconds), ("TCP_KEEPINTVL", min(seconds, 15)), ("TCP_KEEPCNT", 8)):
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _listen_unix(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            if stat.S_ISSOCK(os.stat(path).st_mode) and caller.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)  # left by a process that died
        sock.bind(path)
        # Private before anyone can connect: the listener may lend a client certificate.
        os.chmod(path, 0o600)
        sock.listen(_BACKLOG)
        sock.setblocking(False)
    except OSError:
        sock.close()
        raise
    return sock


@dataclass
class _Lookup:
    started: float
    done: trio.Event = field(default_factory=trio.Event)
    endpoints: list[Endpoint] = field(default_factory=list)
    error: str = ""


class Dialer:
    """Resolves the name again for every new connection. Those that come together share one look-up."""

    def __init__(self, address: Address, timeout: float, nursery: trio.Nursery) -> None:
        self._address = address
        self._timeout = timeout
        self._nursery = nursery
        self._lookup: _Lookup | None = None
        # A resolver that hangs keeps its thread, so it gets a few of its own and no more.
        self._threads = trio.CapacityLimiter(8)

    async def dial(self) -> socket.socket:
        deadline = trio.current_time() + self._timeout
        endpoints: list[Endpoint] = []
        with trio.move_on_at(deadline):
            endpoints = await self._resolve()
        failure: OSError = socket.gaierror(socket.EAI_AGAIN, "name resolution timed out")
        for index, (family, endpoint) in enumerate(endpoints):
            failure = TimeoutError(errno.ETIMEDOUT, "timed out")
            try:
                with trio.move_on_after(max(0.0, deadline - trio.current_time()) / (len(endpoints) - index)):
                    return await _connect(family, endpoint)
            except OSError as error:
                failure = error
        raise failure

    async def _resolve(self) -> list[Endpoint]:
        if self._address.path is not None:
            return [(socket.AF_UNIX, self._address.path)]
        with contextlib.suppress(socket.gaierror):
            return self._getaddrinfo(socket.AI_NUMERICHOST)
        lookup = self._lookup
        if lookup is None or lookup.done.is_set() or trio.current_time() - lookup.started > self._timeout:
            lookup = self._lookup = _Lookup(trio.current_time())
            self._nursery.start_soon(self._look_up, lookup)
        await lookup.done.wait()
        if lookup.error:
            raise socket.gaierror(socket.EAI_FAIL, lookup.error)
        return lookup.endpoints

    async def _look_up(self, lookup: _Lookup) -> None:
        try:
            with trio.move_on_after(self._timeout):
                lookup.endpoints = await trio.to_thread.run_sync(
                    self._getaddrinfo, 0, abandon_on_cancel=True, limiter=self._threads
                )
        except (OSError, RuntimeError) as error:
            lookup.error = f"name resolution failed: {reason(error)}"
        lookup.done.set()

    def _getaddrinfo(self, flags: int) -> list[Endpoint]:
        found = socket.getaddrinfo(self._address.host, self._address.port, type=socket.SOCK_STREAM, flags=flags)
        return [(family, endpoint) for family, _, _, _, endpoint in found]


async def _connect(family: int, endpoint: Any) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        while (code := sock.connect_ex(endpoint)) == errno.EAGAIN and family == socket.AF_UNIX:
            await trio.sleep(0.01)  # its backlog is full, and there is nothing to wait on
        if code == errno.EINPROGRESS:
            await trio.lowlevel.wait_writable(sock)
            # Raises if the dial failed. Unlike SO_ERROR, it leaves an answer that was followed by a reset to be read.
            with contextlib.suppress(BlockingIOError):
                sock.recv(1, socket.MSG_PEEK)
        elif code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock
