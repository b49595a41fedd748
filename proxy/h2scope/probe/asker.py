"""The `Asker` that a system's survey is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import trio

from h2scope.diagnosis.facts import Asker, Page, ProbeCall, ProbeFacts, Rpc
from h2scope.probe import contexts
from h2scope.probe.channel import Endpoint, open_channel
from h2scope.probe.http1 import Browser
from h2scope.probe.http2 import Session


@dataclass
class PortAsker:
    facts: ProbeFacts
    deep: bool
    endpoint: Endpoint
    session: Session | None
    browser: Browser | None

    async def call(self, *calls: ProbeCall, wait: float) -> list[Rpc]:
        assert self.session is not None
        return await self.session.call(*calls, wait=wait)

    async def get(self, path: str, wait: float | None = None) -> Page | None:
        return await self.browser.get(path, wait) if self.browser else None

    async def look_at(self, path: str) -> Page | None:
        pages = self.facts.pages
        if path not in pages and all(page.status for page in pages.values()) and (page := await self.get(path)):
            pages[path] = page
        return pages.get(path)

    async def knock(self, data: bytes, *answers: bytes) -> bool:
        answer = b""
        async with open_channel(self.endpoint) as channel:
            with trio.move_on_after(self.endpoint.patience):
                await channel.send(data)
                while len(answer) < len(answers[0]) and (more := await channel.receive()):
                    answer += more
        return answer.startswith(answers)

    async def speaks_after(self, prefix: bytes, protocol: Literal["h2", "tls"]) -> bool:
        async with open_channel(self.endpoint) as channel:
            if protocol == "h2":
                return (await Session(channel).open(prefix)).reply == "h2"
            await channel.send(prefix)
            # An alert does not count: any TLS server may send one on meeting the prefix.
            negotiated = await channel.start_tls(contexts.onlooker([]), [])
            return negotiated or (channel.tls is not None and channel.tls.certificate is not None)

    async def together(self, *steps: Callable[[Asker], Awaitable[None]]) -> None:
        async with trio.open_nursery() as nursery:
            for step in steps:
                nursery.start_soon(step, self)
