"""The same bytes give the same findings, however they are split into reads and however late they are examined."""

import random

import pytest

from h2scope.state import observations
from h2scope.systems.etcd import observations as etcd_observations
from h2scope.wire import codes, frames
from tests.support import scripted
from tests.support.etcd_client import KEEP_ALIVE, MEMBER_LIST, PUT, RANGE, STATUS, WATCH
from tests.support.retelling import findings_of, retell
from tests.support.scene import Scene, header

CALL = "/shop.Cart/Add"
ERRORS = [
    (14, "etcdserver: no leader"),
    (14, "etcdserver: leader changed"),
    (14, "etcdserver: unhealthy cluster"),
    (8, "etcdserver: mvcc: database space exceeded"),
    (16, "who are you?"),
    (14, "upstream request timeout"),
    (13, "oops"),
]


class Incident:
    """Many calls on a few connections to two members, with successes beside every sort of failure."""

    def __init__(self, rng, rules):
        self.rng, self.scene, self.term = rng, Scene(may_probe=rng.random() < 0.5), 2
        self.wires, self.calls = [], []
        if rules:
            self.scene.arm(*rules, seed=1)

    def step(self):
        rng = self.rng
        if not self.wires or rng.random() < 0.03:
            self.wires.append(self.scene.dial(rng.choice("ab")))
        wire = rng.choice(self.wires)
        who = {"term": self.term, "member": 1 + (wire.link.listener.name == "b")}
        actions = [self.begin] * 4 + [self.end] * 4 + [self.succeed] * 3 + [self.ask_etcd, self.let_time_pass] * 2
        rng.choice(actions if rng.random() < 0.94 else [self.disturb])(wire, who)

    def begin(self, wire, who):
        method, extra = self.rng.choice([CALL, RANGE, PUT, WATCH]), self.rng.choice([{}, {"my_trace": "1"}])
        self.calls.append(wire.start(method, self.rng.choice([None, 1]), **extra).ask({1: b"k"}, end=method != WATCH))

    def end(self, wire, who):
        if self.calls:
            call = self.calls.pop(self.rng.randrange(len(self.calls)))
            if self.rng.random() < 0.5:
                call.answer(header(**who))
            if self.rng.random() < 0.5:
                call.finish(*self.rng.choice(ERRORS), server="nginx")
            else:
                call.reset(self.rng.choice(["client", "upstream"]), self.rng.choice([0, 1, 2, 5, 7, 8, 8, 11]))

    def succeed(self, wire, who):
        wire.unary(self.rng.choice([RANGE, PUT, CALL]), {}, header(**who))

    def ask_etcd(self, wire, who):
        lease, choice = self.rng.choice([7, 8]), self.rng.randrange(4)
        if choice == 0:
            self.calls.append(wire.keep_alive(lease, 4))
        elif choice == 1:
            wire.start(KEEP_ALIVE).renew(lease, self.rng.choice([0, 4, 9_223_372_036]))
        elif choice == 2:
            wire.unary(STATUS, {}, header(**who) | {4: self.rng.choice([0, 1]), 6: self.term})
        else:
            wire.unary(MEMBER_LIST, {}, header(**who) | {2: {1: 9, 3: b"http://m9:2380"}})

    def let_time_pass(self, wire, who):
        self.scene.wait(self.rng.choice([0.001, 0.3, 1, 1, 5]))

    def disturb(self, wire, who):
        side, choice = self.rng.choice(["client", "upstream"]), self.rng.randrange(4)
        if choice == 0:
            self.term += 1
        elif choice == 1:
            wire.ping(answered=self.rng.random() < 0.5)
        elif choice == 2:
            wire.send(side, frames.goaway(self.rng.choice([0, 99_999]), self.rng.choice([0, 0, 1, 11]), b"bye"))
        else:
            wire.close(side)
            self.wires.remove(wire)


@pytest.mark.parametrize("seed", range(30))
def test_generated_incidents(seed):
    rng = random.Random(seed)
    rules = [{"match": {"method": CALL}, "probability": 0.3, "do": "rst_stream"}] if seed % 6 == 0 else []
    incident = Incident(rng, rules)
    for _ in range(200):
        incident.step()
    incident.scene.conclude()
    assert len({finding.kind for finding in incident.scene.findings()}) >= 3
    for _ in range(3):
        assert findings_of(retell(incident.scene, rng)) == findings_of(incident.scene)


def test_a_goaway_that_follows_a_reset_is_not_its_cause():
    scene = Scene()
    scene.settle = lambda: None
    wire = scene.dial()
    wire.start(WATCH).ask({}).reset("upstream", codes.INTERNAL_ERROR)
    scene.wait(0.001)
    wire.goaway("client")
    scene.dispatch()
    assert [finding.kind for finding in scene.findings()] == ["failing-calls"]


@pytest.mark.parametrize(("own", "others", "blamed"), [({}, {"my_trace": "1"}, False), ({"my_token": "1"}, {}, True)])
def test_header_names_belong_to_their_call(own, others, blamed):
    scene = Scene()
    wire = scene.dial()
    refused, healthy = wire.start(CALL, **own), wire.start(CALL, **others)
    healthy.finish(server="nginx")
    refused.finish(codes.UNAUTHENTICATED, "who are you?", server="nginx")
    assert ("underscore" in scene.finding("failing-calls").advice) == blamed


def test_a_forbidden_header_is_looked_for_in_the_call_that_was_reset():
    scene = Scene()
    wire = scene.dial()
    wire.send("client", scripted.request(CALL, 1) + scripted.request(CALL, 3, connection="close"))
    wire.send("upstream", frames.rst_stream(1, codes.PROTOCOL_ERROR))
    assert scene.finding("protocol-violation").confidence == "possible"


@pytest.mark.parametrize("module", [observations, etcd_observations])
def test_observations_are_frozen(module):
    kinds = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, observations.Seen)]
    assert len(kinds) > 5
    assert all(kind.__struct_config__.frozen for kind in kinds)
