"""The order in which bulk work is done, with a clock that only the jobs move."""

import math
import socket

import pytest

from h2scope.app.backlog import Backlog
from h2scope.app.memory import fitted_limits, memory_limit
from h2scope.config.load import load_config
from h2scope.outputs.tally import Tally
from h2scope.relay import turns
from h2scope.relay.errands import TIMED_OUT, Allowance, Errands, Wait
from h2scope.relay.poller import new_poller
from h2scope.relay.turns import Turns, WorkLine
from h2scope.state.limits import MIB, Limits
from h2scope.version import COMPILED
from tests.support.etcd_client import WATCH
from tests.support.scene import Scene


@pytest.mark.skipif(COMPILED, reason="compiled code does not look its clock up again")
def test_a_long_line_does_not_keep_a_short_one_waiting(monkeypatch):
    done, lines, work = [], {"setups": WorkLine("setups"), "reads": WorkLine("reads")}, Turns()
    monkeypatch.setattr(turns, "monotonic", lambda: len(done) * 0.0015)
    for kind, count in (("setups", 100), ("reads", 2)):
        for _ in range(count):
            work.add(lines[kind], lambda now, kind=kind: done.append(kind), 0.0)
    for _ in range(3):
        work.serve(len(done) * 0.0015)
    assert done == ["setups", "setups", "reads", "reads", "setups", "setups"] and work.pending
    assert work.take_longest_waits() == pytest.approx({"setups": 0.0075, "reads": 0.0045})


def test_time_in_our_own_line_is_not_taken_from_a_peers_allowance(start):
    ours, _ = map(start, socket.socketpair())
    work, allowance, answers, errors = Turns(), Allowance(1000.0), [], []
    poller = new_poller()
    errands = Errands(poller, work, errors.append)

    def errand():
        while answers[-1:] != [TIMED_OUT]:
            answers.append((yield Wait(allowance, (ours.fileno(),))))

    errands.start(errand(), WorkLine("setups"))
    began = errands.deadline() - 1000
    errands.on_ready(ours.fileno(), began + 100)
    errands.expire(began + 5000)
    work.serve(began + 5000)
    assert answers == [ours.fileno()] and allowance.seconds == pytest.approx(900)
    errands.expire(math.inf)
    work.serve(began + 6000)
    poller.close()
    assert answers[1:] == [TIMED_OUT] and not errors


def test_events_wait_for_a_healthy_sink_but_their_counts_do_not():
    scene, tally, handled, behind = Scene(), Tally(), [], [True]
    wire = scene.dial()
    calls = [wire.start(WATCH) for _ in range(50)]
    connection = scene.wires[0].connection
    connection.receive("upstream", bytes.fromhex("0000040300000000010000000b"), scene.now)
    connection.closed("upstream", "reset", scene.now)
    backlog = Backlog(scene.scope, tally, handled.append, lambda now: behind[0])
    assert backlog.take_turn() < math.inf and not handled and tally.resets.total() == tally.closes.total() == 1
    behind[0] = False
    backlog.finish()
    told = [notice.event for notice in handled if hasattr(notice, "event")]
    assert [event.event for event in told] == ["rst_stream", *["call"] * 50, "connection_close"]
    assert [event.stream for event in told[1:-1]] == [call.id for call in calls]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "536870912"}, 512 * MIB),
        ("0::/a.slice/h.service", {"a.slice/h.service/memory.max": "max", "a.slice/memory.max": "1048576"}, MIB),
        ("4:memory:/docker/1\n1:cpu,cpuacct:/", {"memory/memory.limit_in_bytes": "2097152"}, 2 * MIB),
        ("0::/", {"memory.max": "max"}, None),
        ("nonsense", {}, None),
    ],
)
def test_the_memory_limit_is_read_from_the_cgroup(groups, files, expected, tmp_path):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == expected


@pytest.mark.parametrize(("tls_sides", "kib_each", "fewest"), [(0, 13, 500), (1, 62, 500), (2, 111, 400)])
@pytest.mark.parametrize("memory", [256 * MIB, 512 * MIB, 1024 * MIB])
def test_the_default_limits_fit_in_the_memory_that_is_allowed(tls_sides, kib_each, fewest, memory):
    own = {"listen_cert": "cert.pem", "listen_key": "key.pem"} if tls_sides == 2 else {}
    config = load_config(None, {"listen": "1", "upstream": "https://a:1" if tls_sides else "a:1", **own}, {})
    limits = fitted_limits(config, memory)
    at_rest = 64 * MIB + limits.history + 3 * limits.log_buffer
    # The benchmark's figures, for streams that each hold a watch.
    crowd = (limits.connections * kib_each + limits.total_streams * 1.76) * 1024
    assert at_rest + 1.5 * limits.total_buffer_bytes + crowd < memory
    assert limits.connections > fewest and limits.total_streams > 10_000


def test_limits_that_the_user_set_stay_and_so_do_all_with_memory_to_spare():
    config = load_config(None, {"listen": "1", "upstream": "a:1"}, {"H2SCOPE_LIMIT_CONNECTIONS": "30000"})
    assert fitted_limits(config, 256 * MIB).connections == 30_000
    assert fitted_limits(config, None) == fitted_limits(config, 64 << 30) == Limits(connections=30_000)
