"""A server that answers its client's goodbye is not restarting."""

import pytest

from tests.support.etcd_client import WATCH
from tests.support.scene import Scene, header

INTERNAL_ERROR = 2


def causes_after(leaving):
    scene = Scene(may_probe=False)
    wire = scene.dial()
    watch = wire.start(WATCH).ask({}).answer(header())
    scene.wait(5)
    watch.reset("upstream", INTERNAL_ERROR)
    for side, how in leaving:
        scene.wait(0.05)
        wire.goaway(side) if how == "goaway" else wire.close(side)
    scene.wait(3)
    return [finding.cause for finding in scene.diagnosis.findings()]


@pytest.mark.parametrize("answer", ["goaway", "close"])
def test_a_client_that_leaves_after_a_reset_changes_nothing(answer):
    assert causes_after([("client", "goaway"), ("upstream", answer)]) == causes_after([]) == ["stream-timeout"]


@pytest.mark.parametrize("how", ["goaway", "close"])
def test_a_server_that_leaves_first_is_restarting(how):
    leaving = [("upstream", how), *[("client", "goaway")] * (how == "goaway")]
    assert causes_after(leaving) == ["restart-or-reload"]
