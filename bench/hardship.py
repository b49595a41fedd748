"""The rows about storms: what a bystander waits, what dead clients cost, and what a short connection costs."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from bench import contenders, h2client, rounds, storms
from bench.bystander import Bystander
from bench.h2server import BareServer
from bench.loads import KEY, Load, Work
from bench.report import Report, spread, table
from bench.settings import Invalid, Settings
from bench.speed import staged
from tests.support import net, protobuf, usage
from tests.support.cli import RunningProxy
from tests.support.etcd_client import RANGE
from tests.support.hops import HAProxy
from tests.support.process import Process

WORST_WAIT_S = 0.05
IDLE_SHARE = 0.02
_MOST_ROUNDS = 3


class Front(NamedTuple):
    """A proxy with a plaintext and a TLS listener before `server`, and a third listener for the bystander."""

    process: Process
    plain: str
    tls: str
    server: BareServer
    bystander: Bystander


@contextmanager
def _front(settings: Settings, name: str) -> Iterator[Front]:
    with ExitStack() as stack:
        server, own = stack.enter_context(BareServer()), settings.certs.server
        tls, aside, behind = net.free_address(), net.free_address(), net.free_address()
        if name == "h2scope":
            keys = {"listen_cert": str(own.cert), "listen_key": str(own.key)}
            listeners = [
                {"name": "plain", "listen": "127.0.0.1:0", "upstream": server.address},
                {"name": "tls", "listen": tls, "upstream": server.address, **keys},
                {"name": "aside", "listen": aside, "upstream": behind},
            ]
            proxy = contenders.h2scope_with_config(settings, listeners)
        else:
            more = f"""listen tls\nbind {tls} ssl crt {own.bundle} alpn h2\nserver up {server.address} proto h2
                listen aside\nbind {aside} proto h2\nserver up {behind} proto h2"""
            tuning = f"tune.h2.max-concurrent-streams 100000\ntune.h2.initial-window-size {1 << 20}"
            proxy = HAProxy(server.address, settings="http-reuse always", tuning=tuning, more=more, connections=4000)
        stack.enter_context(proxy)
        yield Front(proxy, proxy.address, tls, server, stack.enter_context(Bystander(behind, aside, proxy.pid)))


def _share_of_core(pid: int, seconds: float) -> float:
    before = usage.cpu_seconds(pid)
    time.sleep(seconds)
    return (usage.cpu_seconds(pid) - before) / seconds


def _let_it_settle(pid: int) -> None:
    for _ in range(600):
        if _share_of_core(pid, 0.2) < 0.25:
            return
    raise Invalid("the proxy was still busy after two minutes")


def _worst_wait(front: Front, storm: Iterator[None]) -> float:
    next(storm)
    _let_it_settle(front.process.pid)
    front.bystander.worst_wait()
    next(storm, None)
    _let_it_settle(front.process.pid)
    return front.bystander.worst_wait()


def _contenders(settings: Settings) -> list[str]:
    return [name for name in ("h2scope", "haproxy") if name in settings.proxies]


def bystander(settings: Settings, report: Report) -> None:
    report.heading("A bystander's worst wait, in ms of the proxy's CPU time")
    cancelled, cut, clients = settings.scaled(18_000), settings.scaled(50_000, 50), settings.scaled(1500)
    context = settings.certs.client_context(alpn=["h2"])
    cases: dict[str, Callable[[Front], Iterator[None]]] = {
        f"{cancelled:,} cancels": lambda front: storms.cancels(front.plain, cancelled),
        f"{cut:,} cut on 1 connection": lambda front: storms.cuts(front.plain, front.server, cut, 1),
        f"{cut:,} cut on 50": lambda front: storms.cuts(front.plain, front.server, cut, 50),
        f"{clients:,} TLS clients": lambda front: storms.handshakes(front.tls, context, clients),
    }
    waits: dict[str, dict[str, list[float]]] = {case: {} for case in cases}
    count, gauge = min(_MOST_ROUNDS, settings.rounds), None
    for name in _contenders(settings):
        with _front(settings, name) as front:
            for case, storm in cases.items():
                waits[case][name] = [_worst_wait(front, storm(front)) for _ in range(count)]
            if isinstance(front.process, RunningProxy):
                gauge = front.process.metrics().value("h2scope_loop_pause_max_seconds")
                _check_logged(front.process, resets=count * cancelled, calls=count * (cancelled + 2 * cut))
    names = _contenders(settings)
    table(["", *names], [[case, *(spread(found[name], 1e3) for name in names)] for case, found in waits.items()])
    if gauge is not None:
        print(f"h2scope logged every reset and call. Its own gauge of the worst wait said {gauge * 1e3:.1f} ms.\n")
        for case, found in waits.items():
            allowed = max(WORST_WAIT_S, statistics.median(found.get("haproxy", [0])))
            report.target(f"bystander: {case}", max(found["h2scope"]) * 1e3, round(allowed * 1e3), "ms")


def _check_logged(proxy: RunningProxy, resets: int, calls: int) -> None:
    """By the text of the lines, since parsing them all would take longer than the storms."""
    if dropped := proxy.metrics().value("h2scope_log_dropped_total"):
        raise Invalid(f"h2scope dropped {dropped:.0f} events")
    proxy.stop()
    lines = [line for line in proxy.lines if '"listener":"aside"' not in line]
    for kind, wanted in (("rst_stream", resets), ("call", calls), ("inspection_lost", 0), ("internal_error", 0)):
        if (found := sum(f'"event":"{kind}"' in line for line in lines)) != wanted:
            raise Invalid(f"h2scope logged {found} {kind} events, and not {wanted}")


def dead(settings: Settings, report: Report) -> None:
    clients = settings.scaled(1000)
    report.heading(f"CPU one second after {clients:,} clients died with data unread")
    shares = {}
    for name in _contenders(settings):
        with _front(settings, name) as front:
            front.bystander.kill()
            for _ in storms.deaths(front.plain, clients):
                _let_it_settle(front.process.pid)
            time.sleep(1)
            shares[name] = _share_of_core(front.process.pid, 2)
    table(["", "% of a core"], [[name, f"{share * 100:.2f}"] for name, share in shares.items()])
    if "h2scope" in shares:
        report.target("dead: CPU afterwards", shares["h2scope"] * 100, IDLE_SHARE * 100, "%")


def _short_connections(settings: Settings, address: str) -> Load:
    count, together = settings.scaled(2000, 10), 10
    (block,), request = h2client.header_blocks(RANGE, [None]), protobuf.encode({1: KEY})

    def run() -> Work:
        latencies = []
        for _ in range(count // together):
            begin, ended = time.monotonic(), []
            group = h2client.Connections(address, together, lambda _, stream, ended=ended: ended.append(stream))
            for connection in group.all:
                connection.open(block, request, end=True)
            group.run_until(lambda ended=ended: len(ended) == together)
            group.close()
            if group.messages != together:
                raise Invalid("a call failed")
            latencies.append(time.monotonic() - begin)
        return Work(count, sum(latencies), latencies, count)

    return run


def short(settings: Settings, report: Report) -> None:
    report.heading("Short plaintext connections with one Range each, 10 at a time; HAProxy reuses no connection")
    with staged(settings) as stage:
        factories = {
            "h2scope": lambda: contenders.h2scope(settings, stage.etcd),
            "haproxy": lambda: HAProxy(stage.etcd.address, settings="http-reuse never"),
        }
        proxies = {name: stage.stack.enter_context(factories[name]()) for name in _contenders(settings)}
        entrants = {name: (proxy, _short_connections(settings, proxy.address)) for name, proxy in proxies.items()}
        figures = rounds.measure(entrants, settings.rounds)
    report.figures("connection", figures)
    if len(figures) == 2:
        for kind, limit in (("must", 2.0), ("aim", 1.0)):
            report.target("short: CPU / haproxy", figures["h2scope"].cost / figures["haproxy"].cost, limit, "x", kind)
