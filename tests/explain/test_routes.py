"""Parallel routes with near-identical calls, from seeded logs. Route N goes from front/rN through a hop to back/rN."""

import random

import pytest

from h2scope import events
from tests.support.logs import RANGE, Log

ROUTES = 11
ALL = {(number, number) for number in range(ROUTES)}


class Routes:
    """Two proxies with a listener for each route or, if `apart`, two proxies for each route."""

    def __init__(self, seed, skew=0.0, log_calls=False, apart=False, routes=ROUTES):
        self.rng, self.log_calls, self.logs = random.Random(seed), log_calls, {}
        for side, own_skew in (("front", 0.0), ("back", skew)):
            for group in [[number] for number in range(routes)] if apart else [range(routes)]:
                log = Log(f"{side}/r{group[0]}" if apart else side, skew=own_skew, log_calls=log_calls, ready=False)
                log.ready(0).listeners = [
                    events.ListenerInfo(name=f"r{n}", listen=f"{side}:{n}", upstream=f"after-{side}:{n}") for n in group
                ]
                self.logs |= {(side, number): log for number in group}

    def sides(self, route):
        logs = self.logs["front", route], self.logs["back", route]
        for log in logs:
            log.listener = f"r{route}"
        return logs

    def lag(self):
        return self.rng.uniform(0.0003, 0.003)

    def get(self, route, at, size=10, sides=(0, 1)):
        length = self.rng.uniform(0.007, 0.012)
        times = [(at, at + length), (at + self.lag(), at + length - self.lag())]
        for side in sides if self.log_calls else ():
            self.sides(route)[side].call(*times[side], RANGE, sizes=(size, 50))

    def script(self, route, at, size=20, sides=(0, 1)):
        """A few reads, then a watch. The hop's timer ends it on even routes, and the server on odd ones."""
        front, back = self.sides(route)
        front.opened(at)
        back.opened(at + self.lag())
        for number in range(5):
            at += self.rng.uniform(0.015, 0.03)
            self.get(route, at, size + number, sides)
        end, sizes = at + 1 + self.lag(), (size, 30)
        if 0 in sides:
            front.reset(at, end, server="nginx", sizes=sizes)
        if 1 in sides and route % 2:
            back.reset(at + self.lag(), end - self.lag(), sizes=sizes)
        elif 1 in sides:
            back.reset(at + self.lag(), end + self.lag(), "CANCEL", "client", routine=True, sizes=sizes)

    def all(self):
        return dict.fromkeys(self.logs.values())


def paired(account):
    assert all(path.front.startswith("front") and path.back.startswith("back") for path in account.paths)
    return {(int(path.front.partition("/r")[2]), int(path.back.partition("/r")[2])) for path in account.paths}


def blamed(account, at_least=("likely", "certain")):
    faults = [one for one in account.findings if one.kind == "hop-fault" and one.confidence in at_least]
    return sorted(int(fault.listener[1:]) for fault in faults)


def says_so(account):
    return any("too alike to tell" in note for note in account.notes)


each_way = pytest.mark.parametrize(
    ("seed", "skew", "log_calls"), [(seed, (0, 3.9, -600)[seed % 3], seed % 2 == 1) for seed in range(6)]
)


@each_way
def test_routes_that_are_used_in_turn_are_told_apart(account_of, seed, skew, log_calls):
    routes, at = Routes(seed, skew, log_calls), 1
    for route in range(ROUTES):
        routes.script(route, at := at + routes.rng.uniform(3.6, 4.2))
    account = account_of(*routes.all())
    assert paired(account) == ALL and not says_so(account)
    assert [path.skew_s for path in account.paths] == pytest.approx([skew] * ROUTES, abs=0.01)
    assert blamed(account) == list(range(0, ROUTES, 2))


@each_way
def test_routes_that_are_used_at_once_are_not_paired(account_of, seed, skew, log_calls):
    routes = Routes(seed, skew)
    for at in (1, 5, 8) if log_calls else (1,):
        for route in range(ROUTES):
            routes.script(route, at + routes.rng.uniform(0, 0.005))
    account = account_of(*routes.all())
    assert (account.paths, account.findings) == ([], []) and says_so(account)


@each_way
def test_routes_that_are_used_at_once_differ_by_the_size_of_their_calls(account_of, seed, skew, log_calls):
    routes = Routes(seed, skew, log_calls)
    for route in range(ROUTES):
        routes.script(route, 1 + routes.rng.uniform(0, 0.005), size=100 + 10 * route)
    assert paired(account_of(*routes.all())) == ALL


@pytest.mark.parametrize("seed", range(20))
def test_no_stagger_gives_a_false_path_or_skew(account_of, seed):
    rng = random.Random(seed)
    skew, stagger = rng.choice([0, 0, 0.05, -0.3, 3.9]), rng.choice([0, 0.004, 0.02, 0.05, 0.3, 3.9])
    routes = Routes(seed, skew, log_calls=seed % 2 == 1)
    for route in range(ROUTES):
        routes.script(route, 1 + stagger * (route + rng.uniform(0, 0.1)))
    account = account_of(*routes.all())
    assert paired(account) <= ALL and (paired(account) == ALL or says_so(account))
    assert all(path.skew_s == pytest.approx(skew, abs=0.01) for path in account.paths)


@pytest.mark.parametrize("skew", [0, 41])
def test_a_few_calls_of_its_own_tell_one_route_from_the_rest(account_of, skew):
    routes = Routes(1, skew, log_calls=True)
    for route in range(ROUTES):
        routes.rng.seed(1)
        routes.script(route, 1)
    for at in (5, 6.5, 7):
        routes.get(4, at)
    account = account_of(*routes.all())
    assert (paired(account), blamed(account)) == ({(4, 4)}, [4]) and says_so(account)


@pytest.mark.parametrize(("seed", "skew"), [(0, 0), (1, 77), (2, -3.9)])
def test_busy_routes_with_equal_calls_at_random_moments(account_of, seed, skew):
    routes = Routes(seed, skew, log_calls=True, routes=5)
    for route in range(5):
        for _ in range(100):
            routes.get(route, routes.rng.uniform(1, 40))
    assert paired(account_of(*routes.all())) == {(route, route) for route in range(5)}


@pytest.mark.parametrize("log_calls", [False, True])
@pytest.mark.parametrize("stagger", [0, 3.9])
def test_two_proxies_for_each_route(account_of, log_calls, stagger):
    routes = Routes(2, log_calls=log_calls, apart=True, routes=4)
    for route in range(4):
        routes.script(route, 1 + stagger * route)
    account = account_of(*routes.all())
    assert paired(account) <= ALL and all(abs(path.skew_s) < 0.01 for path in account.paths)
    assert len(account.paths) == 4 if stagger else says_so(account)


def unrelated(seed, count, log_calls):
    """The two logs saw different runs of one script."""
    routes = Routes(seed, log_calls=log_calls, routes=count)
    for route in range(0, count, 2):
        routes.script(route, routes.rng.uniform(1, 300), sides=[0])
        routes.script(route, routes.rng.uniform(400, 700), sides=[1])
    return routes.all()


@pytest.mark.parametrize("seed", range(8))
def test_unrelated_routes_are_not_paired_by_a_wrong_clock(account_of, seed):
    account = account_of(*unrelated(seed, ROUTES, log_calls=seed % 2 == 1))
    assert blamed(account) == []
    assert all(path.summary.startswith("possibly") for path in account.paths)


@pytest.mark.parametrize("log_calls", [False, True])
def test_two_runs_of_one_script_are_never_taken_for_one(account_of, log_calls):
    """By chance, a few repeat each other to within a millisecond or two, as one run would."""
    accounts = [account_of(*unrelated(seed, 1, log_calls)) for seed in range(100)]
    assert not any(map(blamed, accounts))


def test_an_address_tells_routes_apart(account_of):
    routes = Routes(3, routes=3)
    for route in range(3):
        routes.logs["front", route].events[0].listeners[route].upstream = f"back:{route}"
        front, back = routes.sides(route)
        front.reset(1, 2)
        back.reset(1.001, 1.999)
    assert paired(account_of(*routes.all())) == {(0, 0), (1, 1), (2, 2)}


def test_connections_alone_pair_no_route_that_has_a_rival(account_of):
    routes = Routes(4, routes=2)
    for route in range(2):
        for log in routes.sides(route):
            log.opened(1)
    routes.sides(0)[0].call(1, 1.002, RANGE, "http", http_status=502, server="nginx")
    account = account_of(*routes.all())
    assert (account.paths, account.findings) == ([], []) and says_so(account)
