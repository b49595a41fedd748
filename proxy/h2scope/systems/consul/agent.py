"""What a Consul agent says of itself over its HTTP API.

Its answers hold its whole configuration. Only the fields that are named here are ever decoded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from h2scope.diagnosis.facts import Asker, LoginKind, LoginResult, Page
from h2scope.state.units import counted

TOKEN = LoginKind("H2SCOPE_CONSUL_TOKEN", "a Consul ACL token")
LEADER_PATH = "/v1/status/leader"
NO_SERVERS = "No known Consul servers"
# Longer than an election takes with Consul's default timing, less the time that it needs to miss its leader.
ELECTION_SECONDS = 5
_LONGEST_BODY = 2 << 20
_MOST_NAMES = 8
_FAILED = 4

Decoded = TypeVar("Decoded")


class AgentNames(msgspec.Struct, rename="pascal"):
    node_name: str = ""
    datacenter: str = ""
    version: str = ""
    server: bool = False


class AgentSettings(msgspec.Struct):
    """A port of 0 or less is off. None: this version does not say."""

    grpc: int | None = msgspec.field(name="GRPCPort", default=None)
    grpc_tls: int | None = msgspec.field(name="GRPCTLSPort", default=None)
    acls: bool = msgspec.field(name="ACLsEnabled", default=False)
    expected_servers: int = msgspec.field(name="BootstrapExpect", default=0)


class AgentSelf(msgspec.Struct, rename="pascal"):
    config: AgentNames
    debug_config: AgentSettings = msgspec.field(default_factory=AgentSettings)


class GossipRole(msgspec.Struct):
    role: str = ""


class GossipMember(msgspec.Struct, rename="pascal"):
    name: str = ""
    status: int = 0
    tags: GossipRole = msgspec.field(default_factory=GossipRole)


@dataclass
class Agent:
    """What it would not tell is None, or empty."""

    own: AgentSelf | None = None
    hidden_by_acls: bool = False
    # Empty: it knows none.
    leader: str | None = None
    knows_no_server: bool = False
    # It lacked a leader for longer than an election takes.
    waited: bool = False
    # The answer to the question about the leader, if that made no sense.
    leader_error: Page | None = None
    peers: list[str] = field(default_factory=list)
    members: list[GossipMember] = field(default_factory=list)

    @property
    def grpc_ports(self) -> dict[str, int] | None:
        """Those that are on, by their setting."""
        if self.own is None or (settings := self.own.debug_config).grpc is None:
            return None
        ports = {"ports.grpc": settings.grpc, "ports.grpc_tls": settings.grpc_tls or 0}
        return {name: port for name, port in ports.items() if port > 0}

    @property
    def failed(self) -> list[GossipMember]:
        return [member for member in self.members if member.status == _FAILED]

    @property
    def live_servers(self) -> int:
        return sum(member.tags.role == "consul" and member.status == 1 for member in self.members)

    async def question(self, ask: Asker, leader: Page) -> None:
        self._note_leader(leader)
        token = ask.login(TOKEN)
        headers = (("x-consul-token", token),) if token else ()
        if page := await ask.get("/v1/agent/self", headers=headers, most=_LONGEST_BODY):
            self.own, self.hidden_by_acls = _decode(page, AgentSelf), page.status == 403
            ask.facts.login = self._login_result(page) if token else ask.facts.login
        if not ask.deep:
            return
        for _ in range(ELECTION_SECONDS):
            if self.leader == "":
                await ask.pause(1.0)
                self._note_leader(await ask.get(LEADER_PATH) or leader)
        self.waited = True
        self.peers = _decode(await ask.get("/v1/status/peers"), list[str]) or []
        listing = await ask.get("/v1/agent/members", headers=headers, most=_LONGEST_BODY)
        self.members = _decode(listing, list[GossipMember]) or []

    def _note_leader(self, page: Page) -> None:
        self.knows_no_server = page.body.startswith(NO_SERVERS)
        self.leader = "" if self.knows_no_server or "No cluster leader" in page.body else _decode(page, str)
        self.leader_error = page if self.leader is None and page.status != 403 else None

    def _login_result(self, page: Page) -> LoginResult:
        if page.status == 403 and "Permission denied" in page.body:
            return LoginResult(TOKEN, "limited", "the token lacks the permission agent:read")
        if page.status == 403 and "ACL not found" in page.body:
            return LoginResult(TOKEN, "refused", "Consul does not know the token: ACL not found")
        if self.own is None:
            return LoginResult(TOKEN, "untested", f"the token could not be tested: {page}")
        if self.own.debug_config.acls:
            return LoginResult(TOKEN, "accepted", "the token was accepted")
        return LoginResult(TOKEN, "untested", "ACLs are off, so no token is needed")

    def steps(self) -> Iterator[tuple[str, bool, str]]:
        if self.own:
            names, ports = self.own.config, self.grpc_ports
            parts = [f"Consul {names.version[:40]} {'server' if names.server else 'client'} {names.node_name[:80]}"]
            parts += [f"datacenter {names.datacenter[:80]}", f"ACLs {'on' if self.own.debug_config.acls else 'off'}"]
            parts += [] if ports is None else [f"{name} {port}" for name, port in ports.items()] or ["gRPC off"]
            yield "agent", True, ", ".join(parts)
        elif self.hidden_by_acls:
            yield "agent", True, f"ACLs are on; it describes itself only to a token with agent:read ({TOKEN.variable})"
        if self.leader:
            among = f", among {counted(len(self.peers), 'voting server')}" if self.peers else ""
            yield "leader", True, self.leader[:80] + among
        elif self.leader_error or self.leader == "":
            yield "leader", False, str(self.leader_error or ("it knows no server" if self.knows_no_server else "none"))
        if self.members:
            yield "members", not self.failed, self.describe_members()

    def describe_members(self) -> str:
        detail = f"{counted(len(self.members), 'member')}, with {counted(self.live_servers, 'live server')}"
        names = [member.name[:80] + " (a server)" * (member.tags.role == "consul") for member in self.failed]
        return detail + (f"; {len(names)} failed: {', '.join(names[:_MOST_NAMES])}" if names else "")


def _decode(page: Page | None, shape: type[Decoded]) -> Decoded | None:
    if page is None or page.status != 200:
        return None
    try:
        return msgspec.json.decode(page.body, type=shape)
    except (ValueError, RecursionError):
        return None
