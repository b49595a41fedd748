"""One soak, and the judgement of it."""

import json
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.h2server import BareServer
from tests.soak import wire
from tests.soak.chaos import Chaos
from tests.soak.traffic import PREFIX, Change, Traffic
from tests.soak.weather import PLAIN, TLS, StormProxy, Weather
from tests.support import net, usage
from tests.support.capture import Capture
from tests.support.certs import Certs
from tests.support.cli import EXECUTABLE
from tests.support.etcd import Cluster, Etcd
from tests.support.etcd_client import EtcdClient, prefix_end
from tests.support.waiting import wait_until

MIB = 1 << 20
MEMORY_GROWTH = 4 * MIB
MOST_MEMORY = 512 * MIB
STORM_EVERY = 45.0


class Check(NamedTuple):
    passed: bool
    text: str


def soak(
    seconds: float, seed: int, directory: Path, executable: str = EXECUTABLE, say: Callable[[str], None] = print,
    storm_scale: float = 1,
) -> list[Check]:  # fmt: skip
    """Runs for `seconds`, and until every fault and storm has come. The log and the capture stay in `directory`."""
    usage.raise_descriptor_limit()
    with Cluster(3) as cluster, BareServer() as server:
        config = directory / "h2scope.json"
        listeners = [{"name": m.name, "listen": net.free_address(), "upstream": m.address} for m in cluster]
        certs = Certs(directory / "certs")
        keys = {"listen_cert": str(certs.server.cert), "listen_key": str(certs.server.key)}
        stormy = {"listen": "127.0.0.1:0", "upstream": server.address}
        listeners += [{"name": PLAIN, **stormy}, {"name": TLS, **stormy, **keys}]
        config.write_text(json.dumps({"listeners": listeners}))
        flags = ("--config", config, "--faults", "api", "--log", directory / "events.jsonl")
        with StormProxy(*flags, executable=executable) as proxy:
            idle_descriptors = usage.descriptors(proxy.pid)
            clients = [Traffic(member.name, proxy.addresses[member.name]) for member in cluster]
            chaos = Chaos(proxy, cluster, seed)
            weather = Weather(proxy, server, certs, storm_scale)
            both_legs = [peer.address for peer in (*clients, *cluster)]
            with Capture(directory / "capture.pcapng", *both_legs) as capture:
                memory, history = _exercise(clients, chaos, weather, seconds, say)
                with suppress(AssertionError):  # judged below
                    wait_until(lambda: usage.descriptors(proxy.pid) <= idle_descriptors)
                descriptors = usage.descriptors(proxy.pid)
            metrics, peak = proxy.metrics(), usage.resident_bytes(proxy.pid, "VmHWM")
            status, complaints = proxy.stop(), proxy.log()

    say("Reading the capture")
    listeners = {net.split(client.address)[1]: client.name for client in clients}
    tallies = wire.compare(capture, listeners, metrics, proxy.events("connection_close"))
    frames = sum(tally.certain for tally in tallies.values())
    trouble = [e for kind in ("internal_error", "inspection_lost", "limit", "log_dropped") for e in proxy.events(kind)]
    return [
        Check(chaos.tried_everything, f"{chaos.done.total()} faults and restarts of {len(chaos.done)} kinds"),
        Check(weather.tried_everything, f"storms: {dict(weather.done)}"),
        *(
            Check(proxy.counted[kind] == count, f"storms: {proxy.counted[kind]} {kind} events logged, of {count}")
            for kind, count in weather.expected.items()
        ),
        *_judge_data(clients, history),
        Check(frames > 0, f"tshark saw {frames} RST_STREAM and GOAWAY frames"),
        *(Check(tally.agrees, f"{kind} from {sender}: {tally}") for (kind, sender), tally in tallies.items()),
        _judge_memory(memory),
        Check(peak <= MOST_MEMORY, f"memory: {peak / MIB:.1f} MiB at its peak"),
        Check(descriptors <= idle_descriptors, f"descriptors: {idle_descriptors} before, {descriptors} after"),
        Check(not trouble, f"{len(trouble)} internal errors, limits or losses {trouble[:3] or ''}"),
        Check(status == 0 and not complaints, f"the proxy exited with {status} {complaints[-1000:]}"),
    ]


def _exercise(
    clients: list[Traffic], chaos: Chaos, weather: Weather, seconds: float, say: Callable[[str], None]
) -> tuple[list[int], list[Change]]:
    """Returns the proxy's memory after each step, and what etcd itself says was written."""
    stop_writing, stop_watching = threading.Event(), threading.Event()
    memory, begin, minutes = [], time.monotonic(), 0
    with ThreadPoolExecutor(3 * len(clients)) as pool:
        try:
            writers = [pool.submit(job, stop_writing) for c in clients for job in (c.write, c.keep_leases)]
            watchers = [pool.submit(client.watch, stop_watching) for client in clients]
            while (elapsed := time.monotonic() - begin) < seconds or not chaos.tried_everything:
                chaos.step()
                # All come at the start, so that the memory that they leave behind is not taken for growth.
                if not weather.tried_everything or elapsed > STORM_EVERY * weather.done.total():
                    weather.step()
                chaos.proxy.metrics()
                memory.append(usage.resident_bytes(chaos.proxy.pid))
                if elapsed // 60 > minutes:
                    minutes += 1
                    writes, open_files = sum(len(c.acknowledged) for c in clients), usage.descriptors(chaos.proxy.pid)
                    say(f"{minutes} min: {writes} writes, {memory[-1] / MIB:.1f} MiB, {open_files} descriptors")
            stop_writing.set()
            for writer in writers:
                writer.result()
            history = _history(chaos.cluster.leader())
            with suppress(AssertionError):  # judged later
                wait_until(lambda: all(client.seen and client.seen[-1][0] >= history[-1][0] for client in clients))
        finally:
            stop_writing.set()
            stop_watching.set()
    for watcher in watchers:
        watcher.result()
    return memory, history


def _history(member: Etcd) -> list[Change]:
    """Read without the proxy, up to a last write of our own."""
    history: list[Change] = []
    with EtcdClient(member.address, options=[("grpc.max_receive_message_length", -1)]) as direct:
        last = direct.put(PREFIX + b"end", b"", timeout=30)
        with direct.watch(PREFIX, prefix_end(PREFIX), 1, timeout=120) as watch:
            while not history or history[-1][0] < last:
                history += watch.changes()
    return history


def _judge_data(clients: list[Traffic], history: list[Change]) -> list[Check]:
    acknowledged = [change for client in clients for change in client.acknowledged]
    lost = set(acknowledged) - set(history)
    repeated = [key for key, count in Counter(key for _, key, _ in history).items() if count > 1]
    failed = sum(client.failed_writes for client in clients)
    renewals, leases_lost = sum(c.renewals for c in clients), sum(len(c.lost_leases) for c in clients)
    return [
        Check(bool(acknowledged) and not lost, f"{len(acknowledged)} writes acknowledged, {len(lost)} of them lost"),
        Check(not repeated, f"{failed} writes failed, {len(repeated)} were applied twice {repeated[:3] or ''}"),
        *(
            Check(c.seen == history, f"watch on {c.name}: {len(c.seen)} events, against etcd's {len(history)} in order")
            for c in clients
        ),
        Check(renewals > 0 and not leases_lost, f"{renewals} lease renewals, {leases_lost} leases lost"),
    ]


def _judge_memory(samples: list[int]) -> Check:
    """The first third is left out: bounded tables and histories are still filling."""
    third = len(samples) // 3
    middle, last = statistics.median(samples[third:-third]), statistics.median(samples[-third:])
    text = f"memory: {middle / MIB:.1f} MiB in the middle third, {last / MIB:.1f} MiB in the last"
    return Check(last - middle <= MEMORY_GROWTH, text)
