"""Four failures, each as the client reports it and as h2scope does."""

import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice

import grpc

from h2scope.api import Proxy, describe
from h2scope.demo import service
from h2scope.events import Event, Fault, Finding, Goaway, RstStream
from h2scope.outputs.terminal import paint

_PATIENCE = 8.0
_REPEAT_SECONDS = 8.0
_NEXT_STEP = """\
Now put it in front of your own etcd, and point a client at it:

    h2scope run --listen 127.0.0.1:12379 --upstream 127.0.0.1:2379
    etcdctl --endpoints 127.0.0.1:12379 put hello world

Or ask what a port speaks, with no proxy at all:  h2scope probe 127.0.0.1:2379"""


class Tour:
    def __init__(self, proxy: Proxy, say: Callable[[str], None], colour: bool, width: int) -> None:
        self._proxy = proxy
        self._say = say
        self._colour = colour
        self._width = width

    def run(self) -> None:
        self._title("1. A real reset", "The client asks for an export that is larger than it will accept.")
        self._oversized_reply()
        self._show(self._wait(RstStream, method=service.EXPORT), self._wait(Finding, kind="message-too-large"))

        self._title("2. A real GOAWAY", "The client waits on a quiet stream, with a keepalive that is too eager.")
        self._eager_keepalive()
        self._show(self._wait(Goaway, debug="too_many_pings"), self._wait(Finding, kind="too-many-pings"))

        self._title(
            "3. An injected fault",
            "A rule resets a running stream at its third message, with the code that a faulty mesh sends.",
        )
        self._injected_reset()
        self._show(self._wait(Fault), self._wait(RstStream, from_="proxy", to="client"))
        self._note("No server was changed, and the other stream on that connection went on.")

        self._title("4. A mismatch", "The client speaks TLS to a server that does not.")
        self._tls_client()
        self._show(self._wait(Finding, kind="tls-to-plaintext"))
        self._say(f"\n{self._bold('That was real traffic through the real proxy.')} {_NEXT_STEP}")

    def keep_going(self) -> None:
        """Healthy traffic with a failure now and then, for the page to show."""
        failures = [self._injected_reset, self._oversized_reply, self._eager_keepalive, self._tls_client]
        self._say = lambda _: None
        with service.connect(self._proxy.address) as channel:
            alerts = service.subscribe(channel, service.ALERTS)
            next(alerts)
            for failure in cycle(failures):
                due = time.monotonic() + _REPEAT_SECONDS
                while time.monotonic() < due:
                    service.call(channel, service.GET)
                    time.sleep(0.5)
                failure()

    def _oversized_reply(self) -> None:
        with self._client() as channel:
            service.call(channel, service.EXPORT)

    def _eager_keepalive(self) -> None:
        with self._client(keepalive_ms=1000) as channel:
            list(service.subscribe(channel, service.ALERTS, timeout=_PATIENCE))

    def _injected_reset(self) -> None:
        with self._client() as channel:
            bystander = service.subscribe(channel, service.TICKER)
            next(bystander)
            self._proxy.add_rule(
                name="mesh-reset",
                match={"method": service.TICKER, "headers": {"x-role": "victim"}},
                at="response_message",
                skip=2,
                times=1,
                do={"rst_stream": {"code": "STREAM_CLOSED"}},
            )
            try:
                list(service.subscribe(channel, service.TICKER, role="victim"))
            finally:
                list(islice(bystander, 6))

    def _tls_client(self) -> None:
        with self._client(tls=True) as channel:
            service.call(channel, service.GET)

    @contextmanager
    def _client(self, tls: bool = False, keepalive_ms: int | None = None) -> Iterator[grpc.Channel]:
        with service.connect(self._proxy.address, tls, keepalive_ms) as channel:
            try:
                yield channel
            except grpc.RpcError as error:
                self._note(f"The client says:  {error.code().name}: {error.details()}")

    def _wait(self, wanted: type[Event], /, **fields: object) -> Event:
        return self._proxy.wait_for(wanted, timeout=_PATIENCE, nth=1, **fields)

    def _show(self, *seen: Event) -> None:
        self._note("h2scope says:")
        for event in seen:
            self._say(textwrap.indent(describe(event, colour=self._colour, width=self._width - 3), "   "))

    def _title(self, title: str, story: str) -> None:
        self._say(f"\n{self._bold(title)}")
        self._note(story)

    def _note(self, text: str) -> None:
        self._say(textwrap.fill(text, self._width, initial_indent="   ", subsequent_indent="     "))

    def _bold(self, text: str) -> str:
        return paint(text, "bold", self._colour)
