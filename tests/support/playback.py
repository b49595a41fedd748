"""Drives the core and the detectors without sockets, on a fake clock."""

import json
import math
from typing import ClassVar

from h2scope.builtin import CATALOGUE
from h2scope.config.rules import parse_rules
from h2scope.connection.core import Connection
from h2scope.connection.observer import Rounds
from h2scope.diagnosis.engine import Diagnosis
from h2scope.diagnosis.facts import Probed
from h2scope.rules.book import RuleBook
from h2scope.state.observations import Place, Stalled
from h2scope.state.scope import Notice, Scope
from tests.support.watched import weighs_rivals

SIDES = ("client", "upstream")
START = 1000.0


def other(side):
    return "upstream" if side == "client" else "client"


class Playback:
    """One proxy, with one listener at first. `options` go to `Scope`."""

    # Every one that the current test has made, for `expected`.
    made: ClassVar[list["Playback"]] = []

    def __init__(self, *rules, seed=None, may_probe=False, catalogue=CATALOGUE, **options):
        self.now = START
        # All that was done to it, as (method, arguments), so that `retelling` can do it again.
        self.script = []
        self.options = {"may_probe": may_probe, "catalogue": catalogue, **options}
        self.scope = Scope("test", **options)
        self.listener = self.scope.add_listener("default", "127.0.0.1:12379", "127.0.0.1:2379")
        self.rules = RuleBook(self.scope, "api", catalogue.shapes)
        self.diagnosis = Diagnosis(self.scope, catalogue.rows, may_probe)
        self.interpreter = catalogue.interpreter(self.scope)
        self._rounds = Rounds(self.interpreter)
        self.wires = []
        self.log = []
        self._swept_at = self.now
        Playback.made.append(self)
        if rules:
            self.arm(*rules, seed=seed)

    def connect(self, address="127.0.0.1:50000", error=None):
        """With an `error`, the upstream cannot be dialled."""
        self.script.append(("connect", (self.listener.name, self.listener.listen, self.listener.upstream, address)))
        wire = Wire(
            self, Connection(self.interpreter, self.scope.add_link(self.listener, address, self.now), self.rules)
        )
        self.wires.append(wire)
        wire.tell("closed", "upstream", "error", error=error) if error else wire.tell("connected")
        return wire

    def arm(self, *rules, seed=None):
        self.load(json.dumps({"seed": seed, "rules": rules}))

    def load(self, text, lifetime=math.inf):
        self.script.append(("load", (text, lifetime)))
        self.rules.add(parse_rules(text.encode(), "test"), self.now, lifetime)
        self._rules_changed()

    def disarm(self, name=None):
        self.script.append(("disarm", (name,)))
        self.rules.remove(name, self.now) if name else self.rules.clear(self.now)
        self._rules_changed()

    def wait(self, seconds):
        """Let time pass, stopping at every deadline and sweeping once a second."""
        self.script.append(("wait", (seconds,)))
        until = self.now + seconds
        while True:
            deadlines = [wire.connection.deadline for wire in self.wires]
            due = min(self.rules.deadline, self._swept_at + 1, *deadlines, math.inf)
            if due > until:
                break
            self.now = max(self.now, due)
            self.rules.advance(self.now)
            if self.now >= self._swept_at + 1:
                self._swept_at = self.now
                list(self._rounds.make(self.now))
            self._rules_changed()
        self.now = until

    def stall(self, seconds):
        """Let time pass in which the proxy does not run."""
        self.script.append(("stall", (seconds,)))
        since, self.now = self.now, self.now + seconds
        self._swept_at = self.now - 1
        self.scope.observe(Stalled(since, len(self.scope.links), seconds, at=self.now))
        self.settle()

    def play(self, steps):
        """The steps of a recording. Returns each connection's `Wire`."""
        wires, start = {}, self.now
        for step in steps:
            self.wait(max(0.0, start + step.time - self.now))
            if step.conn not in wires:
                wires[step.conn] = self.connect()
            wires[step.conn].close(step.side, step.close) if step.close else wires[step.conn].send(step.side, step.data)
        return wires

    def conclude(self):
        self.script.append(("conclude", ()))
        self.dispatch()
        self.diagnosis.conclude(self.now)
        self.dispatch()

    def probed(self, wish, facts):
        self.script.append(("probed", (wish, facts)))
        self.scope.observe(Probed(wish, facts, at=self.now, place=Place(wish.listener)))
        self.settle()

    def events(self, kind=None, **fields):
        return [
            event
            for event in self.log
            if kind in (None, event.event)
            and all(getattr(event, name, None) == value for name, value in fields.items())
        ]

    def findings(self):
        return self.diagnosis.findings()

    def settle(self):
        for wire in self.wires:
            for side in SIDES:
                wire.received[side] += wire.connection.data_to_send(side)
        self.dispatch()

    def dispatch(self):
        while self.scope.notices:
            for notice in self.scope.take_notices():
                if isinstance(notice, Notice):
                    assert notice.event.event != "internal_error", notice.event
                    assert notice.event.event != "finding" or weighs_rivals(notice.event), notice.event
                    self.log.append(notice.event)
                else:
                    self.diagnosis.examine(notice)

    def _rules_changed(self):
        for wire in self.wires:
            wire.connection.rules_changed(self.now)
        self.settle()


class Wire:
    def __init__(self, playback, connection):
        self.connection = connection
        self.link = connection.link
        self.sent = {side: bytearray() for side in SIDES}
        self.received = {side: bytearray() for side in SIDES}
        self._taken = dict.fromkeys(SIDES, 0)
        self._playback = playback

    def send(self, side, data):
        self._playback.script.append(("send", (self.link.id, side, bytes(data))))
        self.sent[side] += data
        generation = self._playback.rules.generation
        self.connection.receive(side, bytes(data), self._playback.now)
        self._playback.settle() if generation == self._playback.rules.generation else self._playback._rules_changed()

    def close(self, side, how="fin"):
        self.tell("closed", side, how)

    def tell(self, what, *arguments, **options):
        """Call a method of the `Connection`, with the time."""
        self._playback.script.append(("tell", (self.link.id, what, arguments, options)))
        getattr(self.connection, what)(*arguments, now=self._playback.now, **options)
        self._playback.settle()

    def take(self, side):
        """What `side` has received since the last call."""
        data, self._taken[side] = bytes(self.received[side][self._taken[side] :]), len(self.received[side])
        return data

    def closed(self, side):
        return self.connection.close_to_send(side)

    def byte_exact(self):
        return all(self.received[other(side)] == self.sent[side] for side in SIDES)
