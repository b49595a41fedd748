"""Whole searches on real clients. `make explore-clients` has the published ones, and every planted bug."""

import re

import pytest

from tests.explore.subjects import WRITER, explore, follower, planted, reproduce
from tests.support.grpc_service import Service

# A search ends when it has nothing left to try, so a large budget costs only a slow machine any time.
PATIENT = ("--budget", "200s", "--patience", "6s")


@pytest.mark.timeout(400)
def test_a_gap_that_takes_two_resets_and_a_double_write_are_found_and_reproduced(etcd, tmp_path):
    client = planted("--parts", "watch,write", "--seconds", 2, "--bug", "trusts-created", "--bug", "retries-blindly")
    status, result = explore(etcd.address, tmp_path, client, *WRITER, *PATIENT)
    assert (status, [bug["kind"] for bug in result["bugs"]]) == (1, ["watch-gap", "write-repeated"]), result
    for bug in result["bugs"]:
        assert any(bug["kind"] in reproduce(bug)[1] for _ in range(3))
    keys = etcd.ctl("get", "", "--prefix", "--keys-only").stdout.split()
    assert keys and all(re.fullmatch(r"/[a-z]{10}/[cw]/\d+", key) for key in keys), "only the commands write"


@pytest.mark.timeout(300)
def test_the_careful_watcher_has_no_bug(etcd, tmp_path):
    status, result = explore(etcd.address, tmp_path, planted("--parts", "watch", "--seconds", 1), *WRITER, *PATIENT)
    assert (status, result["bugs"], list(tmp_path.glob("*.yaml"))) == (0, [], []), result
    assert len(result["tried"]) > 10


def test_a_stream_that_never_returns_is_found_on_another_service_behind_tls(start, certs, tmp_path):
    service = start(Service(tls=certs.server))
    flags = ("--cacert", certs.server.ca, "--budget", "75s", "--patience", "5s")
    status, result = explore(service.address, tmp_path, follower("abandons"), *flags)
    assert (status, [bug["kind"] for bug in result["bugs"]]) == (1, ["stream-abandoned"]), result
    assert "with the status OK" in result["bugs"][0]["fault"]
