"""Measures h2scope beside HAProxy, nghttpx and nginx, and prints Markdown. Linux only.

Each figure is the median of interleaved rounds, after one for warming up. CPU is the proxy process's own user and
system time. The exit status is 1 if a row could not be measured; a missed target is only reported.
"""

import argparse
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

from bench import captures, commands, crowd, hardship, speed, top
from bench.report import Report
from bench.settings import PEERS, Invalid, Settings
from tests.support import cli, programs, usage
from tests.support.certs import Certs

ROWS = {row.name: row for row in speed.ROWS} | {
    "rules": speed.rules,
    "top": top.top,
    "short": hardship.short,
    "bystander": hardship.bystander,
    "dead": hardship.dead,
    "crowd": crowd.crowd,
    "memory": crowd.memory,
    "explain": commands.explain,
    "capture": captures.capture,
    "sniff": captures.sniff,
    "help": commands.help_time,
}
PROXIES = ("h2scope", *PEERS, "direct")


def _some_of(known: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)}: choose from {', '.join(known)}")
        return tuple(text.split(","))

    return parse


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.epilog = 'example: make bench ARGS="--rows range --proxies h2scope,haproxy --rounds 3"'
    parser.add_argument("--rows", type=_some_of(ROWS), default=tuple(ROWS), help=",".join(ROWS))
    parser.add_argument("--proxies", type=_some_of(PROXIES), default=PROXIES, help=",".join(PROXIES))
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the calls, connections and events")
    parser.add_argument("--h2scope", default=cli.EXECUTABLE, metavar="FILE", help="the executable to measure")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    return arguments


def _describe(settings: Settings) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{os.cpu_count()} x {model[1] if model else platform.machine()}, Linux {platform.release()}.")
    compiled = any(Path(settings.executable).parents[1].glob("lib/*/site-packages/h2scope/*/*.so"))
    versions = [f"h2scope {'compiled' if compiled else 'NOT compiled'}", f"Python {platform.python_version()}"]
    for name, flag in (("etcd", "--version"), ("haproxy", "-v"), ("nghttpx", "-v"), ("nginx", "-v")):
        try:
            done = programs.run(name, flag)
        except programs.MissingPeer:
            continue
        versions.append(name + " " + re.search(r"\d+\.[\d.]+", done.stdout + done.stderr)[0])
    print(", ".join(versions) + ".")
    print(f"Medians of {settings.rounds} rounds. Load average before: {os.getloadavg()[0]:.1f}.\n", flush=True)


def main() -> int:
    arguments = _arguments()
    usage.raise_descriptor_limit()
    report, status, begin = Report(), 0, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="h2scope-bench-") as scratch:
        settings = Settings(
            executable=os.path.abspath(shutil.which(arguments.h2scope) or arguments.h2scope),
            proxies=arguments.proxies,
            rounds=arguments.rounds,
            scale=arguments.scale,
            scratch=Path(scratch),
            certs=Certs(Path(scratch, "certs")),
        )
        _describe(settings)
        for name in arguments.rows:
            try:
                ROWS[name](settings, report)
            except (Invalid, programs.MissingPeer, AssertionError, OSError) as error:
                report.invalid(name, error)
                status = 1
    report.summary()
    print(f"Took {time.monotonic() - begin:.0f} s.")
    return status


if __name__ == "__main__":
    sys.exit(main())
