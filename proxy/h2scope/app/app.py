"""A whole proxy: listeners, rules, detectors, outputs and the admin port, in one nursery."""

import os
import socket
import time
from collections.abc import Awaitable, Callable
from time import monotonic

import trio

from h2scope import events
from h2scope.admin.context import AdminContext
from h2scope.admin.server import serve_admin
from h2scope.app.backlog import Backlog
from h2scope.app.loop_health import Pulse, watch_loop
from h2scope.app.rule_files import RuleFiles
from h2scope.builtin import CATALOGUE
from h2scope.catalogue import Catalogue
from h2scope.config.address import parse_address
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config
from h2scope.connection.observer import Rounds, freeze_listener
from h2scope.diagnosis.cause import ProbeWish
from h2scope.diagnosis.detector import Patience
from h2scope.diagnosis.engine import Diagnosis
from h2scope.diagnosis.facts import Probed
from h2scope.outputs.history import History
from h2scope.outputs.log import EventLog
from h2scope.outputs.metrics import Metrics
from h2scope.outputs.sink import Sink
from h2scope.outputs.tally import Tally
from h2scope.outputs.targets import LogFile
from h2scope.probe.runner import run_wish
from h2scope.relay import sockets
from h2scope.relay.reactor import Reactor
from h2scope.relay.server import Server
from h2scope.rules.book import RuleBook
from h2scope.state.observations import Observation, Place
from h2scope.state.scope import Notice, Scope
from h2scope.transport import reason
from h2scope.version import COMPILED, VERSION

_SWEEP_INTERVAL = 1.0
_RULE_FILE_INTERVAL = 0.2
_TIDY_INTERVAL = 5.0
_LAST_BYTES = 1.0
_FLUSH_PATIENCE = 1.0
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


class App:
    """Making one reads every file and binds every port, so that all that the user can get wrong fails here."""

    def __init__(self, config: Config, catalogue: Catalogue = CATALOGUE) -> None:
        name = config.name or socket.gethostname()
        self.scope = scope = Scope(name, config.limits, config.log_calls, config.log_keys)
        scope.clock_offset = time.time() - monotonic()
        scope.proxy_variables = [name for name in _PROXY_VARIABLES if os.environ.get(name)]
        self.rules = RuleBook(scope, config.fault_mode, catalogue.shapes)
        patience = Patience(config.restart_time, config.member_down_time)
        self.diagnosis = Diagnosis(scope, catalogue.rows, not config.no_probe, patience)
        self.log = EventLog(scope)
        # Called on the loop with every event, so they must not block.
        self.observers: list[Callable[[events.Event], None]] = []
        self._config = config
        self._catalogue = catalogue
        interpreter = catalogue.interpreter(scope)
        self._dialects = dialects = interpreter.dialects
        self._rounds = Rounds(interpreter)
        self._tally = Tally()
        self._history = History(scope)
        self._backlog = Backlog(self._examine)
        self._metrics = Metrics(scope, dialects, self._tally, self.rules, self.diagnosis, self.log.dropped)
        self._servers = {listener.name: Server(interpreter, self.rules, listener) for listener in config.listeners}
        self._rule_files = RuleFiles(config.rules, self.rules, monotonic())
        self._admin_sockets: list[socket.socket] = []
        self._log_file: LogFile | None = None
        self._stop = trio.Event()
        self._drain = trio.CancelScope()
        self._started_at = monotonic()
        try:
            self._bind()
            self._open_log()
        except ConfigError:
            self._unbind()
            raise
        self.ready = events.Ready(
            listeners=[server.info() for server in self._servers.values()],
            admin=sockets.address_text(self._admin_sockets[0].getsockname()) if self._admin_sockets else None,
            version=VERSION,
            faults=self.rules.mode,
            log_calls=config.log_calls,
            compiled=COMPILED,
        )

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Until `stop`. Then it drains, says its summary and flushes the log."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._reactor = Reactor(self.scope, self.rules, self.dispatch, self._nursery)
                self._pulse = Pulse(self.scope)
                self._announce()
                self._start_tasks()
                async with trio.open_nursery() as accepting:
                    for server in self._servers.values():
                        accepting.start_soon(server.serve, self._reactor, self._nursery)
                    task_status.started()
                    await self._stop.wait()
                    accepting.cancel_scope.cancel()
                await self._finish_connections()
                self._nursery.cancel_scope.cancel()
            self._publish()
            self._backlog.work(_FLUSH_PATIENCE)
            self.diagnosis.conclude(monotonic(), [freeze_listener(own) for own in self.scope.listeners.values()])
            self._backlog.waiting.clear()
            self.dispatch()
            self.scope.emit(self._summary(), monotonic())
            self.dispatch()
        finally:
            self._unbind()
            self.log.close(monotonic(), _FLUSH_PATIENCE)

    def stop(self) -> None:
        """A second call cuts the drain short."""
        if self._stop.is_set():
            self._drain.cancel()
        self._stop.set()

    def reopen_log(self) -> None:
        if self._log_file is not None:
            self._log_file.reopen()

    def rules_changed(self) -> None:
        self.dispatch()
        self._reactor.nudge()

    def dispatch(self) -> None:
        """Pass every waiting event to the outputs and the detectors, and then the findings that they make."""
        self._pulse.beat()
        self._publish()
        self._backlog.work()
        while self.scope.notices:
            self._publish()
            self._backlog.work()
        for wish in self.diagnosis.take_wishes():
            if not self._stop.is_set():
                self._nursery.start_soon(self._probe, wish)

    def _publish(self) -> None:
        for notice in self.scope.take_notices():
            self._backlog.waiting.append(notice)
            if isinstance(notice, Notice):
                try:
                    self._tally.add(notice.event)
                    self.log.write(notice.event, notice.at)
                    for observer in self.observers:
                        observer(notice.event)
                except Exception as error:
                    self.scope.internal_error("outputs", error, notice.at)

    def _examine(self, notice: Notice | Observation) -> None:
        try:
            self._history.add(notice.event) if isinstance(notice, Notice) else self.diagnosis.examine(notice)
        except Exception as error:
            self.scope.internal_error("diagnosis", error, notice.at)

    async def _work_off_backlog(self) -> None:
        while True:
            await self._backlog.left_over()
            self.dispatch()

    def _bind(self) -> None:
        for server in self._servers.values():
            server.bind()
        if self._config.admin != "off":
            self._admin_sockets = sockets.listen_on(parse_address(self._config.admin), "--admin")

    def _unbind(self) -> None:
        for server in self._servers.values():
            server.unbind()
        for sock in self._admin_sockets:
            sockets.stop_listening(sock)

    def _open_log(self) -> None:
        config = self._config
        if config.log:
            try:
                self._log_file = LogFile(config.log, config.log_size, config.log_backups)
            except (OSError, ValueError) as error:
                raise ConfigError(f"cannot open --log {config.log}: {reason(error)}") from None
            self.log.add(Sink("file", self._log_file, config.limits.log_buffer))

    def _announce(self) -> None:
        """`ready` comes first, ahead of what loading the rules had to say."""
        earlier = self.scope.take_notices()
        self.scope.emit(self.ready, self._started_at)
        self.scope.notices += earlier
        self.dispatch()

    def _start_tasks(self) -> None:
        nursery = self._nursery
        nursery.start_soon(self._reactor.run)
        nursery.start_soon(self._work_off_backlog)
        nursery.start_soon(watch_loop, self._tally, self._pulse)
        nursery.start_soon(self._every, _SWEEP_INTERVAL, self._sweep)
        nursery.start_soon(self._every, _SWEEP_INTERVAL, self._keep_house)
        nursery.start_soon(self._every, _TIDY_INTERVAL, self._tidy)
        if self._config.rules:
            nursery.start_soon(self._every, _RULE_FILE_INTERVAL, self._reload_rules)
        if self._admin_sockets:
            context = AdminContext(
                scope=self.scope,
                dialects=self._dialects,
                rules=self.rules,
                diagnosis=self.diagnosis,
                history=self._history,
                render_metrics=self._metrics.render,
                clock=monotonic,
                token=self._config.admin_token,
                loopback=parse_address(self._config.admin).is_loopback,
                changed=self.rules_changed,
            )
            listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(sock)) for sock in self._admin_sockets]
            nursery.start_soon(serve_admin, listeners, context)

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await trio.sleep(seconds)
            try:
                await chore()
            except Exception as error:
                self.scope.internal_error(chore.__name__.lstrip("_"), error, monotonic())
            self.dispatch()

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
        self.log.report_losses(now)
        self.log.refresh_screens(now, self.diagnosis.findings())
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

    async def _finish_connections(self) -> None:
        self._drain.deadline = trio.current_time() + self._config.drain_time
        with self._drain:
            # Nobody can say whether a connection that is not inspected has a call under way.
            while any(
                link.streams or (link.inspection != "full" and link.client.bytes) for link in self.scope.links.values()
            ):
                await trio.sleep(0.02)
        pump = self._reactor.pump
        for pair in list(pump.pairs.values()):
            pump.abort(pair, "h2scope is stopping", monotonic())
        with trio.move_on_after(_LAST_BYTES):
            while self._reactor.closing:
                await trio.sleep(0.01)

    def _summary(self) -> events.Stopped:
        tally, listeners = self._tally, self.scope.listeners.values()
        routes = [route for listener in listeners for route in listener.routes.values()]
        calls = sum(sum(route.outcomes) for route in routes)
        return events.Stopped(
            uptime_s=round(monotonic() - self._started_at, 3),
            connections=sum(listener.connections for listener in listeners),
            calls=calls,
            failed_calls=calls - sum(route.outcomes[0] if route.grpc else sum(route.outcomes[1:5]) for route in routes),
            resets=tally.resets.total(),
            routine_resets=sum(count for key, count in tally.resets.items() if key[3]),
            goaways=tally.goaways.total(),
            routine_goaways=sum(count for key, count in tally.goaways.items() if key[3]),
            faults=sum(self.rules.fault_counts.values()),
            findings=list(tally.finding_kinds),
        )
