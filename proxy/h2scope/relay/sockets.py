"""Listening sockets, socket options and addresses."""

import contextlib
import errno
import os
import socket
import stat
from ipaddress import ip_address
from typing import Any

from h2scope.config.address import Address
from h2scope.config.errors import ConfigError
from h2scope.transport import reason

# The failures that are this process's or this machine's, not a peer's.
EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_BACKLOG = 4096
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# The idle time, which macOS names otherwise; the interval; and the count.
_KEEPALIVE_OPTIONS = (
    getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)),
    getattr(socket, "TCP_KEEPINTVL", None),
    getattr(socket, "TCP_KEEPCNT", None),
)
# (family, socket address)
Endpoint = tuple[int, Any]
Option = tuple[int, int, int]
# Without the file objects and enums of `socket.socket`.
Socket = socket.SocketType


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


def accept(listening: socket.socket, family: int) -> tuple[Socket, str]:
    """`socket.accept` is this and a wrapper around the result, which costs more than the system call."""
    raw: Any = listening
    fd, address = raw._accept()
    accepted = Socket(family, socket.SOCK_STREAM, 0, fd)
    accepted.setblocking(False)
    return accepted, address_text(address)


def address_text(endpoint: Any) -> str:
    if not isinstance(endpoint, tuple):
        return f"unix:{os.fsdecode(endpoint or '')}"
    host = endpoint[0].removeprefix("::ffff:")
    return f"[{host}]:{endpoint[1]}" if ":" in host else f"{host}:{endpoint[1]}"


def reaches(endpoint: Endpoint, listening: socket.socket) -> bool:
    """Whether dialling `endpoint` arrives at this listening socket."""
    family, wanted = endpoint
    bound = listening.getsockname()
    if isinstance(wanted, str) or isinstance(bound, str):
        return (
            isinstance(wanted, str) and isinstance(bound, str) and os.path.realpath(wanted) == os.path.realpath(bound)
        )
    if wanted[1] != bound[1]:
        return False
    host = wanted[0].removeprefix("::ffff:")
    host = _LOOPBACK_OF.get(host, host)
    if bound[0] == "::" or (bound[0] == "0.0.0.0" and ":" not in host):
        return _is_local(family, wanted)
    return bool(host == bound[0])


def _is_local(family: int, wanted: Any) -> bool:
    """A datagram socket chooses its source address without sending, and for a local address that is the same one."""
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as asker:
            asker.connect(wanted)
            source = asker.getsockname()[0].removeprefix("::ffff:")
            return source == asker.getpeername()[0].removeprefix("::ffff:") or ip_address(source).is_loopback
    except OSError:
        return False


def tcp_options(keepalive: float) -> list[Option]:
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    if keepalive:
        seconds = min(32_767, max(1, round(keepalive)))
        values = zip(_KEEPALIVE_OPTIONS, (seconds, min(seconds, 15), 8), strict=True)
        options += [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
        options += [(socket.IPPROTO_TCP, option, value) for option, value in values if option is not None]
    return options


def tune(sock: Socket, options: list[Option]) -> None:
    """Accepted sockets inherit these from their listener."""
    try:
        for level, option, value in options:
            sock.setsockopt(level, option, value)
    except OSError:
        pass  # a Unix socket needs none, and the first read tells of one that was reset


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
