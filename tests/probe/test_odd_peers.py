"""Whatever a port answers, the probe ends with facts that can be judged and shown."""

import random
from functools import partial

import pytest
import trio

from h2scope.builtin import CATALOGUE
from h2scope.config.model import make_upstream
from h2scope.diagnosis.facts import Page
from h2scope.probe.report import checklist_lines, report_of
from h2scope.probe.runner import probe
from h2scope.systems.etcd.clusters import listed_members
from h2scope.systems.etcd.survey import parse_status, parse_v2_members
from h2scope.wire import frames
from h2scope.wire.message import Message
from tests.support import scripted

SETTINGS = frames.settings({})
PONG = frames.frame(frames.PING, frames.ACK, 0, b"h2scope\0")
ANSWERS = {
    "banner": b"SSH-2.0-OpenSSH\r\n",
    "noise": random.Random(1).randbytes(5000),
    "broken-tls": b"\x16\x03\x03\x00\x05hello",
    "alert": b"\x15\x03\x03\x00\x02\x02\x46",
    "cut-http": b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{",
    "escapes": b"HTTP/1.1 200 OK\r\nserver: nginx\xc2\x9b2J\r\n\r\n",
    "no-streams": frames.settings({3: 0}) + PONG,
    "goaway": SETTINGS + frames.goaway(0, 0xDEAD, b"\x1b[2J"),
    "bad-hpack": SETTINGS + PONG + frames.frame(frames.HEADERS, 5, 1, b"\xff\xff\xff"),
    "bad-frame": SETTINGS + PONG + frames.frame(frames.WINDOW_UPDATE, 0, 0, b"x"),
    "early-status": SETTINGS + PONG + scripted.status(1, 999, "\x1b[2J"),
}


async def serve(nursery, handler):
    listeners = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    return f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["", "https://"])
@pytest.mark.parametrize("name", ANSWERS)
async def test_odd_answer(nursery, name, scheme):
    async def answer(stream):
        try:
            await stream.receive_some()
            await stream.send_all(ANSWERS[name])
            await stream.send_eof()
            async for _ in stream:
                pass
        except trio.BrokenResourceError:
            pass

    report = report_of(
        await probe(make_upstream(scheme + await serve(nursery, answer)), CATALOGUE), CATALOGUE.rows, cluster=False
    )
    assert [finding.severity for finding in report.findings] == ["error"]
    assert all(bool(own.candidates) == (own.confidence == "possible") for own in report.findings)
    assert all(line.replace("\n", "").isprintable() for line in checklist_lines(report, lambda text, _: text, 100))


async def test_v2_member_without_a_quorum(nursery):
    member = '{"id":"%s","name":"m","peerURLs":[],"clientURLs":null}'
    pages = {
        b"/version": (200, '{"etcdserver":"2.3.8"}'),
        b"/v2/members": (200, f'{{"members":[{member % "a"},{member % "b"}]}}'),
        b"/v2/keys/": (500, '{"errorCode":300,"message":"Raft Internal Error","cause":"timed out","index":0}'),
    }

    async def answer(stream):
        line = (await stream.receive_some()).partition(b" ")[2]
        status, body = next((page for path, page in pages.items() if line.startswith(path)), (400, ""))
        await stream.send_all(f"HTTP/1.1 {status} -\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())

    facts = await probe(make_upstream(await serve(nursery, answer)), CATALOGUE)
    assert [member.id for member in facts.survey.members] == [10, 11]
    report = report_of(facts, CATALOGUE.rows, cluster=False)
    assert report.identity == "an etcd 2.3.8 client port"
    assert "no-leader" in [finding.kind for finding in report.findings]


async def test_hanging_dns_is_given_up_on(autojump_clock):
    class Hanging(trio.abc.HostnameResolver):
        async def getaddrinfo(self, *args, **options):
            await trio.sleep_forever()

        getnameinfo = getaddrinfo

    trio.socket.set_custom_hostname_resolver(Hanging())
    (finding,) = report_of(
        await probe(make_upstream("etcd.test:2379"), CATALOGUE), CATALOGUE.rows, cluster=False
    ).findings
    assert (finding.kind, finding.evidence) == ("upstream-down", ["DNS: no answer in 5s"])


def test_parsers_take_any_bytes():
    randomness = random.Random(7)
    for _ in range(2000):
        data = bytes(randomness.choices(b"\x08\x0a\x10\x12\x1a\x22\x00\x01\x02\xff", k=randomness.randrange(30)))
        assert parse_status(data).term >= 0
        assert len(listed_members(Message(data).messages(2))) <= 15
    for body in ("", "[]", '{"members":3}', '{"members":[{"id":7}]}', "[" * 60_000):
        assert parse_v2_members(Page("answered", 0, 200, body=body)) == []
