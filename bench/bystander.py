"""A client that makes one call after another through a proxy, and notes how much CPU the proxy used meanwhile.

It is its own upstream, in one thread of a process of its own, so that little but the proxy can keep a call waiting.
"""

import json
import selectors
import signal
import sys
import time

from bench import h2client
from bench.h2server import Server
from tests.support import programs, usage
from tests.support.process import EventProcess
from tests.support.waiting import wait_until

_PAUSE = 0.002


class Bystander(EventProcess):
    def __init__(self, upstream: str, proxy: str, pid: int) -> None:
        super().__init__([sys.executable, "-m", "bench.bystander", upstream, proxy, pid], cwd=programs.ROOT)

    def is_ready(self) -> bool:
        return bool(self.events("worst"))

    def worst_wait(self) -> float:
        """Since this was last asked, in seconds of the proxy's CPU time."""
        before = len(self.events("worst"))
        self.signal(signal.SIGUSR1)
        return wait_until(lambda: self.events("worst")[before:], 120, self.log)[0]["seconds"]


def _main(upstream: str, proxy: str, pid: int) -> None:
    server, ended, asked = Server(upstream), [], [True]
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
    client = h2client.Connection(proxy, lambda _, stream: ended.append(stream))
    server.selector.register(client.socket, selectors.EVENT_READ, client.read)
    block, later = h2client.header_blocks("/bench.Bystander/Call", [None, None])
    worst = 0.0
    while True:
        client.open(block, b"", end=True)
        client.flush()
        began = usage.cpu_seconds(pid)
        while not ended:
            server.step()
        worst, block = max(worst, usage.cpu_seconds(pid) - began), later
        ended.clear()
        if asked:
            asked.clear()
            print(json.dumps({"event": "worst", "seconds": worst}), flush=True)
            worst = 0.0
        time.sleep(_PAUSE)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
