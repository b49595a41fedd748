"""The reset behind a mesh, with the real etcd3 client and real etcd."""

import pytest

from tests.support.etcd_client import KEEP_ALIVE
from tests.support.etcd_live import alarms, finding
from tests.support.node import election
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

TTL = 6


@pytest.fixture
def candidate(start):
    return lambda proxy, *flags: start(election(proxy.address, "--ttl", TTL, "--seconds", 100, *flags))


def wait_for_renewals(etcd, count):
    """Time passes by the lease's own clock: this many more renewals reach etcd."""

    def renewals():
        lines = etcd.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("etcd_debugging_lease_renewed_total"))

    goal = renewals() + count
    wait_until(lambda: renewals() >= goal, 60, "renewals", interval=0.2)


def test_the_scenario_gives_the_exact_error_and_the_leader_loses_its_election(etcd, run_proxy, candidate):
    proxy = run_proxy("--upstream", etcd.address, "--rules", "mesh-reset")
    leader = candidate(proxy)
    leader.wait_for("elected")

    assert leader.wait_for("observer-error")["error"] == "13 INTERNAL: Received RST_STREAM with code 5"
    leader.wait_for("leadership-lost")

    # A lease is seen to expire only if the client asks about it again, and it may give one up before that.
    expired = proxy.wait_for("lease", action="expired")
    assert proxy.events("lease", action="granted", lease=expired["lease"])
    at_risk, lost = finding(proxy, "lease-at-risk"), finding(proxy, "lease-lost")
    assert at_risk["first_seen"] < expired["time"]
    assert expired["lease"] in proxy.wait_for("finding", kind="lease-lost")["summary"]
    assert (lost["severity"], lost["caused_by"]) == ("error", at_risk["id"])
    assert at_risk["injected"] and lost["injected"]
    reset = proxy.wait_for("rst_stream", code="STREAM_CLOSED", rule="reset-three-ranges")
    assert reset["client_reports"] == "INTERNAL: Received RST_STREAM with code 5"


def test_a_hop_that_drops_streams_is_named_and_the_shield_keeps_it_from_doing_so(etcd, run_proxy, candidate):
    hop = run_proxy("--upstream", etcd.address, "--rules", "mesh-drops-streams")
    shielded = run_proxy("--upstream", hop.address, "--rules", "shield-client-goaway")
    leader = candidate(shielded, "--extra-watch", "--name", "shielded")
    leader.wait_for("elected")
    assert shielded.wait_for("goaway", from_="client")["open_count"] > 0
    wait_for_renewals(etcd, 2)
    assert not hop.events("goaway") and not hop.events("fault")
    assert not leader.events("keepalive-failed") and not leader.events("leadership-lost")
    assert alarms(shielded) == set()
    leader.kill()
    assert "rule" not in shielded.wait_for("call", method=KEEP_ALIVE), "the shield must not make failures look injected"

    exposed = run_proxy("--upstream", hop.address)
    candidate(exposed, "--extra-watch", "--name", "exposed").wait_for("keepalive-failed")
    dropped = finding(exposed, "goaway-dropped-streams")
    assert (dropped["severity"], dropped["injected"]) == ("error", False)
    assert "0.4.14" in dropped["advice"] and "shield-client-goaway" in dropped["advice"]
    assert finding(hop, "goaway-dropped-streams")["injected"]


@pytest.mark.parametrize(("setting", "sends_goaway"), [("--retry", True), ("--keep-watch", False)])
def test_the_documented_client_settings_survive_a_handover(etcd, run_proxy, candidate, setting, sends_goaway):
    hop = run_proxy("--upstream", etcd.address, "--rules", "mesh-drops-streams")
    first = candidate(hop, setting, "--extra-watch", "--id", "a", "--resign-at", 4)
    first.wait_for("elected")
    second = candidate(hop, setting, "--extra-watch", "--id", "b")
    first.wait_for("resigned")
    second.wait_for("elected")
    wait_for_renewals(etcd, 4)

    assert bool(hop.events("fault")) == sends_goaway
    for client in (first, second):
        assert not client.events("leadership-lost") and not client.events("observer-error")
    assert not hop.events("lease", action="expired")


def test_an_election_without_a_defective_hop_raises_no_alarm(etcd, run_proxy, candidate):
    proxy = run_proxy("--upstream", etcd.address)
    candidate(proxy, "--extra-watch").wait_for("elected")
    assert proxy.wait_for("goaway", from_="client")["routine"]
    wait_for_renewals(etcd, 2)
    assert alarms(proxy) == set()
