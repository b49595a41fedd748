"""A meshed pod in a network namespace of its own: netfilter sends a client's connections to Envoy, as Istio does.

`captured(story)` runs this module in that namespace, and gives the packets of both sides of the sidecar.
"""

import contextlib
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import net, programs
from tests.support.etcd import Etcd
from tests.support.etcd_client import EtcdClient
from tests.support.gateways import Envoy
from tests.support.hops import Nginx
from tests.support.tap import Tap, Tapped
from tests.support.waiting import wait_until
from tests.support.watched import fails

POD, SERVER, SIDECAR = "10.1.0.5", "10.2.0.1:2379", "127.0.0.1:15001"
CALLS, WATCHES = 24, 3
_MARK, _SO_MARK = 1337, 36
_RESET_HEADER = b"\0\0\4\3\0\0\0\0"


class Story(NamedTuple):
    packets: list[Tapped]
    # By then, both connections and all the watches were open.
    under_way_at: float


def captured(story: str) -> Story:
    """`healthy`, or who resets the watches when they have been silent: the `sidecar`, or a hop `behind` it.

    In `frozen` and `gone`, the sidecar is paused or killed before the last call. In `slow`, the server is paused.
    """
    for name in ("nft", "ip", "envoy", "etcd", "nginx"):
        programs.find(name)
    apart = ["unshare", "--net"]
    if programs.run(*apart, "nft", "add", "table", "ip", "mesh", check=False).returncode:
        raise programs.MissingPeer("the right to make a network namespace with netfilter")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "story")
        programs.run(*apart, sys.executable, "-m", __name__, story, path, cwd=programs.ROOT, timeout=100)
        packets, under_way_at = pickle.loads(path.read_bytes())
    return Story([Tapped(*packet) for packet in packets], under_way_at)


def _redirect() -> None:
    (host, port), sidecar_port = net.split(SERVER), net.split(SIDECAR)[1]
    assert len(programs.run("ip", "-oneline", "link", "show", "up").stdout.splitlines()) == 0, "not a new namespace"
    for command in (
        "ip link set lo up",
        f"ip address add {POD} dev lo",
        f"ip route add local {host} dev lo src {POD} table local",
        "nft add table ip mesh",
        "nft add chain ip mesh out { type nat hook output priority 0 ; }",
        f"nft add rule ip mesh out tcp dport {port} meta mark != {_MARK} redirect to :{sidecar_port}",
    ):
        programs.run(*command.split())


def _sidecar(manager: dict[str, str]) -> Envoy:
    host, port = net.split(SIDECAR)
    marked = {
        "source_address": {"address": POD, "port_value": 0},
        "socket_options": [{"level": 1, "name": _SO_MARK, "int_value": _MARK, "state": "STATE_PREBIND"}],
    }
    listener = {"address": {"socket_address": {"address": host, "port_value": port}}}
    envoy = Envoy(SERVER, manager=manager, cluster={"upstream_bind_config": marked}, listener=listener)
    envoy.address = SIDECAR
    return envoy


def _tell(story: str, path: str) -> None:
    _redirect()
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        etcd = start(Etcd())
        timer = "grpc_read_timeout 2s;" if story == "behind" else ""
        start(Nginx(etcd.address, server=f"listen {SERVER} http2;", location=timer))
        sidecar = start(_sidecar({"stream_idle_timeout": "2s"} if story == "sidecar" else {}))
        tap = Tap([net.split(SERVER)[1], net.split(SIDECAR)[1]])
        stack.callback(etcd.resume)
        with EtcdClient(SERVER) as client:
            client.get("k")
            watches = []
            for number in range(WATCHES):
                watches.append(client.watch("k" * (number + 1)))
                time.sleep(0.1)  # so that they end one by one
            under_way_at = time.time()
            for number in range(CALLS // 2):
                client.put("other", "v" * 10 * number)
                client.get("o" * (number + 1))
                time.sleep(0.05)  # the pace of a client
            for watch in watches:
                if story in ("sidecar", "behind"):
                    fails(lambda watch=watch: watch.call)
                else:
                    watch.call.cancel()
            client.get("k")
            packets = list(tap.packets())
            if mishap := {"frozen": sidecar.pause, "slow": etcd.pause, "gone": sidecar.kill}.get(story):
                mishap()
                fails(client.get, "k", timeout=2, wait_for_ready=True)
                packets += _with_resets(tap, {"frozen": 1, "slow": 2, "gone": 0}[story])
            Path(path).write_bytes(pickle.dumps(([tuple(packet) for packet in packets], under_way_at)))


def _with_resets(tap: Tap, count: int) -> list[Tapped]:
    """A client reports its deadline before it has sent the reset, which the sidecar has then yet to pass on."""
    packets: list[Tapped] = []

    def are_sent() -> bool:
        packets.extend(tap.packets())
        return sum(_RESET_HEADER in packet.data for packet in packets) >= count

    wait_until(are_sent)
    return packets


if __name__ == "__main__":
    _tell(*sys.argv[1:])
