"""The order of a probe's steps. Each is taken only if the earlier ones leave its question open."""

import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

import trio

from h2scope.catalogue import Catalogue
from h2scope.config.errors import ConfigError
from h2scope.config.model import Upstream, make_upstream
from h2scope.diagnosis.cause import ProbeWish
from h2scope.diagnosis.checklist import checklist
from h2scope.diagnosis.facts import Handshake, Http2, LoginResult, ProbeCall, ProbeFacts, Survey
from h2scope.events import ProbeStep
from h2scope.probe import contexts, http1
from h2scope.probe.asker import PortAsker
from h2scope.probe.channel import Channel, Endpoint, open_channel
from h2scope.probe.http1 import Browser
from h2scope.probe.http2 import Session
from h2scope.probe.login import BEARER, Logins
from h2scope.probe.reflection import reflect
from h2scope.transport import reason
from h2scope.wire import codes

PATIENCE = 2.0
_ALPN = ["h2", "http/1.1"]
_MOST_ADDRESSES = 4
# Under TLS 1.3 a server turns a client certificate down only after the handshake.
_ALERT_WAIT = 0.5
_PULSE_FOR, _PULSE_GAP = 5.0, 0.1
_HEALTH = ProbeCall("/grpc.health.v1.Health/Check")
_NO_LOGINS = Logins()


async def run_wish(wish: ProbeWish, upstream: Upstream, catalogue: Catalogue) -> ProbeFacts:
    """For the running proxy. It mostly asks because of a mute close, so it tries both TLS and plaintext."""
    patience = _PULSE_FOR if wish.takes_pulse else PATIENCE
    prober = _Prober(upstream, catalogue, patience, deep=wish.deep, tries_both=not (wish.deep or wish.takes_pulse))
    prober.facts.wants_tls, prober.facts.by_proxy = upstream.tls or None, True
    try:
        return await prober.run(wish.takes_pulse)
    except ConfigError as error:  # a certificate file that is being replaced
        return ProbeFacts(str(upstream.address), steps=[ProbeStep(step="settings", ok=False, detail=str(error))])


async def probe(
    upstream: Upstream,
    catalogue: Catalogue,
    patience: float = PATIENCE,
    cluster: bool = False,
    logins: Logins = _NO_LOGINS,
) -> ProbeFacts:
    """Only with `cluster` does it dial addresses that the server names. Raises `ConfigError` for a bad TLS file."""
    if upstream.tls:
        await contexts.verifying(upstream, _ALPN)
    facts = await _Prober(upstream, catalogue, patience, deep=True, logins=logins).run()
    facts.whole_cluster = cluster

    async def visit(found: dict[int, ProbeFacts], member_id: int, urls: Sequence[str], deep: bool) -> None:
        own_logins = replace(logins, need_tls=True) if deep else _NO_LOGINS
        for url in urls:
            try:
                listed = contexts.for_member(upstream, make_upstream(url))
            except ConfigError:
                continue
            if listed.address.path is None:  # a socket's path means nothing on this machine
                found[member_id] = await _Prober(listed, catalogue, patience, deep, logins=own_logins).run()
                if found[member_id].connected:
                    return

    async with trio.open_nursery() as nursery:
        for member in facts.survey.members if cluster and facts.survey else ():
            nursery.start_soon(visit, facts.members, member.id, member.client_urls, True)
            nursery.start_soon(visit, facts.peers, member.id, member.peer_urls, False)
    return facts


class _Prober:
    def __init__(
        self,
        upstream: Upstream,
        catalogue: Catalogue,
        patience: float,
        deep: bool,
        tries_both: bool = False,
        logins: Logins = _NO_LOGINS,
    ) -> None:
        self._upstream = upstream
        self._catalogue = catalogue
        self._deep = deep
        self._logins = logins
        self._tries_both = tries_both
        self._channels = AsyncExitStack()
        # The connection that showed that the port is open, until a step uses it.
        self._spare: Channel | None = None
        self._session: Session | None = None
        self._used: list[Channel] = []
        self.facts = ProbeFacts(
            str(upstream.address),
            at=time.time(),
            wants_tls=upstream.tls or upstream.address.tls,
            expected_name=upstream.expected_name,
            port=upstream.address.port,
            patience=patience,
        )

    async def run(self, takes_pulse: bool = False) -> ProbeFacts:
        facts, started = self.facts, trio.current_time()
        # Every step has its own limit. This one bounds their sum, for a peer that uses up each.
        with trio.move_on_after(12 + 8 * facts.patience):
            async with self._channels:
                facts.own_certificate = await contexts.own_certificate(self._upstream)
                if endpoint := await self._connect():
                    await self._find_transport(endpoint)
                    await self._identify(endpoint)
                    if takes_pulse:
                        await self._take_pulse(started)
        facts.seconds = trio.current_time() - started
        if facts.login is None and facts.answers and (kind := next(iter(self._logins.values), None)):
            facts.login = LoginResult(kind, "untested", f"not sent, because {kind.variable} is not for this port")
        servers = [step.server for step in (facts.grpc, facts.http2) if step]
        servers += [page.headers.get("server", "") for page in facts.pages.values()]
        # A product that doubles for another puts its name on its HTTP errors.
        may_double = facts.speaks_tls and not (facts.grpc and facts.grpc.outcome == "http")
        settings = facts.http2.settings if facts.http2 else {}
        facts.product = self._catalogue.product_of(" ".join(servers), settings, may_double)
        facts.steps = checklist(facts)
        return facts

    async def _connect(self) -> Endpoint | None:
        for endpoint in await self._resolve():
            try:
                self._spare = await self._channels.enter_async_context(open_channel(endpoint))
                self.facts.connect_error = self._spare.error
            except OSError as error:  # no descriptor left, or no IPv6 here
                self.facts.connect_error = reason(error)
            if self.facts.connect_error is None:
                return endpoint
        return None

    async def _resolve(self) -> list[Endpoint]:
        facts, address = self.facts, self._upstream.address
        name = facts.expected_name.encode("idna").decode()
        if address.path is not None:
            return [Endpoint(socket.AF_UNIX, address.path, name, name, facts.patience)]
        authority = f"[{name}]:{address.port}" if ":" in name else f"{name}:{address.port}"
        wait = max(5.0, facts.patience)
        facts.dns_error = f"no answer in {wait:g}s"
        with trio.move_on_after(wait):
            try:
                found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                facts.dns_error = reason(error) if isinstance(error, OSError) else "not a host name"
                return []
            endpoints = [Endpoint(entry[0], entry[4], name, authority, facts.patience) for entry in found]
            facts.dns_error, facts.addresses = None, list(dict.fromkeys(map(str, endpoints)))
            return list(dict.fromkeys(endpoints))[:_MOST_ADDRESSES]
        return []

    async def _dial(self, endpoint: Endpoint) -> Channel:
        channel, self._spare = self._spare, None
        self._used.append(channel or await self._channels.enter_async_context(open_channel(endpoint)))
        return self._used[-1]

    async def _find_transport(self, endpoint: Endpoint) -> None:
        facts = self.facts
        if facts.wants_tls:
            await self._try_tls(endpoint)
        if not facts.speaks_tls:
            await self._start_http2(await self._dial(endpoint))
        # Some web servers answer plaintext on a TLS port with an HTTP/1 error.
        if not facts.wants_tls and (self._tries_both or self._session is None):
            await self._try_tls(endpoint)

    async def _start_http2(self, channel: Channel) -> None:
        session = Session(channel)
        self.facts.http2 = await session.open()
        works = self.facts.http2.reply == "h2" and self.facts.http2.goaway is None
        self._session = session if works else None

    async def _try_tls(self, endpoint: Endpoint) -> None:
        await contexts.load_certificate_parser()
        channel = await self._shake_hands(endpoint, _ALPN)
        if channel.tls is not None and channel.tls.alpn == "http/1.1":
            # It may only prefer that. gRPC clients leave it no choice.
            insisting = await self._shake_hands(endpoint, ["h2"])
            if insisting.tls is not None and insisting.tls.alpn == "h2":
                channel = insisting
        assert channel.tls is not None
        verified = channel.tls.negotiated
        handshake = self.facts.handshake = Handshake("tls" if verified else channel.reply(), channel.tls, verified)
        if self._session is not None:
            handshake.also_plaintext = True
        elif verified:
            await self._start_http2(channel)
        elif self.facts.speaks_tls:
            self.facts.http2 = None
            if handshake.tls.verify_code is not None:
                await self._look_at_certificate(endpoint, handshake)

    async def _shake_hands(self, endpoint: Endpoint, alpn: list[str]) -> Channel:
        context = await contexts.verifying(self._upstream, alpn)
        channel = await self._dial(endpoint)
        await channel.start_tls(context, alpn)
        return channel

    async def _look_at_certificate(self, endpoint: Endpoint, handshake: Handshake) -> None:
        async with open_channel(endpoint) as channel:
            if await channel.start_tls(contexts.onlooker(_ALPN), _ALPN):
                with trio.move_on_after(_ALERT_WAIT):
                    await channel.receive()
        if seen := channel.tls:
            own = handshake.tls
            own.certificate, own.version, own.alpn = seen.certificate or own.certificate, seen.version, seen.alpn
            handshake.demands_certificate = seen.alert is not None and seen.certificate is not None

    async def _identify(self, endpoint: Endpoint) -> None:
        facts, handshake = self.facts, self.facts.handshake
        browser: Browser | None = Browser(endpoint)
        if handshake is not None and facts.speaks_tls and not handshake.also_plaintext:
            usable = handshake.verified and handshake.tls.error is None
            browser = Browser(endpoint, await contexts.verifying(self._upstream, http1.ALPN)) if usable else None
        ask = PortAsker(facts, self._deep, endpoint, self._session, browser, self._logins)
        surveys, answers = [system.survey() for system in self._catalogue.systems], []
        if self._session is not None:
            first_calls = (call for survey in surveys for call in survey.first_calls)
            facts.grpc, *answers = await ask.call(_HEALTH, *first_calls, wait=facts.patience)
        for survey in surveys:
            own, answers = answers[: len(survey.first_calls)], answers[len(survey.first_calls) :]
            if facts.survey is None:
                await survey.identify(ask, own)
        health = await _show_bearer(ask) if facts.grpc is not None and facts.survey is None else _HEALTH
        if facts.grpc is not None and facts.grpc.outcome == "status":
            await reflect(ask, health)
        answered = self._session is not None or any(page.outcome == "answered" for page in facts.pages.values())
        if facts.silent:
            await self._look_for_late_close()
        elif not answered and not (handshake and handshake.tls.alpn):
            await self._knock(ask, surveys)

    async def _take_pulse(self, started: float) -> None:
        """With calls, since a gRPC server throws out a client that sends so many PINGs."""
        until = trio.current_time() + _PULSE_FOR
        while self._session is not None and (sent_at := trio.current_time()) < until:
            (answer,) = await self._session.call(_HEALTH, wait=_PULSE_FOR)
            if answer.outcome != "status":
                return
            self.facts.pulse.append((sent_at - started, answer.seconds))
            await trio.sleep(_PULSE_GAP)

    async def _look_for_late_close(self) -> None:
        """A TCP balancer tries its dead backend for a few seconds before it hangs up. A frozen process never does."""
        with trio.move_on_after(0.05):
            if not await self._used[0].receive():
                for step in (self.facts.handshake, self.facts.http2):
                    if step is not None:
                        step.reply = "closed"

    async def _knock(self, ask: PortAsker, surveys: list[Survey]) -> None:
        facts = self.facts
        for survey in surveys:
            if facts.survey is None and not (facts.http2 and facts.http2.reply == "h2"):
                await survey.knock(ask)
        if not (facts.is_private or facts.speaks_tls):
            # This form of the header claims no address. A web server answers any line that it cannot read, so the
            # header counts only if another line in its place does not do as well.
            with_header = await _opening_after(b"PROXY UNKNOWN\r\n", ask.endpoint)
            helped = with_header.reply == "http1" or with_header.ping_s is not None
            if helped and with_header.reply == "http1":
                helped = (await _opening_after(b"PROBE UNKNOWN\r\n", ask.endpoint)).reply != "http1"
            facts.needs_proxy_header = helped


async def _opening_after(line: bytes, endpoint: Endpoint) -> Http2:
    async with open_channel(endpoint) as channel:
        return await Session(channel).open(line)


async def _show_bearer(ask: PortAsker) -> ProbeCall:
    """Asks after its health again, with the token if there is one. Gives the call as it was last made."""
    facts = ask.facts
    if facts.grpc is None or not (token := ask.login(BEARER)):
        return _HEALTH
    call = _HEALTH._replace(metadata=(("authorization", f"Bearer {token}"),), secret=token)
    without, (answer,) = facts.grpc, await ask.call(call, wait=facts.patience)
    if answer.status == codes.UNAUTHENTICATED or answer.http_status == 401:
        facts.login = LoginResult(BEARER, "refused", f"the health check with the token got {answer}")
    elif answer.status == codes.PERMISSION_DENIED or answer.http_status == 403:
        facts.login = LoginResult(BEARER, "limited", f"the health check with the token got {answer}")
    elif answer.outcome == "status" and (without.wants_login or without.http_status in (401, 403)):
        facts.login, facts.grpc = LoginResult(BEARER, "accepted", "the token was accepted"), answer
    else:
        facts.login = LoginResult(BEARER, "untested", "sent, but the health check does not show whether it is valid")
    return call
