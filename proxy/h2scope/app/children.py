"""Processes that h2scope starts, and that must not outlive it, with all that they start in turn."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import trio

_POLL_INTERVAL = 0.02
_TIME_TO_LEAVE = 1.0
_PR_SET_CHILD_SUBREAPER = 36
# Those whose exit status a `Popen` is going to collect.
_started: set[int] = set()


class _Relative(NamedTuple):
    pid: int
    parent: int
    group: int
    is_zombie: bool


class Child:
    """`marks` are added to its environment, and tell its orphans from those of another child.

    With `apart` it gets a session of its own and no input, so that a Ctrl-C reaches only h2scope.
    """

    def __init__(
        self, words: Sequence[str], marks: Mapping[str, str], *, apart: bool, stdout: int | None, stderr: int | None
    ) -> None:
        self.popen = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL if apart else None,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **marks},
            start_new_session=apart,
        )
        self._marks = {os.fsencode(f"{name}={value}") for name, value in marks.items()}
        self._target = -self.popen.pid if apart else self.popen.pid
        # If h2scope is killed outright, this shell reads the end of its input.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- {self._target}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _started.update((self.popen.pid, self._guard.pid))

    @property
    def status(self) -> int | None:
        """None while it runs, and minus the signal's number if one ended it."""
        return self.popen.poll()

    async def wait(self) -> int:
        while (status := self.status) is None:
            await trio.sleep(_POLL_INTERVAL)
        return status

    async def end(self) -> None:
        """SIGTERM lets a client give up its leases and locks. SIGKILL follows."""
        with trio.CancelScope(shield=True):
            known: set[int] = set()

            def remaining() -> set[int]:
                known.update(family := self._family(known))
                return family

            await _end_all(remaining)
            if self._target < 0:
                _send([self._target], signal.SIGKILL)  # without /proc, the group is all that is known
            with self._guard:
                self._guard.kill()
            _started.difference_update((self.popen.pid, self._guard.pid))

    def _family(self, known: set[int]) -> set[int]:
        found = {self.popen.pid} if self.status is None else set()
        for one in _descendants():
            is_orphan = one.parent == os.getpid() and one.pid not in _started
            is_kin = one.pid in known or one.parent in found or one.group == -self._target
            if is_kin or (is_orphan and self._marks <= _environment(one.pid)):
                found.add(one.pid)
        return found


def adopt_orphans() -> None:
    """On Linux, a process that a child leaves behind becomes ours, so that it can be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


async def end_orphans() -> None:
    """Those that left their group and dropped their marks. Call it once every `Child` has ended."""
    with trio.CancelScope(shield=True):
        await _end_all(lambda: {one.pid for one in _descendants()})


def bury_orphans() -> None:
    """Collect the exit status of those that have ended by themselves."""
    _descendants()


async def _end_all(remaining: Callable[[], set[int]]) -> None:
    _send(left := remaining(), signal.SIGTERM)
    _send(left, signal.SIGCONT)
    kill_at = trio.current_time() + _TIME_TO_LEAVE
    while left and trio.current_time() < kill_at + _TIME_TO_LEAVE:
        await trio.sleep(2 * _POLL_INTERVAL)
        left = remaining()
        if trio.current_time() >= kill_at:
            _send(left, signal.SIGKILL)


def _send(targets: Iterable[int], number: int) -> None:
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)


def _descendants() -> list[_Relative]:
    """The living ones, parents first. Dead orphans are buried on the way."""
    by_parent: dict[int, list[_Relative]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
                state, parent, group = file.read().rpartition(b")")[2].split()[:3]
                by_parent.setdefault(int(parent), []).append(
                    _Relative(int(name), int(parent), int(group), state == b"Z")
                )
    family = by_parent.pop(os.getpid(), [])
    for one in family:
        family += by_parent.pop(one.pid, [])
        if one.is_zombie and one.parent == os.getpid() and one.pid not in _started:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(one.pid, os.WNOHANG)
    return [one for one in family if not one.is_zombie]


def _environment(pid: int) -> set[bytes]:
    try:
        return set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    except OSError:
        return set()
