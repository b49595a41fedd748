"""The probe's steps that ask etcd about itself. None of them changes a key or a setting."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from h2scope.diagnosis import probing, reaching
from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.facts import (
    Asker,
    ListedMember,
    LoginKind,
    LoginResult,
    Page,
    ProbeCall,
    ProbeFacts,
    Rpc,
    Survey,
    fits_a_header,
)
from h2scope.events import Severity
from h2scope.state.load import LOCAL, WRITE
from h2scope.state.units import counted
from h2scope.systems.etcd import api, metrics
from h2scope.systems.etcd.clusters import MOST_URLS, listed_members
from h2scope.systems.etcd.errors import PREFIX
from h2scope.wire import codes
from h2scope.wire.message import Message
from h2scope.wire.protobuf import Fields, bytes_field, varint_field

_VERSION = re.compile(r'(?:etcd v?|\{"(?:etcdserver|releaseVersion)":")([0-9][\w.+-]{0,30})')
# Longer than an election takes. A member that runs at all answers when it is up, if only to say so.
_READ_TIMEOUT = 3.0
_PAST_THE_TIMEOUT = 2.0
# Without a leader, a v2 read fails after 7 s.
_V2_WAIT = 9.0
_MOST_MEMBERS = 64
_MOST_ERRORS = 8
_COUNT_ONLY = 9
_FAILED_PRECONDITION = 9
# The key that `etcdctl endpoint health` reads, without its value.
_RANGE = bytes_field(1, b"health") + varint_field(_COUNT_ONLY, 1)
_STATUS = ProbeCall(api.MAINTENANCE + "Status")
_WAIT = _READ_TIMEOUT + _PAST_THE_TIMEOUT
_ALARM_NAMES = {1: "NOSPACE", 2: "CORRUPT"}
_LEARNER = PREFIX + "rpc not supported for learner"
# Since 3.5, a page that a hop asks for in plaintext HTTP/2 reaches the gRPC server, which answers 415.
_HIDDEN = (401, 403, 404, 415)
_LONGEST_METRICS = 2 << 20
# How many more seconds a sync that is under way is waited for.
_SYNC_WAIT = 4
USER = LoginKind("H2SCOPE_ETCD_USER", "an etcd user", is_pair=True)

# fmt: off
BAD_LOGIN = Cause("etcd-login-refused", probing.LOGIN_REFUSED,
    "Check the name and the password; `etcdctl user list` shows the users. One that was made with --no-password can "
    "log in only with a client certificate.", confidence="certain")
HTTP_ONLY = Cause("etcd-without-grpc", reaching.NOT_GRPC,
    "v3 clients need gRPC: a port in --listen-client-urls of etcd 3, not in --listen-client-http-urls or "
    "--listen-metrics-urls. A proxy in front must pass HTTP/2 on. Clients of the HTTP APIs need nothing.")
# fmt: on


class EtcdStatus(NamedTuple):
    cluster_id: int = 0
    member_id: int = 0
    version: str = ""
    # 0: this member knows no leader.
    leader: int = 0
    term: int = 0
    errors: Sequence[str] = ()
    learner: bool = False
    revision: int = 0


@dataclass
class EtcdSurvey(Survey):
    """It also takes on a gRPC server that leaves Status unanswered. A step that was not taken is None."""

    first_calls = (_STATUS,)
    login_kind, login_refused = USER, BAD_LOGIN
    about_others = ("peers",)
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
    # Listing the alarms goes through the Raft log as a write does, so it also makes an idle member sync its disk.
    alarm_call: Rpc | None = None
    vitals: metrics.Vitals | None = None
    # From the header of a peer port's member list.
    peer_cluster_id: int = 0

    @property
    def cluster_id(self) -> int:
        return self.status.cluster_id if self.status else self.peer_cluster_id

    @property
    def is_learner(self) -> bool:
        calls = (self.status_call, self.read)
        return bool(self.status and self.status.learner) or any(call and call.message == _LEARNER for call in calls)

    @property
    def has_formed(self) -> bool:
        """A member's client URLs enter the list through Raft, so its cluster has had a quorum."""
        return any(member.client_urls for member in self.members)

    @property
    def never_joined(self) -> bool:
        return len(self.members) > 1 and not self.has_formed and not (self.status and self.status.leader)

    @property
    def is_blank(self) -> bool:
        """One that was restored from a snapshot has not joined either, but it holds data."""
        return self.never_joined and not (self.status and self.status.revision > 1)

    @property
    def peers(self) -> dict[int, str]:
        """The other members that have ever joined."""
        return {own.id: own.label for own in self.members if self.node and own.id != self.node and own.client_urls}

    @property
    def alarms(self) -> list[tuple[str, str]]:
        """Each with the member that raised it, if that is known."""
        labels = {member.id: member.label for member in self.members}
        listed = Message(self.alarm_call.body).messages(2)[:_MOST_ERRORS] if self.alarm_call else []
        found = [
            (_ALARM_NAMES.get(kind, f"number {kind}"), labels.get(own.unsigned(1), f"{own.unsigned(1):x}"))
            for own in listed
            if (kind := own.unsigned(2))
        ]
        told = [
            error.rpartition("alarm:")[2].strip()
            for error in (self.status.errors if self.status else ())
            if "alarm:" in error
        ]
        return found + [(name, "") for name in told if name not in dict(found)]

    def late_calls(self) -> list[tuple[str, Rpc]]:
        """Those that used up their deadline."""
        calls = {"a linearizable read": self.read, "a request through the Raft log": self.alarm_call}
        return [
            (what, call) for what, call in calls.items() if call and not call.ok and call.seconds >= _READ_TIMEOUT * 0.9
        ]

    def times_of_work(self) -> dict[str, float]:
        calls = {LOCAL: self.status_call, WRITE: self.alarm_call}
        return {work: call.seconds for work, call in calls.items() if call and call.ok}

    def gauges(self) -> list[metrics.Gauge]:
        return list(self.vitals.gauges(self.peers)) if self.vitals else []

    @property
    def node(self) -> int:
        return self.status.member_id if self.status else 0

    @property
    def not_grpc_severity(self) -> Severity:
        """Nearly all of etcd's clients want gRPC, unless it still serves the v2 API."""
        return "info" if self.v2_read and "x-etcd-cluster-id" in self.v2_read.headers else "error"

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
        if page is not None and is_peer_port:
            self.how_to_connect = "clients should not; they want the port in --listen-client-urls, by default 2379"
            self.members, self.peer_cluster_id = parse_peer_members(page)
        if facts.survey is not self:
            return
        if not (facts.speaks_grpc_or_hangs or (facts.http2 and facts.http2.reply == "silent" and not is_peer_port)):
            self.needs_no_grpc, self.not_grpc = True, None if is_peer_port else HTTP_ONLY
        if ask.deep:
            await self._examine(ask, is_peer_port)

    async def _examine(self, ask: Asker, is_peer_port: bool) -> None:
        first = await self._read_metrics(ask) if self.identity and not is_peer_port else {}
        if ask.facts.speaks_grpc_or_hangs:
            await ask.together(self._read_through_raft, *([] if is_peer_port else [self._check_health]))
        elif not is_peer_port:
            await self._read_through_v2(ask)
        if first:
            await self._watch_metrics(ask, first)

    async def _read_metrics(self, ask: Asker) -> metrics.Reading:
        page = await ask.get("/metrics", most=_LONGEST_METRICS)
        reading = metrics.parse_reading(page.body) if page and page.status == 200 else {}
        return reading if not self.node or metrics.member_of(reading) in ("", f"{self.node:x}") else {}

    async def _watch_metrics(self, ask: Asker, first: metrics.Reading) -> None:
        """A sync is counted only when it ends, so while calls are late it waits for one that may be under way."""
        waits = _SYNC_WAIT if self.late_calls() and not (self.status and not self.status.leader) else 0
        for left in range(waits, -1, -1):
            if not metrics.same_process(first, last := await self._read_metrics(ask)):
                return
            self.vitals = metrics.Vitals(first, last)
            if self.vitals.slowest_sync or not left:
                return
            await ask.pause(1.0)

    async def _check_health(self, ask: Asker) -> None:
        self.health = await ask.get("/health", _WAIT)

    async def _read_through_raft(self, ask: Asker) -> None:
        token = await self._log_in(ask)

        def call(method: str, message: bytes = b"", timeout: float = 0.0, *metadata: tuple[str, str]) -> ProbeCall:
            return ProbeCall(method, message, timeout, (*metadata, *([("token", token)] if token else [])), token)

        self.member_list_call, self.read, self.leader_read, self.alarm_call = await ask.call(
            call(api.CLUSTER + "MemberList"),
            call(api.KV + "Range", _RANGE, _READ_TIMEOUT),
            call(api.KV + "Range", _RANGE, _READ_TIMEOUT, ("hasleader", "true")),
            call(api.MAINTENANCE + "Alarm", b"", _READ_TIMEOUT),
            wait=_WAIT,
        )
        self.members = listed_members(Message(self.member_list_call.body).messages(2)[:_MOST_MEMBERS]) or self.members
        electing = self.status is not None and not self.status.leader
        if electing and self.is_learner:  # it refuses reads at once, so they did not wait out an election
            await ask.pause(_READ_TIMEOUT)
        if (electing and (self.works or self.is_learner)) or (token and self.status is None):
            (again,) = await ask.call(call(_STATUS.method), wait=ask.facts.patience)
            if again.ok:
                self.status_call, self.status = again, parse_status(again.body)
        if electing and self.works:
            (self.leader_read,) = await ask.call(
                call(api.KV + "Range", _RANGE, _READ_TIMEOUT, ("hasleader", "true")), wait=_WAIT
            )

    async def _log_in(self, ask: Asker) -> str:
        """The token, if it got one. A server that has only been silent may not be etcd, and gets no password."""
        if not self.identity or not (login := ask.login(USER)):
            return ""
        name, _, password = login.partition(":")
        request = bytes_field(1, name.encode()) + bytes_field(2, password.encode())
        (answer,) = await ask.call(
            ProbeCall("/etcdserverpb.Auth/Authenticate", request, _READ_TIMEOUT, secret=password), wait=_WAIT
        )
        if fits_a_header(token := _token_in(answer.body)):
            ask.facts.login = LoginResult(USER, "accepted", "the name and password were accepted")
            return token
        if answer.wants_login or "no password" in answer.message:
            ask.facts.login = LoginResult(USER, "refused", f"Authenticate got {answer}")
        elif answer.status == _FAILED_PRECONDITION and not self.is_learner:
            ask.facts.login = LoginResult(USER, "untested", "authentication is off, so no login is needed")
        else:
            ask.facts.login = LoginResult(USER, "untested", f"it could not be tested: Authenticate got {answer}")
        return ""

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
            parts += ["a learner"] if status.learner else []
            yield "status", bool(status.leader) and not status.errors, ", ".join([*parts, *status.errors])
        elif self.status_call:
            yield "status", self.status_call.wants_login or self.is_learner, str(self.status_call)
        # A learner cannot do the read that /health rests on since 3.5.
        is_hidden = self.health and (self.health.outcome == "closed" or self.health.status in _HIDDEN)
        if self.health and not is_hidden and (self.health.status == 200 or not self.is_learner):
            yield "health", self.health.status == 200, str(self.health)
        if self.members:
            names = ", ".join(member.name or f"{member.id:x} (never joined)" for member in self.members)
            yield "members", True, f"{counted(len(self.members), 'member')}: {names}"
        if not self.is_learner:
            yield from self._voters_steps()
        if self.v2_read:
            yield "v2-read", self.v2_read.status in (200, 401, 404), str(self.v2_read)
        yield from self.gauges()

    def _voters_steps(self) -> Iterator[tuple[str, bool, str]]:
        listing = None if self.members else self.member_list_call
        if listing is not None and listing.ok and Message(listing.body).messages(2):
            yield "members", True, "not shown: a grpc-proxy lists itself in their place"
            listing = None
        for step, call in (("members", listing), ("leader-read", self.leader_read), ("read", self.read)):
            if call is not None:
                yield step, call.ok or call.wants_login, str(call)
        if self.alarms:
            yield "alarms", False, ", ".join(dict(self.alarms))
        elif (call := self.alarm_call) and call.status != codes.UNIMPLEMENTED:
            yield "alarms", call.ok or call.wants_login, "none" if call.ok else str(call)


def survey_of(facts: ProbeFacts) -> EtcdSurvey:
    return facts.survey if isinstance(facts.survey, EtcdSurvey) else EtcdSurvey()


def _token_in(body: bytes) -> str:
    """In full: a JWT is longer than the texts that `Message` gives."""
    fields = Fields(body)
    for _ in range(2):
        if fields.next() and fields.number == 2:
            return fields.content().decode("latin-1")
    return ""


def parse_status(body: bytes) -> EtcdStatus:
    status = Message(body)
    header = status.message(1)
    return EtcdStatus(
        cluster_id=header.unsigned(1),
        member_id=header.unsigned(2),
        version=status.text(2)[:40],
        leader=status.unsigned(4),
        term=status.unsigned(6),
        errors=status.texts(8)[:_MOST_ERRORS],
        learner=bool(status.unsigned(10)),
        revision=header.unsigned(3),
    )


def parse_v2_members(page: Page) -> list[ListedMember]:
    try:
        return [_member(int(own["id"], 16), own) for own in json.loads(page.body)["members"][:_MOST_MEMBERS]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def parse_peer_members(page: Page) -> tuple[list[ListedMember], int]:
    """And the cluster's id."""
    try:
        members = [_member(int(own["id"]), own) for own in json.loads(page.body)[:_MOST_MEMBERS]]
        return members, int(page.headers["x-etcd-cluster-id"], 16)
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        return [], 0


def _member(member_id: int, entry: dict[str, Any]) -> ListedMember:
    peer, client = ([str(url) for url in (entry.get(key) or [])[:MOST_URLS]] for key in ("peerURLs", "clientURLs"))
    return ListedMember(member_id, str(entry.get("name", "")), peer, client, entry.get("isLearner") is True)
