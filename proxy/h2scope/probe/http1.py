"""The probe as an HTTP/1 client."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass

import h11
import trio

from h2scope.diagnosis.facts import PROBE_AGENT, Page
from h2scope.probe.channel import Channel, Endpoint, open_channel
from h2scope.wire.text import wire_text

ALPN = ["http/1.1"]
_LONGEST_BODY = 65_536
_KEPT_HEADERS = (b"server", b"via", b"content-type", b"x-")


@dataclass(frozen=True)
class Browser:
    """Fetches each page on a connection of its own, over verified TLS if it has a context."""

    endpoint: Endpoint
    context: ssl.SSLContext | None = None

    async def get(self, path: str, wait: float | None, headers: Sequence[tuple[str, str]], most: int) -> Page:
        page, body, started = Page("silent", 0.0), bytearray(), trio.current_time()
        most = most or _LONGEST_BODY
        with trio.move_on_after(wait or self.endpoint.patience):
            async with open_channel(self.endpoint) as channel:
                if self.context is None or await channel.start_tls(self.context, ALPN):
                    await _exchange(channel, path, headers, page, body, most)
                if page.outcome == "silent" and channel.reply() != "silent":
                    page.outcome = "closed"
        page.seconds, page.body = trio.current_time() - started, wire_text(bytes(body), most)
        return page


async def _exchange(
    channel: Channel, path: str, extra: Sequence[tuple[str, str]], page: Page, body: bytearray, most: int
) -> None:
    connection = h11.Connection(h11.CLIENT)
    headers = [("host", channel.endpoint.authority), ("user-agent", PROBE_AGENT), ("connection", "close"), *extra]
    try:
        await channel.send(connection.send(h11.Request(method="GET", target=path, headers=headers)))
        while len(body) < most:
            event = connection.next_event()
            if event is h11.NEED_DATA:
                connection.receive_data(await channel.receive())
            elif isinstance(event, h11.Response):
                page.outcome, page.status = "answered", event.status_code
                kept = ((name, value) for name, value in event.headers if name.startswith(_KEPT_HEADERS))
                page.headers = {wire_text(name): wire_text(value, 100) for name, value in kept}
            elif isinstance(event, h11.Data):
                body += event.data
            elif not isinstance(event, h11.InformationalResponse):
                return
    except h11.ProtocolError:
        return
