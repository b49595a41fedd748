"""What `run` and `sniff` share: the detectors, the outputs, the admin port and the chores that these need."""

import math
import socket
from collections.abc import Awaitable, Callable
from time import monotonic

import trio

from h2scope import events
from h2scope.admin.context import AdminContext
from h2scope.admin.server import serve_admin
from h2scope.app.backlog import Backlog
from h2scope.config.address import parse_address
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config
from h2scope.connection.interpreter import Interpreter
from h2scope.connection.observer import freeze_listener
from h2scope.diagnosis.engine import Diagnosis
from h2scope.outputs.floods import Floods
from h2scope.outputs.history import History
from h2scope.outputs.log import EventLog
from h2scope.outputs.metrics import CaptureStatus, Metrics
from h2scope.outputs.sink import Sink
from h2scope.outputs.tally import Tally
from h2scope.outputs.targets import LogFile
from h2scope.relay import sockets
from h2scope.rules.book import RuleBook
from h2scope.state.observations import Observation
from h2scope.state.scope import Notice, Scope
from h2scope.state.usage import Watching
from h2scope.transport import reason
from h2scope.version import COMPILED, VERSION

_HOUSEKEEPING_INTERVAL = 1.0
_TIDY_INTERVAL = 5.0
_FLUSH_PATIENCE = 1.0
_LAST_DIAGNOSIS = 10.0


def scope_of(config: Config) -> Scope:
    name = config.name or socket.gethostname()
    return Scope(name, config.limits, config.log_calls, config.log_keys, config.key_depth)


class Station:
    """A subclass brings the traffic, and the clock that the scope's times are read from."""

    def __init__(
        self, config: Config, interpreter: Interpreter, rules: RuleBook, diagnosis: Diagnosis,
        clock: Callable[[], float], capture: Callable[[], CaptureStatus] | None = None,
    ) -> None:  # fmt: skip
        self.scope = scope = interpreter.scope
        self.rules = rules
        self.diagnosis = diagnosis
        self.log = EventLog(scope)
        # Called on the loop with every event, so they must not block.
        self.observers: list[Callable[[events.Event], None]] = []
        self._config = config
        self._dialects = interpreter.dialects
        self._clock = clock
        self._capture = capture
        self._tally = Tally()
        self._finding_kinds: dict[str, None] = {}
        self._history = History(scope)
        self._backlog = Backlog(scope, self._tally, self._handle, self.log.is_worth_waiting_for)
        self._floods = Floods(scope)
        self._metrics = Metrics(scope, self._dialects, self._tally, rules, diagnosis, self.log.dropped, capture)
        self._admin_sockets: list[socket.socket] = []
        self._log_file: LogFile | None = None
        self._stop = trio.Event()
        self._started_at = clock()
        # At the end, every event is still logged, but the detectors get only so long to catch up.
        self._examine_until = math.inf

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Until `stop`. Then it says its summary and flushes the log."""
        raise NotImplementedError

    def dispatch(self) -> None:
        """Give the events a turn with the outputs and the detectors."""
        self._backlog.take_turn()

    def stop(self) -> None:
        self._stop.set()

    def reopen_log(self) -> None:
        if self._log_file is not None:
            self._log_file.reopen()

    def rules_changed(self) -> None:
        self.dispatch()

    def _handle(self, notice: Notice | Observation) -> None:
        if isinstance(notice, Notice):
            try:
                self._publish(notice.event, notice.at)
            except Exception as error:
                self.scope.internal_error("outputs", error, notice.at)
        elif monotonic() < self._examine_until:
            try:
                self.diagnosis.examine(notice)
            except Exception as error:
                self.scope.internal_error("diagnosis", error, notice.at)

    def _publish(self, event: events.Event, at: float) -> None:
        if isinstance(event, events.Finding):
            self._finding_kinds[event.kind] = None
        if not self._floods.folds(event, at):
            self.log.write(event, at)
            self._history.add(event)
            for observer in self.observers:
                observer(event)

    def _open(self) -> None:
        try:
            self._bind()
            self._open_log()
        except ConfigError:
            self._unbind()
            raise

    def _close(self) -> None:
        self._unbind()
        self.log.close(self._clock(), _FLUSH_PATIENCE)

    def _bind(self) -> None:
        if self._config.admin != "off":
            self._admin_sockets = sockets.listen_on(parse_address(self._config.admin), "--admin")

    def _unbind(self) -> None:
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

    def _make_ready(self, listeners: list[events.ListenerInfo]) -> events.Ready:
        return events.Ready(
            listeners=listeners,
            admin=sockets.address_text(self._admin_sockets[0].getsockname()) if self._admin_sockets else None,
            version=VERSION,
            faults=self.rules.mode,
            log_calls=self._config.log_calls,
            compiled=COMPILED,
            capture=self._capture().name if self._capture else None,
        )

    def _announce(self, ready: events.Ready) -> None:
        """`ready` comes first, ahead of what loading the rules had to say."""
        earlier = self.scope.take_queue()
        self.scope.emit(ready, self._started_at)
        self.scope.notices += earlier
        self._backlog.finish()

    def _start_tasks(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._every, _HOUSEKEEPING_INTERVAL, self._keep_house)
        nursery.start_soon(self._every, _TIDY_INTERVAL, self._tidy)
        if self._admin_sockets:
            context = AdminContext(
                scope=self.scope,
                dialects=self._dialects,
                rules=self.rules,
                diagnosis=self.diagnosis,
                history=self._history,
                render_metrics=self._metrics.render,
                clock=self._clock,
                token=self._config.admin_token,
                loopback=parse_address(self._config.admin).is_loopback,
                changed=self.rules_changed,
                capture=self._capture,
                started=self._started_at,
            )
            listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(sock)) for sock in self._admin_sockets]
            nursery.start_soon(serve_admin, listeners, context)

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await trio.sleep(seconds)
            try:
                await chore()
            except Exception as error:
                self.scope.internal_error(chore.__name__.lstrip("_"), error, self._clock())
            self.dispatch()

    async def _keep_house(self) -> None:
        now = self._clock()
        if not self._backlog.waiting:
            self._floods.end_due(now)
        while self._log_file is not None and self._log_file.deletions:
            self.log.tell_of_deletion("file", self._log_file.deletions.popleft(), now)
        self.log.report_losses(now)
        self.log.refresh_screens(now, self.diagnosis.findings())

    async def _tidy(self) -> None:
        """Connections let go of their finished calls."""
        raise NotImplementedError

    def _conclude(self, watching: Watching, clock: Callable[[], float]) -> None:
        """`watching` has the watches that were open at the end."""
        self._examine_until = monotonic() + _LAST_DIAGNOSIS
        self._backlog.finish()
        self._floods.end_due(clock(), all_of_them=True)
        self.diagnosis.conclude(clock(), [freeze_listener(own) for own in self.scope.listeners.values()])
        self._backlog.finish()
        now = clock()
        self.scope.emit(self._summary(watching, now), now)
        self._backlog.finish()

    def _summary(self, watching: Watching, now: float) -> events.Stopped:
        tally, listeners = self._tally, self.scope.listeners.values()
        routes = [route for listener in listeners for route in listener.routes.values()]
        known = sum(sum(route.outcomes) for route in routes)
        good = sum(route.outcomes[0] if route.grpc else sum(route.outcomes[1:5]) for route in routes)
        return events.Stopped(
            uptime_s=round(now - self._started_at, 3),
            connections=sum(listener.connections for listener in listeners),
            calls=known + sum(route.unseen for route in routes),
            failed_calls=known - good + sum(route.unseen_failures for route in routes),
            resets=tally.resets.total(),
            routine_resets=sum(count for key, count in tally.resets.items() if key[3]),
            goaways=tally.goaways.total(),
            routine_goaways=sum(count for key, count in tally.goaways.items() if key[3]),
            faults=sum(self.rules.fault_counts.values()),
            findings=list(self._finding_kinds),
            load=self.scope.take_loads(now, watching),
        )
