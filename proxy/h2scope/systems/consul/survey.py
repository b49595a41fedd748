"""The probe's steps for Consul's ports. The knocks on its RPC and gossip ports make no call."""

import re
from collections.abc import Iterator

from h2scope.diagnosis.cause import Verdict
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.diagnosis.facts import Asker, ProbeCall, ProbeFacts, Rpc, Survey
from h2scope.systems.consul import causes, probed
from h2scope.systems.consul.agent import LEADER_PATH, TOKEN, Agent
from h2scope.wire import codes

_XDS = [
    ProbeCall(f"/envoy.service.discovery.{version}.AggregatedDiscoveryService/StreamAggregatedResources")
    for version in ("v2", "v3")
]
_XDS_STREAMS = 2048
_LEADER = re.compile(r'"(\S+:[0-9]+)?"\s*$|No known Consul servers')
_YAMUX_PING = b"\x04" + bytes((0, 2, 0, 1)) + bytes(4) + b"h2sc"
_YAMUX_PONG = bytes((0, 2, 0, 2)) + bytes(4) + b"h2sc"
# memberlist's ping, in msgpack, which joins nothing; and the start of its answer, plain or compressed.
_GOSSIP_PING = b"\x00\x81\xa5SeqNo\x01"
_GOSSIP_ACKS = (b"\x02\x82\xa7Payload", b"\x09\x82\xa4Algo")
# With a key it answers in its envelope: a type, the length of a short error, and the version of the encryption.
_GOSSIP_ENVELOPE = re.compile(rb"\x0a\x00\x00[\x00\x01].[\x00\x01]", re.DOTALL)


class ConsulSurvey(Survey):
    login_kind, login_refused = TOKEN, probed.BAD_TOKEN
    # On the HTTP API.
    agent: Agent | None = None
    encrypted_gossip = False
    # Whether the port answered after the type bytes 04, 03 and 08. None: not tried.
    yamux: bool | None = None
    tls: bool | None = None
    grpc: bool | None = None

    async def identify(self, ask: Asker, answers: list[Rpc]) -> None:
        facts = ask.facts
        if facts.grpc is None or facts.grpc.outcome != "status":
            page = await ask.look_at(LEADER_PATH)
            if page and (any(name.startswith("x-consul-") for name in page.headers) or _LEADER.match(page.body)):
                facts.survey, self.identity, self.needs_no_grpc = self, "Consul's HTTP API", True
                self.agent, self.not_grpc = Agent(), causes.HTTP_PORT
                await self.agent.question(ask, page)
                self.not_grpc = probed.http_port(self.agent)
        elif facts.http2 and facts.http2.settings.get(codes.MAX_CONCURRENT_STREAMS) == _XDS_STREAMS:
            calls = await ask.call(*_XDS, wait=facts.patience)
            if any(call.outcome == "status" and call.status != codes.UNIMPLEMENTED for call in calls):
                facts.survey, self.identity = self, "Consul's gRPC port (xDS)"

    async def knock(self, ask: Asker) -> None:
        self.yamux = (await ask.knock(_YAMUX_PING, len(_YAMUX_PONG))).startswith(_YAMUX_PONG)
        self.tls = await ask.speaks_after(b"\x03", "tls")
        self.grpc = await ask.speaks_after(b"\x08", "h2") if self.yamux else None
        if self.yamux or self.tls:
            manner = (
                "without TLS" if not self.tls else "with or without TLS" if self.yamux else "with TLS (verify_outgoing)"
            )
            self.identity = "Consul's server RPC port" + (", with streaming" if self.grpc else "")
            self.how_to_connect = f"only Consul agents can, {manner}; gRPC clients want the gRPC port, 8502 or 8503"
        elif (answer := await ask.knock(_GOSSIP_PING, len(_GOSSIP_ACKS[0]))).startswith(_GOSSIP_ACKS):
            self.identity = "a gossip port (memberlist), such as Consul's"
        elif _GOSSIP_ENVELOPE.match(answer):
            self.identity, self.encrypted_gossip = "an encrypted gossip port (memberlist), such as Consul's", True
        if self.identity:
            ask.facts.survey, self.is_private = self, True

    def steps(self) -> Iterator[tuple[str, bool, str]]:
        knocks = {"yamux": self.yamux, "TLS": self.tls, "gRPC": self.grpc}
        served = (f"{name} {'yes' if answered else 'no'}" for name, answered in knocks.items() if answered is not None)
        if self.yamux or self.tls:
            yield "consul", True, f"answers only after a type byte: {', '.join(served)}"
        elif self.encrypted_gossip:
            yield "gossip", True, "answers only with encrypted memberlist messages"
        elif self.is_private:
            yield "gossip", True, "answers only a memberlist ping"
        elif self.agent:
            yield from self.agent.steps()

    def mismatch(self, server: str) -> Verdict | None:
        knocks = {"a yamux ping after 04": self.yamux, "TLS after 03": self.tls}
        if evidence := [f"a probe got an answer to {knock}" for knock, answered in knocks.items() if answered]:
            summary = f"{server} is Consul's server RPC port, which ordinary gRPC clients cannot use"
            return causes.RPC_PORT.seen(summary, evidence, "certain", severity="info")
        if self.encrypted_gossip:
            summary = f"{server} is an encrypted gossip port, such as Consul's 8301, which serves no gRPC"
            evidence = ["a probe's memberlist ping was answered with an encrypted memberlist message (first byte 0a)"]
            return probed.ENCRYPTED_GOSSIP.seen(summary, evidence, severity="info")
        summary = f"{server} is a gossip port, such as Consul's 8301, which serves no gRPC"
        return causes.RPC_PORT.seen(
            summary, ["a probe got an answer to a memberlist ping"], "certain", key="gossip", severity="info"
        )


class AgentHealth(Detector):
    @explains(ProbeFacts)
    def probed(self, facts: ProbeFacts) -> Answer:
        agent = facts.survey.agent if isinstance(facts.survey, ConsulSurvey) else None
        return list(probed.judge_agent(agent, facts.target)) if agent else None
