"""The pump keeps the loop only for as long as trio has nothing to do."""

import select
import socket
import time

import pytest
import trio
import trio.testing

from h2scope.relay.host import Host

pytestmark = pytest.mark.skipif(not hasattr(select, "epoll"), reason="without epoll, trio gets every turn")


@pytest.fixture
async def host():
    with Host() as made:
        yield made


async def come_to_rest(host):
    await trio.testing.wait_all_tasks_blocked()
    assert host.is_at_rest() and not host.wants_turn()


async def test_a_socket_that_a_task_waits_for_asks_for_a_turn(host, nursery, start):
    ours, theirs = map(start, socket.socketpair())
    nursery.start_soon(trio.lowlevel.wait_readable, ours)
    await come_to_rest(host)
    theirs.send(b"x")
    assert host.wants_turn()
    await come_to_rest(host)


async def test_a_new_task_asks_for_a_turn(host, nursery):
    await come_to_rest(host)
    nursery.start_soon(trio.sleep_forever)
    assert host.wants_turn() and not host.is_at_rest()


async def test_a_task_that_woke_at_the_same_moment_asks_for_a_turn(host, nursery):
    alarm, answers = trio.Event(), []

    async def sleeper():
        await alarm.wait()
        answers.append((host.is_at_rest(), host.wants_turn()))

    for _ in range(2):
        nursery.start_soon(sleeper)
    await come_to_rest(host)
    alarm.set()
    await come_to_rest(host)
    assert answers == [(False, True), (True, False)]


async def test_a_call_from_another_thread_asks_for_a_turn(host):
    await come_to_rest(host)
    trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)
    assert host.wants_turn()


async def test_a_timer_asks_for_a_turn_only_once_it_is_due(host, nursery, monkeypatch):
    nursery.start_soon(trio.sleep, 1000)
    await come_to_rest(host)
    monkeypatch.setattr("h2scope.relay.host.monotonic", lambda: time.monotonic() + 1000)
    assert host.wants_turn()


async def test_a_trio_that_is_built_otherwise_gets_every_turn(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trio.lowlevel, "current_task", object)
        host = Host()
    await trio.testing.wait_all_tasks_blocked()
    assert host.is_at_rest() and host.wants_turn()
