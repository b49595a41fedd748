"""The `Asker` that a system's survey is given."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import trio

from h2scope.diagnosis.facts import Asker, LoginKind, LoginResult, Page, ProbeCall, ProbeFacts, Rpc
from h2scope.probe import contexts
from h2scope.probe.channel import Endpoint, open_channel
from h2scope.probe.http1 import Browser
from h2scope.probe.http2 import Session
from h2scope.probe.login import Logins

# So much of a secret gives it away, even in a text that was cut short.
_TELLING = 8


@dataclass
class PortAsker:
    facts: ProbeFacts
    deep: bool
    endpoint: Endpoint
    session: Session | None
    browser: Browser | None
    logins: Logins

    async def call(self, *calls: ProbeCall, wait: float) -> list[Rpc]:
        assert self.session is not None
        answers = await self.session.call(*calls, wait=wait)
        for call, answer in zip(calls, answers, strict=True):
            if call.secret and _repeats(answer.message + answer.server, call.secret):
                answer.message, answer.server = "(its text is withheld)", ""
        return answers

    async def get(
        self, path: str, wait: float | None = None, *, headers: Sequence[tuple[str, str]] = (), most: int = 0
    ) -> Page | None:
        return await self.browser.get(path, wait, headers, most) if self.browser else None

    def login(self, kind: LoginKind) -> str | None:
        facts, handshake = self.facts, self.facts.handshake
        if kind not in self.logins.values:
            return None
        is_verified = handshake is not None and handshake.verified and not handshake.also_plaintext
        if not is_verified and (facts.wants_tls or facts.speaks_tls or self.logins.need_tls):
            facts.login = LoginResult(kind, "untested", "not sent, because this is not verified TLS")
            return None
        return self.logins.values[kind]

    async def pause(self, seconds: float) -> None:
        await trio.sleep(seconds)

    async def look_at(self, path: str) -> Page | None:
        pages = self.facts.pages
        if path not in pages and all(page.status for page in pages.values()) and (page := await self.get(path)):
            pages[path] = page
        return pages.get(path)

    async def knock(self, data: bytes, size: int) -> bytes:
        answer = b""
        async with open_channel(self.endpoint) as channel:
            with trio.move_on_after(self.endpoint.patience):
                await channel.send(data)
                while len(answer) < size and (more := await channel.receive()):
                    answer += more
        return answer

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


def _repeats(text: str, secret: str) -> bool:
    return any(secret[at : at + _TELLING] in text for at in range(max(1, len(secret) - _TELLING + 1)))
