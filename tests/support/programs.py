"""Finding and running the programs that serve as peers."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Under .peers/, and on no PATH.
_UNPACKED = {
    "envoy": "envoy/envoy/_bin/envoy",
    "etcd-3.5": "etcd-3.5/usr/bin/etcd",
    "aetcd": "aetcd/bin/python",
    "etcd3": "etcd3/bin/python",
}


class MissingPeer(Exception):
    """A peer is not installed. This skips a test, or fails it under CI unless NO_PEERS is set."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not installed (scripts/install-peers installs what it can)")


def need_peer(name: str) -> None:
    """Under `make quick`, a test is skipped the moment that it asks for a real peer."""
    if os.environ.get("NO_PEERS"):
        raise MissingPeer(name)


def find(name: str) -> str:
    if not name.endswith("/h2scope"):
        need_peer(name)
    # Our pinned copies win, and Debian keeps servers in sbin, which is not on an ordinary user's PATH.
    places = [str(ROOT / ".peers/conda/bin"), os.environ.get("PATH", ""), "/usr/sbin"]
    wanted = ROOT / ".peers" / _UNPACKED[name] if name in _UNPACKED else name
    path = shutil.which(str(wanted), path=os.pathsep.join(places))
    if path is None:
        raise MissingPeer(name)
    return path


def environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """Ours, without the settings that would point a peer somewhere other than loopback."""
    foreign = ("ETCD", "CONSUL_", "H2SCOPE_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "GRPC_PROXY")
    return {k: v for k, v in os.environ.items() if not k.upper().startswith(foreign)} | (extra or {})


def run(
    name: str,
    *args: object,
    check: bool = True,
    input: str = "",
    timeout: float = 60,
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, such as `run("promtool", "check", "metrics", input=text)`."""
    command = [find(name), *map(str, args)]
    done = subprocess.run(
        command, input=input, capture_output=True, errors="replace", timeout=timeout, env=environment(env), cwd=cwd
    )
    if check and done.returncode:
        raise AssertionError(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done
