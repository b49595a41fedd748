"""A real etcd whose syncs to disk can be made slow while it runs."""

import contextlib

from tests.support import programs
from tests.support.etcd import Etcd


def etcd_with_a_slow_disk(seconds):
    """strace is the member's parent, so that this needs no right to trace others. It delays only files under `slow`."""
    etcd = Etcd("--snapshot-count=1000000")
    files = ("wal/0000000000000000-0000000000000000.wal", "snap/db")
    tracing = [programs.find("strace"), "-f", "-qq", "--seccomp-bpf", "-o/dev/null", "-etrace=fdatasync"]
    tracing += [f"-einject=fdatasync:delay_enter={seconds * 1e6:.0f}"]
    etcd.command = [*tracing, *(f"-P{etcd.directory}/slow/member/{own}" for own in files), *etcd.command]
    return etcd


@contextlib.contextmanager
def slow_syncs(etcd):
    data, slow = etcd.directory / "data", etcd.directory / "slow"
    data.rename(slow)
    try:
        yield
    finally:
        slow.rename(data)
