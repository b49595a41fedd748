"""The first row again, while the proxy reads every key and `h2scope top` refreshes on a terminal."""

import os
import pty
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bench import contenders, rounds
from bench.report import Report
from bench.settings import Settings
from bench.speed import staged
from tests.support.cli import RunningProxy
from tests.support.process import Process
from tests.support.waiting import wait_until


@contextmanager
def _refreshing(settings: Settings, proxy: RunningProxy) -> Iterator[None]:
    screen, terminal = pty.openpty()
    shown: list[bytes] = []

    def read() -> None:
        with suppress(OSError), open(screen, "rb", buffering=0) as tty:
            while chunk := tty.read(65536):
                shown.append(chunk)

    threading.Thread(target=read, daemon=True).start()
    with Process([settings.executable, "top", "--admin", proxy.admin, "--by=prefix"], output=terminal):
        os.close(terminal)
        wait_until(lambda: shown)
        yield
        wait_until(lambda: b"/bench/" in b"".join(shown), 10, "top to show the load's prefix")


def top(settings: Settings, report: Report) -> None:
    report.heading("The first row with --key-depth 2, while `h2scope top` runs")
    with staged(settings) as stage:
        ours = stage.stack.enter_context(contenders.h2scope(settings, stage.etcd, "--key-depth=2"))
        stage.stack.enter_context(_refreshing(settings, ours))
        proxies: dict[str, Process] = {"h2scope": ours}
        if "haproxy" in settings.proxies:
            proxies["haproxy"] = stage.stack.enter_context(contenders.PEER_FACTORIES["haproxy"](stage.etcd, False))
        figures = rounds.measure(
            {name: (own, stage.ranges(own.address)) for name, own in proxies.items()}, settings.rounds
        )
    report.figures("call", figures)
    if "haproxy" in figures:
        report.target("top: CPU / haproxy", figures["h2scope"].cost / figures["haproxy"].cost, 1.0, "x")
