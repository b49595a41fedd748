"""A whole proxy: listeners, rules, detectors, outputs and the admin port, in one nursery."""

import os
import time
from functools import partial
from time import monotonic

import trio

from h2scope.app.loop_health import LagTimer, Pulse, TurnTimer, watch_relay
from h2scope.app.rule_files import RuleFiles
from h2scope.app.station import Station, scope_of
from h2scope.builtin import CATALOGUE
from h2scope.catalogue import Catalogue
from h2scope.config.model import Config
from h2scope.connection.observer import Rounds
from h2scope.diagnosis.cause import ProbeWish
from h2scope.diagnosis.detector import Patience
from h2scope.diagnosis.engine import Diagnosis
from h2scope.diagnosis.facts import Probed
from h2scope.probe.runner import run_wish
from h2scope.relay.reactor import Reactor
from h2scope.relay.server import Server
from h2scope.relay.shutdown import finish_connections
from h2scope.rules.book import RuleBook
from h2scope.state.observations import Place

_SWEEP_INTERVAL = 1.0
_RULE_FILE_INTERVAL = 0.2
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


class App(Station):
    """Making one reads every file and binds every port, so that all that the user can get wrong fails here."""

    def __init__(self, config: Config, catalogue: Catalogue = CATALOGUE, spared: str | None = None) -> None:
        """`spared` names a listener that no rule may touch, and whose clients are never taken for another's."""
        scope = scope_of(config)
        scope.clock_offset = time.time() - monotonic()
        scope.proxy_variables = [name for name in _PROXY_VARIABLES if os.environ.get(name)]
        rules = RuleBook(scope, config.fault_mode, catalogue.shapes, catalogue.methods)
        patience = Patience(config.restart_time, config.member_down_time)
        diagnosis = Diagnosis(scope, catalogue.rows, not config.no_probe, patience)
        interpreter = catalogue.interpreter(scope)
        super().__init__(config, interpreter, rules, diagnosis, monotonic)
        self._catalogue = catalogue
        self._rounds = Rounds(interpreter)
        no_rules = RuleBook(scope, "off", catalogue.shapes)
        self._servers = {
            listener.name: Server(interpreter, no_rules if listener.name == spared else self.rules, listener)
            for listener in config.listeners
        }
        if spared is not None:
            self._servers[spared].listener.client_label = f" via {spared}"
        self._rule_files = RuleFiles(config.rules, self.rules, monotonic())
        self._drain = trio.CancelScope()
        self._open()
        self.ready = self._make_ready([server.info() for server in self._servers.values()])

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Until `stop`. Then it drains, says its summary and flushes the log."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._reactor = Reactor(self.scope, self.rules, self.dispatch, self._nursery)
                self._pulse = Pulse(self.scope)
                self._announce(self.ready)
                self._start_tasks(self._nursery)
                for server in self._servers.values():
                    server.serve(self._reactor)
                task_status.started()
                await self._stop.wait()
                watching = dict(self.scope.usage.watching)
                for server in self._servers.values():
                    server.stop_accepting(self._reactor)
                self._drain.deadline = trio.current_time() + self._config.drain_time
                await finish_connections(self.scope, self._reactor, self._drain)
                self._nursery.cancel_scope.cancel()
            self._conclude(watching, monotonic)
        finally:
            self._close()

    def stop(self) -> None:
        """A second call cuts the drain short."""
        if self._stop.is_set():
            self._drain.cancel()
        self._stop.set()

    def share_the_loop(self) -> None:
        """Once it runs, if other proxies run beside it in the same thread."""
        self._reactor.shares_the_loop = True

    def rules_changed(self) -> None:
        self.dispatch()
        self._reactor.nudge()

    def dispatch(self) -> None:
        """Give the events a turn with the outputs and the detectors. The pump gives more turns to what is left."""
        self._pulse.beat()
        self._reactor.dispatch_again(self._backlog.take_turn())
        for wish in self.diagnosis.take_wishes():
            if not self._stop.is_set():
                self._nursery.start_soon(self._probe, wish)

    def _bind(self) -> None:
        for server in self._servers.values():
            server.bind()
        for server in self._servers.values():
            server.refuse_a_loop(list(self._servers.values()))
        super()._bind()

    def _unbind(self) -> None:
        for server in self._servers.values():
            server.unbind()
        super()._unbind()

    def _start_tasks(self, nursery: trio.Nursery) -> None:
        timer = TurnTimer(self._tally)
        timer.follow_trio()
        on_lag = partial(watch_relay, self._tally, self._pulse, self._reactor.pump, self.scope.usage)
        nursery.start_soon(self._reactor.run, timer.end_turn, LagTimer(self._tally, on_lag).run)
        nursery.start_soon(self._every, _SWEEP_INTERVAL, self._sweep)
        if self._config.rules:
            nursery.start_soon(self._every, _RULE_FILE_INTERVAL, self._reload_rules)
        super()._start_tasks(nursery)

    async def _sweep(self) -> None:
        # A round adds to the backlog, so it lets one that has built up go first.
        with trio.move_on_after(_SWEEP_INTERVAL):
            while self._backlog.waiting:
                await trio.sleep(0.02)
        for _ in self._rounds.make(monotonic()):
            self.dispatch()
            await trio.lowlevel.checkpoint()

    async def _keep_house(self) -> None:
        now = monotonic()
        # Only a real step of the wall clock is followed, so that event times never go back for jitter.
        if abs(time.time() - now - self.scope.clock_offset) > 0.05:
            self.scope.clock_offset = time.time() - monotonic()
        await super()._keep_house()
        self.scope.log_load(now)
        for server in self._servers.values():
            if event := server.credentials.reload_if_changed():
                self.scope.emit(event, now)

    async def _tidy(self) -> None:
        for index, pair in enumerate(list(self._reactor.pump.pairs.values())):
            pair.connection.tidy(monotonic())
            if index % 200 == 0:
                await trio.lowlevel.checkpoint()

    async def _reload_rules(self) -> None:
        if changes := await self._rule_files.changes():
            self._rule_files.apply(changes, monotonic())
            self.rules_changed()

    async def _probe(self, wish: ProbeWish) -> None:
        try:
            facts = await run_wish(wish, self._servers[wish.listener].upstream, self._catalogue)
            self.scope.observe(Probed(wish, facts, at=monotonic(), place=Place(wish.listener)))
        except Exception as error:
            self.scope.internal_error("probe", error, monotonic())
        self.dispatch()
