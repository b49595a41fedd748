"""The steps that ask etcd about itself. All of them only read."""

from __future__ import annotations

import json
from typing import Any

import trio

from h2scope.diagnosis.facts import EtcdFacts, EtcdMember, EtcdStatus, Page
from h2scope.probe.http1 import Browser
from h2scope.probe.http2 import Request, Session
from h2scope.wire.message import Message
from h2scope.wire.protobuf import bytes_field, varint_field

STATUS = Request("/etcdserverpb.Maintenance/Status")
# Longer than an election takes. A member that runs at all answers when it is up, if only to say so.
_READ_TIMEOUT = 3.0
_PAST_THE_TIMEOUT = 2.0
# Without a leader, a v2 read fails after 7 s.
_V2_WAIT = 9.0
_MOST_MEMBERS = 64
_MOST_TEXTS = 8
_COUNT_ONLY = 9
# The key that `etcdctl endpoint health` reads, without its value.
_RANGE = bytes_field(1, b"health") + varint_field(_COUNT_ONLY, 1)


async def read_through_raft(session: Session, browser: Browser | None, etcd: EtcdFacts) -> None:
    async def check_health(browser: Browser) -> None:
        etcd.health = await browser.get("/health", _READ_TIMEOUT + _PAST_THE_TIMEOUT)

    async with trio.open_nursery() as nursery:
        if browser is not None:
            nursery.start_soon(check_health, browser)
        etcd.member_list_call, etcd.read, etcd.leader_read = await session.call(
            Request("/etcdserverpb.Cluster/MemberList"),
            Request("/etcdserverpb.KV/Range", _RANGE, _READ_TIMEOUT),
            Request("/etcdserverpb.KV/Range", _RANGE, _READ_TIMEOUT, (("hasleader", "true"),)),
            wait=_READ_TIMEOUT + _PAST_THE_TIMEOUT,
        )
        etcd.members = parse_members(etcd.member_list_call.body)


async def read_through_v2(browser: Browser, etcd: EtcdFacts) -> None:
    etcd.members = parse_v2_members(await browser.get("/v2/members"))
    etcd.v2_read = await browser.get("/v2/keys/h2scope-probe?quorum=true", _V2_WAIT)
    if etcd.v2_read.status == 200:
        etcd.v2_read.body = ""  # a stored value


def parse_status(body: bytes) -> EtcdStatus:
    status = Message(body)
    header = status.message(1)
    return EtcdStatus(
        cluster_id=header.unsigned(1),
        member_id=header.unsigned(2),
        revision=header.unsigned(3),
        version=status.text(2)[:40],
        leader=status.unsigned(4),
        term=status.unsigned(6),
        errors=status.texts(8)[:_MOST_TEXTS],
        is_learner=bool(status.unsigned(10)),
    )


def parse_members(body: bytes) -> list[EtcdMember]:
    return [
        EtcdMember(
            id=member.unsigned(1),
            name=member.text(2),
            peer_urls=member.texts(3)[:_MOST_TEXTS],
            client_urls=member.texts(4)[:_MOST_TEXTS],
            is_learner=bool(member.unsigned(5)),
        )
        for member in Message(body).messages(2)[:_MOST_MEMBERS]
    ]


def parse_v2_members(page: Page) -> list[EtcdMember]:
    def urls(listed: Any) -> list[str]:
        return [str(url) for url in (listed or [])[:_MOST_TEXTS]]

    try:
        return [
            EtcdMember(int(member["id"], 16), str(member["name"]), urls(member["peerURLs"]), urls(member["clientURLs"]))
            for member in json.loads(page.body)["members"][:_MOST_MEMBERS]
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
