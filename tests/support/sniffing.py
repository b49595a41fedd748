"""`h2scope sniff`, on a pipe that a test or dumpcap writes to."""

import os
import socket
from pathlib import Path
from typing import Any

from tests.support import net, programs
from tests.support.cli import EXECUTABLE, RunningProxy
from tests.support.process import EventProcess, Process
from tests.support.waiting import wait_until


class RunningSniff(RunningProxy):
    """Without `path` it reads `pipe`, a FIFO, which `write` writes to and `end_input` closes."""

    def __init__(self, *args: object, path: Path | None = None, executable: str = EXECUTABLE, **options: Any) -> None:
        EventProcess.__init__(self, **options)
        self.pipe = self.directory / "pipe"
        os.mkfifo(self.pipe)
        self.command = [executable, "sniff", path or self.pipe, "--admin", "127.0.0.1:0", *args]
        self._writer = None

    def wait_ready(self, timeout: float = 60) -> None:
        self.ready = self.wait_for("ready", timeout)
        self.admin = self.ready["admin"]

    def write(self, data: bytes) -> None:
        self._writer = self._writer or self.pipe.open("wb")
        self._writer.write(data)
        self._writer.flush()

    def end_input(self) -> int:
        self._writer.close()
        return self.wait()

    def capture(self) -> dict[str, Any]:
        return self.api("/api/status")["capture"]

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        super().close()


class Dumpcap(Process):
    """Pipes the loopback traffic of `addresses` into a sniff. `flags` go to dumpcap."""

    def __init__(self, sniff: RunningSniff, *addresses: str, flags: tuple[str, ...] = ()) -> None:
        program = programs.find("dumpcap")
        super().__init__()
        self._sniff = sniff
        self._marker_port = net.free_port()
        wanted = [*(f"tcp port {net.split(address)[1]}" for address in addresses), f"udp port {self._marker_port}"]
        self.command = [program, "-q", "-i", "lo", "-B", 64, "-f", " or ".join(wanted), "-w", "-", *flags]

    def _stdout(self, output: int) -> int:
        self._pipe = os.open(self._sniff.pipe, os.O_WRONLY)
        return self._pipe

    def _started(self) -> None:
        os.close(self._pipe)

    def wait_ready(self, timeout: float = 60) -> None:
        def has_captured() -> bool:
            if not self.running and "permi" in self.log():
                raise programs.MissingPeer("a dumpcap that may capture")
            assert self.running, self.log()
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.sendto(b"marker", ("127.0.0.1", self._marker_port))
            return self._sniff.capture()["packets"] > 0

        wait_until(has_captured, timeout, "dumpcap to capture a packet", interval=0.1)
