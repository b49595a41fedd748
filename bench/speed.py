"""The rows that compare CPU with the peers'."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

from bench import contenders, h2client, loads, rounds
from bench.report import Report
from bench.settings import PEERS, Settings
from tests.support.etcd import Etcd
from tests.support.process import Process

BUSY = {"calls": 10_240, "connections": 4, "streams": 32}
LASTING = 30_720


@dataclass(frozen=True)
class Stage:
    """One etcd with its data, and everything started in front of it."""

    settings: Settings
    etcd: Etcd
    stack: ExitStack

    def proxies(self, bulk: bool = False) -> dict[str, Process | None]:
        started: dict[str, Process | None] = {}
        for name in self.settings.proxies:
            if name == "h2scope":
                started[name] = self.stack.enter_context(contenders.h2scope(self.settings, self.etcd))
            elif name in PEERS:
                started[name] = self.stack.enter_context(contenders.PEER_FACTORIES[name](self.etcd, bulk))
            else:
                started[name] = None
        return started

    def ranges(self, address: str, **shape: object) -> loads.Load:
        return loads.ranges(self.settings, self.etcd, address, **(BUSY | shape))

    def puts(self, address: str) -> loads.Load:
        return loads.puts(self.settings, self.etcd, address, **BUSY)

    def ranges_with_timeouts(self, address: str, **shape: int) -> loads.Load:
        return loads.ranges_with_timeouts(self.settings, address, **(BUSY | shape), tls=bool(self.etcd.tls))

    def watch_events(self, address: str) -> loads.Load:
        key = f"/bench/watched/{address}"
        group = self.stack.enter_context(closing(h2client.Connections(address, 4)))
        loads.open_watches(group, key, 250)
        return loads.watch_events(self.settings, self.stack.enter_context(loads.client(self.etcd)), group, key, 40)


@contextmanager
def staged(settings: Settings, tls: bool = False) -> Iterator[Stage]:
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tls=settings.certs.server if tls else None))
        loads.fill(etcd)
        yield Stage(settings, etcd, stack)


@dataclass(frozen=True)
class Row:
    """`must` and `aim` give the largest ratio of our CPU to a peer's, or to the `best` peer's."""

    name: str
    title: str
    unit: str
    load: Callable[[Stage, str], loads.Load]
    must: dict[str, float]
    aim: float = 1.0
    tls: bool = False
    bulk: bool = False

    def __call__(self, settings: Settings, report: Report) -> None:
        report.heading(self.title)
        with staged(settings, self.tls) as stage:
            entrants = {
                name: (process, self.load(stage, (process or stage.etcd).address))
                for name, process in stage.proxies(self.bulk).items()
            }
            figures = rounds.measure(entrants, settings.rounds)
        report.figures(self.unit, figures)
        costs = {name: figures[name].cost for name in PEERS if name in figures}
        if "h2scope" not in figures or not costs:
            return
        best = min(costs, key=costs.get)
        for kind, targets in (("must", self.must), ("aim", {"best": self.aim})):
            for against, limit in targets.items():
                peer, label = (best, f"the best ({best})") if against == "best" else (against, against)
                if peer in costs:
                    report.target(
                        f"{self.name}: CPU / {label}", figures["h2scope"].cost / costs[peer], limit, "x", kind
                    )


ROWS = [
    Row(
        "range",
        "An etcd Range, 4 connections x 32 streams",
        "call",
        Stage.ranges,
        {"haproxy": 1.0, "nginx": 1.0, "best": 1.0},
    ),
    Row(
        "put",
        "An etcd Put of 100 bytes, 4 connections x 32 streams",
        "call",
        Stage.puts,
        {"haproxy": 1.0, "nginx": 1.0, "best": 1.5},
    ),
    Row(
        "timeout",
        "The same with a new grpc-timeout in every request",
        "call",
        Stage.ranges_with_timeouts,
        {"haproxy": 1.25},
    ),
    Row(
        "single",
        "One call at a time",
        "call",
        partial(Stage.ranges, calls=1500, connections=1, streams=1),
        {"haproxy": 1.5},
    ),
    Row(
        "tls",
        "4 connections x 32 streams, TLS on both sides, from h2load",
        "call",
        partial(Stage.ranges, calls=LASTING),
        {"haproxy": 1.25},
        tls=True,
    ),
    Row(
        "tls-brief",
        "The same on connections that end after 1,280 calls, so that their handshakes weigh more",
        "call",
        partial(Stage.ranges, calls=5120),
        {"haproxy": 1.25},
        tls=True,
    ),
    Row(
        "tls-one",
        "The same on 1 connection x 128 streams, so that a read holds more calls",
        "call",
        partial(Stage.ranges, connections=1, streams=128),
        {"haproxy": 1.25},
        tls=True,
    ),
    Row(
        "tls-timeout",
        "4 connections x 32 streams, TLS, from the benchmark's own client with a new grpc-timeout in every request",
        "call",
        partial(Stage.ranges_with_timeouts, calls=LASTING),
        {"haproxy": 1.25},
        tls=True,
    ),
    Row(
        "watch",
        "A watch event to 1,000 streams on 4 connections (latency: until the last has it)",
        "event",
        Stage.watch_events,
        {"haproxy": 1.25},
    ),
    Row(
        "large",
        "Responses of 1 MiB, 4 connections x 2 streams",
        "MiB",
        partial(Stage.ranges, calls=240, streams=2, key=loads.BIG_KEY),
        {"best": 1.0},
        aim=0.6,
        bulk=True,
    ),
]


def rules(settings: Settings, report: Report) -> None:
    report.heading("The first row with 100 rules that match nothing")
    with staged(settings) as stage:
        factories = {"no rules": contenders.h2scope, "100 rules": contenders.h2scope_with_rules}
        proxies = {name: stage.stack.enter_context(make(settings, stage.etcd)) for name, make in factories.items()}
        # Twice the rounds, because the difference in question is no larger than the noise.
        entrants = {name: (proxy, stage.ranges(proxy.address)) for name, proxy in proxies.items()}
        figures = rounds.measure(entrants, 2 * settings.rounds)
    report.figures("call", figures)
    report.target("rules: CPU / no rules", figures["100 rules"].cost / figures["no rules"].cost, 1.15, "x")
