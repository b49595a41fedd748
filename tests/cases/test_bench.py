"""The benchmark still runs, and notices failed calls. Its figures are not judged here."""

import sys

import pytest

from bench import loads
from bench.__main__ import ROWS
from bench.settings import Invalid, Settings
from tests.support import programs
from tests.support.etcd_client import RANGE


@pytest.mark.timeout(300)
def test_every_row_can_be_measured():
    for peer in ("etcd", "h2load", "haproxy", "nghttpx", "nginx", "dumpcap", "tshark"):
        programs.find(peer)
    arguments = ("-m", "bench", "--rounds", 1, "--scale", 0.01)
    output = programs.run(sys.executable, *arguments, cwd=programs.ROOT, timeout=280).stdout
    for row in ROWS:
        assert f"| {row}: " in output


def test_one_failed_call_voids_a_measurement(etcd, run_proxy, certs, tmp_path):
    loads.fill(etcd)
    proxy = run_proxy("--upstream", etcd.address, "--faults", "api")
    settings = Settings(executable="", proxies=(), rounds=1, scale=1, scratch=tmp_path, certs=certs)
    shape = {"calls": 40, "connections": 2, "streams": 2}
    both = [
        loads.ranges(settings, etcd, proxy.address, **shape),
        loads.ranges_with_timeouts(settings, proxy.address, **shape),
    ]
    for number, load in enumerate(both):
        assert load().calls == 40
        fail = {"status": {"code": "UNAVAILABLE"}}
        proxy.arm({"name": f"one-{number}", "match": {"method": RANGE}, "skip": 9, "times": 1, "do": fail})
        with pytest.raises(Invalid):
            load()
