"""Fits the default limits to the memory that the process is allowed, so that a crowd cannot get the proxy killed."""

import contextlib
from pathlib import Path

from msgspec import structs

from h2scope.config.load import upstream_of
from h2scope.config.model import Config
from h2scope.state.limits import KIB, MIB, Limits

# The interpreter, the queue of events and the tables of leases and findings.
_FIXED = 104 * MIB
_LEAST_ROOM = 32 * MIB
# A connection's share is above what the benchmark measures. That pays for its smallest buffers, which are counted
# nowhere else, and for the streams that hold a watch, which take 1.8 KiB. A test adds the measured figures up.
_STREAM = 1280
_CONNECTION = 24 * KIB
_TLS_SIDE = 52 * KIB
# The cgroup controller, where it is mounted, and its file: version 2, and version 1.
_LIMIT_FILES = (("", "sys/fs/cgroup", "memory.max"), ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes"))


def memory_limit(root: Path = Path("/")) -> int | None:
    """That of its container or its systemd unit."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        groups = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
        for controller, mount, name in _LIMIT_FILES:
            group = Path(groups.get(controller, "/")).relative_to("/")
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                    found.append(int((root / mount / folder / name).read_text()))
    return min(found, default=None)


def fitted_limits(config: Config, memory: int | None) -> Limits:
    """A limit that the user has changed stays as it is."""
    limits, usual = config.limits, Limits()
    if memory is None:
        return limits
    room = max(_LEAST_ROOM, memory - _FIXED - limits.history - 3 * limits.log_buffer)
    buffers = min(usual.total_buffer_bytes, room // 4)
    room -= buffers * 3 // 2  # growing them leaves gaps
    tls_sides = max(bool(listener.listen_cert) + upstream_of(listener).tls for listener in config.listeners)
    each = _CONNECTION + tls_sides * _TLS_SIDE
    # Calls that are not followed still work, and clients that are refused do not. So connections come first.
    connections = min(usual.connections, room * 3 // 4 // each)
    streams = min(usual.total_streams, (room - connections * each) // _STREAM)
    fitting = {"total_buffer_bytes": buffers, "connections": connections, "total_streams": streams}
    return structs.replace(
        limits, **{name: value for name, value in fitting.items() if getattr(limits, name) == getattr(usual, name)}
    )
