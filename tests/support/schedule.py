"""Clients that call at the same time, each at its own pace, on a scene's fake clock."""

import heapq
from itertools import count

from hyperframe.frame import PingFrame, SettingsFrame, WindowUpdateFrame

from h2scope.wire import codes, frames
from tests.support.etcd_client import RANGE
from tests.support.scene import MEMBER, Scene, header

WIDE = 1 << 30


class Schedule:
    """Times count from its making. `run` plays what has been planned."""

    def __init__(self, scene=None):
        self.scene = scene or Scene()
        self._start, self._due, self._order = self.scene.now, [], count()

    @property
    def now(self):
        return self.scene.now - self._start

    def at(self, time, action):
        heapq.heappush(self._due, (time, next(self._order), action))

    def run(self, linger=1.0):
        while self._due:
            time, _, action = heapq.heappop(self._due)
            self.scene.wait(max(0.0, time - self.now))
            action()
        self.scene.wait(linger)
        return self.scene

    def client(self, agent="app/1", listener="a", member=MEMBER, window=WIDE):
        return PacedClient(self, agent, listener, member, window)


class PacedClient:
    def __init__(self, schedule, agent, listener, member, window):
        self.schedule, self.agent, self.member = schedule, agent, member
        self.wire = schedule.scene.dial(listener)
        opening = SettingsFrame(settings={codes.INITIAL_WINDOW_SIZE: window}).serialize()
        self.wire.send("client", opening + WindowUpdateFrame(0, WIDE).serialize())
        self.wire.send("upstream", SettingsFrame(flags=["ACK"]).serialize() * 2)
        self._is_pinged = False

    def loop(self, method=RANGE, takes=0.002, since=0.0, until=20.0, pause=0.1, **options):
        """One call after the other. `takes`, `ping` and `size` are numbers, or functions of when the call is made."""

        def again():
            if self.schedule.now < until:
                self.call(method, takes, lambda: self.schedule.at(self.schedule.now + pause, again), **options)

        self.schedule.at(since, again)
        return self

    def call(self, method, takes, then=lambda: None, request=None, size=0, ping=None):
        """With `ping`, the server answers the request's DATA with a PING after that long, as grpc-go does."""
        now = self.schedule.now
        takes, size, ping = (own(now) if callable(own) else own for own in (takes, size, ping))
        call = self.wire.start(method, **{"user-agent": self.agent}).ask(request or {1: b"/app/one/key"}, end=True)
        if ping is not None and not self._is_pinged:
            self._is_pinged = True
            self.schedule.at(now + ping, self._ping)

        def answer():
            call.answer(header(member=self.member) | ({2: b"x" * size} if size else {})).finish()
            then()

        self.schedule.at(now + takes, answer)

    def _ping(self):
        self._is_pinged = False
        self.wire.send("upstream", PingFrame(opaque_data=frames.BANDWIDTH_PING).serialize())
        self.wire.send("client", PingFrame(opaque_data=frames.BANDWIDTH_PING, flags=["ACK"]).serialize())


def after(moment, then, before=0.002):
    return lambda now: then if now >= moment else before


def paused(since, lasting, every, otherwise=0.002, until=1e9):
    """The time that a server takes which stands still for `lasting` out of `every` seconds."""
    return lambda now: otherwise + (max(0.0, lasting - (now - since) % every) if since <= now < until else 0.0)
