"""The commands that `explore` is tried on, and how to run it and what it writes."""

import json
import shlex
import sys
from pathlib import Path

from tests.support import programs
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.node import CLIENTS

WHERE = ("{addr}", "/{id}/")


def planted(*args):
    return [sys.executable, CLIENTS / "planted.py", *WHERE, *args]


def follower(*args):
    return [sys.executable, CLIENTS / "follower.py", "{addr}", *args]


def npm_worker():
    if not (CLIENTS / "node_modules/etcd3").is_dir():
        raise programs.MissingPeer("npm's etcd3")
    return [programs.find("node"), CLIENTS / "busy_worker.js", *WHERE]


def pypi_watcher(package):
    return [programs.find(package), CLIENTS / f"{package}_watcher.py", *WHERE]


def etcdctl(*args):
    return [programs.find("etcdctl"), "--endpoints", "{addr}", *args]


WRITER = ("--background", shlex.join(map(str, planted("--parts", "feed"))))


def explore(upstream, out, command, *flags):
    """The exit status and the JSON."""
    done = h2scope("explore", "--upstream", upstream, "--out", out, "--json", *flags, "--", *command, timeout=300)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def reproduce(bug):
    """Run the command in its rule file, as a user would. Gives its exit status, and the kinds of finding that stand."""
    [line] = [line for line in Path(bug["rules"]).read_text().splitlines() if line.startswith("#   h2scope run ")]
    script = shlex.quote(EXECUTABLE) + line.removeprefix("#   h2scope")
    # In a session of its own, as from a terminal: Linux shares a busy CPU out by session.
    done = programs.run("setsid", "--wait", "bash", "-c", script, check=False, timeout=120)
    events = (json.loads(line) for line in done.stderr.splitlines() if line.startswith('{"event":"finding"'))
    findings = {event["id"]: event for event in events}.values()
    return done.returncode, {finding["kind"] for finding in findings if not finding.get("withdrawn")}
