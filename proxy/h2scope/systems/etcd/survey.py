"""The probe's steps that ask etcd about itself. All of them only read."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from h2scope.diagnosis.facts import Asker, ListedMember, Page, ProbeCall, Rpc, Survey
from h2scope.state.units import counted
from h2scope.systems.etcd import api
from h2scope.systems.etcd.clusters import MOST_URLS, listed_members
from h2scope.systems.etcd.errors import PREFIX
from h2scope.wire.message import Message
from h2scope.wire.protobuf import bytes_field, varint_field

_VERSION = re.compile(r'(?:etcd v?|\{"(?:etcdserver|releaseVersion)":")([0-9][\w.+-]{0,30})')
# Longer than an election takes. A member that runs at all answers when it is up, if only to say so.
_READ_TIMEOUT = 3.0
_PAST_THE_TIMEOUT = 2.0
# Without a leader, a v2 read fails after 7 s.
_V2_WAIT = 9.0
_MOST_MEMBERS = 64
_MOST_ERRORS = 8
_COUNT_ONLY = 9
# The key that `etcdctl endpoint health` reads, without its value.
_RANGE = bytes_field(1, b"health") + varint_field(_COUNT_ONLY, 1)


class EtcdStatus(NamedTuple):
    cluster_id: int = 0
    member_id: int = 0
    version: str = ""
    # 0: this member knows no leader.
    leader: int = 0
    term: int = 0
    errors: Sequence[str] = ()


@dataclass
class EtcdSurvey(Survey):
    """It also takes on a gRPC server that leaves Status unanswered. A step that was not taken is None."""

    first_calls = (ProbeCall(api.MAINTENANCE + "Status"),)
    status_call: Rpc | None = None
    status: EtcdStatus | None = None
    health: Page | None = None
    member_list_call: Rpc | None = None
    members: Sequence[ListedMember] = ()
    # A linearizable Range with a `grpc-timeout`, which is waited past; and the same with `hasleader: true`.
    read: Rpc | None = None
    leader_read: Rpc | None = None
    # A quorum read, on a port without gRPC that serves the v2 API. Its members then come from v2 too.
    v2_read: Page | None = None

    @property
    def node(self) -> int:
        return self.status.member_id if self.status else 0

    @property
    def doubt(self) -> str:
        return "" if self.status and self.status.leader else "Status showed no working member"

    @property
    def works(self) -> bool:
        """A linearizable read came back. etcd checks permissions only afterwards, so a refusal proves as much."""
        if self.read is not None:
            return self.read.ok or (self.read.wants_login and self.read.message.startswith(PREFIX))
        return self.v2_read is not None and self.v2_read.status in (200, 404) and "x-etcd-index" in self.v2_read.headers

    async def identify(self, ask: Asker, answers: list[Rpc]) -> None:
        facts = ask.facts
        for call in answers:
            self.status = status if call.ok and (status := parse_status(call.body)).version else None
            if self.status or call.outcome == "silent" or call.message.startswith(PREFIX):
                facts.survey, self.status_call = self, call
        if facts.survey is None and facts.grpc and facts.grpc.outcome == "status":
            return
        version = self.status.version if self.status else ""
        if not version and (page := await ask.look_at("/version")) and (found := _VERSION.match(page.body)):
            facts.survey, version = self, found[1]
        page = await ask.look_at("/members") if version else None
        is_peer_port = page is not None and page.status == 200 and "x-etcd-cluster-id" in page.headers
        if version or (self.status_call and self.status_call.status > 0):
            self.identity = " ".join(filter(None, ("an etcd", version, "peer port" if is_peer_port else "client port")))
        if is_peer_port:
            self.how_to_connect = "clients should not; they want the port in --listen-client-urls, by default 2379"
        if facts.survey is self and ask.deep and facts.speaks_grpc_or_hangs:
            await ask.together(self._read_through_raft, *([] if is_peer_port else [self._check_health]))
        elif facts.survey is self and ask.deep and not is_peer_port:
            await self._read_through_v2(ask)

    async def _check_health(self, ask: Asker) -> None:
        self.health = await ask.get("/health", _READ_TIMEOUT + _PAST_THE_TIMEOUT)

    async def _read_through_raft(self, ask: Asker) -> None:
        self.member_list_call, self.read, self.leader_read = await ask.call(
            ProbeCall(api.CLUSTER + "MemberList"),
            ProbeCall(api.KV + "Range", _RANGE, _READ_TIMEOUT),
            ProbeCall(api.KV + "Range", _RANGE, _READ_TIMEOUT, (("hasleader", "true"),)),
            wait=_READ_TIMEOUT + _PAST_THE_TIMEOUT,
        )
        self.members = listed_members(Message(self.member_list_call.body).messages(2)[:_MOST_MEMBERS])

    async def _read_through_v2(self, ask: Asker) -> None:
        if listing := await ask.get("/v2/members"):
            self.members = parse_v2_members(listing)
        self.v2_read = await ask.get("/v2/keys/h2scope-probe?quorum=true", _V2_WAIT)
        if self.v2_read and self.v2_read.status == 200:
            self.v2_read.body = ""  # a stored value

    def steps(self) -> Iterator[tuple[str, bool, str]]:
        """A member that did its work and then wants a login has passed."""
        if status := self.status:
            leader = f"leader {status.leader:x}" if status.leader else "no leader"
            parts = [f"etcd {status.version}", f"member {status.member_id:x}", leader, f"term {status.term}"]
            yield "status", bool(status.leader) and not status.errors, ", ".join([*parts, *status.errors])
        elif self.status_call:
            yield "status", self.status_call.wants_login, str(self.status_call)
        if self.health and self.health.outcome != "closed" and self.health.status != 404:
            yield "health", self.health.status == 200, str(self.health)
        if self.members:
            names = ", ".join(member.name or f"{member.id:x} (never started)" for member in self.members)
            yield "members", True, f"{counted(len(self.members), 'member')}: {names}"
        elif self.member_list_call:
            yield "members", self.member_list_call.wants_login, str(self.member_list_call)
        for step, call in (("leader-read", self.leader_read), ("read", self.read)):
            if call is not None:
                yield step, call.ok or call.wants_login, str(call)
        if self.v2_read:
            yield "v2-read", self.v2_read.status in (200, 401, 404), str(self.v2_read)


def parse_status(body: bytes) -> EtcdStatus:
    status = Message(body)
    ids = status.message(1).unsigned(1), status.message(1).unsigned(2)
    return EtcdStatus(*ids, status.text(2)[:40], status.unsigned(4), status.unsigned(6), status.texts(8)[:_MOST_ERRORS])


def parse_v2_members(page: Page) -> list[ListedMember]:
    def urls(listed: Any) -> list[str]:
        return [str(url) for url in (listed or [])[:MOST_URLS]]

    try:
        return [
            ListedMember(
                int(member["id"], 16), str(member["name"]), urls(member["peerURLs"]), urls(member["clientURLs"])
            )
            for member in json.loads(page.body)["members"][:_MOST_MEMBERS]
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
