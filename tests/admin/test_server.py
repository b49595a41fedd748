"""The server in this process, where its deadlines can be shortened and its parts broken."""

import json
from functools import partial

import pytest
import trio

from h2scope.admin import exchange, feed, server, views
from h2scope.admin.context import AdminContext
from h2scope.admin.pacer import Pacer
from h2scope.builtin import CATALOGUE
from h2scope.diagnosis.engine import Diagnosis
from h2scope.outputs.history import History
from h2scope.rules.book import RuleBook
from h2scope.state.limits import Limits
from h2scope.state.scope import Scope
from h2scope.state.stream import Route, Stream
from tests.support import net
from tests.support.samples import reset


@pytest.fixture
def context():
    async def render_metrics():
        return b"# padding\n" * 2_000_000

    scope = Scope("p", Limits(history=100_000))
    parts = RuleBook(scope, "api", CATALOGUE.shapes), Diagnosis(scope, CATALOGUE.rows, may_probe=False), History(scope)
    return AdminContext(
        scope, CATALOGUE.interpreter(scope).dialects, *parts, render_metrics, lambda: 10.0, None, True, lambda: None
    )


@pytest.fixture
async def port(nursery, context):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(server.serve_admin, listeners, context)
    return listeners[0].socket.getsockname()[1]


async def get(port, path):
    return await trio.to_thread.run_sync(partial(net.request, f"127.0.0.1:{port}", path))


async def send(port, data):
    stream = await trio.open_tcp_stream("127.0.0.1", port)
    await stream.send_all(data)
    return stream


def head(path):
    return f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()


def open_streams(scope, counts):
    listener = scope.add_listener("l", "127.0.0.1:1", "127.0.0.1:2")
    for count in counts:
        link = scope.add_link(listener, "127.0.0.1:3", 0.0)
        for index in range(count):
            route = Route("/a.B/Odd" if index % 2 else "/a.B/Even", True)
            link.streams[2 * index + 1] = Stream(2 * index + 1, route, route.name, link.caller, 1.0)


async def test_beyond_loopback_the_refusal_says_how_to_set_a_token(context, port):
    context.loopback = False
    assert (await get(port, "/healthz")).status == 200
    for path in ("/", "/api/findings", "/api/events"):
        response = await get(port, path)
        assert response.status == 403 and "--admin-token or H2SCOPE_ADMIN_TOKEN" in response.text


async def test_a_handler_that_fails_costs_one_answer(context, port):
    context.diagnosis.findings = lambda: 1 / 0
    assert (await get(port, "/api/findings")).status == 500
    [notice] = context.scope.take_notices()
    assert (notice.event.where, notice.event.error) == ("admin", "ZeroDivisionError")
    assert (await get(port, "/healthz")).status == 200


async def test_an_answer_that_fails_halfway_is_cut_short(context, port):
    context.scope.links[1] = None
    received = b"".join([data async for data in await send(port, head("/api/connections"))])
    assert received.startswith(b"HTTP/1.1 200") and not received.endswith(b"0\r\n\r\n")
    assert context.scope.internal_errors == 1
    assert (await get(port, "/healthz")).status == 200


@pytest.mark.parametrize(
    ("deadline", "data"),
    [
        ("IDLE_SECONDS", b"GET / HT"),
        ("BODY_SECONDS", b"POST /api/rules HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"),
    ],
)
async def test_a_request_that_stalls_is_closed(monkeypatch, context, port, deadline, data):
    monkeypatch.setattr(exchange, deadline, 0.05)
    with trio.fail_after(9):
        assert await (await send(port, data)).receive_some() == b""
    assert context.scope.internal_errors == 0


async def test_a_scraper_that_stops_reading_is_closed(monkeypatch, context, port):
    monkeypatch.setattr(exchange, "SEND_SECONDS", 0.05)
    stream = await send(port, head("/metrics"))
    with pytest.raises(trio.BrokenResourceError):
        while True:
            await trio.sleep(0.05)
            await stream.send_all(b"\n")
    assert context.scope.internal_errors == 0


async def test_followers_are_bounded_and_one_that_leaves_frees_its_place(context, port):
    async def follow():
        stream = await send(port, head("/api/events"))
        return stream, (await stream.receive_some())[9:12]

    followers = [await follow() for _ in range(server.MAX_FOLLOWERS + 1)]
    assert [status for _, status in followers] == [b"200"] * server.MAX_FOLLOWERS + [b"503"]
    await followers[0][0].aclose()
    with trio.fail_after(10):
        while (await follow())[1] != b"200":
            pass
    assert context.scope.internal_errors == 0


async def test_a_slow_follower_is_told_exactly_how_many_events_it_lost(context):
    for stream in range(5000):
        context.history.keep(reset(stream, routine=stream % 100 > 0))
    received = []
    async for data in feed.follow(context, Pacer(), 0):
        received += [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]
        if received and received[-1].get("stream") == 4999:
            break
    resets = [event for event in received if event["event"] == "rst_stream"]
    lost = sum(event["count"] for event in received if event["event"] == "log_dropped")
    assert lost == 5000 - len(resets) > 4000
    assert [event["stream"] for event in resets if not event["routine"]] == list(range(0, 5000, 100))


@pytest.mark.parametrize(
    ("query", "listed", "unlisted"),
    [
        ("", {1: [1, 3, 5], 2: [], 3: [1], 4: [1, 3]}, 0),
        ("connections=1&streams=2", {1: [1, 3]}, 3),
        ("connections=1&streams=1&also=3&whole=4", {1: [1], 3: [1], 4: [1, 3]}, 1),
        ("method=odd", {1: [3], 4: [3]}, 0),
        ("method=odd&also=2&connections=1", {1: [3], 2: []}, 2),
        ("connections=0", {}, 4),
    ],
)
async def test_connections_can_be_narrowed(context, port, query, listed, unlisted):
    open_streams(context.scope, [3, 0, 1, 2])
    answer = json.loads((await get(port, f"/api/connections?{query}")).body)
    assert {c["conn"]: [stream["stream"] for stream in c["streams"]] for c in answer["connections"]} == listed
    assert (answer["open_connections"], answer["unlisted"]) == (4, unlisted)


def test_a_large_listing_comes_in_small_pieces_while_the_tables_change(context):
    scope = context.scope
    open_streams(scope, [20_000] + [2] * 3000)
    pieces = []
    for piece in views.connections_json(scope, views.Listing(9999, 99_999, "", frozenset(), frozenset()), 2.0):
        pieces.append(piece)
        if len(pieces) == 10:
            scope.links[1].streams.clear()
            scope.links.clear()
    assert max(map(len, pieces)) < 20_000
    assert sum(len(connection["streams"]) for connection in json.loads(b"".join(pieces))["connections"]) == 26_000
