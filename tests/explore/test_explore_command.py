"""`h2scope explore` as a process. The searches that find bugs are in tests/cases/."""

import json
import signal
import subprocess

import pytest

from tests.explore.processes import is_alive, pids_in
from tests.explore.subjects import explore, follower
from tests.support import net, programs
from tests.support.cli import EXECUTABLE, h2scope
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


def test_a_command_that_fails_with_no_fault_gives_status_2_and_its_last_words(tmp_path):
    command = ["sh", "-c", r"printf 'no \033[2Jluck\n' >&2; exit 3"]
    done = h2scope("explore", "--upstream", net.free_address(), "--", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "run many times" in done.stderr and "use a test server" in done.stderr
    assert "fails with no fault injected" in done.stderr and "exit status 3" in done.stderr
    assert "luck" in done.stderr and "\x1b" not in done.stderr


def test_a_command_that_ignores_the_address_and_a_background_that_fails_are_named(tmp_path):
    status, result = explore(net.free_address(), tmp_path, ["true"], "--jobs", 1)
    assert status == 2 and result["bugs"] == [] and "Give it {addr}" in result["error"]
    status, result = explore(
        net.free_address(), tmp_path, ["sleep", 300], "--jobs", 1, "--background", "echo oops; exit 5"
    )
    assert status == 2 and "--background command fails, with exit status 5\nIts last output:\n  oops" in result["error"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(service, tmp_path, number):
    # A daemon can be found only while h2scope lives.
    spawn = "sleep 300 & echo $! >> pids; " if number == signal.SIGKILL else "(setsid sleep 300 & echo $! >> pids); "
    command = ["sh", "-c", spawn + 'echo $$ >> pids; exec "$@"', "sh", *follower("careful")]
    flags = ["--upstream", service.address, "--json", "--jobs=1", "--background", "echo $$ >> pids; exec sleep 300"]
    with subprocess.Popen(
        [EXECUTABLE, "explore", *flags, "--", *command],
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env=programs.environment(),
    ) as process:
        wait_until(lambda: service.active, 60)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    pids = pids_in(tmp_path / "pids")
    assert len(pids) >= 3
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, pids)))
    else:
        assert process.returncode == 130 and json.loads(output)["interrupted"] and not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "Give the command to run"),
        (["--", "./no-such-program"], "cannot run './no-such-program'"),
        (["--budget", "2", "--", "true"], "--budget: the duration '2' has no unit"),
        (["--listen", "12379", "--jobs", "2", "--", "true"], "only one run fits at a time"),
        (["--out", "/dev/null/bugs", "--", "true"], "cannot write to --out"),
        (["--cacert", "missing.pem", "--", "true"], "cannot read --cacert"),
    ],
)
def test_mistakes_are_named(args, words):
    done = h2scope("explore", "--upstream", net.free_address(), *args)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
