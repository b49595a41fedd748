"""Real etcd members, clusters and etcdctl."""

import contextlib
import json
import os
import ssl
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tests.support import net, programs
from tests.support.certs import Identity
from tests.support.process import Process
from tests.support.waiting import wait_until

_API = {"ETCDCTL_API": "3"}
# Empty for the system's own etcd.
DEFAULT_VERSION = os.environ.get("TEST_ETCD", "")


def etcdctl(endpoint: str, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """`etcdctl(proxy.address, "get", "k").stdout`. The options are those of `programs.run`."""
    return programs.run("etcdctl", f"--endpoints={endpoint}", *args, env=_API, **options)


def etcdctl_process(endpoint: str, *args: object) -> Process:
    """For the commands that keep running: watch, lock, lease keep-alive."""
    return Process([programs.find("etcdctl"), f"--endpoints={endpoint}", *args], env=_API)


def tls_flags(identity: Identity) -> list[str]:
    """The flags for mutual TLS, which etcdctl and h2scope spell alike."""
    return [f"--cacert={identity.ca}", f"--cert={identity.cert}", f"--key={identity.key}"]


class Etcd(Process):
    """One member, alone unless it is part of a `Cluster`.

    `tls` is the client port's identity; `mutual` also demands a client certificate from the same CA. `output` is a
    descriptor for its log, such as a pipe that nobody reads. Later flags win, so `flags` can override ours.
    `version="3.5"` runs that release in place of the system's own, and TEST_ETCD=3.5 makes that the default.
    """

    def __init__(
        self,
        *flags: str,
        name: str = "m0",
        tls: Identity | None = None,
        mutual: bool = False,
        output: int | None = None,
        address: str | None = None,
        version: str = DEFAULT_VERSION,
    ) -> None:
        program = programs.find(f"etcd-{version}" if version else "etcd")
        super().__init__(output=output)
        self.name, self.tls, self.version = name, tls, version
        self.address = address or net.free_address()
        self.peer_address = net.free_address()
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.peer_url = f"http://{self.peer_address}"
        self.command = [
            program,
            f"--name={name}",
            f"--data-dir={self.directory / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster={name}={self.peer_url}",
            "--logger=zap",
            # A lone member has nobody to lose an election to, and starts five times sooner this way.
            "--heartbeat-interval=20",
            "--election-timeout=200",
        ]
        if tls:
            self.command += [f"--cert-file={tls.cert}", f"--key-file={tls.key}"]
        if mutual:
            self.command += ["--client-cert-auth", f"--trusted-ca-file={tls.ca}"]
        self.command += flags

    def get(self, path: str, timeout: float = 10) -> net.Response:
        """An HTTP/1 request straight to the member, which works with a bad server certificate too."""
        context = None
        if self.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.load_cert_chain(self.tls.bundle)
        return net.request(self.address, path, tls=context, timeout=timeout)

    def is_ready(self) -> bool:
        return self.get("/health", timeout=2).status == 200

    def ctl(self, *args: object, **options: Any) -> subprocess.CompletedProcess[str]:
        """etcdctl, straight to the member."""
        return etcdctl(self.url, *(tls_flags(self.tls) if self.tls else ()), *args, **options)

    def status(self) -> dict[str, Any]:
        return json.loads(self.ctl("endpoint", "status", "--write-out=json").stdout)[0]["Status"]

    def is_leader(self) -> bool:
        return b"\netcd_server_is_leader 1\n" in self.get("/metrics", timeout=2).body


class Cluster:
    """Members `m0`, `m1`, ... with etcd's default timing. Index it or iterate over it.

    To give one member its own flags or log, change its `command` or `output` before entering.
    """

    def __init__(self, size: int = 3, *flags: str, **options: Any) -> None:
        self.members: Sequence[Etcd] = [Etcd(name=f"m{i}", **options) for i in range(size)]
        initial = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.command += [f"--initial-cluster={initial}", "--heartbeat-interval=100", "--election-timeout=1000"]
            member.command += flags

    def __enter__(self) -> Self:
        try:
            for member in self.members:
                member.start(wait=False)
            for member in self.members:
                member.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        for member in self.members:
            member.close()

    def __iter__(self) -> Iterator[Etcd]:
        return iter(self.members)

    def __getitem__(self, index: int) -> Etcd:
        return self.members[index]

    def leader(self) -> Etcd:
        def current() -> Etcd | None:
            for member in self.members:
                with contextlib.suppress(OSError):
                    if member.running and member.is_leader():
                        return member
            return None

        return wait_until(current, what="a leader", interval=0.1)

    def followers(self) -> list[Etcd]:
        leader = self.leader()
        return [member for member in self.members if member is not leader]


class GrpcProxy(Process):
    """`etcd grpc-proxy` in front of one member."""

    def __init__(self, endpoint: str, *flags: str, version: str = "") -> None:
        program = programs.find(f"etcd-{version}" if version else "etcd")
        super().__init__()
        self.address = net.free_address()
        self.command = [program, "grpc-proxy", "start", f"--endpoints={endpoint}", f"--data-dir={self.directory}"]
        self.command += [f"--listen-addr={self.address}", f"--advertise-client-url={self.address}", *flags]

    def is_ready(self) -> bool:
        return net.is_listening(self.address)
