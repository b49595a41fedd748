"""How often chance is taken for a timer, and a timer for chance, behind an nginx whose backend answers every probe."""

import random

import pytest

from h2scope.diagnosis.facts import Http2, ProbeFacts, Rpc
from h2scope.wire import codes
from tests.support.scene import Scene

WORKING_PORT = ProbeFacts("a:2379", http2=Http2("h2"), grpc=Rpc("status", 0.0, status=0))


def finds_a_likely_timer(silences):
    scene = Scene()
    wire = scene.dial()
    for silence in silences:
        call = wire.start("/shop.Cart/Watch").ask({})
        wire.headers("upstream", call.id, {":status": "200", "content-type": "application/grpc", "server": "nginx"})
        wire.read()
        scene.wait(silence)
        call.reset("upstream", codes.INTERNAL_ERROR)
        for wish in scene.diagnosis.take_wishes():
            scene.probed(wish, WORKING_PORT)
        scene.wait(3)
    return any(found.kind == "stream-timeout" for found in scene.events("finding", confidence="likely"))


@pytest.mark.parametrize("in_a_row", [1, 4])
def test_of_1000_resets_at_random_moments_at_most_10_are_likely_a_timer(in_a_row):
    rng = random.Random(in_a_row)
    runs = [[rng.uniform(1, 30) for _ in range(in_a_row)] for _ in range(1000 // in_a_row)]
    assert sum(map(finds_a_likely_timer, runs)) <= 10


def test_of_1000_timers_seen_three_times_at_least_990_are_named():
    rng = random.Random(3)
    timers = [rng.choice([rng.randint(1, 15), rng.uniform(1, 15)]) for _ in range(1000)]
    assert sum(finds_a_likely_timer([timer + rng.uniform(0, 0.05) for _ in range(3)]) for timer in timers) >= 990
