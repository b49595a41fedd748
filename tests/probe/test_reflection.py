"""What a gRPC server says of its own services."""

import random

import pytest

from h2scope.builtin import CATALOGUE
from h2scope.config.model import make_upstream
from h2scope.diagnosis.cause import ProbeWish
from h2scope.probe.reflection import methods_in
from h2scope.probe.runner import probe, run_wish
from tests.support.grpc_service import Service
from tests.support.protobuf import encode
from tests.support.reflection import with_reflection


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
async def test_the_proxys_plain_probe_lists_services_and_methods(start, version):
    offered = {"shop.Cart": ["Add", "Empty"], "Bare": ["Call"], "shop.Undescribed": []}
    server = start(with_reflection(Service(), offered, version))
    facts = await run_wish(ProbeWish("main", "a test"), make_upstream(server.address), CATALOGUE)
    assert facts.services == sorted(offered)
    assert facts.methods == ["/Bare/Call", "/shop.Cart/Add", "/shop.Cart/Empty"]


async def test_reflection_that_is_off_is_no_failure(service):
    facts = await probe(make_upstream(service.address), CATALOGUE)
    assert (facts.services, facts.methods) == (None, [])
    assert all(step.ok for step in facts.steps)


async def test_the_lists_are_bounded_and_no_service_is_described_in_part(start):
    offered = {f"big.S{number}": [f"M{method}" for method in range(150)] for number in range(240)}
    facts = await probe(make_upstream(start(with_reflection(Service(), offered)).address), CATALOGUE, 10)
    assert (len(facts.services), len(facts.methods)) == (200, 13 * 150)


def test_a_damaged_description_gives_no_half_list():
    whole = encode({4: {1: [{2: "a", 6: [{1: "B", 2: [{1: "One"}, {1: "Two"}]}]}]}})
    assert methods_in(whole, "a.B") == ["/a.B/One", "/a.B/Two"]
    assert not any(methods_in(whole[:cut], "a.B") for cut in range(len(whole)))
    assert not any(methods_in(random.Random(seed).randbytes(40), "a.B") for seed in range(500))
