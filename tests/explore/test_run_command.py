"""`h2scope run ... -- CMD`."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.explore.processes import is_alive, pids_in
from tests.support import net, programs
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.grpc_service import ECHO
from tests.support.process import Process
from tests.support.waiting import wait_until

CALL = f"""
import grpc, sys
try:
    print(grpc.insecure_channel(sys.argv[1]).unary_unary("{ECHO}")(b"answered").decode())
except grpc.RpcError as error:
    print(error.code().name)
"""
# One child stays in its group, one leaves the session, and one also drops its environment and ignores SIGTERM.
SPAWN = """
sleep 300 & echo $! >> pids
(setsid sleep 300 & echo $! >> pids)
(setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 300' &)
until [ $(wc -l < pids) = 3 ]; do sleep 0.02; done; echo $$ >> pids
"""


def run(*args, **options):
    return h2scope("run", "--upstream", net.free_address(), *args, **options)


def test_the_command_gets_faults_and_the_output_and_its_background_gets_neither(service, tmp_path):
    (tmp_path / "call.py").write_text(CALL)
    (tmp_path / "r.yaml").write_text("rules: [{do: {status: {code: ABORTED}}}]")
    call = f"{sys.executable} call.py {{addr}}"
    background = f"echo noise; {call} > {{id}}.new; mv {{id}}.new {{id}}"
    command = (
        f"until [ -e $H2SCOPE_ID ]; do sleep 0.02; done; cat {{id}}; {call}; [ {{addr}} = $H2SCOPE_ADDR ] && exit 7"
    )
    flags = ["--upstream", service.address, "--rules", "r.yaml", "--background", background]
    done = h2scope("run", *flags, "--", "sh", "-c", command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "answered\nABORTED\n")
    events = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    assert events[0]["admin"] is None and events[-1]["faults"] == 1


def test_it_passes_input_and_other_braces_on_and_ends_all_that_the_command_left(tmp_path):
    done = run("--", "sh", "-c", f"{SPAWN}\ncat; echo '{{a: 1}}' --help; kill -USR1 $$", input="in\n", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (128 + signal.SIGUSR1, "in\n{a: 1} --help\n")
    assert [is_alive(pid) for pid in pids_in(tmp_path / "pids")] == [False] * 4


def test_stop_after_ends_a_command_that_runs_for_ever():
    assert run("--stop-after", "100ms", "--", "sleep", "300").returncode == 124


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 9), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_reaches_the_command(start, number, status):
    script = "trap 'exit 9' TERM; echo $$ > pids; while :; do sleep 0.05; done"
    process = start(Process([EXECUTABLE, "run", "--upstream", net.free_address(), "--", "sh", "-c", script]))
    [pid] = wait_until(lambda: pids_in(process.directory / "pids"))
    if number == signal.SIGKILL:
        wait_until(lambda: len(pids_in(f"/proc/{process.pid}/task/{process.pid}/children")) == 2)
    process.signal(number)
    assert process.wait() == status
    wait_until(lambda: not is_alive(pid))


def test_ctrl_c_on_a_terminal_reaches_the_command(tmp_path):
    script = "trap 'exit 5' INT; echo $$ > pids; while :; do sleep 0.05; done"
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", EXECUTABLE, "run", "--upstream", net.free_address(), "--", "sh", "-c", script]
    with subprocess.Popen(
        command, stdin=theirs, stderr=subprocess.DEVNULL, cwd=tmp_path, env=programs.environment()
    ) as process:
        wait_until(lambda: pids_in(tmp_path / "pids"))
        os.write(ours, b"\x03")
        assert process.wait(60) == 5
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["--", "./no-such-program"], 127, "cannot run './no-such-program'"),
        (["--"], 2, "No command follows"),
        (["true"], 2, "A command to run follows `--`"),
        (["--background", "true"], 2, "need a command"),
        (["--stop-after", "5", "--", "true"], 2, "--stop-after: the duration '5' has no unit"),
    ],
)
def test_mistakes_are_named(args, status, words):
    done = run(*args)
    assert done.returncode == status and words in done.stderr
