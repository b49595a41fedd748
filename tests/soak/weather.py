"""The storms. They break on listeners of their own, beside the traffic that is judged."""

import itertools
import re
from collections import Counter
from typing import IO

from bench import storms
from bench.h2server import BareServer
from tests.support.certs import Certs
from tests.support.cli import RunningProxy

PLAIN, TLS = "storm", "storm-tls"
_OF_A_STORM = re.compile(rb'{"event":"(call|rst_stream|connection_open|connection_close)".*?"listener":"storm')
_CUT_CONNECTIONS = 50


class StormProxy(RunningProxy):
    """Counts the storms' events and does not keep them, since there are about a million."""

    def _read(self, pipe: IO[bytes], lines: list[str]) -> None:
        self.counted: Counter[str] = Counter()
        with pipe:
            for line in pipe:
                if found := _OF_A_STORM.match(line):
                    self.counted[found[1].decode() + " cut" * (b'"ended":"cut","from":"upstream"' in line)] += 1
                elif line.endswith(b"\n"):
                    lines.append(line.decode())


class Weather:
    def __init__(self, proxy: StormProxy, server: BareServer, certs: Certs, scale: float) -> None:
        plain, tls, context = proxy.addresses[PLAIN], proxy.addresses[TLS], certs.client_context(alpn=["h2"])
        cancelled, cut = round(18_000 * scale), round(1000 * scale) * _CUT_CONNECTIONS
        clients, dying = round(1500 * scale), round(1000 * scale)
        # Each storm, and the events that it must leave in the log.
        self._kinds = {
            "cancels": (lambda: storms.cancels(plain, cancelled), {"rst_stream": cancelled, "connection_close": 1}),
            "cuts": (
                lambda: storms.cuts(plain, server, cut, _CUT_CONNECTIONS),
                {"call cut": cut, "connection_close": _CUT_CONNECTIONS},
            ),
            "handshakes": (lambda: storms.handshakes(tls, context, clients), {"connection_close": clients}),
            "deaths": (lambda: storms.deaths(plain, dying), {"connection_close": dying}),
        }
        self._order = itertools.cycle(self._kinds)
        self.done: Counter[str] = Counter()
        self.expected: Counter[str] = Counter()

    @property
    def tried_everything(self) -> bool:
        return len(self.done) == len(self._kinds)

    def step(self) -> None:
        name = next(self._order)
        storm, events = self._kinds[name]
        list(storm())
        self.done[name] += 1
        self.expected.update(events)
