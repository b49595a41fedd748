"""Whatever a server does with each request, no failed step goes without a finding."""

import random

import grpc
import pytest

from h2scope.builtin import CATALOGUE
from h2scope.config.model import make_upstream
from h2scope.probe.report import report_of
from h2scope.probe.runner import probe
from tests.support import net
from tests.support.grpc_service import Service
from tests.support.probing import outcome, probed
from tests.support.protobuf import encode
from tests.support.reflection import with_health

FAILURES = [own for own in grpc.StatusCode if own is not grpc.StatusCode.OK]


class Moody(grpc.GenericRpcHandler):
    """An etcd whose every method works, fails or talks nonsense, as its seed decides."""

    def __init__(self, seed, address):
        self.seed = seed
        others = [{1: 2, 2: "gone", 3: f"http://{net.free_address()}", 4: f"http://{net.free_address()}", 5: seed % 2}]
        others += [{1: 3, 2: "odd", 4: "not a URL"}, {1: 4, 5: 1}]
        listed = [{1: 1, 2: "m", 4: f"http://{address}"}, *random.Random(seed).sample(others, seed % 3)]
        self.answers = {
            "Status": encode({1: {1: 9, 2: 1}, 2: "3.5.0", 4: 1, 6: 2} | ({8: "odd"} if seed % 7 == 0 else {})),
            "MemberList": encode({2: listed}),
            "Check": encode({1: 1}),
        }

    def service(self, details):
        name = details.method.rpartition("/")[2]
        randomness = random.Random(f"{self.seed} {name}")

        def answer(_, context):
            if (mood := randomness.random()) < 0.2:
                context.abort(randomness.choice(FAILURES), randomness.choice(["", "etcdserver: odd", "\x1b[2J"]))
            return randomness.randbytes(20) if mood < 0.3 else self.answers.get(name, b"")

        return grpc.unary_unary_rpc_method_handler(answer)


async def test_every_failed_step_has_a_finding():
    causes, clean = set(), 0
    for seed in range(60):
        server = Service(workers=4)
        server.server.add_generic_rpc_handlers([Moody(seed, server.address)])
        with server:
            facts = await probe(make_upstream(server.address), CATALOGUE, 5, cluster=True)
        report = report_of(facts, CATALOGUE.rows, cluster=True)
        severities = {finding.severity for finding in report.findings}
        assert ("error" in severities) >= any(not step.ok for step in report.steps), (seed, report)
        assert bool(severities) == any(not own.ok for own in (*report.steps, *report.members)), (seed, report)
        assert all(bool(own.candidates) == (own.confidence == "possible") for own in report.findings), (seed, report)
        causes |= {finding.cause for finding in report.findings}
        clean += not severities
    assert clean and "probe-step-failed" in causes


@pytest.mark.parametrize(("status", "expected"), [(1, (0, set(), [])), (2, (1, {"not-serving"}, ["serving"]))])
def test_what_the_health_service_says(start, status, expected):
    assert outcome(probed(start(with_health(Service(), lambda _: status)).address)) == expected


def test_a_health_check_that_is_unavailable(start):
    server = with_health(Service(), lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "no healthy upstream"))
    assert outcome(probed(start(server).address)) == (1, {"health-unavailable"}, ["serving"])
