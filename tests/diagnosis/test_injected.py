"""What a rule did is told as h2scope's doing, and blamed on no one else."""

import pytest
from hyperframe.frame import SettingsFrame

from h2scope.wire import codes
from tests.support.scene import Scene

pytestmark = pytest.mark.scene


def test_large_trailers_from_a_rule_are_not_the_upstreams():
    scene = Scene()
    scene.arm({"do": {"status": {"code": 10, "trailers": {"a": "x" * 9000}}}})
    wire = scene.dial()
    wire.send("client", SettingsFrame(settings={codes.MAX_HEADER_LIST_SIZE: 8192}).serialize())
    wire.start("/shop.Cart/Add").ask({}, end=True)
    assert scene.finding("metadata-too-large").summary.startswith(
        "The rule `test-status-1` made it seem that /shop.Cart/Add was"
    )


def test_a_rules_goaway_does_not_accuse_the_client_of_pinging():
    scene = Scene()
    scene.arm({"do": {"goaway": {"code": "ENHANCE_YOUR_CALM", "debug": "too_many_pings"}}})
    scene.dial().start("/shop.Cart/Add").ask({}, end=True)
    finding = scene.finding("too-many-pings")
    assert finding.summary.startswith("h2scope ended the connection") and "keepalive" not in str(finding.evidence)


def test_one_rules_failure_does_not_follow_from_another_rules():
    scene = Scene()
    scene.arm(
        {"match": {"method": "/shop.Cart/Add"}, "do": {"http": {"status": 503}}},
        {"match": {"method": "/shop.Cart/Get"}, "do": {"status": {"code": "NOT_FOUND"}}},
    )
    wire = scene.dial()
    for method in ("/shop.Cart/Add", "/shop.Cart/Get"):
        wire.start(method).ask({}, end=True)
    assert scene.finding("upstream-down").state == "open" and scene.finding("failing-calls").caused_by is None
